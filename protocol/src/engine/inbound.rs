//! The engine as a port's sink: it puts frames together, keeps them in sequence and hands each to its handler.
//!
//! Whatever a peer gets wrong becomes a [`Fault`], which fails that peer alone.

use std::borrow::Cow;

use weftline_core::memory::Region;
use weftline_core::transport::{Accessed, LaneId, LaneInfo, MAX_FRAME, Sink, Slot};
use weftline_core::{Error, ErrorKind, WorkerId};

use super::ops::NO_PEER;
use super::outbound::ACKNOWLEDGE_AT;
use super::pool::Incoming;
use super::receive::OVERDRAWN;
use super::{Action, Engine, OpId, Phase, State, credit};
use crate::PeerEvent;
use crate::wire::{Frame, Span, Stamp};

/// What a peer sent that it must not.
pub type Fault = Cow<'static, str>;

/// A frame's weight towards an acknowledgement, beyond its bytes.
const FRAME_WEIGHT: usize = 256;

/// The frame that a lane is in the middle of.
#[derive(Default)]
pub struct Partial {
    left: usize,
    destination: Destination,
}

#[derive(Default)]
enum Destination {
    #[default]
    Nowhere,
    /// It is handled once it is whole.
    Buffer(Stamp, Frame, Vec<u8>),
    /// An eager message of `len` bytes goes straight to its receive. Only a frame that cannot come again may.
    Message {
        op: OpId,
        offset: usize,
        len: usize,
    },
    Chunk {
        op: OpId,
        offset: usize,
        kept: bool,
    },
}

impl Sink for Engine {
    fn opened(&mut self, slot: Slot, info: LaneInfo) -> LaneId {
        LaneId(self.lane_opened(slot, info))
    }

    fn unreachable(&mut self, peer: WorkerId) {
        let Some(&index) = self.roster.by_id.get(&peer) else { return };
        if self.peers[index as usize].phase == Phase::Connecting(Some(self.polling)) {
            self.actions.push_back(Action::Dial { peer: index, port: self.polling + 1 });
        }
        self.port_gave_up(index, self.polling);
    }

    fn frame(&mut self, LaneId(at): LaneId, bytes: &[u8], rest: usize) -> bool {
        let lane = &mut self.lanes[at];
        let index = lane.peer;
        self.last_heard = index;
        lane.traffic.received(bytes.len());
        let whole = rest | lane.partial.left == 0;
        whole.then(|| self.receive_express(index, bytes)).flatten().unwrap_or_else(|| self.on_frame(at, bytes, rest))
    }

    fn more(&mut self, LaneId(at): LaneId, bytes: &[u8]) -> bool {
        self.on_piece(at, bytes.len(), Some(bytes))
    }

    fn landing(&mut self, LaneId(at): LaneId) -> Option<Region> {
        self.redirect(at);
        let lane = &mut self.lanes[at];
        let left = lane.partial.left;
        let (op, offset, state) = match &mut lane.partial.destination {
            Destination::Nowhere => return None,
            Destination::Buffer(_, _, bytes) => {
                return Some(Region::host(bytes.spare_capacity_mut().as_mut_ptr().cast(), left));
            }
            Destination::Message { op, offset, .. } => (*op, *offset, State::Landing),
            Destination::Chunk { op, offset, .. } => (*op, *offset, State::Collecting),
        };
        // Short pieces of a list are cheaper to copy than to read one by one.
        self.ops.get_if(op, lane.peer, state)?.data.run(offset, left).filter(|run| run.len >= left.min(4096))
    }

    unsafe fn landed(&mut self, LaneId(at): LaneId, len: usize) -> bool {
        self.on_piece(at, len, None)
    }

    fn flushed(&mut self, LaneId(at): LaneId, mark: u64) {
        self.lane_flushed(at, mark);
    }

    fn fetched(&mut self, token: u64, whole: bool) {
        self.fetch_ended(OpId::from_wire(token), whole);
    }

