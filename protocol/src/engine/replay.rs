//! Copies of the ordered frames that a peer has not yet acknowledged.
//!
//! When ordered frames move to another lane, all of these are sent again there before any new one. Each
//! lane keeps its order, so the receiver meets no gap and only has to drop the numbers that it has seen. A frame
//! that is too long for the new lane goes in pieces.

use std::collections::VecDeque;

/// New frames wait while this much is unacknowledged.
const LIMIT: usize = 16 << 20;

#[derive(Default)]
pub struct Replay {
    bytes: VecDeque<u8>,
    lengths: VecDeque<usize>,
    /// The sequence number of the oldest frame.
    first: u32,
    /// How many of the newest frames, and of their bytes, the current lane has not had.
    unsent: (usize, usize),
    /// How much of the first of those it has had in pieces.
    taken: usize,
    /// How many of the oldest frames it takes to include the last whole message.
    to_last_message: usize,
}

impl Replay {
    /// Whether a new frame may be sent.
    pub fn is_open(&self) -> bool {
        self.unsent.0 == 0 && self.bytes.len() < LIMIT
    }

    pub fn is_empty(&self) -> bool {
        self.lengths.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent.0 > 0
    }

    pub fn record(&mut self, frame: &[u8]) {
        self.bytes.extend(frame);
        self.lengths.push_back(frame.len());
    }

    /// Notes that the newest frame is a whole message, whose send does not wait for it to arrive.
    pub fn note_message(&mut self) {
        self.to_last_message = self.lengths.len();
    }

    /// Notes that nobody would miss the messages so far.
    pub fn write_off_messages(&mut self) {
        self.to_last_message = 0;
    }

    pub fn holds_message(&self) -> bool {
        self.to_last_message > 0
    }

    /// Forgets the frames before `sequence`. Returns their bytes, or `None` if that is more than was sent.
    pub fn acknowledge(&mut self, sequence: u32) -> Option<usize> {
        // An acknowledgement that was overtaken on another lane is older than what is known.
        let Ok(count) = usize::try_from(sequence.wrapping_sub(self.first).cast_signed()) else { return Some(0) };
        let left = self.lengths.len().checked_sub(count)?;
        let len: usize = self.lengths.drain(..count).sum();
        self.bytes.drain(..len);
        (self.first, self.to_last_message) = (sequence, self.to_last_message.saturating_sub(count));
        if left < self.unsent.0 {
            self.rewind();
        }
        Some(len)
    }

    pub fn rewind(&mut self) {
        (self.unsent, self.taken) = ((self.lengths.len(), self.bytes.len()), 0);
    }

    /// How much of the next frame has been sent again, and its length.
    pub fn next(&self) -> Option<(usize, usize)> {
        self.lengths.get(self.lengths.len() - self.unsent.0).map(|&len| (self.taken, len))
    }

    /// Fills `out` with the next bytes of that frame, and moves past them.
    pub fn take(&mut self, out: &mut [u8]) {
        let start = self.bytes.len() - self.unsent.1 + self.taken;
        out.iter_mut().zip(self.bytes.range(start..)).for_each(|(to, from)| *to = *from);
        self.taken += out.len();
        if self.next().is_some_and(|(taken, len)| taken == len) {
            self.unsent = (self.unsent.0 - 1, self.unsent.1 - std::mem::take(&mut self.taken));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unacknowledged_frames_come_again_across_the_wrap_of_the_numbers() {
        let mut replay = Replay { first: u32::MAX, ..Replay::default() };
        [&b"a"[..], b"bb", b"ccc", b"dddd"].into_iter().for_each(|frame| replay.record(frame));
        assert_eq!([0, u32::MAX, 4].map(|sequence| replay.acknowledge(sequence)), [Some(1), Some(0), None]);
        replay.rewind();
        replay.take(&mut [0]);
        assert_eq!((replay.is_open(), replay.next()), (false, Some((1, 2))));
        assert_eq!(replay.acknowledge(1), Some(2));
        let mut again = Vec::new();
        while let Some((at, len)) = replay.next() {
            again.push(vec![0; 3.min(len - at)]);
            replay.take(again.last_mut().unwrap());
        }
        assert_eq!(again, [&b"ccc"[..], b"ddd", b"d"]);
        assert!(replay.is_open());
    }
}
