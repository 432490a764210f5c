//! The simulated network for a test that runs its own program on each worker.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use weftline::Worker;

use super::RAILS;
use super::network::{Fate, World};
use super::port::open_worker_with;

/// Hosts whose links never fail. Frames move only as the test lets time pass.
#[derive(Clone)]
pub struct Hosts(Arc<Mutex<World>>);

impl Hosts {
    /// Makes the hosts and a worker with these settings on each. The seed chooses the transports, the rails and the
    /// workers' addresses.
    pub fn new(count: usize, seed: u64, settings: &[(&str, &str)]) -> (Self, Vec<Worker>) {
        let mut random = Rng::with_seed(seed);
        let mut world = World::new(count, RAILS[random.usize(..RAILS.len())], random.fork());
        world.latency_bits = 10;
        let world = Arc::new(Mutex::new(world));
        let workers = (0..count).map(|host| open_worker_with(&world, host, settings, &mut random)).collect();
        (Self(world), workers)
    }

    /// Lets time pass on the network.
    pub fn advance(&self, time: Duration) {
        self.0.lock().advance(time);
    }

    /// Kills the process of `host`, whose kernel then closes its connections.
    pub fn kill(&self, host: usize) {
        self.0.lock().end(host, Fate::Killed);
    }

    /// Cuts the power of `host`, so that nothing is heard of it again.
    pub fn vanish(&self, host: usize) {
        self.0.lock().end(host, Fate::Vanished);
    }

    /// The frames that all hosts have sent so far.
    pub fn frames(&self) -> usize {
        self.0.lock().frames
    }
}
