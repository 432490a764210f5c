//! A ring of variable-length records with one producer and one consumer, in two processes.
//!
//! - A record starts on a cache line with a header word, which the producer stores last. The consumer polls
//!   that word, so a short message and its ready mark arrive as one line.
//! - A header holds its own position in the endless stream, so one from an earlier lap is never taken for new.
//! - Old *payload* could hold any value. Before the producer publishes a record it looks at the word where the
//!   next header will go, and spoils it if it happens to look like that header.
//! - The consumer alone writes the `head` word, a few records at a time. The producer keeps a copy, and reads it
//!   again only when the copy says that the ring is full.
//! - The producer may use only the first part of the ring, its *span*, and pad the rest of each lap.
//! - One line is always kept free, so that a [`Kind::Switch`] can be written into a full ring.
//!
//! Each end keeps its position privately and checks what it reads, so a peer that scribbles can garble its
//! own messages but cannot lead us outside the ring. Memory is behind a trait so that loom can stand in.

use std::sync::atomic::Ordering;

pub const LINE: usize = 64;
pub const HEADER: usize = 8;

const AHEAD: usize = 16 * LINE;
/// Longer records are copied by instructions that do better without a prefetch, on some processors.
const LONGEST_SELF_PREFETCHED: usize = weftline_core::memory::LONG;
const LEN_BITS: u32 = 16;
const STAMP_SHIFT: u32 = LEN_BITS + 3;

/// Words of shared memory, by byte offset.
pub trait Memory {
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
    /// A hint that this line is about to be written.
    fn prefetch(&self, _offset: usize) {}
}

/// Where a ring lies in its memory.
#[derive(Clone, Copy)]
pub struct Shape {
    pub start: usize,
    /// A power of two, of at least four lines. One spare line follows it.
    pub size: usize,
    /// The offset of the consumer's word.
    pub head: usize,
}

impl Shape {
    #[inline]
    fn offset(&self, position: u64) -> usize {
        self.start + (position as usize & (self.size - 1))
    }

    /// How much the consumer reads before it hands the room back.
    #[inline(always)]
    fn stride(&self) -> u64 {
        (self.size as u64 / 8).min(32 << 10)
    }

    #[inline]
    fn room_before_end(&self, position: u64) -> usize {
        self.size - (position as usize & (self.size - 1))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A whole frame.
    Whole,
    /// A word with the number of bytes still to come, and the start of a frame.
    First,
    /// More of that frame.
    More,
    /// The next record is in the lane's other ring.
    Switch,
    /// The next record is at the start of this ring.
    Pad,
    /// A piece of a message that the consumer is fetching.
    Part,
}

#[inline]
fn footprint(len: usize) -> usize {
    (HEADER + len + LINE - 1) & !(LINE - 1)
}

/// The header of a record at `position`. A bit of its stamp is always set, as fresh memory is zero.
#[inline(always)]
fn header(position: u64, kind: Kind, len: usize) -> u64 {
    position << (STAMP_SHIFT + 1 - LINE.ilog2()) | 1 << STAMP_SHIFT | (kind as u64) << LEN_BITS | len as u64
}

#[inline(always)]
fn is_header_of(word: u64, position: u64) -> bool {
    word ^ header(position, Kind::Whole, 0) < 1 << STAMP_SHIFT
}

pub struct Producer {
    shape: Shape,
    tail: u64,
    /// The position up to which the ring is known to be free.
    limit: u64,
    /// The tail's offset, and how much may be written there. Both follow from the above, and keep sends short.
    at: usize,
    room: usize,
    /// No record but a pad reaches past this many bytes of the ring.
    span: usize,
}

impl Producer {
    pub fn new(shape: Shape, span: usize) -> Self {
        Self { shape, tail: 0, limit: shape.size as u64, at: shape.start, room: 0, span }
    }

    pub fn span(&self) -> usize {
        self.span
    }

    /// The span is a multiple of a line, and at most the ring's size. It may shrink only while the ring is drained.
    pub fn set_span(&mut self, span: usize) {
        (self.span, self.room) = (span, 0);
    }

    fn room_in_span(&self) -> usize {
        (self.shape.start + self.span).saturating_sub(self.shape.offset(self.tail))
    }

