//! The raw form, in which the caller keeps the buffer alive, and the queue of completions.

use std::time::Duration;

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use super::deadline::timed_out;
use crate::completion::Completion;
use crate::data::{Source, Target};
use crate::index::RequestIx;
use crate::message::{Pattern, PeerId, Selector, SendOptions, Status, Tag};
use crate::requests::{Begun, Owner, Posted, Poster, Received, Request};

impl Worker {
    /// Starts a send from a buffer that the caller keeps alive. `context` is a number of the caller's choice, which the
    /// completion carries. After an error, nothing was sent.
    ///
    /// # Safety
    /// What `data` describes stays valid and unchanged until the send is done, its completion is ready, or
    /// the worker has been dropped.
    #[inline(always)]
    pub unsafe fn post_send<'a, 'h>(
        &mut self,
        to: PeerId,
        options: impl Into<SendOptions<'h>>,
        data: impl Into<Source<'a>>,
        context: u64,
    ) -> Result<Posted<()>> {
        let poster = Poster::queue(context);
        self.engine.send(to, &options.into(), data.into().0, poster).map(Posted::without_value)
    }

    /// Starts a receive into a buffer that the caller keeps alive. `context` is a number of the caller's choice, which
    /// the completion carries. After an error, no message was taken.
    ///
    /// ```
    /// # use weftline::{Posted, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// # worker.send(peer, Tag(7), b"hello")?;
    /// let mut buffer = [0; 64];
    /// // SAFETY: `buffer` is left alone until the completion is here.
    /// let completion = match unsafe { worker.post_recv(Tag(7), &mut buffer, 0) }? {
    ///     Posted::Done(completion) => completion,
    ///     Posted::Pending(request) => worker.wait(request)?,
    /// };
    /// assert_eq!(&buffer[..completion.result()?.len], b"hello");
    /// # Ok::<_, weftline::Error>(())
    /// ```
    ///
    /// # Safety
    /// What `data` describes stays valid and otherwise untouched until the receive is done, its completion
    /// is ready, or the worker has been dropped. If a peer on this host may be stopped in the middle of a
    /// copy for longer than `WEFTLINE_LINGER`, dropping the worker is not enough.
    #[inline(always)]
    pub unsafe fn post_recv<'a>(
        &mut self,
        selector: impl Into<Selector>,
        data: impl Into<Target<'a>>,
        context: u64,
    ) -> Result<Posted<Completion>> {
        Ok(match self.receive(&selector.into(), data.into(), Poster::queue(context))? {
            Begun::Done(Received { status, error, .. }) => {
                Posted::Done(Completion { context, status, error, buffer: None })
            }
            Begun::Pending(id) => Posted::Pending(Request(id)),
        })
    }

    /// Takes the oldest completion that is ready. It makes no progress.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.engine.requests_mut().take_oldest()
    }

    /// Takes all the completions that are ready, oldest first. It makes no progress.
    #[doc(alias("MPI_Testsome", "ibv_poll_cq"))]
    pub fn completions(&mut self) -> impl Iterator<Item = Completion> {
        std::iter::from_fn(|| self.next_completion())
    }

    /// A fast path for MPI layers. It sends a tagged message at once, if the peer is reached through shared memory or
    /// direct mlx5, the message fits one cache line, and no earlier send is waiting. If it returns false, nothing was sent, so send the
    /// message as usual.
    #[inline(always)]
    pub fn send_if_short(&mut self, to: PeerId, tag: Tag, bytes: &[u8]) -> bool {
        self.engine.send_if_short(to, tag, bytes)
    }

    /// A fast path for MPI layers. It receives a short message if that is the next from the pattern's source, and no
    /// other message or receive is waiting. If the pattern names no source, it tries the peer from which the last
    /// message came. If `linger` is true, it spins for about a microsecond until a message arrives.
    ///
    /// It makes no progress, and takes no typed buffer. `None` says nothing about what has arrived, so post the receive
    /// then.
    #[inline(always)]
    #[doc(alias = "spin")]
    pub fn recv_if_next<'a>(&mut self, pattern: Pattern, data: impl Into<Target<'a>>, linger: bool) -> Option<Status> {
        let target = data.into();
        if target.element_size > 1 { None } else { self.engine.receive_if_next(&pattern, &target.data, linger) }
    }

    /// A fast path for MPI layers. It fills posted raw receives with the short messages that are next from the peer
    /// from which the last message came. Each completion goes to `complete` and not into the queue. It returns how many
    /// there were. If `linger` is true, it spins for about a microsecond until a message arrives.
    ///
    /// It serves no other peer or operation, so call [`progress`](Self::progress) whenever it returns 0, and now and
    /// then when it does not. A panic in `complete` aborts the process.
    #[inline(always)]
    pub fn take_arrivals(&mut self, linger: bool, complete: impl FnMut(Completion)) -> usize {
        self.engine.take_arrivals(linger, complete)
    }

    /// A fast path for MPI layers that keep a queue of receives themselves. It passes to `take` the short tagged
    /// messages that are next from the peer from which the last message came, up to `most`, until `take` returns false.
    /// Each message for which `take` returns true has been received.
    ///
    /// It returns how many were taken. `None` means that ordinary matching must go first, because a receive is posted,
    /// a message is waiting, or the next message is of another kind or was declined. Post the receives then, before any
    /// [`progress`](Self::progress). `linger`, progress and panics are as for [`take_arrivals`](Self::take_arrivals).
    #[inline(always)]
    pub fn offer_arrivals(&mut self, linger: bool, most: usize, take: impl FnMut(Tag, &[u8]) -> bool) -> Option<usize> {
        self.engine.offer_arrivals(linger, most, take)
    }

    /// Lists the raw and the owned operations whose completions have not been taken, in no order. Each comes with its
    /// request context.
    pub fn requests(&self) -> impl Iterator<Item = (Request, u64)> {
        self.engine.requests().of_queue().map(|(id, context)| (Request(id), context))
    }

    /// Makes progress until a completion is ready, and takes the oldest. It returns `None` once `timeout` has passed.
    #[inline(always)]
    pub fn wait_any(&mut self, timeout: Option<Duration>) -> Option<Completion> {
        self.wait_until(timeout, Duration::MAX, |worker, _| worker.engine.requests_mut().has_completion());
        self.next_completion()
    }

    /// Makes progress until `request` has finished, and takes its completion. The operation's own error is in the
    /// completion. This call fails only if the completion was taken before, or at the [deadline](Self::with_timeout).
    pub fn wait(&mut self, request: Request) -> Result<Completion> {
        self.check(request)?;
        if !self.wait_for_until_deadline(request.0.index()) {
            return Err(timed_out("a request, which goes on"));
        }
        Ok(self.engine.requests_mut().take_early(request.0.index()))
    }

    /// As [`wait`](Self::wait), but returns `None` once `timeout` has passed, and the operation then goes on. With a
    /// timeout of zero it polls once, as `MPI_Test` does.
    pub fn wait_timeout(&mut self, request: Request, timeout: Duration) -> Result<Option<Completion>> {
        self.check(request)?;
        Ok(self
            .wait_for(request.0.index(), Some(timeout))
            .then(|| self.engine.requests_mut().take_early(request.0.index())))
    }

    /// Cancels a receive that has not matched, or a send of which nothing has left. Returns whether it did. The
    /// completion then says [`Cancelled`](ErrorKind::Cancelled). Otherwise the operation runs to its end, unless it is
    /// a send and is [withdrawn](Self::withdraw).
    pub fn cancel(&mut self, request: Request) -> bool {
        self.check(request).is_ok() && self.engine.cancel(request.0.index())
    }

    /// Ends a send at once, however far it has come, and leaves the connection and all other operations as they are.
    /// It needs nothing of the receiver, and waits only for an RDMA device that is reading the buffer. Returns false if the request has finished already or is not a send.
    ///
    /// The completion is then ready, and says [`Cancelled`](ErrorKind::Cancelled). If nothing had left, no message
    /// arrives. Otherwise [`Error::is_outcome_unknown`] is true, and the receiver sees one of three things:
    ///
    /// - If no receive has matched the message when the receiver learns of the withdrawal, the message is dropped.
    /// - If a receive has matched or claimed it, that receive fails with `Cancelled`.
    /// - If all its bytes had left already, it is received whole.
    ///
    /// ```
    /// # use weftline::{ErrorKind, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let request = worker.send_owned(peer, Tag(7), vec![0; 1 << 24], 0);
    /// assert!(worker.withdraw(request));
    /// assert_eq!(worker.wait(request)?.result().unwrap_err().kind(), ErrorKind::Cancelled);
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias("MPI_Cancel", "abort_send"))]
    pub fn withdraw(&mut self, request: Request) -> bool {
        self.check(request).is_ok() && self.withdraw_send(request.0.index())
    }

    pub(super) fn withdraw_send(&mut self, request: RequestIx) -> bool {
        let is_unfinished_send = self.engine.requests()[request].is_send();
        if is_unfinished_send {
            self.engine.withdraw(request, Error::new(ErrorKind::Cancelled, "the send was withdrawn"));
        }
        is_unfinished_send
    }

    /// Gives up the completion of a send, a put or an atomic operation, which goes on. Its buffer is dropped when it has
    /// finished. A failed send is then reported by nothing but its peer's event, and a failed one-sided operation by
    /// the next [`flush`](Self::flush). A completion that is ready already is dropped, with any error in it.
    ///
    /// Returns false, and changes nothing, for an unfinished receive or flush.
    #[doc(alias("MPI_Request_free", "forget", "fire and forget"))]
    pub fn detach(&mut self, request: Request) -> bool {
        if self.check(request).is_err() {
            return false;
        }
        let (requests, index) = (self.engine.requests_mut(), request.0.index());
        if requests.is_finished(index) {
            drop(requests.take_early(index));
            return true;
        }
        requests.disown(index)
    }

    fn check(&mut self, request: Request) -> Result<()> {
        match self.engine.requests_mut().get(request.0) {
            Some(record) if record.owner() == Owner::Queue => Ok(()),
            _ => Err(Error::new(ErrorKind::Argument, "the request's completion was taken, or it is another worker's")),
        }
    }
}
