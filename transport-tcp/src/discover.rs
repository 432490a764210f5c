//! Asks the kernel, through netlink, for this host's devices, addresses, routes and rules.
//!
//! Attributes are parsed one by one, so that one from a newer kernel costs only itself.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use ipnet::IpNet;
use netlink_packet_core::{
    Emitable, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NetlinkMessage,
    NlaBuffer, NlasIterator, Parseable, ParseableParametrized,
};
use netlink_packet_route::address::{AddressAttribute, AddressHeader, AddressHeaderFlags, AddressScope};
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkFlags, LinkHeader, LinkInfo};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::net::{RecvFlags, SendFlags, SocketFlags, SocketType};
use weftline_core::{Error, Result};

use crate::network::{Assigned, Class, Device, Network, Route, Rule};

/// The table of the host's own addresses.
const LOCAL_TABLE: u32 = 255;

pub fn network() -> Result<Network> {
    read().map_err(|cause| Error::system("list the network interfaces through netlink", cause))
}

/// The source address that the kernel would choose for packets to `remote`. Connecting a UDP socket sends nothing.
pub fn kernels_source(remote: SocketAddr) -> Option<IpAddr> {
    let socket = socket2::Socket::new(socket2::Domain::for_address(remote), socket2::Type::DGRAM, None).ok()?;
    socket.connect(&remote.into()).ok()?;
    Some(socket.local_addr().ok()?.as_socket()?.ip())
}

