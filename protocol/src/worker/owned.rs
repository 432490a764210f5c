//! The owned form: the worker holds the buffer, and the completion hands it back whatever happens.

use weftline_core::transport::Urgency;
use weftline_core::{Error, Result};

use super::Worker;
use crate::engine::{Begun, OpId, Owner, State};
use crate::{Buffer, PeerId, Request, Selector, SendOptions, Status};

impl Worker {
    /// Starts a send. Exactly one completion follows, with the buffer and with any error.
    #[inline(always)]
    pub fn send_owned(
        &mut self,
        to: PeerId,
        options: impl Into<SendOptions>,
        buffer: impl Into<Buffer>,
        context: u64,
    ) -> Request {
        let (options, mut buffer, poster) = (options.into(), buffer.into(), (Owner::Queue, context));
        let data = match buffer.as_source() {
            Ok(data) => data,
            Err(error) => return Request(self.finished(poster, Status::UNMATCHED, Some(error), Some(buffer))),
        };
        let status = Status::new(to, &options.label, data.len());
        Request(match self.engine.send(&mut self.ports, to, &options, data, poster, Urgency::Batch) {
            Ok(Begun::Done(())) => self.finished(poster, status, None, Some(buffer)),
            Ok(Begun::Pending(id)) => self.hold(id, buffer),
            Err(error) => self.finished(poster, status, Some(error), Some(buffer)),
        })
    }

    /// Starts a receive. Exactly one completion follows, with the buffer and with any error.
    ///
    /// A `Vec` is filled up to its capacity, and comes back with the length that was received.
    #[inline(always)]
    pub fn recv_owned(&mut self, selector: impl Into<Selector>, buffer: impl Into<Buffer>, context: u64) -> Request {
        let (mut buffer, poster) = (buffer.into(), (Owner::Queue, context));
        // SAFETY: no bytes are claimed.
        unsafe { buffer.set_received(0) };
        let begun =
            buffer.as_target().and_then(|data| self.engine.receive(&mut self.ports, &selector.into().0, data, poster));
        Request(self.own_receive(begun, poster, buffer))
    }

    #[inline(always)]
    fn own_receive(
        &mut self,
        begun: Result<Begun<(Status, Option<Error>)>>,
        poster: (Owner, u64),
        mut buffer: Buffer,
    ) -> OpId {
        match begun {
            Ok(Begun::Done((status, error))) => {
                // SAFETY: a vector cannot fail to take bytes, so it has all that fit.
                unsafe { buffer.set_received(status.len) };
                self.finished(poster, status, error, Some(buffer))
            }
            // Posting polls nothing, so if this has finished already, it did so without a byte.
            Ok(Begun::Pending(id)) => self.hold(id, buffer),
            Err(error) => self.finished(poster, Status::UNMATCHED, Some(error), Some(buffer)),
        }
    }

    #[inline(always)]
    fn hold(&mut self, id: OpId, buffer: Buffer) -> OpId {
        self.engine.ops[id.index].buffer = Some(buffer);
        id
    }

    /// Makes an operation that is over already.
    #[inline(always)]
    pub(super) fn finished(
        &mut self,
        (owner, context): (Owner, u64),
        status: Status,
        error: Option<Error>,
        buffer: Option<Buffer>,
    ) -> OpId {
        let (id, op) = self.engine.ops.create(owner, context);
        debug_assert_eq!(op.state, State::New);
        (op.status, op.error, op.buffer) = (status, error, buffer);
        self.engine.ops.finish(id.index);
        id
    }
}
