//! One-sided operations at their initiator, on memory that is not mapped here.
//!
//! Each keeps its place in the peer's send queue. A device carries it out where one reaches the memory. Otherwise it
//! travels in frames and finishes on the target's answer, so a finished one has taken effect, and a refusal belongs to
//! the operation that caused it.
//!
//! A device says no more than that it refused. The operation then goes to the target's worker after all, which names
//! the reason. So does the notification of a put, as a last piece with no bytes.

use weftline_core::transport::{Accessed, Native, Outcome, Urgency};
use weftline_core::{Address, Error, ErrorKind};

use super::parts::Parts;
use super::step::Step;
use crate::connection::{AnyBody, Route};
use crate::index::PeerIx;
use crate::memory::device_key;
use crate::peers::Counted;
use crate::ports::Ports;
use crate::registry::Refusal;
use crate::requests::{RequestId, State, Verb};
use crate::wire::{Fault, Frame};

/// Gives a device the operation at the front of the send queue, or the primary lane its next frame.
/// The request leaves the state `Queued` once nothing of it is left to send.
pub fn step(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, request: RequestId, urgency: Urgency) -> Step {
    if start_on_device(parts, ports, peer, request) {
        return Step::Sent(0);
    }
    let (connection, record) = (&mut parts.peers[peer].connection, &mut parts.requests[request.index()]);
    if !connection.outbox.has_room_for_rma() {
        return Step::Idle;
    }
    let (rma, at, name) = (record.rma_mut().operation(), record.rma_mut().moved(), request.to_wire());
    let (span, (data, _)) = (rma.span, record.source());
    let (frame, body, piece_len) = match rma.verb {
        Verb::Put => {
            let len = connection.tx.frame_payload().min(data.len() - at);
            let frame = Frame::Put { request: name, span, at: at as u64, notify: rma.notify };
            (frame, AnyBody::Data(data, at..at + len), len)
        }
        Verb::Get => (Frame::Get { request: name, span }, AnyBody::Empty, 0),
        Verb::Atomic(atomic) => {
            (Frame::Atomic { request: name, region: span.region, start: span.start, atomic }, AnyBody::Empty, 0)
        }
    };
    let is_last = !matches!(rma.verb, Verb::Put) || (at + piece_len) as u64 == span.len;
    match connection.tx.send(ports, &frame, &[], body, if is_last { urgency } else { Urgency::Later }) {
        Ok(Outcome::Full) => return Step::NoRoom,
        Ok(_) if is_last => {
            parts.requests.move_rma(request.index(), State::AwaitingAnswer);
            connection.outbox.rma_sent();
            parts.peers[peer].count(Counted::EmulatedAccess);
        }
        Ok(_) => record.rma_mut().advance(piece_len),
        Err(error) => parts.requests.fail(request.index(), error),
    }
    Step::Sent(piece_len)
}

/// Hands a queued operation to the primary lane's port, if that takes it. Each is offered once.
#[inline]
fn start_on_device(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, request: RequestId) -> bool {
    let (tx, record) = (&parts.peers[peer].connection.tx, &mut parts.requests[request.index()]);
    let Some(keys) = record.rma_mut().take_device_keys() else { return false };
    let (Some(Route { port, slot }), Some(bytes)) = (tx.route(), record.data().region()) else { return false };
    let rma = record.rma_mut().operation();
    let operation = match rma.verb {
        // A notification needs the target's worker anyway, and one frame is the shorter way.
        Verb::Put if rma.notify.is_none() || bytes.len > tx.frame_payload() => Native::Put(bytes),
        Verb::Get => Native::Get(bytes),
        Verb::Atomic(atomic) if atomic.wide => Native::Atomic(atomic.code, atomic.operand, atomic.expected),
        Verb::Put | Verb::Atomic(_) => return false,
    };
    let (wire_id, address) = (parts.local.wire_id(port), parts.peers[peer].address());
    let Some(key) = wire_id.and_then(|wire_id| device_key(&keys, wire_id, address)) else { return false };
    // SAFETY: a request in the state `WithTransport` keeps its buffer until `device_ended`.
    let started = unsafe { ports[port].access(slot, key, rma.span.start, operation, request.to_wire()) };
    if started {
        parts.requests.move_rma(request.index(), State::WithTransport);
    }
    started
}

