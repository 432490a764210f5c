//! `weftline perf`: two processes, one that leads and reports and one that serves.

mod arguments;
mod control;
mod fan_in;
mod greeting;
mod link;
mod play;
mod plot;
mod report;
mod row;
mod saved;
mod side;
mod trial;

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::{CpuSet, sched_setaffinity};

pub use self::arguments::Arguments;
use self::control::Control;
use self::report::Report;
use self::row::Row;
use self::trial::{NotConnected, Trial};
use crate::{Usage, output};

pub fn main(arguments: &Arguments) -> Result<()> {
    let other_cpu = place(arguments)?;
    crate::take_all_descriptors();
    // The first process is the launcher of the others.
    let first = if arguments.serve_parent { rustix::process::getppid() } else { Some(rustix::process::getpid()) };
    first.into_iter().for_each(weftline_core::launch::admit_descendants_of);
    if arguments.serve_parent {
        return play::serve(&mut Control::parent()?);
    }
    if let Some(address) = &arguments.listen {
        // A wrong setting shows now, rather than when a caller has come.
        weftline::context()?.worker()?;
        return play::serve(&mut Control::listen(address)?);
    }
    let old = arguments.compare.as_ref().map(|path| saved::load("--compare", path)).transpose()?;
    let mut report = Report::new(arguments.json, old.unwrap_or_default());
    match &arguments.load {
        Some(path) => saved::load("--load", path)?.into_iter().try_for_each(|row| report.add(row))?,
        None => measure(arguments, other_cpu, &mut report)?,
    }
    if let Some(path) = &arguments.compare
        && report.rows.iter().all(|row| row.old_mean_us.is_none())
    {
        report.note(&format!("nothing was compared: {} holds other tests, sizes or options", path.display()));
    }
    arguments.plot.iter().try_for_each(|path| plot::draw(path, &report.rows, &report.old.rows))
}

fn measure(arguments: &Arguments, other_cpu: Option<usize>, report: &mut Report) -> Result<()> {
    let transports = transports(&arguments.transport)?;
    let plans = transports.iter().map(|transport| arguments.trials(transport)).collect::<Result<Vec<_>>>()?;
    let server = |_| arguments.connect.as_deref().map_or_else(|| Control::child(other_cpu), Control::connect);
    let needed = plans.iter().flatten().map(Trial::servers).max().unwrap_or(0);
    let mut servers = (0..needed).map(server).collect::<Result<Vec<_>>>()?;
    // Between two hosts, not every transport of one reaches the other.
    let may_skip = arguments.connect.is_some() && arguments.transport.is_empty();
    let length = play::Length {
        iterations: arguments.iterations.map(u64::from),
        warm_up: arguments.warm_up.unwrap_or_default(),
    };
    report.expect(plans.iter().flatten().count());
    for trials in &plans {
        for trial in trials {
            report.begin(trial);
            match play::lead(&mut servers[..trial.servers()], trial, length) {
                Err(error) if may_skip && error.is::<NotConnected>() => {
                    report.note(&format!("skipped {}: {error:#}", trial.transport));
                    break;
                }
                outcome => {
                    let what = || format!("{} {}, {}", trial.transport, trial.test, output::size(trial.size));
                    report.add(Row::new(trial, &outcome.with_context(what)?))?;
                }
            }
        }
    }
    ensure!(!report.rows.is_empty(), "no transport reaches the other host");
    Ok(())
}

/// Pins this process if `--cpus` says so, and returns the CPU for the local processes that will serve it.
fn place(arguments: &Arguments) -> Result<Option<usize>> {
    let alone = arguments.listen.is_some() || arguments.connect.is_some() || arguments.serve_parent;
    let (own_cpu, other_cpu) = match arguments.cpus[..] {
        [] => (None, None),
        [only] if alone => (Some(only), None),
        [_, second] if arguments.listen.is_some() => (Some(second), None),
        [first, second] => (Some(first), Some(second).filter(|_| !alone)),
        _ => bail!(Usage("--cpus takes two numbers, such as 0,1".into())),
    };
    // The second is tried here too, so that a wrong one is wrong usage rather than a child that fails.
    other_cpu.into_iter().chain(own_cpu).try_for_each(pin)?;
    Ok(other_cpu)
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
        // A trial leaves out the transports above it, so none takes its place.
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
