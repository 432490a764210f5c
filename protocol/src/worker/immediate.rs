//! The immediate form: the buffer is borrowed for the length of the call.

use std::time::Duration;

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use crate::buffer::Buffer;
use crate::data::{Source, Target};
use crate::element::{Element, element_size, partial_element};
use crate::message::{Pattern, PeerId, Selector, SendOptions, Status};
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
        match self.receive(selector.into(), data.into(), Poster::CALLER)? {
            Begun::Done(Received { status, error, .. }) => {
                self.count_spin();
                error.map_or(Ok(status), Err)
            }
            Begun::Pending(id) => self.finish(id.index()),
        }
    }

    /// Blocks until a message has been received into a new vector of just its length.
    ///
    /// A message that is not a whole number of elements is consumed, and fails with
    /// [`PartialElement`](ErrorKind::PartialElement). If the vector cannot be allocated, the call fails with
    /// [`Limit`](ErrorKind::Limit) and leaves the message for another receive. The sender decides how much is
    /// allocated. To set a bound of your own, [`claim`](Self::claim) the message and look at its length first.
    ///
    /// ```
    /// # use weftline::{Source, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// worker.send(peer, Tag(7), Source::typed(&[0.5, 1.5, 2.5]))?;
    ///
    /// let (values, status) = worker.recv_vec::<f64>(Tag(7))?;
    /// assert_eq!((values, status.peer), (vec![0.5, 1.5, 2.5], peer));
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[doc(alias("receive_vec", "unknown length"))]
    pub fn recv_vec<T: Element>(&mut self, pattern: impl Into<Pattern>) -> Result<(Vec<T>, Status)> {
        let (pattern, mut found) = (pattern.into(), Ok(None));
        self.wait_until(None, Duration::MAX, |worker, _| {
            found = worker.probe_arrived(pattern);
            !matches!(found, Ok(None))
        });
        let room = vector_for::<T>(found?.expect("a wait without a timeout ends with a message or an error"))?;
        // Nothing has made progress since the probe, so this receive takes the message that was probed.
        let request = self.recv_owned(pattern, Buffer::typed(room), 0);
        let completion = self.wait(request)?;
        let status = completion.result()?;
        Ok((completion.into_inner().expect("the buffer was made from such a vector"), status))
    }

    /// Starts a receive into a borrowed buffer.
    ///
    /// The engine is given plain bytes, so that a typed receive takes the same fast paths. For a target of bytes the
    /// check that follows is compiled away.
    #[inline(always)]
    pub(super) fn receive(&mut self, selector: Selector, target: Target, poster: Poster) -> Result<Begun<Received>> {
        let mut begun = self.engine.receive(&selector.0, target.data, poster)?;
        if target.element_size > 1 {
            match &mut begun {
                Begun::Pending(id) => self.engine.requests_mut()[id.index()].set_element_size(target.element_size),
                Begun::Done(Received { status, error: error @ None, .. }) if status.len % target.element_size != 0 => {
                    let sender = &self.engine.peers()[status.peer.index];
                    *error = Some(partial_element(sender, status.tag.0, status.len, target.element_size));
                }
                Begun::Done(_) => {}
            }
        }
        Ok(begun)
    }
}

/// An empty vector with room for the message that `status` describes.
pub(super) fn vector_for<T: Element>(status: Status) -> Result<Vec<T>> {
    let mut room = Vec::new();
    room.try_reserve_exact(status.len.div_ceil(element_size::<T>())).map_err(|cause| {
        Error::new(ErrorKind::Limit, format!("cannot allocate a vector for a message of {} bytes: {cause}", status.len))
    })?;
    Ok(room)
}
