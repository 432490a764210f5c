//! Printing: each piece of text in one write, so that ranks do not mix their lines, and never a panic.
//!
//! Text from a file, a setting or a peer cannot steer the terminal: its control characters are shown as escapes.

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
    match io::stdout().write_all(lines(text).as_bytes()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        other => other.map_err(|cause| anyhow::anyhow!("cannot write the output: {cause}")),
    }
}

/// Empties a terminal. If that fails, so does the next `print`.
pub fn clear_screen() {
    let _ = io::stdout().write_all(b"\x1b[H\x1b[2J");
}

pub fn complain(text: &str) {
    // There is nowhere left to report a failure to.
    let _ = io::stderr().write_all(lines(text).as_bytes());
}

/// `text` for one line of a table or a picture, with an escape such as `\u001b` for each character that is not text.
pub fn one_line(text: &str) -> String {
    escape(text, &[])
}

fn lines(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

/// The escapes are JSON's, so a JSON string keeps its value.
fn escape(text: &str, kept: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        // Line separators, overrides of the writing direction, and the two that XML forbids.
        let steers = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}');
        if (character.is_control() || steers) && !kept.contains(&character) {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// `4 KiB` where that is exact, and otherwise bytes.
pub fn size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|&(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift));
    unit.map_or(format!("{bytes} B"), |(shift, name)| format!("{} {name}", bytes >> shift))
}
