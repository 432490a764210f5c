//! The sender's side of a rendezvous: answering the receiver, and sending chunks.
//!
//! On a lone lane a send finishes when its chunks are flushed. Where lanes may be several it finishes on the
//! receiver's `Done`, because a chunk may have to be sent again from the caller's buffer.

use std::ops::Range;

use weftline_core::Result;
use weftline_core::transport::{Invitation, Outcome, Urgency, WHOLE_FRAME};

use super::inbound::Fault;
use super::outbound::{Body, put};
use super::peer::{Flight, Waiter};
use super::{Action, Engine, OpId, Ports, State, stripe};
use crate::wire::{Frame, MAX_HEAD, Stamp};

const LONE_CHUNK: usize = 1 << 20;
/// One pump gives no more than this to one peer, so that the others get their turn.
const BUDGET: usize = 4 << 20;

impl Engine {
    pub(super) fn on_accept(&mut self, index: u32, id: OpId, receive: u64, len: u64) -> Result<(), Fault> {
        if self.ops.get_if(id, index, State::Withdrawn).is_some() {
            self.tell(index, Frame::Withdrawn { receive });
            self.finish(id.index);
            return Ok(());
        }
        let op = self.ops.get_if(id, index, State::Offered).ok_or("an accept of nothing that was offered")?;
        let len = usize::try_from(len).ok().filter(|len| (1..=op.data.len()).contains(len));
        let len = len.ok_or("an accept of no bytes, or of more than were offered")?;
        op.state = State::Streaming;
        let transfer = op.transfer();
        (transfer.remote, transfer.len, transfer.registration) = (receive, len, None);
        self.stream_later(index, id, 0..len);
        Ok(())
    }

    pub(super) fn stream_later(&mut self, index: u32, id: OpId, range: Range<usize>) {
        let Some(op) = self.ops.get_if(id, index, State::Streaming) else { return };
        let (connection, unsent) = (&mut self.peers[index as usize].connection, &mut op.transfer().unsent);
        if unsent.is_empty() {
            connection.streams.push_back(id);
        }
        connection.backlog += range.len();
        unsent.push(range);
        self.mark_dirty(index);
    }

    /// A `Done` may come after a send has finished by itself.
    pub(super) fn on_done(&mut self, index: u32, id: OpId) {
        let Some(op) = self.ops.get(id).filter(|op| op.peer == index) else { return };
        match op.state {
            State::Offered | State::Withdrawn => {
                if let Some((_, registration)) = op.transfer.as_mut().and_then(|transfer| transfer.registration.take())
                {
                    registration.retire();
                }
                self.finish(id.index);
            }
            State::Streaming => {
                self.stop_streaming(index, id);
                self.finish(id.index);
            }
            _ => {}
        }
    }

    /// Takes a streaming send's bytes out of the backlog and back from the lanes.
    pub(super) fn stop_streaming(&mut self, index: u32, id: OpId) {
        let connection = &mut self.peers[index as usize].connection;
        connection.backlog -= self.ops[id.index].transfer().unsent.drain(..).map(|range| range.len()).sum::<usize>();
        if connection.lanes.iter().any(|&lane| self.lanes[lane].waiters.iter().any(|waiter| waiter.op == id)) {
            self.actions.push_back(Action::Reclaim { peer: index });
        }
    }

    /// Helps with the receiver's fetch. Returns whether there is more to do.
    pub(super) fn assist(&mut self, ports: &mut Ports, id: OpId, invitation: Invitation) -> bool {
        let Some(op) = self.ops.get(id).filter(|op| op.state == State::Offered) else { return false };
        let registered = op.transfer.as_ref().is_some_and(|transfer| transfer.registration.is_some());
        let primary = self.peers[op.peer as usize].connection.primary;
        let (true, Some(region), Some(lane)) = (registered, op.data.contiguous(), primary) else { return false };
        // SAFETY: the source of an offered send is still borrowed.
        ports[self.lanes[lane].port].assist(self.lanes[lane].slot, invitation, unsafe { region.bytes() })
    }

    /// Gives chunks to the lanes. Returns whether it gave any.
    pub(super) fn stream(&mut self, ports: &mut Ports, index: u32) -> bool {
        let (mut given, mut full) = (0, 0u64);
        while given < BUDGET
            && let Some(&id) = self.peers[index as usize].connection.streams.front()
        {
            if self.ops.get_if(id, index, State::Streaming).is_none_or(|op| op.transfer().unsent.is_empty()) {
                self.peers[index as usize].connection.streams.pop_front();
                continue;
            }
            let Some((place, limit)) = self.choose_lane(index, full) else { break };
            match self.send_chunk(ports, index, id, self.peers[index as usize].connection.lanes[place], limit) {
                Ok(0) => full |= 1 << place,
                Ok(len) => given += len,
                Err(error) => {
                    self.abort(id.index, error);
                    given += 1;
                }
            }
        }
        given > 0
    }

