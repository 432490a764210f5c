//! Setting up lanes: racing a plan's candidates, answering calls, and settling which connections become lanes.
//!
//! Only the side that [leads](handshake::leads) judges rivals, so the two sides cannot disagree.

mod attempt;
mod explain;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;
use weftline_core::fork::Private;
use weftline_core::handshake::{Handshake, Spare, Stage};
use weftline_core::poller::Poller;
use weftline_core::{Address, Attempts, Error, ErrorKind, Result, WorkerId};

use self::attempt::{dial, has_connected};
use crate::advert::Advert;
use crate::plan::{Candidate, Plan, Rail};
use crate::{Host, WIRE_ID, health, listener};

/// Poller keys from here on are listeners', and from `ATTEMPTS` on, attempts'.
pub const KEYS: u64 = 1 << 32;
const ATTEMPTS: u64 = 2 << 32;
/// How often a candidate is dialled when the other end keeps hanging up, as it does on the oldest of too many.
const DIALS: u32 = 3;
/// A candidate gets this long however late it starts, and no longer once another is a lane.
const FAIR_TRY: Duration = Duration::from_millis(3500);
/// When the peer's host refuses every call, the peer is most likely gone. It gets this long to call us.
const REFUSED_GRACE: Duration = Duration::from_millis(700);

/// A socket on its way to being a lane.
struct Attempt {
    socket: Private<Socket>,
    handshake: Handshake,
    started: Instant,
    /// What we dialled, and for which time; `None` for a call that we answered.
    dialled: Option<(Candidate, u32)>,
    connected: bool,
    /// Known for a dialled one from the start, and for an answered one once it is proven.
    rail: Option<Rail>,
}

impl Attempt {
    fn peer(&self) -> Option<WorkerId> {
        self.handshake.peer().map(Address::id)
    }
}

/// A connection that was asked for.
struct Call {
    address: Address,
    started: Instant,
    /// The candidates that have not started, with their times.
    waiting: Vec<(Instant, Candidate, u32)>,
    several_rails: bool,
    /// Whether each candidate that has failed so far was turned away, by a live host or by this one; `None` before the first.
    all_refused: Option<bool>,
    /// Whether the peer can only be on this host.
    local: bool,
    /// Whether it is for the rails that a peer with lanes lacks.
    further: bool,
}

/// A finished set-up.
pub struct Linked {
    pub socket: Private<Socket>,
    pub peer: Address,
    pub token: u64,
    pub path: String,
    pub rail: Rail,
    pub speed: u32,
    pub several_rails: bool,
    /// The silence that the peer allows.
    pub silence: Duration,
}

/// What is known of one peer's paths.
#[derive(Default)]
struct Record {
    /// Its address as a handshake gave it, with the hints that a short name lacks.
    whole: Option<Address>,
    lanes: Vec<(Rail, String)>,
    /// Each path that failed, with the reason.
    failures: Vec<(String, Error)>,
}

pub struct Linker {
    host: Arc<Host>,
    listeners: Vec<Private<Socket>>,
    spare: Spare,
    pub advert: Advert,
    pub own: Option<Address>,
    attempts: Attempts<Attempt>,
    calls: HashMap<WorkerId, Call>,
    records: HashMap<WorkerId, Record>,
    /// Set while the listeners are not watched, because accepting failed.
    deaf: bool,
}

impl Linker {
    pub fn new(host: Arc<Host>, poller: &Poller) -> Result<Self> {
        let (listeners, port) = listener::listen(&host)?;
        (KEYS..).zip(&listeners).try_for_each(|(key, socket)| poller.add(socket, key, false))?;
        let (advert, attempts) = (Advert::of(&host.network, port), Attempts::default());
        Ok(Self {
            host,
            listeners,
            spare: Spare::take(),
            advert,
            own: None,
            attempts,
            calls: HashMap::new(),
            records: HashMap::new(),
            deaf: false,
        })
    }

    fn plan(&self, peer: &Address) -> Plan {
        let whole = self.records.get(&peer.id()).and_then(|record| record.whole.as_ref());
        match Advert::parse(whole.unwrap_or(peer).hints(WIRE_ID)) {
            Some(advert) => Plan::new(&self.host.network, &advert),
            None => Plan {
                rejected: vec![(String::new(), "the peer's address has a malformed TCP hint".into())],
                ..Plan::default()
            },
        }
    }

