//! The deadline that all blocking calls share, and what becomes of an operation that misses it.

use std::fmt::Display;
use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use crate::index::RequestIx;
use crate::message::{Selector, Status};
use crate::requests::{Poster, State};
use crate::unwind::without_unwinding;

/// Restores the outer deadline on every way out of `with_timeout`.
struct Restore<'a> {
    worker: &'a mut Worker,
    outer_deadline: Option<Instant>,
}

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        self.worker.deadline = self.outer_deadline;
    }
}

impl Worker {
    /// Runs `body` with a deadline, which is `timeout` from now. Any blocking call in it that has not finished by then
    /// fails with [`TimedOut`](ErrorKind::TimedOut). The connection stays open, and other operations go on.
    ///
    /// | the call that times out | what becomes of its operation |
    /// |---|---|
    /// | [`recv`](Self::recv), [`recv_vec`](Self::recv_vec) | The message is left for the next receive, even if it had begun to arrive. |
    /// | [`send`](Self::send) | The message is [withdrawn](Self::withdraw). |
    /// | [`put`](Self::put), [`get`](Self::get), [`fetch_atomic`](Self::fetch_atomic) | It is given up. [`Error::is_outcome_unknown`] says whether it may have changed the target. |
    /// | [`Scope::wait`](crate::Scope::wait), the end of a [`scope`](Self::scope) | It is given up. A receive that had matched loses its message. |
    /// | [`wait`](Self::wait), [`flush`](Self::flush), [`Endpoint::connect`](crate::Endpoint::connect) | It goes on, and can be waited for again. |
    ///
    /// Calls that take a timeout as a parameter, such as [`wait_any`](Self::wait_any), use that alone: pass them
    /// [`time_left`](Self::time_left). If calls of `with_timeout` are nested, the earlier deadline holds. A call that
    /// need not wait succeeds even after the deadline. A call whose buffer an RDMA device or a direct copy is using
    /// returns when that transfer has stopped.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use weftline::{ErrorKind, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// let mut buffer = [0; 64];
    /// let outcome = worker.with_timeout(Duration::from_millis(10), |worker| worker.recv(Tag(7), &mut buffer));
    /// assert_eq!(outcome.unwrap_err().kind(), ErrorKind::TimedOut);
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias("deadline", "set_timeout", "recv_timeout", "send_timeout"))]
    pub fn with_timeout<T>(&mut self, timeout: Duration, body: impl FnOnce(&mut Self) -> T) -> T {
        let outer_deadline = self.deadline;
        self.deadline = Instant::now().checked_add(timeout).into_iter().chain(outer_deadline).min();
        let restore = Restore { worker: self, outer_deadline };
        body(restore.worker)
    }

    /// The time until the deadline of [`with_timeout`](Self::with_timeout), or `None` if there is no deadline.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// `limit`, or the time until the deadline if that is shorter.
    pub(super) fn time_left_within(&self, limit: Duration) -> Duration {
        self.time_left().map_or(limit, |left| left.min(limit))
    }

    /// Waits for an operation of a blocking call or a scope, and takes its result.
    #[inline(always)]
    pub(super) fn finish(&mut self, request: RequestIx) -> Result<Status> {
        without_unwinding(
            #[inline(always)]
            || {
                if !self.wait_for_until_deadline(request) {
                    self.give_up(request);
                }
            },
        );
        self.engine.requests_mut().take_result(request)
    }

    /// As `finish`, for a blocking receive.
    #[inline(always)]
    pub(super) fn finish_receive(&mut self, receive: RequestIx, selector: &Selector) -> Result<Status> {
        let finished = without_unwinding(
            #[inline(always)]
            || if self.wait_for_until_deadline(receive) { receive } else { self.interrupt(receive, selector) },
        );
        self.engine.requests_mut().take_result(finished)
    }

    /// Ends a receive at its deadline, and returns the finished request that has its result.
    #[cold]
    #[inline(never)]
    fn interrupt(&mut self, receive: RequestIx, selector: &Selector) -> RequestIx {
        // A transport's read needs nothing of the sender, and stopping it would lose the message.
        let is_back = |worker: &mut Self, _| worker.engine.requests()[receive].state() != State::WithTransport;
        self.wait_until(None, Duration::MAX, is_back);
        let status = self.engine.requests()[receive].status();
        if !self.engine.interrupt(receive, selector.0.space()) {
            self.give_up(receive);
            return receive;
        }
        let sender = &self.engine.peers()[status.peer.index];
        let error = timed_out(format_args!("the rest of a message from {sender}; the next receive can take it"));
        self.engine.requests_mut().add_finished(Poster::CALLER, status, Some(error), None).index()
    }

    /// Ends an operation at its deadline, and waits until its buffer is free.
    #[cold]
    #[inline(never)]
    fn give_up(&mut self, request: RequestIx) {
        let record = &self.engine.requests()[request];
        let peer = || &self.engine.peers()[record.peer()];
        let error = match record.state() {
            State::Finished => return,
            State::Posted => timed_out("a message"),
            _ if record.rma().is_some() => timed_out(format_args!("a one-sided operation on the memory of {}", peer())),
            _ if record.is_send() => timed_out(format_args!("{} to take a message", peer())),
            _ => timed_out(format_args!("the rest of a message from {}, which is lost", peer())).with_unknown_outcome(),
        };
        self.engine.withdraw(request, error);
        self.wait_for(request, None);
    }
}

#[cold]
pub(super) fn timed_out(awaited: impl Display) -> Error {
    Error::new(ErrorKind::TimedOut, format!("timed out while waiting for {awaited}"))
}
