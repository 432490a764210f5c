//! The account of a peer's paths: those in use, and why each other one is not.

use weftline_core::report::{PathReport, PathState};
use weftline_core::{Error, ErrorKind};

use super::parts::Parts;
use crate::connection::Traffic;
use crate::index::{LaneIx, PeerIx};
use crate::log::{self, Concern};
use crate::ports::Ports;

/// An error lists this many paths, those that were tried first.
const PATHS_IN_ERROR: usize = 24;

/// The paths that an endpoint uses, and those that it does not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointReport {
    /// The paths in use.
    pub lanes: Vec<LaneReport>,
    /// Every other path that was considered, with the reason.
    pub unused: Vec<PathReport>,
}

/// A path in use. Its counters include the protocol's own frames and heads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaneReport {
    /// The transport's name.
    pub transport: &'static str,
    /// The device and the two ends.
    pub path: String,
    /// Whether this is the primary lane, which carries small messages.
    pub primary: bool,
    /// The device's nominal speed in bytes a second, where it has one.
    pub link_bandwidth: Option<u64>,
    /// The bytes a second that it lately delivered. It is measured only where messages are striped.
    pub measured_bandwidth: Option<u64>,
    /// Frames sent.
    pub frames_sent: u64,
    /// Bytes sent in frames, or written by its device.
    pub bytes_sent: u64,
    /// Frames received.
    pub frames_received: u64,
    /// Bytes received in frames, or read by its device.
    pub bytes_received: u64,
}

/// What an active lane has sent and received.
pub fn traffic(parts: &Parts, peer: PeerIx, index: LaneIx) -> (Traffic, Traffic) {
    let (lane, connection) = (&parts.lanes[index], &parts.peers[peer].connection);
    if connection.lanes.primary() == Some(index) {
        (lane.sent().plus(connection.tx.traffic()), lane.received().plus(connection.rx.ring_traffic()))
    } else {
        (lane.sent(), lane.received())
    }
}

/// What each transport has carried in this worker's life, in words.
pub fn carried(parts: &Parts) -> String {
    let mut totals = parts.lanes.closed().clone();
    for peer in parts.peers.indices() {
        for &lane in parts.peers[peer].connection.lanes.active() {
            totals.entry(parts.lanes[lane].route().port).or_default().add_lane(traffic(parts, peer, lane));
        }
    }
    let describe = |(&port, total)| format!("{} carried {total}", parts.local.transport_name(port));
    if totals.is_empty() {
        "it had no connection".into()
    } else {
        totals.iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}

/// Logs a new connection, and warns if a better transport was tried for it in vain, or a limit keeps a rail out.
pub fn announce(parts: &mut Parts, ports: &Ports, peer: PeerIx) {
    let record = &parts.peers[peer];
    let Some(lane) = record.connection.lanes.primary().map(|lane| &parts.lanes[lane]) else { return };
    let (port, transport) = (lane.route().port, parts.local.transport_name(lane.route().port));
    log::debug(|| format!("connected to {record} over {transport} {}", lane.info().path));
    let better = parts.local.ports_shared_with(record.address()).take_while(|&better| better < port);
    let mut paths = better.flat_map(|better| ports[better].paths(record.address()));
    if let Some(path) = paths.find(|path| matches!(path.state, PathState::Failed | PathState::Exhausted)) {
        let text = || format!("{record} is reached over {transport}, although both have {}: {path}", path.transport);
        parts.warnings.once(Concern::PassedOver(path.transport), text);
    }
    if parts.local.fails_alone(port) {
        for path in ports[port].paths(record.address()).into_iter().filter(|path| path.state == PathState::Exhausted) {
            parts.warnings.once(Concern::LostRail(path.path.clone()), || format!("a rail is not used: {path}"));
        }
    }
}

pub fn of(parts: &Parts, ports: &Ports, peer: PeerIx) -> EndpointReport {
    let connection = &parts.peers[peer].connection;
    let describe = |&index: &LaneIx| {
        let (lane, primary) = (&parts.lanes[index], connection.lanes.primary() == Some(index));
        let (sent, received) = traffic(parts, peer, index);
        LaneReport {
            transport: parts.local.transport_name(lane.route().port),
            path: lane.info().path.clone(),
            primary,
            link_bandwidth: Some(lane.info().bandwidth).filter(|&speed| speed > 0),
            measured_bandwidth: lane.gauge().rate().map(|rate| rate as u64),
            frames_sent: sent.frames(),
            bytes_sent: sent.bytes(),
            frames_received: received.frames(),
            bytes_received: received.bytes(),
        }
    };
    let lanes = connection.lanes.active().iter().map(describe).collect();
    EndpointReport { lanes, unused: unused_paths(parts, ports, peer) }
}

/// Every path to the peer that is not a lane, with the reason.
fn unused_paths(parts: &Parts, ports: &Ports, peer: PeerIx) -> Vec<PathReport> {
    let (address, set) = (parts.peers[peer].address(), &parts.peers[peer].connection.lanes);
    let lanes = || set.active().iter().map(|&lane| &parts.lanes[lane]);
    let is_back = |lost: &PathReport| lanes().any(|lane| lane.info().path == lost.path);
    let was_lane = |path: &PathReport| {
        set.lost_paths().iter().any(|lost| (lost.transport, &lost.path) == (path.transport, &path.path))
    };
    let mut paths: Vec<_> = set.lost_paths().iter().filter(|lost| !is_back(lost)).cloned().collect();
    for (place, transport) in parts.local.context().0.transports.iter().enumerate() {
        let port = parts.local.port_of(place);
        let found = port.map(|port| ports[port].paths(address)).unwrap_or_default();
        let reason = match (port, &transport.domain, set.primary()) {
            (None, Err(why), _) => Some(why.clone()),
            (None, Ok(_), _) => Some("this worker could not open it".into()),
            _ if address.hints(transport.wire_id).next().is_none() => {
                Some("the peer's address does not offer it".into())
            }
            (Some(port), _, Some(primary)) if found.is_empty() && lanes().all(|lane| lane.route().port != port) => {
                let winner = parts.local.transport_name(parts.lanes[primary].route().port);
                Some(format!("not tried, as {winner} connected first"))
            }
            _ => None,
        };
        paths.extend(reason.map(|reason| PathReport::new(transport.name, "", PathState::Rejected, reason)));
        paths.extend(found.into_iter().filter(|path| !was_lane(path)));
    }
    paths
}

/// What has become of each path that was tried for the peer, in words.
pub fn tried_paths(parts: &Parts, ports: &Ports, peer: PeerIx) -> String {
    let tried = unused_paths(parts, ports, peer).into_iter().filter(|path| path.state != PathState::Rejected);
    tried.map(|path| path.to_string()).collect::<Vec<_>>().join("; ")
}

/// The error for a peer that no port could reach.
pub fn unreachable(parts: &Parts, ports: &Ports, peer: PeerIx) -> Error {
    let mut paths = unused_paths(parts, ports, peer);
    paths.sort_by_key(|path| path.state == PathState::Rejected);
    let mut message = format!("cannot reach {}:", parts.peers[peer]);
    message.extend(paths.iter().take(PATHS_IN_ERROR).map(|path| format!("\n  {path}")));
    if paths.len() > PATHS_IN_ERROR {
        message += &format!("\n  and {} more paths, which the endpoint's report lists", paths.len() - PATHS_IN_ERROR);
    }
    let is_at_limit = paths.iter().any(|path| path.state == PathState::Exhausted);
    Error::new(if is_at_limit { ErrorKind::Refused } else { ErrorKind::Unreachable }, message)
}
