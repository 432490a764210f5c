//! One result, as `--json` prints it and as `--load` and `--compare` read it back.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::trial::{Bytes, Measured, Test, ThreadMode, Trial};
use crate::output;

/// What was measured. Two results can be compared where this is equal.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Setup {
    pub transport: String,
    pub test: Test,
    pub size: usize,
    #[serde(default = "one")]
    pub threads: u16,
    #[serde(default)]
    pub thread_mode: ThreadMode,
    #[serde(default)]
    pub verified: bool,
    #[serde(default)]
    pub touched: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub senders: Option<u16>,
    /// Names the curve of a result that another program wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

fn one() -> u16 {
    1
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    format: u32,
    #[serde(flatten)]
    pub setup: Setup,
    #[serde(skip_serializing_if = "Option::is_none")]
    iterations: Option<u64>,
    pub mean_us: f64,
    #[serde(flatten)]
    pub percentiles: Option<Percentiles>,
    #[serde(flatten)]
    pub flow: Option<Flow>,
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub old_mean_us: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Percentiles {
    pub p50_us: f64,
    pub p99_us: f64,
    samples: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Flow {
    pub messages_per_s: f64,
    pub megabytes_per_s: f64,
    pub window: usize,
}

impl Setup {
    /// The test, and whatever is unusual about it.
    pub fn title(&self) -> String {
        let notes = [
            self.senders.map(|senders| format!("{senders} senders")),
            (self.threads > 1).then(|| format!("{} threads", self.threads)),
            (self.thread_mode != ThreadMode::default()).then(|| self.thread_mode.to_string()),
            self.verified.then(|| "verified".into()),
            self.touched.then(|| "touched".into()),
        ];
        notes.into_iter().flatten().fold(self.test.to_string(), |title, note| title + ", " + &note)
    }
}

impl Row {
    pub fn new(trial: &Trial, measured: &Measured) -> Self {
        let each = f64::from(trial.messages_each());
        let at = |quantile| measured.samples.value_at_quantile(quantile) as f64 / 1e3 / each;
        let samples = measured.samples.len();
        let setup = Setup {
            transport: trial.transport.clone(),
            test: trial.test,
            size: trial.size,
            threads: trial.threads,
            thread_mode: trial.thread_mode,
            verified: trial.verifies(),
            touched: trial.bytes == Bytes::Touched,
            senders: (trial.test == Test::TagFanIn).then_some(trial.senders),
            label: None,
        };
        let row = Self {
            format: output::FORMAT,
            setup,
            iterations: Some(measured.iterations),
            mean_us: measured.time.as_secs_f64() * 1e6 / measured.iterations as f64 / each,
            percentiles: (samples > 0).then(|| Percentiles { p50_us: at(0.5), p99_us: at(0.99), samples }),
            flow: None,
            old_mean_us: None,
        };
        let (messages_per_s, megabytes_per_s) = (row.messages_per_s(), row.megabytes_per_s());
        let flow = trial.test.is_stream().then(|| Flow { messages_per_s, megabytes_per_s, window: trial.window() });
        Self { flow, ..row }
    }

    fn messages_per_s(&self) -> f64 {
        f64::from(self.setup.threads) * 1e6 / self.mean_us
    }

    pub fn megabytes_per_s(&self) -> f64 {
        self.messages_per_s() * self.setup.size as f64 / 1e6
    }

    pub fn window(&self) -> Option<usize> {
        self.flow.as_ref().map(|flow| flow.window)
    }

    pub fn from_json(object: Value) -> Result<Self> {
        let Value::Object(mut object) = object else { bail!("it is not a JSON object") };
        // A data frame writes null for an empty cell, and then writes the integers of that column as 64.0.
        object.retain(|_, value| !value.is_null());
        for value in object.values_mut().filter(|value| value.is_f64()) {
            if let Some(number) = value.as_f64().filter(|&number| number as u64 as f64 == number) {
                *value = (number as u64).into();
            }
        }
        match object.get("format") {
            Some(format) if *format == output::FORMAT => {}
            Some(format) => bail!("it has format {format}, and this build reads format {}", output::FORMAT),
            None => bail!("it has no `format`"),
        }
        let row = Self::deserialize(Value::Object(object))?;
        ensure!((1e-9..1e15).contains(&row.mean_us), "`mean_us` is {:?}, which is no time", row.mean_us);
        ensure!(row.setup.threads > 0, "`threads` is 0");
        Ok(row)
    }
}
