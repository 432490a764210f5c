//! One measurement: fresh workers, a warm-up, and a timed round. Each thread has a partner in the other process.

use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use hdrhistogram::Histogram;
use weftline::Worker;

use super::control::Control;
use super::fan_in;
use super::link::Link;
use super::side::Side;
use super::trial::{Measured, NotConnected, Test, ThreadMode, Trial};

/// How long a round takes when no count is given.
const ROUND_TIME: Duration = Duration::from_millis(200);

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
fn calibrate(window: u64, mut round: impl FnMut(u64) -> Result<Duration>) -> Result<u64> {
    // The first round also pays for pages and credit.
    let mut count = window.max(2);
    round(count)?;
    loop {
        let time = round(count)?;
        if time >= ROUND_TIME / 16 {
            return Ok(((count as f64 * ROUND_TIME.div_duration_f64(time)) as u64).max(4).next_multiple_of(window));
        }
        count *= 3;
    }
}

/// How long a trial runs.
#[derive(Clone, Copy)]
pub struct Length {
    /// Without them, it runs for `ROUND_TIME`.
    pub iterations: Option<u64>,
    /// The least time of the warm-up.
    pub warm_up: Duration,
}

/// Warms up, and returns the count and the time of one more round.
fn measure(trial: &Trial, length: Length, mut round: impl FnMut(u64) -> Result<Duration>) -> Result<(u64, Duration)> {
    let window = trial.window() as u64;
    let count = length.iterations.map_or_else(|| calibrate(window, &mut round), Ok)?;
    let warm_up_count = count.div_ceil(10).max(window.min(count));
    let mut warmed = round(warm_up_count)?;
    while warmed < length.warm_up {
        warmed += round(warm_up_count)?;
    }
    Ok((count, round(count)?))
}

/// What this process does in a trial: lead it, or serve.
#[derive(Clone, Copy)]
enum Role {
    Lead(Length),
    Serve,
}

fn play<L: Link>(links: Vec<L>, addresses: &[String], trial: &Trial, role: Role) -> Result<Option<Measured>> {
    anyhow::ensure!(!addresses.is_empty(), "the other process has no worker");
    let seats = (0..).zip(links).zip(addresses.iter().cycle());
    let mut sides = side_by_side(seats, |((thread, link), address)| {
        Side::new(link, thread, address, trial, matches!(role, Role::Lead(_)))
    })?;
    let Role::Lead(length) = role else {
        return side_by_side(sides, |mut side| side.follow()).map(|_| None);
    };
    let (iterations, time) = measure(trial, length, |count| round(&mut sides, count))?;
    let mut samples = Histogram::new(3)?;
    sides.iter().try_for_each(|side| samples.add(&side.samples))?;
    side_by_side(sides, |mut side| side.announce(0))?;
    Ok(Some(Measured { iterations, time, samples }))
}

fn play_with(mut workers: Vec<Worker>, addresses: &[String], trial: &Trial, role: Role) -> Result<Option<Measured>> {
    if trial.test == Test::TagFanIn {
        let worker = workers.pop().context("there is no worker")?;
        let Role::Lead(length) = role else { return fan_in::send(worker, addresses, trial).map(|()| None) };
        let mut receiver = fan_in::Receiver::new(worker, addresses, trial)?;
        let (iterations, time) = measure(trial, length, |count| receiver.round(count))?;
        receiver.round(0)?;
        return Ok(Some(Measured { iterations, time, samples: Histogram::new(3)? }));
    }
    match workers.pop_if(|_| trial.thread_mode == ThreadMode::SharedWorker) {
        Some(worker) => play(vec![worker.into_shared()?; trial.threads.into()], addresses, trial, role),
        None => play(workers, addresses, trial, role),
    }
}

fn addresses(workers: &[Worker]) -> Vec<String> {
    workers.iter().map(|worker| worker.address().to_string()).collect()
}

/// Each of `servers` takes part.
pub fn lead(servers: &mut [Control], trial: &Trial, length: Length) -> Result<Measured> {
    let (workers, mut theirs) = (trial.open()?, Vec::new());
    for control in servers {
        control.send(&(trial, addresses(&workers)))?;
        let answer: Result<Vec<String>, String> = control.receive()?.context("the other process has gone")?;
        theirs.extend(answer.map_err(|why| anyhow!("the other process: {why}").context(NotConnected))?);
    }
    play_with(workers, &theirs, trial, Role::Lead(length))?.context("nothing was measured")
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
