//! Writing work requests. A request is a run of 16-byte segments that starts on a 64-byte block and may wrap round
//! the queue's end. Every number in it is big-endian.

use weftline_core::memory::{copy, copy_shared};

use super::doorbell::Ring;
use super::library::{Library, QpLayout};
use crate::ibv::QKEY;
use crate::wr::{Local, Remote, Verb, Wr, WrId};

pub const BLOCK: usize = 64;
const SEGMENT: usize = 16;
/// What comes before the body of a short send: a control segment, the inline length, a record's head and two words.
const SHORT_HEAD: usize = SEGMENT + 4 + 4 + 16;
/// The longest body with which such a send is one block.
pub const SHORT_BODY: usize = BLOCK - SHORT_HEAD;

const WRITE: u32 = 0x08;
const SEND: u32 = 0x0a;
const READ: u32 = 0x10;
const COMPARE_SWAP: u32 = 0x11;
const FETCH_ADD: u32 = 0x12;
const SIGNALLED: u64 = 8;
const INLINE: u32 = 1 << 31;
const LONG_VECTOR: u32 = 1 << 31;

/// libmlx5 sizes the queue for its depth in requests of the largest size, so counting requests keeps it from
/// overflowing.
pub struct SendQueue {
    start: *mut u8,
    mask: usize,
    record: *mut u32,
    register: *mut u8,
    /// The QP's number, where a control segment has it.
    number: u32,
    /// Blocks written, and blocks that have been rung.
    head: u16,
    rung: u16,
    last: u16,
    library: Library,
}

// SAFETY: the queue belongs to the QP that this lies beside.
unsafe impl Send for SendQueue {}

impl SendQueue {
    pub fn new(library: Library, layout: &QpLayout, number: u32) -> Self {
        let (start, mask) = (layout.sends.start, layout.sends.entries as usize * BLOCK - 1);
        let (record, register) = (layout.records.wrapping_add(1), layout.register.start);
        Self { start, mask, record, register, number: number << 8, head: 0, rung: 0, last: 0, library }
    }

    /// Writes a segment at `offset`, which may lie past the end.
    ///
    /// # Safety
    /// The adapter has finished with that place.
    #[inline(always)]
    unsafe fn put(&mut self, offset: usize, words: [u64; 2]) {
        // SAFETY: the caller's promise, and the mask keeps it inside.
        unsafe { self.start.add(offset & self.mask).cast::<[u64; 2]>().write(words.map(u64::to_be)) }
    }

    /// # Safety
    /// The QP has room, and inline bytes are valid and no more than it takes.
    #[inline(always)]
    pub unsafe fn post(&mut self, Wr { verb, local, inline, signalled }: Wr<'_>) -> WrId {
        let first = usize::from(self.head) * BLOCK;
        let remote = |Remote { address, key }| [address, u64::from(key) << 32];
        let data = |Local { start, len, key }| [(len as u64) << 32 | u64::from(key), start.expose_provenance() as u64];
        // SAFETY: the caller's promise.
        unsafe {
            let (opcode, segments): (_, &[[u64; 2]]) = match verb {
                Verb::Send => (SEND, &[]),
                Verb::Gather(_) => (SEND, &[data(local)]),
                Verb::Datagram(ah, to) => (SEND, &self.vector(ah, to)),
                Verb::Write(to) => (WRITE, &[remote(to)]),
                Verb::Read(from) => (READ, &[remote(from)]),
                Verb::FetchAdd(word, operand) => (FETCH_ADD, &[remote(word), [operand, 0]]),
                Verb::CompareSwap(word, expected, new) => (COMPARE_SWAP, &[remote(word), [new, expected]]),
            };
            let mut end = first + SEGMENT;
            for &segment in segments {
                self.put(end, segment);
                end += SEGMENT;
            }
            // To the adapter a length of 0 means 2 GiB, so no bytes are no segment.
            if inline {
                self.put_inline(end & self.mask, local.start, local.len);
                end += (4 + local.len).next_multiple_of(SEGMENT);
            } else if local.len > 0 {
                self.put(end, data(if let Verb::Gather(second) = verb { second } else { local }));
                end += SEGMENT;
            }
            self.finish(opcode, end - first, signalled)
        }
    }

