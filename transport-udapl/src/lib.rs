//! The uDAPL transport of weftline. Programs use the `weftline` crate, with its feature `udapl`.
//!
//! It loads libdat2 at run time and opens one adapter of the DAT registry. `dat` is the shim over the library,
//! `endpoints` keeps a worker's endpoints, and `links` makes lanes of them.

mod channel;
mod dat;
mod endpoints;
mod handshake;
mod host;
mod links;
mod memory;
mod port;
mod rma_channel;
mod settings;
#[cfg(test)]
mod tests;
mod wire;

#[cfg(test)]
extern crate self as weftline_transport_udapl;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use weftline_core::memory::MemoryDomain;
use weftline_core::report::DeviceInfo;
use weftline_core::settings::{CONNECT_TIMEOUT, Declaration, LINGER, Settings, nearest};
use weftline_core::transport::{Domain, Port, Transport};
use weftline_core::{Error, ErrorKind, Result, WorkerId};

use crate::dat::{Adapter, Entry, Library};
use crate::endpoints::EndpointTable;
use crate::links::Links;
use crate::memory::Registrar;
use crate::settings::{ADAPTER, LIBRARY, PEER_TIMEOUT, PORTS, Ports};

const NAME: &str = "udapl";
const NO_PORT: &str = "this host has no active RDMA port";
const WIRE_ID: u8 = 4;
/// From this length on, a message is pinned at both ends and read by its receiver.
const FETCH_FROM: usize = 256 << 10;
/// An error names this many adapters for each reason. The registry that comes with the library has dozens.
const NAMES_IN_ERROR: usize = 4;

/// RDMA through a DAT 2.0 provider.
#[derive(Clone, Copy, Debug, Default)]
pub struct Udapl;

impl Transport for Udapl {
    fn name(&self) -> &'static str {
        NAME
    }

    fn wire_id(&self) -> u8 {
        WIRE_ID
    }

    fn settings(&self) -> Vec<&'static dyn Declaration> {
        vec![&ADAPTER, &PORTS, &PEER_TIMEOUT, &LIBRARY]
    }

    fn open(&self, settings: &Settings) -> Result<Box<dyn Domain>> {
        let library = settings::library(settings)?;
        // A provider prints for each entry that it cannot open, and a stock registry has dozens.
        if settings.get(&ADAPTER)?.is_empty() && host::active_ports(Path::new("/")).is_empty() {
            let why = format!("{NO_PORT}; name an adapter in {} to try it all the same", ADAPTER.name);
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        open_domain(&library, settings, &|_| true)
    }

    fn open_unnamed(&self, settings: &Settings, better: &[DeviceInfo]) -> Result<Box<dyn Domain>> {
        let library = settings::library(settings)?;
        let ports = host::active_ports(Path::new("/"));
        let free: Vec<_> = ports.iter().filter(|port| !port.is_taken(better)).collect();
        if free.is_empty() {
            let why = if ports.is_empty() { NO_PORT } else { "a better transport has every active RDMA port" };
            let why = format!("{why}, so DAT is not loaded unless WEFTLINE_TRANSPORTS names {NAME}");
            return Err(Error::new(ErrorKind::Unavailable, why));
        }
        open_domain(&library, settings, &|device| free.iter().any(|port| port.device == device))
    }
}

/// Loads DAT, and opens an adapter on a device that `is_free`.
fn open_domain(library: &str, settings: &Settings, is_free: &dyn Fn(&str) -> bool) -> Result<Box<dyn Domain>> {
    let (adapter, devices) = choose(Library::load(library)?, &settings.get(&ADAPTER)?, is_free)?;
    Ok(Box::new(UdaplDomain {
        registrar: Arc::new(Registrar::new(adapter)?),
        devices,
        ports: settings.get(&PORTS)?,
        connect_timeout: settings.get(&CONNECT_TIMEOUT)?,
        peer_timeout: settings.get(&PEER_TIMEOUT)?,
        linger: settings.get(&LINGER)?,
    }))
}

