//! The two queues of MPI matching: receives that wait for a message, and messages that wait for a receive.
//!
//! In both, the oldest entry that fits wins. Each is a plain list until a search has to walk far, and from
//! then until it empties a hash table for each mask in use. So a deep queue that is matched in order stays
//! a list, and one that is not costs a few lookups however deep it is.

mod index;
mod line;
mod links;
mod posted;
mod unexpected;

pub use posted::PostedQueue;
pub use unexpected::UnexpectedQueue;

/// A search that passes this many entries switches to tables.
const LONG_WALK: usize = 16;

/// After a burst, a queue keeps room for this many entries.
const KEPT_ROOM: usize = 1 << 14;

/// The bit of a key's origin that marks the plain matching space. The others are the peer's index.
pub const PLAIN: u32 = 1 << 31;

/// Counts one visit to an entry or a table, for the tests of cost.
#[inline(always)]
fn count_step() {
    #[cfg(test)]
    costs::STEPS.set(costs::STEPS.get() + 1);
}

/// The first and the last of `len` items, `most` in all. In a long queue, a program tends to wait for one of those.
pub fn both_ends<I: DoubleEndedIterator>(
    items: impl Fn() -> I,
    len: usize,
    most: usize,
) -> impl Iterator<Item = I::Item> {
    let last = (most / 2).min(len.saturating_sub(most / 2));
    items().take(most / 2).chain(items().rev().take(last))
}

/// What a message is matched by; also a mask over that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    /// The caller's tag.
    pub tag: u64,
    /// The sender and the matching space.
    pub origin: u32,
}

impl Key {
    /// The mask under which all keys are equal.
    const NO_BITS: Key = Key { tag: 0, origin: 0 };

    #[inline]
    fn under(self, mask: Key) -> Key {
        Key { tag: self.tag & mask.tag, origin: self.origin & mask.origin }
    }
}

/// The keys that a receive takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    key: Key,
    mask: Key,
}

impl Filter {
    /// Takes each key that equals `key` in the bits of `mask`.
    #[inline]
    pub fn new(key: Key, mask: Key) -> Self {
        Self { key: key.under(mask), mask }
    }

    #[inline]
    fn fits(&self, key: Key) -> bool {
        count_step();
        key.under(self.mask) == self.key
    }

    /// What it was made from.
    pub fn key_and_mask(&self) -> (Key, Key) {
        (self.key, self.mask)
    }

    /// The peer that the filter names, unless it takes any source.
    pub fn source(&self) -> Option<u32> {
        if self.mask.origin | PLAIN == u32::MAX { Some(self.key.origin & !PLAIN) } else { None }
    }
}

#[cfg(test)]
mod costs;
#[cfg(test)]
mod tests;
