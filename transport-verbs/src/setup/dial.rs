//! Dialling a peer: a connect request on each path to it, repeated until it has a reply or is given up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::dialer::{self, Backoff, Policy, Retry, State as PathStage};
use weftline_core::handshake::{WIRE_VERSION, other_release};
use weftline_core::report::{PathReport, PathState};
use weftline_core::transport::Sink;
use weftline_core::{Address, Error, ErrorKind, Result, WorkerId, random};

use super::beacon::{Probe, Sign};
use super::packet::{Subject, Unchecked};
use super::{ConnectParams, Name, Seal, port_addresses_of};
use crate::ibv::AddressHandle;
use crate::lane::{Lane, LaneQps, Stage};
use crate::outbox::kind;
use crate::port_address::{Pairing, PortAddress, pairings};
use crate::state::State;

/// The pauses between the datagrams of one request, and between the attempts on one path. A lane may fail three times
/// before its welcome, since a peer that was busy for long has forgotten its reply.
pub const POLICY: Policy = Policy {
    backoff: Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(320) },
    max_attempts: 3,
};
/// How long the preferred paths have to themselves.
const HEAD_START: Duration = Duration::from_millis(300);
/// How long a path is left to a request of the peer's that crosses ours.
const DEFERENCE: Duration = Duration::from_secs(1);
/// How long a peer that has had a lane is dialled although its host refuses our probes, which a firewall may do too.
const LAST_CHANCE: Duration = Duration::from_millis(600);

pub type Dialer = dialer::Dialer<Address, Pairing, Attempt>;
type Dial = dialer::Dial<Address, Pairing, Attempt>;

pub enum Attempt {
    /// It has had no reply.
    Requesting(Box<Request>),
    /// The lane in this slot awaits its welcome.
    Introduced(usize),
}

pub struct Request {
    qps: LaneQps,
    params: ConnectParams,
    ah: Arc<AddressHandle>,
    probe: Probe,
    /// When to send the next datagram.
    due: Instant,
    /// The last pause; zero before the first datagram.
    pause: Duration,
    /// The sum of the pauses in which the peer was not known to be busy.
    unanswered: Duration,
}

impl Request {
    /// Why the probes show that the peer's process is gone, if they do.
    fn finds_peer_gone(&mut self, had_a_lane: bool) -> Option<&'static str> {
        match self.probe.look() {
            Sign::Gone => Some("the peer's process ended before it answered"),
            Sign::Refused if had_a_lane && self.unanswered >= LAST_CHANCE => {
                Some("the peer's process is gone: it does not answer, and its host says that nothing listens")
            }
            _ => None,
        }
    }
}

fn request_on(dial: &mut Dial, path: usize) -> Option<&mut Request> {
    match dial.attempt_mut(path)? {
        Attempt::Requesting(request) => Some(request),
        Attempt::Introduced(_) => None,
    }
}

/// Whether a path waits for its turn or for a reply, and so has no lane yet.
fn is_undecided(dial: &Dial, path: usize) -> bool {
    matches!(dial.paths()[path].state, PathStage::Waiting(_) | PathStage::Connecting(Attempt::Requesting(_)))
}

/// Gives up a path that has not failed, but is of no use.
fn reject(dial: &mut Dial, path: usize, why: &str, now: Instant) {
    dial.fail(path, Error::new(ErrorKind::Cancelled, why), Retry::Never, now);
}

/// If one path's probe finds the peer's process gone, gives up every path whose own probe has not seen it alive.
/// A link-local path, for one, cannot be probed.
fn give_up_if_peer_is_gone(dial: &mut Dial, had_a_lane: bool, now: Instant) {
    let paths = 0..dial.paths().len();
    let verdicts = paths.clone().map(|path| request_on(dial, path)?.finds_peer_gone(had_a_lane));
    let Some(why) = verdicts.fold(None, Option::or) else { return };
    for path in paths {
        let sign = request_on(dial, path).map(|request| request.probe.last());
        if is_undecided(dial, path) && !matches!(sign, Some(Sign::Busy | Sign::MadeProgress)) {
            dial.fail(path, Error::new(ErrorKind::Unreachable, why), Retry::Never, now);
        }
    }
}