    /// How long this lap would be with a further payload of `len` bytes.
    pub fn lap_after(&self, len: usize) -> usize {
        self.shape.offset(self.tail) - self.shape.start + footprint(len)
    }

    /// Whether a payload of `len` bytes has to start a new lap.
    pub fn must_wrap(&self, len: usize) -> bool {
        self.lap_after(len) > self.span
    }

    /// Whether `size` bytes of the span are free, in this lap and the next, after a fresh look at the head if need be.
    pub fn has_spare(&mut self, memory: &impl Memory, size: usize) -> bool {
        let in_next_lap = size.saturating_sub(self.room_in_span());
        let needed = if in_next_lap == 0 { size } else { self.shape.room_before_end(self.tail) + in_next_lap };
        size <= self.span && self.has_free(memory, needed)
    }

    /// The offset at which to write a payload of `len` bytes, or `None` while there is no room.
    /// The record, with one more line, fits in seven eighths of the span.
    pub fn reserve(&mut self, memory: &impl Memory, len: usize) -> Option<usize> {
        if self.must_wrap(len) {
            self.wrap(memory);
        }
        self.has_free(memory, footprint(len) + LINE);
        self.reserve_known(len)
    }

    /// Pads the rest of this lap, which has begun. Returns false if that is not free yet.
    pub fn wrap(&mut self, memory: &impl Memory) -> bool {
        let to_end = self.shape.room_before_end(self.tail);
        let is_free = self.has_free(memory, to_end + LINE);
        if is_free {
            self.advance(memory, Kind::Pad, 0, to_end);
        }
        is_free
    }

    /// As `reserve`, where that needs neither a wrap nor a look at the head.
    #[inline(always)]
    pub fn reserve_known(&self, len: usize) -> Option<usize> {
        (footprint(len) <= self.room).then_some(self.at + HEADER)
    }

    #[inline(always)]
    pub fn next_offset(&self) -> usize {
        self.at
    }

    /// Whether `size` bytes are free, after a fresh look at the head if need be.
    pub fn has_free(&mut self, memory: &impl Memory, size: usize) -> bool {
        if self.tail + size as u64 > self.limit {
            // Pairs with the store in `Consumer::publish`: the consumer has finished reading up to there.
            self.limit = memory.load(self.shape.head, Ordering::Acquire).min(self.tail) + self.shape.size as u64;
        }
        let free = self.limit.saturating_sub(self.tail) as usize;
        (self.at, self.room) = (self.shape.offset(self.tail), free.saturating_sub(LINE).min(self.room_in_span()));
        size <= free
    }

    /// Where the next record will be in the endless stream.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.tail
    }

    /// Takes the lines this far past the tail from the consumer's cache, as far as they are known to be free.
    ///
    /// It stores to each, since some processors ignore a prefetch for writing. Stores leave a core in order, so a line
    /// that is missed in the midst of a send stops the core, while the misses of this loop overlap.
    pub fn claim_ahead(&self, memory: &impl Memory, ahead: std::ops::Range<usize>) {
        let (mut offset, end) = (self.at + ahead.start, self.at + ahead.end.min(self.room));
        while offset < end {
            memory.store(offset + HEADER, 0, Ordering::Relaxed);
            offset += LINE;
        }
    }

    /// Whether the consumer has said that it is done with everything.
    pub fn is_drained(&mut self, memory: &impl Memory) -> bool {
        self.has_free(memory, self.shape.size)
    }

    /// Publishes the record that was reserved, or a `Switch` after `has_free(LINE)`.
    #[inline(always)]
    pub fn publish(&mut self, memory: &impl Memory, kind: Kind, len: usize) {
        let size = footprint(len);
        self.advance(memory, kind, len, size);
        if size <= LONGEST_SELF_PREFETCHED {
            self.prefetch_ahead(memory, AHEAD..AHEAD + size);
        }
    }

    /// Asks for the free lines this far past the tail, so that later stores need not wait for the consumer's cache.
    #[inline(always)]
    pub fn prefetch_ahead(&self, memory: &impl Memory, mut ahead: std::ops::Range<usize>) {
        while ahead.start < ahead.end.min(self.room) {
            memory.prefetch(self.at + ahead.start);
            ahead.start += LINE;
        }
    }

