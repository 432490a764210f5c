//! The posted receives of a deep queue, each in the table of its mask.
//!
//! Adding or removing a receive costs the same however many masks there are. A message costs one lookup for each mask
//! at most, and beyond the first few masks only for those that were in use before its receive was posted.

use std::collections::{BTreeMap, HashMap};

use crate::matching::index::Index;
use crate::matching::links::{Apart, Link, Links, NONE, walk};
use crate::matching::{Filter, KEPT_ROOM, Key, PLAIN};

/// This many tables are kept in a vector, and all of them are searched for each message. MPI uses four masks.
const FIRST_TABLES: usize = 8;

#[derive(Clone, Copy, Default)]
struct Node {
    filter: Filter,
    /// The lowest is the oldest.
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

/// No table is empty.
#[derive(Default)]
pub struct Tables {
    first: Vec<Index>,
    /// The tables for which `first` has no room, by the order of the receive that each was made for.
    later: BTreeMap<u64, Index>,
    /// Each mask's key in `later`.
    later_by_mask: HashMap<Key, u64>,
    /// Made by `naming`, and kept until no receive is left.
    by_source: Option<BySource>,
    /// By the receive's number.
    nodes: Vec<Node>,
    /// How many receives have been added, and removed.
    posted: u64,
    removed: u64,
}

/// Where a search has found a receive. It holds until the tables change.
#[derive(Clone, Copy)]
pub struct Found {
    pub receive: u32,
    /// The receive's slot, if there is only one table.
    slot: Option<u32>,
}

impl Tables {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first.is_empty()
    }

    /// Adds the receives of a list, oldest first, while there is no table.
    pub fn add_all(&mut self, list: &[(Filter, u32)]) {
        let Some(&(Filter { mask, .. }, _)) = list.first() else { return };
        // Most of a list has one mask.
        let (mut table, mut added) = (Index::new(mask, list.len()), 0);
        for &(filter, receive) in list.iter().take_while(|(filter, _)| filter.mask == mask) {
            self.store(receive, filter);
            table.push(&mut self.nodes, receive);
            added += 1;
        }
        self.first.push(table);
        list[added..].iter().for_each(|&(filter, receive)| self.add(receive, filter));
    }

    #[inline(always)]
    fn store(&mut self, receive: u32, filter: Filter) {
        if receive as usize >= self.nodes.len() {
            self.nodes.resize(receive as usize + 1, Node::default());
        }
        self.posted += 1;
        self.nodes[receive as usize] = Node { filter, order: self.posted, link: Link::default() };
    }

    /// Adds a receive as the newest.
    #[inline(never)]
    pub fn add(&mut self, receive: u32, filter: Filter) {
        self.store(receive, filter);
        let table = match self.first.iter().position(|table| table.mask == filter.mask) {
            Some(at) => &mut self.first[at],
            None if self.first.len() < FIRST_TABLES => {
                self.first.push(Index::new(filter.mask, 0));
                self.first.last_mut().expect("a table was just pushed")
            }
            None => {
                let made = *self.later_by_mask.entry(filter.mask).or_insert(self.posted);
                self.later.entry(made).or_insert_with(|| Index::new(filter.mask, 0))
            }
        };
        table.push(&mut self.nodes, receive);
        if let Some(by_source) = &mut self.by_source {
            by_source.add(&self.nodes, receive);
        }
    }

    /// The oldest receive that takes a message with this key.
    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<Found> {
        match &self.first[..] {
            [only] => only.locate(&self.nodes, key).map(|(receive, at)| Found { receive, slot: Some(at as u32) }),
            _ => self.find_in_several(key.tag, key.origin).map(|receive| Found { receive, slot: None }),
        }
    }

    #[inline(never)]
    fn find_in_several(&self, tag: u64, origin: u32) -> Option<u32> {
        let oldest_in = |table: &Index| {
            let (receive, _) = table.locate(&self.nodes, Key { tag, origin })?;
            Some((self.nodes[receive as usize].order, receive))
        };
        let mut oldest = self.first.iter().filter_map(oldest_in).min();
        for (&made, table) in &self.later {
            if oldest.is_some_and(|(order, _)| made > order) {
                break;
            }
            oldest = oldest.into_iter().chain(oldest_in(table)).min();
        }
        oldest.map(|(_, receive)| receive)
    }

