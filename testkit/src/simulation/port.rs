//! The transports over the simulated [`World`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use fastrand::Rng;
use parking_lot::Mutex;
use weftline::{Address, Builder, Error, ErrorKind, Result, Worker};
use weftline_core::WorkerId;
use weftline_core::datagram::Sequencer;
use weftline_core::memory::{Access, MemoryDomain, Region, Registration};
use weftline_core::settings::Settings;
use weftline_core::transport::{
    Accessed, Domain, Endpoint, LaneId, LaneInfo, Native, Outcome, Port, Sink, Slot, Transport, Urgency,
};

use super::datagrams;
use super::network::{CONNECT_TIMEOUT, Dial, Fate, Kind, World};
use crate::sim::deliver_piece;

/// The bytes that one direction of a wire holds.
const CAPACITY: usize = 40 << 10;

/// The bytes that a device reads and writes between two polls.
const DEVICE_BYTES_PER_POLL: usize = 16 << 10;

/// Makes the worker of `host`, with a receive budget in bytes. Dropping it does not wait.
pub fn open_worker(world: &Arc<Mutex<World>>, host: usize, budget: usize, random: &mut Rng) -> Worker {
    open_worker_with(world, host, &[("WEFTLINE_LINGER", "0"), ("WEFTLINE_RECEIVE_BUDGET", &budget.to_string())], random)
}

/// Makes the worker of `host`, with these settings and each transport that the world has rails for.
pub fn open_worker_with(world: &Arc<Mutex<World>>, host: usize, settings: &[(&str, &str)], random: &mut Rng) -> Worker {
    let rails = world.lock().rails;
    let kinds = [Kind::Device, Kind::Socket].into_iter().filter(|&kind| rails[kind as usize] > 0);
    let add = |builder: Builder, kind| builder.transport(Adapter { world: world.clone(), host, kind });
    let builder = kinds.fold(Builder::empty(), add);
    let context = settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value)).build().unwrap();
    weftline_protocol::simulation::seeded_worker(&context, &random.u64(..).to_le_bytes()).unwrap()
}

/// One host's transport of one kind.
#[derive(Clone)]
struct Adapter {
    world: Arc<Mutex<World>>,
    host: usize,
    kind: Kind,
}

impl Adapter {
    fn max_reserve(&self) -> usize {
        [1200, 3000][self.kind as usize]
    }
}

impl Transport for Adapter {
    fn name(&self) -> &'static str {
        ["device", "socket"][self.kind as usize]
    }

    fn wire_id(&self) -> u8 {
        200 + self.kind as u8
    }

    fn open(&self, _settings: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(self.clone()))
    }
}

impl Domain for Adapter {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    fn memory(&self) -> Option<&dyn MemoryDomain> {
        (self.kind == Kind::Device).then_some(self)
    }

    fn fails_alone(&self) -> bool {
        self.kind == Kind::Device
    }

    fn port(&self, _worker: WorkerId) -> Result<Box<dyn Port>> {
        let room = vec![0; self.max_reserve()];
        Ok(Box::new(WorldPort { adapter: self.clone(), room, lanes: Vec::new(), jobs: Vec::new() }))
    }
}

struct Mr(Arc<Mutex<World>>, [u8; 8]);

impl Registration for Mr {
    fn key(&self) -> &[u8] {
        &self.1
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // A registration may end within a poll, which holds no lock while it calls its sink.
        self.0.lock().regions.remove(&u64::from_le_bytes(self.1));
    }
}

impl MemoryDomain for Adapter {
    unsafe fn register(&self, region: Region, access: Access) -> Result<Box<dyn Registration>> {
        let world = &mut *self.world.lock();
        if access == Access::READ && world.mishap_percent > 0 && world.random.u8(..32) == 0 {
            return Err(Error::new(ErrorKind::Limit, "no more memory can be pinned"));
        }
        world.keys += 1;
        world.regions.insert(world.keys, (region, access));
        Ok(Box::new(Mr(self.world.clone(), world.keys.to_le_bytes())))
    }

