//! The ranges that the program has registered. It has promised to keep them mapped, so whatever the policy,
//! registrations within them may be cached until they are revoked.

use std::collections::BTreeMap;
use std::ops::Range;

/// How often each start and end is registered.
#[derive(Default)]
pub struct UserRanges(BTreeMap<(usize, usize), usize>);

impl UserRanges {
    pub fn add(&mut self, range: &Range<usize>) {
        *self.0.entry((range.start, range.end)).or_default() += 1;
    }

    pub fn remove(&mut self, range: &Range<usize>) {
        let ends = (range.start, range.end);
        if let Some(count @ 2..) = self.0.remove(&ends) {
            self.0.insert(ends, count - 1);
        }
    }

    /// Only the last range that starts in time is asked, so one may hide a longer one around it.
    pub fn covers(&self, range: &Range<usize>) -> bool {
        self.0.range(..=(range.start, usize::MAX)).next_back().is_some_and(|(&(_, end), _)| range.end <= end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_covered_until_its_last_registration_has_gone() {
        let mut user_ranges = UserRanges::default();
        [10..20, 10..20, 20..30].iter().for_each(|range| user_ranges.add(range));
        assert_eq!([10..20, 9..12, 15..25, 29..30].map(|range| user_ranges.covers(&range)), [true, false, false, true]);
        for left in [true, false] {
            user_ranges.remove(&(10..20));
            assert_eq!(user_ranges.covers(&(12..14)), left);
        }
    }
}
