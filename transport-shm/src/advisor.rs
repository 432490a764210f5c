//! A lane's part in the choice of ways: it trades advice with the peer, and times the frames that come on that advice.

use std::sync::atomic::Ordering;
use std::time::Instant;

use crate::lane::{ADVICE, ADVISED_EAGER_LIMIT, EAGER_LIMIT, Segment};
use crate::pace::{Advice, Pace, Way};
use crate::ring::Memory;

pub struct Advisor {
    /// The peer's last advice, if the peer is the one that leads.
    leaders_advice: Option<Advice>,
    /// Of a frame that is arriving and is long enough to be timed: its length, and how much of it is still to come.
    timed_frame: (usize, usize),
}

/// Whether the peer would have a message of this length through the ring.
pub fn peer_wants_ring(outbox: &Segment, len: usize) -> bool {
    Advice(outbox.load(ADVICE, Ordering::Relaxed)).way_for(len).uses_ring()
}

impl Advisor {
    pub fn new(peer_leads: bool) -> Self {
        Self { leaders_advice: peer_leads.then(Advice::default), timed_frame: (0, 0) }
    }

    /// Takes the peer's advice and gives ours. Call it after a large message has begun or has made progress.
    pub fn trade(&mut self, pace: &mut Pace, inbox: &Segment, outbox: &Segment) {
        let heard = Advice(outbox.load(ADVICE, Ordering::Relaxed));
        if let Some(before) = self.leaders_advice.as_mut().filter(|before| **before != heard) {
            pace.follow(std::mem::replace(before, heard), heard);
        }
        let Advice(own) = pace.advice();
        // The peer reads this line for each send.
        if inbox.load(ADVICE, Ordering::Relaxed) != own {
            inbox.store(ADVICE, own, Ordering::Relaxed);
        }
    }

    /// Notes the start of a frame of `len` bytes, with `rest` to come. Returns whether it is a message that is eager on
    /// our advice, which counts as a use of the ring.
    pub fn begin_frame(&mut self, pace: &mut Pace, len: usize, rest: usize) -> bool {
        // Lengths go by classes whose limits are multiples of this, and a frame's head is shorter.
        const GRAIN: usize = 1 << 10;
        let len = len / GRAIN * GRAIN;
        let is_timed = (EAGER_LIMIT + 1..=ADVISED_EAGER_LIMIT).contains(&len);
        self.timed_frame = if is_timed { (len, rest) } else { (0, 0) };
        if is_timed {
            pace.begin(len, Instant::now());
        }
        is_timed
    }

    /// Notes that more of that frame has arrived.
    pub fn continue_frame(&mut self, pace: &mut Pace, arrived: usize) {
        let (len, left) = self.timed_frame;
        self.timed_frame.1 = left.saturating_sub(arrived);
        if (1..=arrived).contains(&left) {
            pace.note_message(Way::Ring, len, Instant::now());
        }
    }
}
