//! Printing: each piece of text in one write, so that ranks do not mix their lines, and never a panic.

use std::io::{self, Write};

/// The version of every JSON object that the command prints.
pub const FORMAT: u32 = 1;

/// Whoever read the output has closed it, as `head` does.
#[derive(Debug)]
pub struct ReaderLeft;

impl std::fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the output was closed")
    }
}

impl std::error::Error for ReaderLeft {}

pub fn print(text: &str) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        other => other.map_err(|cause| anyhow::anyhow!("cannot write the output: {cause}")),
    }
}

pub fn complain(text: &str) {
    // There is nowhere left to report a failure to.
    let _ = io::stderr().write_all(text.as_bytes());
}

/// `4 KiB` where that is exact, and otherwise bytes.
pub fn size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|&(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift));
    unit.map_or(format!("{bytes} B"), |(shift, name)| format!("{} {name}", bytes >> shift))
}
