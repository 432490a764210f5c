//! Objects of one kind, by number, in memory that starts zeroed and whose writer may be killed at any instruction.
//!
//! A number is a slot (16 bits) under a generation (8 bits, never 0), so a stale one names nothing for a long time.
//! Memory keys are the exception: see `keys.rs`.

use std::mem::MaybeUninit;
use std::ops::{Index, IndexMut};
use std::sync::atomic::{Ordering, compiler_fence};

use rustix::io::Errno;

use crate::Outcome;
use crate::fabric::Owner;

#[repr(C)]
struct Slot<T> {
    /// Not 0 exactly while `content` is initialised.
    id: u32,
    generation: u32,
    content: MaybeUninit<(Owner, T)>,
}

#[repr(C)]
pub struct Table<T, const N: usize> {
    /// No slot from here on was ever used.
    end: usize,
    /// No slot before this one is free.
    first_free: usize,
    slots: [Slot<T>; N],
}

pub fn slot_of(id: u32) -> usize {
    id as usize & 0xffff
}

impl<T: Copy, const N: usize> Table<T, N> {
    pub fn insert(&mut self, owner: Owner, value: T) -> Outcome<u32> {
        let index = (self.first_free..N).find(|&index| self.slots[index].id == 0).ok_or(Errno::NOMEM)?;
        self.first_free = index;
        self.end = self.end.max(index + 1);
        let slot = &mut self.slots[index];
        slot.generation = slot.generation % 255 + 1;
        slot.content.write((owner, value));
        compiler_fence(Ordering::SeqCst);
        slot.id = slot.generation << 16 | index as u32;
        Ok(slot.id)
    }

    /// As `insert`, under the number of an object that was removed, or with `None` in a slot that was never used.
    pub fn insert_as(&mut self, id: Option<u32>, owner: Owner, value: T) -> Outcome<u32> {
        let index = id.map_or(self.end, slot_of);
        let slot = self.slots.get_mut(index).ok_or(Errno::NOMEM)?;
        self.end = self.end.max(index + 1);
        slot.content.write((owner, value));
        compiler_fence(Ordering::SeqCst);
        slot.id = id.unwrap_or(1 << 16 | index as u32);
        Ok(slot.id)
    }

    pub fn remove(&mut self, id: u32) {
        self.first_free = self.first_free.min(slot_of(id));
        self.slots[slot_of(id)].id = 0;
    }

    pub fn remove_context(&mut self, context: u32) {
        for id in self.select(|owner, _| owner.context == context) {
            self.remove(id);
        }
    }

    pub fn get(&self, id: u32) -> Option<(Owner, &T)> {
        let slot = self.slots.get(slot_of(id)).filter(|slot| id != 0 && slot.id == id)?;
        // SAFETY: `insert` sets the number only after it has written the content.
        let (owner, value) = unsafe { slot.content.assume_init_ref() };
        Some((*owner, value))
    }

    pub fn owner(&self, id: u32) -> Owner {
        self.get(id).expect("the object exists").0
    }

    /// Turns a handle from a command into a number, if it names an object of the caller's context.
    pub fn claim(&self, caller: Owner, handle: u64) -> Outcome<u32> {
        let id = u32::try_from(handle).map_err(|_| Errno::INVAL)?;
        self.get(id).filter(|(owner, _)| owner.context == caller.context).map(|_| id).ok_or(Errno::INVAL)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, Owner, &T)> {
        self.slots[..self.end].iter().filter_map(|slot| self.get(slot.id).map(|(owner, value)| (slot.id, owner, value)))
    }

    pub fn select(&self, wanted: impl Fn(Owner, &T) -> bool) -> Vec<u32> {
        self.iter().filter(|&(_, owner, value)| wanted(owner, value)).map(|(id, ..)| id).collect()
    }

    pub fn any(&self, wanted: impl Fn(&T) -> bool) -> bool {
        self.iter().any(|(.., value)| wanted(value))
    }
}

impl<T: Copy, const N: usize> Index<u32> for Table<T, N> {
    type Output = T;

    fn index(&self, id: u32) -> &T {
        self.get(id).expect("the object exists").1
    }
}

impl<T: Copy, const N: usize> IndexMut<u32> for Table<T, N> {
    fn index_mut(&mut self, id: u32) -> &mut T {
        assert!(self.get(id).is_some(), "the object exists");
        // SAFETY: `get` found the slot in use, and `insert` wrote the content before that.
        unsafe { &mut self.slots[slot_of(id)].content.assume_init_mut().1 }
    }
}
