//! A simulated transport, for workers of one process.
//!
//! It takes every liberty that the traits allow: it is full at random, stages frames, holds on to lent
//! bodies, and delivers frames late and in pieces. With several rails it can also lose one, with all that was
//! on it, and tell only one of the two ends.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;
use weftline::{Address, Builder, Error, ErrorKind, Result};
use weftline_core::WorkerId;
use weftline_core::memory::Region;
use weftline_core::settings::Settings;
use weftline_core::transport::{
    Domain, Endpoint, LaneId, LaneInfo, Outcome, Port, Sink, Slot, Transport, Urgency, WHOLE_FRAME,
};

const MAX_RESERVE: usize = 3000;
/// The bytes that one direction of a rail holds.
const CAPACITY: usize = 256 << 10;
/// A port must give a dead lane up in the end, even one that the protocol leaves open.
const SILENCE: Duration = Duration::from_secs(2);

/// The network that simulated hosts share.
#[derive(Clone)]
pub struct Network(Arc<Mutex<World>>);

struct World {
    rails: usize,
    random: Rng,
    cuts: bool,
    ports: HashMap<WorkerId, Listing>,
    wires: Vec<([WorkerId; 2], Arc<Mutex<Wire>>)>,
}

/// A living port.
#[derive(Default)]
struct Listing {
    dead: Arc<AtomicBool>,
    callers: Vec<Address>,
    unopened: Vec<Lane>,
}

/// One rail between two ports. Each array has an entry for each end.
#[derive(Default)]
struct Wire {
    /// The frames on their way to that end, and their bytes.
    frames: [VecDeque<Vec<u8>>; 2],
    bytes: [usize; 2],
    closed: [bool; 2],
    /// How many more frames it carries before it is cut.
    fuse: Option<usize>,
}

impl Network {
    /// A network with this many rails between any two hosts.
    pub fn new(rails: usize, seed: u64) -> Self {
        let world =
            World { rails, random: Rng::with_seed(seed), cuts: false, ports: HashMap::new(), wires: Vec::new() };
        Self(Arc::new(Mutex::new(world)))
    }

    /// From now on, all but one rail of each new connection are cut after a random number of frames.
    pub fn cut_spare_rails_at_random(&self) {
        self.0.lock().cuts = true;
    }

    /// How many rails have been cut.
    pub fn cuts(&self) -> usize {
        self.0.lock().wires.iter().filter(|(_, wire)| wire.lock().fuse == Some(0)).count()
    }

    /// Adds a host.
    pub fn host(&self) -> Host {
        Host { network: self.clone(), dead: Arc::default() }
    }
}

/// A simulated host, which is also its transport.
#[derive(Clone)]
pub struct Host {
    network: Network,
    dead: Arc<AtomicBool>,
}

impl Host {
    /// A builder with this transport alone.
    pub fn builder(&self) -> Builder {
        weftline::builder().transport(self.clone()).set("WEFTLINE_TRANSPORTS", "sim")
    }

    /// Ends the host's connections without a word, as the death of a process does.
    pub fn kill(&self) {
        self.dead.store(true, Ordering::SeqCst);
    }
}

impl Transport for Host {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn wire_id(&self) -> u8 {
        127
    }

    fn open(&self, _settings: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(self.clone()))
    }
}

impl Domain for Host {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        vec![("rails", self.network.0.lock().rails.to_string())]
    }

    fn port(&self, id: WorkerId) -> Result<Box<dyn Port>> {
        let mut world = self.network.0.lock();
        world.ports.insert(id, Listing { dead: self.dead.clone(), ..Listing::default() });
        Ok(Box::new(SimPort {
            host: self.clone(),
            id,
            own: None,
            random: world.random.fork(),
            calling: Vec::new(),
            lanes: Vec::new(),
        }))
    }
}

/// Hands `sink` a piece of `frame` from `at` on, in one of the ways that a port may. Returns what is left.
pub(crate) fn deliver_piece(
    lane: LaneId,
    (frame, at): (Vec<u8>, usize),
    random: &mut Rng,
    sink: &mut dyn Sink,
) -> Option<(Vec<u8>, usize)> {
    let least = if at == 0 { WHOLE_FRAME } else { 1 };
    let mut len = (least + random.usize(..2 * frame.len().max(1))).min(frame.len() - at);
    match (at, if at > 0 && random.bool() { sink.as_stream().landing(lane) } else { None }) {
        (0, _) => drop(sink.frame(lane, &frame[..len], frame.len() - len)),
        (_, None) => drop(sink.more(lane, &frame[at..at + len])),
        (_, Some(region)) => {
            len = len.min(region.len);
            // SAFETY: the sink vouches for its landing, which is then written as `landed` says.
            unsafe {
                std::ptr::copy_nonoverlapping(frame[at..].as_ptr(), region.start, len);
                sink.as_stream().landed(lane, len);
            }
        }
    }
    (at + len < frame.len()).then_some((frame, at + len))
}

