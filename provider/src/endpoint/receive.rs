//! Receives, peeks and claims.

use weftline::{Pattern, Posted, Selector, Tag};

use super::ops::{Extra, Note};
use super::pieces::Pieces;
use super::restart::Directed;
use super::{Endpoint, Kind};
use crate::abi::{self, Cookie, Entry};
use crate::domain::Bound;
use crate::fault::{Fault, Result, refuse};
use crate::queue::Failure;

#[derive(Clone, Copy)]
pub struct Incoming {
    pub addr: u64,
    /// The tag and the bits of it to ignore; `None` for a plain message.
    pub tag: Option<(u64, u64)>,
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        bound: &mut Bound,
        from: Incoming,
        data: Pieces<'_>,
        context: Cookie,
        flags: u64,
    ) -> Result {
        // Each way out makes its own, so that the quick ones store none.
        let note = |endpoint: &Self| Note {
            context,
            flags: abi::RECV | if from.tag.is_some() { abi::TAGGED } else { abi::MSG },
            buf: data.single().filter(|_| from.tag.is_none()).map_or(0, |only| only.start.expose_provenance()),
            len: data.len(),
            kind: Kind::Receive,
            reports: endpoint.rx.reports(flags),
        };
        let ordinary = flags & (abi::PEEK | abi::CLAIM | abi::DISCARD) == 0;
        if !ordinary {
            return self.peek_or_claim(bound, from, data, note(self), flags);
        }
        let pattern = self.pattern(bound, from)?;
        if from.tag.is_none() && (flags & abi::MULTI_RECV != 0 || !self.multi_recv.is_empty()) {
            let source = Some(from.addr).filter(|_| self.names_source(from));
            return self.queue_multi_recv(bound, (pattern, source), data, note(self), flags & abi::MULTI_RECV != 0);
        }
        if self.names_source(from) && self.peers.has_socket_names() {
            return self.receive_from_socket(bound, (pattern, from.addr), data, note(self));
        }
        Ok(self.post_receive(bound, pattern, data, note(self), Extra::None)?)
    }

    #[cold]
    fn receive_from_socket(
        &mut self,
        bound: &mut Bound,
        (pattern, addr): (Pattern, u64),
        data: Pieces<'_>,
        note: Note,
    ) -> Result {
        self.directed_receives += 1;
        let directed = Directed { addr, pattern, pieces: data.keep(), serial: self.directed_receives, request: None };
        Ok(self.post_receive(bound, pattern, data, note, Extra::Directed(directed.into()))?)
    }

    /// Posts a receive whose call has returned already, so that a refusal goes to the queue.
    pub(super) fn receive_or_fail(
        &mut self,
        bound: &mut Bound,
        pattern: Pattern,
        data: Pieces<'_>,
        note: Note,
        extra: Extra,
    ) {
        if let Err(error) = self.post_receive(bound, pattern, data, note, extra) {
            self.fail(note, None, error, bound);
        }
    }

    #[inline(always)]
    fn names_source(&self, from: Incoming) -> bool {
        self.directed && from.addr != abi::ADDR_UNSPEC
    }

    #[inline(always)]
    fn pattern(&mut self, bound: &Bound, from: Incoming) -> Result<Pattern> {
        let pattern = from.tag.map_or(Pattern::plain(), |(tag, ignore)| Pattern::tagged(Tag(tag)).mask(!ignore));
        if self.names_source(from) {
            let source = if self.peers.has_socket_names() {
                self.peers.socket_source(from.addr, pattern, &mut self.worker, bound)
            } else {
                self.peers.get(from.addr, &mut self.worker, bound)
            };
            return Ok(pattern.source(source?).patient());
        }
        self.peers.awaits_anyone = true;
        Ok(pattern)
    }

    #[inline(always)]
    fn post_receive(
        &mut self,
        bound: &mut Bound,
        selector: impl Into<Selector>,
        data: Pieces<'_>,
        note: Note,
        extra: Extra,
    ) -> weftline::Result<()> {
        let packed = note.pack().filter(|_| matches!(extra, Extra::None));
        // SAFETY: the caller lends the buffers until the operation is over.
        match (unsafe { self.worker.post_recv(selector, data.target(), packed.unwrap_or(self.ops.next())) }?, extra) {
            (Posted::Done(completion), Extra::Part(buffer)) => self.finish_part(buffer, note, &completion, bound),
            (Posted::Done(completion), _) => self.report(&note, &completion, bound),
            (Posted::Pending(request), _) if packed.is_some() => self.ops.add_packed(note.context, request),
            (Posted::Pending(request), extra) => self.ops.add(note, extra, request),
        }
        Ok(())
    }

    #[inline(never)]
    fn peek_or_claim(&mut self, bound: &mut Bound, from: Incoming, data: Pieces<'_>, note: Note, flags: u64) -> Result {
        let (peeks, discards) = (flags & abi::PEEK != 0, flags & abi::DISCARD != 0);
        let claim = if peeks {
            let pattern = self.pattern(bound, from)?;
            if flags & abi::CLAIM != 0 && !discards && self.claims.contains_key(&note.context) {
                return Err(refuse(libc::EINVAL, "this context has claimed a message already"));
            }
            if flags & (abi::CLAIM | abi::DISCARD) == 0 {
                let found = self.worker.probe(pattern)?;
                self.answer_peek(bound, note, found);
                return Ok(());
            }
            self.worker.claim(pattern)?
        } else {
            let claim = (flags & abi::CLAIM != 0).then(|| self.claims.remove(&note.context)).flatten();
            Some(claim.ok_or_else(|| refuse(libc::EINVAL, "no message was claimed with this context"))?)
        };
        let found = claim.as_ref().map(|claim| claim.status());
        match claim {
            Some(claim) if discards => self.worker.discard(claim),
            Some(claim) if peeks => drop(self.claims.insert(note.context, claim)),
            Some(claim) => return Ok(self.post_receive(bound, claim, data, note, Extra::None)?),
            None => {}
        }
        self.answer_peek(bound, note, found);
        Ok(())
    }

    fn answer_peek(&self, bound: &mut Bound, note: Note, found: Option<weftline::Status>) {
        match (found, self.rx.queue) {
            (Some(_), _) => self.announce(&Note { buf: 0, ..note }, found, bound),
            (None, Some(queue)) => bound.queues[queue].push_failure(
                Entry { context: note.context, flags: note.flags, ..Entry::default() },
                Failure { code: Fault(libc::ENOMSG), excess: 0, cause: None },
            ),
            (None, None) => {}
        }
    }
}
