//! Giving frames to lanes, in the order: acknowledgements, replay, control frames, queued sends, chunks.

use std::ops::Range;

use weftline_core::Result;
use weftline_core::memory::{Region, copy_shared};
use weftline_core::transport::{Outcome, Urgency, WHOLE_FRAME};

use super::credit::Asking;
use super::peer::Lane;
use super::replay::Replay;
use super::{Engine, Phase, Ports, State};
use crate::SendOptions;
use crate::data::Data;
use crate::wire::{Frame, MAX_HEAD, Stamp};

/// Ordered frames are acknowledged at once from this weight on, and otherwise at the next maintenance.
pub const ACKNOWLEDGE_AT: usize = 256 << 10;

/// A frame's payload.
pub enum Body<'a> {
    Bytes(&'a [u8]),
    /// A transport's wire id, and its key to some memory.
    Key(u8, &'a [u8]),
    Data(&'a mut Data, Range<usize>),
    /// Registered memory, which others may write meanwhile. It is valid during the call.
    Shared(Region),
    /// Valid until the frame is flushed, or its lane is reclaimed or closed. Never for a frame that is kept.
    Lent(Region),
}

/// Writes one frame to a lane, and a copy to `replay`. Only a pack callback can fail it, and then nothing is sent.
pub fn put(
    ports: &mut Ports,
    lane: &mut Lane,
    head: &[u8],
    body: Body<'_>,
    replay: Option<&mut Replay>,
    urgency: Urgency,
) -> Result<Outcome> {
    if !lane.greet(ports) {
        return Ok(Outcome::Full);
    }
    let port = &mut ports[lane.port];
    let len = head.len()
        + match &body {
            Body::Bytes(bytes) => bytes.len(),
            Body::Key(_, key) => 1 + key.len(),
            Body::Data(_, range) => range.len(),
            Body::Shared(region) => region.len,
            Body::Lent(body) => {
                // SAFETY: see `Body::Lent`.
                let outcome = unsafe { port.lend(lane.slot, head, *body) };
                return Ok(lane.note(head.len() + body.len, outcome));
            }
        };
    let Some(room) = port.reserve(lane.slot, len) else { return Ok(Outcome::Full) };
    let (start, payload) = room.split_at_mut(head.len());
    start.copy_from_slice(head);
    match body {
        Body::Bytes(bytes) => payload.copy_from_slice(bytes),
        Body::Key(transport, key) => {
            payload[0] = transport;
            payload[1..].copy_from_slice(key);
        }
        Body::Data(data, range) => data.read(range.start, payload)?,
        // SAFETY: see `Body::Shared`. The payload was reserved with its length.
        Body::Shared(region) => unsafe { copy_shared(region.start, payload.as_mut_ptr(), region.len) },
        Body::Lent(_) => {}
    }
    if let Some(replay) = replay {
        replay.record(room);
    }
    Ok(lane.note(len, port.commit(lane.slot, len, urgency)))
}

impl Engine {
    /// Sends the next ordered frame on the primary lane, with an active message's header before its body.
    pub(super) fn emit(
        &mut self,
        ports: &mut Ports,
        index: u32,
        (frame, header): (Frame, &[u8]),
        body: Body<'_>,
        urgency: Urgency,
    ) -> Result<Outcome> {
        let connection = &mut self.peers[index as usize].connection;
        let replay = connection.replay.as_deref_mut();
        let Some(lane) = connection.primary.filter(|_| replay.as_ref().is_none_or(|replay| replay.is_open())) else {
            return Ok(Outcome::Full);
        };
        let head = frame.encode(Stamp { sequence: connection.next_out, kept: replay.is_some() });
        let mut joined;
        let start = if header.is_empty() {
            head.bytes()
        } else {
            joined = [0; MAX_HEAD + SendOptions::MAX_HEADER];
            joined[..head.bytes().len()].copy_from_slice(head.bytes());
            joined[head.bytes().len()..][..header.len()].copy_from_slice(header);
            &joined[..head.bytes().len() + header.len()]
        };
        let outcome = put(ports, &mut self.lanes[lane], start, body, replay, urgency)?;
        if outcome != Outcome::Full {
            connection.next_out = connection.next_out.wrapping_add(1);
            if let (Frame::Eager(_), Some(replay)) = (frame, &mut connection.replay) {
                replay.note_message();
            }
        }
        Ok(outcome)
    }

    /// Whether the peer has anything that waits only for room in a lane.
    pub(super) fn has_output(&self, index: u32) -> bool {
        let peer = &self.peers[index as usize];
        let connection = &peer.connection;
        let sends = !peer.queue.is_empty() && peer.phase == Phase::Open && connection.wallet.asking != Asking::Pending;
        let replays = connection.replay.as_ref().is_some_and(|replay| replay.has_unsent());
        let owes = connection.unacknowledged >= ACKNOWLEDGE_AT
            || connection.lanes.iter().any(|&lane| self.lanes[lane].chunks_to_acknowledge > 0);
        let waiting = sends
            || replays
            || owes
            || !connection.controls.is_empty()
            || !connection.streams.is_empty()
            || !connection.serving.is_empty();
        waiting && connection.primary.is_some()
    }

    /// Sends what the peer's lanes have room for, the last queued send with `urgency`. Returns whether anything moved.
    pub(super) fn pump_peer(&mut self, ports: &mut Ports, index: u32, urgency: Urgency) -> bool {
        let connection = &self.peers[index as usize].connection;
        let mut moved = false;
        if connection.peer_keeps || connection.replay.is_some() {
            moved |= self.send_acknowledgements(ports, index) | self.send_again(ports, index);
        }
        moved |= self.send_controls(ports, index);
        if self.peers[index as usize].phase == Phase::Open {
            // A send that finds no credit leaves a control frame behind.
            moved |= self.serve_gets(ports, index)
                | self.send_queued(ports, index, urgency)
                | self.send_controls(ports, index)
                | self.stream(ports, index);
        }
        moved
    }

    fn send_controls(&mut self, ports: &mut Ports, index: u32) -> bool {
        let mut moved = false;
        while let Some(&frame) = self.peers[index as usize].connection.controls.front() {
            let urgency = match frame {
                _ if self.peers[index as usize].connection.controls.len() > 1 => Urgency::Later,
                // Its receive needs our progress anyway, and a short message gains nothing from an early start.
                Frame::Accept { len, .. } if len <= WHOLE_FRAME as u64 => Urgency::Batch,
                _ => Urgency::Now,
            };
            if matches!(self.emit(ports, index, (frame, &[]), Body::Bytes(&[]), urgency), Ok(Outcome::Full)) {
                break;
            }
            self.peers[index as usize].connection.controls.pop_front();
            moved = true;
        }
        moved
    }

    fn send_queued(&mut self, ports: &mut Ports, index: u32, last: Urgency) -> bool {
        let mut moved = false;
        while let Some(&id) = self.peers[index as usize].queue.front() {
            let urgency = if self.peers[index as usize].queue.len() > 1 { Urgency::Later } else { last };
            // A cancelled send leaves its id behind.
            if self.ops.get_if(id, index, State::Queued).is_some() && !self.transmit(ports, index, id, urgency) {
                break;
            }
            self.peers[index as usize].queue.pop_front();
            moved = true;
        }
        moved
    }

    /// Makes the next pump acknowledge the ordered frames so far, however few.
    pub(super) fn acknowledge_soon(&mut self, index: u32) {
        let connection = &mut self.peers[index as usize].connection;
        if connection.unacknowledged > 0 {
            connection.unacknowledged = ACKNOWLEDGE_AT;
            self.mark_dirty(index);
        }
    }

    /// Chunks are acknowledged on their own lane, so that a slow lane does not make a fast one look slow.
    fn send_acknowledgements(&mut self, ports: &mut Ports, index: u32) -> bool {
        let connection = &mut self.peers[index as usize].connection;
        let mut moved = false;
        for &at in &connection.lanes {
            let lane = &mut self.lanes[at];
            let ordered = connection.primary == Some(at) && connection.unacknowledged >= ACKNOWLEDGE_AT;
            if ordered || lane.chunks_to_acknowledge > 0 {
                let stamp = Stamp { sequence: connection.next_in, kept: false };
                let head = Frame::Ack { chunks: lane.chunks_to_acknowledge }.encode(stamp);
                if !matches!(put(ports, lane, head.bytes(), Body::Bytes(&[]), None, Urgency::Now), Ok(Outcome::Full)) {
                    lane.chunks_to_acknowledge = 0;
                    connection.unacknowledged = if ordered { 0 } else { connection.unacknowledged };
                    moved = true;
                }
            }
        }
        moved
    }

    /// Repeats the unacknowledged ordered frames on a new primary lane.
    fn send_again(&mut self, ports: &mut Ports, index: u32) -> bool {
        let connection = &mut self.peers[index as usize].connection;
        let (Some(replay), Some(at)) = (connection.replay.as_deref_mut(), connection.primary) else { return false };
        let (lane, mut moved) = (&mut self.lanes[at], false);
        while let Some((taken, whole)) = replay.next() {
            let piece = Frame::Piece { at: taken as u64, len: whole as u64 }.encode(Stamp { sequence: 0, kept: false });
            let head = if whole > lane.info.max_reserve { piece.bytes() } else { &[] };
            let len = (head.len() + whole - taken).min(lane.info.max_reserve);
            let room = if lane.greet(ports) { ports[lane.port].reserve(lane.slot, len) } else { None };
            let Some(room) = room else { return moved };
            room[..head.len()].copy_from_slice(head);
            replay.take(&mut room[head.len()..]);
            let urgency = if replay.has_unsent() { Urgency::Later } else { Urgency::Now };
            lane.note(len, ports[lane.port].commit(lane.slot, len, urgency));
            moved = true;
        }
        let outcome = if lane.flushed < lane.staged { Outcome::Staged(lane.staged) } else { Outcome::Sent };
        for id in std::mem::take(&mut connection.orphans) {
            if self.ops.get_if(id, index, State::Staged).is_some() {
                self.finish_when_flushed(at, id, outcome);
                moved = true;
            }
        }
        moved
    }

    /// Finishes what waited for the frames up to `mark`.
    pub(super) fn lane_flushed(&mut self, at: usize, mark: u64) {
        self.lanes[at].flushed = mark;
        let index = self.lanes[at].peer;
        while let Some(waiter) = self.lanes[at].waiters.front().filter(|waiter| waiter.mark <= mark) {
            let (id, bytes) = (waiter.op, waiter.bytes);
            self.lanes[at].waiters.pop_front();
            if self.ops.get_if(id, index, State::Staged).is_some() {
                self.finish(id.index);
            } else {
                self.chunk_flushed(index, id, bytes);
            }
        }
    }
}
