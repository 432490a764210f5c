//! The feature `tokio`: a driver that sleeps in tokio's reactor, a listener, and byte streams.

mod listener;
mod stream;

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use weftline_core::{Error, ErrorKind, Result};

pub use self::listener::AsyncListener;
pub use self::stream::AsyncStream;
use super::SharedWorker;
use super::lock::Inner;
use crate::worker::{Waker, Worker};

impl Worker {
    /// Shares this worker, and spawns a task on the current tokio runtime that makes its progress. It needs the feature
    /// `tokio`.
    ///
    /// The task polls for `WEFTLINE_SPIN` after anything has moved, and then sleeps in the runtime's reactor. It ends,
    /// and the worker is dropped, when the last handle and the last [`Operation`](crate::Operation) are gone.
    ///
    /// It fails outside a runtime. The runtime must have I/O and time enabled, as that of `#[tokio::main]` has, or
    /// tokio panics.
    ///
    /// ```
    /// # use weftline::Tag;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> weftline::Result<()> {
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let worker = worker.into_tokio()?;
    /// worker.send(peer, Tag(7), b"hello".to_vec()).await.result()?;
    /// let (bytes, _) = worker.recv_vec::<u8>(Tag(7)).await?;
    /// assert_eq!(bytes, b"hello");
    /// # Ok(())
    /// # }
    /// ```
    #[doc(alias("spawn", "async"))]
    pub fn into_tokio(self) -> Result<SharedWorker> {
        let worker = self.into_shared()?;
        let readable = Readable::new(worker.descriptor())?;
        tokio::spawn(drive(Arc::downgrade(&worker.0), readable, worker.0.driver_bed.waker.clone()));
        Ok(worker)
    }
}

/// `_waker` keeps open the descriptor through which the worker's drop ends the last sleep.
async fn drive(worker: Weak<Inner>, readable: Readable, _waker: Waker) {
    let mut idle_since = Instant::now();
    while let Some(sleep) = worker.upgrade().map(|inner| SharedWorker(inner).drive_once(&mut idle_since, true)) {
        readable.wait(sleep.unwrap_or(Duration::ZERO)).await;
    }
}

/// A copy of a descriptor, in the reactor of the runtime on which it was made.
#[derive(Debug)]
struct Readable(AsyncFd<OwnedFd>);

impl Readable {
    fn new(descriptor: impl AsFd) -> Result<Self> {
        Handle::try_current().map_err(|cause| {
            Error::new(ErrorKind::Argument, "this call must be made within a tokio runtime").with_source(cause)
        })?;
        let copy =
            descriptor.as_fd().try_clone_to_owned().map_err(|cause| Error::system("copy a descriptor", cause))?;
        // SAFETY: the copy is owned, so it stays open and the same for as long as it is registered.
        let registered = unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) };
        registered.map(Self).map_err(|cause| Error::system("add a descriptor to tokio's reactor", cause))
    }

    /// Waits until the descriptor is readable or `limit` has passed. It always lets other tasks run.
    async fn wait(&self, limit: Duration) {
        if limit.is_zero() {
            return tokio::task::yield_now().await;
        }
        // The reactor reports edges. Its readiness is cleared only once the descriptor is really quiet, since input that
        // was left unread brings no second edge.
        let check = |descriptor: &OwnedFd| match rustix::event::poll(
            &mut [PollFd::new(descriptor, PollFlags::IN)],
            Some(&Timespec::default()),
        ) {
            Ok(0) => Err(std::io::ErrorKind::WouldBlock.into()),
            _ => Ok(()),
        };
        // Its only error says that the runtime is shutting down, which ends this task too.
        let _ = tokio::time::timeout(limit, self.0.async_io(Interest::READABLE, check)).await;
    }
}
