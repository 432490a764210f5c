//! Receives that wait for a message. They are either all in the list, or each in the table of its mask.

use super::index::Index;
use super::line::Line;
use super::links::{Link, Links};
use super::{Filter, Key, LONG_WALK};

#[derive(Clone, Copy, Default)]
struct Node {
    filter: Filter,
    order: u64,
    link: Link,
}

impl Links for Vec<Node> {
    fn key(&self, node: u32) -> Key {
        self[node as usize].filter.key
    }

    fn link(&mut self, node: u32) -> &mut Link {
        &mut self[node as usize].link
    }
}

/// Receives, named by small numbers of the caller's.
#[derive(Default)]
pub struct PostedQueue {
    list: Line<(Filter, u32)>,
    /// None is empty, and while there is any, the list is.
    tables: Vec<Index>,
    /// What the tables know of each receive, by its number.
    nodes: Vec<Node>,
    posted: u64,
    /// The table and the bucket of the last search.
    found: (usize, usize),
}

impl PostedQueue {
    /// Whether no receive waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty() && self.tables.is_empty()
    }

    /// Adds a receive, whose number is not in the queue.
    #[inline(always)]
    pub fn post(&mut self, receive: u32, filter: Filter) {
        if !(self.tables.is_empty() && self.list.push_quickly((filter, receive))) {
            self.post_slowly(receive, (filter.key.tag, filter.key.origin), (filter.mask.tag, filter.mask.origin));
        }
    }

    /// It takes pairs, which travel in registers. A filter would be put together on the stack for the fast
    /// path too, and copying it from there stalls on the stores just made.
    #[inline(never)]
    fn post_slowly(&mut self, receive: u32, key: (u64, u32), mask: (u64, u32)) {
        let filter = Filter { key: Key { tag: key.0, origin: key.1 }, mask: Key { tag: mask.0, origin: mask.1 } };
        if self.tables.is_empty() { self.list.push((filter, receive)) } else { self.add_to_table(receive, filter, 0) }
    }

    /// A short cut: the receive that takes `key`, if it is the first of the list or is in a table.
    #[inline(always)]
    pub fn first_if_it_takes(&mut self, key: Key) -> Option<u32> {
        match self.list.front() {
            Some((filter, receive)) => filter.fits(key).then_some(*receive),
            None => self.find_in_tables(key.tag, key.origin),
        }
    }

    /// Removes the receive that `first_if_it_takes` gave.
    #[inline(always)]
    pub fn drop_first(&mut self) {
        if self.list.is_empty() { self.drop_found() } else { self.list.drop_front() }
    }

    /// Removes the oldest receive that takes `key`.
    #[inline]
    pub fn take(&mut self, key: Key) -> Option<u32> {
        if self.is_empty() { None } else { self.take_slowly(key) }
    }

    fn take_slowly(&mut self, key: Key) -> Option<u32> {
        self.take_from_list(|&(filter, _)| filter.fits(key))
            .or_else(|| self.find_in_tables(key.tag, key.origin).inspect(|_| self.drop_found()))
    }

    #[inline(never)]
    fn find_in_tables(&mut self, tag: u64, origin: u32) -> Option<u32> {
        let mut oldest = None;
        for (at, table) in self.tables.iter().enumerate() {
            if let Some((node, bucket)) = table.locate(&self.nodes, Key { tag, origin })
                && oldest.is_none_or(|other| self.nodes[node as usize].order < self.nodes[other as usize].order)
            {
                (oldest, self.found) = (Some(node), (at, bucket));
            }
        }
        oldest
    }

    #[inline(never)]
    fn drop_found(&mut self) {
        let (at, bucket) = self.found;
        self.tables[at].remove_oldest(&mut self.nodes, bucket);
        self.drop_if_empty(at);
    }

    /// Removes a receive that is in the queue.
    pub fn remove(&mut self, receive: u32) {
        if self.take_from_list(|entry| entry.1 == receive).is_none() {
            self.remove_from_table(receive);
        }
    }

    /// Removes the first entry that is `wanted`. If that would be a long walk, it moves all to tables instead.
    fn take_from_list(&mut self, wanted: impl Fn(&(Filter, u32)) -> bool) -> Option<u32> {
        let found = self.list.as_slice().iter().take(LONG_WALK).position(wanted);
        if found.is_none() && self.list.as_slice().len() > LONG_WALK {
            self.move_to_tables();
        }
        Some(self.list.remove(found?).1)
    }

    #[inline(never)]
    fn move_to_tables(&mut self) {
        let mut list = std::mem::take(&mut self.list);
        // Most of a list has one mask, and growing a table visits each node again.
        let mut room = list.as_slice().len();
        for &(filter, receive) in list.as_slice() {
            self.add_to_table(receive, filter, std::mem::take(&mut room));
        }
        list.clear();
        self.list = list;
    }

    /// A table that has to be made gets this much room.
    #[inline(always)]
    fn add_to_table(&mut self, receive: u32, filter: Filter, room: usize) {
        if receive as usize >= self.nodes.len() {
            self.nodes.resize(receive as usize + 1, Node::default());
        }
        self.posted += 1;
        self.nodes[receive as usize] = Node { filter, order: self.posted, link: Link::default() };
        let at = self.tables.iter().position(|table| table.mask == filter.mask).unwrap_or_else(|| {
            self.tables.push(Index::new(filter.mask, room));
            self.tables.len() - 1
        });
        self.tables[at].push(&mut self.nodes, receive);
    }

    fn remove_from_table(&mut self, receive: u32) {
        let mask = self.nodes[receive as usize].filter.mask;
        let at = self.tables.iter().position(|table| table.mask == mask).expect("a queued receive has a table");
        self.tables[at].remove(&mut self.nodes, receive);
        self.drop_if_empty(at);
    }

    #[inline(always)]
    fn drop_if_empty(&mut self, at: usize) {
        if self.tables[at].is_empty() {
            self.tables.swap_remove(at);
        }
    }
}
