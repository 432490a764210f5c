//! Drives each connection's `Lifecycle`: gives it events, and carries out their effects on the other parts.

use weftline_core::{Address, Error, ErrorKind};

use super::parts::Parts;
use super::{finish, flow, report};
use crate::agenda::Action;
use crate::connection::{Effect, Ending, Event};
use crate::events::PeerEvent;
use crate::index::{LaneIx, PeerIx, PortIx};
use crate::log;
use crate::message::PeerId;
use crate::ports::Ports;
use crate::requests::State;
use crate::timers::Timer;
use crate::wire::Frame;

/// Gives the peer's lifecycle an event. Returns whether that has opened a connection.
pub fn handle(parts: &mut Parts, peer: PeerIx, event: Event) -> bool {
    match parts.peers[peer].connection.lifecycle.handle(event, parts.timers.now()) {
        Effect::None => {}
        Effect::Opened => return true,
        Effect::Dial { failed } => parts.agenda.push(Action::Dial { peer, failed }),
        Effect::Search(ports) => {
            for port in ports {
                parts.agenda.push(Action::Redial { peer, port });
            }
        }
        Effect::StartClosing { error, peer_said_goodbye } => start_closing(parts, peer, &error, peer_said_goodbye),
        Effect::ConfirmGoodbye => say_goodbye(parts, peer),
        Effect::FailWaiting(error) => finish::fail_requests_of(parts, peer, &error, waits_for_connection),
        Effect::Watch => parts.timers.watch(peer),
        Effect::GiveUp(cause) => fail(parts, peer, cause),
        Effect::End(ending) => end(parts, peer, ending),
    }
    false
}

/// Whether a request in this state can be carried over to the next connection.
fn waits_for_connection(state: State) -> bool {
    matches!(state, State::Queued | State::Posted)
}

/// Ends the connection, or the attempt at one, for this cause.
#[cold]
pub fn fail(parts: &mut Parts, peer: PeerIx, cause: Error) {
    let has_unacknowledged_message = parts.peers[peer].connection.tx.has_unacknowledged_message();
    handle(parts, peer, Event::Fail { cause, has_unacknowledged_message });
}

pub fn find_or_add(parts: &mut Parts, address: &Address) -> PeerIx {
    parts.peers.find_or_add(address, |vacant| parts.requests.of(vacant).all().is_empty())
}

pub fn add_peer(parts: &mut Parts, address: &Address) -> PeerId {
    let peer = find_or_add(parts, address);
    parts.peers[peer].make_known()
}

/// Asks the first port after the one that has `failed` to dial, or fails the peer if none is left.
pub fn dial(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, failed: Option<PortIx>) {
    // A lane may have opened, or the dialling may have started afresh, since the action was queued.
    if !parts.peers[peer].connection.lifecycle.is_dialing_on(failed) {
        return;
    }
    let address = parts.peers[peer].address();
    let next = if address.id() == parts.local.address().id() {
        Some(ports.open_loopback(&parts.local))
    } else {
        parts.local.ports_shared_with(address).find(|&port| Some(port) > failed)
    };
    match next {
        Some(port) => ask_port(parts, ports, peer, port),
        None => fail(parts, peer, report::unreachable(parts, ports, peer)),
    }
}

pub fn ask_port(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, port: PortIx) {
    let address = parts.peers[peer].address();
    parts.lanes.close_refused(address.id(), ports);
    ports[port].connect(address, parts.timers.now());
    handle(parts, peer, Event::PortAsked(port));
}

/// Has the ports offer a connection to a worker with which none is open or wanted. Returns whether any did.
pub fn offer(parts: &mut Parts, ports: &mut Ports, address: &Address) -> bool {
    let is_in_use =
        parts.peers.find(address.id()).is_some_and(|peer| parts.peers[peer].connection.lifecycle.wants_lanes());
    let now = parts.timers.now();
    !is_in_use && parts.local.ports_shared_with(address).any(|port| ports[port].offer(address, now))
}

/// Whether something could take over from a connection's first lane, so that what is sent is worth retaining.
///
/// The two sides may open on different lanes, so a lane below RDMA counts just as the RDMA lane above it does.
pub fn has_spare_path(parts: &Parts, peer: PeerIx, first: LaneIx) -> bool {
    let (lane, local) = (&parts.lanes[first], &parts.local);
    let shared = || local.ports_shared_with(parts.peers[peer].address());
    let frail = shared().find(|&port| local.context().0.failover && local.fails_alone(port));
    lane.info().has_siblings || frail.is_some_and(|frail| frail <= lane.route().port && shared().last() > Some(frail))
}

/// Tells a lane's other end how things stand here.
pub fn say_hello(parts: &mut Parts, peer: PeerIx, lane: LaneIx) {
    let connection = &parts.peers[peer].connection;
    let is_live = connection.lifecycle.is_live();
    let retains = if is_live { connection.tx.retains() } else { has_spare_path(parts, peer, lane) };
    parts.lanes[lane].queue_hello(connection.epochs.hello(connection.lifecycle.wants_lanes(), retains));
    parts.agenda.push(Action::SendHello(lane));
}

pub fn say_hello_on_pending_lanes(parts: &mut Parts, peer: PeerIx) {
    for lane in parts.peers[peer].connection.lanes.pending().to_vec() {
        say_hello(parts, peer, lane);
    }
}

