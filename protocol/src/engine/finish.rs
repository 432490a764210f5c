//! The ways in which a request ends: finishing, being cancelled or aborted, and failing with its peer.

use weftline_core::transport::Outcome;
use weftline_core::{Error, ErrorKind};

use super::parts::Parts;
use crate::agenda::Action;
use crate::element::partial_element;
use crate::index::{PeerIx, RequestIx};
use crate::message::Status;
use crate::requests::{RequestId, State};
use crate::wire::Frame;

/// Finishes a send whose last frame the primary lane has taken, now or when that frame is flushed.
pub fn when_flushed(parts: &mut Parts, send: RequestId, outcome: Outcome) {
    if let Outcome::Staged(mark) = outcome {
        let record = &mut parts.requests[send.index()];
        record.advance_to(State::Staged);
        parts.peers[record.peer()].connection.tx.await_flush(mark, send);
    } else {
        parts.requests.finish(send.index());
    }
}

/// Finishes the staged sends that waited for the peer's primary lane to flush up to `mark`, and for nothing else.
pub fn flushed(parts: &mut Parts, peer: PeerIx, mark: u64) {
    let tx = &mut parts.peers[peer].connection.tx;
    let mut finish = |send| {
        if parts.requests.get_if(send, peer, State::Staged).is_some() {
            parts.requests.finish(send.index());
        }
    };
    while let Some(send) = tx.next_flushed(mark) {
        finish(send);
    }
    while let Some(send) = tx.next_acknowledged(mark) {
        finish(send);
    }
}

/// Finishes the sends that the peer has acknowledged, without waiting for their lane, which is about to be closed.
pub fn acknowledged(parts: &mut Parts, peer: PeerIx) {
    while let Some(send) = parts.peers[peer].connection.tx.next_arrived() {
        if parts.requests.get_if(send, peer, State::Staged).is_some() {
            parts.agenda.push(Action::Reclaim(peer));
            parts.requests.retire_buffer(send.index());
            parts.requests.finish(send.index());
        }
    }
}

/// The error for a message that is longer than the `room` of its receive, or is not a whole number of its elements.
#[inline]
pub fn length_error(parts: &Parts, status: &Status, room: usize, element_size: usize) -> Option<Error> {
    if status.len > room {
        Some(truncated(parts, status, room))
    } else if element_size > 1 && !status.len.is_multiple_of(element_size) {
        Some(partial_element(&parts.peers[status.peer.index], status.tag.0, status.len, element_size))
    } else {
        None
    }
}

#[cold]
fn truncated(parts: &Parts, status: &Status, room: usize) -> Error {
    let (peer, length, tag) = (&parts.peers[status.peer.index], status.len, status.tag.0);
    let mut message =
        format!("the message from {peer} with tag {tag:#x} has {length} bytes, and the receive holds {room}");
    if room == 0 {
        message += "; a borrowed Vec offers its length, and an owned one its capacity (see also recv_vec)";
    }
    Error::new(ErrorKind::Truncated { length }, message)
}

/// Finishes a matched receive.
///
/// # Safety
/// Every byte of its message that fits has been stored, or the receive has an error.
pub unsafe fn receive(parts: &mut Parts, receive: RequestIx) {
    let record = &mut parts.requests[receive];
    if record.error().is_none() {
        // SAFETY: the caller's promise.
        unsafe { record.set_received() };
        let (status, room, element_size) = (record.status(), record.data().len(), record.data().element_size());
        let error = length_error(parts, &status, room, element_size);
        parts.requests[receive].set_error(error);
    }
    if let Some(successor) = parts.requests[receive].successor() {
        pass_on(parts, receive, successor);
    }
    parts.requests.finish(receive);
}

/// Gives the whole message that was gathered for an interrupted receive to the receive that has matched it since.
#[cold]
fn pass_on(parts: &mut Parts, gatherer: RequestIx, successor: RequestId) {
    let (status, bytes) = (parts.requests[gatherer].status(), parts.requests[gatherer].take_gathered());
    if parts.requests.get_if(successor, status.peer.index, State::Placing).is_some() {
        receive_with(parts, successor.index(), status, &bytes);
    }
}

/// Finishes a receive that has just matched a message whose payload is here.
#[inline(never)]
pub fn receive_with(parts: &mut Parts, index: RequestIx, status: Status, payload: &[u8]) {
    parts.requests.matched(index, status);
    parts.requests[index].store(0, payload);
    // SAFETY: `store` has written what fits, or has set the error.
    unsafe { receive(parts, index) };
}

/// Ends a receive that has not matched or a send that has not left. Returns whether the request was one.
pub fn cancel(parts: &mut Parts, request: RequestIx) -> bool {
    let is_untouched = parts.requests[request].is_untouched();
    if is_untouched {
        give_up(parts, request, Error::new(ErrorKind::Cancelled, "the operation was cancelled"));
    }
    is_untouched
}

