//! Sorting processes into jobs, within which a rank's number means one process.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use weftline::snapshot::Peer;

use super::record::Process;
use crate::{output, words};

/// Ranks that were started together, or else all the processes that have no rank. A *member* is an index into
/// `processes`.
pub struct Job<'a> {
    /// In the order of their ranks.
    pub processes: Vec<&'a Process>,
    by_worker: HashMap<&'a str, usize>,
    by_rank: HashMap<usize, usize>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key<'a> {
    Named(&'a str),
    /// MPICH's launcher gives a job no name, so only its part on one host can be told.
    OnHost {
        host: &'a str,
        launcher: Option<u32>,
    },
    WithoutRank,
}

/// The hosts and the ranks of a job without a name, as far as it has been put together.
#[derive(Default)]
struct Unnamed<'a> {
    hosts: HashSet<&'a str>,
    ranks: HashSet<Option<usize>>,
    processes: Vec<&'a Process>,
}

pub fn sort_into_jobs(processes: &[Process]) -> Vec<Job<'_>> {
    let mut parts: BTreeMap<Key<'_>, Vec<&Process>> = BTreeMap::new();
    for process in processes {
        let key = match (&process.job.name, process.rank) {
            (_, None) => Key::WithoutRank,
            (Some(name), _) => Key::Named(name),
            (None, _) => Key::OnHost { host: &process.host, launcher: process.job.launcher },
        };
        parts.entry(key).or_default().push(process);
    }
    let (mut jobs, mut unnamed) = (Vec::new(), Vec::<Unnamed<'_>>::new());
    for (key, part) in parts {
        let Key::OnHost { host, .. } = key else {
            jobs.push(part);
            continue;
        };
        let fits = |job: &Unnamed<'_>| {
            job.processes[0].job.size == part[0].job.size
                && !job.hosts.contains(host)
                && part.iter().all(|process| !job.ranks.contains(&process.rank))
        };
        let place = unnamed.iter().position(fits).unwrap_or(unnamed.len());
        unnamed.resize_with(unnamed.len().max(place + 1), Unnamed::default);
        unnamed[place].hosts.insert(host);
        unnamed[place].ranks.extend(part.iter().map(|process| process.rank));
        unnamed[place].processes.extend(part);
    }
    unnamed.into_iter().map(|job| job.processes).chain(jobs).map(Job::new).collect()
}

impl<'a> Job<'a> {
    fn new(mut processes: Vec<&'a Process>) -> Self {
        processes.sort_by_key(|process| (process.rank, &process.host, process.pid));
        let (mut by_worker, mut by_rank) = (HashMap::new(), HashMap::new());
        for (member, process) in processes.iter().enumerate().rev() {
            by_worker.extend(process.workers.iter().map(|worker| (worker.id.as_str(), member)));
            by_rank.extend(process.rank.map(|rank| (rank, member)));
        }
        Self { processes, by_worker, by_rank }
    }

    pub fn has_ranks(&self) -> bool {
        !self.by_rank.is_empty()
    }

    /// How many ranks were started, if the launcher has said.
    pub fn size(&self) -> Option<usize> {
        self.processes.iter().find_map(|process| process.job.size)
    }

    /// See [`Launch::is_all_here`](super::record::Launch::is_all_here).
    pub fn is_all_here(&self) -> bool {
        self.processes.iter().any(|process| process.job.is_all_here)
    }

    pub fn member_with_worker(&self, id: &str) -> Option<usize> {
        self.by_worker.get(id).copied()
    }

    pub fn member_with_rank(&self, rank: usize) -> Option<usize> {
        self.by_rank.get(&rank).copied()
    }

    /// A peer's rank and host, as far as they are known.
    pub fn name_of(&self, peer: &Peer) -> String {
        let process = self.member_with_worker(&peer.worker).map(|member| self.processes[member]);
        output::one_line(&process.map_or_else(|| peer.name.clone(), |it| format!("{} on {}", it.name(), it.host)))
    }

    /// The members' ranks, or their process ids if they have none.
    pub fn numbers(&self, members: impl IntoIterator<Item = usize>) -> BTreeSet<usize> {
        let number = |process: &Process| process.rank.unwrap_or(process.pid as usize);
        members.into_iter().map(|member| number(self.processes[member])).collect()
    }

    /// `ranks 0-7, 9`, or `processes 4711, 4715`.
    pub fn list(&self, members: impl IntoIterator<Item = usize>) -> String {
        let numbers = self.numbers(members);
        match (self.has_ranks(), numbers.len()) {
            (true, _) => words::ranks(&numbers),
            (false, 1) => format!("process {}", words::runs(&numbers)),
            (false, _) => format!("processes {}", words::runs(&numbers)),
        }
    }

    /// `solver: 4 ranks on node1 (ranks 0-1), node2 (ranks 2-3)`.
    pub fn title(&self) -> String {
        const MOST_NAMES: usize = 4;
        let programs: BTreeSet<_> = self.processes.iter().map(|process| output::one_line(&process.program)).collect();
        let mut hosts: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (member, process) in self.processes.iter().enumerate() {
            hosts.entry(output::one_line(&process.host)).or_default().push(member);
        }
        let count = match self.size() {
            _ if !self.has_ranks() => words::count(self.processes.len(), "process"),
            Some(size) if size > self.processes.len() => format!("{} of {size} ranks", self.processes.len()),
            _ => words::count(self.processes.len(), "rank"),
        };
        let hosts = hosts.into_iter().map(|(host, members)| format!("{host} ({})", self.list(members))).collect();
        let programs = words::first_few(programs.into_iter().collect(), MOST_NAMES);
        format!("{programs}: {count} on {}", words::first_few(hosts, MOST_NAMES))
    }
}
