//! A worker's links as the protocol sees them. They linger at exit, since the device drops what it has not sent.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use weftline_core::exit::Lingering;
use weftline_core::report::PathReport;
use weftline_core::transport::{Endpoint, Native, Outcome, Port, Sink, Slot, Urgency};
use weftline_core::{Address, Error, Result, WorkerId};

use crate::links::Links;
use crate::wire;

pub struct UdaplPort {
    links: Lingering<Links>,
    descriptor: OwnedFd,
}

impl UdaplPort {
    pub fn new(links: Links, linger: Duration) -> Result<Self> {
        let descriptor = links.endpoints.descriptor().try_clone_to_owned();
        let descriptor = descriptor.map_err(|cause| Error::system("copy an event descriptor", cause))?;
        Ok(Self { links: Lingering::new(links, linger), descriptor })
    }
}

impl Endpoint for UdaplPort {
    fn reserve(&mut self, Slot(slot): Slot, len: usize) -> Option<&mut [u8]> {
        // SAFETY: the room is in a send buffer that the device has finished with. Only a later call on this port
        // posts or frees it, and settling at exit does neither.
        self.links.turn().reserve(slot, len).map(|room| unsafe { room.bytes_mut() })
    }

    fn commit(&mut self, Slot(slot): Slot, len: usize, urgency: Urgency) -> Outcome {
        self.links.turn().commit(slot, len, urgency)
    }

    unsafe fn access(&mut self, Slot(slot): Slot, key: &[u8], offset: u64, operation: Native, token: u64) -> bool {
        // SAFETY: the caller's promise is the same.
        unsafe { self.links.turn().start(slot, (key, offset), operation, token) }
    }

    fn stop_access(&mut self, token: u64) {
        self.links.turn().stop(token);
    }

    fn is_settled(&mut self, Slot(slot): Slot) -> bool {
        self.links.turn().is_settled(slot)
    }

    fn close(&mut self, Slot(slot): Slot) {
        self.links.turn().remove(slot);
    }
}

impl Port for UdaplPort {
    fn hints(&self) -> Vec<Vec<u8>> {
        vec![wire::write_hint(self.links.look(|links| links.endpoints.service))]
    }

    fn start(&mut self, own: &Address) {
        self.links.turn().own = Some(own.clone());
    }

    fn connect(&mut self, peer: &Address, now: Instant) {
        self.links.turn().connect(peer, now);
    }

    fn stop_connecting(&mut self, peer: WorkerId) {
        self.links.turn().stop_connecting(peer);
    }

    fn forget(&mut self, peer: WorkerId) {
        self.links.turn().forget(peer);
    }

    fn paths(&self, peer: &Address) -> Vec<PathReport> {
        self.links.look(|links| links.paths(peer))
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        self.links.turn().poll(sink)
    }

    fn maintain(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        self.links.turn().maintain(now, sink)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptor.as_fd())
    }

    fn arm(&mut self, now: Instant) -> Duration {
        self.links.turn().arm(now)
    }
}
