//! What an inspection has found, and its stored form.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use weftline::snapshot::{Matching, Snapshot};

use super::diagnosis::{Diagnosis, Finding};
use crate::{Usage, json_file, output};

/// About ten times what a thousand ranks give that each talk to a hundred others.
const LONGEST_FILE: usize = 512 << 20;

/// A process that has at least one worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct Process {
    pub host: String,
    pub pid: u32,
    pub program: String,
    pub state: State,
    pub rank: Option<usize>,
    pub job: Launch,
    pub workers: Vec<Worker>,
}

/// What the kernel says of a thread. A process has the first of these that any of its threads has.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Stopped,
    Running,
    Sleeping,
}

/// What a launcher has told a rank about its job.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Launch {
    /// It is the same on every host, where the launcher gives one.
    pub name: Option<String>,
    /// The process that has started this host's ranks.
    pub launcher: Option<u32>,
    pub size: Option<usize>,
    /// Whether all ranks were started on this host and were looked for, so that one that is missing has no worker.
    pub is_all_here: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Worker {
    pub id: String,
    /// Whether it has sent or received anything while it was observed.
    pub is_moving: bool,
    /// A worker that did not answer has none.
    pub snapshot: Option<Snapshot>,
}

impl Process {
    pub fn snapshots(&self) -> impl Iterator<Item = &Snapshot> {
        self.workers.iter().filter_map(|worker| worker.snapshot.as_ref())
    }

    /// `rank 3`, or `process 4711` if it has no rank.
    pub fn name(&self) -> String {
        self.rank.map_or_else(|| format!("process {}", self.pid), |rank| format!("rank {rank}"))
    }

    /// `rank 3 on node1 (process 4711)`.
    pub fn full_name(&self) -> String {
        let pid = if self.rank.is_some() { format!(" (process {})", self.pid) } else { String::new() };
        format!("{} on {}{pid}", self.name(), output::one_line(&self.host))
    }

    /// Refuses numbers that no job has, so that sums of them cannot overflow.
    fn check(&self) -> Result<()> {
        let peers = self.snapshots().flat_map(|snapshot| &snapshot.peers).map(|peer| peer.rank);
        let groups = self.snapshots().flat_map(|snapshot| &snapshot.operations.groups);
        let sources = groups.map(|group| if let Matching::Mpi(mpi) = group.matching { mpi.source } else { None });
        let most = [self.rank, self.job.size].into_iter().chain(peers).chain(sources).flatten().max().unwrap_or(0);
        ensure!(u32::try_from(most).is_ok(), "process {} names rank {most}, which no job has", self.pid);
        Ok(())
    }
}

pub fn to_json(processes: &[Process], diagnoses: &[Diagnosis]) -> Result<String> {
    #[derive(Serialize)]
    struct Report<'a> {
        format: u32,
        causes: Vec<&'a Finding>,
        notes: Vec<&'a Finding>,
        processes: &'a [Process],
    }
    let causes = diagnoses.iter().flat_map(|diagnosis| &diagnosis.causes).collect();
    let notes = diagnoses.iter().flat_map(|diagnosis| &diagnosis.notes).collect();
    Ok(serde_json::to_string(&Report { format: output::FORMAT, causes, notes, processes })? + "\n")
}

/// A worker's process that comes twice counts as it is the last time.
pub fn load(paths: &[PathBuf]) -> Result<Vec<Process>> {
    let mut processes = IndexMap::new();
    for path in paths {
        let read = read(path).map_err(|why| Usage(format!("--load: cannot read {}: {why:#}", path.display())))?;
        processes.extend(read.into_iter().filter_map(|process| Some((process.workers.first()?.id.clone(), process))));
    }
    Ok(processes.into_values().collect())
}

fn read(path: &Path) -> Result<Vec<Process>> {
    let reports = json_file::read(path, LONGEST_FILE, "report of `inspect --json`", parse)?;
    ensure!(!reports.is_empty(), "it holds no report; `weftline inspect --json` prints one");
    Ok(reports.into_iter().flatten().collect())
}

/// The stored diagnosis is left unread: it knew of one host alone.
fn parse(text: &str) -> Result<Vec<Process>> {
    #[derive(Deserialize)]
    struct Head {
        format: Option<serde_json::Value>,
        processes: Option<IgnoredAny>,
    }
    #[derive(Deserialize)]
    struct Body {
        processes: Vec<Process>,
    }
    ensure!(text.starts_with('{'), "it is not a JSON object");
    let head: Head = serde_json::from_str(text)?;
    match head.format {
        Some(format) if format == output::FORMAT => {}
        Some(format) => bail!("it has format {format}, and this build reads format {}", output::FORMAT),
        None => bail!("it has no `format`"),
    }
    ensure!(head.processes.is_some(), "it has no `processes`");
    let Body { processes } = serde_json::from_str(text)?;
    processes.iter().try_for_each(Process::check)?;
    Ok(processes)
}
