//! Reliable, ordered records over datagrams that may be lost, duplicated or reordered.
//!
//! Nothing here does I/O or reads a clock. Records form a stream, which is cut into numbered *segments*, so those that
//! wait for the window share datagrams. Each segment is kept until the other end has acknowledged it. The receiver keeps
//! no segment that comes out of order, so a quiet [`Sequencer`] holds no memory. It reports the gap, and the sender goes
//! back to the first missing segment and halves its window.
//!
//! A timeout says nothing about loss, since only the peer's process acknowledges, and that may be computing. So a
//! timeout repeats just the newest segment, whose answer is either an acknowledgement or the report of a gap.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::dialer::Backoff;
use crate::{Error, ErrorKind, Result};

/// The bytes that each datagram has before its segment.
pub const HEAD: usize = size_of::<Head>();
/// In the stream, each record follows its kind (1 byte) and its length (2).
const RECORD_HEAD: usize = 3;

const LEAST_WINDOW: f32 = 2.0;
const FIRST_WINDOW: f32 = 16.0;
const GREATEST_WINDOW: f32 = 64.0;
/// The segments that may wait beyond the window.
const BACKLOG: usize = 4;
const BACKOFF: Backoff = Backoff { first: Duration::from_millis(4), longest: Duration::from_millis(128) };

/// The datagram holds a segment.
const SEGMENT: u8 = 1;
/// A segment has come before its turn, and was dropped.
const GAP: u8 = 2;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Head {
    flags: u8,
    /// How often the sender has gone back.
    pass: u8,
    /// With `GAP`, the pass of the segment that was dropped. All the reports of one loss name the same pass.
    gap_pass: u8,
    /// The segment's number.
    sequence: U32,
    /// The number of the next segment that the datagram's sender expects.
    expected: U32,
}

/// What the next datagram has to tell the other end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owed {
    Nothing,
    Acknowledgement,
    Gap { pass: u8 },
}

/// A whole record that has arrived in its turn.
#[derive(Debug, PartialEq, Eq)]
pub struct Record {
    /// What its sender gave to [`Sequencer::push`].
    pub kind: u8,
    /// Its bytes.
    pub bytes: Vec<u8>,
}

/// One end of a reliable exchange of records.
pub struct Sequencer {
    /// The segments that have not been acknowledged, oldest first.
    queue: VecDeque<Vec<u8>>,
    /// How many segments have been acknowledged, which is also the number of the first in `queue`.
    acknowledged: u64,
    /// How many of `queue` have been sent in this pass.
    in_flight: u32,
    /// How many have been sent in any pass, and so can take no more bytes.
    sealed: u32,
    /// The most segments that may be in flight.
    window: f32,
    pass: u8,
    /// Whether a timeout has asked for the newest segment in flight to be sent again.
    repeats_newest: bool,
    timeout: Option<Instant>,
    /// The time that is left for an acknowledgement before `timeout`.
    pause: Duration,
    expected: u32,
    /// The part of the stream that has arrived, of which the first `taken` bytes have been given out as records.
    arrived: Vec<u8>,
    taken: usize,
    owed: Owed,
}

impl Default for Sequencer {
    fn default() -> Self {
        Self {
            queue: VecDeque::new(),
            acknowledged: 0,
            in_flight: 0,
            sealed: 0,
            window: FIRST_WINDOW,
            pass: 0,
            repeats_newest: false,
            timeout: None,
            pause: BACKOFF.first,
            expected: 0,
            arrived: Vec::new(),
            taken: 0,
            owed: Owed::Nothing,
        }
    }
}

/// Sending.
impl Sequencer {
    /// Whether there is room for another record.
    pub fn has_room(&self) -> bool {
        self.queue.len() < self.window as usize + BACKLOG
    }

    /// Adds a record, for datagrams of at most `longest` bytes. It has arrived once
    /// [`acknowledged`](Self::acknowledged) has reached the mark that is returned.
    ///
    /// # Panics
    /// If the record has 64 KiB or more.
    pub fn push(&mut self, kind: u8, record: &[u8], longest: usize) -> u64 {
        let [low, high] = u16::try_from(record.len()).expect("a record is shorter than 64 KiB").to_le_bytes();
        for mut bytes in [&[kind, low, high][..], record] {
            while !bytes.is_empty() {
                let is_open = self.queue.len() > self.sealed as usize;
                match self.queue.back_mut().filter(|last| is_open && HEAD + last.len() < longest) {
                    Some(last) => {
                        let (part, rest) = bytes.split_at(bytes.len().min(longest - HEAD - last.len()));
                        last.extend_from_slice(part);
                        bytes = rest;
                    }
                    None => self.queue.push_back(Vec::with_capacity((RECORD_HEAD + record.len()).min(longest - HEAD))),
                }
            }
        }
        self.acknowledged + self.queue.len() as u64
    }

    /// How many segments the other end has acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Whether the other end has acknowledged every record.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether each record that has not been acknowledged is in flight.
    pub fn has_sent_all(&self) -> bool {
        self.in_flight as usize == self.queue.len()
    }

    /// Whether [`write_next`](Self::write_next) has a datagram to write.
    pub fn has_output(&self) -> bool {
        self.owed != Owed::Nothing || self.next_segment().is_some()
    }

