//! Messages that wait for a receive. They are either all in the list, or each in every table.

use slab::Slab;
use weftline_core::memory::prefetch_for_write;

use super::index::Index;
use super::links::{Link, Links, NONE};
use super::{Filter, Key, LONG_WALK};

/// MPI uses four masks. Each table costs time on every arrival.
const MAX_TABLES: usize = 5;
/// Table `n` uses link `n`, and the list, while there is no table, this one.
const LIST: usize = 0;
/// An emptied queue keeps room for this many.
const KEPT_ROOM: usize = 1 << 14;

/// In a deep queue each page that a match touches costs a miss, so a message lies with its key and links.
struct Node<T> {
    key: Key,
    order: i64,
    links: [Link; MAX_TABLES],
    message: T,
}

struct Through<'a, T>(&'a mut Slab<Node<T>>, usize);

impl<T> Links for Through<'_, T> {
    #[inline(always)]
    fn key(&self, node: u32) -> Key {
        self.0[node as usize].key
    }

    #[inline(always)]
    fn link(&mut self, node: u32) -> &mut Link {
        &mut self.0[node as usize].links[self.1]
    }
}

struct Table {
    index: Index,
    last_used: u64,
}

/// Where a search found a message. It holds until the queue is next used.
pub struct Place {
    node: u32,
    /// In the table that was searched.
    bucket: usize,
}

/// Messages of type `T`, in order of arrival.
pub struct UnexpectedQueue<T> {
    nodes: Slab<Node<T>>,
    list: u32,
    tables: Vec<Table>,
    searches: u64,
    arrivals: i64,
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self { nodes: Slab::new(), list: NONE, tables: Vec::new(), searches: 0, arrivals: 0 }
    }
}

impl<T> UnexpectedQueue<T> {
    /// Whether no message waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Adds a message as the newest.
    #[inline(always)]
    pub fn push(&mut self, key: Key, message: T) -> &mut T {
        self.arrivals += 1;
        let node = self.nodes.insert(Node { key, order: self.arrivals, links: Default::default(), message }) as u32;
        if self.tables.is_empty() {
            Through(&mut self.nodes, LIST).append(&mut self.list, node);
        } else {
            self.add_to_tables(node);
        }
        &mut self.nodes[node as usize].message
    }

    fn add_to_tables(&mut self, node: u32) {
        for (link, table) in self.tables.iter_mut().enumerate() {
            table.index.push(&mut Through(&mut self.nodes, link), node);
        }
    }

    /// Puts back a message that was taken. It goes ahead of all that never were, and among those that were
    /// put back, to its `place`, which counts up from 0.
    pub fn put_back(&mut self, key: Key, message: T, place: u64) {
        self.nodes.insert(Node {
            key,
            order: i64::MIN.saturating_add_unsigned(place),
            links: Default::default(),
            message,
        });
        self.tables.clear();
        self.list = NONE;
        for node in self.in_order() {
            Through(&mut self.nodes, LIST).append(&mut self.list, node);
        }
    }

    fn in_order(&self) -> Vec<u32> {
        let mut nodes: Vec<(i64, u32)> = self.nodes.iter().map(|(at, node)| (node.order, at as u32)).collect();
        nodes.sort_unstable();
        nodes.into_iter().map(|(_, node)| node).collect()
    }

    /// The oldest message that `filter` takes.
    pub fn peek(&mut self, filter: &Filter) -> Option<(Key, &T)> {
        self.find(filter).map(|place| self.at(&place))
    }

    /// Removes the oldest message that `filter` takes.
    #[inline]
    pub fn take(&mut self, filter: &Filter) -> Option<(Key, T)> {
        self.find(filter).map(|place| (self.at(&place).0, self.remove(place)))
    }

    /// The message that was just found.
    #[inline(always)]
    pub fn at(&self, place: &Place) -> (Key, &T) {
        let node = &self.nodes[place.node as usize];
        (node.key, &node.message)
    }

