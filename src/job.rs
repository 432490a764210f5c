//! Joining a job of several processes in one call.

use crate::courier::Courier;
use crate::{Context, PeerId, Result, Worker, log};

/// This process's rank in its job, and the [`PeerId`] of every rank. A job is the ranks that `weftline run`, `mpirun`,
/// `mpiexec` or `srun` has started together.
#[derive(Clone, Debug)]
pub struct Job {
    rank: usize,
    peers: Vec<PeerId>,
}

impl Job {
    /// Publishes the worker's address, waits for every other rank's, and adds them all as peers.
    ///
    /// It reads `WEFTLINE_RANK`, `WEFTLINE_RANKS` and `WEFTLINE_RENDEZVOUS` from the worker's context. Without
    /// them it asks the launcher, over PMI or PMIx, and without one the process is a job of one rank. It is
    /// collective: every rank must call it the same number of times. Each peer's
    /// [endpoint context](crate::Endpoint::context) becomes its rank.
    pub fn join(worker: &mut Worker) -> Result<Self> {
        let (settings, mut courier) = (worker.context().given_settings(), Courier::new(worker.context().clone()));
        let (rank, addresses) = weftline_bootstrap::exchange(settings, worker.address(), &mut courier)?;
        log::RANK.get_or_init(|| rank);
        let peers: Vec<PeerId> = addresses.iter().map(|address| worker.add_peer(address)).collect();
        for (rank, &peer) in (0..).zip(&peers) {
            worker.endpoint(peer)?.set_context(rank);
        }
        Ok(Self { rank, peers })
    }

    /// Whether this process was started as a rank, by a launcher or with the settings of one.
    pub fn is_launched(context: &Context) -> bool {
        weftline_bootstrap::is_launched(context.given_settings())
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
