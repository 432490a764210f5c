//! The state that only some requests need: of a rendezvous, of a one-sided operation, or of a queued active message.

use std::ops::Range;

use weftline_core::memory::{Access, Registration};

use super::ranges::Ranges;
use crate::memory::RawAtomic;
use crate::message::HandlerId;
use crate::pool::Payload;
use crate::registry::DeviceKeys;
use crate::wire::Span;

pub enum Transfer {
    Send(SendTransfer),
    Receive(ReceiveTransfer),
    Rma(RmaTransfer),
}

/// The registrations of a message's pieces, in order.
struct Pieces {
    /// That of each piece but the last.
    len: usize,
    registrations: Vec<(u8, Box<dyn Registration>)>,
    /// How many of their keys have been sent.
    announced: usize,
}

#[derive(Default)]
pub struct SendTransfer {
    /// An active message's header, until it has left.
    header: Vec<u8>,
    /// Lets the receiver read the message, through the transport with this wire id.
    registration: Option<(u8, Box<dyn Registration>)>,
    /// In its place, where the message is registered while the receiver reads it.
    pieces: Option<Box<Pieces>>,
    /// The receiver's name for its request, from its CTS.
    receive: u64,
    /// The bytes that no lane has taken. The last range goes first.
    unsent: Vec<Range<usize>>,
    /// The mark of the newest chunk that a lane has staged.
    staged: Option<u64>,
}

impl SendTransfer {
    pub fn with_header(header: &[u8]) -> Self {
        Self { header: header.into(), ..Self::default() }
    }

    pub fn header(&self) -> &[u8] {
        &self.header
    }

    /// The wire id of the transport that has registered the message, and its key.
    pub fn key(&self) -> Option<(u8, &[u8])> {
        self.registration.as_ref().map(|(wire_id, registration)| (*wire_id, registration.key()))
    }

    pub fn set_registration(&mut self, wire_id: u8, registration: Box<dyn Registration>) {
        self.registration = Some((wire_id, registration));
    }

    /// Has the message registered `len` bytes at a time, after its RTS.
    pub fn cut_into_pieces(&mut self, len: usize) {
        self.pieces = Some(Box::new(Pieces { len, registrations: Vec::new(), announced: 0 }));
    }

    /// The first piece whose key has not been sent, of a message of `message_len` bytes.
    pub fn next_piece(&self, message_len: usize) -> Option<Range<usize>> {
        let Pieces { len, announced, .. } = self.pieces.as_deref()?;
        Some(announced * len..message_len.min((announced + 1) * len)).filter(|piece| !piece.is_empty())
    }

    /// The wire id and the key of that piece, which `register` is asked for once.
    pub fn next_piece_key(
        &mut self,
        register: impl FnOnce() -> Option<(u8, Box<dyn Registration>)>,
    ) -> Option<(u8, &[u8])> {
        let pieces = self.pieces.as_deref_mut()?;
        if pieces.registrations.len() == pieces.announced {
            pieces.registrations.push(register()?);
        }
        pieces.registrations.last().map(|(wire_id, registration)| (*wire_id, registration.key()))
    }

    pub fn piece_key_sent(&mut self) {
        if let Some(pieces) = &mut self.pieces {
            pieces.announced += 1;
        }
    }

    /// Ends the registrations of a message that its receiver has finished with.
    pub fn retire_registrations(&mut self) {
        if let Some((_, registration)) = self.registration.take() {
            registration.retire();
        }
        if let Some(pieces) = self.pieces.take() {
            pieces.registrations.into_iter().for_each(|(_, registration)| registration.retire());
        }
    }

    /// Takes a CTS: the message goes in chunks after all, so its key is revoked.
    pub fn clear_to_send(&mut self, receive: u64) {
        self.receive = receive;
        self.registration = None;
        self.pieces = None;
    }

    pub fn receive(&self) -> u64 {
        self.receive
    }

    pub fn add_unsent(&mut self, range: Range<usize>) {
        self.unsent.push(range);
    }

    pub fn next_unsent(&self) -> Option<Range<usize>> {
        self.unsent.last().cloned()
    }

    /// Notes that a lane has taken the first `len` bytes of the next unsent range.
    pub fn chunk_sent(&mut self, len: usize, staged: Option<u64>) {
        if let Some(range) = self.unsent.last_mut() {
            range.start += len;
        }
        self.unsent.pop_if(|range| range.start == range.end);
        self.staged = staged.or(self.staged);
    }

    pub fn staged(&self) -> Option<u64> {
        self.staged
    }

