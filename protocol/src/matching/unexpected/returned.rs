//! Finds where a message that is put back belongs in a list, without a walk.
//!
//! For each mask, a sorted set holds the messages that were put back. Matching knows nothing of these sets, so they
//! also hold messages that have since been taken, and each entry is checked against its node before it is used.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;

use super::Node;
use crate::matching::{Key, count_step};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    masked_key: Key,
    order: i64,
    node: u32,
}

impl Entry {
    /// The entry of the message that is now in `node`.
    fn of<T>(nodes: &Slab<Node<T>>, node: u32, mask: Key) -> Option<Self> {
        count_step();
        let &Node { key, order, .. } = nodes.get(node as usize)?;
        Some(Self { masked_key: key.under(mask), order, node })
    }

    fn is_queued<T>(self, nodes: &Slab<Node<T>>, mask: Key) -> bool {
        Self::of(nodes, self.node, mask) == Some(self)
    }
}

#[derive(Default)]
pub struct Returned {
    /// The set for the mask of no bits, from which the others are made.
    all: BTreeSet<Entry>,
    by_mask: BTreeMap<Key, BTreeSet<Entry>>,
    /// No set has more entries than this.
    recorded: usize,
}

impl Returned {
    /// Adds the message in `node`. `masks` are those of the queue's tables.
    pub fn record<T>(&mut self, nodes: &Slab<Node<T>>, node: u32, masks: &[Key]) {
        if self.recorded > 2 * nodes.len() {
            self.all.retain(|entry| entry.is_queued(nodes, Key::NO_BITS));
            self.by_mask.clear();
            self.recorded = self.all.len();
        }
        self.recorded += 1;
        self.all.extend(Entry::of(nodes, node, Key::NO_BITS));
        self.by_mask.retain(|mask, _| masks.contains(mask));
        for &mask in masks.iter().filter(|&&mask| mask != Key::NO_BITS) {
            let set = self.by_mask.entry(mask).or_insert_with(|| {
                let queued = self.all.iter().filter(|entry| entry.is_queued(nodes, Key::NO_BITS));
                queued.filter_map(|entry| Entry::of(nodes, entry.node, mask)).collect()
            });
            set.extend(Entry::of(nodes, node, mask));
        }
    }

    /// The message that `node`, which was just recorded, follows among those with the same key under `mask`.
    pub fn predecessor<T>(&mut self, nodes: &Slab<Node<T>>, node: u32, mask: Key) -> Option<u32> {
        let set = self.by_mask.get_mut(&mask).unwrap_or(&mut self.all);
        let entry = Entry::of(nodes, node, mask).expect("the message is in the queue");
        loop {
            let before = *set.range(..entry).next_back().filter(|before| before.masked_key == entry.masked_key)?;
            if before.is_queued(nodes, mask) {
                return Some(before.node);
            }
            set.remove(&before);
        }
    }
}
