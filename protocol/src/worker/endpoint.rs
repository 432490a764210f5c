//! The view of one peer's connection: opening it, closing it, and the account of its paths.

use std::time::Duration;

use weftline_core::{Address, Error, Result};

use super::Worker;
use super::deadline::timed_out;
use super::steps::{Closing, Connecting};
use super::wait::NAP;
use crate::engine::EndpointReport;
use crate::index::PeerIx;
use crate::peers::{Counters, Peer};
use crate::requests::{Posted, Poster};

/// A worker's connection with one peer, borrowed from [`Worker::endpoint`]. To store a peer or to send to it, use its
/// [`PeerId`](crate::PeerId).
///
/// The connection opens by itself at the first send, at the first receive that names the peer, or when the peer dials.
/// Until then it needs no descriptor.
#[doc(alias("ucp_ep", "connection"))]
pub struct Endpoint<'a> {
    pub(super) worker: &'a mut Worker,
    pub(super) index: PeerIx,
}

/// The state of a connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum EndpointState {
    /// Nothing has used it.
    Idle,
    /// Paths are being tried, or the peer has not answered yet. Operations wait.
    Connecting,
    /// Messages can flow.
    Open,
    /// It was closed or it failed. Operations fail with this error until either side connects again.
    Ended(Error),
}

impl Endpoint<'_> {
    fn peer(&self) -> &Peer {
        &self.worker.engine.peers()[self.index]
    }

    /// The peer's address.
    pub fn address(&self) -> &Address {
        self.peer().address()
    }

    /// Attaches a number of the caller's choice to the peer, such as its rank. Errors then name the peer by that
    /// number.
    pub fn set_context(&mut self, context: u64) {
        self.worker.engine.set_context(self.index, context);
    }

    /// The number that [`set_context`](Self::set_context) attached.
    pub fn context(&self) -> Option<u64> {
        self.peer().context()
    }

    /// The state of the connection.
    pub fn state(&self) -> EndpointState {
        let lifecycle = &self.peer().connection.lifecycle;
        match lifecycle.error() {
            Some(error) => EndpointState::Ended(error.clone()),
            None if lifecycle.is_idle() => EndpointState::Idle,
            None if lifecycle.is_open() => EndpointState::Open,
            None => EndpointState::Connecting,
        }
    }

    /// Starts to connect, or to connect again after a close or a failure, without waiting.
    pub fn start_connect(&mut self) {
        self.worker.engine.connect(self.index);
    }

    /// Connects, and blocks until the peer has answered or every path has failed. The peer must make progress to
    /// answer.
    pub fn connect(&mut self) -> Result<()> {
        let peer = self.peer().id();
        let connecting = Connecting::start(self.worker, peer)?;
        let outcome = self.worker.run_steps(Duration::MAX, |worker| connecting.advance(worker));
        outcome.unwrap_or_else(|| Err(timed_out(format_args!("{} to answer", self.peer()))))
    }

    /// Closes the connection in good order. It waits until the sends to this peer and the matched receives from it have
    /// finished, and until all that was sent has arrived. Receives that name the peer and have not matched then fail.
    ///
    /// After `WEFTLINE_LINGER`, or at the [deadline](Worker::with_timeout), it closes the connection anyway and fails
    /// with `TimedOut`.
    pub fn close(&mut self) -> Result<()> {
        let mut closing = Closing::start(self.worker, self.peer().id());
        loop {
            // The steps have a limit of their own, and end at the deadline too.
            if let Some(outcome) = self.worker.run_steps(NAP, |worker| closing.advance(worker)) {
                return outcome;
            }
        }
    }

    /// Starts to close the connection, without waiting. Unfinished operations fail. Sends that had finished arrive as
    /// the worker goes on making progress. If they cannot, a [`Failed`](crate::PeerEvent::Failed) event follows.
    pub fn start_close(&mut self) {
        self.worker.engine.close(self.index);
    }

    /// Frees all that the worker holds for this peer, as a server should once a client has closed or failed.
    ///
    /// It [aborts](Self::abort) a connection that is still open, fails every operation that names the peer, and drops
    /// its events and unreceived messages, claimed ones too. The id is then invalid; the same address gives a new one.
    pub fn forget(self) {
        let id = self.peer().id();
        self.worker.streams.discard_all_of(&mut self.worker.engine, id);
        self.worker.engine.forget(self.index);
    }

    /// Drops the connection at once. Unfinished operations fail, sends that had finished may be lost, and
    /// the peer sees a failure.
    pub fn abort(&mut self) {
        self.worker.engine.abort(self.index);
    }

    /// As [`Worker::flush`], for this peer alone.
    pub fn flush(&mut self) -> Result<()> {
        self.worker.flush_peer(self.index)
    }

    /// As [`Worker::post_flush`], for this peer alone.
    #[doc(alias = "ucp_ep_flush_nbx")]
    pub fn post_flush(&mut self, context: u64) -> Result<Posted<()>> {
        let to = self.peer().id();
        self.worker.engine.flush(Some(to), Poster::queue(context)).map(Posted::without_value)
    }

    /// Whether any message of this peer's has arrived and has not been received, claimed ones included.
    pub fn has_unreceived_messages(&self) -> bool {
        self.peer().connection.rx.holds_messages()
    }

    /// As [`Worker::fence`], for the operations to this peer.
    pub fn fence(&mut self) {
        self.worker.fence_peer(self.index);
    }

    /// Counts of the messages, bytes and other work of this connection.
    pub fn counters(&self) -> Counters {
        let unfinished = self.worker.engine.requests().of(self.index).outgoing() as u64;
        Counters { unfinished, ..self.peer().counters() }
    }

    /// Says which paths are in use, and why each other one is not.
    pub fn report(&self) -> EndpointReport {
        self.worker.engine.report(self.index)
    }
}

impl std::fmt::Debug for Endpoint<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Endpoint")
            .field("context", &self.context())
            .field("state", &self.state())
            .finish_non_exhaustive()
    }
}
