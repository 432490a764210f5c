//! The data path to one peer.

use super::lane::Slot;
use super::ring::RingEndpoint;
use super::rma::Native;
use super::stream::StreamEndpoint;
use crate::memory::Region;

/// The longest body that [`Endpoint::send_short`] is given.
pub const SHORT_BODY: usize = 40;

/// How soon a frame must leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "FI_MORE")]
pub enum Urgency {
    /// A poll is sure to follow soon, so the port may hold this frame until then, and send it together with others.
    Later,
    /// The port must start to send this frame now, and any that it holds for this lane.
    Now,
}

/// What became of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The frame will arrive without another call, even if this process exits.
    Sent,
    /// The frame is accepted, and counts as sent once [`Sink::flushed`](super::Sink::flushed) reports this mark. A
    /// lane's marks only grow.
    Staged(u64),
    /// The lane has no room now, and has taken nothing.
    Full,
}

/// The data path of a lane. No call blocks.
///
/// A [`Port`](super::Port) implements this for all its lanes, since they share its queues and buffers. So each call
/// takes the lane's [`Slot`], as a call of UCT takes an endpoint's handle.
#[doc(alias("uct_ep", "QP", "fid_ep"))]
pub trait Endpoint {
    /// Room for a frame of `len` bytes, or `None` while the lane is full. Without a commit, nothing is sent.
    #[doc(alias = "am_bcopy")]
    fn reserve(&mut self, slot: Slot, len: usize) -> Option<&mut [u8]>;

    /// Sends the frame of `len` bytes that was just written into reserved room. The outcome is never `Full`.
    fn commit(&mut self, slot: Slot, len: usize, urgency: Urgency) -> Outcome;

    /// Sends `head` and `body` as one frame of at most [`MAX_FRAME`](super::MAX_FRAME) bytes, without copying the body
    /// first. Only lanes that set [`LaneInfo::lend_from`](super::LaneInfo::lend_from) get this call.
    ///
    /// # Safety
    /// After `Staged`, the caller keeps the body valid until the port has reported its mark as flushed, or until
    /// `reclaim` or `close` returns. The port must not read the body after that. The body may lie in memory that peers
    /// write, so the port reads it only through the kernel, a device or [`copy_shared`](crate::memory::copy_shared).
    #[doc(alias("am_zcopy", "zero_copy"))]
    unsafe fn lend(&mut self, _slot: Slot, _head: &[u8], _body: Region) -> Outcome {
        Outcome::Full
    }

    /// Stops using the lane's lent bodies before it returns: by copying what is left of them, or by waiting for a device
    /// to finish with them. A port whose device does not finish within a moment gives the lane up.
    fn reclaim(&mut self, _slot: Slot) {}

    /// Starts a one-sided operation at `offset` in the peer's memory, or returns false if this lane cannot. `key` is
    /// that of the peer's [`Registration`](crate::memory::Registration). The receiver of a rendezvous gets its message
    /// through this call too.
    ///
    /// Exactly one [`Sink::accessed`](super::Sink::accessed) with `token` follows, even if the lane is lost or closed
    /// first. An operation that the peer's device refuses harms no other operation, and no lane.
    ///
    /// # Safety
    /// The caller keeps the operation's bytes valid, and does not touch them, until that event. Peers may, so the
    /// port reaches them only as it does the body of [`lend`](Self::lend).
    #[doc(alias("put", "get", "RMA", "RDMA", "fetch"))]
    unsafe fn access(&mut self, _slot: Slot, _key: &[u8], _offset: u64, _operation: Native, _token: u64) -> bool {
        false
    }

    /// Ends the one-sided operations with this token, if they are this port's, as soon as nothing uses their bytes.
    fn stop_access(&mut self, _token: u64) {}

    /// Whether every frame that the lane has accepted would arrive if the lane were closed now.
    #[doc(alias("flush", "drained"))]
    fn is_settled(&mut self, slot: Slot) -> bool;

    /// Closes a lane and frees its slot. No event names the lane afterwards.
    fn close(&mut self, slot: Slot);

    /// The further calls of a transport whose frames arrive in rings.
    fn as_ring(&mut self) -> Option<&mut dyn RingEndpoint> {
        None
    }

    /// Sends a frame of two little-endian words and a body of at most [`SHORT_BODY`] bytes, or returns false. It is a
    /// short cut for `reserve` and `commit`, which may always decline. It is called only on a transport of rings, or
    /// on a lane that sets [`LaneInfo::posts_short`](super::LaneInfo::posts_short).
    fn send_short(&mut self, _slot: Slot, _first: u64, _second: u64, _body: &[u8]) -> bool {
        false
    }

    /// The further calls of a transport whose lanes are byte streams.
    fn as_stream(&mut self) -> Option<&mut dyn StreamEndpoint> {
        None
    }
}
