//! The engine's clock, and its one table of deadlines.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::index::{PeerIx, PeerSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// Dial the rails that this peer's connection has lost.
    Redial(PeerIx),
    /// Dial the RDMA transports that this peer's connection has never had.
    Upgrade(PeerIx),
    /// Recall credit from idle senders, and give it to those that were refused.
    CreditSweep,
    /// Warn that sends to this peer have long waited for credit.
    CreditWait(PeerIx),
}

#[derive(Default)]
pub struct Timers {
    /// In a simulation, the time that stands in for the system's.
    simulated: Option<Instant>,
    by_deadline: BTreeSet<(Instant, Timer)>,
    deadlines: BTreeMap<Timer, Instant>,
    /// Peers that need a look at the next maintenance.
    watched: PeerSet,
}

impl Timers {
    pub fn now(&self) -> Instant {
        self.simulated.unwrap_or_else(Instant::now)
    }

    /// Stops the clock at `now`, until the next such call.
    pub fn simulate(&mut self, now: Instant) {
        self.simulated = Some(now);
    }

    pub fn is_running(&self, timer: Timer) -> bool {
        self.deadlines.contains_key(&timer)
    }

    /// Starts a timer, unless it is running.
    pub fn start(&mut self, timer: Timer, delay: Duration) {
        if !self.is_running(timer) {
            let deadline = self.now() + delay;
            self.deadlines.insert(timer, deadline);
            self.by_deadline.insert((deadline, timer));
        }
    }

    pub fn stop(&mut self, timer: Timer) {
        if let Some(deadline) = self.deadlines.remove(&timer) {
            self.by_deadline.remove(&(deadline, timer));
        }
    }

    /// Removes the earliest timer whose deadline has come.
    pub fn next_expired(&mut self, now: Instant) -> Option<Timer> {
        let &(_, timer) = self.by_deadline.first().filter(|(deadline, _)| *deadline <= now)?;
        self.stop(timer);
        Some(timer)
    }

    /// Has the next maintenance look at `peer`, once.
    pub fn watch(&mut self, peer: PeerIx) {
        self.watched.insert(peer);
    }

    pub fn take_watched(&mut self) -> Vec<PeerIx> {
        std::iter::from_fn(|| self.watched.pop()).collect()
    }

    /// How long the worker may sleep. `nap` is the sleep while a peer is watched.
    pub fn next_timeout(&self, now: Instant, nap: Duration) -> Duration {
        match self.by_deadline.first() {
            _ if !self.watched.is_empty() => nap,
            Some((deadline, _)) => deadline.saturating_duration_since(now),
            None => Duration::MAX,
        }
    }
}
