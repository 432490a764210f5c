//! A table for one mask: from a masked key to the list of the nodes that have it, oldest first.
//!
//! In a deep queue each load that depends on another is a wait for memory. So a bucket is one cache line with both
//! the marks of its keys and their nodes, where a general hash table would keep those apart. A key that finds its
//! bucket full goes on to the next, and is counted in each that it passes, so removing one leaves no tombstone.

use std::hash::BuildHasher;

use super::Key;
use super::arena::make_room;
use super::links::{Links, NONE};

const PLACES: usize = 12;
/// The table doubles beyond this many keys for each bucket.
const LOAD: usize = 8;

#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Bucket {
    /// 0 for a free place, and otherwise seven bits of the key's hash and a high bit.
    marks: [u8; PLACES],
    passed: u32,
    heads: [u32; PLACES],
}

impl Bucket {
    /// The places that may have this mark. The first does have it, and none with a mark is taken for a free one.
    #[inline(always)]
    fn places(&self, mark: u8) -> impl Iterator<Item = usize> + use<> {
        const ONES: u128 = u128::MAX / 255 >> (8 * (16 - PLACES));
        let mut bytes = [0; 16];
        bytes[..PLACES].copy_from_slice(&self.marks);
        let differences = u128::from_le_bytes(bytes) ^ (ONES * u128::from(mark));
        let mut zeros = differences.wrapping_sub(ONES) & !differences & ONES << 7;
        std::iter::from_fn(move || {
            let place = (zeros != 0).then_some(zeros.trailing_zeros() as usize / 8 % PLACES);
            zeros &= zeros.wrapping_sub(1);
            place
        })
    }
}

pub struct Index {
    pub mask: Key,
    /// Their number is a power of two.
    buckets: Vec<Bucket>,
    len: usize,
}

impl Index {
    pub fn new(mask: Key) -> Self {
        Self { mask, buckets: vec![Bucket::default(); 4], len: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A key's first bucket, and its mark.
    #[inline(always)]
    fn home(&self, key: Key) -> (usize, u8) {
        let key = key.under(self.mask);
        let hash = foldhash::fast::FixedState::default().hash_one((key.tag, key.origin));
        (hash as usize & (self.buckets.len() - 1), (hash >> 56) as u8 | 0x80)
    }

    #[inline(always)]
    fn after(&self, bucket: usize) -> usize {
        (bucket + 1) & (self.buckets.len() - 1)
    }

    /// The bucket and the place of the head that is `wanted`.
    #[inline(always)]
    fn find(&self, (home, mark): (usize, u8), wanted: impl Fn(u32) -> bool) -> Option<(usize, usize)> {
        let mut at = home;
        loop {
            let bucket = &self.buckets[at];
            if let Some(place) = bucket.places(mark).find(|&place| wanted(bucket.heads[place])) {
                return Some((at, place));
            }
            at = Some(self.after(at)).filter(|&next| bucket.passed > 0 && next != home)?;
        }
    }

    #[inline(always)]
    fn has_key(&self, nodes: &impl Links, node: u32, key: Key) -> bool {
        nodes.key(node).under(self.mask) == key.under(self.mask)
    }

    /// Starts to fetch a key's bucket, so that several tables wait for memory together.
    #[inline(always)]
    pub fn prefetch(&self, key: Key) {
        weftline_core::memory::prefetch_for_write(std::ptr::from_ref(&self.buckets[self.home(key).0]).cast());
    }

    #[inline(always)]
    pub fn oldest(&self, nodes: &impl Links, key: Key) -> Option<u32> {
        let (at, place) = self.find(self.home(key), |head| {
            nodes.prefetch(head);
            self.has_key(nodes, head, key)
        })?;
        Some(self.buckets[at].heads[place])
    }

    #[inline(always)]
    pub fn push(&mut self, nodes: &mut impl Links, node: u32) {
        if self.len >= LOAD * self.buckets.len() {
            self.grow(nodes);
        }
        let (key, home) = (nodes.key(node), self.home(nodes.key(node)));
        let (at, place) =
            self.find(home, |head| self.has_key(nodes, head, key)).unwrap_or_else(|| self.insert(home, NONE));
        nodes.append(&mut self.buckets[at].heads[place], node);
    }

    #[inline(always)]
    fn insert(&mut self, (mut at, mark): (usize, u8), head: u32) -> (usize, usize) {
        self.len += 1;
        loop {
            let bucket = &mut self.buckets[at];
            if let Some(place) = bucket.places(0).next() {
                (bucket.marks[place], bucket.heads[place]) = (mark, head);
                return (at, place);
            }
            bucket.passed += 1;
            at = self.after(at);
        }
    }

    #[cold]
    fn grow(&mut self, nodes: &impl Links) {
        let old = std::mem::take(&mut self.buckets);
        make_room(&mut self.buckets, 2 * old.len());
        self.buckets.resize(2 * old.len(), Bucket::default());
        self.len = 0;
        for (_, head) in
            old.iter().flat_map(|bucket| bucket.marks.into_iter().zip(bucket.heads)).filter(|place| place.0 != 0)
        {
            self.insert(self.home(nodes.key(head)), head);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut impl Links, node: u32) {
        let (key, home) = (nodes.key(node), self.home(nodes.key(node)));
        let found = self.find(home, |head| head == node || self.has_key(nodes, head, key));
        let (at, place) = found.expect("each queued node is in its tables");
        let bucket = &mut self.buckets[at];
        nodes.unlink(&mut bucket.heads[place], node);
        if bucket.heads[place] == NONE {
            bucket.marks[place] = 0;
            self.len -= 1;
            let mut passed = home.0;
            while passed != at {
                self.buckets[passed].passed -= 1;
                passed = self.after(passed);
            }
        }
    }
}