fn read() -> io::Result<Network> {
    let socket =
        rustix::net::socket_with(rustix::net::AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let links = dump(&socket, RouteNetlinkMessage::GetLink(Default::default()))?;
    let mut devices: HashMap<u32, Device> =
        links.iter().filter_map(|body| device(body)).map(|d| (d.scope, d)).collect();
    for body in dump(&socket, RouteNetlinkMessage::GetAddress(Default::default()))? {
        add_address(&body, &mut devices);
    }
    for device in devices.values_mut().filter(|device| device.down.is_none() && !device.addresses.is_empty()) {
        device.speed = speed(&socket, &device.name);
    }
    let routes = dump(&socket, RouteNetlinkMessage::GetRoute(Default::default()))?;
    let routes = routes.iter().enumerate().filter_map(|(place, body)| hops(body, place, &devices)).flatten().collect();
    // A kernel may be built without policy routing.
    let rules = dump(&socket, RouteNetlinkMessage::GetRule(Default::default())).unwrap_or_default();
    let mut devices: Vec<_> = devices.into_values().collect();
    devices.sort_by(|a, b| a.name.cmp(&b.name));
    let rules = rules.iter().filter_map(|body| rule(body)).collect();
    Ok(Network { id: namespace_id(), devices, routes, rules, ..Network::default() })
}

/// The bodies of the answers to `request`. A list that changes while it is read is read again.
fn dump(socket: &OwnedFd, request: RouteNetlinkMessage) -> io::Result<Vec<Vec<u8>>> {
    const TRIES: u32 = 5;
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    message.finalize();
    let mut question = vec![0; message.buffer_len()];
    message.serialize(&mut question);
    let (mut room, mut bodies, mut torn, mut tries) = (vec![0; 256 << 10], Vec::new(), false, 1);
    rustix::net::send(socket, &question, SendFlags::empty())?;
    loop {
        let (len, _) = rustix::io::retry_on_intr(|| rustix::net::recv(socket, &mut room[..], RecvFlags::empty()))?;
        let mut rest = &room[..len];
        while !rest.is_empty() {
            let answer = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
            torn |= answer.flags() & NLM_F_DUMP_INTR != 0;
            match answer.message_type() {
                NLMSG_DONE if torn && tries < TRIES => {
                    (bodies, torn, tries) = (Vec::new(), false, tries + 1);
                    rustix::net::send(socket, &question, SendFlags::empty())?;
                }
                NLMSG_DONE => return Ok(bodies),
                NLMSG_ERROR => {
                    let code = answer.payload().first_chunk().map_or(0, |code| i32::from_ne_bytes(*code));
                    return Err(io::Error::from_raw_os_error(code.saturating_neg()));
                }
                _ => bodies.push(answer.payload().to_vec()),
            }
            rest = rest.get((answer.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn attributes(body: &[u8], header_len: usize) -> impl Iterator<Item = NlaBuffer<&[u8]>> {
    NlasIterator::new(body.get(header_len..).unwrap_or_default()).map_while(Result::ok)
}

fn device(body: &[u8]) -> Option<Device> {
    let header = LinkHeader::parse(body).ok()?;
    let (mut name, mut mtu) = (None, 0);
    let mut class = if header.flags.contains(LinkFlags::Loopback) { Class::Loopback } else { Class::Hardware };
    let over_hardware = |kind: &InfoKind| matches!(kind, InfoKind::Bond | InfoKind::Vlan | InfoKind::Ipoib);
    for attribute in attributes(body, header.buffer_len()) {
        match LinkAttribute::parse_with_param(&attribute, header.interface_family) {
            Ok(LinkAttribute::IfName(text)) => name = Some(text),
            Ok(LinkAttribute::Mtu(bytes)) => mtu = bytes,
            Ok(LinkAttribute::LinkInfo(infos))
                if infos.iter().any(|info| matches!(info, LinkInfo::Kind(kind) if !over_hardware(kind))) =>
            {
                class = Class::Virtual;
            }
            _ => {}
        }
    }
    let down = match (header.flags.contains(LinkFlags::Up), header.flags.contains(LinkFlags::LowerUp)) {
        (false, _) => Some("it is down"),
        (true, false) => Some("it has no carrier"),
        (true, true) => None,
    };
    Some(Device { name: name?, scope: header.index, class, down, speed: 0, mtu, addresses: Vec::new() })
}

fn add_address(body: &[u8], devices: &mut HashMap<u32, Device>) -> Option<()> {
    let header = AddressHeader::parse(body).ok()?;
    let device = devices.get_mut(&header.index)?;
    let (mut ip, mut label) = (None, device.name.clone());
    for attribute in attributes(body, header.buffer_len()) {
        match AddressAttribute::parse(&attribute) {
            // On a point-to-point link, `Address` is the far end's.
            Ok(AddressAttribute::Local(local)) => ip = Some(local),
            Ok(AddressAttribute::Address(address)) => ip = ip.or(Some(address)),
            Ok(AddressAttribute::Label(text)) => label = text,
            _ => {}
        }
    }
    let net = IpNet::new(ip?, header.prefix_len).ok()?;
    let ruled_out = if header.flags.intersects(AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed) {
        Some("duplicate address detection has not passed it")
    } else {
        (header.scope == AddressScope::Host && !net.addr().is_loopback()).then_some("its scope is this host")
    };
    device.addresses.push(Assigned { net, label, ruled_out: ruled_out.map(String::from) });
    Some(())
}

fn unspecified(family: AddressFamily) -> Option<IpAddr> {
    match family {
        AddressFamily::Inet => Some(Ipv4Addr::UNSPECIFIED.into()),
        AddressFamily::Inet6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

/// One route for each next hop.
fn hops(body: &[u8], place: usize, devices: &HashMap<u32, Device>) -> Option<Vec<Route>> {
    let RouteMessage { header, attributes, .. } = RouteMessage::parse(body).ok()?;
    let delivers = match header.kind {
        RouteType::Unicast => true,
        RouteType::BlackHole | RouteType::Unreachable | RouteType::Prohibit => false,
        _ => return None,
    };
    let ip = |address: &RouteAddress| match *address {
        RouteAddress::Inet(ip) => Some(IpAddr::V4(ip)),
        RouteAddress::Inet6(ip) => Some(IpAddr::V6(ip)),
        _ => None,
    };
    let gateway_in = |attributes: &[RouteAttribute]| {
        attributes.iter().find_map(|attribute| if let RouteAttribute::Gateway(at) = attribute { ip(at) } else { None })
    };
    let (mut to, mut table, mut metric) = (unspecified(header.address_family)?, header.table.into(), 0);
    let (mut source, mut hops) = (None, Vec::new());
    for attribute in &attributes {
        match attribute {
            RouteAttribute::Destination(address) => to = ip(address)?,
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::Priority(number) => metric = *number,
            RouteAttribute::PrefSource(address) => source = ip(address),
            RouteAttribute::Oif(index) => hops.push((*index, gateway_in(&attributes))),
            RouteAttribute::MultiPath(all) => {
                hops.extend(all.iter().map(|hop| (hop.interface_index, gateway_in(&hop.attributes))))
            }
            _ => {}
        }
    }
    if !delivers {
        hops = vec![(0, None)];
    }
    let to = IpNet::new(to, header.destination_prefix_length).ok().filter(|_| table != LOCAL_TABLE)?;
    let route = |(index, gateway)| {
        let device = devices.get(&index).map(|device| device.name.clone());
        Route { table, to, metric, place, device, gateway, source }
    };
    Some(hops.into_iter().map(route).collect())
}

/// A rule that chooses by addresses alone. Those that need a mark, a device, a user or a port are left out.
fn rule(body: &[u8]) -> Option<Rule> {
    let RuleMessage { header, attributes, .. } = RuleMessage::parse(body).ok()?;
    let anywhere =
        unspecified(header.family).filter(|_| header.action == RuleAction::ToTable && header.flags.is_empty())?;
    let (mut from, mut to, mut table) = (anywhere, anywhere, header.table.into());
    for attribute in attributes {
        match attribute {
            RuleAttribute::Source(ip) => from = ip,
            RuleAttribute::Destination(ip) => to = ip,
            RuleAttribute::Table(number) => table = number,
            RuleAttribute::FwMark(_)
            | RuleAttribute::Iifname(_)
            | RuleAttribute::Oifname(_)
            | RuleAttribute::L3MDev(true)
            | RuleAttribute::UidRange(_)
            | RuleAttribute::SourcePortRange(_)
            | RuleAttribute::DestinationPortRange(_) => return None,
            _ => {}
        }
    }
    Some(Rule { from: IpNet::new(from, header.src_len).ok()?, to: IpNet::new(to, header.dst_len).ok()?, table })
}

/// Megabits a second, or 0. It asks through a socket because /sys may be missing, or another namespace's.
fn speed(socket: &OwnedFd, name: &str) -> u32 {
    const ETHTOOL_GSET: u32 = 1;
    // `struct ethtool_cmd`: the speed's halves are the 16-bit fields at bytes 12 and 28.
    let mut command = [0u32; 11];
    command[0] = ETHTOOL_GSET;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: command.as_mut_ptr().cast() },
    };
    request.ifr_name[..libc::IFNAMSIZ - 1]
        .iter_mut()
        .zip(name.bytes())
        .for_each(|(to, from)| *to = from as libc::c_char);
    // SAFETY: the request has a terminated name, and points to room for the structure that this command fills.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) } != 0 {
        return 0;
    }
    let half = |word: u32| u32::from(u16::from_ne_bytes([word.to_ne_bytes()[0], word.to_ne_bytes()[1]]));
    Some(half(command[7]) << 16 | half(command[3])).filter(|&speed| speed != u32::MAX).unwrap_or(0)
}

fn namespace_id() -> u32 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
    let (Ok(boot), Ok(namespace)) = (boot, rustix::fs::stat("/proc/thread-self/ns/net")) else { return 0 };
    // Builds that hash differently only lose a last resort.
    let mut hasher = DefaultHasher::new();
    (boot, namespace.st_ino).hash(&mut hasher);
    hasher.finish() as u32 | 1
}
