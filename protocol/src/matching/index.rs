//! A table for one mask: from a masked key to the list of the nodes that have it, oldest first.
//!
//! It stores only node numbers, four bytes a distinct key, so that a large one still fits a cache.

use std::hash::BuildHasher;

use hashbrown::HashTable;

use super::Key;
use super::links::{Links, NONE};

pub struct Index {
    pub mask: Key,
    heads: HashTable<u32>,
}

#[inline]
fn hash(key: Key) -> u64 {
    foldhash::fast::FixedState::default().hash_one((key.tag, key.origin))
}

/// In each call, `key_of` gives a node's key before masking.
impl Index {
    pub fn new(mask: Key) -> Self {
        Self { mask, heads: HashTable::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.heads.is_empty()
    }

    #[inline]
    pub fn oldest(&self, key: Key, key_of: impl Fn(u32) -> Key) -> Option<u32> {
        let key = key.under(self.mask);
        self.heads.find(hash(key), |&head| key_of(head).under(self.mask) == key).copied()
    }

    #[inline]
    pub fn push(&mut self, links: &mut Links, node: u32, key_of: impl Fn(u32) -> Key) {
        let masked = |node| key_of(node).under(self.mask);
        let key = masked(node);
        let entry = self.heads.entry(hash(key), |&head| masked(head) == key, |&head| hash(masked(head)));
        links.push(entry.or_insert(NONE).get_mut(), node);
    }

    #[inline]
    pub fn remove(&mut self, links: &mut Links, node: u32, key_of: impl Fn(u32) -> Key) {
        let key = key_of(node).under(self.mask);
        let found = self.heads.find_entry(hash(key), |&head| head == node || key_of(head).under(self.mask) == key);
        let mut entry = found.expect("each queued node is in its tables");
        links.remove(entry.get_mut(), node);
        if *entry.get() == NONE {
            entry.remove();
        }
    }
}
