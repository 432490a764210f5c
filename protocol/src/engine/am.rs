//! Active messages at their receiver: the table of handlers, and what a handler may do.
//!
//! An active message travels as a tagged one does, with its header in front of the frame's payload. One that a
//! handler keeps becomes a claimed message, and so goes on counting against the budget.

use weftline_core::{Error, ErrorKind, Result};

use super::parts::Parts;
use super::{admit, flow, stored};
use crate::buffer::Buffer;
use crate::credit;
use crate::events::PeerEvent;
use crate::index::PeerIx;
use crate::matcher::{Envelope, Message};
use crate::matching::Key;
use crate::message::{Claim, HandlerId, Label, PeerId, SendOptions, Space, sender_of};
use crate::pool::Incoming;
use crate::requests::{Poster, Request};
use crate::unwind::contain;
use crate::wire::Frame;

/// A sender hears of an unknown handler unless this many control frames wait for it.
const MAX_COMPLAINTS: usize = 64;
/// Unfinished replies to one peer may hold this much, or four times the receive budget if that is more.
const MAX_REPLY_BYTES: usize = 128 << 20;

pub type Handler = Box<dyn FnMut(ActiveMessage<'_>) + Send>;

/// A message that has reached its handler.
///
/// A short payload has arrived with it: see [`payload`](Self::payload). A long payload, or one whose sender was out of
/// credit, is still with the sender. [`receive_into`](Self::receive_into) fetches it into a buffer, and
/// [`keep`](Self::keep) leaves that for later. If the handler calls neither, the payload is dropped, and the send
/// finishes as usual.
pub struct ActiveMessage<'a> {
    parts: &'a mut Parts,
    key: Key,
    envelope: &'a Envelope,
    header: &'a [u8],
    /// The payload, or the memory key of one that is still with the sender.
    bytes: &'a [u8],
    is_taken: &'a mut bool,
}

impl<'a> ActiveMessage<'a> {
    /// The sender.
    #[inline]
    pub fn peer(&self) -> PeerId {
        self.parts.peers[sender_of(self.key)].id()
    }

    /// The header, which always arrives with the message.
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
        if self.envelope.is_rendezvous() { (self.envelope.len == 0).then_some(&[]) } else { Some(self.bytes) }
    }

    /// What the sender gave to [`SendOptions::user_data`].
    pub fn user_data(&self) -> Option<u64> {
        self.envelope.user_data()
    }

    /// Sends an active or a tagged message to the sender, as soon as the handlers of this poll have run. No completion
    /// follows. If the peer fails, its event says so.
    ///
    /// It fails with [`Limit`](ErrorKind::Limit) while earlier replies that this peer has not taken hold too much
    /// memory. A larger `WEFTLINE_RECEIVE_BUDGET` raises that limit.
    pub fn reply<'h>(&mut self, options: impl Into<SendOptions<'h>>, payload: impl Into<Buffer>) -> Result<()> {
        let (to, options, mut buffer) = (self.peer(), options.into(), payload.into());
        let (data, parts) = (buffer.as_source()?, &mut *self.parts);
        let peer = admit::message(parts, to, &options)?;
        check_unread_replies(parts, peer)?;
        let send = parts.requests.add_send(Poster::NOBODY, to, &options, data);
        parts.requests.hold(send, Some(buffer));
        parts.peers[peer].connection.tx.enqueue(send);
        parts.agenda.mark_ready(peer);
        Ok(())
    }

    /// Sets the message aside. Give the claim to any receive, or to [`discard`](crate::Worker::discard). Until then the
    /// message counts against its sender's credit, and a long send stays unfinished.
    pub fn keep(mut self) -> Claim {
        let message = self.take();
        stored::claim(self.parts, self.key, Space::Active, message)
    }

    /// Receives the payload as [`recv_owned`](crate::Worker::recv_owned) does, with the handler's id as its tag.
    pub fn receive_into(mut self, buffer: impl Into<Buffer>, context: u64) -> Request {
        let (poster, mut buffer) = (Poster::queue(context), buffer.into());
        let begun = buffer.as_target().map(|data| {
            let mut message = self.take();
            stored::receive(self.parts, self.key, &mut message, data, poster)
        });
        Request(self.parts.requests.own_receive(begun, poster, buffer))
    }

    /// Makes a stored message of this one.
    fn take(&mut self) -> Message {
        *self.is_taken = true;
        if self.envelope.is_rendezvous() {
            flow::hold(self.parts, sender_of(self.key), self.bytes.len());
        }
        Message { envelope: *self.envelope, payload: self.parts.pool.keep(Incoming::Lent(self.bytes)) }
    }
}