    #[inline(always)]
    pub fn remove_found(&mut self, Found { receive, slot }: Found) {
        let (Some(slot), [only], None) = (slot, &mut self.first[..], &self.by_source) else {
            return self.remove(receive);
        };
        self.removed += 1;
        only.remove_oldest(&mut self.nodes, slot as usize);
        if only.is_empty() {
            self.drop_table(0);
        }
    }

    /// Removes a receive that is in a table.
    #[inline(never)]
    pub fn remove(&mut self, receive: u32) {
        self.removed += 1;
        if let Some(by_source) = &mut self.by_source {
            by_source.remove(&self.nodes, receive);
        }
        let mask = self.nodes[receive as usize].filter.mask;
        if let Some(at) = self.first.iter().position(|table| table.mask == mask) {
            self.first[at].remove(&mut self.nodes, receive);
            if self.first[at].is_empty() {
                self.drop_table(at);
            }
            return;
        }
        let made = self.later_by_mask[&mask];
        let table = self.later.get_mut(&made).expect("a queued receive has a table");
        table.remove(&mut self.nodes, receive);
        if table.is_empty() {
            self.later.remove(&made);
            self.later_by_mask.remove(&mask);
        }
    }

    /// Drops an empty table of `first`. The oldest of the later tables takes its place.
    #[inline(never)]
    fn drop_table(&mut self, at: usize) {
        self.first.swap_remove(at);
        if let Some((_, table)) = self.later.pop_first() {
            self.later_by_mask.remove(&table.mask);
            self.first.push(table);
        }
        if self.first.is_empty() {
            self.by_source = None;
        }
    }

    pub fn len(&self) -> usize {
        (self.posted - self.removed) as usize
    }

    /// Up to `most` of the receives with their filters, in no particular order. Each table has an equal share.
    pub fn sample(&self, most: usize) -> impl Iterator<Item = (Filter, u32)> {
        let share = if self.len() > most { (most / (self.first.len() + self.later.len())).max(1) } else { most };
        let receives = self.first.iter().chain(self.later.values()).flat_map(move |table| {
            table.heads().flat_map(|head| walk(head, |node| self.nodes[node as usize].link.next)).take(share)
        });
        receives.take(most).map(|receive| (self.nodes[receive as usize].filter, receive))
    }

    /// The receives that name this source, oldest first.
    pub fn naming(&mut self, peer: u32) -> Vec<u32> {
        let by_source = self.by_source.take().unwrap_or_else(|| {
            let mut receives: Vec<u32> = self.sample(usize::MAX).map(|(_, receive)| receive).collect();
            receives.sort_unstable_by_key(|&receive| self.nodes[receive as usize].order);
            let mut by_source = BySource { index: Index::new(Key { tag: 0, origin: !PLAIN }, 0), links: Vec::new() };
            receives.into_iter().for_each(|receive| by_source.add(&self.nodes, receive));
            by_source
        });
        let by_source = self.by_source.insert(by_source);
        let found = by_source.index.locate(&self.nodes, Key { tag: 0, origin: peer });
        walk(found.map_or(NONE, |(head, _)| head), |node| by_source.links[node as usize].next).collect()
    }

    /// Frees the room of a burst, if no receive is left.
    pub fn trim(&mut self) {
        if self.is_empty() && self.nodes.capacity() > KEPT_ROOM {
            *self = Self::default();
        }
    }

    #[cfg(test)]
    pub fn room(&self) -> usize {
        self.nodes.capacity()
    }
}

/// The receives that name a source, by that source.
struct BySource {
    index: Index,
    links: Vec<Link>,
}

impl BySource {
    #[inline(never)]
    fn add(&mut self, nodes: &[Node], receive: u32) {
        if nodes[receive as usize].filter.source().is_some() {
            let key = |node: u32| nodes[node as usize].filter.key;
            self.index.push(&mut Apart { key, links: &mut self.links }, receive);
        }
    }

    #[inline(never)]
    fn remove(&mut self, nodes: &[Node], receive: u32) {
        if nodes[receive as usize].filter.source().is_some() {
            let key = |node: u32| nodes[node as usize].filter.key;
            self.index.remove(&mut Apart { key, links: &mut self.links }, receive);
        }
    }
}
