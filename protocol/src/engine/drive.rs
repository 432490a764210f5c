//! The one place that carries out the agenda and fires the timers.

use std::time::Instant;

use weftline_core::transport::Urgency;

use super::parts::Parts;
use super::{connect, failover, flow, report, rndv_receive, rndv_send, transmit, upgrade};
use crate::agenda::Action;
use crate::connection::{Event, Stage};
use crate::index::PeerIx;
use crate::ports::Ports;
use crate::timers::Timer;
use crate::unwind::without_unwinding;

/// Carries out what has been added to the agenda, if anything has. Every call into the engine ends with this, which is
/// what makes it sound to finish a request in the same breath as queueing the action that takes its buffer back.
/// Returns whether anything moved.
#[inline(always)]
pub fn catch_up(parts: &mut Parts, ports: &mut Ports) -> bool {
    parts.agenda.has_news() && pump(parts, ports)
}

/// As `catch_up`, and tries again all that was waiting for a poll. Returns whether anything moved.
#[inline(never)]
pub fn retry(parts: &mut Parts, ports: &mut Ports) -> bool {
    parts.agenda.retry();
    pump(parts, ports)
}

#[inline(never)]
fn pump(parts: &mut Parts, ports: &mut Ports) -> bool {
    without_unwinding(|| {
        let mut moved = false;
        loop {
            while let Some(action) = parts.agenda.next_action() {
                moved |= act(parts, ports, action);
            }
            let Some(peer) = parts.agenda.next_ready() else {
                parts.requests.drop_retired();
                return moved;
            };
            moved |= transmit::to_peer(parts, ports, peer, Urgency::Now);
        }
    })
}

/// Returns whether anything moved.
fn act(parts: &mut Parts, ports: &mut Ports, action: Action) -> bool {
    match action {
        Action::Dial { peer, failed } => connect::dial(parts, ports, peer, failed),
        Action::Redial { peer, port } => {
            if parts.peers[peer].connection.lifecycle.is_live() {
                connect::ask_port(parts, ports, peer, port);
            }
        }
        Action::StopDialing(worker) => {
            for (_, port) in ports.iter_mut() {
                port.stop_connecting(worker);
            }
        }
        // The peer may have been added again since.
        Action::Forget(worker) if parts.peers.find(worker).is_some() => {}
        Action::Forget(worker) => {
            parts.lanes.close_refused(worker, ports);
            for (_, port) in ports.iter_mut() {
                port.forget(worker);
            }
        }
        Action::SendHello(index) => {
            let Some(lane) = parts.lanes.get_mut(index) else { return true };
            let is_sent = lane.send_first_frame(ports);
            match (is_sent, lane.stage()) {
                (true, Stage::Active(peer)) => parts.agenda.mark_ready(peer),
                (false, Stage::Active(peer)) => {
                    parts.peers[peer].connection.wait_for_hello(index, &mut parts.lanes);
                    parts.agenda.retry_at_next_poll(action);
                }
                (false, Stage::Pending(_)) => parts.agenda.retry_at_next_poll(action),
                _ => {}
            }
            return is_sent;
        }
        Action::Announce(peer) => report::announce(parts, ports, peer),
        Action::ExplainUpgrade { peer, port } => upgrade::explain(parts, ports, peer, port),
        Action::SendRefusals => parts.lanes.send_refusals(ports, parts.timers.now()),
        Action::CloseLane(lane) => parts.lanes.close(lane, ports),
        Action::Reclaim(peer) => parts.peers[peer].connection.reclaim(&parts.lanes, ports),
        Action::StartGet(receive) => rndv_receive::start_get(parts, ports, receive),
        Action::StopRma(request) => {
            for (_, port) in ports.iter_mut() {
                port.stop_access(request.to_wire());
            }
        }
        Action::Assist { send, invitation } => {
            if rndv_send::assist(parts, ports, send, invitation) {
                parts.agenda.retry_at_next_poll(action);
            }
        }
    }
    true
}

/// Looks at the watched peers, and fires the timers that are due.
pub fn maintain(parts: &mut Parts, ports: &mut Ports, now: Instant) {
    for peer in parts.timers.take_watched() {
        look_at(parts, ports, peer, now);
    }
    while let Some(timer) = parts.timers.next_expired(now) {
        match timer {
            Timer::Redial(peer) => failover::redial(parts, peer),
            Timer::Upgrade(peer) => upgrade::dial(parts, peer),
            Timer::CreditSweep => flow::sweep(parts),
            Timer::CreditWait(peer) => flow::warn_of_wait(parts, peer),
        }
    }
    parts.matcher.trim();
    if parts.lanes.is_refusing() {
        parts.lanes.send_refusals(ports, now);
    }
}

fn look_at(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, now: Instant) {
    let connection = &mut parts.peers[peer].connection;
    if connection.rx.tick() | connection.outbox.tick() {
        parts.timers.watch(peer);
    }
    connection.trim(&mut parts.lanes);
    parts.agenda.mark_ready(peer);
    let is_settled = connection.lifecycle.has_heard_both_goodbyes() && connection.is_settled(ports);
    failover::prefer_the_fastest(parts, peer, now);
    connect::handle(parts, peer, Event::Tick { is_settled });
}
