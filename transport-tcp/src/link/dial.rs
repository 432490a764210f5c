//! Dialling one peer: which candidates of its plan to race, when to drop them, and when the peer is unreachable.

use std::time::{Duration, Instant};

use weftline_core::dialer::{self, Backoff, Policy, Retry};
use weftline_core::handshake::{self, Stage};
use weftline_core::{Address, Error, ErrorKind, WorkerId};

use super::{Attempt, Linker, attempt};
use crate::plan::{Candidate, Plan, Rail};

/// A peer that hangs up is dialled again, since it does so on the oldest of too many callers.
pub const POLICY: Policy = Policy {
    backoff: Backoff { first: Duration::from_millis(20), longest: Duration::from_millis(40) },
    max_attempts: 3,
};
/// A candidate gets this long to connect however late it starts, and no longer once another is a lane.
const FAIR_TRY: Duration = Duration::from_millis(3500);
/// When the peer's host refuses every candidate, the peer is most likely gone. It gets this long to dial us.
const REFUSED_GRACE: Duration = Duration::from_millis(700);

type Dial = dialer::Dial<Target, Candidate, usize>;

/// The peer of a dial.
pub struct Target {
    address: Address,
    pub several_rails: bool,
    /// Whether the peer can only be on this host.
    local: bool,
    /// Whether the peer had lanes when the dial began, so that the dial is for the rails that it lacks.
    had_lanes: bool,
}

impl Linker {
    /// Dials each candidate that is not being tried already, and that no lane makes needless.
    pub fn connect(&mut self, peer: &Address, now: Instant) {
        let had_lanes = !self.records.entry(peer.id()).or_default().lanes.is_empty();
        if !had_lanes && self.dialer.active(peer.id()).is_some_and(|dial| !dial.target.had_lanes) {
            return;
        }
        let plan = self.plan(peer);
        let local = matches!(&plan.candidates[..], [only] if only.rail == Rail::LOCAL);
        let target = Target { address: peer.clone(), several_rails: plan.has_several_rails(), local, had_lanes };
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
        if let Some(peer) = attempt.peer() {
            self.dialer.update(peer, |dial| {
                match (dial.find(|&other| other == key), error) {
                    (Some(path), Some(error)) => dial.fail(path, error.clone(), handshake::retry_after(&error), now),
                    (Some(path), None) => _ = dial.finish(path),
                    (None, _) => {}
                }
                dial.wake_at(now);
            });
        }
        attempt
    }

    /// Drops the dial's needless candidates, starts those that are due, and times out those that do not connect.
    fn advance_paths(&mut self, dial: &mut Dial, now: Instant) {
        let (peer, timeout) = (dial.target.address.id(), self.host.connect_timeout);
        let lanes = self.lanes(peer).to_vec();
        let deadline = if lanes.is_empty() { dial.started() + timeout } else { dial.started() };
        if lanes.is_empty() {
            self.awaited.insert(peer);
        } else {
            self.awaited.remove(&peer);
        }
        let attempts = &mut self.acceptor.attempts;
        for index in 0..dial.paths().len() {
            let path = &dial.paths()[index];
            let needless = lanes.iter().any(|lane| path.route.last_resort || lane.0.conflicts(path.route.rail));
            // After our introduction, the peer may already count the connection as a lane.
            let introduced =
                path.attempt().is_some_and(|&key| attempts[key].handshake.stage() == Stage::AwaitingVerdict);
            if needless && path.is_live() && !introduced {
                if let Some(key) = dial.finish(index) {
                    attempts.remove(key);
                }
            } else if dial.is_due(index, now) {
                let started = attempt::connect(&path.route, &dial.target.address, &self.host, now);
                match started.and_then(|attempt| attempts.insert(attempt)) {
                    Ok(key) => dial.begin(index, key),
                    Err(error) => dial.fail(index, error, Retry::Never, now),
                }
            }
            if let Some(&key) = dial.paths()[index].attempt().filter(|&&key| !attempts[key].is_connected()) {
                let limit = deadline.max(attempts[key].started + FAIR_TRY.min(timeout / 2));
                if now < limit {
                    dial.wake_at(limit);
                } else if attempts[key].socket.peer_addr().is_err() {
                    let waited = (now - attempts.remove(key).started).as_secs_f64();
                    let message = format!("no answer in {waited:.1} s; a firewall may drop the packets");
                    dial.fail(index, Error::new(ErrorKind::TimedOut, message), Retry::Never, now);
                }
            }
        }
    }

    /// Advances the dial to `peer`, and ends it if nothing more can come of it. Returns whether the peer is
    /// unreachable.
    pub(super) fn advance_dial(&mut self, peer: WorkerId, now: Instant) -> bool {
        let Some(mut dial) = self.dialer.take(peer) else { return false };
        self.advance_paths(&mut dial, now);
        // An incoming connection from the peer counts too.
        let connected = self.acceptor.attempts.with(peer).any(Attempt::is_connected);
        let exhausted = !connected && dial.is_exhausted();
        let only_last_resorts = !connected && dial.paths().iter().all(|path| !path.is_live() || path.route.last_resort);
        let has_lane = !self.lanes(peer).is_empty();
        // With nothing left to dial, the peer may still dial us until this time.
        let end = if has_lane {
            exhausted.then_some(now)
        } else if only_last_resorts && dial.target.local {
            Some(now)
        } else {
            let refused = (only_last_resorts && was_refused(&dial)).then_some(dial.started() + REFUSED_GRACE);
            let timed_out = exhausted.then_some(dial.started() + self.host.connect_timeout);
            refused.into_iter().chain(timed_out).min()
        };
        if let Some(end) = end {
            dial.wake_at(end);
        }
        self.dialer.put(peer, dial);
        let ended = end.is_some_and(|end| end <= now);
        if ended {
            self.stop_connecting(peer);
        }
        ended && !has_lane
    }
}

/// Adds the plan's candidates that the dial does not have.
fn add_candidates(dial: &mut Dial, plan: Plan, now: Instant) {
    for candidate in plan.candidates {
        if !dial.paths().iter().any(|path| path.route.has_same_ends(&candidate)) {
            let start = now + candidate.start;
            dial.add(candidate, start);
        }
    }
}

/// Whether candidates other than last resorts have failed, and each was turned away by a live host or by this one.
fn was_refused(dial: &Dial) -> bool {
    use ErrorKind::{Closed, Limit, PeerFailed, Unavailable};
    let ordinary = dial.paths().iter().filter(|path| !path.route.last_resort);
    let mut kinds = ordinary.filter_map(|path| path.failure().map(Error::kind)).peekable();
    kinds.peek().is_some() && kinds.all(|kind| matches!(kind, Closed | PeerFailed | Limit | Unavailable))
}
