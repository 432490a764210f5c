//! One socket's way to being a lane: dialled or accepted, then proven, then judged against its rivals.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use socket2::Socket;
use weftline_core::fork::Private;
use weftline_core::handshake::{self, Handshake, MAX_UNPROVEN, Note, Stage};
use weftline_core::poller::Poller;
use weftline_core::{Error, ErrorKind, Result};

use super::{ATTEMPTS, Attempt, KEYS, Linked, Linker};
use crate::network::is_link_local;
use crate::plan::{self, Candidate, Rail};
use crate::{advert, listener};

/// The longest silence that a note holds. Keepalives are never that far apart.
const MAX_SECONDS: u64 = (1 << 23) - 1;

/// What a side says of its end in the handshake.
pub(super) struct End {
    pub rail: u8,
    pub several_rails: bool,
    pub silence: Duration,
    pub speed: u32,
}

impl End {
    pub fn to_note(&self) -> Note {
        let seconds = self.silence.as_secs().min(MAX_SECONDS);
        u64::from(self.rail) | u64::from(self.several_rails) << 8 | seconds << 9 | u64::from(self.speed) << 32
    }

    fn from_note(note: Note) -> Self {
        let silence = Duration::from_secs(note >> 9 & MAX_SECONDS);
        Self { rail: note as u8, several_rails: note & 1 << 8 != 0, silence, speed: (note >> 32) as u32 }
    }
}

fn ip_of(address: io::Result<socket2::SockAddr>) -> Result<(IpAddr, u32)> {
    match address.map_err(|cause| Error::system("read a socket's address", cause))?.as_socket() {
        Some(SocketAddr::V6(address)) => Ok((address.ip().to_canonical(), address.scope_id())),
        Some(address) => Ok((address.ip(), 0)),
        None => Err(Error::new(ErrorKind::System, "a TCP socket has no IP address")),
    }
}

impl Linker {
    pub(super) fn accept(&mut self, poller: &Poller, now: Instant, due: &mut Vec<usize>) {
        let Some(own) = self.own.clone() else { return };
        let (mut accepted, mut failed) = (Vec::new(), false);
        for listener in &self.listeners {
            while accepted.len() < MAX_UNPROVEN / 4 {
                match handshake::accept(listener.as_fd()) {
                    Ok(socket) => accepted.push(socket),
                    Err(cause) => {
                        failed |= handshake::is_scarcity(&cause);
                        break;
                    }
                }
            }
        }
        for socket in accepted {
            let attempt = Attempt {
                socket,
                handshake: Handshake::answer(&own),
                started: now,
                dialled: None,
                connected: true,
                rail: None,
            };
            due.extend(self.watch(attempt, poller));
        }
        // A silent caller is about to prove itself or to free its descriptor, so the others can wait for that.
        let hopeless = failed && self.attempts.iter().all(|(_, other)| other.handshake.stage() != Stage::AwaitingHello);
        let stuck = failed && !(hopeless && self.listeners.iter().all(|socket| self.spare.turn_away(socket.as_fd())));
        self.deaf = poller.pause((KEYS..).zip(self.listeners.iter().map(AsFd::as_fd)), self.deaf, stuck);
        let calls = self.attempts.iter().map(|(key, attempt)| (&attempt.handshake, attempt.started, key));
        for key in handshake::overflow(calls, failed, now) {
            self.remove(key, poller);
        }
    }

