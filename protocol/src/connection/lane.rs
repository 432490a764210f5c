//! One lane: whose it is, and the frames that are its own rather than the connection's: hellos, acknowledgements and
//! chunks.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use weftline_core::Result;
use weftline_core::transport::{LaneInfo, Outcome, Slot, Urgency};

use super::body::{AnyBody, Body};
use super::reassembly::Reassembly;
use super::stripe::Gauge;
use crate::index::{PeerIx, PortIx};
use crate::ports::Ports;
use crate::requests::RequestId;
use crate::wire::{Bound, Frame, Hello, Stamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It carries this peer's connection.
    Active(PeerIx),
    /// It carries nothing but hellos, until those agree on the connection that it belongs to.
    Pending(PeerIx),
    /// Its caller was refused. It stays open until the refusal has arrived, since closing may lose that.
    Refused,
    /// Its events are ignored, and the agenda closes it.
    Closing,
}

/// How a lane compares with the others of its transport, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Retiring,
    Spare,
    Full,
}

/// How a port is told which lane is meant.
#[derive(Clone, Copy)]
pub struct Route {
    pub port: PortIx,
    pub slot: Slot,
}

/// Frames and their bytes, heads included.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    frames: u64,
    bytes: u64,
}

impl Traffic {
    #[inline(always)]
    pub fn count(&mut self, frame_len: usize) {
        self.frames += 1;
        self.bytes += frame_len as u64;
    }

    pub fn plus(self, other: Self) -> Self {
        Self { frames: self.frames + other.frames, bytes: self.bytes + other.bytes }
    }

    pub fn frames(self) -> u64 {
        self.frames
    }

    pub fn bytes(self) -> u64 {
        self.bytes
    }
}

/// A chunk that has not been acknowledged.
pub struct Flight {
    pub send: RequestId,
    pub range: Range<usize>,
    sent: Instant,
    /// The mark at which the lane has finished with the chunk's bytes.
    mark: u64,
}

/// What a lane keeps once it has carried chunks that are acknowledged.
#[derive(Default)]
struct Striping {
    flights: VecDeque<Flight>,
    gauge: Gauge,
}

/// A worker may have 100,000 of these, so the parts that a quiet one lacks are boxed.
pub struct Lane {
    stage: Stage,
    route: Route,
    info: LaneInfo,
    /// A hello or a refusal that has to leave before any other frame.
    first_frame: Option<Box<Frame>>,
    /// Whether our last hello asked for a connection.
    wanted: bool,
    /// Whether the peer's hello has come on this lane, and has said that the peer retains its frames.
    can_take_over: bool,
    /// Whether its port wants it back, so that it only receives.
    is_retiring: bool,
    reassembly: Reassembly,
    /// The newest mark that the port has reported as flushed.
    flushed: u64,
    striping: Option<Box<Striping>>,
    /// Chunks that came on this lane and that we have not acknowledged.
    chunks_to_acknowledge: u64,
    /// The port's evidence, while the network does not deliver on this lane.
    stall: Option<String>,
    sent: Traffic,
    received: Traffic,
}

/// Whose it is.
impl Lane {
    pub(super) fn new(stage: Stage, route: Route, mut info: LaneInfo) -> Self {
        info.path.shrink_to_fit();
        Self {
            stage,
            route,
            info,
            first_frame: None,
            wanted: false,
            can_take_over: false,
            is_retiring: false,
            reassembly: Reassembly::default(),
            flushed: 0,
            striping: None,
            chunks_to_acknowledge: 0,
            stall: None,
            sent: Traffic::default(),
            received: Traffic::default(),
        }
    }

    #[inline(always)]
    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub(super) fn set_stage(&mut self, stage: Stage) {
        self.stage = stage;
        self.reassembly = Reassembly::default();
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub fn info(&self) -> &LaneInfo {
        &self.info
    }

    pub fn queue_hello(&mut self, hello: Hello) {
        self.wanted = hello.wanted;
        self.first_frame = Some(Box::new(Frame::Hello(hello)));
    }

    pub(super) fn queue_refusal(&mut self, bound: Bound, limit: usize) {
        self.first_frame = Some(Box::new(Frame::Refused { bound, limit: limit as u64 }));
    }

    pub fn has_said_hello(&self) -> bool {
        self.first_frame.is_none()
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted
    }

    pub fn note_hello(&mut self, hello: &Hello) {
        self.can_take_over = hello.retains;
    }

    pub fn can_take_over(&self) -> bool {
        self.can_take_over && !self.is_retiring
    }

    pub fn retire(&mut self) {
        self.is_retiring = true;
    }

    pub fn standing(&self) -> Standing {
        if self.is_retiring {
            Standing::Retiring
        } else if self.info.is_spare {
            Standing::Spare
        } else {
            Standing::Full
        }
    }

    pub fn stall(&self) -> Option<&str> {
        self.stall.as_deref()
    }

    pub fn set_stall(&mut self, evidence: Option<String>) {
        self.stall = evidence;
    }
}

/// Sending.
impl Lane {
    /// Sends the frame that must precede all others, if there is one. Returns false if it has to wait for room.
    pub fn send_first_frame(&mut self, ports: &mut Ports) -> bool {
        if let Some(&frame) = self.first_frame.as_deref() {
            let outcome = self.write(ports, frame.encode(Stamp::UNORDERED).bytes(), AnyBody::Empty, Urgency::Now);
            self.first_frame.take_if(|_| !matches!(outcome, Ok(Outcome::Full)));
        }
        self.first_frame.is_none()
    }

