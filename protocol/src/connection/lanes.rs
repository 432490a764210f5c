//! A worker's table of lanes, and each connection's set of them. A lane's stage changes only here, together with the
//! list that holds it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use slab::Slab;
use weftline_core::WorkerId;
use weftline_core::report::PathReport;
use weftline_core::transport::LaneInfo;

use super::lane::{Lane, Route, Stage, Traffic};
use crate::index::{LaneIx, PeerIx, PortIx};
use crate::ports::Ports;
use crate::wire::Bound;

/// How long a refusal may take to arrive.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// Refused lanes that may be open at once. Beyond that the oldest are closed.
const MAX_REFUSED: usize = 256;
const MAX_LOST_PATHS: usize = 16;

/// What some lanes have carried together.
#[derive(Clone, Default)]
pub struct Total {
    lanes: u64,
    sent: u64,
    received: u64,
}

impl Total {
    pub fn add_lane(&mut self, (sent, received): (Traffic, Traffic)) {
        self.lanes += 1;
        self.sent += sent.bytes();
        self.received += received.bytes();
    }
}

impl fmt::Display for Total {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lanes, sent, received } = self;
        write!(f, "{sent} bytes out and {received} in, on {lanes} lane{}", if *lanes == 1 { "" } else { "s" })
    }
}

#[derive(Default)]
pub struct LaneTable {
    lanes: Slab<Lane>,
    /// The refused lanes, oldest first, each with the time at which to close it at the latest.
    refused: Vec<(LaneIx, Instant)>,
    closed: BTreeMap<PortIx, Total>,
}

impl LaneTable {
    /// Adds a lane, which the caller then gives to a [`LaneSet`] or refuses.
    pub fn add(&mut self, route: Route, info: LaneInfo) -> LaneIx {
        LaneIx::new(self.lanes.insert(Lane::new(Stage::Closing, route, info)))
    }

    pub fn get_mut(&mut self, lane: LaneIx) -> Option<&mut Lane> {
        self.lanes.get_mut(lane.get())
    }

    pub fn close(&mut self, lane: LaneIx, ports: &mut Ports) {
        let lane = self.lanes.remove(lane.get());
        let Route { port, slot } = lane.route();
        self.closed.entry(port).or_default().add_lane((lane.sent(), lane.received()));
        ports[port].close(slot);
    }

    /// What the lanes that were closed have carried, for each port.
    pub fn closed(&self) -> &BTreeMap<PortIx, Total> {
        &self.closed
    }

    /// Has a lane that is in no set tell its caller which limit keeps it out.
    pub fn refuse(&mut self, lane: LaneIx, bound: Bound, limit: usize, now: Instant) {
        self[lane].set_stage(Stage::Refused);
        self[lane].queue_refusal(bound, limit);
        self.refused.push((lane, now + REFUSAL_TIME));
    }

    pub fn is_refusing(&self) -> bool {
        !self.refused.is_empty()
    }

    /// Gives up the refusal of a lane that is lost. The caller has the lane closed.
    pub fn abandon_refusal(&mut self, lane: LaneIx) {
        self.refused.retain(|(refused, _)| *refused != lane);
        self[lane].set_stage(Stage::Closing);
    }

    /// Sends the refusals that have room, and closes the lanes whose refusal has arrived or is overdue.
    pub fn send_refusals(&mut self, ports: &mut Ports, now: Instant) {
        let excess = self.refused.len().saturating_sub(MAX_REFUSED);
        for (place, (index, deadline)) in std::mem::take(&mut self.refused).into_iter().enumerate() {
            let lane = &mut self[index];
            let arrived = lane.send_first_frame(ports) && ports[lane.route().port].is_settled(lane.route().slot);
            if arrived || place < excess || now >= deadline || lane.stall().is_some() {
                self.close(index, ports);
            } else {
                self.refused.push((index, deadline));
            }
        }
    }

    /// Closes a worker's refused lanes now, since a port neither dials nor forgets a peer to which it has a lane.
    pub fn close_refused(&mut self, worker: WorkerId, ports: &mut Ports) {
        let is_its = |(lane, _): &mut (LaneIx, Instant)| self.lanes[lane.get()].info().peer.id() == worker;
        for (lane, _) in self.refused.extract_if(.., is_its).collect::<Vec<_>>() {
            self[lane].send_first_frame(ports);
            self.close(lane, ports);
        }
    }
}

