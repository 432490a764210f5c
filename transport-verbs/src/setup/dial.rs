//! Dialling a peer: which paths to try, and when.
//!
//! Until the peer has answered, only the best path sends requests. If that stays silent and the peer is not
//! known to be busy, the other paths are pinged, one after the other, and one that gets its pong goes on to a request.
//! Once a connection is open, the best paths of the other rails send requests at once. One datagram lane is enough.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::dialer::{self, Backoff, Policy, Retry, State as PathStage};
use weftline_core::transport::Sink;
use weftline_core::{Address, Error, ErrorKind, Result, WorkerId, random};

use super::beacon::{Probe, Sign, remote_address};
use super::packet::Subject;
use super::{ConnectParams, Name, Purpose, Seal, port_addresses_of};
use crate::ibv::AddressHandle;
use crate::lane::LaneQps;
use crate::permits::Permit;
use crate::port_address::{Pairing, PortAddress, pairings};
use crate::state::State;

/// The pauses between the datagrams of one request, and between the attempts on one path. A lane may fail three times
/// before its welcome, since a peer that was busy for long has forgotten its reply.
pub const POLICY: Policy = Policy {
    backoff: Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(320) },
    max_attempts: 3,
};
/// How long the best paths have to themselves.
const HEAD_START: Duration = Duration::from_millis(300);
/// The time between two pings of one dial.
const PING_SPACING: Duration = Duration::from_millis(10);
/// How long the next hop has to answer. The kernel asks three times, a second apart.
const NEIGHBOR_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a peer that has had a lane is dialled although its host refuses our probes, which a firewall may do too.
const LAST_CHANCE: Duration = Duration::from_millis(600);

/// The most requests that probe a beacon at once. Each takes a descriptor.
const MAX_PROBES: usize = 256;
/// Each dial adds this to the longest pause of every request, which bounds the rate at which the worker repeats them.
const REPEAT_SPACING: Duration = Duration::from_millis(1);

pub type Dialer = dialer::Dialer<Target, Pairing, Attempt>;
pub(super) type Dial = dialer::Dial<Target, Pairing, Attempt>;

/// The paths that a dial may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    AllRails,
    /// Those from one of our rails to one address of the peer's.
    OnePath {
        rail: usize,
        remote: PortAddress,
    },
}

pub struct Target {
    pub address: Address,
    pub purpose: Purpose,
    scope: Scope,
    /// When the next path may send its first ping.
    next_ping: Instant,
}

impl Target {
    pub fn is_direct(&self) -> bool {
        self.purpose == Purpose::Direct
    }
}

/// Our part of the lane that a request asks for.
pub enum Offer {
    Datagrams,
    Connection(Box<LaneQps>),
}

pub enum Attempt {
    /// It has had no reply.
    Requesting(Box<Request>),
    /// The lane in this slot awaits its welcome.
    Introduced(usize),
}

pub struct Request {
    /// Without one, its datagrams are pings.
    pub offer: Option<Offer>,
    pub has_pong: bool,
    pub params: ConnectParams,
    pub ah: Arc<AddressHandle>,
    /// Only one path probes each of the peer's beacons.
    probe: Option<Probe>,
    /// Lets `probe` have a socket.
    permit: Option<Permit>,
    /// When to send the next datagram.
    due: Instant,
    /// The last pause; zero before the first datagram.
    pause: Duration,
    /// The sum of the pauses in which the peer was not known to be busy.
    unanswered: Duration,
}

impl Request {
    pub fn sign(&self) -> Sign {
        self.probe.as_ref().map_or(Sign::None, Probe::last)
    }

    /// Why the probes show that the peer's process is gone, if they do.
    fn finds_peer_gone(&mut self, had_a_lane: bool) -> Option<&'static str> {
        match self.probe.as_mut()?.look() {
            Sign::Gone => Some("the peer's process ended before it answered"),
            Sign::Refused if had_a_lane && self.unanswered >= LAST_CHANCE => {
                Some("the peer's process is gone: it does not answer, and its host says that nothing listens")
            }
            _ => None,
        }
    }
}

/// What the paths of a dial have found so far.
#[derive(Clone, Copy)]
struct Findings {
    is_peer_busy: bool,
    /// Whether a best path may send requests: a connection is open, or no other path sends any.
    may_request: bool,
}

pub(super) fn request_on(dial: &mut Dial, path: usize) -> Option<&mut Request> {
    match dial.attempt_mut(path)? {
        Attempt::Requesting(request) => Some(request),
        Attempt::Introduced(_) => None,
    }
}

fn requests(dial: &Dial) -> impl Iterator<Item = &Request> {
    dial.paths().iter().filter_map(|path| match path.attempt()? {
        Attempt::Requesting(request) => Some(&**request),
        Attempt::Introduced(_) => None,
    })
}