impl State {
    /// Attempts that are under way go on, and the others start afresh unless one of their ports has a lane.
    pub fn dial(&mut self, peer: &Address, now: Instant) {
        let dial = self.dialer.start(peer.id(), peer.clone(), now);
        self.dialer.put(peer.id(), dial);
        self.add_paths(peer.id().bits(), &port_addresses_of(peer), now);
        self.advance_dial(peer.id(), now);
    }

    /// Adds the paths to these ports of a peer that is being dialled, if they are new, and makes the dial due.
    pub(super) fn add_paths(&mut self, name: Name, remotes: &[PortAddress], now: Instant) {
        let origins = self.registrar.devices.iter().take(self.rails.len()).map(|device| &device.origins[..]);
        let ends = |pairing: &Pairing| (pairing.rail, pairing.origin.location, pairing.port_address);
        self.dialer.update(WorkerId::from_bits(name), |dial| {
            for pairing in pairings(origins, remotes) {
                if dial.paths().iter().all(|path| ends(&path.route) != ends(&pairing)) {
                    dial.add(pairing, if pairing.preferred { now } else { now + HEAD_START });
                }
            }
            dial.wake_at(now);
        });
    }

    pub fn stop_dialling(&mut self, peer: WorkerId) {
        self.ah_caches.remove(&peer.bits());
        let Some(mut dial) = self.dialer.take(peer) else { return };
        for path in 0..dial.paths().len() {
            if let Some(&Attempt::Introduced(slot)) = dial.paths()[path].attempt() {
                self.close(slot);
            }
            if dial.paths()[path].is_live() {
                reject(&mut dial, path, "it was no longer needed", Instant::now());
            }
        }
        dial.stop();
        self.dialer.put(peer, dial);
    }

    /// Brings each dial that is due further, and reports those that have ended without a lane.
    pub fn advance_dials(&mut self, now: Instant, sink: &mut dyn Sink) {
        for peer in self.dialer.due(now) {
            self.advance_dial(peer, now);
            if self.dialer.active(peer).is_some_and(Dial::is_exhausted) {
                self.dialer.stop(peer);
                // A halted lane counts until it is reported lost, after its last frames, which may say why.
                if self.lanes_to(peer.bits()).all(|(_, lane)| lane.id.is_none()) {
                    sink.unreachable(peer);
                }
            }
        }
    }

    fn advance_dial(&mut self, peer: WorkerId, now: Instant) {
        let Some(mut dial) = self.dialer.take(peer) else { return };
        give_up_if_peer_is_gone(&mut dial, self.ah_caches.contains_key(&peer.bits()), now);
        for path in 0..dial.paths().len() {
            if is_undecided(&dial, path)
                && let Err(error) = self.advance_path(&mut dial, path, now)
            {
                dial.fail(path, error, Retry::Never, now);
            }
        }
        self.dialer.put(peer, dial);
    }

    fn advance_path(&mut self, dial: &mut Dial, path: usize, now: Instant) -> Result<()> {
        let (name, pairing) = (dial.target.id().bits(), dial.paths()[path].route);
        let (rail, remote) = (pairing.rail, pairing.port_address);
        let mut lanes = self.open_lanes(name).map(|(_, lane)| (lane.rail, lane.params.port_address));
        let rival = lanes.find(|(own, theirs)| *own == rail || theirs.rail == remote.rail);
        drop(lanes);
        match rival {
            Some(ends) if ends == (rail, remote) => drop(dial.finish(path)),
            Some(_) => reject(dial, path, "one of its ports has a lane already", now),
            None if dial.is_due(path, now) => dial.begin(path, self.begin_request(name, &pairing, now)?),
            None => {}
        }
        let seal = Seal::of(dial.target.secret());
        if let Some(request) = request_on(dial, path) {
            if now >= request.due {
                self.repeat_request(name, rail, seal, request, now)?;
            }
            let due = request.due;
            dial.wake_at(due);
        }
        Ok(())
    }

