//! A peer's set of lanes: taking one in, choosing the primary, and going on without one that failed.

use std::time::{Duration, Instant};

use weftline_core::report::{PathReport, PathState};
use weftline_core::transport::{LaneInfo, Slot};
use weftline_core::{Error, ErrorKind};

use super::inbound::Partial;
use super::ops::NO_PEER;
use super::outbound::ACKNOWLEDGE_AT;
use super::peer::{Express, Lane};
use super::{Action, Engine, Phase};
use crate::PeerEvent;
use crate::wire::{Frame, MAX_HEAD};

/// How long the other lanes are still read after the only one that we can send on is lost.
const LAST_WORDS: Duration = Duration::from_millis(100);
const MAX_LOST_PATHS: usize = 16;

impl Engine {
    pub(super) fn lane_opened(&mut self, slot: Slot, info: LaneInfo) -> usize {
        let (index, port, siblings) = (self.add_peer(&info.peer).index, self.polling, info.has_siblings);
        if matches!(self.peers[index as usize].phase, Phase::Parting { heard: 1.. }) {
            // The peer has finished the old connection and begun the next.
            self.part_for_good(index);
        }
        let at = self.lanes.insert(Lane::new(index, port, slot, info));
        let peer = &mut self.peers[index as usize];
        if self.leaving || matches!(peer.phase, Phase::Parting { .. }) {
            self.give_up_lane(at);
            return at;
        }
        peer.connection.lanes.push(at);
        if peer.phase != Phase::Open {
            (peer.phase, peer.error) = (Phase::Open, None);
            peer.openings = peer.openings.wrapping_add(1);
            peer.lost_paths.clear();
            peer.connection.replay = siblings.then(Box::default);
            let event = PeerEvent::Arrived(peer.id);
            self.announce(event);
            self.actions.push_back(Action::StopConnecting { peer: index, except: Some(port) });
            self.make_primary(index, at);
        } else if let Some(primary) = peer.connection.primary {
            if self.lanes[at].info.bandwidth > self.lanes[primary].info.bandwidth && self.can_take_over(at, primary) {
                self.make_primary(index, at);
            }
            self.drop_stalled_lanes(index);
            self.mark_dirty(index);
        }
        at
    }

    /// Whether the kept frames of the lane `from` can be sent again on `to`.
    fn can_take_over(&self, to: usize, from: usize) -> bool {
        let (to, from) = (&self.lanes[to], &self.lanes[from]);
        self.peers[to.peer as usize].connection.replay.is_some() && to.info.max_reserve >= from.info.max_reserve
    }

    fn make_primary(&mut self, index: u32, at: usize) {
        let (peer, lane) = (&mut self.peers[index as usize], &self.lanes[at]);
        let connection = &mut peer.connection;
        connection.primary = Some(at);
        if let Some(replay) = &mut connection.replay {
            replay.rewind();
            // The last acknowledgement may be lost with the old lane.
            connection.unacknowledged = if connection.peer_keeps { ACKNOWLEDGE_AT } else { 0 };
        } else {
            let below = (lane.info.eager_limit.min(lane.info.max_reserve - MAX_HEAD) + 1).min(lane.info.lend_from);
            connection.express = Express { lane: at, port: lane.port, slot: lane.slot, below };
        }
        self.mark_dirty(index);
    }

    /// Moves the ordered frames to another lane if striping has shown it to be far faster.
    pub(super) fn prefer_the_fastest(&mut self, index: u32) {
        let connection = &self.peers[index as usize].connection;
        let Some(primary) = connection.primary else { return };
        let better = |&at: &usize| {
            self.lanes[primary].gauge.is_far_slower_than(&self.lanes[at].gauge) && self.can_take_over(at, primary)
        };
        if let Some(at) = connection.lanes.iter().copied().find(better) {
            self.make_primary(index, at);
        }
    }

    /// Gives up the peer's stalled lanes, provided that one that delivers can take over.
    pub(super) fn drop_stalled_lanes(&mut self, index: u32) {
        let Some(connection) = self.peers.get(index as usize).map(|peer| &peer.connection) else { return };
        if connection.replay.is_some() && connection.lanes.iter().any(|&lane| self.lanes[lane].stalled.is_none()) {
            for at in connection.lanes.clone() {
                if let Some(evidence) = self.lanes[at].stalled.take() {
                    self.lane_lost(at, &Error::new(ErrorKind::PeerFailed, format!("stalled: {evidence}")));
                }
            }
        }
    }

    pub(super) fn on_lane_lost(&mut self, index: u32, token: u64) {
        let lanes = &self.peers[index as usize].connection.lanes;
        if let Some(&at) = lanes.iter().find(|&&lane| self.lanes[lane].info.token == token) {
            self.lane_lost(at, &Error::new(ErrorKind::PeerFailed, "the peer gave it up"));
        }
    }

    /// From now on the lane's events are ignored, and the next pump closes it.
    pub(super) fn give_up_lane(&mut self, at: usize) {
        let lane = &mut self.lanes[at];
        (lane.peer, lane.partial) = (NO_PEER, Partial::default());
        self.actions.push_back(Action::Close { lane: at });
    }

    /// The lane is closed before anything that was in it is sent again, since the pump acts first.
    pub(super) fn lane_lost(&mut self, at: usize, cause: &Error) {
        let (index, transport) = (self.lanes[at].peer, self.transport_name(self.lanes[at].port));
        let Some(peer) = self.peers.get_mut(index as usize) else { return };
        let report = PathReport::new(transport, &self.lanes[at].info.path, PathState::Failed, cause.to_string());
        let broke_protocol = cause.kind() == ErrorKind::Protocol;
        let kind = if broke_protocol { ErrorKind::Protocol } else { ErrorKind::PeerFailed };
        let error = Error::new(kind, format!("{peer} failed: {report}"));
        if peer.lost_paths.len() < MAX_LOST_PATHS {
            peer.lost_paths.push(report);
        }
        let connection = &mut peer.connection;
        if connection.lanes == [at] || broke_protocol {
            return self.end(index, error);
        }
        connection.lanes.retain(|&lane| lane != at);
        connection.orphans.extend(self.lanes[at].waiters.drain(..).map(|waiter| waiter.op));
        for flight in std::mem::take(&mut self.lanes[at].flights).into_iter().rev() {
            self.stream_later(index, flight.op, flight.range);
        }
        if self.peers[index as usize].connection.primary == Some(at) {
            self.replace_primary(index, at, error);
        }
        self.tell(index, Frame::LaneLost { token: self.lanes[at].info.token });
        self.mark_dirty(index);
        self.give_up_lane(at);
    }

    fn replace_primary(&mut self, index: u32, lost: usize, error: Error) {
        let merit = |&at: &usize| {
            let lane = &self.lanes[at];
            (lane.stalled.is_none(), lane.info.bandwidth, lane.gauge.rate().map(|rate| rate as u64))
        };
        let lanes = self.peers[index as usize].connection.lanes.iter().copied();
        match lanes.filter(|&at| self.can_take_over(at, lost)).max_by_key(merit) {
            Some(at) => self.make_primary(index, at),
            None => {
                let connection = &mut self.peers[index as usize].connection;
                (connection.primary, connection.express) = (None, Express::default());
                connection.doomed = Some((Instant::now() + LAST_WORDS, error));
                self.watch(index);
            }
        }
    }
}
