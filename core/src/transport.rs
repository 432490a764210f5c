//! The traits that a transport implements.
//!
//! A [`Transport`] opens one [`Domain`] for each context, which opens one [`Port`] for each worker.
//! A port keeps *lanes*: reliable, ordered paths that carry frames to and from one peer. Calls go down
//! through `Port` and events come up through [`Sink`]. A transport never looks inside a frame.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use crate::memory::{MemoryDomain, Region};
use crate::report::{DeviceInfo, PathReport};
use crate::settings::{Declaration, Settings};
use crate::{Address, Error, Result, WorkerId};

/// A frame up to this long arrives in one piece, and the first piece of a longer one is at least this long.
pub const WHOLE_FRAME: usize = 512;

/// No frame is longer than this.
pub const MAX_FRAME: usize = 2 << 20;

/// A kind of transport, before any device is opened.
pub trait Transport: Send + Sync {
    /// Its name in `WEFTLINE_TRANSPORTS` and in reports.
    fn name(&self) -> &'static str;

    /// Marks its hints in an address. Values below 128 are weftline's own. Transports with the same id can talk
    /// to each other, and a context uses the first of them that opens.
    fn wire_id(&self) -> u8;

    /// The settings that it reads.
    fn settings(&self) -> Vec<&'static dyn Declaration> {
        Vec::new()
    }

    /// Finds and opens its devices. An error of kind `Setting` fails the context; any other only
    /// makes this transport unavailable, with that reason.
    fn open(&self, settings: &Settings) -> Result<Box<dyn Domain>>;

    /// Takes the place of `open` where `WEFTLINE_TRANSPORTS` allows this transport without naming it. `better` holds
    /// the devices of the open transports that rank above it, so one that is costly to open can see if it is needed.
    fn open_unnamed(&self, settings: &Settings, _better: &[DeviceInfo]) -> Result<Box<dyn Domain>> {
        self.open(settings)
    }
}

/// A transport's share of a context.
pub trait Domain: Send + Sync {
    /// What it can do on this host, as (name, value) pairs.
    fn capabilities(&self) -> Vec<(&'static str, String)>;

    /// Every device that it found.
    fn devices(&self) -> Vec<DeviceInfo> {
        Vec::new()
    }

    /// Its way to register memory, if peers can reach memory through it.
    fn memory(&self) -> Option<&dyn MemoryDomain> {
        None
    }

    /// Opens a port that peers can call. Ports share nothing on the fast path.
    fn port(&self, worker: WorkerId) -> Result<Box<dyn Port>>;
}

/// A port's name for one of its lanes. It stays taken until [`Port::close`], even after the lane is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub usize);

/// The protocol's name for a lane, which the port quotes in events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId(pub usize);

/// How soon a frame must leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Others are likely to follow, so it should wait for the next poll and travel with them.
    Later,
    /// It may do so if one has left since the last poll.
    Batch,
    /// Start it now.
    Now,
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It will arrive without another call, even if this process exits.
    Sent,
    /// It is accepted, and counts as sent once [`Sink::flushed`] reports this mark. Marks only grow.
    Staged(u64),
    /// There is no room now. Nothing was taken.
    Full,
}

/// What a new lane is and can do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaneInfo {
    /// The proven address of the other end.
    pub peer: Address,
    /// A random name that both ends give this lane.
    pub token: u64,
    /// The device and the two ends, for people.
    pub path: String,
    /// The longest frame that [`Port::reserve`] takes; at least [`WHOLE_FRAME`].
    pub max_reserve: usize,
    /// From this many bytes on, [`Port::lend`] beats a copy into reserved space.
    pub lend_from: usize,
    /// The longest message worth sending before its receive is known.
    pub eager_limit: usize,
    /// The device's nominal speed in bytes a second, or 0.
    pub bandwidth: u64,
    /// Whether another lane to this peer may open, so that data is worth keeping until acknowledged.
    pub has_siblings: bool,
    /// Whether its path can die while the peer lives and another transport still reaches it.
    pub fails_alone: bool,
    /// Whether the peer can [`Port::fetch`] what this transport's memory domain registers.
    pub fetchable: bool,
    /// From this many bytes on, registering a message for the peer to fetch beats sending it in chunks.
    pub fetch_from: usize,
}

impl LaneInfo {
    /// A lone lane that only copies frames of up to `max_reserve` bytes.
    pub fn new(peer: Address, token: u64, path: String, max_reserve: usize) -> Self {
        let (lend_from, eager_limit) = (usize::MAX, max_reserve);
        Self {
            peer,
            token,
            path,
            max_reserve,
            lend_from,
            eager_limit,
            bandwidth: 0,
            has_siblings: false,
            fails_alone: false,
            fetchable: false,
            fetch_from: 0,
        }
    }
}

/// What the owner of a fetched region needs in order to [`Port::assist`].
pub type Invitation = [u64; 3];

