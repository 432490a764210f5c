//! Tells a process its rank, its job's size and its peers' addresses. Programs use `weftline::Job`.

mod folder;
mod launcher;
mod pmi;
mod pmix;
mod tree;

use std::path::PathBuf;
use std::time::Duration;

pub use tree::Courier;
use weftline_core::settings::{self, Declaration, Setting, Settings};
use weftline_core::{Address, Result};

/// The most ranks that a job may have.
const MAX_RANKS: usize = 1 << 24;

static RANK: Setting<Option<usize>> = Setting {
    name: "WEFTLINE_RANK",
    default: "",
    help: "This process's rank in its job, from 0. `weftline run` sets it.",
    parse: count,
};

static RANKS: Setting<Option<usize>> = Setting {
    name: "WEFTLINE_RANKS",
    default: "",
    help: "How many ranks the job has. `weftline run` sets it. Unset, the process is a job of its own.",
    parse: count,
};

static RENDEZVOUS: Setting<Option<PathBuf>> = Setting {
    name: "WEFTLINE_RENDEZVOUS",
    default: "",
    help: "A folder that all ranks of one job can write, in which they exchange addresses. `weftline run` sets it.",
    parse: |text| Ok((!text.is_empty()).then(|| text.into())),
};

static TIMEOUT: Setting<Duration> = Setting {
    name: "WEFTLINE_RENDEZVOUS_TIMEOUT",
    default: "60s",
    help: "How long to wait for the other ranks to turn up.",
    parse: settings::timeout,
};

/// The settings that [`exchange`] reads.
pub static SETTINGS: [&dyn Declaration; 4] = [&RANK, &RANKS, &RENDEZVOUS, &TIMEOUT];

fn count(text: &str) -> Result<Option<usize>, String> {
    let number = || text.parse().ok().filter(|&number| number <= MAX_RANKS);
    (!text.is_empty()).then(|| number().ok_or(format!("expected a number from 0 to {MAX_RANKS}"))).transpose()
}

/// Whether something has started this process as a rank, even if [`exchange`] would then find fault with it.
pub fn is_launched(settings: &Settings) -> bool {
    let given = (settings.get(&RANK), settings.get(&RANKS), settings.get(&RENDEZVOUS));
    !matches!(given, (Ok(None), Ok(None), Ok(None))) || launcher::detect().is_some()
}

/// Publishes `own`, waits for every rank of the job, and returns this process's rank and all addresses by rank.
pub fn exchange(settings: &Settings, own: &Address, courier: &mut dyn Courier) -> Result<(usize, Vec<Address>)> {
    match (settings.get(&RANK)?, settings.get(&RANKS)?, settings.get(&RENDEZVOUS)?) {
        (None, None, None) => match launcher::detect() {
            Some(kind) => launcher::exchange(kind, own, courier, settings.get(&TIMEOUT)?),
            None => Ok((0, vec![own.clone()])),
        },
        (Some(0), Some(1), _) => Ok((0, vec![own.clone()])),
        (None, ..) => Err(settings.refuse(&RANK, "a job needs each process's rank")),
        (_, None, _) => Err(settings.refuse(&RANKS, "a job needs its number of ranks")),
        (Some(rank), Some(ranks), _) if rank >= ranks => {
            Err(settings.refuse(&RANK, format!("ranks count from 0, and the job has {ranks}")))
        }
        (.., None) => Err(settings.refuse(&RENDEZVOUS, "a job of several ranks needs a folder to meet in")),
        (Some(rank), Some(ranks), Some(path)) => {
            Ok((rank, folder::Folder::open(path, ranks, settings.get(&TIMEOUT)?)?.exchange(rank, own)?))
        }
    }
}

/// The exchange of rank 0 of 2 with the PMI launcher at the other end of `socket`, for the fuzz targets.
#[doc(hidden)]
pub fn trade_over_pmi(socket: std::os::unix::net::UnixStream, own: &Address) -> Result<(usize, Vec<Address>)> {
    let timeout = Duration::from_secs(60);
    launcher::trade(&mut pmi::Pmi::open(socket, (0, 2), timeout)?, 1, own, None, timeout)
}
