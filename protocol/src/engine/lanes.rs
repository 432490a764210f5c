//! A peer's set of lanes: choosing the primary, and going on without one that failed.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use weftline_core::report::{PathReport, PathState};
use weftline_core::{Error, ErrorKind};

use super::inbound::Partial;
use super::ops::NO_PEER;
use super::outbound::ACKNOWLEDGE_AT;
use super::peer::Express;
use super::{Action, Engine, Phase, Ports};
use crate::wire::{Frame, MAX_HEAD};

/// How long the other lanes are still read after the only one that we can send on is lost.
const LAST_WORDS: Duration = Duration::from_millis(100);
const MAX_LOST_PATHS: usize = 16;

impl Engine {
    /// Gives a lane that has just joined the ordered frames, if it is the only one or the best by its nature.
    pub(super) fn put_to_use(&mut self, index: u32, at: usize) {
        let connection = &self.peers[index as usize].connection;
        let rank = |at: usize| (Reverse(self.lanes[at].port), self.lanes[at].info.bandwidth);
        let takes_over = match connection.primary {
            Some(primary) => connection.replay.is_some() && rank(at) > rank(primary),
            None => connection.doomed.is_none(),
        };
        if takes_over {
            self.make_primary(index, at);
        }
        self.drop_stalled_lanes(index);
        self.mark_dirty(index);
    }

    fn make_primary(&mut self, index: u32, at: usize) {
        let connection = &mut self.peers[index as usize].connection;
        connection.primary = Some(at);
        if let Some(replay) = &mut connection.replay {
            replay.rewind();
            // The last acknowledgement may be lost with the old lane.
            connection.unacknowledged = if connection.peer_keeps { ACKNOWLEDGE_AT } else { 0 };
        }
        self.mark_dirty(index);
    }

    /// Lets small messages take the short cuts, once the primary lane has sent its hello.
    pub(super) fn open_express(&mut self, index: u32) {
        let peer = &mut self.peers[index as usize];
        let connection = &mut peer.connection;
        if let Some(lane) = connection.primary.map(|at| &self.lanes[at])
            && lane.greeting.is_none()
            && connection.replay.is_none()
            && peer.phase == Phase::Open
        {
            let below = (lane.info.eager_limit.min(lane.info.max_reserve - MAX_HEAD) + 1).min(lane.info.lend_from);
            connection.express = Express { port: lane.port, slot: lane.slot, below };
        }
    }

    /// Moves the ordered frames to another lane if striping has shown it to be far faster.
    pub(super) fn prefer_the_fastest(&mut self, index: u32, now: Instant) {
        let connection = &self.peers[index as usize].connection;
        let Some(primary) = connection.primary else { return };
        let gauge = &self.lanes[primary].gauge;
        let better = |&at: &usize| gauge.is_far_slower_than(&self.lanes[at].gauge, now);
        if let Some(at) = connection.lanes.iter().copied().find(better) {
            self.make_primary(index, at);
        } else if connection.lanes.len() > 1 && gauge.is_on_trial(now) {
            self.watch(index);
        }
    }

    /// Gives up the peer's stalled lanes if one that delivers can take over, and otherwise looks for such a one.
    pub(super) fn drop_stalled_lanes(&mut self, index: u32) {
        let connection = self.peers.get(index as usize).map(|peer| &peer.connection);
        let Some(connection) = connection.filter(|connection| connection.replay.is_some()) else { return };
        if connection.lanes.iter().all(|&lane| self.lanes[lane].stalled.is_some()) {
            return self.call_back_later(index);
        }
        for at in connection.lanes.clone() {
            if let Some(evidence) = self.lanes[at].stalled.take() {
                self.lane_lost(at, &Error::new(ErrorKind::Unreachable, format!("stalled: {evidence}")));
            }
        }
    }

    pub(super) fn on_lane_lost(&mut self, index: u32, token: u64) {
        let lanes = &self.peers[index as usize].connection.lanes;
        if let Some(&at) = lanes.iter().find(|&&lane| self.lanes[lane].info.token == token) {
            self.lane_lost(at, &Error::new(ErrorKind::Unreachable, "the peer gave it up"));
        }
    }

    /// From now on the lane's events are ignored, and the next pump closes it.
    pub(super) fn give_up_lane(&mut self, at: usize) {
        let lane = &mut self.lanes[at];
        (lane.peer, lane.applicant, lane.partial) = (NO_PEER, NO_PEER, Partial::default());
        self.actions.push_back(Action::Close { lane: at });
    }

    pub(super) fn close_lane(&mut self, ports: &mut Ports, at: usize) {
        let lane = self.lanes.remove(at);
        ports[lane.port].close(lane.slot);
    }

    /// The lane is closed before anything that was in it is sent again, since the pump acts first.
    pub(super) fn lane_lost(&mut self, at: usize, cause: &Error) {
        if self.lanes[at].applicant != NO_PEER {
            return self.applicant_lost(at, cause);
        }
        let (index, port) = (self.lanes[at].peer, self.lanes[at].port);
        let Some(peer) = self.peers.get(index as usize) else { return self.refused_lane_lost(at) };
        let report =
            PathReport::new(self.transport_name(port), &self.lanes[at].info.path, PathState::Failed, cause.to_string());
        let broke_protocol = cause.kind() == ErrorKind::Protocol;
        let kind = if broke_protocol { ErrorKind::Protocol } else { ErrorKind::PeerFailed };
        let error = Error::new(kind, format!("{peer} failed: {report}"));
        // A peer closes a stalled lane as soon as a new one has joined there, which may be before it does here.
        let hopeful =
            (cause.kind() == ErrorKind::Unreachable || !peer.applicants.is_empty()) && self.may_recover(index);
        let peer = &mut self.peers[index as usize];
        peer.lost_paths.retain(|earlier| earlier.path != report.path);
        if peer.lost_paths.len() < MAX_LOST_PATHS {
            peer.lost_paths.push(report);
        }
        let connection = &mut peer.connection;
        if (connection.lanes == [at] && !hopeful) || broke_protocol {
            return self.end(index, error);
        }
        connection.lanes.retain(|&lane| lane != at);
        connection.orphans.extend(self.lanes[at].waiters.drain(..).map(|waiter| waiter.op));
        let (was_primary, flights) = (connection.primary == Some(at), std::mem::take(&mut self.lanes[at].flights));
        if let Some(replay) = &connection.replay {
            let stuck = !flights.is_empty() || (was_primary && !replay.is_empty());
            self.rail_lost(index, at, stuck);
        }
        flights.into_iter().rev().for_each(|flight| self.stream_later(index, flight.op, flight.range));
        self.tell(index, Frame::LaneLost { token: self.lanes[at].info.token });
        self.mark_dirty(index);
        self.give_up_lane(at);
        if was_primary {
            self.replace_primary(index, error);
        }
    }

    fn replace_primary(&mut self, index: u32, error: Error) {
        let merit = |&at: &usize| {
            let lane = &self.lanes[at];
            (lane.stalled.is_none(), Reverse(lane.port), lane.info.bandwidth, lane.gauge.rate().map(|rate| rate as u64))
        };
        let (now, connection) = (self.now(), &mut self.peers[index as usize].connection);
        (connection.primary, connection.express) = (None, Express::default());
        match connection.lanes.iter().copied().max_by_key(merit) {
            _ if connection.replay.is_none() => {
                connection.doomed = Some((now + LAST_WORDS, error));
                self.watch(index);
            }
            Some(at) => self.make_primary(index, at),
            None => self.search(index, error),
        }
    }
}
