//! Posting a receive, probing and claiming.

use std::mem::MaybeUninit;

use weftline_core::memory::{Region, copy};
use weftline_core::{Error, ErrorKind, Result};

use super::parts::Parts;
use super::{drive, finish, flow, stored};
use crate::completion::Completion;
use crate::connection::Route;
use crate::credit;
use crate::data::Data;
use crate::index::PeerIx;
use crate::matcher::{Kind, Message};
use crate::message::{Claim, Label, Pattern, PeerId, Selection, Space, Status, Tag, Ticket, sender_of};
use crate::ports::Ports;
use crate::requests::{Begun, Poster, Received, RequestId};
use crate::unwind::without_unwinding;
use crate::wire;

/// The most messages that one call takes from a ring.
const BATCH: usize = 32;

/// Posts a receive. `data` stays valid until the receive is done or its request has finished.
#[inline(always)]
pub fn receive(
    parts: &mut Parts,
    ports: &mut Ports,
    selection: &Selection,
    data: Data,
    poster: Poster,
) -> Result<Begun<Received>> {
    if let Selection::Matching(pattern) = selection
        && !parts.matcher.has_unexpected()
        && pattern.source.is_none_or(|source| parts.peers.is_open(source))
    {
        if let Some(source) = pattern.source
            && let Some(status) = take_from_ring(parts, ports, source, pattern, &data, poster.is_blocking())
        {
            return Ok(Begun::Done(Received { status, error: None, stored: status.len }));
        }
        return Ok(Begun::Pending(post(parts, pattern, data, poster)));
    }
    if let (Selection::Matching(pattern), Some(target)) = (selection, data.contiguous())
        && let Some(status) = take_stored(parts, ports, pattern, target)
    {
        return Ok(Begun::Done(Received { status: by_fields(&status), error: None, stored: status.len }));
    }
    Ok(match without_unwinding(|| receive_slowly(parts, ports, *selection, data, poster))? {
        Begun::Done(Received { status, error, stored }) => {
            Begun::Done(Received { status: by_fields(&status), error, stored })
        }
        Begun::Pending(receive) => Begun::Pending(receive),
    })
}

/// Copies what a call has returned in memory. Passed on whole, it would make the fast path's result go through that
/// memory too. See the note on store forwarding in `engine`.
#[inline(always)]
fn by_fields(&Status { peer, tag, len, user_data }: &Status) -> Status {
    Status { peer, tag, len, user_data }
}

/// As [`take_from_ring`], for a caller that posts no receive if there is no such message. For a pattern that names no
/// source, it looks at the ring of the peer that spoke last.
#[inline(always)]
pub fn receive_if_next(
    parts: &mut Parts,
    ports: &mut Ports,
    last_heard: PeerIx,
    pattern: &Pattern,
    data: &Data,
    spins: bool,
) -> Option<Status> {
    let source = pattern.source.or_else(|| Some(parts.peers.at(last_heard)?.id()))?;
    if parts.matcher.has_unexpected() || !parts.peers.is_open(source) {
        return None;
    }
    take_from_ring(parts, ports, source, pattern, data, spins)
}

