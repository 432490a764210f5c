//! Finding a RoCE peer's link address without waiting for it.
//!
//! `ibv_create_ah` and the step to RTR need the link address of the next hop. If the kernel's neighbor table lacks it,
//! they sleep until ARP or neighbor discovery has an answer, or for a second. So they are called only once the table
//! has it, and until then an empty UDP datagram to the peer's discard port has the kernel ask.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::num::NonZeroU32;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use rustix::net::{RecvFlags, SendFlags, SocketFlags, SocketType};
use socket2::{Domain, Socket, Type};

const DISCARD_PORT: u16 = 9;

/// The way from an address on one of this host's interfaces to a peer's.
#[derive(Clone, Copy)]
pub struct Route {
    pub interface: u32,
    pub from: IpAddr,
    pub to: IpAddr,
}

/// The kernel's answer to one request, which it gives within the call.
fn ask(request: RouteNetlinkMessage) -> io::Result<RouteNetlinkMessage> {
    let family = rustix::net::AddressFamily::NETLINK;
    let socket = rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let mut message = NetlinkMessage::from(request);
    message.header.flags = NLM_F_REQUEST;
    message.finalize();
    let mut bytes = [0; 4096];
    message.serialize(&mut bytes);
    rustix::net::send(&socket, &bytes[..message.buffer_len()], SendFlags::empty())?;
    let (len, _) = rustix::net::recv(&socket, &mut bytes, RecvFlags::DONTWAIT)?;
    match NetlinkMessage::deserialize(&bytes[..len]).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(answer) => Ok(answer),
        NetlinkPayload::Error(error) => Err(error.to_io()),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

impl Route {
    /// Whether an AH can be made without a wait. If not, the kernel starts to look for the next hop.
    ///
    /// Where the kernel cannot say, as before Linux 5.0, the answer is yes.
    pub fn resolve(self) -> bool {
        let is_known = self.next_hop().is_none_or(|hop| self.is_known(hop));
        if !is_known {
            // A datagram that cannot be sent is as good as one that gets no answer.
            _ = self.send_datagram();
        }
        is_known
    }

    /// `None` if packets do not leave the host, or there is no route, which making the AH reports at once.
    fn next_hop(self) -> Option<IpAddr> {
        let (mut request, bits) = (RouteMessage::default(), if self.to.is_ipv4() { 32 } else { 128 });
        request.header.address_family = family(self.to);
        request.header.source_prefix_length = bits;
        request.header.destination_prefix_length = bits;
        request.attributes = vec![
            RouteAttribute::Source(self.from.into()),
            RouteAttribute::Destination(self.to.into()),
            RouteAttribute::Oif(self.interface),
        ];
        let Ok(RouteNetlinkMessage::NewRoute(route)) = ask(RouteNetlinkMessage::GetRoute(request)) else { return None };
        let gateway = route.attributes.iter().find_map(|attribute| match *attribute {
            RouteAttribute::Gateway(RouteAddress::Inet(ip)) => Some(ip.into()),
            RouteAttribute::Gateway(RouteAddress::Inet6(ip)) => Some(ip.into()),
            _ => None,
        });
        (route.header.kind == RouteType::Unicast).then(|| gateway.unwrap_or(self.to))
    }

    fn is_known(self, hop: IpAddr) -> bool {
        let mut request = NeighbourMessage::default();
        request.header.family = family(hop);
        request.header.ifindex = self.interface;
        request.attributes = vec![NeighbourAttribute::Destination(match hop {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        })];
        match ask(RouteNetlinkMessage::GetNeighbour(request)) {
            Ok(RouteNetlinkMessage::NewNeighbour(entry)) => !matches!(
                entry.header.state,
                NeighbourState::None | NeighbourState::Incomplete | NeighbourState::Failed
            ),
            Err(cause) => cause.kind() != io::ErrorKind::NotFound,
            Ok(_) => true,
        }
    }

    fn send_datagram(self) -> io::Result<usize> {
        let address = |ip, port| match ip {
            IpAddr::V4(_) => SocketAddr::new(ip, port),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, self.interface).into(),
        };
        let socket = Socket::new(Domain::for_address(address(self.to, 0)), Type::DGRAM.nonblocking(), None)?;
        // Before Linux 5.7 this needs a privilege, and the source address alone then chooses the route.
        _ = socket.bind_device_by_index_v4(NonZeroU32::new(self.interface));
        socket.bind(&address(self.from, 0).into())?;
        socket.send_to(&[], &address(self.to, DISCARD_PORT).into())
    }
}
