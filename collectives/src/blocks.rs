//! How a buffer is divided into one block for each rank.

use std::ops::Range;

use crate::failure::{Failure, Outcome};
use crate::position::Position;

pub enum Blocks {
    /// `len` elements in each block, and one more in each of the first `longer`.
    Even { len: usize, longer: usize },
    /// Where each block starts, and then where the last one ends.
    Varying(Vec<usize>),
}

impl Blocks {
    /// Divides `total` elements among `ranks` as evenly as possible.
    pub fn even(total: usize, ranks: usize) -> Self {
        Self::Even { len: total / ranks, longer: total % ranks }
    }

    /// Blocks of `len` elements each.
    pub fn each(len: usize) -> Self {
        Self::Even { len, longer: 0 }
    }

    /// Blocks with the caller's counts, of which the count of the rank `first` comes first.
    pub fn of_counts(counts: &[usize], ranks: usize, first: usize) -> Outcome<Self> {
        if counts.len() != ranks {
            return Err(Failure::Argument(format!("there are {} counts for {ranks} ranks", counts.len())));
        }
        let (mut starts, mut end) = (vec![0], 0usize);
        for &count in counts[first..].iter().chain(&counts[..first]) {
            let too_many = || Failure::Argument("the counts add up to more than any buffer can hold".into());
            end = end.checked_add(count).ok_or_else(too_many)?;
            starts.push(end);
        }
        Ok(Self::Varying(starts))
    }

    /// Where the block with this index starts. One past the last block, it is the total.
    pub fn start(&self, index: usize) -> usize {
        match self {
            Self::Even { len, longer } => index * len + index.min(*longer),
            Self::Varying(starts) => starts[index],
        }
    }

    /// The elements of these blocks.
    pub fn span(&self, indices: Range<usize>) -> Range<usize> {
        self.start(indices.start)..self.start(indices.end)
    }

    /// The elements of one block.
    pub fn block(&self, index: usize) -> Range<usize> {
        self.span(index..index + 1)
    }

    /// The two runs of blocks that a step of an allgather or a reduce-scatter moves: the one that starts at this rank's
    /// block, and the one that starts `distance` blocks ahead. Each has `distance` blocks, or as many as keep the two
    /// apart. Each comes in two pieces: the part up to the end of the buffer, and the part that continues from its start.
    pub fn runs_of_step<'a, T>(&self, all: &'a mut [T], position: Position, distance: usize) -> [[&'a mut [T]; 2]; 2] {
        let Position { size, index, .. } = position;
        let count = distance.min(size - distance);
        let pieces = |first: usize| {
            [self.span(first..size.min(first + count)), self.span(0..(first + count).saturating_sub(size))]
        };
        let ([a, b], [c, d]) = (pieces(index), pieces((index + distance) % size));
        let [a, b, c, d] = all.get_disjoint_mut([a, b, c, d]).expect("the runs share no block");
        [[a, b], [c, d]]
    }
}

/// Fails unless the buffer that the caller knows by `name` has the length that the other arguments call for.
pub fn check_len<T>(name: &str, buffer: &[T], needed: usize) -> Outcome {
    if buffer.len() != needed {
        return Err(Failure::Argument(format!("`{name}` has {} elements, and must have {needed}", buffer.len())));
    }
    Ok(())
}

/// A number that is the same on ranks whose counts come to the same bytes.
pub fn hash_counts<T>(counts: &[usize]) -> usize {
    let lengths: Vec<_> = counts.iter().map(|count| count.saturating_mul(size_of::<T>()).to_le_bytes()).collect();
    let hash = blake3::hash(lengths.as_flattened());
    usize::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}
