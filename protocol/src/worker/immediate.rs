//! The immediate form: the buffer is borrowed for the length of the call.

use weftline_core::Result;

use super::Worker;
use crate::data::{Source, Target};
use crate::message::{PeerId, Selector, SendOptions, Status};
use crate::requests::{Begun, Poster, Received};

/// These never return or unwind before their operation has finished. A panic in a callback or a handler is caught,
/// and one in weftline or a transport aborts the process.
impl Worker {
    /// Sends a message, and blocks until its buffer is free.
    ///
    /// That says nothing of the receiver, unless the send is [synchronous](SendOptions::synchronous). As in
    /// MPI, it may block until the message is received: a large one does, and so does any once the receiver
    /// holds its fill of unmatched messages. The first send to a peer waits for that peer to make progress.
    ///
    /// ```
    /// # use weftline::{Pattern, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// worker.send(peer, Tag(7), b"hello")?;
    ///
    /// let mut room = [0; 64];
    /// let status = worker.recv(Pattern::tagged(Tag(7)).source(peer), &mut room)?;
    /// assert_eq!(&room[..status.len], b"hello");
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[inline(always)]
    pub fn send<'a, 'h>(
        &mut self,
        to: PeerId,
        options: impl Into<SendOptions<'h>>,
        data: impl Into<Source<'a>>,
    ) -> Result<()> {
        match self.engine.send(to, &options.into(), data.into().0, Poster::CALLER)? {
            Begun::Done(()) => Ok(()),
            Begun::Pending(id) => self.finish(id.index()).map(drop),
        }
    }

    /// Sends a message of at most [`TRY_SEND_LIMIT`](Self::TRY_SEND_LIMIT) bytes if that can be done at once.
    ///
    /// `true` means that it will arrive without another call. `false` means that nothing was sent, because
    /// the peer is not connected yet, earlier sends wait, or there is no room or credit: make progress and retry.
    #[inline(always)]
    #[doc(alias("inject", "fi_tinject"))]
    pub fn try_send<'a, 'h>(
        &mut self,
        to: PeerId,
        options: impl Into<SendOptions<'h>>,
        data: impl Into<Source<'a>>,
    ) -> Result<bool> {
        self.engine.try_send(to, &options.into(), data.into().0)
    }

    /// Whether `to` holds its fill of this worker's unmatched messages. [`try_send`](Self::try_send) then fails
    /// until the peer receives some, while other sends still offer their envelopes.
    #[inline]
    #[doc(alias = "out of credit")]
    pub fn is_refused_credit(&self, to: PeerId) -> bool {
        self.engine.is_refused_credit(to)
    }

    /// Blocks until a message has been received.
    ///
    /// A longer message fills the buffer and fails with [`Truncated`](weftline_core::ErrorKind::Truncated).
    /// A receive that names its source fails if that peer does; one that names none goes on waiting.
    #[inline(always)]
    pub fn recv<'a>(&mut self, selector: impl Into<Selector>, data: impl Into<Target<'a>>) -> Result<Status> {
        match self.engine.receive(&selector.into().0, data.into().0, Poster::CALLER)? {
            Begun::Done(Received { status, error, .. }) => {
                self.count_spin();
                error.map_or(Ok(status), Err)
            }
            Begun::Pending(id) => self.finish(id.index()),
        }
    }
}