    fn begin_request(&mut self, name: Name, pairing: &Pairing, now: Instant) -> Result<Attempt> {
        let (&Pairing { rail, origin, port_address, .. }, device) = (pairing, &self.registrar.devices[pairing.rail]);
        let ah = match self.ah_caches.get_mut(&name) {
            Some(cache) => cache.find_or_create(device, pairing)?,
            None => Arc::new(device.create_ah(&origin, &port_address.location)?),
        };
        let qps = LaneQps::new(&mut self.rails[rail], device)?;
        let params = self.params(rail, &origin, port_address, (u64::from_le_bytes(random()?), 0), qps.numbers());
        let (pause, unanswered) = (Duration::ZERO, Duration::ZERO);
        let request = Request { qps, params, ah, probe: Probe::default(), due: now, pause, unanswered };
        Ok(Attempt::Requesting(Box::new(request)))
    }

    /// Sends a request's datagram again and probes its peer, or says why the request is given up.
    fn repeat_request(
        &mut self,
        name: Name,
        rail: usize,
        seal: Seal,
        request: &mut Request,
        now: Instant,
    ) -> Result<()> {
        let (device, sign) = (&self.registrar.devices[rail], request.probe.last());
        let is_repeat = !request.pause.is_zero();
        // More datagrams would only use up a busy peer's buffers.
        if sign != Sign::Busy {
            if request.unanswered >= device.tuning.connect_timeout {
                let why = match sign {
                    Sign::None | Sign::Refused => "the peer is gone, cannot be reached, or has made no progress",
                    _ => "the peer runs, so the fabric does not carry datagrams between these ports",
                };
                let (waited, port_error) = (request.unanswered, device.port_error());
                let message = format!("no answer in {waited:.1?} (WEFTLINE_CONNECT_TIMEOUT): {why}{port_error}");
                return Err(Error::new(ErrorKind::Unreachable, message));
            }
            let datagram = seal.datagram(Subject::Request, &request.params);
            self.ud_qps[rail].send(&mut self.rails[rail], &request.ah, request.params.to.queue_pair, &datagram);
            request.unanswered += request.pause;
            request.pause = POLICY.backoff.after(request.pause);
        }
        if is_repeat {
            if request.probe.finds_queue_full(&request.params.to) {
                request.unanswered = Duration::ZERO;
            }
            request.probe.again(name, &request.params.to, device.tuning.beacon);
        }
        request.due = now + request.pause;
        Ok(())
    }

    pub(super) fn on_reply(&mut self, datagram: &Unchecked<'_>) {
        let peer = WorkerId::from_bits(datagram.params.name);
        let Some(mut dial) = self.dialer.take(peer) else { return };
        let is_answered = |attempt: &Attempt| matches!(attempt, Attempt::Requesting(request) if request.params.token == datagram.params.token);
        if let Some(path) = dial.find(is_answered)
            && datagram.is_sealed_with(Seal::of(dial.target.secret()))
            && let Err(error) = self.follow_reply(&mut dial, path, datagram)
        {
            dial.fail(path, error, Retry::Never, Instant::now());
        }
        self.dialer.put(peer, dial);
    }

