//! The sending half of a lane's message QP.
//!
//! A send holds one or more records, each a little-endian word of its length (low 24 bits) and kind, and then its
//! bytes. Records gather in the open buffer until it is posted: inline if it is short, which frees the buffer at once.

use std::collections::VecDeque;
use std::io;

use crate::buffers::{BUFFER, Buffer};
use crate::rail::{Qp, Rail};
use crate::wr::{Local, Remote, Verb, Wr, WrId};

pub const RECORD_HEAD: usize = 4;
pub const MAX_RECORD: usize = BUFFER - RECORD_HEAD;
/// One inline send in this many is signalled.
const SIGNAL_EVERY: usize = 16;
/// Buffers that one lane may have in flight.
const MAX_HELD: usize = 32;

/// The kinds of record.
pub mod kind {
    pub const FRAME: u8 = 0;
    pub const INTRODUCTION: u8 = 1;
    pub const WELCOME: u8 = 2;
    pub const REPAIR: u8 = 3;
    pub const REPAIRED: u8 = 4;
}

/// Splits the first record, as its kind and its bytes, off a send.
#[inline(always)]
pub fn first_record(bytes: &[u8]) -> Option<(u8, &[u8])> {
    let (head, rest) = bytes.split_first_chunk::<RECORD_HEAD>()?;
    Some((head[3], rest.get(..u32::from_le_bytes(*head) as usize & 0xff_ffff)?))
}

pub struct Outbox {
    pub qp: Qp,
    /// While there is one, the QP has room to post it.
    open: Option<Buffer>,
    filled: usize,
    in_flight: VecDeque<(WrId, Option<Buffer>)>,
    held: usize,
    /// Requests since the last signalled one.
    unsignalled: usize,
    /// Why a post was refused.
    pub refusal: Option<io::Error>,
}

impl Outbox {
    pub fn new(qp: Qp) -> Self {
        Self { qp, open: None, filled: 0, in_flight: VecDeque::new(), held: 0, unsignalled: 0, refusal: None }
    }

    /// Room for a record of `len` bytes, at most `MAX_RECORD`. Without room, a completion is on its way unless
    /// the lane [is idle](Self::is_idle).
    #[inline(always)]
    pub fn reserve(&mut self, rail: &mut Rail, len: usize) -> Option<&mut [u8]> {
        if self.filled + len > MAX_RECORD {
            self.post(rail);
        }
        if self.open.is_none() {
            let fits = self.held < MAX_HELD && self.refusal.is_none() && rail.has_room(self.in_flight.len());
            self.open = fits.then(|| rail.pool.take(self.held == 0)).flatten();
            if self.open.is_none() {
                self.ask_for_completion(rail);
            }
        }
        // SAFETY: an open buffer is the rail's, and has not been posted.
        unsafe { self.open.as_mut()?.bytes() }.get_mut(self.filled + RECORD_HEAD..)?.get_mut(..len)
    }

    /// Adds the record that was just written to reserved room. Returns whether another is unlikely to fit.
    #[inline(always)]
    pub fn commit(&mut self, kind: u8, len: usize) -> bool {
        if let Some(buffer) = &mut self.open {
            let head = (u32::from(kind) << 24 | len as u32).to_le_bytes();
            // SAFETY: as in `reserve`.
            let bytes = unsafe { buffer.bytes() };
            bytes[self.filled..][..RECORD_HEAD].copy_from_slice(&head);
            self.filled += RECORD_HEAD + len;
        }
        self.filled + len > MAX_RECORD
    }

    /// Sends the records that have gathered.
    #[inline(always)]
    pub fn post(&mut self, rail: &mut Rail) {
        let Some(buffer) = self.open.take_if(|_| self.filled > 0) else { return };
        let local = buffer.first(std::mem::take(&mut self.filled));
        let inline = local.len <= self.qp.handle.max_inline;
        let signalled = !inline || self.unsignalled + 1 == SIGNAL_EVERY;
        let wr_id = self.start(rail, Wr { verb: Verb::Send, local, inline, signalled });
        if inline {
            rail.pool.give(buffer);
            self.in_flight.push_back((wr_id, None));
        } else {
            self.held += 1;
            self.in_flight.push_back((wr_id, Some(buffer)));
        }
    }

    #[inline(always)]
    fn start(&mut self, rail: &mut Rail, wr: Wr<'_>) -> WrId {
        self.unsignalled = if wr.signalled { 0 } else { self.unsignalled + 1 };
        // SAFETY: room was checked for, and a buffer that is not inline stays in `in_flight`.
        let wr_id = unsafe { rail.post(&mut self.qp, wr) };
        if let Err(cause) = rail.ring(&mut self.qp) {
            self.refusal = Some(cause);
        }
        wr_id
    }

    /// Makes sure that a completion will follow the last request.
    #[cold]
    pub fn ask_for_completion(&mut self, rail: &mut Rail) {
        if self.unsignalled > 0 {
            self.probe(rail);
        }
    }

    /// Has the peer's device show that the connection stands, unless a request in flight will. An empty write
    /// needs no key, no receive and nothing of the peer's process.
    pub fn probe(&mut self, rail: &mut Rail) {
        if (self.unsignalled > 0 || self.in_flight.is_empty()) && rail.has_spare_room() {
            let wr = Wr { verb: Verb::Write(Remote::default()), local: Local::NONE, inline: false, signalled: true };
            let wr_id = self.start(rail, wr);
            self.in_flight.push_back((wr_id, None));
        }
    }

    /// Frees the requests up to `wr_id`.
    #[inline]
    pub fn completed(&mut self, rail: &mut Rail, wr_id: WrId) {
        while let Some((oldest, buffer)) = self.in_flight.pop_front() {
            rail.completed(1);
            if let Some(buffer) = buffer {
                self.held -= 1;
                rail.pool.give(buffer);
            }
            if oldest == wr_id {
                break;
            }
        }
    }

    /// Whether the peer's device has all that was committed.
    pub fn is_idle(&self) -> bool {
        self.filled == 0 && self.in_flight.is_empty()
    }

    pub fn destroy(self, rail: &mut Rail) {
        rail.destroy(self.qp, self.in_flight.len());
        self.in_flight.into_iter().filter_map(|sent| sent.1).chain(self.open).for_each(|buffer| rail.pool.give(buffer));
    }
}
