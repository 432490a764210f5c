//! Going on without a lane that has stalled, was lost or is retired by its port, and getting a lost one back.
//!
//! All of these need the connection to retain what it sends. A lost lane is closed before anything that was in it is sent
//! again, since the agenda's actions come first.

use std::collections::VecDeque;
use std::time::Instant;

use weftline_core::report::{PathReport, PathState};
use weftline_core::{Error, ErrorKind};

use super::parts::Parts;
use super::{connect, finish, rndv_send};
use crate::agenda::Action;
use crate::connection::{Event, Flight, Loss, Stage};
use crate::index::{LaneIx, PeerIx, PortIx};
use crate::log::{self, Concern};
use crate::timers::Timer;
use crate::wire::{Fault, Frame, Stamp};

fn shared_ports(parts: &Parts, peer: PeerIx) -> Vec<PortIx> {
    parts.local.ports_shared_with(parts.peers[peer].address()).collect()
}

fn make_primary(parts: &mut Parts, peer: PeerIx, lane: LaneIx) {
    parts.peers[peer].connection.set_primary(Some(lane), &mut parts.lanes);
    parts.agenda.mark_ready(peer);
}

/// Puts a lane that has just joined to use. It becomes the primary if it is the only one, or the best by its nature.
pub fn lane_joined(parts: &mut Parts, peer: PeerIx, lane: LaneIx) {
    let connection = &mut parts.peers[peer].connection;
    if connection.failover().is_some() {
        connection.failover_mut().lane_found(parts.lanes[lane].route().port, &parts.lanes[lane].info().path);
    }
    let takes_over = match connection.lanes.primary() {
        Some(_) => connection.tx.retains() && connection.lanes.outranks_primary(lane, &parts.lanes),
        None => !connection.lifecycle.is_draining(),
    };
    if takes_over {
        let transport = |lane: LaneIx| parts.local.transport_name(parts.lanes[lane].route().port);
        if parts.peers[peer].connection.lanes.primary().is_some_and(|primary| transport(primary) != transport(lane)) {
            log::info(|| {
                format!("{} has moved to {} {}", parts.peers[peer], transport(lane), parts.lanes[lane].info().path)
            });
        }
        make_primary(parts, peer, lane);
    }
    parts.agenda.mark_ready(peer);
}

/// Moves the ordered frames to another lane if striping has shown it to be far faster.
pub fn prefer_the_fastest(parts: &mut Parts, peer: PeerIx, now: Instant) {
    let lanes = &parts.peers[peer].connection.lanes;
    let Some(gauge) = lanes.primary().map(|primary| parts.lanes[primary].gauge()) else { return };
    let is_far_faster = |&lane: &LaneIx| {
        lanes.is_beside_primary(lane, &parts.lanes) && gauge.is_far_slower_than(parts.lanes[lane].gauge(), now)
    };
    if let Some(lane) = lanes.active().iter().copied().find(is_far_faster) {
        make_primary(parts, peer, lane);
    } else if lanes.active().len() > 1 && gauge.is_on_trial(now) {
        parts.timers.watch(peer);
    }
}

/// Takes the acknowledgement of the ordered frames before `next`, and of `chunks` more on this lane.
pub fn on_ack(parts: &mut Parts, peer: PeerIx, lane: LaneIx, next: Stamp, chunks: u64) -> Result<(), Fault> {
    const TOO_MUCH: &str = "an acknowledgement of more than was sent";
    let connection = &mut parts.peers[peer].connection;
    let mut bytes = connection.tx.acknowledge(next).ok_or(TOO_MUCH)?;
    if let Some(primary) = connection.lanes.primary() {
        finish::flushed(parts, peer, parts.lanes[primary].flushed());
    }
    let connection = &mut parts.peers[peer].connection;
    let now = (chunks > 0).then(|| parts.timers.now());
    if let Some(now) = now {
        bytes += parts.lanes[lane].land(chunks, now).ok_or(TOO_MUCH)?;
    }
    if connection.failover().is_some() {
        let in_flight = connection.lanes.active().iter().any(|&lane| parts.lanes[lane].has_flights());
        let is_drained = !in_flight && !connection.tx.has_unacknowledged() && connection.outbox.stream_bytes() == 0;
        connection.failover_mut().delivered(bytes, is_drained);
    }
    if now.is_none() && !connection.tx.has_unacknowledged() {
        connection.trim(&mut parts.lanes);
    }
    if let Some(now) = now {
        prefer_the_fastest(parts, peer, now);
    }
    Ok(())
}

