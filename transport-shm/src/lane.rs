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

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::atomic::{Ordering, compiler_fence, fence};
use std::time::Instant;

use rustix::net::SendFlags;
use weftline_core::Activity;
use weftline_core::memory::{
    LONG, Region, copy, copy_shared, gains_from_prefetch, overwrite, overwrites_by_string, prefetch_for_copy,
    prefetch_for_write,
};
use weftline_core::transport::{Accessed, LaneId, Outcome, SHORT_BODY, Sink};

use crate::advisor::{self, Advisor};
use crate::board::BOARD_COUNT;
use crate::copy::Neighbour;
use crate::doorbell::Doorbell;
use crate::fetch::{Ended, Fetches, Step};
use crate::pace::{Pace, Way};
use crate::ring::{Consumer, Damaged, HEADER, Kind, LINE, Memory, Producer, Record, Shape};
use crate::wide::{self, Allowance};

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
/// The room that a long message leaves in the ring: for what a wrap wastes, and for other frames.
const SLACK: usize = 48 << 10;
/// A longer frame lets the wide ring grow.
const GROWING_FRAME: usize = 2 << 10;
/// The laps after which a step of growth has paid for its page faults. Messages that do not fit into the ring gain much
/// more than those that do.
const LAPS_FOR_PARTS: u64 = 16;
const LAPS_FOR_FRAMES: u64 = 512;
/// A longer frame asks for the wide ring even while the narrow one has room.
const NARROW_FRAME: usize = 1 << 10;
/// The ring fetches the lines of shorter records by itself.
const LONG_RECORD: usize = 1 << 10;
/// After a record of up to this, some processors gain from fetching the lines for the one after the next.
const LONGEST_PREFETCHED: usize = 10_000;
/// The longest piece of a frame on the wide ring.
const LONGEST_PIECE: usize = 16 << 10;
/// How much of a ring a wait prepares for writing.
const MOST_PREPARED: u64 = 32 << 10;
/// A burst of one-line records prepares lines for writing after each this many bytes, a power of two.
const BURST_STEP: u64 = 1 << 10;
/// Records that one poll takes from one lane.
const BATCH: usize = 64;
/// Looks, with a pause each, that take about a microsecond.
const LINGER_LOOKS: u32 = 40;

/// Shorter pieces would cost more than they overlap. String instructions are slow to start.
fn shortest_piece() -> usize {
    if overwrites_by_string() { 12 << 10 } else { 4 << 10 }
}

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

/// The rest of a frame that did not fit.
struct Backlog {
    left: Region,
    /// Holds `left` once it is no longer lent.
    copy: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Narrow,
    Wide,
    /// Back on the narrow ring; the wide one's pages go once the peer has left it too.
    Narrowing,
}

