//! One-sided operations at their target, for memory that the initiator could not map.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use weftline_core::memory::{Access, Region, copy_shared};
use weftline_core::transport::{Outcome, Urgency};

use super::inbound::Fault;
use super::outbound::Body;
use super::{Engine, MAX_UNFINISHED_SENDS, Ports};
use crate::HandlerId;
use crate::memory::{RawAtomic, Refusal, View};
use crate::wire::{Frame, MAX_HEAD, Span};

/// A get whose bytes have not all been sent.
pub struct Serving {
    op: u64,
    span: Span,
    sent: usize,
}

/// Runs `access` on the bytes of `span`, which stay valid meanwhile, if the region allows it.
fn visit<T>(
    view: Option<&Arc<View>>,
    need: Access,
    span: Span,
    access: impl FnOnce(Region) -> T,
) -> Result<T, Refusal> {
    let window = view.ok_or(Refusal::Revoked)?.lock();
    let size = |word: u64| usize::try_from(word).unwrap_or(usize::MAX);
    window.ok_or(Refusal::Revoked)?.check(need, size(span.start), size(span.len)).map(access)
}

impl Engine {
    fn view(&mut self, region: u64) -> Option<&Arc<View>> {
        if self.views.len() == self.views.capacity() {
            self.views.retain(|_, view| view.lock().is_some());
            self.views.reserve(self.views.len() + 1);
        }
        match self.views.entry(region) {
            // A revoked region's number may have been given to another since.
            Entry::Occupied(mut known) if known.get().lock().is_none() => {
                known.insert(self.context.0.registry.view(region)?);
                Some(known.into_mut())
            }
            Entry::Occupied(known) => Some(known.into_mut()),
            Entry::Vacant(unknown) => Some(unknown.insert(self.context.0.registry.view(region)?)),
        }
    }

    /// A peer that asks without reading the answers must not fill our memory with them. One that keeps to its
    /// limit of unfinished operations comes nowhere near this.
    fn check_backlog(&self, index: u32) -> Result<(), Fault> {
        let connection = &self.peers[index as usize].connection;
        if connection.controls.len() + connection.serving.len() > 4 * MAX_UNFINISHED_SENDS {
            return Err("one-sided operations far beyond the limit of unfinished ones".into());
        }
        Ok(())
    }

    /// Each piece is checked against the whole put, so one that is refused changes nothing.
    pub(super) fn on_put(
        &mut self,
        index: u32,
        (op, span, at, notify): (u64, Span, u64, Option<(HandlerId, u64)>),
        bytes: &[u8],
    ) -> Result<(), Fault> {
        let end = at.checked_add(bytes.len() as u64).filter(|&end| end <= span.len).ok_or("a piece outside its put")?;
        // SAFETY: `visit` vouches for the whole, in which the piece lies.
        let store = |whole: Region| unsafe { copy_shared(bytes.as_ptr(), whole.start.add(at as usize), bytes.len()) };
        let outcome = visit(self.view(span.region), Access::WRITE, span, store);
        if end == span.len {
            self.check_backlog(index)?;
            self.tell(index, Frame::Answer { op, outcome: outcome.map(|()| 0) });
            if let (Ok(()), Some((handler, value))) = (outcome, notify) {
                self.on_notification(index, handler, value);
            }
        }
        Ok(())
    }

    pub(super) fn on_atomic(&mut self, index: u32, op: u64, span: Span, atomic: RawAtomic) -> Result<(), Fault> {
        self.check_backlog(index)?;
        // SAFETY: `visit` has checked the right, the bounds and the alignment.
        let outcome = visit(self.view(span.region), Access::ATOMIC, span, |word| unsafe { atomic.apply(word) });
        self.tell(index, Frame::Answer { op, outcome });
        Ok(())
    }

    pub(super) fn on_get(&mut self, index: u32, op: u64, span: Span) -> Result<(), Fault> {
        self.check_backlog(index)?;
        self.peers[index as usize].connection.serving.push_back(Serving { op, span, sent: 0 });
        self.mark_dirty(index);
        Ok(())
    }

    /// Sends what the primary lane has room for of the peer's gets. Returns whether anything moved.
    pub(super) fn serve_gets(&mut self, ports: &mut Ports, index: u32) -> bool {
        let mut moved = false;
        loop {
            let connection = &self.peers[index as usize].connection;
            let (Some(&Serving { op, span, sent }), Some(lane)) = (connection.serving.front(), connection.primary)
            else {
                return moved;
            };
            let (room, only) = (self.lanes[lane].info.max_reserve - MAX_HEAD, connection.serving.len() == 1);
            let view = self.view(span.region).cloned();
            let outcome = visit(view.as_ref(), Access::READ, span, |whole| {
                let piece = whole.part(sent, room);
                let last = sent + piece.len == whole.len;
                let (body, urgency) = (Body::Shared(piece), if last && only { Urgency::Now } else { Urgency::Later });
                let full =
                    matches!(self.emit(ports, index, (Frame::Reply { op }, &[]), body, urgency), Ok(Outcome::Full));
                (!full).then_some((piece.len, last))
            });
            let serving = &mut self.peers[index as usize].connection.serving;
            match outcome {
                Ok(None) => return moved,
                Ok(Some((len, false))) => serving[0].sent += len,
                Ok(Some((_, true))) => drop(serving.pop_front()),
                Err(refusal) => {
                    serving.pop_front();
                    self.tell(index, Frame::Answer { op, outcome: Err(refusal) });
                }
            }
            moved = true;
        }
    }
}