/// Opens the first adapter that will, of those that are `wanted` or else of all, and says what became of each.
fn choose(
    library: &'static Library,
    wanted: &[String],
    is_free: &dyn Fn(&str) -> bool,
) -> Result<(&'static Adapter, Vec<DeviceInfo>)> {
    let registry = library.registry()?;
    let listed = || registry.iter().map(|entry| &entry.name);
    let open = |name: &String| {
        let unknown = || {
            let nearest = nearest(name, listed().map(String::as_str)).unwrap_or_default();
            Error::new(ErrorKind::Unavailable, format!("the DAT registry has no such entry; the nearest is {nearest}"))
        };
        // A name may have an entry for each version of DAT.
        let entries = registry
            .iter()
            .filter(|entry| entry.name == *name)
            .map(|entry: &Entry| Adapter::open(library, entry, is_free));
        entries.reduce(Result::or).unwrap_or_else(|| Err(unknown()))
    };
    let (mut chosen, mut devices) = (None::<&Adapter>, Vec::<DeviceInfo>::new());
    for name in wanted.iter().chain(listed()) {
        let outcome = match chosen {
            _ if devices.iter().any(|device| device.name == *name) => continue,
            _ if !wanted.is_empty() && !wanted.contains(name) => Err(format!("{} leaves it out", ADAPTER.name)),
            Some(first) => Err(format!("not tried, as {} opened first", first.name)),
            None => open(name).map_err(|error| error.to_string()),
        };
        chosen = chosen.or(outcome.as_ref().ok().copied());
        let facts =
            |adapter: &&Adapter| vec![("device", adapter.device.clone()), ("address", adapter.address.to_string())];
        devices.push(DeviceInfo::new(name, outcome.as_ref().map(facts).unwrap_or_default(), outcome.err()));
    }
    match chosen {
        Some(adapter) => Ok((adapter, devices)),
        None => Err(none_opens(devices.iter().filter(|device| wanted.is_empty() || wanted.contains(&device.name)))),
    }
}

fn none_opens<'a>(tried: impl Iterator<Item = &'a DeviceInfo>) -> Error {
    let mut reasons: Vec<(&str, Vec<&str>)> = Vec::new();
    for device in tried {
        let why = device.unusable.as_deref().unwrap_or_default();
        match reasons.iter_mut().find(|reason| reason.0 == why) {
            Some((_, names)) => names.push(&device.name),
            None => reasons.push((why, vec![&device.name])),
        }
    }
    let describe = |(why, names): &(&str, Vec<&str>)| match names.split_at_checked(NAMES_IN_ERROR) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more: {why}", shown.join(", "), rest.len()),
        _ => format!("{}: {why}", names.join(", ")),
    };
    let reasons: Vec<_> = reasons.iter().map(describe).collect();
    Error::new(ErrorKind::Unavailable, format!("no adapter can be used. {}", reasons.join(". ")))
}

struct UdaplDomain {
    registrar: Arc<Registrar>,
    devices: Vec<DeviceInfo>,
    ports: Ports,
    connect_timeout: Duration,
    peer_timeout: Duration,
    linger: Duration,
}

impl Domain for UdaplDomain {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        vec![
            ("reaches", format!("workers that {} can call", self.registrar.zone.adapter.name)),
            ("longest frame", format!("{} bytes", wire::MAX_FRAME)),
            ("large messages", format!("read by the receiver's device, from {} KiB", FETCH_FROM >> 10)),
            ("one-sided operations", "puts and gets by the device; atomics are served by the target".into()),
            (
                "pinned for each peer",
                format!(
                    "{} KiB, and {} KiB more from the first read or write",
                    channel::BUFFERS >> 10,
                    rma_channel::BUFFERS >> 10
                ),
            ),
        ]
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        self.devices.clone()
    }

    fn memory(&self) -> Option<&dyn MemoryDomain> {
        Some(&*self.registrar)
    }

    fn fails_alone(&self) -> bool {
        true
    }

    fn port(&self, _worker: WorkerId) -> Result<Box<dyn Port>> {
        let endpoints = EndpointTable::new(&self.registrar, &self.ports, self.connect_timeout)?;
        Ok(Box::new(port::UdaplPort::new(Links::new(endpoints, self.peer_timeout), self.linger)?))
    }
}
