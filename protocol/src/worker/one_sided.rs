//! Put, get and atomics in the blocking, owned and raw forms, and flush and fence.

use std::sync::atomic::{Ordering, fence};

use weftline_core::Result;

use super::Worker;
use super::deadline::timed_out;
use crate::buffer::Buffer;
use crate::data::{Data, Source, Target};
use crate::index::PeerIx;
use crate::memory::{Atomic, Remote, Word};
use crate::message::{Label, PeerId, Status};
use crate::requests::{Begun, Posted, Poster, Request, RequestId, Requests, Verb};

/// One-sided operations. `peer` is any worker of the context that owns the memory.
///
/// **Completion.** When an operation has finished, its buffer is free *and* it has taken effect. A put's bytes can then
/// be seen by the target, and by anyone who hears from this worker afterwards. An operation on mapped memory finishes
/// within its call, and so does a put or a get on other memory of this host. Any other takes a round trip.
///
/// **Order.** An operation is ordered after those that had finished when it was started, and after no others. See
/// [`fence`](Self::fence). An operation that the target refuses changes nothing.
///
/// **Progress.** Calls that finish at once, flushes and fences make progress now and then, and so may run handlers. A
/// loop of them therefore serves this worker's peers, and learns of a peer's death.
impl Worker {
    /// Starts a one-sided operation of any form.
    #[inline(always)]
    pub(super) fn access(
        &mut self,
        place: (PeerId, Remote<'_>),
        verb: Verb,
        data: Data,
        poster: Poster,
    ) -> Result<Begun<Status>> {
        let begun = self.engine.rma(place, verb, data, poster)?;
        if let Begun::Done(_) = begun {
            self.count_spin();
        }
        Ok(begun)
    }

    #[inline(always)]
    fn access_now(&mut self, place: (PeerId, Remote<'_>), verb: Verb, data: Data) -> Result<Status> {
        match self.access(place, verb, data, Poster::CALLER)? {
            Begun::Done(status) => Ok(status),
            Begun::Pending(id) => self.finish(id.index()),
        }
    }

    /// Writes `data` to the peer's memory, and blocks until it is there.
    ///
    /// ```
    /// # use weftline::Access;
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// // The owner sends the packed key by any means.
    /// let memory = context.allocate(4096, Access::READ | Access::WRITE)?;
    /// let packed = memory.pack_key();
    ///
    /// let key = context.unpack_key(&packed)?;
    /// worker.put(peer, key.at(64), b"hello")?;
    /// let mut back = [0; 4];
    /// worker.get(peer, key.at(65), &mut back)?;
    /// assert_eq!(&back, b"ello");
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[inline(always)]
    pub fn put<'a>(&mut self, peer: PeerId, to: Remote<'_>, data: impl Into<Source<'a>>) -> Result<()> {
        self.access_now((peer, to), Verb::Put, data.into().0).map(drop)
    }

    /// Fills `data` from the peer's memory, and blocks until it is full. A `Vec` counts with its length. One that is
    /// empty and has capacity is refused with [`Argument`](weftline_core::ErrorKind::Argument).
    #[inline(always)]
    pub fn get<'a>(&mut self, peer: PeerId, from: Remote<'_>, data: impl Into<Target<'a>>) -> Result<()> {
        self.access_now((peer, from), Verb::Get, data.into().for_get()?).map(drop)
    }

    /// Applies an atomic operation, blocks until it has finished, and returns the word's old value.
    ///
    /// ```
    /// # use weftline::{Access, Atomic};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// # let memory = context.allocate(8, Access::ATOMIC)?;
    /// # let key = context.unpack_key(&memory.pack_key())?;
    /// assert_eq!(worker.fetch_atomic(peer, key.at(0), Atomic::add(5u64))?, 0);
    /// assert_eq!(worker.fetch_atomic(peer, key.at(0), Atomic::compare_swap(5u64, 9))?, 5);
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[inline(always)]
    pub fn fetch_atomic<W: Word>(&mut self, peer: PeerId, word: Remote<'_>, atomic: Atomic<W>) -> Result<W> {
        let status = self.access_now((peer, word), Verb::Atomic(atomic.0), Data::default())?;
        Ok(W::narrow(status.user_data.unwrap_or_default()))
    }

    /// Starts an atomic operation whose old value is not wanted. The next [`flush`](Self::flush) waits for it, and
    /// reports any failure that this call does not.
    #[inline]
    pub fn atomic<W: Word>(&mut self, peer: PeerId, word: Remote<'_>, atomic: Atomic<W>) -> Result<()> {
        self.access((peer, word), Verb::Atomic(atomic.0), Data::default(), Poster::NOBODY).map(drop)
    }

