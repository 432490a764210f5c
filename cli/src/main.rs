//! The `weftline` command. It exits 0 on success, 1 on failure, and 2 on wrong usage or settings.

mod check;
mod completions;
mod info;
mod output;
mod pattern;
mod perf;
mod run;

use std::process::ExitCode;

use clap::Parser;
use weftline::ErrorKind;

const EXAMPLES: &str = "Examples:
  weftline info                  # what can be used on this host
  weftline perf                  # how fast it is
  mpirun weftline check          # whether a cluster works
  weftline run -n 4 -- ./solver

Settings are WEFTLINE_* variables; `weftline info` lists them.";

/// Measure, inspect and test weftline's transports.
#[derive(Parser)]
#[command(name = "weftline", version, after_help = EXAMPLES)]
enum Command {
    /// Measure latency, message rate and bandwidth between two processes
    Perf(perf::Arguments),
    /// Show each transport and device, or why it cannot be used, and every setting
    Info(info::Arguments),
    /// Connect every rank to every other, verify what they exchange, and explain the paths
    Check(check::Arguments),
    /// Start local ranks of a program, and end them all when one fails
    Run(run::Arguments),
    /// Print the script with which a shell completes this command
    Completions(completions::Arguments),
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

fn main() -> ExitCode {
    // uDAPL's providers would report on standard output, and the library cannot say this once there are threads.
    if cfg!(feature = "udapl") && std::env::var_os("DAPL_DBG_TYPE").is_none() {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("DAPL_DBG_TYPE", "0") };
    }
    let outcome = match Command::parse() {
        Command::Perf(arguments) => perf::main(&arguments),
        Command::Info(arguments) => info::main(&arguments),
        Command::Check(arguments) => check::main(&arguments),
        Command::Run(arguments) => run::main(&arguments),
        Command::Completions(arguments) => completions::main(&arguments),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.is::<output::ReaderLeft>() {
        return ExitCode::SUCCESS;
    }
    output::complain(&format!("weftline: {error:#}\n"));
    let bad_setting = error.downcast_ref::<weftline::Error>().is_some_and(|error| error.kind() == ErrorKind::Setting);
    ExitCode::from(if bad_setting || error.is::<Usage>() { 2 } else { 1 })
}
