//! Active messages at their receiver: the table of handlers, and what a handler may do.
//!
//! An active message travels as a tagged one does, with its header in front of the frame's payload. One that a
//! handler keeps becomes a claimed message, and so goes on holding its credit or its place among the envelopes.

use weftline_core::Result;

use super::inbound::Fault;
use super::pool::Incoming;
use super::receive::{Arrival, Envelope, Kind};
use super::{Engine, Owner};
use crate::matching::Key;
use crate::message::{Label, Selection, Space};
use crate::unwind::contain;
use crate::wire::Frame;
use crate::{Buffer, Claim, HandlerId, PeerEvent, PeerId, Request, SendOptions};

/// A sender hears of an unknown handler unless this many control frames wait for it.
const MAX_COMPLAINTS: usize = 64;

pub type Handler = Box<dyn FnMut(ActiveMessage<'_>) + Send>;

/// A message that has reached its handler.
///
/// A short payload is [here](Self::payload). A long one, or one whose sender was out of credit, is still with
/// the sender: [`receive_into`](Self::receive_into) says where it should land, and [`keep`](Self::keep) leaves
/// that for later. If the handler does neither, the payload is dropped, and the send finishes as usual.
pub struct ActiveMessage<'a> {
    engine: &'a mut Engine,
    key: Key,
    envelope: &'a Envelope,
    header: &'a [u8],
    /// The payload, or the memory key of one that is offered.
    bytes: &'a [u8],
    kept: &'a mut bool,
}

impl<'a> ActiveMessage<'a> {
    /// The sender.
    #[inline]
    pub fn peer(&self) -> PeerId {
        self.engine.peers[self.key.origin as usize].id
    }

    /// The header, which is always here.
    #[inline]
    pub fn header(&self) -> &'a [u8] {
        self.header
    }

    /// The payload's length.
    #[inline]
    pub fn payload_len(&self) -> usize {
        self.envelope.len
    }

    /// The payload, unless it is still with the sender.
    #[inline]
    pub fn payload(&self) -> Option<&'a [u8]> {
        match self.envelope.kind {
            Kind::Offered => (self.envelope.len == 0).then_some(&[]),
            Kind::Eager | Kind::Synchronous => Some(self.bytes),
        }
    }

    /// What the sender gave to [`SendOptions::user_data`].
    pub fn user_data(&self) -> Option<u64> {
        self.envelope.user_data()
    }

    /// Sends the sender an active or a tagged message, as soon as the handlers of this poll have run.
    /// No completion follows; if the peer fails, its event says so.
    pub fn reply<'h>(&mut self, options: impl Into<SendOptions<'h>>, payload: impl Into<Buffer>) -> Result<()> {
        let (peer, mut buffer) = (self.peer(), payload.into());
        let id = self.engine.create_send(peer, options.into(), buffer.as_source()?, (Owner::Nobody, 0))?;
        self.engine.ops[id.index].buffer = Some(buffer);
        self.engine.peers[peer.index as usize].queue.push_back(id);
        self.engine.mark_dirty(peer.index);
        Ok(())
    }

    /// Keeps the payload, or the right to fetch it, for any receive or for [`discard`](crate::Worker::discard).
    /// Until then it counts against the sender's credit, and a send that is not eager stays unfinished.
    pub fn keep(mut self) -> Claim {
        self.set_aside()
    }

    fn set_aside(&mut self) -> Claim {
        *self.kept = true;
        let payload = self.engine.pool.keep(Incoming::Lent(self.bytes));
        self.engine.set_aside(self.key, Space::Active, Arrival { envelope: *self.envelope, payload })
    }

    /// Receives the payload as [`recv_owned`](crate::Worker::recv_owned) does, with the handler's id as its tag.
    pub fn receive_into(mut self, buffer: impl Into<Buffer>, context: u64) -> Request {
        let poster = (Owner::Queue, context);
        let mut buffer = buffer.into();
        let begun = buffer.as_target().and_then(|data| {
            let ticket = self.set_aside().ticket;
            self.engine
                .receive_waiting(Selection::Claimed(ticket, Space::Active), data, poster)
                .map(|begun| begun.ok().expect("it was just claimed"))
        });
        Request(self.engine.ops.own_receive(begun, poster, buffer))
    }
}

impl Engine {
    pub fn set_handler(&mut self, HandlerId(id): HandlerId, handler: Option<Handler>) {
        self.handlers.resize_with(self.handlers.len().max(usize::from(id) + 1), || None);
        self.handlers[usize::from(id)] = handler;
    }

    /// Handles an active message whose credit has been charged. `bytes` starts with its header.
    #[inline(always)]
    pub(super) fn on_active(
        &mut self,
        index: u32,
        label: &Label,
        mut envelope: Envelope,
        bytes: &[u8],
    ) -> Result<(), Fault> {
        let (header, bytes) =
            bytes.split_at_checked(label.header_len()).ok_or("an active message shorter than its header")?;
        if envelope.kind != Kind::Offered {
            envelope.len = bytes.len();
        }
        if !self.call(index, label.handler(), &envelope, header, bytes) {
            if envelope.kind == Kind::Offered {
                self.decline(index, &envelope)
            } else {
                self.consumed(index, &envelope)
            }
        }
        if envelope.kind != Kind::Offered && !header.is_empty() {
            self.give_credit_back(index, header.len());
        }
        Ok(())
    }

    fn decline(&mut self, index: u32, envelope: &Envelope) {
        self.peers[index as usize].connection.offers -= 1;
        self.tell(index, Frame::Done { send: envelope.send });
    }

    pub(super) fn on_notification(&mut self, index: u32, handler: HandlerId, value: u64) {
        self.call(index, handler, &Envelope::unpaid(&self.peers[index as usize], 0, None), &value.to_le_bytes(), &[]);
    }

    /// Returns whether the handler kept the message.
    #[inline(always)]
    fn call(&mut self, index: u32, id: HandlerId, envelope: &Envelope, header: &[u8], bytes: &[u8]) -> bool {
        // A handler has no way to reach the table, so its place is free while it runs.
        let Some(mut handler) = self.handlers.get_mut(usize::from(id.0)).and_then(Option::take) else {
            self.report_unknown(index, id);
            return false;
        };
        let (key, mut kept) = (Key { tag: id.0.into(), origin: index }, false);
        let message = ActiveMessage { engine: self, key, envelope, header, bytes, kept: &mut kept };
        // Each thing that a handler can do to the engine is complete when it returns.
        if let Err(panic) = contain(|| handler(message)) {
            self.announce(PeerEvent::HandlerPanicked(self.peers[index as usize].id, id, panic));
        }
        // The place is still empty, and looking for something to drop there would cost a call.
        std::mem::forget(self.handlers[usize::from(id.0)].replace(handler));
        kept
    }

    #[cold]
    fn report_unknown(&mut self, index: u32, handler: HandlerId) {
        self.announce(PeerEvent::NoHandlerHere(self.peers[index as usize].id, handler));
        if self.peers[index as usize].connection.controls.len() < MAX_COMPLAINTS {
            self.tell(index, Frame::Unhandled { handler });
        }
    }
}

impl std::fmt::Debug for ActiveMessage<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ActiveMessage")
            .field("peer", &self.peer())
            .field("payload_len", &self.payload_len())
            .finish_non_exhaustive()
    }
}
