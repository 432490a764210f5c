//! Dialling one peer: which candidates of its plan to race, when to repeat or drop them, and when the peer is
//! unreachable.

use std::time::{Duration, Instant};

use weftline_core::dialer::{self, Backoff, Policy, Retry};
use weftline_core::handshake::{self, Stage};
use weftline_core::{Address, Error, ErrorKind, WorkerId};

use super::attempt::{self, Purpose};
use super::{Attempt, Linker};
use crate::plan::{Candidate, Plan, Rail};

pub const POLICY: Policy =
    Policy { backoff: Backoff { first: Duration::from_millis(20), longest: Duration::from_secs(1) }, max_attempts: 3 };
/// How long one attempt gets to connect. The kernel's own SYNs grow far apart after that, so a new attempt is quicker.
const FAIR_TRY: Duration = Duration::from_millis(3500);
/// An attempt gets this long even if the deadline comes sooner.
const SHORTEST_TRY: Duration = Duration::from_secs(1);
/// How long a spare attempt or an offer waits for the peer's first answer.
const BRIEF_TRY: Duration = Duration::from_millis(500);
/// A port starts a spare attempt this often, and this many at once, which bounds the descriptors that they hold.
const SPARE_INTERVAL: Duration = Duration::from_millis(60);
const SPARE_BURST: u32 = 8;
const LONGEST_SPARE_PAUSE: Duration = Duration::from_secs(8);
/// When a peer that we have met refuses every candidate, it is most likely gone. It gets this long to dial us.
const REFUSED_GRACE: Duration = Duration::from_millis(700);
/// A dial is looked at this often. A gap of twice that means that the program was away, and does not count.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

type Dial = dialer::Dial<Target, Route, usize>;

/// A candidate, and what its dial has made of it.
pub struct Route {
    pub candidate: Candidate,
    /// Whether its next attempt is a [SYN probe](weftline_core::syn_probe), since the last had no answer.
    probes_next: bool,
    /// Whether it waits only because it is spare.
    is_parked: bool,
}

/// The peer of a dial.
pub struct Target {
    address: Address,
    pub purpose: Purpose,
    pub several_rails: bool,
    /// Whether the peer can only be on this host.
    local: bool,
    /// Whether the peer had lanes when the dial began, so that the dial is for the rails that it lacks.
    had_lanes: bool,
    /// Whether a handshake with the peer has ever succeeded.
    was_met: bool,
    /// Whether a SYN probe has found the peer's accept queue full.
    was_busy: bool,
    /// Until when failed attempts are repeated.
    deadline: Instant,
    last_look: Instant,
}

impl Target {
    /// Notes a look at the dial, and moves the deadline past any time in which the worker made no progress.
    fn note_look(&mut self, now: Instant) {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.last_look, now));
        if gap > 2 * LOOK_INTERVAL {
            self.deadline += gap - LOOK_INTERVAL;
        }
    }

    fn retry_after(&self, error: &Error, has_lane: bool, now: Instant) -> Retry {
        match error.kind() {
            _ if self.purpose != Purpose::Connect || now >= self.deadline => Retry::Never,
            // What answered is not the peer, or is of another release.
            ErrorKind::Protocol | ErrorKind::Address | ErrorKind::Unavailable => Retry::Never,
            // A further rail that has no answer is not worth a descriptor for so long.
            ErrorKind::TimedOut if has_lane && !self.was_busy => Retry::Never,
            // No firewall stands in the way of these, so a refusal means that the peer is gone.
            ErrorKind::Closed | ErrorKind::PeerFailed if self.local || self.was_met => handshake::retry_after(error),
            _ => Retry::Always,
        }
    }
}

impl Linker {
    /// Dials each candidate that is not being tried already, and that no lane makes needless.
    pub fn connect(&mut self, peer: &Address, now: Instant) {
        let had_lanes = !self.records.entry(peer.id()).or_default().lanes.is_empty();
        let is_first = |dial: &Dial| dial.target.purpose == Purpose::Connect && !dial.target.had_lanes;
        if had_lanes || !self.dialer.active(peer.id()).is_some_and(is_first) {
            self.start_dial(peer, self.plan(peer), Purpose::Connect, now);
        }
    }

    pub(super) fn start_dial(&mut self, peer: &Address, plan: Plan, purpose: Purpose, now: Instant) {
        let target = Target {
            address: peer.clone(),
            purpose,
            several_rails: plan.has_several_rails(),
            local: plan.is_local(),
            had_lanes: !self.lanes(peer.id()).is_empty(),
            was_met: self.records.get(&peer.id()).is_some_and(|record| record.whole.is_some()),
            was_busy: false,
            deadline: now + self.host.connect_timeout,
            last_look: now,
        };
        let mut dial = self.dialer.start(peer.id(), target, now);
        add_candidates(&mut dial, plan, now);
        self.advance_paths(&mut dial, now);
        self.dialer.put(peer.id(), dial);
    }

