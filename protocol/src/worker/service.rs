//! Listening on a socket address, and calling one.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind, Result};

use super::Worker;
use crate::PeerId;
use crate::reception::{Reception, Trade};

impl Worker {
    /// Lets clients that know `key` find this worker at `address`, and returns the address that was bound.
    /// Each shows as a [`PeerEvent::Arrived`](crate::PeerEvent::Arrived) once it has connected.
    ///
    /// Someone who records a call can try guesses of the key at leisure, so make it long and random. A worker
    /// has one such listener, which must be opened before [`descriptor`](Self::descriptor) or
    /// [`into_shared`](Self::into_shared) is called.
    pub fn listen(&mut self, address: SocketAddr, key: &[u8]) -> Result<SocketAddr> {
        if self.reception.is_some() || self.has_beds {
            let message = "a worker listens once, and before it is shared or its descriptor is taken";
            return Err(Error::new(ErrorKind::Argument, message));
        }
        let (reception, bound) = Reception::open(address, key)?;
        self.reception = Some(reception);
        Ok(bound)
    }

    /// Calls a worker that [listens](Self::listen) at `address`, learns its address, and connects to it over
    /// the best transport. It blocks, and gives up if the server has not answered within `timeout`.
    pub fn call(&mut self, address: SocketAddr, key: &[u8], timeout: Duration) -> Result<PeerId> {
        let fail =
            |kind, why: &dyn std::fmt::Display| Error::new(kind, format!("cannot call the server at {address}: {why}"));
        let start = Instant::now();
        let socket =
            TcpStream::connect_timeout(&address, timeout).map_err(|cause| fail(ErrorKind::Unreachable, &cause))?;
        let (mut trade, mut outcome) = (Trade::call(socket, key)?, Ok(None));
        self.wait_for_kernel(timeout.saturating_sub(start.elapsed()), |worker| {
            outcome = trade.advance(worker.address());
            !matches!(outcome, Ok(None))
        });
        let server = match outcome {
            Ok(Some(server)) => server,
            Ok(None) => return Err(fail(ErrorKind::TimedOut, &format_args!("it did not answer within {timeout:?}"))),
            Err(error) if error.kind() == ErrorKind::System => return Err(fail(ErrorKind::Unreachable, &error)),
            Err(_) => return Err(fail(ErrorKind::Unreachable, &"it has another key, or is no weftline server")),
        };
        let peer = self.add_peer(&server);
        self.endpoint(peer)?.connect()?;
        Ok(peer)
    }
}
