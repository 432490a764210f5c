//! Lingering at `exit`, for a port or a socket whose sends may die with its process.
//!
//! The exiting thread has to use a port that another thread may own. The two exclude each other as in Dekker's
//! algorithm: the owner sets `busy` and then reads `EXITING`, and the exiting thread does the reverse. The
//! latter pays for both fences with `membarrier`, so the owner's cost is two plain stores and a load.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::thread::{MembarrierCommand, membarrier};

/// How long to wait for a port's owner, who may be the exiting thread itself, inside a handler.
const OWNERS_TURN: Duration = Duration::from_millis(100);

static EXITING: AtomicBool = AtomicBool::new(false);
static PORTS: Mutex<Vec<Weak<Cell<dyn Settle>>>> = Mutex::new(Vec::new());

/// The state of a port that has something to finish at exit.
pub trait Settle: Send + 'static {
    /// Takes a step, without blocking. Returns whether all that counts as sent has arrived or never will.
    fn settle(&mut self) -> bool;
}

struct Cell<T: ?Sized> {
    busy: AtomicBool,
    process: u32,
    linger: Duration,
    port: UnsafeCell<T>,
}

// SAFETY: `busy` and `EXITING` let one thread at a time reach the port.
unsafe impl<T: ?Sized + Send> Sync for Cell<T> {}

/// A port's state, which is settled at exit if it is still there. It is not `Sync`: one thread owns it.
pub struct Lingering<T>(Arc<Cell<T>>, PhantomData<std::cell::Cell<()>>);

/// The owner's access to the state. Like a `&mut T`, it is `Sync` only if `T` is.
pub struct Turn<'a, T>(&'a Cell<T>, PhantomData<&'a mut T>);

impl<T: Settle> Lingering<T> {
    /// Exiting waits for `port` for at most `linger`.
    pub fn new(port: T, linger: Duration) -> Self {
        static HOOK: Once = Once::new();
        // SAFETY: `linger_at_exit` takes nothing and does not unwind. The C library also runs it at `dlclose`.
        HOOK.call_once(|| _ = unsafe { libc::atexit(linger_at_exit) });
        let (busy, process) = (AtomicBool::new(false), std::process::id());
        let cell = Arc::new(Cell { busy, process, linger, port: UnsafeCell::new(port) });
        let mut ports = PORTS.lock();
        if ports.len() == ports.capacity() {
            ports.retain(|port| port.strong_count() > 0);
            let live = ports.len();
            ports.reserve(live);
        }
        ports.push(Arc::<Cell<T>>::downgrade(&cell));
        Self(cell, PhantomData)
    }

    /// Gives the state, after waiting for a thread that is settling it.
    #[inline(always)]
    pub fn turn(&mut self) -> Turn<'_, T> {
        self.enter()
    }

    /// Lends out a part of the state. If `choose` finds one, the turn lasts until the end of the next.
    #[inline(always)]
    pub fn lend<R: ?Sized>(&mut self, choose: impl FnOnce(&mut T) -> Option<&mut R>) -> Option<&mut R> {
        let turn = self.enter();
        // SAFETY: `busy` stays set while the part is out, and the part borrows `self` exclusively.
        let part = choose(unsafe { &mut *self.0.port.get() })?;
        std::mem::forget(turn);
        Some(part)
    }

    /// Looks at the state.
    pub fn look<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        // Only the owner writes `busy`. If it is set, this look is inside another, whose turn must not end with it.
        if self.0.busy.load(Ordering::Relaxed) {
            // SAFETY: `busy` keeps the exiting thread away, and `&self` rules out the owner's mutable references.
            return look(unsafe { &*self.0.port.get() });
        }
        look(&self.enter())
    }

    #[inline(always)]
    fn enter(&self) -> Turn<'_, T> {
        loop {
            self.0.busy.store(true, Ordering::Relaxed);
            compiler_fence(Ordering::SeqCst);
            // Pairs with the store that ends `linger_at_exit`.
            if !EXITING.load(Ordering::Acquire) {
                return Turn(&self.0, PhantomData);
            }
            self.0.busy.store(false, Ordering::Release);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `busy` keeps the exiting thread away.
        unsafe { &*self.0.port.get() }
    }
}

impl<T> DerefMut for Turn<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and only `turn`, which borrows exclusively, hands out a turn.
        unsafe { &mut *self.0.port.get() }
    }
}

impl<T> Drop for Turn<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Pairs with the load in `linger_at_exit`.
        self.0.busy.store(false, Ordering::Release);
    }
}

extern "C" fn linger_at_exit() {
    // In a forked child the lock may belong to a thread that no longer exists.
    let Some(ports) = PORTS.try_lock_for(OWNERS_TURN) else { return };
    let mut open: Vec<_> =
        ports.iter().filter_map(Weak::upgrade).filter(|cell| cell.process == std::process::id()).collect();
    if open.is_empty() {
        return;
    }
    EXITING.store(true, Ordering::SeqCst);
    let fenced = membarrier(MembarrierCommand::RegisterPrivateExpedited)
        .and_then(|()| membarrier(MembarrierCommand::PrivateExpedited));
    if fenced.is_err() {
        // No processor holds a store back for this long.
        std::thread::sleep(Duration::from_millis(10));
    }
    let start = Instant::now();
    while !open.is_empty() {
        open.retain(|cell| match cell.busy.load(Ordering::Acquire) {
            true => start.elapsed() < OWNERS_TURN,
            // SAFETY: its owner is outside, and stays there while `EXITING` is set.
            false => !unsafe { &mut *cell.port.get() }.settle() && start.elapsed() < cell.linger,
        });
        std::thread::sleep(Duration::from_micros(200));
    }
    // A later exit handler may still use a worker.
    EXITING.store(false, Ordering::Release);
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Settled;

    impl Settle for Settled {
        fn settle(&mut self) -> bool {
            true
        }
    }

    #[test]
    fn a_look_inside_another_leaves_the_exiting_thread_shut_out() {
        let state = Lingering::new(Settled, Duration::ZERO);
        state.look(|_| {
            state.look(|_| ());
            assert!(state.0.busy.load(Ordering::Relaxed));
        });
        assert!(!state.0.busy.load(Ordering::Relaxed));
    }
}
