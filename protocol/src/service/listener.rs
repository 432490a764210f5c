//! A server's socket, and the clients that have shown its key there.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use weftline_core::fork::Private;
use weftline_core::handshake::Stage;
use weftline_core::poller::Poller;
use weftline_core::{Acceptor, Address, Error, ErrorKind, Result};

use super::{Call, Exchange, Round, address_of_key, advance, set_options};

/// Listens on a socket address, and lets the program decide whether to accept each client, and with which worker.
/// [`Worker::listen`](crate::Worker::listen) is simpler, and accepts every client that has the listener key.
///
/// Its descriptor becomes readable when [`callers`](Self::callers) has something to do.
///
/// ```
/// # use weftline::Listener;
/// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
/// # let (mut server, mut client) = (context.worker()?, context.worker()?);
/// let mut listener = Listener::bind("127.0.0.1:0".parse()?, b"a long random key")?;
/// let mut call = client.start_call(listener.socket_address(), b"a long random key")?.with_note(7);
/// let mut answers = Vec::new();
/// while client.advance_call(&mut call)?.is_none() {
///     for caller in listener.callers() {
///         if caller.note() == 7 { answers.push(caller.accept()) } else { caller.reject() }
///     }
///     answers.retain_mut(|answer| matches!(server.advance_call(answer), Ok(None)));
/// }
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[doc(alias("ucp_listener", "passive endpoint"))]
pub struct Listener {
    acceptor: Acceptor<OwnedFd, Round>,
    /// What clients dial first.
    address_of_key: Address,
    bound: SocketAddr,
    poller: Arc<Poller>,
}

/// A client that has proven that it knows a [`Listener`]'s key, and waits to be accepted or rejected. Dropping it hangs
/// up.
#[doc(alias = "ucp_conn_request")]
pub struct Caller {
    exchange: Exchange,
    from: SocketAddr,
    worker: Address,
}

impl Listener {
    /// Listens at `address` for clients that know the listener key. [`Worker::listen`](crate::Worker::listen) says how
    /// to choose one.
    pub fn bind(address: SocketAddr, key: &[u8]) -> Result<Self> {
        let (address_of_key, poller) = (address_of_key(key)?, Arc::new(Poller::new()?));
        let mut bound = address;
        let listen = || {
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, i32::MAX)?;
            bound = listener.local_addr()?;
            std::io::Result::Ok(OwnedFd::from(listener))
        };
        let socket = Private::open(listen).map_err(|cause| {
            let is_taken = cause.kind() == std::io::ErrorKind::AddrInUse;
            let error = Error::system(format_args!("listen on {address}"), cause);
            if is_taken { error.restate(ErrorKind::AddressInUse, error.to_string()) } else { error }
        })?;
        Ok(Self { acceptor: Acceptor::new([socket], poller.clone())?, address_of_key, bound, poller })
    }

    /// The address that was bound, with its port.
    pub fn socket_address(&self) -> SocketAddr {
        self.bound
    }

    /// The longest that the program may sleep on the descriptor before it calls [`callers`](Self::callers) again.
    pub fn next_timeout(&self) -> Duration {
        self.acceptor.next_timeout()
    }

    fn poll(&mut self, now: Instant) {
        let ready: Vec<u64> = self.poller.ready().collect();
        self.acceptor.poll(&ready, &self.address_of_key, now, |socket| set_options(socket).map(|()| Round::First));
    }

    /// Advances every client's handshake without blocking, and returns the clients that have now proven the key.
    pub fn callers(&mut self) -> Vec<Caller> {
        self.poll(Instant::now());
        let (exchanges, mut callers) = (&mut self.acceptor.attempts, Vec::new());
        while let Some(key) = exchanges.next_due() {
            match exchanges.advance(key) {
                Ok(Stage::Proven) => callers.extend(Caller::new(exchanges.remove(key))),
                Ok(_) => {}
                // It is the client's to report.
                Err(_) => drop(exchanges.remove(key)),
            }
        }
        callers
    }

    /// Gives each client that has the key the address `own`.
    pub(crate) fn serve(&mut self, own: &Address, now: Instant) {
        self.poll(now);
        let exchanges = &mut self.acceptor.attempts;
        while let Some(key) = exchanges.next_due() {
            // Whether the exchange has succeeded or failed, the rest is the client's to do or to report.
            if !matches!(exchanges.update(key, |exchange| advance(exchange, own, 0)), Ok(None)) {
                exchanges.remove(key);
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Caller {
    /// `None` for a client that has gone already.
    fn new(exchange: Exchange) -> Option<Self> {
        let from = rustix::net::getpeername(&exchange.socket).ok()??.try_into().ok()?;
        let worker = exchange.handshake.peer()?.clone();
        Some(Self { exchange, from, worker })
    }

    /// The client's socket address.
    pub fn socket_address(&self) -> SocketAddr {
        self.from
    }

    /// The address of the client's worker.
    pub fn address(&self) -> &Address {
        &self.worker
    }

    /// What the client gave to [`Call::with_note`], or 0.
    pub fn note(&self) -> u64 {
        self.exchange.handshake.note()
    }

    /// Accepts the client. Pass the result to [`advance_call`](crate::Worker::advance_call) of the worker that is to
    /// serve it, until the exchange of addresses has finished.
    #[must_use = "the client waits until the answer has been advanced to its end"]
    pub fn accept(self) -> Call {
        Call::answer(self.from, self.exchange)
    }

    /// Rejects the client, which gets the error [`Refused`](weftline_core::ErrorKind::Refused).
    pub fn reject(self) {
        self.exchange.handshake.decline(self.exchange.socket.as_fd());
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Listener({})", self.bound)
    }
}

impl std::fmt::Debug for Caller {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Caller({})", self.from)
    }
}