    /// Gives up what no lane has taken, and returns its length.
    pub fn drop_unsent(&mut self) -> usize {
        self.unsent.drain(..).map(|range| range.len()).sum()
    }
}

/// What a receive knows of the RTS that it matched.
#[derive(Clone, Copy)]
pub struct MatchedRts {
    /// The sender's name for its request.
    pub send: u64,
    /// The bytes to move, which a short receive cuts.
    pub len: usize,
    /// Our epoch for the connection that brought the RTS.
    pub epoch: u32,
    /// Whether the sender waits for a FIN even after it has sent every chunk.
    pub wants_fin: bool,
}

pub struct ReceiveTransfer {
    rts: MatchedRts,
    /// The wire id and the memory key from the RTS, until the transport has been given them.
    key: Payload,
    arrived: Ranges,
    /// The bytes that gets have been started for, and how many of those gets have not ended.
    requested: usize,
    gets: usize,
    /// Whether a get could not start or has failed, so that the message has to come in chunks.
    needs_chunks: bool,
}

/// How far a transport has come with reading a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Going,
    /// The pieces so far are here, and the key of the next is not.
    AwaitsKey,
    Failed,
    Done,
}

impl ReceiveTransfer {
    pub fn new(rts: MatchedRts, key: Payload) -> Self {
        Self { rts, key, arrived: Ranges::default(), requested: 0, gets: 0, needs_chunks: false }
    }

    pub fn rts(&self) -> MatchedRts {
        self.rts
    }

    pub fn take_key(&mut self) -> Payload {
        std::mem::replace(&mut self.key, Payload::EMPTY)
    }

    /// Whether another get is of use.
    pub fn wants_get(&self) -> bool {
        !self.needs_chunks && self.requested < self.rts.len
    }

    /// Notes a get for the bytes that follow those of the last, up to `end`.
    pub fn get_started(&mut self, end: usize) {
        self.requested = end;
        self.gets += 1;
    }

    pub fn get_declined(&mut self) {
        self.needs_chunks = true;
    }

    pub fn get_ended(&mut self, is_whole: bool) {
        self.gets -= 1;
        self.needs_chunks |= !is_whole;
    }

    pub fn reading(&self) -> Reading {
        if self.gets > 0 {
            Reading::Going
        } else if self.needs_chunks {
            Reading::Failed
        } else if self.requested < self.rts.len {
            Reading::AwaitsKey
        } else {
            Reading::Done
        }
    }

    /// Notes a chunk, and calls `fresh` with each part of it that had not arrived before.
    pub fn add_chunk(&mut self, range: Range<usize>, fresh: impl FnMut(Range<usize>)) {
        self.arrived.insert(range, fresh);
    }

    pub fn is_whole(&self) -> bool {
        self.arrived.prefix() >= self.rts.len
    }
}

#[derive(Clone, Copy)]
pub enum Verb {
    Put,
    Get,
    Atomic(RawAtomic),
}

impl Verb {
    /// The right that the operation needs, and how many bytes it touches if its buffer has `len`.
    #[inline(always)]
    pub fn needs(&self, len: usize) -> (Access, usize) {
        match self {
            Self::Put => (Access::WRITE, len),
            Self::Get => (Access::READ, len),
            Self::Atomic(atomic) => (Access::ATOMIC, atomic.width()),
        }
    }
}

/// A one-sided operation on memory that is not mapped here.
#[derive(Clone, Copy)]
pub struct Rma {
    pub verb: Verb,
    pub span: Span,
    /// The length of the whole remote memory, for errors.
    pub memory_len: usize,
    pub notify: Option<(HandlerId, u64)>,
    /// Whether the memory takes only a device's atomics.
    pub device_atomics: bool,
}

pub struct RmaTransfer {
    operation: Rma,
    /// Present until a device has been asked to carry out the operation.
    device_keys: Option<DeviceKeys>,
    /// The bytes of a put that have been sent, or of a get that have been received.
    moved: usize,
}

impl RmaTransfer {
    pub fn new(operation: Rma, device_keys: Option<DeviceKeys>) -> Self {
        Self { operation, device_keys, moved: 0 }
    }

    pub fn operation(&self) -> Rma {
        self.operation
    }

    pub fn take_device_keys(&mut self) -> Option<DeviceKeys> {
        self.device_keys.take()
    }

    pub fn moved(&self) -> usize {
        self.moved
    }

    pub fn advance(&mut self, len: usize) {
        self.moved += len;
    }
}
