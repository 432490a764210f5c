//! A port's reliable connections, by slot and by peer, and those that need attention.

use std::collections::HashMap;

use slab::Slab;

use crate::lane::Lane;
use crate::setup::Name;

#[derive(Default)]
pub struct Lanes {
    /// A reaped lane keeps its slot until the protocol closes it.
    slots: Slab<Option<Lane>>,
    /// Each peer's, in the order of the worker's rails.
    by_peer: HashMap<Name, Vec<usize>, foldhash::fast::FixedState>,
    /// Those with something to post or to report at the next poll.
    listed: Vec<usize>,
}

impl Lanes {
    pub fn add(&mut self, lane: Lane) -> usize {
        let (peer, rail) = (lane.peer, lane.rail);
        let place = self.to(peer).take_while(|(_, other)| other.rail <= rail).count();
        let slot = self.slots.insert(Some(lane));
        self.by_peer.entry(peer).or_default().insert(place, slot);
        slot
    }

    /// Takes a lane out, and keeps its slot.
    pub fn take(&mut self, slot: usize) -> Option<Lane> {
        let lane = self.slots[slot].take()?;
        self.listed.retain(|&other| other != slot);
        let siblings = self.by_peer.entry(lane.peer).or_default();
        siblings.retain(|&other| other != slot);
        if siblings.is_empty() {
            self.by_peer.remove(&lane.peer);
        }
        Some(lane)
    }

    /// Frees the slot of a lane that has been taken out.
    pub fn free(&mut self, slot: usize) {
        self.slots.remove(slot);
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&Lane> {
        self.slots.get(slot)?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, slot: usize) -> Option<&mut Lane> {
        self.slots.get_mut(slot)?.as_mut()
    }

    /// The slots of the lanes that are `wanted`.
    pub fn select(&self, wanted: impl Fn(&Lane) -> bool) -> Vec<usize> {
        self.slots.iter().filter(|(_, lane)| lane.as_ref().is_some_and(&wanted)).map(|(slot, _)| slot).collect()
    }

    pub fn to(&self, peer: Name) -> impl Iterator<Item = (usize, &Lane)> {
        self.by_peer.get(&peer).into_iter().flatten().filter_map(|&slot| Some((slot, self.get(slot)?)))
    }

    pub fn open_to(&self, peer: Name) -> impl Iterator<Item = (usize, &Lane)> {
        self.to(peer).filter(|(_, lane)| lane.is_open())
    }

    /// The slot of one open lane for each direct peer that has any.
    pub fn one_for_each_direct_peer(&self) -> Vec<usize> {
        self.by_peer.keys().filter_map(|&peer| Some(self.open_to(peer).find(|(_, lane)| lane.is_direct)?.0)).collect()
    }

    /// Calls `visit` with each open lane to the peer. It returns whether to list the lane.
    pub fn visit_open(&mut self, peer: Name, mut visit: impl FnMut(usize, &mut Lane) -> bool) {
        for &slot in self.by_peer.get(&peer).into_iter().flatten() {
            if let Some(lane) = self.slots[slot].as_mut().filter(|lane| lane.is_open())
                && visit(slot, lane)
                && !std::mem::replace(&mut lane.listed, true)
            {
                self.listed.push(slot);
            }
        }
    }

    /// Has the next poll look at the lane.
    #[inline]
    pub fn list(&mut self, slot: usize) {
        if let Some(lane) = &mut self.slots[slot]
            && !std::mem::replace(&mut lane.listed, true)
        {
            self.listed.push(slot);
        }
    }

    #[inline(always)]
    pub fn listed_count(&self) -> usize {
        self.listed.len()
    }

    pub fn listed(&self) -> impl Iterator<Item = &Lane> {
        self.listed.iter().filter_map(|&slot| self.get(slot))
    }

    /// Calls `attend` with each listed lane. It returns whether the lane stays listed.
    #[inline]
    pub fn attend_listed(&mut self, mut attend: impl FnMut(&mut Lane) -> bool) {
        self.listed.retain(|&slot| {
            let Some(lane) = &mut self.slots[slot] else { return false };
            lane.listed = attend(lane);
            lane.listed
        });
    }
}
