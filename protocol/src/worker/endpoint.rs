//! The view of one peer's connection: opening it, closing it, and the account of its paths.

use std::time::{Duration, Instant};

use weftline_core::report::PathReport;
use weftline_core::{Address, Error, ErrorKind, Result};

use super::Worker;
use crate::engine::Phase;

/// A worker's connection with one peer, from [`Worker::endpoint`].
///
/// It opens by itself at the first send, the first receive that names the peer, or the peer's own call.
/// Until then it costs under 1 KiB and no descriptor.
pub struct Endpoint<'a> {
    pub(super) worker: &'a mut Worker,
    pub(super) index: u32,
}

/// How far a connection is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum EndpointState {
    /// Nothing has used it.
    Idle,
    /// Paths are being tried, or the peer has not answered yet. Operations wait.
    Connecting,
    /// It has at least one lane.
    Open,
    /// It was closed or it failed. Operations fail with this error until either side connects again.
    Ended(Error),
}

/// The paths that an endpoint uses, and those that it does not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EndpointReport {
    /// The paths in use.
    pub lanes: Vec<LaneReport>,
    /// Every other path that was considered, with the reason.
    pub unused: Vec<PathReport>,
}

/// What an endpoint has done since its peer was added. [`LaneReport`] has the frames and bytes of each lane.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Counters {
    /// Sends whose envelope went ahead of their bytes, for their size or for want of credit.
    pub rendezvous_sends: u64,
    /// Messages that arrived before their receive.
    pub unexpected_messages: u64,
    /// Times that it ran out of credit and asked for more.
    pub credit_asks: u64,
    /// One-sided operations that were loads and stores.
    pub mapped_accesses: u64,
    /// One-sided operations that a device carried out.
    pub native_accesses: u64,
    /// One-sided operations that the target served.
    pub emulated_accesses: u64,
    /// Sends and one-sided operations that are unfinished now.
    pub unfinished: u64,
}

/// A path in use. Its counters include the protocol's own frames and heads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaneReport {
    /// The transport's name.
    pub transport: &'static str,
    /// The device and the two ends.
    pub path: String,
    /// Whether small messages go this way.
    pub primary: bool,
    /// The device's nominal speed in bytes a second, where it has one.
    pub link_bandwidth: Option<u64>,
    /// The bytes a second that it lately delivered. It is measured only where messages are striped.
    pub measured_bandwidth: Option<u64>,
    /// Frames sent.
    pub frames_sent: u64,
    /// Bytes sent in frames, or written by its device.
    pub bytes_sent: u64,
    /// Frames received.
    pub frames_received: u64,
    /// Bytes received in frames, or read by its device.
    pub bytes_received: u64,
}

