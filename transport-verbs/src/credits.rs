//! Flow control in packets, so that a send finds a receive posted. No I/O.
//!
//! A rail's lanes share one SRQ. Each has a *window*: the packets that its peer may have sent and we have not
//! handled. The windows together stay within the SRQ's buffers, and shrink as those run short. The peer spends a
//! credit for each packet, and gets it back in the head of any packet of ours, or in a packet of credits alone.
//!
//! With more lanes than the SRQ has least windows for, sends may meet receiver-not-ready, which the device retries.

use crate::inbox::REFILL;

const LEAST_WINDOW: usize = 4;
const GREATEST_WINDOW: usize = 512;
/// A new lane gets this much while there is that much to give, so that a burst of sends leaves without a poll.
const BURST: usize = 48;
/// While a busy lane could not have this much, the windows of quiet lanes are recalled.
const SHORTAGE: usize = 16;
/// The most credits that the peer still has when a packet of credits is due.
const LOW_WATER: usize = 128;
/// Packets of credits alone need no credit. Each returns half a window or more, so two may be on their way.
const UNPAID_PACKETS: usize = 2;
/// Buffers that are in no window: those that wait for a refill, and the one that is being handled.
const RESERVE: usize = REFILL;

/// A rail's account of its SRQ.
#[derive(Default)]
pub struct Windows {
    promised: usize,
}

impl Windows {
    /// The buffers that the SRQ needs for every promise to be good.
    pub fn needed(&self) -> usize {
        self.promised + RESERVE
    }

    /// The most that a lane which has `window` may have, of an SRQ of `capacity`. It falls with the square of what is
    /// free, so that a lone lane gets all that it can use, and a hundred early ones leave room for the next.
    fn limit(&self, window: usize, capacity: usize) -> usize {
        let free = (capacity + window).saturating_sub(self.needed());
        (GREATEST_WINDOW * free * free).div_ceil(capacity * capacity).min(free / 2).max(LEAST_WINDOW)
    }

    /// Whether the windows would leave a busy lane too little, even once `returning` credits have come back.
    pub fn are_short(&self, returning: usize, capacity: usize) -> bool {
        self.limit(returning, capacity) < SHORTAGE
    }
}

/// One lane's credits, both ways. Each side starts with one, for its handshake.
pub struct Credits {
    /// The packets that we may send.
    available: usize,
    window: usize,
    /// The part of the window that the peer has to be told of.
    owed: usize,
    /// From this much owed on, a packet of credits is due.
    due_at: usize,
    /// What this lane has added to its rail's promises.
    promised: usize,
    is_recalled: bool,
}

impl Default for Credits {
    fn default() -> Self {
        Self { available: 1, window: 1, owed: 0, due_at: usize::MAX, promised: 0, is_recalled: false }
    }
}

/// As the sender.
impl Credits {
    #[inline(always)]
    pub fn may_send(&self) -> bool {
        self.available > 0
    }

    #[inline]
    pub fn may_send_all(&self, packets: usize) -> bool {
        self.available >= packets
    }

    #[inline(always)]
    pub fn spend(&mut self) {
        self.available -= 1;
    }

    #[inline(always)]
    pub fn deposit(&mut self, credits: usize) {
        self.available += credits;
    }

    /// Gives up the credits beyond the least window, at the peer's recall.
    pub fn surrender(&mut self) -> usize {
        let surplus = self.available.saturating_sub(LEAST_WINDOW);
        self.available -= surplus;
        surplus
    }
}

/// As the receiver.
impl Credits {
    /// Changes the window, by no more than is owed if it shrinks.
    fn resize(&mut self, window: usize, windows: &mut Windows) {
        self.owed = self.owed + window - self.window;
        self.set_window(window, windows);
    }

    fn set_window(&mut self, window: usize, windows: &mut Windows) {
        windows.promised = windows.promised - self.promised + window + UNPAID_PACKETS;
        self.promised = window + UNPAID_PACKETS;
        self.window = window;
        self.due_at = window - LOW_WATER.min(window / 2);
    }

    /// Gives a proven peer its first window. A further rail carries few messages, and so starts with the least.
    pub fn open(&mut self, is_first_lane: bool, windows: &mut Windows, capacity: usize) {
        let limit = windows.limit(0, capacity);
        self.resize(if is_first_lane { (limit / 4).max(limit.min(BURST)) } else { LEAST_WINDOW }, windows);
    }

