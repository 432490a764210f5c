//! What some ranks have found, in a form that merges, and that does not grow with the pairs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde::{Deserialize, Serialize};
use weftline::PathState;

use super::account::{Account, state_name};
use crate::matrix::Matrix;
use crate::output;
use crate::words::{self, count, first_few};

/// How many hosts, slow paths and further paths are named.
const HOSTS: usize = 8;
const SLOWEST: usize = 3;
const PATHS: usize = 4;

/// Findings that differ only in their numbers and addresses.
#[derive(Serialize, Deserialize)]
struct Group {
    /// The first of them.
    text: String,
    ranks: BTreeSet<usize>,
    peers: BTreeSet<usize>,
    /// Some of the paths that they concern.
    paths: BTreeSet<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Groups(BTreeMap<String, Group>);

#[derive(Serialize, Deserialize)]
struct Speed {
    megabytes_per_s: f64,
    rank: usize,
    peer: usize,
    path: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Summary {
    /// The ranks that it covers, by host.
    hosts: BTreeMap<String, BTreeSet<usize>>,
    /// How many pairs use each transport, with how many rails.
    pairs: BTreeMap<String, usize>,
    slowest: Vec<Speed>,
    unused: Groups,
    failures: Groups,
    /// What `--verbose` or `--json` prints for each rank.
    pub details: BTreeMap<usize, String>,
    /// The bandwidths, if `--plot` asks for them.
    pub matrix: Option<Matrix>,
}

/// `text` without the words that hold a number, an address or a worker's id.
fn without_numbers(text: &str) -> String {
    let is_id = |word: &str| word.chars().filter(char::is_ascii_hexdigit).count() == 8 && word.len() <= 10;
    let varies = |word: &&str| word.contains(|character: char| character.is_ascii_digit()) || is_id(word);
    text.split_whitespace().filter(|word| !varies(word)).collect::<Vec<_>>().join(" ")
}

impl Groups {
    fn add(&mut self, key: String, new: Group) {
        let Some(group) = self.0.get_mut(&key) else {
            self.0.insert(key, new);
            return;
        };
        group.ranks.extend(new.ranks);
        group.peers.extend(new.peers);
        group.paths.extend(new.paths.into_iter().take(PATHS.saturating_sub(group.paths.len())));
    }

    fn merge(&mut self, other: Self) {
        for (key, group) in other.0 {
            self.add(key, group);
        }
    }
}

impl Summary {
    pub fn of_rank(rank: usize) -> Self {
        Self { hosts: [(weftline_core::launch::host_name(), [rank].into())].into(), ..Self::default() }
    }

    /// `path` is the first that failed, if one did.
    pub fn add_failure(&mut self, (rank, peer): (usize, usize), text: &str, path: Option<&str>) {
        let paths = path.map(String::from).into_iter().collect();
        self.failures
            .add(without_numbers(text), Group { text: text.into(), ranks: [rank].into(), peers: [peer].into(), paths });
    }

    pub fn add(&mut self, account: &Account) {
        let ((rank, peer), report) = (account.ranks, &account.report);
        if let Some(error) = &account.trade.error {
            let failed = report.unused.iter().find(|path| path.state != PathState::Rejected && !path.path.is_empty());
            return self.add_failure(account.ranks, error, failed.map(|path| path.path.as_str()));
        }
        let Some(lane) = report.lanes.iter().find(|lane| lane.primary).or(report.lanes.first()) else { return };
        let rails = if report.lanes.len() > 1 { format!(", on {} rails", report.lanes.len()) } else { String::new() };
        *self.pairs.entry(format!("{}{rails}", lane.transport)).or_default() += usize::from(rank < peer);
        if account.trade.verified > 0 {
            let path = format!("{} {}", lane.transport, lane.path);
            if let Some(matrix) = &mut self.matrix {
                matrix.add(peer, rank, lane.transport, account.bandwidth());
            }
            self.add_speeds(vec![Speed { megabytes_per_s: account.bandwidth(), rank, peer, path }]);
        }
        for path in &report.unused {
            let (text, device) = (format!("{:9} {path}", state_name(path)), path.path.split(' ').next());
            let key = format!("{} {}", without_numbers(&text), device.unwrap_or_default());
            self.unused.add(key, Group { text, ranks: [rank].into(), peers: [peer].into(), paths: BTreeSet::new() });
        }
    }