    fn piece_len(&self, region: Region) -> usize {
        if self.world.lock().random.bool() { 5000 } else { region.len }
    }

    unsafe fn expose(&self, region: Region, access: Access) -> Result<Option<Box<dyn Registration>>> {
        // SAFETY: the caller's promise is the stronger one.
        unsafe { self.register(region, access) }.map(Some)
    }
}

/// How far a lane beside a datagram lane is on its way out. An empty frame says that its sender has stopped using it.
#[derive(Default)]
struct Retirement {
    has_moved: bool,
    has_stopped: bool,
    has_peer_stopped: bool,
}

struct Lane {
    wire: usize,
    side: usize,
    id: LaneId,
    staged: VecDeque<(Vec<u8>, Option<Region>)>,
    marks: u64,
    partial: Option<(Vec<u8>, usize)>,
    stalled: bool,
    lost: bool,
    /// Present if its wire carries datagrams.
    sequencer: Option<Sequencer>,
    retirement: Retirement,
}

impl Lane {
    fn reclaim(&mut self) {
        for (frame, body) in &mut self.staged {
            // SAFETY: a staged body is lent until it is flushed or reclaimed.
            frame.extend(body.take().map_or(Vec::new(), |body| unsafe { body.to_vec() }));
        }
    }

    fn transmit(&mut self, world: &mut World) {
        self.reclaim();
        let wire = &mut world.wires[self.wire];
        let (due, far) = (world.now + wire.latency, &mut wire.ends[1 - self.side]);
        for (frame, _) in self.staged.drain(..) {
            far.bytes += frame.len();
            far.flying.push_back((due, frame));
        }
    }

    /// The next frame that has arrived.
    fn next_frame(&mut self, world: &mut World) -> Option<Vec<u8>> {
        if let Some(sequencer) = &mut self.sequencer {
            return datagrams::next_frame(sequencer, world, self.wire, self.side);
        }
        let end = &mut world.wires[self.wire].ends[self.side];
        if end.arrived.front().is_some_and(Vec::is_empty) {
            end.arrived.pop_front();
            self.retirement.has_peer_stopped = true;
        }
        end.arrived.pop_front().inspect(|frame| end.bytes -= frame.len())
    }

    /// Takes a step of a retirement, or now and then begins one. Returns whether it did.
    fn retire(&mut self, has_jobs: bool, world: &Mutex<World>, sink: &mut dyn Sink) -> bool {
        let Retirement { has_moved, has_stopped, has_peer_stopped } = self.retirement;
        if !has_moved {
            let is_due = has_peer_stopped || world.lock().random.u8(..16) == 0;
            self.retirement.has_moved = is_due && sink.retiring(self.id);
            return self.retirement.has_moved;
        }
        if !has_stopped && !has_jobs {
            self.staged.push_back((Vec::new(), None));
            self.transmit(&mut world.lock());
            self.retirement.has_stopped = true;
            return true;
        }
        let is_settled = world.lock().wires[self.wire].ends[1 - self.side].flying.is_empty();
        self.lost = has_stopped && has_peer_stopped && is_settled && self.partial.is_none();
        if self.lost {
            world.lock().tally.retirements += 1;
            sink.retired(self.id);
        }
        self.lost
    }

    fn is_full(&self, world: &mut World) -> bool {
        world.random.u8(..32) == 0
            || self.sequencer.as_ref().is_some_and(|sequencer| !sequencer.has_room())
            || self.staged.len() > 8
            || world.wires[self.wire].ends[1 - self.side].bytes > CAPACITY
    }
}

/// A one-sided operation. It takes effect in one poll and is reported in a later one, and its path may die between.
struct Job {
    token: u64,
    wire: usize,
    side: usize,
    key: u64,
    offset: usize,
    operation: Native,
    /// The bytes that the device has yet to move before the job takes effect.
    unmoved: usize,
    outcome: Option<Accessed>,
}

