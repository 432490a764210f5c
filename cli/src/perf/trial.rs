//! What one measurement is: its test, its buffers and its workers.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::ValueEnum;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use weftline::{PeerId, Worker};

use crate::pattern;

/// Unless told otherwise, a stream keeps at most this many messages in flight, and beyond two, this many bytes.
const WINDOW: (usize, usize) = (64, 1 << 20);
/// The same for a deep queue.
const DEPTH: (usize, usize) = (4096, 16 << 20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Test {
    /// Tagged ping-pong; the time is half a round trip
    TagLatency,
    /// Tagged messages one way, until the receiver has the last
    TagStream,
    /// The same, between buffers that the library has allocated
    TagLibraryStream,
    /// Tagged messages both ways at once
    TagExchange,
    /// Tagged messages from several processes to one, which names no source
    TagFanIn,
    /// A deep queue of receives, whose messages come last first
    TagPosted,
    /// A deep queue of messages, whose receives come last first
    TagUnexpected,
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
        !matches!(
            self,
            Self::TagLatency | Self::AmLatency | Self::PutLatency | Self::GetLatency | Self::FetchAddLatency
        )
    }

    pub fn is_one_sided(self) -> bool {
        matches!(self, Self::PutLatency | Self::PutStream | Self::GetLatency | Self::GetStream | Self::FetchAddLatency)
    }

    pub fn is_tagged(self) -> bool {
        !self.is_one_sided() && !matches!(self, Self::AmLatency | Self::AmStream)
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ThreadMode {
    /// All threads use one worker
    SharedWorker,
    /// Each thread has a worker, on one context
    #[default]
    WorkerEach,
    /// Each thread has a context
    ContextEach,
}

impl std::fmt::Display for ThreadMode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.to_possible_value().unwrap_or_default().get_name())
    }
}

/// What the timed loop does with a message's bytes.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bytes {
    Untouched,
    /// The sender writes them all, and the receiver reads each cache line.
    Touched,
    Verified,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Trial {
    pub transport: String,
    pub test: Test,
    pub size: usize,
    pub bytes: Bytes,
    pub window: Option<u32>,
    pub senders: u16,
    pub threads: u16,
    pub thread_mode: ThreadMode,
}

impl Trial {
    pub fn window(&self) -> usize {
        let (most, bytes) = if matches!(self.test, Test::TagPosted | Test::TagUnexpected) { DEPTH } else { WINDOW };
        let usual = (bytes / self.size.max(1)).clamp(2, most);
        if self.test.is_stream() { self.window.map_or(usual, |asked| asked as usize) } else { 1 }
    }

    /// How many messages one iteration's time is shared among.
    pub fn messages_each(&self) -> u16 {
        match self.test {
            Test::TagLatency | Test::AmLatency | Test::PutLatency | Test::TagExchange => 2,
            Test::TagFanIn => self.senders,
            _ => 1,
        }
    }

    /// How many processes take part besides the leader.
    pub fn servers(&self) -> usize {
        if self.test == Test::TagFanIn { self.senders.into() } else { 1 }
    }

    pub fn verifies(&self) -> bool {
        self.bytes == Bytes::Verified
    }

    pub fn buffers(&self, count: usize) -> Result<Vec<Vec<u8>>> {
        // Each allocation might succeed, and the kernel then kill some process for their sum.
        let all = count as u128 * self.size as u128 * u128::from(self.threads);
        let fits = all * (1 + self.servers() as u128) <= host_memory();
        ensure!(fits, "cannot allocate {all} bytes of buffers in each process; lower --size, --window or --threads");
        (0..count).map(|_| pattern::buffer(self.size)).collect()
    }

    /// Writes the messages that are numbered from `first`.
    pub fn fill(&self, first: u64, buffers: &mut [Vec<u8>]) {
        for (number, buffer) in (first..).zip(buffers) {
            if self.verifies() { pattern::fill(buffer, number) } else { buffer.fill(number as u8) }
        }
    }

    /// Reads them. Verified ones are wiped, so that a transfer that does nothing shows.
    pub fn check(&self, first: u64, buffers: &mut [Vec<u8>]) -> Result<()> {
        (first..).zip(buffers).try_for_each(|(number, buffer)| match self.verifies() {
            true => pattern::verify(buffer, self.size, number).map(|()| buffer.fill(0)),
            false => pattern::skim(buffer, number as u8),
        })
    }

    /// The trial's transport, and each that a default context ranks below it. Those are polled too, and make an RDMA
    /// connection keep what it sends for a failover, so they belong to what a program gets.
    fn with_fallbacks(&self) -> Result<String> {
        let below = weftline::context()?.transports().into_iter().skip_while(|found| found.name != self.transport);
        let usable = below.skip(1).filter(|found| found.unavailable.is_none()).map(|found| found.name);
        Ok(usable.fold(self.transport.clone(), |list, name| list + "," + name))
    }

    /// Checks that the connection with `peer` is over the trial's transport, and not over a fallback.
    pub fn check_transport(&self, worker: &mut Worker, peer: PeerId) -> Result<()> {
        let report = worker.endpoint(peer)?.report();
        if report.lanes.iter().any(|lane| lane.primary && lane.transport == self.transport) {
            return Ok(());
        }
        let paths = report.unused.iter().filter(|path| path.transport == self.transport);
        let reasons: String = paths.map(|path| format!("\n  {path}")).collect();
        Err(anyhow!("{} does not reach the other process:{reasons}", self.transport).context(NotConnected))
    }

    /// A worker for each thread, or the one that they share.
    pub fn open(&self) -> Result<Vec<Worker>> {
        let list = std::env::var("WEFTLINE_TRANSPORTS").unwrap_or_default().to_lowercase();
        let mut names = weftline_core::settings::list(&list).peekable();
        let listed = names.peek().is_none() || names.any(|name| name == "all" || name == self.transport);
        ensure!(listed, "{} cannot be used: WEFTLINE_TRANSPORTS leaves it out", self.transport);
        let transports = self.with_fallbacks()?;
        let context = || weftline::builder().set("WEFTLINE_TRANSPORTS", &transports).build();
        let common = context()?;
        let worker =
            |_| if self.thread_mode == ThreadMode::ContextEach { context()?.worker() } else { common.worker() };
        Ok((0..if self.thread_mode == ThreadMode::SharedWorker { 1 } else { self.threads })
            .map(worker)
            .collect::<Result<_, _>>()?)
    }
}

fn host_memory() -> u128 {
    // SAFETY: the call takes no pointer. Its failure, -1, reads as plenty.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as u64;
    u128::from(pages) * rustix::param::page_size() as u128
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
