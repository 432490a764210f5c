//! What real processes meet: kills, silence, containers, signals, forks and exhausted resources.
//!
//! Each test runs in a process of its own, since most change it for good. Those with namespaces need root,
//! which they give up before they make a worker.
//! With the variable `FAULTS_FULL` set there are 1,000 kills, the silence is the default one, and figures are printed.

mod containers;
mod crowds;
mod guest;
mod kills;
mod limits;
mod old_kernel;
mod partner;
mod silence;
mod warnings;

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Failed, Trial};
use rustix::process::{Pid, Signal, kill_process_group};

/// Tells a process which test or which partner it is.
const ROLE: &str = "FAULTS_ROLE";
/// After this long, a test has hung.
const PATIENCE: Duration = Duration::from_secs(240);

/// A name, the values of `WEFTLINE_TRANSPORTS` to run it with, and the test.
type Test = (&'static str, &'static [&'static str], fn());

/// Declares a module's `ALL` from lines of `[transports]: function`.
macro_rules! tests {
    ($([$($transports:literal),*]: $run:ident,)*) => {
        pub const ALL: &[crate::Test] = &[$((stringify!($run), &[$($transports),*], $run)),*];
    };
}
use tests;

fn is_full() -> bool {
    std::env::var_os("FAULTS_FULL").is_some()
}

fn main() -> ExitCode {
    let all = [
        silence::ALL,
        old_kernel::ALL,
        crowds::ALL,
        warnings::ALL,
        kills::ALL,
        guest::ALL,
        limits::ALL,
        containers::ALL,
    ]
    .concat();
    if let Ok(role) = std::env::var(ROLE) {
        // SAFETY: this is the disposition that a C program has.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        match all.iter().find(|test| test.0 == role) {
            Some(test) => test.2(),
            None => partner::play(&role),
        }
        return ExitCode::SUCCESS;
    }
    let trials = all.into_iter().flat_map(|(name, transports, _)| {
        transports
            .iter()
            .map(move |transports| Trial::test(format!("{transports}::{name}"), move || run(name, transports)))
    });
    let mut arguments = Arguments::from_args();
    // The long ones mostly sleep.
    arguments.test_threads.get_or_insert(8);
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}

fn run(name: &str, transports: &str) -> Result<(), Failed> {
    let (mut command, mut log) = (Command::new(std::env::current_exe()?), tempfile::tempfile()?);
    command.env(ROLE, name).env("WEFTLINE_TRANSPORTS", transports).env("WEFTLINE_TCP_IF_INCLUDE", "lo,lan*");
    let (mut child, start) = (command.process_group(0).stderr(log.try_clone()?).spawn()?, Instant::now());
    while child.try_wait()?.is_none() {
        if start.elapsed() > if is_full() { 10 * PATIENCE } else { PATIENCE } {
            kill_process_group(Pid::from_child(&child), Signal::KILL)?;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    let (status, mut said) = (child.wait()?, String::new());
    log.rewind()?;
    log.read_to_string(&mut said)?;
    let shown = said.lines().filter(|line| is_full() || line.starts_with("SKIPPED"));
    eprint!("{}", shown.map(|line| format!("{transports}::{name}: {line}\n")).collect::<String>());
    if status.success() { Ok(()) } else { Err(format!("{status} after {:?}\n{said}", start.elapsed()).into()) }
}
