//! Calling a peer: each way to it, tried in turn and repeated until it is answered or given up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::report::{PathReport, PathState};
use weftline_core::transport::Sink;
use weftline_core::{Address, Result, random};

use super::beacon::{Knock, Sign};
use super::packet::{Subject, Unchecked};
use super::{Card, Name, Seal, places_of};
use crate::ibv::Destination;
use crate::lane::{Lane, Pairs, Stage};
use crate::outbox::kind;
use crate::place::{Pairing, Place, pairings};
use crate::state::State;

/// How long the preferred ways have to themselves.
const HEAD_START: Duration = Duration::from_millis(300);
/// The pause after a call's first datagram, which doubles up to the second.
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(320)];
/// How long the follower leaves a way to the leader's call.
const DEFERENCE: Duration = Duration::from_secs(1);
/// How long a peer that has had a lane is called although its host refuses our knocks, which a firewall may do too.
const LAST_CHANCE: Duration = Duration::from_millis(600);
const MAX_STARTS: u32 = 3;

struct Call {
    pairs: Pairs,
    card: Card,
    way: Arc<Destination>,
    knock: Knock,
    due: Instant,
    /// The last pause; zero before the first datagram.
    pause: Duration,
    /// The sum of the pauses in which the peer was not known to be busy.
    unanswered: Duration,
}

enum Step {
    Waiting(Instant),
    Calling(Box<Call>),
    /// The lane in this slot awaits its welcome.
    Introduced(usize),
    Open,
    Over(PathState, String),
}

struct Attempt {
    pairing: Pairing,
    step: Step,
    starts: u32,
}

pub struct Dial {
    peer: Address,
    attempts: Vec<Attempt>,
}

impl Attempt {
    fn ends(&self) -> (usize, usize) {
        (self.pairing.rail, self.pairing.place.rail)
    }

    fn is_live(&self) -> bool {
        !matches!(self.step, Step::Open | Step::Over(..))
    }
}

impl Call {
    /// Why its knocks show that the peer's process is gone, if they do.
    fn finds_gone(&mut self, had_a_lane: bool) -> Option<&'static str> {
        match self.knock.look() {
            Sign::Gone => Some("the peer's process ended before it answered"),
            Sign::Refused if had_a_lane && self.unanswered >= LAST_CHANCE => {
                Some("the peer's process is gone: it does not answer, and its host says that nothing listens")
            }
            _ => None,
        }
    }
}

impl Dial {
    /// What one way finds out about the peer's process also ends those that know no better, such as link-local ones.
    fn look_for_an_end(&mut self, had_a_lane: bool) {
        let mut verdict = None;
        for attempt in &mut self.attempts {
            if let Step::Calling(call) = &mut attempt.step {
                verdict = call.finds_gone(had_a_lane).or(verdict);
            }
        }
        let Some(why) = verdict else { return };
        for attempt in &mut self.attempts {
            match &attempt.step {
                Step::Calling(call) if matches!(call.knock.last(), Sign::Busy | Sign::Stirred) => {}
                Step::Calling(_) | Step::Waiting(_) => attempt.step = Step::Over(PathState::Failed, why.into()),
                _ => {}
            }
        }
    }

    /// For how long it needs no look.
    pub fn patience(&self, now: Instant) -> Duration {
        let left = |attempt: &Attempt| match &attempt.step {
            Step::Waiting(due) => Some(due.saturating_duration_since(now)),
            Step::Calling(call) => Some(call.due.saturating_duration_since(now)),
            Step::Introduced(_) => Some(Duration::MAX),
            Step::Open | Step::Over(..) => None,
        };
        self.attempts.iter().filter_map(left).min().unwrap_or_default()
    }
}

impl State {
    /// Attempts that are under way go on, and the others start afresh unless one of their ports has a lane.
    pub fn dial(&mut self, peer: &Address, now: Instant) {
        let name = peer.id().bits();
        let mut attempts = self.dials.remove(&name).map_or(Vec::new(), |dial| dial.attempts);
        attempts.retain(Attempt::is_live);
        self.dials.insert(name, Dial { peer: peer.clone(), attempts });
        self.consider(name, &places_of(peer), now);
        self.dialling.insert(name);
        self.advance(name, now);
    }

    /// Adds the ways to these places that are new.
    pub(super) fn consider(&mut self, name: Name, places: &[Place], now: Instant) {
        let Some(dial) = self.dials.get_mut(&name) else { return };
        let origins = self.registrar.devices.iter().take(self.rails.len()).map(|device| &device.origins[..]);
        for pairing in pairings(origins, places) {
            let way = |pairing: &Pairing| (pairing.rail, pairing.origin.location, pairing.place);
            if dial.attempts.iter().all(|attempt| way(&attempt.pairing) != way(&pairing)) {
                let step = Step::Waiting(if pairing.preferred { now } else { now + HEAD_START });
                dial.attempts.push(Attempt { pairing, step, starts: 0 });
                self.dialling.insert(name);
            }
        }
    }

