//! The bytes that come up from a lane: the fast path for a whole eager message, and putting all else together.
//!
//! Whatever a peer gets wrong becomes a [`Fault`], which fails that peer alone.

use weftline_core::memory::Region;
use weftline_core::transport::MAX_FRAME;
use weftline_core::{Error, ErrorKind};

use super::am::Handlers;
use super::dispatch::{self, Whole};
use super::parts::Parts;
use super::{arrival, connect, finish, flow, hello, rndv_receive};
use crate::connection::{Destination, OVERDRAWN, Order, SHORT_OF_HEADER, Stage};
use crate::credit;
use crate::index::{LaneIx, PeerIx};
use crate::message::{Label, Space};
use crate::pool::Incoming;
use crate::requests::{RequestId, State};
use crate::wire::{Fault, Frame, Stamp};

/// Shorter pieces of a list are cheaper to copy than to read one by one.
const SHORTEST_PLACED_RUN: usize = 4096;

/// The fast path: takes `bytes` if they are the peer's next frame and a whole eager message. Returns whether to read
/// on, or `None` having changed nothing.
#[inline(always)]
pub fn eager(parts: &mut Parts, handlers: &mut Handlers, peer: PeerIx, bytes: &[u8]) -> Option<bool> {
    let (label, payload) = parts.peers[peer].connection.rx.take_eager(bytes, |_, _| true)?;
    Some(if label.space != Space::Active {
        arrival::to_receive(parts, peer, &label, Incoming::Lent(payload))
    } else if payload.len() < label.header_len() {
        fail(parts, peer, SHORT_OF_HEADER.into())
    } else {
        arrival::to_handler(parts, handlers, peer, &label, Incoming::Lent(payload))
    })
}

/// Fails the peer, and returns that there is no point in reading on.
#[cold]
#[inline(never)]
fn fail(parts: &mut Parts, peer: PeerIx, fault: Fault) -> bool {
    let message = format!("{} broke the protocol: it sent {fault}", parts.peers[peer]);
    connect::fail(parts, peer, Error::new(ErrorKind::Protocol, message));
    false
}

/// The general path: a frame begins with `bytes`, and `rest` more follow. Returns whether to read on.
#[inline(never)]
pub fn frame(parts: &mut Parts, handlers: &mut Handlers, lane: LaneIx, bytes: &[u8], rest: usize) -> bool {
    match parts.lanes[lane].stage() {
        Stage::Active(peer) => {
            begin_frame(parts, handlers, peer, lane, bytes, rest).unwrap_or_else(|fault| fail(parts, peer, fault))
        }
        Stage::Pending(peer) => {
            hello::on_pending_frame(parts, peer, lane, bytes);
            true
        }
        Stage::Refused | Stage::Closing => false,
    }
}

fn begin_frame(
    parts: &mut Parts,
    handlers: &mut Handlers,
    peer: PeerIx,
    lane: LaneIx,
    bytes: &[u8],
    rest: usize,
) -> Result<bool, Fault> {
    if parts.lanes[lane].reassembly().left() != 0 {
        return Err("a frame in the middle of another".into());
    }
    if rest > MAX_FRAME {
        return Err(format!("a frame of more than {MAX_FRAME} bytes").into());
    }
    let (stamp, frame, payload) = Frame::decode(bytes)?;
    let len = payload.len() + rest;
    if len > 0 && !frame.has_payload() {
        return Err(format!("{len} stray bytes after a control frame").into());
    }
    let rx = &mut parts.peers[peer].connection.rx;
    let destination = match frame {
        Frame::Chunk { receive, offset } => {
            let (receive, wants_ack) = (RequestId::from_wire(receive), stamp.is_retained());
            if wants_ack {
                rx.note_retained_chunk();
            }
            let offset = rndv_receive::check_chunk(parts, peer, receive, offset, len)?;
            Destination::Chunk { receive, offset, wants_ack }
        }
        _ if rest == 0 => {
            let payload = Incoming::Lent(payload);
            return dispatch::whole(parts, handlers, Whole { peer, lane, stamp, frame: &frame, payload });
        }
        Frame::Eager(_) if !stamp.is_retained() && !rx.credit().covers(credit::cost(len)) => {
            return Err(OVERDRAWN.into());
        }
        _ => {
            let receive = if let Frame::Eager(label) = &frame { place(parts, peer, stamp, label, len) } else { None };
            if let Some(receive) = receive {
                Destination::Message { stamp, receive, offset: 0 }
            } else {
                let Some(bytes) = parts.pool.take(len) else { return Ok(run_out_of_memory(parts, peer, len)) };
                Destination::Buffer { stamp, frame, bytes }
            }
        }
    };
    parts.lanes[lane].reassembly().begin(len, destination);
    // SAFETY: the bytes are given.
    unsafe { continue_frame(parts, handlers, peer, lane, payload.len(), Some(payload)) }
}

#[cold]
fn run_out_of_memory(parts: &mut Parts, peer: PeerIx, len: usize) -> bool {
    let shortage = Error::system(format!("hold {len} bytes from {}", parts.peers[peer]), rustix::io::Errno::NOMEM);
    connect::fail(parts, peer, Error::new(ErrorKind::Refused, shortage.to_string()));
    false
}

