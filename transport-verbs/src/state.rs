//! All that a port owns, and the life of its lanes.
//!
//! A lane that fails or is closed is first halted. What its device had acknowledged may still be on its way to the CQ,
//! so the lane is reaped, and reported lost, only after its last-WQE event, and once the CQ has been read to its end.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::poller::Poller;
use weftline_core::transport::Sink;
use weftline_core::{Address, Error, ErrorKind, Result, WorkerId};

use crate::affinity;
use crate::datagram::{DatagramLanes, Liveness, Routes, is_datagram_slot};
use crate::host::HeldName;
use crate::lane::{Lane, Stage};
use crate::lanes::Lanes;
use crate::local_port::LocalPort;
use crate::memory::Registrar;
use crate::outbox::kind;
use crate::permits::Permits;
use crate::port_changes::EVENTS;
use crate::promotion::Promotions;
use crate::rail::Rail;
use crate::rma::{self, Jobs};
use crate::setup::beacon::{Beacon, PROBED};
use crate::setup::dial::{self, Dialer};
use crate::setup::queue::DialQueue;
use crate::setup::{Name, REPLY_LIFETIME};

/// The time between two rounds. Each probes quiet lanes, since nothing else reveals a dead peer that we only wait for.
pub const ROUND: Duration = Duration::from_millis(250);
/// The probes of a lane that awaits its welcome use up a busy peer's receives. They thin out to one in this many rounds.
const RAREST_PROBES: u32 = 32;
/// How long a halted QP waits for its last-WQE event.
const LAST_WQE_TIMEOUT: Duration = Duration::from_millis(500);
/// The same where none will come: from a dead adapter, or from soft-RoCE before Linux 6.4.
const LAST_COMPLETIONS: Duration = Duration::from_millis(2);
/// The sleep while something is awaited that no descriptor reports.
const NAP: Duration = Duration::from_millis(5);

/// QPs come before the rails that they are made on, and so are dropped first.
pub struct State {
    pub lanes: Lanes,
    pub jobs: Jobs,
    halted: Vec<usize>,
    pub datagrams: DatagramLanes,
    pub routes: Routes,
    /// Where the protocol writes a frame for a datagram lane.
    pub frame_room: Vec<u8>,
    pub liveness: Liveness,
    pub promotions: Promotions,
    pub dialer: Dialer,
    pub dial_queue: DialQueue,
    /// One for each request that probes a beacon.
    pub dial_probes: Permits,
    /// The peers that have lost a lane to silence, for as long as the protocol goes on dialling them.
    pub silent_peers: HashSet<Name>,
    /// One for each rail, in the order in which this worker prefers them.
    pub ports: Vec<LocalPort>,
    pub rails: Vec<Rail>,
    /// The context's ports on which no rail could be made, and why.
    pub missing_rails: Vec<(String, Error)>,
    /// `Devices::changes` when the ports were last looked at.
    pub seen_changes: u64,
    /// Whether the worker's address no longer holds its ports as they are.
    pub has_new_ports: bool,
    pub beacon: Beacon,
    _turn: Option<HeldName>,
    /// How many rounds there have been.
    pub round: u32,
    next_round: Instant,
    pub transport: &'static str,
    pub name: Name,
    pub own: Option<Address>,
    pub registrar: Arc<Registrar>,
}

impl State {
    pub fn new(transport: &'static str, name: Name, registrar: &Arc<Registrar>, poller: &Poller) -> Result<Self> {
        registrar.devices.read_events();
        let seen_changes = registrar.devices.changes();
        let mut devices: Vec<_> = registrar.devices.iter().cloned().collect();
        let mut state = Self {
            lanes: Lanes::default(),
            jobs: Jobs::default(),
            halted: Vec::new(),
            datagrams: DatagramLanes::default(),
            routes: Routes::default(),
            frame_room: Vec::new(),
            liveness: Liveness::default(),
            promotions: Promotions::new(&registrar.devices),
            dialer: Dialer::new(dial::POLICY),
            dial_queue: DialQueue::default(),
            dial_probes: Permits::default(),
            silent_peers: HashSet::new(),
            ports: Vec::new(),
            rails: Vec::new(),
            missing_rails: Vec::new(),
            seen_changes,
            has_new_ports: false,
            beacon: Beacon::default(),
            _turn: affinity::sort(&mut devices),
            round: 0,
            next_round: Instant::now(),
            transport,
            name,
            own: None,
            registrar: registrar.clone(),
        };
        state.add_rails(&devices, poller);
        if state.rails.is_empty() {
            return Err(state.missing_rails.remove(0).1);
        }
        for adapter in registrar.devices.adapters.iter().filter(|adapter| !adapter.is_dead()) {
            poller.add(adapter.event_descriptor(), EVENTS, false)?;
        }
        state.beacon.listen_locally(name, poller);
        Ok(state)
    }