    fn accessed(&mut self, token: u64, outcome: Accessed) {
        self.access_ended(OpId::from_wire(token), outcome);
    }

    fn carried(&mut self, LaneId(at): LaneId, written: usize, read: usize) {
        let traffic = &mut self.lanes[at].traffic;
        traffic.bytes_sent += written as u64;
        traffic.bytes_received += read as u64;
    }

    fn stalled(&mut self, LaneId(at): LaneId, evidence: Option<String>) {
        self.lanes[at].stalled = evidence;
        self.drop_stalled_lanes(self.lanes[at].peer);
    }

    fn lost(&mut self, LaneId(at): LaneId, cause: Error) {
        self.lane_lost(at, &cause);
    }
}

impl Engine {
    /// Fails the peer, and returns that there is no point in reading on.
    #[cold]
    fn refuse(&mut self, index: u32, fault: Fault) -> bool {
        let message = format!("{} broke the protocol: it sent {fault}", self.peers[index as usize]);
        self.end(index, Error::new(ErrorKind::Protocol, message));
        false
    }

    /// As `refuse`, for a frame that there is no room to gather.
    #[cold]
    fn run_out_of_memory(&mut self, index: u32, len: usize) -> bool {
        let what = format!("hold {len} bytes from {}", self.peers[index as usize]);
        self.end(index, Error::new(ErrorKind::Refused, Error::system(what, rustix::io::Errno::NOMEM).to_string()));
        false
    }

    #[inline(never)]
    fn on_frame(&mut self, at: usize, bytes: &[u8], rest: usize) -> bool {
        let index = self.lanes[at].peer;
        if index == NO_PEER {
            return self.on_application(at, bytes);
        }
        self.begin_frame(at, index, bytes, rest).unwrap_or_else(|fault| self.refuse(index, fault))
    }

