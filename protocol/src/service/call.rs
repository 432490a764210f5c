//! One side of an exchange of addresses that the program takes forward itself.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use weftline_core::fork::Private;
use weftline_core::handshake::{Handshake, Stage};
use weftline_core::{Address, Error, ErrorKind, Result};

use super::{Exchange, Round, address_of_key, advance, set_options};
use crate::message::StreamId;

/// An unfinished exchange of addresses between a client and a listener. The client's side comes from
/// [`Worker::start_call`](crate::Worker::start_call), and the server's from [`Caller::accept`](crate::Caller::accept).
#[doc(alias("connect_request", "dial"))]
pub struct Call {
    address: SocketAddr,
    exchange: Exchange,
    connected: bool,
    is_answer: bool,
    lacks_key: bool,
    note: u64,
    /// The name that both ends have for the first handshake.
    token: u64,
}

impl Call {
    pub(crate) fn start(address: SocketAddr, key: &[u8]) -> Result<Self> {
        let handshake = Handshake::call(&address_of_key(key)?)?;
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = Private::open(|| rustix::net::socket_with(family, SocketType::STREAM, flags, None))
            .map_err(|cause| Error::system("open a socket", cause))?;
        set_options(&socket)?;
        let connecting = rustix::net::connect(&socket, &address);
        let exchange = Exchange { socket, handshake, started: Instant::now(), state: Round::First };
        let call = Self { address, exchange, connected: false, is_answer: false, lacks_key: false, note: 0, token: 0 };
        match connecting {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(call),
            Err(cause) => Err(call.unreachable(cause)),
        }
    }

    /// The server's side of an exchange with the client at `address`, which has proven that it has the key.
    pub(super) fn answer(address: SocketAddr, exchange: Exchange) -> Self {
        let token = exchange.handshake.token();
        Self { address, exchange, connected: true, is_answer: true, lacks_key: false, note: 0, token }
    }

    /// Gives the server a number, which it finds in [`Caller::note`](crate::Caller::note) before it accepts.
    #[doc(alias("client_id", "private_data"))]
    pub fn with_note(mut self, note: u64) -> Self {
        self.note = note;
        self
    }

    /// Whether the socket is connected, so that the client now waits only for the server to make progress.
    pub fn is_connected(&self) -> bool {
        self.connected
    }

    /// Whether the exchange has failed because the server's program rejected the client.
    pub fn was_rejected(&self) -> bool {
        self.exchange.handshake.stage() == Stage::Declined
    }

    /// Whether the exchange has failed with [`WrongKey`](ErrorKind::WrongKey).
    pub fn lacks_key(&self) -> bool {
        self.lacks_key
    }

    /// The two ends of the socket: first this side's, then the other's.
    pub fn socket_addresses(&self) -> (Option<SocketAddr>, SocketAddr) {
        (rustix::net::getsockname(&self.exchange.socket).ok().and_then(|local| local.try_into().ok()), self.address)
    }

    /// A random id that is the same on both sides, and that tells this exchange from others between the same two
    /// workers. A client has it once the exchange has finished, and a server has it from the start.
    pub fn stream_id(&self) -> StreamId {
        StreamId(self.token as u32)
    }

    pub(crate) fn advance(&mut self, own: &Address) -> Result<Option<Address>> {
        self.connected = self.connected || self.exchange.poll_connect().map_err(|cause| self.unreachable(cause))?;
        if !self.connected {
            return Ok(None);
        }
        self.advance_exchange(own).map_err(|error| match error.kind() {
            ErrorKind::System | ErrorKind::Unavailable => error.restate(ErrorKind::Unreachable, self.describe(&error)),
            ErrorKind::Limit | ErrorKind::Refused => error.restate(ErrorKind::Refused, self.describe(&error)),
            _ if self.is_answer || self.token != 0 => self.failure(ErrorKind::Unreachable, "it has hung up"),
            _ => {
                self.lacks_key = true;
                self.failure(ErrorKind::WrongKey, "it has another key, or is no weftline server")
            }
        })
    }

    fn advance_exchange(&mut self, own: &Address) -> Result<Option<Address>> {
        let Exchange { handshake, socket, .. } = &mut self.exchange;
        if self.token == 0 {
            if handshake.advance(socket.as_fd())? == Stage::AwaitingWelcome {
                return Ok(None);
            }
            self.token = handshake.token();
        }
        advance(&mut self.exchange, own, self.note)
    }

    fn describe(&self, why: impl std::fmt::Display) -> String {
        let what = if self.is_answer { "answer the client" } else { "call the server" };
        format!("cannot {what} at {}: {why}", self.address)
    }

    fn failure(&self, kind: ErrorKind, why: impl std::fmt::Display) -> Error {
        Error::new(kind, self.describe(why))
    }

    fn unreachable(&self, cause: impl Into<std::io::Error>) -> Error {
        let cause = cause.into();
        self.failure(ErrorKind::Unreachable, &cause).with_source(cause)
    }

    pub(crate) fn timed_out(&self, timeout: Duration) -> Error {
        let kind = if self.connected { ErrorKind::TimedOut } else { ErrorKind::Unreachable };
        self.failure(kind, format_args!("it did not answer within {timeout:?}"))
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Call({})", self.address)
    }
}
