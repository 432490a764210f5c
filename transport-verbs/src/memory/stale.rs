//! The ranges that the program has invalidated. Adding one neither allocates nor locks, so an allocator's hook may do
//! it even while the cache itself is freeing memory. When there is no room, everything counts as stale.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use crossbeam_queue::ArrayQueue;

const CAPACITY: usize = 64;

pub struct Stale {
    ranges: ArrayQueue<Range<usize>>,
    overflowed: AtomicBool,
}

impl Default for Stale {
    fn default() -> Self {
        Self { ranges: ArrayQueue::new(CAPACITY), overflowed: false.into() }
    }
}

impl Stale {
    pub fn add(&self, range: Range<usize>) {
        if self.ranges.push(range).is_err() {
            // Pairs with the swap in `drain`.
            self.overflowed.store(true, Release);
        }
    }

    /// Visits every range whose `add` has returned.
    pub fn drain(&self, mut visit: impl FnMut(Range<usize>)) {
        for range in std::iter::from_fn(|| self.ranges.pop()).take(CAPACITY) {
            visit(range);
        }
        if self.overflowed.swap(false, Acquire) {
            visit(0..usize::MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_range_is_lost_from_many_threads_or_past_the_room() {
        for each in [16, 17] {
            let (stale, mut seen) = (&Stale::default(), Vec::new());
            std::thread::scope(|scope| {
                for thread in 0..4 {
                    scope.spawn(move || (0..each).for_each(|at| stale.add(thread * each + at..100)));
                }
            });
            (0..2).for_each(|_| stale.drain(|range| seen.push(range)));
            seen.sort_by_key(|range| (range.end, range.start));
            assert!(if each == 16 {
                seen.into_iter().eq((0..64).map(|at| at..100))
            } else {
                seen[64] == (0..usize::MAX)
            });
        }
    }
}
