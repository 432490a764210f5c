//! Endpoints that outlive their worker, because the provider's thread may still be working on them.
//!
//! The cma provider frees an endpoint's queue pair without waiting for its thread, which then crashes the process.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::dat::{Dispatcher, Endpoint};

/// By then the kernel has stopped repeating a call or a disconnection, so no more news of it comes.
pub const SILENCE: Duration = Duration::from_secs(120);

static STRAGGLERS: Mutex<Vec<Straggler>> = Mutex::new(Vec::new());

struct Straggler {
    since: Instant,
    _endpoint: Endpoint,
    /// Those that it reports to, which are dropped after it.
    _dispatchers: [Arc<Dispatcher>; 2],
}

/// The endpoint has been told to disconnect, so it moves no more data.
pub fn keep(endpoint: Endpoint, dispatchers: [Arc<Dispatcher>; 2]) {
    STRAGGLERS.lock().push(Straggler { since: Instant::now(), _endpoint: endpoint, _dispatchers: dispatchers });
}

/// Frees those whose time is up. It never waits for the list, whose holder a forked child may lack.
pub fn sweep() {
    let take = |all: &mut Vec<Straggler>| all.extract_if(.., |one| one.since.elapsed() >= SILENCE).collect::<Vec<_>>();
    let expired = STRAGGLERS.try_lock().map(|mut all| take(&mut all));
    drop(expired);
}
