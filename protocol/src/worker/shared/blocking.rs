//! A thread's wait on a shared worker. It polls until nothing has moved for `WEFTLINE_SPIN`. Then it sleeps on the
//! ports if it is the leader, and parks if it is not.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use crossbeam_utils::sync::Parker;

use super::SharedWorker;
use super::lock::{Interest, Locked};
use crate::completion::Completion;
use crate::requests::RequestId;
use crate::worker::Worker;

impl SharedWorker {
    /// Blocks this thread, and makes progress, until `done` returns a value. `done` is called with the worker locked,
    /// whenever anything has happened to the worker. It [panics](Self#panics) if `done` uses this `SharedWorker`.
    pub fn wait_until<T>(&self, done: impl FnMut(&mut Worker) -> Option<T>) -> T {
        self.wait_until_timeout(Duration::MAX, done).expect("a wait without a deadline ends with a value")
    }

    /// As [`wait_until`](Self::wait_until), but gives `None` once `timeout` has passed.
    pub fn wait_until_timeout<T>(
        &self,
        timeout: Duration,
        mut done: impl FnMut(&mut Worker) -> Option<T>,
    ) -> Option<T> {
        let outcome = self.block(self.0.lock(), None, Instant::now().checked_add(timeout), |locked| {
            // `done` may post or poll, after which the ports must be armed again.
            locked.wake_sleepers();
            let moved = locked.progress();
            // A panic is carried out of the loop like a value, so that another thread takes over as the leader.
            let (outcome, moved_in_done) =
                locked.worker.noting_progress(|worker| catch_unwind(AssertUnwindSafe(|| done(worker))).transpose());
            if outcome.is_some() || moved_in_done {
                locked.changed();
            }
            (outcome, moved || moved_in_done)
        });
        outcome.map(|outcome| outcome.unwrap_or_else(|panic| resume_unwind(panic)))
    }

    pub(super) fn wait_for_request<'a>(
        &'a self,
        locked: Locked<'a>,
        id: RequestId,
        deadline: Option<Instant>,
    ) -> Option<Completion> {
        self.block(locked, Some(id), deadline, |locked| {
            let moved = !locked.worker.is_finished_shared(id) && locked.progress();
            (locked.try_take(id), moved)
        })
    }

    /// Calls `poll` until it gives a value or the deadline passes. `poll` also says whether anything moved. Once parked, the thread is woken
    /// when `request` finishes or, if there is none, by any change.
    fn block<'a, T>(
        &'a self,
        mut locked: Locked<'a>,
        request: Option<RequestId>,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&mut Locked<'_>) -> (Option<T>, bool),
    ) -> Option<T> {
        let ticket = locked.waiters.enter();
        let mut idle_since = None;
        loop {
            let (value, moved) = poll(&mut locked);
            if value.is_some() {
                locked.leave(ticket);
                return value;
            }
            let now = Instant::now();
            let left = deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(now));
            if left.is_zero() {
                locked.leave(ticket);
                return None;
            }
            if moved {
                idle_since = Some(now);
                drop(locked);
            } else if now - *idle_since.get_or_insert(now) < locked.worker.spin_time() {
                drop(locked);
                std::thread::yield_now();
            } else if locked.waiters.try_lead(ticket) {
                let limit = locked.arm_for_leader().min(left);
                drop(locked);
                self.0.leader_bed.sleep(limit);
                locked = self.0.lock();
                if locked.leader_woke() {
                    // A timer may change the worker though nothing moves.
                    locked.changed();
                }
                continue;
            } else {
                let parker = Parker::new();
                let thread = parker.unparker().clone();
                if let Some(id) = request {
                    locked.set_interest(id, Interest::Thread(ticket));
                    locked.waiters.park_for_operation(ticket, thread);
                } else {
                    locked.waiters.park_for_change(ticket, thread);
                }
                drop(locked);
                if let Some(deadline) = deadline {
                    parker.park_deadline(deadline);
                    locked = self.0.lock();
                    locked.waiters.unpark(ticket);
                    continue;
                }
                parker.park();
            }
            locked = self.0.lock();
        }
    }
}
