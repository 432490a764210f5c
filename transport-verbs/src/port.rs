//! The port as the protocol sees it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::exit::Lingering;
use weftline_core::memory::Region;
use weftline_core::poller::Poller;
use weftline_core::report::PathReport;
use weftline_core::transport::stream::StreamEndpoint;
use weftline_core::transport::{Endpoint, Native, Outcome, Port, Sink, Slot, Urgency};
use weftline_core::{Address, Result, WorkerId};

use crate::datagram::is_datagram_slot;
use crate::local_port::addresses_of;
use crate::memory::Registrar;
use crate::outbox::kind;
use crate::port_address::PortAddress;
use crate::rma::Access;
use crate::state::State;

pub struct VerbsPort {
    pub(crate) state: Lingering<State>,
    /// Whether the rail that the worker prefers is on the direct path.
    #[cfg(feature = "mlx5")]
    is_ring: bool,
    poller: Poller,
}

impl VerbsPort {
    pub fn new(transport: &'static str, worker: WorkerId, registrar: &Arc<Registrar>) -> Result<Self> {
        let poller = Poller::new()?;
        let state = State::new(transport, worker.bits(), registrar, &poller)?;
        Ok(Self {
            #[cfg(feature = "mlx5")]
            is_ring: state.rails[0].is_direct(),
            state: Lingering::new(state, registrar.devices.tuning.linger),
            poller,
        })
    }
}

impl Endpoint for VerbsPort {
    fn reserve(&mut self, Slot(slot): Slot, len: usize) -> Option<&mut [u8]> {
        self.state.lend(|state| {
            if is_datagram_slot(slot) {
                return state.reserve_datagrams(slot, len);
            }
            let lane = state.lanes.get_mut(slot).filter(|lane| lane.takes_frames())?;
            lane.outbox.reserve(&mut state.rails[lane.rail], len)
        })
    }

    fn commit(&mut self, Slot(slot): Slot, len: usize, urgency: Urgency) -> Outcome {
        let state = &mut *self.state.turn();
        let Some(lane) = state.lanes.get_mut(slot) else { return state.commit_datagrams(slot, len, urgency) };
        let full = lane.outbox.commit(kind::FRAME, len);
        if full || urgency == Urgency::Now {
            lane.outbox.post(&mut state.rails[lane.rail]);
            // A post that was refused has sent nothing, and no flush will say otherwise before the lane is lost.
            return if lane.outbox.refusal.is_none() { Outcome::Sent } else { Outcome::Staged(lane.mark + 1) };
        }
        lane.mark += 1;
        let mark = lane.mark;
        state.lanes.list(slot);
        Outcome::Staged(mark)
    }

    unsafe fn lend(&mut self, Slot(slot): Slot, head: &[u8], body: Region) -> Outcome {
        // SAFETY: the caller's promise is the same.
        unsafe { self.state.turn().lend(slot, head, body) }
    }

    fn reclaim(&mut self, Slot(slot): Slot) {
        self.state.turn().reclaim(slot);
    }

    unsafe fn access(&mut self, Slot(slot): Slot, key: &[u8], offset: u64, operation: Native, token: u64) -> bool {
        let mut state = self.state.turn();
        let peer = state.lanes.get(slot).map(|lane| lane.peer).or_else(|| Some(state.datagrams.get(slot)?.peer));
        let Some(peer) = peer else { return false };
        Access::new(key, offset, operation).is_some_and(|access| state.start_job(peer, (token, operation), access))
    }

    fn stop_access(&mut self, token: u64) {
        self.state.turn().jobs.stop(token);
    }

    fn is_settled(&mut self, Slot(slot): Slot) -> bool {
        self.state.turn().is_settled(slot)
    }

    fn close(&mut self, Slot(slot): Slot) {
        self.state.turn().close(slot);
    }

    #[cfg(feature = "mlx5")]
    fn as_ring(&mut self) -> Option<&mut dyn weftline_core::transport::ring::RingEndpoint> {
        if self.is_ring { Some(self) } else { None }
    }

    #[cfg(feature = "mlx5")]
    fn send_short(&mut self, Slot(slot): Slot, first: u64, second: u64, body: &[u8]) -> bool {
        self.state.turn().send_short(slot, [first, second], body)
    }

    fn as_stream(&mut self) -> Option<&mut dyn StreamEndpoint> {
        if self.state.turn().datagrams.is_empty() { None } else { Some(self) }
    }
}

impl StreamEndpoint for VerbsPort {
    fn sends_at_once(&mut self, Slot(slot): Slot, _len: usize) -> bool {
        !is_datagram_slot(slot) || self.state.turn().lets_try_send(slot)
    }
}

impl Port for VerbsPort {
    fn hints(&self) -> Vec<Vec<u8>> {
        self.state.look(|state| addresses_of(&state.ports).iter().map(PortAddress::encode).collect())
    }

    fn start(&mut self, own: &Address) {
        self.state.turn().own = Some(own.clone());
    }

    fn connect(&mut self, peer: &Address, now: Instant) {
        self.state.turn().connect(peer, now);
    }

    fn stop_connecting(&mut self, peer: WorkerId) {
        self.state.turn().stop_dialling(peer);
    }

    fn forget(&mut self, peer: WorkerId) {
        let mut state = self.state.turn();
        state.stop_dialling(peer);
        state.dialer.forget(peer);
    }

    fn paths(&self, peer: &Address) -> Vec<PathReport> {
        self.state.look(|state| state.paths(peer))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.state.turn().poll(sink)
    }

    fn maintain(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.state.turn().maintain(now, &self.poller, sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn arm(&mut self, now: Instant) -> Duration {
        self.state.turn().arm(now)
    }
}
