//! Whether a lane's large messages come sooner by a direct copy or through its ring.
//!
//! The ring takes two copies, which the two cores make at once, and is as fast as they can trade cache lines. A direct
//! copy is one, which they share, and pays the kernel for each page. Either can be twice as fast as the other, and a
//! thread that moves to another core can turn the order round. So the receiver times both ways. A piece of
//! the ring is timed from the end of the one before, since the sender's copy can be several times the slower.

use std::time::{Duration, Instant};

/// One message in this many takes the slower way, to keep its figure fresh.
const TRIAL_EVERY: u32 = 48;
/// A direct copy takes this much of the time that the receiver alone would need: half, and the cost of sharing it out.
const SHARE: f32 = 0.67;
/// One record in this many is timed.
const SAMPLE_EVERY: u64 = 8;
/// The ring needs the sender's progress. One that is this much slower to start than a direct copy is to finish is
/// taken to be computing.
const AWAY: Duration = Duration::from_micros(500);
/// The first pieces fault the ring's pages in, and say nothing of its speed.
const COLD_PIECES: u64 = 24;
/// For how many messages the ring is then left alone.
const PENALTY: u32 = 32;

/// Nanoseconds for each byte, or 0 until there is a figure.
#[derive(Clone, Copy, Default)]
struct Cost(f32);

impl Cost {
    /// Page faults and preemption only ever add time, so a figure falls faster than it rises.
    fn note(&mut self, len: usize, time: Duration) {
        let new = time.as_nanos().max(1) as f32 / len.max(1) as f32;
        self.0 = match self.0 {
            0.0 => new,
            old if new < old / 2.0 => new,
            old if new < old => (old + new) / 2.0,
            old => old + (new.min(2.0 * old) - old) / 4.0,
        };
    }
}

#[derive(Default)]
pub struct Pace {
    direct: Cost,
    ring: Cost,
    messages: u32,
    records: u64,
    penalty: u32,
    /// By when a message that was left to the ring should start, until a long record comes.
    awaited: Option<Instant>,
    /// When the last piece ended, if the next is to be timed.
    timed: Option<Instant>,
}

impl Pace {
    /// Chooses for the next large message.
    pub fn prefers_ring(&mut self, len: usize, now: Instant) -> bool {
        self.messages += 1;
        let ring = if self.penalty > 0 {
            self.penalty -= 1;
            false
        } else {
            let faster = self.direct.0 > 0.0 && self.ring.0 < self.direct.0 * SHARE;
            self.messages %= TRIAL_EVERY;
            faster != (self.messages == 0)
        };
        if ring {
            self.awaited.get_or_insert(now + AWAY + Duration::from_nanos((self.direct.0 * len as f32) as u64));
        }
        ring
    }

    pub fn note_direct(&mut self, len: usize, time: Duration) {
        self.direct.note(len, time);
    }

    /// Notes that a later piece of a long frame is about to be read.
    #[inline]
    pub fn begin_piece(&mut self, wide: bool, now: impl Fn() -> Instant) {
        if self.awaited.take().is_some_and(|due| !wide || now() > due) {
            self.penalty = PENALTY;
        }
        self.records += u64::from(wide);
    }

    /// Notes that a piece has been read, with its length if its time counts. That of a frame's first does not.
    #[inline]
    pub fn end_piece(&mut self, wide: bool, len: Option<usize>, now: impl Fn() -> Instant) {
        if let Some((start, len)) = self.timed.take().zip(len) {
            self.ring.note(len, now() - start);
        }
        self.timed = (wide && self.records >= COLD_PIECES && self.records.is_multiple_of(SAMPLE_EVERY)).then(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 480 messages take the ring, given the sender's delay and the nanoseconds for a KiB: of a direct
    /// copy, of a read from the ring, and of the wait for the sender before that.
    fn through_ring(pace: &mut Pace, (direct, read, wait): (u64, u64, u64), delay: Duration, wide: bool) -> usize {
        let (now, time) = (Instant::now(), Duration::from_nanos);
        let mut choose = || {
            let chosen = pace.prefers_ring(1024, now);
            if chosen {
                let end_of = |piece: u64| now + delay + time(piece * (wait + read));
                pace.end_piece(wide, None, || end_of(0));
                for piece in 1..=16 {
                    pace.begin_piece(wide, || end_of(piece) - time(read));
                    pace.end_piece(wide, wide.then_some(1024), || end_of(piece));
                }
            } else {
                pace.note_direct(1024, time(direct));
            }
            chosen
        };
        (0..480).filter(|_| choose()).count()
    }

    #[test]
    fn the_faster_way_is_taken_and_a_change_is_noticed() {
        let (mut pace, near, far) = (Pace::default(), (90, 25, 0), (100, 90, 0));
        assert!(through_ring(&mut pace, near, Duration::ZERO, true) > 460);
        assert!(through_ring(&mut pace, far, Duration::ZERO, true) < 20);
        assert!(through_ring(&mut pace, near, Duration::ZERO, true) > 350);
    }

    #[test]
    fn a_ring_that_is_quick_to_read_but_slow_to_fill_is_avoided() {
        assert!(through_ring(&mut Pace::default(), (90, 25, 100), Duration::ZERO, true) < 20);
    }

    #[test]
    fn a_sender_that_computes_or_has_no_wide_ring_is_seldom_waited_for() {
        assert!(through_ring(&mut Pace::default(), (90, 25, 0), 2 * AWAY, true) < 20);
        assert!(through_ring(&mut Pace::default(), (90, 25, 0), Duration::ZERO, false) < 20);
    }
}