impl Job {
    fn carry_out(&self, world: &World) -> Accessed {
        let Some((region, _)) = world.regions.get(&self.key) else { return Accessed::Undone };
        let far = region.part(self.offset, usize::MAX);
        // SAFETY: a registration and a job each keep their memory valid, and the simulation has one thread.
        unsafe {
            match self.operation {
                Native::Put(bytes) => far.bytes_mut()[..bytes.len].copy_from_slice(bytes.bytes()),
                Native::Get(bytes) => bytes.bytes_mut().copy_from_slice(&far.bytes()[..bytes.len]),
                Native::Atomic(code, operand, _) => {
                    let old = far.start.cast::<u64>().read();
                    far.start.cast::<u64>().write(code.combine(old, operand, 64));
                    return Accessed::Done(old);
                }
                _ => return Accessed::Undone,
            }
        }
        Accessed::Done(0)
    }

    /// Moves its bytes out of the poll's `allowance`. Returns how it ended, once it has.
    fn step(&mut self, world: &mut World, allowance: &mut usize) -> Option<Accessed> {
        let wire = &world.wires[self.wire];
        if wire.ends[self.side].gave_up || wire.ends[self.side].closed || wire.ends[self.side].hung_up {
            let reads = matches!(self.operation, Native::Get(_));
            return Some(if reads { Accessed::Undone } else { Accessed::Unknown("the wire broke".into()) });
        }
        if wire.down_since.is_some() || wire.ends[1 - self.side].closed {
            return None;
        }
        let moved = self.unmoved.min(*allowance);
        self.unmoved -= moved;
        *allowance -= moved;
        if self.unmoved > 0 {
            return None;
        }
        self.outcome.take().or_else(|| self.outcome.replace(self.carry_out(world)))
    }
}

struct WorldPort {
    adapter: Adapter,
    room: Vec<u8>,
    lanes: Vec<Option<Lane>>,
    jobs: Vec<Job>,
}

fn lane(lanes: &mut [Option<Lane>], slot: Slot) -> &mut Lane {
    lanes[slot.0].as_mut().expect("no call names a closed slot")
}

impl WorldPort {
    /// Opens the next wire whose handshake is done here and that is up, and closes those that broke before that.
    fn open_one(&mut self, sink: &mut dyn Sink) -> bool {
        let (Adapter { host, kind, .. }, mut guard) = (self.adapter.clone(), self.adapter.world.lock());
        let world = &mut *guard;
        let is_due = |&at: &usize| {
            let wire = &world.wires[at];
            let opens_at = wire.ends[usize::from(wire.ends[1].host == host)].opens_at;
            wire.link.kind == kind && (wire.broken_at.is_some() || (wire.down_since.is_none() && opens_at <= world.now))
        };
        let Some(place) = world.hosts[host].unopened.iter().position(is_due) else { return false };
        let at = world.hosts[host].unopened.remove(place);
        let wire = &mut world.wires[at];
        let side = usize::from(wire.ends[1].host == host);
        if wire.broken_at.is_some() {
            wire.ends[side].closed = true;
            return true;
        }
        let (peer, link) = (wire.ends[1 - side].host, wire.link);
        let address = world.hosts[peer].address.clone().expect("its port has started");
        let mut info = LaneInfo::new(address, at as u64, format!("{link:?}"), self.adapter.max_reserve());
        info.is_spare = world.carries_datagrams(link);
        info.has_siblings = world.rails[kind as usize] > 1 || info.is_spare;
        let sequencer = info.is_spare.then(Sequencer::default);
        match kind {
            Kind::Device if info.is_spare => {}
            Kind::Device => {
                (info.fetchable, info.fetch_from, info.fetches_in_pieces) = (true, 8000, true);
                (info.lend_from, info.eager_limit, info.lends_at_once) = (1200, 10_000, true);
            }
            Kind::Socket => (info.lend_from, info.eager_limit) = (2000, 20_000),
        }
        world.dials.retain(|dial| (dial.kind, dial.from, dial.to) != (kind, host, peer));
        world.note_opening(host, peer, kind);
        world.trace(host, format_args!("opens wire {at} to {peer} on {}", info.path));
        drop(guard);
        let (id, staged) = (sink.opened(Slot(self.lanes.len()), info), VecDeque::new());
        self.lanes.push(Some(Lane {
            wire: at,
            side,
            id,
            staged,
            marks: 0,
            partial: None,
            stalled: false,
            lost: false,
            sequencer,
            retirement: Retirement::default(),
        }));
        true
    }

