//! One of the host's ports as a worker uses it for set-up: its present addresses, and its UD QP.

use std::sync::Arc;

use weftline_core::Result;
use weftline_core::poller::Poller;

use crate::device::Device;
use crate::port_address::{Location, Origin, PortAddress};
use crate::rail::Rail;
use crate::setup::beacon::Beacon;
use crate::setup::ud_qp::UdQp;

pub struct LocalPort {
    pub device: Arc<Device>,
    pub ud_qp: UdQp,
    origins: Vec<Origin>,
    /// One for each origin.
    addresses: Vec<PortAddress>,
}

impl LocalPort {
    pub fn new(device: &Arc<Device>, rail: &mut Rail) -> Result<Self> {
        Ok(Self { device: device.clone(), ud_qp: UdQp::new(rail, device)?, origins: Vec::new(), addresses: Vec::new() })
    }

    /// Takes these as the port's addresses, and has the beacon listen beside them. Returns whether they are new.
    pub fn set_origins(&mut self, origins: Vec<Origin>, beacon: &mut Beacon, poller: &Poller) -> bool {
        let address = |&Origin { location, .. }| {
            let ip = location.ip().filter(|_| self.device.tuning.beacon);
            let beacon = ip.map_or(0, |ip| beacon.listen_on(ip, poller));
            PortAddress { location, rail: self.device.index, queue_pair: self.ud_qp.number, beacon }
        };
        let addresses = origins.iter().map(address).collect();
        self.origins = origins;
        std::mem::replace(&mut self.addresses, addresses) != self.addresses
    }

    pub fn origins(&self) -> &[Origin] {
        &self.origins
    }

    pub fn addresses(&self) -> &[PortAddress] {
        &self.addresses
    }

    /// The origin at this location and the address that peers know it by, unless the port has lost it.
    pub fn find(&self, location: Location) -> Option<(Origin, PortAddress)> {
        self.origins.iter().copied().zip(self.addresses.iter().copied()).find(|(origin, _)| origin.location == location)
    }
}

/// The addresses of a worker's ports, best first: the first of each port, then the second, and so on.
pub fn addresses_of(ports: &[LocalPort]) -> Vec<PortAddress> {
    let mut all: Vec<_> = ports.iter().flat_map(|port| port.addresses().iter().enumerate()).collect();
    all.sort_by_key(|&(place, _)| place);
    all.into_iter().map(|(_, address)| *address).collect()
}
