//! Listening on a socket address, and calling one.

use std::net::SocketAddr;
use std::time::Duration;

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use crate::message::PeerId;
use crate::service::{Call, Listener};

impl Worker {
    /// Lets clients that know `key` find this worker at `address`, and returns the address that was bound.
    /// Each shows as a [`PeerEvent::Arrived`](crate::PeerEvent::Arrived) once it has connected.
    ///
    /// Someone who records a call can try guesses of the key at leisure, so make it long and random. A worker
    /// has one such listener, which must be opened before [`descriptor`](Self::descriptor) or
    /// [`into_shared`](Self::into_shared) is called.
    pub fn listen(&mut self, address: SocketAddr, key: &[u8]) -> Result<SocketAddr> {
        if self.listener.is_some() || self.has_wait_sets {
            let message = "a worker listens once, and before it is shared or its descriptor is taken";
            return Err(Error::new(ErrorKind::Argument, message));
        }
        Ok(self.listener.insert(Listener::bind(address, key)?).socket_address())
    }

    /// Calls a worker that [listens](Self::listen) at `address`, learns its address, and connects to it over
    /// the best transport. It blocks, and gives up if the server has not answered within `timeout`.
    #[doc(alias("connect", "dial"))]
    pub fn call(&mut self, address: SocketAddr, key: &[u8], timeout: Duration) -> Result<PeerId> {
        let (mut call, mut outcome) = (self.start_call(address, key)?, Ok(None));
        self.wait_for_kernel(timeout, |worker| {
            outcome = worker.advance_call(&mut call);
            !matches!(outcome, Ok(None))
        });
        let peer = outcome?.ok_or_else(|| call.timed_out(timeout))?;
        self.endpoint(peer)?.connect()?;
        Ok(peer)
    }

    /// Starts a [`call`](Self::call) without blocking. Dropping the result gives it up.
    #[doc(alias = "start_connect")]
    pub fn start_call(&mut self, address: SocketAddr, key: &[u8]) -> Result<Call> {
        Call::start(address, key)
    }

    /// Takes a call as far as it goes now. Once that gives the other side's id or an error, the call is over.
    #[doc(alias = "poll_connect")]
    pub fn advance_call(&mut self, call: &mut Call) -> Result<Option<PeerId>> {
        Ok(call.advance(self.address())?.map(|server| self.add_peer(&server)))
    }
}
