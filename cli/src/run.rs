//! `weftline run`: local ranks that live and end together.

use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group, waitid};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::Exit;

/// How long the other ranks get to end by themselves after a failure, and then after SIGTERM.
const TO_NOTICE: Duration = Duration::from_millis(200);
const TO_OBEY: Duration = Duration::from_secs(2);

/// The exit status after a timeout, and what is added to a signal's number, as in `timeout` and in shells.
const TIMED_OUT: u8 = 124;
const SIGNALLED: u8 = 128;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  weftline run -n 4 -- ./solver input.dat")]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long = "ranks", value_name = "N")]
    ranks: NonZeroUsize,
    /// End the ranks after this long, such as 90s or 10min, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = weftline_core::settings::timeout)]
    timeout: Option<Duration>,
    /// The program and its arguments. It calls `Job::join` to meet the other ranks
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    // A wrong setting is reported once, as wrong usage, rather than by every rank.
    // SAFETY: no operation is made on this context, so nothing is cached.
    unsafe { weftline::builder().allow_invalidate_cache() }.build()?;
    launch(arguments.ranks.get(), &arguments.command[0], &arguments.command[1..], arguments.timeout)
}

/// Each rank leads a process group. It is not reaped before the end, so the group's id stays its own.
struct Ranks(Vec<Child>);

pub fn launch(ranks: usize, program: &OsStr, arguments: &[OsString], timeout: Option<Duration>) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("weftline-").tempdir().context("cannot make a rendezvous folder")?;
    let mut signals = Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGHUP])?;
    if let Some(timeout) = timeout {
        let signals = signals.handle();
        std::thread::spawn(move || {
            std::thread::sleep(timeout);
            signals.close();
        });
    }
    let mut started = Ranks(Vec::new());
    for rank in 0..ranks {
        let mut command = Command::new(program);
        command.args(arguments).process_group(0);
        command.env("WEFTLINE_RANK", rank.to_string()).env("WEFTLINE_RANKS", ranks.to_string());
        command.env("WEFTLINE_RENDEZVOUS", folder.path());
        // Reading a terminal from another process group would stop the rank.
        if rank > 0 || std::io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        started.0.push(spawn_dependent(&mut command).with_context(|| format!("cannot start {}", program.display()))?);
    }
    for signal in &mut signals {
        if signal != SIGCHLD {
            return fail(SIGNALLED + signal as u8, format!("ended by signal {signal}"));
        }
        let failed =
            started.0.iter().enumerate().find_map(|(rank, child)| {
                Some((rank, status(child).filter(|status| status.exit_status() != Some(0))?))
            });
        if let Some((rank, status)) = failed {
            started.wait(TO_NOTICE);
            let signal = status.terminating_signal().unwrap_or(0);
            return match status.exit_status() {
                Some(code) => fail(code as u8, format!("rank {rank} exited with status {code}")),
                None => fail(SIGNALLED + signal as u8, format!("rank {rank} was killed by signal {signal}")),
            };
        }
        if started.have_ended() {
            return Ok(started.0.drain(..).try_for_each(|mut child| child.wait().map(drop))?);
        }
    }
    let running = started.0.iter().filter(|child| status(child).is_none()).count();
    fail(TIMED_OUT, format!("{running} of {ranks} ranks were still running after {:?}", timeout.unwrap_or_default()))
}

fn fail(status: u8, message: String) -> Result<()> {
    Err(Exit { status, message: Some(message) }.into())
}

/// Starts a process that the kernel kills if this one dies.
pub fn spawn_dependent(command: &mut Command) -> std::io::Result<Child> {
    // SAFETY: the closure makes one system call and touches no memory.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)) }.spawn()
}

fn status(child: &Child) -> Option<WaitIdStatus> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(child)), options).ok().flatten()
}

impl Ranks {
    fn have_ended(&self) -> bool {
        self.0.iter().all(|child| status(child).is_some())
    }

    fn wait(&self, limit: Duration) {
        let start = Instant::now();
        while !self.have_ended() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Errors here mean that a group is gone already.
impl Drop for Ranks {
    fn drop(&mut self) {
        for (signal, limit) in [(Signal::TERM, TO_OBEY), (Signal::KILL, Duration::ZERO)] {
            self.0.iter().for_each(|child| _ = kill_process_group(Pid::from_child(child), signal));
            self.wait(limit);
        }
        self.0.iter_mut().for_each(|child| _ = child.wait());
    }
}