/// Takes a lane that is not the primary from its peer, and has it closed before anything more is sent.
pub fn close_lane(parts: &mut Parts, peer: PeerIx, lane: LaneIx) {
    parts.peers[peer].connection.lanes.remove(lane, &mut parts.lanes);
    parts.agenda.push(Action::CloseLane(lane));
}

/// Closes the endpoint from this side, without waiting for unfinished operations.
pub fn close(parts: &mut Parts, peer: PeerIx) {
    let error = Error::new(ErrorKind::Closed, format!("the endpoint to {} was closed", parts.peers[peer]));
    handle(parts, peer, Event::Close(error));
}

/// Ends the connection without a goodbye.
pub fn abort(parts: &mut Parts, peer: PeerIx) {
    let error = Error::new(ErrorKind::Closed, format!("the endpoint to {} was aborted", parts.peers[peer]));
    handle(parts, peer, Event::Abort(error));
}

/// `is_leaving` says that the peer's worker is being dropped.
pub fn on_goodbye(parts: &mut Parts, peer: PeerIx, is_leaving: bool) {
    if is_leaving {
        parts.peers[peer].connection.tx.write_off_messages();
    }
    let error = Error::new(ErrorKind::Closed, format!("{} closed the connection", parts.peers[peer]));
    handle(parts, peer, Event::Goodbye(error));
}

fn start_closing(parts: &mut Parts, peer: PeerIx, error: &Error, peer_said_goodbye: bool) {
    // A staged send may have arrived already, and its flush will tell.
    finish::fail_requests_of(parts, peer, error, |state| state != State::Staged);
    parts.peers[peer].connection.start_closing();
    say_goodbye(parts, peer);
    if peer_said_goodbye {
        say_goodbye(parts, peer);
    }
    parts.events.push(PeerEvent::Closed(parts.peers[peer].id()));
}

fn say_goodbye(parts: &mut Parts, peer: PeerIx) {
    let is_leaving = parts.peers.is_leaving();
    parts.peers[peer].connection.outbox.push_control(Frame::Goodbye { is_leaving });
    parts.agenda.mark_ready(peer);
}

fn end(parts: &mut Parts, peer: PeerIx, ending: Ending) {
    let Ending { error, had_opened, was_closing, is_news, reconnects } = ending;
    finish::acknowledged(parts, peer);
    finish::fail_requests_of(parts, peer, &error, |state| !(reconnects && waits_for_connection(state)));

    let connection = &mut parts.peers[peer].connection;
    let mut lanes = connection.lanes.active().to_vec();
    if had_opened && !connection.epochs.is_confirmed() {
        // These may have joined the connection at the other end, and without the peer's epoch nothing could tell.
        lanes.extend(connection.lanes.pending());
    }
    // A peer that has heard the closing out may be dialling already, so only our own redials need to be stopped.
    let stops_dialing = !was_closing || connection.failover().is_some();
    connection.set_primary(None, &mut parts.lanes);
    connection.reset(peer, reconnects, &mut parts.budget);
    for lane in lanes {
        close_lane(parts, peer, lane);
    }
    if had_opened {
        parts.peers.advance_epoch(peer);
    }
    parts.timers.stop(Timer::Redial(peer));
    parts.timers.stop(Timer::Upgrade(peer));
    parts.timers.stop(Timer::CreditWait(peer));
    flow::schedule_sweep(parts);

    if is_news {
        log::debug(|| error.to_string());
        let id = parts.peers[peer].id();
        let is_close = error.kind() == ErrorKind::Closed;
        parts.events.push(if is_close { PeerEvent::Closed(id) } else { PeerEvent::Failed(id, error) });
    }
    if stops_dialing {
        parts.agenda.push(Action::StopDialing(parts.peers[peer].address().id()));
    }
    if reconnects {
        parts.agenda.push(Action::Dial { peer, failed: None });
    }
    say_hello_on_pending_lanes(parts, peer);
}

/// Ends the connection and every request that names the peer, and drops its unreceived messages and its events.
pub fn forget(parts: &mut Parts, peer: PeerIx) {
    let (id, worker) = (parts.peers[peer].id(), parts.peers[peer].address().id());
    let error = Error::new(ErrorKind::Closed, format!("{} was forgotten", parts.peers[peer]));
    for lane in parts.peers[peer].connection.lanes.pending().to_vec() {
        close_lane(parts, peer, lane);
    }
    if parts.peers[peer].connection.lifecycle.wants_lanes() {
        handle(parts, peer, Event::Abort(error.clone()));
    }
    for request in finish::requests_of(parts, peer) {
        finish::give_up(parts, request, error.clone());
    }
    let connection = &mut parts.peers[peer].connection;
    if connection.rx.credit().held() > 0 {
        parts.matcher.drop_messages_of(id);
        connection.rx.credit().forget(&mut parts.budget);
    }
    connection.lanes.clear_lost_paths();
    parts.requests.forget(peer);
    parts.peers.forget(peer);
    parts.events.peer_forgotten(|id| parts.peers.get(id).is_some());
    parts.agenda.push(Action::Forget(worker));
    flow::schedule_sweep(parts);
}

/// Cancels what has not started, closes every endpoint, and takes no more connections.
pub fn leave(parts: &mut Parts) {
    parts.peers.start_leaving();
    for request in parts.requests.indices() {
        finish::cancel(parts, request);
    }
    for peer in parts.peers.indices() {
        if parts.peers[peer].connection.lifecycle.wants_lanes() {
            close(parts, peer);
        }
    }
}
