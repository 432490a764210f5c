//! Telling how long something has been idle, without reading a clock on the fast path.

use std::time::{Duration, Instant};

/// A flag that the fast path sets, and the last time that maintenance found it set.
pub struct Activity {
    seen: bool,
    last: Instant,
}

impl Activity {
    /// Counts as active at `now`.
    pub fn new(now: Instant) -> Self {
        Self { seen: false, last: now }
    }

    /// Notes activity.
    #[inline]
    pub fn touch(&mut self) {
        self.seen = true;
    }

    /// How long there has been none, as far as the calls of this method can tell.
    pub fn idle(&mut self, now: Instant) -> Duration {
        if std::mem::take(&mut self.seen) {
            self.last = now;
        }
        now.saturating_duration_since(self.last)
    }
}