    /// Ends the dials that have come to nothing. A peer that a link reaches is waited for, however busy it is.
    fn give_up_dials(&mut self, sink: &mut dyn Sink) -> bool {
        let (host, kind, mut guard) = (self.adapter.host, self.adapter.kind, self.adapter.world.lock());
        let (world, mut unreachable) = (&mut *guard, Vec::new());
        let mut dials = std::mem::take(&mut world.dials);
        dials.retain(|dial| {
            let to = dial.to;
            if (dial.from, dial.kind) != (host, kind) {
                return true;
            }
            let cannot_dial = world.hosts[host].cannot_dial == Some(kind);
            world.tally.failed_dials += u64::from(cannot_dial);
            let over = cannot_dial
                || if world.reaches(dial) { world.hosts[to].fate == Fate::Killed } else { world.now > dial.deadline };
            let opened = |lane: &Lane| !lane.lost && world.wires[lane.wire].hosts().contains(&to);
            if over && !self.lanes.iter().flatten().any(opened) {
                unreachable.extend(world.hosts[to].address.as_ref().map(Address::id));
            }
            if over {
                world.trace(host, format_args!("ends its {kind:?} dial to {to}"));
            }
            !over
        });
        world.dials = dials;
        drop(guard);
        unreachable.iter().for_each(|&peer| sink.unreachable(peer));
        !unreachable.is_empty()
    }

    fn poll_lane(adapter: &Adapter, lane: &mut Lane, sink: &mut dyn Sink) -> bool {
        let (mut world, mut moved) = (adapter.world.lock(), !lane.staged.is_empty());
        lane.transmit(&mut world);
        let (mut random, wire) = (world.random.fork(), &world.wires[lane.wire]);
        let (end, far) = (&wire.ends[lane.side], &wire.ends[1 - lane.side]);
        let (gave_up, hung_up) = (end.gave_up, end.hung_up);
        let was_reset = far.resets || wire.broken_at.is_some();
        let stalled = adapter.kind == Kind::Socket && end.stalled;
        let (peer, link, alone) = (far.host, wire.link, !far.gave_up && !far.closed);
        match (gave_up && !hung_up, adapter.kind) {
            (true, Kind::Device) => world.tally.lone_losses += u64::from(alone),
            (true, Kind::Socket) => world.tally.silences += 1,
            _ if stalled && !lane.stalled => world.note_stall(adapter.host, peer, link),
            _ => {}
        }
        if gave_up || hung_up || stalled != lane.stalled {
            let news = format!("gave up: {gave_up}, hung up: {hung_up}, stalled: {stalled}");
            world.trace(adapter.host, format_args!("finds of wire {}: {news}", lane.wire));
        }
        drop(world);
        sink.flushed(lane.id, lane.marks);
        let next = |lane: &mut Lane| lane.next_frame(&mut adapter.world.lock()).map(|frame| (frame, 0));
        for _ in 0..if gave_up || hung_up { usize::MAX } else { random.usize(1..20) } {
            let Some(frame) = lane.partial.take().or_else(|| next(lane)) else { break };
            (lane.partial, moved) = (deliver_piece(lane.id, frame, &mut random, sink), true);
        }
        if let Some(sequencer) = &mut lane.sequencer {
            moved |= datagrams::transmit(sequencer, &mut adapter.world.lock(), lane.wire, 1 - lane.side);
            moved |= std::mem::replace(&mut lane.marks, sequencer.acknowledged()) != lane.marks;
            sink.flushed(lane.id, lane.marks);
        }
        lane.lost = gave_up || hung_up;
        match (hung_up, gave_up, adapter.kind) {
            _ if lane.lost && lane.retirement.has_stopped => sink.retired(lane.id),
            (true, _, Kind::Socket) if was_reset => sink.lost(lane.id, Error::new(ErrorKind::Closed, "it was reset")),
            (true, ..) => sink.lost(lane.id, Error::new(ErrorKind::PeerFailed, "the other end has gone")),
            (_, true, Kind::Device) => sink.lost(lane.id, Error::new(ErrorKind::Unreachable, "the retries ran out")),
            (_, true, Kind::Socket) => sink.lost(lane.id, Error::new(ErrorKind::TimedOut, "its host is silent")),
            _ if std::mem::replace(&mut lane.stalled, stalled) != stalled => {
                sink.as_stream().stalled(lane.id, stalled.then(|| "nothing is acknowledged".into()))
            }
            _ => {}
        }
        moved || lane.lost
    }

