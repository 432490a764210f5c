//! Receives that wait for a message. Each is either in the one list or in the table of its mask.

use super::index::Index;
use super::links::{Links, NONE};
use super::{Filter, Key, LONG_WALK};

#[derive(Clone, Copy, Default)]
struct Node {
    filter: Filter,
    order: u64,
}

/// Receives, named by small numbers of the caller's.
pub struct PostedQueue {
    nodes: Vec<Node>,
    links: Links,
    list: u32,
    /// None is empty, and while there is any, the list is.
    tables: Vec<Index>,
    posted: u64,
}

impl Default for PostedQueue {
    fn default() -> Self {
        Self { nodes: Vec::new(), links: Links::default(), list: NONE, tables: Vec::new(), posted: 0 }
    }
}

impl PostedQueue {
    /// Whether no receive waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list == NONE && self.tables.is_empty()
    }

    /// Adds a receive, whose number is not in the queue.
    #[inline]
    pub fn post(&mut self, receive: u32, filter: Filter) {
        if receive as usize >= self.nodes.len() {
            self.nodes.resize(receive as usize + 1, Node::default());
        }
        self.posted += 1;
        self.nodes[receive as usize] = Node { filter, order: self.posted };
        if self.tables.is_empty() { self.links.push(&mut self.list, receive) } else { self.add_to_table(receive) }
    }

    /// Removes the oldest receive that takes `key`.
    #[inline]
    pub fn take(&mut self, key: Key) -> Option<u32> {
        let first = self.list;
        if self.nodes.get(first as usize).is_some_and(|node| node.filter.fits(key)) {
            self.links.remove(&mut self.list, first);
            return Some(first);
        }
        let found = self.search(key)?;
        self.remove(found);
        Some(found)
    }

    /// Removes a receive that is in the queue.
    pub fn remove(&mut self, receive: u32) {
        let mask = self.nodes[receive as usize].filter.mask;
        let Some(at) = self.tables.iter().position(|table| table.mask == mask) else {
            return self.links.remove(&mut self.list, receive);
        };
        self.tables[at].remove(&mut self.links, receive, |node| self.nodes[node as usize].filter.key);
        if self.tables[at].is_empty() {
            self.tables.swap_remove(at);
        }
    }

    fn search(&mut self, key: Key) -> Option<u32> {
        if self.tables.is_empty() {
            let fits = |node: u32| self.nodes[node as usize].filter.fits(key);
            let stop = self.links.iter(self.list).enumerate().find(|&(walked, node)| fits(node) || walked == LONG_WALK);
            let (_, node) = stop?;
            if fits(node) {
                return Some(node);
            }
            self.move_list_to_tables();
        }
        let key_of = |node: u32| self.nodes[node as usize].filter.key;
        let candidates = self.tables.iter().filter_map(|table| table.oldest(key, key_of));
        candidates.min_by_key(|&node| self.nodes[node as usize].order)
    }

    #[cold]
    fn move_list_to_tables(&mut self) {
        while self.list != NONE {
            let oldest = self.list;
            self.links.remove(&mut self.list, oldest);
            self.add_to_table(oldest);
        }
    }

    fn add_to_table(&mut self, receive: u32) {
        let mask = self.nodes[receive as usize].filter.mask;
        let at = self.tables.iter().position(|table| table.mask == mask).unwrap_or_else(|| {
            self.tables.push(Index::new(mask));
            self.tables.len() - 1
        });
        self.tables[at].push(&mut self.links, receive, |node| self.nodes[node as usize].filter.key);
    }
}
