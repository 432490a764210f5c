//! Unfinished operations, and how their ends reach queues and counters.

use weftline::{Completion, Error, ErrorKind, Request, Status, Worker};

use super::cancel::CancelIndex;
use super::restart::Directed;
use super::{Endpoint, Kind};
use crate::abi::{self, Cookie, Entry};
use crate::domain::Bound;
use crate::fault::Fault;
use crate::queue::Failure;

/// Marks a context of the worker's that is a [packed](Note::pack) note, and no index.
const PACKED: u64 = 1 << 63;
/// In any other context, this marks one of the provider's own messages, whose end is of no interest.
pub const UNWATCHED: u64 = 1 << 62;
/// The bits of a packed note that hold its context. No ordinary pointer is wider.
const CONTEXT_BITS: u32 = 48;

/// What to say when an operation is over.
#[derive(Clone, Copy)]
pub struct Note {
    pub context: Cookie,
    /// The flags of its entry.
    pub flags: u64,
    /// Where a plain receive's bytes go, which the entries of multi-receive buffers must say.
    pub buf: usize,
    /// A receive's room, or the length of anything else.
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
    /// A receive that names a socket address.
    Directed(Box<Directed>),
    /// A receive that was cancelled in order to be posted again, so the caller hears nothing of this end.
    Unreported,
}

/// An operation, or a free place. It is filled and read field by field: a move of the whole, just after its
/// fields were stored, would wait for every earlier store, those to a peer's ring included.
struct Op {
    note: Note,
    extra: Extra,
    next_free: usize,
}

/// An operation's index here is its context in the worker, unless its note is packed.
#[derive(Default)]
pub struct Ops {
    all: Vec<Op>,
    /// The first of a chain of free places, which ends just past the last place.
    free: usize,
    /// How many operations other than receives the worker has.
    pub transmitting: usize,
    /// How many of those are one-sided.
    pub accessing: usize,
    cancels: CancelIndex,
}

impl Ops {
    /// The worker's context for the next operation that is added.
    #[inline(always)]
    pub fn next(&self) -> u64 {
        self.free as u64
    }

    #[inline(always)]
    pub fn add(&mut self, note: Note, mut extra: Extra, request: Request) {
        if self.free >= self.all.len() {
            self.grow();
        }
        self.transmitting += usize::from(note.kind != Kind::Receive);
        self.accessing += usize::from(matches!(note.kind, Kind::Read | Kind::Write));
        if !matches!(extra, Extra::Copy(_) | Extra::Part(_)) {
            self.cancels.on_post(note.context, request);
        }
        let op = &mut self.all[self.free];
        (op.note, self.free) = (note, op.next_free);
        if let Extra::Directed(directed) = &mut extra {
            directed.request = Some(request);
        }
        if !matches!(extra, Extra::None) {
            op.extra = extra;
        }
    }

    /// Records a receive whose note is packed.
    #[inline(always)]
    pub fn add_packed(&mut self, context: Cookie, request: Request) {
        self.cancels.on_post(context, request);
    }

    /// The operation in every place. That of a free place has no extra.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Note, &mut Extra)> {
        self.all.iter_mut().map(|op| (op.note, &mut op.extra))
    }

    #[cold]
    fn grow(&mut self) {
        let note = Note { context: 0, flags: 0, buf: 0, len: 0, kind: Kind::Send, reports: false };
        self.all.push(Op { note, extra: Extra::None, next_free: self.all.len() + 1 });
    }

    /// Frees a place. The caller takes any extra from it.
    #[inline(always)]
    fn release(&mut self, completion: &Completion) -> &mut Op {
        let index = completion.context() as usize;
        let op = &mut self.all[index];
        self.transmitting -= usize::from(op.note.kind != Kind::Receive);
        self.accessing -= usize::from(matches!(op.note.kind, Kind::Read | Kind::Write));
        op.next_free = std::mem::replace(&mut self.free, index);
        op
    }

    /// An inject counts as done, and a part of a multi-receive buffer has matched, so neither is cancelled.
    pub fn cancel(&mut self, context: Cookie, worker: &mut Worker) {
        self.cancels.cancel(context, worker, |word| {
            if word & PACKED != 0 {
                return Some(Note::unpack(word).context);
            }
            let op = self.all.get(word as usize).filter(|op| !matches!(op.extra, Extra::Copy(_) | Extra::Part(_)))?;
            Some(op.note.context)
        });
    }

    /// How many injects the caller counts as done that are not.
    pub fn copies(&self) -> usize {
        self.all.iter().filter(|op| matches!(op.extra, Extra::Copy(_))).count()
    }

    /// Forgets an operation. Returns whether it was an inject.
    pub fn discard(&mut self, completion: &Completion) -> bool {
        completion.context() & (PACKED | UNWATCHED) == 0
            && matches!(std::mem::take(&mut self.release(completion).extra), Extra::Copy(_))
    }
}

impl Note {
    /// The note of an ordinary short tagged receive fits the worker's context, and then needs no place in [`Ops`].
    #[inline(always)]
    pub fn pack(&self) -> Option<u64> {
        let (context, len) = (self.context as u64, self.len as u64);
        let fits = context >> CONTEXT_BITS == 0 && len < PACKED >> CONTEXT_BITS;
        (fits && self.reports && self.flags == abi::RECV | abi::TAGGED)
            .then_some(PACKED | len << CONTEXT_BITS | context)
    }

    #[inline(always)]
    pub fn unpack(word: u64) -> Self {
        let (context, len) = ((word % (1 << CONTEXT_BITS)) as Cookie, ((word & !PACKED) >> CONTEXT_BITS) as usize);
        Self { context, flags: abi::RECV | abi::TAGGED, buf: 0, len, kind: Kind::Receive, reports: true }
    }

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
    /// Records an unfinished send or one-sided operation.
    #[inline(always)]
    pub(super) fn await_end(&mut self, addr: u64, note: Note, extra: Extra, request: Request) {
        self.ops.add(note, extra, request);
        self.peers.await_peer(addr);
        if !note.reports && (note.kind == Kind::Send || self.counters[note.kind as usize].is_none()) {
            // Nobody will poll for this one, so it must not wait for company.
            self.worker.progress();
        }
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, completion: Completion, bound: &mut Bound) {
        if completion.context() & PACKED != 0 {
            return self.report(&Note::unpack(completion.context()), &completion, bound);
        }
        if completion.context() & UNWATCHED != 0 {
            return;
        }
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
            Extra::Unreported => {}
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
        let excess =
            if let ErrorKind::Truncated { length } = error.kind() { length.saturating_sub(note.len) } else { 0 };
        entry.len = if excess > 0 { note.len } else { 0 };
        if let Some(queue) = self.queue_for(note.kind) {
            bound.queues[queue].push_failure(entry, Failure { code, excess, cause: Some(error) });
        }
    }
}
