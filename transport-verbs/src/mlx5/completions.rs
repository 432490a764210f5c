//! Reading completions. An entry is ours when its last byte has an opcode, and an owner bit that says the current lap.

use std::collections::VecDeque;

use crate::sys::ibv_wc_status::*;

use super::bus::{Bus, Hardware};
use super::library::CompletionLayout;
use crate::buffers::BUFFER;
use crate::wr::{Completion, WrId};

const BATCH: u32 = 32;

const SENT: u8 = 0;
const RECEIVED: u8 = 2;
const SEND_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;
const EMPTY: u8 = 15;
/// A short message lies in the entry, or in the first half of an entry of 128 bytes, and not in its buffer.
const CARRIES_32: u8 = 4;
const CARRIES_64: u8 = 8;
const ARMING_DOORBELL: usize = 0x20;

/// Frees the SRQ entry that a QP has used, and gives its buffer's id and bytes.
pub trait Finish: FnMut(u32, u16) -> Option<(u16, *mut u8)> {}

impl<F: FnMut(u32, u16) -> Option<(u16, *mut u8)>> Finish for F {}

/// What is at the head of the queue.
pub enum Head {
    Empty,
    Received(Received),
    /// The requests of this QP up to this one have succeeded.
    Sent {
        qp: u32,
        wr_id: WrId,
    },
    Other,
}

/// A send of a peer's that has arrived without error.
pub struct Received {
    pub qp: u32,
    /// The SRQ entry that it has used.
    pub index: u16,
    pub len: usize,
    /// Its bytes, if they lie in the CQE and not in the entry's buffer.
    pub within: Option<*const u8>,
}

impl Received {
    /// # Safety
    /// `entry` is what `CompletionQueue::next` has given.
    #[inline(always)]
    unsafe fn read(entry: *const u8, last: u8) -> Self {
        // SAFETY: the caller's promise.
        let word = |at: usize| u32::from_be(unsafe { entry.add(at).cast::<u32>().read() });
        let (within, room) = match last & (CARRIES_32 | CARRIES_64) {
            0 => (None, BUFFER),
            CARRIES_64 => (Some(entry.wrapping_sub(64)), 64),
            _ => (Some(entry), 32),
        };
        Self { qp: word(56) & 0xff_ffff, index: (word(60) >> 16) as u16, len: room.min(word(44) as usize), within }
    }
}

pub struct CompletionQueue {
    layout: CompletionLayout,
    consumed: u32,
    /// An arming with the number that has fired already does nothing.
    events: u32,
}

#[cold]
fn status_of(syndrome: u8) -> u32 {
    match syndrome {
        0x01 => IBV_WC_LOC_LEN_ERR,
        0x02 => IBV_WC_LOC_QP_OP_ERR,
        0x04 => IBV_WC_LOC_PROT_ERR,
        0x05 => IBV_WC_WR_FLUSH_ERR,
        0x10 => IBV_WC_BAD_RESP_ERR,
        0x11 => IBV_WC_LOC_ACCESS_ERR,
        0x12 => IBV_WC_REM_INV_REQ_ERR,
        0x13 => IBV_WC_REM_ACCESS_ERR,
        0x14 => IBV_WC_REM_OP_ERR,
        0x15 => IBV_WC_RETRY_EXC_ERR,
        0x16 => IBV_WC_RNR_RETRY_EXC_ERR,
        0x22 => IBV_WC_REM_ABORT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

impl CompletionQueue {
    pub fn new(layout: CompletionLayout) -> Self {
        Self { layout, consumed: 0, events: 0 }
    }

    /// The last 64 bytes of the entry that is `place` behind the next, and its last byte, if it is ours.
    #[inline(always)]
    fn next(&self, place: u32) -> Option<(*const u8, u8)> {
        let (entries, stride, count) =
            (self.layout.entries, self.layout.stride as usize, self.consumed.wrapping_add(place));
        let entry = self.layout.start.wrapping_add((count & (entries - 1)) as usize * stride + stride - 64);
        // SAFETY: it lies within the queue.
        let last = unsafe { entry.add(63).read_volatile() };
        (last >> 4 != EMPTY && (last & 1 != 0) == (count & entries != 0)).then_some((entry, last))
    }

    /// Looks at the entry that is `place` behind the next. It stays ours until `skip` or `poll` comes to it.
    #[inline(always)]
    pub fn peek(&self, place: u32) -> Head {
        let Some((entry, last)) = self.next(place) else { return Head::Empty };
        Hardware::after_ownership();
        // SAFETY: the entry is ours until the record says otherwise.
        let fields = unsafe { Received::read(entry, last) };
        match last >> 4 {
            RECEIVED => Head::Received(fields),
            SENT => Head::Sent { qp: fields.qp, wr_id: fields.index },
            _ => Head::Other,
        }
    }

    /// Gives the next entry, which `peek` has found, back to the adapter.
    #[inline(always)]
    pub fn skip(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        self.record_consumed();
    }

    #[inline(always)]
    fn record_consumed(&mut self) {
        Hardware::after_ownership();
        // SAFETY: the record is this queue's.
        unsafe { Hardware.record(self.layout.records, self.consumed & 0xff_ffff) };
    }

    #[inline(always)]
    pub fn poll(&mut self, out: &mut VecDeque<Completion>, mut finish: impl Finish) -> bool {
        let before = self.consumed;
        while self.consumed.wrapping_sub(before) < BATCH
            && let Some((entry, last)) = self.next(0)
        {
            Hardware::after_ownership();
            // SAFETY: the entry is ours until the record says otherwise.
            if let Some(done) = unsafe { Self::read(entry, last, &mut finish) } {
                out.push_back(done);
            }
            self.consumed = self.consumed.wrapping_add(1);
        }
        if self.consumed != before {
            self.record_consumed();
        }
        self.consumed != before
    }

    /// # Safety
    /// `entry` is what `next` has given.
    #[inline(always)]
    unsafe fn read(entry: *const u8, last: u8, finish: &mut impl Finish) -> Option<Completion> {
        // SAFETY: the caller's promise.
        let (Received { qp: queue_pair, index, len, within }, syndrome) =
            unsafe { (Received::read(entry, last), *entry.add(55)) };
        let opcode = last >> 4;
        let status = if opcode >= SEND_FAILED { status_of(syndrome) } else { IBV_WC_SUCCESS };
        if matches!(opcode, SENT | SEND_FAILED) {
            return Some(Completion { queue_pair, status, id: index, received: false, len: 0, handled: 0 });
        }
        let (id, buffer) = matches!(opcode, 1..=4 | RECEIVE_FAILED).then(|| finish(queue_pair, index))??;
        let len = if status == IBV_WC_SUCCESS { len } else { 0 };
        if let Some(within) = within {
            // SAFETY: the buffer is free and longer than an entry, and `len` is within the entry.
            unsafe { std::ptr::copy_nonoverlapping(within, buffer, len) };
        }
        Some(Completion { queue_pair, status, id, received: true, len: len as u32, handled: 0 })
    }

    pub fn arm(&mut self, events: u32) {
        self.events = self.events.wrapping_add(events);
        let request = (self.events & 3) << 28 | self.consumed & 0xff_ffff;
        let doorbell = (u64::from(request) << 32 | u64::from(self.layout.number)).to_be();
        // SAFETY: the record is this queue's, and one 8-byte store to the shared page needs no exclusion.
        unsafe {
            Hardware.record(self.layout.records.add(1), request);
            Hardware.drain();
            Hardware.word(self.layout.page.add(ARMING_DOORBELL), (&raw const doorbell).cast());
            Hardware.drain();
        }
    }
}
