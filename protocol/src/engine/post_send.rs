//! Posting a send. A message that would overtake nothing goes straight to its lane, and any other joins the send queue.

use weftline_core::memory::{LONG, Region, copy, overwrite};
use weftline_core::transport::{Outcome, Urgency, WHOLE_FRAME};
use weftline_core::{Error, ErrorKind, Result};

use super::parts::Parts;
use super::{admit, drive, flow, transmit};
use crate::connection::{AnyBody, Body, Class, Connection, Route, Rx};
use crate::credit::Shortage;
use crate::data::Data;
use crate::index::PeerIx;
use crate::message::{PeerId, SendMode, SendOptions, Status, Tag};
use crate::ports::Ports;
use crate::requests::{Begun, Poster, RequestId};
use crate::unwind::without_unwinding;
use crate::wire::MAX_HEAD;

/// The longest message that `try_send` takes, on every transport.
pub const TRY_SEND_LIMIT: usize = WHOLE_FRAME - MAX_HEAD;

/// While sends are queued, one post in this many tries to send them.
const POSTS_PER_RETRY: usize = 16;

/// A contiguous message that the caller lends for the length of the call.
struct Contiguous<'a> {
    bytes: Region,
    rx: &'a mut Rx,
}

impl Body for Contiguous<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.bytes.len
    }

    #[inline(always)]
    fn write(self, room: &mut [u8]) -> Result<()> {
        let (from, to, len) = (self.bytes.start, room.as_mut_ptr(), self.bytes.len);
        // In a conversation, the port has used its wait to take the cache lines from the peer's core. In a stream it
        // has not. SAFETY: the caller lends the bytes, and the room is the port's own and has their length.
        unsafe { if len >= LONG && self.rx.is_one_way() { overwrite(from, to, len) } else { copy(from, to, len) } };
        Ok(())
    }
}

/// Posts a send. `data` stays valid until the send is done or its request has finished.
#[inline(always)]
pub fn send(
    parts: &mut Parts,
    ports: &mut Ports,
    to: PeerId,
    options: &SendOptions<'_>,
    data: Data,
    poster: Poster,
    urgency: Urgency,
) -> Result<Begun<()>> {
    let outcome = match parts.peers.get_mut(to) {
        Some(peer) => bypass_queue(&mut peer.connection, ports, options, &data, urgency),
        None => Outcome::Full,
    };
    match outcome {
        Outcome::Sent => Ok(Begun::Done(())),
        Outcome::Staged(mark) => {
            let status = Status::new(to, &options.label, data.len());
            Ok(Begun::Pending(await_flush(parts, status, poster, mark)))
        }
        Outcome::Full => without_unwinding(|| send_slowly(parts, ports, to, *options, data, poster, urgency)),
    }
}

/// The fast path: a short contiguous message that has credit, nothing ahead of it, and room in its lane.
#[inline(always)]
fn bypass_queue(
    connection: &mut Connection,
    ports: &mut Ports,
    options: &SendOptions<'_>,
    data: &Data,
    urgency: Urgency,
) -> Outcome {
    let (Some(bytes), header) = (data.contiguous(), options.header) else { return Outcome::Full };
    if !options.is_plain_eager() || header.len() + bytes.len >= connection.tx.bypass_below() {
        return Outcome::Full;
    }
    // SAFETY: the caller lends the bytes.
    if header.is_empty() && connection.tx.send_short(ports, &options.label, unsafe { bytes.bytes() }, urgency) {
        return Outcome::Sent;
    }
    let body = Contiguous { bytes, rx: &mut connection.rx };
    match connection.tx.send_eager(ports, &options.label, header, body, urgency) {
        Ok(outcome) => outcome,
        // Only a pack callback can fail. Dropping the error here would cost each send a branch.
        Err(never) => {
            std::mem::forget(never);
            Outcome::Full
        }
    }
}

/// Makes a request of a send whose frame the primary lane has staged.
#[inline(never)]
fn await_flush(parts: &mut Parts, status: Status, poster: Poster, mark: u64) -> RequestId {
    parts.has_held_frames = true;
    let send = parts.requests.add_staged_send(poster, status);
    parts.peers[status.peer.index].connection.tx.await_flush(mark, send);
    send
}

#[inline(never)]
fn send_slowly(
    parts: &mut Parts,
    ports: &mut Ports,
    to: PeerId,
    options: SendOptions<'_>,
    data: Data,
    poster: Poster,
    urgency: Urgency,
) -> Result<Begun<()>> {
    // A message that is lent rather than copied may bypass the queue too.
    if let (Some(peer), Some(bytes)) = (parts.peers.get_mut(to), data.region())
        && let tx = &mut peer.connection.tx
        && options.is_plain_eager()
        && tx.bypass_below() > 0
        && tx.lends_now(ports, options.header.len() + bytes.len)
    {
        match tx.send_eager(ports, &options.label, options.header, AnyBody::Lent(bytes), urgency)? {
            Outcome::Sent => return Ok(Begun::Done(())),
            Outcome::Staged(mark) => {
                let status = Status::new(to, &options.label, bytes.len);
                return Ok(Begun::Pending(await_flush(parts, status, poster, mark)));
            }
            Outcome::Full => {}
        }
    }
    let peer = admit::message(parts, to, &options)?;
    let send = parts.requests.add_send(poster, to, &options, data);
    enqueue(parts, ports, peer, send, urgency);
    Ok(Begun::Pending(send))
}

