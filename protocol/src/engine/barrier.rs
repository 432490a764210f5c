//! Flushes and fences that do not block.
//!
//! Each is a *barrier*: a request in the peer's send queue that stays at the front until every one-sided operation
//! ahead of it has finished. So nothing behind it starts before then, and the barrier is over when it leaves the queue.

use std::sync::atomic::{Ordering, fence};

use weftline_core::Result;
use weftline_core::transport::Urgency;

use super::parts::Parts;
use super::{admit, post_send};
use crate::index::PeerIx;
use crate::message::PeerId;
use crate::ports::Ports;
use crate::registry::OwnerId;
use crate::requests::{Begun, Poster};

/// Whether a flush has anything to wait for.
fn is_busy(parts: &Parts, peer: PeerIx) -> bool {
    parts.requests.of(peer).rma() > 0
        || (parts.requests.of(peer).outgoing() > 0 && parts.peers[peer].connection.tx.queue_len() > 0)
}

pub fn flush_peer(parts: &mut Parts, ports: &mut Ports, to: PeerId, poster: Poster) -> Result<Begun<()>> {
    fence(Ordering::SeqCst);
    if !is_busy(parts, to.index) || admit::peer(parts, to).is_err() {
        let is_waiting = parts.requests.of(to.index).rma() > 0;
        let ended = if is_waiting { admit::peer(parts, to).err() } else { None };
        return parts.requests.take_unreported(to.index).or(ended).map_or(Ok(Begun::Done(())), Err);
    }
    let request = parts.requests.add_barrier(poster, to);
    post_send::enqueue(parts, ports, to.index, request, Urgency::Now);
    Ok(Begun::Pending(request))
}

pub fn flush_all(parts: &mut Parts, ports: &mut Ports, poster: Poster) -> Result<Begun<()>> {
    fence(Ordering::SeqCst);
    let mut peers = parts.requests.peers_with_outgoing();
    peers.retain(|&peer| is_busy(parts, peer));
    if peers.is_empty() {
        return parts.requests.take_all_unreported().map_or(Ok(Begun::Done(())), Err);
    }
    let whole = parts.requests.add_whole(poster, peers.len());
    for peer in peers {
        let (to, part) = (parts.peers[peer].id(), Poster::part_of(whole));
        match flush_peer(parts, ports, to, part) {
            Ok(Begun::Pending(_)) => {}
            outcome => parts.requests.finish_part(whole, outcome.err()),
        }
    }
    Ok(Begun::Pending(whole))
}

pub fn fence_all(parts: &mut Parts, ports: &mut Ports) {
    fence(Ordering::SeqCst);
    if parts.requests.unfinished_rma() == 0 {
        return;
    }
    for peer in parts.requests.peers_with_outgoing() {
        let (to, last) = (parts.peers[peer].id(), parts.peers[peer].connection.tx.back());
        let is_fenced = last.and_then(|last| parts.requests.get(last)).is_some_and(|record| record.is_fence());
        if parts.requests.of(peer).rma() > 0 && !is_fenced && admit::peer(parts, to).is_ok() {
            // Accesses to mapped memory then leave their fast path, and see the fence.
            parts.peers[peer].set_memory_owner(OwnerId::UNKNOWN);
            let request = parts.requests.add_barrier(Poster::NOBODY, to);
            post_send::enqueue(parts, ports, peer, request, Urgency::Now);
        }
    }
}
