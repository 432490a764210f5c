//! Numbered nodes in one allocation. A deep queue is matched at random places, where a miss in the TLB costs more
//! than one in the cache, so a large allocation asks for huge pages before it is first touched.

use rustix::mm::{Advice, madvise};
use weftline_core::memory::prefetch_for_write;

const HUGE_PAGE: usize = 2 << 20;

/// Makes room for `len` items in all.
#[cold]
pub fn make_room<T>(items: &mut Vec<T>, len: usize) {
    if len <= items.capacity() {
        return;
    }
    let mut larger: Vec<T> = Vec::with_capacity(len.max(2 * items.capacity()));
    let (start, bytes) = (larger.as_mut_ptr().cast::<u8>(), larger.capacity() * size_of::<T>());
    let skipped = start.align_offset(HUGE_PAGE);
    if let Some(inner @ HUGE_PAGE..) = bytes.checked_sub(skipped) {
        // SAFETY: the range lies within the allocation, and this advice changes no byte. It may be declined.
        let _ = unsafe { madvise(start.add(skipped).cast(), inner / HUGE_PAGE * HUGE_PAGE, Advice::LinuxHugepage) };
    }
    larger.append(items);
    *items = larger;
}

enum Place<T> {
    Taken(T),
    /// Names the next free place, or one past the end.
    Free(usize),
}

/// Values under small numbers, of which the one freed last is given out first.
pub struct Arena<T> {
    places: Vec<Place<T>>,
    free: usize,
    len: usize,
}

impl<T> Default for Arena<T> {
    fn default() -> Self {
        Self { places: Vec::new(), free: 0, len: 0 }
    }
}

impl<T> Arena<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn capacity(&self) -> usize {
        self.places.capacity()
    }

    #[inline]
    pub fn insert(&mut self, value: T) -> usize {
        let number = self.free;
        if number == self.places.len() {
            if number == self.places.capacity() {
                make_room(&mut self.places, number + 1);
            }
            self.places.push(Place::Free(number + 1));
        }
        if let Place::Free(next) = std::mem::replace(&mut self.places[number], Place::Taken(value)) {
            self.free = next;
        }
        self.len += 1;
        number
    }

    #[inline]
    pub fn remove(&mut self, number: usize) -> T {
        self.len -= 1;
        match std::mem::replace(&mut self.places[number], Place::Free(std::mem::replace(&mut self.free, number))) {
            Place::Taken(value) => value,
            Place::Free(_) => unreachable!("a free place was removed"),
        }
    }

    #[inline]
    pub fn get(&self, number: usize) -> Option<&T> {
        if let Place::Taken(value) = self.places.get(number)? { Some(value) } else { None }
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &T)> {
        (0..self.places.len()).filter_map(|number| Some((number, self.get(number)?)))
    }

    /// Starts to fetch every cache line of a place, without a look at it.
    #[inline(always)]
    pub fn prefetch(&self, number: usize) {
        let start = self.places.as_ptr().wrapping_add(number).cast::<u8>();
        (0..size_of::<Place<T>>() + 56)
            .step_by(64)
            .for_each(|at| prefetch_for_write(start.wrapping_add(at.min(size_of::<Place<T>>() - 1))));
    }
}

impl<T> std::ops::Index<usize> for Arena<T> {
    type Output = T;

    #[inline]
    fn index(&self, number: usize) -> &T {
        self.get(number).expect("the place is taken")
    }
}

impl<T> std::ops::IndexMut<usize> for Arena<T> {
    #[inline]
    fn index_mut(&mut self, number: usize) -> &mut T {
        if let Place::Taken(value) = &mut self.places[number] { value } else { unreachable!("the place is free") }
    }
}
