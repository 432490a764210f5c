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
    let (label, mode, payload_len) = (record.label(), record.mode(), record.data().len());
    let len = label.header_len() + payload_len;
    let mut protocol = tx.protocol(len, mode == SendMode::Standard && record.data().region().is_some());
    if protocol == Protocol::Rendezvous {
        rndv_send::register(parts, send);
    } else if !tx.has_credit_for(len) {
        match tx.shortage() {
            Shortage::NotRequested => {
                flow::request(parts, peer, len);
                return Step::Sent(0);
            }
            Shortage::Requested => return Step::Idle,
            Shortage::Refused => protocol = Protocol::Rendezvous,
        }
    }

    let (tx, record) = (&mut parts.peers[peer].connection.tx, &mut parts.requests[send.index()]);
    let (data, transfer) = record.source();
    let header = transfer.map_or(&[][..], |transfer| transfer.header());
    let body = match (protocol, data.region(), transfer.and_then(|transfer| transfer.key())) {
        (Protocol::Rendezvous, _, Some((wire_id, key))) => AnyBody::Key(wire_id, key),
        (Protocol::Rendezvous, _, None) => AnyBody::Empty,
        (Protocol::Lend, Some(region), _) => AnyBody::Lent(region),
        _ => AnyBody::Data(data, 0..payload_len),
    };
    let (carried, is_inline) = (header.len() + body.len(), protocol != Protocol::Rendezvous);
    let wants_delivery = mode == SendMode::Delivered;
    let rts = Frame::Rts(Rts { label, send: send.to_wire(), len: payload_len as u64, is_inline, wants_delivery });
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
        }
        Err(error) => parts.requests.fail(send.index(), error),
    }
    Step::Sent(carried)
}
