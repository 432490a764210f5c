//! Listening on a socket address, and connecting to a listener.

use std::net::SocketAddr;
use std::time::Duration;

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use super::deadline::timed_out;
use super::steps::{Calling, IfDown};
use super::wait::NAP;
use crate::message::PeerId;
use crate::service::{Call, Listener};

impl Worker {
    /// Listens at `address`, accepts every client that knows the listener key, and returns the address that was bound.
    /// Each client shows as a [`PeerEvent::Arrived`](crate::PeerEvent::Arrived) once it has connected.
    ///
    /// An eavesdropper can test guesses of the key offline, so make it long and random. A worker has one such listener,
    /// which must be opened before [`descriptor`](Self::descriptor) or [`into_shared`](Self::into_shared) is called.
    /// To decide about each client, use a [`Listener`].
    pub fn listen(&mut self, address: SocketAddr, key: &[u8]) -> Result<SocketAddr> {
        if self.listener.is_some() || self.has_wait_sets {
            let message = "a worker listens once, and before it is shared or its descriptor is taken";
            return Err(Error::new(ErrorKind::Argument, message));
        }
        Ok(self.listener.insert(Listener::bind(address, key)?).socket_address())
    }

    /// Connects to the server that [listens](Self::listen) at `address`. It blocks until the two workers have exchanged
    /// their addresses and have connected over the best transport. `timeout` limits the exchange.
    ///
    /// | error | cause |
    /// |---|---|
    /// | [`Unreachable`](ErrorKind::Unreachable) | Nothing listens there, or no path leads there. [`Error::raw_os_error`] has the errno, if there is one. |
    /// | [`WrongKey`](ErrorKind::WrongKey) | The server has another listener key, or is not a weftline server. |
    /// | [`Refused`](ErrorKind::Refused) | The server's program rejected this client, or has reached a limit. |
    /// | [`TimedOut`](ErrorKind::TimedOut) | The server listens, but made no progress within `timeout`. |
    #[doc(alias("connect", "dial"))]
    pub fn call(&mut self, address: SocketAddr, key: &[u8], timeout: Duration) -> Result<PeerId> {
        self.reach(address, Calling::new(address, key, timeout, IfDown::Fail))
    }

    /// As [`call`](Self::call), for a server that may not have started yet. While the server is
    /// [`Unreachable`](ErrorKind::Unreachable), it tries again several times a second until `timeout` has passed. Any
    /// other error ends it at once.
    #[doc(alias("retry", "wait_for_server"))]
    pub fn call_when_up(&mut self, address: SocketAddr, key: &[u8], timeout: Duration) -> Result<PeerId> {
        self.reach(address, Calling::new(address, key, timeout, IfDown::Retry))
    }

    fn reach(&mut self, address: SocketAddr, mut calling: Calling) -> Result<PeerId> {
        let outcome = self.run_steps(NAP, |worker| calling.advance(worker));
        outcome.unwrap_or_else(|| Err(timed_out(format_args!("the server at {address}"))))
    }

    /// Starts the exchange of addresses of a [`call`](Self::call) without blocking. Pass the result to
    /// [`advance_call`](Self::advance_call) until it has finished. Dropping it hangs up.
    #[doc(alias = "start_connect")]
    pub fn start_call(&mut self, address: SocketAddr, key: &[u8]) -> Result<Call> {
        Call::start(address, key)
    }

    /// Advances an exchange of addresses without blocking. Returns the other side's id once the exchange has finished.
    /// After that, or after an error, the `Call` is of no further use.
    #[doc(alias = "poll_connect")]
    pub fn advance_call(&mut self, call: &mut Call) -> Result<Option<PeerId>> {
        Ok(call.advance(self.address())?.map(|server| self.add_peer(&server)))
    }
}
