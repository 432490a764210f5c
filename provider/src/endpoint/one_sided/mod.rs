//! Reads, writes and atomics. Each completes when its target has carried it out.

mod atomic;
pub mod rma;
pub mod written;

pub use atomic::{CALLS as ATOMIC, query_atomic};
use weftline::PeerId;

use super::Endpoint;
use crate::abi::{self, Cookie, RemotePiece};
use crate::domain::Bound;
use crate::fault::{AGAIN, Result, check_flags, refuse};
use crate::info::TX_FLAGS;

/// Beyond this many unfinished one-sided operations, a further one is told to try again.
const MAX_UNFINISHED: usize = 1 << 18;

impl Endpoint {
    /// The peer of a one-sided operation. Unlike sends, these end by progress alone, so a caller can wait for room.
    fn target(&mut self, addr: u64, bound: &Bound) -> Result<PeerId> {
        let peer = self.peers.get(addr, &mut self.worker, bound)?;
        // A target that lags holds up no operation on another.
        if self.ops.accessing >= MAX_UNFINISHED
            && self.worker.endpoint(peer)?.counters().unfinished >= MAX_UNFINISHED as u64
        {
            return Err(AGAIN);
        }
        Ok(peer)
    }
}

/// Where an operation goes, and how it is reported.
#[derive(Clone, Copy)]
struct RmaRequest {
    addr: u64,
    offset: u64,
    key: u64,
    context: Cookie,
    manner: Manner,
}

#[derive(Clone, Copy)]
enum Manner {
    /// With the endpoint's flags.
    Default,
    Flags(u64),
    /// An inject call, which makes no entry.
    Inject,
}

impl RmaRequest {
    fn new(addr: u64, offset: u64, key: u64, context: Cookie) -> Self {
        Self { addr, offset, key, context, manner: Manner::Default }
    }

    fn inject(addr: u64, offset: u64, key: u64) -> Self {
        Self { manner: Manner::Inject, ..Self::new(addr, offset, key, 0) }
    }

    /// Also gives the length of the remote piece.
    ///
    /// # Safety
    /// There are `count` remote pieces.
    unsafe fn of_message(
        addr: u64,
        (remote, count): (*const RemotePiece, usize),
        context: Cookie,
        flags: u64,
    ) -> Result<(Self, usize)> {
        check_flags("a one-sided operation", flags, TX_FLAGS | abi::MORE | abi::REMOTE_CQ_DATA)?;
        if count != 1 {
            return Err(refuse(libc::EINVAL, format_args!("an operation has one remote piece, and this has {count}")));
        }
        // SAFETY: the caller's promise.
        let remote = unsafe { remote.read() };
        Ok((Self { addr, offset: remote.addr, key: remote.key, context, manner: Manner::Flags(flags) }, remote.len))
    }

    /// Whether its buffer is free at once, and whether its success makes an entry.
    fn injects_and_reports(&self, side: &super::Side) -> (bool, bool) {
        let flags = match self.manner {
            Manner::Inject => return (true, false),
            Manner::Default => side.flags,
            Manner::Flags(flags) => flags,
        };
        (flags & abi::INJECT != 0, side.reports(flags))
    }
}
