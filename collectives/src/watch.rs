//! Checking the neighbours for failures, during a long wait and now and then between calls.

use std::time::{Duration, Instant};

use weftline::{ErrorKind, Pending, Scope, Status};

use crate::failure::{Failure, Outcome};
use crate::members::Members;
use crate::wire::{Notice, Signature};

/// The time from the start of a wait to its first check. Each further pause is twice as long, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_millis(128);
/// Calls that follow each other quickly share one reading of the clock, up to this many.
const MOST_CALLS_PER_READING: u32 = 32;

/// What one call needs in order to tell whether it can still finish.
pub struct Watch<'a> {
    pub members: &'a Members,
    pub number: u64,
    pub signature: Signature,
}

impl Watch<'_> {
    /// Waits for an operation with `rank`. The outer error says that the wait was given up, and the inner one is the
    /// operation's own.
    #[inline]
    pub fn wait<'scope>(
        &self,
        scope: &mut Scope<'scope, '_>,
        pending: Pending<'scope>,
        rank: usize,
    ) -> Outcome<weftline::Result<Status>> {
        let mut pause = FIRST_PAUSE;
        loop {
            let left = scope.time_left().unwrap_or(Duration::MAX);
            if scope.is_finished(&pending, pause.min(left)) {
                return Ok(scope.wait(pending));
            }
            self.check_neighbours(scope)?;
            if left <= pause {
                return Err(Failure::TimedOut(rank));
            }
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Fails if a neighbour has died, has given up this call or an earlier one, or makes this call with other arguments.
    ///
    /// Ranks that disagree may have chosen different algorithms, in which none receives what another sends. The last of
    /// those checks ends that deadlock.
    #[cold]
    pub fn check_neighbours(&self, scope: &mut Scope<'_, '_>) -> Outcome {
        let Members { id, peers, neighbours, .. } = self.members;
        for &rank in neighbours {
            match scope.probe(id.any_notice().source(peers[rank])).map(|found| found.as_ref().map(Notice::of_message)) {
                Ok(Some(notice)) if notice.affects_call(self.number) => return Err(Failure::Notified(notice)),
                // A rank that has done its part may exit.
                Err(error) if error.kind() != ErrorKind::Closed => return Err(Failure::Lost(rank, error)),
                _ => {}
            }
            if let Ok(Some(status)) = scope.probe(id.data_of_call(self.number).source(peers[rank])) {
                self.check_signature(rank, &status)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn check_signature(&self, rank: usize, status: &Status) -> Outcome {
        let theirs = Signature::of_message(status);
        if theirs != self.signature {
            return Err(Failure::Mismatch(rank, self.signature.difference(theirs)));
        }
        Ok(())
    }
}

/// Decides which calls begin with a check of the neighbours. Without those checks, a rank that never has to wait, such
/// as the root of short broadcasts, would never learn of a failure.
///
/// A check makes progress, which moves the messages of a sender that has run ahead into the slower unexpected queue. So
/// checks are at least `FIRST_PAUSE` apart.
pub struct CheckSchedule {
    calls_left: u32,
    calls_per_reading: u32,
    last_reading: Instant,
    last_check: Instant,
}

impl CheckSchedule {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { calls_left: 1, calls_per_reading: 1, last_reading: now, last_check: now }
    }

    /// Counts a call, and says whether it is to check.
    #[inline]
    pub fn count_call(&mut self) -> bool {
        self.calls_left -= 1;
        self.calls_left == 0 && self.read_clock()
    }

    fn read_clock(&mut self) -> bool {
        let now = Instant::now();
        let is_quick = now - std::mem::replace(&mut self.last_reading, now) < FIRST_PAUSE;
        self.calls_per_reading = if is_quick { MOST_CALLS_PER_READING.min(2 * self.calls_per_reading) } else { 1 };
        self.calls_left = self.calls_per_reading;
        let is_due = now - self.last_check >= FIRST_PAUSE;
        if is_due {
            self.last_check = now;
        }
        is_due
    }
}
