//! The arrival of a message: it goes to its handler, to the oldest receive that fits, or into the unexpected queue.

use super::am::Handlers;
use super::parts::Parts;
use super::{finish, flow, rndv_receive, stored};
use crate::connection::Order;
use crate::credit;
use crate::index::PeerIx;
use crate::matcher::{Envelope, Kind};
use crate::message::{Label, Space, Status};
use crate::pool::Incoming;
use crate::requests::{RequestId, State};
use crate::wire::{Fault, MAX_KEY, Rts, Stamp};

/// Takes a whole eager message that `Rx` has accepted. Returns whether to read on.
#[inline(always)]
pub fn eager(parts: &mut Parts, handlers: &mut Handlers, peer: PeerIx, label: &Label, payload: Incoming<'_>) -> bool {
    if label.space == Space::Active {
        to_handler(parts, handlers, peer, label, payload)
    } else {
        to_receive(parts, peer, label, payload)
    }
}

/// The half of [`eager`] for an active message.
#[inline(always)]
pub fn to_handler(
    parts: &mut Parts,
    handlers: &mut Handlers,
    peer: PeerIx,
    label: &Label,
    payload: Incoming<'_>,
) -> bool {
    let bytes = payload.bytes();
    handlers.on_message(parts, peer, label, Envelope::eager(bytes.len(), label.user_data), bytes);
    parts.pool.discard(payload);
    true
}

/// The half of [`eager`] for any other.
#[inline(always)]
pub fn to_receive(parts: &mut Parts, peer: PeerIx, label: &Label, payload: Incoming<'_>) -> bool {
    let bytes = payload.bytes();
    let len = bytes.len();
    let Some(receive) = parts.matcher.take_posted(label.key(peer)) else {
        keep_eager(parts, peer, label.tag, label.user_data, label.space, payload);
        return true;
    };
    let sender = &mut parts.peers[peer];
    let (id, must_settle) = (sender.id(), sender.connection.rx.credit().free(credit::cost(len)));
    let status = || Status::of_matched(id, label, len);
    if !parts.requests.finish_with(receive, status, bytes) {
        finish::receive_with(parts, receive, status(), bytes);
    }
    parts.pool.discard(payload);
    if must_settle {
        flow::settle(parts, peer);
    }
    // With no receive left, the caller is likely to post the one that the next message is for.
    parts.matcher.has_posted()
}

/// It takes the label's fields, which travel in registers. See the note on store forwarding in `engine`.
#[inline(never)]
fn keep_eager(parts: &mut Parts, peer: PeerIx, tag: u64, user_data: Option<u64>, space: Space, payload: Incoming<'_>) {
    let key = Label { tag, user_data, space }.key(peer);
    stored::keep(parts, key, Envelope::eager(payload.bytes().len(), user_data), payload);
}

/// Takes the stamp of an ordered frame on the general path, and sees to its acknowledgement.
#[inline]
pub fn take_stamp(parts: &mut Parts, peer: PeerIx, stamp: Stamp, len: usize) -> Result<Order, Fault> {
    let rx = &mut parts.peers[peer].connection.rx;
    let order = rx.take_stamp(stamp, len)?;
    if stamp.is_retained() {
        parts.timers.watch(peer);
        if rx.acknowledgement_is_due() {
            parts.agenda.mark_ready(peer);
        }
    }
    Ok(order)
}

/// Takes an eager frame that has come again and whole, after its start had matched `receive` on another lane.
#[cold]
pub fn fill_placed(parts: &mut Parts, peer: PeerIx, receive: RequestId, bytes: &[u8]) -> Result<(), Fault> {
    flow::free(parts, peer, credit::cost(bytes.len()));
    let Some(record) = parts.requests.get_if(receive, peer, State::Placing) else { return Ok(()) };
    if record.status().len != bytes.len() {
        return Err("a message again, with another length".into());
    }
    record.store(0, bytes);
    // SAFETY: the whole message has just been stored.
    unsafe { finish::receive(parts, receive.index()) };
    Ok(())
}

/// Matches an eager message of `len` bytes that is arriving in pieces, if a receive waits for it.
pub fn match_early(parts: &mut Parts, peer: PeerIx, label: &Label, len: usize) -> Option<RequestId> {
    if label.space == Space::Active {
        return None;
    }
    let receive = parts.matcher.take_posted(label.key(peer))?;
    parts.requests.matched(receive, Status::of_matched(parts.peers[peer].id(), label, len));
    parts.requests.await_bytes(receive, None);
    Some(parts.requests.id(receive))
}

pub fn rts(
    parts: &mut Parts,
    handlers: &mut Handlers,
    peer: PeerIx,
    rts: &Rts,
    payload: Incoming<'_>,
) -> Result<(), Fault> {
    let (label, carried) = (&rts.label, payload.bytes().len());
    let len = isize::try_from(rts.len).map_err(|_| "an RTS for more bytes than memory can hold")?.unsigned_abs();
    let fits = |body: usize| if rts.is_inline { body == len } else { body <= MAX_KEY };
    if !carried.checked_sub(label.header_len()).is_some_and(fits) {
        return Err("an RTS whose payload has the wrong length".into());
    }
    let connection = &mut parts.peers[peer].connection;
    connection.rx.rts_arrived()?;
    if rts.is_inline {
        connection.rx.charge(label, carried)?;
    }
    if rts.keys_follow && !rts.is_inline {
        connection.rx.piece_keys().expect(rts.send);
    }
    let epoch = connection.epochs.current();
    let kind = match (rts.is_inline, rts.wants_delivery) {
        (true, true) => {
            stored::send_fin(parts, peer, rts.send, epoch);
            eager(parts, handlers, peer, label, payload);
            return Ok(());
        }
        (true, false) => Kind::Synchronous,
        (false, true) => Kind::RendezvousWithFin,
        (false, false) => Kind::Rendezvous,
    };
    let (key, envelope) = (label.key(peer), Envelope::of_rts(kind, len, label.user_data, rts.send, epoch));
    if label.space == Space::Active {
        handlers.on_message(parts, peer, label, envelope, payload.bytes());
        parts.pool.discard(payload);
        return Ok(());
    }
    let Some(receive) = parts.matcher.take_posted(key) else {
        stored::keep(parts, key, envelope, payload);
        return Ok(());
    };
    let status = stored::status(parts, key, &envelope);
    if rts.is_inline {
        finish::receive_with(parts, receive, status, payload.bytes());
        parts.pool.discard(payload);
        stored::consumed(parts, peer, &envelope, len);
    } else {
        let memory_key = parts.pool.keep(payload);
        rndv_receive::start(parts, receive, status, &envelope, memory_key);
    }
    Ok(())
}
