//! Clients and servers: trading addresses over a socket address, for peers that share only a key.
//!
//! It is the transports' handshake, twice. The client calls a make-believe worker whose secret derives from
//! the key, and so hands over its address. The server then calls that address on the same socket, and so hands
//! over its own. The socket closes, and the endpoint connects as any other does.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use slab::Slab;
use weftline_core::fork::Private;
use weftline_core::handshake::{self, Handshake, MAX_UNPROVEN, Stage};
use weftline_core::poller::Poller;
use weftline_core::{Address, Error, ErrorKind, Result, Secret};

const LISTENER: u64 = u64::MAX;

/// One side of a trade.
struct Trade {
    socket: Private<TcpStream>,
    handshake: Handshake,
    second: bool,
    started: Instant,
}

impl Trade {
    fn new(socket: Private<TcpStream>, handshake: Handshake) -> Result<Self> {
        socket.set_nodelay(true).map_err(|cause| Error::system("set a socket's options", cause))?;
        Ok(Self { socket, handshake, second: false, started: Instant::now() })
    }

    /// Goes as far as the socket allows. Returns the other side's address once both have each other's.
    fn advance(&mut self, own: &Address) -> Result<Option<Address>> {
        loop {
            match (self.handshake.advance(self.socket.as_fd())?, self.handshake.peer()) {
                (Stage::Proven, _) => self.handshake.proceed(own, 0),
                (Stage::Accepted, _) if self.handshake.has_output() => return Ok(None),
                (Stage::Accepted, peer) if self.second => return Ok(peer.cloned()),
                (Stage::Accepted, Some(peer)) => {
                    self.handshake =
                        if self.handshake.is_calling() { Handshake::answer(own) } else { Handshake::call(peer)? };
                    self.second = true;
                }
                (Stage::Declined, _) => return Err(Error::new(ErrorKind::Closed, "the other end declined")),
                _ => return Ok(None),
            }
        }
    }
}

/// An unfinished call to a server, from [`Worker::start_call`](crate::Worker::start_call).
pub struct Call {
    address: SocketAddr,
    trade: Trade,
    connected: bool,
}

fn cannot_call(address: SocketAddr, kind: ErrorKind, why: impl std::fmt::Display) -> Error {
    Error::new(kind, format!("cannot call the server at {address}: {why}"))
}

/// A caller waits for a busy server without a limit, so the kernel must notice if the server's host dies.
fn keep_alive(socket: &TcpStream) -> rustix::io::Result<()> {
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(10))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(5))?;
    sockopt::set_tcp_keepcnt(socket, 4)?;
    sockopt::set_socket_keepalive(socket, true)
}

impl Call {
    pub(crate) fn start(address: SocketAddr, key: &[u8]) -> Result<Self> {
        let handshake = Handshake::call(&make_believe(key)?)?;
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket =
            Private::open(|| rustix::net::socket_with(family, SocketType::STREAM, flags, None).map(TcpStream::from))
                .map_err(|cause| Error::system("open a socket", cause))?;
        keep_alive(&socket).map_err(|cause| Error::system("set a socket's options", cause))?;
        match rustix::net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(cause) => return Err(cannot_call(address, ErrorKind::Unreachable, cause)),
        }
        Ok(Self { address, trade: Trade::new(socket, handshake)?, connected: false })
    }

    /// Whether the server's host has taken the call, so that only the server's making progress is awaited.
    pub fn is_connected(&self) -> bool {
        self.connected
    }

    pub(crate) fn advance(&mut self, own: &Address) -> Result<Option<Address>> {
        if !self.connected {
            if let Some(cause) = self.trade.socket.take_error().unwrap_or_else(Some) {
                return Err(cannot_call(self.address, ErrorKind::Unreachable, cause));
            }
            if self.trade.socket.peer_addr().is_err() {
                return Ok(None);
            }
            self.connected = true;
        }
        self.trade.advance(own).map_err(|error| match error.kind() {
            ErrorKind::System => cannot_call(self.address, ErrorKind::Unreachable, error),
            ErrorKind::Limit => cannot_call(self.address, ErrorKind::Refused, error),
            _ => cannot_call(self.address, ErrorKind::Unreachable, "it has another key, or is no weftline server"),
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

fn make_believe(key: &[u8]) -> Result<Address> {
    if key.is_empty() {
        return Err(Error::new(ErrorKind::Argument, "the shared key is empty"));
    }
    Ok(Address::new(Secret::from_key(key), &[]))
}

/// A worker's listener for clients.
pub struct Reception {
    listener: Private<TcpListener>,
    believed: Address,
    trades: Slab<Trade>,
    poller: Poller,
    /// Set while the listener is not watched, because accepting failed.
    deaf: bool,
}

impl Reception {
    pub fn open(address: SocketAddr, key: &[u8]) -> Result<(Self, SocketAddr)> {
        let listen = || {
            let listener = Private::open(|| TcpListener::bind(address))?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, i32::MAX)?;
            listener.local_addr().map(|bound| (listener, bound))
        };
        let (believed, poller) = (make_believe(key)?, Poller::new()?);
        let (listener, bound) = listen().map_err(|cause| Error::system(format_args!("listen on {address}"), cause))?;
        poller.add(&listener, LISTENER, false)?;
        Ok((Self { listener, believed, trades: Slab::new(), poller, deaf: false }, bound))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// For how long the worker may sleep.
    pub fn patience(&self) -> Duration {
        let waits = self.deaf || self.trades.iter().any(|(_, trade)| trade.handshake.has_output());
        if waits { Duration::from_millis(10) } else { Duration::MAX }
    }

    pub fn serve(&mut self, own: &Address, now: Instant) {
        let mut due: Vec<u64> = self.poller.ready().collect();
        if self.deaf || due.contains(&LISTENER) {
            self.accept(now);
        }
        due.extend(self.trades.iter().filter(|(_, trade)| trade.handshake.has_output()).map(|(key, _)| key as u64));
        for key in due.into_iter().map(|key| key as usize) {
            // Whether it has succeeded or failed, the rest is the client's to do or to report.
            if self.trades.get_mut(key).is_some_and(|trade| !matches!(trade.advance(own), Ok(None))) {
                self.poller.remove(&self.trades.remove(key).socket);
            }
        }
    }

    fn accept(&mut self, now: Instant) {
        let mut scarce = false;
        for _ in 0..MAX_UNPROVEN / 4 {
            let Ok(socket) =
                handshake::accept(self.listener.as_fd()).inspect_err(|cause| scarce = handshake::is_scarcity(cause))
            else {
                break;
            };
            if let Ok(trade) = Trade::new(socket, Handshake::answer(&self.believed))
                && self.poller.add(&trade.socket, self.trades.vacant_key() as u64, false).is_ok()
            {
                self.trades.insert(trade);
            }
        }
        self.deaf = self.poller.pause([(LISTENER, self.listener.as_fd())], self.deaf, scarce);
        let waiting = self.trades.iter().map(|(key, trade)| (trade.started, key));
        for key in handshake::excess(waiting, scarce, now) {
            self.poller.remove(&self.trades.remove(key).socket);
        }
    }
}
