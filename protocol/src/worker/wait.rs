//! Blocking: poll, then poll while yielding the core, then sleep until a port or a waker calls.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use weftline_core::poller::Poller;
use weftline_core::{Error, Result};

use super::Worker;
use crate::index::RequestIx;
use crate::service::Listener;

/// Polls between looks at the clock. A poll may be a system call.
const POLLS_PER_LOOK: u32 = 32;
/// The same, while other threads want this core.
const POLLS_PER_LOOK_IF_CROWDED: u32 = 2;
/// One wait in this many polls every port even if the last peer keeps talking.
const WAITS_PER_FULL_POLL: u8 = 16;
/// The least and the most time to keep the core before yielding it.
const SHORTEST_YIELD_INTERVAL: Duration = Duration::from_micros(1);
const LONGEST_YIELD_INTERVAL: Duration = Duration::from_micros(64);
/// A yield that takes this long may have let another thread run, or the system call may be that slow here.
const SLOW_YIELD: Duration = Duration::from_micros(5);
/// The sleep while something is awaited that no descriptor reports.
pub(super) const NAP: Duration = Duration::from_millis(1);

/// Any event loop can take this as a timeout.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

thread_local! {
    /// How long this thread keeps its core. It doubles with each yield that no other thread uses, since a yield delays
    /// a reply that comes meanwhile.
    static YIELD_INTERVAL: Cell<Duration> = const { Cell::new(SHORTEST_YIELD_INTERVAL) };
    static PREEMPTIONS: Cell<libc::c_long> = const { Cell::new(0) };
}

/// Whether another thread has had this one's core since the last call.
fn was_preempted() -> bool {
    // SAFETY: the structure holds numbers, which the call fills in.
    let count = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    };
    PREEMPTIONS.replace(count) != count
}

/// Returns when the thread has the core back.
fn yield_core(now: Instant) -> Instant {
    std::thread::yield_now();
    let back = Instant::now();
    let taken = back - now >= SLOW_YIELD && was_preempted();
    YIELD_INTERVAL.set(if taken {
        SHORTEST_YIELD_INTERVAL
    } else {
        LONGEST_YIELD_INTERVAL.min(2 * YIELD_INTERVAL.get())
    });
    back
}

/// Lets another thread end a worker's [`wait_for_activity`](Worker::wait_for_activity), or a sleep on its
/// [`descriptor`](Worker::descriptor).
#[derive(Clone, Debug)]
pub struct Waker(Arc<WakeEvent>);

#[derive(Debug)]
struct WakeEvent {
    is_set: AtomicBool,
    event: OwnedFd,
}

impl Waker {
    pub(super) fn new() -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::system("create an event descriptor", cause))?;
        Ok(Self(Arc::new(WakeEvent { is_set: AtomicBool::new(false), event })))
    }

    /// Ends the current wait, or else the next one. Several wakes may end one wait.
    pub fn wake(&self) {
        // Pairs with the swap in `take`, so that the woken thread sees what was done before this call.
        if !self.0.is_set.swap(true, Ordering::AcqRel) {
            // It fails only when the counter is full, and the descriptor is then readable anyway.
            let _ = rustix::io::write(&self.0.event, &1u64.to_ne_bytes());
        }
    }

    #[inline]
    fn take(&self) -> bool {
        self.0.is_set.load(Ordering::Relaxed) && self.0.is_set.swap(false, Ordering::AcqRel)
    }

    /// Makes the descriptor quiet. The flag keeps the wake, so check that afterwards.
    fn silence(&self) {
        // It fails only when the descriptor is quiet already.
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
    }
}

/// One descriptor that stands for all of a worker's and for a waker, to sleep on while the worker is not borrowed.
pub(super) struct WaitSet {
    set: Poller,
    pub waker: Waker,
}

impl WaitSet {
    pub fn new(worker: &mut Worker, waker: Waker) -> Result<Self> {
        let set = Poller::new()?;
        worker.descriptors().chain([waker.0.event.as_fd()]).try_for_each(|fd| set.add(fd, 0, false))?;
        worker.has_wait_sets = true;
        Ok(Self { set, waker })
    }

