//! `weftline check`: every rank exchanges verified bytes with every other, and explains its paths.

use std::ffi::OsString;
use std::fmt::Write;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use weftline::{EndpointReport, EndpointState, Job, LaneReport, PathReport, PathState, Pattern, PeerId, Tag, Worker};

use crate::{output, pattern, run};

const READY: Tag = Tag(1);
const PAYLOAD: Tag = Tag(2);
const CONFIRMED: Tag = Tag(3);
/// The payload travels in messages of at most this.
const PIECE: usize = 64 << 20;
/// How long to wait for more rails while a path is still being tried.
const TO_JOIN: Duration = Duration::from_millis(600);

const EXAMPLES: &str = "Examples:
  weftline check -n 4
  mpirun weftline check   # or mpiexec, or srun --mpi=pmi2
  weftline check --rank 0 --ranks 2 --rendezvous /shared/job   # on one host
  weftline check --rank 1 --ranks 2 --rendezvous /shared/job   # on the other";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Start this many ranks on this host [default: 2, unless this is a rank of a job]
    #[arg(short = 'n', value_name = "N", conflicts_with_all = ["rank", "ranks", "rendezvous"])]
    local: Option<NonZeroUsize>,
    /// Be this rank of a job that is started some other way
    #[arg(long, value_name = "R")]
    rank: Option<usize>,
    /// How many ranks that job has
    #[arg(long, value_name = "N")]
    ranks: Option<NonZeroUsize>,
    /// A folder that all its ranks can write
    #[arg(long, value_name = "DIR")]
    rendezvous: Option<String>,
    /// What each rank sends to each other, such as 32MiB [default: 16MiB, less in a large job]
    #[arg(long, value_name = "N", value_parser = weftline_core::settings::size)]
    bytes: Option<usize>,
    /// Print one JSON object for each peer of each rank
    #[arg(long)]
    json: bool,
}

/// What came from one peer.
#[derive(Clone, Default)]
struct Arrival {
    verified: usize,
    time: Duration,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let given = [
        ("WEFTLINE_RANK", arguments.rank.map(|rank| rank.to_string())),
        ("WEFTLINE_RANKS", arguments.ranks.map(|ranks| ranks.to_string())),
        ("WEFTLINE_RENDEZVOUS", arguments.rendezvous.clone()),
    ];
    let set = |builder: weftline::Builder, (name, value): &(&str, Option<String>)| {
        value.iter().fold(builder, |builder, value| builder.set(name, value))
    };
    let context = given.iter().fold(weftline::builder(), set).build()?;
    if arguments.local.is_some() || !Job::is_launched(&context) {
        let mut passed = vec![OsString::from("check")];
        passed.extend(arguments.bytes.map(|bytes| format!("--bytes={bytes}").into()));
        passed.extend(arguments.json.then(|| "--json".into()));
        return run::launch(arguments.local.map_or(2, usize::from), std::env::current_exe()?.as_os_str(), &passed);
    }
    let mut worker = context.worker()?;
    let job = Job::join(&mut worker)?;
    let pairs = (job.size() * (job.size() - 1)).max(1);
    let bytes = arguments.bytes.unwrap_or(1 << ((1 << 30) / pairs).clamp(64 << 10, 16 << 20).ilog2());
    let mut arrivals = vec![Arrival::default(); job.size()];
    let exchanged = connect(&mut worker, &job).and_then(|()| exchange(&mut worker, &job, bytes, &mut arrivals));
    // Nobody leaves before it has our confirmation, so the paths are all still there.
    let mut text = String::new();
    for (rank, peer) in others(&job) {
        let endpoint = worker.endpoint(peer)?;
        let error = if let EndpointState::Ended(error) = endpoint.state() { Some(error.to_string()) } else { None };
        let account =
            Account { ranks: (job.rank(), rank), arrival: &arrivals[rank], bytes, report: endpoint.report(), error };
        text += &if arguments.json { account.as_json() } else { account.as_text() };
    }
    let outcome = exchanged.and_then(|()| confirm(&mut worker, &job));
    if outcome.is_ok() && !arguments.json {
        _ = writeln!(text, "rank {}: ok, confirmed by all {} peers", job.rank(), job.size() - 1);
    }
    let printed = output::print(&text);
    outcome.with_context(|| format!("rank {}", job.rank())).and(printed)
}

fn others(job: &Job) -> impl Iterator<Item = (usize, PeerId)> {
    job.peers().iter().copied().enumerate().filter(|(rank, _)| *rank != job.rank())
}

/// Connects to all at once, and waits until each is open or has failed, and then for further rails.
fn connect(worker: &mut Worker, job: &Job) -> Result<()> {
    for (_, peer) in others(job) {
        worker.endpoint(peer)?.start_connect();
    }
    let mut failures = Vec::new();
    for (_, peer) in others(job) {
        loop {
            match worker.endpoint(peer)?.state() {
                EndpointState::Open => break,
                EndpointState::Ended(error) => break failures.push(error.to_string()),
                _ => drop(worker.wait_for_activity(None)),
            }
        }
    }
    if !failures.is_empty() {
        return Err(anyhow!(failures.join("\n")));
    }
    let start = Instant::now();
    for (_, peer) in others(job) {
        while start.elapsed() < TO_JOIN
            && worker.endpoint(peer)?.report().unused.iter().any(|path| path.state == PathState::Trying)
        {
            // No operation is posted, so this only makes progress for a while.
            worker.wait_any(Some(Duration::from_millis(10)));
        }
    }
    Ok(())
}

