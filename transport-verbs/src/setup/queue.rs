//! The first dials to many peers at once, as at the start of an all-to-all. Only so many are under way at a time, so
//! that their requests overflow no queue, and their timeouts do not run while they wait.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use weftline_core::{Address, WorkerId};

use super::Purpose;
use super::dial::Scope;
use crate::state::{ROUND, State};

/// The most dials that are under way and younger than a round. An older one waits for a peer that computes or is gone,
/// and must not hold up the others.
const MAX_YOUNG_DIALS: usize = 128;

#[derive(Default)]
pub struct DialQueue {
    /// A peer that is no longer in `addresses` is passed over.
    order: VecDeque<WorkerId>,
    addresses: HashMap<WorkerId, Address>,
    /// The dials that have started within the last round, oldest first.
    young: VecDeque<(WorkerId, Instant)>,
}

impl DialQueue {
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn holds(&self, peer: WorkerId) -> bool {
        self.addresses.contains_key(&peer)
    }

    pub fn remove(&mut self, peer: WorkerId) {
        self.addresses.remove(&peer);
    }
}

impl State {
    /// Dials a peer for the protocol: a direct one on every rail that has no lane, and any other for a datagram lane.
    pub fn connect(&mut self, peer: &Address, now: Instant) {
        let has_fallen_back =
            self.dialer.active(peer.id()).is_some_and(|dial| dial.target.purpose == Purpose::Datagrams);
        if !has_fallen_back && self.admit_direct(peer.id().bits()) {
            self.dial(peer, &[], (Purpose::Direct, Scope::AllRails), now);
        } else if self.dial_queue.addresses.insert(peer.id(), peer.clone()).is_none() {
            self.dial_queue.order.push_back(peer.id());
            if self.dial_queue.young.len() < MAX_YOUNG_DIALS {
                self.start_queued_dials(now);
            }
        }
    }

    pub fn start_queued_dials(&mut self, now: Instant) {
        self.dial_queue.young.retain(|&(peer, start)| now < start + ROUND && self.dialer.active(peer).is_some());
        while self.dial_queue.young.len() < MAX_YOUNG_DIALS
            && let Some(peer) = self.dial_queue.order.pop_front()
        {
            let address = self.dial_queue.addresses.remove(&peer);
            if let Some(address) = address.filter(|_| self.datagrams.open_to(peer.bits()).is_none()) {
                self.dial(&address, &[], (Purpose::Datagrams, Scope::AllRails), now);
                self.dial_queue.young.push_back((peer, now));
            }
            if self.dial_queue.is_empty() {
                self.dial_queue.order = VecDeque::new();
                self.dial_queue.addresses = HashMap::new();
            }
        }
    }
}