    pub fn address(&self) -> &Address {
        self.own.as_ref().expect("a port is started before it is used")
    }

    pub fn add_lane(&mut self, lane: Lane) -> usize {
        let slot = self.lanes.add(lane);
        if let Some(lane) = self.lanes.get(slot) {
            lane.enlist(&mut self.rails[lane.rail], slot);
        }
        self.lanes.list(slot);
        slot
    }

    /// Halts a lane, unless it has been halted for an earlier cause.
    #[cold]
    pub fn fail(&mut self, slot: usize, cause: Error) {
        let Some(lane) = self.lanes.get_mut(slot).filter(|lane| !lane.is_halted()) else { return };
        let (peer, is_direct, rail) = (lane.peer, lane.is_direct, &mut self.rails[lane.rail]);
        let why = format!("{} {}: {cause}", self.transport, lane.path);
        for channel in &mut lane.channels {
            rma::broken(&mut self.jobs, channel, rail, &why, true);
        }
        lane.halt(rail, cause.clone());
        self.halted.push(slot);
        self.introduction_ended(peer, slot, Err(cause));
        // A promoted peer's jobs may get another connection.
        if is_direct {
            let left: Vec<_> = self.lanes.open_to(peer).map(|(_, lane)| lane.remote_rail()).collect();
            rma::strand(&mut self.jobs, peer, |access| left.iter().any(|&rail| access.suits(rail)));
        }
    }

    pub fn close(&mut self, slot: usize) {
        if is_datagram_slot(slot) {
            return self.close_datagram_lane(slot);
        }
        self.announce_close(slot);
        self.fail(slot, Error::new(ErrorKind::Closed, "the lane was closed"));
        match self.lanes.get_mut(slot) {
            Some(lane) => lane.id = None,
            None => self.lanes.free(slot),
        }
    }

    /// Takes the halted lanes whose devices have finished with them off that list.
    fn take_drained(&mut self, now: Instant) -> Vec<usize> {
        let is_drained = |&mut slot: &mut usize| {
            let Some(lane @ Lane { stage: Stage::Halted(since, _), .. }) = self.lanes.get(slot) else { return false };
            let device = &self.ports[lane.rail].device;
            let timeout = if device.software || device.adapter.is_dead() { LAST_COMPLETIONS } else { LAST_WQE_TIMEOUT };
            lane.outbox.qp.handle.is_drained() || *since + timeout <= now
        };
        self.halted.extract_if(.., is_drained).collect()
    }

    fn reap(&mut self, slot: usize, sink: &mut dyn Sink) {
        let Some(lane) = self.lanes.take(slot) else { return };
        if lane.address.is_some() && self.lanes.to(lane.peer).next().is_none() {
            self.dialer.forget(WorkerId::from_bits(lane.peer));
        }
        lane.outbox.destroy(&mut self.rails[lane.rail]);
        match (lane.id, lane.stage) {
            (Some(id), _) if lane.retirement.has_stopped() => sink.retired(id),
            (Some(id), Stage::Halted(_, cause)) => {
                if cause.kind() == ErrorKind::Unreachable {
                    self.silent_peers.insert(lane.peer);
                }
                self.expect_finished_sends(lane.peer);
                sink.lost(id, cause);
            }
            _ => self.lanes.free(slot),
        }
    }

    pub fn maintain(&mut self, now: Instant, poller: &Poller, sink: &mut dyn Sink) -> bool {
        let (mut probed, mut has_events) = (false, false);
        for key in poller.ready() {
            probed |= key == PROBED;
            has_events |= key == EVENTS;
        }
        if has_events {
            self.registrar.devices.read_events();
        }
        if self.registrar.devices.changes() != self.seen_changes {
            self.follow_ports(now, poller);
        }
        let drained = self.take_drained(now);
        let mut moved = !drained.is_empty();
        let is_round_due = now >= self.next_round;
        let has_timeout = is_round_due || self.datagrams.next_timeout().is_some_and(|timeout| timeout <= now);
        // Answers are read before anything times out, and requests before a probe tells their senders that we have run.
        if moved || probed || has_timeout || !self.dialer.is_idle() {
            moved |= self.drain(sink);
        }
        for slot in drained {
            self.reap(slot, sink);
        }
        if probed || self.beacon.is_paused() {
            self.beacon.answer(poller);
        }
        self.advance_dials(now, sink);
        self.repeat_datagrams(now);
        self.look_at_watched(now);
        self.advance_retirements(sink);
        self.connect_waiting_jobs();
        self.rails.iter_mut().for_each(Rail::refill);
        if is_round_due {
            self.next_round = now + ROUND;
            self.round = self.round.wrapping_add(1);
            self.make_round(now);
            self.expire_datagram_replies(now);
            self.probe_quiet_peers(sink);
            self.ask_for_idle_connections();
        }
        moved | (self.datagrams.listed_count() > 0 && self.attend_datagram_lanes(sink))
    }

