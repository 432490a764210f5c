//! Multi-receive buffers. A message's place in one depends on its length, so it is claimed first and received then.
//!
//! Such buffers wait in a queue, and so do the plain receives posted behind them, which keeps the oldest
//! first.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;
use weftline::{Completion, Error, ErrorKind, Pattern, PeerId};

use super::Endpoint;
use super::ops::{Extra, Note};
use super::pieces::{KeptPieces, Pieces};
use crate::abi::{self, Cookie, Piece};
use crate::domain::Bound;
use crate::fault::{Result, refuse};

struct Waiting {
    pattern: Pattern,
    /// The entry of the address vector that the pattern names.
    source: Option<u64>,
    /// Of a multi-receive buffer, it describes what is left.
    note: Note,
    /// The pieces of an ordinary receive, or the key of a multi-receive buffer.
    room: std::result::Result<KeptPieces, usize>,
}

/// A multi-receive buffer, until it is released.
struct Buffer {
    landing: usize,
    used: bool,
    /// What was the least useful room when it was posted.
    least: usize,
    /// Set once it takes no more messages: whether it was cancelled.
    closed: Option<bool>,
}

pub struct MultiRecvQueue {
    /// By their numbers, which grow in the order of posting.
    receives: BTreeMap<u64, Waiting>,
    by_context: BTreeSet<(Cookie, u64)>,
    buffers: Slab<Buffer>,
    /// `FI_OPT_MIN_MULTI_RECV`
    pub least: usize,
}

impl Default for MultiRecvQueue {
    fn default() -> Self {
        Self { receives: BTreeMap::new(), by_context: BTreeSet::new(), buffers: Slab::new(), least: 64 }
    }
}

impl MultiRecvQueue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.receives.is_empty()
    }

    fn push(&mut self, waiting: Waiting) {
        let at = self.receives.last_key_value().map_or(0, |(last, _)| last + 1);
        self.by_context.insert((waiting.note.context, at));
        self.receives.insert(at, waiting);
    }

    fn remove(&mut self, at: u64) -> Option<Waiting> {
        self.receives.remove(&at).inspect(|waiting| _ = self.by_context.remove(&(waiting.note.context, at)))
    }

    /// Makes the guests that name the entry `addr` wait for its new worker.
    pub fn redirect(&mut self, addr: u64, peer: PeerId) {
        for waiting in self.receives.values_mut().filter(|waiting| waiting.source == Some(addr)) {
            waiting.pattern = waiting.pattern.source(peer);
        }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was cancelled")
}

impl Endpoint {
    #[inline(never)]
    pub(super) fn queue_multi_recv(
        &mut self,
        bound: &mut Bound,
        (pattern, source): (Pattern, Option<u64>),
        data: Pieces<'_>,
        note: Note,
        multi: bool,
    ) -> Result {
        if multi && data.single().is_none() {
            return Err(refuse(libc::EINVAL, "a multi-receive buffer has one piece"));
        }
        let buffer = Buffer { landing: 0, used: false, least: self.multi_recv.least.max(1), closed: None };
        let room = if multi { Err(self.multi_recv.buffers.insert(buffer)) } else { Ok(data.keep()) };
        self.multi_recv.push(Waiting { pattern, source, note, room });
        self.serve_multi_recv(bound);
        Ok(())
    }

    /// Gives each message that has arrived to the oldest guest that takes it.
    pub(super) fn serve_multi_recv(&mut self, bound: &mut Bound) {
        let mut first = 0;
        while let Some((&at, waiting)) = self.multi_recv.receives.range(first..).next() {
            let (pattern, note) = (waiting.pattern, waiting.note);
            match (self.worker.probe_arrived(pattern), &waiting.room) {
                (Ok(None), _) if !self.directed || matches!(self.worker.probe_arrived(Pattern::plain()), Ok(None)) => {
                    return;
                }
                (Ok(None), _) => first = at + 1,
                (Ok(Some(message)), &Err(key)) if message.len <= note.len || !self.multi_recv.buffers[key].used => {
                    self.land(bound, at, key, message.len.min(note.len));
                }
                // The next buffer may hold all of it.
                (Ok(Some(_)), &Err(key)) => self.close_buffer(bound, at, key, false),
                (Ok(Some(_)), Ok(pieces)) => {
                    let pieces = pieces.clone();
                    self.multi_recv.remove(at);
                    self.receive_or_fail(bound, pattern, pieces.get(), note, Extra::None);
                }
                (Err(error), _) => self.dismiss(bound, at, error),
            }
        }
    }