/// Whether a path that rules this one out is a lane, or is about to be: one that shares a port with it, or any if the
/// dial is for a datagram lane.
pub(super) fn has_rival(dial: &Dial, path: usize) -> bool {
    let own = dial.paths()[path].route;
    dial.paths().iter().enumerate().any(|(place, other)| {
        let is_ahead = match &other.state {
            PathStage::Connecting(Attempt::Requesting(request)) => request.has_pong && request.offer.is_some(),
            PathStage::Connecting(Attempt::Introduced(_)) | PathStage::Finished => true,
            _ => false,
        };
        let shares_port = other.route.rail == own.rail || other.route.port_address.rail == own.port_address.rail;
        place != path && is_ahead && (shares_port || dial.target.purpose == Purpose::Datagrams)
    })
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
        let sign = request_on(dial, path).map(|request| request.sign());
        if is_undecided(dial, path) && !matches!(sign, Some(Sign::Busy | Sign::MadeProgress)) {
            dial.fail(path, Error::new(ErrorKind::Unreachable, why), Retry::Never, now);
        }
    }
}

impl State {
    /// Dials the peer at `ports` and at those of its address. Attempts that are under way go on, and the others start
    /// afresh unless one of their ports has a lane.
    pub fn dial(&mut self, peer: &Address, ports: &[PortAddress], (purpose, scope): (Purpose, Scope), now: Instant) {
        if self.dialer.active(peer.id()).is_some_and(|dial| dial.target.purpose != purpose) {
            self.abandon_dial(peer.id());
        }
        let next_ping = self.dialer.active(peer.id()).map_or(now + HEAD_START, |dial| dial.target.next_ping);
        let dial = self.dialer.start(peer.id(), Target { address: peer.clone(), purpose, scope, next_ping }, now);
        self.dialer.put(peer.id(), dial);
        self.add_paths(peer.id().bits(), &[ports, &port_addresses_of(peer)].concat(), now);
        self.advance_dial(peer.id(), now);
    }

    /// Adds the paths to these ports of a peer that is being dialled, if they are new, and makes the dial due.
    pub(super) fn add_paths(&mut self, name: Name, remotes: &[PortAddress], now: Instant) {
        let rails = self.ports.iter().map(|port| (port.device.index, port.origins()));
        let ends = |pairing: &Pairing| (pairing.rail, pairing.origin.location, pairing.port_address);
        self.dialer.update(WorkerId::from_bits(name), |dial| {
            let pairings = match dial.target.scope {
                Scope::AllRails => pairings(rails, remotes),
                Scope::OnePath { rail, remote } => {
                    let only = rails
                        .enumerate()
                        .map(|(at, (number, origins))| (number, if at == rail { origins } else { &[] }));
                    pairings(only, &[remote])
                }
            };
            for pairing in pairings {
                match dial.paths().iter().position(|path| ends(&path.route) == ends(&pairing)) {
                    Some(path) => dial.route_mut(path).preferred |= pairing.preferred,
                    None => dial.add(pairing, now),
                }
            }
            dial.wake_at(now);
        });
    }

    pub fn stop_dialling(&mut self, peer: WorkerId) {
        self.silent_peers.remove(&peer.bits());
        self.dial_queue.remove(peer);
        self.abandon_dial(peer);
    }

