//! The ranges that the program has invalidated. Adding one neither allocates, locks nor waits, so an allocator's hook
//! may do it even while the cache itself is freeing memory. When there is no room, everything counts as stale.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

pub struct Stale {
    slots: [[AtomicUsize; 2]; 64],
    /// A bit for each slot that is taken, and for each that has been filled.
    claimed: AtomicU64,
    filled: AtomicU64,
    overflowed: AtomicBool,
}

impl Default for Stale {
    fn default() -> Self {
        let slots = std::array::from_fn(|_| Default::default());
        Self { slots, claimed: 0.into(), filled: 0.into(), overflowed: false.into() }
    }
}

impl Stale {
    pub fn add(&self, range: Range<usize>) {
        // Pairs with the release of the slots in `drain`.
        match self.claimed.fetch_update(Acquire, Relaxed, |claimed| Some(claimed | claimed.checked_add(1)?)) {
            Ok(before) => {
                let [start, end] = &self.slots[before.trailing_ones() as usize];
                start.store(range.start, Relaxed);
                end.store(range.end, Relaxed);
                self.filled.fetch_or(1 << before.trailing_ones(), Release);
            }
            Err(_) => self.overflowed.store(true, Release),
        }
    }

    /// Visits every range whose `add` has returned. One thread at a time calls it.
    pub fn drain(&self, mut visit: impl FnMut(Range<usize>)) {
        let filled = self.filled.swap(0, Acquire);
        for (_, [start, end]) in self.slots.iter().enumerate().filter(|(slot, _)| filled >> slot & 1 != 0) {
            visit(start.load(Relaxed)..end.load(Relaxed));
        }
        self.claimed.fetch_and(!filled, Release);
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