/// How a [`Port::fetch`] began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetch {
    /// This lane cannot fetch that; no event follows.
    Declined,
    /// It is under way. The invitation, if any, is for the region's owner.
    Started(Option<Invitation>),
}

/// What an atomic operation does with its operand. The numbers are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicCode {
    /// Adds it, wrapping round.
    Add = 0,
    /// Keeps its bits.
    And = 1,
    /// Sets its bits.
    Or = 2,
    /// Flips its bits.
    Xor = 3,
    /// Stores it.
    Swap = 4,
    /// Stores it if the word has the expected value.
    CompareSwap = 5,
    /// Stores it if it is less.
    Min = 6,
    /// Stores it if it is greater.
    Max = 7,
    /// As `Min`, in two's complement.
    SignedMin = 8,
    /// As `Max`, in two's complement.
    SignedMax = 9,
    /// Stores 1 if neither it nor the word is 0, and otherwise 0.
    LogicalAnd = 10,
    /// Stores 1 if it or the word is not 0, and otherwise 0.
    LogicalOr = 11,
    /// Stores 1 if just one of it and the word is 0, and otherwise 0.
    LogicalXor = 12,
}

impl AtomicCode {
    /// What a word of `bits` bits becomes, in the low bits. A compare-and-swap is taken to have matched.
    pub fn combine(self, word: u64, operand: u64, bits: u32) -> u64 {
        let signed = |value: &u64| (value << (64 - bits)) as i64;
        match self {
            Self::Add => word.wrapping_add(operand),
            Self::And => word & operand,
            Self::Or => word | operand,
            Self::Xor => word ^ operand,
            Self::Swap | Self::CompareSwap => operand,
            Self::Min => word.min(operand),
            Self::Max => word.max(operand),
            Self::SignedMin => std::cmp::min_by_key(word, operand, signed),
            Self::SignedMax => std::cmp::max_by_key(word, operand, signed),
            Self::LogicalAnd => u64::from(word != 0 && operand != 0),
            Self::LogicalOr => u64::from(word != 0 || operand != 0),
            Self::LogicalXor => u64::from((word != 0) != (operand != 0)),
        }
    }
}

/// A one-sided operation for a device to carry out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Native {
    /// Writes these bytes.
    Put(Region),
    /// Reads into these bytes.
    Get(Region),
    /// An operation on a 64-bit word, its operand, and the value that a compare-and-swap expects.
    Atomic(AtomicCode, u64, u64),
}

/// How a [`Port::access`] ended.
#[derive(Clone, Debug)]
pub enum Accessed {
    /// It has taken effect, and the target can see that. An atomic operation gives the old value.
    Done(u64),
    /// It was refused or never started, or it only reads. The protocol asks the target's worker instead.
    Undone,
    /// It may or may not have taken effect, for this reason.
    Unknown(String),
}

/// A transport's share of a worker. No call blocks.
pub trait Port: Send {
    /// How to reach this port, best first. At least one hint, of at most 255 bytes each.
    fn hints(&self) -> Vec<Vec<u8>>;

    /// Tells the port its worker's finished address, before any call but `hints`.
    fn start(&mut self, own: &Address);

    /// Starts to connect. [`Sink::opened`] or [`Sink::unreachable`] follows.
    ///
    /// It is also called every few seconds for a peer that has lost a lane of this port, and then tries the rails
    /// that have none, unless it is trying them already. No event need follow if the port has some lane to the peer
    /// when it gives up.
    fn connect(&mut self, peer: &Address, now: Instant);

    /// Gives up every unfinished connection with `peer`. Open lanes stay.
    fn stop_connecting(&mut self, peer: WorkerId);

    /// Frees all that is remembered of a peer that has no lane and no unfinished connection.
    fn forget(&mut self, _peer: WorkerId) {}

    /// The paths to `peer` that were considered and are not lanes.
    fn paths(&self, _peer: &Address) -> Vec<PathReport> {
        Vec::new()
    }

    /// Room for a frame of `len` bytes, or `None` while the lane is full. Without a commit, nothing is sent.
    fn reserve(&mut self, slot: Slot, len: usize) -> Option<&mut [u8]>;

    /// Sends the frame of `len` bytes just written into reserved room. It is never `Full`.
    fn commit(&mut self, slot: Slot, len: usize, urgency: Urgency) -> Outcome;

    /// Whether a frame of `len` bytes, if it gets room and is committed `Now`, would be `Sent`.
    fn sends_at_once(&mut self, _slot: Slot, _len: usize) -> bool {
        true
    }

    /// Sends `head` and `body` as one frame of at most [`MAX_FRAME`] bytes, without copying the body first.
    /// Only lanes that set [`LaneInfo::lend_from`] get this call.
    ///
    /// # Safety
    /// After `Staged`, the body stays valid and unchanged until its mark is flushed, or `reclaim` or `close`.
    unsafe fn lend(&mut self, _slot: Slot, _head: &[u8], _body: Region) -> Outcome {
        Outcome::Full
    }

    /// Stops using lent bodies at once, by copying what is left of them.
    fn reclaim(&mut self, _slot: Slot) {}