    pub fn stop_dialling(&mut self, name: Name) {
        self.dialling.remove(&name);
        self.detours.remove(&name);
        let attempts = self.dials.get_mut(&name).into_iter().flat_map(|dial| &mut dial.attempts);
        let stop = |attempt: &mut Attempt| match std::mem::replace(
            &mut attempt.step,
            Step::Over(PathState::Rejected, "it was no longer needed".into()),
        ) {
            Step::Introduced(slot) => Some(slot),
            _ => None,
        };
        for slot in attempts.filter(|attempt| attempt.is_live()).filter_map(stop).collect::<Vec<_>>() {
            self.close(slot);
        }
    }

    /// Brings each call further, and reports those that have ended without a lane.
    pub fn advance_dials(&mut self, now: Instant, sink: &mut dyn Sink) {
        for name in self.dialling.iter().copied().collect::<Vec<_>>() {
            if !self.advance(name, now) {
                self.dialling.remove(&name);
                // A halted lane counts until it is reported lost, after its last frames, which may say why.
                if self.lanes_to(name).all(|(_, lane)| lane.id.is_none()) {
                    sink.unreachable(self.dials[&name].peer.id());
                }
            }
        }
    }

    /// Returns whether any attempt goes on.
    fn advance(&mut self, name: Name, now: Instant) -> bool {
        let Some(mut dial) = self.dials.remove(&name) else { return false };
        let seal = Seal::of(dial.peer.secret());
        dial.look_for_an_end(self.detours.contains_key(&name));
        for attempt in dial.attempts.iter_mut().filter(|attempt| attempt.is_live()) {
            let (rail, remote) = attempt.ends();
            let rival = self.open_lanes(name).find(|(_, lane)| lane.rail == rail || lane.card.place.rail == remote);
            match (&attempt.step, rival.map(|(_, lane)| (lane.rail, lane.card.place))) {
                (Step::Introduced(_), _) => {}
                (_, Some(ends)) if ends == (rail, attempt.pairing.place) => attempt.step = Step::Open,
                (_, Some(_)) => {
                    attempt.step = Step::Over(PathState::Rejected, "one of its ports has a lane already".into())
                }
                (Step::Waiting(start), None) if *start <= now => {
                    let call = self.begin_call(name, &attempt.pairing, now);
                    attempt.step =
                        call.map_or_else(|error| Step::Over(PathState::Failed, error.to_string()), Step::Calling);
                }
                _ => {}
            }
            if let Step::Calling(call) = &mut attempt.step
                && let Err(why) = self.repeat(name, rail, seal, call, now)
            {
                attempt.step = Step::Over(PathState::Failed, why);
            }
        }
        let live = dial.attempts.iter().any(Attempt::is_live);
        self.dials.insert(name, dial);
        live
    }

    fn begin_call(&mut self, name: Name, pairing: &Pairing, now: Instant) -> Result<Box<Call>> {
        let (&Pairing { rail, origin, place, .. }, device) = (pairing, &self.registrar.devices[pairing.rail]);
        let way = match self.detours.get_mut(&name) {
            Some(detour) => detour.way(device, pairing)?,
            None => Arc::new(device.way(&origin, &place.location)?),
        };
        let pairs = Pairs::new(&mut self.rails[rail], device)?;
        let card = self.card(rail, &origin, place, (u64::from_le_bytes(random()?), 0), pairs.numbers());
        let (knock, pause, unanswered) = (Knock::default(), Duration::ZERO, Duration::ZERO);
        Ok(Box::new(Call { pairs, card, way, knock, due: now, pause, unanswered }))
    }

    fn repeat(&mut self, name: Name, rail: usize, seal: Seal, call: &mut Call, now: Instant) -> Result<(), String> {
        let device = &self.registrar.devices[rail];
        let sign = call.knock.last();
        if now < call.due {
            return Ok(());
        }
        // More datagrams would only use up a busy peer's buffers.
        if sign != Sign::Busy {
            if call.unanswered >= device.tuning.connect_timeout {
                let why = match sign {
                    Sign::None | Sign::Refused => "the peer is gone, cannot be reached, or has made no progress",
                    _ => "the peer runs, so the fabric does not carry datagrams between these ports",
                };
                return Err(format!(
                    "no answer in {:.1?} (WEFTLINE_CONNECT_TIMEOUT): {why}{}",
                    call.unanswered,
                    device.ailment()
                ));
            }
            let datagram = seal.datagram(Subject::Call, &call.card);
            self.desks[rail].send(&mut self.rails[rail], &call.way, call.card.to.queue_pair, &datagram);
            call.unanswered += call.pause;
        }
        if !call.pause.is_zero() {
            call.knock.again(name, &call.card.to, device.tuning.beacon);
        }
        call.pause = if sign == Sign::Busy { call.pause } else { (2 * call.pause).clamp(PAUSES[0], PAUSES[1]) };
        call.due = now + call.pause;
        Ok(())
    }

