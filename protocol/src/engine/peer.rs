//! What the engine knows of one peer, and of each lane to it.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::time::Instant;

use weftline_core::report::PathReport;
use weftline_core::transport::{LaneInfo, Outcome, Slot};
use weftline_core::{Address, Error};

use super::OpId;
use super::credit::{Ledger, Wallet};
use super::inbound::Partial;
use super::ops::NO_PEER;
use super::recovery::Recovery;
use super::replay::Replay;
use super::serve::Serving;
use super::stripe::Gauge;
use crate::memory::OwnerId;
use crate::wire::Frame;
use crate::{Counters, PeerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Idle,
    /// This port is trying, and the later ones are next. `None` until the first has been asked.
    Connecting(Option<usize>),
    Open,
    /// Our goodbye is queued or sent, and `heard` of the peer's two have come.
    Parting {
        heard: u8,
    },
    Ended,
}

/// All that a small send needs to know of the primary lane.
#[derive(Clone, Copy)]
pub struct Express {
    pub port: usize,
    pub slot: Slot,
    /// Messages shorter than this take the fast path, so 0 shuts it.
    pub below: usize,
}

impl Default for Express {
    fn default() -> Self {
        Self { port: 0, slot: Slot(0), below: 0 }
    }
}

/// State that starts afresh with each connection.
#[derive(Default)]
pub struct Connection {
    pub express: Express,
    /// What passed through the express lane without a look at its record.
    pub express_traffic: Traffic,
    pub wallet: Wallet,
    pub ledger: Ledger,
    pub next_out: u32,
    pub next_in: u32,
    /// What `next_in` was at the last long send on the express lane.
    pub answered: u32,
    pub lanes: Vec<usize>,
    /// The lane of the ordered frames.
    pub primary: Option<usize>,
    /// Frames that need no credit, and go ahead of queued sends.
    pub controls: VecDeque<Frame>,
    pub serving: VecDeque<Serving>,
    /// Sends that have chunks to give to lanes, and how many bytes those hold.
    pub streams: VecDeque<OpId>,
    pub backlog: usize,
    /// The peer's offers that no receive has taken.
    pub offers: usize,
    /// Present where a second lane is possible.
    pub replay: Option<Box<Replay>>,
    /// Staged sends whose lane was lost, and which wait for the replay instead.
    pub orphans: Vec<OpId>,
    /// Whether the peer keeps what it sends until we acknowledge it.
    pub peer_keeps: bool,
    /// The weight of the ordered frames that we have not acknowledged.
    pub unacknowledged: usize,
    /// The primary lane was lost for good. The peer fails at this time, once the others have been read.
    pub doomed: Option<(Instant, Error)>,
    /// The peer's epoch for this connection, or 0 until its hello has come.
    pub far_epoch: u64,
    /// Whether a close has seen all that was sent arrive, so that the rest of the parting is a formality.
    pub delivered: bool,
    /// Present once a lane has stalled or was lost.
    pub recovery: Option<Box<Recovery>>,
}

pub struct Peer {
    pub id: PeerId,
    pub phase: Phase,
    pub connection: Connection,
    /// Sends that no lane has taken yet, in order.
    pub queue: VecDeque<OpId>,
    /// Sends, and matched receives, that have not finished.
    pub sending: usize,
    pub receiving: usize,
    /// The one-sided operations among the sends, and the first error of one that has no completion.
    pub accessing: usize,
    pub unreported: Option<Error>,
    /// The peer's context, once it has been found to own some memory that is mapped here.
    pub owner: OwnerId,
    pub counts: Counters,
    /// What operations on this peer fail with. It is set from a close or a failure until the next connect.
    pub error: Option<Error>,
    /// How many connections have opened.
    pub openings: u32,
    /// How many connections, or attempts at one, have ended.
    pub connections: u32,
    /// Whether it is in the engine's lists of peers to pump and to watch.
    pub dirty: bool,
    pub watched: bool,
    pub address: Address,
    pub context: Option<u64>,
    pub lost_paths: Vec<PathReport>,
    /// Our epoch for this connection or the next, and the peer's for the last one that has ended.
    pub epoch: u64,
    pub ended_epoch: u64,
    /// Lanes that wait for a hello that fits, and how many times in a row all of them were lost.
    pub applicants: Vec<usize>,
    pub recalls: u8,
    /// The credit that unreceived messages of earlier connections stand for.
    pub stranded: usize,
    /// Whether the caller can have its id.
    pub is_known: bool,
    /// It was forgotten, and the ports have yet to hear of that.
    pub departing: bool,
}

