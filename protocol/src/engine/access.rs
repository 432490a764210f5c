//! One-sided operations at their initiator: loads and stores where the memory is mapped, the work of a
//! device where one reaches it (see `native`), and frames elsewhere.
//!
//! Frames keep their place in the peer's queue of sends, and an operation finishes on the target's answer. So a
//! finished one has taken effect, and a refusal belongs to the operation that caused it.

use weftline_core::memory::Access;
use weftline_core::transport::{Outcome, Urgency};
use weftline_core::{Error, ErrorKind, Result};

use super::inbound::Fault;
use super::outbound::Body;
use super::{Begun, Engine, OpId, Owner, Ports, State};
use crate::data::Data;
use crate::memory::{RawAtomic, Refusal, mapped};
use crate::message::Label;
use crate::wire::{Frame, MAX_HEAD, Span};
use crate::{HandlerId, PeerId, Remote, RemoteKey, SendOptions, Status};

#[derive(Clone, Copy)]
pub enum Verb {
    Put,
    Get,
    Atomic(RawAtomic),
}

impl Verb {
    /// The right that it needs, and how many bytes it touches.
    #[inline(always)]
    fn needs(&self, data: &Data) -> (Access, usize) {
        match self {
            Self::Put => (Access::WRITE, data.len()),
            Self::Get => (Access::READ, data.len()),
            Self::Atomic(atomic) => (Access::ATOMIC, atomic.width()),
        }
    }
}

/// A one-sided operation that travels in frames.
#[derive(Clone, Copy)]
pub struct Errand {
    pub verb: Verb,
    pub span: Span,
    size: usize,
    pub notify: Option<(HandlerId, u64)>,
    device_atomics: bool,
}

