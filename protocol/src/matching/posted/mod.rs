//! Receives that wait for a message. They are either all in the list, or each in the table of its mask.

mod tables;

use self::tables::Tables;
use super::line::Line;
use super::{Filter, KEPT_ROOM, Key, LONG_WALK, count_step};

/// Receives, named by small numbers of the caller's.
#[derive(Default)]
pub struct PostedQueue {
    list: Line<(Filter, u32)>,
    /// While these hold any receive, the list is empty.
    tables: Tables,
}

impl PostedQueue {
    /// Whether no receive waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.list.is_empty() && self.tables.is_empty()
    }

    /// How many receives wait, or `most` if there may be more.
    #[inline(always)]
    pub fn len_up_to(&self, most: usize) -> usize {
        if self.tables.is_empty() { self.list.as_slice().len().min(most) } else { most }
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
        if self.tables.is_empty() { self.list.push((filter, receive)) } else { self.tables.add(receive, filter, 0) }
    }

    /// A short cut: the receive that takes `key`, if it is the first of the list or is in a table.
    #[inline(always)]
    pub fn first_if_it_takes(&mut self, key: Key) -> Option<u32> {
        match self.list.front() {
            Some((filter, receive)) => filter.fits(key).then_some(*receive),
            None if self.tables.is_empty() => None,
            None => self.tables.find(key.tag, key.origin),
        }
    }

    /// Removes the receive that `first_if_it_takes` gave.
    #[inline(always)]
    pub fn drop_first(&mut self) {
        if self.list.is_empty() { self.tables.remove_found() } else { self.list.drop_front() }
    }

    /// Removes the oldest receive that takes `key`.
    #[inline]
    pub fn take(&mut self, key: Key) -> Option<u32> {
        if self.is_empty() { None } else { self.take_slowly(key) }
    }

    #[inline(never)]
    fn take_slowly(&mut self, key: Key) -> Option<u32> {
        match self.take_from_list(|&(filter, _)| filter.fits(key)) {
            None if !self.tables.is_empty() => {
                self.tables.find(key.tag, key.origin).inspect(|_| self.tables.remove_found())
            }
            found => found,
        }
    }

    /// Removes a receive that is in the queue.
    pub fn remove(&mut self, receive: u32) {
        if self.take_from_list(|entry| entry.1 == receive).is_none() {
            self.tables.remove(receive);
        }
    }

    /// The receives whose filter names this source, in either matching space, oldest first. They stay in the queue.
    pub fn naming(&mut self, peer: u32) -> Vec<u32> {
        if self.list.as_slice().len() > LONG_WALK {
            self.move_to_tables();
        }
        if !self.tables.is_empty() {
            return self.tables.naming(peer);
        }
        let list = self.list.as_slice().iter().inspect(|_| count_step());
        list.filter(|(filter, _)| filter.source() == Some(peer)).map(|&(_, receive)| receive).collect()
    }

    /// Frees the room of a burst of which few receives are left. Call it now and then.
    pub fn trim(&mut self) {
        if self.list.capacity() > KEPT_ROOM.max(8 * self.list.as_slice().len()) {
            let list = std::mem::take(&mut self.list);
            list.as_slice().iter().for_each(|&entry| self.list.push(entry));
        }
        self.tables.trim();
    }

    /// How many receives the list and the tables have room for.
    #[cfg(test)]
    pub(super) fn room(&self) -> usize {
        self.list.capacity() + self.tables.room()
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
            self.tables.add(receive, filter, std::mem::take(&mut room));
        }
        list.clear();
        self.list = list;
    }
}