    pub fn stop_connecting(&mut self, peer: WorkerId) {
        self.dialer.stop(peer);
        self.awaited.remove(&peer);
        self.acceptor.attempts.remove_all(peer);
    }

    /// Records a proven peer's whole address, and adds the candidates that a dial to its short name lacked.
    pub(super) fn learn(&mut self, whole: &Address, now: Instant) {
        let record = self.records.entry(whole.id()).or_default();
        if record.whole.is_some() {
            return;
        }
        record.whole = Some(whole.clone());
        if self.dialer.active(whole.id()).is_some_and(|dial| dial.target.address != *whole) {
            let plan = self.plan(whole);
            self.dialer.update(whole.id(), |dial| {
                dial.target.several_rails = plan.has_several_rails();
                add_candidates(dial, plan, now);
            });
        }
    }

    /// Takes a socket out of the handshake, with the `error` that ended it if one did, and tells its peer's dial.
    pub(super) fn end_attempt(&mut self, key: usize, error: Option<Error>, now: Instant) -> Attempt {
        let attempt = self.acceptor.attempts.remove(key);
        let Some(peer) = attempt.peer() else { return attempt };
        let (has_lane, timeout) = (!self.lanes(peer).is_empty(), self.host.connect_timeout);
        self.dialer.update(peer, |dial| {
            dial.target.note_look(now);
            match (dial.find(|&other| other == key), error) {
                (Some(path), Some(error)) => {
                    // It had reached the peer, and has timed out while it waited. The search for a path starts anew.
                    if attempt.is_connected() && error.kind() == ErrorKind::System && now - attempt.started > timeout {
                        dial.target.deadline = now + timeout;
                    }
                    let retry = dial.target.retry_after(&error, has_lane, now);
                    dial.fail(path, error, retry, now);
                }
                (Some(path), None) if attempt.state.is_probe => {
                    dial.target.was_busy = true;
                    dial.target.deadline = now + timeout;
                    dial.postpone(path, now);
                }
                (Some(path), None) => _ = dial.finish(path),
                (None, _) => {}
            }
            dial.wake_at(now);
        });
        attempt
    }

    /// Drops the dial's needless candidates, starts those that are due, and times out those that do not connect.
    fn advance_paths(&mut self, dial: &mut Dial, now: Instant) {
        let peer = dial.target.address.id();
        let lanes: Vec<Rail> = self.lanes(peer).iter().map(|lane| lane.0).collect();
        if lanes.is_empty() && dial.target.purpose == Purpose::Connect {
            self.awaited.insert(peer);
        } else {
            self.awaited.remove(&peer);
        }
        dial.target.note_look(now);
        dial.wake_at(now + LOOK_INTERVAL);
        // The rails on which a better candidate has connected, and waits for the peer to make progress.
        let mut held: Vec<Rail> = Vec::new();
        for index in 0..dial.paths().len() {
            let path = &dial.paths()[index];
            let Candidate { rail, last_resort, .. } = path.route.candidate;
            let yields_to = |rails: &[Rail]| rails.iter().any(|other| last_resort || other.conflicts(rail));
            // After our introduction, the peer may already count the connection as a lane.
            let attempt = path.attempt().map(|&key| &self.acceptor.attempts[key]);
            let introduced = attempt.is_some_and(|attempt| attempt.handshake.stage() == Stage::AwaitingVerdict);
            if yields_to(&lanes) && path.is_live() && !introduced {
                if let Some(key) = dial.finish(index) {
                    self.acceptor.attempts.remove(key);
                }
                continue;
            }
            let is_spare = yields_to(&held);
            if !is_spare && attempt.is_some_and(Attempt::is_connected) {
                held.push(rail);
            }
            let is_unparked = !is_spare && path.route.is_parked;
            if is_unparked || dial.is_due(index, now) {
                self.start_attempt(dial, index, is_spare, now);
            }
            self.time_attempt(dial, index, is_spare, now);
        }
    }

    /// A spare candidate is needed only if what holds its rail is a silent stranger rather than a busy peer. So it is
    /// tried briefly, and seldom.
    fn start_attempt(&mut self, dial: &mut Dial, index: usize, is_spare: bool, now: Instant) {
        if is_spare {
            if self.next_spare >= now + SPARE_INTERVAL * SPARE_BURST {
                return park(dial, index, now);
            }
            self.next_spare = self.next_spare.max(now) + SPARE_INTERVAL;
        }
        let route = dial.route_mut(index);
        route.is_parked = false;
        let is_probe = std::mem::take(&mut route.probes_next);
        let (candidate, peer) = (&dial.paths()[index].route.candidate, &dial.target.address);
        let started = attempt::connect(candidate, peer, &self.host, is_probe, now);
        match started.and_then(|attempt| self.acceptor.attempts.insert(attempt)) {
            Ok(key) => dial.begin(index, key),
            Err(error) => {
                let retry = dial.target.retry_after(&error, !self.lanes(peer.id()).is_empty(), now);
                dial.fail(index, error, retry, now);
            }
        }
    }

