//! Flow control: the bound on what peers' unreceived messages may occupy at a worker. No I/O and no clock.
//!
//! An eager message costs its length plus an overhead, and its sender must have that much credit. The receiver has
//! *committed* to a peer the credit that the peer has not spent, and the cost of every message that it holds for it,
//! from this connection or an earlier one. What it has committed to a peer beyond the peer's [`FLOOR`] comes out of the
//! worker's one [`Budget`].
//!
//! A sender that runs out requests more. If the budget has none, the sender goes on with RTS frames, which need no
//! credit, until it is granted some. Unspent credit is held to a *window* that shrinks as the budget empties, and is
//! recalled from senders that do not use it.

use std::collections::BTreeSet;

use weftline_core::transport::MAX_FRAME;

use crate::index::PeerIx;

/// What each peer may use whatever the budget holds, and the credit that a connection starts with.
pub const FLOOR: usize = 128 << 10;
/// A busy sender's window grows to this unasked, so that credit travels less often.
const COMFORTABLE_WINDOW: usize = 2 << 20;
const MAX_WINDOW: usize = 8 << 20;
/// Covers the receiver's record of a message.
const OVERHEAD: usize = 128;
/// A sender that was refused is granted credit as soon as this much of its messages has been received.
const RELIEF: usize = 32 << 10;
/// While the budget is overdrawn, a peer gets no new connection if earlier ones have left more than this unreceived.
pub const MAX_LEFT_BEHIND: usize = 1 << 20;

#[inline(always)]
pub fn cost(len: usize) -> usize {
    len + OVERHEAD
}

/// Where a sender stands with its request for more credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    NotRequested,
    Requested,
    Refused,
}

/// The sender's side.
pub struct SendCredit {
    balance: usize,
    shortage: Shortage,
}

impl Default for SendCredit {
    fn default() -> Self {
        Self { balance: FLOOR, shortage: Shortage::NotRequested }
    }
}

impl SendCredit {
    #[inline(always)]
    pub fn covers(&self, cost: usize) -> bool {
        cost <= self.balance
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: usize) {
        self.balance -= cost;
    }

    #[inline]
    pub fn shortage(&self) -> Shortage {
        self.shortage
    }

    pub fn note_request(&mut self) {
        self.shortage = Shortage::Requested;
    }

    /// Takes a grant. An empty answer to a request is a refusal.
    pub fn deposit(&mut self, bytes: usize, is_answer: bool) {
        self.balance = self.balance.saturating_add(bytes);
        if is_answer || self.shortage == Shortage::Refused {
            self.shortage = if bytes == 0 { Shortage::Refused } else { Shortage::NotRequested };
        }
    }

    /// Gives up the credit beyond the floor, and returns how much that was.
    pub fn surrender(&mut self) -> usize {
        let surplus = self.balance.saturating_sub(FLOOR);
        self.balance -= surplus;
        surplus
    }
}

/// What a worker may commit to all its peers together, beyond their floors.
pub struct Budget {
    limit: usize,
    /// It passes the limit only through envelopes, and through the floors of peers that connect again.
    used: usize,
    /// Peers that may have more than their floor of credit, and have not been asked to return it.
    borrowers: BTreeSet<PeerIx>,
    /// Peers that were refused credit, and have had none since.
    refused: BTreeSet<PeerIx>,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, borrowers: BTreeSet::new(), refused: BTreeSet::new() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    fn available(&self) -> usize {
        self.limit.saturating_sub(self.used)
    }

    fn is_tight(&self) -> bool {
        self.available() <= self.limit / 2
    }

    /// The peers to check for credit that they do not use. There are none while the budget is well filled.
    pub fn recall_candidates(&self) -> impl Iterator<Item = PeerIx> {
        self.borrowers.iter().copied().take_while(|_| self.is_tight())
    }

