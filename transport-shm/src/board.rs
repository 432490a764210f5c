//! The shared words through which the two sides of a large message divide its copy.
//!
//! A message is cut into *units*. The sender claims units from the front and the receiver from the back, so a side that
//! is away delays nothing, and in a steady stream each core keeps meeting the same part of each buffer. A *board* is one
//! cache line of the receiver's segment:
//!
//! | word | written by | holds |
//! |---|---|---|
//! | 0 | both | the generation, and the range of units that nobody has claimed |
//! | 1 | sender | how many units it has finished with, and where the last that it put into the ring ends |
//! | 2 | receiver | the [`Way`] |
//! | 3 to 5 | receiver | the target's [`Place`] in library memory, or zeros |
//!
//! The receiver uses a board again only once the sender has finished with all that it claimed.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::lane::{BOARDS, Segment};
use crate::library::Place;
use crate::pace::Way;
use crate::ring::LINE;

pub const BOARD_COUNT: usize = 64;
/// The most that either side copies directly in one step.
pub const LONGEST_CLAIM: usize = 512 << 10;

const CLAIMS: usize = 0;
const PROGRESS: usize = 1;
const WAY: usize = 2;
const PLACE: usize = 3;

/// How both sides cut a message.
#[derive(Clone, Copy)]
pub struct Units {
    /// The bytes of each but the last.
    pub len: usize,
    pub count: usize,
}

impl Units {
    pub fn of(total: usize) -> Self {
        let len = total.div_ceil(usize::from(u16::MAX)).max(1).next_multiple_of(4096);
        Self { len, count: total.div_ceil(len) }
    }

    /// How many of them hold about `bytes`, and at least one.
    pub fn within(self, bytes: usize) -> usize {
        (bytes / self.len).max(1)
    }

    /// Where the sender's share of a direct copy ends. It is the smaller, as the sender starts later.
    pub fn middle(self) -> usize {
        (self.count - 1) / 2
    }
}

/// What the sender has finished with.
#[derive(Clone, Copy)]
pub struct Progress {
    /// The units before this are in the target or in the ring.
    pub finished: usize,
    /// No unit from this on is in the ring.
    pub pushed: usize,
}

/// One use of a board.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Board {
    pub index: usize,
    pub generation: u32,
}

impl Board {
    /// What stands for the board in an invitation, and in a record.
    pub fn name(self) -> u64 {
        u64::from(self.generation) << 32 | self.index as u64
    }

    pub fn named(name: u64) -> Option<Self> {
        let board = Self { index: name as u32 as usize, generation: (name >> 32) as u32 };
        (board.index < BOARD_COUNT).then_some(board)
    }

    fn word(self, segment: &Segment, word: usize) -> &AtomicU64 {
        segment.word(BOARDS + self.index * LINE + word * 8)
    }

    fn encode(self, unclaimed: Range<usize>) -> u64 {
        u64::from(self.generation) << 32 | (unclaimed.start as u64) << 16 | unclaimed.end as u64
    }

    fn decode(self, word: u64) -> Option<Range<usize>> {
        (word >> 32 == u64::from(self.generation)).then(|| usize::from((word >> 16) as u16)..usize::from(word as u16))
    }

    /// Receiver: starts this use.
    pub fn open(self, inbox: &Segment, units: Units, way: Way, target: Option<Place>) {
        self.word(inbox, PROGRESS).store(0, Ordering::Relaxed);
        self.set_way(inbox, way);
        for (at, word) in target.map_or([0; 3], Place::to_words).into_iter().enumerate() {
            self.word(inbox, PLACE + at).store(word, Ordering::Relaxed);
        }
        self.word(inbox, CLAIMS).store(self.encode(0..units.count), Ordering::Release);
    }

    pub fn set_way(self, inbox: &Segment, way: Way) {
        self.word(inbox, WAY).store(way as u64, Ordering::Relaxed);
    }

    pub fn way(self, segment: &Segment) -> Way {
        Way::from_bits(self.word(segment, WAY).load(Ordering::Relaxed))
    }

    /// Sender: it is this use's only while the sender holds a claim.
    pub fn target(self, outbox: &Segment) -> Option<Place> {
        Place::from_words([0, 1, 2].map(|at| self.word(outbox, PLACE + at).load(Ordering::Relaxed)))
    }

    /// The units that nobody has claimed, unless this use is over.
    pub fn unclaimed(self, segment: &Segment) -> Option<Range<usize>> {
        self.decode(self.word(segment, CLAIMS).load(Ordering::Acquire))
    }

    /// Changes the unclaimed units in one atomic step, and returns what they were. `change` may decline.
    fn update(self, segment: &Segment, change: impl Fn(Range<usize>) -> Option<Range<usize>>) -> Option<Range<usize>> {
        let change = |word| Some(self.encode(change(self.decode(word)?)?));
        self.decode(self.word(segment, CLAIMS).fetch_update(Ordering::AcqRel, Ordering::Acquire, change).ok()?)
    }

    /// Sender: claims the first unclaimed units, up to the end that `end_for` gives for their start.
    pub fn claim_front(self, outbox: &Segment, end_for: impl Fn(usize) -> usize) -> Option<Range<usize>> {
        let claim = |free: Range<usize>| free.start..end_for(free.start).min(free.end);
        let rest =
            |free: Range<usize>| Some(claim(free.clone())).filter(|own| !own.is_empty()).map(|own| own.end..free.end);
        self.update(outbox, rest).map(claim)
    }

    /// Sender: gives back its last claim, of which it could not deliver everything.
    pub fn give_back(self, outbox: &Segment, claim: Range<usize>) {
        self.update(outbox, |free| Some(claim.start..free.end));
    }

    /// Receiver: claims the unclaimed units from `start` on, if they end at `end`, where its last claim began.
    pub fn claim_back(self, inbox: &Segment, start: usize, end: usize) -> Option<Range<usize>> {
        let rest = |free: Range<usize>| {
            (free.end == end && free.start.max(start) < end).then(|| free.start..free.start.max(start))
        };
        self.update(inbox, rest).map(|free| free.start.max(start)..end)
    }

    pub fn progress(self, segment: &Segment) -> Progress {
        // Pairs with the store in `report`, for the bytes that the sender has written.
        let word = self.word(segment, PROGRESS).load(Ordering::Acquire);
        Progress { finished: usize::from(word as u16), pushed: usize::from((word >> 16) as u16) }
    }

    /// Sender: says that it has finished with its last claim.
    pub fn report(self, outbox: &Segment, Progress { finished, pushed }: Progress) {
        self.word(outbox, PROGRESS).store((pushed as u64) << 16 | finished as u64, Ordering::Release);
    }
}
