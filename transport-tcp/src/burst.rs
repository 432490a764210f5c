//! When the kernel may gather a socket's writes into fewer packets.
//!
//! A *burst* is a run of writes with no answer and no idle poll between them. In a long one the socket follows Nagle's
//! rule, so a write waits in the kernel until the last packet has been acknowledged. That needs no call from the sender.
//! The frames of a burst ask their receiver to acknowledge them soon, so they wait for about a round trip, and for the
//! timer of delayed acknowledgements only while the receiver is not reading.

use std::time::Duration;

pub const LONGEST_DELAY: Duration = Duration::from_micros(50);
/// A burst of this many writes is a long one. Gathering starts after them, or after the first write if the burst before
/// was long too.
const LONG: u32 = 8;

/// How long a receiver puts off acknowledging a burst whose reads bring this many frames. Each acknowledgement costs
/// the sender a packet, which takes as long as several writes. A sender whose frames come singly has time for that.
pub fn acknowledgement_delay(frames: usize) -> Duration {
    if frames < 4 { Duration::ZERO } else { LONGEST_DELAY }
}

#[derive(Default)]
pub struct Burst {
    writes: u32,
    last_was_long: bool,
    /// Whether there has been a write since the last idle poll.
    is_active: bool,
}

impl Burst {
    fn writes_before_gathering(&self) -> u32 {
        if self.last_was_long { 1 } else { LONG }
    }

    /// Whether later writes may wait for the acknowledgement of the next.
    #[inline]
    pub fn may_gather_after_next_write(&self) -> bool {
        self.writes + 1 >= self.writes_before_gathering()
    }

    pub fn is_gathering(&self) -> bool {
        self.writes >= self.writes_before_gathering()
    }

    /// Returns whether gathering starts now.
    pub fn count_write(&mut self) -> bool {
        self.is_active = true;
        let before = self.writes;
        self.writes = LONG.min(before + 1);
        before + 1 == self.writes_before_gathering()
    }

    /// Notes an idle poll. Returns whether it is the second since the last write, which ends the burst.
    pub fn has_paused(&mut self) -> bool {
        !std::mem::take(&mut self.is_active)
    }

    /// Returns whether the kernel was gathering.
    pub fn end(&mut self) -> bool {
        if self.writes == 0 {
            return false;
        }
        let was_gathering = self.is_gathering();
        self.last_was_long = std::mem::take(&mut self.writes) == LONG;
        was_gathering
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After which write of a burst gathering starts, if it does.
    fn start_of_gathering(burst: &mut Burst, writes: u32) -> Option<u32> {
        let mut starts = (1..=writes).filter(|_| {
            let was_announced = burst.may_gather_after_next_write();
            let starts = burst.count_write();
            assert!(was_announced || !starts);
            starts
        });
        let start = starts.next();
        assert_eq!(starts.count(), 0);
        assert_eq!(burst.end(), start.is_some());
        start
    }

    #[test]
    fn gathering_starts_early_only_after_a_long_burst() {
        let mut burst = Burst::default();
        let starts = [2, 64, 0, 64, 2, 2, 7].map(|writes| start_of_gathering(&mut burst, writes));
        assert_eq!(starts, [None, Some(8), None, Some(1), Some(1), None, None]);
    }
}
