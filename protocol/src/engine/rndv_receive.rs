//! The receiver's side of a rendezvous. It has the transport read the message where the lane can, and otherwise sends a
//! CTS and collects chunks.

use std::ops::Range;

use weftline_core::transport::Native;
use weftline_core::{Error, ErrorKind};

use super::finish;
use super::parts::Parts;
use crate::agenda::Action;
use crate::index::{PeerIx, RequestIx};
use crate::matcher::{Envelope, Kind};
use crate::message::Status;
use crate::pool::Payload;
use crate::ports::Ports;
use crate::requests::{MatchedRts, ReceiveTransfer, RequestId, State};
use crate::wire::{Fault, Frame};

/// Starts to move a message into the receive that has matched its RTS. `key` is the payload of the RTS.
pub fn start(parts: &mut Parts, receive: RequestIx, status: Status, envelope: &Envelope, key: Payload) {
    let peer = status.peer.index;
    parts.requests.matched(receive, status);
    if !parts.peers[peer].connection.is_open_as(envelope.epoch) {
        let error = connection_is_gone(parts, peer);
        return parts.requests.fail(receive, error);
    }
    parts.peers[peer].connection.rx.rts_taken();
    let (id, data) = (parts.requests.id(receive), parts.requests[receive].data());
    let len = envelope.len.min(data.len());
    if len == 0 {
        parts.send_control(peer, Frame::Fin { send: envelope.send });
        // SAFETY: no byte fits.
        return unsafe { finish::receive(parts, receive) };
    }
    let can_be_read = !key.bytes().is_empty() && data.region().is_some();
    let wants_fin = envelope.kind == Kind::Rendezvous { wants_fin: true };
    let rts = MatchedRts { send: envelope.send, len, epoch: envelope.epoch, wants_fin };
    parts.requests.await_bytes(receive, Some(ReceiveTransfer::new(rts, key)));
    if can_be_read { parts.agenda.push(Action::StartGet(id)) } else { send_cts(parts, id) }
}

fn connection_is_gone(parts: &Parts, peer: PeerIx) -> Error {
    let peer = &parts.peers[peer];
    let reopened = || Error::new(ErrorKind::Closed, format!("the connection on which {peer} offered this has ended"));
    peer.connection.lifecycle.error().cloned().unwrap_or_else(reopened)
}

fn send_cts(parts: &mut Parts, receive: RequestId) {
    let record = &mut parts.requests[receive.index()];
    record.advance_to(State::AwaitingChunks);
    let (peer, rts) = (record.peer(), record.receive_mut().rts());
    parts.send_control(peer, Frame::Cts { send: rts.send, receive: receive.to_wire(), len: rts.len as u64 });
}

/// Has the transport that registered a message read it, or sends a CTS if none of the peer's lanes will.
pub fn start_get(parts: &mut Parts, ports: &mut Ports, receive: RequestId) {
    let Some(record) = parts.requests.get(receive).filter(|record| record.state() == State::AwaitingChunks) else {
        return;
    };
    let (peer, rts, payload) = (record.peer(), record.receive_mut().rts(), record.receive_mut().take_key());
    let lanes = &parts.peers[peer].connection.lanes;
    if let Some((&wire_id, key)) = payload.bytes().split_first()
        && let Some(target) = record.data().run(0, rts.len)
        && let mut routes =
            lanes.primary().into_iter().chain(lanes.active().iter().copied()).map(|lane| parts.lanes[lane].route())
        && let Some(route) = routes.find(|route| parts.local.wire_id(route.port) == Some(wire_id))
        // SAFETY: a receive in the state `WithTransport` keeps its buffer until `get_ended`.
        && unsafe { ports[route.port].access(route.slot, key, 0, Native::Get(target), receive.to_wire()) }
    {
        record.advance_to(State::WithTransport);
        if let Some(invitation) =
            ports[route.port].as_ring().and_then(|ring| ring.invitation(route.slot, receive.to_wire()))
        {
            parts.send_control(peer, Frame::Assist { send: rts.send, invitation });
        }
    } else {
        send_cts(parts, receive);
    }
    parts.pool.release(payload);
}

/// Takes the end of a transport's read of a message.
///
/// # Safety
/// The receive is in the state `WithTransport`. If the read is `whole`, it has written every byte that was asked for.
pub unsafe fn get_ended(parts: &mut Parts, receive: RequestId, whole: bool) {
    let record = &mut parts.requests[receive.index()];
    if !whole && record.error().is_none() {
        // The read was refused or the send was withdrawn. Either way the sender has the answer.
        return send_cts(parts, receive);
    }
    let (peer, rts) = (record.peer(), record.receive_mut().rts());
    if parts.peers[peer].connection.is_open_as(rts.epoch) {
        parts.send_control(peer, Frame::Fin { send: rts.send });
    }
    // SAFETY: the caller's promise, or the receive has an error.
    unsafe { finish::receive(parts, receive.index()) };
}

/// Checks that a chunk lies within its message. One for a receive that has finished is dropped later.
pub fn check_chunk(
    parts: &mut Parts,
    peer: PeerIx,
    receive: RequestId,
    offset: u64,
    len: usize,
) -> Result<usize, Fault> {
    let record = parts.requests.get_if(receive, peer, State::AwaitingChunks);
    let room = record.map_or(isize::MAX as usize, |record| record.receive_mut().rts().len);
    let offset = usize::try_from(offset).ok().filter(|&offset| offset <= room && len <= room - offset);
    offset.ok_or("a chunk outside its message".into())
}

/// Takes the bytes at `range` of a message.
///
/// # Safety
/// Without `bytes`, a port has written them in place.
pub unsafe fn on_chunk(parts: &mut Parts, peer: PeerIx, receive: RequestId, range: Range<usize>, bytes: Option<&[u8]>) {
    let Some(record) = parts.requests.get_if(receive, peer, State::AwaitingChunks) else { return };
    record.store_chunk(range, bytes);
    let (has_failed, transfer) = (record.error().is_some(), record.receive_mut());
    if transfer.is_whole() || has_failed {
        let rts = transfer.rts();
        if has_failed || rts.wants_fin || parts.peers[peer].connection.rx.peer_retains() {
            parts.send_control(peer, Frame::Fin { send: rts.send });
        }
        // SAFETY: every range has been stored or, by the caller's promise, written; or the receive has an error.
        unsafe { finish::receive(parts, receive.index()) };
    }
}

pub fn on_withdrawn(parts: &mut Parts, peer: PeerIx, receive: RequestId) {
    let Some(record) = parts.requests.get_if(receive, peer, State::AwaitingChunks) else { return };
    let successor = record.successor().filter(|&next| parts.requests.get_if(next, peer, State::Placing).is_some());
    let error = Error::new(ErrorKind::Cancelled, format!("{} aborted the send of this message", parts.peers[peer]));
    for failed in [receive].into_iter().chain(successor) {
        parts.requests.fail(failed.index(), error.clone());
    }
}
