//! The blocking form: the buffer is borrowed for the length of the call.

use std::time::Duration;

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use super::deadline::timed_out;
use super::steps::Advance;
use crate::data::{Source, Target};
use crate::element::{Element, element_size, partial_element};
use crate::message::{Pattern, PeerId, Selector, SendOptions, Status};
use crate::requests::{Begun, Poster, Received};

/// The blocking form. These calls never return or unwind while their buffer is in use. A panic in a callback or a
/// handler is caught, and a panic in weftline or a transport aborts the process. [`with_timeout`](Self::with_timeout)
/// gives them a deadline.
impl Worker {
    /// Sends a message, and blocks until its buffer is free, as `MPI_Send` does.
    ///
    /// That does not mean that the message has been received, unless the send is
    /// [synchronous](SendOptions::synchronous). A long message blocks until a receive has matched it, and so does any
    /// message once the sender is out of credit. The first send to a peer waits for that peer to make progress.
    ///
    /// ```
    /// # use weftline::{Pattern, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// worker.send(peer, Tag(7), b"hello")?;
    ///
    /// let mut buffer = [0; 64];
    /// let status = worker.recv(Pattern::tagged(Tag(7)).source(peer), &mut buffer)?;
    /// assert_eq!(&buffer[..status.len], b"hello");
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

    /// Sends a message of at most [`TRY_SEND_LIMIT`](Self::TRY_SEND_LIMIT) bytes if that needs no waiting.
    ///
    /// `true` means that the message will arrive without another call. `false` means that nothing was sent, because the
    /// peer is not connected yet, earlier sends are waiting, the transport is full, or there is no credit. Make
    /// progress and try again.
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

    /// Whether `to` has refused this worker more credit, because it holds too many unreceived messages.
    /// [`try_send`](Self::try_send) then returns false until the peer receives some. Other sends still go, as envelopes
    /// that wait for their receives.
    #[inline]
    #[doc(alias = "out of credit")]
    pub fn is_refused_credit(&self, to: PeerId) -> bool {
        self.engine.is_refused_credit(to)
    }

    /// Blocks until a message has been received into `data`, as `MPI_Recv` does. [`Status::len`] is the message's
    /// length.
    ///
    /// A message that is longer than the buffer fills it, and fails with [`Truncated`](ErrorKind::Truncated). A `Vec`
    /// counts with its length here, and not with its capacity: see [`recv_vec`](Self::recv_vec). A receive that names
    /// its source fails if that peer fails or closes. One that names no source goes on waiting.
    #[inline(always)]
    pub fn recv<'a>(&mut self, selector: impl Into<Selector>, data: impl Into<Target<'a>>) -> Result<Status> {
        let selector = selector.into();
        match self.receive(&selector, data.into(), Poster::CALLER)? {
            Begun::Done(Received { status, error, .. }) => {
                self.count_spin();
                error.map_or(Ok(status), Err)
            }
            Begun::Pending(id) => self.finish_receive(id.index(), &selector),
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
        let pattern = pattern.into();
        let probed = self.run_steps(Duration::MAX, |worker| worker.probe_arrived(pattern).map(Advance::of));
        let len = probed.ok_or_else(|| timed_out("a message"))??.len;
        let mut elements = Vec::<T>::new();
        elements.try_reserve_exact(len.div_ceil(element_size::<T>())).map_err(|cause| {
            Error::new(ErrorKind::Limit, format!("cannot allocate a vector for a message of {len} bytes: {cause}"))
        })?;
        // SAFETY: the vector owns that much capacity, and nothing else uses it during the receive.
        let mut target = unsafe { Target::from_raw_parts(elements.as_mut_ptr().cast(), len) };
        target.element_size = element_size::<T>();
        // Nothing has made progress since the probe, so this receive takes the message that was probed.
        let status = self.recv(pattern, target)?;
        // SAFETY: the receive has written the bytes of that many elements, and any bytes are a valid `T`.
        unsafe { elements.set_len(status.count::<T>()) };
        Ok((elements, status))
    }

    /// Starts a receive into a borrowed buffer.
    ///
    /// The engine is given plain bytes, so that a typed receive takes the same fast paths. For a target of bytes the
    /// check that follows is compiled away.
    #[inline(always)]
    pub(super) fn receive(&mut self, selector: &Selector, target: Target, poster: Poster) -> Result<Begun<Received>> {
        let begun = self.engine.receive(&selector.0, target.data, poster);
        if target.element_size == 1 {
            return begun;
        }
        let mut begun = begun?;
        match &mut begun {
            Begun::Pending(id) => self.engine.requests_mut()[id.index()].set_element_size(target.element_size),
            Begun::Done(Received { status, error: error @ None, .. }) if status.len % target.element_size != 0 => {
                let sender = &self.engine.peers()[status.peer.index];
                *error = Some(partial_element(sender, status.tag.0, status.len, target.element_size));
            }
            Begun::Done(_) => {}
        }
        Ok(begun)
    }
}
