//! Files of results, for `--load` and `--compare`: reading one, and finding in it the result to compare with.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Deserializer, Value};

use super::row::{Row, Setup};
use crate::{Usage, output};

/// More than any run prints, so that a wrong file is not read for ever.
const LONGEST_FILE: u64 = 16 << 20;

/// Reads the file that `flag` names.
pub fn load(flag: &str, path: &Path) -> Result<Vec<Row>> {
    read(path).map_err(|why| Usage(format!("{flag}: cannot read {}: {why:#}", path.display())).into())
}

fn read(path: &Path) -> Result<Vec<Row>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LONGEST_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LONGEST_FILE, "it is longer than {}", output::size(LONGEST_FILE as usize));
    let (text, encoding, damaged) = encoding_rs::UTF_8.decode(&bytes);
    if damaged {
        let line = line_at(&text, text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
        bail!("line {line} is not {} text; save the file as UTF-8", encoding.name());
    }
    // Files that `cat` has joined keep their byte order marks.
    let rows = parse(&text.replace("\n\u{feff}", "\n"))?;
    ensure!(!rows.is_empty(), "it holds no results; `weftline perf --json` prints them");
    Ok(rows)
}

/// Takes objects one after another or in an array, on one line each or indented, as `jq` and Python rewrite them.
fn parse(text: &str) -> Result<Vec<Row>> {
    let mut values = Deserializer::from_str(text).into_iter::<Value>();
    let mut rows = Vec::new();
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_ascii_start().len();
        let refusal = || format!("line {} is no result of `perf --json`", line_at(text, start));
        match values.next().transpose().context("it is not one whole JSON object").with_context(refusal)? {
            None => return Ok(rows),
            Some(Value::Array(items)) => {
                for (number, item) in (1..).zip(items) {
                    rows.push(Row::from_json(item).with_context(|| format!("item {number} of {}", refusal()))?);
                }
            }
            Some(object) => rows.push(Row::from_json(object).with_context(refusal)?),
        }
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

/// The results to compare with, indexed by what they measured.
pub struct Baseline {
    pub rows: Vec<Row>,
    /// The position in `rows` of the last result with each setup, whatever its window.
    by_setup: HashMap<Setup, usize>,
    /// The same for each setup and window. `None` stands for the results that give no window.
    by_window: HashMap<(Setup, Option<usize>), usize>,
}

impl Baseline {
    pub fn new(rows: Vec<Row>) -> Self {
        let by_setup = rows.iter().map(|row| row.setup.clone()).zip(0..).collect();
        let by_window = rows.iter().map(|row| (row.setup.clone(), row.window())).zip(0..).collect();
        Self { rows, by_setup, by_window }
    }

    /// The last result that measured the same as `row`. A stream's window counts, where both give it.
    pub fn find(&self, row: &Row) -> Option<&Row> {
        let with_window = |window| self.by_window.get(&(row.setup.clone(), window));
        let position = match row.window() {
            None => self.by_setup.get(&row.setup),
            window => with_window(window).max(with_window(None)),
        };
        position.map(|&position| &self.rows[position])
    }
}