    /// Prepares for a sleep, and says for how long it may last.
    pub fn arm(&self, worker: &mut Worker) -> Duration {
        self.waker.silence();
        let limit = worker.arm_ports(Instant::now());
        if self.waker.take() { Duration::ZERO } else { limit.min(LONGEST_SLEEP) }
    }

    pub fn sleep(&self, limit: Duration) {
        poll(&mut [PollFd::new(&self.set, PollFlags::IN)], limit);
    }
}

impl AsFd for WaitSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

fn poll(set: &mut [PollFd<'_>], limit: Duration) {
    if limit.is_zero() {
        return std::thread::yield_now();
    }
    // An interrupted sleep is only a short one.
    let _ = rustix::event::poll(set, Timespec::try_from(limit).ok().as_ref());
}

impl Worker {
    /// A descriptor for your own event loop. It becomes readable when an [armed](Self::arm) worker has something to do.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>> {
        let wait_set = match self.wait_set.take() {
            Some(wait_set) => wait_set,
            None => WaitSet::new(self, self.waker())?,
        };
        Ok(WaitSet::as_fd(self.wait_set.insert(wait_set)))
    }

    /// Prepares for a sleep on the [`descriptor`](Self::descriptor), and returns the longest that the sleep may last.
    /// That is zero if there is work now. Call it last before each sleep, and call [`progress`](Self::progress) first
    /// after the sleep.
    pub fn arm(&mut self) -> Result<Duration> {
        self.descriptor()?;
        let busy = self.progress() || self.engine.requests_mut().has_completion();
        let wait_set = self.wait_set.take();
        let limit = wait_set.as_ref().filter(|_| !busy).map_or(Duration::ZERO, |wait_set| wait_set.arm(self));
        self.wait_set = wait_set;
        Ok(limit)
    }

    fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.engine.descriptors().chain(self.listener.iter().map(Listener::as_fd))
    }

    /// Returns for how long the worker may sleep. The next progress is a thorough one.
    fn arm_ports(&mut self, now: Instant) -> Duration {
        self.tick = 0;
        let listener = self.listener.as_ref().map_or(Duration::MAX, Listener::next_timeout);
        self.engine.arm(now, NAP).min(listener)
    }

    /// A handle with which other threads end this worker's waits.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Makes progress until a completion is ready, anything arrives, a [`Waker`] wakes the worker, or `timeout` passes.
    /// It polls for `WEFTLINE_SPIN` and then sleeps. It returns false only if the timeout has passed.
    #[inline(always)]
    pub fn wait_for_activity(&mut self, timeout: Option<Duration>) -> bool {
        self.wait_until(timeout, Duration::MAX, |worker, moved| {
            moved || worker.engine.requests_mut().has_completion() || worker.waker.take()
        })
    }

    /// Waits for an operation that has not been taken. Returns whether it finished in time.
    #[inline(always)]
    pub(super) fn wait_for(&mut self, request: RequestIx, timeout: Option<Duration>) -> bool {
        self.wait_until(timeout, Duration::MAX, move |worker, _| worker.engine.requests().is_finished(request))
    }

    /// As `wait_for`, until the worker's deadline.
    #[inline(always)]
    pub(super) fn wait_for_until_deadline(&mut self, request: RequestIx) -> bool {
        self.wait_until_deadline(move |worker, _| worker.engine.requests().is_finished(request))
    }

    /// As `wait_until`, until the worker's deadline.
    #[inline(always)]
    pub(super) fn wait_until_deadline(&mut self, mut done: impl FnMut(&mut Self, bool) -> bool) -> bool {
        if self.wait_briefly(true, &mut done) {
            return true;
        }
        // Two calls, so that the compiler makes a loop without the arithmetic of timeouts for the common case.
        match self.deadline {
            None => self.keep_waiting(None, Duration::MAX, done),
            Some(_) => self.keep_waiting_until_deadline(done),
        }
    }

    #[cold]
    #[inline(never)]
    fn keep_waiting_until_deadline(&mut self, mut done: impl FnMut(&mut Self, bool) -> bool) -> bool {
        self.keep_waiting(self.time_left(), Duration::MAX, &mut done)
    }

    /// Waits for something that only asking the kernel reveals.
    pub(super) fn wait_for_kernel(&mut self, timeout: Duration, mut done: impl FnMut(&mut Self) -> bool) -> bool {
        self.wait_until(Some(timeout), NAP, |worker, _| done(worker))
    }

    /// Makes progress until `done`, which is told whether the last poll moved anything, or until the timeout.
    #[inline(always)]
    pub(super) fn wait_until(
        &mut self,
        timeout: Option<Duration>,
        longest_sleep: Duration,
        mut done: impl FnMut(&mut Self, bool) -> bool,
    ) -> bool {
        self.wait_briefly(timeout != Some(Duration::ZERO), &mut done) || self.keep_waiting(timeout, longest_sleep, done)
    }

    /// The start of a wait, which needs no clock. Returns whether `done`.
    #[inline(always)]
    fn wait_briefly(&mut self, may_spin: bool, done: &mut impl FnMut(&mut Self, bool) -> bool) -> bool {
        if done(self, false) {
            self.count_spin();
            return true;
        }
        if may_spin {
            self.waits = (self.waits + 1) % WAITS_PER_FULL_POLL;
            // An answer takes longer than a poll, which therefore comes first.
            let moved = (self.waits == 0 && self.progress_out_of_line()) || self.engine.watch_last_sender();
            if moved && done(self, true) {
                return true;
            }
        }
        false
    }

    #[inline(never)]
    fn progress_out_of_line(&mut self) -> bool {
        self.progress()
    }

    #[inline(never)]
    fn keep_waiting(
        &mut self,
        timeout: Option<Duration>,
        longest_sleep: Duration,
        mut done: impl FnMut(&mut Self, bool) -> bool,
    ) -> bool {
        let (mut polls, mut began, mut idle_since, mut yielded) = (0, None, None, None);
        loop {
            // The clock is left alone between looks, which keeps it out of the way of a quick reply.
            let mut moved = if polls == 0 { self.progress() } else { self.poll() };
            polls += 1;
            if done(self, moved) {
                return true;
            }
            if moved {
                idle_since = None;
            } else {
                std::hint::spin_loop();
            }
            let crowded = YIELD_INTERVAL.get() == SHORTEST_YIELD_INTERVAL;
            let polls_per_look = if crowded { POLLS_PER_LOOK_IF_CROWDED } else { POLLS_PER_LOOK };
            if polls >= polls_per_look || timeout == Some(Duration::ZERO) {
                let now = Instant::now();
                polls = 0;
                let left = timeout.unwrap_or(Duration::MAX).saturating_sub(now - *began.get_or_insert(now));
                if left.is_zero() {
                    return false;
                }
                let idle = now - *idle_since.get_or_insert(now);
                if idle >= self.context().0.spin {
                    moved = self.sleep(now, left.min(longest_sleep));
                    if done(self, moved) {
                        return true;
                    }
                    idle_since = idle_since.filter(|_| !moved);
                } else if !moved && (crowded || yielded.map_or(idle, |at| idle.min(now - at)) >= YIELD_INTERVAL.get()) {
                    yielded = Some(yield_core(now));
                }
            }
        }
    }

    /// Sleeps for at most `limit`, and then makes progress. Returns whether that moved anything.
    #[cold]
    fn sleep(&mut self, now: Instant, limit: Duration) -> bool {
        let limit = limit.min(self.arm_ports(now));
        let descriptors = self.descriptors().chain([self.waker.0.event.as_fd()]);
        let mut set: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        poll(&mut set, limit);
        if set.last().is_some_and(|waker| !waker.revents().is_empty()) {
            self.waker.silence();
        }
        self.progress()
    }
}