/// One end of a wire.
struct Lane {
    wire: Arc<Mutex<Wire>>,
    end: usize,
    info: LaneInfo,
    far_dead: Arc<AtomicBool>,
    id: LaneId,
    room: Vec<u8>,
    staged: VecDeque<(Vec<u8>, Option<Region>)>,
    marks: u64,
    /// The frame that is being delivered, and how far.
    partial: Option<(Vec<u8>, usize)>,
    /// Set once the network has swallowed a frame of ours, which is how a sender learns of a cut.
    unanswered: bool,
    /// Since when it has been stalled.
    stalled: Option<Instant>,
    lost: bool,
}

impl Lane {
    fn is_full(&self) -> bool {
        self.staged.len() > 40 || self.wire.lock().bytes[1 - self.end] > CAPACITY
    }

    fn stage(&mut self, frame: Vec<u8>, body: Option<Region>) -> Outcome {
        self.staged.push_back((frame, body));
        self.marks += 1;
        Outcome::Staged(self.marks)
    }

    fn reclaim(&mut self) {
        for (frame, body) in &mut self.staged {
            // SAFETY: a staged body is lent until it is flushed or reclaimed.
            frame.extend(body.take().map_or(Vec::new(), |body| unsafe { body.to_vec() }));
        }
    }

    fn transmit(&mut self) {
        self.reclaim();
        let mut wire = self.wire.lock();
        for (frame, _) in self.staged.drain(..) {
            wire.fuse = wire.fuse.map(|left| left.saturating_sub(1));
            self.unanswered |= wire.fuse == Some(0);
            wire.bytes[1 - self.end] += frame.len();
            wire.frames[1 - self.end].push_back(frame);
        }
    }

    /// Delivers one frame or one piece. Returns whether there was any.
    fn deliver(&mut self, random: &mut Rng, sink: &mut dyn Sink) -> bool {
        let mut wire = self.wire.lock();
        if wire.fuse == Some(0) {
            return false;
        }
        let (frame, at) =
            match self.partial.take().or_else(|| wire.frames[self.end].pop_front().map(|frame| (frame, 0))) {
                Some(found) => found,
                None => return false,
            };
        wire.bytes[self.end] -= if at == 0 { frame.len() } else { 0 };
        drop(wire);
        self.partial = deliver_piece(self.id, (frame, at), random, sink);
        true
    }

    fn poll(&mut self, random: &mut Rng, sink: &mut dyn Sink) -> bool {
        let mut moved = !self.staged.is_empty();
        self.transmit();
        sink.flushed(self.id, self.marks);
        let closed = self.far_dead.load(Ordering::SeqCst) || self.wire.lock().closed[1 - self.end];
        let limit = if closed { usize::MAX } else { random.usize(1..20) };
        moved |= (0..limit).take_while(|_| self.deliver(random, sink)).count() > 0;
        let cut = self.wire.lock().fuse == Some(0);
        if cut && self.unanswered && self.stalled.is_none() {
            self.stalled = Some(Instant::now());
            sink.as_stream().stalled(self.id, Some("the rail was cut".into()));
        }
        // Over a cut rail, the news of a close comes late, as it would through keepalive.
        self.lost = closed && (!cut || random.u8(..) == 0);
        if self.lost {
            sink.lost(self.id, Error::new(ErrorKind::PeerFailed, "the other end has gone"));
        } else if self.stalled.is_some_and(|since| since.elapsed() > SILENCE) {
            self.lost = true;
            sink.lost(self.id, Error::new(ErrorKind::Unreachable, "the rail has fallen silent"));
        }
        moved || self.lost
    }
}

struct SimPort {
    host: Host,
    id: WorkerId,
    own: Option<Address>,
    random: Rng,
    calling: Vec<WorkerId>,
    lanes: Vec<Option<Lane>>,
}

impl SimPort {
    fn lane(&mut self, slot: Slot) -> &mut Lane {
        self.lanes[slot.0].as_mut().expect("no call names a closed slot")
    }

    fn is_dead(&self) -> bool {
        self.host.dead.load(Ordering::SeqCst)
    }

    /// Lays the rails to a caller, unless a call that crossed has done so.
    fn answer(&self, world: &mut World, caller: &Address, own: &Address) {
        let (ids, addresses) = ([caller.id(), self.id], [caller, own]);
        let joined = |(ends, wire): &(_, Arc<Mutex<Wire>>)| {
            (*ends == ids || *ends == [ids[1], ids[0]]) && wire.lock().closed == [false; 2]
        };
        if world.wires.iter().any(joined) || !world.ports.contains_key(&ids[0]) {
            return;
        }
        let survivor = world.random.usize(..world.rails);
        for rail in 0..world.rails {
            let scale = 1 << world.random.u32(1..12);
            let fuse = (world.cuts && rail != survivor).then(|| world.random.usize(1..=scale));
            let (wire, token) = (Arc::new(Mutex::new(Wire { fuse, ..Wire::default() })), world.random.u64(..));
            for end in 0..2 {
                let mut info = LaneInfo::new(addresses[1 - end].clone(), token, format!("rail {rail}"), MAX_RESERVE);
                (info.lend_from, info.eager_limit, info.has_siblings) = (2000, 20_000, world.rails > 1);
                let (wire, far_dead, id) = (wire.clone(), world.ports[&ids[1 - end]].dead.clone(), LaneId(0));
                let (room, staged) = (vec![0; MAX_RESERVE], VecDeque::new());
                let lane = Lane {
                    wire,
                    end,
                    info,
                    far_dead,
                    id,
                    room,
                    staged,
                    marks: 0,
                    partial: None,
                    unanswered: false,
                    stalled: None,
                    lost: false,
                };
                world.ports.entry(ids[end]).or_default().unopened.push(lane);
            }
            world.wires.push((ids, wire));
        }
    }

