//! Runs blocking code in turns on one thread, in virtual time.
//!
//! This program defines two functions of the C library itself, so its definitions are the ones that the standard library
//! and weftline call. On a thread that runs a simulation, `clock_gettime` gives the virtual time, and `sched_yield` ends
//! the present turn. A worker whose ports have no descriptors yields where it would otherwise sleep. So the code under
//! test is exactly what users run, timeouts included, and a seed always gives the same run.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use corosensei::{Coroutine, CoroutineResult, Yielder};

thread_local! {
    static VIRTUAL_TIME: Cell<Option<Duration>> = const { Cell::new(None) };
    /// The task whose turn it is.
    static RUNNING: Cell<Option<NonNull<Yielder<(), ()>>>> = const { Cell::new(None) };
}

/// # Safety
/// `time` is valid for writes.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> libc::c_int {
    let Some(now) = VIRTUAL_TIME.get() else {
        // SAFETY: the caller's promise.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as libc::c_int;
    };
    // SAFETY: the caller's promise.
    unsafe { time.write(libc::timespec { tv_sec: now.as_secs() as i64, tv_nsec: now.subsec_nanos().into() }) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn sched_yield() -> libc::c_int {
    let Some(yielder) = RUNNING.take() else {
        // SAFETY: the call has no arguments.
        return unsafe { libc::syscall(libc::SYS_sched_yield) } as libc::c_int;
    };
    // SAFETY: `RUNNING` is set only while its task runs, and the yielder lives as long as the task.
    unsafe { yielder.as_ref() }.suspend(());
    RUNNING.set(Some(yielder));
    0
}

/// While it lives, this thread's clock moves only when it is told to.
pub struct VirtualClock(());

impl VirtualClock {
    pub fn start() -> Self {
        VIRTUAL_TIME.set(Some(Duration::from_secs(1)));
        Self(())
    }

    pub fn advance(&self, time: Duration) {
        VIRTUAL_TIME.set(VIRTUAL_TIME.get().map(|now| now + time));
    }
}

impl Drop for VirtualClock {
    fn drop(&mut self) {
        VIRTUAL_TIME.set(None);
        RUNNING.set(None);
    }
}

/// Lets the other tasks run for `time`, as if this one were computing.
pub fn compute_for(time: Duration) {
    let end = Instant::now() + time;
    while Instant::now() < end {
        std::thread::yield_now();
    }
}

/// Code with a stack of its own. Dropping an unfinished task runs none of its destructors, as when a process is killed.
pub struct Task(ManuallyDrop<Coroutine<(), (), ()>>);

impl Task {
    pub fn new(body: Box<dyn FnOnce()>) -> Self {
        Self(ManuallyDrop::new(Coroutine::new(|yielder, ()| {
            RUNNING.set(Some(NonNull::from(yielder)));
            body();
            RUNNING.set(None);
        })))
    }

    /// Runs the task until it yields, and returns whether it has finished.
    pub fn take_turn(&mut self) -> bool {
        self.0.resume(()) == CoroutineResult::Return(())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        if self.0.done() {
            // SAFETY: nothing uses the coroutine after this.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}
