//! Atomic operations. The CPU carries them out, so those from all transports and the owner's are atomic together.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::SeqCst;

use weftline_core::memory::Region;
use weftline_core::transport::AtomicCode;

use super::word::{AtomicWord, Word};

/// Each at the place of its number on the wire.
pub(crate) const ATOMIC_CODES: [AtomicCode; 13] = {
    use AtomicCode::*;
    [Add, And, Or, Xor, Swap, CompareSwap, Min, Max, SignedMin, SignedMax, LogicalAnd, LogicalOr, LogicalXor]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RawAtomic {
    pub code: AtomicCode,
    /// On 64 bits rather than 32.
    pub wide: bool,
    pub operand: u64,
    pub expected: u64,
}

impl RawAtomic {
    pub fn width(&self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    /// Returns the old value.
    ///
    /// # Safety
    /// `word` is live, writable, and of this operation's width and alignment.
    #[inline]
    pub unsafe fn apply(&self, word: Region) -> u64 {
        // SAFETY: the caller's promise.
        unsafe {
            if self.wide {
                self.apply_to::<u64>(AtomicWord::at(word.start))
            } else {
                self.apply_to::<u32>(AtomicWord::at(word.start)).into()
            }
        }
    }

    #[inline(always)]
    fn apply_to<W: Word>(&self, word: &AtomicWord<W>) -> W {
        let operand = W::narrow(self.operand);
        match self.code {
            AtomicCode::Add => word.fetch_add(operand, SeqCst),
            AtomicCode::Swap => word.swap(operand, SeqCst),
            AtomicCode::CompareSwap => {
                word.compare_exchange(W::narrow(self.expected), operand, SeqCst, SeqCst).unwrap_or_else(|old| old)
            }
            AtomicCode::And => word.fetch_and(operand, SeqCst),
            AtomicCode::Or => word.fetch_or(operand, SeqCst),
            AtomicCode::Xor => word.fetch_xor(operand, SeqCst),
            code => word.fetch_combine(SeqCst, |old| code.combine(old, operand.into(), 8 * size_of::<W>() as u32)),
        }
    }
}

/// An atomic operation on an aligned word of a peer's memory.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Atomic<W>(pub(crate) RawAtomic, PhantomData<W>);

impl<W: Word> Atomic<W> {
    fn new(code: AtomicCode, operand: W, expected: u64) -> Self {
        Self(RawAtomic { code, wide: size_of::<W>() == 8, operand: operand.into(), expected }, PhantomData)
    }

    /// Adds, wrapping round.
    pub fn add(operand: W) -> Self {
        Self::new(AtomicCode::Add, operand, 0)
    }

    /// Keeps the bits that are set in `operand`.
    pub fn and(operand: W) -> Self {
        Self::new(AtomicCode::And, operand, 0)
    }

    /// Sets the bits that are set in `operand`.
    pub fn or(operand: W) -> Self {
        Self::new(AtomicCode::Or, operand, 0)
    }

    /// Flips the bits that are set in `operand`.
    pub fn xor(operand: W) -> Self {
        Self::new(AtomicCode::Xor, operand, 0)
    }

    /// Stores `operand` if it is less.
    pub fn min(operand: W) -> Self {
        Self::new(AtomicCode::Min, operand, 0)
    }

    /// Stores `operand` if it is greater.
    pub fn max(operand: W) -> Self {
        Self::new(AtomicCode::Max, operand, 0)
    }

    /// As [`min`](Self::min), in two's complement.
    pub fn signed_min(operand: W) -> Self {
        Self::new(AtomicCode::SignedMin, operand, 0)
    }

    /// As [`max`](Self::max), in two's complement.
    pub fn signed_max(operand: W) -> Self {
        Self::new(AtomicCode::SignedMax, operand, 0)
    }

    /// C's `word = word && operand`.
    pub fn logical_and(operand: W) -> Self {
        Self::new(AtomicCode::LogicalAnd, operand, 0)
    }

    /// C's `word = word || operand`.
    pub fn logical_or(operand: W) -> Self {
        Self::new(AtomicCode::LogicalOr, operand, 0)
    }

    /// C's `word = !word != !operand`.
    pub fn logical_xor(operand: W) -> Self {
        Self::new(AtomicCode::LogicalXor, operand, 0)
    }

    /// Stores `new`.
    pub fn swap(new: W) -> Self {
        Self::new(AtomicCode::Swap, new, 0)
    }

    /// Stores `new` if the word is `expected`.
    pub fn compare_swap(expected: W, new: W) -> Self {
        Self::new(AtomicCode::CompareSwap, new, expected.into())
    }
}
