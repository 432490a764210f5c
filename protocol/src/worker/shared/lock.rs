//! The lock of a shared worker, and the wake-ups that follow each unlock, also one by a panic.
//!
//! A finished operation wakes its own thread or task. The leader and the driver sleep on armed ports, so whoever posts
//! or polls meanwhile wakes them to arm again.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task;
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;
use crossbeam_utils::sync::Unparker;
use parking_lot::{Mutex, MutexGuard};
use weftline_core::Result;

use super::requests::slot_of;
use super::waiters::{Ticket, Waiters};
use super::watchers::{Readers, Watchers};
use crate::completion::Completion;
use crate::requests::RequestId;
use crate::unwind::contain;
use crate::worker::Worker;
use crate::worker::wait::{WaitSet, Waker};

/// Of the waits whose operation has finished already, one in this many makes progress, so that other peers are served.
const READY_WAITS_PER_PROGRESS: u32 = 64;
const NO_THREAD: usize = 0;

/// A number that no other running thread has.
#[inline]
fn this_thread() -> usize {
    thread_local!(static BYTE: u8 = const { 0 });
    BYTE.with(|byte| std::ptr::from_ref(byte).addr())
}

pub struct Inner {
    shared: Mutex<Shared>,
    /// The thread that holds the lock. A thread only compares it with itself, so no ordering is needed.
    holder: AtomicUsize,
    /// Operations that were dropped by code which ran under the lock.
    dropped: SegQueue<Abandoned>,
    pub(super) leader_bed: WaitSet,
    pub(super) driver_bed: WaitSet,
}

pub struct Shared {
    pub worker: Worker,
    pub waiters: Waiters,
    pub watchers: Watchers,
    pub readers: Readers,
    /// Counts the receives, so that messages which are put back keep their order.
    receives: u64,
    /// By the slot of each unfinished request.
    interests: Vec<Interest>,
    ready_waits: u32,
    /// Whether each sleeps on armed ports, and has yet to be woken.
    leader_asleep: bool,
    driver_asleep: bool,
}

impl Shared {
    /// The number of a new receive.
    pub fn count_receive(&mut self) -> u64 {
        self.receives += 1;
        self.receives
    }
}

/// Who is told when a request finishes.
#[derive(Default)]
pub enum Interest {
    #[default]
    Nobody,
    Task(task::Waker),
    Thread(Ticket),
    /// Its `Operation` is gone. A receive's message is put back.
    Dropped {
        is_receive: bool,
    },
}

/// The request of an `Operation` that has been dropped.
pub struct Abandoned {
    pub id: RequestId,
    pub is_receive: bool,
}

impl Inner {
    pub fn new(mut worker: Worker) -> Result<Self> {
        let leader_bed = WaitSet::new(&mut worker, Waker::new()?)?;
        let driver_bed = WaitSet::new(&mut worker, Waker::new()?)?;
        let shared = Mutex::new(Shared {
            worker,
            waiters: Waiters::default(),
            watchers: Watchers::default(),
            readers: Readers::default(),
            receives: 0,
            interests: Vec::new(),
            ready_waits: 0,
            leader_asleep: false,
            driver_asleep: false,
        });
        Ok(Self { shared, holder: AtomicUsize::new(NO_THREAD), dropped: SegQueue::new(), leader_bed, driver_bed })
    }

    pub fn is_held_by_this_thread(&self) -> bool {
        self.holder.load(Ordering::Relaxed) == this_thread()
    }

    /// Panics if this thread holds the lock already.
    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        let shared = self.shared.try_lock().unwrap_or_else(|| self.wait_for_lock());
        self.holder.store(this_thread(), Ordering::Relaxed);
        Locked { inner: self, shared, changed: false, wakeups: Wakeups::default() }
    }

    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, Shared> {
        assert!(
            !self.is_held_by_this_thread(),
            "a SharedWorker was called from its own handler, callback, buffer's Drop, `with` or `wait_until`, which \
             would deadlock: use the message's `reply` or the `&mut Worker` that is given there, or call afterwards"
        );
        self.shared.lock()
    }

    /// Gives up a request, at once or, if this thread holds the lock, when it unlocks.
    pub fn abandon(&self, request: Abandoned) {
        if self.is_held_by_this_thread() { self.dropped.push(request) } else { self.lock().abandon(request) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // A driver that does not keep the worker alive may be asleep, and ends when it wakes.
        self.driver_bed.waker.wake();
    }
}

/// Wakes these when it is dropped.
#[derive(Default)]
struct Wakeups<'a> {
    leader: Option<&'a WaitSet>,
    driver: Option<&'a WaitSet>,
    threads: Vec<Unparker>,
    tasks: Vec<task::Waker>,
}

impl Drop for Wakeups<'_> {
    #[inline]
    fn drop(&mut self) {
        self.leader.into_iter().chain(self.driver).for_each(|wait_set| wait_set.waker.wake());
        self.threads.iter().for_each(Unparker::unpark);
        if !self.tasks.is_empty() {
            self.tasks.drain(..).for_each(task::Waker::wake);
        }
    }
}

/// The held lock.
pub struct Locked<'a> {
    inner: &'a Inner,
    shared: MutexGuard<'a, Shared>,
    changed: bool,
    /// It is dropped after `shared`, so that those who wake find the lock free.
    wakeups: Wakeups<'a>,
}

