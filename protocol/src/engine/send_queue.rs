//! The front of a peer's send queue: choosing the protocol for a message, and sending its first frame.

use weftline_core::transport::{Outcome, Urgency};

use super::parts::Parts;
use super::step::Step;
use super::{finish, flow, rma, rndv_send};
use crate::connection::{AnyBody, Body, Protocol};
use crate::credit::Shortage;
use crate::index::PeerIx;
use crate::message::SendMode;
use crate::peers::Counted;
use crate::ports::Ports;
use crate::requests::{RequestId, State};
use crate::wire::{Frame, Rts};

/// Sends one frame for the oldest queued request. The last request of the queue goes with `last`.
#[inline]
pub fn step(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, last: Urgency) -> Step {
    let tx = &mut parts.peers[peer].connection.tx;
    let Some(request) = tx.front() else { return Step::Idle };
    let urgency = if tx.queue_len() > 1 { Urgency::Later } else { last };
    let step = match parts.requests.get_if(request, peer, State::Queued) {
        // It was cancelled or aborted.
        None => Step::Sent(0),
        Some(record) if record.rma().is_some() => rma::step(parts, ports, peer, request, urgency),
        Some(record) if record.is_barrier() => pass_barrier(parts, peer, request),
        Some(_) if tx.is_blocked() => Step::NoRoom,
        Some(_) => send_message(parts, ports, peer, request, urgency),
    };
    if parts.requests.get_if(request, peer, State::Queued).is_none() {
        parts.peers[peer].connection.tx.pop_front();
    }
    step
}

fn pass_barrier(parts: &mut Parts, peer: PeerIx, barrier: RequestId) -> Step {
    if parts.requests.of(peer).started_rma() > 0 {
        return Step::Idle;
    }
    parts.requests.finish_barrier(barrier.index());
    Step::Sent(0)
}

fn send_message(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, send: RequestId, urgency: Urgency) -> Step {
    let (tx, record) = (&parts.peers[peer].connection.tx, &parts.requests[send.index()]);
    let len = record.label().header_len() + record.data().len();
    let is_registered = record.send().is_some_and(|transfer| transfer.key().is_some());
    let protocol = tx.protocol(len, record.mode() == SendMode::Standard && record.data().region().is_some());
    // The receiver can read a message while its sender computes, so one that cannot be lent now does not wait.
    let may_wait = protocol == Protocol::Copy || !tx.lends_only_at_once();
    if protocol != Protocol::Rendezvous && !is_registered {
        if tx.has_credit_for(len) {
            match send_first_frame(parts, ports, (peer, send), protocol, urgency) {
                Step::NoRoom if !may_wait => {}
                step => return step,
            }
        } else {
            match tx.shortage() {
                Shortage::NotRequested => {
                    flow::request(parts, peer, len);
                    return Step::Sent(0);
                }
                Shortage::Requested if may_wait => return Step::Idle,
                Shortage::Refused if may_wait => {
                    return send_first_frame(parts, ports, (peer, send), Protocol::Rendezvous, urgency);
                }
                Shortage::Requested | Shortage::Refused => {}
            }
        }
    }
    rndv_send::register(parts, send);
    send_first_frame(parts, ports, (peer, send), Protocol::Rendezvous, urgency)
}

/// Sends a message's eager frame or its RTS.
fn send_first_frame(
    parts: &mut Parts,
    ports: &mut Ports,
    (peer, send): (PeerIx, RequestId),
    protocol: Protocol,
    urgency: Urgency,
) -> Step {
    let (tx, record) = (&mut parts.peers[peer].connection.tx, &mut parts.requests[send.index()]);
    let (label, mode, payload_len) = (record.label(), record.mode(), record.data().len());
    let (data, transfer) = record.source();
    let first_piece = transfer.and_then(|transfer| transfer.next_piece(payload_len));
    let header = transfer.map_or(&[][..], |transfer| transfer.header());
    let body = match (protocol, data.region(), transfer.and_then(|transfer| transfer.key())) {
        (Protocol::Rendezvous, _, Some((wire_id, key))) => AnyBody::Key(wire_id, key),
        (Protocol::Rendezvous, _, None) => AnyBody::Empty,
        (Protocol::Lend, Some(region), _) => AnyBody::Lent(region),
        _ => AnyBody::Data(data, 0..payload_len),
    };
    let (carried, is_inline) = (header.len() + body.len(), protocol != Protocol::Rendezvous);
    let wants_delivery = mode == SendMode::Delivered;
    let (name, keys_follow) = (send.to_wire(), !is_inline && first_piece.is_some());
    let rts = Frame::Rts(Rts { label, send: name, len: payload_len as u64, is_inline, wants_delivery, keys_follow });
    let is_eager = is_inline && mode == SendMode::Standard;
    let outcome = match (is_eager, is_inline) {
        (true, _) => tx.send_eager(ports, &label, header, body, urgency),
        (false, true) => tx.send_inline_rts(ports, &rts, header, body, urgency),
        (false, false) => tx.send(ports, &rts, header, body, urgency),
    };
    match outcome {
        Ok(Outcome::Full) => return Step::NoRoom,
        Ok(outcome) if is_eager => finish::when_flushed(parts, send, outcome),
        Ok(_) => {
            record.advance_to(State::AwaitingCts);
            if !is_inline {
                parts.peers[peer].count(Counted::RendezvousSend);
            }
            if let Some(piece) = first_piece.filter(|_| keys_follow) {
                parts.send_control(peer, Frame::PieceKey { send: name, len: piece.len() as u64 });
            }
        }
        Err(error) => parts.requests.fail(send.index(), error),
    }
    Step::Sent(carried)
}
