//! The scoped form: buffers are borrowed until the scope ends, and the scope does not end before its operations.

use std::marker::PhantomData;
use std::time::Duration;

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use super::deadline::timed_out;
use crate::data::{Data, Source, Target};
use crate::events::PeerEvent;
use crate::index::RequestIx;
use crate::memory::{Atomic, Remote, Word};
use crate::message::{Claim, Pattern, PeerId, Selector, SendOptions, Status};
use crate::requests::{Begun, Poster, Received, Verb};
use crate::unwind::without_unwinding;

/// Starts operations on borrowed buffers, which must outlive `'env`. See [`Worker::scope`].
pub struct Scope<'scope, 'env> {
    pub(super) worker: &'scope mut Worker,
    /// Both are invariant: no shorter borrow passes for `'env`, and no scope or handle for another's.
    _lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// An operation of a [`Scope`]. If it is dropped, the end of the scope waits for the operation.
#[derive(Debug)]
pub struct Pending<'scope>(Progress, PhantomData<&'scope mut &'scope ()>);

/// An atomic operation of a scope, on a word of type `W`. See [`Scope::fetch_atomic`].
#[derive(Debug)]
#[must_use = "`Scope::wait_atomic` gives the word's old value"]
pub struct PendingAtomic<'scope, W>(Pending<'scope>, PhantomData<W>);

#[derive(Clone, Copy, Debug)]
enum Progress {
    Done(Status),
    Running(RequestIx),
}

/// Aborts what is left of the scope, on every way out of it.
struct Guard<'a>(&'a mut Worker);

impl Worker {
    /// Runs `body`, which may start operations on borrowed buffers, and then waits for all of them. It is the safe form
    /// of `MPI_Isend`, `MPI_Irecv` and `MPI_Waitall`.
    ///
    /// The result is that of `body`, or else the first error of an operation that `body` did not wait for. If `body`
    /// fails or panics, its unfinished operations are aborted. A peer's receive that matches an aborted send fails with
    /// [`Cancelled`](ErrorKind::Cancelled).
    ///
    /// ```
    /// # use weftline::Tag;
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let (outgoing, mut incoming) = (vec![1; 1 << 20], vec![0; 1 << 20]);
    /// // Two ranks may both do this at once, whereas two blocking sends might wait for each other.
    /// worker.scope(|scope| {
    ///     scope.send(peer, Tag(7), &outgoing)?;
    ///     scope.recv(Tag(7), &mut incoming).map(drop)
    /// })?;
    /// assert_eq!(incoming, outgoing);
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[inline(always)]
    pub fn scope<'env, T, E: From<Error>>(
        &mut self,
        body: impl for<'scope> FnOnce(&mut Scope<'scope, 'env>) -> Result<T, E>,
    ) -> Result<T, E> {
        let guard = Guard(self);
        let value = body(&mut Scope { worker: guard.0, _lifetimes: PhantomData })?;
        if guard.0.engine.requests().scope_len() > 0 {
            guard.0.drain_scope()?;
        }
        Ok(value)
    }

    fn drain_scope(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for place in 0..self.engine.requests().scope_len() {
            if let Some(Err(error)) = self.engine.requests().scoped(place).map(|request| self.finish(request)) {
                outcome = outcome.and(Err(error));
            }
        }
        self.engine.requests_mut().close_scope();
        outcome
    }

    #[cold]
    fn abort_scope(&mut self) {
        self.engine.abort_scope();
        // The errors are the ones just made.
        let _ = self.drain_scope();
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.engine.requests().scope_len() > 0 {
            without_unwinding(|| self.0.abort_scope());
        }
    }
}