    fn add_speeds(&mut self, speeds: Vec<Speed>) {
        self.slowest.extend(speeds);
        self.slowest.sort_by(|a, b| a.megabytes_per_s.total_cmp(&b.megabytes_per_s));
        self.slowest.truncate(SLOWEST);
    }

    pub fn merge(&mut self, other: Self) {
        for (host, ranks) in other.hosts {
            self.hosts.entry(host).or_default().extend(ranks);
        }
        for (transport, pairs) in other.pairs {
            *self.pairs.entry(transport).or_default() += pairs;
        }
        self.add_speeds(other.slowest);
        self.unused.merge(other.unused);
        self.failures.merge(other.failures);
        self.details.extend(other.details);
        if let Some((matrix, other)) = self.matrix.as_mut().zip(other.matrix) {
            matrix.merge(other);
        }
    }

    fn ranks(&self) -> usize {
        self.hosts.values().map(BTreeSet::len).sum()
    }

    pub fn is_ok(&self, job_size: usize) -> bool {
        self.failures.0.is_empty() && self.ranks() == job_size
    }

    fn place(&self, rank: usize) -> String {
        let host = self.hosts.iter().find(|(_, ranks)| ranks.contains(&rank));
        host.map_or(format!("rank {rank}"), |(host, _)| format!("rank {rank} on {host}"))
    }

    /// All but the failures. `bytes` is what each rank has sent to each other.
    pub fn as_text(&self, job_size: usize, bytes: usize) -> String {
        let part = if self.ranks() < job_size { format!(" of {job_size}") } else { String::new() };
        let hosts = self.hosts.iter().map(|(host, ranks)| format!("{host} ({})", words::ranks(ranks))).collect();
        let (ranks, count_of_hosts) = (count(self.ranks(), "rank"), count(self.hosts.len(), "host"));
        let mut text = format!("{ranks}{part} on {count_of_hosts}: {}\n", first_few(hosts, HOSTS));
        for (transport, &pairs) in self.pairs.iter().filter(|(_, pairs)| **pairs > 0) {
            _ = writeln!(text, "  {} over {transport}", count(pairs, "pair"));
        }
        if !self.slowest.is_empty() {
            text += "slowest paths:\n";
        }
        for Speed { megabytes_per_s, rank, peer, path } in &self.slowest {
            _ = writeln!(
                text,
                "  {megabytes_per_s:.0} MB/s from {} to {}: {path}",
                self.place(*peer),
                self.place(*rank)
            );
        }
        if !self.unused.0.is_empty() {
            text += "not in use:\n";
        }
        for group in self.unused.0.values() {
            _ = writeln!(text, "  {} ({})", group.text, words::ranks(&group.ranks));
        }
        if self.is_ok(job_size) {
            let pairs = count(job_size * (job_size - 1) / 2, "pair");
            _ = writeln!(text, "ok: {pairs} verified {} each way", output::size(bytes));
        }
        text
    }

    /// Each distinct failure, once.
    pub fn failures(&self) -> String {
        let mut text = String::new();
        for group in self.failures.0.values() {
            let place = self.place(group.ranks.first().copied().unwrap_or_default());
            _ = writeln!(
                text,
                "FAILED between {} and {}; {place} says:",
                words::ranks(&group.ranks),
                words::ranks(&group.peers)
            );
            _ = writeln!(text, "  {}", group.text.replace('\n', "\n  "));
            for path in group.paths.iter().filter(|path| !group.text.contains(*path)) {
                _ = writeln!(text, "  likewise on {path}");
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_that_differ_only_in_numbers_are_told_once() {
        let mut all = Summary::default();
        for rank in [0, 1, 2, 5] {
            let (mut own, path) = (Summary::of_rank(rank), format!("eth0 10.0.0.{rank} -> 10.0.0.9"));
            let worker = if rank == 2 { "(worker abcdefab):" } else { "(worker 12cd34ef):" };
            own.add_failure((rank, 9), &format!("cannot reach peer 9 {worker}\n  tcp {path}: no answer"), Some(&path));
            own.add_failure((rank, 8), "cannot reach peer 8: connection refused", None);
            all.merge(own);
        }
        let text = all.failures();
        assert_eq!([text.matches("no answer").count(), text.matches("refused").count()], [1, 1], "{text}");
        assert!(
            text.contains("between ranks 0-2, 5 and rank 9") && text.contains("likewise on eth0 10.0.0.5"),
            "{text}"
        );
        assert!(!all.is_ok(4));
    }
}