    /// Dials each pair that is not being tried already, and that no lane makes needless.
    pub fn connect(&mut self, peer: &Address, poller: &Poller, now: Instant) {
        let lanes = self.lanes(peer.id());
        if lanes.is_empty() && self.calls.get(&peer.id()).is_some_and(|call| !call.further) {
            return;
        }
        let plan = self.plan(peer);
        let is_tried = |candidate: &Candidate| {
            let mut dialled = self.attempts.with(peer.id()).filter_map(|(_, attempt)| attempt.dialled.as_ref());
            dialled.any(|(other, _)| (other.local, other.remote) == (candidate.local, candidate.remote))
        };
        let wanted = plan.candidates.iter().filter(|candidate| !is_needless(candidate, lanes) && !is_tried(candidate));
        let call = Call {
            address: peer.clone(),
            started: now,
            several_rails: plan.has_several_rails(),
            all_refused: None,
            local: matches!(&plan.candidates[..], [only] if only.rail == Rail::LOCAL),
            further: !lanes.is_empty(),
            waiting: wanted.map(|candidate| (now + candidate.start, candidate.clone(), 1)).collect(),
        };
        self.records.entry(peer.id()).or_default().failures.clear();
        self.calls.insert(peer.id(), call);
        self.dial_due(peer.id(), poller, now);
    }

    /// Takes note of a proven peer's whole address, and adds the paths that a call to its short name lacked.
    fn learn(&mut self, whole: &Address) {
        if self.records.get(&whole.id()).is_some_and(|record| record.whole.is_some()) {
            return;
        }
        let known =
            self.calls.get(&whole.id()).filter(|call| call.address != *whole).map(|call| self.plan(&call.address));
        self.records.entry(whole.id()).or_default().whole = Some(whole.clone());
        let Some(known) = known else { return };
        let (plan, now) = (self.plan(whole), Instant::now());
        let Some(call) = self.calls.get_mut(&whole.id()) else { return };
        call.several_rails = plan.has_several_rails();
        let is_new =
            |new: &Candidate| known.candidates.iter().all(|old| (old.local, old.remote) != (new.local, new.remote));
        call.waiting.extend(plan.candidates.into_iter().filter(is_new).map(|new| (now + new.start, new, 1)));
    }

    pub fn stop_connecting(&mut self, peer: WorkerId, poller: &Poller) {
        self.calls.remove(&peer);
        for key in self.attempts.keys_with(peer) {
            self.remove(key, poller);
        }
    }

    pub fn forget(&mut self, peer: WorkerId) {
        // The peer may have called again since.
        if self.lanes(peer).is_empty() {
            self.records.remove(&peer);
        }
    }

    pub fn lane_closed(&mut self, peer: WorkerId, rail: Rail) {
        // A rail's next lane may open before its last is closed.
        if let Some(record) = self.records.get_mut(&peer)
            && let Some(at) = record.lanes.iter().position(|lane| lane.0 == rail)
        {
            record.lanes.remove(at);
        }
    }

    fn keys(&self, chosen: impl Fn(&Attempt) -> bool) -> Vec<usize> {
        self.attempts.iter().filter(|(_, attempt)| chosen(attempt)).map(|(key, _)| key).collect()
    }

    fn remove(&mut self, key: usize, poller: &Poller) -> Attempt {
        let attempt = self.attempts.remove(key);
        poller.remove(&attempt.socket);
        attempt
    }

    fn lanes(&self, peer: WorkerId) -> &[(Rail, String)] {
        self.records.get(&peer).map_or(&[], |record| &record.lanes)
    }

    /// Whether someone waits for a set-up that is under way.
    pub fn is_busy(&self) -> bool {
        self.calls.keys().any(|peer| self.lanes(*peer).is_empty())
            || self
                .attempts
                .iter()
                .any(|(_, attempt)| attempt.connected && attempt.handshake.stage() != Stage::AwaitingHello)
    }

    /// How long until something may be due that no descriptor reports.
    pub fn patience(&self, now: Instant) -> Duration {
        let starts =
            self.calls.values().flat_map(|call| &call.waiting).map(|waiting| waiting.0.saturating_duration_since(now));
        let timers = (self.deaf || !self.calls.is_empty()).then_some(Duration::from_millis(50));
        starts.chain(timers).min().unwrap_or(Duration::MAX)
    }

    fn dial_due(&mut self, peer: WorkerId, poller: &Poller, now: Instant) {
        let Some(call) = self.calls.get_mut(&peer).filter(|call| !call.waiting.is_empty()) else { return };
        let address = call.address.clone();
        for (_, candidate, dials) in call.waiting.extract_if(.., |waiting| waiting.0 <= now).collect::<Vec<_>>() {
            let dialled = dial(&candidate).and_then(|socket| {
                let (rail, dialled) = (Some(candidate.rail), Some((candidate.clone(), dials)));
                self.watch(
                    Attempt {
                        socket,
                        handshake: Handshake::call(&address)?,
                        started: now,
                        dialled,
                        connected: false,
                        rail,
                    },
                    poller,
                )
            });
            if let Err(error) = dialled {
                self.note_failure(peer, &candidate, &error);
            }
        }
    }

    fn watch(&mut self, attempt: Attempt, poller: &Poller) -> Result<usize> {
        let (socket, silence) = (&attempt.socket, self.host.silence);
        // The handshake is too short to close a window, so here a user timeout can mean only a dead path.
        let options = socket
            .set_tcp_nodelay(true)
            .and(health::keep_alive(socket, silence))
            .and(socket.set_tcp_user_timeout(Some(silence.max(self.host.connect_timeout))));
        options.map_err(|cause| Error::system("set a socket's options", cause))?;
        poller.add(socket, ATTEMPTS + self.attempts.vacant_key() as u64, !attempt.connected)?;
        Ok(self.attempts.insert(attempt.peer(), attempt))
    }

