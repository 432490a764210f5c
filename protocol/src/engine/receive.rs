//! Where receives meet messages: posting, probing, claiming, and the arrival of an envelope.

use std::sync::atomic::{AtomicU64, Ordering};

use weftline_core::{Error, ErrorKind, Result};

use super::inbound::Fault;
use super::ops::NO_PEER;
use super::peer::Peer;
use super::pool::{Incoming, Payload};
use super::{Begun, Engine, MAX_UNFINISHED_SENDS, OpId, Owner, Ports, State, credit};
use crate::data::Data;
use crate::matching::Key;
use crate::message::{Label, Selection, Space, sender_of};
use crate::unwind::without_unwinding;
use crate::wire::Frame;
use crate::{Buffer, Claim, Completion, Pattern, Status, Tag};

/// The longest memory key in an offer, with its transport's wire id in front.
const MAX_KEY: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The payload is the message.
    Eager,
    /// The payload is the message, and the sender waits to hear that it was taken.
    Synchronous,
    /// The message is still with the sender. The payload is a memory key or nothing.
    Offered,
}

/// All that is known of a message but its key and its payload.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub kind: Kind,
    pub len: usize,
    /// As bytes, which need no padding, so that a waiting message fits two cache lines.
    user_data: Option<[u8; 8]>,
    /// The sender's name for it, unless it is eager.
    pub send: u64,
    /// Which of the peer's connections brought it.
    pub connection: u32,
}

/// A receive that was over at once: its status, its error, and how many bytes it stored.
pub type Received = (Status, Option<Error>, usize);
type Waiting = Result<Begun<Received>, (Pattern, Data)>;

/// A message that waits for its receive.
pub struct Arrival {
    pub envelope: Envelope,
    pub payload: Payload,
}

impl Envelope {
    /// For a message that `peer` has just sent.
    #[inline(always)]
    pub fn new(peer: &Peer, kind: Kind, len: usize, user_data: Option<u64>, send: u64) -> Self {
        Self { kind, len, user_data: user_data.map(u64::to_ne_bytes), send, connection: peer.connections }
    }

    #[inline(always)]
    pub fn user_data(&self) -> Option<u64> {
        self.user_data.map(u64::from_ne_bytes)
    }

    /// For a message that is here and holds none of the peer's credit.
    pub fn unpaid(peer: &Peer, len: usize, user_data: Option<u64>) -> Self {
        Self { connection: peer.connections.wrapping_sub(1), ..Self::new(peer, Kind::Eager, len, user_data, 0) }
    }
}

impl Engine {
    /// Posts a receive. `data` stays valid until it is done or its operation has finished.
    #[inline(always)]
    pub fn receive(
        &mut self,
        ports: &mut Ports,
        selection: &Selection,
        data: Data,
        (owner, context): (Owner, u64),
    ) -> Result<Begun<Received>> {
        if let Selection::Matching(pattern) = selection
            && self.unexpected.is_empty()
            && pattern.source.is_none_or(|id| self.is_open(id))
        {
            return Ok(match self.pull(ports, pattern, &data, owner == Owner::Caller) {
                Some(status) => Begun::Done((status, None, status.len)),
                None => Begun::Pending(self.post(pattern, data, (owner, context))),
            });
        }
        without_unwinding(|| self.receive_slowly(ports, *selection, data, (owner, context)))
    }

    #[inline(always)]
    fn post(&mut self, pattern: &Pattern, data: Data, (owner, context): (Owner, u64)) -> OpId {
        let (id, op) = self.ops.create(owner, context);
        (op.state, op.data, op.peer) = (State::Posted, data, pattern.source.map_or(NO_PEER, |peer| peer.index));
        op.patient = pattern.patient;
        self.posted.post(id.index, pattern.filter());
        id
    }

