//! Requests: the operations that could not finish within the call that posted them.
//!
//! [`Requests`] owns every record, each peer's list and counts, and the completion queues. A request is bound to at
//! most one peer, and finishes exactly once.

mod by_peer;
mod handle;
mod ranges;
mod record;
mod table;
mod transfer;

pub use handle::{Begun, Posted, Request};
pub use record::{Owner, Poster, Record, RequestId, State};
pub use table::{Received, Requests};
pub use transfer::{MatchedRts, Reading, ReceiveTransfer, Rma, RmaTransfer, Verb};

/// The most sends and one-sided operations to one peer that may be unfinished. It bounds the envelopes that a
/// receiver must keep.
pub const MAX_UNFINISHED_SENDS: usize = 1 << 22;