/// Gives up the peer's stalled lanes if another can take over, and otherwise dials for such a one.
///
/// A lane can take over only if the peer is known to have it, and to retain its frames. Otherwise the peer might see
/// its only lane hang up, or lose frames that it cannot send again.
pub fn drop_stalled_lanes(parts: &mut Parts, peer: PeerIx) {
    let connection = &parts.peers[peer].connection;
    let (stalled, others): (Vec<LaneIx>, Vec<LaneIx>) =
        connection.lanes.active().iter().partition(|&&lane| parts.lanes[lane].stall().is_some());
    if !connection.tx.retains() || stalled.is_empty() {
        return;
    }
    if !others.iter().any(|&lane| parts.lanes[lane].can_take_over()) {
        return redial_later(parts, peer);
    }
    for lane in stalled {
        let cause = format!("stalled: {}", parts.lanes[lane].stall().unwrap_or_default());
        lane_lost(parts, lane, Loss::Stalled, &cause);
    }
}

/// Moves a connection's traffic off a lane that its port wants back. Returns false if no other lane of that port can
/// take over.
pub fn start_retiring(parts: &mut Parts, lane: LaneIx) -> bool {
    let Stage::Active(peer) = parts.lanes[lane].stage() else { return false };
    let (connection, port) = (&parts.peers[peer].connection, parts.lanes[lane].route().port);
    let is_heir = |&other: &LaneIx| {
        other != lane && parts.lanes[other].route().port == port && parts.lanes[other].can_take_over()
    };
    if !connection.lifecycle.is_open() || !connection.tx.retains() || !connection.lanes.active().iter().any(is_heir) {
        return false;
    }
    parts.lanes[lane].retire();
    if let Some(best) = connection.lanes.best(&parts.lanes).filter(|_| connection.lanes.primary() == Some(lane)) {
        make_primary(parts, peer, best);
    }
    true
}

/// Closes a lane that was retiring. It counts as lost only if the lane that took over has been lost meanwhile.
pub fn lane_retired(parts: &mut Parts, lane: LaneIx) {
    match parts.lanes[lane].stage() {
        Stage::Active(peer) if parts.peers[peer].connection.lanes.primary() != Some(lane) => {
            let flights = parts.lanes[lane].take_flights();
            connect::close_lane(parts, peer, lane);
            send_again(parts, peer, flights);
        }
        _ => lane_lost(parts, lane, Loss::PathDied, "it was retired, and the lane that took over is lost"),
    }
}

/// Queues the unacknowledged chunks of a lane that is gone.
fn send_again(parts: &mut Parts, peer: PeerIx, flights: VecDeque<Flight>) {
    for flight in flights.into_iter().rev() {
        rndv_send::queue_chunks(parts, peer, flight.send, flight.range);
    }
}

/// The peer says that it has given up the lane with this token.
pub fn on_lane_lost(parts: &mut Parts, peer: PeerIx, token: u64) {
    let lanes = parts.peers[peer].connection.lanes.active();
    if let Some(&lane) = lanes.iter().find(|&&lane| parts.lanes[lane].info().token == token) {
        lane_lost(parts, lane, Loss::PathDied, "the peer gave it up");
    }
}

pub fn lane_lost(parts: &mut Parts, lane: LaneIx, loss: Loss, cause: &str) {
    match parts.lanes[lane].stage() {
        Stage::Active(peer) => active_lane_lost(parts, peer, lane, loss, cause),
        Stage::Pending(peer) => {
            let connection = &mut parts.peers[peer].connection;
            // The lane may have joined at the other end, which may have given up another for it.
            if connection.may_fail_over() {
                connection.note_lane_lost(lane, loss, false, &parts.lanes);
                redial_later(parts, peer);
            }
            drop_pending_lane(parts, peer, lane, cause);
        }
        Stage::Refused => {
            parts.lanes.abandon_refusal(lane);
            parts.agenda.push(Action::CloseLane(lane));
        }
        Stage::Closing => {}
    }
}

