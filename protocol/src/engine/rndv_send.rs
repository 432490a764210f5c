//! The sender's side of a rendezvous, after its RTS: answering the receiver, and sending chunks.
//!
//! On a lone lane a send finishes when its chunks are flushed. Where lanes may be several it finishes on the receiver's
//! FIN, because a chunk may have to be sent again from the caller's buffer.

use std::ops::Range;

use weftline_core::Result;
use weftline_core::memory::{Access, Region, Registration};
use weftline_core::transport::ring::{Assisted, Invitation};
use weftline_core::transport::{Outcome, Urgency, WHOLE_FRAME};

use super::finish;
use super::parts::Parts;
use super::step::Step;
use crate::agenda::Action;
use crate::connection::{AnyBody, Lane, MOST_MESSAGES, MOST_PIECES, Route, stripe};
use crate::index::{LaneIx, PeerIx};
use crate::message::SendMode;
use crate::ports::{Local, Ports};
use crate::requests::{RequestId, State};
use crate::wire::{Fault, Frame, MAX_HEAD, Stamp};

/// The longest chunk on a connection that has one lane.
const LONE_CHUNK: usize = 1 << 20;

/// Lets the receiver read a send's bytes, where the lane and the layout allow. Otherwise they go in chunks.
pub fn register(parts: &mut Parts, send: RequestId) {
    let peer = parts.requests[send.index()].peer();
    // Behind many others, a message is registered while those are read.
    let is_early = parts.requests.of(peer).outgoing() <= MOST_MESSAGES / 4;
    let record = &mut parts.requests[send.index()];
    let Some(lane) = parts.peers[peer].connection.lanes.primary().map(|lane| &parts.lanes[lane]) else { return };
    let Some(region) = record.data().region().filter(|region| region.len >= lane.info().fetch_from) else { return };
    let Some(memory) = parts.local.memory_domain(lane.route().port).filter(|_| lane.info().fetchable) else { return };
    let transfer = record.send_mut();
    if transfer.key().is_some() || transfer.next_piece(region.len).is_some() {
        return;
    }
    let piece_len = if is_early && lane.info().fetches_in_pieces { memory.piece_len(region) } else { region.len };
    if piece_len < region.len {
        transfer.cut_into_pieces(piece_len.max(region.len.div_ceil(MOST_PIECES)));
    } else if let Some((wire_id, registration)) = register_on(&parts.local, lane, region) {
        transfer.set_registration(wire_id, registration);
    }
}

/// Registers some of a send's bytes for reads through `lane`. The send must keep the result.
#[inline]
fn register_on(local: &Local, lane: &Lane, region: Region) -> Option<(u8, Box<dyn Registration>)> {
    let port = lane.route().port;
    let (memory, wire_id) = local.memory_domain(port).zip(local.wire_id(port))?;
    // SAFETY: the source is valid until the send finishes or is withdrawn, and both drop its registrations.
    Some((wire_id, unsafe { memory.register_on(lane.info().device, region, Access::READ) }.ok()?))
}

/// Registers the next piece of a message, and sends its key: the control frame that is first in the outbox. So the
/// receiver reads each piece while the next is being pinned, and all keys leave within the call that sent the RTS.
#[cold]
pub fn send_piece_key(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, send: u64, len: u64) -> Step {
    let connection = &mut parts.peers[peer].connection;
    let lane = connection.lanes.primary().map(|lane| &parts.lanes[lane]).filter(|lane| lane.info().fetches_in_pieces);
    let record = parts.requests.get_if(RequestId::from_wire(send), peer, State::AwaitingCts);
    let mut source = record.and_then(|record| Some((record.data().region()?, record.send_mut())));
    let key = source.as_mut().and_then(|(region, transfer)| {
        let piece = transfer.next_piece(region.len)?;
        transfer.next_piece_key(|| register_on(&parts.local, lane?, region.part(piece.start, piece.len())))
    });
    let (has_key, body) = (key.is_some(), key.map_or(AnyBody::Empty, |(wire_id, key)| AnyBody::Key(wire_id, key)));
    if matches!(connection.tx.send(ports, &Frame::PieceKey { send, len }, &[], body, Urgency::Now), Ok(Outcome::Full)) {
        return Step::NoRoom;
    }
    connection.outbox.pop_control();
    if let Some((region, transfer)) = source.filter(|_| has_key) {
        transfer.piece_key_sent();
        if let Some(next) = transfer.next_piece(region.len) {
            parts.send_control(peer, Frame::PieceKey { send, len: next.len() as u64 });
        }
    }
    Step::Sent(0)
}

