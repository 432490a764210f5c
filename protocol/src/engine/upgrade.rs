//! Moving a connection that began on a worse transport to RDMA, once that works.
//!
//! Both sides dial, at growing pauses. The new lane joins as a further rail does, and so takes over as the primary.

use weftline_core::report::PathState;

use super::parts::Parts;
use crate::agenda::Action;
use crate::index::{PeerIx, PortIx};
use crate::log::Concern;
use crate::ports::Ports;
use crate::timers::Timer;

/// The RDMA ports that rank above every lane of the connection. One that has lost a lane is left to failover.
fn better_ports(parts: &Parts, peer: PeerIx) -> Vec<PortIx> {
    let (address, connection) = (parts.peers[peer].address(), &parts.peers[peer].connection);
    if !connection.may_fail_over() || address.id() == parts.local.address().id() {
        return Vec::new();
    }
    let best = connection.lanes.active().iter().map(|&lane| parts.lanes[lane].route().port).min();
    let is_missed = |port| connection.failover().is_some_and(|failover| failover.misses_lane_of(port));
    let shared = parts.local.ports_shared_with(address);
    shared.filter(|&port| Some(port) < best && parts.local.fails_alone(port) && !is_missed(port)).collect()
}

/// Has the better ports dial after a pause, if there are any.
pub fn schedule(parts: &mut Parts, peer: PeerIx) {
    if !parts.timers.is_running(Timer::Upgrade(peer)) && !better_ports(parts, peer).is_empty() {
        let pause = parts.peers[peer].connection.failover_mut().next_upgrade_pause();
        parts.timers.start(Timer::Upgrade(peer), pause);
    }
}

pub fn dial(parts: &mut Parts, peer: PeerIx) {
    let connection = &mut parts.peers[peer].connection;
    let frames = connection.tx.traffic().frames();
    if !connection.failover_mut().wants_upgrade(frames) {
        return schedule(parts, peer);
    }
    for port in better_ports(parts, peer) {
        parts.agenda.push(Action::Redial { peer, port });
    }
}

/// Takes the news that a port cannot reach the peer.
pub fn on_unreachable(parts: &mut Parts, peer: PeerIx, port: PortIx) {
    if better_ports(parts, peer).contains(&port) {
        parts.agenda.push(Action::ExplainUpgrade { peer, port });
        schedule(parts, peer);
    }
}

/// Logs why the connection has not moved to this port.
pub fn explain(parts: &mut Parts, ports: &Ports, peer: PeerIx, port: PortIx) {
    let record = &parts.peers[peer];
    let paths = ports[port].paths(record.address());
    let path = paths.iter().min_by_key(|path| path.state == PathState::Rejected);
    if let Some((path, primary)) = path.zip(record.connection.lanes.primary()) {
        let transport = parts.local.transport_name(parts.lanes[primary].route().port);
        let text = || format!("{record} stays on {transport}, until a later try of {} works: {path}", path.transport);
        parts.warnings.once(Concern::PassedOver(path.transport), text);
    }
}