    fn make_round(&mut self, now: Instant) {
        for (port, rail) in self.ports.iter_mut().zip(&mut self.rails) {
            port.ud_qp.restart_if_broken(rail);
        }
        self.recall_credits();
        for slot in self.lanes.select(|lane| !lane.is_halted()) {
            let Some(lane) = self.lanes.get_mut(slot) else { continue };
            let rail = &mut self.rails[lane.rail];
            match &mut lane.stage {
                Stage::Replied(at) if *at + REPLY_LIFETIME < now => {
                    self.close(slot);
                    continue;
                }
                Stage::Introduced(rounds) => {
                    *rounds += 1;
                    if rounds.is_power_of_two() || rounds.is_multiple_of(RAREST_PROBES) {
                        lane.outbox.probe(rail);
                    }
                }
                Stage::Open => {
                    lane.idle_rounds =
                        if std::mem::take(&mut lane.heard) { 0 } else { lane.idle_rounds.saturating_add(1) };
                    // A peer that has a datagram lane is probed through that.
                    if lane.idle_rounds > 0 && (lane.is_direct || self.datagrams.open_to(lane.peer).is_none()) {
                        lane.outbox.probe(rail);
                    } else {
                        lane.outbox.ask_for_completion(rail);
                    }
                }
                _ => {}
            }
            if let Some(cause) = lane.outbox.refusal.take() {
                self.fail(slot, Error::new(ErrorKind::Unreachable, format!("cannot post a send: {cause}")));
            }
        }
    }

    /// Asks the peers that have sent nothing for a round to give credits back, on each rail that is short of them.
    fn recall_credits(&mut self) {
        for (index, rail) in self.rails.iter().enumerate() {
            let is_short = |returning| rail.windows.are_short(returning, rail.inbox.capacity());
            if !is_short(0) {
                continue;
            }
            let mut returning = 0;
            for slot in self.lanes.select(|lane| lane.rail == index && lane.is_open() && !lane.heard) {
                let Some(lane) = self.lanes.get_mut(slot).filter(|_| is_short(returning)) else { break };
                if let surplus @ 1.. = lane.outbox.credits.recall() {
                    returning += surplus;
                    lane.control_queue.push_back((kind::RECALL, Vec::new()));
                    self.lanes.list(slot);
                }
            }
        }
    }

    pub fn arm(&mut self, now: Instant) -> Duration {
        let has_posts = self.lanes.listed().any(|lane| !lane.is_blocked) || self.datagrams.listed_count() > 0;
        if has_posts || self.jobs.ended_count() > 0 || !self.rails.iter_mut().all(Rail::arm) {
            return Duration::ZERO;
        }
        let starved = self.rails.iter_mut().any(Rail::was_starved) || self.jobs.is_starved();
        let has_lanes = !self.lanes.is_empty() || !self.datagrams.is_empty();
        let has_steps = !self.halted.is_empty() || !self.dial_queue.is_empty() || self.has_retirement_to_advance();
        let chores = if starved || has_steps {
            NAP
        } else if !has_lanes && self.dialer.is_idle() && !self.beacon.is_paused() {
            Duration::MAX
        } else {
            self.next_round.saturating_duration_since(now)
        };
        let timers = self.datagrams.next_timeout().into_iter().chain(self.liveness.next_look());
        timers
            .map(|time| time.saturating_duration_since(now))
            .fold(self.dialer.next_timeout(now).min(chores), Duration::min)
    }

    /// Gives the last datagrams a moment to leave.
    pub fn wait_for_ud_qps(&mut self) {
        let start = Instant::now();
        while !self.ports.iter().all(|port| port.ud_qp.is_idle()) && start.elapsed() < NAP {
            self.reap_sends();
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        for slot in self.lanes.select(|_| true) {
            self.announce_close(slot);
        }
        for slot in self.datagrams.select(|_| true) {
            self.close_datagram_lane(slot);
        }
        self.wait_for_ud_qps();
    }
}