/// Fills posted receives of the raw form from the ring of `peer`, for as long as each next frame is a whole eager
/// message that fits one. Each goes to `complete` in place of the completion queue. Returns how many there were.
#[inline(always)]
pub fn take_arrivals(
    parts: &mut Parts,
    ports: &mut Ports,
    peer: PeerIx,
    spins: bool,
    mut complete: impl FnMut(Completion),
) -> usize {
    let Parts { peers, matcher, requests, agenda, .. } = parts;
    let Some(sender) = peers.at(peer).filter(|_| matcher.has_posted()) else { return 0 };
    let (source, rx) = (sender.id(), &mut sender.connection.rx);
    let Some((port, slot)) = rx.ring().and_then(|Route { port, slot }| Some((ports[port].as_ring()?, slot))) else {
        return 0;
    };
    let mut room = [const { MaybeUninit::uninit() }; BATCH];
    let frames = port.peek_many(slot, spins && !agenda.has_work(), &mut room[..matcher.posted_up_to(BATCH)]);
    if frames.is_empty() {
        return 0;
    }
    let (taken, must_settle) = rx.take_run(frames, wire::read_eager, |label, payload| {
        let room_of = |receive| Some((receive, requests.raw_target(receive).filter(|room| payload.len() <= room.len)?));
        if label.space == Space::Active {
            return false;
        }
        let Some((receive, target)) = matcher.take_posted_if(label.key(peer), room_of) else { return false };
        // SAFETY: a posted receive's target is lent to us, and this one holds the payload.
        unsafe { copy(payload.as_ptr(), target.start, payload.len()) };
        let status = Status::of_matched(source, &label, payload.len());
        complete(Completion { context: requests.take_filled(receive), status, error: None, buffer: None });
        true
    });
    port.skip_many(slot, taken);
    if must_settle {
        flow::settle(parts, peer);
        drive::catch_up(parts, ports);
    }
    taken
}

/// Offers `take` the tagged messages that are next in the ring of `peer`, up to `most`, until it declines one. Returns
/// how many it took, or `None` if it took none and a queue or the ring holds something that needs matching.
#[inline(always)]
pub fn offer_arrivals(
    parts: &mut Parts,
    ports: &mut Ports,
    (peer, spins, most): (PeerIx, bool, usize),
    mut take: impl FnMut(Tag, &[u8]) -> bool,
) -> Option<usize> {
    let Parts { peers, matcher, agenda, .. } = parts;
    let rx = &mut peers.at(peer).filter(|_| !matcher.has_posted() && !matcher.has_unexpected())?.connection.rx;
    let Route { port, slot } = rx.ring()?;
    let port = ports[port].as_ring()?;
    let mut room = [const { MaybeUninit::uninit() }; BATCH];
    let frames = port.peek_many(slot, spins && !agenda.has_work(), &mut room[..most.min(BATCH)]);
    if frames.is_empty() {
        return Some(0);
    }
    let (taken, must_settle) = rx.take_run(frames, wire::read_tagged, |tag, payload| take(Tag(tag), payload));
    port.skip_many(slot, taken);
    if must_settle {
        flow::settle(parts, peer);
        drive::catch_up(parts, ports);
    }
    (taken > 0).then_some(taken)
}

/// With both queues empty, the next frame of `source` is its only candidate. If that is a whole eager message that
/// fits, this takes it straight from the source's ring, with no request and no poll.
#[inline(always)]
fn take_from_ring(
    parts: &mut Parts,
    ports: &mut Ports,
    source: PeerId,
    pattern: &Pattern,
    data: &Data,
    spins: bool,
) -> Option<Status> {
    let target = data.contiguous().filter(|_| !parts.matcher.has_posted())?;
    let rx = &mut parts.peers[source.index].connection.rx;
    let Route { port, slot } = rx.ring()?;
    let port = ports[port].as_ring()?;
    let frame = port.peek(slot, spins && !parts.agenda.has_work())?;
    let Some((label, payload)) = rx.take_eager(frame, |label: &Label, len| pattern.takes(label) && len <= target.len)
    else {
        port.skip_many(slot, 0);
        return None;
    };
    let (len, frame_len) = (payload.len(), frame.len());
    // SAFETY: the caller lends the target, which holds the payload.
    unsafe { copy(payload.as_ptr(), target.start, len) };
    port.skip(slot, frame_len);
    rx.count_from_ring(frame_len);
    if rx.credit().free(credit::cost(len)) {
        flow::settle(parts, source.index);
        drive::catch_up(parts, ports);
    }
    Some(Status::of_matched(source, &label, len))
}