    /// As `publish`, for a whole frame whose record is one line. It leaves the lines ahead to `claim_ahead`.
    #[inline(always)]
    pub fn publish_line(&mut self, memory: &impl Memory, len: usize) {
        self.advance(memory, Kind::Whole, len, LINE);
    }

    #[inline(always)]
    fn advance(&mut self, memory: &impl Memory, kind: Kind, len: usize, size: usize) {
        let (at, tail) = (self.at, self.tail);
        (self.at, self.tail, self.room) = (at + size, tail + size as u64, self.room.saturating_sub(size));
        // That word is free, or a header of the last lap and so left alone, or in the spare line past the end.
        if is_header_of(memory.load(self.at, Ordering::Relaxed), self.tail) {
            memory.store(self.at, 0, Ordering::Relaxed);
        }
        // Pairs with the consumer's loads, for the payload and for the word just spoiled.
        memory.store(at, header(tail, kind, len), Ordering::Release);
    }
}

/// A published record, which stays as it is until it is consumed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub kind: Kind,
    /// The payload, which lies within the ring.
    pub offset: usize,
    pub len: usize,
}

/// A header that no producer writes.
#[derive(Debug, PartialEq, Eq)]
pub struct Damaged(pub u64);

#[derive(Clone, Copy)]
pub struct Consumer {
    shape: Shape,
    head: u64,
    published: u64,
}

impl Consumer {
    pub fn new(shape: Shape) -> Self {
        Self { shape, head: 0, published: 0 }
    }

    /// The next record, if it is a whole frame: the common case, in a few instructions.
    #[inline(always)]
    pub fn peek_whole(&self, memory: &impl Memory) -> Option<Record> {
        let at = self.shape.offset(self.head);
        let len = memory.load(at, Ordering::Acquire) ^ header(self.head, Kind::Whole, 0);
        let fits = len < self.shape.room_before_end(self.head).min(1 << LEN_BITS) as u64 - (HEADER as u64 - 1);
        fits.then_some(Record { kind: Kind::Whole, offset: at + HEADER, len: len as usize })
    }

    /// Whether there is a next record.
    #[inline(always)]
    pub fn is_ready(&self, memory: &impl Memory) -> bool {
        is_header_of(memory.load(self.shape.offset(self.head), Ordering::Acquire), self.head)
    }

    pub fn peek(&self, memory: &impl Memory) -> Option<Result<Record, Damaged>> {
        let at = self.shape.offset(self.head);
        let word = Some(memory.load(at, Ordering::Acquire)).filter(|&word| is_header_of(word, self.head))?;
        let len = usize::from(word as u16);
        let kind = [Kind::Whole, Kind::First, Kind::More, Kind::Switch, Kind::Pad, Kind::Part]
            .get((word >> LEN_BITS & 7) as usize);
        Some(match kind {
            Some(&kind) if HEADER + len <= self.shape.room_before_end(self.head) => {
                Ok(Record { kind, offset: at + HEADER, len })
            }
            _ => Err(Damaged(word)),
        })
    }

    /// Moves past `record`. Returns whether it is time to `publish`.
    #[inline(always)]
    pub fn consume(&mut self, record: &Record) -> bool {
        let size = if record.kind == Kind::Pad { self.shape.room_before_end(self.head) } else { footprint(record.len) };
        self.head += size as u64;
        self.head - self.published >= self.shape.stride() || record.kind == Kind::Switch
    }

    pub fn ring_size(&self) -> usize {
        self.shape.size
    }

    /// Where the next record is in the endless stream.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.head
    }

    /// Moves to a `position` that a copy of this consumer has reached. Returns whether it is time to `publish`.
    #[inline(always)]
    pub fn move_to(&mut self, position: u64) -> bool {
        self.head = position;
        self.head - self.published >= self.shape.stride()
    }

    /// Hands the consumed room back to the producer.
    pub fn publish(&mut self, memory: &impl Memory) {
        self.published = self.head;
        memory.store(self.shape.head, self.head, Ordering::Release);
    }
}

#[cfg(test)]
mod tests;