    #[inline(never)]
    fn receive_slowly(
        &mut self,
        ports: &mut Ports,
        selection: Selection,
        data: Data,
        poster: (Owner, u64),
    ) -> Result<Begun<Received>> {
        if let Selection::Matching(pattern) = &selection
            && let Some(status) = self.receive_kept(pattern, &data)
        {
            if self.has_chores() {
                self.pump(ports);
            }
            return Ok(Begun::Done((status, None, status.len)));
        }
        let begun = match self.receive_waiting(selection, data, poster)? {
            Ok(begun) => begun,
            Err((pattern, data)) => {
                self.expect_from(ports, &pattern)?;
                Begun::Pending(self.post(&pattern, data, poster))
            }
        };
        if self.has_chores() {
            self.pump(ports);
        }
        Ok(begun)
    }

    /// Receives a message that is here already, or hands back what is needed to post the receive.
    #[inline]
    pub(super) fn receive_waiting(
        &mut self,
        selection: Selection,
        mut data: Data,
        poster: (Owner, u64),
    ) -> Result<Waiting> {
        let (key, Arrival { envelope, payload }) = match selection {
            Selection::Claimed(ticket, _) => self.claimed.remove(&ticket).ok_or_else(|| {
                Error::new(ErrorKind::Argument, "the claim is another worker's, or its peer was forgotten")
            })?,
            Selection::Matching(pattern) => match self.take_unexpected(&pattern)? {
                Some(found) => found,
                None => return Ok(Err((pattern, data))),
            },
        };
        let status = self.status(key, &envelope);
        let begun = if envelope.kind == Kind::Offered {
            let (id, op) = self.ops.create(poster.0, poster.1);
            (op.data, op.status) = (data, status);
            self.take_offer(id.index, status.peer.index, &envelope, payload);
            Begun::Pending(id)
        } else {
            let stored = data.len().min(payload.bytes().len());
            let error = data.write(0, payload.bytes()).err().or_else(|| self.truncation(&status, stored));
            self.pool.release(payload);
            self.consumed(status.peer.index, &envelope);
            Begun::Done((status, error, stored))
        };
        Ok(Ok(begun))
    }

    /// Gives the message of a finished receive that nobody will look at to the next receive that fits.
    /// The completion's context is its place among such messages.
    pub fn put_back(&mut self, completion: Completion, space: Space) {
        let Completion { context, status, error, buffer: Some(Buffer::Vec(bytes)) } = completion else { return };
        let failed = error.is_some_and(|error| !matches!(error.kind(), ErrorKind::Truncated { .. }));
        if space == Space::Active || failed || self.resolve(status.peer).is_err() {
            return;
        }
        let key = Label { tag: status.tag.0, user_data: None, space }.key(status.peer.index);
        if let Some(receive) = self.posted.take(key) {
            let error = self.truncation(&status, bytes.len().min(self.ops[receive].data.len()));
            let op = &mut self.ops[receive];
            op.status = status;
            op.store(0, &bytes);
            // SAFETY: what fits of these has been stored.
            op.buffer.iter_mut().for_each(|buffer| unsafe { buffer.set_received(bytes.len()) });
            op.error = op.error.take().or(error);
            return self.finish(receive);
        }
        let envelope = Envelope::unpaid(&self.peers[status.peer.index as usize], status.len, status.user_data);
        self.unexpected.put_back(key, Arrival { envelope, payload: Payload::Foreign(bytes.into()) }, context);
    }

    #[inline]
    fn take_unexpected(&mut self, pattern: &Pattern) -> Result<Option<(Key, Arrival)>> {
        pattern.source.map(|id| self.resolve(id)).transpose()?;
        Ok(self.unexpected.take(&pattern.filter()))
    }

    /// Connects to the source that `pattern` names, or says why nothing more can come from it.
    fn expect_from(&mut self, ports: &mut Ports, pattern: &Pattern) -> Result<()> {
        let Some(source) = pattern.source else { return Ok(()) };
        self.use_peer(source.index);
        self.act(ports);
        let error = self.peers[source.index as usize].error.clone();
        error.filter(|error| !(pattern.patient && is_absence(error))).map_or(Ok(()), Err)
    }