    fn set_up(&mut self, sink: &mut dyn Sink) {
        let mut world = self.host.network.0.lock();
        let callers = std::mem::take(&mut world.ports.entry(self.id).or_default().callers);
        callers.iter().zip(self.own.iter().cycle()).for_each(|(caller, own)| self.answer(&mut world, caller, own));
        for mut lane in std::mem::take(&mut world.ports.entry(self.id).or_default().unopened) {
            self.calling.retain(|&peer| peer != lane.info.peer.id());
            lane.id = sink.opened(Slot(self.lanes.len()), lane.info.clone());
            self.lanes.push(Some(lane));
        }
        let gone = |peer: &mut WorkerId| world.ports.get(peer).is_none_or(|port| port.dead.load(Ordering::SeqCst));
        self.calling.extract_if(.., gone).for_each(|peer| sink.unreachable(peer));
    }
}

impl Endpoint for SimPort {
    fn reserve(&mut self, slot: Slot, len: usize) -> Option<&mut [u8]> {
        let full = !self.is_dead() && (self.random.u8(..32) == 0 || self.lane(slot).is_full());
        (!full).then(|| &mut self.lane(slot).room[..len])
    }

    fn commit(&mut self, slot: Slot, len: usize, urgency: Urgency) -> Outcome {
        if self.is_dead() {
            return Outcome::Sent;
        }
        let (at_once, lane) = (urgency == Urgency::Now || self.random.bool(), self.lane(slot));
        let staged = lane.stage(lane.room[..len].to_vec(), None);
        if at_once {
            lane.transmit();
        }
        if at_once { Outcome::Sent } else { staged }
    }

    unsafe fn lend(&mut self, slot: Slot, head: &[u8], body: Region) -> Outcome {
        if self.is_dead() || self.lane(slot).is_full() {
            Outcome::Full
        } else {
            self.lane(slot).stage(head.to_vec(), Some(body))
        }
    }

    fn reclaim(&mut self, slot: Slot) {
        self.lane(slot).reclaim();
    }

    fn is_settled(&mut self, slot: Slot) -> bool {
        let (dead, lane) = (self.is_dead(), self.lane(slot));
        let mut wire = lane.wire.lock();
        // What has been acknowledged is with the far host, where no later cut can reach it.
        wire.fuse = wire.fuse.filter(|&left| left == 0);
        lane.unanswered |= wire.fuse.is_some();
        dead || lane.staged.is_empty() && wire.fuse.is_none()
    }

    fn close(&mut self, slot: Slot) {
        if let Some(lane) = self.lanes[slot.0].take() {
            lane.wire.lock().closed[lane.end] = true;
        }
    }
}

impl Port for SimPort {
    fn hints(&self) -> Vec<Vec<u8>> {
        vec![Vec::new()]
    }

    fn start(&mut self, own: &Address) {
        self.own = Some(own.clone());
    }

    fn connect(&mut self, peer: &Address, _now: Instant) {
        self.calling.push(peer.id());
        if let Some(port) = self.host.network.0.lock().ports.get_mut(&peer.id()) {
            port.callers.extend(self.own.clone());
        }
    }

    fn stop_connecting(&mut self, peer: WorkerId) {
        self.calling.retain(|&other| other != peer);
        if let Some(port) = self.host.network.0.lock().ports.get_mut(&peer) {
            port.callers.retain(|caller| caller.id() != self.id);
        }
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if self.is_dead() {
            return false;
        }
        self.set_up(sink);
        self.lanes
            .iter_mut()
            .flatten()
            .filter(|lane| !lane.lost)
            .fold(false, |moved, lane| moved | lane.poll(&mut self.random, sink))
    }

    fn maintain(&mut self, _now: Instant, _sink: &mut dyn Sink) -> bool {
        false
    }
}

impl Drop for SimPort {
    fn drop(&mut self) {
        let unopened = self.host.network.0.lock().ports.remove(&self.id).map(|port| port.unopened).unwrap_or_default();
        self.lanes.iter().flatten().chain(&unopened).for_each(|lane| lane.wire.lock().closed[lane.end] = true);
    }
}
