//! A description of one host's network, as plain data.
//!
//! A device is known by its name and holds all its addresses, of both families, each with its label. The
//! kernel's index is kept only as the scope of link-local addresses.

use std::cmp::Reverse;
use std::net::IpAddr;

use ipnet::IpNet;
use weftline_core::report::DeviceInfo;

pub const MAIN_TABLE: u32 = 254;

#[derive(Clone, Debug, Default)]
pub struct Network {
    /// The same for processes in one network namespace of one running kernel; 0 if unknown.
    pub id: u32,
    pub devices: Vec<Device>,
    pub routes: Vec<Route>,
    /// In order of priority. With none, the main table is used.
    pub rules: Vec<Rule>,
    /// Whether an include or exclude list is set, and the ranges that may not be dialled.
    pub filtered: bool,
    pub excluded: Vec<IpNet>,
}

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// An adapter, or a bond or VLAN of adapters.
    Hardware,
    /// A bridge, veth, tunnel and the like.
    Virtual,
    Loopback,
}

#[derive(Clone, Debug)]
pub struct Device {
    pub name: String,
    pub scope: u32,
    pub class: Class,
    /// Why it carries nothing, if it does not.
    pub down: Option<&'static str>,
    /// Megabits a second, or 0.
    pub speed: u32,
    pub mtu: u32,
    pub addresses: Vec<Assigned>,
}

#[derive(Clone, Debug)]
pub struct Assigned {
    /// The address, with its subnet's length.
    pub net: IpNet,
    /// The alias, such as `eth0:0`, or else the device's name.
    pub label: String,
    pub ruled_out: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Route {
    pub table: u32,
    pub to: IpNet,
    pub metric: u32,
    /// Its place in the kernel's list, which breaks ties. The hops of a multipath route share one.
    pub place: usize,
    /// `None` for a route that refuses or drops.
    pub device: Option<String>,
    pub gateway: Option<IpAddr>,
    pub source: Option<IpAddr>,
}

/// Packets from `from` to `to` look in `table`.
#[derive(Clone, Debug)]
pub struct Rule {
    pub from: IpNet,
    pub to: IpNet,
    pub table: u32,
}

pub fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Assigned {
    pub fn ip(&self) -> IpAddr {
        self.net.addr()
    }
}

impl Network {
    pub fn addresses(&self) -> impl Iterator<Item = (&Device, &Assigned)> + Clone {
        self.devices.iter().flat_map(|device| device.addresses.iter().map(move |address| (device, address)))
    }

    /// The addresses that may be advertised, bound and dialled from.
    pub fn usable(&self) -> impl Iterator<Item = (&Device, &Assigned)> + Clone {
        self.addresses().filter(|(device, address)| device.down.is_none() && address.ruled_out.is_none())
    }

    /// The routes that the kernel would choose among for a packet from `from` to `to`.
    pub fn route(&self, from: IpAddr, to: IpAddr) -> Vec<&Route> {
        let rules = self.rules.iter().filter(|rule| rule.from.contains(&from) && rule.to.contains(&to));
        let in_table = |table: u32| {
            let fitting = self.routes.iter().filter(move |route| route.table == table && route.to.contains(&to));
            let merit = |route: &Route| (route.to.prefix_len(), Reverse((route.metric, route.place)));
            let best = fitting.clone().map(merit).max()?;
            Some(fitting.filter(|route| merit(route) == best).collect())
        };
        rules.map(|rule| rule.table).chain([MAIN_TABLE]).find_map(in_table).unwrap_or_default()
    }

    /// The interfaces, for a message to someone who has named a wrong one.
    pub fn inventory(&self) -> String {
        let describe = |device: &Device| {
            let notes =
                device.addresses.iter().map(|address| device.show(address)).chain(device.down.map(String::from));
            let notes = notes.collect::<Vec<_>>().join(", ");
            format!("{} ({})", device.name, if notes.is_empty() { "no address" } else { &notes })
        };
        self.devices.iter().map(describe).collect::<Vec<_>>().join("; ")
    }
}

impl Device {
    fn show(&self, address: &Assigned) -> String {
        if address.label == self.name {
            address.net.to_string()
        } else {
            format!("{} as {}", address.net, address.label)
        }
    }

    pub fn describe(&self) -> DeviceInfo {
        let mut facts = Vec::new();
        for address in &self.addresses {
            facts.push(match &address.ruled_out {
                None => ("address", self.show(address)),
                Some(why) => ("unused address", format!("{}: {why}", self.show(address))),
            });
        }
        facts.extend((self.speed > 0).then(|| ("speed", format!("{} Mbit/s", self.speed))));
        facts.push(("mtu", self.mtu.to_string()));
        let none_left = self.addresses.iter().all(|address| address.ruled_out.is_some());
        let unusable = match self.down {
            None if self.addresses.is_empty() => Some("it has no address"),
            None if none_left => Some("none of its addresses may be used"),
            down => down,
        };
        DeviceInfo::new(&self.name, facts, unusable.map(String::from))
    }
}

/// For tests and fuzzing.
impl Network {
    /// A host from lines of `device address[@label]...`, with the route that each address brings.
    pub fn from_lines(lines: &[&str]) -> Self {
        let mut network = Self::default();
        for (scope, line) in (1..).zip(lines) {
            let mut words = line.split_whitespace();
            let name = words.next().unwrap();
            let assign = |word: &str| {
                let (net, label) = word.split_once('@').unwrap_or((word, name));
                Assigned { net: net.parse().unwrap(), label: label.into(), ruled_out: None }
            };
            let class = if name == "lo" { Class::Loopback } else { Class::Hardware };
            let addresses: Vec<_> = words.map(assign).collect();
            addresses.iter().for_each(|address| network.add_route(&address.net.trunc().to_string(), name, None));
            network.devices.push(Device {
                name: name.into(),
                scope,
                class,
                down: None,
                speed: 0,
                mtu: 1500,
                addresses,
            });
        }
        network
    }

    pub fn add_route(&mut self, to: &str, device: &str, gateway: Option<&str>) {
        let (to, gateway) = (to.parse().unwrap(), gateway.map(|ip| ip.parse().unwrap()));
        let (place, device) = (self.routes.len(), Some(device.into()));
        self.routes.push(Route { table: MAIN_TABLE, to, metric: 0, place, device, gateway, source: None });
    }
}
