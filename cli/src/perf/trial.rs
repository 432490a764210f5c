//! One measurement: fresh workers, a warm-up, and a timed round. Each thread has a partner in the other process.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use weftline::Worker;

use super::control::Control;
use super::link::Link;
use super::side::Side;

/// How long a round takes when no count is given.
const ROUND_TIME: Duration = Duration::from_millis(200);
/// A stream keeps at most this many messages in flight, and beyond two, at most this many bytes.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    /// Tagged ping-pong; the time is half a round trip
    TagLatency,
    /// Tagged messages one way, until the receiver has the last
    TagStream,
    /// Ping-pong of active messages; half a round trip
    AmLatency,
    /// Active messages one way, until the handler has had the last
    AmStream,
    /// Ping-pong of puts into memory that is watched; half a round trip
    PutLatency,
    /// Puts, until a flush has finished
    PutStream,
    /// One get at a time; a whole round trip
    GetLatency,
    /// Gets, until the last has arrived
    GetStream,
    /// One 64-bit fetch-add at a time; a whole round trip
    FetchAddLatency,
}

impl Test {
    pub fn is_stream(self) -> bool {
        matches!(self, Self::TagStream | Self::AmStream | Self::PutStream | Self::GetStream)
    }

    pub fn is_one_sided(self) -> bool {
        !matches!(self, Self::TagLatency | Self::TagStream | Self::AmLatency | Self::AmStream)
    }

    /// How many messages one iteration's time is shared among.
    pub fn messages_each(self) -> u64 {
        if matches!(self, Self::TagLatency | Self::AmLatency | Self::PutLatency) { 2 } else { 1 }
    }

    pub fn takes(self, size: usize) -> bool {
        match self {
            Self::FetchAddLatency => size == 8,
            Self::PutLatency => size > 0,
            _ => true,
        }
    }
}

impl std::fmt::Display for Test {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.to_possible_value().unwrap_or_default().get_name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ThreadMode {
    /// All threads use one worker
    SharedWorker,
    /// Each thread has a worker, on one context
    WorkerEach,
    /// Each thread has a context
    ContextEach,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub transport: String,
    pub test: Test,
    pub size: usize,
    pub verify: bool,
    pub threads: u16,
    pub thread_mode: ThreadMode,
}

impl Trial {
    pub fn window(&self) -> usize {
        if self.test.is_stream() { (WINDOW_BYTES / self.size.max(1)).clamp(2, WINDOW) } else { 1 }
    }

    /// A worker for each thread, or the one that they share.
    fn open(&self) -> Result<Vec<Worker>> {
        // The transport is opened alone, since another may take its place, but only if the user's list allows it.
        let listed = weftline::context()?.settings().iter().any(|setting| {
            setting.name == "WEFTLINE_TRANSPORTS"
                && weftline_core::settings::list(&setting.value.to_lowercase())
                    .any(|name| name == "all" || name == self.transport)
        });
        if !listed {
            return Err(anyhow!("{} cannot be used: WEFTLINE_TRANSPORTS leaves it out", self.transport));
        }
        let context = || weftline::builder().set("WEFTLINE_TRANSPORTS", &self.transport).build();
        let common = context()?;
        let worker =
            |_| if self.thread_mode == ThreadMode::ContextEach { context()?.worker() } else { common.worker() };
        Ok((0..if self.thread_mode == ThreadMode::SharedWorker { 1 } else { self.threads })
            .map(worker)
            .collect::<Result<_, _>>()?)
    }
}

pub struct Measured {
    /// For each thread.
    pub iterations: u64,
    /// Until the slowest thread had finished.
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

/// Runs `work` on each item, on a thread each if there are several.
fn side_by_side<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let items: Vec<I> = items.into_iter().collect();
    if items.len() == 1 {
        return items.into_iter().map(work).collect();
    }
    std::thread::scope(|scope| {
        let start =
            |item| std::thread::Builder::new().spawn_scoped(scope, || work(item)).context("cannot start a thread");
        let threads: Vec<_> = items.into_iter().map(start).collect::<Result<_>>()?;
        threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?).collect()
    })
}

