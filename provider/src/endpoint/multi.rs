//! Multi-receive buffers. A message's place in one depends on its length, so it is claimed first and received then.
//!
//! Such buffers wait in a lobby, and so do the plain receives posted behind them, which keeps the oldest first.

use std::collections::{BTreeMap, BTreeSet};

use slab::Slab;
use weftline::{Completion, Error, ErrorKind, Pattern, PeerId};

use super::Endpoint;
use super::ops::{Extra, Note};
use super::pieces::{KeptPieces, Pieces};
use crate::abi::{self, Cookie, Piece};
use crate::domain::Bound;
use crate::fault::{Result, refuse};

struct Guest {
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

pub struct Lobby {
    /// By their numbers, which grow in the order of posting.
    guests: BTreeMap<u64, Guest>,
    by_context: BTreeSet<(Cookie, u64)>,
    buffers: Slab<Buffer>,
    /// `FI_OPT_MIN_MULTI_RECV`
    pub least: usize,
}

impl Default for Lobby {
    fn default() -> Self {
        Self { guests: BTreeMap::new(), by_context: BTreeSet::new(), buffers: Slab::new(), least: 64 }
    }
}

impl Lobby {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.guests.is_empty()
    }

    fn push(&mut self, guest: Guest) {
        let at = self.guests.last_key_value().map_or(0, |(last, _)| last + 1);
        self.by_context.insert((guest.note.context, at));
        self.guests.insert(at, guest);
    }

    fn remove(&mut self, at: u64) -> Option<Guest> {
        self.guests.remove(&at).inspect(|guest| _ = self.by_context.remove(&(guest.note.context, at)))
    }

    /// Makes the guests that name the entry `addr` wait for its new worker.
    pub fn redirect(&mut self, addr: u64, peer: PeerId) {
        for guest in self.guests.values_mut().filter(|guest| guest.source == Some(addr)) {
            guest.pattern = guest.pattern.source(peer);
        }
    }
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the operation was cancelled")
}

impl Endpoint {
    #[inline(never)]
    pub(super) fn enter_lobby(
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
        let buffer = Buffer { landing: 0, used: false, least: self.lobby.least.max(1), closed: None };
        let room = if multi { Err(self.lobby.buffers.insert(buffer)) } else { Ok(data.keep()) };
        self.lobby.push(Guest { pattern, source, note, room });
        self.serve_lobby(bound);
        Ok(())
    }

    /// Gives each message that has arrived to the oldest guest that takes it.
    pub(super) fn serve_lobby(&mut self, bound: &mut Bound) {
        let mut first = 0;
        while let Some((&at, guest)) = self.lobby.guests.range(first..).next() {
            let (pattern, note) = (guest.pattern, guest.note);
            match (self.worker.probe_arrived(pattern), &guest.room) {
                (Ok(None), _) if !self.directed || matches!(self.worker.probe_arrived(Pattern::plain()), Ok(None)) => {
                    return;
                }
                (Ok(None), _) => first = at + 1,
                (Ok(Some(message)), &Err(key)) if message.len <= note.len || !self.lobby.buffers[key].used => {
                    self.land(bound, at, key, message.len.min(note.len));
                }
                // The next buffer may hold all of it.
                (Ok(Some(_)), &Err(key)) => self.close_buffer(bound, at, key, false),
                (Ok(Some(_)), Ok(pieces)) => {
                    let pieces = pieces.clone();
                    self.lobby.remove(at);
                    self.receive_or_fail(bound, pattern, pieces.get(), note, Extra::None);
                }
                (Err(error), _) => self.dismiss(bound, at, error),
            }
        }
    }

    fn land(&mut self, bound: &mut Bound, at: u64, key: usize, len: usize) {
        let Some(guest) = self.lobby.guests.get_mut(&at) else { return };
        let buffer = &mut self.lobby.buffers[key];
        let (pattern, note) = (guest.pattern, Note { len, ..guest.note });
        (guest.note.buf, guest.note.len) = (note.buf + len, guest.note.len - len);
        (buffer.landing, buffer.used) = (buffer.landing + 1, true);
        if guest.note.len < buffer.least {
            buffer.closed = Some(false);
            self.lobby.remove(at);
        }
        let piece = Piece { start: std::ptr::with_exposed_provenance_mut(note.buf), len };
        // SAFETY: the piece lies in a buffer that the caller has posted, and no other operation fills it.
        let data = unsafe { Pieces::one(&piece) };
        self.receive_or_fail(bound, pattern, data, note, Extra::Part(key));
    }

    /// Reports a message that has landed in a buffer, and the buffer's release if that was the last.
    #[inline(never)]
    pub(super) fn finish_part(&mut self, key: usize, note: Note, completion: &Completion, bound: &mut Bound) {
        self.lobby.buffers[key].landing -= 1;
        if let Buffer { landing: 0, closed: Some(false), .. } = self.lobby.buffers[key] {
            self.lobby.buffers.remove(key);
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
        self.lobby.buffers[key].closed = Some(cancelled);
        if let Some(guest) = self.lobby.remove(at) {
            self.release_if_free(bound, key, guest.note);
        }
    }

    fn release_if_free(&mut self, bound: &mut Bound, key: usize, note: Note) {
        let Buffer { landing: 0, closed: Some(was_cancelled), .. } = self.lobby.buffers[key] else { return };
        self.lobby.buffers.remove(key);
        if was_cancelled {
            self.fail(Note { flags: note.flags | abi::MULTI_RECV, ..note }, None, cancelled(), bound);
        } else {
            self.announce(&Note { flags: abi::MULTI_RECV, ..note }, None, bound);
        }
    }

    /// Ends a guest's wait. A buffer that messages are still landing in is given back after them, as cancelled.
    fn dismiss(&mut self, bound: &mut Bound, at: u64, error: Error) {
        let Guest { note, ref room, .. } = self.lobby.guests[&at];
        let flags = match *room {
            Err(key) if self.lobby.buffers[key].landing > 0 => return self.close_buffer(bound, at, key, true),
            Err(key) => {
                self.lobby.buffers.remove(key);
                note.flags | abi::MULTI_RECV
            }
            Ok(_) => note.flags,
        };
        self.lobby.remove(at);
        self.fail(Note { flags, ..note }, None, error, bound);
    }

    /// Returns whether the lobby had such a receive.
    pub(super) fn cancel_in_lobby(&mut self, bound: &mut Bound, context: Cookie) -> bool {
        let found = self.lobby.by_context.range((context, 0)..=(context, u64::MAX)).next().map(|&(_, at)| at);
        found.map(|at| self.dismiss(bound, at, cancelled())).is_some()
    }
}
