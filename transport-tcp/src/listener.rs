//! The listening sockets of one worker, all on one port.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use socket2::{Domain, Socket, Type};
use weftline_core::fork::Private;
use weftline_core::{Error, ErrorKind, Result, syn_probe};

use crate::network::Network;
use crate::plan::socket_address;
use crate::{Host, PORT_RANGE};

/// How often to let the kernel pick a port that then turns out to be taken on another of our addresses.
const PICKS: usize = 32;

/// Reads `7000-7009`, `7000` or `any`, which is `0..=0`.
pub fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    if text.eq_ignore_ascii_case("any") {
        return Ok(0..=0);
    }
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected ports from 1 to 65535, lowest first, such as 7000-7009".into()),
    }
}

pub fn new_socket(address: SocketAddr) -> io::Result<Private<Socket>> {
    Private::open(|| Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None))
}

/// Returns the sockets and their port.
pub fn listen(host: &Host) -> Result<(Vec<Private<Socket>>, u16)> {
    let ports = host.ports.clone().cycle().take(if host.ports == (0..=0) { PICKS } else { host.ports.len() });
    for port in ports {
        match listen_on(&host.network, port) {
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
            other => return other.map_err(|cause| Error::system(format_args!("listen on TCP port {port}"), cause)),
        }
    }
    let (first, last) = (host.ports.start(), host.ports.end());
    let ports = if *first == 0 {
        "no port of net.ipv4.ip_local_port_range is free".into()
    } else {
        format!("each port of {}={first}-{last} is in use", PORT_RANGE.name)
    };
    Err(Error::new(ErrorKind::Limit, format!("cannot listen: {ports}")))
}

/// With a filter each allowed address is bound, so that a ruled-out one has no listener.
fn listen_on(network: &Network, mut port: u16) -> io::Result<(Vec<Private<Socket>>, u16)> {
    let mut addresses: Vec<SocketAddr> = match network.usable().any(|(_, address)| address.ip().is_ipv6()) {
        _ if network.filtered => {
            network.usable().map(|(device, address)| socket_address(address.ip(), 0, device.scope)).collect()
        }
        true => vec![(Ipv6Addr::UNSPECIFIED, 0).into()],
        false => vec![(Ipv4Addr::UNSPECIFIED, 0).into()],
    };
    addresses.sort();
    addresses.dedup();
    let mut sockets = Vec::new();
    for mut address in addresses {
        let socket = new_socket(address)?;
        address.set_port(port);
        socket.set_reuse_address(true)?;
        if address.is_ipv6() && !network.filtered {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        port = socket.local_addr()?.as_socket().map_or(port, |bound| bound.port());
        // Without a twin, a worker whose accept queue is full cannot show that it lives.
        let twin = syn_probe::add_twin(&socket).ok();
        sockets.push(socket);
        sockets.extend(twin);
    }
    Ok((sockets, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn port_ranges_are_read_or_refused() {
        assert_eq!(["7000-7009", "7000 - 7009", "7000:7009"].map(parse_ports), [const { Ok(7000..=7009) }; 3]);
        assert_eq!(parse_ports("80"), Ok(80..=80));
        assert!(["7009-7000", "0-5", "1-65536", "7000-", "x"].iter().all(|text| parse_ports(text).is_err()));
    }
}