/// Sends the rest of an eager message that is being buffered straight to its receive, once there is one.
fn redirect(parts: &mut Parts, peer: PeerIx, lane: LaneIx) {
    let reassembly = parts.lanes[lane].reassembly();
    let &Destination::Buffer { stamp, frame: Frame::Eager(label), ref bytes } = reassembly.destination() else {
        return;
    };
    let len = bytes.len() + reassembly.left();
    if let Some(receive) = place(parts, peer, stamp, &label, len) {
        let start = parts.lanes[lane].reassembly().redirect(receive);
        parts.requests[receive.index()].store(0, &start);
        parts.pool.give(start);
    }
}

/// Matches an eager message of `len` bytes that has not arrived whole, if it is next and a receive waits for it.
fn place(parts: &mut Parts, peer: PeerIx, stamp: Stamp, label: &Label, len: usize) -> Option<RequestId> {
    if !parts.peers[peer].connection.rx.may_place(stamp, len) {
        return None;
    }
    let receive = arrival::match_early(parts, peer, label, len)?;
    parts.peers[peer].connection.rx.place(receive);
    Some(receive)
}

/// Takes the end of an eager message of `len` bytes.
///
/// # Safety
/// All of it has been stored in `receive`, unless that has ended.
unsafe fn end_placing(
    parts: &mut Parts,
    peer: PeerIx,
    stamp: Stamp,
    receive: RequestId,
    len: usize,
) -> Result<(), Fault> {
    if arrival::take_stamp(parts, peer, stamp, len)? == Order::Next {
        let rx = &mut parts.peers[peer].connection.rx;
        rx.take_placed();
        if !rx.credit().charge(credit::cost(len)) {
            return Err(OVERDRAWN.into());
        }
        flow::free(parts, peer, credit::cost(len));
    }
    if parts.requests.get_if(receive, peer, State::Placing).is_some() {
        // SAFETY: the caller's promise.
        unsafe { finish::receive(parts, receive.index()) };
    }
    Ok(())
}

/// Where a port may write the next bytes of the lane's unfinished frame.
pub fn room_for_more(parts: &mut Parts, lane: LaneIx) -> Option<Region> {
    let Stage::Active(peer) = parts.lanes[lane].stage() else { return None };
    redirect(parts, peer, lane);
    let reassembly = parts.lanes[lane].reassembly();
    let (receive, offset, state) = match *reassembly.destination() {
        Destination::Nowhere | Destination::Buffer { .. } => return reassembly.buffer_room(),
        Destination::Message { receive, offset, .. } => (receive, offset, State::Placing),
        Destination::Chunk { receive, offset, .. } => (receive, offset, State::AwaitingChunks),
    };
    let (left, data) = (reassembly.left(), parts.requests.get_if(receive, peer, state)?.data());
    data.run(offset, left).filter(|run| run.len >= left.min(SHORTEST_PLACED_RUN))
}

/// Takes the next `len` bytes of the lane's unfinished frame. Returns whether to read on.
///
/// # Safety
/// `bytes` has that length. If it is `None`, that much was written to the last [`room_for_more`].
pub unsafe fn more(parts: &mut Parts, handlers: &mut Handlers, lane: LaneIx, len: usize, bytes: Option<&[u8]>) -> bool {
    parts.lanes[lane].count_bytes(0, len);
    let Stage::Active(peer) = parts.lanes[lane].stage() else { return false };
    // SAFETY: the caller's promise is the same.
    unsafe { continue_frame(parts, handlers, peer, lane, len, bytes) }.unwrap_or_else(|fault| fail(parts, peer, fault))
}

/// # Safety
/// As for [`more`].
unsafe fn continue_frame(
    parts: &mut Parts,
    handlers: &mut Handlers,
    peer: PeerIx,
    lane: LaneIx,
    len: usize,
    bytes: Option<&[u8]>,
) -> Result<bool, Fault> {
    if bytes.is_some() {
        redirect(parts, peer, lane);
    }
    let reassembly = parts.lanes[lane].reassembly();
    // SAFETY: the caller's promise.
    unsafe { reassembly.advance(len, bytes) }?;
    match *reassembly.destination() {
        Destination::Nowhere | Destination::Buffer { .. } => {}
        Destination::Message { receive, offset: end, .. } => {
            if let (Some(record), Some(bytes)) = (parts.requests.get_if(receive, peer, State::Placing), bytes) {
                record.store(end - len, bytes);
            }
        }
        // SAFETY: the caller's promise.
        Destination::Chunk { receive, offset: end, .. } => unsafe {
            rndv_receive::on_chunk(parts, peer, receive, end - len..end, bytes);
        },
    }
    match parts.lanes[lane].reassembly().finish() {
        Some(Destination::Buffer { stamp, frame, bytes }) => {
            let payload = Incoming::Gathered(bytes);
            dispatch::whole(parts, handlers, Whole { peer, lane, stamp, frame: &frame, payload })
        }
        Some(Destination::Message { stamp, receive, offset: len }) => {
            // SAFETY: each piece was stored or, by the caller's promise, written in place.
            unsafe { end_placing(parts, peer, stamp, receive, len) }?;
            Ok(parts.matcher.has_posted())
        }
        Some(Destination::Chunk { wants_ack: true, .. }) => {
            parts.lanes[lane].owe_chunk_acknowledgement();
            parts.agenda.mark_ready(peer);
            Ok(true)
        }
        Some(Destination::Chunk { .. } | Destination::Nowhere) | None => Ok(true),
    }
}
