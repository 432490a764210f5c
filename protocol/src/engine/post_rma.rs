//! Posting a one-sided operation. On memory that is mapped here it is loads and stores, on other memory of this host
//! a copy between the processes, and otherwise a request.

use weftline_core::Result;
use weftline_core::transport::{Native, Urgency};

use super::parts::Parts;
use super::{admit, drive, post_send};
use crate::buffer::Buffer;
use crate::connection::Route;
use crate::data::Data;
use crate::memory::{Remote, RemoteKey, mapped};
use crate::message::{HandlerId, Label, PeerId, SendOptions, Status};
use crate::peers::Counted;
use crate::ports::Ports;
use crate::registry::{DeviceKeys, Lookup};
use crate::requests::{Begun, Owner, Poster, Rma, RmaTransfer, Verb};
use crate::unwind::without_unwinding;
use crate::wire::{Frame, Span};

/// Starts a one-sided operation. `data` stays valid until it is done or its request has finished.
/// An atomic's old value is its status's user data.
#[inline(always)]
pub fn start(
    parts: &mut Parts,
    ports: &mut Ports,
    (to, remote): (PeerId, Remote<'_>),
    verb: Verb,
    data: Data,
    poster: Poster,
) -> Result<Begun<Status>> {
    let (peer, (need, len)) = (admit::peer(parts, to)?, verb.needs(data.len()));
    let Some(part) = remote.key.check(parts.peers[peer].memory_owner(), need, remote.offset, len)? else {
        // Passing `remote` and `verb` on as they are would put them on the stack in the mapped case too.
        let Remote { key, offset, notify } = remote;
        let span = Span { region: key.id, start: offset as u64, len: len as u64 };
        let rma = Rma { verb, span, memory_len: key.size(), notify, device_atomics: key.has_device_atomics() };
        return start_through_peer(parts, ports, to, rma, key, data, poster);
    };
    let mut status = Status::new(to, &Label::default(), len);
    parts.peers[peer].count(Counted::MappedAccess);
    match verb {
        Verb::Put => {
            // SAFETY: the key keeps its mapping alive, and `check` has seen to the right and the bounds.
            unsafe { mapped::put(data, part) }?;
            if let Some((handler, value)) = remote.notify {
                return notify(parts, ports, status, handler, value, poster);
            }
        }
        // SAFETY: as above.
        Verb::Get => unsafe { mapped::get(data, part) }?,
        // SAFETY: as above, and `check` has seen to the width and the alignment.
        Verb::Atomic(atomic) => status.user_data = Some(unsafe { atomic.apply(part) }),
    }
    Ok(Begun::Done(status))
}

/// Starts an operation on memory that is not mapped here, or is not yet known to be the peer's.
#[inline(never)]
fn start_through_peer(
    parts: &mut Parts,
    ports: &mut Ports,
    to: PeerId,
    rma: Rma,
    key: &RemoteKey,
    mut data: Data,
    poster: Poster,
) -> Result<Begun<Status>> {
    let (peer, is_fenced) = (&mut parts.peers[to.index], parts.requests.of(to.index).is_fenced());
    if !is_fenced && peer.memory_owner() != key.owner && key.is_mapped_from(peer.address().id()) {
        peer.set_memory_owner(key.owner);
        // Loads and stores need no connection, but only a connection reports the peer's death.
        parts.use_peer(to.index);
        drive::catch_up(parts, ports);
        let remote = Remote { key, offset: rma.span.start as usize, notify: rma.notify };
        return start(parts, ports, (to, remote), rma.verb, data, poster);
    }
    let status = Status::new(to, &Label::default(), rma.span.len as usize);
    if !is_fenced && copy_between_processes(parts, ports, to, &rma, &data) {
        return match (rma.verb, rma.notify) {
            (Verb::Put, Some((handler, value))) => notify(parts, ports, status, handler, value, poster),
            _ => Ok(Begun::Done(status)),
        };
    }
    let peer = admit::request(parts, to)?;
    let mut copy = None;
    if poster.owner == Owner::Nobody && matches!(rma.verb, Verb::Put) {
        let mut bytes = vec![0; data.len()];
        data.read(0, &mut bytes)?;
        data = copy.insert(Buffer::Vec(bytes)).as_source()?;
    }
    let devices = if key.is_numbered() { learned_keys(parts, to, &rma) } else { key.devices.clone() };
    let request = parts.requests.add_rma(poster, status, data, RmaTransfer::new(rma, devices));
    parts.requests.hold(request, copy);
    let urgency = parts.urgency_for(poster);
    without_unwinding(|| post_send::enqueue(parts, ports, peer, request, urgency));
    drive::catch_up(parts, ports);
    Ok(Begun::Pending(request))
}

/// Carries out a put or a get through the peer's directory. Returns whether that worked.
fn copy_between_processes(parts: &mut Parts, ports: &mut Ports, to: PeerId, rma: &Rma, data: &Data) -> bool {
    let operation = match rma.verb {
        Verb::Put => Native::Put,
        Verb::Get => Native::Get,
        Verb::Atomic(_) => return false,
    };
    let (peer, context) = (&mut parts.peers[to.index], parts.local.context());
    let Some(directory) = peer.directory(|address| context.open_directory(address)) else { return false };
    let is_copied = mapped::copy_through(directory, (rma.span.region, rma.span.start as usize), data, operation);
    if is_copied {
        peer.count(Counted::CopiedAccess);
        // As with mapped memory, only a connection reports the peer's death.
        parts.use_peer(to.index);
        drive::catch_up(parts, ports);
    }
    is_copied
}

/// The devices' keys for a put or a get on numbered memory, once its owner has told them.
///
/// Atomics and puts that notify stay with the target's worker, which keeps them in order.
fn learned_keys(parts: &mut Parts, to: PeerId, rma: &Rma) -> Option<DeviceKeys> {
    let Route { port, .. } = parts.peers[to.index].connection.tx.route()?;
    let has_device = parts.local.memory_domain(port).is_some_and(|domain| domain.as_shared().is_none());
    if !has_device || rma.notify.is_some() || matches!(rma.verb, Verb::Atomic(_)) {
        return None;
    }
    match parts.learned_keys.look_up(to, rma.span.region) {
        Lookup::Known(keys) => return Some(keys),
        Lookup::Ask => parts.send_control(to.index, Frame::KeyRequest { region: rma.span.region }),
        Lookup::Unknown => {}
    }
    None
}

/// Sends the notification of a put that has finished, as an active message.
#[inline(never)]
fn notify(
    parts: &mut Parts,
    ports: &mut Ports,
    put: Status,
    handler: HandlerId,
    value: u64,
    poster: Poster,
) -> Result<Begun<Status>> {
    let header = value.to_le_bytes();
    let options = SendOptions::active(handler, &header);
    Ok(match post_send::send(parts, ports, put.peer, &options, Data::default(), poster, Urgency::Now)? {
        Begun::Done(()) => Begun::Done(put),
        Begun::Pending(request) => Begun::Pending(request),
    })
}
