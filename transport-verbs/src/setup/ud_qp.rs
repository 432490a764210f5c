//! A rail's UD QP, which carries the set-up of lanes and the records of datagram lanes. A datagram that a broken QP
//! cannot send is as good as lost, and its sender repeats it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::Result;

use crate::buffers::Buffer;
use crate::device::Device;
use crate::ibv::{AddressHandle, Role};
use crate::rail::{Owner, Qp, Rail};
use crate::wr::{Verb, Wr};

/// The room that a device leaves before each received datagram.
pub const GLOBAL_HEADER: usize = 40;

pub struct UdQp {
    qp: Option<Qp>,
    pub number: u32,
    in_flight: VecDeque<(Buffer, Arc<AddressHandle>)>,
    /// A send has failed, which stops the QP.
    broken: bool,
    /// A wait for room has timed out, and no send has completed since.
    is_stuck: bool,
}

impl UdQp {
    pub fn new(rail: &mut Rail, device: &Device) -> Result<Self> {
        let qp = rail.create_qp(device, Role::Datagrams)?;
        rail.owners.insert(qp.handle.number, Owner::Datagrams);
        Ok(Self { number: qp.handle.number, qp: Some(qp), in_flight: VecDeque::new(), broken: false, is_stuck: false })
    }

    /// Has `write` fill a datagram and return its length, and sends that to a QP. Returns false, without the call,
    /// if there is no room now.
    pub fn send(
        &mut self,
        rail: &mut Rail,
        (ah, to): (&Arc<AddressHandle>, u32),
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> bool {
        if !self.has_room(rail) {
            return false;
        }
        let Some(mut buffer) = rail.pool.take(self.in_flight.is_empty()) else { return false };
        // SAFETY: the buffer is the rail's, and is free.
        let len = write(unsafe { buffer.bytes() });
        let Some(qp) = self.qp.as_mut().filter(|_| !self.broken) else {
            rail.pool.give(buffer);
            return true;
        };
        let wr = Wr { verb: Verb::Datagram(ah, to), local: buffer.first(len), inline: false, signalled: true };
        // SAFETY: there is room, and the buffer stays in flight with the AH.
        unsafe { rail.post(qp, wr) };
        self.in_flight.push_back((buffer, ah.clone()));
        self.broken = rail.ring(qp).is_err();
        true
    }

    /// A datagram completes as soon as it has left, so a full queue is first rid of those that have.
    fn has_room(&mut self, rail: &mut Rail) -> bool {
        let fits = |ud_qp: &Self, rail: &Rail| ud_qp.broken || rail.has_room(ud_qp.in_flight.len());
        if !fits(self, rail) {
            for done in rail.take_completions(self.number, false) {
                self.completed(rail, done.status);
            }
        }
        fits(self, rail)
    }

    /// For a datagram that no later poll will send.
    pub fn wait_for_room(&mut self, rail: &mut Rail, timeout: Duration) {
        let start = Instant::now();
        while !self.has_room(rail) && !self.is_stuck {
            self.is_stuck = start.elapsed() > timeout;
            std::thread::yield_now();
        }
    }

    pub fn completed(&mut self, rail: &mut Rail, status: u32) {
        self.broken |= status != 0;
        self.is_stuck = false;
        if let Some((buffer, _)) = self.in_flight.pop_front() {
            rail.completed(1);
            rail.pool.give(buffer);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Starts the QP again if it has stopped, as it does on soft-RoCE when its link is down.
    pub fn restart_if_broken(&mut self, rail: &mut Rail) {
        // Completions that are pulled first keep their receive buffers.
        while self.broken && rail.pull() {}
        if let Some(qp) = self.qp.take_if(|qp| self.broken && qp.handle.restart_datagrams().is_ok()) {
            rail.forget(self.number, self.in_flight.len());
            self.in_flight.drain(..).for_each(|(buffer, _)| rail.pool.give(buffer));
            (self.qp, self.broken) = (rail.adopt(qp.handle).ok(), false);
        }
    }
}