    fn start_job(&mut self, slot: Slot, key: &[u8], (offset, operation): (usize, Native), token: u64) {
        assert_eq!(self.adapter.kind, Kind::Device, "a key went to the wrong transport");
        let (lane, key) = (lane(&mut self.lanes, slot), u64::from_le_bytes(key.try_into().expect("a key of ours")));
        let unmoved = match operation {
            Native::Put(bytes) | Native::Get(bytes) => bytes.len,
            _ => size_of::<u64>(),
        };
        self.jobs.push(Job { token, wire: lane.wire, side: lane.side, key, offset, operation, unmoved, outcome: None });
    }
}

impl Endpoint for WorldPort {
    fn reserve(&mut self, slot: Slot, len: usize) -> Option<&mut [u8]> {
        (!lane(&mut self.lanes, slot).is_full(&mut self.adapter.world.lock())).then(|| &mut self.room[..len])
    }

    fn commit(&mut self, slot: Slot, len: usize, urgency: Urgency) -> Outcome {
        let (lane, world) = (lane(&mut self.lanes, slot), &mut *self.adapter.world.lock());
        if world.hosts[self.adapter.host].fate != Fate::Alive {
            return Outcome::Sent;
        }
        world.frames += 1;
        if let Some(sequencer) = &mut lane.sequencer {
            let mark = datagrams::push(sequencer, &self.room[..len]);
            if urgency == Urgency::Now {
                datagrams::transmit(sequencer, world, lane.wire, 1 - lane.side);
            }
            if world.random.u8(..16) == 0 {
                world.promote([self.adapter.host, world.wires[lane.wire].ends[1 - lane.side].host]);
            }
            return Outcome::Staged(mark);
        }
        lane.staged.push_back((self.room[..len].to_vec(), None));
        lane.marks += 1;
        if urgency != Urgency::Now && world.random.bool() {
            return Outcome::Staged(lane.marks);
        }
        lane.transmit(world);
        Outcome::Sent
    }

    unsafe fn lend(&mut self, slot: Slot, head: &[u8], body: Region) -> Outcome {
        let (lane, world) = (lane(&mut self.lanes, slot), &mut *self.adapter.world.lock());
        if lane.is_full(world) {
            return Outcome::Full;
        }
        world.frames += 1;
        lane.staged.push_back((head.to_vec(), Some(body)));
        lane.marks += 1;
        Outcome::Staged(lane.marks)
    }

    fn reclaim(&mut self, slot: Slot) {
        lane(&mut self.lanes, slot).reclaim();
    }

    unsafe fn access(&mut self, slot: Slot, key: &[u8], offset: u64, operation: Native, token: u64) -> bool {
        let lane = lane(&mut self.lanes, slot);
        let has_device = lane.sequencer.is_none() && !lane.retirement.has_moved;
        if has_device {
            self.start_job(slot, key, (offset as usize, operation), token);
        }
        has_device
    }

