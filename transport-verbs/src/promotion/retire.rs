//! Taking a promoted peer's idle connection back. Its datagram lane stays, and takes over.
//!
//! Neither end can do that alone: the other may have finished sends on the way, and one-sided operations are invisible
//! to their target. So one end asks, and the other refuses unless it has been idle too. Each end then has the protocol
//! move its traffic, lets its one-sided operations end, and sends `RETIRE` as its last record that matters. It goes on
//! delivering until the other end's `RETIRE` has come, and only then destroys its QPs.

use std::cmp::Reverse;

use weftline_core::transport::Sink;
use weftline_core::{Error, ErrorKind, Result};

use crate::lane::Lane;
use crate::outbox::kind;
use crate::settings::Promotion;
use crate::state::State;

/// A connection may be taken back once it has been idle for this many rounds.
const IDLE_ROUNDS: u32 = 4;

/// How far a connection is on its way out.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Retirement {
    #[default]
    InUse,
    /// We have asked the peer for it, and go on using it.
    Asked,
    /// The peer has stopped using it, and the protocol cannot move off it yet.
    Due,
    /// The protocol has moved off it. It carries the one-sided operations that had begun.
    Leaving { has_peer_stopped: bool },
    /// Our `RETIRE` is queued or sent.
    Stopped { has_peer_stopped: bool },
}

impl Retirement {
    pub fn has_begun(self) -> bool {
        !matches!(self, Self::InUse | Self::Asked)
    }

    pub fn has_stopped(self) -> bool {
        matches!(self, Self::Stopped { .. })
    }
}

impl State {
    /// Whether a connection's peer can do without it.
    fn is_dispensable(&self, lane: &Lane) -> bool {
        let has_spare =
            self.datagrams.open_to(lane.peer).is_some_and(|(_, spare)| !self.routes.needs_connection(spare.route));
        has_spare && !lane.is_direct && lane.is_open() && !lane.retirement.has_begun()
    }

    /// On each rail that has less than a quarter of its connections free, asks for those that have been idle longest.
    pub fn ask_for_idle_connections(&mut self) {
        for rail in 0..self.rails.len() {
            let is_idle = |lane: &Lane| {
                lane.rail == rail && lane.idle_rounds >= IDLE_ROUNDS && lane.retirement == Retirement::InUse
            };
            let mut idle = self.lanes.select(|lane| is_idle(lane) && self.is_dispensable(lane));
            if idle.is_empty() {
                continue;
            }
            let excess = self.rails[rail].connections.taken().saturating_sub(self.most_connections(rail) * 3 / 4);
            idle.sort_by_key(|&slot| Reverse(self.lanes.get(slot).map(|lane| lane.idle_rounds)));
            for &slot in idle.iter().take(excess) {
                let Some(lane) = self.lanes.get_mut(slot) else { continue };
                lane.retirement = Retirement::Asked;
                lane.control_queue.push_back((kind::RETIRE_REQUEST, Vec::new()));
                self.lanes.list(slot);
            }
        }
    }

    /// Has the protocol move off a connection. Returns false if it cannot.
    fn start_leaving(&mut self, slot: usize, has_peer_stopped: bool, sink: &mut dyn Sink) -> bool {
        let Some(lane) = self.lanes.get_mut(slot) else { return false };
        let (peer, has_moved) = (lane.peer, lane.id.is_some_and(|id| sink.retiring(id)));
        if has_moved || has_peer_stopped {
            lane.retirement = if has_moved { Retirement::Leaving { has_peer_stopped } } else { Retirement::Due };
            self.promotions.retiring.push(slot);
            self.forget_demand(peer);
        }
        has_moved
    }

    /// Takes a record about the retirement of an open connection.
    pub fn on_retirement_record(&mut self, slot: usize, kind: u8, sink: &mut dyn Sink) -> Result<()> {
        let Some(lane) = self.lanes.get(slot) else { return Ok(()) };
        let is_idle = lane.idle_rounds > 0 && lane.are_channels_idle() && self.is_dispensable(lane);
        let retirement = match (kind, lane.retirement) {
            (kind::RETIRE_REQUEST, retirement) if retirement.has_begun() => return Ok(()),
            (kind::RETIRE_REQUEST, _) if is_idle && self.start_leaving(slot, false, sink) => return Ok(()),
            (kind::RETIRE_REQUEST, _) => {
                return self.lanes.get_mut(slot).map_or(Ok(()), |lane| lane.answer(kind::KEEP, Vec::new()));
            }
            (kind::KEEP, Retirement::Asked) => Retirement::InUse,
            (kind::KEEP, retirement) => retirement,
            (_, Retirement::Leaving { .. }) => Retirement::Leaving { has_peer_stopped: true },
            (_, Retirement::Stopped { .. }) => Retirement::Stopped { has_peer_stopped: true },
            (_, Retirement::Due) => Retirement::Due,
            (_, Retirement::InUse | Retirement::Asked) => {
                self.start_leaving(slot, true, sink);
                return Ok(());
            }
        };
        if let Some(lane) = self.lanes.get_mut(slot) {
            lane.retirement = retirement;
        }
        Ok(())
    }

    /// Takes each retirement as far as it can go.
    pub fn advance_retirements(&mut self, sink: &mut dyn Sink) {
        if self.registrar.devices.tuning.promotion == Promotion::Churn {
            for slot in self.lanes.select(|lane| self.is_dispensable(lane)) {
                if self.lanes.get_mut(slot).is_some_and(|lane| std::mem::replace(&mut lane.has_had_a_turn, true)) {
                    self.start_leaving(slot, false, sink);
                }
            }
        }
        for slot in std::mem::take(&mut self.promotions.retiring) {
            let Some(lane) = self.lanes.get_mut(slot).filter(|lane| lane.is_open()) else { continue };
            match lane.retirement {
                Retirement::Leaving { has_peer_stopped }
                    if lane.are_channels_idle() && self.jobs.first_for(lane.peer).is_none() =>
                {
                    lane.retirement = Retirement::Stopped { has_peer_stopped };
                    lane.takes_pieces = false;
                    lane.control_queue.push_back((kind::RETIRE, Vec::new()));
                    self.lanes.list(slot);
                }
                Retirement::Stopped { has_peer_stopped: true } if lane.control_queue.is_empty() => {
                    if self.is_settled(slot) {
                        self.announce_close(slot);
                        self.fail(slot, Error::new(ErrorKind::Closed, "the connection was retired"));
                        continue;
                    }
                }
                Retirement::Due => {
                    self.start_leaving(slot, true, sink);
                    continue;
                }
                Retirement::InUse | Retirement::Asked => continue,
                Retirement::Leaving { .. } | Retirement::Stopped { .. } => {}
            }
            self.promotions.retiring.push(slot);
        }
    }

    /// Whether a retirement can go on with no word from a peer.
    pub fn has_retirement_to_advance(&self) -> bool {
        let waits_for_peer = Retirement::Stopped { has_peer_stopped: false };
        self.promotions
            .retiring
            .iter()
            .any(|&slot| self.lanes.get(slot).is_some_and(|lane| lane.retirement != waits_for_peer))
    }
}
