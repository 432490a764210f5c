//! `weftline run`: local ranks that live and end together.

use std::ffi::{OsStr, OsString};
use std::io::IsTerminal;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group, waitid};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

/// How long the other ranks get to end by themselves after a failure, and then after SIGTERM.
const TO_NOTICE: Duration = Duration::from_millis(200);
const TO_OBEY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  weftline run -n 4 -- ./solver input.dat")]
pub struct Arguments {
    /// How many ranks to start
    #[arg(short = 'n', long = "ranks", value_name = "N")]
    ranks: NonZeroUsize,
    /// The program and its arguments. It calls `Job::join` to meet the other ranks
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    // A wrong setting is reported once, as wrong usage, rather than by every rank.
    // SAFETY: no operation is made on this context, so nothing is cached.
    unsafe { weftline::builder().allow_invalidate_cache() }.build()?;
    launch(arguments.ranks.get(), &arguments.command[0], &arguments.command[1..])
}

/// Each rank leads a process group. It is not reaped before the end, so the group's id stays its own.
struct Ranks(Vec<Child>);

pub fn launch(ranks: usize, program: &OsStr, arguments: &[OsString]) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("weftline-").tempdir().context("cannot make a rendezvous folder")?;
    let mut signals = Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGHUP])?;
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
            bail!("ended by signal {signal}");
        }
        let failed =
            started.0.iter().enumerate().find_map(|(rank, child)| {
                Some((rank, status(child).filter(|status| status.exit_status() != Some(0))?))
            });
        if let Some((rank, status)) = failed {
            started.wait(TO_NOTICE);
            match (status.exit_status(), status.terminating_signal()) {
                (Some(code), _) => bail!("rank {rank} exited with status {code}"),
                (None, signal) => bail!("rank {rank} was killed by signal {}", signal.unwrap_or(0)),
            }
        }
        if started.have_ended() {
            break;
        }
    }
    started.0.drain(..).try_for_each(|mut child| child.wait().map(drop))?;
    Ok(())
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