impl Index<LaneIx> for LaneTable {
    type Output = Lane;

    #[inline(always)]
    fn index(&self, lane: LaneIx) -> &Lane {
        &self.lanes[lane.get()]
    }
}

impl IndexMut<LaneIx> for LaneTable {
    #[inline(always)]
    fn index_mut(&mut self, lane: LaneIx) -> &mut Lane {
        &mut self.lanes[lane.get()]
    }
}

/// A lane's worth by its nature: its transport, its standing there, its link's speed, and its transport's preference.
fn rank(lane: &Lane) -> impl Ord + use<> {
    (Reverse(lane.route().port), lane.standing(), lane.info().bandwidth, Reverse(lane.info().preference))
}

/// One peer's lanes.
#[derive(Default)]
pub struct LaneSet {
    active: Vec<LaneIx>,
    pending: Vec<LaneIx>,
    /// The active lane that carries our ordered frames.
    primary: Option<LaneIx>,
    /// The lanes that this connection or the last has lost, with the reasons.
    lost_paths: Vec<PathReport>,
}

impl LaneSet {
    pub fn active(&self) -> &[LaneIx] {
        &self.active
    }

    pub fn pending(&self) -> &[LaneIx] {
        &self.pending
    }

    pub fn primary(&self) -> Option<LaneIx> {
        self.primary
    }

    pub(super) fn set_primary(&mut self, lane: Option<LaneIx>) {
        debug_assert!(lane.is_none_or(|lane| self.active.contains(&lane)));
        self.primary = lane;
    }

    pub fn add_pending(&mut self, lane: LaneIx, peer: PeerIx, table: &mut LaneTable) {
        table[lane].set_stage(Stage::Pending(peer));
        self.pending.push(lane);
    }

    pub fn activate(&mut self, lane: LaneIx, peer: PeerIx, table: &mut LaneTable) {
        self.pending.retain(|&other| other != lane);
        self.pending.shrink_to_fit();
        table[lane].set_stage(Stage::Active(peer));
        self.active.push(lane);
    }

    /// Takes out a lane that is not the primary. The caller has it closed, or refuses it.
    pub fn remove(&mut self, lane: LaneIx, table: &mut LaneTable) {
        debug_assert_ne!(self.primary, Some(lane));
        self.active.retain(|&other| other != lane);
        self.pending.retain(|&other| other != lane);
        table[lane].set_stage(Stage::Closing);
    }

    /// Whether `lane` is better than the primary by its nature.
    pub fn outranks_primary(&self, lane: LaneIx, table: &LaneTable) -> bool {
        self.primary.is_none_or(|primary| rank(&table[lane]) > rank(&table[primary]))
    }

    /// Whether the lane has the primary's transport and standing. Only those share large messages: TCP beside RDMA is
    /// a spare, and so are datagrams beside a reliable connection.
    pub fn is_beside_primary(&self, lane: LaneIx, table: &LaneTable) -> bool {
        let class = |lane: LaneIx| (table[lane].route().port, table[lane].standing());
        self.primary.is_none_or(|primary| class(primary) == class(lane))
    }

    /// The active lane that is best suited to be the primary.
    pub fn best(&self, table: &LaneTable) -> Option<LaneIx> {
        self.active.iter().copied().max_by_key(|&lane| {
            let lane = &table[lane];
            let rate = lane.gauge().rate().map(|rate| rate as u64);
            (lane.stall().is_none(), rank(lane), rate)
        })
    }

    pub fn are_all_stalled(&self, table: &LaneTable) -> bool {
        self.active.iter().all(|&lane| table[lane].stall().is_some())
    }

    pub fn lost_paths(&self) -> &[PathReport] {
        &self.lost_paths
    }

    pub fn note_lost_path(&mut self, report: PathReport) {
        self.lost_paths.retain(|earlier| earlier.path != report.path);
        if self.lost_paths.len() < MAX_LOST_PATHS {
            self.lost_paths.push(report);
        }
    }

    pub fn clear_lost_paths(&mut self) {
        self.lost_paths = Vec::new();
    }
}
