//! Which bytes of a transfer have arrived, when chunks come out of order and some come twice.

use std::ops::Range;

#[derive(Default)]
pub struct Ranges {
    /// Every byte before this has arrived.
    prefix: usize,
    /// Sorted, and apart from the prefix and from each other.
    islands: Vec<Range<usize>>,
}

impl Ranges {
    pub fn prefix(&self) -> usize {
        self.prefix
    }

    /// Adds `range`, and calls `fresh` with each part of it that is new.
    pub fn insert(&mut self, range: Range<usize>, mut fresh: impl FnMut(Range<usize>)) {
        let mut merged = range.start.max(self.prefix)..range.end;
        if merged.is_empty() {
            return;
        }
        let first = self.islands.partition_point(|island| island.end < merged.start);
        let last = self.islands.partition_point(|island| island.start <= merged.end);
        let mut at = merged.start;
        for island in self.islands.drain(first..last) {
            if at < island.start {
                fresh(at..island.start);
            }
            at = at.max(island.end);
            merged = merged.start.min(island.start)..merged.end.max(island.end);
        }
        if at < range.end {
            fresh(at..range.end);
        }
        if merged.start == self.prefix { self.prefix = merged.end } else { self.islands.insert(first, merged) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_byte_is_fresh_exactly_once(inserts in prop::collection::vec((0..40usize, 0..12usize), 0..40)) {
            let (mut ranges, mut model, mut reported) = (Ranges::default(), [0; 53], [0; 53]);
            for (start, len) in inserts {
                model[start..start + len].fill(1);
                ranges.insert(start..start + len, |fresh| fresh.for_each(|at| reported[at] += 1));
                prop_assert_eq!(reported, model);
                prop_assert_eq!(Some(ranges.prefix()), model.iter().position(|&seen| seen == 0));
            }
        }
    }
}
