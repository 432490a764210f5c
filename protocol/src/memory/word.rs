//! An atomic word of memory that peers can reach.
//!
//! Rust leaves it undefined when an atomic access races with a copy, or with an atomic access of another size, and
//! safe code can bring both about on a [`Memory`](super::Memory). The processors define both. So these operations are
//! written in assembly, as are the copies (`copy_shared`).

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering;

mod sealed {
    pub trait Sealed: Copy + Into<u64> + crate::memory::instructions::Instructions {
        fn narrow(value: u64) -> Self;
    }

    impl Sealed for u32 {
        fn narrow(value: u64) -> Self {
            value as u32
        }
    }

    impl Sealed for u64 {
        fn narrow(value: u64) -> Self {
            value
        }
    }
}

/// `u32` or `u64`.
pub trait Word: sealed::Sealed {}
impl Word for u32 {}
impl Word for u64 {}

/// A word of a [`Memory`](super::Memory), with the methods of [`AtomicU64`](std::sync::atomic::AtomicU64).
///
/// Unlike the standard library's atomics, it may overlap words of the other size, and puts, gets,
/// [`read`](super::Memory::read) and [`write`](super::Memory::write) may race with it.
/// Each operation is at least as strongly ordered as was asked.
#[repr(transparent)]
pub struct AtomicWord<W>(UnsafeCell<W>);

// SAFETY: every access is an atomic instruction.
unsafe impl<W: Word> Sync for AtomicWord<W> {}
impl<W: Word> std::panic::RefUnwindSafe for AtomicWord<W> {}

impl<W: Word> AtomicWord<W> {
    /// # Safety
    /// The word is aligned and writable during `'a`, and no Rust code accesses it meanwhile.
    #[inline(always)]
    pub(super) unsafe fn at<'a>(start: *mut u8) -> &'a Self {
        // SAFETY: the caller's promise, and the type has the layout of `W`.
        unsafe { &*start.cast() }
    }

    /// The word's address.
    pub fn as_ptr(&self) -> *mut W {
        self.0.get()
    }

    /// Reads the word.
    #[inline]
    pub fn load(&self, _order: Ordering) -> W {
        // SAFETY: `self` is an aligned, writable word.
        unsafe { W::load(self.as_ptr()) }
    }

    /// Writes the word.
    #[inline]
    pub fn store(&self, new: W, order: Ordering) {
        if order == Ordering::SeqCst {
            self.swap(new, order);
        } else {
            // SAFETY: as in `load`.
            unsafe { W::store_release(self.as_ptr(), new) }
        }
    }

    /// Writes the word, and returns its old value.
    #[inline]
    pub fn swap(&self, new: W, _order: Ordering) -> W {
        // SAFETY: as in `load`.
        unsafe { W::swap(self.as_ptr(), new) }
    }

    /// Writes `new` if the word is `expected`. Returns the old value, as `Ok` if it wrote.
    #[inline]
    pub fn compare_exchange(&self, expected: W, new: W, _success: Ordering, _failure: Ordering) -> Result<W, W> {
        // SAFETY: as in `load`.
        let old = unsafe { W::compare_swap(self.as_ptr(), expected, new) };
        if old.into() == expected.into() { Ok(old) } else { Err(old) }
    }

    /// The same as [`compare_exchange`](Self::compare_exchange).
    #[inline]
    pub fn compare_exchange_weak(&self, expected: W, new: W, success: Ordering, failure: Ordering) -> Result<W, W> {
        self.compare_exchange(expected, new, success, failure)
    }

    /// Writes what `update` makes of the word, unless that is `None`. Returns the old value, as `Ok` if it wrote.
    #[inline]
    pub fn fetch_update(&self, set: Ordering, fetch: Ordering, mut update: impl FnMut(W) -> Option<W>) -> Result<W, W> {
        let mut old = self.load(fetch);
        while let Some(new) = update(old) {
            match self.compare_exchange(old, new, set, fetch) {
                Ok(old) => return Ok(old),
                Err(changed) => old = changed,
            }
        }
        Err(old)
    }

    /// Writes what `combine` makes of the word, and returns its old value.
    #[inline]
    pub(super) fn fetch_combine(&self, order: Ordering, combine: impl Fn(u64) -> u64) -> W {
        self.fetch_update(order, order, |old| Some(W::narrow(combine(old.into())))).unwrap_or_else(|old| old)
    }

    /// Adds, wrapping round, and returns the old value.
    #[inline]
    pub fn fetch_add(&self, operand: W, _order: Ordering) -> W {
        // SAFETY: as in `load`.
        unsafe { W::fetch_add(self.as_ptr(), operand) }
    }

    /// Subtracts, wrapping round, and returns the old value.
    #[inline]
    pub fn fetch_sub(&self, operand: W, order: Ordering) -> W {
        self.fetch_add(W::narrow(operand.into().wrapping_neg()), order)
    }

    /// Keeps the bits that are set in `operand`, and returns the old value.
    #[inline]
    pub fn fetch_and(&self, operand: W, order: Ordering) -> W {
        self.fetch_combine(order, |old| old & operand.into())
    }

    /// Writes `!(word & operand)`, and returns the old value.
    #[inline]
    pub fn fetch_nand(&self, operand: W, order: Ordering) -> W {
        self.fetch_combine(order, |old| !(old & operand.into()))
    }

    /// Sets the bits that are set in `operand`, and returns the old value.
    #[inline]
    pub fn fetch_or(&self, operand: W, order: Ordering) -> W {
        self.fetch_combine(order, |old| old | operand.into())
    }

    /// Flips the bits that are set in `operand`, and returns the old value.
    #[inline]
    pub fn fetch_xor(&self, operand: W, order: Ordering) -> W {
        self.fetch_combine(order, |old| old ^ operand.into())
    }

    /// Writes `operand` if it is less, and returns the old value.
    #[inline]
    pub fn fetch_min(&self, operand: W, order: Ordering) -> W {
        self.fetch_combine(order, |old| old.min(operand.into()))
    }

    /// Writes `operand` if it is greater, and returns the old value.
    #[inline]
    pub fn fetch_max(&self, operand: W, order: Ordering) -> W {
        self.fetch_combine(order, |old| old.max(operand.into()))
    }
}

impl<W: Word> std::fmt::Debug for AtomicWord<W> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(&self.load(Ordering::Relaxed).into(), f)
    }
}
