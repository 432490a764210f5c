//! How long each request has waited, without a clock on the fast path.
//!
//! A sweep goes round the request table, and notes when it first sees each request. So an age is a lower bound.

use std::time::{Duration, Instant};

use crate::index::RequestIx;
use crate::requests::{RequestId, Requests, State};

/// The sweep may visit one place of the table for each such time that passes, which costs about a thousandth of it.
const TIME_A_PLACE: Duration = Duration::from_micros(5);
/// One sweep makes up for at most this much time, and visits at least this many places.
const LONGEST_GAP: Duration = Duration::from_secs(1);
const FEWEST_PLACES: usize = 64;

#[derive(Default)]
pub struct Ages {
    /// By place in the request table: the last request that was seen there, and when it first was.
    seen: Vec<Option<(RequestId, Instant)>>,
    next: usize,
    last_sweep: Option<Instant>,
}

/// What one sweep has found.
pub struct Sweep {
    /// When the oldest request that it visited was first seen, of those that count.
    pub oldest: Option<Instant>,
    /// If it could not go all the way round: after how long the next one gets as far as one can.
    pub resume_after: Option<Duration>,
}

/// Whether a request in this state is one that its owner waits for. The parts of a flush stand for the whole.
pub fn is_waiting(state: State) -> bool {
    !matches!(state, State::Free | State::Finished | State::Withdrawn | State::AwaitingParts)
}

impl Ages {
    /// Visits the next places of the table. Only requests that were first seen later than `after` count as oldest.
    pub fn sweep(&mut self, requests: &Requests, now: Instant, after: Option<Instant>) -> Sweep {
        let gap = self.last_sweep.replace(now).map_or(LONGEST_GAP, |last| now.saturating_duration_since(last));
        let allowed = FEWEST_PLACES + gap.min(LONGEST_GAP).div_duration_f32(TIME_A_PLACE) as usize;
        let (places, mut oldest) = (requests.indices().len(), None);
        for _ in 0..allowed.min(places) {
            self.next = if self.next + 1 < places { self.next + 1 } else { 0 };
            let request = RequestIx::new(self.next);
            if is_waiting(requests[request].state()) {
                let since = self.note(requests.id(request), now);
                if Some(since) > after && oldest.is_none_or(|oldest| since < oldest) {
                    oldest = Some(since);
                }
            }
        }
        Sweep { oldest, resume_after: (allowed < places).then(|| LONGEST_GAP.min(TIME_A_PLACE * places as u32)) }
    }

    fn note(&mut self, request: RequestId, now: Instant) -> Instant {
        self.since(request).unwrap_or_else(|| {
            let place = request.index().get();
            self.seen.resize(self.seen.len().max(place + 1), None);
            self.seen[place] = Some((request, now));
            now
        })
    }

    /// When a sweep first saw this request, if one has.
    pub fn since(&self, request: RequestId) -> Option<Instant> {
        let (seen, since) = (*self.seen.get(request.index().get())?)?;
        (seen == request).then_some(since)
    }
}
