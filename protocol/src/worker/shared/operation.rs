//! One operation of a shared worker, to wait for, await or drop.

use std::future::Future;
use std::pin::Pin;
use std::task::{self, Poll};

use super::SharedWorker;
use super::lock::{Abandoned, Interest};
use crate::completion::Completion;
use crate::requests::RequestId;

const AWAITED_BEFORE: &str = "the operation was awaited to its end before";

/// An operation of a [`SharedWorker`].
///
/// Dropping it is safe. A send or a one-sided operation goes on. A receive is cancelled, or if it has matched,
/// its message goes to the next receive that fits; one that was still arriving does so once it is whole.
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
        let mut locked = self.worker.0.lock();
        let id = self.id.take().expect(AWAITED_BEFORE);
        match locked.try_take(id) {
            Some(completion) => {
                locked.count_ready_wait();
                completion
            }
            None => self.worker.wait_for_request(locked, id),
        }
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