/// Puts a new request at the end of the peer's send queue, and sends it if nothing is ahead of it.
pub fn enqueue(parts: &mut Parts, ports: &mut Ports, peer: PeerIx, request: RequestId, urgency: Urgency) {
    let connection = &mut parts.peers[peer].connection;
    connection.tx.enqueue(request);
    connection.outbox.try_send_is_over();
    // Behind others it waits for the room, the credit or the lane that they wait for. Room can come without a poll.
    if connection.tx.queue_len() % POSTS_PER_RETRY == 1 {
        parts.has_held_frames |= urgency == Urgency::Later;
        parts.use_peer(peer);
        transmit::to_peer(parts, ports, peer, urgency);
        drive::catch_up(parts, ports);
    }
}

/// Whether a message of `len` bytes, if the lane has room for it, would need no later call to leave.
#[inline(always)]
fn sends_at_once(ports: &mut Ports, Route { port, slot }: Route, len: usize) -> bool {
    ports[port].as_stream().is_none_or(|stream| stream.sends_at_once(slot, MAX_HEAD + len))
}

/// Sends a tagged message if it suits `Tx::send_short`.
#[inline(always)]
pub fn send_if_short(parts: &mut Parts, ports: &mut Ports, to: PeerId, tag: Tag, bytes: &[u8]) -> bool {
    let label = SendOptions::tagged(tag).label;
    parts.peers.get_mut(to).is_some_and(|peer| peer.connection.tx.send_short(ports, &label, bytes, Urgency::Now))
}

/// Sends a small message now, or returns false having sent nothing.
#[inline(always)]
pub fn try_send(
    parts: &mut Parts,
    ports: &mut Ports,
    to: PeerId,
    options: &SendOptions<'_>,
    data: Data,
) -> Result<bool> {
    let len = options.header.len() + data.len();
    if len <= TRY_SEND_LIMIT
        && let Some(connection) = parts.peers.get_mut(to).map(|peer| &mut peer.connection)
        && connection.tx.route().is_some_and(|route| sends_at_once(ports, route, len))
        && bypass_queue(connection, ports, options, &data, Urgency::Now) != Outcome::Full
    {
        return Ok(true);
    }
    try_send_slowly(parts, ports, to, *options, data)
}

#[inline(never)]
fn try_send_slowly(
    parts: &mut Parts,
    ports: &mut Ports,
    to: PeerId,
    options: SendOptions<'_>,
    mut data: Data,
) -> Result<bool> {
    let (peer, len) = (admit::message(parts, to, &options)?, options.header.len() + data.len());
    if len > TRY_SEND_LIMIT || options.mode != SendMode::Standard {
        let message = format!("try_send takes at most {TRY_SEND_LIMIT} bytes and is never synchronous; use send");
        return Err(Error::new(ErrorKind::Argument, message));
    }
    parts.use_peer(peer);
    let connection = &mut parts.peers[peer].connection;
    let (tx, outbox) = (&mut connection.tx, &mut connection.outbox);
    match tx.route().filter(|_| tx.is_clear()) {
        Some(route) if tx.has_credit_for(len) => {
            let has_turn = !outbox.has_output() || tx.bypass_below() > 0 || outbox.turn() == Class::TrySend;
            let whole = 0..data.len();
            if has_turn
                && sends_at_once(ports, route, len)
                && tx.send_eager(
                    ports,
                    &options.label,
                    options.header,
                    AnyBody::Data(&mut data, whole),
                    Urgency::Now,
                )? != Outcome::Full
            {
                outbox.try_send_is_over();
                return Ok(true);
            }
            if outbox.has_output() {
                outbox.try_send_waits();
                parts.timers.watch(peer);
                parts.agenda.mark_ready(peer);
            }
        }
        // With no RTS to fall back on, a refusal is a reason to ask again.
        Some(_) if tx.shortage() != Shortage::Requested => flow::request(parts, peer, len),
        _ => {}
    }
    drive::retry(parts, ports);
    Ok(false)
}

/// Whether the peer has refused more credit, so that nothing but its receiving lets `try_send` succeed.
#[inline]
pub fn is_refused_credit(parts: &Parts, to: PeerId) -> bool {
    parts.peers.get(to).is_some_and(|peer| peer.connection.tx.shortage() == Shortage::Refused)
}