    fn begin_frame(&mut self, at: usize, index: u32, bytes: &[u8], rest: usize) -> Result<bool, Fault> {
        if self.lanes[at].partial.left != 0 {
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
        let connection = &mut self.peers[index as usize].connection;
        connection.peer_keeps |= stamp.kept;
        let destination = match frame {
            Frame::Chunk { receive, offset } => {
                let op = OpId::from_wire(receive);
                Destination::Chunk { op, offset: self.check_chunk(index, op, offset, len)?, kept: stamp.kept }
            }
            _ if rest == 0 => return self.on_whole(at, stamp, frame, Incoming::Lent(payload)),
            Frame::Eager(_) if !stamp.kept && !connection.ledger.covers(credit::cost(len)) => {
                return Err(OVERDRAWN.into());
            }
            _ => match self.pool.take(len) {
                Some(buffer) => Destination::Buffer(stamp, frame, buffer),
                None => return Ok(self.run_out_of_memory(index, len)),
            },
        };
        self.lanes[at].partial = Partial { left: len, destination };
        self.continue_frame(at, index, payload.len(), Some(payload))
    }

    /// Sends the rest of an eager message that is being gathered straight to its receive, once there is one.
    fn redirect(&mut self, at: usize) {
        let lane = &self.lanes[at];
        let Destination::Buffer(stamp, Frame::Eager(label), gathered) = &lane.partial.destination else { return };
        let (index, label, offset, len) = (lane.peer, *label, gathered.len(), gathered.len() + lane.partial.left);
        let connection = &self.peers[index as usize].connection;
        let in_order =
            !stamp.kept && stamp.sequence == connection.next_in && connection.ledger.covers(credit::cost(len));
        let Some(op) = in_order.then(|| self.match_early(index, &label, len)).flatten() else { return };
        let connection = &mut self.peers[index as usize].connection;
        connection.next_in = connection.next_in.wrapping_add(1);
        let _covered = connection.ledger.charge(credit::cost(len));
        let before =
            std::mem::replace(&mut self.lanes[at].partial.destination, Destination::Message { op, offset, len });
        if let Destination::Buffer(_, _, gathered) = before {
            self.ops[op.index].store(0, &gathered);
            self.pool.give(gathered);
        }
    }

    fn on_piece(&mut self, at: usize, len: usize, bytes: Option<&[u8]>) -> bool {
        let lane = &mut self.lanes[at];
        let index = lane.peer;
        lane.traffic.bytes_received += len as u64;
        index != NO_PEER && self.continue_frame(at, index, len, bytes).unwrap_or_else(|fault| self.refuse(index, fault))
    }

    /// Takes the next `len` bytes of the lane's frame: `bytes`, or with `None` those written to its landing.
    fn continue_frame(&mut self, at: usize, index: u32, len: usize, bytes: Option<&[u8]>) -> Result<bool, Fault> {
        if bytes.is_some() {
            self.redirect(at);
        }
        let partial = &mut self.lanes[at].partial;
        partial.left = partial.left.checked_sub(len).ok_or("more bytes than its frame announced")?;
        match (&mut partial.destination, bytes) {
            (Destination::Nowhere, _) => {}
            (Destination::Buffer(_, _, buffer), Some(bytes)) => buffer.extend_from_slice(bytes),
            // SAFETY: the buffer was taken with room for the whole frame, and `landed` vouches for these bytes.
            (Destination::Buffer(_, _, buffer), None) => unsafe { buffer.set_len(buffer.len() + len) },
            (Destination::Message { op, offset, .. }, bytes) => {
                if let (Some(op), Some(bytes)) = (self.ops.get_if(*op, index, State::Landing), bytes) {
                    op.store(*offset, bytes);
                }
                *offset += len;
            }
            (Destination::Chunk { op, offset, .. }, bytes) => {
                let (op, start) = (*op, *offset);
                *offset += len;
                self.collect(index, op, start, len, bytes);
            }
        }
        let lane = &mut self.lanes[at];
        if lane.partial.left > 0 {
            return Ok(true);
        }
        match std::mem::take(&mut lane.partial.destination) {
            Destination::Buffer(stamp, frame, buffer) => self.on_whole(at, stamp, frame, Incoming::Gathered(buffer)),
            Destination::Message { op, len, .. } => {
                if self.ops.get_if(op, index, State::Landing).is_some() {
                    self.finish_receive(op.index);
                }
                self.free_credit(index, len);
                Ok(!self.posted.is_empty())
            }
            Destination::Chunk { kept: true, .. } => {
                lane.chunks_to_acknowledge += 1;
                self.mark_dirty(index);
                Ok(true)
            }
            Destination::Chunk { .. } | Destination::Nowhere => Ok(true),
        }
    }

    #[inline(always)]
    fn on_whole(&mut self, at: usize, stamp: Stamp, frame: Frame, payload: Incoming<'_>) -> Result<bool, Fault> {
        let index = self.lanes[at].peer;
        match frame {
            Frame::Ack { chunks } => self.on_ack(at, stamp.sequence, chunks)?,
            Frame::Hello(hello) => self.on_hello(index, at, hello),
            Frame::Refused { bound, limit } => self.on_refused(index, at, bound, limit),
            Frame::Piece { at: offset, len } => return self.assemble(at, offset, len, payload),
            _ => return self.on_ordered(index, stamp, frame, payload),
        }
        Ok(true)
    }

    /// Takes a piece of a kept frame. The sender may leave one unfinished, if it hears that we have it.
    #[cold]
    fn assemble(&mut self, at: usize, offset: u64, len: u64, piece: Incoming<'_>) -> Result<bool, Fault> {
        let mut bytes = Some(std::mem::take(&mut self.lanes[at].assembled)).filter(|_| offset > 0).unwrap_or_default();
        if offset != bytes.len() as u64 || len > MAX_FRAME as u64 || offset + piece.bytes().len() as u64 > len {
            return Err("a piece that does not fit its frame".into());
        }
        bytes.extend_from_slice(piece.bytes());
        self.pool.discard(piece);
        if (bytes.len() as u64) < len {
            self.lanes[at].assembled = bytes;
            return Ok(true);
        }
        let (stamp, frame, payload) = Frame::decode(&bytes)?;
        self.on_ordered(self.lanes[at].peer, stamp, frame, Incoming::Lent(payload))
    }

    fn on_ordered(&mut self, index: u32, stamp: Stamp, frame: Frame, payload: Incoming<'_>) -> Result<bool, Fault> {
        if stamp.kept {
            let connection = &mut self.peers[index as usize].connection;
            connection.unacknowledged += FRAME_WEIGHT + payload.bytes().len();
            if connection.unacknowledged >= ACKNOWLEDGE_AT { self.mark_dirty(index) } else { self.watch(index) }
        }
        let peer = &mut self.peers[index as usize];
        let (connection, open) = (&mut peer.connection, peer.phase == Phase::Open);
        match stamp.sequence.wrapping_sub(connection.next_in).cast_signed() {
            0 => connection.next_in = connection.next_in.wrapping_add(1),
            ..0 if stamp.kept => return Ok(true),
            _ => return Err(format!("frame {} where {} was due", stamp.sequence, connection.next_in).into()),
        }
        let size = |word: u64| usize::try_from(word).unwrap_or(usize::MAX);
        match frame {
            Frame::Eager(label) => return self.on_eager(index, &label, payload),
            Frame::Offer { label, send, len, inline } => {
                return self.on_offer(index, (label, send, len, inline), payload).map(|()| true);
            }
            Frame::Goodbye { leaving } => self.on_goodbye(index, leaving),
            Frame::LaneLost { token } => self.on_lane_lost(index, token),
            // The operations that the rest would name ended when the parting began.
            _ if !open => {}
            Frame::Accept { send, receive, len } => self.on_accept(index, OpId::from_wire(send), receive, len)?,
            Frame::Assist { send, invitation } => {
                if self.ops.get_if(OpId::from_wire(send), index, State::Offered).is_some() {
                    self.actions.push_back(Action::Assist { op: OpId::from_wire(send), invitation });
                }
            }
            Frame::Done { send } => self.on_done(index, OpId::from_wire(send)),
            Frame::Withdrawn { receive } => self.on_withdrawn(index, OpId::from_wire(receive)),
            Frame::Ask { wanted } => {
                if connection.controls.iter().any(|frame| matches!(frame, Frame::Credit { answer: true, .. })) {
                    return Err("a second ask for credit before the answer to the first".into());
                }
                let bytes = connection.ledger.answer(size(wanted), &mut self.credit_pool) as u64;
                self.tell(index, Frame::Credit { bytes, answer: true });
            }
            Frame::Credit { bytes, answer } => {
                connection.wallet.deposit(size(bytes), answer);
                self.mark_dirty(index);
            }
            Frame::Put { op, span, at, notify } => self.on_put(index, (op, span, at, notify), payload.bytes())?,
            Frame::Get { op, span } => self.on_get(index, op, span)?,
            Frame::Atomic { op, region, start, atomic } => {
                self.on_atomic(index, op, Span { region, start, len: atomic.width() as u64 }, atomic)?;
            }
            Frame::Reply { op } => self.on_reply(index, OpId::from_wire(op), payload.bytes())?,
            Frame::Answer { op, outcome } => self.on_answer(index, OpId::from_wire(op), outcome)?,
            Frame::Unhandled { handler } => {
                self.announce(PeerEvent::NoHandlerThere(self.peers[index as usize].id, handler))
            }
            Frame::Chunk { .. } | Frame::Ack { .. } | Frame::Piece { .. } | Frame::Hello(_) | Frame::Refused { .. } => {
                return Err("pieces of a frame that is never kept".into());
            }
        }
        self.pool.discard(payload);
        Ok(true)
    }
}
