//! Sends and injects.

use weftline::{PeerId, Posted, SendOptions, Source, Tag};

use super::ops::{Extra, Note};
use super::pieces::Pieces;
use super::{Endpoint, Kind};
use crate::abi::{self, Cookie};
use crate::domain::Bound;
use crate::fault::{AGAIN, Result, refuse};
use crate::info::MAX_INJECT;

/// The levels of completion at which the peer's endpoint must have the message.
const DELIVERED: u64 = abi::TRANSMIT_COMPLETE | abi::DELIVERY_COMPLETE;

#[derive(Clone, Copy)]
pub struct Outgoing {
    pub addr: u64,
    /// `None` for a plain message.
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

impl Outgoing {
    #[inline(always)]
    fn options(&self) -> SendOptions<'static> {
        let options = self.tag.map_or(SendOptions::plain(), |tag| SendOptions::tagged(Tag(tag)));
        self.data.map_or(options, |data| options.user_data(data))
    }

    #[inline(always)]
    fn note(&self, context: Cookie, len: usize, reports: bool) -> Note {
        let flags = abi::SEND | if self.tag.is_some() { abi::TAGGED } else { abi::MSG };
        Note { context, flags, buf: 0, len, kind: Kind::Send, reports }
    }
}

#[inline(always)]
pub fn check_inject(len: usize) -> Result {
    match len {
        ..=MAX_INJECT => Ok(()),
        _ => Err(refuse(libc::EMSGSIZE, format_args!("an inject has {len} bytes, and the limit is {MAX_INJECT}"))),
    }
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        bound: &mut Bound,
        to: Outgoing,
        data: Pieces<'_>,
        context: Cookie,
        flags: u64,
    ) -> Result {
        let reports = self.tx.reports(flags);
        let peer = self.peers.get(to.addr, &mut self.worker, bound)?;
        if flags & (abi::INJECT | DELIVERED | abi::MATCH_COMPLETE) != 0 {
            return self.send_rarely(bound, (to, peer), data, to.note(context, data.len(), reports), flags);
        }
        let note = to.note(context, data.len(), reports);
        self.post_send(bound, (to.addr, peer), to.options(), data.source(), note, Extra::None)
    }

    #[inline(never)]
    fn send_rarely(
        &mut self,
        bound: &mut Bound,
        (to, peer): (Outgoing, PeerId),
        data: Pieces<'_>,
        note: Note,
        flags: u64,
    ) -> Result {
        let (injects, target) = (flags & abi::INJECT != 0, (to.addr, peer));
        if injects {
            check_inject(note.len)?;
        }
        // A level of completion means nothing for a send whose completion nobody sees.
        let is_seen = note.reports || self.counters[Kind::Send as usize].is_some();
        let (options, waits_for_peer) = if flags & abi::MATCH_COMPLETE != 0 {
            (to.options().synchronous(), true)
        } else if is_seen && flags & DELIVERED != 0 {
            (to.options().delivered(), true)
        } else {
            (to.options(), false)
        };
        match (injects, waits_for_peer) {
            (true, true) => self.send_copy(bound, target, options, data, note),
            (true, false) => self.send_at_once(bound, (to, peer), data, note),
            (false, _) => self.post_send(bound, target, options, data.source(), note, Extra::None),
        }
    }

    #[inline(always)]
    pub(super) fn post_send(
        &mut self,
        bound: &mut Bound,
        (addr, peer): (u64, PeerId),
        options: SendOptions<'_>,
        data: Source<'_>,
        note: Note,
        extra: Extra,
    ) -> Result {
        self.has_sent = true;
        // SAFETY: the bytes are the caller's until the operation is over, or else `extra` holds them.
        match unsafe { self.worker.post_send(peer, options, data, self.ops.next()) } {
            Ok(Posted::Done(())) => self.succeed(&note, None, bound),
            Ok(Posted::Pending(request)) => self.await_end(addr, note, extra, request),
            Err(error) => return Err(self.peers.refusal(addr, error, &mut self.worker, bound)),
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn inject(&mut self, bound: &mut Bound, to: Outgoing, data: Pieces<'_>) -> Result {
        let peer = self.peers.get(to.addr, &mut self.worker, bound)?;
        self.send_at_once(bound, (to, peer), data, to.note(0, data.len(), false))
    }

    /// A message that is reported as sent needs no further call, so one that cannot leave now is refused. Only when
    /// the peer has refused credit is it copied instead: a retry would then wait for a receive that may come last.
    #[inline(always)]
    fn send_at_once(
        &mut self,
        bound: &mut Bound,
        (to, peer): (Outgoing, PeerId),
        data: Pieces<'_>,
        note: Note,
    ) -> Result {
        check_inject(note.len)?;
        self.has_sent = true;
        if self.worker.is_refused_credit(peer) {
            return self.send_copy(bound, (to.addr, peer), to.options(), data, note);
        }
        match self.worker.try_send(peer, to.options(), data.source()) {
            Ok(true) => self.succeed(&note, None, bound),
            Ok(false) => {
                self.peers.await_peer(to.addr);
                return Err(AGAIN);
            }
            Err(error) => return Err(self.peers.refusal(to.addr, error, &mut self.worker, bound)),
        }
        Ok(())
    }

    #[cold]
    fn send_copy(
        &mut self,
        bound: &mut Bound,
        to: (u64, PeerId),
        options: SendOptions<'_>,
        data: Pieces<'_>,
        note: Note,
    ) -> Result {
        let copy = data.to_vec();
        // SAFETY: the operation holds the vector, whose bytes do not move with it.
        let source = unsafe { Source::from_raw_parts(copy.as_ptr(), copy.len()) };
        self.post_send(bound, to, options, source, note, Extra::Copy(copy))
    }
}
