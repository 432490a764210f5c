//! Credit: the bound on what one peer's unmatched messages may occupy at the receiver.
//!
//! An eager message costs its length plus an overhead. The receiver gives credit back as messages are
//! received. A sender that runs out asks once; the answer raises its allowance from the worker's pool, or
//! is empty, and then the sender offers envelopes alone until credit comes back.

/// What every peer starts with.
const BASE_ALLOWANCE: usize = 128 << 10;
const COMFORTABLE: usize = 2 << 20;
const MAX_ALLOWANCE: usize = 8 << 20;
/// What all the peers of a worker share beyond their base.
pub const POOL: usize = 32 << 20;
/// Covers the receiver's record of a message.
const OVERHEAD: usize = 128;
/// A sender that was refused hears of this much, rather than waiting for a quarter of its allowance.
const RELIEF: usize = 32 << 10;

#[inline]
pub fn cost(len: usize) -> usize {
    len + OVERHEAD
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asking {
    No,
    Pending,
    Refused,
}

/// The sender's side.
pub struct Wallet {
    pub balance: usize,
    pub asking: Asking,
}

impl Default for Wallet {
    fn default() -> Self {
        Self { balance: BASE_ALLOWANCE, asking: Asking::No }
    }
}

impl Wallet {
    pub fn deposit(&mut self, bytes: usize, answer: bool) {
        self.balance = self.balance.saturating_add(bytes);
        if answer || self.asking == Asking::Refused {
            self.asking = if bytes == 0 { Asking::Refused } else { Asking::No };
        }
    }
}

/// The receiver's side.
pub struct Ledger {
    allowance: usize,
    /// What the sender may still spend.
    unspent: usize,
    /// Received and not yet given back.
    freed: usize,
    /// At this much freed, it is given back unasked.
    threshold: usize,
}

impl Default for Ledger {
    fn default() -> Self {
        Self { allowance: BASE_ALLOWANCE, unspent: BASE_ALLOWANCE, freed: 0, threshold: BASE_ALLOWANCE / 4 }
    }
}

impl Ledger {
    /// Charges an arriving message. Returns false if the sender had no such credit.
    #[inline]
    #[must_use]
    pub fn charge(&mut self, cost: usize) -> bool {
        self.unspent.checked_sub(cost).map(|left| self.unspent = left).is_some()
    }

    /// Charges and frees a message that is received on arrival, unless that fails or makes credit due.
    #[inline(always)]
    pub fn pass_through(&mut self, cost: usize) -> bool {
        let quiet = cost <= self.unspent && self.freed + cost < self.threshold;
        if quiet {
            self.unspent -= cost;
            self.freed += cost;
        }
        quiet
    }

    pub fn covers(&self, cost: usize) -> bool {
        cost <= self.unspent
    }

    /// Notes a received message. Returns the credit to give back, once there is enough.
    #[inline]
    #[must_use]
    pub fn free(&mut self, cost: usize, pool: &mut usize) -> Option<usize> {
        self.freed += cost;
        (self.freed >= self.threshold).then(|| self.renew(pool))
    }

    /// While the pool is well filled, a busy sender's allowance grows unasked, so that credit travels less often.
    #[cold]
    fn renew(&mut self, pool: &mut usize) -> usize {
        if self.allowance < COMFORTABLE && *pool > POOL / 2 {
            self.grow(self.allowance, pool);
        }
        self.give_back()
    }

    fn grow(&mut self, wanted: usize, pool: &mut usize) {
        let growth = wanted.min(MAX_ALLOWANCE - self.allowance).min(*pool);
        *pool -= growth;
        self.allowance += growth;
        self.freed += growth;
    }

    /// The credit with which to answer an ask.
    pub fn answer(&mut self, wanted: usize, pool: &mut usize) -> usize {
        self.grow(self.allowance.max(wanted), pool);
        let given = self.give_back();
        if given == 0 {
            self.threshold = RELIEF;
        }
        given
    }

    fn give_back(&mut self) -> usize {
        self.threshold = self.allowance / 4;
        self.unspent += self.freed;
        std::mem::take(&mut self.freed)
    }

    /// What the messages that have not been received cost.
    pub fn held(&self) -> usize {
        self.allowance.saturating_sub(self.unspent + self.freed)
    }

    /// What this peer took from the pool.
    pub fn borrowed(&self) -> usize {
        self.allowance - BASE_ALLOWANCE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn senders_that_are_never_received_stop_at_their_allowance_and_the_pool() {
        let mut pool = POOL;
        let held: Vec<usize> = (0..8)
            .map(|_| {
                let (mut wallet, mut ledger, mut held) = (Wallet::default(), Ledger::default(), 0);
                while wallet.asking != Asking::Refused {
                    while wallet.balance >= 1024 {
                        wallet.balance -= 1024;
                        held += 1024;
                        assert!(ledger.charge(1024));
                    }
                    wallet.deposit(ledger.answer(1024, &mut pool), true);
                }
                assert!(!ledger.charge(1024));
                wallet.deposit(ledger.free(RELIEF, &mut pool).unwrap(), false);
                assert_eq!((wallet.balance, wallet.asking), (RELIEF, Asking::No));
                held
            })
            .collect();
        assert_eq!((held[0], held[7]), (MAX_ALLOWANCE, BASE_ALLOWANCE));
        assert_eq!(held.iter().sum::<usize>(), POOL + 8 * BASE_ALLOWANCE);
    }
}