    /// Removes the message that was just found.
    #[inline(always)]
    pub fn remove(&mut self, Place { node, bucket }: Place) -> T {
        match &mut self.tables[..] {
            [] => Through(&mut self.nodes, LIST).unlink(&mut self.list, node),
            [only] => only.index.remove_oldest(&mut Through(&mut self.nodes, 0), bucket),
            _ => self.remove_from_tables(node),
        }
        let message = self.nodes.remove(node as usize).message;
        if self.is_empty() && (!self.tables.is_empty() || self.nodes.capacity() > KEPT_ROOM) {
            self.shrink();
        }
        message
    }

    fn remove_from_tables(&mut self, node: u32) {
        let key = self.nodes[node as usize].key;
        // Looking into all the tables first lets them wait for memory together.
        self.tables.iter().for_each(|table| _ = std::hint::black_box(table.index.guess(key)));
        for (link, table) in self.tables.iter_mut().enumerate() {
            table.index.remove(&mut Through(&mut self.nodes, link), node);
        }
    }

    #[cold]
    fn shrink(&mut self) {
        self.tables.clear();
        if self.nodes.capacity() > KEPT_ROOM {
            *self = Self::default();
        }
    }

    /// The node after `node` in the list, or `NONE` at its end.
    fn after(&self, node: u32) -> u32 {
        Some(self.nodes[node as usize].links[LIST].next).filter(|&next| next != self.list).unwrap_or(NONE)
    }

    /// Finds the oldest message that `filter` takes.
    #[inline(always)]
    pub fn find(&mut self, filter: &Filter) -> Option<Place> {
        let at = match self.tables.iter().position(|table| table.index.mask == filter.mask) {
            Some(at) => at,
            None if !self.tables.is_empty() => self.build_table(filter.mask),
            None => {
                let mut node = self.list;
                for _ in 0..LONG_WALK {
                    if filter.fits(self.nodes.get(node as usize)?.key) {
                        return Some(Place { node, bucket: 0 });
                    }
                    node = self.after(node);
                }
                self.nodes.get(node as usize)?;
                self.build_table(filter.mask)
            }
        };
        self.searches += 1;
        self.tables[at].last_used = self.searches;
        if self.tables.len() > 1 || self.nodes.len() > KEPT_ROOM {
            self.prefetch(at, filter.key);
        }
        let (node, bucket) = self.tables[at].index.locate(&Through(&mut self.nodes, at), filter.key)?;
        Some(Place { node, bucket })
    }

    /// A node spans several cache lines, which are best fetched together.
    fn prefetch(&self, table: usize, key: Key) {
        if let Some(node) = self.tables[table].index.guess(key).and_then(|node| self.nodes.get(node as usize)) {
            let start = std::ptr::from_ref(node).cast::<u8>();
            (0..size_of::<Node<T>>() + 63).step_by(64).for_each(|at| prefetch_for_write(start.wrapping_add(at)));
        }
    }

    /// Makes a table for `mask`, in place of the one that has gone unused for longest if need be.
    #[inline(never)]
    fn build_table(&mut self, mask: Key) -> usize {
        let stalest = (0..self.tables.len()).min_by_key(|&at| self.tables[at].last_used);
        let at = stalest.filter(|_| self.tables.len() == MAX_TABLES).unwrap_or(self.tables.len());
        // Growing a table visits each node again.
        let mut index = Index::new(mask, self.nodes.len());
        if self.tables.is_empty() {
            let mut node = self.list;
            while node != NONE {
                let next = self.after(node);
                index.push(&mut Through(&mut self.nodes, at), std::mem::replace(&mut node, next));
            }
            self.list = NONE;
        } else {
            self.in_order().into_iter().for_each(|node| index.push(&mut Through(&mut self.nodes, at), node));
        }
        self.tables.splice(at..self.tables.len().min(at + 1), [Table { index, last_used: 0 }]);
        at
    }
}
