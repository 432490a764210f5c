//! Which peers get a reliable connection.
//!
//! A worker's first few peers are *direct*: each gets its connections at once, on every rail, and keeps them. Any
//! further peer starts on datagrams. It is *promoted* once it is busy and both workers have room: first to one QP on one
//! rail, and to channels and further rails as its traffic asks for them. `retire` takes idle connections back.

mod budget;
mod retire;

use std::collections::HashSet;
use std::time::Instant;

pub use retire::Retirement;
use weftline_core::report::{PathReport, PathState};
use weftline_core::{Address, WorkerId};

use self::budget::Budget;
use crate::devices::Devices;
use crate::rma::{self, Access};
use crate::settings::{CONNECTIONS, Promotion};
use crate::setup::dial::Scope;
use crate::setup::{Name, Purpose};
use crate::state::State;
use weftline_core::transport::Native;

/// The most peers that are direct. They also take no more than a quarter of the connections that a worker may hold.
const DIRECT_PEERS: usize = 16;
/// A peer is busy once it has been sent this many frames within `PERIOD` rounds.
const BUSY: u32 = 32;
const PERIOD: u32 = 4;
/// With `Promotion::Churn`, this many are enough. A move itself sends fewer, so a pair that is idle comes to rest.
const BUSY_IN_CHURN: u32 = 4;
/// A frame counts once more for each of these bytes, and so does a one-sided operation.
const BYTES_PER_FRAME: usize = 2048;
/// A one-sided operation counts as this many frames, since the device would spare the target all work.
const FRAMES_PER_ACCESS: u32 = 8;
/// The protocol asks twice in one `try_send` whether a frame would leave at once. More than that is a second try.
const INSISTING: u8 = 3;
/// From this length on, a transfer asks for the further rails.
const WIDE_JOB: usize = 1 << 20;

/// Why a peer that is on datagrams has no reliable connection.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Reason {
    #[default]
    Quiet,
    NoRoomHere,
    Refused,
}

/// What one peer's traffic asks for.
#[derive(Default)]
pub struct Demand {
    frames: u32,
    /// The period in which those frames were sent.
    period: u32,
    /// No promotion is tried before this round.
    next_try: u32,
    /// How often the protocol was told that a frame would not leave at once, since the last frame.
    refusals: u8,
    reason: Reason,
}

pub struct Promotions {
    budget: Budget,
    /// The direct peers, and some that have no lane and no dial any more.
    direct: HashSet<Name>,
    /// The slots of the connections that are being retired.
    retiring: Vec<usize>,
}

impl Promotions {
    pub fn new(devices: &Devices) -> Self {
        Self { budget: Budget::new(devices), direct: HashSet::new(), retiring: Vec::new() }
    }
}

/// Room.
impl State {
    fn most_connections(&mut self, rail: usize) -> usize {
        self.promotions.budget.most_connections(&self.ports[rail].device, &self.registrar.devices, self.round)
    }

    /// Whether a connection for this purpose may be made on a rail.
    pub fn has_room_for(&mut self, rail: usize, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Direct | Purpose::Datagrams => true,
            Purpose::Promotion => self.rails[rail].connections.taken() < self.most_connections(rail),
            Purpose::Necessity => self.registrar.devices.tuning.connections != Some(0),
        }
    }

    /// Whether a peer is direct. One that is new becomes so if the worker has few peers.
    pub fn admit_direct(&mut self, peer: Name) -> bool {
        let (lanes, dialer) = (&self.lanes, &self.dialer);
        self.promotions.direct.retain(|&name| {
            let dial = dialer.active(WorkerId::from_bits(name));
            lanes.to(name).any(|(_, lane)| lane.is_direct) || dial.is_some_and(|dial| dial.target.is_direct())
        });
        let peers = self.promotions.direct.len() + self.datagrams.len();
        let has_room = match self.registrar.devices.tuning.promotion {
            Promotion::Auto => peers < DIRECT_PEERS && peers < self.most_connections(0) / 4,
            Promotion::Always => self.promotions.direct.len() < self.most_connections(0),
            Promotion::Busy | Promotion::Churn => false,
        };
        if has_room && self.datagrams.open_to(peer).is_none() {
            self.promotions.direct.insert(peer);
        }
        self.promotions.direct.contains(&peer)
    }
}

/// Promoting. Each `slot` is that of the peer's datagram lane.
impl State {
    /// Dials a connection beside a datagram lane. Returns whether the peer has one, or one is on its way.
    pub fn promote(&mut self, slot: usize, purpose: Purpose) -> bool {
        let Some(lane) = self.datagrams.get(slot) else { return false };
        let scope = Scope::OnePath { rail: lane.rail, remote: lane.remote };
        self.lanes.to(lane.peer).next().is_some() || self.dial_promotion(slot, purpose, scope)
    }

    fn dial_promotion(&mut self, slot: usize, purpose: Purpose, scope: Scope) -> bool {
        let Some(lane) = self.datagrams.get(slot) else { return false };
        let Some(address) = lane.address().cloned() else { return false };
        if self.dialer.active(address.id()).is_some() {
            return true;
        }
        if self.round < lane.demand.next_try {
            return false;
        }
        let (rail, remote) = (lane.rail, lane.remote);
        let has_room = scope == Scope::AllRails || self.has_room_for(rail, purpose);
        let pause = if has_room && self.registrar.devices.tuning.promotion == Promotion::Churn { 0 } else { PERIOD };
        let Some(demand) = self.datagrams.get_mut(slot).map(|lane| &mut lane.demand) else { return false };
        demand.next_try = self.round + pause;
        demand.reason = if has_room { Reason::Refused } else { Reason::NoRoomHere };
        if has_room {
            self.dial(&address, &[remote], (purpose, scope), Instant::now());
        }
        has_room
    }