    /// Starts a put whose buffer is free when the call returns. If the put cannot finish within the call, its bytes are
    /// copied. The next [`flush`](Self::flush) waits for it, and reports any failure that this call does not.
    #[inline]
    #[doc(alias = "fi_inject_write")]
    pub fn inject_put<'a>(&mut self, peer: PeerId, to: Remote<'_>, data: impl Into<Source<'a>>) -> Result<()> {
        self.access((peer, to), Verb::Put, data.into().0, Poster::NOBODY).map(drop)
    }

    /// Starts a put. Exactly one completion follows, with the buffer and with any error.
    pub fn put_owned(&mut self, peer: PeerId, to: Remote<'_>, buffer: impl Into<Buffer>, context: u64) -> Request {
        Request(self.access_owned((peer, to), Verb::Put, Some(buffer.into()), Poster::queue(context)))
    }

    /// Starts a get of as many bytes as the buffer's *length*. Exactly one completion follows, with the buffer.
    pub fn get_owned(&mut self, peer: PeerId, from: Remote<'_>, buffer: impl Into<Buffer>, context: u64) -> Request {
        Request(self.access_owned((peer, from), Verb::Get, Some(buffer.into()), Poster::queue(context)))
    }

    /// Starts an atomic operation. Exactly one completion follows, whose [`old_value`](crate::Completion::old_value) is
    /// the word's old value. Unlike the other `post_` calls it is safe, since it has no buffer.
    pub fn post_atomic<W: Word>(&mut self, peer: PeerId, word: Remote<'_>, atomic: Atomic<W>, context: u64) -> Request {
        Request(self.access_owned((peer, word), Verb::Atomic(atomic.0), None, Poster::queue(context)))
    }

    pub(super) fn access_owned(
        &mut self,
        place: (PeerId, Remote<'_>),
        verb: Verb,
        mut buffer: Option<Buffer>,
        poster: Poster,
    ) -> RequestId {
        let data = match (&mut buffer, verb) {
            (Some(buffer), Verb::Put) => buffer.as_source(),
            (Some(buffer), _) => buffer.as_get_target(),
            (None, _) => Ok(Data::default()),
        };
        let (status, error) = match data.and_then(|data| self.access(place, verb, data, poster)) {
            Ok(Begun::Pending(id)) => return self.engine.requests_mut().hold(id, buffer),
            Ok(Begun::Done(status)) => (status, None),
            Err(error) => (Status::new(place.0, &Label::default(), 0), Some(error)),
        };
        self.engine.requests_mut().add_finished(poster, status, error, buffer)
    }

    /// Starts a put.
    ///
    /// # Safety
    /// As for [`post_send`](Self::post_send).
    #[inline(always)]
    pub unsafe fn post_put<'a>(
        &mut self,
        peer: PeerId,
        to: Remote<'_>,
        data: impl Into<Source<'a>>,
        context: u64,
    ) -> Result<Posted<()>> {
        self.access((peer, to), Verb::Put, data.into().0, Poster::queue(context)).map(Posted::without_value)
    }

    /// Starts a get.
    ///
    /// # Safety
    /// As for [`post_recv`](Self::post_recv).
    #[inline(always)]
    pub unsafe fn post_get<'a>(
        &mut self,
        peer: PeerId,
        from: Remote<'_>,
        data: impl Into<Target<'a>>,
        context: u64,
    ) -> Result<Posted<()>> {
        self.access((peer, from), Verb::Get, data.into().for_get()?, Poster::queue(context)).map(Posted::without_value)
    }

    /// Blocks until every one-sided operation so far, to any peer, has finished. It fails with the first error of an
    /// [`atomic`](Self::atomic) or an [`inject_put`](Self::inject_put) since the last flush. Other operations report
    /// their own errors.
    pub fn flush(&mut self) -> Result<()> {
        self.await_one_sided(|requests| requests.unfinished_rma())?;
        self.engine.requests_mut().take_all_unreported().map_or(Ok(()), Err)
    }

    /// Orders every one-sided operation so far before all later operations, by blocking until they have finished. At
    /// the [deadline](Self::with_timeout) it stops blocking and acts as [`post_fence`](Self::post_fence).
    pub fn fence(&mut self) {
        if self.await_one_sided(|requests| requests.unfinished_rma()).is_err() {
            self.post_fence();
        }
    }

    /// Starts a [`flush`](Self::flush) without blocking. The flush also waits until every earlier send has left the
    /// send queue, though not until it has been received. Later operations to a peer wait until that peer's part of the
    /// flush is over.
    #[doc(alias = "ucp_worker_flush_nbx")]
    pub fn post_flush(&mut self, context: u64) -> Result<Posted<()>> {
        self.engine.flush(None, Poster::queue(context)).map(Posted::without_value)
    }

    /// A fence that does not block. Every one-sided operation so far finishes before any later operation to the same
    /// peer starts. An operation that has to wait for that starts when the worker makes progress.
    #[doc(alias("ucp_worker_fence", "shmem_fence"))]
    pub fn post_fence(&mut self) {
        self.engine.fence();
    }

    pub(super) fn fence_peer(&mut self, peer: PeerIx) {
        if self.await_one_sided(|requests| requests.of(peer).rma()).is_err() {
            self.post_fence();
        }
    }

    /// Waits until `unfinished` counts no operation, or until the deadline.
    #[inline]
    fn await_one_sided(&mut self, unfinished: impl Fn(&Requests) -> usize) -> Result<()> {
        if !self.wait_until_deadline(|worker, _| unfinished(worker.engine.requests()) == 0) {
            return Err(timed_out("one-sided operations, which go on"));
        }
        fence(Ordering::SeqCst);
        Ok(())
    }

    pub(super) fn flush_peer(&mut self, peer: PeerIx) -> Result<()> {
        self.await_one_sided(|requests| requests.of(peer).rma())?;
        self.engine.requests_mut().take_unreported(peer).map_or(Ok(()), Err)
    }
}
