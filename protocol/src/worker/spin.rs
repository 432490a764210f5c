//! Progress for a caller that spins on one-sided calls which finish at once.
//!
//! Such a caller may be waiting for a peer that only this worker can serve, such as the remote holder of a lock, or
//! may be writing to a peer that has died. So these calls are counted, and now and then one of them makes progress.

use super::{Worker, coarse_tick};

/// Calls between looks at the coarse clock.
const CALLS_PER_LOOK: u32 = 64;
/// Looks between polls while the clock stands still. That is some tens of microseconds in a tight loop.
const LOOKS_PER_POLL: u32 = 64;

pub(super) struct SpinCount {
    calls_left: u32,
    looks: u32,
}

impl SpinCount {
    pub fn new() -> Self {
        Self { calls_left: CALLS_PER_LOOK, looks: 0 }
    }
}

impl Worker {
    /// Counts a call that needed no progress to finish.
    #[inline(always)]
    pub(super) fn count_spin(&mut self) {
        self.spin.calls_left -= 1;
        if self.spin.calls_left == 0 {
            self.progress_if_due();
        }
    }

    #[cold]
    #[inline(never)]
    fn progress_if_due(&mut self) {
        let ticked = coarse_tick() != self.tick;
        // A caller that sleeps between its calls finds the clock changed each time, and so makes progress in each.
        self.spin.calls_left = if ticked { 1 } else { CALLS_PER_LOOK };
        self.spin.looks += 1;
        if ticked || self.spin.looks == LOOKS_PER_POLL {
            self.spin.looks = 0;
            self.progress();
        }
    }
}