    /// Makes the lane of a path whose request has had this reply, and sends our introduction on it.
    fn follow_reply(&mut self, dial: &mut Dial, path: usize, reply: &Unchecked<'_>) -> Result<()> {
        if reply.version() != WIRE_VERSION {
            return Err(other_release(reply.version()));
        }
        if reply.subject != Subject::Reply {
            let message = "the peer could not make its queue pairs; check its `ulimit -l`";
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let pairing = dial.paths()[path].route;
        let has_port_in_use = dial.paths().iter().any(|other| {
            matches!(other.state, PathStage::Connecting(Attempt::Introduced(_)) | PathStage::Finished)
                && (other.route.rail == pairing.rail || other.route.port_address.rail == pairing.port_address.rail)
        });
        let (false, Some(Attempt::Requesting(request))) = (has_port_in_use, dial.finish(path)) else {
            dial.postpone(path, Instant::now() + DEFERENCE);
            return Ok(());
        };
        let (params, seal) = (reply.params, Seal::of(dial.target.secret()));
        let (home, route) = ((pairing.rail, &self.registrar.devices[pairing.rail]), (request.ah, self.path(&pairing)));
        let mut lane = Lane::new(home, request.qps, (params.name, params, seal), route, Stage::Introduced)?;
        lane.control_queue.push_back((kind::INTRODUCTION, seal.wrap(kind::INTRODUCTION, &params, self.address())));
        lane.send_controls(&mut self.rails[pairing.rail]);
        dial.begin(path, Attempt::Introduced(self.add_lane(lane)));
        Ok(())
    }

    /// Notes that the lane in `slot` has opened or has failed, if it is one that awaited its welcome.
    pub fn introduction_ended(&mut self, name: Name, slot: usize, outcome: Result<()>) {
        self.dialer.update(WorkerId::from_bits(name), |dial| {
            match (dial.find(|attempt| matches!(attempt, Attempt::Introduced(at) if *at == slot)), outcome) {
                (Some(path), Ok(())) => drop(dial.finish(path)),
                (Some(path), Err(error)) => {
                    let error = Error::new(ErrorKind::Unreachable, error.to_string());
                    dial.fail(path, error, Retry::Limited, Instant::now());
                }
                (None, _) => {}
            }
        });
    }

    /// Settles a request that may cross ours between the same two ports. Returns whether to reply to it.
    pub(super) fn yields_to(&mut self, rail: usize, theirs: &ConnectParams) -> bool {
        let (leads, now) = (self.name < theirs.name, Instant::now());
        let settle = |dial: &mut Dial| {
            let crosses = |&path: &usize| {
                let route = dial.paths()[path].route;
                dial.paths()[path].is_live()
                    && route.rail == rail
                    && route.port_address.rail == theirs.port_address.rail
            };
            let crossing: Vec<usize> = (0..dial.paths().len()).filter(crosses).collect();
            if leads && crossing.iter().any(|&path| request_on(dial, path).is_some()) {
                return false;
            }
            for path in crossing {
                dial.postpone(path, now + DEFERENCE);
            }
            true
        };
        let yields = self.dialer.update(WorkerId::from_bits(theirs.name), settle).unwrap_or(true);
        if !yields {
            // Our request may be on a dead path, and this one has just been shown to work.
            self.add_paths(theirs.name, &[theirs.port_address], now);
        }
        yields
    }

    pub fn paths(&self, peer: &Address) -> Vec<PathReport> {
        let Some(dial) = self.dialer.get(peer.id()) else { return Vec::new() };
        if dial.paths().is_empty() {
            let theirs: Vec<_> = port_addresses_of(peer).iter().map(|remote| remote.location.to_string()).collect();
            let why =
                format!("no port here has an address of the same kind as the peer's, which are: {}", theirs.join(", "));
            return vec![PathReport::new(self.transport, "", PathState::Rejected, why)];
        }
        let report = |path: &dialer::Path<Pairing, Attempt>| {
            let (state, reason) = match &path.state {
                PathStage::Finished => return None,
                PathStage::Waiting(_) => (PathState::Trying, "waiting for its turn".into()),
                PathStage::Connecting(Attempt::Requesting(request)) if request.probe.last() != Sign::Busy => {
                    (PathState::Trying, "waiting for an answer".into())
                }
                PathStage::Connecting(_) => (PathState::Trying, "waiting for the peer to make progress".into()),
                PathStage::Failed(why) if why.kind() == ErrorKind::Cancelled => (PathState::Rejected, why.to_string()),
                PathStage::Failed(why) => (PathState::Failed, why.to_string()),
            };
            Some(PathReport::new(self.transport, self.path(&path.route), state, reason))
        };
        dial.paths().iter().filter_map(report).collect()
    }
}
