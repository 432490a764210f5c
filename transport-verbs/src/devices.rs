//! A context's ports: the choice of those that are used, and those that come up later.
//!
//! A port keeps its number as a rail for good, since keys name it by that. So a late port gets the next number.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use weftline_core::report::DeviceInfo;
use weftline_core::settings::Settings;
use weftline_core::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::discover::{DeviceList, Listed};
use crate::ibv::{Adapter, extended, fork};
use crate::port_address::MAX_RAILS;
use crate::settings::{DEVICES, Tuning};

/// How to open a listed device, and what to do with each of its ports before it is used.
pub trait Opener: Sync {
    fn open(&self, listed: Listed<'_>) -> Result<Arc<Adapter>> {
        listed.open(std::ptr::null_mut())
    }

    fn prepare(&self, _device: &mut Device) {}
}

/// A port or a device that is not used.
struct Unused {
    info: DeviceInfo,
    /// For a port that is wanted: its adapter, its number there, and its place in the user's list.
    wanted: Option<(Arc<Adapter>, u8, usize)>,
}

impl Unused {
    fn new(name: String, why: impl ToString, passed_over: bool) -> Self {
        let mut info = DeviceInfo::new(name, Vec::new(), Some(why.to_string()));
        info.passed_over = passed_over;
        Self { info, wanted: None }
    }
}

pub struct Devices {
    /// It is filled from the front, while `unused` is locked.
    used: [OnceLock<Arc<Device>>; MAX_RAILS],
    unused: Mutex<Vec<Unused>>,
    /// Those of the ports that are used or wanted.
    pub adapters: Vec<Arc<Adapter>>,
    changes: AtomicU64,
    opener: &'static dyn Opener,
    pub tuning: Tuning,
}

/// Sorts mlx5_10 after mlx5_9.
fn by_number(name: &str) -> (String, Option<u64>) {
    let stem = name.trim_end_matches(|last: char| last.is_ascii_digit());
    (stem.into(), name[stem.len()..].parse().ok())
}

/// The place in the user's list of a port, or of any port of a device.
fn rank(wanted: &[String], device: &str, port: Option<u8>) -> Option<usize> {
    wanted.iter().position(|entry| match (entry.split_once(':'), port) {
        (Some((name, number)), Some(port)) => name == device && number.parse() == Ok(port),
        (Some((name, _)), None) => name == device,
        (None, _) => entry == device || entry == "all",
    })
}

/// The error for a host on which no port can be used.
fn nothing_usable(settings: &Settings, unused: &[Unused]) -> Error {
    let infos = || unused.iter().map(|unused| &unused.info);
    if unused.is_empty() {
        Error::new(ErrorKind::Unavailable, "there is no RDMA device, or libibverbs has no driver for it")
    } else if infos().all(|info| info.passed_over) {
        let names: Vec<_> = infos().map(|info| info.name.as_str()).collect();
        settings.refuse(&DEVICES, format!("it names no port of this host, which has {}", names.join(", ")))
    } else {
        let reasons = infos().map(|info| format!("{}: {}", info.name, info.unusable.as_deref().unwrap_or_default()));
        Error::new(ErrorKind::Unavailable, reasons.collect::<Vec<_>>().join("; "))
    }
}

impl Devices {
    /// Fails unless some port can be used now.
    pub fn open(settings: &Settings, fork: fork::Settled, opener: &'static dyn Opener) -> Result<Self> {
        let (wanted, tuning) = (settings.get(&DEVICES)?, Tuning::read(settings)?);
        let left_out = |name| Unused::new(name, format!("{} leaves it out", DEVICES.name), true);
        let (mut used, mut unused) = (Vec::new(), Vec::new());
        for listed in DeviceList::new(fork)?.iter() {
            let name = listed.name();
            let adapter = match rank(&wanted, &name, None).map(|_| opener.open(listed)) {
                Some(Ok(adapter)) => adapter,
                Some(Err(why)) => {
                    unused.push(Unused::new(name, why, false));
                    continue;
                }
                None => {
                    unused.push(left_out(name));
                    continue;
                }
            };
            for port in 1..=extended::query_device(&adapter.context).map_or(1, |all| all.orig_attr.phys_port_cnt) {
                let (rank, name) = (rank(&wanted, &name, Some(port)), format!("{name}:{port}"));
                match rank.map(|rank| (rank, Device::new(adapter.clone(), port, rank, tuning))) {
                    Some((_, Ok(device))) => used.push(device),
                    Some((rank, Err(why))) => {
                        let wanted = Some((adapter.clone(), port, rank));
                        unused.push(Unused { wanted, ..Unused::new(name, why, false) });
                    }
                    None => unused.push(left_out(name)),
                }
            }
        }
        if used.is_empty() {
            return Err(nothing_usable(settings, &unused));
        }
        used.sort_by_key(|device| {
            (device.rank, Reverse(device.bandwidth), by_number(&device.adapter.name), device.port)
        });
        for device in used.split_off(used.len().min(MAX_RAILS)) {
            unused.push(Unused::new(device.name, format!("no more than {MAX_RAILS} ports are used"), true));
        }
        let awaited = unused.iter().filter_map(|unused| Some(&unused.wanted.as_ref()?.0));
        let mut adapters: Vec<_> = used.iter().map(|device| &device.adapter).chain(awaited).cloned().collect();
        adapters.sort_by_key(Arc::as_ptr);
        adapters.dedup_by_key(|adapter| Arc::as_ptr(adapter));
        let devices =
            Self { used: Default::default(), unused: Mutex::new(unused), adapters, changes: 0.into(), opener, tuning };
        for device in used {
            devices.add(device);
        }
        Ok(devices)
    }

    /// Gives a port the next number. Returns false if none is left.
    fn add(&self, mut device: Device) -> bool {
        device.index = self.iter().count();
        let Some(place) = self.used.get(device.index) else { return false };
        self.opener.prepare(&mut device);
        place.set(Arc::new(device)).is_ok()
    }

    /// The ports in use, by their numbers. Those that were up at the start come best first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Device>> + Clone {
        self.used.iter().map_while(OnceLock::get)
    }

    pub fn describe(&self) -> Vec<DeviceInfo> {
        let unused = self.unused.lock();
        self.iter().map(|device| device.describe()).chain(unused.iter().map(|unused| unused.info.clone())).collect()
    }

    /// Grows when a port has been added, has died or may have a new address.
    pub fn changes(&self) -> u64 {
        // Pairs with the addition in `read_events`.
        self.changes.load(Ordering::Acquire)
    }

    /// Reads every adapter's events, and adds the wanted ports that have become usable.
    pub fn read_events(&self) {
        if !self.adapters.iter().fold(false, |has_changed, adapter| adapter.read_events() | has_changed) {
            return;
        }
        self.unused.lock().retain(|unused| {
            let Some((adapter, port, rank)) = &unused.wanted else { return true };
            !Device::new(adapter.clone(), *port, *rank, self.tuning).is_ok_and(|device| self.add(device))
        });
        self.changes.fetch_add(1, Ordering::Release);
    }
}

impl std::ops::Index<usize> for Devices {
    type Output = Device;

    fn index(&self, rail: usize) -> &Device {
        self.used[rail].get().expect("a rail's number comes from its port")
    }
}