    /// A peer that was refused, if the budget now has something for it.
    pub fn next_to_relieve(&self) -> Option<PeerIx> {
        self.refused.first().copied().filter(|_| self.available() >= FLOOR)
    }

    pub fn needs_sweep(&self) -> bool {
        self.recall_candidates().next().is_some() || self.next_to_relieve().is_some()
    }
}

/// The receiver's account of one peer. It outlasts connections, as their messages do.
pub struct ReceiveCredit {
    peer: PeerIx,
    /// What the sender may still spend.
    unspent: usize,
    /// The cost of messages that were received since the last settlement.
    freed: usize,
    /// At this much freed, a settlement is due.
    threshold: usize,
    /// The unspent credit that a settlement aims at. It is 0 while there is no connection.
    window: usize,
    /// `unspent`, `freed`, and the cost of the messages that are held.
    committed: usize,
    /// `unspent` at the last sweep, unless credit has been granted since.
    at_last_sweep: Option<usize>,
}

impl ReceiveCredit {
    pub fn new(peer: PeerIx) -> Self {
        Self { peer, unspent: 0, freed: 0, threshold: 0, window: 0, committed: 0, at_last_sweep: None }
    }

    /// The cost of the peer's messages that have not been received.
    pub fn held(&self) -> usize {
        self.committed - self.unspent - self.freed
    }

    /// Whether the peer may have a new connection, whose floor of credit would add to what it has left behind.
    pub fn admits_connection(&self, budget: &Budget) -> bool {
        self.held() <= MAX_LEFT_BEHIND || budget.used <= budget.limit
    }

    pub fn open(&mut self, budget: &mut Budget) {
        self.commit(self.committed + FLOOR, budget);
        self.unspent = FLOOR;
        self.set_window(FLOOR);
    }

    /// Takes back the credit of a connection that has ended. Its messages go on counting until they are received.
    pub fn close(&mut self, budget: &mut Budget) {
        self.commit(self.held(), budget);
        *self = Self { committed: self.committed, ..Self::new(self.peer) };
        budget.borrowers.remove(&self.peer);
        budget.refused.remove(&self.peer);
    }

    /// Notes that the peer's messages were dropped, after its connection was closed.
    pub fn forget(&mut self, budget: &mut Budget) {
        self.commit(0, budget);
    }

    fn commit(&mut self, committed: usize, budget: &mut Budget) {
        budget.used = budget.used - self.committed.saturating_sub(FLOOR) + committed.saturating_sub(FLOOR);
        self.committed = committed;
    }

    fn set_window(&mut self, window: usize) {
        self.window = window;
        self.threshold = window / 4;
    }

    pub fn covers(&self, cost: usize) -> bool {
        cost <= self.unspent
    }

    /// Charges an arriving message. Returns false if the sender had no such credit.
    #[inline(always)]
    #[must_use]
    pub fn charge(&mut self, cost: usize) -> bool {
        let Some(left) = self.unspent.checked_sub(cost) else { return false };
        self.unspent = left;
        true
    }

    /// The most that `charge` takes.
    #[inline(always)]
    pub fn unspent(&self) -> usize {
        self.unspent
    }

    /// Counts something that is held for the peer and that no credit has paid for, such as an RTS.
    pub fn hold(&mut self, cost: usize, budget: &mut Budget) {
        self.commit(self.committed + cost, budget);
    }

    /// Undoes `hold`.
    pub fn let_go(&mut self, cost: usize, budget: &mut Budget) {
        self.commit(self.committed - cost, budget);
    }

    /// Notes a received message. Returns whether it is time to `settle`.
    #[inline(always)]
    #[must_use]
    pub fn free(&mut self, cost: usize) -> bool {
        self.freed += cost;
        self.freed >= self.threshold
    }

    fn return_freed(&mut self, budget: &mut Budget) -> usize {
        let freed = std::mem::take(&mut self.freed);
        self.commit(self.committed - freed, budget);
        freed
    }

