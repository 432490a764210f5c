//! Unfinished operations, and how their ends reach queues and counters.

use std::collections::HashMap;

use weftline::{Completion, Error, ErrorKind, Request, Status};

use super::{Endpoint, Kind};
use crate::abi::{self, Cookie, Entry};
use crate::domain::Bound;
use crate::fault::Fault;
use crate::queue::Failure;

/// What to say when an operation is over.
#[derive(Clone, Copy)]
pub struct Note {
    pub context: Cookie,
    /// The flags of its entry.
    pub flags: u64,
    /// A receive's buffer and its length, or the length of anything else.
    pub buf: usize,
    pub len: usize,
    pub(super) kind: Kind,
    /// Whether a success makes an entry. A failure always does.
    pub reports: bool,
}

/// What else an operation holds.
#[derive(Default)]
pub enum Extra {
    #[default]
    None,
    /// The bytes of an inject.
    Copy(#[expect(dead_code, reason = "the worker reads it through a pointer")] Vec<u8>),
    /// Where an atomic's old value goes.
    Fetch(usize),
    /// The multi-receive buffer that it lands in.
    Part(usize),
}

/// An operation, or a free place. It is filled and read field by field: a move of the whole, just after its
/// fields were stored, would wait for every earlier store, those to a peer's ring included.
struct Op {
    note: Note,
    /// Absent while the place is free.
    request: Option<Request>,
    extra: Extra,
    next_free: usize,
}

/// An operation's index here is its context in the worker.
#[derive(Default)]
pub struct Ops {
    all: Vec<Op>,
    /// The first of a chain of free places, which ends just past the last place.
    free: usize,
    pub transmitting: usize,
    /// Where each context was when the table was last searched.
    found: HashMap<Cookie, usize>,
}

impl Ops {
    /// The worker's context for the next operation that is added.
    #[inline(always)]
    pub fn next(&self) -> u64 {
        self.free as u64
    }

    #[inline(always)]
    pub fn add(&mut self, note: Note, request: Request, extra: Extra) {
        if self.free >= self.all.len() {
            self.grow();
        }
        self.transmitting += usize::from(note.kind != Kind::Receive);
        let op = &mut self.all[self.free];
        (op.note, op.request, self.free) = (note, Some(request), op.next_free);
        if !matches!(extra, Extra::None) {
            op.extra = extra;
        }
    }

    #[cold]
    fn grow(&mut self) {
        let note = Note { context: 0, flags: 0, buf: 0, len: 0, kind: Kind::Send, reports: false };
        self.all.push(Op { note, request: None, extra: Extra::None, next_free: self.all.len() + 1 });
    }

    /// Frees a place. The caller takes any extra from it.
    #[inline(always)]
    fn release(&mut self, completion: &Completion) -> &mut Op {
        let index = completion.context() as usize;
        let op = &mut self.all[index];
        self.transmitting -= usize::from(op.note.kind != Kind::Receive);
        (op.request, op.next_free) = (None, std::mem::replace(&mut self.free, index));
        op
    }

    /// One search serves a whole run of cancellations, and posting pays nothing for them.
    pub fn find(&mut self, context: Cookie) -> Option<Request> {
        let cancellable = |op: &Op| op.request.is_some() && matches!(op.extra, Extra::None | Extra::Fetch(_));
        let known = |this: &mut Self| {
            let op = &this.all[this.found.remove(&context)?];
            op.request.filter(|_| op.note.context == context && cancellable(op))
        };
        known(self).or_else(|| {
            let all = self.all.iter().enumerate().filter(|(_, op)| cancellable(op));
            self.found = all.map(|(index, op)| (op.note.context, index)).collect();
            known(self)
        })
    }

    /// How many injects the caller counts as done that are not.
    pub fn copies(&self) -> usize {
        self.all.iter().filter(|op| matches!(op.extra, Extra::Copy(_))).count()
    }

