//! One operation of a shared worker, to wait for, await or drop.

use std::future::Future;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use weftline_core::Result;

use super::SharedWorker;
use super::lock::{Abandoned, Interest};
use crate::completion::Completion;
use crate::requests::RequestId;

const AWAITED_BEFORE: &str = "the operation was awaited to its end before";

/// An operation of a [`SharedWorker`]. Await it or [`wait`](Self::wait) for it to get its [`Completion`].
///
/// Dropping it is safe. A send or a one-sided operation goes on. A receive that has not matched is cancelled. If it has
/// matched, its message goes to the next receive that fits, once the message is whole. A message that went to an
/// [`Unpack`](crate::Unpack) callback cannot be given back.
#[must_use = "its completion holds the result and the buffer"]
pub struct Operation {
    worker: SharedWorker,
    /// `None` once the completion is taken.
    id: Option<RequestId>,
    is_receive: bool,
}

impl Operation {
    pub(super) fn new(worker: SharedWorker, id: RequestId, is_receive: bool) -> Self {
        Self { worker, id: Some(id), is_receive }
    }

    /// Blocks this thread, and makes progress, until the operation has finished.
    pub fn wait(mut self) -> Completion {
        self.wait_until(None).expect("a wait without a deadline ends with a completion")
    }

    /// As [`wait`](Self::wait), for at most `timeout`. After that it gives back the operation, which goes on. Wait for
    /// it again, [withdraw](Self::withdraw) it, or drop it.
    pub fn wait_timeout(mut self, timeout: Duration) -> Result<Completion, Self> {
        self.wait_until(Instant::now().checked_add(timeout)).ok_or(self)
    }

    fn wait_until(&mut self, deadline: Option<Instant>) -> Option<Completion> {
        let (id, mut locked) = (self.id.expect(AWAITED_BEFORE), self.worker.0.lock());
        let completion = match locked.try_take(id) {
            Some(completion) => {
                locked.count_ready_wait();
                completion
            }
            None => self.worker.wait_for_request(locked, id, deadline)?,
        };
        self.id = None;
        Some(completion)
    }

    /// As [`Worker::withdraw`](crate::Worker::withdraw). The send's completion, with its buffer, is then ready.
    pub fn withdraw(&self) -> bool {
        self.id.is_some_and(|id| self.worker.with(|worker| worker.withdraw_send(id.index())))
    }
}

impl Future for Operation {
    type Output = Completion;

    fn poll(self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Completion> {
        let this = self.get_mut();
        let id = this.id.expect(AWAITED_BEFORE);
        let mut locked = this.worker.0.lock();
        let Some(completion) = locked.try_take(id) else {
            locked.set_interest(id, Interest::Task(context.waker().clone()));
            return Poll::Pending;
        };
        this.id = None;
        // A task that never has to wait may keep the driver from running.
        locked.count_ready_wait();
        Poll::Ready(completion)
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.worker.0.abandon(Abandoned { id, is_receive: self.is_receive });
        }
    }
}

impl std::fmt::Debug for Operation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Operation").finish_non_exhaustive()
    }
}

/// An [`Operation`] that gives a `Result<T>` in place of its completion, from [`SharedWorker::recv_vec`] or
/// [`SharedWorker::fetch_atomic`].
#[derive(Debug)]
#[must_use = "it gives the operation's result"]
pub struct TypedOperation<T> {
    pub(super) operation: Operation,
    pub(super) result_of: fn(Completion) -> Result<T>,
}

impl<T> TypedOperation<T> {
    /// As [`Operation::wait`].
    pub fn wait(self) -> Result<T> {
        (self.result_of)(self.operation.wait())
    }

    /// As [`Operation::wait_timeout`].
    pub fn wait_timeout(self, timeout: Duration) -> Result<Result<T>, Self> {
        let Self { operation, result_of } = self;
        operation.wait_timeout(timeout).map(result_of).map_err(|operation| Self { operation, result_of })
    }
}

impl<T> Future for TypedOperation<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.operation).poll(context).map(self.result_of)
    }
}
