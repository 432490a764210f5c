//! Messages that wait for a receive. They are either all in the list, or each in every table.

mod extra;
mod returned;

use slab::Slab;
use weftline_core::memory::prefetch_for_write;

use self::extra::ExtraTables;
use self::returned::Returned;
use super::index::Index;
use super::links::{Link, Links, NONE, walk};
use super::{Filter, KEPT_ROOM, Key, LONG_WALK, both_ends};

/// The first masks get a table at once, with its links inside the nodes. MPI uses four masks.
const MAX_TABLES: usize = 5;
/// Table `n` uses link `n`, and the list, while there is no table, this one.
const LIST: usize = 0;

/// In a deep queue each page that a match touches costs a miss, so a message lies with its key and links.
struct Node<T> {
    key: Key,
    /// The lowest is the oldest. It is negative for a message that was put back.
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

/// Where a search found a message. It holds until the queue is next used.
pub struct Place {
    node: u32,
    /// In the table that was searched.
    slot: usize,
}

/// Messages of type `T`, in order of arrival.
pub struct UnexpectedQueue<T> {
    nodes: Slab<Node<T>>,
    list: u32,
    /// None is dropped until the queue empties or is trimmed.
    tables: Vec<Index>,
    /// For further masks. It is empty unless there are `MAX_TABLES` tables.
    extra: ExtraTables,
    returned: Returned,
    arrivals: i64,
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::new(),
            list: NONE,
            tables: Vec::new(),
            extra: ExtraTables::default(),
            returned: Returned::default(),
            arrivals: 0,
        }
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
        // The key is written in place. Moving a node that was just filled would wait for the stores.
        let node = self.nodes.insert(Node { key: Key::NO_BITS, order: 0, links: Default::default(), message });
        (self.nodes[node].key, self.nodes[node].order) = (key, self.arrivals);
        let node = node as u32;
        if self.tables.is_empty() {
            Through(&mut self.nodes, LIST).append(&mut self.list, node);
        } else {
            self.add_to_tables(node);
        }
        &mut self.nodes[node as usize].message
    }

    #[inline(never)]
    fn add_to_tables(&mut self, node: u32) {
        for (link, table) in self.tables.iter_mut().enumerate() {
            table.push(&mut Through(&mut self.nodes, link), node);
        }
        if !self.extra.is_empty() {
            self.extra.push(&self.nodes, node);
        }
    }

    /// Puts back a message that was taken. It goes ahead of all that never were, and among those that were
    /// put back, to its `place`, which counts up from 0.
    pub fn put_back(&mut self, key: Key, message: T, place: u64) {
        let order = i64::MIN.saturating_add_unsigned(place).min(-1);
        let node = self.nodes.insert(Node { key, order, links: Default::default(), message }) as u32;
        let masks: Vec<Key> = self.tables.iter().map(|table| table.mask).chain(self.extra.masks()).collect();
        self.returned.record(&self.nodes, node, &masks);
        if self.tables.is_empty() {
            let predecessor = self.returned.predecessor(&self.nodes, node, Key::NO_BITS);
            Through(&mut self.nodes, LIST).insert(&mut self.list, node, predecessor);
        }
        for (link, table) in self.tables.iter_mut().enumerate() {
            let predecessor = self.returned.predecessor(&self.nodes, node, table.mask);
            table.insert(&mut Through(&mut self.nodes, link), node, predecessor);
        }
        self.extra.insert(&self.nodes, node, |mask| self.returned.predecessor(&self.nodes, node, mask));
    }

    /// How many messages wait.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Up to `most` of the messages, roughly the oldest and the newest.
    pub fn sample(&self, most: usize) -> impl Iterator<Item = (Key, &T)> {
        both_ends(|| self.nodes.iter(), self.len(), most).map(|(_, node)| (node.key, &node.message))
    }

    /// All nodes, oldest first. It follows links, since the slab may be mostly vacant after a burst.
    fn in_order(&self) -> Vec<u32> {
        let next = |node: u32| self.nodes[node as usize].links[0].next;
        let Some(table) = self.tables.first() else { return walk(self.list, next).collect() };
        let nodes = table.heads().flat_map(|head| walk(head, next));
        let mut nodes: Vec<(i64, u32)> = nodes.map(|node| (self.nodes[node as usize].order, node)).collect();
        nodes.sort_unstable();
        nodes.into_iter().map(|(_, node)| node).collect()
    }

    /// Frees the room of a burst of which few messages are left. Call it now and then.
    pub fn trim(&mut self) {
        if self.nodes.capacity() <= KEPT_ROOM.max(8 * self.nodes.len()) {
            return;
        }
        let mut trimmed = Self::default();
        for node in self.in_order() {
            let Node { key, order, message, .. } = self.nodes.remove(node as usize);
            if order < 0 {
                trimmed.put_back(key, message, order.abs_diff(i64::MIN));
            } else {
                trimmed.push(key, message);
            }
        }
        *self = trimmed;
    }

    /// How many messages the queue has room for.
    #[cfg(test)]
    pub(super) fn room(&self) -> usize {
        self.nodes.capacity()
    }

    #[cfg(test)]
    pub(super) fn table_count(&self) -> usize {
        self.tables.len() + self.extra.masks().count()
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

    /// Removes a message that `filter` takes and for which `is_wanted` holds. The search goes inwards from both ends,
    /// so the oldest and the newest are found at once.
    pub fn take_where(&mut self, filter: &Filter, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let first = self.find(filter)?.node;
        let fits = |&node: &u32| {
            let Node { key, message, .. } = &self.nodes[node as usize];
            filter.fits(*key) && is_wanted(message)
        };
        let table = self.tables.iter().position(|table| table.mask == filter.mask);
        let node = match table.or(self.tables.is_empty().then_some(LIST)) {
            Some(list) => {
                let link = |node: u32| self.nodes[node as usize].links[list];
                let backwards = walk(link(first).previous, |node| link(node).previous);
                walk(first, |node| link(node).next).zip(backwards).flat_map(<[u32; 2]>::from).find(fits)?
            }
            None => self.in_order().into_iter().find(fits)?,
        };
        if self.tables.is_empty() {
            return Some(self.remove(Place { node, slot: 0 }));
        }
        self.remove_from_tables(node);
        let message = self.nodes.remove(node as usize).message;
        if self.is_empty() {
            self.shrink();
        }
        Some(message)
    }

    /// The message that was just found.
    #[inline(always)]
    pub fn at(&self, place: &Place) -> (Key, &T) {
        let node = &self.nodes[place.node as usize];
        (node.key, &node.message)
    }

    /// Removes the message that was just found.
    #[inline(always)]
    pub fn remove(&mut self, Place { node, slot }: Place) -> T {
        match &mut self.tables[..] {
            [] => Through(&mut self.nodes, LIST).unlink(&mut self.list, node),
            [only] => only.remove_oldest(&mut Through(&mut self.nodes, 0), slot),
            _ => self.remove_from_tables(node),
        }
        let message = self.nodes.remove(node as usize).message;
        if self.is_empty() && (!self.tables.is_empty() || self.nodes.capacity() > KEPT_ROOM) {
            self.shrink();
        }
        message
    }

    #[inline(never)]
    fn remove_from_tables(&mut self, node: u32) {
        let key = self.nodes[node as usize].key;
        // Looking into all the tables first lets them wait for memory together.
        self.tables.iter().for_each(|table| _ = std::hint::black_box(table.guess(key)));
        for (link, table) in self.tables.iter_mut().enumerate() {
            table.remove(&mut Through(&mut self.nodes, link), node);
        }
        if !self.extra.is_empty() {
            self.extra.remove(&self.nodes, node);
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
        let at = match self.tables.iter().position(|table| table.mask == filter.mask) {
            Some(at) => at,
            None if !self.tables.is_empty() => {
                if self.tables.len() == MAX_TABLES {
                    return self.find_in_extra(filter.key, filter.mask).map(|node| Place { node, slot: 0 });
                }
                self.build_table(filter.mask)
            }
            None => {
                let mut node = self.list;
                for _ in 0..LONG_WALK {
                    if filter.fits(self.nodes.get(node as usize)?.key) {
                        return Some(Place { node, slot: 0 });
                    }
                    node = self.after(node);
                }
                self.nodes.get(node as usize)?;
                self.build_table(filter.mask)
            }
        };
        if self.tables.len() > 1 || self.nodes.len() > KEPT_ROOM {
            self.prefetch(at, filter.key);
        }
        let (node, slot) = self.tables[at].locate(&Through(&mut self.nodes, at), filter.key)?;
        Some(Place { node, slot })
    }

    /// It takes the filter in two parts, which travel in registers.
    #[inline(never)]
    fn find_in_extra(&mut self, key: Key, mask: Key) -> Option<u32> {
        if self.extra.is_empty() {
            self.extra = ExtraTables::new(&self.nodes, &self.in_order());
        }
        self.extra.find(&self.nodes, &Filter { key, mask })
    }

    /// A node spans several cache lines, which are best fetched together.
    fn prefetch(&self, table: usize, key: Key) {
        if let Some(node) = self.tables[table].guess(key).and_then(|node| self.nodes.get(node as usize)) {
            let start = std::ptr::from_ref(node).cast::<u8>();
            (0..size_of::<Node<T>>() + 63).step_by(64).for_each(|at| prefetch_for_write(start.wrapping_add(at)));
        }
    }

    /// Makes a table for `mask`, and returns its position.
    #[inline(never)]
    fn build_table(&mut self, mask: Key) -> usize {
        let at = self.tables.len();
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
        self.tables.push(index);
        at
    }
}
