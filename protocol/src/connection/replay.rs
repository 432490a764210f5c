//! Copies of the ordered frames that a peer has not yet acknowledged.
//!
//! When ordered frames move to another lane, all of these are sent again there before any new one. Each lane keeps its
//! order, so the receiver meets no gap and only has to drop the numbers that it has seen.
//!
//! The body of a lent frame is not copied while all goes well. Its send stays unfinished until the frame is
//! acknowledged, so the caller's buffer stands in for the copy.

use std::collections::VecDeque;

use weftline_core::memory::{Region, copy};

use crate::requests::RequestId;

/// New frames wait while this much is unacknowledged.
const LIMIT: usize = 16 << 20;
/// Each frame follows its length.
const PREFIX: usize = size_of::<u32>();

/// A send whose frame was lent to its lane.
struct Loan {
    sequence: u32,
    /// The part of the frame that `bytes` lacks, until `copy_lent_bodies`.
    body: Option<Region>,
    /// It is known once the frame has been written.
    send: Option<RequestId>,
    /// The mark at which the primary lane has finished with the body.
    mark: u64,
}

/// Whether one sequence number comes before another. The numbers wrap around.
#[inline]
fn precedes(sequence: u32, other: u32) -> bool {
    sequence.wrapping_sub(other).cast_signed() < 0
}

/// All offsets are into `bytes`.
#[derive(Default)]
pub struct Replay {
    bytes: Vec<u8>,
    /// The offset and the sequence number of the oldest frame that is not acknowledged.
    start: usize,
    first: u32,
    /// The end of the newest whole message, whose send does not wait for it to arrive.
    message_end: usize,
    /// While frames are being sent again: the offset of the next, and how much of it has gone in pieces.
    resend: Option<(usize, usize)>,
    /// Oldest first.
    loans: VecDeque<Loan>,
    /// Whether `bytes` is freed whenever all is acknowledged. A worker may have 100,000 quiet peers.
    is_frugal: bool,
}

impl Replay {
    /// Whether a new frame may be sent.
    pub fn is_open(&self) -> bool {
        self.resend.is_none() && self.len() < LIMIT
    }