pub fn on_cts(parts: &mut Parts, peer: PeerIx, send: RequestId, receive: u64, len: u64) -> Result<(), Fault> {
    if parts.requests.get_if(send, peer, State::Withdrawn).is_some() {
        parts.send_control(peer, Frame::Withdrawn { receive });
        parts.requests.finish(send.index());
        return Ok(());
    }
    if parts.requests.has_ended(send) {
        // The CTS has crossed the send's retraction.
        parts.send_control(peer, Frame::Withdrawn { receive });
        return Ok(());
    }
    let record = parts.requests.get_if(send, peer, State::AwaitingCts).ok_or("a CTS that answers no RTS")?;
    let len = usize::try_from(len).ok().filter(|len| (1..=record.data().len()).contains(len));
    let len = len.ok_or("a CTS for no bytes, or for more than the message has")?;
    record.advance_to(State::Streaming);
    record.send_mut().clear_to_send(receive);
    queue_chunks(parts, peer, send, 0..len);
    Ok(())
}

/// Has `range` of a streaming send go out, for the first time or again.
pub fn queue_chunks(parts: &mut Parts, peer: PeerIx, send: RequestId, range: Range<usize>) {
    let Some(record) = parts.requests.get_if(send, peer, State::Streaming) else { return };
    let transfer = record.send_mut();
    let is_new = transfer.next_unsent().is_none();
    parts.peers[peer].connection.outbox.push_stream(is_new.then_some(send), range.len());
    transfer.add_unsent(range);
    parts.agenda.mark_ready(peer);
}

/// A FIN may come after a send has finished by itself.
pub fn on_fin(parts: &mut Parts, peer: PeerIx, send: RequestId) {
    let Some(record) = parts.requests.get(send).filter(|record| record.peer() == peer) else { return };
    match record.state() {
        State::AwaitingCts if record.send().is_some() => record.send_mut().retire_registrations(),
        State::AwaitingCts | State::Withdrawn => {}
        State::Streaming => finish::stop_streaming(parts, send),
        _ => return,
    }
    parts.requests.finish(send.index());
}

pub fn on_assist(parts: &mut Parts, peer: PeerIx, send: RequestId, invitation: Invitation) {
    if parts.requests.get_if(send, peer, State::AwaitingCts).is_some() {
        parts.agenda.push(Action::Assist { send, invitation });
    }
}

/// Copies a share of a message that its receiver is reading. Returns whether there is more to do.
pub fn assist(parts: &mut Parts, ports: &mut Ports, send: RequestId, invitation: Invitation) -> bool {
    if let Some(record) = parts.requests.get(send).filter(|record| record.state() == State::AwaitingCts)
        && record.send().is_some_and(|transfer| transfer.key().is_some())
        && let Some(source) = record.data().region()
        && let (peer, tx) = (record.peer(), &parts.peers[record.peer()].connection.tx)
        && let Some(Route { port, slot }) = tx.route()
        && let Some(ring) = ports[port].as_ring()
    {
        // SAFETY: the source of a send that awaits its CTS is still borrowed.
        let assisted = unsafe { ring.assist(slot, invitation, source) };
        // As after the last chunk on a lone lane, the send need not wait for its FIN.
        if assisted == Assisted::AllSent && record.mode() != SendMode::Delivered && !tx.retains() {
            on_fin(parts, peer, send);
        }
        return assisted == Assisted::Again;
    }
    false
}

/// Gives one chunk to a lane.
#[inline]
pub fn step(parts: &mut Parts, ports: &mut Ports, peer: PeerIx) -> Step {
    next_chunk(parts, ports, peer, 0)
}

/// Gives one chunk to a lane other than the primary.
pub fn step_beside_primary(parts: &mut Parts, ports: &mut Ports, peer: PeerIx) -> Step {
    let lanes = &parts.peers[peer].connection.lanes;
    let place = lanes.active().iter().take(u64::BITS as usize).position(|&lane| lanes.primary() == Some(lane));
    next_chunk(parts, ports, peer, place.map_or(0, |place| 1 << place))
}

/// `full` has a bit for each place among the active lanes whose lane has no room.
#[inline]
fn next_chunk(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, full: u64) -> Step {
    let outbox = &mut parts.peers[peer].connection.outbox;
    while let Some(send) = outbox.next_stream() {
        let record = parts.requests.get_if(send, peer, State::Streaming);
        if let Some(unsent) = record.and_then(|record| record.send_mut().next_unsent()) {
            return offer_to_lanes(parts, ports, send, unsent, full);
        }
        outbox.pop_stream();
    }
    Step::Idle
}

