//! Sockets that a forked child does not keep open.
//!
//! A peer learns of a death when the socket's last copy closes, and a dialler when the listener's does. So in the
//! child of a `fork` each of these is replaced with a blank descriptor, which its owner there may close as usual.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

type List = MutexGuard<'static, BTreeSet<RawFd>>;

/// The standard library's lock is one word, which a child can release whoever was waiting for it.
static SOCKETS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local!(static HELD: Cell<Option<ManuallyDrop<List>>> = const { Cell::new(None) });

fn list() -> List {
    SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A socket that is this process's alone.
pub struct Private<T: AsFd>(ManuallyDrop<T>);

impl<T: AsFd> Private<T> {
    /// Makes the socket with `open`, which must not block: no thread can fork meanwhile. A process that has run out
    /// of descriptors has its soft limit raised first.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        static HOOK: Once = Once::new();
        // SAFETY: the handlers take nothing and do not unwind. The C library forgets them at `dlclose`.
        HOOK.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(release), Some(in_child)) });
        crate::limits::make_room_for_descriptors();
        let mut list = list();
        let socket = open()?;
        list.insert(socket.as_fd().as_raw_fd());
        Ok(Self(ManuallyDrop::new(socket)))
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for Private<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        let mut list = list();
        list.remove(&self.0.as_fd().as_raw_fd());
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

extern "C" fn before() {
    HELD.set(Some(ManuallyDrop::new(list())));
}

extern "C" fn release() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(list) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    let Some(&first) = list.first() else { return };
    // SAFETY: the child has one thread, and each listed number is open again before anything else can take it.
    // Closing one first makes room for the blank in a process that is at its limit.
    unsafe {
        libc::close(first);
        let blank = libc::eventfd(0, libc::EFD_CLOEXEC);
        list.iter()
            .filter(|&&socket| socket != blank)
            .for_each(|&socket| _ = libc::dup3(blank, socket, libc::O_CLOEXEC));
        if blank != first {
            libc::close(blank);
        }
    }
}
