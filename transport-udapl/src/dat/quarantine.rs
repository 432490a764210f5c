//! Delays the reuse of what libdapl's providers free, because they go on using some of it.
//!
//! When a caller has gone, a provider's thread frees its request while `dat_cr_accept` or `dat_cr_reject` still
//! writes to it. A failed accept also stays on the service point's list under the address of a freed connection, and
//! swallows the news of the next one that gets this address. DAT has no call that avoids either, and any caller can
//! be killed. So the provider's own import of `free` is pointed here; no other library's is.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use parking_lot::Mutex;
use weftline_core::Result;

use super::library::unavailable;
use super::module::{Module, keep_own_code_loaded};

/// A block waits until this many more have been freed.
const BLOCKS: usize = 1 << 12;
/// The records of requests, connections and service points have under 800 bytes. A block above this is freed at once.
const LARGEST: usize = 2 << 10;

static QUARANTINE: Mutex<Quarantine> = Mutex::new(Quarantine::new());
/// A forked child may lack the thread that holds the lock, and runs the providers' destructors all the same.
static PROCESS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Whether this thread is inside [`bypass`].
    static BYPASSED: Cell<bool> = const { Cell::new(false) };
}

/// Blocks, by their addresses.
struct Quarantine {
    /// Oldest first.
    line: VecDeque<usize>,
    held: BTreeSet<usize>,
    /// These are never given back.
    spared: BTreeSet<usize>,
}

impl Quarantine {
    const fn new() -> Self {
        Self { line: VecDeque::new(), held: BTreeSet::new(), spared: BTreeSet::new() }
    }

    /// A provider that has raced with its thread may free a block twice.
    fn hold(&mut self, block: usize) {
        if self.held.insert(block) {
            self.line.push_back(block);
        }
    }

    /// The next block to give back, while more than `room` wait.
    fn excess(&mut self, room: usize) -> Option<usize> {
        while self.line.len() > room {
            let block = self.line.pop_front()?;
            self.held.remove(&block);
            if !self.spared.contains(&block) {
                return Some(block);
            }
        }
        None
    }

    fn trim(&mut self, room: usize) {
        while let Some(block) = self.excess(room) {
            // SAFETY: a provider gave it to `free`, and this is the one time that it is passed on.
            unsafe { libc::free(with_exposed_provenance_mut(block)) };
        }
    }
}

/// What a provider calls for `free`, on any thread.
unsafe extern "C" fn free_later(block: *mut c_void) {
    if block.is_null() || PROCESS.load(Ordering::Relaxed) != std::process::id() {
        return;
    }
    // SAFETY: it is from `malloc`, and has not been given back.
    unsafe {
        if BYPASSED.get() || libc::malloc_usable_size(block) > LARGEST {
            return libc::free(block);
        }
    }
    let mut quarantine = QUARANTINE.lock();
    quarantine.hold(block.expose_provenance());
    quarantine.trim(BLOCKS);
}

/// From now on, what this provider frees goes into quarantine.
pub(super) fn impose(provider: &Module) -> Result<()> {
    let hook = free_later as *const c_void;
    PROCESS.store(std::process::id(), Ordering::Relaxed);
    // The provider frees until the process exits.
    keep_own_code_loaded();
    let refusal = |why| unavailable(format!("its provider cannot be kept from using freed memory: {why}"));
    // SAFETY: the hook takes all that `free` does, and stays loaded.
    unsafe { provider.redirect("free", hook) }.map_err(refusal)
}

/// Makes a call whose blocks no provider uses once they are freed, and gives those back at once. Each large transfer
/// frees an LMR's record, and these would soon push out the request that a busy worker has yet to answer.
pub(super) fn bypass<T>(hello: impl FnOnce() -> T) -> T {
    BYPASSED.set(true);
    let result = hello();
    BYPASSED.set(false);
    result
}

/// How many blocks wait.
#[cfg(test)]
pub fn waiting() -> usize {
    QUARANTINE.lock().line.len()
}

/// Keeps whatever a record points to from ever being used again. Its layout is private, so each word counts.
///
/// # Safety
/// A provider under quarantine got the record from `malloc`, and had not freed it before the call that just returned.
pub(super) unsafe fn spare_referents(record: *mut c_void) {
    let mut quarantine = QUARANTINE.lock();
    // SAFETY: by that promise it is live or held, and the lock keeps it so. The provider's thread may write to it.
    let words = unsafe {
        std::slice::from_raw_parts(record.cast::<AtomicUsize>(), libc::malloc_usable_size(record) / size_of::<usize>())
    };
    let is_address = |word: &usize| word.is_multiple_of(2 * size_of::<usize>());
    quarantine.spared.extend(words.iter().map(|word| word.load(Ordering::Relaxed)).filter(is_address));
}

/// Does what many more connections would.
#[cfg(test)]
pub fn lift() {
    let mut quarantine = QUARANTINE.lock();
    assert!(!quarantine.line.is_empty(), "the provider's `free` does not lead here");
    quarantine.trim(0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_leaves_once_and_in_turn_unless_it_is_spared() {
        let mut quarantine = Quarantine::new();
        [16, 32, 16, 48, 64].into_iter().for_each(|block| quarantine.hold(block));
        quarantine.spared.insert(32);
        assert_eq!(quarantine.excess(4), None);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| quarantine.excess(1))), [16, 48]);
        quarantine.hold(16);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| quarantine.excess(0))), [64, 16]);
    }
}
