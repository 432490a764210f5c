//! A peer that cannot dial us waits for our dial, which a receive for any source does not make. So an endpoint that has
//! such receives, and nothing else to do, goes round its entries with [`Worker::offer_connection`].

use std::time::{Duration, Instant};

use weftline::Worker;

use crate::name::Name;
use crate::vector::Names;

/// How long an endpoint is idle before its first round, and between two.
const PAUSE: Duration = Duration::from_secs(2);
/// A round ends within this, and so within the connect timeout of a peer that waits for it.
const LONGEST_ROUND: Duration = Duration::from_secs(6);
/// In a small job, offers are this far apart. Each lasts half a second at most.
const LONGEST_INTERVAL: Duration = Duration::from_millis(125);

#[derive(Default)]
pub struct Offers {
    /// The endpoint's count of operations at the last look, and when the next offer is due if that stays.
    idle: Option<(u64, Instant)>,
    next_entry: u64,
}

impl Offers {
    pub fn make_if_idle(&mut self, worker: &mut Worker, names: &Names, operations: u64) {
        let now = Instant::now();
        let (_, due) =
            self.idle.insert(self.idle.filter(|idle| idle.0 == operations).unwrap_or((operations, now + PAUSE)));
        let interval = LONGEST_INTERVAL.min(LONGEST_ROUND.div_f64(names.len().max(1) as f64));
        // Offers that were missed while the program computed are not made up for.
        *due = (*due).max(now.checked_sub(LONGEST_INTERVAL).unwrap_or(now));
        let mut entries = names.iter_from(self.next_entry);
        while *due <= now {
            let Some((addr, name)) = entries.next() else {
                self.next_entry = 0;
                *due = now + PAUSE;
                return;
            };
            self.next_entry = addr + 1;
            if matches!(name, Name::Own(address) if worker.offer_connection(address)) {
                *due += interval;
            }
        }
    }
}
