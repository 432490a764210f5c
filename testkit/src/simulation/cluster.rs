//! Workers on a network without faults, which make progress in turn.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use weftline::{Endpoint, EndpointState, Error, PeerId, Worker};
use weftline_protocol::simulation::progress_at;

use super::network::World;
use super::port::open_worker;
use super::{MOST_ROUNDS, RAILS};

/// The time of one round. No wire's latency is longer, so that all peers are served equally fast.
const ROUND: Duration = Duration::from_micros(128);

pub struct Cluster {
    world: Arc<Mutex<World>>,
    pub rails: [usize; 2],
    pub workers: Vec<Worker>,
    /// Each host's id for each host.
    pub peers: Vec<Vec<PeerId>>,
}

impl Cluster {
    /// Each worker has a receive budget of `budget` bytes.
    pub fn new(hosts: usize, budget: usize, random: &mut Rng) -> Self {
        let rails = RAILS[random.usize(..RAILS.len())];
        let mut world = World::new(hosts, rails, random.fork());
        world.latency_bits = ROUND.as_micros().ilog2();
        let world = Arc::new(Mutex::new(world));
        let mut workers: Vec<_> = (0..hosts).map(|host| open_worker(&world, host, budget, random)).collect();
        let addresses: Vec<_> = workers.iter().map(|worker| worker.address().clone()).collect();
        let add_all = |worker: &mut Worker| addresses.iter().map(|address| worker.add_peer(address)).collect();
        let peers = workers.iter_mut().map(add_all).collect();
        Self { world, rails, workers, peers }
    }

    pub fn endpoint(&mut self, host: usize, peer: usize) -> Endpoint<'_> {
        self.workers[host].endpoint(self.peers[host][peer]).unwrap()
    }

    pub fn connect(&mut self, host: usize, peer: usize) -> Result<(), Error> {
        self.endpoint(host, peer).start_connect();
        self.settle();
        match self.endpoint(host, peer).state() {
            EndpointState::Ended(error) => Err(error),
            _ => {
                assert!(!self.endpoint(host, peer).report().lanes.is_empty(), "{host} has no lane to {peer}");
                Ok(())
            }
        }
    }

    /// Lets every worker make progress once. Returns whether any had news.
    pub fn round(&mut self) -> bool {
        self.round_after(ROUND)
    }

    fn round_after(&mut self, time: Duration) -> bool {
        let mut world = self.world.lock();
        world.advance(time);
        let now = world.instant();
        drop(world);
        self.workers.iter_mut().fold(false, |moved, worker| progress_at(worker, now) | moved)
    }

    /// Runs until no frame and no handshake is on its way.
    pub fn settle(&mut self) {
        let mut quiet_rounds = 0;
        for _ in 0..MOST_ROUNDS {
            // A lane may be full by chance for a few rounds, and a handshake takes up to 8 ms.
            let time = if quiet_rounds < 4 { ROUND } else { Duration::from_millis(5) };
            quiet_rounds = if self.round_after(time) { 0 } else { quiet_rounds + 1 };
            if quiet_rounds == 8 {
                return;
            }
        }
        panic!("the workers never come to rest");
    }

    /// Lets two seconds pass, in which every worker makes progress.
    pub fn idle(&mut self) {
        for _ in 0..10 {
            self.round_after(Duration::from_millis(200));
            self.round();
        }
        self.settle();
    }

    pub fn now(&self) -> Duration {
        self.world.lock().now
    }
}
