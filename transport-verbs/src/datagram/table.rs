//! A port's datagram lanes, by slot, by tag and by peer, and those that need attention.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::time::Instant;

use foldhash::fast::FixedState;
use slab::Slab;
use weftline_core::datagram::Sequencer;
use weftline_core::transport::LaneId;
use weftline_core::{Address, Error};

use super::routes::RouteId;
use crate::port_address::PortAddress;
use crate::promotion::Demand;
use crate::setup::{ConnectParams, Name, Seal};

/// This bit sets the slots of datagram lanes apart from those of reliable connections.
const DATAGRAM_SLOT: usize = 1 << 31;

pub fn is_datagram_slot(slot: usize) -> bool {
    slot & DATAGRAM_SLOT != 0
}

/// What a lane needs until it is open.
pub struct Handshake {
    /// The peer's end.
    pub params: ConnectParams,
    pub seal: Seal,
    pub path: String,
}

pub enum Stage {
    /// We have replied to a request, and its sender has proven nothing fresh yet.
    Replied(Box<Handshake>),
    /// We dialled, and have sent our introduction.
    Introduced(Box<Handshake>),
    /// It holds the peer's proven address.
    Open(Address),
    /// What had arrived is still delivered. The cause is taken when it is reported.
    Ended(Option<Error>),
}

/// A worker may have 100,000 of these, so a quiet one holds no memory but its own.
pub struct DatagramLane {
    pub sequencer: Sequencer,
    pub stage: Stage,
    /// Set while the protocol wants its events.
    pub id: Option<LaneId>,
    pub peer: Name,
    /// Starts each of its datagrams. Only its two ends can work it out, and no other lane has it.
    pub tag: u64,
    /// Its rail's position in the worker.
    pub rail: usize,
    pub route: RouteId,
    pub remote: PortAddress,
    /// The smaller of the two ports' MTUs, in bytes.
    pub mtu: u16,
    /// Whether anything has arrived since `liveness` last looked.
    pub heard: bool,
    /// Whether `liveness` watches it, or has it in its queue.
    pub is_watched: bool,
    /// Whether a frame that is not acknowledged may hold a send that counts as finished: one from `try_send`, or one
    /// that a lost connection had taken.
    pub holds_finished_send: bool,
    pub demand: Demand,
    pub is_listed: bool,
    /// The time of its entry in `DatagramLanes::timers`. Its other entries there are stale.
    pub timer: Option<Instant>,
}

impl DatagramLane {
    pub fn address(&self) -> Option<&Address> {
        if let Stage::Open(address) = &self.stage { Some(address) } else { None }
    }

    pub fn may_send(&self) -> bool {
        matches!(self.stage, Stage::Introduced(_) | Stage::Open(_))
    }

    /// Whether the lane can be closed with no finished send lost.
    ///
    /// A peer that computes acknowledges nothing, so its last frames, such as a goodbye, are not waited for beyond a few
    /// repeats. If all of those were lost, the peer takes the close for a failure.
    pub fn is_settled(&self) -> bool {
        let may_be_left = self.sequencer.is_unanswered() && self.sequencer.has_sent_all() && !self.holds_finished_send;
        self.address().is_none() || self.sequencer.is_idle() || may_be_left
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }
}

#[derive(Default)]
pub struct DatagramLanes {
    /// A lane that has ended keeps its slot until the protocol closes it.
    slots: Slab<DatagramLane>,
    /// The lanes that have not ended.
    by_tag: HashMap<u64, u32, FixedState>,
    /// Each peer's lane that is open, or has been until the protocol closes it.
    by_peer: HashMap<Name, u32, FixedState>,
    /// The lanes at `Stage::Replied`, by their requests' names and tokens, with the time of each reply.
    pub(super) replies: HashMap<(Name, u64), (usize, Instant)>,
    /// Those with something to send or to report at the next poll.
    listed: Vec<usize>,
    timers: BinaryHeap<Reverse<(Instant, usize)>>,
}

impl DatagramLanes {
    pub(super) fn add(&mut self, lane: DatagramLane) -> usize {
        let slot = self.slots.vacant_key() | DATAGRAM_SLOT;
        self.by_tag.insert(lane.tag, slot as u32);
        self.slots.insert(lane);
        slot
    }

    /// Makes a lane its peer's, and gives the slot of the one that was.
    pub(super) fn assign(&mut self, slot: usize, peer: Name) -> Option<usize> {
        self.by_peer.insert(peer, slot as u32).map(|earlier| earlier as usize)
    }

