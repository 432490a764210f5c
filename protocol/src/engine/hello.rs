//! Admitting a new lane to a connection, or refusing it.
//!
//! A lane is pending until the two sides' hellos agree on its connection; see `Epochs`. Only the very first lane to a
//! peer cannot be mistaken, and is used at once. So the peer may be using a lane whose handshake has yet to end here,
//! and the opening of one lane never stops the dialling of another.

use weftline_core::transport::LaneInfo;
use weftline_core::{Error, ErrorKind};

use super::parts::Parts;
use super::{connect, failover, flow, upgrade};
use crate::agenda::Action;
use crate::connection::{Event, Loss, Route, Stage};
use crate::credit::MAX_LEFT_BEHIND;
use crate::events::PeerEvent;
use crate::index::{LaneIx, PeerIx};
use crate::wire::{Bound, Frame, Hello};

pub fn lane_opened(parts: &mut Parts, route: Route, info: LaneInfo) -> LaneIx {
    let (address, max_peers) = (info.peer.clone(), parts.local.context().0.max_peers);
    let lane = parts.lanes.add(route, info);
    if parts.peers.len() >= max_peers && parts.peers.find(address.id()).is_none() {
        refuse(parts, lane, Bound::Peers, max_peers);
        return lane;
    }
    let peer = connect::find_or_add(parts, &address);
    parts.peers[peer].learn_address(address);
    let connection = &mut parts.peers[peer].connection;
    connection.lanes.add_pending(lane, peer, &mut parts.lanes);
    if connection.epochs.is_first_contact() {
        join(parts, peer, lane);
    }
    if matches!(parts.lanes[lane].stage(), Stage::Active(_) | Stage::Pending(_)) {
        connect::say_hello(parts, peer, lane);
    }
    lane
}

fn refuse(parts: &mut Parts, lane: LaneIx, bound: Bound, limit: usize) {
    parts.lanes.refuse(lane, bound, limit, parts.timers.now());
    parts.agenda.push(Action::SendRefusals);
}

/// Takes a frame from a pending lane. Anything but a hello or a refusal is left over from a connection that has ended.
#[cold]
pub fn on_pending_frame(parts: &mut Parts, peer: PeerIx, lane: LaneIx, bytes: &[u8]) {
    match Frame::decode(bytes) {
        Ok((_, Frame::Hello(hello), _)) => on_hello(parts, peer, lane, &hello),
        Ok((_, Frame::Refused { bound, limit }, _)) => on_refused(parts, peer, lane, bound, limit),
        _ => {}
    }
}

pub fn on_hello(parts: &mut Parts, peer: PeerIx, lane: LaneIx, hello: &Hello) {
    let record = &parts.peers[peer];
    if record.connection.epochs.is_outdated_by(hello) {
        if record.connection.lifecycle.is_live() {
            let error = Error::new(ErrorKind::PeerFailed, format!("{record} has dropped the connection"));
            connect::fail(parts, peer, error);
        } else {
            // The other side has opened and ended a connection with our epoch, which never opened here.
            parts.peers.advance_epoch(peer);
            connect::say_hello_on_pending_lanes(parts, peer);
        }
    }
    let is_stale = parts.peers[peer].connection.epochs.is_stale(hello);
    match (parts.lanes[lane].stage(), is_stale) {
        (Stage::Active(_), true) => failover::lane_lost(parts, lane, Loss::HungUp, "its connection has ended"),
        (Stage::Pending(_), false) if !hello.wanted && !parts.lanes[lane].is_wanted() => {
            failover::drop_pending_lane(parts, peer, lane, "neither side wanted it");
        }
        (Stage::Pending(_), false) => join(parts, peer, lane),
        // After a stale hello on a pending lane, our own makes the other side start afresh, and it then sends another.
        _ => {}
    }
    if !is_stale && parts.lanes[lane].stage() == Stage::Active(peer) {
        confirm(parts, peer, lane, hello);
        parts.lanes[lane].note_hello(hello);
        failover::drop_stalled_lanes(parts, peer);
    }
}