    /// Posts an inline send of a record's head, two little-endian words and a body.
    ///
    /// # Safety
    /// The QP has room and takes a block's worth inline, and the body is no longer than `SHORT_BODY`.
    #[inline(always)]
    pub unsafe fn post_short(&mut self, head: [u8; 4], words: [u64; 2], body: &[u8], signalled: bool) -> WrId {
        let len = SHORT_HEAD + body.len();
        // SAFETY: the caller's promise. All of it lies in one block, which does not wrap.
        unsafe {
            let block = self.start.add((usize::from(self.head) * BLOCK) & self.mask);
            block.add(SEGMENT).cast::<u32>().write((INLINE | (len - SEGMENT - 4) as u32).to_be());
            block.add(SEGMENT + 4).cast::<[u8; 4]>().write(head);
            block.add(SEGMENT + 8).cast::<[u64; 2]>().write(words.map(u64::to_le));
            copy(body.as_ptr(), block.add(SHORT_HEAD), body.len());
            self.finish(SEND, len.next_multiple_of(SEGMENT), signalled)
        }
    }

    /// Writes the control segment of the request whose other segments have just been written. `len` counts them all.
    ///
    /// # Safety
    /// As for `put`.
    #[inline(always)]
    unsafe fn finish(&mut self, opcode: u32, len: usize, signalled: bool) -> WrId {
        let wr_id = self.head;
        let (what, whose) = (u32::from(wr_id) << 8 | opcode, self.number | (len / SEGMENT) as u32);
        let control = [u64::from(what) << 32 | u64::from(whose), (u64::from(signalled) * SIGNALLED) << 32];
        // SAFETY: the caller's promise.
        unsafe { self.put(usize::from(wr_id) * BLOCK, control) };
        self.last = wr_id;
        self.head = wr_id.wrapping_add(len.div_ceil(BLOCK) as u16);
        wr_id
    }

    /// # Safety
    /// As for `post`.
    #[inline(always)]
    unsafe fn put_inline(&mut self, offset: usize, bytes: *const u8, len: usize) {
        let before_end = len.min(self.mask + 1 - offset - 4);
        // SAFETY: the caller's promise, and what does not fit before the end goes to the start.
        unsafe {
            self.start.add(offset).cast::<u32>().write((INLINE | len as u32).to_be());
            copy_shared(bytes, self.start.add(offset + 4), before_end);
            if before_end < len {
                copy_shared(bytes.add(before_end), self.start, len - before_end);
            }
        }
    }

    /// Without a vector the datagram goes nowhere, and is as good as lost.
    #[cold]
    fn vector(&self, ah: &crate::ibv::AddressHandle, to: u32) -> [[u64; 2]; 3] {
        let words = |segment: [u8; 16]| [0, 1].map(|at| u64::from_be_bytes(segment.as_chunks().0[at]));
        let mut vector = self.library.vector(ah).unwrap_or_default().map(words);
        vector[0] = [u64::from(QKEY) << 32, u64::from(LONG_VECTOR | to) << 32 | vector[0][1] & 0xffff_ffff];
        vector
    }

    /// Describes what has been written since the last ring.
    #[inline(always)]
    pub fn take_ring(&mut self) -> Ring {
        let lone = std::mem::replace(&mut self.rung, self.head) == self.last;
        let lone_len = if lone { usize::from(self.head.wrapping_sub(self.last)) * BLOCK } else { 0 };
        let (last, plain) = ((usize::from(self.last) * BLOCK) & self.mask, self.register);
        Ring { record: self.record, counter: self.head, queue: self.start, mask: self.mask, last, lone_len, plain }
    }
}