    /// Starts to copy the start of the peer's registration `key` into `target`. Exactly one
    /// [`Sink::fetched`] follows, even if the lane is lost or closed first.
    ///
    /// # Safety
    /// The target stays valid for writes, and otherwise untouched, until that event.
    unsafe fn fetch(&mut self, _slot: Slot, _key: &[u8], _target: Region, _token: u64) -> Fetch {
        Fetch::Declined
    }

    /// Starts a one-sided operation at `offset` in the peer's exposed memory `key`, or returns false.
    /// Exactly one [`Sink::accessed`] follows, even if the lane is lost or closed first. An operation that
    /// the peer's device refuses harms no other, and no lane.
    ///
    /// # Safety
    /// The operation's bytes stay valid, and otherwise untouched, until that event.
    unsafe fn access(&mut self, _slot: Slot, _key: &[u8], _offset: u64, _operation: Native, _token: u64) -> bool {
        false
    }

    /// Ends a fetch or an access as soon as nothing uses its bytes any more.
    fn stop_fetch(&mut self, _token: u64) {}

    /// Does a bounded share of the peer's fetch of `source`. Returns whether to call again.
    fn assist(&mut self, _slot: Slot, _invitation: Invitation, _source: &[u8]) -> bool {
        false
    }

    /// A short cut for a receive that names its source: the lane's next frame, if it is whole and can be had
    /// in nanoseconds. With `linger`, an empty lane is watched for about a microsecond.
    fn peek(&mut self, _slot: Slot, _linger: bool) -> Option<&[u8]> {
        None
    }

    /// Moves past the frame of `len` bytes that `peek` has just given, which a poll then does not deliver.
    fn skip(&mut self, _slot: Slot, _len: usize) {}

    /// Moves a batch of data each way. Returns whether anything moved. Idle, it should cost nanoseconds.
    fn poll(&mut self, sink: &mut dyn Sink) -> bool;

    /// Does what is too slow for each poll: accepting, timers, liveness. It is called every few
    /// milliseconds while the worker is, and after each sleep. Returns whether anything moved.
    fn maintain(&mut self, now: Instant, sink: &mut dyn Sink) -> bool;

    /// Becomes readable when an armed port has something to do.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares for the worker to sleep on the descriptor, and says for how long it may: zero if there is work.
    fn arm(&mut self, _now: Instant) -> Duration {
        Duration::ZERO
    }

    /// Whether all that the lane accepted would survive closing it now.
    fn is_settled(&mut self, slot: Slot) -> bool;

    /// Closes a lane and frees its slot. No event names it afterwards.
    fn close(&mut self, slot: Slot);
}

/// Where a port reports what happens.
pub trait Sink {
    /// A lane opened, from either side's call. Returns the name for its events.
    fn opened(&mut self, slot: Slot, info: LaneInfo) -> LaneId;

    /// A `connect` ended without a lane; [`Port::paths`] says why. A lane counts until it is reported lost or closed.
    fn unreachable(&mut self, peer: WorkerId);

    /// A frame begins with `bytes`, and `rest` more follow through `more` or `landed`.
    /// Returns whether it is worth reading further on this lane in this poll.
    fn frame(&mut self, lane: LaneId, bytes: &[u8], rest: usize) -> bool;

    /// The next bytes of the lane's unfinished frame. Returns as `frame` does.
    fn more(&mut self, lane: LaneId, bytes: &[u8]) -> bool;

    /// Where the next bytes of the unfinished frame may be written directly. The region is not empty,
    /// is no longer than the frame's rest, and is valid for writes until the next call on this sink.
    fn landing(&mut self, lane: LaneId) -> Option<Region>;

    /// The first `len` bytes of the last `landing` were written. Returns as `frame` does.
    ///
    /// # Safety
    /// They were, and no other call on this sink came between.
    unsafe fn landed(&mut self, lane: LaneId, len: usize) -> bool;

    /// Every frame staged up to `mark` now counts as sent.
    fn flushed(&mut self, lane: LaneId, mark: u64);

    /// A fetch ended, and its target is free. Unless it is `whole`, the target holds nothing of use.
    fn fetched(&mut self, token: u64, whole: bool);

    /// An access ended, and its bytes are free.
    fn accessed(&mut self, token: u64, outcome: Accessed);

    /// The lane's device has written and read this many more bytes of the peer's memory, outside any frame.
    fn carried(&mut self, _lane: LaneId, _written: usize, _read: usize) {}

    /// The network has stopped delivering on this lane (with the evidence), or delivers again (`None`).
    fn stalled(&mut self, lane: LaneId, evidence: Option<String>);

    /// The lane is gone, and all that arrived on it has been delivered. A cause of kind `Unreachable` says that the
    /// path has died and the peer may live, so that other paths are worth a search. `TimedOut` says that the network
    /// has been silent for as long as is allowed, and `PeerFailed` that the other end reset the lane or hung up.
    fn lost(&mut self, lane: LaneId, cause: Error);
}