impl Engine {
    /// Starts a one-sided operation. `data` stays valid until it is done or its operation has finished.
    /// An atomic's old value is its status's user data.
    #[inline(always)]
    pub fn access(
        &mut self,
        ports: &mut Ports,
        (to, remote): (PeerId, Remote<'_>),
        verb: Verb,
        data: Data,
        poster: (Owner, u64),
    ) -> Result<Begun<Status>> {
        let (index, (need, len)) = (self.admit(to)?, verb.needs(&data));
        let Some(part) = remote.key.check(self.peers[index as usize].owner, need, remote.offset, len)? else {
            // Passing `remote` and `verb` on as they are would put them on the stack in the mapped case too.
            let span = Span { region: remote.key.id, start: remote.offset as u64, len: len as u64 };
            let device_atomics = remote.key.has_device_atomics();
            let errand = Errand { verb, span, size: remote.key.size(), notify: remote.notify, device_atomics };
            return self.access_through_peer(ports, to, (errand, remote.key), data, poster);
        };
        let mut status = Status::new(to, &Label::default(), len);
        self.peers[index as usize].counts.mapped_accesses += 1;
        match verb {
            Verb::Put => {
                // SAFETY: the key keeps its mapping alive, and `check` has seen to the right and the bounds.
                unsafe { mapped::put(data, part) }?;
                if let Some((handler, value)) = remote.notify {
                    return self.notify(ports, status, (handler, value), poster);
                }
            }
            // SAFETY: as above.
            Verb::Get => unsafe { mapped::get(data, part) }?,
            // SAFETY: as above, and `check` has seen to the width and the alignment.
            Verb::Atomic(atomic) => status.user_data = Some(unsafe { atomic.apply(part) }),
        }
        Ok(Begun::Done(status))
    }

    /// Starts an operation on memory that is not mapped here, or not yet known to be the peer's.
    #[inline(never)]
    fn access_through_peer(
        &mut self,
        ports: &mut Ports,
        to: PeerId,
        (errand, key): (Errand, &RemoteKey),
        data: Data,
        poster: (Owner, u64),
    ) -> Result<Begun<Status>> {
        let peer = &mut self.peers[to.index as usize];
        if peer.owner != key.owner && key.is_mapped_from(peer.address.id()) {
            peer.owner = key.owner;
            // Loads and stores need no connection, but only a connection reports the peer's death.
            self.use_peer(to.index);
            self.act(ports);
            let remote = Remote { key, offset: errand.span.start as usize, notify: errand.notify };
            return self.access(ports, (to, remote), errand.verb, data, poster);
        }
        let status = Status::new(to, &Label::default(), errand.span.len as usize);
        Ok(Begun::Pending(self.queue_errand(ports, status, (errand, key), data, poster)))
    }

    #[inline(never)]
    fn notify(
        &mut self,
        ports: &mut Ports,
        status: Status,
        call: (HandlerId, u64),
        poster: (Owner, u64),
    ) -> Result<Begun<Status>> {
        let header = call.1.to_le_bytes();
        Ok(
            match self.send(
                ports,
                status.peer,
                &SendOptions::active(call.0, &header),
                Data::default(),
                poster,
                Urgency::Now,
            )? {
                Begun::Done(()) => Begun::Done(status),
                Begun::Pending(id) => Begun::Pending(id),
            },
        )
    }

    fn queue_errand(
        &mut self,
        ports: &mut Ports,
        status: Status,
        (errand, key): (Errand, &RemoteKey),
        data: Data,
        poster: (Owner, u64),
    ) -> OpId {
        let ((id, op), index) = (self.ops.create(poster.0, poster.1), status.peer.index);
        (op.state, op.peer, op.status, op.data) = (State::Queued, index, status, data);
        (op.transfer().errand, op.transfer().device_keys) = (Some(errand), key.devices.clone());
        let peer = &mut self.peers[index as usize];
        peer.sending += 1;
        peer.accessing += 1;
        // It needs our progress for its answer anyway, and each write costs the target one in return.
        let urgency = if poster.0 == Owner::Caller { Urgency::Now } else { Urgency::Later };
        self.enqueue(ports, index, id, urgency);
        id
    }

    /// Gives the primary lane the frames of `errand`, whose pieces hold at most `room` bytes.
    /// Returns false if some must wait.
    pub(super) fn transmit_errand(
        &mut self,
        ports: &mut Ports,
        id: OpId,
        errand: Errand,
        room: usize,
        urgency: Urgency,
    ) -> bool {
        if self.start_natively(ports, id, errand, room) {
            return true;
        }
        let (index, op, span) = (self.ops[id.index].peer, id.to_wire(), errand.span);
        let mut data = std::mem::take(&mut self.ops[id.index].data);
        let mut at = self.ops[id.index].transfer().moved;
        let sent = loop {
            let end = data.len().min(at + room - MAX_HEAD);
            let (frame, body, last) = match errand.verb {
                Verb::Put => {
                    let frame = Frame::Put { op, span, at: at as u64, notify: errand.notify };
                    (frame, Body::Data(&mut data, at..end), end as u64 == span.len)
                }
                Verb::Get => (Frame::Get { op, span }, Body::Bytes(&[]), true),
                Verb::Atomic(atomic) => {
                    (Frame::Atomic { op, region: span.region, start: span.start, atomic }, Body::Bytes(&[]), true)
                }
            };
            match self.emit(ports, index, (frame, &[]), body, if last { urgency } else { Urgency::Later }) {
                Ok(Outcome::Full) => break Ok(false),
                Ok(_) if last => break Ok(true),
                Ok(_) => at = end,
                Err(error) => break Err(error),
            }
        };
        let op = &mut self.ops[id.index];
        (op.data, op.transfer().moved) = (data, at);
        match sent {
            Ok(false) => return false,
            Ok(true) => {
                op.state = State::Awaiting;
                self.peers[index as usize].counts.emulated_accesses += 1;
            }
            Err(error) => self.fail(id.index, error),
        }
        true
    }

    /// Takes the next piece of a get. Like an answer, it may be for an operation that was aborted.
    pub(super) fn on_reply(&mut self, index: u32, id: OpId, bytes: &[u8]) -> Result<(), Fault> {
        let Some(op) = self.ops.get_if(id, index, State::Awaiting) else { return Ok(()) };
        let (len, transfer) = (op.data.len(), op.transfer());
        let at = transfer.moved;
        if !matches!(transfer.errand, Some(Errand { verb: Verb::Get, .. })) || bytes.len() > len - at {
            return Err("bytes that no get asked for".into());
        }
        transfer.moved += bytes.len();
        op.store(at, bytes);
        if at + bytes.len() == len {
            self.finish(id.index);
        }
        Ok(())
    }

    pub(super) fn on_answer(&mut self, index: u32, id: OpId, outcome: Result<u64, Refusal>) -> Result<(), Fault> {
        let Some(op) = self.ops.get_if(id, index, State::Awaiting) else { return Ok(()) };
        let Some(errand) = op.transfer().errand else { return Ok(()) };
        let (need, len) = errand.verb.needs(&op.data);
        match (outcome, errand.verb) {
            (Err(Refusal::NotPermitted), Verb::Atomic(_)) if errand.device_atomics => {
                let why =
                    "this memory takes only aligned 64-bit atomics that come through its owner's first RDMA device";
                op.error = Some(Error::new(ErrorKind::NotPermitted, format!("cannot apply an atomic: {why}")));
            }
            (Err(refusal), _) => op.error = Some(refusal.error(need, errand.span.start as usize, len, errand.size)),
            (Ok(_), Verb::Get) => return Err("an answer to a get without its bytes".into()),
            (Ok(old), Verb::Atomic(_)) => op.status.user_data = Some(old),
            (Ok(_), Verb::Put) => {}
        }
        self.finish(id.index);
        Ok(())
    }
}
