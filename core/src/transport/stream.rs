//! What a transport adds whose lanes are streams that software buffers and retransmits: the kernel for TCP, or the port
//! itself for datagrams.

use super::lane::{LaneId, Slot};
use crate::memory::Region;

/// A stream may take a frame and still have to hold part of it back.
pub trait StreamEndpoint {
    /// Whether a frame of `len` bytes, if it gets room and is committed `Now`, would be `Sent`.
    fn sends_at_once(&mut self, slot: Slot, len: usize) -> bool;
}

/// Reading a long frame straight into its receive, and reporting a stream that does not move.
pub trait StreamSink {
    /// Where the next bytes of the lane's unfinished frame may be written directly. The region is not empty, is no
    /// longer than the rest of the frame, and is valid for writes until the next call on the sink.
    #[doc(alias = "direct_data_placement")]
    fn landing(&mut self, lane: LaneId) -> Option<Region>;

    /// Takes the next `len` bytes of the lane's unfinished frame, which are in place. Returns as
    /// [`Sink::frame`](super::Sink::frame) does.
    ///
    /// # Safety
    /// The last call on the sink was `landing` for this lane, and the first `len` bytes of its region have been
    /// written.
    unsafe fn landed(&mut self, lane: LaneId, len: usize) -> bool;

    /// The network has stopped delivering on this lane (with the evidence), or delivers again (`None`).
    fn stalled(&mut self, lane: LaneId, evidence: Option<String>);
}