/// Closes a lane that has not joined. A peer that now has no way in or out is dialled again, a few times.
pub fn drop_pending_lane(parts: &mut Parts, peer: PeerIx, lane: LaneIx, cause: &str) {
    connect::close_lane(parts, peer, lane);
    let record = &parts.peers[peer];
    let connection = &record.connection;
    if !connection.lanes.pending().is_empty() || !connection.lanes.active().is_empty() {
        return;
    }
    if connection.lifecycle.wants_lanes() {
        let error = Error::new(ErrorKind::PeerFailed, format!("{record} failed while connecting: {cause}"));
        connect::handle(parts, peer, Event::PendingLaneLost { error, ports: shared_ports(parts, peer) });
    } else if !record.is_known() {
        connect::forget(parts, peer);
    }
}

fn active_lane_lost(parts: &mut Parts, peer: PeerIx, index: LaneIx, loss: Loss, cause: &str) {
    let (record, lane) = (&mut parts.peers[peer], &mut parts.lanes[index]);
    let (port, token) = (lane.route().port, lane.info().token);
    let report = PathReport::new(parts.local.transport_name(port), &lane.info().path, PathState::Failed, cause);
    let kind = if loss == Loss::Violation { ErrorKind::Protocol } else { ErrorKind::PeerFailed };
    let error = Error::new(kind, format!("{record} failed: {report}"));
    // A peer that leaves or dies ends all its lanes, one after the other.
    let is_rail_lost = matches!(loss, Loss::Stalled | Loss::PathDied | Loss::Silent);
    if is_rail_lost && record.connection.may_fail_over() {
        let device = report.path.split(' ').next().unwrap_or_default().into();
        parts.warnings.once(Concern::LostRail(device), || format!("lost a rail to {record}: {report}"));
    }
    let connection = &mut record.connection;
    connection.lanes.note_lost_path(report);
    if loss == Loss::Violation || (connection.lanes.active() == [index] && !connection.outlives_last_lane(loss)) {
        return connect::fail(parts, peer, error);
    }

    let (was_primary, flights) = (connection.lanes.primary() == Some(index), lane.take_flights());
    let retains = connection.tx.retains();
    if retains {
        let had_data = !flights.is_empty() || (was_primary && connection.tx.has_unacknowledged());
        connection.note_lane_lost(index, loss, had_data, &parts.lanes);
    }
    if was_primary {
        connection.set_primary(None, &mut parts.lanes);
    }
    connect::close_lane(parts, peer, index);
    if retains {
        redial_later(parts, peer);
    }
    send_again(parts, peer, flights);
    parts.send_control(peer, Frame::LaneLost { token });
    match parts.peers[peer].connection.lanes.best(&parts.lanes) {
        _ if !was_primary => {}
        _ if !retains => _ = connect::handle(parts, peer, Event::PrimaryLost(error)),
        Some(best) => make_primary(parts, peer, best),
        None => _ = connect::handle(parts, peer, Event::LastLaneLost { error, ports: shared_ports(parts, peer) }),
    }
}

fn redial_later(parts: &mut Parts, peer: PeerIx) {
    if !parts.timers.is_running(Timer::Redial(peer)) {
        let pause = parts.peers[peer].connection.failover_mut().next_pause();
        parts.timers.start(Timer::Redial(peer), pause);
    }
}

/// Dials the rails that the peer has lost, or every port if all its lanes have stalled.
pub fn redial(parts: &mut Parts, peer: PeerIx) {
    let mut ports = shared_ports(parts, peer);
    let connection = &mut parts.peers[peer].connection;
    if !connection.lanes.are_all_stalled(&parts.lanes) {
        // A port that has a spare lane opens its other lanes when the traffic asks for them.
        let lanes = || connection.lanes.active().iter().map(|&lane| &parts.lanes[lane]);
        let has_spare = |port| lanes().any(|lane| lane.route().port == port && lane.info().is_spare);
        let is_missed = |port| connection.failover().is_some_and(|failover| failover.misses_lane_of(port));
        ports.retain(|&port| is_missed(port) && !has_spare(port));
    }
    if ports.is_empty() || !connection.may_fail_over() {
        return;
    }
    // A search has asked every port already.
    if !connection.lifecycle.is_searching() {
        for port in ports {
            parts.agenda.push(Action::Redial { peer, port });
        }
    }
    redial_later(parts, peer);
}
