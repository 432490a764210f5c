//! The command line of `perf`, and the trials that it asks for.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::control::DEFAULT_PORT;
use super::trial::{Bytes, Test, ThreadMode, Trial};
use crate::Usage;

const SIZES: [usize; 8] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20];

/// The arguments that say what to measure.
const MEASURING: [&str; 12] = [
    "connect",
    "transport",
    "test",
    "size",
    "iterations",
    "warm_up",
    "verify",
    "threads",
    "thread_mode",
    "touch",
    "window",
    "senders",
];

const EXAMPLES: &str = "Examples:
  weftline perf
  weftline perf --transport shm --test tag-stream --size 8,4k,1MiB --cpus 0,1
  weftline perf --json --plot old.svg > old.json
  weftline perf --compare old.json        # after a change
  weftline perf --listen                  # on one host
  weftline perf --connect node1:13370     # on the other";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The transports to measure [default: each usable one]
    #[arg(long, value_name = "T", value_delimiter = ',')]
    pub transport: Vec<String>,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "tag-latency,tag-stream")]
    test: Vec<Test>,
    /// Message sizes, such as 8,4k,1MiB [default: from 8 to 4MiB]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = weftline_core::settings::size)]
    size: Vec<usize>,
    /// Round trips of a latency test, or messages of a stream [default: a fifth of a second's worth]
    #[arg(long, value_name = "N")]
    pub iterations: Option<NonZeroU64>,
    /// Warm up for at least this long, such as 50ms [default: a tenth of the iterations]
    #[arg(long, value_name = "TIME", value_parser = weftline_core::settings::duration)]
    pub warm_up: Option<std::time::Duration>,
    /// Pin the leading process to CPU A and the serving one to B. With two hosts, give each side its own one
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub cpus: Vec<usize>,
    /// Run this many threads in each process, each with a partner in the other
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// How the threads share the library
    #[arg(long, value_name = "MODE", default_value = "worker-each")]
    thread_mode: ThreadMode,
    /// Check every byte, which takes time
    #[arg(long)]
    verify: bool,
    /// Write each buffer before it is sent and read it when it has arrived, as a program would. For tagged tests
    #[arg(long, conflicts_with = "verify")]
    touch: bool,
    /// How many operations a stream posts at a time [default: up to 64, or 4096 for a deep queue]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    window: Option<u32>,
    /// How many processes send in tag-fan-in
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
    senders: u16,
    /// Serve one `--connect` from another host. The caller needs the same key file, ~/.weftline/key
    #[arg(long, value_name = "[HOST:]PORT", num_args = 0..=1, default_missing_value = DEFAULT_PORT)]
    #[arg(conflicts_with_all = MEASURING, conflicts_with_all = ["plot", "compare", "load"])]
    pub listen: Option<String>,
    /// Measure against a `--listen` on another host
    #[arg(long, value_name = "HOST:PORT")]
    pub connect: Option<String>,
    /// Print one JSON object a line
    #[arg(long)]
    pub json: bool,
    /// Draw latency and bandwidth against size
    #[arg(long, value_name = "FILE.svg", value_parser = picture)]
    pub plot: Option<PathBuf>,
    /// Show the change from results that --json has printed
    #[arg(long, value_name = "OLD.json")]
    pub compare: Option<PathBuf>,
    /// Measure nothing, and show, plot or compare results that --json has printed
    #[arg(long, value_name = "FILE.json", conflicts_with_all = MEASURING, conflicts_with = "cpus")]
    pub load: Option<PathBuf>,
    /// Serve the parent process over standard input.
    #[arg(long, hide = true)]
    pub serve_parent: bool,
}

/// A name that cannot be written is refused before the run rather than after it.
fn picture(name: &str) -> Result<PathBuf, String> {
    let path = Path::new(name);
    match path.parent().filter(|folder| !folder.as_os_str().is_empty()) {
        _ if !name.to_lowercase().ends_with(".svg") => Err("the picture is SVG, so its name must end in .svg".into()),
        Some(folder) if !folder.is_dir() => Err(format!("there is no folder {}", folder.display())),
        _ if path.is_dir() => Err("it is a folder".into()),
        _ => Ok(path.into()),
    }
}

impl Arguments {
    /// The trials for one transport: each test, at each size that it takes.
    pub fn trials(&self, transport: &str) -> Result<Vec<Trial>> {
        let sizes = if self.size.is_empty() { &SIZES[..] } else { &self.size };
        let bytes = match (self.verify, self.touch) {
            (true, _) => Bytes::Verified,
            (_, true) => Bytes::Touched,
            _ => Bytes::Untouched,
        };
        let (&Self { window, senders, threads, thread_mode, .. }, mut trials) = (self, Vec::new());
        for &test in &self.test {
            if !sizes.iter().any(|&size| test.takes(size)) {
                let takes = if test == Test::PutLatency { "at least 1" } else { "8 alone" };
                bail!(Usage(format!("--size: {test} takes {takes}")));
            }
            if self.touch && !test.is_tagged() {
                bail!(Usage(format!("--touch is for the tagged tests, and not for {test}; --verify is for all")));
            }
            if test == Test::TagFanIn && (self.connect.is_some() || threads > 1 || thread_mode != ThreadMode::default())
            {
                bail!(Usage("tag-fan-in starts its senders on this host, a thread each: it takes neither --connect nor --threads nor --thread-mode".into()));
            }
            let trial =
                |size| Trial { transport: transport.into(), test, size, bytes, window, senders, threads, thread_mode };
            trials.extend(sizes.iter().copied().filter(|&size| test.takes(size)).map(trial));
        }
        Ok(trials)
    }
}
