//! The `weftline` command. It exits 0 on success, 1 on failure, and 2 on wrong usage or settings. `run`
//! passes on the status of the rank that has failed, and `exec` becomes its command.

mod check;
mod completions;
mod exec;
mod info;
mod inspect;
mod json_file;
mod manual;
mod matrix;
mod output;
mod pattern;
mod perf;
mod run;
mod words;

use std::process::ExitCode;
use std::sync::LazyLock;

use clap::Parser;
use weftline::ErrorKind;

const EXAMPLES: &str = "Examples:
  weftline info                  # what can be used on this host
  weftline perf                  # how fast it is
  mpirun weftline check          # whether a cluster works
  weftline exec -- mpirun ./app  # an MPI program, over weftline
  weftline inspect               # why a job hangs
  weftline run -n 4 -- ./solver

Settings are WEFTLINE_* variables; `weftline info` lists them.";

static VERSION: LazyLock<String> = LazyLock::new(|| {
    format!("{}\ntransports: {}", env!("CARGO_PKG_VERSION"), weftline::builder().transport_names().join(", "))
});

/// Run MPI programs over weftline, and measure, inspect and test its transports.
#[derive(Parser)]
#[command(name = "weftline", version, long_version = VERSION.as_str(), after_help = EXAMPLES)]
enum Command {
    /// Run an MPI launcher, or a program that uses MPI, UCX or libfabric, over weftline
    Exec(exec::ExecArguments),
    /// Print the variables that `exec` sets, for a shell script
    Env(exec::EnvArguments),
    /// Measure latency, message rate and bandwidth between two processes
    Perf(perf::Arguments),
    /// Show each transport and device, or why it cannot be used, and every setting
    Info(info::Arguments),
    /// Connect every rank to every other, verify what they exchange, and sum up the paths
    Check(check::Arguments),
    /// Show what running workers wait for, and name the likely cause of a hang
    Inspect(inspect::Arguments),
    /// Start local ranks of a program, and end them all when one fails
    Run(run::Arguments),
    /// Print the script with which a shell completes this command
    Completions(completions::Arguments),
    /// Write the man pages
    #[command(hide = true)]
    Manual(manual::Arguments),
}

/// Wrong usage that only shows once the command runs.
#[derive(Debug)]
struct Usage(String);

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// A failure with an exit status of its own. It has no message if another process has told of it.
#[derive(Debug)]
struct Exit {
    status: u8,
    message: Option<String>,
}

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.message.as_deref().unwrap_or_default())
    }
}

impl std::error::Error for Exit {}

/// Raises the soft limit on descriptors to the hard one. It is for a process that starts no program of the user's.
fn take_all_descriptors() {
    while weftline_core::limits::raise_descriptor_limit() {}
}

fn dispatch(command: Command) -> anyhow::Result<()> {
    // With a handler, output beyond `ulimit -f` is an error rather than the end of the process.
    signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default())?;
    weftline::log_to_stderr()?;
    match command {
        Command::Exec(arguments) => exec::exec(&arguments),
        Command::Env(arguments) => exec::env(&arguments),
        Command::Manual(arguments) => manual::main(&arguments),
        Command::Perf(arguments) => perf::main(&arguments),
        Command::Info(arguments) => info::main(&arguments),
        Command::Check(arguments) => check::main(&arguments),
        Command::Inspect(arguments) => inspect::main(&arguments),
        Command::Run(arguments) => run::main(&arguments),
        Command::Completions(arguments) => completions::main(&arguments),
    }
}

fn main() -> ExitCode {
    // uDAPL's providers would report on standard output, and the library cannot say this once there are threads.
    if cfg!(feature = "udapl") && std::env::var_os("DAPL_DBG_TYPE").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("DAPL_DBG_TYPE", "0") };
    }
    let Err(error) = dispatch(Command::parse()) else { return ExitCode::SUCCESS };
    if error.is::<output::ReaderLeft>() {
        return ExitCode::SUCCESS;
    }
    let exit = error.downcast_ref::<Exit>();
    if exit.is_none_or(|exit| exit.message.is_some()) {
        output::complain(&format!("weftline: {error:#}\n"));
    }
    if let Some(exit) = exit {
        return ExitCode::from(exit.status);
    }
    let bad_setting = error.downcast_ref::<weftline::Error>().is_some_and(|error| error.kind() == ErrorKind::Setting);
    ExitCode::from(if bad_setting || error.is::<Usage>() { 2 } else { 1 })
}
