//! A table for one mask: from a masked key to the list of the nodes that have it, oldest first.
//!
//! It stores only node numbers, four bytes a distinct key, so that a large one still fits a cache.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use hashbrown::hash_table::OccupiedEntry;

use super::links::{Links, NONE};
use super::{Key, count_step};

pub struct Index {
    pub mask: Key,
    heads: HashTable<u32>,
}

#[inline]
fn hash(key: Key) -> u64 {
    count_step();
    foldhash::fast::FixedState::default().hash_one((key.tag, key.origin))
}

impl Index {
    /// A table with room for this many keys.
    pub fn new(mask: Key, room: usize) -> Self {
        Self { mask, heads: HashTable::with_capacity(room) }
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    /// How many distinct masked keys the nodes have.
    pub fn distinct_keys(&self) -> usize {
        self.heads.len()
    }

    /// The oldest node for each key.
    pub fn heads(&self) -> impl Iterator<Item = u32> {
        self.heads.iter().copied()
    }

    /// The oldest node for `key`, and the bucket that holds it until the table changes.
    #[inline(always)]
    pub fn locate(&self, nodes: &impl Links, key: Key) -> Option<(u32, usize)> {
        let key = key.under(self.mask);
        let bucket = self.heads.find_bucket_index(hash(key), |&head| nodes.key(head).under(self.mask) == key)?;
        Some((*self.heads.get_bucket(bucket)?, bucket))
    }

    #[inline(always)]
    pub fn remove_oldest(&mut self, nodes: &mut impl Links, bucket: usize) {
        let entry = self.heads.get_bucket_entry(bucket).expect("the bucket was just found");
        unlink(nodes, *entry.get(), entry);
    }

    /// Most likely the oldest node for `key`, found without a look at any node.
    #[inline(always)]
    pub fn guess(&self, key: Key) -> Option<u32> {
        self.heads.iter_hash(hash(key.under(self.mask))).next().copied()
    }

    #[inline(always)]
    pub fn push(&mut self, nodes: &mut impl Links, node: u32) {
        let masked = |node| nodes.key(node).under(self.mask);
        let key = masked(node);
        let entry = self.heads.entry(hash(key), |&head| masked(head) == key, |&head| hash(masked(head)));
        nodes.append(entry.or_insert(NONE).get_mut(), node);
    }

    /// Adds a node behind `predecessor`, which has the same masked key, or else as the oldest for its key.
    pub fn insert(&mut self, nodes: &mut impl Links, node: u32, predecessor: Option<u32>) {
        let masked = |node| nodes.key(node).under(self.mask);
        let key = masked(node);
        let entry = self.heads.entry(hash(key), |&head| masked(head) == key, |&head| hash(masked(head)));
        nodes.insert(entry.or_insert(NONE).get_mut(), node, predecessor);
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut impl Links, node: u32) {
        let key = nodes.key(node).under(self.mask);
        let found = self.heads.find_entry(hash(key), |&head| head == node || nodes.key(head).under(self.mask) == key);
        unlink(nodes, node, found.expect("each queued node is in its tables"));
    }
}

#[inline(always)]
fn unlink(nodes: &mut impl Links, node: u32, mut head: OccupiedEntry<'_, u32>) {
    nodes.unlink(head.get_mut(), node);
    if *head.get() == NONE {
        head.remove();
    }
}
