//! `weftline exec` and `weftline env`: running a program that was written for MPI, UCX or libfabric over weftline.

mod launch;
mod recipe;
mod stack;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;

use anyhow::Result;

use self::launch::Launch;
use self::recipe::{Recipe, Variables};
use self::stack::Stack;
use crate::{Exit, Usage, output};

const EXEC_EXAMPLES: &str = "Examples:
  weftline exec -- mpirun -n 4 ./program
  weftline exec -- srun python solver.py
  weftline exec --via libfabric -- mpiexec -n 4 ./program";

const ENV_EXAMPLES: &str = "Examples:
  eval \"$(weftline env)\"              # for the MPI on the path
  eval \"$(weftline env ./program)\"    # for the MPI that a program is linked with";

/// The interface through which a program reaches weftline.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Route {
    /// weftline takes the place of UCX's libucp
    Ucx,
    /// weftline is a provider of libfabric
    Libfabric,
}

impl std::fmt::Display for Route {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if *self == Self::Ucx { "ucx" } else { "libfabric" })
    }
}

#[derive(clap::Args)]
struct Choice {
    /// The route; by default ucx, which is the faster, if the MPI has it
    #[arg(long)]
    via: Option<Route>,
    /// Go on with a warning where one of your own variables or options may choose another stack
    #[arg(long)]
    force: bool,
}

#[derive(clap::Args)]
#[command(after_help = EXEC_EXAMPLES)]
pub struct ExecArguments {
    #[command(flatten)]
    choice: Choice,
    /// A launcher or a program, with its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(after_help = ENV_EXAMPLES)]
pub struct EnvArguments {
    #[command(flatten)]
    choice: Choice,
    /// A launcher or a program that shows which MPI is meant; it is not run
    #[arg(trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

/// The recipe of the best route that is open, after its notes have been printed.
fn choose(choice: &Choice, launch: &Launch, own: &Variables) -> Result<Recipe> {
    let stack = Stack::of(launch).map_err(Usage)?;
    let mut refusals = String::new();
    for route in [Route::Ucx, Route::Libfabric].into_iter().filter(|&route| choice.via.is_none_or(|via| via == route)) {
        match Recipe::new(route, &stack, own, &launch.assignments()) {
            Ok(recipe) if recipe.conflicts.is_empty() || choice.force => {
                let kept = recipe.conflicts.iter().map(|it| format!("{it}, so the program may not run on weftline"));
                kept.chain(recipe.notes.clone()).for_each(|note| output::complain(&format!("weftline: {note}\n")));
                return Ok(recipe);
            }
            Ok(recipe) => refusals += &format!("\n  via {route}: {}", recipe.conflicts.join("; ")),
            Err(why) => refusals += &format!("\n  via {route}: {why}"),
        }
    }
    Err(Usage(format!("{stack} cannot run over weftline:{refusals}")).into())
}

pub fn exec(arguments: &ExecArguments) -> Result<()> {
    let (launch, own) = (Launch::new(&arguments.command), recipe::own_variables());
    let mut variables = choose(&arguments.choice, &launch, &own)?.variables;
    let words = launch.forward(&own, &mut variables);
    let cause = std::process::Command::new(&words[0]).args(&words[1..]).envs(variables).exec();
    let status = if cause.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 };
    Err(Exit { status, message: Some(format!("cannot run {}: {cause}", words[0].display())) }.into())
}

pub fn env(arguments: &EnvArguments) -> Result<()> {
    let own = recipe::own_variables();
    let mut variables = choose(&arguments.choice, &Launch::new(&arguments.command), &own)?.variables;
    launch::list_for_open_mpi(&own, &mut variables);
    let mut script = String::new();
    for (name, value) in variables {
        let value = value.to_str().filter(|value| output::one_line(value) == *value);
        let value = value.ok_or_else(|| Usage(format!("{name} would hold what is not text; use `weftline exec`")))?;
        script += &format!("export {name}={}\n", shlex::try_quote(value)?);
    }
    output::print(&script)
}