    /// The bytes that are not acknowledged.
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.bytes.len()
    }

    /// Whether every frame before the one with this sequence number is acknowledged.
    pub fn is_acknowledged_up_to(&self, end: u32) -> bool {
        !precedes(self.first, end)
    }

    pub fn is_resending(&self) -> bool {
        self.resend.is_some()
    }

    pub fn set_frugal(&mut self, is_frugal: bool) {
        self.is_frugal = is_frugal;
        self.free_if_idle();
    }

    fn free_if_idle(&mut self) {
        if self.is_frugal && self.bytes.is_empty() {
            self.bytes = Vec::new();
            self.loans.shrink_to_fit();
        }
    }

    /// Keeps a copy of the next frame. Returns false if that may have reached the limit.
    #[inline(always)]
    #[must_use]
    pub fn record(&mut self, frame: &[u8], is_message: bool) -> bool {
        self.record_parts(&[], frame, is_message)
    }

    /// As `record`, for a message whose head is these two words.
    #[inline(always)]
    #[must_use]
    pub fn record_short(&mut self, head: [u64; 2], body: &[u8]) -> bool {
        self.record_parts(head.map(u64::to_le_bytes).as_flattened(), body, true)
    }

    #[inline(always)]
    fn record_parts(&mut self, start: &[u8], rest: &[u8], is_message: bool) -> bool {
        let len = start.len() + rest.len();
        let had_room = self.bytes.capacity() - self.bytes.len() >= PREFIX + len;
        if !had_room {
            self.make_room(PREFIX + len);
        }
        let end = self.bytes.len() + PREFIX + len;
        // SAFETY: the spare capacity holds the prefix and the frame, which initialise it up to `end`.
        unsafe {
            let place = self.bytes.as_mut_ptr().add(self.bytes.len());
            place.cast::<u32>().write_unaligned(len as u32);
            copy(start.as_ptr(), place.add(PREFIX), start.len());
            copy(rest.as_ptr(), place.add(PREFIX + start.len()), rest.len());
            self.bytes.set_len(end);
        }
        if is_message {
            self.message_end = end;
        }
        had_room
    }

    /// Moves the unacknowledged frames to the front, and leaves at least as much room again.
    #[cold]
    fn make_room(&mut self, needed: usize) {
        self.bytes.drain(..self.start);
        self.message_end = self.message_end.saturating_sub(std::mem::take(&mut self.start));
        self.bytes.reserve_exact(needed.max(self.bytes.len()).max(if self.is_frugal { 0 } else { 4096 }));
    }

    /// Notes that nobody would miss the messages so far.
    pub fn write_off_messages(&mut self) {
        self.message_end = 0;
    }

    pub fn holds_message(&self) -> bool {
        self.message_end > self.start
    }

    #[inline]
    fn frame_len(&self, offset: usize) -> Option<usize> {
        Some(u32::from_ne_bytes(*self.bytes.get(offset..)?.first_chunk()?) as usize)
    }

    /// Forgets the frames before `sequence`. `next` is the number of the next frame to be sent.
    /// Returns their bytes, or `None` if that is more than was sent.
    pub fn acknowledge(&mut self, sequence: u32, next: u32) -> Option<usize> {
        // An acknowledgement that was overtaken on another lane is older than what is known.
        let Ok(count) = u32::try_from(sequence.wrapping_sub(self.first).cast_signed()) else { return Some(0) };
        let mut end = self.bytes.len();
        if sequence != next {
            end = (0..count).try_fold(self.start, |offset, _| Some(offset + PREFIX + self.frame_len(offset)?))?;
        }
        let len = end - self.start - PREFIX * count as usize;
        self.start = end;
        self.first = sequence;
        if self.resend.is_some_and(|(offset, _)| offset < end) {
            self.rewind();
        }
        if self.is_empty() {
            self.bytes.clear();
            self.start = 0;
            self.message_end = 0;
            self.free_if_idle();
        }
        Some(len)
    }

    /// Starts to send every unacknowledged frame again.
    pub fn rewind(&mut self) {
        self.resend = (!self.is_empty()).then_some((self.start, 0));
    }

    /// The next frame to send again, and how much of it has gone.
    pub fn next_to_resend(&self) -> Option<(&[u8], usize)> {
        let (offset, sent) = self.resend?;
        Some((&self.bytes[offset + PREFIX..][..self.frame_len(offset)?], sent))
    }

    /// Notes that `len` more bytes of that frame have gone.
    pub fn resent(&mut self, len: usize) {
        let Some((offset, sent)) = self.resend else { return };
        self.resend = if self.frame_len(offset) == Some(sent + len) {
            Some((offset + PREFIX + sent + len, 0)).filter(|(next, _)| *next < self.bytes.len())
        } else {
            Some((offset, sent + len))
        };
    }
}

/// Lent frames.
impl Replay {
    /// As `record`, for a message whose `body` stays valid until its send is released or `copy_lent_bodies` is called.
    /// The lane has finished with the body at `mark`.
    #[must_use]
    pub fn record_lent(&mut self, sequence: u32, head: &[u8], body: Region, mark: u64) -> bool {
        self.loans.push_back(Loan { sequence, body: Some(body), send: None, mark });
        self.record(head, true)
    }

    /// Names the send of the frame that `record_lent` has just been given.
    pub fn name_lender(&mut self, send: RequestId) {
        self.loans.back_mut().expect("a frame has just been lent").send = Some(send);
    }

    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    /// Says when the lanes will have finished with every body that has been lent so far.
    pub fn set_marks(&mut self, mark: u64) {
        self.loans.iter_mut().for_each(|loan| loan.mark = mark);
    }

    /// Removes the oldest loan, if the peer has acknowledged its frame and the lane has `flushed` it. Gives its send.
    #[inline]
    pub fn release_loan(&mut self, flushed: u64) -> Option<RequestId> {
        self.loans.front().filter(|loan| precedes(loan.sequence, self.first) && loan.mark <= flushed)?;
        self.loans.pop_front()?.send
    }

