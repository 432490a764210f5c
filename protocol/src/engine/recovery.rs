//! Getting paths back: the search when a connection has no lane that delivers, and calls to rails that were lost.
//!
//! Both need the connection to keep what it sends. Operations wait during a search, which ends with a lane or when
//! every port has given up.

use std::time::{Duration, Instant};

use weftline_core::Error;

use super::{Action, Engine, Phase, Ports};

/// The first and the longest pause between calls to a lost rail.
const PAUSES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(8)];
/// Lanes that may be lost with data stuck in them, and next to nothing delivered between, before no more are
/// sought. A path that lets a handshake through and nothing larger would otherwise be tried for ever.
const STRIKES: usize = 12;
/// Bytes that wipe out the strikes.
const REDEMPTION: usize = 64 << 10;

/// A connection's account of its lost lanes.
#[derive(Default)]
pub struct Recovery {
    /// The port and the path of each lane that has not come back.
    missing: Vec<(usize, String)>,
    /// When to call them next, and the pause that led up to that.
    due: Option<Instant>,
    pause: Duration,
    /// While there is no lane: the ports that have not given up, and what to fail with once all have.
    search: Option<(Vec<usize>, Error)>,
    strikes: usize,
    delivered: usize,
}

impl Recovery {
    /// Notes acknowledged bytes, and whether nothing else is outstanding.
    pub fn delivered(&mut self, bytes: usize, drained: bool) {
        self.delivered = self.delivered.saturating_add(bytes);
        if drained || self.delivered >= REDEMPTION {
            self.strikes = 0;
        }
    }
}

impl Engine {
    /// The ports through which the peer might be reached.
    fn shared_ports(&self, index: u32) -> impl Iterator<Item = usize> {
        (0..self.transports.len()).filter(move |&port| self.is_offered_by(index, self.transports[port]))
    }

    /// Whether something could take over from this first lane, so that what is sent is worth keeping.
    pub(super) fn has_spare_path(&self, index: u32, at: usize) -> bool {
        let lane = &self.lanes[at];
        let may_change = self.context.0.failover && lane.info.fails_alone;
        lane.info.has_siblings || (may_change && self.shared_ports(index).any(|port| port > lane.port))
    }

    pub(super) fn may_recover(&self, index: u32) -> bool {
        let peer = &self.peers[index as usize];
        let connection = &peer.connection;
        matches!(peer.phase, Phase::Open | Phase::Parting { heard: 0 })
            && connection.replay.is_some()
            && connection.recovery.as_ref().is_none_or(|recovery| recovery.strikes < STRIKES)
    }

    /// Notes a lost lane, and whether data was `stuck` in it.
    pub(super) fn rail_lost(&mut self, index: u32, at: usize, stuck: bool) {
        let recovery = self.peers[index as usize].connection.recovery.get_or_insert_default();
        let path = (self.lanes[at].port, self.lanes[at].info.path.clone());
        if !recovery.missing.contains(&path) {
            recovery.missing.push(path);
        }
        (recovery.strikes, recovery.delivered) = (recovery.strikes + usize::from(stuck), 0);
        self.call_back_later(index);
    }

    pub(super) fn rail_found(&mut self, index: u32, at: usize) {
        if let Some(recovery) = &mut self.peers[index as usize].connection.recovery {
            recovery.search = None;
            recovery.missing.retain(|(port, path)| (*port, path) != (self.lanes[at].port, &self.lanes[at].info.path));
        }
    }

    /// Each pause is twice the last, so a rail that keeps failing is not taken back eagerly.
    pub(super) fn call_back_later(&mut self, index: u32) {
        let now = self.now();
        let recovery = self.peers[index as usize].connection.recovery.get_or_insert_default();
        if recovery.due.is_none() {
            recovery.pause = (2 * recovery.pause).clamp(PAUSES[0], PAUSES[1]);
            recovery.due = Some(now + recovery.pause);
            self.call_backs.insert((now + recovery.pause, index));
        }
    }

    /// Calls the lost rails whose time has come, and every port for a peer whose lanes have all stalled.
    pub(super) fn call_back(&mut self, now: Instant) {
        while let Some(&(due, index)) = self.call_backs.first().filter(|first| first.0 <= now) {
            self.call_backs.pop_first();
            let connection = &mut self.peers[index as usize].connection;
            let stalled = connection.lanes.iter().all(|&lane| self.lanes[lane].stalled.is_some());
            let Some(recovery) = connection.recovery.as_mut().filter(|recovery| recovery.due == Some(due)) else {
                continue;
            };
            recovery.due = None;
            let searching = recovery.search.is_some();
            let missing: Vec<_> = recovery.missing.iter().map(|missing| missing.0).collect();
            let ports: Vec<_> = self.shared_ports(index).filter(|port| stalled || missing.contains(port)).collect();
            if !ports.is_empty() && self.may_recover(index) {
                let calls = ports.into_iter().filter(|_| !searching);
                self.actions.extend(calls.map(|port| Action::Call { peer: index, port }));
                self.call_back_later(index);
            }
        }
    }

    /// Looks on every port for a lane to a peer that has none left, and fails it with `error` if there is none.
    pub(super) fn search(&mut self, index: u32, error: Error) {
        let ports: Vec<_> = self.shared_ports(index).collect();
        self.actions.extend(ports.iter().map(|&port| Action::Call { peer: index, port }));
        let recovery = self.peers[index as usize].connection.recovery.get_or_insert_default();
        let error = recovery.search.take().map_or(error, |earlier| earlier.1);
        recovery.search = Some((ports, error));
    }

    pub(super) fn call_port(&mut self, ports: &mut Ports, index: u32, port: usize) {
        if self.peers[index as usize].is_live() {
            self.close_refused_lanes(ports, self.peers[index as usize].address.id());
            ports[port].connect(&self.peers[index as usize].address, self.now());
        }
    }

    pub(super) fn port_gave_up(&mut self, index: u32, port: usize) {
        let peer = &mut self.peers[index as usize];
        let Some((ports, error)) = peer.connection.recovery.as_mut().and_then(|recovery| recovery.search.as_mut())
        else {
            return;
        };
        // Until the search's own call has been made, this is the answer to an earlier one.
        let is_to_come =
            |action: &Action| matches!(*action, Action::Call { peer, port: to } if (peer, to) == (index, port));
        if self.actions.iter().any(is_to_come) {
            return;
        }
        ports.retain(|&other| other != port);
        if ports.is_empty() && peer.applicants.is_empty() {
            let error = Error::new(error.kind(), format!("{error}; no other path to it was found"));
            self.end(index, error);
        }
    }
}
