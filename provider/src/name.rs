//! The two kinds of name that an endpoint can have, and their forms in C.
//!
//! Its own kind is an address cut to 64 bytes. A caller that gives a node or a service, or asks for socket
//! addresses, gets those instead: each endpoint then listens on its name, and peers learn its address there.

use std::ffi::{CStr, c_char, c_void};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use socket2::{SockAddr, SockAddrStorage};
use weftline::Address;

use crate::fault::{Fault, Result, refuse};
use crate::{abi, host};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Own,
    V4,
    V6,
}

#[derive(Clone)]
pub enum Name {
    Own(Address),
    Socket(SocketAddr),
}

impl Format {
    pub fn from_abi(format: u32) -> Option<Self> {
        match format {
            abi::FORMAT_UNSPEC => Some(Self::Own),
            abi::SOCKADDR | abi::SOCKADDR_IN => Some(Self::V4),
            abi::SOCKADDR_IN6 => Some(Self::V6),
            _ => None,
        }
    }

    pub fn to_abi(self) -> u32 {
        match self {
            Self::Own => abi::FORMAT_UNSPEC,
            Self::V4 => abi::SOCKADDR_IN,
            Self::V6 => abi::SOCKADDR_IN6,
        }
    }

    pub fn of(address: SocketAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn size(self) -> usize {
        match self {
            Self::Own => Address::NAME_LEN,
            Self::V4 => size_of::<libc::sockaddr_in>(),
            Self::V6 => size_of::<libc::sockaddr_in6>(),
        }
    }

    /// # Safety
    /// `name` holds a name's worth of bytes.
    pub unsafe fn read(self, name: *const c_void) -> Result<Name> {
        if self == Self::Own {
            // SAFETY: the caller's promise.
            return Ok(Name::Own(Address::from_name(unsafe { &*name.cast() })?));
        }
        // SAFETY: the caller's promise.
        let address = unsafe { socket_address(name, self.size()) };
        let address = address.filter(|address| Self::of(*address) == self && !address.ip().is_unspecified());
        address
            .map(Name::Socket)
            .ok_or_else(|| refuse(libc::EINVAL, "the name is no socket address of this domain's family"))
    }
}

impl Name {
    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Own(address) => address.to_name().into(),
            Self::Socket(address) => {
                let address = SockAddr::from(*address);
                // SAFETY: it holds that many bytes, with no padding among them.
                unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.len() as usize) }.into()
            }
        }
    }

    /// Copies what fits, and sets `room` to the whole length. Returns whether it all fitted.
    ///
    /// # Safety
    /// `out` is null or holds `room` bytes.
    pub unsafe fn write(&self, out: *mut u8, room: &mut usize) -> bool {
        let bytes = self.to_bytes();
        let len = std::mem::replace(room, bytes.len()).min(if out.is_null() { 0 } else { bytes.len() });
        // SAFETY: the caller's promise.
        unsafe { out.copy_from_nonoverlapping(bytes.as_ptr(), len) };
        len == bytes.len()
    }
}

/// It never shows the secret.
impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Own(address) => write!(f, "weftline://{}", address.id()),
            Self::Socket(address @ SocketAddr::V4(_)) => write!(f, "fi_sockaddr_in://{address}"),
            Self::Socket(address) => write!(f, "fi_sockaddr_in6://{address}"),
        }
    }
}

/// # Safety
/// `bytes` is null or holds `len` bytes.
pub unsafe fn socket_address(bytes: *const c_void, len: usize) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    let len = Some(len).filter(|&len| !bytes.is_null() && len <= size_of::<SockAddrStorage>())?;
    // SAFETY: both hold `len` bytes, and what they leave out of the storage is zero.
    let address = unsafe {
        (&raw mut storage).cast::<u8>().copy_from_nonoverlapping(bytes.cast(), len);
        SockAddr::new(storage, len as libc::socklen_t).as_socket()
    };
    address.filter(|&address| len >= Format::of(address).size())
}

