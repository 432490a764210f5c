//! Giving a peer's output to its lanes: acknowledgements, then frames that must go again, and then the classes of the
//! outbox in turn.

use weftline_core::transport::{Outcome, Urgency};

use super::parts::Parts;
use super::step::Step;
use super::{finish, rma_target, rndv_send, send_queue};
use crate::connection::{AnyBody, Class};
use crate::index::PeerIx;
use crate::ports::Ports;
use crate::wire::{Frame, MAX_HEAD};

/// One call gives no more than this to one peer, so that the others get their turn.
const MOST_AT_ONCE: usize = 4 << 20;

/// Sends what the peer's lanes have room for, the last queued send with `urgency`. If anything is left that waits only
/// for room, the next poll tries again. Returns whether anything moved.
pub fn to_peer(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, urgency: Urgency) -> bool {
    let connection = &mut parts.peers[peer].connection;
    if connection.tx.route().is_none() {
        if !connection.attach(&parts.lanes, ports) {
            return false;
        }
        // The sends that waited only for an earlier lane to let go of their buffers.
        finish::flushed(parts, peer, 0);
    }
    let connection = &parts.peers[peer].connection;
    let (mut moved, mut is_full) = (false, false);
    if connection.rx.peer_retains() || connection.tx.retains() {
        moved = acknowledge(parts, ports, peer);
        // A goodbye must not overtake an acknowledgement that has found no room, since a send may wait for that.
        is_full = parts.peers[peer].connection.rx.acknowledgement_is_due();
        moved |= !is_full && resend(parts, ports, peer);
    }
    let (mut sent, mut idle_classes) = (0, 0);
    while idle_classes < Class::COUNT && sent < MOST_AT_ONCE && !is_full {
        let step = match parts.peers[peer].connection.outbox.turn() {
            Class::Controls => send_control(parts, ports, peer),
            Class::GetReplies => rma_target::step(parts, ports, peer),
            Class::Sends => send_queue::step(parts, ports, peer, urgency),
            Class::TrySend if parts.peers[peer].connection.outbox.is_try_send_waiting() => Step::NoRoom,
            Class::TrySend => Step::Idle,
            Class::Chunks => rndv_send::step(parts, ports, peer),
        };
        let connection = &mut parts.peers[peer].connection;
        match step {
            Step::Sent(len) => {
                connection.outbox.charge(MAX_HEAD + len);
                sent += MAX_HEAD + len;
                idle_classes = 0;
                if !connection.outbox.has_output() && connection.tx.queue_len() == 0 {
                    break;
                }
            }
            Step::Idle => {
                connection.outbox.pass_turn();
                idle_classes += 1;
            }
            Step::NoRoom => is_full = true,
        }
    }
    if is_full {
        sent += stripe_over_other_lanes(parts, ports, peer);
    }
    let connection = &mut parts.peers[peer].connection;
    connection.tx.set_contended(is_full || sent >= MOST_AT_ONCE || connection.outbox.is_try_send_waiting());
    if is_full || sent >= MOST_AT_ONCE || connection.outbox.has_output() {
        parts.agenda.mark_blocked(peer);
    }
    moved || sent > 0
}

/// Keeps the other lanes busy with chunks while the primary has no room for the class whose turn it is.
fn stripe_over_other_lanes(parts: &mut Parts, ports: &mut Ports, peer: PeerIx) -> usize {
    let mut sent = 0;
    while sent < MOST_AT_ONCE
        && parts.peers[peer].connection.lanes.active().len() > 1
        && let Step::Sent(len) = rndv_send::step_beside_primary(parts, ports, peer)
    {
        sent += MAX_HEAD + len;
    }
    sent
}

#[inline]
fn send_control(parts: &mut Parts, ports: &mut Ports, peer: PeerIx) -> Step {
    let connection = &mut parts.peers[peer].connection;
    let Some(frame) = connection.outbox.next_control() else { return Step::Idle };
    if let Frame::PieceKey { send, len } = *frame {
        return rndv_send::send_piece_key(parts, ports, peer, send, len);
    }
    let urgency = if connection.outbox.control_count() > 1 { Urgency::Later } else { Urgency::Now };
    let key = match *frame {
        Frame::Key { region } => connection.tx.route().and_then(|route| parts.local.device_key(route.port, region)),
        _ => None,
    };
    let body = key.as_ref().map_or(AnyBody::Empty, |(wire_id, key)| AnyBody::Key(*wire_id, key));
    if matches!(connection.tx.send(ports, frame, &[], body, urgency), Ok(Outcome::Full)) {
        return Step::NoRoom;
    }
    connection.outbox.pop_control();
    Step::Sent(0)
}

/// Chunks are acknowledged on their own lane, so that a slow lane does not make a fast one look slow.
fn acknowledge(parts: &mut Parts, ports: &mut Ports, peer: PeerIx) -> bool {
    let connection = &mut parts.peers[peer].connection;
    let mut moved = false;
    for &index in connection.lanes.active() {
        let (lane, is_primary) = (&mut parts.lanes[index], connection.lanes.primary() == Some(index));
        if !(lane.owes_acknowledgement() || is_primary && connection.rx.acknowledgement_is_due()) {
            continue;
        }
        // It shares a packet with a control frame that is sure to follow.
        let is_followed = is_primary && connection.outbox.next_control().is_some() && !connection.tx.is_blocked();
        let urgency = if is_followed { Urgency::Later } else { Urgency::Now };
        if lane.acknowledge(ports, connection.rx.acknowledgement(), urgency) {
            moved = true;
            if is_primary {
                connection.rx.note_acknowledged();
            }
        } else {
            parts.agenda.mark_blocked(peer);
        }
    }
    moved
}

/// Repeats the unacknowledged frames on a new primary lane.
fn resend(parts: &mut Parts, ports: &mut Ports, peer: PeerIx) -> bool {
    let connection = &mut parts.peers[peer].connection;
    let Some(primary) = connection.lanes.primary().filter(|_| connection.tx.must_resend()) else { return false };
    let moved = connection.tx.resend(ports);
    if connection.tx.must_resend() {
        parts.agenda.mark_blocked(peer);
    }
    finish::flushed(parts, peer, parts.lanes[primary].flushed());
    moved
}
