//! Joining a job of several processes in one call.

use crate::{PeerId, Result, Worker};

/// A process's place among the ranks that were started together, such as by `weftline run`.
#[derive(Clone, Debug)]
pub struct Job {
    rank: usize,
    peers: Vec<PeerId>,
}

impl Job {
    /// Publishes the worker's address, waits for every other rank's, and adds them all as peers.
    ///
    /// It reads `WEFTLINE_RANK`, `WEFTLINE_RANKS` and `WEFTLINE_RENDEZVOUS` from the worker's context. Without
    /// them the process is a job of one rank. Each peer's [context](crate::Endpoint::context) becomes its rank.
    pub fn join(worker: &mut Worker) -> Result<Self> {
        let (rank, addresses) = weftline_bootstrap::exchange(worker.context().given_settings(), worker.address())?;
        let peers: Vec<PeerId> = addresses.iter().map(|address| worker.add_peer(address)).collect();
        for (rank, &peer) in (0..).zip(&peers) {
            worker.endpoint(peer)?.set_context(rank);
        }
        Ok(Self { rank, peers })
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    /// Every rank's id, by rank, this one's included.
    pub fn peers(&self) -> &[PeerId] {
        &self.peers
    }
}
