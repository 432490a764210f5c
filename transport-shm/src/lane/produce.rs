//! A lane's sending side: finding room in its rings, moving between them, and publishing records.

use std::sync::atomic::{Ordering, compiler_fence, fence};

use weftline_core::memory::{LONG, Region, copy, copy_shared, overwrite, overwrites_by_string};
use weftline_core::transport::{Outcome, SHORT_BODY};

use super::{
    ADVISED_EAGER_LIMIT, CROWDED, EAGER_LIMIT, LONG_RECORD, Lane, NARROW, POLLED, SEGMENT_LEN, WANTS_ROOM, WIDE, Width,
};
use crate::advisor;
use crate::pace::Way;
use crate::ring::{HEADER, Kind, LINE, Memory};
use crate::wide::{self, Allowance};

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
/// After a record of up to this, some processors gain from fetching the lines for the one after the next.
const LONGEST_PREFETCHED: usize = 10_000;
/// The longest piece of a frame on the wide ring.
const LONGEST_PIECE: usize = 16 << 10;
/// A burst of one-line records prepares lines for writing after each this many bytes, a power of two.
const BURST_STEP: u64 = 1 << 10;

/// Shorter pieces would cost more than they overlap. String instructions are slow to start.
fn shortest_piece() -> usize {
    if overwrites_by_string() { 12 << 10 } else { 4 << 10 }
}

/// The rest of a frame that did not fit.
pub(super) struct Backlog {
    left: Region,
    /// Holds `left` once it is no longer lent.
    copy: Option<Vec<u8>>,
}

impl Lane {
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
}
