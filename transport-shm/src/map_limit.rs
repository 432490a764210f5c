//! Keeps windows from using up the process's mappings (`vm.max_map_count`), which `malloc` and new threads need too.
//!
//! Counting a process's mappings means reading /proc/self/maps, which is slow. So each count grants a batch of
//! permits, which is smaller than the share of the limit that is kept free.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind, Result};

/// The kernel's default, for where /proc is hidden.
const DEFAULT_LIMIT: usize = 65530;
/// One count grants at most the limit divided by this.
const BATCH_DIVISOR: usize = 32;
/// How long a count that found no room is believed.
const RECOUNT_AFTER: Duration = Duration::from_secs(1);

/// For the memory of peers. It runs out first, as memory that is not mapped can still be reached through its owner.
pub static ATTACHED: Budget = Budget::keeping_free_one_in(4);
/// For this process's own allocations.
pub static ALLOCATED: Budget = Budget::keeping_free_one_in(8);

/// The permits that are held. It stands in for the count where /proc is hidden.
static HELD: AtomicUsize = AtomicUsize::new(0);

pub struct Budget {
    /// The limit divided by this is left to the rest of the process.
    free_divisor: usize,
    state: Mutex<State>,
}

struct State {
    /// `vm.max_map_count` at the last count.
    limit: usize,
    permits: usize,
    /// When the last count was, if it found no room.
    found_full: Option<Instant>,
}

/// The right to one mapping, until it is dropped.
pub struct Permit(&'static Budget);

impl Budget {
    const fn keeping_free_one_in(free_divisor: usize) -> Self {
        Self { free_divisor, state: Mutex::new(State { limit: DEFAULT_LIMIT, permits: 0, found_full: None }) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&'static self) -> Result<Permit> {
        let mut state = self.lock();
        if state.permits == 0 && state.found_full.is_none_or(|when| when.elapsed() >= RECOUNT_AFTER) {
            let limit = read_limit().unwrap_or(DEFAULT_LIMIT);
            let used = count_mappings().unwrap_or(HELD.load(Ordering::Relaxed));
            let permits = (limit - limit / self.free_divisor).saturating_sub(used).min(limit.div_ceil(BATCH_DIVISOR));
            *state = State { limit, permits, found_full: (permits == 0).then(Instant::now) };
        }
        if state.permits == 0 {
            let message = format!(
                "cannot map more shared memory: this process is near its limit of {} mappings; \
                 make fewer and larger allocations, or raise vm.max_map_count",
                state.limit
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        state.permits -= 1;
        HELD.fetch_add(1, Ordering::Relaxed);
        Ok(Permit(self))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Ordering::Relaxed);
        let mut state = self.0.lock();
        if state.permits < state.limit.div_ceil(BATCH_DIVISOR) {
            state.permits += 1;
        } else {
            // More was freed than a batch holds, so the next count may find room.
            state.found_full = None;
        }
    }
}

fn read_limit() -> Option<usize> {
    std::fs::read_to_string("/proc/sys/vm/max_map_count").ok()?.trim().parse().ok()
}

fn count_mappings() -> Option<usize> {
    let maps = BufReader::new(File::open("/proc/self/maps").ok()?);
    Some(maps.split(b'\n').map_while(std::io::Result::ok).count())
}
