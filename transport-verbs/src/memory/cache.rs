//! Values for ranges of addresses, bounded in number and in weight. The one unused for longest goes first.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

const MAX_ENTRIES: usize = 1024;

struct Entry<V> {
    end: usize,
    weight: usize,
    used: u64,
    value: V,
}

pub struct Cache<K, V> {
    entries: BTreeMap<(K, usize), Entry<V>>,
    limit: usize,
    clock: u64,
    /// The starts of ranges that were missed of late, each at the place that it hashes to.
    missed: Box<[usize; MAX_ENTRIES]>,
}

impl<K: Copy + Ord, V: Clone> Cache<K, V> {
    pub fn new(limit: usize) -> Self {
        Self { entries: BTreeMap::new(), limit, clock: 0, missed: Box::new([0; MAX_ENTRIES]) }
    }

    pub fn could_hold(&self, weight: usize) -> bool {
        weight <= self.limit
    }

    /// Notes that a range which starts here was not found. Returns whether that has happened of late.
    pub fn was_missed_before(&mut self, start: usize) -> bool {
        let place = foldhash::fast::FixedState::default().hash_one(start) as usize % MAX_ENTRIES;
        std::mem::replace(&mut self.missed[place], start) == start
    }

    /// The value of a range that covers `range`.
    pub fn find(&mut self, kind: K, range: &Range<usize>) -> Option<V> {
        // No range of a kind lies within another, so the last that starts in time also ends last.
        let (_, entry) = self.entries.range_mut(..=(kind, range.start)).next_back().filter(|(key, _)| key.0 == kind)?;
        self.clock += 1;
        (entry.end >= range.end).then(|| {
            entry.used = self.clock;
            entry.value.clone()
        })
    }

    pub fn insert(&mut self, kind: K, range: Range<usize>, weight: usize, value: V) {
        let nested =
            |start, end| (start >= range.start && end <= range.end) || (start <= range.start && end >= range.end);
        self.entries.retain(|&(other, start), entry| other != kind || !nested(start, entry.end));
        let mut total = weight + self.entries.values().map(|entry| entry.weight).sum::<usize>();
        while (total > self.limit || self.entries.len() >= MAX_ENTRIES)
            && let Some((&oldest, _)) = self.entries.iter().min_by_key(|(_, entry)| entry.used)
        {
            total -= self.entries.remove(&oldest).map_or(0, |entry| entry.weight);
        }
        self.clock += 1;
        self.entries.insert((kind, range.start), Entry { end: range.end, weight, used: self.clock, value });
    }

    /// Drops all that overlaps `range`. Returns whether there was any.
    pub fn evict(&mut self, range: Range<usize>) -> bool {
        let before = self.entries.len();
        self.entries.retain(|&(_, start), entry| entry.end <= range.start || range.end <= start);
        self.entries.len() < before
    }

    pub fn retain(&mut self, keep: impl Fn(&V) -> bool) {
        self.entries.retain(|_, entry| keep(&entry.value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_found_only_within_one_that_is_cached_and_not_evicted() {
        let mut cache = Cache::new(100);
        [(20..30, 'a'), (10..40, 'b'), (35..60, 'c')]
            .into_iter()
            .for_each(|(range, name)| cache.insert(0, range, 1, name));
        assert_eq!(
            [25..35, 36..60, 30..50, 5..15].map(|range| cache.find(0, &range)),
            [Some('b'), Some('c'), None, None]
        );
        assert_eq!(cache.find(1, &(25..35)), None);
        assert!(!cache.evict(60..70) && cache.evict(0..11));
        assert_eq!([25..35, 36..60].map(|range| cache.find(0, &range)), [None, Some('c')]);
    }

    #[test]
    fn the_entry_unused_for_longest_makes_room() {
        let mut cache = Cache::new(100);
        (0..3).for_each(|at| cache.insert(0, at..at + 1, 30, at));
        assert_eq!(cache.find(0, &(0..1)), Some(0));
        cache.insert(0, 3..4, 30, 3);
        assert_eq!([0, 1, 2, 3].map(|at| cache.find(0, &(at..at + 1))), [Some(0), None, Some(2), Some(3)]);
    }
}
