//! Freeing what the worker holds for peers that have gone.
//!
//! A peer is forgotten once no entry of the address vector names it, its connection has ended, and its messages have
//! been received. Removing an entry closes no connection, since the peer may still be sending on it.

use std::collections::{HashMap, VecDeque};

use weftline::{EndpointState, Pattern, PeerId, Worker};

/// How many peers one sweep looks at beyond the new ones, so that a long list costs no poll much.
const RECHECKS: usize = 16;

#[derive(Default)]
pub struct Departures {
    /// How many entries of the address vector name each peer.
    entries: HashMap<PeerId, usize>,
    /// The peers that may be ready to forget, and how many have joined them since the last sweep.
    candidates: VecDeque<PeerId>,
    new: usize,
}

impl Departures {
    pub fn add_entry(&mut self, peer: PeerId) {
        *self.entries.entry(peer).or_insert(0) += 1;
    }

    pub fn remove_entry(&mut self, peer: PeerId) {
        let left = self.entries.remove(&peer).unwrap_or(1) - 1;
        if left > 0 {
            self.entries.insert(peer, left);
        }
        self.consider(peer);
    }

    /// Notes that the peer's connection has ended, or that it has lost an entry.
    pub fn consider(&mut self, peer: PeerId) {
        self.candidates.push_front(peer);
        self.new += 1;
    }

    /// Forgets the candidates that are ready. `is_claimed` says whether the caller has claimed a message of a peer's.
    pub fn sweep(&mut self, worker: &mut Worker, is_claimed: impl Fn(PeerId) -> bool) {
        for _ in 0..self.candidates.len().min(std::mem::take(&mut self.new) + RECHECKS) {
            let Some(peer) = self.candidates.pop_front().filter(|peer| !self.entries.contains_key(peer)) else {
                continue;
            };
            let is_needed = match worker.endpoint(peer).map(|endpoint| endpoint.state()) {
                Ok(EndpointState::Idle) => false,
                Ok(EndpointState::Ended(_)) => has_messages(worker, peer) || is_claimed(peer),
                // The end of its connection makes it a candidate again.
                _ => continue,
            };
            if is_needed {
                self.candidates.push_back(peer);
            } else if let Ok(endpoint) = worker.endpoint(peer) {
                endpoint.forget();
            }
        }
    }
}

fn has_messages(worker: &mut Worker, peer: PeerId) -> bool {
    let spaces = [Pattern::any_tag(), Pattern::plain()];
    spaces.into_iter().any(|space| matches!(worker.probe_arrived(space.source(peer)), Ok(Some(_))))
}
