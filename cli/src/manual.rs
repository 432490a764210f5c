//! `weftline manual`, with which `make install` writes the man pages.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::Command;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder for the pages of section 1
    folder: PathBuf,
}

pub fn main(Arguments { folder }: &Arguments) -> Result<()> {
    clap_mangen::generate_to(Command::command(), folder)
        .with_context(|| format!("cannot write to {}", folder.display()))
}