/// Offers the start of `unsent` to each suitable lane until one takes it.
fn offer_to_lanes(parts: &mut Parts, ports: &mut Ports, send: RequestId, unsent: Range<usize>, mut full: u64) -> Step {
    let (peer, mut otherwise) = (parts.requests[send.index()].peer(), Step::Idle);
    while let Some((place, limit)) = choose_lane(parts, peer, full) {
        let lanes = &parts.peers[peer].connection.lanes;
        let (lane, primary) = (lanes.active()[place], lanes.primary());
        match send_chunk(parts, ports, send, lane, unsent.start..unsent.end.min(unsent.start + limit)) {
            Ok(Some(len)) => return Step::Sent(len),
            Ok(None) if primary == Some(lane) => otherwise = Step::NoRoom,
            Ok(None) => {}
            Err(error) => {
                finish::abort(parts, send.index(), error);
                return Step::Sent(0);
            }
        }
        full |= 1 << place;
    }
    otherwise
}

/// The place among the active lanes of the one for the next chunk, and the most that the chunk may hold.
fn choose_lane(parts: &mut Parts, peer: PeerIx, full: u64) -> Option<(usize, usize)> {
    let connection = &parts.peers[peer].connection;
    let places = connection.lanes.active().iter().take(u64::BITS as usize).enumerate();
    if !connection.tx.retains() {
        let (place, _) = places.clone().find(|(_, lane)| Some(**lane) == connection.lanes.primary())?;
        return (full == 0).then_some((place, LONE_CHUNK));
    }
    let now = parts.timers.now();
    for &lane in connection.lanes.active() {
        parts.lanes[lane].refresh_gauge(now);
    }
    let sharing = places.filter(|&(_, &lane)| connection.lanes.is_beside_primary(lane, &parts.lanes));
    let gauges = sharing.map(|(place, &lane)| (place, parts.lanes[lane].gauge(), full & 1 << place == 0));
    stripe::choose(gauges, connection.outbox.stream_bytes())
}

/// Sends the start of `range`. Returns the chunk's length, or `None` if the lane is full.
fn send_chunk(
    parts: &mut Parts,
    ports: &mut Ports,
    send: RequestId,
    lane: LaneIx,
    range: Range<usize>,
) -> Result<Option<usize>> {
    let (record, lane) = (&mut parts.requests[send.index()], &mut parts.lanes[lane]);
    let connection = &mut parts.peers[record.peer()].connection;
    let striped_at = connection.tx.retains().then(|| parts.timers.now());
    let frame = Frame::Chunk { receive: record.send_mut().receive(), offset: range.start as u64 };
    let (data, _) = record.source();
    let is_worth_lending = |run: &Region| run.len >= lane.info().lend_from && !lane.info().lends_at_once;
    let (len, body) = match data.run(range.start, range.len()).filter(is_worth_lending) {
        Some(run) => (run.len, AnyBody::Lent(run)),
        None => {
            let len = range.len().min(lane.info().max_reserve - MAX_HEAD);
            (len, AnyBody::Data(data, range.start..range.start + len))
        }
    };
    // Short chunks of several sends travel together. Each send stays unfinished until its chunk has left.
    let is_followed = striped_at.is_none() && len <= WHOLE_FRAME && connection.outbox.stream_count() > 1;
    let head = frame.encode(Stamp::new(0, striped_at.is_some()));
    let staged = match lane.send(ports, head.bytes(), body, if is_followed { Urgency::Later } else { Urgency::Now })? {
        Outcome::Full => return Ok(None),
        Outcome::Sent => None,
        Outcome::Staged(mark) => Some(mark),
    };
    let waits_for_fin = record.mode() == SendMode::Delivered;
    let transfer = record.send_mut();
    transfer.chunk_sent(len, staged);
    connection.outbox.remove_stream_bytes(len);
    if let Some(now) = striped_at {
        lane.launch(send, range.start..range.start + len, staged, now);
    } else if transfer.next_unsent().is_none() && !waits_for_fin {
        let unflushed = transfer.staged().filter(|&mark| !lane.has_flushed(mark));
        finish::when_flushed(parts, send, unflushed.map_or(Outcome::Sent, Outcome::Staged));
    }
    Ok(Some(len))
}
