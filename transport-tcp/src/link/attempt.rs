//! One socket's way to being a lane: dialled or accepted, then proven, then judged against its rivals.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use socket2::Socket;
use weftline_core::handshake::{self, Handshake, Note, Stage};
use weftline_core::{Address, Error, ErrorKind, Result, syn_probe};

use super::{Attempt, Linked, Linker};
use crate::network::is_link_local;
use crate::plan::{self, Candidate, Rail};
use crate::{Host, advert, health, listener};

/// The longest silence that a note holds. Keepalives are never that far apart.
const MAX_SECONDS: u64 = (1 << 23) - 1;

/// The fastest speed that a note holds, in megabits a second.
const MAX_SPEED: u32 = (1 << 30) - 1;

/// Why a caller has dialled. See `offer` for the last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Connect = 0,
    Offer = 1,
    CallBack = 2,
}

/// What is kept with a socket in the handshake.
#[derive(Default)]
pub struct State {
    /// Its rail, once the other end is proven.
    rail: Option<Rail>,
    /// Whether it is a SYN probe, which ends when it has connected.
    pub is_probe: bool,
}

/// What a side says of its end in the handshake.
pub(super) struct End {
    pub rail: u8,
    pub several_rails: bool,
    pub silence: Duration,
    pub speed: u32,
    pub purpose: Purpose,
}

impl End {
    pub fn to_note(&self) -> Note {
        let seconds = self.silence.as_secs().min(MAX_SECONDS);
        let high = self.speed.min(MAX_SPEED) | (self.purpose as u32) << 30;
        u64::from(self.rail) | u64::from(self.several_rails) << 8 | seconds << 9 | u64::from(high) << 32
    }

