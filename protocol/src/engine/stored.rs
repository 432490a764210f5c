//! Messages that wait at their receiver: storing one, and giving it to a receive.
//!
//! A stored message counts against the budget with its payload: through the credit that paid for it, or, for an RTS,
//! through `flow::hold`.
//!
//! A blocking receive that times out in the middle of a message is *interrupted*. Its request goes on as a *gatherer*,
//! which collects the message on the heap, and an envelope that names the gatherer goes to the front of the unexpected
//! queue. The receive that takes that envelope is the gatherer's *successor*, and gets the message once it is whole.

use weftline_core::{Error, ErrorKind};

use super::parts::Parts;
use super::{finish, flow, rndv_receive};
use crate::completion::Completion;
use crate::credit;
use crate::data::Data;
use crate::index::{PeerIx, RequestIx};
use crate::matcher::{Envelope, Kind, Message};
use crate::matching::Key;
use crate::message::{Claim, Label, Space, Status, sender_of};
use crate::peers::Counted;
use crate::pool::{Incoming, Payload};
use crate::requests::{Begun, Poster, Received, RequestId, State};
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
    if envelope.kind == Kind::Interrupted {
        return resume(parts, RequestId::from_wire(envelope.send).index(), data, poster);
    }
    let bytes = payload.bytes();
    data.make_room(bytes.len());
    let (len, stored) = (bytes.len(), data.len().min(bytes.len()));
    let error =
        data.write(0, bytes).err().or_else(|| finish::length_error(parts, &status, stored, data.element_size()));
    if let Payload::Pooled(buffer) = payload {
        parts.pool.give(std::mem::take(buffer));
    }
    consumed(parts, status.peer.index, envelope, len);
    Begun::Done(Received { status, error, stored })
}

/// Makes a gatherer of a blocking receive whose message is arriving, or if the receive is a successor, frees it.
/// Returns false, having changed nothing, if the message cannot be kept.
pub fn interrupt(parts: &mut Parts, receive: RequestIx, space: Space) -> bool {
    let record = &parts.requests[receive];
    if !matches!(record.state(), State::Placing | State::AwaitingChunks) || space == Space::Active {
        return false;
    }
    let status = record.status();
    let gatherer = match parts.requests.gatherer_for(receive) {
        Some(gatherer) => {
            parts.requests.finish(receive);
            parts.requests.take(receive);
            gatherer
        }
        None if parts.requests[receive].move_to_heap() => receive,
        None => return false,
    };
    let key = Label { tag: status.tag.0, user_data: None, space }.key(status.peer.index);
    if let Some(successor) = parts.matcher.take_posted(key) {
        parts.requests.follow(gatherer, successor);
    } else {
        let name = parts.requests.park(gatherer).to_wire();
        let envelope = Envelope::of_rts(Kind::Interrupted, status.len, status.user_data, name, 0);
        flow::hold(parts, status.peer.index, status.len);
        parts.matcher.put_back(key, Message { envelope, payload: Payload::EMPTY }, 0);
    }
    true
}

/// Gives a new receive the message of a gatherer.
#[cold]
fn resume(parts: &mut Parts, gatherer: RequestIx, mut data: Data, poster: Poster) -> Begun<Received> {
    let status = parts.requests[gatherer].status();
    flow::let_go(parts, status.peer.index, status.len);
    parts.requests.unpark(gatherer);
    data.make_room(status.len);
    let stored = data.len().min(status.len);
    if stored == 0 {
        finish::abort(parts, gatherer, Error::new(ErrorKind::Cancelled, "the message was discarded"));
    } else if !parts.requests.is_finished(gatherer) {
        let successor = parts.requests.add_receive(poster, data, false);
        parts.requests.follow(gatherer, successor.index());
        return Begun::Pending(successor);
    }
    let bytes = parts.requests[gatherer].take_gathered();
    if let Some(error) = parts.requests.take(gatherer).error.filter(|_| stored > 0) {
        return Begun::Done(Received { status, error: Some(error), stored: 0 });
    }
    let error =
        data.write(0, &bytes).err().or_else(|| finish::length_error(parts, &status, stored, data.element_size()));
    Begun::Done(Received { status, error, stored })
}

/// Drops the envelope of a send that was withdrawn, if it still waits for a receive.
pub fn on_retract(parts: &mut Parts, key: Key, send: u64) {
    let peer = sender_of(key);
    let epoch = parts.peers[peer].connection.epochs.current();
    let is_retracted = |envelope: &Envelope| {
        (envelope.is_rendezvous() || envelope.kind == Kind::Synchronous)
            && (envelope.send, envelope.epoch) == (send, epoch)
    };
    let Some(Message { envelope, payload }) = parts.matcher.take_unexpected_where(key, is_retracted) else { return };
    parts.peers[peer].connection.rx.rts_taken();
    parts.peers[peer].connection.rx.piece_keys().forget(send);
    if envelope.is_rendezvous() {
        flow::let_go(parts, peer, payload.bytes().len());
    } else {
        flow::free(parts, peer, credit::cost(payload.bytes().len()));
    }
    parts.pool.release(payload);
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
    parts.requests.matched(receive, Status { len: bytes.len(), ..status });
    let data = parts.requests[receive].data();
    let error = finish::length_error(parts, &status, bytes.len().min(data.len()), data.element_size());
    let record = &mut parts.requests[receive];
    record.store(0, &bytes);
    // SAFETY: the status has the length that was just stored, and a vector cannot fail to take bytes.
    unsafe { record.set_received() };
    record.set_error(record.error().cloned().or(error));
    parts.requests.matched(receive, status);
    parts.requests.finish(receive);
}