    pub fn probe(&mut self, ports: &mut Ports, pattern: &Pattern) -> Result<Option<Status>> {
        pattern.source.map(|id| self.resolve(id)).transpose()?;
        match self.unexpected.peek(&pattern.filter()).map(|(key, arrival)| (key, arrival.envelope)) {
            Some((key, envelope)) => Ok(Some(self.status(key, &envelope))),
            None => self.expect_from(ports, pattern).map(|()| None),
        }
    }

    pub fn claim(&mut self, ports: &mut Ports, pattern: &Pattern) -> Result<Option<Claim>> {
        let Some((key, arrival)) = self.take_unexpected(pattern)? else {
            return self.expect_from(ports, pattern).map(|()| None);
        };
        Ok(Some(self.set_aside(key, pattern.space, arrival)))
    }

    pub(super) fn set_aside(&mut self, key: Key, space: Space, arrival: Arrival) -> Claim {
        // Tickets are unique in the process, so no worker takes another's claim for one of its own.
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        let claim = Claim {
            ticket: TICKETS.fetch_add(1, Ordering::Relaxed),
            space,
            status: self.status(key, &arrival.envelope),
        };
        self.claimed.insert(claim.ticket, (key, arrival));
        claim
    }

    #[inline]
    fn status(&self, key: Key, envelope: &Envelope) -> Status {
        let peer = self.peers[sender_of(key) as usize].id;
        Status { peer, tag: Tag(key.tag), len: envelope.len, user_data: envelope.user_data() }
    }

    #[inline]
    fn truncation(&self, status: &Status, room: usize) -> Option<Error> {
        (status.len > room).then(|| self.truncated(status, room))
    }

    #[cold]
    fn truncated(&self, status: &Status, room: usize) -> Error {
        let (peer, length, tag) = (&self.peers[status.peer.index as usize], status.len, status.tag.0);
        let message =
            format!("the message from {peer} with tag {tag:#x} has {length} bytes, and the receive holds {room}");
        Error::new(ErrorKind::Truncated { length }, message)
    }

    /// Takes a whole eager message. Returns whether to read on.
    #[inline(always)]
    pub(super) fn on_eager(&mut self, index: u32, label: &Label, payload: Incoming<'_>) -> Result<bool, Fault> {
        let (peer, len) = (&mut self.peers[index as usize], payload.bytes().len());
        if !peer.connection.ledger.charge(credit::cost(len)) {
            return Err(OVERDRAWN.into());
        }
        let (key, status) = (label.key(index), Status::new(peer.id, label, len));
        let envelope = Envelope::new(peer, Kind::Eager, len, label.user_data, 0);
        if label.space == Space::Active {
            return self.on_active_frame(index, label, envelope, payload).map(|()| true);
        }
        let Some(receive) = self.posted.take(key) else {
            self.keep(key, envelope, payload);
            return Ok(true);
        };
        let op = &mut self.ops[receive];
        op.status = status;
        op.store(0, payload.bytes());
        self.finish_receive(receive);
        self.pool.discard(payload);
        self.free_credit(index, len);
        // With no receive left, the caller is likely to post the one that the next message is for.
        Ok(!self.posted.is_empty())
    }

    fn on_active_frame(
        &mut self,
        index: u32,
        label: &Label,
        envelope: Envelope,
        payload: Incoming<'_>,
    ) -> Result<(), Fault> {
        self.on_active(index, label, envelope, payload.bytes())?;
        self.pool.discard(payload);
        Ok(())
    }

    #[inline(always)]
    fn keep(&mut self, key: Key, envelope: Envelope, payload: Incoming<'_>) {
        self.peers[sender_of(key) as usize].counts.unexpected_messages += 1;
        let arrival = self.unexpected.push(key, Arrival { envelope, payload: Payload::EMPTY });
        self.pool.keep_in(&mut arrival.payload, payload);
    }

