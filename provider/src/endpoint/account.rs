//! What an endpoint has carried, for the line that it logs when it closes.

use std::collections::BTreeMap;

use weftline::{PeerId, Worker};

use super::Kind;
use crate::{abi, host};

#[derive(Default)]
pub struct Account {
    /// Operations that succeeded and their bytes, by [`Kind`].
    done: [(u64, u64); 4],
    /// How many connections each transport has opened, while the log takes the line.
    transports: BTreeMap<&'static str, u64>,
}

impl Account {
    #[inline(always)]
    pub(super) fn note(&mut self, kind: Kind, len: usize) {
        self.done[kind as usize].0 += 1;
        self.done[kind as usize].1 += len as u64;
    }

    pub fn operations(&self) -> u64 {
        self.done.iter().map(|done| done.0).sum()
    }

    pub fn meet(&mut self, worker: &mut Worker, peer: PeerId) {
        if host::logs_info()
            && let Ok(endpoint) = worker.endpoint(peer)
        {
            let report = endpoint.report();
            let transport = report.lanes.first().map_or("a connection that has ended", |lane| lane.transport);
            *self.transports.entry(transport).or_insert(0) += 1;
            for lane in report.lanes {
                host::log(
                    abi::LOG_INFO,
                    format_args!("connected to {}: {} {}", endpoint.address().id(), lane.transport, lane.path),
                );
            }
        }
    }
}

impl std::fmt::Display for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (name, (count, bytes)) in ["sends", "receives", "reads", "writes"].into_iter().zip(self.done) {
            write!(f, "{count} {name} ({bytes} bytes), ")?;
        }
        write!(f, "{} peers", self.transports.values().sum::<u64>())?;
        self.transports.iter().try_for_each(|(transport, count)| write!(f, ", {count} over {transport}"))
    }
}