/// In round `k` each rank sends to the one `k` after it, and receives from the one `k` before.
fn exchange(worker: &mut Worker, job: &Job, bytes: usize, arrivals: &mut [Arrival]) -> Result<()> {
    let (own, size) = (job.rank(), job.size());
    let (mut outgoing, mut incoming) = (pattern::buffer(bytes.min(PIECE))?, pattern::buffer(bytes.min(PIECE))?);
    for round in 1..size {
        let (to, from) = ((own + round) % size, (own + size - round) % size);
        let (target, source) = (job.peers()[to], job.peers()[from]);
        for offset in (0..bytes.max(1)).step_by(PIECE) {
            let seed = |from: usize, to: usize| ((offset / PIECE * size + from) * size + to) as u64;
            let len = PIECE.min(bytes - offset);
            pattern::fill(&mut outgoing[..len], seed(own, to));
            let received: weftline::Result<usize> = worker.scope(|scope| {
                // The clock starts when the sender says that its bytes follow.
                scope.send(target, READY, &[])?;
                scope.send(target, PAYLOAD, &outgoing[..len])?;
                let ready = scope.recv(Pattern::tagged(READY).source(source), &mut [])?;
                scope.wait(ready)?;
                let start = Instant::now();
                let payload = scope.recv(Pattern::tagged(PAYLOAD).source(source), &mut incoming[..])?;
                let status = scope.wait(payload)?;
                arrivals[from].time += start.elapsed();
                Ok(status.len)
            });
            let checked = received
                .map_err(anyhow::Error::from)
                .and_then(|got| pattern::verify(&incoming[..got], len, seed(from, own)));
            checked.with_context(|| format!("sending to rank {to} and receiving from rank {from}"))?;
            arrivals[from].verified += len;
        }
    }
    Ok(())
}

fn confirm(worker: &mut Worker, job: &Job) -> Result<()> {
    let confirmed: weftline::Result<()> = worker.scope(|scope| {
        others(job).try_for_each(|(_, peer)| {
            scope.send(peer, CONFIRMED, &[])?;
            scope.recv(Pattern::tagged(CONFIRMED).source(peer), &mut []).map(drop)
        })
    });
    confirmed.context("not every peer has confirmed")
}

/// One rank's account of one peer.
struct Account<'a> {
    ranks: (usize, usize),
    arrival: &'a Arrival,
    bytes: usize,
    report: EndpointReport,
    error: Option<String>,
}

impl Account<'_> {
    /// Megabytes a second from the peer.
    fn bandwidth(&self) -> f64 {
        self.arrival.verified as f64 / 1e6 / self.arrival.time.as_secs_f64().max(1e-9)
    }

    /// A lane's part of that. A direct copy passes through no lane, and happens only where there is one.
    fn share(&self, lane: &LaneReport) -> f64 {
        let all: u64 = self.report.lanes.iter().map(|lane| lane.bytes_received).sum();
        self.bandwidth() * lane.bytes_received as f64 / all.max(1) as f64
    }

    fn as_text(&self) -> String {
        let (verified, all) = (output::size(self.arrival.verified), output::size(self.bytes));
        let outcome = match &self.error {
            None if self.arrival.verified == self.bytes => format!("{verified} verified, {:.0} MB/s", self.bandwidth()),
            None => format!("{verified} of {all} verified"),
            Some(_) => format!("FAILED with {verified} of {all} verified"),
        };
        let mut text = format!("rank {} from rank {}: {outcome}\n", self.ranks.0, self.ranks.1);
        for lane in &self.report.lanes {
            let role = if lane.primary && self.report.lanes.len() > 1 { ", and small messages" } else { "" };
            _ = writeln!(text, "  in use    {} {}: {:.0} MB/s{role}", lane.transport, lane.path, self.share(lane));
        }
        self.report.unused.iter().for_each(|path| _ = writeln!(text, "  {:9} {path}", state_name(path)));
        text
    }

    fn as_json(&self) -> String {
        let lane = |lane: &LaneReport| {
            json!({
                "transport": lane.transport,
                "path": lane.path,
                "primary": lane.primary,
                "megabytes_per_s": self.share(lane),
                "bytes_sent": lane.bytes_sent,
                "bytes_received": lane.bytes_received,
            })
        };
        let unused = |path: &PathReport| json!({"transport": path.transport, "path": path.path, "state": state_name(path), "reason": path.reason});
        let object = json!({
            "format": output::FORMAT,
            "rank": self.ranks.0,
            "peer": self.ranks.1,
            "ok": self.error.is_none() && self.arrival.verified == self.bytes,
            "error": self.error,
            "bytes_verified": self.arrival.verified,
            "megabytes_per_s": self.bandwidth(),
            "paths": self.report.lanes.iter().map(lane).collect::<Value>(),
            "unused": self.report.unused.iter().map(unused).collect::<Value>(),
        });
        format!("{object}\n")
    }
}

fn state_name(path: &PathReport) -> &'static str {
    match path.state {
        PathState::Trying => "trying",
        PathState::Failed | PathState::Exhausted => "failed",
        _ => "rejected",
    }
}
