//! A listener whose clients a task can await.

use std::collections::VecDeque;
use std::net::SocketAddr;

use weftline_core::Result;

use super::Readable;
use crate::service::{Caller, Listener};

/// A [`Listener`] on tokio. It needs the feature `tokio`.
///
/// Await each client with [`next_caller`](Self::next_caller), and then pass it to
/// [`SharedWorker::accept`](crate::SharedWorker::accept) or [`reject`](Caller::reject) it. `examples/service.rs` is a
/// whole server.
#[derive(Debug)]
pub struct AsyncListener {
    listener: Listener,
    readable: Readable,
    callers: VecDeque<Caller>,
}

impl AsyncListener {
    /// As [`Listener::bind`]. It fails outside a tokio runtime.
    pub fn bind(address: SocketAddr, key: &[u8]) -> Result<Self> {
        let listener = Listener::bind(address, key)?;
        Ok(Self { readable: Readable::new(&listener)?, listener, callers: VecDeque::new() })
    }

    /// The address that was bound, with its port.
    pub fn socket_address(&self) -> SocketAddr {
        self.listener.socket_address()
    }

    /// Waits for the next client that has proven that it knows the listener key. Clients are answered only while this
    /// is being awaited. Dropping the future loses none.
    #[doc(alias = "accept")]
    pub async fn next_caller(&mut self) -> Caller {
        loop {
            if self.callers.is_empty() {
                self.callers.extend(self.listener.callers());
            }
            if let Some(caller) = self.callers.pop_front() {
                return caller;
            }
            self.readable.wait(self.listener.next_timeout()).await;
        }
    }
}