/// Ends a request in any state while its peer goes on, and tells the peer what it needs to know.
pub fn abort(parts: &mut Parts, request: RequestIx, error: Error) {
    let record = &mut parts.requests[request];
    let peer = record.peer();
    let notice = match record.state() {
        // The receiver learns of it when it asks for the bytes.
        State::AwaitingCts => return record.withdraw(),
        State::Streaming => Some(Frame::Withdrawn { receive: record.send_mut().receive() }),
        State::AwaitingChunks => Some(Frame::Fin { send: record.receive_mut().rts().send }),
        _ => None,
    };
    if let Some(frame) = notice {
        parts.send_control(peer, frame);
    }
    give_up(parts, request, error);
}

/// Ends a request in any state, without a word to its peer. A transport that holds its buffer first has to let go.
pub fn give_up(parts: &mut Parts, request: RequestIx, error: Error) {
    let (id, record) = (parts.requests.id(request), &mut parts.requests[request]);
    let (peer, state) = (record.peer(), record.state());
    match state {
        State::Free | State::Finished | State::AwaitingParts => return,
        State::WithTransport => {
            record.set_error(record.error().cloned().or(Some(error)));
            return parts.agenda.push(Action::StopRma(id));
        }
        State::Posted => {
            parts.requests.matched(request, Status::UNMATCHED);
            parts.matcher.remove_posted(request);
        }
        State::Staged => parts.agenda.push(Action::Reclaim(peer)),
        State::Streaming => stop_streaming(parts, id),
        // A barrier may have waited for it.
        State::AwaitingAnswer => parts.agenda.mark_ready(peer),
        State::Queued | State::AwaitingCts | State::Withdrawn | State::Placing | State::AwaitingChunks => {}
    }
    parts.requests.retire_buffer(request);
    parts.requests.fail(request, error);
    if state == State::Queued {
        sweep_send_queue(parts, peer);
        // Requests may have waited behind it, if it was a barrier.
        parts.agenda.mark_ready(peer);
    }
}

/// Drops the ids that ended requests have left in the peer's send queue, once they are most of it.
fn sweep_send_queue(parts: &mut Parts, peer: PeerIx) {
    let tx = &mut parts.peers[peer].connection.tx;
    if tx.queue_len() > 2 * parts.requests.of(peer).outgoing() {
        tx.sweep_queue(|id| parts.requests.get_if(id, peer, State::Queued).is_some());
    }
}

/// Takes a streaming send's bytes out of the outbox, and back from the lanes.
pub fn stop_streaming(parts: &mut Parts, send: RequestId) {
    let record = &mut parts.requests[send.index()];
    let (peer, transfer) = (record.peer(), record.send_mut());
    let connection = &mut parts.peers[peer].connection;
    connection.outbox.remove_stream_bytes(transfer.drop_unsent());
    let is_lent = connection.lanes.active().iter().map(|&lane| &parts.lanes[lane]).any(|lane| {
        if connection.tx.retains() {
            lane.holds_chunk_of(send)
        } else {
            transfer.staged().is_some_and(|mark| !lane.has_flushed(mark))
        }
    });
    if is_lent {
        parts.requests.retire_buffer(send.index());
        parts.agenda.push(Action::Reclaim(peer));
    }
}

/// Whether the error says only that the peer is not there, which a patient receive outlasts.
pub fn is_absence(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Closed | ErrorKind::Unreachable)
}

/// Gives up the requests that name `peer` and whose state is `chosen`. Patient receives outlast an absence.
pub fn fail_requests_of(parts: &mut Parts, peer: PeerIx, error: &Error, chosen: impl Fn(State) -> bool) {
    parts.requests.note_ended_peer(parts.peers[peer].id());
    for request in requests_of(parts, peer) {
        let record = &parts.requests[request];
        let waits_on = record.state() == State::Posted && record.is_patient() && is_absence(error);
        if chosen(record.state()) && !waits_on {
            give_up(parts, request, error.clone());
        }
    }
}

/// Every unfinished request that names `peer`.
pub fn requests_of(parts: &mut Parts, peer: PeerIx) -> Vec<RequestIx> {
    parts.requests.of(peer).all().iter().copied().chain(parts.matcher.posted_for(peer)).collect()
}

/// Aborts every request of the open scope.
pub fn abort_scope(parts: &mut Parts) {
    let error = Error::new(ErrorKind::Cancelled, "the operation's scope failed");
    for place in 0..parts.requests.scope_len() {
        if let Some(request) = parts.requests.scoped(place) {
            abort(parts, request, error.clone());
        }
    }
}