    /// The place in `queue` of the segment that is to be sent next.
    fn next_segment(&self) -> Option<usize> {
        let in_flight = self.in_flight as usize;
        if in_flight < self.queue.len().min(self.window as usize) {
            Some(in_flight)
        } else {
            in_flight.checked_sub(1).filter(|_| self.repeats_newest)
        }
    }

    /// Writes the next datagram, and returns its length. With no segment to send, it is an acknowledgement alone.
    pub fn write_next(&mut self, datagram: &mut [u8], now: Instant) -> usize {
        let Some(place) = self.next_segment() else { return self.write_acknowledgement(datagram) };
        self.in_flight = place as u32 + 1;
        self.sealed = self.sealed.max(self.in_flight);
        self.repeats_newest = false;
        self.timeout.get_or_insert(now + self.pause);
        let (mut head, segment) = (self.take_head(), &self.queue[place]);
        head.flags |= SEGMENT;
        head.sequence = U32::new((self.acknowledged + place as u64) as u32);
        datagram[..HEAD].copy_from_slice(head.as_bytes());
        datagram[HEAD..][..segment.len()].copy_from_slice(segment);
        HEAD + segment.len()
    }

    /// Writes a datagram that only acknowledges what has arrived, and returns its length.
    pub fn write_acknowledgement(&mut self, datagram: &mut [u8]) -> usize {
        datagram[..HEAD].copy_from_slice(self.take_head().as_bytes());
        HEAD
    }

    /// A head that has no segment, and tells the other end what it is owed.
    fn take_head(&mut self) -> Head {
        let (flags, gap_pass) = match std::mem::replace(&mut self.owed, Owed::Nothing) {
            Owed::Gap { pass } => (GAP, pass),
            Owed::Nothing | Owed::Acknowledgement => (0, 0),
        };
        Head { flags, pass: self.pass, gap_pass, sequence: U32::ZERO, expected: self.expected.into() }
    }

    /// When to call [`repeat`](Self::repeat), unless an acknowledgement comes first.
    pub fn timeout(&self) -> Option<Instant> {
        self.timeout
    }

    /// Has the newest segment in flight sent again, and doubles the time to the next timeout.
    pub fn repeat(&mut self) {
        self.repeats_newest = true;
        self.timeout = None;
        self.pause = BACKOFF.after(self.pause);
    }

    /// Whether the timeouts have reached their longest with no segment acknowledged. The other end then computes, has
    /// died, or cannot be reached.
    pub fn is_unanswered(&self) -> bool {
        self.pause == BACKOFF.longest
    }
}

/// Receiving.
impl Sequencer {
    /// Takes a datagram of the other end's.
    pub fn receive(&mut self, datagram: &[u8], now: Instant) -> Result<()> {
        let fault = |what: &str| Error::new(ErrorKind::Protocol, format!("it sent {what}"));
        let (head, bytes) = Head::ref_from_prefix(datagram).map_err(|_| fault("a datagram that is cut short"))?;
        // A datagram that was overtaken acknowledges less than is known already.
        if let Ok(count) = u32::try_from(head.expected.get().wrapping_sub(self.acknowledged as u32).cast_signed()) {
            if count > self.sealed {
                return Err(fault("an acknowledgement of more datagrams than were sent"));
            }
            self.acknowledge(count, now);
            if head.flags & GAP != 0 && head.gap_pass == self.pass && self.in_flight > 0 {
                self.go_back();
            }
        }
        if head.flags & SEGMENT == 0 {
            return Ok(());
        }
        let ahead = head.sequence.get().wrapping_sub(self.expected).cast_signed();
        if ahead > 0 {
            self.owed = Owed::Gap { pass: head.pass };
        } else if self.owed == Owed::Nothing {
            self.owed = Owed::Acknowledgement;
        }
        if ahead == 0 {
            self.expected = self.expected.wrapping_add(1);
            self.arrived.extend_from_slice(bytes);
        }
        Ok(())
    }

    /// The next record that has arrived whole.
    pub fn next_record(&mut self) -> Option<Record> {
        let first = self.arrived[self.taken..].split_first_chunk().and_then(|(&[kind, low, high], rest)| {
            Some(Record { kind, bytes: rest.get(..usize::from(u16::from_le_bytes([low, high])))?.to_vec() })
        });
        match &first {
            Some(record) => self.taken += RECORD_HEAD + record.bytes.len(),
            None if self.taken > 0 => self.arrived = self.arrived[std::mem::take(&mut self.taken)..].to_vec(),
            None => {}
        }
        first
    }

    fn acknowledge(&mut self, count: u32, now: Instant) {
        if count == 0 {
            return;
        }
        self.queue.drain(..count as usize);
        self.acknowledged += u64::from(count);
        self.sealed -= count;
        self.in_flight = self.in_flight.saturating_sub(count);
        self.window = (self.window + count as f32 / self.window).min(GREATEST_WINDOW);
        self.repeats_newest = false;
        self.pause = BACKOFF.first;
        self.timeout = (self.in_flight > 0).then(|| now + self.pause);
        if self.queue.is_empty() {
            self.queue = VecDeque::new();
        }
    }

    /// Starts a new pass over the segments that have not been acknowledged.
    fn go_back(&mut self) {
        self.in_flight = 0;
        self.pass = self.pass.wrapping_add(1);
        self.window = (self.window / 2.0).max(LEAST_WINDOW);
    }
}