fn check_unread_replies(parts: &Parts, peer: PeerIx) -> Result<()> {
    let limit = MAX_REPLY_BYTES.max(parts.budget.limit().saturating_mul(4));
    if parts.requests.of(peer).reply_bytes() < limit {
        return Ok(());
    }
    let why = format!("it has yet to take {limit} bytes of earlier replies, which is the limit");
    let message = format!("cannot reply to {}: {why}; WEFTLINE_RECEIVE_BUDGET raises it", parts.peers[peer]);
    Err(Error::new(ErrorKind::Limit, message))
}

/// The handlers, by their ids.
#[derive(Default)]
pub struct Handlers(Vec<Option<Handler>>);

impl Handlers {
    pub fn set(&mut self, HandlerId(id): HandlerId, handler: Option<Handler>) {
        self.0.resize_with(self.0.len().max(usize::from(id) + 1), || None);
        self.0[usize::from(id)] = handler;
    }

    /// Handles an active message. `bytes` starts with its whole header, and has been paid for unless it is a
    /// rendezvous.
    #[inline(always)]
    pub fn on_message(&mut self, parts: &mut Parts, peer: PeerIx, label: &Label, mut envelope: Envelope, bytes: &[u8]) {
        let (header, payload) = bytes.split_at(label.header_len());
        if !envelope.is_rendezvous() {
            envelope.len = payload.len();
        }
        // The handler gets a copy, so that the compiler knows what this one holds afterwards.
        let copy = envelope;
        match (self.call(parts, peer, label.handler(), &copy, header, payload), envelope.is_rendezvous()) {
            (false, false) => stored::consumed(parts, peer, &envelope, bytes.len()),
            (false, true) => stored::send_fin(parts, peer, envelope.send, envelope.epoch),
            (true, false) => flow::free(parts, peer, header.len()),
            (true, true) => {}
        }
    }

    /// Tells a handler of a put, as an active message without a payload.
    pub fn on_notification(&mut self, parts: &mut Parts, peer: PeerIx, handler: HandlerId, value: u64) {
        // No credit has paid for it, and the handler may keep it.
        flow::hold(parts, peer, 0);
        if !self.call(parts, peer, handler, &Envelope::eager(0, None), &value.to_le_bytes(), &[]) {
            parts.peers[peer].connection.rx.credit().let_go(credit::cost(0), &mut parts.budget);
        }
    }

    /// Returns whether the handler took the message.
    #[inline(always)]
    fn call(
        &mut self,
        parts: &mut Parts,
        peer: PeerIx,
        id: HandlerId,
        envelope: &Envelope,
        header: &[u8],
        bytes: &[u8],
    ) -> bool {
        let Some(Some(handler)) = self.0.get_mut(usize::from(id.0)) else {
            report_unknown(parts, peer, id);
            return false;
        };
        let (key, mut is_taken) = (Key { tag: id.0.into(), origin: peer.get() as u32 }, false);
        let message = ActiveMessage { parts, key, envelope, header, bytes, is_taken: &mut is_taken };
        // Each thing that a handler can do to the engine is complete when it returns.
        if let Err(panic) = contain(|| handler(message)) {
            parts.events.push(PeerEvent::HandlerPanicked(parts.peers[peer].id(), id, panic));
        }
        is_taken
    }
}

#[cold]
fn report_unknown(parts: &mut Parts, peer: PeerIx, handler: HandlerId) {
    parts.events.push(PeerEvent::NoHandlerHere(parts.peers[peer].id(), handler));
    if parts.peers[peer].connection.outbox.control_count() < MAX_COMPLAINTS {
        parts.send_control(peer, Frame::Unhandled { handler });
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
