//! The table of peers: adding one, finding it by its id, and forgetting it.
//!
//! A forgotten peer's place is used again, under another id, once no transport holds a buffer of its operations.

use std::collections::{HashMap, VecDeque};

use weftline_core::{Address, Error, ErrorKind, Result, WorkerId};

use super::peer::Peer;
use super::{Action, Engine, Phase};
use crate::message::sender_of;
use crate::{Pattern, PeerId};

/// How many forgotten peers leave their last epoch behind, so that their old connection cannot start over.
const MAX_FORGOTTEN: usize = 1024;

#[derive(Default)]
pub struct Roster {
    pub by_id: HashMap<WorkerId, u32>,
    /// The places of forgotten peers, oldest first.
    vacant: VecDeque<u32>,
    forgotten: VecDeque<(WorkerId, u64)>,
    epochs: u64,
}

impl Roster {
    pub fn next_epoch(&mut self) -> u64 {
        self.epochs += 1;
        self.epochs
    }
}

impl Engine {
    pub fn add_peer(&mut self, address: &Address) -> PeerId {
        let index = self.find_or_add(address);
        self.peers[index as usize].is_known = true;
        self.peers[index as usize].id
    }

    /// The index of a peer whose lane has opened, unless it would be one too many.
    pub(super) fn admit_caller(&mut self, address: &Address) -> Option<u32> {
        let known = &self.roster.by_id;
        (known.len() < self.context.0.max_peers || known.contains_key(&address.id())).then(|| self.find_or_add(address))
    }

    fn find_or_add(&mut self, address: &Address) -> u32 {
        if let Some(&index) = self.roster.by_id.get(&address.id()) {
            return index;
        }
        let mut peer = match self.vacancy() {
            Some(index) => Peer::new(self.peers[index as usize].id.successor(), address.clone()),
            None => {
                let check = (self.address.id().bits() >> 32 ^ address.id().bits()) as u32;
                Peer::new(PeerId { index: self.peers.len() as u32, check }, address.clone())
            }
        };
        let earlier = self.roster.forgotten.iter().rev().find(|forgotten| forgotten.0 == address.id());
        (peer.ended_epoch, peer.epoch) = (earlier.map_or(0, |forgotten| forgotten.1), self.roster.next_epoch());
        let index = peer.id.index;
        self.roster.by_id.insert(address.id(), index);
        match self.peers.get_mut(index as usize) {
            Some(place) => *place = peer,
            None => self.peers.push(peer),
        }
        index
    }

    /// The place of a forgotten peer that nothing names any more.
    fn vacancy(&mut self) -> Option<u32> {
        let is_free = |&index: &u32| {
            let peer = &self.peers[index as usize];
            peer.sending + peer.receiving == 0 && !peer.dirty && !peer.watched && !peer.departing
        };
        let place = self.roster.vacant.iter().position(is_free)?;
        self.roster.vacant.remove(place)
    }

    /// The index of `id`, if it is one of this worker's peers.
    #[inline]
    pub fn resolve(&self, id: PeerId) -> Result<u32> {
        match self.peers.get(id.index as usize) {
            Some(peer) if peer.id == id => Ok(id.index),
            _ => Err(Error::new(ErrorKind::Argument, "the peer was forgotten, or its id belongs to another worker")),
        }
    }

    /// Ends the connection and every operation that names the peer, and drops its unreceived messages.
    pub fn forget(&mut self, index: u32) {
        let peer = &mut self.peers[index as usize];
        let (id, worker) = (peer.id, peer.address.id());
        let error = Error::new(ErrorKind::Closed, format!("{peer} was forgotten"));
        std::mem::take(&mut peer.applicants).into_iter().for_each(|lane| self.give_up_lane(lane));
        if !matches!(self.peers[index as usize].phase, Phase::Idle | Phase::Ended) {
            self.abort_peer(index, error.clone());
        }
        for op in self.ops.indices() {
            if self.ops[op].peer == index {
                self.give_up(op, error.clone());
            }
        }
        for pattern in [Pattern::any_tag(), Pattern::plain().mask(0)] {
            while let Some((_, arrival)) = self.unexpected.take(&pattern.source(id).filter()) {
                self.pool.release(arrival.payload);
            }
        }
        self.events.retain(|event| event.peer() != id);
        self.claimed.retain(|_, (key, _)| sender_of(*key) != index);
        let peer = &mut self.peers[index as usize];
        (peer.id, peer.phase, peer.error, peer.unreported) = (id.successor(), Phase::Ended, Some(error), None);
        (peer.departing, peer.lost_paths) = (true, Vec::new());
        if peer.ended_epoch != 0 {
            let excess = (self.roster.forgotten.len() + 1).saturating_sub(MAX_FORGOTTEN);
            self.roster.forgotten.drain(..excess);
            self.roster.forgotten.push_back((worker, peer.ended_epoch));
        }
        self.roster.by_id.remove(&worker);
        self.roster.vacant.push_back(index);
        self.actions.push_back(Action::Forget { peer: index });
    }
}