impl Peer {
    pub fn new(id: PeerId, address: Address) -> Self {
        Self {
            id,
            phase: Phase::Idle,
            connection: Connection::default(),
            queue: VecDeque::new(),
            sending: 0,
            receiving: 0,
            accessing: 0,
            unreported: None,
            owner: OwnerId::UNKNOWN,
            counts: Counters::default(),
            error: None,
            openings: 0,
            connections: 0,
            dirty: false,
            watched: false,
            address,
            context: None,
            lost_paths: Vec::new(),
            epoch: 0,
            ended_epoch: 0,
            applicants: Vec::new(),
            recalls: 0,
            stranded: 0,
            is_known: false,
            departing: false,
        }
    }

    /// Whether a connection has opened and not ended.
    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Parting { .. })
    }

    /// Whether the connection with this number can still complete a transfer.
    pub fn is_open_as(&self, connection: u32) -> bool {
        self.phase == Phase::Open && self.connections == connection
    }
}

/// How errors name a peer.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.context {
            Some(context) => write!(f, "peer {context} (worker {})", self.address.id()),
            None => write!(f, "worker {}", self.address.id()),
        }
    }
}

/// A staged frame whose flush finishes a send, or `bytes` of one.
pub struct Waiter {
    pub mark: u64,
    pub op: OpId,
    pub bytes: usize,
}

/// A chunk that has not been acknowledged.
pub struct Flight {
    pub op: OpId,
    pub range: Range<usize>,
    pub sent: Instant,
}

pub struct Lane {
    /// The peer whose connection it has joined, and the one that it has yet to join. Both are `NO_PEER` from the
    /// moment that the engine gives the lane up, until the port closes it.
    pub peer: u32,
    pub applicant: u32,
    /// A frame that has to go before any other, and whether our last hello asked for a connection.
    pub greeting: Option<Frame>,
    pub wanted: bool,
    /// What has come of a kept frame that is too long for this lane.
    pub assembled: Vec<u8>,
    pub port: usize,
    pub slot: Slot,
    pub info: LaneInfo,
    pub partial: Partial,
    pub waiters: VecDeque<Waiter>,
    /// The newest marks that were staged and flushed.
    pub staged: u64,
    pub flushed: u64,
    pub flights: VecDeque<Flight>,
    pub gauge: Gauge,
    /// Chunks that came on this lane and that we have not acknowledged.
    pub chunks_to_acknowledge: u64,
    pub stalled: Option<String>,
    pub traffic: Traffic,
}

/// Frames and their bytes, heads included.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub frames_sent: u64,
    pub bytes_sent: u64,
    pub frames_received: u64,
    pub bytes_received: u64,
}

impl Traffic {
    #[inline(always)]
    pub fn sent(&mut self, len: usize) {
        self.frames_sent += 1;
        self.bytes_sent += len as u64;
    }

    #[inline(always)]
    pub fn received(&mut self, len: usize) {
        self.frames_received += 1;
        self.bytes_received += len as u64;
    }
}

impl Lane {
    pub fn new(port: usize, slot: Slot, info: LaneInfo) -> Self {
        Self {
            peer: NO_PEER,
            applicant: NO_PEER,
            greeting: None,
            wanted: false,
            assembled: Vec::new(),
            port,
            slot,
            info,
            partial: Partial::default(),
            waiters: VecDeque::new(),
            staged: 0,
            flushed: 0,
            flights: VecDeque::new(),
            gauge: Gauge::default(),
            chunks_to_acknowledge: 0,
            stalled: None,
            traffic: Traffic::default(),
        }
    }

    pub fn is_given_up(&self) -> bool {
        self.peer == NO_PEER && self.applicant == NO_PEER
    }

    /// Records what the port did with a frame of `len` bytes.
    #[inline]
    pub fn note(&mut self, len: usize, outcome: Outcome) -> Outcome {
        if outcome != Outcome::Full {
            self.traffic.sent(len);
        }
        if let Outcome::Staged(mark) = outcome {
            self.staged = mark;
        }
        outcome
    }
}
