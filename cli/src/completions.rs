//! `weftline completions`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Command, output};

const EXAMPLES: &str = "Examples:
  source <(weftline completions bash)
  weftline completions zsh > ~/.zfunc/_weftline    # a folder in $fpath
  weftline completions fish > ~/.config/fish/completions/weftline.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The shell to complete in
    shell: Shell,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut Command::command(), "weftline", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}
