//! One lane: frames over a segment each way.
//!
//! A segment holds a narrow ring, which is all that a quiet pair ever touches, and a wide one that a bounded
//! number of a worker's lanes may use at a time. The producer moves between them with a `Switch` record.
//!
//! | offset | written by | holds |
//! |---|---|---|
//! | 0, 128 | consumer | the heads of the narrow and the wide ring |
//! | 256 | consumer | `POLLED`: not 0 while it polls this lane, so that the producer need not ring its doorbell |
//! | 264 | consumer | `ADVICE`: the way by which it would have each size of message. See `pace` |
//! | 272 | consumer | `CROWDED`: not 0 while it reads so many wide rings that a longer one would gain nothing |
//! | 384 | both | `WANTS_ROOM`: not 0 while the producer sleeps for room |
//! | 512 | producer | the narrow ring |
//! | `BOARDS` | both | the words through which the two sides share out large messages |
//! | 64 KiB | producer | the wide ring |

mod consume;
mod produce;

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;
use std::time::Instant;

use rustix::net::SendFlags;
use weftline_core::Activity;
use weftline_core::memory::prefetch_for_write;
use weftline_core::transport::LaneId;

pub use self::consume::{Read, report};
use self::produce::Backlog;
use crate::advisor::Advisor;
use crate::board::BOARD_COUNT;
use crate::copy::Neighbour;
use crate::doorbell::Doorbell;
use crate::fetch::Fetches;
use crate::ring::{Consumer, LINE, Memory, Producer, Shape};
use crate::wide;

const POLLED: usize = 256;
pub const ADVICE: usize = 264;
const CROWDED: usize = 272;
const WANTS_ROOM: usize = 384;
const NARROW: Shape = Shape { start: 512, size: 8 << 10, head: 0 };
pub const BOARDS: usize = NARROW.start + NARROW.size + LINE;
const WIDE: Shape = Shape { start: 64 << 10, size: wide::LARGEST, head: 128 };
pub const SEGMENT_LEN: usize = (WIDE.start + WIDE.size + LINE).next_power_of_two();
pub type Segment = crate::segment::Segment<SEGMENT_LEN>;
const _: () = assert!(BOARDS + BOARD_COUNT * LINE <= WIDE.start);

pub const MAX_RESERVE: usize = (4 << 10) + LINE;
pub const LEND_FROM: usize = MAX_RESERVE - 63;
pub const EAGER_LIMIT: usize = 32 << 10;
/// Up to here a message is sent eagerly too, while the receiver finds the ring fastest and all of it fits there.
pub const ADVISED_EAGER_LIMIT: usize = 256 << 10;
/// The ring fetches the lines of shorter records by itself.
const LONG_RECORD: usize = 1 << 10;
impl Memory for Segment {
    #[inline]
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.word(offset).load(order)
    }

    #[inline]
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.word(offset).store(value, order);
    }

    #[inline]
    fn prefetch(&self, offset: usize) {
        prefetch_for_write(self.word(offset).as_ptr().cast());
    }
}

/// Calls a peer's attention to one lane.
pub struct PeerDoorbell {
    pub doorbell: Doorbell,
    pub bit: usize,
    pub socket: weftline_core::fork::Private<OwnedFd>,
}

impl PeerDoorbell {
    #[cold]
    #[inline(never)]
    fn ring(&self) {
        if self.doorbell.ring(self.bit) {
            // A full socket will wake the peer already, and a closed one is noticed elsewhere.
            let _ = rustix::net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Narrow,
    Wide,
    /// Back on the narrow ring; the wide one's pages go once the peer has left it too.
    Narrowing,
}

pub struct Lane {
    pub id: LaneId,
    outbox: Segment,
    /// The ring in use comes first, here and in `consumers`.
    producers: [Producer; 2],
    pub width: Width,
    /// The wide ring's position when it last got more memory.
    grown_at: u64,
    backlog: Option<Backlog>,
    marks: u64,
    replied_at: usize,
    /// The producer's position at the last wait.
    waited_at: u64,
    /// The length of the record that last found no room, until one does.
    blocked: Option<usize>,
    /// Since when pieces of large messages have found no room.
    pub full_since: Option<Instant>,
    pub inbox: Segment,
    consumers: [Consumer; 2],
    /// How many frames `peek_many` gave last, and the position after them.
    peeked: (usize, u64),
    pub peer_doorbell: PeerDoorbell,
    /// The peer's process, or 0 if that is in another PID namespace.
    pub process: libc::pid_t,
    pub neighbour: Result<Neighbour, String>,
    pub polled: bool,
    /// Reads through the doorbell since the lane was last polled or the worker slept.
    pub visits: u32,
    pub sent: Activity,
    pub received: Activity,
    pub lost: bool,
    pub fetches: Fetches,
    advisor: Advisor,
}

impl Lane {
    pub fn new(
        inbox: Segment,
        outbox: Segment,
        peer_doorbell: PeerDoorbell,
        process: libc::pid_t,
        neighbour: Result<Neighbour, String>,
        advisor: Advisor,
    ) -> Self {
        let now = Instant::now();
        Self {
            id: LaneId(0),
            outbox,
            producers: [Producer::new(NARROW, NARROW.size), Producer::new(WIDE, wide::STEP)],
            width: Width::Narrow,
            grown_at: 0,
            backlog: None,
            marks: 0,
            replied_at: 0,
            waited_at: 0,
            blocked: None,
            full_since: None,
            inbox,
            consumers: [NARROW, WIDE].map(Consumer::new),
            peeked: (0, 0),
            peer_doorbell,
            process,
            neighbour,
            polled: false,
            visits: 0,
            sent: Activity::new(now),
            received: Activity::new(now),
            lost: false,
            fetches: Fetches::new(now),
            advisor,
        }
    }

    pub fn outbox(&self) -> &Segment {
        &self.outbox
    }
}
