//! Clients and servers: exchanging addresses over a socket address, for peers that share only a key.
//!
//! The exchange is the transports' handshake, twice. The client dials an address whose secret derives from the key,
//! and so hands over its own address. The server then dials that address on the same socket, and so hands over its
//! own. The socket closes, and the endpoint connects as any other does. The server's verdict on the first handshake
//! accepts the client or rejects it.

mod call;
mod listener;

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

pub use call::Call;
pub use listener::{Caller, Listener};
use rustix::net::sockopt;
use weftline_core::handshake::{Handshake, Stage};
use weftline_core::{Address, Attempt, Error, ErrorKind, Result, Secret};

/// Which of an exchange's two handshakes is under way.
#[derive(PartialEq, Eq)]
enum Round {
    First,
    Second,
}

/// One side of an exchange of addresses.
type Exchange = Attempt<OwnedFd, Round>;

/// Takes an exchange as far as its socket allows. Returns the other side's address once both have each other's.
/// A client gives its server the `note`.
fn advance(exchange: &mut Exchange, own: &Address, note: u64) -> Result<Option<Address>> {
    let Attempt { socket, handshake, state: round, .. } = exchange;
    loop {
        match (handshake.advance(socket.as_fd())?, handshake.peer()) {
            (Stage::Proven, _) => handshake.proceed(own, note),
            (Stage::Accepted, _) if handshake.has_output() => return Ok(None),
            (Stage::Accepted, peer) if *round == Round::Second => return Ok(peer.cloned()),
            (Stage::Accepted, Some(peer)) => {
                *handshake = if handshake.is_calling() { Handshake::answer(own) } else { Handshake::call(peer)? };
                *round = Round::Second;
            }
            (Stage::Declined, _) => return Err(Error::new(ErrorKind::Refused, "it has rejected this client")),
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