impl Endpoint<'_> {
    /// The peer's address.
    pub fn address(&self) -> &Address {
        &self.worker.engine.peers[self.index as usize].address
    }

    /// Attaches a number of the caller's, such as a rank. Errors name the peer by it.
    pub fn set_context(&mut self, context: u64) {
        self.worker.engine.peers[self.index as usize].context = Some(context);
    }

    /// What [`set_context`](Self::set_context) attached.
    pub fn context(&self) -> Option<u64> {
        self.worker.engine.peers[self.index as usize].context
    }

    /// How far the connection is.
    pub fn state(&self) -> EndpointState {
        let peer = &self.worker.engine.peers[self.index as usize];
        match (&peer.error, peer.phase) {
            (Some(error), _) => EndpointState::Ended(error.clone()),
            (None, Phase::Idle) => EndpointState::Idle,
            (None, Phase::Open) => EndpointState::Open,
            (None, _) => EndpointState::Connecting,
        }
    }

    /// Starts to connect, or to connect again after a close or a failure, without waiting.
    pub fn start_connect(&mut self) {
        self.worker.engine.connect(self.index);
        self.worker.pump();
    }

    /// Connects, and blocks until the peer has answered, which takes its making progress, or no path is left.
    pub fn connect(&mut self) -> Result<()> {
        let index = self.index as usize;
        self.start_connect();
        // A peer may answer, send and leave within one poll.
        let before = self.worker.engine.peers[index].openings;
        self.worker.wait_until(None, Duration::MAX, |worker, _| {
            let peer = &worker.engine.peers[index];
            peer.phase == Phase::Open || peer.error.is_some()
        });
        let peer = &self.worker.engine.peers[index];
        peer.error.clone().filter(|_| peer.openings == before).map_or(Ok(()), Err)
    }

    /// Closes the connection in good order: waits for the sends to this peer and the matched receives from
    /// it to finish, and for what was sent to arrive. Receives that name the peer and have not matched fail.
    ///
    /// After `WEFTLINE_LINGER` it gives up on the rest, and returns `TimedOut`.
    pub fn close(&mut self) -> Result<()> {
        let (index, linger, start) = (self.index, self.worker.engine.context.0.linger, Instant::now());
        let finished = self.worker.wait_until(Some(linger), Duration::MAX, |worker, _| {
            let peer = &worker.engine.peers[index as usize];
            peer.sending + peer.receiving == 0
        });
        self.start_close();
        let left = linger.saturating_sub(start.elapsed());
        let arrived = self.worker.wait_for_kernel(left, |worker| worker.engine.is_settled(&mut worker.ports, index));
        let peer = &mut self.worker.engine.peers[index as usize];
        peer.connection.delivered = arrived && peer.is_live();
        match &peer.error {
            Some(error) if error.kind() != ErrorKind::Closed => Err(error.clone()),
            _ if finished && arrived => Ok(()),
            _ => {
                let message = format!(
                    "closed the endpoint to {peer} with operations unfinished after {linger:?} (WEFTLINE_LINGER)"
                );
                Err(Error::new(ErrorKind::TimedOut, message))
            }
        }
    }

    /// Starts to close without waiting. Unfinished operations fail; sends that had finished arrive as the worker
    /// goes on making progress, or else a [`Failed`](crate::PeerEvent::Failed) event follows.
    pub fn start_close(&mut self) {
        self.worker.engine.close(self.index);
        self.worker.pump();
    }

    /// Frees all that the worker holds for this peer, as a server should once a client has closed or failed.
    ///
    /// It [aborts](Self::abort) a connection that is still open, fails every operation that names the peer, and drops
    /// its events and unreceived messages, claimed ones too. The id is then invalid; the same address gives a new one.
    pub fn forget(self) {
        self.worker.engine.forget(self.index);
        self.worker.pump();
    }

    /// Drops the connection at once. Unfinished operations fail, sends that had finished may be lost, and
    /// the peer sees a failure.
    pub fn abort(&mut self) {
        let peer = &self.worker.engine.peers[self.index as usize];
        if peer.phase != Phase::Ended {
            let error = Error::new(ErrorKind::Closed, format!("the endpoint to {peer} was aborted"));
            self.worker.engine.abort_peer(self.index, error);
            self.worker.pump();
        }
    }

    /// As [`Worker::flush`], for this peer alone.
    pub fn flush(&mut self) -> Result<()> {
        self.worker.flush_peer(self.index)
    }

    /// As [`Worker::fence`], for the operations to this peer.
    pub fn fence(&mut self) {
        self.worker.fence_peer(self.index);
    }

    /// What this endpoint has done.
    pub fn counters(&self) -> Counters {
        let peer = &self.worker.engine.peers[self.index as usize];
        Counters { unfinished: peer.sending as u64, ..peer.counts }
    }

    /// Says which paths are in use, and why each other one is not.
    pub fn report(&self) -> EndpointReport {
        let engine = &self.worker.engine;
        let connection = &engine.peers[self.index as usize].connection;
        let describe = |&at: &usize| {
            let lane = &engine.lanes[at];
            let express =
                Some(connection.express_traffic).filter(|_| connection.primary == Some(at)).unwrap_or_default();
            LaneReport {
                transport: engine.transport_name(lane.port),
                path: lane.info.path.clone(),
                primary: connection.primary == Some(at),
                link_bandwidth: Some(lane.info.bandwidth).filter(|&speed| speed > 0),
                measured_bandwidth: lane.gauge.rate().map(|rate| rate as u64),
                frames_sent: lane.traffic.frames_sent + express.frames_sent,
                bytes_sent: lane.traffic.bytes_sent + express.bytes_sent,
                frames_received: lane.traffic.frames_received + express.frames_received,
                bytes_received: lane.traffic.bytes_received + express.bytes_received,
            }
        };
        let unused = engine.unused_paths(&self.worker.ports, self.index);
        EndpointReport { lanes: connection.lanes.iter().map(describe).collect(), unused }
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
