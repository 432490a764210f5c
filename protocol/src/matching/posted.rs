//! Receives that wait for a message. They are either all in the list, or each in the table of its mask.

use std::collections::VecDeque;

use super::index::Index;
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
    list: VecDeque<(Filter, u32)>,
    /// None is empty, and while there is any, the list is.
    tables: Vec<Index>,
    /// What the tables know of each receive, by its number.
    nodes: Vec<Node>,
    posted: u64,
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
        if self.tables.is_empty() && self.list.len() < self.list.capacity() {
            self.list.push_back((filter, receive));
        } else {
            self.post_slowly(receive, (filter.key.tag, filter.key.origin), (filter.mask.tag, filter.mask.origin));
        }
    }

    /// It takes pairs, which travel in registers. A filter would be put together on the stack for the fast
    /// path too, and copying it from there stalls on the stores just made.
    #[inline(never)]
    fn post_slowly(&mut self, receive: u32, key: (u64, u32), mask: (u64, u32)) {
        let filter = Filter { key: Key { tag: key.0, origin: key.1 }, mask: Key { tag: mask.0, origin: mask.1 } };
        if self.tables.is_empty() { self.list.push_back((filter, receive)) } else { self.add_to_table(receive, filter) }
    }

    /// A short cut for messages that come in the order expected: the first of the list, if it takes `key`.
    #[inline(always)]
    pub fn first_if_it_takes(&self, key: Key) -> Option<u32> {
        self.list.front().filter(|(filter, _)| filter.fits(key)).map(|&(_, receive)| receive)
    }

    /// Removes the receive that `first_if_it_takes` gave.
    #[inline(always)]
    pub fn drop_first(&mut self) {
        self.list.pop_front();
    }

    /// Removes the oldest receive that takes `key`.
    pub fn take(&mut self, key: Key) -> Option<u32> {
        if let Some(receive) = self.take_from_list(|&(filter, _)| filter.fits(key)) {
            return Some(receive);
        }
        let candidates = self.tables.iter().filter_map(|table| table.oldest(&self.nodes, key));
        candidates.min_by_key(|&node| self.nodes[node as usize].order).inspect(|&found| self.remove_from_table(found))
    }

    /// Removes a receive that is in the queue.
    pub fn remove(&mut self, receive: u32) {
        if self.take_from_list(|entry| entry.1 == receive).is_none() {
            self.remove_from_table(receive);
        }
    }

    /// Removes the first entry that is `wanted`. If that would be a long walk, it moves all to tables instead.
    fn take_from_list(&mut self, wanted: impl Fn(&(Filter, u32)) -> bool) -> Option<u32> {
        let found = self.list.iter().take(LONG_WALK).position(wanted);
        if found.is_none() && self.list.len() > LONG_WALK {
            while let Some((filter, receive)) = self.list.pop_front() {
                self.add_to_table(receive, filter);
            }
        }
        self.list.remove(found?).map(|(_, receive)| receive)
    }

    fn add_to_table(&mut self, receive: u32, filter: Filter) {
        if receive as usize >= self.nodes.len() {
            self.nodes.resize(receive as usize + 1, Node::default());
        }
        self.posted += 1;
        self.nodes[receive as usize] = Node { filter, order: self.posted, link: Link::default() };
        let at = self.tables.iter().position(|table| table.mask == filter.mask).unwrap_or_else(|| {
            self.tables.push(Index::new(filter.mask));
            self.tables.len() - 1
        });
        self.tables[at].push(&mut self.nodes, receive);
    }

    fn remove_from_table(&mut self, receive: u32) {
        let mask = self.nodes[receive as usize].filter.mask;
        let at = self.tables.iter().position(|table| table.mask == mask).expect("a queued receive has a table");
        self.tables[at].remove(&mut self.nodes, receive);
        if self.tables[at].is_empty() {
            self.tables.swap_remove(at);
        }
    }
}