    /// The largest window that leaves the other peers most of what the budget has.
    fn fair_window(&self, budget: &Budget) -> usize {
        ((budget.available() + self.unspent.saturating_sub(FLOOR)) / 4).clamp(FLOOR, MAX_WINDOW)
    }

    /// Grants as much of `wanted` as the floor and the budget allow.
    fn grant(&mut self, wanted: usize, budget: &mut Budget) -> usize {
        let granted = wanted.min(FLOOR.saturating_sub(self.committed) + budget.available());
        self.commit(self.committed + granted, budget);
        self.unspent += granted;
        if granted > 0 {
            self.at_last_sweep = None;
            budget.refused.remove(&self.peer);
        } else if budget.refused.contains(&self.peer) {
            self.threshold = RELIEF;
        }
        if self.window.max(self.unspent) > FLOOR {
            budget.borrowers.insert(self.peer);
        }
        granted
    }

    /// Gives what was freed back to the budget, and returns the credit to send to the peer.
    pub fn settle(&mut self, budget: &mut Budget) -> usize {
        let (freed, before) = (self.return_freed(budget), self.window);
        if before == 0 {
            return 0;
        }
        let grows = before < COMFORTABLE_WINDOW && !budget.is_tight();
        self.set_window(self.fair_window(budget).min(if grows { 2 * before } else { before }));
        let growth = self.window.saturating_sub(before);
        self.grant((freed + growth).min(self.window.saturating_sub(self.unspent)), budget)
    }

    /// The credit with which to answer a request for a message that costs `wanted`. Nothing is a refusal.
    pub fn answer(&mut self, wanted: usize, budget: &mut Budget) -> usize {
        self.return_freed(budget);
        self.set_window(self.fair_window(budget).min(2 * self.window));
        let most = (MAX_WINDOW + MAX_FRAME).saturating_sub(self.unspent);
        let granted = self.grant(self.window.max(wanted).min(most), budget);
        if granted == 0 {
            // The receiver is not keeping up, so a large window would gain nothing.
            self.window = FLOOR;
            self.threshold = RELIEF;
            budget.refused.insert(self.peer);
        }
        granted
    }

    /// The credit for a peer that was refused, now that the budget has some.
    pub fn relieve(&mut self, budget: &mut Budget) -> usize {
        self.grant(FLOOR, budget)
    }

    /// Returns whether to recall the peer's credit, which is so if it has used next to none since the last sweep.
    pub fn sweep(&mut self, budget: &mut Budget) -> bool {
        let is_idle = self.at_last_sweep.replace(self.unspent).is_some_and(|before| before < self.unspent + FLOOR / 2);
        if is_idle {
            self.return_freed(budget);
            self.set_window(FLOOR);
            budget.borrowers.remove(&self.peer);
        }
        is_idle && self.unspent > FLOOR
    }

