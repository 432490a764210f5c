//! A worker's ports, and what the engine knows about them while it cannot call them.

use std::ops::{Index, IndexMut};

use weftline_core::Address;
use weftline_core::memory::MemoryDomain;
use weftline_core::transport::Port;

use crate::context::{Context, Opened};
use crate::index::PortIx;
use crate::loopback::Loopback;

/// One port for each transport that opened, best first, and then the loopback port once it is needed.
#[derive(Default)]
pub struct Ports(Vec<Box<dyn Port>>);

impl Ports {
    pub fn new(ports: Vec<Box<dyn Port>>) -> Self {
        Self(ports)
    }

    /// Adds the loopback port, unless it is there.
    pub fn open_loopback(&mut self, local: &Local) -> PortIx {
        self.0.resize_with(local.transports.len() + 1, || Box::new(Loopback::default()));
        PortIx::new(local.transports.len())
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Port> {
        self.0.iter().map(|port| &**port)
    }

    #[inline(always)]
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PortIx, &mut (dyn Port + 'static))> {
        self.0.iter_mut().enumerate().map(|(index, port)| (PortIx::new(index), &mut **port))
    }
}

impl Index<PortIx> for Ports {
    type Output = dyn Port;

    fn index(&self, port: PortIx) -> &Self::Output {
        &*self.0[port.get()]
    }
}

impl IndexMut<PortIx> for Ports {
    #[inline(always)]
    fn index_mut(&mut self, port: PortIx) -> &mut Self::Output {
        &mut *self.0[port.get()]
    }
}

/// This worker: its context, its address and the transport behind each port. None of it changes.
pub struct Local {
    context: Context,
    address: Address,
    /// For each port but the loopback port, its place among the context's transports.
    transports: Vec<usize>,
}

impl Local {
    pub fn new(context: Context, address: Address, transports: Vec<usize>) -> Self {
        Self { context, address, transports }
    }

    #[inline]
    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    fn transport(&self, port: PortIx) -> Option<&Opened> {
        self.transports.get(port.get()).map(|&place| &self.context.0.transports[place])
    }

    /// The port of the context's transport in this place, if it opened.
    pub fn port_of(&self, place: usize) -> Option<PortIx> {
        self.transports.iter().position(|&opened| opened == place).map(PortIx::new)
    }

    pub fn transport_name(&self, port: PortIx) -> &'static str {
        self.transport(port).map_or("self", |transport| transport.name)
    }

    pub fn wire_id(&self, port: PortIx) -> Option<u8> {
        self.transport(port).map(|transport| transport.wire_id)
    }

    pub fn memory_domain(&self, port: PortIx) -> Option<&dyn MemoryDomain> {
        self.transport(port)?.domain.as_ref().ok()?.memory()
    }

    /// The wire id of the port's transport, and the key with which its device reaches a region of this context.
    pub fn device_key(&self, port: PortIx, region: u64) -> Option<(u8, Box<[u8]>)> {
        let wire_id = self.wire_id(port)?;
        Some((wire_id, self.context.0.registry.regions.device_key(region, wire_id)?))
    }

    pub fn fails_alone(&self, port: PortIx) -> bool {
        self.transport(port).is_some_and(|transport| transport.domain.as_ref().is_ok_and(|domain| domain.fails_alone()))
    }

    /// The ports whose transport `peer` offers too, best first.
    pub fn ports_shared_with(&self, peer: &Address) -> impl Iterator<Item = PortIx> {
        let is_offered = |port: &PortIx| self.wire_id(*port).is_some_and(|id| peer.hints(id).next().is_some());
        (0..self.transports.len()).map(PortIx::new).filter(is_offered)
    }
}