    pub(super) fn step(&mut self, key: usize, poller: &Poller) -> Result<Option<Linked>> {
        let attempt = &mut self.attempts[key];
        if !attempt.connected {
            if let Some(cause) = attempt.socket.take_error().unwrap_or_else(Some) {
                return Err(failure_to_connect(cause));
            }
            if !has_connected(attempt) {
                return Ok(None);
            }
            attempt.connected = true;
            poller.change(&attempt.socket, ATTEMPTS + key as u64, false);
        }
        let mut stage = attempt.handshake.advance(attempt.socket.as_fd())?;
        let (Some(own), Some(peer)) = (self.own.clone(), attempt.handshake.peer().cloned()) else { return Ok(None) };
        if !matches!(stage, Stage::Proven | Stage::Accepted | Stage::Declined) {
            return Ok(None);
        }
        self.attempts.identify(key, peer.id());
        // Of a caller that never gets a lane nobody hears, so nobody would have it forgotten.
        if self.calls.contains_key(&peer.id()) {
            self.learn(&peer);
        }
        let (path, rail, speed) = self.describe(&self.attempts[key])?;
        self.attempts[key].rail = Some(rail);
        let several_rails = match self.calls.get(&peer.id()) {
            Some(call) => call.several_rails,
            None => self.plan(&peer).has_several_rails(),
        };
        if stage == Stage::Proven {
            if handshake::leads(own.id(), peer.id()) {
                if self.lanes(peer.id()).iter().any(|lane| lane.0.conflicts(rail)) {
                    let attempt = self.remove(key, poller);
                    attempt.handshake.decline(attempt.socket.as_fd());
                    return Ok(None);
                }
                let rival = |other: &Attempt| {
                    other.handshake.stage() == Stage::AwaitingVerdict
                        && other.rail.is_some_and(|other| other.conflicts(rail))
                };
                if self.attempts.with(peer.id()).any(|(_, other)| rival(other)) {
                    return Ok(None);
                }
            }
            let attempt = &mut self.attempts[key];
            attempt
                .handshake
                .proceed(&own, End { rail: rail.local, several_rails, silence: self.host.silence, speed }.to_note());
            stage = attempt.handshake.advance(attempt.socket.as_fd())?;
        }
        if stage == Stage::Declined {
            // The lane that the peer means is about to open here too, and then no second dial follows.
            return Err(Error::new(ErrorKind::Closed, "the peer uses another connection on one of these devices"));
        }
        if stage != Stage::Accepted {
            return Ok(None);
        }
        let _ = self.attempts[key].socket.set_tcp_user_timeout(None);
        let Attempt { socket, handshake, .. } = self.remove(key, poller);
        self.learn(&peer);
        self.records.entry(peer.id()).or_default().lanes.push((rail, path.clone()));
        let far = End::from_note(handshake.note());
        let (speed, several_rails) = (plan::slower(speed, far.speed), several_rails || far.several_rails);
        Ok(Some(Linked {
            socket,
            peer,
            token: handshake.token(),
            path,
            rail,
            speed,
            several_rails,
            silence: far.silence,
        }))
    }

    /// The path, the rail and the speed of a proven attempt. Its source address serves only for the report.
    fn describe(&self, attempt: &Attempt) -> Result<(String, Rail, u32)> {
        if let Some((candidate, _)) = &attempt.dialled {
            return Ok((candidate.to_string(), candidate.rail, candidate.speed));
        }
        let ((local, scope), (remote, _)) = (ip_of(attempt.socket.local_addr())?, ip_of(attempt.socket.peer_addr())?);
        let (network, far) = (&self.host.network, End::from_note(attempt.handshake.note()));
        let found = network
            .usable()
            .find(|(device, address)| address.ip() == local && (!is_link_local(local) || device.scope == scope));
        let (name, speed) = found.map_or(("?", 0), |(device, _)| (&device.name, device.speed));
        let own_rail =
            advert::offered(network).iter().find(|offered| offered.device.name == name).map(|offered| offered.rail);
        let rail = own_rail
            .filter(|_| far.rail != Rail::LOCAL.remote)
            .map_or(Rail::LOCAL, |local| Rail { local, remote: far.rail });
        Ok((plan::describe(name, local, remote), rail, speed))
    }
}

pub(super) fn has_connected(attempt: &Attempt) -> bool {
    attempt.socket.peer_addr().is_ok()
}

/// Starts to connect from the local half of the pair, and from nowhere else.
pub(super) fn dial(candidate: &Candidate) -> Result<Private<Socket>> {
    let socket = listener::new_socket(candidate.remote).map_err(|cause| Error::system("open a socket", cause))?;
    let on: libc::c_int = 1;
    // SAFETY: the option is one int. It lets one port serve many peers; without it `bind` only takes a port early.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, (&raw const on).cast(), 4)
    };
    socket.bind(&candidate.local.into()).map_err(|cause| Error::system("use the local address", cause))?;
    match socket.connect(&candidate.remote.into()) {
        // The address is bound, so it is the port that is not available.
        Err(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable => {
            Err(Error::new(ErrorKind::Limit, "cannot connect: no port of net.ipv4.ip_local_port_range is free"))
        }
        Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(failure_to_connect(cause)),
        _ => Ok(socket),
    }
}

fn failure_to_connect(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::ConnectionRefused | io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe => {
            Error::new(ErrorKind::PeerFailed, "connection refused: the peer is gone, or a firewall rejects the call")
        }
        _ => Error::system("connect", cause),
    }
}
