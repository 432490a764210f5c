//! A rail's datagram queue pair. A datagram that cannot be sent is as good as lost, and its sender repeats it.

use std::collections::VecDeque;
use std::sync::Arc;

use weftline_core::Result;

use crate::buffers::Buffer;
use crate::device::Device;
use crate::ibv::{Destination, Role};
use crate::rail::{Pair, Rail};
use crate::work::{Verb, Work};

/// The room that a device leaves before each received datagram.
pub const GLOBAL_HEADER: usize = 40;

pub struct Desk {
    pair: Option<Pair>,
    pub number: u32,
    in_flight: VecDeque<(Buffer, Arc<Destination>)>,
    /// A send has failed, which stops the pair.
    broken: bool,
}

impl Desk {
    pub fn new(rail: &mut Rail, device: &Device) -> Result<Self> {
        let pair = rail.pair(device, Role::Datagrams)?;
        rail.owners.insert(pair.handle.number, (0, Role::Datagrams));
        Ok(Self { number: pair.handle.number, pair: Some(pair), in_flight: VecDeque::new(), broken: false })
    }

    pub fn send(&mut self, rail: &mut Rail, way: &Arc<Destination>, to: u32, bytes: &[u8]) {
        let Some(pair) = self.pair.as_mut().filter(|_| !self.broken && rail.has_room(self.in_flight.len())) else {
            return;
        };
        let Some(mut buffer) = rail.pool.take(self.in_flight.is_empty()) else { return };
        // SAFETY: the buffer is free, and stays in flight with the way. There is room.
        unsafe {
            buffer.bytes()[..bytes.len()].copy_from_slice(bytes);
            let local = buffer.first(bytes.len());
            rail.post(pair, Work { verb: Verb::Datagram(way, to), local, inline: false, signalled: true });
        }
        self.in_flight.push_back((buffer, way.clone()));
        self.broken = rail.ring(pair).is_err();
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

    /// Starts the pair again if it has stopped, as it does on soft-RoCE when its link is down.
    pub fn mend(&mut self, rail: &mut Rail) {
        // Completions that are pulled first keep their receive buffers.
        while self.broken && rail.pull() {}
        if let Some(pair) = self.pair.take_if(|pair| self.broken && pair.handle.restart_datagrams().is_ok()) {
            rail.forget(self.number, self.in_flight.len());
            self.in_flight.drain(..).for_each(|(buffer, _)| rail.pool.give(buffer));
            (self.pair, self.broken) = (rail.adopt(pair.handle).ok(), false);
        }
    }
}