/// Takes a device's report on a one-sided operation that is in the state `WithTransport`.
pub fn device_ended(parts: &mut Parts, request: RequestId, outcome: Accessed) {
    let record = &mut parts.requests[request.index()];
    let (index, rma) = (record.peer(), record.rma_mut().operation());
    let (peer, is_done) = (&mut parts.peers[index], matches!(outcome, Accessed::Done(_)));
    if is_done {
        peer.count(Counted::NativeAccess);
    }
    let notifies = matches!(rma.verb, Verb::Put) && rma.notify.is_some();
    // The request has an error if it was aborted, or if its connection has ended.
    match (outcome, record.error()) {
        (Accessed::Unknown(why), earlier) => {
            let kind = earlier.map_or(ErrorKind::PeerFailed, Error::kind);
            let error = Error::new(kind, format!("the path to {peer} was lost: {why}"));
            record.set_error(Some(error.with_unknown_outcome()));
        }
        (Accessed::Done(old), _) if !notifies => {
            record.set_error(None);
            if matches!(rma.verb, Verb::Atomic(_)) {
                record.set_old_value(old);
            }
        }
        (Accessed::Done(_), Some(error)) => record.set_error(Some(error.with_unknown_outcome())),
        (Accessed::Undone, Some(_)) => {}
        (Accessed::Done(_) | Accessed::Undone, None) => {
            record.rma_mut().advance(if is_done { rma.span.len as usize } else { 0 });
            if !is_done {
                parts.learned_keys.forget(peer.id(), rma.span.region);
            }
            parts.requests.move_rma(request.index(), State::Queued);
            peer.connection.tx.put_back(request);
            return parts.agenda.mark_ready(index);
        }
    }
    finish(parts, index, request);
}

/// Finishes an operation that has left the send queue, where a barrier may wait for it.
fn finish(parts: &mut Parts, peer: PeerIx, request: RequestId) {
    parts.requests.finish(request.index());
    if parts.requests.of(peer).started_rma() == 0 && parts.peers[peer].connection.tx.queue_len() > 0 {
        parts.agenda.mark_ready(peer);
    }
}

/// Takes the answer to a request for a device's key: its transport's wire id and the key, or nothing.
pub fn on_key(parts: &mut Parts, peer: PeerIx, region: u64, payload: &[u8]) {
    let peer = &parts.peers[peer];
    if let (Some((&wire_id, key)), Some(context)) =
        (payload.split_first(), peer.address().hints(Address::CONTEXT_HINT).next())
        && key.len() <= usize::from(u8::MAX)
    {
        let keys = [(wire_id, key.into()), (Address::CONTEXT_HINT, context.into())];
        parts.learned_keys.learn(peer.id(), region, keys.into());
    }
}

/// Frees an operation's place in the window of unanswered ones.
fn answered(parts: &mut Parts, peer: PeerIx) {
    if parts.peers[peer].connection.outbox.rma_answered() {
        parts.agenda.mark_ready(peer);
    }
}

/// Takes the next piece of a get. Like an answer, it may be for an operation that was aborted.
pub fn on_get_reply(
    parts: &mut Parts,
    peer: PeerIx,
    request: RequestId,
    is_last: bool,
    bytes: &[u8],
) -> Result<(), Fault> {
    if is_last {
        answered(parts, peer);
    }
    let Some(record) = parts.requests.get_if(request, peer, State::AwaitingAnswer) else { return Ok(()) };
    let (len, transfer) = (record.data().len(), record.rma_mut());
    let (at, end) = (transfer.moved(), transfer.moved() + bytes.len());
    if !matches!(transfer.operation().verb, Verb::Get) || end > len || is_last != (end == len) {
        return Err("bytes that no get asked for".into());
    }
    transfer.advance(bytes.len());
    record.store(at, bytes);
    if is_last {
        finish(parts, peer, request);
    }
    Ok(())
}

pub fn on_answer(
    parts: &mut Parts,
    peer: PeerIx,
    request: RequestId,
    outcome: Result<u64, Refusal>,
) -> Result<(), Fault> {
    answered(parts, peer);
    let Some(record) = parts.requests.get_if(request, peer, State::AwaitingAnswer) else { return Ok(()) };
    let rma = record.rma_mut().operation();
    match (outcome, rma.verb) {
        (Err(Refusal::NotPermitted), Verb::Atomic(_)) if rma.device_atomics => {
            let why = "this memory takes only aligned 64-bit atomics that come through its owner's first RDMA device";
            record.set_error(Some(Error::new(ErrorKind::NotPermitted, format!("cannot apply an atomic: {why}"))));
        }
        (Err(refusal), verb) => {
            let (need, len) = verb.needs(record.data().len());
            record.set_error(Some(refusal.error(need, rma.span.start as usize, len, rma.memory_len)));
        }
        (Ok(_), Verb::Get) => return Err("an answer to a get without its bytes".into()),
        (Ok(old), Verb::Atomic(_)) => record.set_old_value(old),
        (Ok(_), Verb::Put) => {}
    }
    finish(parts, peer, request);
    Ok(())
}
