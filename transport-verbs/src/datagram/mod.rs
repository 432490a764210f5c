//! Lanes that need no QP of their own: their records travel through a rail's UD QP, and a `Sequencer` makes them
//! reliable. A peer has at most one that is open. It is the spare of the reliable connections that `promotion` adds.
//!
//! Only the peer's worker acknowledges a datagram, so a frame is staged until it has done so.
//!
//! | file | job |
//! |---|---|
//! | `table` | the lanes, and those that need attention |
//! | `routes` | the AHs that the lanes to one port share |
//! | `handshake` | opening a lane |
//! | `transfer` | frames in and out, and the end of a lane |
//! | `liveness` | telling a peer that computes from one that is gone |

mod handshake;
mod liveness;
mod routes;
mod table;
mod transfer;

pub use liveness::Liveness;
pub use routes::Routes;
pub use table::{DatagramLanes, is_datagram_slot};
pub use transfer::is_of_a_lane;
