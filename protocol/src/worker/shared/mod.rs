//! A worker behind a lock, for threads and for futures.
//!
//! `lock` decides whom to wake at each unlock. `waiters` records which thread sleeps for what, and `watchers` which
//! task does. `blocking` is a waiting thread's loop, and `driver` makes progress for tasks. Only `requests` reaches into
//! the worker.

mod blocking;
mod driver;
mod futures;
mod lock;
mod operation;
mod requests;
#[cfg(feature = "tokio")]
mod tokio;
mod waiters;
mod watchers;

use std::sync::Arc;

use weftline_core::{Address, Result};

use self::lock::{Inner, Shared};
pub use self::operation::{Operation, TypedOperation};
#[cfg(feature = "tokio")]
pub use self::tokio::{AsyncListener, AsyncStream};
use super::{Endpoint, Worker};
use crate::buffer::Buffer;
use crate::completion::Completion;
use crate::element::Element;
use crate::memory::{Atomic, Remote, Word};
use crate::message::{PeerId, Selector, SendOptions, Status};
use crate::requests::{RequestId, Verb};

/// A handle to a worker that threads and tasks share, from [`Worker::into_shared`], or from `Worker::into_tokio` with
/// the feature `tokio`. Clones refer to the same worker.
///
/// Each operation starts at once and gives an [`Operation`]. A thread [waits](Operation::wait) for it, and makes
/// progress meanwhile. A task awaits it, which needs a *driver* to make progress. `into_tokio` spawns one. On another
/// executor, spawn [`driver`](Self::driver) or [`driver_with`](Self::driver_with).
///
/// # Panics
///
/// The worker is locked while it runs a handler, a callback, a buffer's `Drop`, or the closure of [`with`](Self::with)
/// or [`wait_until`](Self::wait_until). If that code uses the same `SharedWorker`, or waits for one of its operations,
/// the call panics. Dropping an [`Operation`] there is allowed, and takes effect when the worker is unlocked.
#[derive(Clone)]
pub struct SharedWorker(Arc<Inner>);

impl Worker {
    /// Puts this worker behind a lock, so that threads and tasks can share it.
    ///
    /// ```
    /// # use weftline::Tag;
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let worker = worker.into_shared()?;
    /// let other = worker.clone();
    /// std::thread::spawn(move || other.send(peer, Tag(7), b"hello".to_vec()).wait());
    ///
    /// let completion = worker.recv(Tag(7), Vec::with_capacity(64)).wait();
    /// assert_eq!(completion.into_vec(), Some(b"hello".to_vec()));
    /// # Ok::<_, weftline::Error>(())
    /// ```
    pub fn into_shared(self) -> Result<SharedWorker> {
        Ok(SharedWorker(Arc::new(Inner::new(self)?)))
    }
}

impl SharedWorker {
    /// Locks the worker and runs `body` with it, for anything that has no method here. A blocking call in `body` keeps
    /// all other threads and tasks waiting. It [panics](Self#panics) if `body` uses this `SharedWorker`.
    pub fn with<T>(&self, body: impl FnOnce(&mut Worker) -> T) -> T {
        let mut locked = self.0.lock();
        locked.changed();
        body(&mut locked.worker)
    }

    fn start(&self, is_receive: bool, post: impl FnOnce(&mut Shared) -> RequestId) -> Operation {
        let mut locked = self.0.lock();
        locked.changed();
        let id = post(&mut locked);
        drop(locked);
        Operation::new(self.clone(), id, is_receive)
    }

    /// Starts a send, as [`Worker::send_owned`] does.
    pub fn send<'h>(&self, to: PeerId, options: impl Into<SendOptions<'h>>, buffer: impl Into<Buffer>) -> Operation {
        let (options, buffer) = (options.into(), buffer.into());
        self.start(false, |shared| shared.worker.start_shared_send(to, options, buffer))
    }

    /// Starts a receive, as [`Worker::recv_owned`] does.
    pub fn recv(&self, selector: impl Into<Selector>, buffer: impl Into<Buffer>) -> Operation {
        let (selector, buffer) = (selector.into(), buffer.into());
        self.start(true, |shared| {
            let number = shared.count_receive();
            shared.worker.start_shared_recv(selector, buffer, number)
        })
    }

    /// Starts a receive into a new vector of just the message's length. The sender decides how much is allocated. To set
    /// a bound, pass a [`Buffer::growing`] to [`recv`](Self::recv).
    pub fn recv_vec<T: Element>(&self, selector: impl Into<Selector>) -> TypedOperation<(Vec<T>, Status)> {
        let result_of = |completion: Completion| {
            let status = completion.result()?;
            Ok((completion.into_inner().expect("the buffer was made from such a vector"), status))
        };
        TypedOperation { operation: self.recv(selector, Buffer::growing(Vec::<T>::new(), usize::MAX)), result_of }
    }

    /// Starts a put, as [`Worker::put_owned`] does.
    pub fn put(&self, peer: PeerId, to: Remote<'_>, buffer: impl Into<Buffer>) -> Operation {
        self.access((peer, to), Verb::Put, Some(buffer.into()))
    }

    /// Starts a get, as [`Worker::get_owned`] does.
    pub fn get(&self, peer: PeerId, from: Remote<'_>, buffer: impl Into<Buffer>) -> Operation {
        self.access((peer, from), Verb::Get, Some(buffer.into()))
    }

    /// As [`fetch_atomic`](Self::fetch_atomic), with the old value in a [`Completion`].
    pub fn atomic<W: Word>(&self, peer: PeerId, word: Remote<'_>, atomic: Atomic<W>) -> Operation {
        self.access((peer, word), Verb::Atomic(atomic.0), None)
    }

    /// Starts a [`Worker::fetch_atomic`], whose result is the word's old value.
    pub fn fetch_atomic<W: Word>(&self, peer: PeerId, word: Remote<'_>, atomic: Atomic<W>) -> TypedOperation<W> {
        TypedOperation { operation: self.atomic(peer, word, atomic), result_of: |completion| completion.old_value() }
    }

    /// As [`Worker::post_flush`]. The operation finishes when every earlier one-sided operation, to any peer, has.
    pub fn flush(&self) -> Operation {
        self.start(false, |shared| shared.worker.start_shared_flush(None))
    }

    /// As [`flush`](Self::flush), for one peer.
    pub fn flush_peer(&self, peer: PeerId) -> Operation {
        self.start(false, |shared| shared.worker.start_shared_flush(Some(peer)))
    }

    /// As [`Worker::add_peer`].
    pub fn add_peer(&self, address: &Address) -> PeerId {
        self.with(|worker| worker.add_peer(address))
    }

    /// As [`Endpoint::forget`](crate::Endpoint::forget). It does nothing if the peer has been forgotten already.
    pub fn forget(&self, peer: PeerId) {
        let _ = self.with(|worker| worker.endpoint(peer).map(Endpoint::forget));
    }

    fn access(&self, place: (PeerId, Remote<'_>), verb: Verb, buffer: Option<Buffer>) -> Operation {
        self.start(false, |shared| shared.worker.start_shared_access(place, verb, buffer))
    }
}

impl std::fmt::Debug for SharedWorker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SharedWorker").finish_non_exhaustive()
    }
}
