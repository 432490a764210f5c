//! A connection's account of the lanes that it has lost, from which it decides whether to look for others. No I/O.

use std::time::Duration;

use weftline_core::ErrorKind;

use crate::index::PortIx;

const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// The same between the tries of a transport that has never worked for this peer.
const LONGEST_UPGRADE_PAUSE: Duration = Duration::from_secs(64);
/// Lanes that may be lost with data stuck in them, and next to nothing delivered between, before no more are
/// sought. A path that lets a handshake through and nothing larger would otherwise be tried for ever.
const MAX_FAILURES: usize = 12;
/// Acknowledged bytes that reset the count of failures.
const PROOF_OF_DELIVERY: usize = 64 << 10;

/// How a lane was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// We gave it up for a stall, in favour of another.
    Stalled,
    /// Its path died, or the peer said that it has given the lane up. The peer may well live.
    PathDied,
    /// The peer's host was silent on it for as long as is allowed.
    Silent,
    /// The other end closed it: the peer has died, or has dropped the connection.
    HungUp,
    /// The other end reset it. That may mean the same, or that the peer gave the lane up during an outage.
    Reset,
    /// The peer broke the transport's protocol.
    Violation,
}

impl Loss {
    /// What a port means by the kind of the error that it gives to `Sink::lost`.
    pub fn of(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Unreachable => Self::PathDied,
            ErrorKind::TimedOut => Self::Silent,
            ErrorKind::Closed => Self::Reset,
            ErrorKind::Protocol => Self::Violation,
            _ => Self::HungUp,
        }
    }
}

/// A lane that has not come back.
struct Missing {
    port: PortIx,
    path: String,
    loss: Loss,
}

#[derive(Default)]
pub struct Failover {
    missing: Vec<Missing>,
    /// The pause before the last redial.
    pause: Duration,
    upgrade_pause: Duration,
    /// The frames that had been sent when the last such pause ended.
    frames_at_upgrade: u64,
    failures: usize,
    /// Bytes acknowledged since the last loss.
    delivered: usize,
}

impl Failover {
    pub fn is_exhausted(&self) -> bool {
        self.failures >= MAX_FAILURES
    }

    /// Whether the peer may be alive and have another path, although the last lane was lost in this way.
    ///
    /// A hang-up is taken for a death only if each lane that was lost before was hung up too. Silence is taken for one
    /// only if another path has been found silent, and none was given up for another reason.
    pub fn expects_another_path(&self, last: Loss) -> bool {
        let mut earlier = self.missing.iter().map(|missing| missing.loss);
        match last {
            Loss::Stalled | Loss::PathDied | Loss::Reset => true,
            Loss::HungUp => earlier.any(|loss| loss != Loss::HungUp),
            Loss::Silent => self.missing.is_empty() || earlier.any(|loss| loss != Loss::Silent),
            Loss::Violation => false,
        }
    }

    /// Notes a lost lane, and whether data was stuck in it.
    pub fn lane_lost(&mut self, port: PortIx, path: &str, loss: Loss, had_data: bool) {
        self.lane_found(port, path);
        self.missing.push(Missing { port, path: path.into(), loss });
        self.failures += usize::from(had_data);
        self.delivered = 0;
    }

    pub fn lane_found(&mut self, port: PortIx, path: &str) {
        self.missing.retain(|missing| (missing.port, missing.path.as_str()) != (port, path));
    }

    pub fn misses_lane_of(&self, port: PortIx) -> bool {
        self.missing.iter().any(|missing| missing.port == port)
    }

    /// Notes acknowledged bytes, and whether nothing else is outstanding.
    pub fn delivered(&mut self, bytes: usize, drained: bool) {
        self.delivered = self.delivered.saturating_add(bytes);
        if drained || self.delivered >= PROOF_OF_DELIVERY {
            self.failures = 0;
        }
    }

    /// The pause before the next redial. Each is twice the last, so a rail that keeps failing is not taken back
    /// eagerly.
    pub fn next_pause(&mut self) -> Duration {
        self.pause = (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.pause
    }

    /// The pause before the next try of a better transport.
    pub fn next_upgrade_pause(&mut self) -> Duration {
        self.upgrade_pause = (2 * self.upgrade_pause).clamp(FIRST_PAUSE, LONGEST_UPGRADE_PAUSE);
        self.upgrade_pause
    }

    /// Whether to make that try, given the `frames` sent so far. After the first minute an idle connection makes none.
    pub fn wants_upgrade(&mut self, frames: u64) -> bool {
        let is_in_use = std::mem::replace(&mut self.frames_at_upgrade, frames) != frames;
        is_in_use || self.upgrade_pause < LONGEST_UPGRADE_PAUSE
    }
}

#[cfg(test)]
mod tests {
    use super::Loss::*;
    use super::*;

    #[test]
    fn only_a_connection_in_use_goes_on_trying_a_better_transport() {
        let mut failover = Failover::default();
        let mut tries_after_a_pause = |frames| {
            failover.next_upgrade_pause();
            failover.wants_upgrade(frames)
        };
        assert_eq!((0..20).filter(|_| tries_after_a_pause(3)).count(), 7);
        assert!(tries_after_a_pause(4) && !tries_after_a_pause(4));
    }

    #[test]
    fn the_last_lanes_loss_is_a_death_unless_an_earlier_loss_explains_it() {
        for (earlier, last, searches) in [
            (None, PathDied, true),
            (None, HungUp, false),
            (None, Silent, true),
            (Some(Reset), Reset, true),
            (Some(HungUp), HungUp, false),
            (Some(Stalled), HungUp, true),
            (Some(Silent), HungUp, true),
            (Some(Silent), Silent, false),
            (Some(Stalled), Silent, true),
            (Some(Stalled), Violation, false),
        ] {
            let mut failover = Failover::default();
            if let Some(loss) = earlier {
                failover.lane_lost(PortIx::new(0), "first", loss, false);
            }
            assert_eq!(failover.expects_another_path(last), searches, "{earlier:?}, {last:?}");
            failover.lane_found(PortIx::new(0), "first");
            assert!(!failover.expects_another_path(HungUp));
        }
    }
}
