//! Messages that wait at their receiver: storing one, and giving it to a receive.
//!
//! A stored message counts against the budget with its payload: through the credit that paid for it, or, for an RTS,
//! through `flow::hold`.

use weftline_core::ErrorKind;

use super::parts::Parts;
use super::{finish, flow, rndv_receive};
use crate::completion::Completion;
use crate::credit;
use crate::data::Data;
use crate::index::PeerIx;
use crate::matcher::{Envelope, Kind, Message};
use crate::matching::Key;
use crate::message::{Claim, Label, Space, Status, sender_of};
use crate::peers::Counted;
use crate::pool::{Incoming, Payload};
use crate::requests::{Begun, Poster, Received};
use crate::unwind::contain;
use crate::wire::Frame;

/// Stores a message that has found no receive.
#[inline(always)]
pub fn keep(parts: &mut Parts, key: Key, envelope: Envelope, payload: Incoming<'_>) {
    if envelope.is_rendezvous() {
        flow::hold(parts, sender_of(key), payload.bytes().len());
    }
    parts.peers[sender_of(key)].count(Counted::UnexpectedMessage);
    parts.matcher.keep(key, envelope, payload, &mut parts.pool);
}

#[inline(always)]
pub fn status(parts: &Parts, key: Key, envelope: &Envelope) -> Status {
    envelope.status(parts.peers[sender_of(key)].id(), key)
}

/// Sets a stored message aside for the receive that is given the claim.
pub fn claim(parts: &mut Parts, key: Key, space: Space, message: Message) -> Claim {
    let status = status(parts, key, &message.envelope);
    Claim { ticket: parts.matcher.claim(key, message), space, status }
}

/// Gives a message that was stored to a new receive. It is read where it lies, which saves copying it.
#[inline(always)]
pub fn receive(parts: &mut Parts, key: Key, message: &mut Message, mut data: Data, poster: Poster) -> Begun<Received> {
    let Message { envelope, payload } = message;
    let status = status(parts, key, envelope);
    if envelope.is_rendezvous() {
        flow::let_go(parts, status.peer.index, payload.bytes().len());
        let id = parts.requests.add_receive(poster, data, false);
        rndv_receive::start(parts, id.index(), status, envelope, std::mem::replace(payload, Payload::EMPTY));
        return Begun::Pending(id);
    }
    let bytes = payload.bytes();
    let (len, stored) = (bytes.len(), data.len().min(bytes.len()));
    let error =
        data.write(0, bytes).err().or_else(|| finish::length_error(parts, &status, stored, data.element_size()));
    if let Payload::Pooled(buffer) = payload {
        parts.pool.give(std::mem::take(buffer));
    }
    consumed(parts, status.peer.index, envelope, len);
    Begun::Done(Received { status, error, stored })
}

/// Settles the account of a message whose payload of `len` bytes was here, and has been received or dropped.
#[inline(always)]
pub fn consumed(parts: &mut Parts, peer: PeerIx, envelope: &Envelope, len: usize) {
    if envelope.kind == Kind::Synchronous {
        send_fin(parts, peer, envelope.send, envelope.epoch);
    }
    flow::free(parts, peer, credit::cost(len));
}

/// Tells the sender of an RTS that nothing more is needed, unless the connection that had `epoch` is over.
#[inline(never)]
pub fn send_fin(parts: &mut Parts, peer: PeerIx, send: u64, epoch: u32) {
    let connection = &mut parts.peers[peer].connection;
    if connection.is_open_as(epoch) {
        connection.rx.rts_taken();
        parts.send_control(peer, Frame::Fin { send });
    }
}

/// Gives the message of a finished receive that nobody will look at to the next receive that fits.
/// The completion's context is its place among such messages.
pub fn put_back(parts: &mut Parts, completion: Completion, space: Space) {
    let Completion { context, status, error, buffer: Some(buffer) } = completion else { return };
    let is_about_length = |kind| matches!(kind, ErrorKind::Truncated { .. } | ErrorKind::PartialElement { .. });
    let has_failed = error.is_some_and(|error| !is_about_length(error.kind()));
    // The buffer's `AsMut` and `Drop` may be the caller's code, and nobody is left to tell of a panic in them.
    // SAFETY: a receive with no error but of its length has stored all that fits.
    let bytes = contain(|| if has_failed { None } else { unsafe { buffer.into_message(status.len) } });
    let Ok(Some(bytes)) = bytes else { return };
    if space == Space::Active || parts.peers.get(status.peer).is_none() {
        return;
    }
    let peer = status.peer.index;
    let key = Label { tag: status.tag.0, user_data: None, space }.key(peer);
    let Some(receive) = parts.matcher.take_posted(key) else {
        flow::hold(parts, peer, bytes.len());
        let envelope = Envelope::eager(status.len, status.user_data);
        return parts.matcher.put_back(key, Message { envelope, payload: Payload::Foreign(bytes.into()) }, context);
    };
    // The first receive may have cut the message short, so the second is first finished as if it were that short.
    let stored = bytes.len().min(parts.requests[receive].data().len());
    let error = finish::length_error(parts, &status, stored, parts.requests[receive].data().element_size());
    parts.requests.matched(receive, Status { len: stored, ..status });
    let record = &mut parts.requests[receive];
    record.store(0, &bytes);
    // SAFETY: the status has the length that was just stored, and a vector cannot fail to take bytes.
    unsafe { record.set_received() };
    record.set_error(record.error().cloned().or(error));
    parts.requests.matched(receive, status);
    parts.requests.finish(receive);
}
