//! The checks that a send or a one-sided operation must pass before it becomes a request.

use weftline_core::{Error, ErrorKind, Result};

use super::parts::Parts;
use crate::index::PeerIx;
use crate::message::{PeerId, SendOptions};
use crate::requests::MAX_UNFINISHED_SENDS;

/// Checks that `to` is a peer of this worker that has not been closed and has not failed.
#[inline(always)]
pub fn peer(parts: &Parts, to: PeerId) -> Result<PeerIx> {
    let peer = parts.peers.resolve(to)?;
    parts.peers[peer].connection.lifecycle.error().cloned().map_or(Ok(peer), Err)
}

/// Checks also that one more request may be sent to `to`.
pub fn request(parts: &Parts, to: PeerId) -> Result<PeerIx> {
    let peer = peer(parts, to)?;
    if parts.requests.of(peer).outgoing() >= MAX_UNFINISHED_SENDS {
        let why = format!("{MAX_UNFINISHED_SENDS} operations on it are unfinished, which is the limit");
        let message = format!("cannot send to {}: {why}; let it take some first", parts.peers[peer]);
        return Err(Error::new(ErrorKind::Limit, message));
    }
    Ok(peer)
}

/// Checks also the options of a message.
pub fn message(parts: &Parts, to: PeerId, options: &SendOptions<'_>) -> Result<PeerIx> {
    let (len, limit) = (options.header.len(), SendOptions::MAX_HEADER);
    if len > limit {
        let message = format!("an active message's header has {len} bytes, and the limit is {limit}");
        return Err(Error::new(ErrorKind::Argument, message));
    }
    request(parts, to)
}