    fn from_note(note: Note) -> Self {
        Self {
            rail: note as u8,
            several_rails: note & 1 << 8 != 0,
            silence: Duration::from_secs(note >> 9 & MAX_SECONDS),
            speed: (note >> 32) as u32 & MAX_SPEED,
            purpose: match note >> 62 {
                0 => Purpose::Connect,
                1 => Purpose::Offer,
                _ => Purpose::CallBack,
            },
        }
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
    /// Takes one socket as far as it goes. After an error, the attempt is still in the table.
    pub(super) fn step(&mut self, key: usize, now: Instant) -> Result<Option<Linked>> {
        if !self.acceptor.attempts[key].poll_connect().map_err(failure_to_connect)? {
            return Ok(None);
        }
        if self.acceptor.attempts[key].state.is_probe {
            self.end_attempt(key, None, now);
            return Ok(None);
        }
        let mut stage = self.acceptor.attempts.advance(key)?;
        let peer = self.acceptor.attempts[key].handshake.peer().cloned();
        let (Some(own), Some(peer)) = (self.own.clone(), peer) else { return Ok(None) };
        if !matches!(stage, Stage::Proven | Stage::Accepted | Stage::Declined) {
            return Ok(None);
        }
        let handshake = &self.acceptor.attempts[key].handshake;
        if stage == Stage::Proven
            && !handshake.is_calling()
            && !self.wants_caller(&peer, End::from_note(handshake.note()).purpose, now)
        {
            self.decline(key, now);
            return Ok(None);
        }
        let purpose = self.dialer.active(peer.id()).map(|dial| dial.target.purpose);
        // The protocol never hears of a caller that gets no lane, and so would never have its record forgotten.
        if purpose == Some(Purpose::Connect) {
            self.learn(&peer, now);
        }
        let (path, rail, speed) = self.describe(key, &peer)?;
        self.acceptor.attempts.update(key, |attempt| attempt.state.rail = Some(rail));
        let several_rails = match self.dialer.active(peer.id()) {
            Some(dial) => dial.target.several_rails,
            None => self.plan(&peer).has_several_rails(),
        };
        if stage == Stage::Proven {
            if handshake::leads(own.id(), peer.id()) {
                if self.lanes(peer.id()).iter().any(|lane| lane.0.conflicts(rail)) {
                    self.decline(key, now);
                    return Ok(None);
                }
                let is_rival = |other: &Attempt| {
                    other.handshake.stage() == Stage::AwaitingVerdict
                        && other.state.rail.is_some_and(|other| other.conflicts(rail))
                };
                if self.acceptor.attempts.with(peer.id()).any(is_rival) {
                    return Ok(None);
                }
            }
            let (silence, purpose) = (self.host.silence, purpose.unwrap_or(Purpose::Connect));
            let note = End { rail: rail.local, several_rails, silence, speed, purpose }.to_note();
            self.acceptor.attempts.update(key, |attempt| attempt.handshake.proceed(&own, note));
            stage = self.acceptor.attempts.advance(key)?;
        }
        if stage == Stage::Declined {
            self.offer_declined(peer.id());
            // The lane that the peer means is about to open here too, and then no second dial follows.
            return Err(Error::new(ErrorKind::Closed, "the peer uses another connection on one of these devices"));
        }
        if stage != Stage::Accepted {
            return Ok(None);
        }
        let Attempt { socket, handshake, .. } = self.end_attempt(key, None, now);
        let _ = socket.set_tcp_user_timeout(None);
        health::hasten_retransmission(&socket, self.host.silence);
        self.dialer.update(peer.id(), |dial| dial.target.purpose = Purpose::Connect);
        self.learn(&peer, now);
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

    fn decline(&mut self, key: usize, now: Instant) {
        let attempt = self.end_attempt(key, None, now);
        attempt.handshake.decline(attempt.socket.as_fd());
    }

    /// The path, the rail and the speed of a proven attempt. Its source address serves only for the report.
    fn describe(&self, key: usize, peer: &Address) -> Result<(String, Rail, u32)> {
        let attempt = &self.acceptor.attempts[key];
        if let Some(dial) = self.dialer.active(peer.id())
            && let Some(path) = dial.find(|&other| other == key)
        {
            let candidate = &dial.paths()[path].route.candidate;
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

/// Sets the options that a socket has during the handshake.
pub(super) fn set_options(socket: &Socket, host: &Host) -> Result<()> {
    // The handshake is too short to close a window, so here a user timeout can mean only a dead path.
    let options = socket
        .set_tcp_nodelay(true)
        .and(health::keep_alive(socket, host.silence))
        .and(health::limit_unacknowledged(socket, health::longest_gap(host.silence).max(host.connect_timeout)));
    options.map_err(|cause| Error::system("set a socket's options", cause))
}

/// Starts a connect attempt to `peer` from the candidate's local address, and from nowhere else.
pub(super) fn connect(
    candidate: &Candidate,
    peer: &Address,
    host: &Host,
    is_probe: bool,
    now: Instant,
) -> Result<Attempt> {
    let socket = listener::new_socket(candidate.remote).map_err(|cause| Error::system("open a socket", cause))?;
    let on: libc::c_int = 1;
    // SAFETY: the option is one int. It lets one port serve many peers; without it `bind` only takes a port early.
    unsafe {
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, (&raw const on).cast(), 4)
    };
    if is_probe {
        syn_probe::mark(&socket).map_err(|cause| Error::system("set a socket's options", cause))?;
    }
    socket.bind(&candidate.local.into()).map_err(|cause| Error::system("use the local address", cause))?;
    match socket.connect(&candidate.remote.into()) {
        // The address is bound, so it is the port that is not available.
        Err(cause) if cause.kind() == io::ErrorKind::AddrNotAvailable => {
            Err(Error::new(ErrorKind::Limit, "cannot connect: no port of net.ipv4.ip_local_port_range is free"))
        }
        Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(failure_to_connect(cause)),
        _ => {
            set_options(&socket, host)?;
            Ok(Attempt {
                socket,
                handshake: Handshake::call(peer)?,
                started: now,
                state: State { rail: None, is_probe },
            })
        }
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
