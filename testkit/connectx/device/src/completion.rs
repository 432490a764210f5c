//! Completion queues. Writing an entry is all or nothing, even if the writer is killed: see [`Journal`].

use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, compiler_fence};

use crate::events::{Event, Source};
use crate::fabric::Fabric;
use crate::memory;
use crate::receive::Cursor;

const INDEX_MASK: u32 = 0xff_ffff;

/// The bytes of a message that fit inside a completion.
pub const SCATTER: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetryExceeded = 0x15,
    RnrRetryExceeded = 0x16,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Request = 0,
    WriteWithImmediate = 1,
    Send = 2,
    SendWithImmediate = 3,
    RequestError = 13,
    ResponseError = 14,
}

/// A `mlx5_cqe64`, or a `mlx5_err_cqe`.
#[derive(Clone, Copy)]
pub struct Entry([u8; 64]);

impl Entry {
    pub fn new(kind: Kind, wqe_index: u16) -> Self {
        Self([0; 64]).with(60, &wqe_index.to_be_bytes()).with(63, &[(kind as u8) << 4])
    }

    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    pub fn source(self, lid: u16, qp: u32, service_level: u8, global: bool) -> Self {
        let word = u32::from(global) << 28 | u32::from(service_level & 15) << 24 | qp;
        self.with(22, &lid.to_be_bytes()).with(24, &word.to_be_bytes())
    }

    pub fn immediate(self, value: u32) -> Self {
        self.with(36, &value.to_be_bytes())
    }

    pub fn length(self, bytes: u64) -> Self {
        self.with(44, &(bytes as u32).to_be_bytes())
    }

    pub fn syndrome(self, syndrome: Syndrome) -> Self {
        self.with(55, &[syndrome as u8])
    }

    pub fn opcode(self, opcode: u8) -> Self {
        self.with(56, &[opcode])
    }

    /// Puts a message in the entry, over the fields that describe its source.
    pub fn scatter(self, data: &[u8; SCATTER]) -> Self {
        self.with(0, data).with(63, &[self.0[63] | 4])
    }

    pub fn solicited(self, solicited: bool) -> Self {
        self.with(63, &[self.0[63] | u8::from(solicited) << 1])
    }

    fn wakes_solicited(self) -> bool {
        self.0[63] & 2 != 0 || self.0[63] >> 4 >= Kind::RequestError as u8
    }
}

#[derive(Clone, Copy)]
pub struct CompletionQueue {
    pub buffer: u64,
    /// The consumer's index, and after it the arming record.
    pub record: u64,
    pub entries: u32,
    pub entry_size: u32,
    /// The slot of the only page on which it can be armed.
    pub page: usize,
    /// Its consumer never writes its index, and sees to it that there is room.
    pub ignores_overrun: bool,
    pub completions: Source,
    pub errors: Source,
    pub progress: Progress,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    produced: u32,
    /// The consumer's index when last read.
    consumed: u32,
    /// `produced` after the last solicited or failed completion.
    solicited: u32,
    armed: Option<Arming>,
    /// The sequence number of the arming that last fired, which cannot arm again.
    fired: Option<u32>,
    overrun: bool,
}

#[derive(Clone, Copy)]
struct Arming {
    sequence: u32,
    solicited_only: bool,
}

impl CompletionQueue {
    fn fire(&mut self, arming: Arming) {
        self.completions.notify();
        (self.progress.armed, self.progress.fired) = (None, Some(arming.sequence));
    }

    /// `command` is the arming record: a sequence number, the solicited bit and the consumer's index.
    pub fn arm(&mut self, command: u32) {
        let arming = Arming { sequence: command >> 28 & 3, solicited_only: command & 1 << 24 != 0 };
        let Progress { produced, solicited, fired, .. } = self.progress;
        if fired == Some(arming.sequence) {
            return;
        }
        let behind = |index: u32| produced.wrapping_sub(index) & INDEX_MASK;
        if behind(command) > if arming.solicited_only { behind(solicited) } else { 0 } {
            self.fire(arming);
        } else {
            self.progress.armed = Some(arming);
        }
    }
}

/// A completion being written, with the receive that it uses up. Each step can be repeated, so whoever next takes
/// the lock finishes it for a writer that died, and the survivor's queues get no hole.
#[repr(C)]
pub struct Journal {
    open: bool,
    step: MaybeUninit<Step>,
}

#[derive(Clone, Copy)]
struct Step {
    qp: u32,
    cq: u32,
    index: u32,
    entry: Entry,
    receive: Option<Cursor>,
}

impl Fabric {
    pub fn arm_from_record(&mut self, cq: u32) {
        if let Some(command) = self.arming_record(cq) {
            self.cqs[cq].arm(command);
        }
    }

    pub fn arming_record(&self, cq: u32) -> Option<u32> {
        memory::read_record(self.cqs.owner(cq).process.pid, self.cqs[cq].record + 4)
    }

    /// Completes a send or, if `receive` is where its ring stands afterwards, a receive.
    pub fn complete(&mut self, id: u32, entry: Entry, receive: Option<Cursor>) {
        let qp = &self.qps[id];
        let cq = if receive.is_some() { qp.receive_cq } else { qp.send_cq };
        let entry = entry.with(32, &qp.user_index.to_be_bytes()).with(57, &id.to_be_bytes()[1..]);
        self.check_room(cq);
        self.journal.step.write(Step { qp: id, cq, index: self.cqs[cq].progress.produced, entry, receive });
        compiler_fence(Ordering::SeqCst);
        self.journal.open = true;
        compiler_fence(Ordering::SeqCst);
        self.finish_completion();
    }

    fn check_room(&mut self, id: u32) {
        let pid = self.cqs.owner(id).process.pid;
        let cq = &mut self.cqs[id];
        let (entries, produced) = (cq.entries, cq.progress.produced);
        let full = |consumed: u32| produced.wrapping_sub(consumed) & INDEX_MASK >= entries;
        if cq.ignores_overrun || cq.progress.overrun || !full(cq.progress.consumed) {
            return;
        }
        cq.progress.consumed = memory::read_record(pid, cq.record).unwrap_or(produced);
        if full(cq.progress.consumed) {
            cq.progress.overrun = true;
            cq.errors.raise(Event::CqError);
            self.violation(|count| &mut count.overruns, format_args!("CQ {id:#x} overran its {entries} entries"));
        }
    }

    pub fn finish_completion(&mut self) {
        if !self.journal.open {
            return;
        }
        // SAFETY: `complete` opens the journal only after it has written the step.
        let Step { qp, cq, index, mut entry, receive } = unsafe { self.journal.step.assume_init() };
        if let Some(cursor) = receive {
            self.ring(qp).cursor = cursor;
        }
        let process = self.cqs.owner(cq).process;
        let cq = &mut self.cqs[cq];
        if !cq.progress.overrun && process.is_alive() {
            entry.0[63] |= (index / cq.entries % 2) as u8;
            let end = cq.buffer + u64::from(index % cq.entries + 1) * u64::from(cq.entry_size);
            memory::write_entry(process.pid, end - 64, &entry.0);
            cq.progress.produced = index.wrapping_add(1);
            if entry.wakes_solicited() {
                cq.progress.solicited = cq.progress.produced;
            }
            if let Some(arming) = cq.progress.armed.filter(|arming| !arming.solicited_only || entry.wakes_solicited()) {
                cq.fire(arming);
            }
        }
        compiler_fence(Ordering::SeqCst);
        self.journal.open = false;
    }
}
