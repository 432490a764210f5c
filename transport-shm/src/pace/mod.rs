//! Which way a worker's large messages come soonest.
//!
//! The ring takes two copies, which the two cores make at once, and leaves the bytes in the receiver's cache. A direct
//! copy is one, and pays the kernel for each page. Any way can be twice as fast as another, depending on the processor,
//! on where the threads run, on the direction of the traffic, and on what the program does with the bytes. So the
//! receiver times its traffic as a whole, from message to message, for each class of sizes. It keeps to the fastest
//! way, and tries the others so seldom that their trials cost about a hundredth of the time.
//!
//! - The first messages after a change find their cache lines on the wrong core, and can cost twice the steady state.
//!   So a way is timed only once it has settled.
//! - One choice serves all of a worker's lanes. A lane that chose for itself would take the way that gets it the
//!   largest share of the receiver's time.
//! - A sender that is busy with direct copies of its own fills no ring, so two workers that send to each other must
//!   change their way together. The one with the higher id follows the other's [`Advice`].

mod class;

use std::time::{Duration, Instant};

use self::class::Class;
use crate::board::LONGEST_CLAIM;

/// A longer message is timed, and may change its way, while it is copied.
pub const HUGE: usize = 2 << 20;
/// The longest messages of each class but the last.
const CLASS_LIMITS: [usize; 4] = [64 << 10, 192 << 10, 512 << 10, HUGE];
/// A longer pause, with two nanoseconds more for each byte, is the program's or the scheduler's, and is not timed.
const LONGEST_PAUSE: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// The sender copies the message into the ring, and the receiver out of it.
    Ring,
    /// Each side copies a share directly.
    Shared,
    /// The receiver copies all of it directly.
    Alone,
    /// As `Ring`, through a part of the ring that is short enough to stay in the cache beside a huge message.
    ShortRing,
}

const WAYS: [Way; 4] = [Way::Ring, Way::Shared, Way::Alone, Way::ShortRing];

impl Way {
    /// The way whose number is in the lowest bits.
    pub fn from_bits(bits: u64) -> Self {
        WAYS[bits as usize % WAYS.len()]
    }

    pub fn uses_ring(self) -> bool {
        matches!(self, Self::Ring | Self::ShortRing)
    }
}

fn class_of(len: usize) -> usize {
    CLASS_LIMITS.iter().filter(|&&limit| len > limit).count()
}

/// What a receiver tells its senders. Each class has a byte: the way of its next message in the lowest two bits, and
/// above them a count of the mebibytes that it has received.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Advice(pub u64);

impl Advice {
    pub fn way_for(self, len: usize) -> Way {
        Way::from_bits(self.0 >> (8 * class_of(len)))
    }
}

pub struct Pace {
    classes: [Class; CLASS_LIMITS.len() + 1],
    /// When a message last began or arrived, and the time that has passed since the last arrival, but for pauses.
    last_event: Instant,
    elapsed: Duration,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        let short = Class::new(&[Way::Ring, Way::Shared, Way::Alone]);
        // For long messages an invitation costs nothing that counts, and a sender that is busy ignores it.
        let long = Class::new(&[Way::Ring, Way::Shared]);
        let huge = Class::new(&[Way::ShortRing, Way::Ring, Way::Shared]);
        Self { classes: [short, short, short, long, huge], last_event: now, elapsed: Duration::ZERO }
    }

    pub fn advice(&self) -> Advice {
        let byte = |class: &Class| u64::from(((class.begun() >> 20) as u8) << 2 | class.way() as u8);
        Advice(self.classes.iter().rev().fold(0, |word, class| word << 8 | byte(class)))
    }

    /// Takes up a leader's way for each class in which its advice has changed, as it then receives such messages too.
    pub fn follow(&mut self, before: Advice, after: Advice) {
        let bytes = before.0.to_le_bytes().into_iter().zip(after.0.to_le_bytes());
        for (class, (_, byte)) in self.classes.iter_mut().zip(bytes).filter(|(_, (before, after))| before != after) {
            class.follow(Way::from_bits(byte.into()));
        }
    }

    /// Moves the clock on. Returns false if there has been a pause.
    fn tick(&mut self, len: usize, now: Instant) -> bool {
        let passed = now.saturating_duration_since(std::mem::replace(&mut self.last_event, now));
        let is_steady = passed <= LONGEST_PAUSE + Duration::from_nanos(2 * len.min(HUGE) as u64);
        self.elapsed = if is_steady { self.elapsed + passed } else { Duration::ZERO };
        is_steady
    }

    /// Chooses the way of a message that begins.
    pub fn begin(&mut self, len: usize, now: Instant) -> Way {
        self.tick(len, now);
        let class = &mut self.classes[class_of(len)];
        let way = class.way();
        if len <= HUGE {
            class.advance(len, len);
        } else {
            // Only some runs would include the time between two huge messages.
            self.elapsed = Duration::ZERO;
        }
        way
    }

    /// Notes that a message that is not huge has arrived.
    pub fn note_message(&mut self, way: Way, len: usize, now: Instant) {
        let time = self.tick(len, now).then(|| std::mem::take(&mut self.elapsed));
        self.classes[class_of(len)].note(way, len, time, len);
    }

    /// Notes that `bytes` more of a huge message have arrived, and chooses the way of its rest.
    pub fn note_progress(&mut self, way: Way, bytes: usize, now: Instant) -> Way {
        let time = self.tick(bytes, now).then(|| std::mem::take(&mut self.elapsed));
        let class = &mut self.classes[CLASS_LIMITS.len()];
        class.note(way, bytes, time, LONGEST_CLAIM);
        class.advance(bytes, LONGEST_CLAIM);
        class.way()
    }
}

#[cfg(test)]
mod tests;
