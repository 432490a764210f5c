//! What a worker's address says about its TCP port.
//!
//! The first hint is the port (2 bytes), the namespace's id (4), and a byte with a bit for each loopback address
//! that it listens on and, above those, the number of addresses up to 63. Each later one is an address: its
//! rail (1), its device's speed in units of 100 Mbit/s (2) and the IP address (4 or 16). Numbers are
//! little-endian. Addresses of one device share a rail.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::network::{Assigned, Device, Network, is_link_local};

pub const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const MAX_ADDRESSES: usize = 250;
const MAX_COUNTED: usize = 63;
/// The rail of every path within a host.
pub const LOCAL_RAIL: u8 = u8::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advert {
    pub port: u16,
    pub id: u32,
    pub loopbacks: [bool; 2],
    /// Best first.
    pub addresses: Vec<Advertised>,
    /// Whether the peer has further addresses, which did not fit its short name.
    pub partial: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Advertised {
    pub ip: IpAddr,
    pub rail: u8,
    /// Megabits a second, or 0.
    pub speed: u32,
}

/// One of this host's addresses that other hosts are told of.
#[derive(Clone, Copy)]
pub struct Offered<'a> {
    pub device: &'a Device,
    pub address: &'a Assigned,
    pub rail: u8,
}

/// The addresses to advertise, best first, whatever order the kernel listed them in.
pub fn offered(network: &Network) -> Vec<Offered<'_>> {
    let mut all: Vec<_> = network.usable().filter(|(_, address)| !address.ip().is_loopback()).collect();
    let default_routes = network.routes.iter().filter(|route| route.to.prefix_len() == 0);
    let main_devices: Vec<_> = default_routes.filter_map(|route| route.device.as_ref()).collect();
    all.sort_by_key(|&(device, address)| {
        let aside = !main_devices.contains(&&device.name);
        (is_link_local(address.ip()), device.class, Reverse(device.speed), aside, &device.name, address.ip())
    });
    let mut rails: Vec<&str> = Vec::new();
    let mut offered = Vec::new();
    for (device, address) in all.into_iter().take(MAX_ADDRESSES) {
        let rail = rails.iter().position(|name| *name == device.name).unwrap_or_else(|| {
            rails.push(&device.name);
            rails.len() - 1
        });
        offered.push(Offered { device, address, rail: rail as u8 });
    }
    offered
}

impl Advert {
    pub fn of(network: &Network, port: u16) -> Self {
        let advertise = |local: &Offered<'_>| Advertised {
            ip: local.address.ip(),
            rail: local.rail,
            speed: local.device.speed.next_multiple_of(100),
        };
        let loopbacks = LOOPBACKS.map(|ip| network.usable().any(|(_, address)| address.ip() == ip));
        // A short name keeps the first few, so no device's second address goes before another's first.
        let all: Vec<_> = offered(network).iter().map(advertise).collect();
        let turn = |at: usize| all[..at].iter().filter(|earlier| earlier.rail == all[at].rail).count();
        let mut order: Vec<_> = (0..all.len()).collect();
        order.sort_by_key(|&at| (is_link_local(all[at].ip), turn(at)));
        let addresses = order.into_iter().map(|at| all[at]).collect();
        Self { port, id: network.id, loopbacks, addresses, partial: false }
    }

    pub fn hints(&self) -> Vec<Vec<u8>> {
        let count = self.addresses.len().min(MAX_COUNTED) as u8;
        let flags = u8::from(self.loopbacks[0]) | u8::from(self.loopbacks[1]) << 1 | count << 2;
        let head = [&self.port.to_le_bytes()[..], &self.id.to_le_bytes(), &[flags]].concat();
        let hint = |address: &Advertised| {
            let mut hint = vec![address.rail];
            hint.extend(u16::try_from(address.speed / 100).unwrap_or(u16::MAX).to_le_bytes());
            match address.ip {
                IpAddr::V4(ip) => hint.extend(ip.octets()),
                IpAddr::V6(ip) => hint.extend(ip.octets()),
            }
            hint
        };
        [head].into_iter().chain(self.addresses.iter().map(hint)).collect()
    }

    pub fn parse<'a>(mut hints: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let &[p0, p1, i0, i1, i2, i3, flags] = hints.next()? else { return None };
        let address = |hint: &[u8]| {
            let (&[rail, s0, s1], ip) = hint.split_first_chunk()?;
            let ip = <[u8; 4]>::try_from(ip).map(IpAddr::from).or(<[u8; 16]>::try_from(ip).map(IpAddr::from)).ok()?;
            Some(Advertised { ip, rail, speed: u32::from(u16::from_le_bytes([s0, s1])) * 100 })
        };
        let addresses: Vec<_> = hints.take(MAX_ADDRESSES).map(address).collect::<Option<_>>()?;
        Some(Self {
            port: u16::from_le_bytes([p0, p1]),
            id: u32::from_le_bytes([i0, i1, i2, i3]),
            loopbacks: [flags & 1 != 0, flags & 2 != 0],
            partial: addresses.len() < usize::from(flags >> 2),
            addresses,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advert_survives_its_hints_and_gives_one_rail_to_one_device() {
        let mut network = Network::from_lines(&[
            "lo 127.0.0.1/8",
            "eth0 fe80::1/64 10.1.0.1/24@eth0:0 10.0.0.1/24",
            "ib0 fd00::1/64",
        ]);
        network.devices[2].speed = 100_000;
        let advert = Advert::of(&network, 7000);
        let listed: Vec<_> =
            advert.addresses.iter().map(|address| format!("{} {}", address.rail, address.ip)).collect();
        assert_eq!(listed, ["0 fd00::1", "1 10.0.0.1", "1 10.1.0.1", "1 fe80::1"]);
        assert!(Advert::parse(advert.hints().iter().take(4).map(Vec::as_slice)).unwrap().partial);
        assert_eq!(Advert::parse(advert.hints().iter().map(Vec::as_slice)), Some(advert));
        assert_eq!(Advert::parse([&[0; 7][..], &[0; 8]].into_iter()), None);
    }

    #[test]
    fn aliases_do_not_crowd_another_device_out_of_a_short_name() {
        let network =
            Network::from_lines(&["eth0 10.0.0.1/24 10.1.0.1/24@eth0:0", "eth1 fe80::1/64", "eth2 10.2.0.1/24"]);
        let listed: Vec<_> =
            Advert::of(&network, 7000).addresses.iter().map(|address| address.ip.to_string()).collect();
        assert_eq!(listed, ["10.0.0.1", "10.2.0.1", "10.1.0.1", "fe80::1"]);
    }
}
