//! Results as a table or as JSON lines, with a progress bar when standard error is a terminal.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::row::Row;
use super::saved::Baseline;
use super::trial::Trial;
use crate::output;

pub struct Report {
    json: bool,
    bar: ProgressBar,
    heading: String,
    pub rows: Vec<Row>,
    /// The results to compare with, if any.
    pub old: Baseline,
}

impl Report {
    pub fn new(json: bool, old: Vec<Row>) -> Self {
        Self { json, bar: ProgressBar::hidden(), heading: String::new(), rows: Vec::new(), old: Baseline::new(old) }
    }

    pub fn expect(&mut self, trials: usize) {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").unwrap_or(ProgressStyle::default_bar());
        self.bar = ProgressBar::new(trials as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    }

    pub fn begin(&self, trial: &Trial) {
        self.bar.set_message(format!("{} {}, {}", trial.transport, trial.test, output::size(trial.size)));
    }

    pub fn note(&self, text: &str) {
        self.bar.suspend(|| output::complain(&format!("{text}\n")));
    }

    pub fn add(&mut self, mut row: Row) -> Result<()> {
        row.old_mean_us = self.old.find(&row).map(|old| old.mean_us);
        let text = if self.json { serde_json::to_string(&row)? + "\n" } else { self.tabulate(&row) };
        self.rows.push(row);
        self.bar.inc(1);
        self.bar.suspend(|| output::print(&text))
    }

    fn tabulate(&mut self, row: &Row) -> String {
        let mut cells = vec![("size", output::size(row.setup.size)), ("mean us", format!("{:.3}", row.mean_us))];
        if let Some(flow) = &row.flow {
            cells.push(("messages/s", format!("{:.0}", flow.messages_per_s)));
            cells.extend([("MB/s", format!("{:.1}", flow.megabytes_per_s)), ("window", flow.window.to_string())]);
        }
        if let Some(at) = &row.percentiles {
            cells.extend([("p50 us", format!("{:.3}", at.p50_us)), ("p99 us", format!("{:.3}", at.p99_us))]);
        }
        if !self.old.rows.is_empty() {
            cells.push(("old mean us", row.old_mean_us.map_or("-".into(), |old| format!("{old:.3}"))));
            cells.push(("change", row.old_mean_us.map_or("-".into(), |old| change(old, row.mean_us))));
        }
        let (names, values): (String, String) =
            cells.iter().map(|(name, value)| (format!(" {name:>12}"), format!(" {value:>12}"))).unzip();
        let label = row.setup.label.as_ref().map_or(String::new(), |label| format!("{label}: "));
        let title = output::one_line(&format!("{label}{} {}", row.setup.transport, row.setup.title()));
        let heading = format!("{title}\n{names}\n");
        let before = std::mem::replace(&mut self.heading, heading);
        let gap = if before.is_empty() { "" } else { "\n" };
        if before == self.heading { values + "\n" } else { format!("{gap}{}{values}\n", self.heading) }
    }
}

fn change(old_us: f64, new_us: f64) -> String {
    match old_us.max(new_us) / old_us.min(new_us) {
        ..1.005 => "same".into(),
        factor => format!("{factor:.2}x {}", if new_us < old_us { "faster" } else { "slower" }),
    }
}
