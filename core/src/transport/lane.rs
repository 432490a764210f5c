//! A lane's names, and what it can do.

use crate::Address;

/// A frame up to this long arrives in one piece, and the first piece of a longer one is at least this long.
pub const WHOLE_FRAME: usize = 512;

/// No frame is longer than this.
pub const MAX_FRAME: usize = 2 << 20;

/// A port's handle for the endpoint of one lane. The slot stays taken until
/// [`Endpoint::close`](super::Endpoint::close), even after the lane is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "uct_ep_h")]
pub struct Slot(pub usize);

/// The protocol's name for a lane, which the port quotes in events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaneId(pub usize);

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
    /// The longest frame that [`Endpoint::reserve`](super::Endpoint::reserve) takes; at least [`WHOLE_FRAME`].
    pub max_reserve: usize,
    /// From this many bytes on, [`Endpoint::lend`](super::Endpoint::lend) beats a copy into reserved space.
    #[doc(alias = "zcopy_thresh")]
    pub lend_from: usize,
    /// Whether `lend` takes a frame only if all of it can leave at once, so that it may go on refusing a long one. Such
    /// a lane is lent no chunks, and a message that it refuses travels by rendezvous.
    pub lends_at_once: bool,
    /// Whether [`send_short`](super::Endpoint::send_short) makes a packet of each frame. It is then given only frames
    /// that must leave `Now`, and retained ones too.
    pub posts_short: bool,
    /// The longest message worth sending before its receive is known.
    #[doc(alias = "rndv_thresh")]
    pub eager_limit: usize,
    /// The device's nominal speed in bytes a second, or 0.
    pub bandwidth: u64,
    /// The transport's number for the lane's device, for [`register_on`](crate::memory::MemoryDomain::register_on).
    pub device: usize,
    /// Among a transport's lanes of equal bandwidth, the one with the lowest carries the messages.
    pub preference: usize,
    /// Whether the lane carries nothing while its transport has a lane to the peer that is no spare.
    pub is_spare: bool,
    /// Whether another lane to this peer may open, so that data is worth keeping until acknowledged.
    #[doc(alias = "multi_rail")]
    pub has_siblings: bool,
    /// Whether the peer can get a message that this transport's memory domain has registered for a rendezvous.
    pub fetchable: bool,
    /// From this many bytes on, registering a message for the peer to get beats sending it in chunks.
    pub fetch_from: usize,
    /// Whether a message may be registered and read [in pieces](crate::memory::MemoryDomain::piece_len). The gets of
    /// one message then share a token.
    pub fetches_in_pieces: bool,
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
            lends_at_once: false,
            posts_short: false,
            eager_limit,
            bandwidth: 0,
            device: 0,
            preference: 0,
            is_spare: false,
            has_siblings: false,
            fetchable: false,
            fetch_from: 0,
            fetches_in_pieces: false,
        }
    }
}
