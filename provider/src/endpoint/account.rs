//! What an endpoint has carried, for the line that it logs when it closes.

use std::collections::{BTreeMap, HashMap};

use weftline::{PeerId, Worker};

use super::Kind;
use crate::{abi, host};

#[derive(Default)]
pub struct Account {
    /// Operations that succeeded and their bytes, by [`Kind`].
    done: [(u64, u64); 4],
    /// Each peer's transport, while the log takes the line.
    transports: HashMap<PeerId, &'static str>,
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
        if host::logs(abi::LOG_INFO)
            && let Ok(endpoint) = worker.endpoint(peer)
        {
            let report = endpoint.report();
            self.transports
                .insert(peer, report.lanes.first().map_or("a connection that has ended", |lane| lane.transport));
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
        let mut peers = BTreeMap::new();
        self.transports.values().for_each(|&transport| *peers.entry(transport).or_insert(0) += 1);
        write!(f, "{} peers", self.transports.len())?;
        peers.into_iter().try_for_each(|(transport, count)| write!(f, ", {count} over {transport}"))
    }
}