    /// Sends an unordered frame. Only a pack callback can fail, and then nothing is sent.
    pub fn send(&mut self, ports: &mut Ports, head: &[u8], body: AnyBody<'_>, urgency: Urgency) -> Result<Outcome> {
        if self.send_first_frame(ports) { self.write(ports, head, body, urgency) } else { Ok(Outcome::Full) }
    }

    fn write(&mut self, ports: &mut Ports, head: &[u8], body: AnyBody<'_>, urgency: Urgency) -> Result<Outcome> {
        let (Route { port, slot }, len) = (self.route, head.len() + body.len());
        let outcome = if let Some(region) = body.to_lend() {
            // SAFETY: see `Body::to_lend`.
            unsafe { ports[port].lend(slot, head, region) }
        } else {
            let Some(room) = ports[port].reserve(slot, len) else { return Ok(Outcome::Full) };
            let (start, payload) = room[..len].split_at_mut(head.len());
            start.copy_from_slice(head);
            body.write(payload)?;
            ports[port].commit(slot, len, urgency)
        };
        if outcome != Outcome::Full {
            self.sent.count(len);
        }
        Ok(outcome)
    }

    pub fn note_flushed(&mut self, mark: u64) {
        self.flushed = mark;
    }

    pub fn flushed(&self) -> u64 {
        self.flushed
    }

    pub fn has_flushed(&self, mark: u64) -> bool {
        mark <= self.flushed
    }

    /// Notes a chunk that the peer will acknowledge.
    pub fn launch(&mut self, send: RequestId, range: Range<usize>, staged: Option<u64>, now: Instant) {
        let Striping { flights, gauge } = &mut **self.striping.get_or_insert_default();
        gauge.sent(range.len(), now);
        let mark = staged.or(flights.back().map(|flight| flight.mark)).unwrap_or(0);
        flights.push_back(Flight { send, range, sent: now, mark });
    }

    /// Takes the acknowledgement of the oldest `chunks`. Returns their bytes, or `None` if fewer are in flight.
    pub fn land(&mut self, chunks: u64, now: Instant) -> Option<usize> {
        let Striping { flights, gauge } = self.striping.as_deref_mut()?;
        let chunks = usize::try_from(chunks).ok().filter(|&chunks| chunks <= flights.len())?;
        let mut bytes = 0;
        for flight in flights.drain(..chunks) {
            gauge.acknowledged(flight.range.len(), flight.sent, now);
            bytes += flight.range.len();
        }
        Some(bytes)
    }

    pub fn has_flights(&self) -> bool {
        self.striping.as_ref().is_some_and(|striping| !striping.flights.is_empty())
    }

    /// Whether the port may still read a chunk from the buffer of `send`.
    pub fn holds_chunk_of(&self, send: RequestId) -> bool {
        let newest_first = self.striping.iter().flat_map(|striping| striping.flights.iter().rev());
        newest_first.take_while(|flight| flight.mark > self.flushed).any(|flight| flight.send == send)
    }

    pub fn take_flights(&mut self) -> VecDeque<Flight> {
        self.striping.as_mut().map(|striping| std::mem::take(&mut striping.flights)).unwrap_or_default()
    }

    pub fn gauge(&self) -> &Gauge {
        self.striping.as_ref().map_or(&Gauge::UNUSED, |striping| &striping.gauge)
    }

    pub fn refresh_gauge(&mut self, now: Instant) {
        if let Some(striping) = &mut self.striping {
            striping.gauge.refresh(now);
        }
    }

    /// Frees what the lane has needed for long messages, as far as they have ended.
    pub(super) fn trim(&mut self) {
        self.striping.take_if(|striping| striping.flights.is_empty());
        self.reassembly.trim();
    }
}

/// Receiving, and the counts for reports.
impl Lane {
    #[inline(always)]
    pub fn reassembly(&mut self) -> &mut Reassembly {
        &mut self.reassembly
    }

    pub fn owe_chunk_acknowledgement(&mut self) {
        self.chunks_to_acknowledge += 1;
    }

    pub fn owes_acknowledgement(&self) -> bool {
        self.chunks_to_acknowledge > 0
    }

    /// Acknowledges this lane's chunks, and the ordered frames before `next`. Returns false if there is no room.
    pub fn acknowledge(&mut self, ports: &mut Ports, next: Stamp, urgency: Urgency) -> bool {
        let head = Frame::Ack { chunks: self.chunks_to_acknowledge }.encode(next);
        let sent = !matches!(self.send(ports, head.bytes(), AnyBody::Empty, urgency), Ok(Outcome::Full));
        if sent {
            self.chunks_to_acknowledge = 0;
        }
        sent
    }

    #[inline(always)]
    pub fn count_received(&mut self, frame_len: usize) {
        self.received.count(frame_len);
    }

    /// Counts bytes that begin no frame: the rest of one, or those that a device wrote and read.
    pub fn count_bytes(&mut self, sent: usize, received: usize) {
        self.sent.bytes += sent as u64;
        self.received.bytes += received as u64;
    }

    /// Adds what the connection's transmit and receive sides counted while this lane was the primary.
    pub(super) fn add_traffic(&mut self, sent: Traffic, received: Traffic) {
        self.sent = self.sent.plus(sent);
        self.received = self.received.plus(received);
    }

    pub fn sent(&self) -> Traffic {
        self.sent
    }

    pub fn received(&self) -> Traffic {
        self.received
    }
}
