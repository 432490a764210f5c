//! Work requests and completions, in the terms that both data paths share.

use crate::ibv::AddressHandle;

/// Registered bytes of this process. The key of inline bytes is ignored.
#[derive(Clone, Copy)]
pub struct Local {
    pub start: *const u8,
    pub len: usize,
    pub key: u32,
}

impl Local {
    pub const NONE: Self = Self { start: std::ptr::null(), len: 0, key: 0 };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy)]
pub enum Verb<'a> {
    Send,
    /// A send whose bytes are followed by these.
    Gather(Local),
    /// To this queue pair.
    Datagram(&'a AddressHandle, u32),
    Write(Remote),
    Read(Remote),
    FetchAdd(Remote, u64),
    /// The expected value, and the new one.
    CompareSwap(Remote, u64, u64),
}

#[derive(Clone, Copy)]
pub struct Wr<'a> {
    pub verb: Verb<'a>,
    pub local: Local,
    /// The bytes are copied into the request, by the time that it is rung.
    pub inline: bool,
    /// It gives a completion even if it succeeds, and that stands for all before it too.
    pub signalled: bool,
}

/// Names a request among those of its queue pair that are in flight.
pub type WrId = u16;

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub queue_pair: u32,
    /// An `ibv_wc_status`.
    pub status: u32,
    /// A receive's buffer, or else a `WrId`.
    pub id: u16,
    pub received: bool,
    /// Of a receive: its length, and how much of it has been handled.
    pub len: u32,
    pub handled: u32,
}