    /// The place among the peer's lanes of the one for the next chunk, and the chunk's limit.
    /// `full` has a bit for each place that has refused one.
    fn choose_lane(&mut self, index: u32, full: u64) -> Option<(usize, usize)> {
        let connection = &self.peers[index as usize].connection;
        let places = connection.lanes.iter().take(u64::BITS as usize).enumerate();
        if connection.replay.is_none() {
            let (place, _) = places.clone().find(|(_, lane)| Some(**lane) == connection.primary)?;
            return (full == 0).then_some((place, LONE_CHUNK));
        }
        let now = self.now();
        connection.lanes.iter().for_each(|&lane| self.lanes[lane].gauge.refresh(now));
        let gauges = places.map(|(place, &lane)| (place, &self.lanes[lane].gauge, full & 1 << place == 0));
        stripe::choose(gauges, connection.backlog)
    }

    /// Returns the chunk's length, or 0 if the lane is full.
    fn send_chunk(&mut self, ports: &mut Ports, index: u32, id: OpId, at: usize, limit: usize) -> Result<usize> {
        let sent = self.peers[index as usize].connection.replay.is_some().then(|| self.now());
        let (connection, lane) = (&mut self.peers[index as usize].connection, &mut self.lanes[at]);
        let (op, kept) = (&mut self.ops[id.index], connection.replay.is_some());
        let Some(transfer) = op.transfer.as_deref_mut() else { return Ok(0) };
        let Some(unsent) = transfer.unsent.last_mut() else { return Ok(0) };
        let (offset, limit) = (unsent.start, limit.min(unsent.len()));
        let (len, body) = match op.data.run(offset, limit).filter(|run| run.len >= lane.info.lend_from) {
            Some(run) => (run.len, Body::Lent(run)),
            None => {
                let len = limit.min(lane.info.max_reserve - MAX_HEAD);
                (len, Body::Data(&mut op.data, offset..offset + len))
            }
        };
        let head = Frame::Chunk { receive: transfer.remote, offset: offset as u64 }.encode(Stamp { sequence: 0, kept });
        // Short chunks of several sends travel together. Each send stays unfinished until its chunk has left.
        let followed = !kept && len <= WHOLE_FRAME && connection.streams.len() > 1;
        let outcome = put(ports, lane, head.bytes(), body, None, if followed { Urgency::Later } else { Urgency::Now })?;
        if outcome == Outcome::Full {
            return Ok(0);
        }
        unsent.start += len;
        transfer.unsent.pop_if(|unsent| unsent.start == unsent.end);
        connection.backlog -= len;
        if let Some(sent) = sent {
            lane.gauge.sent(len, sent);
            lane.flights.push_back(Flight { op: id, range: offset..offset + len, sent });
        }
        match outcome {
            Outcome::Staged(mark) => lane.waiters.push_back(Waiter { mark, op: id, bytes: len }),
            _ => self.chunk_flushed(index, id, len),
        }
        Ok(len)
    }

    pub(super) fn chunk_flushed(&mut self, index: u32, id: OpId, len: usize) {
        if let Some(op) = self.ops.get_if(id, index, State::Streaming)
            && self.peers[index as usize].connection.replay.is_none()
        {
            let transfer = op.transfer();
            transfer.moved += len;
            if transfer.moved == transfer.len {
                self.finish(id.index);
            }
        }
    }

    pub(super) fn on_ack(&mut self, at: usize, sequence: u32, chunks: u64) -> Result<(), Fault> {
        let (now, lane) = (self.now(), &mut self.lanes[at]);
        let index = lane.peer;
        let connection = &mut self.peers[index as usize].connection;
        let replay = connection.replay.as_deref_mut().filter(|_| chunks <= lane.flights.len() as u64);
        let mut bytes =
            replay.and_then(|replay| replay.acknowledge(sequence)).ok_or("an acknowledgement of more than was sent")?;
        for flight in lane.flights.drain(..chunks as usize) {
            lane.gauge.acknowledged(flight.range.len(), flight.sent, now);
            bytes += flight.range.len();
        }
        if let (Some(recovery), Some(replay)) = (&mut connection.recovery, &connection.replay) {
            let landed = connection.lanes.iter().all(|&lane| self.lanes[lane].flights.is_empty());
            recovery.delivered(bytes, landed && replay.is_empty() && connection.backlog == 0);
        }
        if chunks > 0 {
            self.prefer_the_fastest(index, now);
        }
        self.mark_dirty(index);
        Ok(())
    }
}