    /// Ends the path's attempt if it has had its time, and otherwise sets the timer for that.
    fn time_attempt(&mut self, dial: &mut Dial, index: usize, is_spare: bool, now: Instant) {
        let Some(&key) = dial.paths()[index].attempt() else { return };
        let (attempt, is_offer) = (&self.acceptor.attempts[key], dial.target.purpose != Purpose::Connect);
        let (started, is_brief) = (attempt.started, is_spare || is_offer);
        if attempt.handshake.stage() != Stage::AwaitingWelcome || (attempt.is_connected() && !is_brief) {
            return;
        }
        let fair = FAIR_TRY.min(self.host.connect_timeout / 2);
        let limit = match is_brief {
            true => started + BRIEF_TRY,
            false => dial.target.deadline.clamp(started + SHORTEST_TRY.min(fair), started + fair),
        };
        if now < limit {
            return dial.wake_at(limit);
        }
        // Its news may wait behind that of many other sockets.
        let has_connected = !attempt.is_connected() && attempt.socket.peer_addr().is_ok();
        if has_connected || rustix::io::ioctl_fionread(&attempt.socket).is_ok_and(|bytes| bytes > 0) {
            return;
        }
        let attempt = self.acceptor.attempts.remove(key);
        if is_spare && !is_offer {
            return park(dial, index, now);
        }
        let waited = (now - dial.started()).as_secs_f64();
        let error =
            Error::new(ErrorKind::TimedOut, format!("no answer in {waited:.1} s; a firewall may drop the packets"));
        let retry = dial.target.retry_after(&error, !self.lanes(dial.target.address.id()).is_empty(), now);
        dial.route_mut(index).probes_next = !attempt.state.is_probe;
        dial.fail(index, error, retry, now);
    }

    /// Advances the dial to `peer`, and ends it if nothing more can come of it. Returns whether the peer is
    /// unreachable.
    pub(super) fn advance_dial(&mut self, peer: WorkerId, now: Instant) -> bool {
        let Some(mut dial) = self.dialer.take(peer) else { return false };
        self.advance_paths(&mut dial, now);
        // An incoming connection from the peer counts too.
        let connected = self.acceptor.attempts.with(peer).any(Attempt::is_connected);
        let exhausted = !connected && dial.is_exhausted();
        let is_over = |path: &dialer::Path<Route, usize>| !path.is_live() || path.route.candidate.last_resort;
        let only_last_resorts = !connected && dial.paths().iter().all(is_over);
        let (is_awaited, is_offer) = (self.awaited.contains(&peer), dial.target.purpose != Purpose::Connect);
        // With nothing left to dial, the peer may still dial us until this time.
        let end = if !is_awaited {
            exhausted.then_some(now)
        } else if only_last_resorts && dial.target.local {
            Some(now)
        } else {
            let refused = (only_last_resorts && was_refused(&dial)).then_some(dial.started() + REFUSED_GRACE);
            refused.into_iter().chain(exhausted.then_some(dial.target.deadline)).min()
        };
        if let Some(end) = end {
            dial.wake_at(end);
        }
        self.dialer.put(peer, dial);
        let ended = end.is_some_and(|end| end <= now);
        if ended {
            self.stop_connecting(peer);
            if is_offer {
                self.dialer.forget(peer);
            }
        }
        ended && is_awaited
    }
}

/// Lets a spare candidate wait, the longer the older its dial is.
fn park(dial: &mut Dial, index: usize, now: Instant) {
    dial.route_mut(index).is_parked = true;
    dial.postpone(index, now + (now - dial.started()).clamp(BRIEF_TRY, LONGEST_SPARE_PAUSE));
}

/// Adds the plan's candidates that the dial does not have.
fn add_candidates(dial: &mut Dial, plan: Plan, now: Instant) {
    for candidate in plan.candidates {
        if !dial.paths().iter().any(|path| path.route.candidate.has_same_ends(&candidate)) {
            let start = now + candidate.start;
            dial.add(Route { candidate, probes_next: false, is_parked: false }, start);
        }
    }
}

/// Whether candidates other than last resorts have been given up, and each was turned away by a live host.
fn was_refused(dial: &Dial) -> bool {
    use ErrorKind::{Closed, PeerFailed, Unavailable};
    let ordinary = dial.paths().iter().filter(|path| !path.route.candidate.last_resort);
    let mut kinds = ordinary.filter_map(|path| path.failure().map(Error::kind)).peekable();
    kinds.peek().is_some() && kinds.all(|kind| matches!(kind, Closed | PeerFailed | Unavailable))
}
