//! Hands each whole frame to its protocol.

use super::am::Handlers;
use super::parts::Parts;
use super::rma_target::Put;
use super::{arrival, connect, failover, flow, hello, rma, rma_target, rndv_receive, rndv_send, stored};
use crate::connection::Order;
use crate::events::PeerEvent;
use crate::index::{LaneIx, PeerIx};
use crate::pool::Incoming;
use crate::requests::RequestId;
use crate::wire::{Fault, Frame, Span, Stamp};

/// A frame that has arrived whole on an active lane.
pub struct Whole<'a> {
    pub peer: PeerIx,
    pub lane: LaneIx,
    pub stamp: Stamp,
    pub frame: &'a Frame,
    pub payload: Incoming<'a>,
}

/// Returns whether to read on.
#[inline]
pub fn whole(parts: &mut Parts, handlers: &mut Handlers, whole: Whole<'_>) -> Result<bool, Fault> {
    let Whole { peer, lane, stamp, frame, payload } = whole;
    match *frame {
        Frame::Ack { chunks } => failover::on_ack(parts, peer, lane, stamp, chunks)?,
        Frame::Hello(ref said) => hello::on_hello(parts, peer, lane, said),
        Frame::Refused { bound, limit } => hello::on_refused(parts, peer, lane, bound, limit),
        Frame::Piece { at, len } => {
            let complete = parts.lanes[lane].reassembly().add_piece(at, len, payload.bytes())?;
            parts.pool.discard(payload);
            if let Some(bytes) = complete {
                let (stamp, frame, payload) = Frame::decode(&bytes)?;
                return ordered(parts, handlers, peer, stamp, &frame, Incoming::Lent(payload));
            }
        }
        _ => return ordered(parts, handlers, peer, stamp, frame, payload),
    }
    Ok(true)
}

fn ordered(
    parts: &mut Parts,
    handlers: &mut Handlers,
    peer: PeerIx,
    stamp: Stamp,
    frame: &Frame,
    payload: Incoming<'_>,
) -> Result<bool, Fault> {
    let bytes = payload.bytes();
    let order = arrival::take_stamp(parts, peer, stamp, bytes.len())?;
    let connection = &mut parts.peers[peer].connection;
    let (id, size) = (RequestId::from_wire, |word: u64| usize::try_from(word).unwrap_or(usize::MAX));
    match *frame {
        _ if order == Order::Repeated => {}
        Frame::Eager(ref label) => {
            connection.rx.charge(label, bytes.len())?;
            match connection.rx.take_placed() {
                Some(receive) => arrival::fill_placed(parts, peer, receive, bytes)?,
                None => return Ok(arrival::eager(parts, handlers, peer, label, payload)),
            }
        }
        Frame::Rts(ref rts) => {
            connection.outbox.check_backlog()?;
            return arrival::rts(parts, handlers, peer, rts, payload).map(|()| true);
        }
        Frame::Goodbye { is_leaving } => connect::on_goodbye(parts, peer, is_leaving),
        Frame::LaneLost { token } => failover::on_lane_lost(parts, peer, token),
        // The requests that the rest would name ended when the closing began.
        _ if !connection.lifecycle.is_open() => {}
        Frame::PieceKey { send, len } => rndv_receive::on_piece_key(parts, peer, send, len, bytes)?,
        Frame::Cts { send, receive, len } => rndv_send::on_cts(parts, peer, id(send), receive, len)?,
        Frame::Assist { send, invitation } => rndv_send::on_assist(parts, peer, id(send), invitation),
        Frame::Fin { send } => rndv_send::on_fin(parts, peer, id(send)),
        Frame::Withdrawn { receive } => rndv_receive::on_withdrawn(parts, peer, id(receive)),
        Frame::Retract { send, ref label } => stored::on_retract(parts, label.key(peer), send),
        Frame::CreditRequest { wanted } => flow::on_request(parts, peer, size(wanted)),
        Frame::Credit { bytes, is_answer } => flow::on_credit(parts, peer, size(bytes), is_answer),
        Frame::CreditRecall => flow::on_recall(parts, peer),
        Frame::CreditReturn { bytes } => flow::on_return(parts, peer, size(bytes))?,
        Frame::Put { request, span, at, notify } => {
            rma_target::on_put(parts, handlers, peer, Put { request, span, at, notify, bytes })?;
        }
        Frame::Get { request, span } => rma_target::on_get(parts, peer, request, span),
        Frame::Atomic { request, region, start, atomic } => {
            rma_target::on_atomic(parts, peer, request, Span { region, start, len: atomic.width() as u64 }, atomic);
        }
        Frame::GetReply { request, is_last } => rma::on_get_reply(parts, peer, id(request), is_last, bytes)?,
        Frame::RmaAnswer { request, outcome } => rma::on_answer(parts, peer, id(request), outcome)?,
        Frame::KeyRequest { region } => rma_target::on_key_request(parts, peer, region),
        Frame::Key { region } => rma::on_key(parts, peer, region, bytes),
        Frame::Unhandled { handler } => parts.events.push(PeerEvent::NoHandlerThere(parts.peers[peer].id(), handler)),
        Frame::Chunk { .. } | Frame::Ack { .. } | Frame::Piece { .. } | Frame::Hello(_) | Frame::Refused { .. } => {
            return Err("pieces of a frame that is never retained".into());
        }
    }
    parts.pool.discard(payload);
    parts.peers[peer].connection.outbox.check_backlog()?;
    Ok(true)
}
