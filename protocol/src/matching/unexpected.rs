//! Messages that wait for a receive. Each is in the list, and in every table.

use slab::Slab;

use super::index::Index;
use super::links::{Links, NONE};
use super::{Filter, Key, LONG_WALK};

/// MPI uses four masks in each of two spaces, which share them. Each table costs time on every arrival.
const MAX_TABLES: usize = 6;
/// An emptied queue keeps room for this many.
const KEPT_ROOM: usize = 1 << 14;

struct Table {
    index: Index,
    links: Links,
    last_used: u64,
}

/// Messages of type `T`, in order of arrival.
pub struct UnexpectedQueue<T> {
    messages: Slab<T>,
    keys: Vec<Key>,
    links: Links,
    list: u32,
    tables: Vec<Table>,
    searches: u64,
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self {
            messages: Slab::new(),
            keys: Vec::new(),
            links: Links::default(),
            list: NONE,
            tables: Vec::new(),
            searches: 0,
        }
    }
}

impl<T> UnexpectedQueue<T> {
    /// Whether no message waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list == NONE
    }

    /// Adds a message.
    #[inline]
    pub fn push(&mut self, key: Key, message: T) {
        let node = self.messages.insert(message);
        match self.keys.get_mut(node) {
            Some(slot) => *slot = key,
            None => self.keys.push(key),
        }
        self.links.push(&mut self.list, node as u32);
        for table in &mut self.tables {
            table.index.push(&mut table.links, node as u32, |node| self.keys[node as usize]);
        }
    }

    /// The oldest message that `filter` takes.
    pub fn peek(&mut self, filter: &Filter) -> Option<(Key, &T)> {
        let node = self.search(filter)? as usize;
        Some((self.keys[node], &self.messages[node]))
    }

    /// Removes the oldest message that `filter` takes.
    #[inline]
    pub fn take(&mut self, filter: &Filter) -> Option<(Key, T)> {
        let node = self.search(filter)?;
        let found = (self.keys[node as usize], self.messages.remove(node as usize));
        self.links.remove(&mut self.list, node);
        for table in &mut self.tables {
            table.index.remove(&mut table.links, node, |node| self.keys[node as usize]);
        }
        if self.is_empty() {
            self.tables.clear();
            if self.keys.len() > KEPT_ROOM {
                *self = Self::default();
            }
        }
        Some(found)
    }

    #[inline]
    fn search(&mut self, filter: &Filter) -> Option<u32> {
        let at = match self.tables.iter().position(|table| table.index.mask == filter.mask) {
            Some(at) => at,
            None => {
                let fits = |node: u32| filter.fits(self.keys[node as usize]);
                let mut walk = self.links.iter(self.list).enumerate();
                let (_, node) = walk.find(|&(walked, node)| fits(node) || walked == LONG_WALK)?;
                drop(walk);
                if fits(node) {
                    return Some(node);
                }
                self.build_table(filter.mask)
            }
        };
        self.searches += 1;
        self.tables[at].last_used = self.searches;
        self.tables[at].index.oldest(filter.key, |node| self.keys[node as usize])
    }

    #[cold]
    fn build_table(&mut self, mask: Key) -> usize {
        if self.tables.len() == MAX_TABLES {
            self.tables.sort_by_key(|table| std::cmp::Reverse(table.last_used));
            self.tables.pop();
        }
        let mut table = Table { index: Index::new(mask), links: Links::default(), last_used: 0 };
        for node in self.links.iter(self.list) {
            table.index.push(&mut table.links, node, |node| self.keys[node as usize]);
        }
        self.tables.push(table);
        self.tables.len() - 1
    }
}
