//! The ranks and workers of a job that are gone.

use std::collections::{BTreeMap, HashMap};

use weftline::snapshot::{Peer, PeerState};

use super::job::Job;
use crate::output;

/// A launcher starts no more ranks than this on one host, whatever a file says.
const MOST_LOCAL_RANKS: usize = 1 << 14;

pub struct Departure {
    pub name: String,
    pub rank: Option<usize>,
    /// Whether its connection broke, and was not closed in good order.
    pub has_failed: bool,
    pub evidence: String,
}

#[derive(Default)]
pub struct Departures<'a> {
    pub all: Vec<Departure>,
    /// Places in `all`. A rank is listed only if no process of it is left.
    by_worker: HashMap<&'a str, usize>,
    by_rank: BTreeMap<usize, usize>,
}

impl<'a> Departures<'a> {
    pub fn of(job: &Job<'a>) -> Self {
        let snapshots = job.processes.iter().flat_map(|process| process.snapshots());
        let has_left = |peer: &&Peer| {
            matches!(peer.state, PeerState::Closed | PeerState::Failed)
                && job.member_with_worker(&peer.worker).is_none()
        };
        let (ranked, unranked): (Vec<_>, Vec<_>) =
            snapshots.flat_map(|snapshot| &snapshot.peers).filter(has_left).partition(|peer| peer.rank.is_some());
        let mut departures = Self::default();
        for peer in ranked {
            departures.add_peer(job, peer, peer.rank);
        }

        let is_missing = |rank: &usize| job.member_with_rank(*rank).is_none() && departures.with_rank(*rank).is_none();
        let missing: Vec<usize> = (0..job.size().unwrap_or(0)).filter(is_missing).take(MOST_LOCAL_RANKS).collect();
        // A peer that was never reached may not have told its rank, which is clear if only one is missing.
        let only_missing = if let [rank] = missing[..] { Some(rank) } else { None };
        for peer in unranked {
            departures.add_peer(job, peer, only_missing);
        }
        if job.is_all_here() {
            for rank in missing {
                let evidence = format!("all ranks were started on one host, where no worker of rank {rank} is left");
                let name = format!("rank {rank}");
                departures.add(job, Departure { name, rank: Some(rank), has_failed: false, evidence });
            }
        }
        departures
    }

    fn add_peer(&mut self, job: &Job<'_>, peer: &'a Peer, rank: Option<usize>) {
        if !self.by_worker.contains_key(peer.worker.as_str()) {
            let name = rank.map_or_else(|| output::one_line(&peer.name), |rank| format!("rank {rank}"));
            let evidence = output::one_line(peer.reason.as_deref().unwrap_or_default());
            let place = self.add(job, Departure { name, rank, has_failed: peer.state == PeerState::Failed, evidence });
            self.by_worker.insert(&peer.worker, place);
        }
    }

    /// Returns its place, which the workers of one rank share.
    fn add(&mut self, job: &Job<'_>, departure: Departure) -> usize {
        if let Some(rank) = departure.rank.filter(|&rank| job.member_with_rank(rank).is_none()) {
            let place = *self.by_rank.entry(rank).or_insert(self.all.len());
            if place < self.all.len() {
                return place;
            }
        }
        self.all.push(departure);
        self.all.len() - 1
    }

    pub fn with_worker(&self, id: &str) -> Option<usize> {
        self.by_worker.get(id).copied()
    }

    pub fn with_rank(&self, rank: usize) -> Option<usize> {
        self.by_rank.get(&rank).copied()
    }

    /// The places of the ranks of which no process is left.
    pub fn ranks(&self) -> impl ExactSizeIterator<Item = usize> {
        self.by_rank.values().copied()
    }
}