/// Binds the connection to the peer's epoch. Hellos that have left without that epoch are repeated with it, since the
/// peer may have ended its connection, and would take those lanes for the start of its next.
fn confirm(parts: &mut Parts, peer: PeerIx, lane: LaneIx, hello: &Hello) {
    let connection = &mut parts.peers[peer].connection;
    if connection.epochs.is_confirmed() {
        return;
    }
    connection.epochs.confirm(hello);
    let lanes = connection.lanes.active().iter().chain(connection.lanes.pending());
    for other in lanes.copied().filter(|&other| other != lane).collect::<Vec<_>>() {
        connect::say_hello(parts, peer, other);
    }
}

/// Makes a pending lane one of the connection's, and opens the connection if need be.
fn join(parts: &mut Parts, peer: PeerIx, lane: LaneIx) {
    let is_leaving = parts.peers.is_leaving();
    let connection = &mut parts.peers[peer].connection;
    if !connection.lifecycle.is_live() {
        if is_leaving {
            return failover::drop_pending_lane(parts, peer, lane, "this worker is leaving");
        }
        if !connection.rx.credit().admits_connection(&parts.budget) {
            return refuse_for_unreceived_messages(parts, peer, lane);
        }
    }
    connection.lanes.activate(lane, peer, &mut parts.lanes);
    if connect::handle(parts, peer, Event::LaneJoined) {
        // The hellos of the other pending lanes have promised as much.
        let mut lanes = parts.peers[peer].connection.lanes.pending().iter().copied().chain([lane]);
        let retains = lanes.any(|lane| connect::has_spare_path(parts, peer, lane));
        parts.peers[peer].connection.open(retains, &mut parts.budget);
        parts.events.push(PeerEvent::Arrived(parts.peers[peer].make_known()));
        parts.agenda.push(Action::Announce(peer));
        flow::schedule_sweep(parts);
        upgrade::schedule(parts, peer);
    }
    failover::lane_joined(parts, peer, lane);
}

fn refuse_for_unreceived_messages(parts: &mut Parts, peer: PeerIx, lane: LaneIx) {
    parts.peers[peer].connection.lanes.remove(lane, &mut parts.lanes);
    refuse(parts, lane, Bound::LeftBehind, MAX_LEFT_BEHIND);
    let why = format!("its earlier connections left over {MAX_LEFT_BEHIND} bytes of messages");
    let cure = "WEFTLINE_RECEIVE_BUDGET is used up; receive them first";
    let message = format!("refused a connection with {}: {why}, and {cure}", parts.peers[peer]);
    connect::fail(parts, peer, Error::new(ErrorKind::Refused, message));
}

pub fn on_refused(parts: &mut Parts, peer: PeerIx, lane: LaneIx, bound: Bound, limit: u64) {
    let why = match bound {
        Bound::Peers => format!("it has {limit} peers, which is its WEFTLINE_MAX_PEERS"),
        Bound::LeftBehind => format!(
            "it has yet to receive over {limit} bytes from earlier connections, and its WEFTLINE_RECEIVE_BUDGET is used up"
        ),
    };
    let message = format!("{} refused the connection: {why}", parts.peers[peer]);
    let connection = &parts.peers[peer].connection;
    // Only its hello shows that the peer has accepted another lane, since the very first is used without one.
    let has_accepted_another = connection.epochs.is_confirmed() && !connection.lanes.active().is_empty();
    let is_pending = |parts: &Parts| parts.lanes[lane].stage() == Stage::Pending(peer);
    if connection.lifecycle.wants_lanes() && !(is_pending(parts) && has_accepted_another) {
        connect::fail(parts, peer, Error::new(ErrorKind::Refused, &message));
    }
    // The next dial would take the lane for a way in, and wait for a hello on it.
    if is_pending(parts) {
        failover::drop_pending_lane(parts, peer, lane, &message);
    }
}
