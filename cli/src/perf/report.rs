//! Results as a table or as JSON lines, with a progress bar when standard error is a terminal.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::trial::{Measured, Test, ThreadMode, Trial};
use crate::output;

#[derive(Serialize)]
struct Row<'a> {
    format: u32,
    transport: &'a str,
    test: Test,
    size: usize,
    iterations: u64,
    threads: u16,
    thread_mode: ThreadMode,
    verified: bool,
    mean_us: f64,
    #[serde(flatten)]
    percentiles: Option<Percentiles>,
    #[serde(flatten)]
    flow: Option<Flow>,
}

#[derive(Serialize)]
struct Percentiles {
    p50_us: f64,
    p99_us: f64,
    samples: u64,
}

#[derive(Serialize)]
struct Flow {
    messages_per_s: f64,
    megabytes_per_s: f64,
    window: usize,
}

pub struct Report {
    json: bool,
    bar: ProgressBar,
    /// The transport and the test of the last heading.
    heading: Option<(String, Test)>,
}

impl Report {
    pub fn new(json: bool, trials: usize) -> Self {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}").unwrap_or(ProgressStyle::default_bar());
        Self {
            json,
            bar: ProgressBar::new(trials as u64).with_style(style).with_finish(ProgressFinish::AndClear),
            heading: None,
        }
    }

    pub fn begin(&self, trial: &Trial) {
        self.bar.set_message(format!("{} {}, {}", trial.transport, trial.test, output::size(trial.size)));
    }

    pub fn skip(&self, transport: &str, why: &anyhow::Error) {
        self.bar.suspend(|| output::complain(&format!("skipped {transport}: {why:#}\n")));
    }

    pub fn add(&mut self, trial: &Trial, measured: &Measured) -> Result<()> {
        let each = trial.test.messages_each() as f64;
        let mean_us = measured.time.as_secs_f64() * 1e6 / measured.iterations as f64 / each;
        let at = |quantile| measured.samples.value_at_quantile(quantile) as f64 / 1e3 / each;
        let samples = measured.samples.len();
        let messages_per_s = f64::from(trial.threads) * 1e6 / mean_us;
        let megabytes_per_s = messages_per_s * trial.size as f64 / 1e6;
        let row = Row {
            format: output::FORMAT,
            transport: &trial.transport,
            test: trial.test,
            size: trial.size,
            iterations: measured.iterations,
            threads: trial.threads,
            thread_mode: trial.thread_mode,
            verified: trial.verify,
            mean_us,
            percentiles: (samples > 0).then(|| Percentiles { p50_us: at(0.5), p99_us: at(0.99), samples }),
            flow: trial.test.is_stream().then(|| Flow { messages_per_s, megabytes_per_s, window: trial.window() }),
        };
        let text = if self.json { serde_json::to_string(&row)? + "\n" } else { self.tabulate(&row) };
        self.bar.inc(1);
        self.bar.suspend(|| output::print(&text))
    }

    fn tabulate(&mut self, row: &Row<'_>) -> String {
        let line = |cells: [&str; 5]| {
            cells.iter().map(|cell| format!("{cell:>13}")).collect::<String>().trim_end().to_owned() + "\n"
        };
        let mut text = String::new();
        let (heading, before) = ((row.transport.to_owned(), row.test), self.heading.take());
        if before.as_ref() != Some(&heading) {
            text += &format!("{}{} {}\n", if before.is_some() { "\n" } else { "" }, row.transport, row.test);
            text += &line(match row.flow {
                Some(_) => ["size", "mean us", "messages/s", "MB/s", "window"],
                None => ["size", "mean us", "p50 us", "p99 us", ""],
            });
        }
        self.heading = Some(heading);
        let [a, b, c] = match (&row.flow, &row.percentiles) {
            (Some(flow), _) => {
                [format!("{:.0}", flow.messages_per_s), format!("{:.1}", flow.megabytes_per_s), flow.window.to_string()]
            }
            (None, Some(at)) => [format!("{:.3}", at.p50_us), format!("{:.3}", at.p99_us), String::new()],
            (None, None) => Default::default(),
        };
        text + &line([&output::size(row.size), &format!("{:.3}", row.mean_us), &a, &b, &c])
    }
}