/// # Safety
/// `text` is null, or a C string that outlives the result.
pub unsafe fn text<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// Looks up a node and a service, preferring IPv4 unless `family` says which. The node may instead be a whole address
/// as `fi_av_straddr` prints it.
pub fn resolve(node: Option<&CStr>, service: Option<&CStr>, family: Option<Format>, flags: u64) -> Result<SocketAddr> {
    if let Some((scheme, address)) = node.and_then(|node| node.to_str().ok()?.split_once("://")) {
        let known = service.is_none() && ["fi_sockaddr", "fi_sockaddr_in", "fi_sockaddr_in6"].contains(&scheme);
        let address = address.split(['/', '?']).next().unwrap_or(address);
        let parsed = address.parse().or_else(|_| format!("{address}:0").parse::<SocketAddr>()).ok();
        return parsed.filter(|&parsed| known && family.is_none_or(|family| family == Format::of(parsed))).ok_or_else(
            || {
                let expected = "expected a socket address of the domain's family, and no service";
                refuse(libc::ENODATA, format_args!("cannot use the node {scheme}://{address}: {expected}"))
            },
        );
    }
    let [node, service] = [node, service].map(|text| text.map_or(std::ptr::null(), CStr::as_ptr));
    // SAFETY: it holds only integers and pointers.
    let mut hints: libc::addrinfo = unsafe { std::mem::zeroed() };
    hints.ai_socktype = libc::SOCK_STREAM;
    hints.ai_flags = if flags & abi::SOURCE != 0 { libc::AI_PASSIVE } else { 0 }
        | if flags & abi::NUMERICHOST != 0 { libc::AI_NUMERICHOST } else { 0 };
    let (mut list, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: each string is null or a C string. The list is read before it is freed, and each error has a static text.
    unsafe {
        let code = libc::getaddrinfo(node, service, &hints, &mut list);
        if code != 0 {
            let why = CStr::from_ptr(libc::gai_strerror(code)).to_string_lossy();
            return Err(refuse(libc::ENODATA, format_args!("cannot look up the node and the service: {why}")));
        }
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref()) {
            found.extend(socket_address(entry.ai_addr.cast(), entry.ai_addrlen as usize));
        }
        libc::freeaddrinfo(list);
    }
    found.retain(|&address| family.is_none_or(|family| family == Format::of(address)));
    found.into_iter().min_by_key(SocketAddr::is_ipv6).ok_or(Fault(libc::ENODATA))
}

/// Looks up the node that comes `nth` after `first`: that many addresses on, or with that added to its name's suffix.
pub fn resolve_nth(first: Option<&CStr>, nth: usize, service: Option<&CStr>, family: Format) -> Result<SocketAddr> {
    if nth == 0 {
        return resolve(first, service, Some(family), 0);
    }
    let first = first.map(CStr::to_string_lossy).unwrap_or_default();
    let node = nth_node(&first, nth).ok_or_else(|| {
        refuse(libc::EINVAL, format_args!("no node comes {nth} after {first:?}, which must end in a number"))
    })?;
    resolve(Some(&host::c_string(node)), service, Some(family), 0)
}

fn nth_node(first: &str, nth: usize) -> Option<String> {
    Some(match first.parse() {
        Ok(IpAddr::V4(ip)) => Ipv4Addr::from_bits(ip.to_bits().checked_add(nth.try_into().ok()?)?).to_string(),
        Ok(IpAddr::V6(ip)) => Ipv6Addr::from_bits(ip.to_bits().checked_add(nth as u128)?).to_string(),
        Err(_) if first.contains("://") => return None,
        Err(_) => {
            let (stem, digits) = first.split_at(first.trim_end_matches(|c: char| c.is_ascii_digit()).len());
            format!("{stem}{:01$}", digits.parse::<usize>().ok()?.checked_add(nth)?, digits.len())
        }
    })
}

/// The socket address whose port comes `nth` after that of `first`.
pub fn nth_port(mut first: SocketAddr, nth: usize) -> Result<SocketAddr> {
    let port = u16::try_from(nth).ok().and_then(|nth| first.port().checked_add(nth));
    first
        .set_port(port.ok_or_else(|| refuse(libc::EINVAL, format_args!("no port comes {nth} after that of {first}")))?);
    Ok(first)
}

pub fn wildcard(format: Format) -> SocketAddr {
    if format == Format::V6 { (Ipv6Addr::UNSPECIFIED, 0).into() } else { (Ipv4Addr::UNSPECIFIED, 0).into() }
}

/// What to tell peers of a listener. For a wildcard it is the route's address to `towards`, or this host's first.
pub fn reachable(mut bound: SocketAddr, towards: Option<SocketAddr>) -> SocketAddr {
    if !bound.ip().is_unspecified() {
        return bound;
    }
    // Connecting a datagram socket sends nothing.
    let routed = towards.and_then(|peer| {
        let socket = UdpSocket::bind(wildcard(Format::of(peer))).ok()?;
        socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
    });
    let first = || {
        let usable =
            |device: &if_addrs::Interface| device.is_oper_up() && !device.is_loopback() && !device.is_link_local();
        let all = if_addrs::get_if_addrs().ok()?.into_iter().filter(usable);
        all.map(|device| device.ip()).find(|ip| ip.is_ipv4() == bound.is_ipv4())
    };
    let loopback = if bound.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() };
    bound.set_ip(routed.or_else(first).unwrap_or(loopback));
    bound
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_count_on_by_address_or_by_suffix() {
        for (first, third) in [
            ("10.1.1.255", Some("10.1.2.1")),
            ("fd00::ffff", Some("fd00::1:1")),
            ("node008", Some("node010")),
            ("r1n9", Some("r1n11")),
            ("255.255.255.254", None),
            ("login", None),
        ] {
            assert_eq!(nth_node(first, 2).as_deref(), third);
        }
    }
}