    pub fn close(&mut self, windows: &mut Windows) {
        windows.promised -= std::mem::take(&mut self.promised);
    }

    /// Notes a packet that the peer has paid for. Returns whether a packet of credits is due.
    #[inline(always)]
    pub fn note_packet(&mut self) -> bool {
        self.owed += 1;
        self.are_due()
    }

    #[inline(always)]
    pub fn are_due(&self) -> bool {
        self.owed >= self.due_at
    }

    /// Adapts the window of a lane whose credits are due, since its peer sends faster than we answer.
    pub fn adapt(&mut self, windows: &mut Windows, capacity: usize) {
        // Only a peer that sends without credit is owed more.
        self.owed = self.owed.min(self.window);
        let window = windows.limit(self.window, capacity).clamp(self.window - self.owed, 2 * self.window);
        self.resize(window, windows);
    }

    /// What `take_owed` would give.
    #[cfg(feature = "mlx5")]
    #[inline(always)]
    pub fn owed(&self) -> usize {
        self.owed
    }

    /// The credits for the head of the next packet.
    #[inline(always)]
    pub fn take_owed(&mut self) -> usize {
        std::mem::take(&mut self.owed)
    }

    /// Notes that the peer is being asked for its surplus, and returns about how much that is. It is 0 if there is
    /// none, or the peer has been asked.
    pub fn recall(&mut self) -> usize {
        let surplus = if self.is_recalled { 0 } else { self.window.saturating_sub(self.owed + LEAST_WINDOW) };
        self.is_recalled |= surplus > 0;
        surplus
    }

    pub fn on_surrender(&mut self, credits: usize, windows: &mut Windows) {
        self.is_recalled = false;
        self.set_window(self.window.saturating_sub(credits).max(LEAST_WINDOW), windows);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 4095;

    /// The two ends of a lane whose handshake has ended.
    fn open(windows: &mut Windows) -> [Credits; 2] {
        let [mut sender, mut receiver] = [(); 2].map(|()| Credits::default());
        sender.spend();
        receiver.note_packet();
        receiver.open(true, windows, CAPACITY);
        sender.deposit(receiver.take_owed());
        [sender, receiver]
    }

    /// Sends until the window has had its chance to settle, and returns how many packets of credits that took.
    fn stream([sender, receiver]: &mut [Credits; 2], windows: &mut Windows) -> usize {
        let mut answers = 0;
        for _ in 0..4000 {
            assert!(sender.may_send());
            sender.spend();
            if receiver.note_packet() {
                receiver.adapt(windows, CAPACITY);
                sender.deposit(receiver.take_owed());
                answers += 1;
            }
            assert_eq!(sender.available + receiver.owed, receiver.window);
        }
        answers
    }

    #[test]
    fn a_lone_stream_gets_the_greatest_window_and_seldom_needs_a_packet_of_credits() {
        let windows = &mut Windows::default();
        let mut lane = open(windows);
        assert!(stream(&mut lane, windows) < 15 && lane[1].window > 500);
        lane[1].close(windows);
        assert_eq!(windows.needed(), RESERVE);
    }

    #[test]
    fn a_hundred_lanes_that_each_take_all_they_can_stay_within_the_srq() {
        let windows = &mut Windows::default();
        for _ in 0..100 {
            stream(&mut open(windows), windows);
            assert!(windows.needed() <= CAPACITY);
        }
    }

    #[test]
    fn recalling_quiet_lanes_lets_a_busy_one_grow_among_five_hundred() {
        let windows = &mut Windows::default();
        let mut lanes: Vec<_> = (0..500).map(|_| open(windows)).collect();
        stream(&mut lanes[499], windows);
        assert!(windows.are_short(0, CAPACITY) && lanes[499][1].window == LEAST_WINDOW);
        for [sender, receiver] in &mut lanes {
            if windows.are_short(0, CAPACITY) && receiver.recall() > 0 {
                receiver.on_surrender(sender.surrender(), windows);
            }
        }
        stream(&mut lanes[499], windows);
        assert!(windows.needed() <= CAPACITY && lanes[499][1].window >= SHORTAGE);
    }
}
