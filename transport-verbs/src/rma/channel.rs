//! A channel: one of a lane's QPs for our reads, writes and atomics, and the pieces that are in flight on it.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::time::Instant;

use weftline_core::Result;
use weftline_core::rma_queue::JobId;

use crate::buffers::{BUFFER, BULK, Buffer};
use crate::ibv::{AddressHandle, RcAttributes};
use crate::memory::Lease;
use crate::rail::{Qp, Rail};
use crate::sys::ibv_access_flags;
use crate::wr::{Remote, Verb, Wr, WrId};

/// The whole pages of an ordinary buffer.
const SHORT: usize = BUFFER & !0xfff;
/// The bytes of buffers that one channel may hold.
const MAX_BOUNCED: usize = 4 * BULK;

/// What keeps a piece's local bytes registered.
pub(super) enum Memory {
    None,
    /// With its size, `SHORT` or `BULK`.
    Bounce(Buffer, usize),
    Leased(#[expect(dead_code, reason = "it is kept for its drop")] Lease),
}

pub(super) struct Piece {
    pub wr_id: WrId,
    /// `None` for a read that only flushes.
    pub job: Option<JobId>,
    pub range: Range<usize>,
    pub memory: Memory,
    /// When it was posted, if it is to measure its lane.
    pub posted: Option<Instant>,
}

pub struct Channel {
    qp: Option<Qp>,
    is_ready: bool,
    max_transfer: usize,
    flush: Remote,
    pieces: VecDeque<Piece>,
    bytes: usize,
    bounced: usize,
    /// Whether the last piece is a write.
    is_unflushed: bool,
    /// The jobs of the writes that went ahead of a refused piece. They are in memory once the peer has answered the
    /// request for a new responder.
    pub(super) written: Vec<JobId>,
}

impl Channel {
    pub fn new(qp: Option<Qp>, max_transfer: usize, flush: Remote) -> Self {
        let (pieces, written) = (VecDeque::new(), Vec::new());
        Self { qp, is_ready: false, max_transfer, flush, pieces, bytes: 0, bounced: 0, is_unflushed: false, written }
    }

    pub fn qp_number(&self) -> Option<u32> {
        self.qp.as_ref().map(|qp| qp.handle.number)
    }

    /// Gives a channel that has been dismantled its next QP.
    pub fn renew(&mut self, qp: Qp) {
        self.qp = Some(qp);
    }

    pub fn connect(&mut self, ah: &AddressHandle, responder: u32, attributes: &RcAttributes) -> Result<()> {
        if let Some(qp) = &self.qp {
            qp.handle.connect(ah, responder, attributes, ibv_access_flags(0))?;
            self.is_ready = true;
        }
        Ok(())
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Whether it has no piece in flight, and waits for no responder.
    pub fn is_idle(&self) -> bool {
        self.pieces.is_empty() && (self.is_ready || self.qp.is_none())
    }

    pub fn is_unflushed(&self) -> bool {
        self.is_unflushed
    }

    pub fn max_transfer(&self) -> usize {
        self.max_transfer
    }

    /// If another piece may be posted, the most that it can hold inline. `window` bounds the bytes in flight.
    pub(super) fn room(&self, rail: &Rail, window: usize) -> Option<usize> {
        let has_room = self.is_ready && self.bytes < window && rail.has_room(self.pieces.len());
        self.qp.as_ref().filter(|_| has_room).map(|qp| qp.handle.max_inline)
    }

    /// # Safety
    /// As for `Rail::post`, with the piece's memory or its job's promise keeping the bytes.
    #[inline]
    pub(super) unsafe fn post(&mut self, rail: &mut Rail, wr: Wr<'_>, piece: Piece) {
        let Some(qp) = &mut self.qp else { return };
        self.bytes += piece.range.len();
        self.is_unflushed = !wr.signalled;
        // SAFETY: the caller's promise.
        self.pieces.push_back(Piece { wr_id: unsafe { rail.post(qp, wr) }, ..piece });
    }

    /// Adds the read that ends a run of writes. Returns whether it did.
    pub fn flush(&mut self, rail: &mut Rail) -> bool {
        let is_due = self.is_unflushed && rail.has_spare_room();
        if is_due {
            let wr = Wr { verb: Verb::Read(self.flush), local: rail.scratch(), inline: false, signalled: true };
            let piece = Piece { wr_id: 0, job: None, range: 0..0, memory: Memory::None, posted: None };
            // SAFETY: `has_room` left a place for this, and the scratch buffer is the rail's.
            unsafe { self.post(rail, wr, piece) };
        }
        is_due
    }

    pub fn ring(&mut self, rail: &mut Rail) -> io::Result<()> {
        self.qp.as_mut().map_or(Ok(()), |qp| rail.ring(qp))
    }

    /// A buffer for all or the start of `len` bytes, and its size.
    pub(super) fn bounce(&mut self, rail: &mut Rail, len: usize) -> Option<(Buffer, usize)> {
        let wanted = if len > SHORT { BULK } else { SHORT };
        if self.bounced + wanted > MAX_BOUNCED {
            return None;
        }
        let bulk = (wanted == BULK).then(|| rail.bulk.take(false)).flatten().map(|buffer| (buffer, BULK));
        bulk.or_else(|| Some((rail.pool.take(self.bounced == 0)?, SHORT))).inspect(|(_, size)| self.bounced += size)
    }

    /// Takes the oldest piece out. The caller then releases its memory.
    pub(super) fn pop(&mut self) -> Option<Piece> {
        self.pieces.pop_front().inspect(|piece| self.bytes -= piece.range.len())
    }

    pub(super) fn release(&mut self, rail: &mut Rail, memory: Memory) {
        if let Memory::Bounce(buffer, size) = memory {
            self.bounced -= size;
            if size == BULK { rail.bulk.give(buffer) } else { rail.pool.give(buffer) }
        }
    }

    /// Where among those in flight a job's piece is.
    pub(super) fn place_of(&self, wr_id: WrId) -> Option<usize> {
        self.pieces.iter().position(|piece| piece.wr_id == wr_id && piece.job.is_some())
    }

    /// Destroys the QP, and gives the job and the range of each piece that it had.
    pub fn dismantle(&mut self, rail: &mut Rail) -> Vec<(Option<JobId>, Range<usize>)> {
        if let Some(qp) = self.qp.take() {
            rail.destroy(qp, self.pieces.len());
        }
        self.is_ready = false;
        self.is_unflushed = false;
        let mut pieces = Vec::new();
        while let Some(Piece { job, range, memory, .. }) = self.pop() {
            self.release(rail, memory);
            pieces.push((job, range));
        }
        pieces
    }
}
