//! `weftline inspect`: what running workers wait for, and why their job hangs.
//!
//! `find` finds the processes, and `ask` gets their workers' snapshots. `record` is what that gives, and what `--json`
//! stores. `job` sorts the processes into jobs, `departures` finds the ranks that are gone, `waits` makes each job's
//! graph, and `diagnosis` reads the causes off it.

mod ask;
mod departures;
mod diagnosis;
mod find;
mod job;
mod record;
mod text;
mod traffic;
mod waits;
mod watch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Pid;

use self::diagnosis::Diagnosis;
use self::waits::Graph;
use crate::output;

/// With at most this many processes, their snapshots are printed unasked.
const FEW: usize = 4;

const EXAMPLES: &str = "Examples:
  weftline inspect                       # all your processes on this host
  weftline inspect 4711                  # that process, or the ranks that it has started
  weftline inspect --watch               # live rates
  weftline inspect --json > node1.json   # on each host, and then anywhere:
  weftline inspect --load node*.json --plot traffic.svg";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Processes to ask, with their descendants [default: all of this user's on this host]
    #[arg(value_name = "PID", value_parser = parse_pid)]
    pids: Vec<Pid>,
    /// Ask nobody, and read what --json has printed on any number of hosts
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["pids", "timeout"])]
    load: Vec<PathBuf>,
    /// Print one JSON object with every snapshot and the diagnosis
    #[arg(long)]
    json: bool,
    /// Also print every worker's snapshot, however many processes there are
    #[arg(short, long, conflicts_with = "json")]
    verbose: bool,
    /// Draw the bytes between each two ranks, coloured by transport
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print the rates of each peer and transport every second, until the processes end
    #[arg(long, conflicts_with_all = ["load", "json", "plot"])]
    watch: bool,
    /// A worker that does not answer within this time counts as outside the library
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = weftline_core::settings::timeout)]
    timeout: Duration,
}

fn parse_pid(text: &str) -> Result<Pid, &'static str> {
    let pid = text.trim().parse().ok().filter(|&number| number > 0).and_then(Pid::from_raw);
    pid.ok_or("expected a process id; to read files, use --load")
}

pub fn main(arguments: &Arguments) -> Result<()> {
    crate::take_all_descriptors();
    let processes = if arguments.load.is_empty() {
        let found = find::processes(&arguments.pids)?;
        if arguments.watch && !found.is_empty() {
            return watch::main(&found, arguments.timeout, arguments.verbose);
        }
        ask::observe(found, arguments.timeout)?
    } else {
        record::load(&arguments.load)?
    };
    // One host of many may have no rank left, which must not fail the gathering.
    let may_be_empty = arguments.json && arguments.plot.is_none();
    let place = if arguments.load.is_empty() { "of this user's on this host" } else { "in these files" };
    ensure!(!processes.is_empty() || may_be_empty, "no process {place} has a weftline worker");

    let jobs = job::sort_into_jobs(&processes);
    let graphs: Vec<Graph<'_>> = jobs.iter().map(Graph::new).collect();
    let diagnoses: Vec<Diagnosis> = graphs.iter().map(Diagnosis::of).collect();
    if arguments.json {
        output::print(&record::to_json(&processes, &diagnoses)?)?;
    } else {
        let summaries = graphs.iter().zip(&diagnoses).map(|(graph, diagnosis)| text::summary(graph, diagnosis));
        output::print(&summaries.collect::<Vec<_>>().join("\n"))?;
        if arguments.verbose || processes.len() <= FEW {
            jobs.iter().try_for_each(|job| output::print(&text::snapshots(job)))?;
        } else {
            output::print("\nWith --verbose, or for one process, it prints each worker's queues, peers and memory.\n")?;
        }
    }
    match (&arguments.plot, jobs.iter().max_by_key(|job| job.processes.len())) {
        (Some(path), Some(largest)) => traffic::draw(path, largest),
        _ => Ok(()),
    }
}