    fn abandon_dial(&mut self, peer: WorkerId) {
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
            self.advance_or_end_dial(peer, now, sink);
        }
        self.start_queued_dials(now);
    }

    pub fn advance_or_end_dial(&mut self, peer: WorkerId, now: Instant, sink: &mut dyn Sink) {
        self.advance_dial(peer, now);
        if !self.dialer.active(peer).is_some_and(Dial::is_exhausted) {
            return;
        }
        self.dialer.stop(peer);
        // A lane that has failed counts until it is reported lost, after its last frames, which may say why.
        if self.datagrams.known_to(peer.bits()).is_some_and(|lane| lane.id.is_some()) {
            // Its paths would double what a quiet peer costs.
            self.dialer.forget(peer);
        } else if self.lanes.to(peer.bits()).all(|(_, lane)| lane.id.is_none()) && !self.dial_queue.holds(peer) {
            sink.unreachable(peer);
        }
    }

    fn advance_dial(&mut self, peer: WorkerId, now: Instant) {
        let Some(mut dial) = self.dialer.take(peer) else { return };
        give_up_if_peer_is_gone(&mut dial, self.silent_peers.contains(&peer.bits()), now);
        let mut findings = self.findings(&dial);
        for path in 0..dial.paths().len() {
            if !is_undecided(&dial, path) {
                continue;
            }
            let was_waiting = dial.paths()[path].attempt().is_none();
            if let Err(error) = self.advance_path(&mut dial, path, findings, now) {
                dial.fail(path, error, Retry::Never, now);
            } else if was_waiting && dial.paths()[path].attempt().is_some() {
                findings = self.findings(&dial);
            }
        }
        self.dialer.put(peer, dial);
    }

    fn findings(&self, dial: &Dial) -> Findings {
        let awaits_welcome = dial.find(|attempt| matches!(attempt, Attempt::Introduced(_))).is_some();
        let has_offer = awaits_welcome || requests(dial).any(|request| request.offer.is_some());
        let has_connection = self.lanes.open_to(dial.target.address.id().bits()).next().is_some();
        Findings {
            is_peer_busy: awaits_welcome || requests(dial).any(|request| request.sign() == Sign::Busy),
            may_request: !has_offer || (has_connection && dial.target.purpose != Purpose::Datagrams),
        }
    }

    fn advance_path(&mut self, dial: &mut Dial, path: usize, findings: Findings, now: Instant) -> Result<()> {
        let (name, pairing) = (dial.target.address.id().bits(), dial.paths()[path].route);
        let (rail, remote) = (pairing.rail, pairing.port_address);
        let mut lanes = self.lanes.open_to(name).map(|(_, lane)| (lane.rail, lane.params.port_address));
        let rival = lanes.find(|(own, theirs)| *own == rail || theirs.rail == remote.rail);
        drop(lanes);
        let is_direct = self.lanes.open_to(name).any(|(_, lane)| lane.is_direct);
        let has_datagram_lane = self.datagrams.open_to(name).is_some();
        let is_superseded = match dial.target.purpose {
            Purpose::Datagrams => is_direct || has_datagram_lane,
            Purpose::Direct => !is_direct && has_datagram_lane,
            Purpose::Promotion | Purpose::Necessity => !has_datagram_lane,
        };
        match rival.filter(|_| dial.target.purpose != Purpose::Datagrams) {
            _ if is_superseded => reject(dial, path, "it was no longer needed", now),
            Some(ends) if ends == (rail, remote) => drop(dial.finish(path)),
            Some(_) => reject(dial, path, "one of its ports has a lane already", now),
            None if dial.is_due(path, now) => self.begin_if_its_turn(dial, path, findings, now)?,
            None => {}
        }
        let Some(request) = request_on(dial, path) else { return Ok(()) };
        if request.offer.is_none() && (request.has_pong || (pairing.preferred && findings.may_request)) {
            // The end of the rival's attempt wakes the dial.
            if has_rival(dial, path) {
                return Ok(());
            }
            self.make_offer(dial, path, now)?;
        }
        self.repeat_if_due(dial, path, findings, now)
    }

    fn begin_if_its_turn(&mut self, dial: &mut Dial, path: usize, findings: Findings, now: Instant) -> Result<()> {
        let Pairing { rail, origin, port_address, preferred } = dial.paths()[path].route;
        let is_first_ping = !(preferred && findings.may_request) && dial.paths()[path].last_error().is_none();
        if is_first_ping {
            // The path that has found the peer busy wakes the dial.
            if findings.is_peer_busy {
                return Ok(());
            }
            if now < dial.target.next_ping {
                dial.wake_at(dial.target.next_ping);
                return Ok(());
            }
            dial.target.next_ping = now + PING_SPACING;
        }
        let (port, unreachable) = (&self.ports[rail], |why: &str| Error::new(ErrorKind::Unreachable, why));
        if let Some(port_error) = port.device.port_error().strip_prefix("; ") {
            return Err(unreachable(port_error));
        }
        let (origin, own) =
            port.find(origin.location).ok_or_else(|| unreachable("the port has another address now"))?;
        let Some(ah) = port.device.try_create_ah(&origin, &port_address.location)? else {
            let error = unreachable("its next hop does not answer ARP or neighbor discovery");
            dial.fail(path, error, Retry::For(NEIGHBOR_TIMEOUT.min(port.device.tuning.connect_timeout)), now);
            return Ok(());
        };
        let is_probed = |other: &Request| {
            other.probe.is_some() && remote_address(&other.params.to) == remote_address(&port_address)
        };
        let request = Request {
            offer: None,
            has_pong: false,
            params: self.params(rail, own, port_address, u64::from_le_bytes(random()?)),
            ah: Arc::new(ah),
            probe: (!requests(dial).any(is_probed)).then(Probe::default),
            permit: None,
            due: now,
            pause: Duration::ZERO,
            unanswered: Duration::ZERO,
        };
        dial.begin(path, Attempt::Requesting(Box::new(request)));
        Ok(())
    }

    /// Has a path go from pings to requests.
    fn make_offer(&mut self, dial: &mut Dial, path: usize, now: Instant) -> Result<()> {
        let (rail, name) = (dial.paths()[path].route.rail, dial.target.address.id().bits());
        if !self.has_room_for(rail, dial.target.purpose) {
            return Err(Error::new(ErrorKind::Cancelled, "this worker holds as many connections there as it may"));
        }
        let offer = match dial.target.purpose {
            Purpose::Datagrams => Offer::Datagrams,
            purpose => match LaneQps::new(&mut self.rails[rail], &self.ports[rail].device, purpose) {
                Err(_) if self.may_fall_back(name, purpose) => {
                    dial.target.purpose = Purpose::Datagrams;
                    Offer::Datagrams
                }
                made => Offer::Connection(Box::new(made?)),
            },
        };
        let purpose = dial.target.purpose;
        let Some(request) = request_on(dial, path) else { return Ok(()) };
        request.params.purpose = purpose;
        if let Offer::Connection(qps) = request.offer.insert(offer) {
            request.params.qps = qps.numbers();
        }
        request.probe.get_or_insert_default();
        request.due = now;
        request.pause = Duration::ZERO;
        if request.has_pong {
            request.unanswered = Duration::ZERO;
        }
        Ok(())
    }

    /// Sends a path's datagram and probes its peer, or says why the path is given up.
    fn repeat_if_due(&mut self, dial: &mut Dial, path: usize, findings: Findings, now: Instant) -> Result<()> {
        let (rail, address) = (dial.paths()[path].route.rail, &dial.target.address);
        let (name, secret) = (address.id().bits(), address.secret());
        let ping_pause = PING_SPACING * dial.paths().len() as u32;
        let has_run = requests(dial).any(|request| matches!(request.sign(), Sign::Busy | Sign::MadeProgress));
        let Some(request) = request_on(dial, path) else { return Ok(()) };
        if now >= request.due {
            let (device, is_repeat) = (&self.ports[rail].device, !request.pause.is_zero());
            let over_ip = device.tuning.beacon;
            let is_peer_busy =
                if request.probe.is_some() { request.sign() == Sign::Busy } else { findings.is_peer_busy };
            if is_repeat && request.probe.is_some() && self.dial_probes.taken() < MAX_PROBES {
                request.permit.get_or_insert_with(|| self.dial_probes.take());
            }
            // More datagrams would only use up a busy peer's buffers.
            if !is_peer_busy || !is_repeat {
                if request.unanswered >= device.tuning.connect_timeout {
                    let why = match has_run {
                        false => "the peer is gone, cannot be reached, or has made no progress",
                        true => "the peer runs, so the fabric does not carry datagrams between these ports",
                    };
                    let (waited, port_error) = (request.unanswered, device.port_error());
                    let message = format!("no answer in {waited:.1?} (WEFTLINE_CONNECT_TIMEOUT): {why}{port_error}");
                    return Err(Error::new(ErrorKind::Unreachable, message));
                }
                let subject = if request.offer.is_some() { Subject::Request } else { Subject::Ping };
                let datagram = Seal::of(secret).datagram(subject, &request.params);
                self.send_datagram(rail, &request.ah, &datagram, &request.params.to);
                // Until its probe has a socket, the peer may be computing for all that is known.
                if request.probe.is_none() || request.permit.is_some() {
                    request.unanswered += request.pause;
                }
                request.pause = POLICY.backoff.after(request.pause);
                if request.pause == POLICY.backoff.longest {
                    request.pause = request.pause.max(REPEAT_SPACING * self.dialer.active_count() as u32);
                }
                if subject == Subject::Ping {
                    request.pause = request.pause.max(ping_pause);
                }
            }
            if let Some(probe) = request.probe.as_mut().filter(|_| is_repeat && request.permit.is_some()) {
                if probe.finds_queue_full(&request.params.to) {
                    request.unanswered = Duration::ZERO;
                }
                probe.again(name, &request.params.to, over_ip);
            }
            request.due = now + request.pause;
        }
        let due = request.due;
        dial.wake_at(due);
        Ok(())
    }

    /// Notes that the lane in `slot` has opened or has failed, if it is one that awaited its welcome.
    pub fn introduction_ended(&mut self, name: Name, slot: usize, outcome: Result<()>) {
        self.dialer.update(WorkerId::from_bits(name), |dial| {
            let Some(path) = dial.find(|attempt| matches!(attempt, Attempt::Introduced(at) if *at == slot)) else {
                return;
            };
            match outcome {
                Ok(()) => {
                    dial.finish(path);
                    dial.target.next_ping = Instant::now() + HEAD_START;
                }
                Err(error) => {
                    let error = Error::new(ErrorKind::Unreachable, error.to_string());
                    dial.fail(path, error, Retry::Limited, Instant::now());
                }
            }
        });
    }
}