/// What a read of a lane found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Read {
    Nothing,
    All,
    /// It stopped while there may be more.
    Some,
    /// As `Some`, because the caller has something to act on first.
    Enough,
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

    /// Room for a frame.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize, allowance: &mut Allowance) -> Option<&mut [u8]> {
        if self.backlog.is_none()
            && let Some(offset) = self.producers[0].reserve_known(len)
            && (len <= NARROW_FRAME || self.width == Width::Wide)
        {
            return Some(self.reserved(offset, len));
        }
        self.find_room(len, allowance)
    }

    #[inline(always)]
    fn reserved(&mut self, offset: usize, len: usize) -> &mut [u8] {
        // SAFETY: the consumer leaves reserved room alone until it is published, which needs `self` back.
        unsafe { std::slice::from_raw_parts_mut(self.outbox.at(offset, len).as_ptr(), len) }
    }

    #[cold]
    #[inline(never)]
    fn find_room(&mut self, len: usize, allowance: &mut Allowance) -> Option<&mut [u8]> {
        if self.backlog.is_some() {
            return None;
        }
        let is_wide = self.width == Width::Wide;
        if is_wide && len > GROWING_FRAME && self.producers[0].must_wrap(len) {
            self.grow(LAPS_FOR_FRAMES, allowance);
        }
        let producer = &mut self.producers[0];
        let suited = len <= NARROW_FRAME || is_wide;
        let offset = suited.then(|| producer.reserve(&self.outbox, len)).flatten().or_else(|| {
            self.widen(allowance);
            self.producers[0].reserve(&self.outbox, len)
        });
        self.blocked = offset.is_none().then_some(len);
        if offset.is_none() {
            // A pad or a switch may be all that the consumer has to read.
            self.notify();
        }
        Some(self.reserved(offset?, len))
    }

    /// Adds a step to the wide ring, if it has made that many laps since the last and both workers agree.
    fn grow(&mut self, least_laps: u64, allowance: &mut Allowance) {
        let producer = &mut self.producers[0];
        let (span, laps) = (producer.span(), (producer.position() - self.grown_at) / WIDE.size as u64);
        let could_gain = span < WIDE.size && self.outbox.load(CROWDED, Ordering::Relaxed) == 0;
        if could_gain && laps >= least_laps && allowance.take_further() {
            producer.set_span(span + wide::STEP);
            self.grown_at = producer.position();
        }
    }

    /// Moves to the wide ring if the worker can afford it. Returns whether the lane is on that ring.
    fn widen(&mut self, allowance: &mut Allowance) -> bool {
        let affordable = self.width == Width::Narrowing || (self.width == Width::Narrow && !allowance.is_spent());
        if affordable && self.switch() {
            if std::mem::replace(&mut self.width, Width::Wide) == Width::Narrow {
                allowance.take_first();
                self.grown_at = self.producers[0].position();
            }
            self.notify();
        }
        self.width == Width::Wide
    }

    /// Whether `len` bytes fit into the wide ring now, with room to spare.
    fn has_wide_room(&mut self, len: usize, allowance: &mut Allowance) -> bool {
        self.backlog.is_none() && self.widen(allowance) && self.producers[0].has_spare(&self.outbox, len + SLACK)
    }

    /// Room for a piece of a message that the peer is fetching.
    pub fn reserve_part(&mut self, len: usize, way: Way, allowance: &mut Allowance) -> Option<&mut [u8]> {
        if way == Way::Ring && self.width == Width::Wide {
            self.grow(LAPS_FOR_PARTS, allowance);
        }
        let producer = &mut self.producers[0];
        let ends_short_lap = self.width == Width::Wide && producer.lap_after(len) > wide::STEP;
        if way == Way::ShortRing && ends_short_lap && self.backlog.is_none() {
            producer.wrap(&self.outbox).then_some(())?;
            self.notify();
        }
        self.has_wide_room(len, allowance).then(|| self.reserve(len, allowance)).flatten()
    }

    /// Whether the peer would have a message of this length through the ring, and all of it fits there now.
    pub fn takes_eagerly(&mut self, len: usize, allowance: &mut Allowance) -> bool {
        len <= ADVISED_EAGER_LIMIT && advisor::peer_wants_ring(&self.outbox, len) && self.has_wide_room(len, allowance)
    }

    pub fn trade_advice(&mut self, pace: &mut Pace) {
        // A lane with no direct copies has no choice, and its first advice, for the ring, stands.
        if self.neighbour.is_ok() {
            self.advisor.trade(pace, &self.inbox, &self.outbox);
        }
    }

    /// As `Fetches::step`.
    pub fn step_fetches(&mut self, pace: &mut Pace) -> Step {
        let step = self.fetches.step(&self.inbox, pace);
        if matches!(step, Step::Copied(_)) {
            self.trade_advice(pace);
        }
        step
    }

    /// The bytes of the worker's allowance that the lane holds.
    pub fn wide_span(&self) -> usize {
        match self.width {
            Width::Narrow => 0,
            Width::Wide => self.producers[0].span(),
            Width::Narrowing => self.producers[1].span(),
        }
    }

    fn switch(&mut self) -> bool {
        let possible = self.producers[0].has_free(&self.outbox, LINE);
        if possible {
            self.producers[0].publish(&self.outbox, Kind::Switch, 0);
            self.producers.swap(0, 1);
        }
        possible
    }

    /// Takes a step towards giving up the wide ring. Returns true once it is given up.
    pub fn narrow(&mut self, allowance: &mut Allowance) -> bool {
        if self.width == Width::Wide && self.backlog.is_none() && self.switch() {
            self.width = Width::Narrowing;
            self.notify();
        }
        let done = self.width == Width::Narrowing && self.producers[1].is_drained(&self.outbox);
        if done {
            self.outbox.release(WIDE.start, SEGMENT_LEN - WIDE.start);
            allowance.give_back(self.wide_span());
            self.producers[1].set_span(wide::STEP);
            self.width = Width::Narrow;
        }
        done
    }

    #[inline(always)]
    pub fn commit(&mut self, len: usize) {
        if len <= LINE - HEADER {
            self.commit_line(len);
        } else {
            self.publish(Kind::Whole, len);
        }
    }

    /// Reserves and commits a record of one line, if there is known to be room.
    #[inline(always)]
    pub fn send_short(&mut self, head: [u64; 2], body: &[u8]) -> bool {
        const _: () = assert!(HEADER + 16 + SHORT_BODY <= LINE);
        let is_clear = body.len() <= SHORT_BODY && self.backlog.is_none();
        let Some(offset) = self.producers[0].reserve_known(LINE - HEADER).filter(|_| is_clear) else { return false };
        let room = self.outbox.line(offset).wrapping_add(HEADER);
        // SAFETY: the consumer leaves reserved room alone, and the line holds the head and the body.
        unsafe {
            room.cast::<[u64; 2]>().write(head.map(u64::to_le));
            copy(body.as_ptr(), room.add(16), body.len());
        }
        self.commit_line(16 + body.len())
    }

    /// Returns true.
    #[inline(always)]
    fn commit_line(&mut self, len: usize) -> bool {
        self.producers[0].publish_line(&self.outbox, len);
        self.sent.touch();
        if self.producers[0].position().is_multiple_of(BURST_STEP) || !self.is_polled_by_peer() {
            return self.follow_up();
        }
        true
    }

    /// The rare end of `commit_line`, whose result it returns so that the call is a jump.
    #[inline(never)]
    fn follow_up(&mut self) -> bool {
        self.notify();
        if self.producers[0].position().is_multiple_of(BURST_STEP) {
            self.prepare_for_burst();
        }
        std::hint::black_box(true)
    }

    /// Takes the next lines from the peer's cache, unless this is a conversation, whose reply would wait behind that.
    #[inline(never)]
    fn prepare_for_burst(&mut self) {
        const AHEAD: usize = BURST_STEP as usize + 2 * LINE;
        let producer = &mut self.producers[0];
        if producer.next_offset().wrapping_sub(self.replied_at) > LONG_RECORD / 4 + LINE {
            producer.has_free(&self.outbox, AHEAD);
            producer.claim_ahead(&self.outbox, LINE..AHEAD);
        }
    }

    #[inline(never)]
    pub fn publish(&mut self, kind: Kind, len: usize) {
        self.producers[0].publish(&self.outbox, kind, len);
        self.sent.touch();
        self.notify();
        if (LONG..=LONGEST_PREFETCHED).contains(&len) && !overwrites_by_string() {
            self.producers[0].prefetch_ahead(&self.outbox, len..2 * len);
        }
    }

    #[inline(always)]
    fn notify(&self) {
        if !self.is_polled_by_peer() {
            self.peer_doorbell.ring();
        }
    }

    #[inline(always)]
    fn is_polled_by_peer(&self) -> bool {
        // Without a full fence, this load may pass the record's store. A consumer that clears `POLLED` therefore looks
        // at the ring once more, when any such store has long since landed. See `ShmPort::cool`.
        compiler_fence(Ordering::SeqCst);
        self.outbox.load(POLLED, Ordering::Relaxed) != 0
    }

    /// Pieces let the consumer copy one while we copy the next.
    fn piece(&self, frame: usize) -> usize {
        let wide = (frame / 4).next_multiple_of(LINE).clamp(shortest_piece(), LONGEST_PIECE);
        (if self.width == Width::Wide { wide } else { NARROW.size / 4 }) - HEADER
    }

    /// # Safety
    /// As for `Endpoint::lend`.
    pub unsafe fn lend(&mut self, head: &[u8], body: Region, allowance: &mut Allowance) -> Outcome {
        let prepared = self.replied_at == self.producers[0].next_offset();
        // In a stream, whole frames overlap with each other.
        let whole_up_to = if prepared { 2 * shortest_piece() + LINE } else { EAGER_LIMIT + LINE };
        if self.width == Width::Wide && head.len() + body.len <= whole_up_to {
            let Some(room) = self.reserve(head.len() + body.len, allowance) else { return Outcome::Full };
            let (start, rest) = room.split_at_mut(head.len());
            start.copy_from_slice(head);
            // SAFETY: the caller lends the body.
            unsafe { (if prepared { copy_shared } else { overwrite })(body.start, rest.as_mut_ptr(), body.len) };
            self.commit(head.len() + body.len);
            return Outcome::Sent;
        }
        let first = body.part(0, self.piece(body.len) - 8 - head.len());
        let (rest, len) = (body.part(first.len, usize::MAX), 8 + head.len() + first.len);
        let Some(room) = self.reserve(len, allowance) else { return Outcome::Full };
        room[..8].copy_from_slice(&(rest.len as u64).to_le_bytes());
        room[8..8 + head.len()].copy_from_slice(head);
        // SAFETY: the caller lends the body.
        unsafe { overwrite(first.start, room[8 + head.len()..].as_mut_ptr(), first.len) };
        self.publish(Kind::First, len);
        self.backlog = Some(Backlog { left: rest, copy: None });
        self.push(allowance);
        self.marks += 1;
        if self.backlog.is_none() { Outcome::Sent } else { Outcome::Staged(self.marks) }
    }

    /// Writes what fits of the backlog. Returns whether anything did.
    pub fn push(&mut self, allowance: &mut Allowance) -> bool {
        let Some(Backlog { left: whole, copy: kept }) = self.backlog.take() else { return false };
        let (mut left, piece) = (whole, self.piece(whole.len));
        while left.len > 0 {
            // A short remainder rides with the piece before it.
            let next = left.part(0, if left.len < piece + piece / 4 { left.len } else { piece });
            let Some(room) = self.reserve(next.len, allowance) else { break };
            // SAFETY: a backlog is lent until it is flushed, or else lies in `kept`.
            unsafe { overwrite(next.start, room.as_mut_ptr(), next.len) };
            self.publish(Kind::More, next.len);
            left = left.part(next.len, usize::MAX);
        }
        self.backlog = (left.len > 0).then_some(Backlog { left, copy: kept });
        left.len < whole.len
    }

    /// The newest mark, if every frame is in the ring.
    pub fn flushed(&self) -> Option<u64> {
        self.backlog.is_none().then_some(self.marks)
    }

    pub fn reclaim(&mut self) {
        if let Some(backlog) = self.backlog.as_mut().filter(|backlog| backlog.copy.is_none()) {
            // SAFETY: it is lent until this call returns.
            let copy = backlog.copy.insert(unsafe { backlog.left.to_vec() });
            backlog.left = Region::host(copy.as_mut_ptr(), copy.len());
        }
    }

    /// Asks for the doorbell when room appears, if the lane waits for some. Returns false if there is room already.
    pub fn sleep_for_room(&mut self) -> bool {
        let Some(len) = self.blocked else { return true };
        self.outbox.store(WANTS_ROOM, 1, Ordering::Relaxed);
        // Pairs with the fence in `hand_back`: either it sees our wish, or we see its head.
        fence(Ordering::SeqCst);
        let full = self.producers[0].reserve(&self.outbox, len).is_none();
        self.blocked = full.then_some(len);
        self.notify();
        full
    }

    /// Tells the peer whether it may skip the doorbell.
    pub fn set_polled(&mut self, polled: bool) {
        self.polled = polled;
        self.inbox.store(POLLED, polled.into(), Ordering::SeqCst);
    }

    pub fn reads_wide_ring(&self) -> bool {
        self.consumers[0].ring_size() == WIDE.size
    }

    /// Tells the peer whether its wide ring should stop growing.
    pub fn set_crowded(&self, is_crowded: bool) {
        // The peer reads this line for each send.
        if self.inbox.load(CROWDED, Ordering::Relaxed) != is_crowded.into() {
            self.inbox.store(CROWDED, is_crowded.into(), Ordering::Relaxed);
        }
    }

    /// The next record, if it is a whole frame. A quiet lane is left to the doorbell, which counts its visits.
    #[inline(always)]
    pub fn peek(&mut self, linger: bool) -> Option<&[u8]> {
        if !self.polled {
            return None;
        }
        let record = match self.consumers[0].peek_whole(&self.inbox) {
            None if linger => self.await_record()?,
            record => record?,
        };
        if linger {
            self.expect_reply(&record);
        }
        Some(self.payload(&record))
    }

    /// As `peek`, for a run of whole frames.
    #[inline(always)]
    pub fn peek_many<'a, 'r>(&'a mut self, linger: bool, room: &'r mut [MaybeUninit<&'a [u8]>]) -> &'r [&'a [u8]] {
        let first = match self.consumers[0].peek_whole(&self.inbox) {
            _ if !self.polled => None,
            None if linger => self.await_record(),
            record => record,
        };
        let Some(mut record) = first else { return &[] };
        // A look at the next line would be a cache miss in the way of the reply.
        let most = if self.expect_reply(&record) { room.len().min(1) } else { room.len() };
        let (inbox, mut ahead, mut count): (&Segment, _, _) = (&self.inbox, self.consumers[0], 0);
        while count < most {
            room[count].write(Self::payload_in(inbox, &record));
            // As a branch, this lets the loads of a run of one-line records start before their lengths are known.
            if record.len <= LINE - HEADER {
                ahead.consume(&Record { len: 0, ..record });
                std::hint::black_box(());
            } else {
                ahead.consume(&record);
            }
            count += 1;
            let Some(next) = (count < most).then(|| ahead.peek_whole(inbox)).flatten() else { break };
            record = next;
        }
        self.peeked = (count, ahead.position());
        // SAFETY: that many have just been written.
        unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), count) }
    }

    #[inline(always)]
    pub fn skip_many(&mut self, count: usize) {
        let mut ahead = self.consumers[0];
        // None are skipped after a plain `peek` too, which leaves `peeked` as it was.
        if count == self.peeked.0 && count > 0 {
            ahead.move_to(self.peeked.1);
        } else {
            for _ in 0..count {
                let Some(record) = ahead.peek_whole(&self.inbox) else { break };
                ahead.consume(&record);
            }
        }
        self.received.touch();
        if self.consumers[0].move_to(ahead.position()) {
            self.hand_back(Kind::Whole);
        }
    }

    /// Watches the ring for about a microsecond.
    #[inline(always)]
    fn await_record(&mut self) -> Option<Record> {
        let position = self.producers[0].position();
        let written = position.wrapping_sub(std::mem::replace(&mut self.waited_at, position));
        if written > LONG_RECORD as u64 && gains_from_prefetch(written as usize) {
            self.prepare_for_as_much(written.min(MOST_PREPARED) as usize);
        }
        // Without the pause, many loads are in flight when the line changes, and undoing them takes longer.
        (0..LINGER_LOOKS).find(|_| {
            self.has_input() || {
                std::hint::spin_loop();
                false
            }
        })?;
        self.consumers[0].peek_whole(&self.inbox)
    }

    /// Uses a wait to take lines from the peer's cache, so that writing as much again will not wait for them. A few at
    /// a time, since the peer is reading ours meanwhile.
    #[inline(never)]
    fn prepare_for_as_much(&mut self, len: usize) {
        const STEP: usize = 8 * LINE;
        self.producers[0].has_free(&self.outbox, len);
        // The peer watches the first line.
        for at in (LINE..len).step_by(STEP).take_while(|_| !self.has_input()) {
            self.producers[0].claim_ahead(&self.outbox, at..len.min(at + STEP));
            std::hint::spin_loop();
        }
    }

    /// If we have sent since the last arrival, this is a conversation. Fetching the line for our next record
    /// now lets that transfer overlap with the handling of this one, provided that this one is a single line:
    /// while a second is fetched, the peer's polling takes ours back.
    /// A long one is asked for all at once, which a copy's own loads cannot do.
    #[inline(always)]
    fn expect_reply(&mut self, record: &Record) -> bool {
        let next = self.producers[0].next_offset();
        let conversation = std::mem::replace(&mut self.replied_at, next) != next;
        if conversation && record.len <= LINE - HEADER {
            self.outbox.prefetch(next);
        } else if conversation && record.len > LONG_RECORD && gains_from_prefetch(record.len) {
            self.payload(record)[LINE - HEADER..].iter().step_by(LINE).for_each(|byte| prefetch_for_copy(byte));
        }
        conversation
    }

    #[inline(always)]
    pub fn skip(&mut self, len: usize) {
        self.consume(&Record { kind: Kind::Whole, offset: 0, len });
    }

    /// Delivers a batch of records.
    #[inline(always)]
    pub fn read(&mut self, pace: &mut Pace, sink: &mut dyn Sink) -> Result<Read, Damaged> {
        for delivered in 0..BATCH {
            let go_on = match self.consumers[0].peek_whole(&self.inbox) {
                Some(record) => {
                    // A look at the next line would be a cache miss in the way of the reply.
                    let conversation = self.expect_reply(&record);
                    let go_on = sink.frame(self.id, self.payload(&record), 0);
                    self.consume(&record);
                    go_on && !conversation
                }
                None if self.has_input() => self.read_other(pace, sink)?,
                None => return Ok(if delivered == 0 { Read::Nothing } else { Read::All }),
            };
            if !go_on {
                return Ok(Read::Enough);
            }
        }
        Ok(Read::Some)
    }

    #[inline(never)]
    fn read_other(&mut self, pace: &mut Pace, sink: &mut dyn Sink) -> Result<bool, Damaged> {
        let Some(record) = self.consumers[0].peek(&self.inbox).transpose()? else { return Ok(false) };
        let (bytes, damaged) = (Self::payload_in(&self.inbox, &record), Damaged(record.len as u64));
        let go_on = match record.kind {
            Kind::Whole => sink.frame(self.id, bytes, 0),
            Kind::First => {
                let (rest, bytes) = bytes.split_first_chunk().ok_or(damaged)?;
                let rest = usize::try_from(u64::from_le_bytes(*rest)).unwrap_or(usize::MAX);
                self.replied_at = self.producers[0].next_offset();
                let go_on = sink.frame(self.id, bytes, rest);
                if self.neighbour.is_ok() && self.advisor.begin_frame(pace, bytes.len().saturating_add(rest), rest) {
                    self.trade_advice(pace);
                }
                go_on
            }
            Kind::More => {
                let go_on = sink.more(self.id, bytes);
                self.advisor.continue_frame(pace, record.len);
                go_on
            }
            Kind::Part => {
                let ended = self.fetches.take_piece(&self.inbox, pace, bytes).ok_or(damaged)?;
                self.trade_advice(pace);
                // As after a frame, the caller may have a receive to post for the next message.
                let go_on = ended.is_none() || !self.fetches.is_empty();
                ended.into_iter().for_each(|ended| report(ended, Some(self.id), sink));
                go_on
            }
            Kind::Switch | Kind::Pad => true,
        };
        self.consume(&record);
        Ok(go_on)
    }

    #[inline(always)]
    fn payload(&self, record: &Record) -> &[u8] {
        Self::payload_in(&self.inbox, record)
    }

    #[inline(always)]
    fn payload_in<'a>(inbox: &'a Segment, record: &Record) -> &'a [u8] {
        // SAFETY: the producer leaves it alone until it is handed back, which needs the whole lane mutably.
        unsafe { std::slice::from_raw_parts(inbox.at(record.offset, record.len).as_ptr(), record.len) }
    }

    #[inline(always)]
    fn consume(&mut self, record: &Record) {
        self.received.touch();
        if self.consumers[0].consume(record) {
            self.hand_back(record.kind);
        }
    }

    #[cold]
    #[inline(never)]
    fn hand_back(&mut self, kind: Kind) {
        self.consumers[0].publish(&self.inbox);
        if kind == Kind::Switch {
            self.consumers.swap(0, 1);
        }
        fence(Ordering::SeqCst);
        if self.inbox.load(WANTS_ROOM, Ordering::Relaxed) != 0
            && self.inbox.word(WANTS_ROOM).swap(0, Ordering::SeqCst) != 0
        {
            self.peer_doorbell.ring();
        }
    }

    #[inline(always)]
    pub fn has_input(&self) -> bool {
        self.consumers[0].is_ready(&self.inbox)
    }
}

/// Tells the protocol that a fetch has ended, on a lane that may have been closed.
pub fn report(Ended { token, whole }: Ended, lane: Option<LaneId>, sink: &mut dyn Sink) {
    if let Some((lane, len)) = lane.zip(whole) {
        sink.carried(lane, 0, len);
    }
    // SAFETY: a fetch ends once, when neither side copies any more, and is whole only if each unit was copied.
    unsafe { sink.accessed(token, if whole.is_some() { Accessed::Done(0) } else { Accessed::Undone }) };
}
