//! Telling a busy peer from a gone one, before there is a connection.
//!
//! No device answers a datagram, so silence says nothing. But a kernel completes a connection to a listening socket
//! while its process computes, and the worker hangs up on it only when it makes progress. So each worker listens on a
//! Unix socket and on the IP addresses of its ports, and a caller that gets no reply connects there, as a *probe*. No
//! byte passes.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use weftline_core::fork::Private;
use weftline_core::poller::Poller;
use weftline_core::{Listeners, syn_probe};

use super::Name;
use crate::port_address::PortAddress;

/// The poller's key for every listener.
pub const PROBED: u64 = u64::MAX;
const KEEPALIVE: Duration = Duration::from_secs(5);

fn local_address(name: Name) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0weftline-verbs-{name:032x}"))
}

fn socket(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

fn refused(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::ConnectionRefused
}

/// A worker without a beacon is merely timed out while it is busy, so nothing here is an error.
pub struct Beacon {
    listeners: Listeners<Socket>,
    /// The port on each address, which several of the worker's RDMA ports may share.
    ports: HashMap<IpAddr, u16>,
}

impl Default for Beacon {
    fn default() -> Self {
        Self { listeners: Listeners::new(PROBED), ports: HashMap::new() }
    }
}

impl Beacon {
    fn listen(&mut self, address: &SockAddr, poller: &Poller) -> io::Result<SockAddr> {
        let listener = Private::open(|| socket(address.domain()))?;
        listener.bind(address)?;
        listener.listen(i32::MAX)?;
        let bound = listener.local_addr()?;
        let twin = if address.is_unix() { None } else { syn_probe::add_twin(&listener).ok() };
        for socket in [listener].into_iter().chain(twin) {
            self.listeners.add(socket, poller).map_err(io::Error::other)?;
        }
        Ok(bound)
    }

    pub fn listen_locally(&mut self, name: Name, poller: &Poller) {
        let _ = local_address(name).and_then(|address| self.listen(&address, poller));
    }

    /// Returns the port, or 0.
    pub fn listen_on(&mut self, ip: IpAddr, poller: &Poller) -> u16 {
        if !self.ports.contains_key(&ip)
            && let Ok(bound) = self.listen(&SocketAddr::new(ip, 0).into(), poller)
        {
            self.ports.extend(bound.as_socket().map(|bound| (ip, bound.port())));
        }
        self.ports.get(&ip).copied().unwrap_or(0)
    }

    /// Hangs up on a batch of probes.
    pub fn answer(&mut self, poller: &Poller) {
        let scarce = self.listeners.accept(drop);
        self.listeners.set_paused(scarce, poller);
    }

    pub fn is_paused(&self) -> bool {
        self.listeners.is_paused()
    }
}

/// What is known of a peer's process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sign {
    #[default]
    None,
    /// It lives, and has made no progress since the probe.
    Busy,
    /// It has made progress, or has just ended.
    MadeProgress,
    /// Its host says that nothing listens, and nothing was ever seen to.
    Refused,
    /// It was there, and is no longer.
    Gone,
}

/// A caller's watch on a peer's beacon.
#[derive(Default)]
pub struct Probe {
    socket: Option<Socket>,
    /// Finds out whether `socket` has no answer because the beacon's accept queue is full.
    syn_probe: Option<Socket>,
    sign: Sign,
}

/// The address of a port's beacon, if it has one.
pub fn remote_address(port_address: &PortAddress) -> Option<SocketAddr> {
    Some(SocketAddr::new(port_address.location.ip()?, port_address.beacon)).filter(|_| port_address.beacon != 0)
}

impl Probe {
    /// Whether the probe has no answer only because so many wait at the beacon that no more fit. Call it before
    /// [`again`](Self::again), which then probes anew.
    pub fn finds_queue_full(&mut self, port_address: &PortAddress) -> bool {
        let is_unanswered = self.socket.as_ref().is_some_and(|socket| socket.peer_addr().is_err());
        let Some(remote) = remote_address(port_address).filter(|_| is_unanswered) else {
            self.syn_probe = None;
            return false;
        };
        if self.syn_probe.take_if(|probe| probe.peer_addr().is_ok()).is_some() {
            self.socket = None;
            return true;
        }
        if self.syn_probe.is_none() {
            self.syn_probe = socket(Domain::for_address(remote)).ok().filter(|probe| syn_probe::mark(probe).is_ok());
            // The next call sees what has come of it.
            self.syn_probe.as_ref().inspect(|probe| _ = probe.connect(&remote.into()));
        }
        false
    }

