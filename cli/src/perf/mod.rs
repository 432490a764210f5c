//! `weftline perf`: two processes, one that leads and reports and one that serves.

mod control;
mod link;
mod report;
mod side;
mod trial;

use std::num::NonZeroU64;

use anyhow::{Context, Result, anyhow, bail};
use rustix::thread::{CpuSet, sched_setaffinity};

use self::control::{Control, DEFAULT_PORT};
use self::report::Report;
use self::trial::{Test, ThreadMode, Trial};
use crate::{Usage, output};

const SIZES: [usize; 8] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20];

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  weftline perf\n  weftline perf --transport shm --test tag-stream --size 8,4k,1MiB --cpus 0,1 --json\n  weftline perf --listen                  # on one host\n  weftline perf --connect node1:13370     # on the other"
)]
pub struct Arguments {
    /// The transports to measure [default: each usable one]
    #[arg(long, value_name = "T", value_delimiter = ',')]
    transport: Vec<String>,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "tag-latency,tag-stream")]
    test: Vec<Test>,
    /// Message sizes, such as 8,4k,1MiB [default: from 8 to 4MiB]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = weftline_core::settings::size)]
    size: Vec<usize>,
    /// Round trips of a latency test, or messages of a stream [default: a fifth of a second's worth]
    #[arg(long, value_name = "N")]
    iterations: Option<NonZeroU64>,
    /// Pin the leading process to CPU A and the serving one to B. With two hosts, give each side its own one
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    cpus: Vec<usize>,
    /// Run this many threads in each process, each with a partner in the other
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// How the threads share the library
    #[arg(long, value_name = "MODE", default_value = "worker-each")]
    thread_mode: ThreadMode,
    /// Check every byte, which takes time
    #[arg(long)]
    verify: bool,
    /// Serve one `--connect` from another host. Whoever reaches this port can start a run
    #[arg(long, value_name = "[HOST:]PORT", num_args = 0..=1, default_missing_value = DEFAULT_PORT)]
    #[arg(conflicts_with_all = ["connect", "transport", "test", "size", "iterations", "verify", "threads", "thread_mode"])]
    listen: Option<String>,
    /// Measure against a `--listen` on another host
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Serve the parent process over standard input.
    #[arg(long, hide = true)]
    serve_parent: bool,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let alone = arguments.listen.is_some() || arguments.connect.is_some() || arguments.serve_parent;
    let (own_cpu, other_cpu) = match arguments.cpus[..] {
        [] => (None, None),
        [only] if alone => (Some(only), None),
        [_, second] if arguments.listen.is_some() => (Some(second), None),
        [first, second] => (Some(first), Some(second)),
        _ => bail!(Usage("--cpus takes two numbers, such as 0,1".into())),
    };
    // The second is tried here too, so that a wrong one is wrong usage rather than a child that fails.
    other_cpu.filter(|_| !alone).into_iter().chain(own_cpu).try_for_each(pin)?;
    let transports = transports(&arguments.transport)?;
    if arguments.serve_parent {
        return trial::serve(&mut Control::parent()?);
    }
    if let Some(address) = &arguments.listen {
        return trial::serve(&mut Control::listen(address)?);
    }
    let sizes = if arguments.size.is_empty() { &SIZES[..] } else { &arguments.size };
    if let Some(test) = arguments.test.iter().find(|test| !sizes.iter().any(|&size| test.takes(size))) {
        bail!(Usage(format!(
            "--size: {test} takes {}",
            if *test == Test::PutLatency { "at least 1" } else { "8 alone" }
        )));
    }
    let mut work: Vec<_> =
        arguments.test.iter().flat_map(|&test| sizes.iter().map(move |&size| (test, size))).collect();
    work.retain(|&(test, size)| test.takes(size));
    let mut control = arguments.connect.as_deref().map_or_else(|| Control::child(other_cpu), Control::connect)?;
    let mut report = Report::new(arguments.json, transports.len() * work.len());
    let mut measured = false;
    'transports: for transport in &transports {
        for &(test, size) in &work {
            let &Arguments { verify, threads, thread_mode, .. } = arguments;
            let trial = Trial { transport: transport.clone(), test, size, verify, threads, thread_mode };
            report.begin(&trial);
            match trial::lead(&mut control, &trial, arguments.iterations.map(u64::from)) {
                // Between two hosts, not every transport of one reaches the other.
                Err(error) if alone && arguments.transport.is_empty() && error.is::<trial::NotConnected>() => {
                    report.skip(transport, &error);
                    continue 'transports;
                }
                outcome => report
                    .add(&trial, &outcome.with_context(|| format!("{transport} {test}, {}", output::size(size)))?)?,
            }
            measured = true;
        }
    }
    if measured { Ok(()) } else { Err(anyhow!("no transport reaches the other host")) }
}

fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| Usage(format!("--cpus: this process may not run on CPU {cpu}")).into())
}

/// The transports that were asked for, or else each usable one.
fn transports(asked: &[String]) -> Result<Vec<String>> {
    let known = weftline::context()?.worker()?.transports();
    for name in asked {
        let names = || known.iter().map(|transport| transport.name).collect::<Vec<_>>().join(", ");
        if known.iter().all(|transport| transport.name != name) {
            bail!(Usage(format!("--transport: there is no {name}; there are {}", names())));
        }
        // A trial opens it alone, where no other takes its place.
        let alone = weftline::builder().set("WEFTLINE_TRANSPORTS", name).build()?.transports();
        if let Some(why) =
            alone.into_iter().find(|transport| transport.name == name).and_then(|found| found.unavailable)
        {
            bail!("{name} cannot be used: {why}");
        }
    }
    let usable =
        known.iter().filter(|transport| transport.unavailable.is_none()).map(|transport| transport.name.into());
    Ok(if asked.is_empty() { usable.collect() } else { asked.to_vec() })
}
