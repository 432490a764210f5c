//! Exchanges that outlive their worker, because a provider has yet to report on some of their endpoints.
//!
//! One thread finishes them, and ends when none is left. Without it, a peer that accepts such a request later would
//! wait for an introduction that never comes.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::EndpointTable;
use crate::dat;

const PAUSE: Duration = Duration::from_millis(100);
/// How long an exiting process waits for the thread to come out of a provider.
const LAST_STEP: Duration = Duration::from_secs(2);

static STRAGGLERS: Mutex<Stragglers> = Mutex::new(Stragglers { waiting: Vec::new(), tended: false, exiting: false });
/// The process that has the thread. A forked child may have inherited the lock from it.
static PROCESS: OnceLock<u32> = OnceLock::new();

struct Stragglers {
    waiting: Vec<EndpointTable>,
    /// Whether the thread runs.
    tended: bool,
    exiting: bool,
}

/// Every endpoint of the endpoint table is retired, and none has an owner's memory.
pub fn keep(endpoints: EndpointTable) {
    PROCESS.get_or_init(|| {
        dat::keep_own_code_loaded();
        // SAFETY: `stop_at_exit` takes nothing, does not unwind, and stays loaded.
        unsafe { libc::atexit(stop_at_exit) };
        std::process::id()
    });
    let mut teardown = STRAGGLERS.lock();
    teardown.waiting.push(endpoints);
    // If there is no thread to be had, the next table asks again.
    teardown.tended = teardown.tended || std::thread::Builder::new().name("weftline-udapl".into()).spawn(tend).is_ok();
}

fn tend() {
    loop {
        std::thread::sleep(PAUSE);
        let mut teardown = STRAGGLERS.lock();
        if teardown.exiting {
            return;
        }
        teardown.waiting.retain_mut(|endpoints| !endpoints.wind_all_down(Instant::now()));
        if teardown.waiting.is_empty() {
            teardown.tended = false;
            return;
        }
    }
}

/// The providers' destructors run next, and take away what the thread would use.
extern "C" fn stop_at_exit() {
    if PROCESS.get() == Some(&std::process::id())
        && let Some(mut teardown) = STRAGGLERS.try_lock_for(LAST_STEP)
    {
        teardown.exiting = true;
    }
}
