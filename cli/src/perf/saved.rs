//! Files of results, for `--load` and `--compare`: reading one, and finding in it the result to compare with.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};

use super::row::{Row, Setup};
use crate::{Usage, json_file};

/// More than any run prints, so that a wrong file is not read for ever.
const LONGEST_FILE: usize = 16 << 20;

/// Reads the file that `flag` names.
pub fn load(flag: &str, path: &Path) -> Result<Vec<Row>> {
    read(path).map_err(|why| Usage(format!("{flag}: cannot read {}: {why:#}", path.display())).into())
}

fn read(path: &Path) -> Result<Vec<Row>> {
    let parse = |text: &str| Row::from_json(serde_json::from_str(text)?);
    let rows = json_file::read(path, LONGEST_FILE, "result of `perf --json`", parse)?;
    ensure!(!rows.is_empty(), "it holds no results; `weftline perf --json` prints them");
    Ok(rows)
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