    /// Starts the count afresh for a peer that has got a connection, or has given one back.
    pub fn forget_demand(&mut self, peer: Name) {
        if let Some(lane) = self.datagrams.known_to(peer) {
            lane.demand = Demand::default();
        }
    }

    /// Counts a frame of `len` bytes that has been sent as datagrams.
    pub fn note_frame(&mut self, slot: usize, len: usize) {
        self.note_demand(slot, 1, len);
    }

    fn note_demand(&mut self, slot: usize, frames: u32, len: usize) {
        let Some(demand) = self.datagrams.get_mut(slot).map(|lane| &mut lane.demand) else { return };
        if std::mem::replace(&mut demand.period, self.round / PERIOD) != demand.period {
            demand.frames = 0;
        }
        demand.frames = demand.frames.saturating_add(frames + (len / BYTES_PER_FRAME).min(BUSY as usize) as u32);
        demand.refusals = 0;
        let is_churning = self.registrar.devices.tuning.promotion == Promotion::Churn;
        if demand.frames >= if is_churning { BUSY_IN_CHURN } else { BUSY } {
            self.promote(slot, Purpose::Promotion);
        }
    }

    /// Whether `try_send` may use a datagram lane. A datagram may need another call to arrive, so the first try is
    /// refused, and the caller can post an ordinary send. One that tries again waits for a reliable connection. Only if
    /// there can be none does its message leave as a datagram.
    pub fn lets_try_send(&mut self, slot: usize) -> bool {
        let Some(lane) = self.datagrams.get_mut(slot) else { return false };
        lane.demand.refusals = lane.demand.refusals.saturating_add(1);
        let peer = lane.peer;
        let takes_datagram = lane.demand.refusals >= INSISTING && !self.promote(slot, Purpose::Promotion);
        if takes_datagram {
            self.expect_finished_sends(peer);
        }
        takes_datagram
    }

    /// Says why a peer that is on datagrams has no reliable connection.
    pub fn why_no_connection(&self, peer: &Address) -> Option<PathReport> {
        let name = peer.id().bits();
        let (_, lane) = self.datagrams.open_to(name).filter(|_| self.lanes.open_to(name).next().is_none())?;
        let why = match lane.demand.reason {
            _ if self.dialer.active(peer.id()).is_some() => return None,
            Reason::Quiet => "the peer is quiet, so datagrams carry its messages".into(),
            Reason::NoRoomHere => format!("this worker holds as many as it may ({})", CONNECTIONS.name),
            Reason::Refused => {
                format!("the peer holds as many as it may ({}), or no QP was to be had", CONNECTIONS.name)
            }
        };
        Some(PathReport::new(self.transport, "a reliable connection", PathState::Rejected, why))
    }
}

/// One-sided operations of peers that are not direct.
impl State {
    /// Takes a job that no connection can carry now. Returns whether it waits for one.
    ///
    /// Only an atomic waits, as its memory may take no atomics but its device's. The target's worker serves the others.
    #[cold]
    pub fn keep_for_connection(&mut self, peer: Name, (token, operation): (u64, Native), access: Access) -> bool {
        let Some((slot, _)) = self.datagrams.open_to(peer) else { return false };
        let waits = access.is_device_atomic() && self.has_room_for(0, Purpose::Necessity);
        if waits {
            self.jobs.add(token, peer, operation, access);
        } else {
            self.note_demand(slot, FRAMES_PER_ACCESS, access.len());
        }
        waits
    }

    /// Dials the further rails for a promoted peer's transfer, if it is long enough to use them.
    #[cold]
    pub fn widen(&mut self, peer: Name, len: usize) {
        if let Some((slot, _)) = self.datagrams.open_to(peer)
            && len >= WIDE_JOB
            && self.lanes.to(peer).count() < self.rails.len()
        {
            self.dial_promotion(slot, Purpose::Promotion, Scope::AllRails);
        }
    }

    /// Finds the waiting jobs of promoted peers a connection, and gives those back to the protocol that can get none.
    pub fn connect_waiting_jobs(&mut self) {
        for peer in self.jobs.targets() {
            let is_changing = self.dialer.active(WorkerId::from_bits(peer)).is_some()
                || self.lanes.to(peer).any(|(_, lane)| !lane.is_open() || lane.retirement.has_stopped());
            if is_changing || self.lanes.to(peer).any(|(_, lane)| lane.is_direct) {
                continue;
            }
            let mut rails = Vec::new();
            self.lanes.visit_open(peer, |slot, lane| {
                lane.add_channels(1, (&mut self.rails[lane.rail], &self.ports[lane.rail].device), slot);
                rails.extend(lane.channels[0].qp_number().map(|_| lane.remote_rail()));
                lane.has_controls()
            });
            let is_carried = |access: &Access| rails.iter().any(|&rail| access.suits(rail));
            match self.datagrams.open_to(peer) {
                Some((slot, _)) if rma::claim_dial(&mut self.jobs, peer, is_carried) => {
                    self.forget_demand(peer);
                    self.dial_promotion(slot, Purpose::Necessity, Scope::AllRails);
                }
                _ => rma::strand(&mut self.jobs, peer, is_carried),
            }
        }
    }
}
