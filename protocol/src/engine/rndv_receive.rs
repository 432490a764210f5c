//! The receiver's side of a rendezvous. It has the transport read the message where the lane can, and otherwise sends a
//! CTS and collects chunks.

use std::ops::Range;

use weftline_core::transport::Native;
use weftline_core::{Error, ErrorKind};

use super::finish;
use super::parts::Parts;
use crate::agenda::Action;
use crate::connection::{PieceKey, Route};
use crate::index::{PeerIx, RequestIx};
use crate::matcher::{Envelope, Kind};
use crate::message::Status;
use crate::pool::Payload;
use crate::ports::Ports;
use crate::requests::{MatchedRts, Reading, ReceiveTransfer, Record, RequestId, State};
use crate::wire::{Fault, Frame, MAX_KEY};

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
    let has_key = !key.bytes().is_empty() || parts.peers[peer].connection.rx.piece_keys().bind(envelope.send, id);
    let can_be_read = has_key && data.region().is_some();
    let wants_fin = envelope.kind == Kind::RendezvousWithFin;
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

/// Has the transport that registered a message read as much of it as there are keys for, or sends a CTS if none of the
/// peer's lanes will.
pub fn start_get(parts: &mut Parts, ports: &mut Ports, receive: RequestId) {
    let is_reading = |record: &&mut Record| matches!(record.state(), State::AwaitingChunks | State::WithTransport);
    let Some(record) = parts.requests.get(receive).filter(is_reading).filter(|record| record.error().is_none()) else {
        return;
    };
    let (peer, rts, whole_key) = (record.peer(), record.receive_mut().rts(), record.receive_mut().take_key());
    if !whole_key.bytes().is_empty() {
        get(parts, ports, receive, whole_key.bytes(), 0..rts.len);
        return parts.pool.release(whole_key);
    }
    while let Some(PieceKey { range, bytes }) = parts.peers[peer].connection.rx.piece_keys().take_next(rts.send) {
        get(parts, ports, receive, &bytes, range);
    }
}

/// Starts to read the next `range` of a message. `key` has its transport's wire id in front.
fn get(parts: &mut Parts, ports: &mut Ports, receive: RequestId, key: &[u8], range: Range<usize>) {
    let record = &mut parts.requests[receive.index()];
    let (peer, rts) = (record.peer(), record.receive_mut().rts());
    if !record.receive_mut().wants_get() {
        return;
    }
    let (lanes, end) = (&parts.peers[peer].connection.lanes, range.end.min(rts.len));
    if let Some((&wire_id, key)) = key.split_first()
        && let Some(target) = record.data().run(range.start, end - range.start)
        && let mut lanes = lanes.primary().into_iter().chain(lanes.active().iter().copied()).map(|lane| &parts.lanes[lane])
        && let Some(lane) = lanes.find(|lane| parts.local.wire_id(lane.route().port) == Some(wire_id))
        && (range.start == 0 || lane.info().fetches_in_pieces)
        && let Route { port, slot } = lane.route()
        // SAFETY: a receive in the state `WithTransport` keeps its buffer until the last of its gets has ended.
        && unsafe { ports[port].access(slot, key, 0, Native::Get(target), receive.to_wire()) }
    {
        record.advance_to(State::WithTransport);
        record.receive_mut().get_started(end);
        if let Some(invitation) = ports[port].as_ring().and_then(|ring| ring.invitation(slot, receive.to_wire())) {
            parts.send_control(peer, Frame::Assist { send: rts.send, invitation });
        }
    } else {
        record.receive_mut().get_declined();
        if record.receive_mut().reading() == Reading::Failed {
            send_cts(parts, receive);
        }
    }
}

/// Takes the key of a piece of a message.
pub fn on_piece_key(parts: &mut Parts, peer: PeerIx, send: u64, len: u64, key: &[u8]) -> Result<(), Fault> {
    if key.len() > MAX_KEY {
        return Err(format!("a key of more than {MAX_KEY} bytes").into());
    }
    if let Some(receive) = parts.peers[peer].connection.rx.piece_keys().add(send, len, key)? {
        parts.agenda.push(Action::StartGet(receive));
    }
    Ok(())
}

/// Takes the end of a transport's read of a message, or of a piece of it.
///
/// # Safety
/// The receive is in the state `WithTransport`. If the read is `whole`, it has written every byte that was asked for.
pub unsafe fn get_ended(parts: &mut Parts, receive: RequestId, whole: bool) {
    let record = &mut parts.requests[receive.index()];
    record.receive_mut().get_ended(whole);
    match (record.receive_mut().reading(), record.error()) {
        (Reading::Going, _) => return,
        (Reading::AwaitsKey, None) => return record.advance_to(State::AwaitingChunks),
        // The read was refused or the send was withdrawn. Either way the sender has the answer.
        (Reading::Failed, None) => return send_cts(parts, receive),
        (Reading::Done, _) | (_, Some(_)) => {}
    }
    let (peer, rts) = (record.peer(), record.receive_mut().rts());
    if parts.peers[peer].connection.is_open_as(rts.epoch) {
        parts.send_control(peer, Frame::Fin { send: rts.send });
    }
    // SAFETY: by the caller's promises the gets have written each byte, or the receive has an error.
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