    /// Completes the copies of the lent frames, so that no caller's buffer is needed any more.
    #[cold]
    pub fn copy_lent_bodies(&mut self) {
        let first = self.first;
        let lacking = self.loans.iter_mut().filter_map(|loan| {
            let body = loan.body.take()?;
            (!precedes(loan.sequence, first)).then_some((loan.sequence, body))
        });
        let mut lacking: VecDeque<_> = lacking.collect();
        if lacking.is_empty() {
            return;
        }
        let (mut bytes, mut offset, mut sequence, mut message_end) = (Vec::new(), self.start, first, 0);
        while let Some(len) = self.frame_len(offset) {
            let lent = lacking.front().copied().filter(|&(lent, _)| lent == sequence);
            // SAFETY: see `record_lent`.
            let body = lent.and_then(|_| lacking.pop_front()).map_or(Vec::new(), |(_, body)| unsafe { body.to_vec() });
            bytes.extend(((len + body.len()) as u32).to_ne_bytes());
            bytes.extend(&self.bytes[offset + PREFIX..][..len]);
            bytes.extend(body);
            offset += PREFIX + len;
            sequence = sequence.wrapping_add(1);
            if offset == self.message_end {
                message_end = bytes.len();
            }
        }
        self.bytes = bytes;
        self.start = 0;
        self.message_end = message_end;
        // No frame is lent while others are being sent again, so none of those has left yet.
        if self.is_resending() {
            self.rewind();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lent_frame_holds_its_send_until_it_is_acknowledged_and_flushed_and_comes_again_whole() {
        let (mut replay, mut body) = (Replay::default(), *b"body");
        let (lent, sends) = (Region::host(body.as_mut_ptr(), 4), [7, 8].map(RequestId::from_wire));
        let _ = replay.record_lent(0, b"a", lent, 1);
        replay.name_lender(sends[0]);
        let _ = replay.record(b"bb", false);
        let _ = replay.record_lent(2, b"ccc", lent, 2);
        replay.name_lender(sends[1]);
        assert_eq!(replay.release_loan(2), None);
        replay.acknowledge(1, 3);
        assert_eq!([0, 2, 2].map(|flushed| replay.release_loan(flushed)), [None, Some(sends[0]), None]);

        replay.rewind();
        replay.copy_lent_bodies();
        body.fill(0);
        let mut again = Vec::new();
        while let Some((frame, _)) = replay.next_to_resend() {
            again.push(frame.to_vec());
            replay.resent(again.last().unwrap().len());
        }
        assert_eq!(again, [&b"bb"[..], b"cccbody"]);
        assert!(replay.holds_message());
        replay.acknowledge(3, 3);
        assert_eq!((replay.release_loan(2), replay.is_empty()), (Some(sends[1]), true));
    }

    #[test]
    fn only_unacknowledged_frames_come_again_across_the_wrap_of_the_numbers() {
        let mut replay = Replay { first: u32::MAX, ..Replay::default() };
        for frame in [&b"a"[..], b"bb", b"ccc", b"dddd"] {
            let _ = replay.record(frame, frame == b"bb");
        }
        assert_eq!([0, u32::MAX, 4].map(|sequence| replay.acknowledge(sequence, 3)), [Some(1), Some(0), None]);
        replay.rewind();
        replay.resent(1);
        assert_eq!((replay.is_open(), replay.next_to_resend()), (false, Some((&b"bb"[..], 1))));
        assert!(replay.holds_message());
        assert_eq!(replay.acknowledge(1, 3), Some(2));
        assert!(!replay.holds_message());
        let mut again = Vec::new();
        while let Some((frame, sent)) = replay.next_to_resend() {
            again.push(frame[sent..].chunks(3).next().unwrap().to_vec());
            replay.resent(again.last().unwrap().len());
        }
        assert_eq!(again, [&b"ccc"[..], b"ddd", b"d"]);
        assert!(replay.is_open());
        assert_eq!((replay.acknowledge(3, 3), replay.is_empty()), (Some(7), true));
    }

    #[test]
    fn a_peer_that_lags_a_little_costs_little_and_one_that_never_acknowledges_is_stopped() {
        let mut replay = Replay::default();
        for sequence in 1..100_000u32 {
            let _ = replay.record(&[0; 60], true);
            assert!(replay.acknowledge(sequence.saturating_sub(10), sequence).is_some());
        }
        assert!(replay.bytes.capacity() <= 8192);
        while replay.record(&[0; 60], true) || replay.is_open() {}
        assert!((LIMIT..=2 * LIMIT + 64).contains(&replay.bytes.len()));
    }
}