    /// Probes, unless the last probe is still waiting.
    pub fn again(&mut self, name: Name, port_address: &PortAddress, over_ip: bool) {
        if self.socket.is_some() {
            return;
        }
        let connect = |address: SockAddr| {
            let socket = socket(address.domain())?;
            if !address.is_unix() {
                // This notices a host that vanishes while the probe waits.
                socket.set_tcp_keepalive(
                    &TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE).with_retries(3),
                )?;
            }
            let started = socket.connect(&address);
            started
                .or_else(|cause| if cause.raw_os_error() == Some(libc::EINPROGRESS) { Ok(()) } else { Err(cause) })?;
            Ok(socket)
        };
        let remote = remote_address(port_address).filter(|_| over_ip);
        let outcome = local_address(name).and_then(connect).or_else(|cause| match remote {
            Some(remote) if refused(&cause) => connect(remote.into()),
            // That no local socket has this name says nothing about a peer on another host.
            None if refused(&cause) && self.sign == Sign::None => Err(io::ErrorKind::NotFound.into()),
            _ => Err(cause),
        });
        match outcome {
            Ok(socket) => self.socket = Some(socket),
            // So many wait there that no more fit.
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => self.sign = Sign::Busy,
            Err(cause) => self.failed(&cause),
        }
    }

    fn failed(&mut self, cause: &io::Error) {
        self.socket = None;
        self.sign = match self.sign {
            _ if !refused(cause) => Sign::None,
            Sign::None | Sign::Refused => Sign::Refused,
            _ => Sign::Gone,
        };
    }

    pub fn look(&mut self) -> Sign {
        let Some(mut socket) = self.socket.as_ref() else { return self.sign };
        match socket.read(&mut [0]) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                self.sign = if socket.peer_addr().is_ok() { Sign::Busy } else { self.sign };
            }
            Err(cause) if cause.kind() != io::ErrorKind::ConnectionReset => self.failed(&cause),
            _ => (self.socket, self.sign) = (None, Sign::MadeProgress),
        }
        self.sign
    }

    pub fn last(&self) -> Sign {
        self.sign
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn await_sign(probe: &mut Probe, sign: Sign) {
        let seen = (0..5000).inspect(|_| std::thread::sleep(Duration::from_millis(1))).any(|_| probe.look() == sign);
        assert!(seen, "{sign:?}");
    }

    #[test]
    fn a_beacon_whose_accept_queue_is_full_still_shows_that_it_lives() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let _twin = syn_probe::add_twin::<Socket>(&listener).unwrap();
        socket2::SockRef::from(&listener).listen(0).unwrap();
        let _queued = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut port_address = PortAddress::decode(&[2, 0, 0, 0, 0, 0, 127, 0, 0, 1]).unwrap();
        port_address.beacon = listener.local_addr().unwrap().port();
        let mut probe = Probe::default();
        probe.again(1, &port_address, true);
        let mut looks = (0..5000).inspect(|_| std::thread::sleep(Duration::from_millis(1)));
        assert!(looks.any(|_| probe.finds_queue_full(&port_address)) && probe.look() == Sign::None);
    }

    /// A caller on another host is one that asks for a name with no socket here.
    #[test]
    fn a_probe_tells_busy_from_running_from_gone_on_this_host_and_from_another() {
        for local in [true, false] {
            let (poller, mut beacon, mut probe) = (Poller::new().unwrap(), Beacon::default(), Probe::default());
            let name = Name::from_le_bytes(weftline_core::random().unwrap());
            let mut port_address = PortAddress::decode(&[2, 0, 0, 0, 0, 0, 127, 0, 0, 1]).unwrap();
            probe.again(name, &port_address, true);
            await_sign(&mut probe, Sign::None);
            if local {
                beacon.listen_locally(name, &poller)
            } else {
                port_address.beacon = beacon.listen_on(port_address.location.ip().unwrap(), &poller)
            }
            probe.again(name, &port_address, true);
            await_sign(&mut probe, Sign::Busy);
            beacon.answer(&poller);
            await_sign(&mut probe, Sign::MadeProgress);
            drop(beacon);
            probe.again(name, &port_address, true);
            await_sign(&mut probe, Sign::Gone);
            let mut late = Probe::default();
            late.again(name, &port_address, true);
            await_sign(&mut late, if local { Sign::None } else { Sign::Refused });
        }
    }
}
