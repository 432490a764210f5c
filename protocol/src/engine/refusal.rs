//! Turning a caller away so that it learns why.
//!
//! Closing a lane may lose what it has not delivered. So a refused lane belongs to no peer and is not listened to,
//! but stays open until the refusal has arrived.

use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind, WorkerId};

use super::inbound::Partial;
use super::ops::NO_PEER;
use super::{Action, Engine, Phase, Ports};
use crate::wire::{Bound, Frame};

/// How long a refusal may take to arrive.
const GRACE: Duration = Duration::from_secs(2);
/// Refused lanes that may be open at once. Beyond that the oldest are closed.
const MAX_REFUSALS: usize = 256;

/// A refused lane, and when to close it at the latest.
pub struct Refusal {
    lane: usize,
    deadline: Instant,
}

impl Engine {
    /// Closes a lane that is in no list, after a word on why.
    pub(super) fn turn_away(&mut self, at: usize, bound: Bound, limit: usize) {
        let lane = &mut self.lanes[at];
        (lane.peer, lane.applicant, lane.partial) = (NO_PEER, NO_PEER, Partial::default());
        lane.greeting = Some(Frame::Refused { bound, limit: limit as u64 });
        self.refusals.push(Refusal { lane: at, deadline: self.now() + GRACE });
        self.actions.push_back(Action::Refuse);
    }

    pub fn is_refusing(&self) -> bool {
        !self.refusals.is_empty()
    }

    /// Sends the refusals that have room, and closes the lanes whose refusal has arrived or is overdue.
    pub(super) fn send_refusals(&mut self, ports: &mut Ports, now: Instant) {
        let excess = self.refusals.len().saturating_sub(MAX_REFUSALS);
        for (place, refusal) in std::mem::take(&mut self.refusals).into_iter().enumerate() {
            let lane = &mut self.lanes[refusal.lane];
            let arrived = lane.greet(ports) && ports[lane.port].is_settled(lane.slot);
            if arrived || place < excess || now >= refusal.deadline || lane.stalled.is_some() {
                self.close_lane(ports, refusal.lane);
            } else {
                self.refusals.push(refusal);
            }
        }
    }

    /// Gives up a refusal whose lane is lost, if there is one.
    pub(super) fn refused_lane_lost(&mut self, at: usize) {
        if let Some(place) = self.refusals.iter().position(|refusal| refusal.lane == at) {
            self.refusals.remove(place);
            self.give_up_lane(at);
        }
    }

    /// Closes a worker's refused lanes now. A port neither calls nor forgets a peer to which it has a lane.
    pub(super) fn close_refused_lanes(&mut self, ports: &mut Ports, worker: WorkerId) {
        let is_its = |refusal: &mut Refusal| self.lanes[refusal.lane].info.peer.id() == worker;
        for refusal in self.refusals.extract_if(.., is_its).collect::<Vec<_>>() {
            self.lanes[refusal.lane].greet(ports);
            self.close_lane(ports, refusal.lane);
        }
    }

    pub(super) fn on_refused(&mut self, index: u32, at: usize, bound: Bound, limit: u64) {
        let peer = &self.peers[index as usize];
        let why = match bound {
            Bound::Peers => format!("it has {limit} peers, which is its WEFTLINE_MAX_PEERS"),
            Bound::Stranded => format!("it has yet to receive over {limit} bytes from earlier connections"),
        };
        let error = Error::new(ErrorKind::Refused, format!("{peer} refused the connection: {why}"));
        // Only its hello shows that the peer has accepted another lane, since the very first is used without one.
        let has_accepted = peer.connection.far_epoch != 0 && !peer.connection.lanes.is_empty();
        let is_another = self.lanes[at].applicant == index && has_accepted;
        if !is_another && !matches!(peer.phase, Phase::Idle | Phase::Ended) {
            self.end(index, error.clone());
        }
        // The next call would take the lane for a way in, and wait for a hello on it.
        if self.lanes[at].applicant == index {
            self.applicant_lost(at, error);
        }
    }
}