/// Takes the oldest unexpected message that `pattern` takes, if it is eager and fits the target.
#[inline(never)]
fn take_stored(parts: &mut Parts, ports: &mut Ports, pattern: &Pattern, target: Region) -> Option<Status> {
    let Parts { matcher, pool, peers, .. } = parts;
    if pattern.source.is_some_and(|source| peers.get(source).is_none()) {
        return None;
    }
    let status = matcher.take_unexpected_if(pattern, pool, |key, Message { envelope, payload }| {
        let bytes = Some(payload.bytes()).filter(|bytes| bytes.len() == envelope.len && bytes.len() <= target.len);
        let bytes = bytes.filter(|_| envelope.kind == Kind::Eager)?;
        // SAFETY: the caller lends the target, which holds the bytes.
        unsafe { copy(bytes.as_ptr(), target.start, bytes.len()) };
        Some(envelope.status(peers[sender_of(key)].id(), key))
    })?;
    flow::free(parts, status.peer.index, credit::cost(status.len));
    drive::catch_up(parts, ports);
    Some(status)
}

#[inline(always)]
fn post(parts: &mut Parts, pattern: &Pattern, data: Data, poster: Poster) -> RequestId {
    let receive = parts.requests.add_receive(poster, data, pattern.patient);
    parts.matcher.post(receive.index(), pattern);
    receive
}

#[inline(never)]
fn receive_slowly(
    parts: &mut Parts,
    ports: &mut Ports,
    selection: Selection,
    data: Data,
    poster: Poster,
) -> Result<Begun<Received>> {
    let pattern = match &selection {
        Selection::Matching(pattern) => pattern,
        Selection::Claimed(ticket, _) => return receive_claimed(parts, ports, *ticket, data, poster),
    };
    check_source(parts, pattern)?;
    let mut found = parts.matcher.take_unexpected(pattern);
    let Some((key, message)) = &mut found else {
        expect_from_source(parts, ports, pattern)?;
        return Ok(Begun::Pending(post(parts, pattern, data, poster)));
    };
    let begun = stored::receive(parts, *key, message, data, poster);
    drive::catch_up(parts, ports);
    Ok(begun)
}

#[inline(never)]
fn receive_claimed(
    parts: &mut Parts,
    ports: &mut Ports,
    ticket: Ticket,
    data: Data,
    poster: Poster,
) -> Result<Begun<Received>> {
    let (key, mut message) = parts.matcher.take_claimed(ticket).ok_or_else(unknown_claim)?;
    let begun = stored::receive(parts, key, &mut message, data, poster);
    drive::catch_up(parts, ports);
    Ok(begun)
}

#[cold]
fn unknown_claim() -> Error {
    Error::new(ErrorKind::Argument, "the claim is another worker's, or its peer was forgotten")
}

#[inline(always)]
fn check_source(parts: &Parts, pattern: &Pattern) -> Result<()> {
    pattern.source.map_or(Ok(()), |source| parts.peers.resolve(source).map(drop))
}

/// Connects to the source that `pattern` names, or says why nothing more can come from it.
#[inline]
fn expect_from_source(parts: &mut Parts, ports: &mut Ports, pattern: &Pattern) -> Result<()> {
    let Some(source) = pattern.source else { return Ok(()) };
    parts.use_peer(source.index);
    drive::catch_up(parts, ports);
    match parts.peers[source.index].connection.lifecycle.error() {
        Some(error) if !(pattern.patient && finish::is_absence(error)) => Err(error.clone()),
        _ => Ok(()),
    }
}

pub fn probe(parts: &mut Parts, ports: &mut Ports, pattern: &Pattern) -> Result<Option<Status>> {
    check_source(parts, pattern)?;
    match parts.matcher.peek(pattern) {
        Some((key, envelope)) => Ok(Some(stored::status(parts, key, &envelope))),
        None => expect_from_source(parts, ports, pattern).map(|()| None),
    }
}

pub fn claim(parts: &mut Parts, ports: &mut Ports, pattern: &Pattern) -> Result<Option<Claim>> {
    check_source(parts, pattern)?;
    match parts.matcher.take_unexpected(pattern) {
        Some((key, message)) => Ok(Some(stored::claim(parts, key, pattern.space, message))),
        None => expect_from_source(parts, ports, pattern).map(|()| None),
    }
}