    fn land(&mut self, bound: &mut Bound, at: u64, key: usize, len: usize) {
        let Some(waiting) = self.multi_recv.receives.get_mut(&at) else { return };
        let buffer = &mut self.multi_recv.buffers[key];
        let (pattern, note) = (waiting.pattern, Note { len, ..waiting.note });
        (waiting.note.buf, waiting.note.len) = (note.buf + len, waiting.note.len - len);
        (buffer.landing, buffer.used) = (buffer.landing + 1, true);
        if waiting.note.len < buffer.least {
            buffer.closed = Some(false);
            self.multi_recv.remove(at);
        }
        let piece = Piece { start: std::ptr::with_exposed_provenance_mut(note.buf), len };
        // SAFETY: the piece lies in a buffer that the caller has posted, and no other operation fills it.
        let data = unsafe { Pieces::one(&piece) };
        self.receive_or_fail(bound, pattern, data, note, Extra::Part(key));
    }

    /// Reports a message that has landed in a buffer, and the buffer's release if that was the last.
    #[inline(never)]
    pub(super) fn finish_part(&mut self, key: usize, note: Note, completion: &Completion, bound: &mut Bound) {
        self.multi_recv.buffers[key].landing -= 1;
        if let Buffer { landing: 0, closed: Some(false), .. } = self.multi_recv.buffers[key] {
            self.multi_recv.buffers.remove(key);
            return self.report(
                &Note { flags: note.flags | abi::MULTI_RECV, reports: true, ..note },
                completion,
                bound,
            );
        }
        self.report(&note, completion, bound);
        self.release_if_free(bound, key, note);
    }

    fn close_buffer(&mut self, bound: &mut Bound, at: u64, key: usize, cancelled: bool) {
        self.multi_recv.buffers[key].closed = Some(cancelled);
        if let Some(waiting) = self.multi_recv.remove(at) {
            self.release_if_free(bound, key, waiting.note);
        }
    }

    fn release_if_free(&mut self, bound: &mut Bound, key: usize, note: Note) {
        let Buffer { landing: 0, closed: Some(was_cancelled), .. } = self.multi_recv.buffers[key] else { return };
        self.multi_recv.buffers.remove(key);
        if was_cancelled {
            self.fail(Note { flags: note.flags | abi::MULTI_RECV, ..note }, None, cancelled(), bound);
        } else {
            self.announce(&Note { flags: abi::MULTI_RECV, ..note }, None, bound);
        }
    }

    /// Ends a guest's wait. A buffer that messages are still landing in is given back after them, as cancelled.
    fn dismiss(&mut self, bound: &mut Bound, at: u64, error: Error) {
        let Waiting { note, ref room, .. } = self.multi_recv.receives[&at];
        let flags = match *room {
            Err(key) if self.multi_recv.buffers[key].landing > 0 => return self.close_buffer(bound, at, key, true),
            Err(key) => {
                self.multi_recv.buffers.remove(key);
                note.flags | abi::MULTI_RECV
            }
            Ok(_) => note.flags,
        };
        self.multi_recv.remove(at);
        self.fail(Note { flags, ..note }, None, error, bound);
    }

    /// Returns whether the multi-receive queue had such a receive.
    pub(super) fn cancel_multi_recv(&mut self, bound: &mut Bound, context: Cookie) -> bool {
        let found = self.multi_recv.by_context.range((context, 0)..=(context, u64::MAX)).next().map(|&(_, at)| at);
        found.map(|at| self.dismiss(bound, at, cancelled())).is_some()
    }
}