    fn note_failure(&mut self, peer: WorkerId, candidate: &Candidate, error: &Error) {
        self.records.entry(peer).or_default().failures.push((candidate.to_string(), error.clone()));
        if let Some(call) = self.calls.get_mut(&peer).filter(|_| !candidate.last_resort) {
            let refused = matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerFailed | ErrorKind::Limit);
            call.all_refused = Some(call.all_refused.unwrap_or(true) && refused);
        }
    }

    /// Takes each set-up as far as it goes, given the poller's `ready` keys.
    /// Returns the new lanes, and the peers that cannot be reached.
    pub fn advance(&mut self, ready: &[u64], poller: &Poller, now: Instant) -> (Vec<Linked>, Vec<WorkerId>) {
        let mut due: Vec<usize> =
            ready.iter().filter_map(|key| key.checked_sub(ATTEMPTS)).map(|key| key as usize).collect();
        if self.deaf || ready.iter().any(|key| (KEYS..ATTEMPTS).contains(key)) {
            self.accept(poller, now, &mut due);
        }
        // When a busy peer answers several candidates at once, the best should win.
        due.sort_by_key(|&key| self.attempts.get(key).map(|attempt| attempt.started));
        // These wait for a rival rather than for their socket, so they go last.
        due.extend(self.keys(|attempt| {
            attempt.connected && (attempt.handshake.stage() == Stage::Proven || attempt.handshake.has_output())
        }));
        let linked = due.into_iter().filter_map(|key| self.try_step(key, poller, now)).collect();
        let mut unreachable: Vec<_> = self.calls.keys().copied().collect();
        unreachable.retain(|&peer| self.tend(peer, poller, now));
        (linked, unreachable)
    }

    fn try_step(&mut self, key: usize, poller: &Poller, now: Instant) -> Option<Linked> {
        let error = match self.attempts.get(key).is_some().then(|| self.step(key, poller))? {
            Ok(linked) => return linked,
            Err(error) => error,
        };
        let attempt = self.remove(key, poller);
        let (peer, (candidate, dials)) = (attempt.peer()?, attempt.dialled?);
        match self.calls.get_mut(&peer) {
            Some(call) if error.kind() == ErrorKind::Closed && dials < DIALS => {
                call.waiting.push((now + Duration::from_millis(20) * dials, candidate, dials + 1));
            }
            _ => self.note_failure(peer, &candidate, &error),
        }
        None
    }

    /// Starts, drops and times out a call's candidates, and ends the call. Returns whether it has failed.
    fn tend(&mut self, peer: WorkerId, poller: &Poller, now: Instant) -> bool {
        let lanes = self.lanes(peer).to_vec();
        let Some(call) = self.calls.get_mut(&peer) else { return false };
        let needless = |candidate: &Candidate| is_needless(candidate, &lanes);
        call.waiting.retain(|waiting| !needless(&waiting.1));
        let (started, timeout) = (call.started, self.host.connect_timeout);
        let deadline = if lanes.is_empty() { started + timeout } else { started };
        self.dial_due(peer, poller, now);
        let (mut essential, mut any) = (false, false);
        for key in self.attempts.keys_with(peer) {
            let attempt = &self.attempts[key];
            let Some((candidate, _)) = attempt.dialled.clone() else {
                (essential, any) = (true, true);
                continue;
            };
            // After its introduction, the peer may already count a connection as a lane.
            if needless(&candidate) && attempt.handshake.stage() != Stage::AwaitingVerdict {
                self.remove(key, poller);
            } else if !attempt.connected
                && now >= deadline.max(attempt.started + FAIR_TRY.min(timeout / 2))
                && !has_connected(attempt)
            {
                let waited = (now - self.remove(key, poller).started).as_secs_f64();
                let error = Error::new(
                    ErrorKind::TimedOut,
                    format!("no answer in {waited:.1} s; a firewall may drop the packets"),
                );
                self.note_failure(peer, &candidate, &error);
            } else {
                (essential, any) = (essential || attempt.connected || !candidate.last_resort, true);
            }
        }
        let call = &self.calls[&peer];
        essential |= call.waiting.iter().any(|waiting| !waiting.1.last_resort);
        any |= !call.waiting.is_empty();
        let gone = !essential && (call.local || call.all_refused == Some(true) && now >= started + REFUSED_GRACE);
        // With nothing left to dial, the peer may still call us.
        let failed = lanes.is_empty() && (gone || !any && now >= deadline);
        if failed || !lanes.is_empty() && !any {
            self.stop_connecting(peer, poller);
        }
        failed
    }
}

fn is_needless(candidate: &Candidate, lanes: &[(Rail, String)]) -> bool {
    lanes.iter().any(|lane| candidate.last_resort || lane.0.conflicts(candidate.rail))
}