    /// Forgets an operation. Returns whether it was an inject.
    pub fn discard(&mut self, completion: &Completion) -> bool {
        matches!(std::mem::take(&mut self.release(completion).extra), Extra::Copy(_))
    }
}

impl Note {
    #[inline(always)]
    fn entry(&self, message: Option<Status>) -> Entry {
        let Some(Status { tag, len, user_data, .. }) = message else {
            return Entry { context: self.context, flags: self.flags, ..Entry::default() };
        };
        let flags = self.flags | if user_data.is_some() { abi::REMOTE_CQ_DATA } else { 0 };
        Entry { context: self.context, flags, len, buf: self.buf, data: user_data.unwrap_or(0), tag: tag.0 }
    }
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn complete(&mut self, completion: Completion, bound: &mut Bound) {
        let op = self.ops.release(&completion);
        let note = op.note;
        match (&op.extra, completion.result()) {
            (Extra::None, Ok(status)) => self.succeed(&note, (note.kind == Kind::Receive).then_some(status), bound),
            _ => self.complete_rarely(&completion, bound),
        }
    }

    #[inline(never)]
    fn complete_rarely(&mut self, completion: &Completion, bound: &mut Bound) {
        let op = &mut self.ops.all[completion.context() as usize];
        let (note, extra) = (op.note, std::mem::take(&mut op.extra));
        if let (Extra::Fetch(out), Ok(Status { user_data: Some(old), .. })) = (&extra, completion.result()) {
            let out = std::ptr::with_exposed_provenance_mut::<u64>(*out);
            // SAFETY: the caller lends a word of the operation's width until now.
            unsafe {
                if note.len == 8 { out.write_unaligned(old) } else { out.cast::<u32>().write_unaligned(old as u32) }
            };
        }
        match extra {
            Extra::Part(buffer) => self.finish_part(buffer, note, completion, bound),
            _ => self.report(&note, completion, bound),
        }
    }

    #[inline(always)]
    pub(super) fn report(&mut self, note: &Note, completion: &Completion, bound: &mut Bound) {
        let message = || completion.status().filter(|_| note.kind == Kind::Receive);
        match completion.result() {
            Ok(status) => self.succeed(note, (note.kind == Kind::Receive).then_some(status), bound),
            Err(error) => self.fail(*note, message(), error, bound),
        }
    }

    #[inline(always)]
    fn queue_for(&self, kind: Kind) -> Option<usize> {
        if kind == Kind::Receive { self.rx.queue } else { self.tx.queue }
    }

    #[inline(always)]
    pub(super) fn succeed(&mut self, note: &Note, message: Option<Status>, bound: &mut Bound) {
        self.account.note(note.kind, message.map_or(note.len, |message| message.len));
        if let Some(counter) = self.counters[note.kind as usize] {
            bound.counters[counter].successes = bound.counters[counter].successes.wrapping_add(1);
        }
        if note.reports {
            self.announce(note, message, bound);
        }
    }

    /// Makes an entry, and counts nothing.
    #[inline(always)]
    pub(super) fn announce(&self, note: &Note, message: Option<Status>, bound: &mut Bound) {
        if let Some(queue) = self.queue_for(note.kind) {
            bound.queues[queue].push(note.entry(message));
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, note: Note, message: Option<Status>, error: Error, bound: &mut Bound) {
        if let Some(counter) = self.counters[note.kind as usize] {
            bound.counters[counter].errors = bound.counters[counter].errors.wrapping_add(1);
        }
        let (mut entry, code) = (note.entry(message), Fault::from(&error));
        let excess = if let ErrorKind::Truncated { length } = error.kind() { length - note.len } else { 0 };
        entry.len = if excess > 0 { note.len } else { 0 };
        if let Some(queue) = self.queue_for(note.kind) {
            bound.queues[queue].push_failure(entry, Failure { code, excess, cause: Some(error) });
        }
    }
}
