//! Reaching a worker that names no source from a peer that cannot dial it.

use std::time::{Duration, Instant};

use crate::{Address, Worker};

/// How long a worker is idle before its first round, and between two.
const PAUSE: Duration = Duration::from_secs(2);
/// A round ends within this, and so within the connect timeout of a peer that waits for it.
const LONGEST_ROUND: Duration = Duration::from_secs(6);
/// In a small job, offers are this far apart. Each lasts half a second at most.
const LONGEST_INTERVAL: Duration = Duration::from_millis(125);

/// Calls [`Worker::offer_connection`] for each address of a job in turn, while the worker has nothing else to do.
///
/// A peer that cannot dial this worker, as behind NAT, waits for this worker to dial. A receive from any source dials
/// nobody, so without offers the two would wait for each other.
#[derive(Debug, Default)]
pub struct Offers {
    /// The caller's count of operations at the last look, and when the next offer is due if that stays.
    idle: Option<(u64, Instant)>,
    next: usize,
}

impl Offers {
    /// Makes the offers that are due, and returns the time until the next. Call it while receives from any source wait.
    ///
    /// `operations` is any count that changes whenever the worker has finished an operation. `address` is called with
    /// numbers below `count`, and gives the address of each rank that has one.
    pub fn make_if_idle(
        &mut self,
        worker: &mut Worker,
        operations: u64,
        count: usize,
        address: impl Fn(usize) -> Option<Address>,
    ) -> Duration {
        let now = Instant::now();
        let (_, due) =
            self.idle.insert(self.idle.filter(|idle| idle.0 == operations).unwrap_or((operations, now + PAUSE)));
        let interval = LONGEST_INTERVAL.min(LONGEST_ROUND.div_f64(count.max(1) as f64));
        // Offers that were missed while the program computed are not made up for.
        *due = (*due).max(now.checked_sub(LONGEST_INTERVAL).unwrap_or(now));
        while *due <= now {
            if self.next >= count {
                self.next = 0;
                *due = now + PAUSE;
                break;
            }
            if address(self.next).is_some_and(|address| worker.offer_connection(&address)) {
                *due += interval;
            }
            self.next += 1;
        }
        *due - now
    }
}