    /// Ends a lane, so that no further datagram finds it. Returns false if it had ended already.
    pub(super) fn end(&mut self, slot: usize, cause: Error) -> bool {
        let Some(lane) = self.slots.get_mut(slot ^ DATAGRAM_SLOT).filter(|lane| !lane.has_ended()) else {
            return false;
        };
        if let Stage::Replied(handshake) = std::mem::replace(&mut lane.stage, Stage::Ended(Some(cause))) {
            self.replies.remove(&(lane.peer, handshake.params.token));
        }
        self.by_tag.remove(&lane.tag);
        true
    }

    /// Frees the slot of a lane that has ended.
    pub(super) fn remove(&mut self, slot: usize) -> Option<DatagramLane> {
        let lane = self.slots.try_remove(slot ^ DATAGRAM_SLOT)?;
        if self.of(lane.peer) == Some(slot) {
            self.by_peer.remove(&lane.peer);
        }
        Some(lane)
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn get(&self, slot: usize) -> Option<&DatagramLane> {
        self.slots.get(slot ^ DATAGRAM_SLOT)
    }

    pub fn get_mut(&mut self, slot: usize) -> Option<&mut DatagramLane> {
        self.slots.get_mut(slot ^ DATAGRAM_SLOT)
    }

    pub fn with_tag(&self, tag: u64) -> Option<usize> {
        self.by_tag.get(&tag).map(|&slot| slot as usize)
    }

    fn of(&self, peer: Name) -> Option<usize> {
        self.by_peer.get(&peer).map(|&slot| slot as usize)
    }

    /// The peer's lane that the protocol knows, even if that has ended.
    pub fn known_to(&mut self, peer: Name) -> Option<&mut DatagramLane> {
        self.get_mut(self.of(peer)?)
    }

    pub fn open_to(&self, peer: Name) -> Option<(usize, &DatagramLane)> {
        let slot = self.of(peer)?;
        Some((slot, self.get(slot).filter(|lane| lane.address().is_some())?))
    }

    /// The slots of the lanes that have not ended and are `wanted`.
    pub fn select(&self, wanted: impl Fn(&DatagramLane) -> bool) -> Vec<usize> {
        let chosen = self.slots.iter().filter(|(_, lane)| !lane.has_ended() && wanted(lane));
        chosen.map(|(index, _)| index | DATAGRAM_SLOT).collect()
    }

    /// The slots from `cursor` on, which may be vacant: at most `count`, and none twice. It moves the cursor past each.
    pub(super) fn walk<'a>(&self, cursor: &'a mut usize, count: usize) -> impl Iterator<Item = usize> + use<'a> {
        let capacity = self.slots.capacity();
        (0..count.min(capacity)).map(move |_| {
            *cursor = (*cursor + 1) % capacity;
            *cursor | DATAGRAM_SLOT
        })
    }

    /// Has the next poll look at the lane.
    pub(super) fn list(&mut self, slot: usize) {
        if self.get_mut(slot).is_some_and(|lane| !std::mem::replace(&mut lane.is_listed, true)) {
            self.listed.push(slot);
        }
    }

    #[inline(always)]
    pub fn listed_count(&self) -> usize {
        self.listed.len()
    }

    pub(super) fn listed(&self) -> Vec<usize> {
        self.listed.clone()
    }

    pub(super) fn take_listed(&mut self) -> Vec<usize> {
        let listed = std::mem::take(&mut self.listed);
        for &slot in &listed {
            if let Some(lane) = self.get_mut(slot) {
                lane.is_listed = false;
            }
        }
        listed
    }

    /// Makes sure that [`next_expired`](Self::next_expired) names the lane once its sequencer has timed out.
    pub(super) fn set_timer(&mut self, slot: usize) {
        let Some(lane) = self.get_mut(slot) else { return };
        if let Some(timeout) = lane.sequencer.timeout().filter(|&timeout| lane.timer.is_none_or(|set| timeout < set)) {
            lane.timer = Some(timeout);
            self.timers.push(Reverse((timeout, slot)));
        }
    }

    pub(super) fn next_expired(&mut self, now: Instant) -> Option<usize> {
        while let Some(Reverse((time, slot))) = self.timers.peek().copied().filter(|timer| timer.0.0 <= now) {
            self.timers.pop();
            let is_current = |lane: &&mut DatagramLane| lane.timer == Some(time) && !lane.has_ended();
            let Some(lane) = self.get_mut(slot).filter(is_current) else { continue };
            lane.timer = None;
            if lane.sequencer.timeout().is_some_and(|timeout| timeout <= now) {
                return Some(slot);
            }
            self.set_timer(slot);
        }
        None
    }

    pub fn next_timeout(&self) -> Option<Instant> {
        self.timers.peek().map(|timer| timer.0.0)
    }
}
