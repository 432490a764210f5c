//! A first-in, first-out line in one slice. A `VecDeque` would do, but its push is too large to be inlined, and a
//! call that takes a freshly built entry waits for the stores that built it.

/// The items from `first` on are in the line.
pub struct Line<T> {
    items: Vec<T>,
    first: usize,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { items: Vec::new(), first: 0 }
    }
}

impl<T: Copy> Line<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.items.get(self.first)
    }

    /// How many items the allocation holds.
    pub fn capacity(&self) -> usize {
        self.items.capacity()
    }

    pub fn as_slice(&self) -> &[T] {
        &self.items[self.first..]
    }

    /// Returns false, having done nothing, if it takes `push`.
    #[inline(always)]
    pub fn push_quickly(&mut self, item: T) -> bool {
        let Some(room) = self.items.spare_capacity_mut().first_mut() else { return false };
        room.write(item);
        // SAFETY: that item has just been written.
        unsafe { self.items.set_len(self.items.len() + 1) };
        true
    }

    pub fn push(&mut self, item: T) {
        if self.first > self.items.len() / 2 {
            self.items.drain(..std::mem::take(&mut self.first));
        }
        self.items.push(item);
    }

    #[inline(always)]
    pub fn drop_front(&mut self) {
        self.first += 1;
        if self.first >= self.items.len() {
            self.clear();
        }
    }

    /// It moves the items ahead of that one, so it is for those near the front.
    pub fn remove(&mut self, at: usize) -> T {
        let item = self.as_slice()[at];
        self.items.copy_within(self.first..self.first + at, self.first + 1);
        self.drop_front();
        item
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.items.clear();
        self.first = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_never_empties_does_not_grow() {
        let mut line = Line::default();
        for number in 0..10_000 {
            if !line.push_quickly(number) {
                line.push(number);
            }
            if number >= 10 {
                assert_eq!(line.remove(0), number - 10);
            }
        }
        assert!(line.as_slice().len() == 10 && line.items.capacity() <= 64);
    }
}
