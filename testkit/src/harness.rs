//! Runs each scenario on each fixture, with its ranks as processes or as threads.

use std::io::{Read, Seek};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Failed, Trial};
use weftline::Builder;

use crate::rank::{Died, Origin, Rank};
use crate::scenarios::{self, Scenario};
use crate::sim;

/// Tells a process which rank of which test it is.
const ROLE: &str = "CONFORMANCE_ROLE";
/// Names an emulator in which to start each rank.
const RUNNER: &str = "CONFORMANCE_RUNNER";
/// After this long, a scenario has hung.
const TIMEOUT: Duration = Duration::from_secs(240);
/// The same on an emulated device. A scenario there takes up to 40 s alone, twice that beside another, and several
/// times that again on a busy host.
const EMULATED_TIMEOUT: Duration = Duration::from_secs(900);

/// A transport under test.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Fixture {
    /// Each rank is a process, whose context comes from this builder.
    Processes(&'static str, fn() -> Builder),
    /// As `Processes`, on a device that is too slow for gigabytes. The scenarios that move so much move a 64th of
    /// it, and the longest series of rounds are an eighth, unless the variable `CONFORMANCE_FULL` is set.
    Emulated(&'static str, fn() -> Builder),
    /// Each rank is a thread on a simulated network with this many rails. All but one are cut along the way.
    Simulated(&'static str, usize),
}

impl Fixture {
    fn test_name(&self, scenario: &Scenario) -> String {
        let (Self::Processes(name, _) | Self::Emulated(name, _) | Self::Simulated(name, _)) = self;
        format!("{name}::{}", scenario.name)
    }

    fn timeout(&self) -> Duration {
        match self {
            _ if is_full_size() || is_small(false) => 10 * TIMEOUT,
            Self::Emulated(..) => EMULATED_TIMEOUT,
            _ => TIMEOUT,
        }
    }
}

/// Says that a test cannot run here. In CI that is a failure.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "a test may not be skipped in CI: {why}");
    eprintln!("SKIPPED: {why}");
}

/// In a rank's process, its rank: a fixture may give each another device.
pub fn own_rank() -> usize {
    std::env::var(ROLE).ok().and_then(|role| role.split(' ').nth(1)?.parse().ok()).unwrap_or(0)
}

/// Whether gigabytes become megabytes. The variable `CONFORMANCE_SMALL` asks for that on any fixture, as under
/// valgrind.
pub fn is_small(slow: bool) -> bool {
    (slow && !is_full_size()) || std::env::var_os("CONFORMANCE_SMALL").is_some()
}

fn is_full_size() -> bool {
    std::env::var_os("CONFORMANCE_FULL").is_some()
}

/// The `main` of a test with `harness = false`. It takes the usual arguments of `cargo test`.
pub fn conformance(fixtures: &[Fixture]) -> ExitCode {
    let mut tests = Vec::new();
    for &fixture in fixtures {
        let fits = |scenario: &Scenario| !scenario.needs_processes || !matches!(fixture, Fixture::Simulated(..));
        tests.extend(scenarios::all().filter(fits).map(|scenario| (fixture, scenario)));
    }
    if let Ok(role) = std::env::var(ROLE) {
        let [name, rank, folder] = role.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{ROLE} is damaged") };
        let found = tests.iter().find(|(fixture, scenario)| fixture.test_name(scenario) == name);
        let (origin, scenario) = match found {
            Some(&(Fixture::Processes(_, builder), scenario)) => (Origin::Process { builder, slow: false }, scenario),
            Some(&(Fixture::Emulated(_, builder), scenario)) => (Origin::Process { builder, slow: true }, scenario),
            _ => panic!("there is no test {name}"),
        };
        crate::become_ordinary();
        (scenario.run)(&mut Rank::join(origin, rank.parse().expect("a rank"), scenario.ranks, Path::new(folder)));
        return ExitCode::SUCCESS;
    }
    let trial = |(fixture, scenario): (Fixture, Scenario)| {
        Trial::test(fixture.test_name(&scenario), move || {
            let folder = tempfile::tempdir()?;
            match fixture {
                Fixture::Simulated(_, rails) => in_threads(scenario, rails, folder.path(), fixture.timeout()),
                _ => in_processes(&fixture.test_name(&scenario), scenario.ranks, folder.path(), fixture.timeout()),
            }
        })
    };
    libtest_mimic::run(&Arguments::from_args(), tests.into_iter().map(trial).collect()).exit_code()
}

fn in_processes(name: &str, ranks: usize, folder: &Path, timeout: Duration) -> Result<(), Failed> {
    let (mut log, mut running) = (tempfile::tempfile()?, Vec::new());
    for rank in 0..ranks {
        let mut words = std::env::var_os(RUNNER).into_iter().chain([std::env::current_exe()?.into()]);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words);
        command.env(ROLE, format!("{name} {rank} {}", folder.display())).stderr(log.try_clone()?);
        running.push((rank, command.spawn()?));
    }
    let (start, mut fault) = (Instant::now(), None);
    while !running.is_empty() && fault.is_none() {
        std::thread::sleep(Duration::from_millis(5));
        running.retain_mut(|(rank, child)| {
            let Ok(Some(status)) = child.try_wait() else { return true };
            if !status.success() && !Rank::has_died(folder, *rank) {
                fault.get_or_insert(format!("rank {rank}: {status}"));
            }
            false
        });
        if start.elapsed() > timeout {
            let ranks: Vec<_> = running.iter().map(|(rank, _)| rank).collect();
            fault = Some(format!("ranks {ranks:?} have not ended after {timeout:?}"));
        }
    }
    for (_, mut child) in running {
        child.kill()?;
        child.wait()?;
    }
    let mut said = String::new();
    log.rewind()?;
    log.read_to_string(&mut said)?;
    eprint!(
        "{}",
        said.lines()
            .filter(|line| line.starts_with("SKIPPED"))
            .map(|line| format!("{name}: {line}\n"))
            .collect::<String>()
    );
    fault.map_or(Ok(()), |fault| Err(format!("{fault}\n{said}").into()))
}

fn in_threads(scenario: Scenario, rails: usize, folder: &Path, timeout: Duration) -> Result<(), Failed> {
    // The same seed cuts the same rails after as many frames, though the threads may take other turns.
    let seed = std::env::var("CONFORMANCE_SEED").map_or(Ok(fastrand::u64(..)), |seed| seed.parse())?;
    let (network, (report, reports)) = (sim::Network::new(rails, seed), mpsc::channel());
    network.cut_spare_rails_at_random();
    let mut threads = Vec::new();
    for rank in 0..scenario.ranks {
        let (host, folder, report) = (network.host(), folder.to_owned(), report.clone());
        threads.push(std::thread::spawn(move || {
            let run = || (scenario.run)(&mut Rank::join(Origin::Simulated(host), rank, scenario.ranks, &folder));
            let failed = catch_unwind(AssertUnwindSafe(run)).is_err_and(|panic| !panic.is::<Died>());
            // After a failure nobody listens.
            let _ = report.send((rank, failed));
        }));
    }
    (0..scenario.ranks).try_for_each(|_| match reports.recv_timeout(timeout) {
        Ok((_, false)) => Ok(()),
        Ok((rank, true)) => Err(format!("rank {rank} panicked, with CONFORMANCE_SEED={seed}")),
        Err(_) => Err(format!("a rank hangs, with CONFORMANCE_SEED={seed}")),
    })?;
    threads.into_iter().for_each(|thread| thread.join().expect("its panic was caught"));
    Ok(())
}
