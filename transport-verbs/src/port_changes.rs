//! A worker's rails: making them, and following the ports that come up, change their address or die.
//!
//! A worker's address holds its ports as they were at first. So after a change it tells its direct peers, and dials them
//! from the ports that it has now. Any other peer whose lane that change has ended is dialled by the protocol.

use std::sync::Arc;
use std::time::Instant;

use weftline_core::poller::Poller;
use weftline_core::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::local_port::{LocalPort, addresses_of};
use crate::outbox::kind;
use crate::port_address::{Location, PortAddress};
use crate::rail::Rail;
use crate::setup::Purpose;
use crate::setup::dial::Scope;
use crate::state::State;

/// The poller's key for the adapters' events.
pub const EVENTS: u64 = u64::MAX - 1;

impl State {
    /// Makes a rail on each of these ports. The worker does without one that it cannot afford.
    pub fn add_rails(&mut self, devices: &[Arc<Device>], poller: &Poller) {
        for device in devices {
            if let Err(error) = self.add_rail(device, poller) {
                self.missing_rails.push((device.name.clone(), error));
            }
        }
    }

    fn add_rail(&mut self, device: &Arc<Device>, poller: &Poller) -> Result<()> {
        let mut rail = Rail::new(device)?;
        let mut port = LocalPort::new(device, &mut rail)?;
        poller.add(rail.cq.descriptor(), self.rails.len() as u64, false)?;
        let origins = if self.seen_changes > 0 { device.current_origins() } else { None };
        port.set_origins(origins.unwrap_or_else(|| device.origins.clone()), &mut self.beacon, poller);
        self.ports.push(port);
        self.rails.push(rail);
        Ok(())
    }

    /// Catches up with the events that any worker of the context has read.
    #[cold]
    pub fn follow_ports(&mut self, now: Instant, poller: &Poller) {
        let registrar = self.registrar.clone();
        self.seen_changes = registrar.devices.changes();
        // The descriptors of a device that was removed are readable for ever.
        for adapter in registrar.devices.adapters.iter().filter(|adapter| adapter.is_dead()) {
            poller.remove(adapter.event_descriptor());
        }
        let known = self.ports.len() + self.missing_rails.len();
        let late: Vec<_> = registrar.devices.iter().skip(known).cloned().collect();
        let mut has_changed = !late.is_empty();
        for rail in 0..self.ports.len() {
            has_changed |= self.follow_port(rail, poller);
        }
        self.add_rails(&late, poller);
        if has_changed {
            self.has_new_ports = true;
            for slot in self.lanes.one_for_each_direct_peer() {
                self.tell_ports(slot);
                self.dial_again(slot, &[], now);
            }
        }
    }

    /// Returns whether the port has new addresses. One that is down keeps those that it had.
    fn follow_port(&mut self, rail: usize, poller: &Poller) -> bool {
        let device = self.ports[rail].device.clone();
        if device.adapter.is_dead() {
            poller.remove(self.rails[rail].cq.descriptor());
            self.fail_lanes_of(rail, &format!("{} has had a fatal error", device.name), |_| true);
            return false;
        }
        let Some(origins) = device.current_origins() else { return false };
        let now_at = origins[0].location;
        let has_changed = self.ports[rail].set_origins(origins, &mut self.beacon, poller);
        // A lane that was made for the old LID gets no packet any more.
        self.fail_lanes_of(rail, &format!("{} now has LID {}", device.name, now_at.lid), |own| own.lid != now_at.lid);
        has_changed
    }

    /// Gives up the rail's lanes of either kind whose own address `is_lost`.
    fn fail_lanes_of(&mut self, rail: usize, why: &str, is_lost: impl Fn(Location) -> bool) {
        for slot in self.lanes.select(|lane| lane.rail == rail && is_lost(lane.params.to.location)) {
            self.fail(slot, Error::new(ErrorKind::Unreachable, why));
        }
        for slot in self.datagrams.select(|lane| lane.rail == rail && is_lost(self.routes.origin(lane.route))) {
            self.end_datagram_lane(slot, Error::new(ErrorKind::Unreachable, why));
        }
    }

    /// Sends the addresses that our ports have now.
    pub fn tell_ports(&mut self, slot: usize) {
        let Some(lane) = self.lanes.get_mut(slot) else { return };
        lane.control_queue.retain(|(kind, _)| *kind != kind::PORTS);
        lane.control_queue
            .push_back((kind::PORTS, addresses_of(&self.ports).iter().flat_map(PortAddress::padded).collect()));
        self.lanes.list(slot);
    }

    pub fn on_ports(&mut self, slot: usize, bytes: &[u8]) {
        let ports: Vec<_> = bytes.chunks(PortAddress::MAX_LEN).filter_map(PortAddress::decode).collect();
        self.dial_again(slot, &ports, Instant::now());
    }

    /// Dials a direct peer on the rails that have no lane, at these ports and at those of its address.
    fn dial_again(&mut self, slot: usize, ports: &[PortAddress], now: Instant) {
        if let Some(address) = self.lanes.get(slot).filter(|lane| lane.is_direct).and_then(|lane| lane.address.clone())
        {
            self.dial(&address, ports, (Purpose::Direct, Scope::AllRails), now);
        }
    }
}