    pub(super) fn on_answer(&mut self, datagram: &Unchecked<'_>) {
        let card = datagram.card;
        let Some(dial) = self.dials.get_mut(&card.name) else { return };
        let seal = Seal::of(dial.peer.secret());
        let answered =
            |attempt: &Attempt| matches!(&attempt.step, Step::Calling(call) if call.card.token == card.token);
        let Some(at) = dial.attempts.iter().position(answered).filter(|_| datagram.is_sealed_with(seal)) else {
            return;
        };
        let (pairing, waiting) = (dial.attempts[at].pairing, Step::Waiting(Instant::now() + DEFERENCE));
        let shares_a_port =
            |other: &Attempt| other.pairing.rail == pairing.rail || other.ends().1 == pairing.place.rail;
        let taken = dial
            .attempts
            .iter()
            .any(|other| matches!(other.step, Step::Introduced(_) | Step::Open) && shares_a_port(other));
        let Step::Calling(call) = std::mem::replace(&mut dial.attempts[at].step, waiting) else { return };
        let step = match datagram.subject {
            Subject::Answer if taken => return,
            Subject::Answer => {
                self.introduce(&pairing, *call, card, seal).map(Step::Introduced).map_err(|error| error.to_string())
            }
            _ => Err("the peer could not make its queue pairs; check its `ulimit -l`".into()),
        };
        if let Some(dial) = self.dials.get_mut(&card.name) {
            dial.attempts[at].step = step.unwrap_or_else(|why| Step::Over(PathState::Failed, why));
        }
    }

    fn introduce(&mut self, pairing: &Pairing, call: Call, card: Card, seal: Seal) -> Result<usize> {
        let (home, path) = ((pairing.rail, &self.registrar.devices[pairing.rail]), self.path(pairing));
        let mut lane = Lane::new(home, call.pairs, (card.name, card, seal), (call.way, path), Stage::Introduced)?;
        lane.owed.push_back((kind::INTRODUCTION, seal.wrap(kind::INTRODUCTION, &card, self.address())));
        lane.pay(&mut self.rails[pairing.rail]);
        Ok(self.add_lane(lane))
    }

    /// The lane of one of our calls has opened, or has failed first. A peer that had forgotten us is called again.
    pub fn call_ended(&mut self, name: Name, slot: usize, failure: Option<String>) {
        let mut attempts = self.dials.get_mut(&name).into_iter().flat_map(|dial| &mut dial.attempts);
        if let Some(attempt) = attempts.find(|attempt| matches!(attempt.step, Step::Introduced(at) if at == slot)) {
            attempt.starts += 1;
            attempt.step = match failure {
                None => Step::Open,
                Some(_) if attempt.starts < MAX_STARTS => Step::Waiting(Instant::now()),
                Some(why) => Step::Over(PathState::Failed, why),
            };
        }
    }

    /// Settles a call that crosses ours between the same two ports. Returns whether to answer it.
    pub(super) fn gives_way_to(&mut self, rail: usize, card: &Card) -> bool {
        let (leads, now) = (self.name < card.name, Instant::now());
        let attempts = self.dials.get_mut(&card.name).into_iter().flat_map(|dial| &mut dial.attempts);
        let crossing: Vec<_> =
            attempts.filter(|attempt| attempt.is_live() && attempt.ends() == (rail, card.place.rail)).collect();
        if leads && crossing.iter().any(|attempt| matches!(attempt.step, Step::Calling(_))) {
            // Ours may be on a dead way, and this one has just been shown to work.
            self.consider(card.name, &[card.place], now);
            return false;
        }
        crossing.into_iter().for_each(|attempt| attempt.step = Step::Waiting(now + DEFERENCE));
        true
    }

    pub fn paths(&self, peer: &Address) -> Vec<PathReport> {
        let Some(dial) = self.dials.get(&peer.id().bits()) else { return Vec::new() };
        if dial.attempts.is_empty() {
            let theirs = places_of(peer).iter().map(|place| place.location.to_string()).collect::<Vec<_>>().join(", ");
            let why = format!("no port here has an address of the same kind as the peer's, which are: {theirs}");
            return vec![PathReport::new(self.transport, "", PathState::Rejected, why)];
        }
        let report = |attempt: &Attempt| {
            let (state, reason) = match &attempt.step {
                Step::Open => return None,
                Step::Waiting(_) => (PathState::Trying, "waiting for its turn"),
                Step::Calling(call) if call.knock.last() != Sign::Busy => (PathState::Trying, "waiting for an answer"),
                Step::Calling(_) | Step::Introduced(_) => (PathState::Trying, "waiting for the peer to make progress"),
                Step::Over(state, reason) => (*state, reason.as_str()),
            };
            Some(PathReport::new(self.transport, self.path(&attempt.pairing), state, reason))
        };
        dial.attempts.iter().filter_map(report).collect()
    }
}
