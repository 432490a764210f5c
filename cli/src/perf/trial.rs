//! One measurement: fresh workers, a warm-up, and a timed round. The leader announces each round's count.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use weftline::{Pattern, PeerId, Tag, Worker};

use super::control::Control;
use super::tagged;

/// Carries a round's count to the server, and an empty answer back.
const ROUND: Tag = Tag(1);
/// How long a round takes when no count is given.
const ROUND_TIME: Duration = Duration::from_millis(200);
/// One round trip in this many, at most, is timed by itself. It is prime, so as to meet every phase of a ring.
const SAMPLE_EVERY: u64 = 61;
/// A stream keeps at most this many messages in flight, and beyond two, at most this many bytes.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    /// Tagged ping-pong; the time is half a round trip
    TagLatency,
    /// Tagged messages one way, until the receiver has the last
    TagStream,
}

impl Test {
    pub fn is_stream(self) -> bool {
        matches!(self, Self::TagStream)
    }

    /// How many messages one iteration's time is shared among.
    pub fn messages_each(self) -> u64 {
        if self == Self::TagLatency { 2 } else { 1 }
    }
}

impl std::fmt::Display for Test {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.to_possible_value().unwrap_or_default().get_name())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub transport: String,
    pub test: Test,
    pub size: usize,
    pub verify: bool,
}

impl Trial {
    pub fn window(&self) -> usize {
        if self.test.is_stream() { (WINDOW_BYTES / self.size.max(1)).clamp(2, WINDOW) } else { 1 }
    }
}

pub struct Measured {
    pub iterations: u64,
    pub time: Duration,
    /// Nanoseconds of single iterations; empty for a stream.
    pub samples: Histogram<u32>,
}

/// Marks an error from before anything was measured.
#[derive(Debug)]
pub struct NotConnected;

impl std::fmt::Display for NotConnected {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("not connected")
    }
}

/// One side of a trial.
pub struct Side {
    pub worker: Worker,
    pub peer: PeerId,
    pub trial: Trial,
    pub leads: bool,
    /// The number of the round's first iteration, which seeds its bytes.
    pub first: u64,
    pub buffers: Vec<Vec<u8>>,
    samples: Histogram<u32>,
}

impl Side {
    fn new(mut worker: Worker, address: &str, trial: &Trial, leads: bool) -> Result<Self> {
        let peer = worker.add_peer(&address.parse()?);
        worker.endpoint(peer)?.connect().context(NotConnected)?;
        let buffers = (0..trial.window().max(2)).map(|_| crate::pattern::buffer(trial.size)).collect::<Result<_>>()?;
        Ok(Self { worker, peer, trial: trial.clone(), leads, first: 0, buffers, samples: Histogram::new(3)? })
    }

    pub fn pattern(&self, tag: Tag) -> Pattern {
        Pattern::tagged(tag).source(self.peer)
    }

    /// The round cut into windows: the number of each one's first iteration, and its length.
    pub fn batches(&self, count: u64) -> impl Iterator<Item = (u64, usize)> + use<> {
        let (window, end) = (self.trial.window(), self.first + count);
        (self.first..end).step_by(window).map(move |first| (first, (end - first).min(window as u64) as usize))
    }

    /// Runs `iteration` for each number of the round, and times a few of the runs.
    #[inline]
    pub fn repeat(&mut self, count: u64, mut iteration: impl FnMut(&mut Self, u64) -> Result<()>) -> Result<()> {
        let every = if self.leads { (count / 100).clamp(1, SAMPLE_EVERY) } else { u64::MAX };
        let mut until_sample = every;
        for number in self.first..self.first + count {
            until_sample -= 1;
            let start = (until_sample == 0).then(Instant::now);
            iteration(self, number)?;
            if let Some(start) = start {
                self.samples.record(start.elapsed().as_nanos() as u64)?;
                until_sample = every;
            }
        }
        Ok(())
    }

    fn run(&mut self, count: u64) -> Result<()> {
        match self.trial.test {
            Test::TagLatency => tagged::ping_pong(self, count)?,
            Test::TagStream if self.leads => tagged::send_stream(self, count)?,
            Test::TagStream => tagged::receive_stream(self, count)?,
        }
        self.first += count;
        Ok(())
    }

    /// Leads a round of `count` iterations, and returns its time. A count of 0 dismisses the server.
    fn round(&mut self, count: u64) -> Result<Duration> {
        self.worker.send(self.peer, ROUND, &count.to_le_bytes())?;
        self.worker.recv(self.pattern(ROUND), &mut [])?;
        self.samples.reset();
        let start = Instant::now();
        if count > 0 {
            self.run(count)?;
        }
        Ok(start.elapsed())
    }

    fn follow(&mut self) -> Result<()> {
        loop {
            let mut count = [0; 8];
            self.worker.recv(self.pattern(ROUND), &mut count)?;
            self.worker.send(self.peer, ROUND, &[])?;
            match u64::from_le_bytes(count) {
                0 => return Ok(()),
                count => self.run(count)?,
            }
        }
    }

    /// How many iterations take `ROUND_TIME`.
    fn calibrate(&mut self) -> Result<u64> {
        let mut count = 2;
        loop {
            let time = self.round(count)?;
            if time >= ROUND_TIME / 16 {
                return Ok(((count as f64 * ROUND_TIME.div_duration_f64(time)) as u64).max(4));
            }
            count *= 3;
        }
    }
}

fn open(trial: &Trial) -> Result<Worker> {
    let allowed = weftline::context()?.transports();
    if let Some(why) =
        allowed.into_iter().find(|known| known.name == trial.transport).and_then(|known| known.unavailable)
    {
        return Err(anyhow!("{} cannot be used: {why}", trial.transport));
    }
    Ok(weftline::builder().set("WEFTLINE_TRANSPORTS", &trial.transport).build()?.worker()?)
}

pub fn lead(control: &mut Control, trial: &Trial, iterations: Option<u64>) -> Result<Measured> {
    let worker = open(trial)?;
    control.send(&(trial, worker.address().to_string()))?;
    let answer: Result<String, String> = control.receive()?.context("the other process has gone")?;
    let address = answer.map_err(|why| anyhow!("the other process: {why}").context(NotConnected))?;
    let mut side = Side::new(worker, &address, trial, true)?;
    let iterations = iterations.map_or_else(|| side.calibrate(), Ok)?;
    side.round(iterations.div_ceil(10))?;
    let time = side.round(iterations)?;
    let samples = side.samples.clone();
    side.round(0)?;
    Ok(Measured { iterations, time, samples })
}

/// Serves trials until the leader hangs up.
pub fn serve(control: &mut Control) -> Result<()> {
    while let Some((trial, address)) = control.receive::<(Trial, String)>()? {
        let worker = open(&trial);
        control.send(&worker.as_ref().map(|worker| worker.address().to_string()).map_err(|why| format!("{why:#}")))?;
        let Ok(worker) = worker else { continue };
        match Side::new(worker, &address, &trial, false) {
            // The leader finds the same, and says so.
            Err(error) if error.is::<NotConnected>() => {}
            side => side.and_then(|mut side| side.follow()).context("the serving process")?,
        }
    }
    Ok(())
}
