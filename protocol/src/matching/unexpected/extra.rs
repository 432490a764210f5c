//! Searches of a deep unexpected queue with more masks than the queue has tables of its own for.
//!
//! A table serves every mask that includes the table's bits: the search walks one key's list and tests each message.
//! The first table has no bits, so it serves any mask by a linear scan. Another is built only after long walks have
//! cost about as much as building it will, and it gets few bits where that is enough, so that many masks share it.

use slab::Slab;

use super::Node;
use crate::matching::index::Index;
use crate::matching::links::{Apart, Link, Links, NONE, walk};
use crate::matching::{Filter, Key, LONG_WALK};

/// Each table takes up to 20 bytes a message.
const MAX_TABLES: usize = 64;
/// A table costs time on each arrival and each match, so there is at most one for this many messages.
const MESSAGES_PER_TABLE: usize = 128;
/// Long walks must add up to this many scans of the queue before a table is added, or replaced.
const SCANS_TO_ADD: usize = 2;
const SCANS_TO_REPLACE: usize = 32;
/// A table is worth sharing among masks if it has at most this many messages for each key, on average.
const SHORT_LIST: usize = 4;

struct Table {
    index: Index,
    links: Vec<Link>,
    /// The `clock` at the last search.
    last_used: usize,
}

fn apart<'a, T>(nodes: &'a Slab<Node<T>>, links: &'a mut Vec<Link>) -> impl Links {
    Apart { key: |node: u32| nodes[node as usize].key, links }
}

impl Table {
    fn new<T>(nodes: &Slab<Node<T>>, in_order: &[u32], mask: Key, clock: usize) -> Self {
        let room = if mask == Key::NO_BITS { 1 } else { in_order.len() };
        let mut table = Self { index: Index::new(mask, room), links: Vec::new(), last_used: clock };
        for &node in in_order {
            table.index.push(&mut apart(nodes, &mut table.links), node);
        }
        table
    }

    /// The messages that equal `key` in this table's bits, oldest first.
    fn list<T>(&mut self, nodes: &Slab<Node<T>>, key: Key) -> impl Iterator<Item = u32> {
        let head = self.index.locate(&apart(nodes, &mut self.links), key).map_or(NONE, |(head, _)| head);
        walk(head, |node| self.links[node as usize].next)
    }

    fn has_short_lists(&self, messages: usize) -> bool {
        self.index.distinct_keys() * SHORT_LIST >= messages
    }
}

/// Each message of the queue is in every table.
#[derive(Default)]
pub struct ExtraTables {
    tables: Vec<Table>,
    /// Counts arrivals and searches.
    clock: usize,
    /// The steps of long walks since a table was last built.
    walked: usize,
}

fn table_limit(messages: usize) -> usize {
    (messages / MESSAGES_PER_TABLE).clamp(2, MAX_TABLES)
}

impl ExtraTables {
    pub fn new<T>(nodes: &Slab<Node<T>>, in_order: &[u32]) -> Self {
        Self { tables: vec![Table::new(nodes, in_order, Key::NO_BITS, 0)], clock: 0, walked: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn masks(&self) -> impl Iterator<Item = Key> {
        self.tables.iter().map(|table| table.index.mask)
    }

    /// Adds a message as the newest, and drops the tables that cost more to keep than to build again.
    #[inline(never)]
    pub fn push<T>(&mut self, nodes: &Slab<Node<T>>, node: u32) {
        self.clock += 1;
        // Each search counts as a use of the first table, which is therefore the last to go.
        self.tables.retain(|table| self.clock - table.last_used < 4 * nodes.len());
        self.tables.truncate(2 * table_limit(nodes.len()));
        for table in &mut self.tables {
            table.index.push(&mut apart(nodes, &mut table.links), node);
        }
    }

    /// Adds a message that was put back. `predecessor` gives the message that it follows under a mask.
    pub fn insert<T>(&mut self, nodes: &Slab<Node<T>>, node: u32, mut predecessor: impl FnMut(Key) -> Option<u32>) {
        for table in &mut self.tables {
            let predecessor = predecessor(table.index.mask);
            table.index.insert(&mut apart(nodes, &mut table.links), node, predecessor);
        }
    }

    /// Removes a message that is still in `nodes`.
    #[inline(never)]
    pub fn remove<T>(&mut self, nodes: &Slab<Node<T>>, node: u32) {
        if nodes.len() == 1 {
            self.tables.clear();
        }
        for table in &mut self.tables {
            table.index.remove(&mut apart(nodes, &mut table.links), node);
        }
    }

    /// The oldest message that `filter` takes.
    pub fn find<T>(&mut self, nodes: &Slab<Node<T>>, filter: &Filter) -> Option<u32> {
        self.clock += 1;
        self.tables[0].last_used = self.clock;
        let table = (self.tables.iter_mut())
            .filter(|table| table.index.mask.under(filter.mask) == table.index.mask)
            .max_by_key(|table| (table.index.mask == filter.mask, table.index.distinct_keys()))
            .expect("the first table serves every mask");
        table.last_used = self.clock;
        let mut steps = 0;
        let found =
            table.list(nodes, filter.key).inspect(|_| steps += 1).find(|&node| filter.fits(nodes[node as usize].key));
        if steps > LONG_WALK {
            self.walked += steps;
            let scans = if self.tables.len() < table_limit(nodes.len()) { SCANS_TO_ADD } else { SCANS_TO_REPLACE };
            if self.walked >= scans * nodes.len() {
                self.walked = 0;
                self.build_for(nodes, filter.mask);
            }
        }
        found
    }

    /// Builds a table that serves `mask`, which has no table of exactly its bits.
    #[cold]
    fn build_for<T>(&mut self, nodes: &Slab<Node<T>>, mask: Key) {
        let in_order: Vec<u32> = self.tables[0].list(nodes, Key::NO_BITS).collect();

        // One table may do for this mask and for those that the newest table serves.
        if let [_, .., newest] = &mut self.tables[..] {
            let common = mask.under(newest.index.mask);
            if common != newest.index.mask && common != Key::NO_BITS && newest.has_short_lists(nodes.len()) {
                let merged = Table::new(nodes, &in_order, common, self.clock);
                if merged.has_short_lists(nodes.len()) {
                    *newest = merged;
                    return;
                }
            }
        }

        // Bits in which all the messages agree tell none apart. They are left out, unless that has not been enough.
        let first = nodes[in_order[0] as usize].key;
        let mut varying = Key::NO_BITS;
        for &node in &in_order {
            let key = nodes[node as usize].key;
            varying.tag |= key.tag ^ first.tag;
            varying.origin |= key.origin ^ first.origin;
        }
        let narrow = mask.under(varying);
        let bits = if self.masks().any(|other| other == narrow) { mask } else { narrow };

        if self.tables.len() >= table_limit(nodes.len()) {
            let stalest = (1..self.tables.len()).min_by_key(|&at| self.tables[at].last_used);
            self.tables.remove(stalest.expect("the limit is two tables or more"));
        }
        self.tables.push(Table::new(nodes, &in_order, bits, self.clock));
    }
}
