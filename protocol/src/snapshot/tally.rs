//! Summarising a queue of any length in a bounded number of groups, at one lookup for each entry.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Instant;

use super::{Group, Kind, Matching, MpiEnvelope, Queue, Wait};
use crate::index::PeerIx;

/// The most classes, and the most groups with a tag of their own: in all, and in one class.
const MOST_CLASSES: usize = 4096;
const MOST_TAGS: usize = 2048;
const MOST_TAGS_OF_A_CLASS: usize = 8;

/// One operation or message.
pub struct Entry {
    pub kind: Kind,
    pub peer: Option<PeerIx>,
    pub matching: Matching,
    pub waits_for: Wait,
    pub bytes: usize,
    pub since: Option<Instant>,
}

/// What entries have in common that differ at most in their tags.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Class {
    kind: Kind,
    peer: Option<PeerIx>,
    /// That of the class's last group, which takes the tags that have none of their own.
    other_tags: Matching,
    waits_for: Wait,
}

struct Sum {
    class: Class,
    matching: Matching,
    count: u64,
    bytes: u64,
    since: Option<Instant>,
}

#[derive(Default)]
pub struct Tally {
    /// In the order in which they were begun.
    sums: Vec<Sum>,
    /// Each class's places in `sums`.
    classes: HashMap<Class, Vec<usize>, foldhash::fast::RandomState>,
    omitted: u64,
}

impl Tally {
    /// Adds a sample of a queue of `len` entries, and counts the rest as omitted. `None` counts as no entry.
    pub fn add_sample(&mut self, len: usize, sample: impl Iterator<Item = Option<Entry>>) {
        self.omitted += len as u64;
        for entry in sample {
            self.omitted -= 1;
            if let Some(entry) = entry {
                self.add(entry);
            }
        }
    }

    pub fn add(&mut self, Entry { kind, peer, matching, waits_for, bytes, since }: Entry) {
        let other_tags = match matching {
            Matching::Tagged { .. } | Matching::Active { .. } => Matching::OtherTags,
            Matching::Mpi(envelope) => Matching::Mpi(MpiEnvelope { tag: None, has_other_tags: true, ..envelope }),
            untagged => untagged,
        };
        let class = Class { kind, peer, other_tags, waits_for };
        if self.classes.len() == MOST_CLASSES && !self.classes.contains_key(&class) {
            self.omitted += 1;
            return;
        }
        let places = self.classes.entry(class).or_default();
        let find = |wanted| places.iter().copied().find(|&place| self.sums[place].matching == wanted);
        let has_room = places.is_empty() || (places.len() < MOST_TAGS_OF_A_CLASS && self.sums.len() < MOST_TAGS);
        let found = find(matching).or_else(|| if has_room { None } else { find(other_tags) });
        let place = found.unwrap_or_else(|| {
            let matching = if has_room { matching } else { other_tags };
            places.push(self.sums.len());
            self.sums.push(Sum { class, matching, count: 0, bytes: 0, since });
            self.sums.len() - 1
        });
        let sum = &mut self.sums[place];
        sum.count += 1;
        sum.bytes = sum.bytes.saturating_add(bytes as u64);
        sum.since = sum.since.min(since);
    }

    /// The peers that the groups name.
    pub fn peers(&self) -> impl Iterator<Item = PeerIx> {
        self.classes.keys().filter_map(|class| class.peer)
    }

    pub fn into_queue(self, now: Instant, id_of: impl Fn(PeerIx) -> String) -> Queue {
        let group = |Sum { class, matching, count, bytes, since }| Group {
            kind: class.kind,
            peer: class.peer.map(&id_of),
            matching,
            waits_for: class.waits_for,
            count,
            bytes,
            age_ms: since.map(|since| now.saturating_duration_since(since).as_millis() as u64),
        };
        let mut groups: Vec<Group> = self.sums.into_iter().map(group).collect();
        groups.sort_by_key(|group| Reverse(group.age_ms));
        Queue { groups, omitted: self.omitted }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_peers_and_tags_gives_a_bounded_summary_that_counts_each_entry() {
        let mut tally = Tally::default();
        for number in 0..100_000 {
            let (peer, matching) = (PeerIx::new(number / 20), Matching::Tagged { tag: number as u64, mask: u64::MAX });
            let (kind, waits_for) = (Kind::Send, Wait::Credit);
            tally.add(Entry { kind, peer: Some(peer), matching, waits_for, bytes: 1, since: None });
        }
        let queue = tally.into_queue(Instant::now(), |peer| peer.get().to_string());
        assert!(queue.groups.len() <= MOST_TAGS + 2 * MOST_CLASSES);
        assert_eq!(queue.omitted, 100_000 - 20 * MOST_CLASSES as u64);
        assert_eq!(queue.groups.iter().map(|group| group.count).sum::<u64>() + queue.omitted, 100_000);
    }
}
