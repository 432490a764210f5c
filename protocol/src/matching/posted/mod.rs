//! Receives that wait for a message. They are either all in the list, or each in the table of its mask.

mod tables;

use self::tables::Tables;
use super::line::Line;
use super::{Filter, KEPT_ROOM, Key, LONG_WALK, both_ends, count_step};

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
        if self.tables.is_empty() { self.list.push((filter, receive)) } else { self.tables.add(receive, filter) }
    }

    /// A short cut: offers `accept` the oldest receive that takes `key`, if that is the first of the list or is in a
    /// table. The receive is removed if `accept` gives something.
    #[inline(always)]
    pub fn take_if<T>(&mut self, key: Key, accept: impl FnOnce(u32) -> Option<T>) -> Option<T> {
        if let Some(&(filter, receive)) = self.list.front() {
            let accepted = accept(Some(receive).filter(|_| filter.fits(key))?)?;
            self.list.drop_front();
            return Some(accepted);
        }
        let found = self.tables.find(key)?;
        let accepted = accept(found.receive)?;
        self.tables.remove_found(found);
        Some(accepted)
    }

    /// Removes the oldest receive that takes `key`.
    #[inline(always)]
    pub fn take(&mut self, key: Key) -> Option<u32> {
        match self.list.front() {
            Some(&(filter, receive)) if filter.fits(key) => {
                self.list.drop_front();
                Some(receive)
            }
            Some(_) => self.take_slowly(key.tag, key.origin),
            None if self.tables.is_empty() => None,
            None => self.take_from_tables(key.tag, key.origin),
        }
    }

    #[inline(never)]
    fn take_slowly(&mut self, tag: u64, origin: u32) -> Option<u32> {
        match self.take_from_list(|&(filter, _)| filter.fits(Key { tag, origin })) {
            None if !self.tables.is_empty() => self.take_from_tables(tag, origin),
            found => found,
        }
    }

    #[inline(never)]
    fn take_from_tables(&mut self, tag: u64, origin: u32) -> Option<u32> {
        let found = self.tables.find(Key { tag, origin })?;
        self.tables.remove_found(found);
        Some(found.receive)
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

    /// How many receives wait.
    pub fn len(&self) -> usize {
        self.list.as_slice().len() + self.tables.len()
    }

    /// Up to `most` of the receives, each with its filter.
    pub fn sample(&self, most: usize) -> impl Iterator<Item = (Filter, u32)> {
        let list = self.list.as_slice();
        both_ends(|| list.iter().copied(), list.len(), most).chain(self.tables.sample(most))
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
        self.tables.add_all(self.list.as_slice());
        self.list.clear();
    }
}
