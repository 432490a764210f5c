//! A worker's doorbell: one shared word through which quiet senders say that their ring holds something.
//!
//! A sender sets the bit that the worker gave it; several lanes may share a bit. The top bit says that the
//! worker sleeps, and that the sender must also write to its socket. As each change is one atomic step, a
//! sender that dies at any point holds nothing.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use weftline_core::Result;

use crate::segment::Segment;

/// How many bits there are for lanes.
pub const BITS: usize = 63;
const ASLEEP: u64 = 1 << BITS;

pub struct Doorbell(Segment<64>);

impl Doorbell {
    pub fn create() -> Result<(Self, OwnedFd)> {
        Segment::create().map(|(segment, fd)| (Self(segment), fd))
    }

    pub fn map(fd: BorrowedFd<'_>) -> Result<Self> {
        Segment::map(fd).map(Self)
    }

    /// Sender: sets `bit`. Returns whether the worker must be woken. Pairs with `take`.
    pub fn ring(&self, bit: usize) -> bool {
        let before = self.0.word(0).fetch_or(1 << bit, Ordering::SeqCst);
        before & (ASLEEP | 1 << bit) == ASLEEP
    }

    /// Worker: whether `take` has nothing to do.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.0.word(0).load(Ordering::Relaxed) == 0
    }

    /// Worker: the bits that were set since the last call. It also says that the worker is awake.
    #[inline]
    pub fn take(&self) -> u64 {
        if self.is_quiet() { 0 } else { self.0.word(0).swap(0, Ordering::SeqCst) & !ASLEEP }
    }

    /// Worker: says that it goes to sleep. Returns false if a bit is set already.
    pub fn fall_asleep(&self) -> bool {
        self.0.word(0).fetch_or(ASLEEP, Ordering::SeqCst) & !ASLEEP == 0
    }
}
