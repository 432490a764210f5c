//! Combining a message piece by piece as it arrives, which saves copying it out of a ring in shared memory.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use weftline::zerocopy::{FromBytes, IntoBytes};
use weftline::{CallbackError, Element, Target, Unpack};

use crate::call::Room;
use crate::combine::combine_into;

/// A receive buffer that combines the message into `left`. Pieces may come in any order, and may end anywhere.
pub struct Combiner<'a, T, F> {
    left: &'a mut [T],
    /// Takes the bytes that cannot be combined where they lie, each at its offset in the message.
    spare: &'a mut [T],
    /// The elements that came in more than one piece and wait in `spare`, once for each piece.
    divided: Vec<usize>,
    combine: &'a F,
    /// A panic of `combine`, which the worker would turn into an error.
    panic: Option<Box<dyn Any + Send>>,
}

impl<'a, T: Element, F: Fn(T, T) -> T + Sync> Combiner<'a, T, F> {
    /// `spare` is as long as `left`.
    pub fn new(left: &'a mut [T], spare: &'a mut [T], combine: &'a F) -> Self {
        Self { left, spare, divided: Vec::new(), combine, panic: None }
    }

    pub fn room(&mut self) -> Room<'_> {
        Room { len: self.capacity(), target: Target::unpacked(self) }
    }

    /// Call it when the whole message has arrived.
    pub fn finish(mut self) {
        if let Some(panic) = self.panic {
            resume_unwind(panic);
        }
        self.divided.sort_unstable();
        self.divided.dedup();
        for at in self.divided {
            combine_into(&mut self.left[at..=at], &self.spare[at..=at], self.combine);
        }
    }

    fn set_aside(&mut self, offset: usize, bytes: &[u8]) {
        self.spare.as_mut_bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn take_piece(&mut self, offset: usize, bytes: &[u8]) {
        let size = size_of::<T>();
        let (head, rest) = bytes.split_at(bytes.len().min(offset.next_multiple_of(size) - offset));
        let (whole, tail) = rest.split_at(rest.len() - rest.len() % size);
        for (offset, part) in [(offset, head), (offset + bytes.len() - tail.len(), tail)] {
            if !part.is_empty() {
                self.set_aside(offset, part);
                self.divided.push(offset / size);
            }
        }
        let first = offset.div_ceil(size);
        let elements = first..first + whole.len() / size;
        match <[T]>::ref_from_bytes(whole) {
            Ok(right) => combine_into(&mut self.left[elements], right, self.combine),
            // The bytes are not aligned.
            Err(_) => {
                self.set_aside(first * size, whole);
                combine_into(&mut self.left[elements.clone()], &self.spare[elements], self.combine);
            }
        }
    }
}

impl<T: Element, F: Fn(T, T) -> T + Sync> Unpack for Combiner<'_, T, F> {
    fn capacity(&self) -> usize {
        size_of_val(self.left)
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), CallbackError> {
        if self.panic.is_none() {
            self.panic = catch_unwind(AssertUnwindSafe(|| self.take_piece(offset, bytes))).err();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_element_is_combined_once_however_the_message_is_cut() {
        let right: Vec<[u32; 3]> = (1..=4).map(|at| [at << 24 | at, at, at << 16]).collect();
        let (bytes, add) = (right.as_bytes(), |a: [u32; 3], b: [u32; 3]| [0, 1, 2].map(|at| a[at] + b[at]));
        let cuts = (0..=bytes.len()).flat_map(|second| (0..=second).map(move |first| (first, second)));
        for ((first, second), misalignment) in cuts.flat_map(|cuts| [(cuts, 0), (cuts, 1)]) {
            let mut ring = [0u32; 13];
            let message = &mut ring.as_mut_bytes()[misalignment..][..bytes.len()];
            message.copy_from_slice(bytes);
            let (mut left, mut spare) = ([[7; 3]; 4], [[0; 3]; 4]);
            let mut combiner = Combiner::new(&mut left, &mut spare, &add);
            for piece in [second..bytes.len(), 0..first, first..second] {
                combiner.unpack(piece.start, &message[piece]).unwrap();
            }
            combiner.finish();
            assert!(left.iter().zip(&right).all(|(&sum, &right)| sum == add([7; 3], right)), "{first}, {second}");
        }
    }

    #[test]
    fn a_panic_of_the_combination_reaches_the_caller() {
        let (mut left, mut spare, combine) = ([0u8], [0], |_, _| resume_unwind(Box::new("overflow")));
        let mut combiner = Combiner::new(&mut left, &mut spare, &combine);
        combiner.unpack(0, &[1]).unwrap();
        let panic = catch_unwind(AssertUnwindSafe(|| combiner.finish())).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"overflow"));
    }
}
