//! Copies of the ordered frames that a peer has not yet acknowledged.
//!
//! When ordered frames move to another lane, all of these are sent again there before any new one. Each
//! lane keeps its order, so the receiver meets no gap and only has to drop the numbers that it has seen.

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
}

impl Replay {
    /// Whether a new frame may be sent.
    pub fn is_open(&self) -> bool {
        self.unsent.0 == 0 && self.bytes.len() < LIMIT
    }

    pub fn record(&mut self, frame: &[u8]) {
        self.bytes.extend(frame);
        self.lengths.push_back(frame.len());
    }

    /// Forgets the frames before `sequence`. Returns false if that is more than was sent.
    #[must_use]
    pub fn acknowledge(&mut self, sequence: u32) -> bool {
        // An acknowledgement that was overtaken on another lane is older than what is known.
        let Ok(count) = usize::try_from(sequence.wrapping_sub(self.first).cast_signed()) else { return true };
        if count > self.lengths.len() {
            return false;
        }
        let len: usize = self.lengths.drain(..count).sum();
        self.bytes.drain(..len);
        self.first = sequence;
        self.unsent = self.unsent.min((self.lengths.len(), self.bytes.len()));
        true
    }

    pub fn rewind(&mut self) {
        self.unsent = (self.lengths.len(), self.bytes.len());
    }

    /// The length of the next frame to send again.
    pub fn next_len(&self) -> Option<usize> {
        self.lengths.get(self.lengths.len() - self.unsent.0).copied()
    }

    /// Copies that frame into `out`, which has its length, and moves past it.
    pub fn take_next(&mut self, out: &mut [u8]) {
        let start = self.bytes.len() - self.unsent.1;
        out.iter_mut().zip(self.bytes.range(start..)).for_each(|(to, from)| *to = *from);
        self.unsent = (self.unsent.0 - 1, self.unsent.1 - out.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unacknowledged_frames_come_again_across_the_wrap_of_the_numbers() {
        let mut replay = Replay { first: u32::MAX, ..Replay::default() };
        [&b"a"[..], b"bb", b"ccc", b"dddd"].into_iter().for_each(|frame| replay.record(frame));
        assert!(replay.acknowledge(0) && replay.acknowledge(u32::MAX) && !replay.acknowledge(4));
        replay.rewind();
        assert_eq!((replay.is_open(), replay.next_len()), (false, Some(2)));
        assert!(replay.acknowledge(1));
        let mut again = Vec::new();
        while let Some(len) = replay.next_len() {
            again.push(vec![0; len]);
            replay.take_next(again.last_mut().unwrap());
        }
        assert_eq!(again, [&b"ccc"[..], b"dddd"]);
        assert!(replay.is_open());
    }
}
