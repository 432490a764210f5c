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

const LEN_BITS: u32 = 16;
const STAMP_SHIFT: u32 = LEN_BITS + 3;

/// Words of shared memory, by byte offset.
pub trait Memory {
    fn load(&self, offset: usize, order: Ordering) -> u64;
    fn store(&self, offset: usize, value: u64, order: Ordering);
}

/// Where a ring lies in its memory.
#[derive(Clone, Copy)]
pub struct Shape {
    pub start: usize,
    /// A power of two, of at least four lines.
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
    (HEADER + len).next_multiple_of(LINE)
}

/// The upper bits of the header at `position`. They are never zero, which fresh memory is.
#[inline]
fn stamp(position: u64) -> u64 {
    (position / LINE as u64 * 2 + 1) & (u64::MAX >> STAMP_SHIFT)
}

pub struct Producer {
    shape: Shape,
    tail: u64,
    /// The position up to which the ring is known to be free.
    limit: u64,
}

impl Producer {
    pub fn new(shape: Shape) -> Self {
        Self { shape, tail: 0, limit: shape.size as u64 }
    }

    /// The offset at which to write a payload of `len` bytes, or `None` while there is no room.
    /// The record, with one more line, fits in seven eighths of the ring.
    #[inline]
    pub fn reserve(&mut self, memory: &impl Memory, len: usize) -> Option<usize> {
        let size = footprint(len);
        let fits = size <= self.shape.room_before_end(self.tail) && self.tail + (size + LINE) as u64 <= self.limit;
        (fits || self.make_room(memory, size)).then(|| self.shape.offset(self.tail) + HEADER)
    }

    #[cold]
    fn make_room(&mut self, memory: &impl Memory, size: usize) -> bool {
        let to_end = self.shape.room_before_end(self.tail);
        if size > to_end {
            if !self.has_free(memory, to_end + LINE) {
                return false;
            }
            self.advance(memory, Kind::Pad, 0, to_end);
        }
        self.has_free(memory, size + LINE)
    }

    /// Whether `size` bytes are free, after a fresh look at the head if need be.
    pub fn has_free(&mut self, memory: &impl Memory, size: usize) -> bool {
        if self.tail + size as u64 > self.limit {
            // Pairs with the store in `Consumer::publish`: the consumer has finished reading up to there.
            self.limit = memory.load(self.shape.head, Ordering::Acquire).min(self.tail) + self.shape.size as u64;
        }
        self.tail + size as u64 <= self.limit
    }

    /// Whether the consumer has said that it is done with everything.
    pub fn is_drained(&mut self, memory: &impl Memory) -> bool {
        self.has_free(memory, self.shape.size)
    }

    /// Publishes the record that was reserved, or a `Switch` after `has_free(LINE)`.
    #[inline]
    pub fn publish(&mut self, memory: &impl Memory, kind: Kind, len: usize) {
        self.advance(memory, kind, len, footprint(len));
    }

    #[inline]
    fn advance(&mut self, memory: &impl Memory, kind: Kind, len: usize, size: usize) {
        let next = self.tail + size as u64;
        // That word is free, or else it is a header of the last lap and so is left alone.
        if memory.load(self.shape.offset(next), Ordering::Relaxed) >> STAMP_SHIFT == stamp(next) {
            memory.store(self.shape.offset(next), 0, Ordering::Relaxed);
        }
        let header = stamp(self.tail) << STAMP_SHIFT | (kind as u64) << LEN_BITS | len as u64;
        // Pairs with the load in `Consumer::peek`, for the payload and for the word just spoiled.
        memory.store(self.shape.offset(self.tail), header, Ordering::Release);
        self.tail = next;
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

pub struct Consumer {
    shape: Shape,
    head: u64,
    published: u64,
}

impl Consumer {
    pub fn new(shape: Shape) -> Self {
        Self { shape, head: 0, published: 0 }
    }

    #[inline]
    pub fn peek(&self, memory: &impl Memory) -> Option<Result<Record, Damaged>> {
        let at = self.shape.offset(self.head);
        let header = memory.load(at, Ordering::Acquire);
        if header >> STAMP_SHIFT != stamp(self.head) {
            return None;
        }
        let len = usize::from(header as u16);
        let kind =
            [Kind::Whole, Kind::First, Kind::More, Kind::Switch, Kind::Pad].get((header >> LEN_BITS & 7) as usize);
        Some(match kind {
            Some(&kind) if HEADER + len <= self.shape.room_before_end(self.head) => {
                Ok(Record { kind, offset: at + HEADER, len })
            }
            _ => Err(Damaged(header)),
        })
    }

    /// Moves past `record`. Returns whether it is time to `publish`.
    #[inline]
    pub fn consume(&mut self, record: &Record) -> bool {
        let size = if record.kind == Kind::Pad { self.shape.room_before_end(self.head) } else { footprint(record.len) };
        self.head += size as u64;
        self.head - self.published >= self.shape.size as u64 / 8 || record.kind == Kind::Switch
    }

    /// Hands the consumed room back to the producer.
    pub fn publish(&mut self, memory: &impl Memory) {
        self.published = self.head;
        memory.store(self.shape.head, self.head, Ordering::Release);
    }
}

#[cfg(test)]
mod tests;
