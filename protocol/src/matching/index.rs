//! A table for one mask: from a masked key to the list of the nodes that have it, oldest first.
//!
//! It is a hash table with linear probing, at most half full. A slot holds a key's hash and its oldest node, so a
//! lookup reads one cache line and then that node, and moving a key reads no node. `hashbrown` reads two lines, and
//! takes three times the instructions, which were half of those of a receive in a deep queue.

use std::hash::BuildHasher;

use super::links::{Links, NONE};
use super::{Key, count_step};

#[derive(Clone, Copy)]
struct Slot {
    hash: u32,
    /// `NONE` in a free slot.
    head: u32,
}

const FREE: Slot = Slot { hash: 0, head: NONE };

pub struct Index {
    pub mask: Key,
    /// Their number is a power of two. No free slot lies between a key and the slot that its hash names.
    slots: Box<[Slot]>,
    keys: usize,
}

#[inline(always)]
fn hash(key: Key) -> u32 {
    count_step();
    foldhash::quality::FixedState::default().hash_one((key.tag, key.origin)) as u32
}

fn slots_for(keys: usize) -> Box<[Slot]> {
    vec![FREE; (2 * keys).max(8).next_power_of_two()].into()
}

impl Index {
    /// A table with room for this many keys.
    pub fn new(mask: Key, room: usize) -> Self {
        Self { mask, slots: slots_for(room), keys: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.keys == 0
    }

    /// How many distinct masked keys the nodes have.
    pub fn distinct_keys(&self) -> usize {
        self.keys
    }

    /// The oldest node for each key.
    pub fn heads(&self) -> impl Iterator<Item = u32> {
        self.slots.iter().map(|slot| slot.head).filter(|&head| head != NONE)
    }

    /// The slot with this hash whose head is `wanted`, or else the free slot where it would go.
    #[inline(always)]
    fn probe(&self, hash: u32, wanted: impl Fn(u32) -> bool) -> (u32, usize) {
        let mut at = hash as usize;
        loop {
            at &= self.slots.len() - 1;
            let slot = self.slots[at];
            if slot.head == NONE || (slot.hash == hash && wanted(slot.head)) {
                return (slot.head, at);
            }
            at += 1;
        }
    }

    /// The oldest node for `key`, and the slot that holds it until the table changes.
    #[inline(always)]
    pub fn locate(&self, nodes: &impl Links, key: Key) -> Option<(u32, usize)> {
        let key = key.under(self.mask);
        Some(self.probe(hash(key), |head| nodes.key(head).under(self.mask) == key)).filter(|&(head, _)| head != NONE)
    }

    /// Most likely the oldest node for `key`, found without a look at any node.
    #[inline(always)]
    pub fn guess(&self, key: Key) -> Option<u32> {
        Some(self.probe(hash(key.under(self.mask)), |_| true).0).filter(|&head| head != NONE)
    }

    /// The head of the list for a node's key. If it is `NONE`, the caller makes the node the head.
    #[inline(always)]
    fn head_for(&mut self, nodes: &impl Links, node: u32) -> &mut u32 {
        if 2 * self.keys >= self.slots.len() {
            self.grow();
        }
        let key = nodes.key(node).under(self.mask);
        let hash = hash(key);
        let (head, at) = self.probe(hash, |head| nodes.key(head).under(self.mask) == key);
        self.keys += usize::from(head == NONE);
        let slot = &mut self.slots[at];
        slot.hash = hash;
        &mut slot.head
    }

    #[cold]
    fn grow(&mut self) {
        let old = std::mem::replace(&mut self.slots, slots_for(self.keys + 1));
        for slot in old.into_iter().filter(|slot| slot.head != NONE) {
            self.slots[self.probe(slot.hash, |_| false).1] = slot;
        }
    }

    #[inline(always)]
    pub fn push(&mut self, nodes: &mut impl Links, node: u32) {
        let head = self.head_for(nodes, node);
        nodes.append(head, node);
    }

    /// Adds a node behind `predecessor`, which has the same masked key, or else as the oldest for its key.
    pub fn insert(&mut self, nodes: &mut impl Links, node: u32, predecessor: Option<u32>) {
        let head = self.head_for(nodes, node);
        nodes.insert(head, node, predecessor);
    }

    /// Removes the node that `locate` has just given, by its slot.
    #[inline(always)]
    pub fn remove_oldest(&mut self, nodes: &mut impl Links, at: usize) {
        self.unlink(nodes, self.slots[at].head, at);
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut impl Links, node: u32) {
        let key = nodes.key(node).under(self.mask);
        let (head, at) = self.probe(hash(key), |head| head == node || nodes.key(head).under(self.mask) == key);
        assert!(head != NONE, "each queued node is in its tables");
        self.unlink(nodes, node, at);
    }

    #[inline(always)]
    fn unlink(&mut self, nodes: &mut impl Links, node: u32, at: usize) {
        nodes.unlink(&mut self.slots[at].head, node);
        if self.slots[at].head == NONE {
            self.keys -= 1;
            self.close_gap(at);
        }
    }

    /// Moves back each later key that a search would no longer reach, now that the slot `gap` is free.
    #[inline(always)]
    fn close_gap(&mut self, mut gap: usize) {
        let (last, mut at) = (self.slots.len() - 1, gap);
        loop {
            at = (at + 1) & last;
            let slot = self.slots[at];
            if slot.head == NONE {
                return;
            }
            if at.wrapping_sub(slot.hash as usize) & last >= at.wrapping_sub(gap) & last {
                self.slots.swap(gap, at);
                gap = at;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matching::links::Apart;

    /// Layers put their counters at any place in a tag.
    #[test]
    fn keys_that_count_up_in_any_bits_lie_near_their_own_slots() {
        const KEYS: u32 = 4096;
        let in_tags = (0..=52).map(|shift| (Key { tag: 1 << shift, origin: 0 }, Key::NO_BITS));
        let in_origins =
            [Key::NO_BITS, Key { tag: 7 << 40, origin: 0 }].map(|first| (Key { tag: 0, origin: 1 }, first));
        for (step, first) in in_tags.chain(in_origins) {
            let key = |node: u32| Key { tag: first.tag + step.tag * u64::from(node), origin: step.origin * node };
            let mut nodes = Apart { key, links: &mut Vec::new() };
            let mut index = Index::new(Key { tag: u64::MAX, origin: u32::MAX }, 0);
            (0..KEYS).for_each(|node| index.push(&mut nodes, node));
            let distance = |node| {
                let (head, at) = index.locate(&nodes, key(node)).unwrap();
                assert_eq!(head, node);
                at.wrapping_sub(hash(key(node)) as usize) % index.slots.len()
            };
            let probes: usize = (0..KEYS).map(distance).sum();
            assert!(probes < 2 * KEYS as usize, "{probes} further probes with a step of {step:?}");
        }
    }
}