/// Leads a round of `count` iterations on every side, and returns its time.
fn round<L: Link>(sides: &mut [Side<L>], count: u64) -> Result<Duration> {
    let barrier = Barrier::new(sides.len());
    let spans = side_by_side(sides, |side| {
        let announced = side.announce(count);
        barrier.wait();
        let start = Instant::now();
        announced.and_then(|()| side.run(count)).map(|()| (start, Instant::now()))
    })?;
    let (start, end) = spans.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).context("there is no thread")?;
    Ok(end - start)
}

/// How many iterations take `ROUND_TIME`.
fn calibrate<L: Link>(sides: &mut [Side<L>]) -> Result<u64> {
    let mut count = 2;
    loop {
        let time = round(sides, count)?;
        if time >= ROUND_TIME / 16 {
            return Ok(((count as f64 * ROUND_TIME.div_duration_f64(time)) as u64).max(4));
        }
        count *= 3;
    }
}

/// What this process does in a trial: lead it, perhaps with a given count, or serve.
#[derive(Clone, Copy)]
enum Role {
    Lead(Option<u64>),
    Serve,
}

fn play<L: Link>(links: Vec<L>, addresses: &[String], trial: &Trial, role: Role) -> Result<Option<Measured>> {
    anyhow::ensure!(!addresses.is_empty(), "the other process has no worker");
    let seats = (0..).zip(links).zip(addresses.iter().cycle());
    let mut sides = side_by_side(seats, |((thread, link), address)| {
        Side::new(link, thread, address, trial, matches!(role, Role::Lead(_)))
    })?;
    let Role::Lead(iterations) = role else {
        return side_by_side(sides, |mut side| side.follow()).map(|_| None);
    };
    let iterations = iterations.map_or_else(|| calibrate(&mut sides), Ok)?;
    round(&mut sides, iterations.div_ceil(10))?;
    let (time, mut samples) = (round(&mut sides, iterations)?, Histogram::new(3)?);
    sides.iter().try_for_each(|side| samples.add(&side.samples))?;
    side_by_side(sides, |mut side| side.announce(0))?;
    Ok(Some(Measured { iterations, time, samples }))
}

fn play_with(mut workers: Vec<Worker>, addresses: &[String], trial: &Trial, role: Role) -> Result<Option<Measured>> {
    match workers.pop_if(|_| trial.thread_mode == ThreadMode::SharedWorker) {
        Some(worker) => play(vec![worker.into_shared()?; trial.threads.into()], addresses, trial, role),
        None => play(workers, addresses, trial, role),
    }
}

fn addresses(workers: &[Worker]) -> Vec<String> {
    workers.iter().map(|worker| worker.address().to_string()).collect()
}

pub fn lead(control: &mut Control, trial: &Trial, iterations: Option<u64>) -> Result<Measured> {
    let workers = trial.open()?;
    control.send(&(trial, addresses(&workers)))?;
    let answer: Result<Vec<String>, String> = control.receive()?.context("the other process has gone")?;
    let theirs = answer.map_err(|why| anyhow!("the other process: {why}").context(NotConnected))?;
    play_with(workers, &theirs, trial, Role::Lead(iterations))?.context("nothing was measured")
}

/// Serves trials until the leader hangs up.
pub fn serve(control: &mut Control) -> Result<()> {
    while let Some((trial, theirs)) = control.receive::<(Trial, Vec<String>)>()? {
        let workers = trial.open();
        control.send(&workers.as_deref().map(addresses).map_err(|why| format!("{why:#}")))?;
        match workers.map(|workers| play_with(workers, &theirs, &trial, Role::Serve)) {
            Ok(Err(error)) if !error.is::<NotConnected>() => return Err(error.context("the serving process")),
            // The leader has been told, or finds the same.
            _ => {}
        }
    }
    Ok(())
}
