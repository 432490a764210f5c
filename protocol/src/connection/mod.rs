//! The connection with one peer, as parts that each own one invariant.
//!
//! | part | owns |
//! |---|---|
//! | [`Lifecycle`] | whether the connection is dialling, open, closing or closed |
//! | [`Epochs`] | which connection a new lane belongs to |
//! | [`LaneSet`] | its lanes, and which is the primary |
//! | [`Failover`] | the lanes that it has lost |
//! | [`Tx`] | the numbers, the credit and the copies of the frames that it sends; the send queue |
//! | [`Outbox`] | its other output, and the turns among all of it |
//! | [`Rx`] | the numbers, the credit and the acknowledgements of the frames that it receives |
//!
//! The methods here are the changes that span several parts.

mod body;
mod epochs;
mod failover;
mod lane;
mod lanes;
mod lifecycle;
mod outbox;
mod piece_keys;
mod reassembly;
mod replay;
mod rx;
pub mod stripe;
mod tx;

pub use body::{AnyBody, Body};
pub use epochs::Epochs;
pub use failover::{Failover, Loss};
pub use lane::{Flight, Lane, Route, Stage, Traffic};
pub use lanes::{LaneSet, LaneTable};
pub use lifecycle::{Effect, Ending, Event, Lifecycle};
pub use outbox::{Class, Outbox};
pub use piece_keys::{MOST_MESSAGES, MOST_PIECES, PieceKey};
pub use reassembly::Destination;
pub use rx::{OVERDRAWN, Order, Rx, SHORT_OF_HEADER};
pub use tx::{Protocol, Tx};

use crate::credit::Budget;
use crate::index::{LaneIx, PeerIx};
use crate::ports::Ports;

pub struct Connection {
    pub lifecycle: Lifecycle,
    pub epochs: Epochs,
    pub lanes: LaneSet,
    /// Present once a lane has stalled or was lost.
    failover: Option<Box<Failover>>,
    pub tx: Tx,
    pub outbox: Outbox,
    pub rx: Rx,
}

impl Connection {
    pub fn new(peer: PeerIx, epochs: Epochs) -> Self {
        Self {
            lifecycle: Lifecycle::default(),
            epochs,
            lanes: LaneSet::default(),
            failover: None,
            tx: Tx::default(),
            outbox: Outbox::default(),
            rx: Rx::new(peer),
        }
    }

    /// Readies the parts for a connection that has just opened. With `retains`, it can fail over.
    pub fn open(&mut self, retains: bool, budget: &mut Budget) {
        self.epochs.opened();
        self.lanes.clear_lost_paths();
        self.tx.open(retains);
        self.rx.credit().open(budget);
    }

    /// Whether the connection that had this epoch is still open.
    pub fn is_open_as(&self, epoch: u32) -> bool {
        self.lifecycle.is_open() && self.epochs.current() == epoch
    }

    /// Stops all output but control frames.
    pub fn start_closing(&mut self) {
        self.tx.stop_messages();
        self.outbox.drop_transfers();
        self.rx.acknowledge_soon();
    }

    /// Clears the parts of a connection that has ended, and has no primary. With `keeps_queue`, the queued sends are
    /// for the next one.
    pub fn reset(&mut self, peer: PeerIx, keeps_queue: bool, budget: &mut Budget) {
        self.failover = None;
        self.tx.reset(keeps_queue);
        self.outbox = Outbox::default();
        self.rx.reset(peer, budget);
    }

    /// Moves the ordered frames to another lane, or to none. They flow again after [`attach`](Self::attach).
    pub fn set_primary(&mut self, lane: Option<LaneIx>, table: &mut LaneTable) {
        let (sent, received) = (self.tx.detach(), self.rx.set_ring(None));
        if let Some(old) = self.lanes.primary() {
            table[old].add_traffic(sent, received);
        }
        self.lanes.set_primary(lane);
        self.rx.acknowledge_again();
    }

    /// Keeps the ordered frames from overtaking a repeated hello that has found no room on `lane`.
    pub fn wait_for_hello(&mut self, lane: LaneIx, table: &mut LaneTable) {
        if self.lanes.primary() == Some(lane) && self.tx.route().is_some() && self.tx.retains() {
            self.set_primary(Some(lane), table);
        }
    }

    /// Starts to use the primary lane, if its hello has left. Returns whether it did so now.
    pub fn attach(&mut self, table: &LaneTable, ports: &mut Ports) -> bool {
        let Some(lane) = self.lanes.primary().map(|primary| &table[primary]) else { return false };
        if self.tx.route().is_some() || !lane.has_said_hello() {
            return false;
        }
        // An earlier primary may still read lent frames, which have to be sent again from copies.
        if self.tx.has_loans() {
            self.reclaim(table, ports);
        }
        let route = lane.route();
        let is_ring = ports[route.port].as_ring().is_some();
        self.tx.attach(route, lane.info(), is_ring);
        self.rx.set_ring(is_ring.then_some(route));
        true
    }

    /// Takes back every buffer that is lent to the lanes or to the replay.
    pub fn reclaim(&mut self, table: &LaneTable, ports: &mut Ports) {
        for &lane in self.lanes.active() {
            let Route { port, slot } = table[lane].route();
            ports[port].reclaim(slot);
        }
        self.tx.reclaim();
    }

    /// Frees the memory that a quiet peer does not need now. A peer is quiet if its primary lane is a spare, and a
    /// worker may have 100,000 such peers.
    pub fn trim(&mut self, table: &mut LaneTable) {
        if let Some(primary) = self.lanes.primary().filter(|&primary| table[primary].info().is_spare) {
            table[primary].trim();
            self.tx.trim();
            self.outbox.trim();
        }
    }

    pub fn failover(&self) -> Option<&Failover> {
        self.failover.as_deref()
    }

    pub fn failover_mut(&mut self) -> &mut Failover {
        self.failover.get_or_insert_default()
    }

    /// Notes that a lane is lost, and whether data was stuck in it. Its path may have its next lane already.
    pub fn note_lane_lost(&mut self, lost: LaneIx, loss: Loss, had_data: bool, table: &LaneTable) {
        let failover = self.failover.get_or_insert_default();
        failover.lane_lost(table[lost].route().port, &table[lost].info().path, loss, had_data);
        for &lane in self.lanes.active().iter().filter(|&&lane| lane != lost) {
            failover.lane_found(table[lane].route().port, &table[lane].info().path);
        }
    }

    /// Whether a lost lane may be replaced.
    pub fn may_fail_over(&self) -> bool {
        self.lifecycle.is_needed_by_peer() && self.tx.retains() && !self.failover().is_some_and(Failover::is_exhausted)
    }

    /// Whether to search for another lane, rather than fail, when the last is lost in this way.
    pub fn outlives_last_lane(&self, loss: Loss) -> bool {
        // A peer closes a stalled lane as soon as a new one has joined there, which may be before it does here.
        let is_expected = !self.lanes.pending().is_empty()
            || self.failover().unwrap_or(&Failover::default()).expects_another_path(loss);
        is_expected && self.may_fail_over()
    }

    /// Whether all that was sent to the peer would survive this process.
    pub fn is_settled(&self, ports: &mut Ports) -> bool {
        match self.tx.route() {
            Some(Route { port, slot }) => {
                self.outbox.next_control().is_none() && !self.tx.must_resend() && ports[port].is_settled(slot)
            }
            // A hello or a search is under way, or there is nothing to wait for.
            None => self.lanes.primary().is_none() && !self.tx.retains(),
        }
    }
}