impl<'scope, 'env> Scope<'scope, 'env> {
    /// Starts a send. After an error nothing was sent.
    #[inline(always)]
    pub fn send<'h>(
        &mut self,
        to: PeerId,
        options: impl Into<SendOptions<'h>>,
        data: impl Into<Source<'env>>,
    ) -> Result<Pending<'scope>> {
        let (options, data, worker) = (options.into(), data.into().0, &mut *self.worker);
        let status = Status::new(to, &options.label, data.len());
        let progress = match worker.engine.send(to, &options, data, Poster::SCOPE)? {
            Begun::Done(()) => Progress::Done(status),
            Begun::Pending(id) => Progress::Running(id.index()),
        };
        Ok(Pending(progress, PhantomData))
    }

    /// Starts a receive. After an error no message was taken.
    #[inline(always)]
    pub fn recv(&mut self, selector: impl Into<Selector>, data: impl Into<Target<'env>>) -> Result<Pending<'scope>> {
        let worker = &mut *self.worker;
        let progress = match worker.receive(&selector.into(), data.into(), Poster::SCOPE)? {
            Begun::Done(Received { status, error: None, .. }) => {
                worker.count_spin();
                Progress::Done(status)
            }
            Begun::Done(Received { status, error, .. }) => {
                Progress::Running(worker.engine.requests_mut().add_finished(Poster::SCOPE, status, error, None).index())
            }
            Begun::Pending(id) => Progress::Running(id.index()),
        };
        Ok(Pending(progress, PhantomData))
    }

    /// Starts a [`Worker::put`].
    #[inline(always)]
    pub fn put(&mut self, peer: PeerId, to: Remote<'_>, data: impl Into<Source<'env>>) -> Result<Pending<'scope>> {
        self.access((peer, to), Verb::Put, data.into().0)
    }

    /// Starts a [`Worker::get`].
    #[inline(always)]
    pub fn get(&mut self, peer: PeerId, from: Remote<'_>, data: impl Into<Target<'env>>) -> Result<Pending<'scope>> {
        self.access((peer, from), Verb::Get, data.into().for_get()?)
    }

    /// As [`fetch_atomic`](Self::fetch_atomic), with the old value as a `u64` in [`Status::user_data`].
    #[inline(always)]
    pub fn atomic<W: Word>(&mut self, peer: PeerId, word: Remote<'_>, atomic: Atomic<W>) -> Result<Pending<'scope>> {
        self.access((peer, word), Verb::Atomic(atomic.0), Data::default())
    }

    /// Starts a [`Worker::fetch_atomic`]. [`wait_atomic`](Self::wait_atomic) gives the word's old value.
    #[inline(always)]
    pub fn fetch_atomic<W: Word>(
        &mut self,
        peer: PeerId,
        word: Remote<'_>,
        atomic: Atomic<W>,
    ) -> Result<PendingAtomic<'scope, W>> {
        Ok(PendingAtomic(self.atomic(peer, word, atomic)?, PhantomData))
    }

    /// Makes progress until the atomic operation has finished, and gives the word's old value.
    #[inline(always)]
    pub fn wait_atomic<W: Word>(&mut self, pending: PendingAtomic<'scope, W>) -> Result<W> {
        Ok(W::narrow(self.wait(pending.0)?.user_data.unwrap_or_default()))
    }

    #[inline(always)]
    fn access(&mut self, place: (PeerId, Remote<'_>), verb: Verb, data: Data) -> Result<Pending<'scope>> {
        let progress = match self.worker.access(place, verb, data, Poster::SCOPE)? {
            Begun::Done(status) => Progress::Done(status),
            Begun::Pending(id) => Progress::Running(id.index()),
        };
        Ok(Pending(progress, PhantomData))
    }

    /// Makes progress until the operation has finished, and gives its result.
    #[inline(always)]
    pub fn wait(&mut self, pending: Pending<'scope>) -> Result<Status> {
        match pending.0 {
            Progress::Done(status) => Ok(status),
            Progress::Running(request) => self.worker.finish(request),
        }
    }

    /// Makes progress until any of these operations has finished, and removes that one from the list. Returns the place
    /// that it had, and its result. The others keep their order.
    ///
    /// It fails if the list is empty, or at the [deadline](Worker::with_timeout). The operations then go on.
    #[doc(alias = "MPI_Waitany")]
    pub fn wait_any(&mut self, list: &mut Vec<Pending<'scope>>) -> Result<(usize, Result<Status>)> {
        if list.is_empty() {
            return Err(Error::new(ErrorKind::Argument, "cannot wait for any of no operations"));
        }
        let mut found = None;
        self.worker.wait_until_deadline(|worker, _| {
            found = list.iter().position(|pending| match pending.0 {
                Progress::Done(_) => true,
                Progress::Running(request) => worker.engine.requests().is_finished(request),
            });
            found.is_some()
        });
        let place = found.ok_or_else(|| timed_out("any of a scope's operations"))?;
        Ok((place, self.wait(list.remove(place))))
    }

    /// Makes progress for at most `timeout`, and returns whether the operation has finished.
    pub fn is_finished(&mut self, pending: &Pending<'scope>, timeout: Duration) -> bool {
        match pending.0 {
            Progress::Done(_) => true,
            Progress::Running(request) => self.worker.wait_for(request, Some(timeout)),
        }
    }

    /// As [`Worker::cancel`]. Wait for a cancelled operation, or its error becomes the scope's.
    pub fn cancel(&mut self, pending: &Pending<'scope>) -> bool {
        matches!(pending.0, Progress::Running(request) if self.worker.engine.cancel(request))
    }

    /// As [`Worker::withdraw`]. Wait for a withdrawn send, or its error becomes the scope's.
    pub fn withdraw(&mut self, pending: &Pending<'scope>) -> bool {
        matches!(pending.0, Progress::Running(request) if self.worker.withdraw_send(request))
    }

    /// As [`Worker::try_send`]. The data is borrowed only for this call.
    #[inline(always)]
    pub fn try_send<'a, 'h>(
        &mut self,
        to: PeerId,
        options: impl Into<SendOptions<'h>>,
        data: impl Into<Source<'a>>,
    ) -> Result<bool> {
        self.worker.try_send(to, options, data)
    }

    /// As [`Worker::time_left`].
    pub fn time_left(&self) -> Option<Duration> {
        self.worker.time_left()
    }

    /// As [`Worker::flush`].
    pub fn flush(&mut self) -> Result<()> {
        self.worker.flush()
    }

    /// As [`Worker::next_event`].
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        self.worker.next_event()
    }

    /// As [`Worker::progress`].
    pub fn progress(&mut self) -> bool {
        self.worker.progress()
    }

    /// As [`Worker::probe`].
    pub fn probe(&mut self, pattern: impl Into<Pattern>) -> Result<Option<Status>> {
        self.worker.probe(pattern)
    }

    /// As [`Worker::claim`].
    pub fn claim(&mut self, pattern: impl Into<Pattern>) -> Result<Option<Claim>> {
        self.worker.claim(pattern)
    }
}

impl std::fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