    /// Matches an eager message of `len` bytes that is arriving in pieces, if a receive waits for it.
    pub(super) fn match_early(&mut self, index: u32, label: &Label, len: usize) -> Option<OpId> {
        let receive = (label.space != Space::Active).then(|| self.posted.take(label.key(index)))??;
        let (peer, op) = (&mut self.peers[index as usize], &mut self.ops[receive]);
        (op.state, op.peer, op.status) = (State::Landing, index, Status::new(peer.id, label, len));
        peer.receiving += 1;
        Some(self.ops.id(receive))
    }

    pub(super) fn on_offer(
        &mut self,
        index: u32,
        (label, send, len, inline): (Label, u64, u64, bool),
        payload: Incoming<'_>,
    ) -> Result<(), Fault> {
        let (peer, carried) = (&mut self.peers[index as usize], payload.bytes().len());
        let len = isize::try_from(len).map_err(|_| "an offer of more bytes than memory can hold")?.unsigned_abs();
        if carried.checked_sub(label.header_len()).is_none_or(|rest| if inline { rest != len } else { rest > MAX_KEY })
        {
            return Err("an offer whose payload has the wrong length".into());
        }
        if inline && !peer.connection.ledger.charge(credit::cost(carried)) {
            return Err(OVERDRAWN.into());
        }
        if peer.connection.offers == MAX_UNFINISHED_SENDS {
            return Err(format!("more than {MAX_UNFINISHED_SENDS} unmatched envelopes").into());
        }
        peer.connection.offers += 1;
        let kind = if inline { Kind::Synchronous } else { Kind::Offered };
        let envelope = Envelope::new(peer, kind, len, label.user_data, send);
        if label.space == Space::Active {
            return self.on_active_frame(index, &label, envelope, payload);
        }
        let key = label.key(index);
        let Some(receive) = self.posted.take(key) else {
            self.keep(key, envelope, payload);
            return Ok(());
        };
        self.ops[receive].status = self.status(key, &envelope);
        if inline {
            self.ops[receive].store(0, payload.bytes());
            self.finish_receive(receive);
            self.pool.discard(payload);
            self.consumed(index, &envelope);
        } else {
            let memory_key = self.pool.keep(payload);
            self.take_offer(receive, index, &envelope, memory_key);
        }
        Ok(())
    }

    /// Settles the account for a message whose payload was here and has been received.
    #[inline(always)]
    pub(super) fn consumed(&mut self, index: u32, envelope: &Envelope) {
        let peer = &mut self.peers[index as usize];
        if peer.connections == envelope.connection {
            if envelope.kind == Kind::Synchronous {
                peer.connection.offers -= 1;
                self.tell(index, Frame::Done { send: envelope.send });
            }
            self.free_credit(index, envelope.len);
        } else {
            peer.stranded = peer.stranded.saturating_sub(credit::cost(envelope.len));
        }
    }

    #[inline(always)]
    pub(super) fn free_credit(&mut self, index: u32, len: usize) {
        self.give_credit_back(index, credit::cost(len));
    }

    #[inline(always)]
    pub(super) fn give_credit_back(&mut self, index: u32, amount: usize) {
        if let Some(bytes) = self.peers[index as usize].connection.ledger.free(amount, &mut self.credit_pool) {
            self.tell(index, Frame::Credit { bytes: bytes as u64, answer: false });
        }
    }

    /// Finishes a receive that has all the bytes that it has room for, or whose callback failed.
    pub(super) fn finish_receive(&mut self, receive: u32) {
        let op = &mut self.ops[receive];
        if op.error.is_none() {
            let (status, room) = (op.status, op.data.len());
            if let Some(buffer) = &mut op.buffer {
                // SAFETY: every byte that fits has been stored.
                unsafe { buffer.set_received(status.len) };
            }
            self.ops[receive].error = self.truncation(&status, room);
        }
        self.finish(receive);
    }
}

/// Whether the error says only that the peer is not there, which a patient receive outlasts.
pub(super) fn is_absence(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Closed | ErrorKind::Unreachable)
}

pub(super) const OVERDRAWN: &str = "a message beyond its credit";
