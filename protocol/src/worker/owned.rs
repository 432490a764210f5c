//! The owned form: the worker holds the buffer, and the completion hands it back whatever happens.

use weftline_core::Result;

use super::Worker;
use crate::buffer::Buffer;
use crate::data::Data;
use crate::message::{PeerId, Selector, SendOptions, Status};
use crate::requests::{Begun, Poster, Request, RequestId};

impl Worker {
    /// Starts a send, as `MPI_Isend` does, and takes its buffer. Exactly one [`Completion`](crate::Completion) follows,
    /// which has the buffer, any error, and `context`, a number of the caller's choice.
    ///
    /// The worker keeps each completion, with its buffer, until it is taken. If it is not wanted,
    /// [`detach`](Self::detach) the request.
    #[inline(always)]
    pub fn send_owned<'h>(
        &mut self,
        to: PeerId,
        options: impl Into<SendOptions<'h>>,
        buffer: impl Into<Buffer>,
        context: u64,
    ) -> Request {
        Request(self.send_owned_for(to, options.into(), buffer.into(), Poster::queue(context)))
    }

    /// Starts to send a message that has no payload and no completion. It travels as the worker makes progress, and only
    /// an error that is known at once is reported.
    pub fn send_detached<'h>(&mut self, to: PeerId, options: impl Into<SendOptions<'h>>) -> Result<()> {
        self.engine.send(to, &options.into(), Data::default(), Poster::NOBODY).map(drop)
    }

    #[inline(always)]
    pub(super) fn send_owned_for(
        &mut self,
        to: PeerId,
        options: SendOptions<'_>,
        mut buffer: Buffer,
        poster: Poster,
    ) -> RequestId {
        let data = match buffer.as_source() {
            Ok(data) => data,
            Err(error) => {
                return self.engine.requests_mut().add_finished(poster, Status::UNMATCHED, Some(error), Some(buffer));
            }
        };
        let status = Status::new(to, &options.label, data.len());
        match self.engine.send(to, &options, data, poster) {
            Ok(Begun::Done(())) => self.engine.requests_mut().add_finished(poster, status, None, Some(buffer)),
            Ok(Begun::Pending(id)) => self.engine.requests_mut().hold(id, Some(buffer)),
            Err(error) => self.engine.requests_mut().add_finished(poster, status, Some(error), Some(buffer)),
        }
    }

    /// Starts a receive, as `MPI_Irecv` does, and takes its buffer. Exactly one [`Completion`](crate::Completion)
    /// follows, which has the buffer, any error, and `context`, a number of the caller's choice.
    ///
    /// A `Vec` is filled up to its capacity, and comes back with the length that was received.
    ///
    /// ```
    /// # use weftline::Tag;
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let request = worker.recv_owned(Tag(7), Vec::with_capacity(64), 42);
    /// worker.send_owned(peer, Tag(7), b"hello".to_vec(), 43);
    ///
    /// let completion = worker.wait(request)?;
    /// assert_eq!((completion.context(), completion.result()?.len), (42, 5));
    /// assert_eq!(completion.into_vec(), Some(b"hello".to_vec()));
    /// # Ok::<_, weftline::Error>(())
    /// ```
    #[inline(always)]
    pub fn recv_owned(&mut self, selector: impl Into<Selector>, buffer: impl Into<Buffer>, context: u64) -> Request {
        Request(self.engine.receive_owned(&selector.into().0, buffer.into(), Poster::queue(context)))
    }
}