impl Locked<'_> {
    /// Says that something has happened to the worker. The unlock wakes all who do not wait for one particular thing.
    #[inline]
    pub fn changed(&mut self) {
        self.changed = true;
    }

    #[inline]
    fn announce_change(&mut self) {
        if std::mem::take(&mut self.changed) {
            self.wake_sleepers();
            self.wake_watchers();
            self.shared.waiters.worker_changed(&mut self.wakeups.threads);
        }
    }

    /// Wakes the leader and the driver, so that they arm the ports again.
    #[inline]
    pub fn wake_sleepers(&mut self) {
        self.wake_leader();
        self.wake_driver();
    }

    #[inline]
    pub fn wake_watchers(&mut self) {
        self.shared.watchers.wake_all(&mut self.wakeups.tasks);
    }

    #[inline]
    pub fn wake_leader(&mut self) {
        if std::mem::take(&mut self.shared.leader_asleep) {
            self.wakeups.leader = Some(&self.inner.leader_bed);
        }
    }

    #[inline]
    pub fn wake_driver(&mut self) {
        if std::mem::take(&mut self.shared.driver_asleep) {
            self.wakeups.driver = Some(&self.inner.driver_bed);
        }
    }

    /// Arms the ports for the leader's sleep, and says for how long that may last.
    pub fn arm_for_leader(&mut self) -> Duration {
        // The leader has seen the changes so far, and must not be woken for them.
        self.announce_change();
        self.shared.leader_asleep = true;
        self.inner.leader_bed.arm(&mut self.shared.worker)
    }

    /// Ends the leader's sleep. Returns true if a port or a timer ended it, and false if another thread did.
    pub fn leader_woke(&mut self) -> bool {
        std::mem::take(&mut self.shared.leader_asleep)
    }

    /// Arms the ports for the driver's sleep, and says for how long that may last.
    pub fn arm_for_driver(&mut self) -> Duration {
        self.shared.driver_asleep = true;
        let limit = self.inner.driver_bed.arm(&mut self.shared.worker);
        self.shared.watchers.alarm().map_or(limit, |alarm| limit.min(alarm.saturating_duration_since(Instant::now())))
    }

    /// Ends the driver's sleep.
    pub fn driver_woke(&mut self) {
        self.shared.driver_asleep = false;
    }

    /// Makes progress, unless the leader sleeps on the ports and will do so. Returns whether anything moved.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let moved = !self.shared.leader_asleep && self.shared.worker.progress();
        self.changed |= moved;
        moved
    }

    /// Ends a blocking call, and leaves another thread or the driver to make progress.
    pub fn leave(&mut self, ticket: Ticket) {
        self.wakeups.threads.extend(self.shared.waiters.leave(ticket));
        self.wake_driver();
    }

    /// Says whom to tell when this unfinished request finishes.
    pub fn set_interest(&mut self, id: RequestId, interest: Interest) {
        let interests = &mut self.shared.interests;
        if slot_of(id) >= interests.len() {
            interests.resize_with(slot_of(id) + 1, Interest::default);
        }
        interests[slot_of(id)] = interest;
    }

    #[inline]
    fn take_interest(&mut self, id: RequestId) -> Interest {
        self.shared.interests.get_mut(slot_of(id)).map(std::mem::take).unwrap_or_default()
    }

    /// Takes a request's completion, if it has finished.
    #[inline]
    pub fn try_take(&mut self, id: RequestId) -> Option<Completion> {
        if !self.shared.worker.is_finished_shared(id) {
            return None;
        }
        self.take_interest(id);
        Some(self.shared.worker.take_shared(id))
    }

    /// Counts a wait that had nothing to wait for, and makes progress in its place now and then.
    #[inline]
    pub fn count_ready_wait(&mut self) {
        self.shared.ready_waits = (self.shared.ready_waits + 1) % READY_WAITS_PER_PROGRESS;
        if self.shared.ready_waits == 0 {
            self.progress();
            self.wake_driver();
        }
    }

    fn abandon(&mut self, Abandoned { id, is_receive }: Abandoned) {
        if is_receive {
            self.shared.worker.cancel_shared(id);
            self.changed();
        }
        if self.shared.worker.is_finished_shared(id) {
            self.take_interest(id);
            self.discard(id, is_receive);
        } else {
            self.set_interest(id, Interest::Dropped { is_receive });
        }
    }

    /// Frees a finished request whose `Operation` is gone.
    fn discard(&mut self, id: RequestId, is_receive: bool) {
        if is_receive {
            self.shared.worker.put_back_shared(id);
        } else {
            // Nobody is left to tell of a panic in the buffer's `Drop`, which the panic hook has reported.
            let completion = self.shared.worker.take_shared(id);
            let _ = contain(|| drop(completion));
        }
    }

    fn report_finished(&mut self, id: RequestId) {
        self.changed();
        match self.take_interest(id) {
            Interest::Nobody => {}
            Interest::Task(waker) => self.wakeups.tasks.push(waker),
            Interest::Thread(ticket) => self.wakeups.threads.extend(self.shared.waiters.operation_finished(ticket)),
            Interest::Dropped { is_receive } => self.discard(id, is_receive),
        }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // Each step may cause more of either kind.
        loop {
            if let Some(id) = self.shared.worker.next_finished_shared() {
                self.report_finished(id);
            } else if !self.inner.dropped.is_empty()
                && let Some(request) = self.inner.dropped.pop()
            {
                self.abandon(request);
            } else {
                break;
            }
        }
        let Shared { worker, readers, .. } = &mut *self.shared;
        readers.wake_ready(worker, &mut self.wakeups.tasks);
        self.announce_change();
        self.inner.holder.store(NO_THREAD, Ordering::Relaxed);
    }
}

impl Deref for Locked<'_> {
    type Target = Shared;

    #[inline]
    fn deref(&self) -> &Shared {
        &self.shared
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Shared {
        &mut self.shared
    }
}
