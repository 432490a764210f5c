//! A ring of variable-length records with one producer and one consumer, in two processes.
//!
//! - A record starts on a cache line with a header word, which the producer stores last. The consumer polls
//!   that word, so a short message and its ready mark arrive as one line.
//! - A header holds its own position in the endless stream, so one from an earlier lap is never taken for new.
//! - Old *payload* could hold any value. Before the producer publishes a record it looks at the word where the
//!   next header will go, and spoils it if it happens to look like that header.
//! - The consumer alone writes the `head` word, an eighth of the ring at a time. The producer keeps a copy,
//!   and reads it again only when the copy says that the ring is full.
//! - One line is always kept free, so that a [`Kind::Switch`] can be written into a full ring.
//!
//! Each end keeps its position privately and checks what it reads, so a peer that scribbles can garble its
//! own messages but cannot lead us outside the ring. Memory is behind a trait so that loom can stand in.

use std::sync::atomic::Ordering;

pub const LINE: usize = 64;
pub const HEADER: usize = 8;

const AHEAD: usize = 16 * LINE;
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
}

impl Producer {
    pub fn new(shape: Shape) -> Self {
        Self { shape, tail: 0, limit: shape.size as u64, at: shape.start, room: 0 }
    }

    /// The offset at which to write a payload of `len` bytes, or `None` while there is no room.
    /// The record, with one more line, fits in seven eighths of the ring.
    pub fn reserve(&mut self, memory: &impl Memory, len: usize) -> Option<usize> {
        let (size, to_end) = (footprint(len), self.shape.room_before_end(self.tail));
        if size > to_end && self.has_free(memory, to_end + LINE) {
            self.advance(memory, Kind::Pad, 0, to_end);
        }
        self.has_free(memory, size + LINE);
        self.reserve_known(len)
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
        (self.at, self.room) =
            (self.shape.offset(self.tail), free.saturating_sub(LINE).min(self.shape.room_before_end(self.tail)));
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
        let (mut position, end) = (self.tail + ahead.start as u64, self.limit.min(self.tail + ahead.end as u64));
        let shape = self.shape;
        while position < end {
            memory.store(shape.offset(position) + HEADER, 0, Ordering::Relaxed);
            position += LINE as u64;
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
        // Taking free lines from the consumer's cache early keeps later stores from waiting for them.
        // Long records are copied by means that do better without.
        let (mut ahead, end) = (AHEAD, if size <= AHEAD { AHEAD + size } else { 0 });
        while ahead < end.min(self.room) {
            memory.prefetch(self.at + ahead);
            ahead += LINE;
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

    pub fn size(&self) -> usize {
        self.shape.size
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
        let kind = [Kind::Whole, Kind::First, Kind::More, Kind::Switch, Kind::Pad].get((word >> LEN_BITS & 7) as usize);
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
        self.head - self.published >= self.shape.size as u64 / 8 || record.kind == Kind::Switch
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
        self.head - self.published >= self.shape.size as u64 / 8
    }

    /// Hands the consumed room back to the producer.
    pub fn publish(&mut self, memory: &impl Memory) {
        self.published = self.head;
        memory.store(self.shape.head, self.head, Ordering::Release);
    }
}

#[cfg(test)]
mod tests;
