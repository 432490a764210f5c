//! A transport's share of a worker: connecting, polling and sleeping.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::endpoint::Endpoint;
use super::sink::Sink;
use crate::report::PathReport;
use crate::{Address, WorkerId};

/// A transport's share of a worker. It opens lanes and reports their events. No call blocks.
#[doc(alias("uct_iface", "interface"))]
pub trait Port: Endpoint + Send {
    /// How to reach this port, best first: at least one hint, of at most 255 bytes each. A peer's port reads them with
    /// [`Address::hints`].
    #[doc(alias = "iface_address")]
    fn hints(&self) -> Vec<Vec<u8>>;

    /// Tells the port its worker's finished address, before any call but `hints`.
    fn start(&mut self, own: &Address);

    /// Starts to dial `peer`. [`Sink::opened`] or [`Sink::unreachable`] follows.
    ///
    /// The call is repeated every few seconds for a peer that has lost a lane of this port. The port then dials the
    /// rails that have no lane, unless it is dialling them already. If it gives up while it has some lane to the peer,
    /// no event need follow.
    fn connect(&mut self, peer: &Address, now: Instant);

    /// Dials `peer` briefly in case it cannot dial us, and opens a lane only if it is trying to. Otherwise no event
    /// follows. Returns false, at next to no cost, if there is no need. Only a transport whose paths may be one-way
    /// implements it.
    fn offer(&mut self, _peer: &Address, _now: Instant) -> bool {
        false
    }

    /// Gives up every unfinished connect attempt with `peer`. Open lanes stay.
    fn stop_connecting(&mut self, peer: WorkerId);

    /// Frees all that the port remembers of a peer that has no lane and no unfinished connect attempt.
    fn forget(&mut self, _peer: WorkerId) {}

    /// The paths to `peer` that were considered and are not lanes.
    fn paths(&self, _peer: &Address) -> Vec<PathReport> {
        Vec::new()
    }

    /// Moves a batch of data each way. Returns whether anything moved. An idle poll should cost nanoseconds.
    #[doc(alias = "progress")]
    fn poll(&mut self, sink: &mut dyn Sink) -> bool;

    /// Does what is too slow for each poll: accepting, timers, liveness. It is called every few milliseconds while the
    /// worker makes progress, and after each sleep. Returns whether anything moved.
    fn maintain(&mut self, now: Instant, sink: &mut dyn Sink) -> bool;

    /// A descriptor that becomes readable when an armed port has something to do.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares for the worker to sleep on the descriptor, and says for how long it may: zero if there is work.
    fn arm(&mut self, _now: Instant) -> Duration {
        Duration::ZERO
    }
}
