//! Who talks to whom: a ring of ranks that starts at the root, and the binomial tree over that ring.
//!
//! Every rank that these methods name is a power of two away on the ring, and so is a neighbour in the sense of
//! [`Members`](crate::members::Members).

use std::ops::Range;

/// The powers of two below `limit`, from 1 up.
#[inline]
pub fn distances(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().trailing_zeros()).map(|exponent| 1 << exponent)
}

/// One rank's place on the ring.
#[derive(Clone, Copy)]
pub struct Position {
    /// How many ranks the ring has.
    pub size: usize,
    /// How far this rank is ahead of the root.
    pub index: usize,
    rank: usize,
}

/// A child in the binomial tree.
pub struct Child {
    pub rank: usize,
    /// The indices of the child and of all ranks below it.
    pub subtree: Range<usize>,
}

impl Position {
    #[inline]
    pub fn new(size: usize, rank: usize, root: usize) -> Self {
        Self { size, index: if rank >= root { rank - root } else { rank + size - root }, rank }
    }

    /// The rank that is `distance` ahead of this one. The distance is at most the size.
    #[inline]
    pub fn ahead(self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank >= self.size { rank - self.size } else { rank }
    }

    /// The rank that is `distance` behind this one.
    #[inline]
    pub fn behind(self, distance: usize) -> usize {
        self.ahead(self.size - distance)
    }

    /// The rank of the parent in the tree. The root has none.
    #[inline]
    pub fn parent(self) -> Option<usize> {
        (self.index > 0).then(|| self.behind(1 << self.index.trailing_zeros()))
    }

    /// The indices of this rank and of all ranks below it in the tree.
    #[inline]
    pub fn subtree(self) -> Range<usize> {
        let width = if self.index == 0 { self.size } else { 1 << self.index.trailing_zeros() };
        self.index..self.size.min(self.index + width)
    }

    /// The children in the tree, from the nearest, which is a leaf, to the farthest.
    #[inline]
    pub fn children(self) -> impl DoubleEndedIterator<Item = Child> {
        distances(self.subtree().len()).map(move |distance| Child {
            rank: self.ahead(distance),
            subtree: self.index + distance..self.size.min(self.index + 2 * distance),
        })
    }
}
