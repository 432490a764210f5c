//! A rail's UD QP, which carries the set-up of lanes. A datagram that cannot be sent is as good as lost, and its sender
//! repeats it.

use std::collections::VecDeque;
use std::sync::Arc;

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
}

impl UdQp {
    pub fn new(rail: &mut Rail, device: &Device) -> Result<Self> {
        let qp = rail.create_qp(device, Role::Datagrams)?;
        rail.owners.insert(qp.handle.number, Owner::Datagrams);
        Ok(Self { number: qp.handle.number, qp: Some(qp), in_flight: VecDeque::new(), broken: false })
    }

    pub fn send(&mut self, rail: &mut Rail, ah: &Arc<AddressHandle>, to: u32, bytes: &[u8]) {
        let Some(qp) = self.qp.as_mut().filter(|_| !self.broken && rail.has_room(self.in_flight.len())) else {
            return;
        };
        let Some(mut buffer) = rail.pool.take(self.in_flight.is_empty()) else { return };
        // SAFETY: the buffer is free, and stays in flight with the AH. There is room.
        unsafe {
            buffer.bytes()[..bytes.len()].copy_from_slice(bytes);
            let local = buffer.first(bytes.len());
            rail.post(qp, Wr { verb: Verb::Datagram(ah, to), local, inline: false, signalled: true });
        }
        self.in_flight.push_back((buffer, ah.clone()));
        self.broken = rail.ring(qp).is_err();
    }

    pub fn completed(&mut self, rail: &mut Rail, status: u32) {
        self.broken |= status != 0;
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
