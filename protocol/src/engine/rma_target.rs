//! One-sided operations at their target, for memory that neither the initiator nor its device could reach.

use weftline_core::memory::{Access, Region, copy_shared};
use weftline_core::transport::{Outcome, Urgency};

use super::am::Handlers;
use super::parts::Parts;
use super::step::Step;
use crate::connection::AnyBody;
use crate::index::PeerIx;
use crate::memory::RawAtomic;
use crate::message::HandlerId;
use crate::ports::{Local, Ports};
use crate::registry::{Refusal, Views};
use crate::wire::{Fault, Frame, Span};

const MAX_CONTROLS_BEFORE_KEY: usize = 1024;

/// One piece of a put.
pub struct Put<'a> {
    /// The initiator's name for its request.
    pub request: u64,
    pub span: Span,
    /// The piece's offset within the put.
    pub at: u64,
    pub notify: Option<(HandlerId, u64)>,
    pub bytes: &'a [u8],
}

/// Runs `access` on the bytes of `span`, which stay valid meanwhile, if their memory allows it.
fn visit<T>(
    views: &mut Views,
    local: &Local,
    need: Access,
    span: Span,
    access: impl FnOnce(Region) -> T,
) -> Result<T, Refusal> {
    let size = |word: u64| usize::try_from(word).unwrap_or(usize::MAX);
    let view = views.get(&local.context().0.registry.regions, span.region).ok_or(Refusal::Revoked)?;
    let window = view.lock();
    window.ok_or(Refusal::Revoked)?.check(need, size(span.start), size(span.len)).map(access)
}

/// Each piece is checked against the whole put, so a put that is refused changes nothing.
pub fn on_put(parts: &mut Parts, handlers: &mut Handlers, peer: PeerIx, put: Put<'_>) -> Result<(), Fault> {
    let Put { request, span, at, notify, bytes } = put;
    let end = at.checked_add(bytes.len() as u64).filter(|&end| end <= span.len).ok_or("a piece outside its put")?;
    // SAFETY: `visit` vouches for the whole put, in which the piece lies.
    let store = |whole: Region| unsafe { copy_shared(bytes.as_ptr(), whole.start.add(at as usize), bytes.len()) };
    let outcome = visit(&mut parts.views, &parts.local, Access::WRITE, span, store);
    if end == span.len {
        parts.send_control(peer, Frame::RmaAnswer { request, outcome: outcome.map(|()| 0) });
        if let (Ok(()), Some((handler, value))) = (outcome, notify) {
            handlers.on_notification(parts, peer, handler, value);
        }
    }
    Ok(())
}

pub fn on_atomic(parts: &mut Parts, peer: PeerIx, request: u64, span: Span, atomic: RawAtomic) {
    // SAFETY: `visit` has checked the right, the bounds and the alignment.
    let outcome = visit(&mut parts.views, &parts.local, Access::ATOMIC, span, |word| unsafe { atomic.apply(word) });
    parts.send_control(peer, Frame::RmaAnswer { request, outcome });
}

pub fn on_get(parts: &mut Parts, peer: PeerIx, request: u64, span: Span) {
    parts.peers[peer].connection.outbox.push_get(request, span);
    parts.agenda.mark_ready(peer);
}

/// Answers a request for a device's key, unless many frames wait for the peer. It asks again.
pub fn on_key_request(parts: &mut Parts, peer: PeerIx, region: u64) {
    if parts.peers[peer].connection.outbox.control_count() < MAX_CONTROLS_BEFORE_KEY {
        parts.send_control(peer, Frame::Key { region });
    }
}

/// Sends the next piece of the peer's oldest get.
#[inline]
pub fn step(parts: &mut Parts, ports: &mut Ports, peer: PeerIx) -> Step {
    let connection = &mut parts.peers[peer].connection;
    let Some(get) = connection.outbox.next_get() else { return Step::Idle };
    let sent = visit(&mut parts.views, &parts.local, Access::READ, get.span, |whole| {
        let piece = whole.part(get.sent, connection.tx.frame_payload());
        let is_last = get.sent + piece.len == whole.len;
        let urgency = if is_last && connection.outbox.get_count() == 1 { Urgency::Now } else { Urgency::Later };
        let frame = Frame::GetReply { request: get.request, is_last };
        if matches!(connection.tx.send(ports, &frame, &[], AnyBody::Shared(piece), urgency), Ok(Outcome::Full)) {
            return Step::NoRoom;
        }
        if is_last {
            connection.outbox.pop_get()
        } else {
            connection.outbox.advance_get(piece.len)
        }
        Step::Sent(piece.len)
    });
    sent.unwrap_or_else(|refusal| {
        connection.outbox.pop_get();
        connection.outbox.push_control(Frame::RmaAnswer { request: get.request, outcome: Err(refusal) });
        Step::Sent(0)
    })
}
