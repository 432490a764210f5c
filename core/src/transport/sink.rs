//! The events that a port reports.

use super::lane::{LaneId, LaneInfo, Slot};
use super::rma::Accessed;
use super::stream::StreamSink;
use crate::{Error, WorkerId};

/// Where a port reports what happens. The protocol implements it.
#[doc(alias("callbacks", "event_handler"))]
pub trait Sink {
    /// A lane has opened, whichever side dialled. Returns the name for the lane's events.
    fn opened(&mut self, slot: Slot, info: LaneInfo) -> LaneId;

    /// A [`connect`](super::Port::connect) has ended without a lane, and [`paths`](super::Port::paths) says why. The
    /// port does not report this while it has a lane to the peer that is neither lost nor closed.
    fn unreachable(&mut self, peer: WorkerId);

    /// A frame begins with `bytes`, and `rest` more bytes follow through `more`.
    /// Returns whether it is worth reading further on this lane in this poll.
    fn frame(&mut self, lane: LaneId, bytes: &[u8], rest: usize) -> bool;

    /// The next bytes of the lane's unfinished frame. Returns as `frame` does.
    fn more(&mut self, lane: LaneId, bytes: &[u8]) -> bool;

    /// Every frame that the lane has staged, up to `mark`, now counts as sent.
    fn flushed(&mut self, lane: LaneId, mark: u64);

    /// A one-sided operation has ended.
    ///
    /// # Safety
    /// This port started the operation with `token`, has not reported it before, and neither it nor a device or a peer
    /// will touch the operation's bytes again. If a get is `Done`, every one of its bytes has been written.
    unsafe fn accessed(&mut self, token: u64, outcome: Accessed);

    /// For reports: the lane's device has written and read this many more bytes of the peer's memory, outside any
    /// frame.
    fn carried(&mut self, _lane: LaneId, _written: usize, _read: usize) {}

    /// The lane is gone, and all that arrived on it has been delivered. The kind of `cause` decides what follows:
    ///
    /// | kind | means | the protocol |
    /// |---|---|---|
    /// | `Unreachable` | the path has died, and the peer may live | searches for another path |
    /// | `TimedOut` | the peer's host has been silent for as long as is allowed | searches, unless all paths are silent |
    /// | `Closed` | the other end has reset the lane, which a live peer may do too | searches for another path |
    /// | `PeerFailed` | the other end has hung up | uses its other lanes |
    /// | `Protocol` | the peer has broken the transport's protocol | fails the peer |
    fn lost(&mut self, lane: LaneId, cause: Error);

    /// Asks the protocol to move its traffic off a lane that the port wants back, and on to another lane of this port.
    /// Returns false if none can take over. The lane goes on delivering what the peer sends on it.
    fn retiring(&mut self, _lane: LaneId) -> bool {
        false
    }

    /// A lane that was [retiring](Self::retiring) is gone. That is no failure, and the protocol does not dial again.
    fn retired(&mut self, _lane: LaneId) {}

    /// Whether an operation waits for the lane's peer, so that the peer's death has to be noticed soon.
    fn is_awaited(&mut self, _lane: LaneId) -> bool {
        true
    }

    /// The further events of a transport whose lanes are byte streams.
    fn as_stream(&mut self) -> &mut dyn StreamSink;
}
