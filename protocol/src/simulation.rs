//! Workers in virtual time, for simulations that must replay from a seed. The `weftline` crate does not export this.

use std::time::Instant;

use weftline_core::{Result, Secret};

use crate::context::Context;
use crate::worker::Worker;

/// A worker whose secret, and so whose address, follows from `seed`.
pub fn seeded_worker(context: &Context, seed: &[u8]) -> Result<Worker> {
    Worker::new(context, Secret::from_key(seed))
}

/// Makes progress at the time `now`. The worker's clock then stands still until the next such call.
pub fn progress_at(worker: &mut Worker, now: Instant) -> bool {
    worker.progress_in_simulation(now)
}