    fn is_settled(&mut self, slot: Slot) -> bool {
        let lane = lane(&mut self.lanes, slot);
        if let Some(sequencer) = &lane.sequencer {
            return sequencer.is_idle();
        }
        lane.staged.is_empty() && self.adapter.world.lock().wires[lane.wire].ends[1 - lane.side].flying.is_empty()
    }

    /// What had not arrived is lost, as when a socket is reset.
    fn close(&mut self, slot: Slot) {
        let (Some(lane), mut world) = (self.lanes[slot.0].take(), self.adapter.world.lock()) else { return };
        let loses = world.random.bool();
        world.trace(self.adapter.host, format_args!("closes wire {}", lane.wire));
        let wire = &mut world.wires[lane.wire];
        wire.ends[lane.side].closed = true;
        wire.ends[lane.side].resets = lane.stalled || loses;
        wire.ends[1 - lane.side].flying.retain(|_| !loses);
    }
}

impl Port for WorldPort {
    fn hints(&self) -> Vec<Vec<u8>> {
        vec![Vec::new()]
    }

    fn start(&mut self, own: &Address) {
        self.adapter.world.lock().hosts[self.adapter.host].address = Some(own.clone());
    }

    fn connect(&mut self, peer: &Address, _now: Instant) {
        let (from, kind, mut world) = (self.adapter.host, self.adapter.kind, self.adapter.world.lock());
        let (to, deadline) = (world.host_at(peer.id()).expect("a host's address"), world.now + CONNECT_TIMEOUT);
        let is_new = !world.dials.iter().any(|dial| (dial.kind, dial.from, dial.to) == (kind, from, to));
        if is_new && world.hosts[from].fate == Fate::Alive {
            world.dials.push(Dial { kind, from, to, deadline });
            world.trace(from, format_args!("starts a {kind:?} dial to {to}"));
        }
    }

    fn stop_connecting(&mut self, peer: WorkerId) {
        let (host, kind, world) = (self.adapter.host, self.adapter.kind, &mut *self.adapter.world.lock());
        let Some(to) = world.host_at(peer).filter(|&to| to != host) else { return };
        world.dials.retain(|dial| (dial.kind, dial.from, dial.to) != (kind, host, to));
        world.hosts[host].unopened.retain(|&wire| {
            let wire = &mut world.wires[wire];
            let is_this = wire.link.kind == kind && wire.hosts().contains(&to);
            wire.ends.iter_mut().filter(|end| is_this && end.host == host).for_each(|end| end.closed = true);
            !is_this
        });
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut world = self.adapter.world.lock();
        if world.hosts[self.adapter.host].fate != Fate::Alive {
            return false;
        }
        let mut moved = world.answer(self.adapter.host, self.adapter.kind);
        let setting_up = !world.dials.is_empty() || !world.hosts[self.adapter.host].unopened.is_empty();
        let retires = self.adapter.kind == Kind::Device && world.mishap_percent > 0;
        drop(world);
        while setting_up && self.open_one(sink) {
            moved = true;
        }
        for lane in self.lanes.iter_mut().flatten().filter(|lane| !lane.lost) {
            moved |= Self::poll_lane(&self.adapter, lane, sink);
            if retires && lane.sequencer.is_none() && !lane.lost {
                moved |= lane.retire(self.jobs.iter().any(|job| job.wire == lane.wire), &self.adapter.world, sink);
            }
        }
        let mut allowance = DEVICE_BYTES_PER_POLL;
        self.jobs.retain_mut(|job| {
            let ended = job.step(&mut self.adapter.world.lock(), &mut allowance);
            moved |= ended.is_some();
            match ended {
                // SAFETY: a job ends once, and a get is done only after it has copied every byte.
                Some(outcome) => unsafe { sink.accessed(job.token, outcome) },
                None => return true,
            }
            false
        });
        moved |= allowance < DEVICE_BYTES_PER_POLL;
        moved | (setting_up && self.give_up_dials(sink))
    }

    fn maintain(&mut self, _now: Instant, _sink: &mut dyn Sink) -> bool {
        false
    }
}
