//! Clients and servers: exchanging addresses over a socket address, for peers that share only a key.
//!
//! The exchange is the transports' handshake, twice. The client dials an address whose secret derives from the key,
//! and so hands over its own address. The server then dials that address on the same socket, and so hands over its
//! own. The socket closes, and the endpoint connects as any other does.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use weftline_core::fork::Private;
use weftline_core::handshake::{Handshake, Stage};
use weftline_core::poller::Poller;
use weftline_core::{Acceptor, Address, Attempt, Error, ErrorKind, Result, Secret};

/// Which of an exchange's two handshakes is under way.
#[derive(PartialEq, Eq)]
enum Round {
    First,
    Second,
}

/// One side of an exchange of addresses.
type Exchange = Attempt<OwnedFd, Round>;

/// Takes an exchange as far as its socket allows. Returns the other side's address once both have each other's.
fn advance(exchange: &mut Exchange, own: &Address) -> Result<Option<Address>> {
    let Attempt { socket, handshake, state: round, .. } = exchange;
    loop {
        match (handshake.advance(socket.as_fd())?, handshake.peer()) {
            (Stage::Proven, _) => handshake.proceed(own, 0),
            (Stage::Accepted, _) if handshake.has_output() => return Ok(None),
            (Stage::Accepted, peer) if *round == Round::Second => return Ok(peer.cloned()),
            (Stage::Accepted, Some(peer)) => {
                *handshake = if handshake.is_calling() { Handshake::answer(own) } else { Handshake::call(peer)? };
                *round = Round::Second;
            }
            (Stage::Declined, _) => return Err(Error::new(ErrorKind::Closed, "the other end declined")),
            _ => return Ok(None),
        }
    }
}

/// The address that a client dials first, which anyone who has the key can derive.
fn address_of_key(key: &[u8]) -> Result<Address> {
    if key.is_empty() {
        return Err(Error::new(ErrorKind::Argument, "the shared key is empty"));
    }
    Ok(Address::new(Secret::from_key(key), &[]))
}

/// A client waits for a busy server without a limit, so the kernel must notice if the other end's host dies.
fn set_options(socket: &OwnedFd) -> Result<()> {
    let set = || {
        sockopt::set_tcp_nodelay(socket, true)?;
        sockopt::set_tcp_keepidle(socket, Duration::from_secs(10))?;
        sockopt::set_tcp_keepintvl(socket, Duration::from_secs(5))?;
        sockopt::set_tcp_keepcnt(socket, 4)?;
        sockopt::set_socket_keepalive(socket, true)
    };
    set().map_err(|cause| Error::system("set a socket's options", cause))
}

/// An unfinished call to a server, from [`Worker::start_call`](crate::Worker::start_call).
#[doc(alias("connect_request", "dial"))]
pub struct Call {
    address: SocketAddr,
    exchange: Exchange,
    connected: bool,
}

fn cannot_call(address: SocketAddr, kind: ErrorKind, why: impl std::fmt::Display) -> Error {
    Error::new(kind, format!("cannot call the server at {address}: {why}"))
}

impl Call {
    pub(crate) fn start(address: SocketAddr, key: &[u8]) -> Result<Self> {
        let handshake = Handshake::call(&address_of_key(key)?)?;
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = Private::open(|| rustix::net::socket_with(family, SocketType::STREAM, flags, None))
            .map_err(|cause| Error::system("open a socket", cause))?;
        set_options(&socket)?;
        match rustix::net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(cause) => return Err(cannot_call(address, ErrorKind::Unreachable, cause)),
        }
        let exchange = Exchange { socket, handshake, started: Instant::now(), state: Round::First };
        Ok(Self { address, exchange, connected: false })
    }

    /// Whether the server's host has taken the call, so that only the server's making progress is awaited.
    pub fn is_connected(&self) -> bool {
        self.connected
    }

    pub(crate) fn advance(&mut self, own: &Address) -> Result<Option<Address>> {
        let address = self.address;
        self.connected = self.connected
            || self.exchange.poll_connect().map_err(|cause| cannot_call(address, ErrorKind::Unreachable, cause))?;
        if !self.connected {
            return Ok(None);
        }
        advance(&mut self.exchange, own).map_err(|error| match error.kind() {
            ErrorKind::System | ErrorKind::Unavailable => cannot_call(address, ErrorKind::Unreachable, error),
            ErrorKind::Limit => cannot_call(address, ErrorKind::Refused, error),
            _ => cannot_call(address, ErrorKind::Unreachable, "it has another key, or is no weftline server"),
        })
    }

    pub(crate) fn timed_out(&self, timeout: Duration) -> Error {
        let kind = if self.connected { ErrorKind::TimedOut } else { ErrorKind::Unreachable };
        cannot_call(self.address, kind, format_args!("it did not answer within {timeout:?}"))
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Call({})", self.address)
    }
}

/// A worker's listener for clients.
pub struct Listener {
    acceptor: Acceptor<OwnedFd, Round>,
    /// What clients dial first.
    address_of_key: Address,
    poller: Arc<Poller>,
}

impl Listener {
    /// Returns the socket address that was bound, too.
    pub fn open(address: SocketAddr, key: &[u8]) -> Result<(Self, SocketAddr)> {
        let (address_of_key, poller) = (address_of_key(key)?, Arc::new(Poller::new()?));
        let mut bound = address;
        let listen = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, i32::MAX)?;
            bound = listener.local_addr()?;
            std::io::Result::Ok(OwnedFd::from(listener))
        };
        let socket =
            Private::open(listen).map_err(|cause| Error::system(format_args!("listen on {address}"), cause))?;
        Ok((Self { acceptor: Acceptor::new([socket], poller.clone())?, address_of_key, poller }, bound))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// For how long the worker may sleep.
    pub fn next_timeout(&self) -> Duration {
        self.acceptor.next_timeout()
    }

    /// Accepts clients, and gives each that has the key the address `own`.
    pub fn serve(&mut self, own: &Address, now: Instant) {
        let ready: Vec<u64> = self.poller.ready().collect();
        self.acceptor.poll(&ready, &self.address_of_key, now, |socket| set_options(socket).map(|()| Round::First));
        let exchanges = &mut self.acceptor.attempts;
        while let Some(key) = exchanges.next_due() {
            // Whether the exchange has succeeded or failed, the rest is the client's to do or to report.
            if !matches!(exchanges.update(key, |exchange| advance(exchange, own)), Ok(None)) {
                exchanges.remove(key);
            }
        }
    }
}