    /// Takes credit that the peer has returned. Returns false if the peer had no such credit.
    #[must_use]
    pub fn take_back(&mut self, bytes: usize, budget: &mut Budget) -> bool {
        let had_it = self.charge(bytes);
        if had_it {
            self.let_go(bytes, budget);
        }
        had_it
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const BUDGET: usize = 32 << 20;
    const MESSAGE: usize = 1024;

    /// Both ends of one peer's credit, with no delay between them.
    struct Pair {
        sender: SendCredit,
        receiver: ReceiveCredit,
        held: usize,
    }

    impl Pair {
        fn open(peer: usize, budget: &mut Budget) -> Self {
            let mut receiver = ReceiveCredit::new(PeerIx::new(peer));
            receiver.open(budget);
            Self { sender: SendCredit::default(), receiver, held: 0 }
        }

        /// Sends at most `count` messages, and stops at a refusal.
        fn send(&mut self, count: usize, budget: &mut Budget) {
            for _ in 0..count {
                while !self.sender.covers(MESSAGE) {
                    if self.sender.shortage() == Shortage::Refused {
                        return;
                    }
                    self.sender.deposit(self.receiver.answer(MESSAGE, budget), true);
                }
                self.sender.spend(MESSAGE);
                assert!(self.receiver.charge(MESSAGE));
                self.held += MESSAGE;
            }
        }

        fn receive(&mut self, count: usize, budget: &mut Budget) {
            for _ in 0..count.min(self.held / MESSAGE) {
                self.held -= MESSAGE;
                if self.receiver.free(MESSAGE) {
                    self.sender.deposit(self.receiver.settle(budget), false);
                }
            }
        }

        fn sweep(&mut self, budget: &mut Budget) {
            if self.receiver.sweep(budget) {
                assert!(self.receiver.take_back(self.sender.surrender(), budget));
            }
        }
    }

    #[test]
    fn a_lone_sender_may_use_the_whole_budget_and_the_next_keeps_its_floor() {
        let budget = &mut Budget::new(BUDGET);
        let [mut first, mut second] = [0, 1].map(|peer| Pair::open(peer, budget));
        first.send(usize::MAX, budget);
        second.send(usize::MAX, budget);
        assert_eq!((first.held, second.held), (BUDGET + FLOOR, FLOOR));

        assert_eq!(budget.next_to_relieve(), None);
        first.receive(usize::MAX, budget);
        assert_eq!(budget.next_to_relieve(), Some(PeerIx::new(1)));
        second.sender.deposit(second.receiver.relieve(budget), false);
        assert!(second.sender.covers(FLOOR) && second.sender.shortage() == Shortage::NotRequested);
    }

    #[test]
    fn a_departed_senders_messages_count_until_they_are_received() {
        let budget = &mut Budget::new(BUDGET);
        let mut pair = Pair::open(0, budget);
        pair.send(usize::MAX, budget);
        pair.receiver.close(budget);
        assert_eq!(budget.available(), 0);
        assert!(pair.receiver.admits_connection(budget));
        pair.receiver.hold(1, budget);
        assert!(!pair.receiver.admits_connection(budget));
        pair.receiver.let_go(1, budget);
        pair.receive(usize::MAX, budget);
        assert_eq!(budget.available(), BUDGET);
    }

    #[test]
    fn credit_is_recalled_from_a_sender_that_is_idle_for_a_whole_sweep() {
        let budget = &mut Budget::new(BUDGET);
        let mut pair = Pair::open(0, budget);
        pair.send(5000, budget);
        pair.receive(5000, budget);
        pair.sweep(budget);
        pair.send(100, budget);
        pair.sweep(budget);
        assert!(budget.available() < BUDGET - COMFORTABLE_WINDOW);
        pair.sweep(budget);
        assert_eq!(budget.available(), BUDGET - pair.held);
    }

    proptest! {
        #[test]
        fn the_budget_bounds_what_is_held_and_all_of_it_comes_back(
            limit in prop::sample::select(vec![0, 100_000, 1 << 20, BUDGET]),
            steps in prop::collection::vec((0..4usize, 0..3u8, 0..20_000usize), 0..24),
        ) {
            let budget = &mut Budget::new(limit);
            let mut pairs = [0, 1, 2, 3].map(|peer| Pair::open(peer, budget));
            for (peer, step, count) in steps {
                match step {
                    0 => pairs[peer].send(count, budget),
                    1 => pairs[peer].receive(count, budget),
                    _ => pairs[peer].sweep(budget),
                }
                prop_assert_eq!(pairs[peer].receiver.held(), pairs[peer].held);
                let promised: usize = pairs.iter().map(|pair| pair.held + pair.sender.balance).sum();
                prop_assert!(promised <= limit + pairs.len() * FLOOR);
            }
            for pair in &mut pairs {
                pair.receiver.close(budget);
                pair.receive(usize::MAX, budget);
            }
            prop_assert_eq!(budget.used, 0);
        }
    }
}
