//! The settings that plain verbs and direct mlx5 share.

use std::ops::RangeInclusive;
use std::time::Duration;

use weftline_core::Result;
use weftline_core::settings::{self, CONNECT_TIMEOUT, Declaration, LINGER, Setting, Settings};

use crate::host;
use crate::memory::Policy;
use crate::partition::FULL_MEMBER;

/// The most QPs that a lane has each way for reads and writes.
pub const MAX_RMA_QPS: usize = 8;

/// The values of `WEFTLINE_VERBS_PROMOTION`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promotion {
    Auto,
    Always,
    Busy,
    Churn,
}

pub static DEVICES: Setting<Vec<String>> = Setting {
    name: "WEFTLINE_VERBS_DEVICES",
    default: "all",
    help: "The RDMA devices or ports that may be used, best first, such as mlx5_0,mlx5_1:1. Each active port is a rail.",
    parse: |text| Ok(settings::list(text).map(String::from).collect()),
};

static GID_INDEX: Setting<Option<u8>> = Setting {
    name: "WEFTLINE_VERBS_GID_INDEX",
    default: "auto",
    help: "The one entry of each port's GID table to use. By default it is chosen for each peer, by type and subnet.",
    parse: |text| auto_or(text, |text| number(text, 0..=255)),
};

pub static PKEY: Setting<Option<u16>> = Setting {
    name: "WEFTLINE_VERBS_PKEY",
    default: "auto",
    help: "The partition key, such as 0x8012; its top bit is ignored. By default it is each port's first with full membership.",
    parse: |text| match text.to_lowercase().as_str() {
        "auto" => Ok(None),
        text => {
            let key = text.strip_prefix("0x").map_or_else(|| text.parse(), |digits| u16::from_str_radix(digits, 16));
            let key = key.ok().filter(|key| key & !FULL_MEMBER != 0);
            key.map(Some).ok_or_else(|| "expected auto, or a key from 0x0001 to 0xffff other than 0x8000".into())
        }
    },
};

static SERVICE_LEVEL: Setting<u8> = Setting {
    name: "WEFTLINE_VERBS_SERVICE_LEVEL",
    default: "0",
    help: "The service level of all traffic, from 0 to 15.",
    parse: |text| number(text, 0..=15),
};

static TRAFFIC_CLASS: Setting<Option<u8>> = Setting {
    name: "WEFTLINE_VERBS_TRAFFIC_CLASS",
    default: "auto",
    help: "The traffic class of packets that are routed by GID, from 0 to 255. On RoCE v2 it is four times the DSCP, \
           and by default the port's global class, or else 106. Elsewhere it is 0 by default.",
    parse: |text| auto_or(text, |text| number(text, 0..=255)),
};

static RELAXED_ORDERING: Setting<Option<bool>> = Setting {
    name: "WEFTLINE_VERBS_RELAXED_ORDERING",
    default: "auto",
    help: "Whether PCIe may reorder the bytes of messages and gets. By default it may on AMD's processors.",
    parse: |text| auto_or(text, settings::switch),
};

static RMA_QPS: Setting<Option<u8>> = Setting {
    name: "WEFTLINE_VERBS_RMA_QPS",
    default: "auto",
    help: "How many QPs share a lane's large reads and writes, from 1 to 8. By default there is one for each link of \
           a bond, and two from 400 Gb/s.",
    parse: |text| auto_or(text, |text| number(text, 1..=MAX_RMA_QPS as u8)),
};

pub static CONNECTIONS: Setting<Option<usize>> = Setting {
    name: "WEFTLINE_VERBS_CONNECTIONS",
    default: "auto",
    help: "The most reliable connections that a worker holds on each port. Its other peers use datagrams, and with 0 \
           all do. By default it is the worker's share of the adapter's QPs, and at most 256.",
    parse: |text| auto_or(text, |text| text.parse().map_err(|_| "expected a number".into())),
};

static PROMOTION: Setting<Promotion> = Setting {
    name: "WEFTLINE_VERBS_PROMOTION",
    default: "auto",
    help: "When a peer gets a reliable connection: auto (a worker's first 16 peers at once, and the others when they \
           are busy), always (each at once, while there is room), busy (each when it is busy) or churn (for tests: it \
           is made and taken back all the time).",
    parse: |text| match text.to_lowercase().as_str() {
        "auto" => Ok(Promotion::Auto),
        "always" => Ok(Promotion::Always),
        "busy" => Ok(Promotion::Busy),
        "churn" => Ok(Promotion::Churn),
        _ => Err("expected auto, always, busy or churn".into()),
    },
};

static TIMEOUT: Setting<Duration> = Setting {
    name: "WEFTLINE_VERBS_TIMEOUT",
    default: "500ms",
    help: "How long a device waits for an acknowledgement before it sends again, rounded up to a step that it has.",
    parse: settings::duration,
};

static RETRIES: Setting<u8> = Setting {
    name: "WEFTLINE_VERBS_RETRIES",
    default: "6",
    help: "How often a device sends again before it gives a lane up, from 0 to 6. To some drivers, 7 means for ever.",
    parse: |text| number(text, 0..=6),
};

static MAX_TRANSFER: Setting<usize> = Setting {
    name: "WEFTLINE_VERBS_MAX_TRANSFER",
    default: "1MiB",
    help: "The longest single RDMA read or write, from 4k to 1MiB, if the ports allow that much. Longer transfers are split.",
    parse: |text| {
        settings::size(text).and_then(|size| if size >= 4096 { Ok(size) } else { Err("the least is 4k".into()) })
    },
};

pub static CACHE: Setting<Option<Policy>> = Setting {
    name: "WEFTLINE_VERBS_CACHE",
    default: "auto",
    help: "What lets the registrations of large buffers be kept: paging (the device follows the address space), \
           invalidate (the program has promised to report what it unmaps), userfaultfd (a thread is told by the \
           kernel) or none. auto is userfaultfd under UCP and libfabric, where the kernel has it, and otherwise none.",
    parse: |text| match text.to_lowercase().as_str() {
        "auto" => Ok(None),
        "none" => Ok(Some(Policy::None)),
        "paging" => Ok(Some(Policy::Paging)),
        "invalidate" => Ok(Some(Policy::Invalidate)),
        "userfaultfd" => Ok(Some(Policy::Userfaultfd)),
        _ => Err("expected auto, none, paging, invalidate or userfaultfd".into()),
    },
};

static CACHE_SIZE: Setting<usize> = Setting {
    name: "WEFTLINE_VERBS_CACHE_SIZE",
    default: "4GiB",
    help: "The most memory that the registration cache keeps, over all ports. It also keeps to half of `ulimit -l`.",
    parse: settings::size,
};

static BEACON: Setting<bool> = Setting {
    name: "WEFTLINE_VERBS_BEACON",
    default: "yes",
    help: "Whether a worker listens on its ports' IP addresses, or else the host's, so that a peer on another \
           host can tell that it is busy rather than gone. No data passes there.",
    parse: settings::switch,
};

pub fn all() -> Vec<&'static dyn Declaration> {
    vec![
        &DEVICES,
        &GID_INDEX,
        &PKEY,
        &SERVICE_LEVEL,
        &TRAFFIC_CLASS,
        &RELAXED_ORDERING,
        &RMA_QPS,
        &CONNECTIONS,
        &PROMOTION,
        &TIMEOUT,
        &RETRIES,
        &MAX_TRANSFER,
        &CACHE,
        &CACHE_SIZE,
        &BEACON,
    ]
}

fn auto_or<T>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { parse(text).map(Some).map_err(|why| why + ", or auto") }
}

fn number(text: &str, range: RangeInclusive<u8>) -> Result<u8, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
}

/// The values in force. `None` is a choice that is made for each port, or by what the kernel has.
#[derive(Clone, Copy)]
pub struct Tuning {
    pub cache: Option<Policy>,
    pub gid_index: Option<u8>,
    pub partition_key: Option<u16>,
    pub service_level: u8,
    pub traffic_class: Option<u8>,
    pub relaxed_ordering: bool,
    pub rma_qps: Option<usize>,
    pub connections: Option<usize>,
    pub promotion: Promotion,
    /// As the device takes it: see [`timeout_of`].
    pub timeout: u8,
    pub retries: u8,
    pub max_transfer: usize,
    pub cache_size: usize,
    pub beacon: bool,
    pub connect_timeout: Duration,
    pub linger: Duration,
}

impl Tuning {
    pub fn read(settings: &Settings) -> Result<Self> {
        let cache = settings.get(&CACHE)?;
        if cache == Some(Policy::Invalidate) && !settings.allows_invalidate_cache() {
            let why = "this program has not promised to report the memory that it unmaps, which the unsafe call \
                       Builder::allow_invalidate_cache does; userfaultfd needs no such promise";
            return Err(settings.refuse(&CACHE, why));
        }
        Ok(Self {
            cache,
            gid_index: settings.get(&GID_INDEX)?,
            partition_key: settings.get(&PKEY)?,
            service_level: settings.get(&SERVICE_LEVEL)?,
            traffic_class: settings.get(&TRAFFIC_CLASS)?,
            relaxed_ordering: settings.get(&RELAXED_ORDERING)?.unwrap_or_else(host::prefers_relaxed_ordering),
            rma_qps: settings.get(&RMA_QPS)?.map(usize::from),
            connections: settings.get(&CONNECTIONS)?,
            promotion: settings.get(&PROMOTION)?,
            timeout: step_for(settings.get(&TIMEOUT)?),
            retries: settings.get(&RETRIES)?,
            max_transfer: settings.get(&MAX_TRANSFER)?,
            cache_size: settings.get(&CACHE_SIZE)?,
            beacon: settings.get(&BEACON)?,
            connect_timeout: settings.get(&CONNECT_TIMEOUT)?,
            linger: settings.get(&LINGER)?,
        })
    }

    /// How long a path may be silent before it is given up.
    pub fn retry_time(&self) -> Duration {
        timeout_of(self.timeout) * (u32::from(self.retries) + 1)
    }
}

pub fn timeout_of(step: u8) -> Duration {
    Duration::from_nanos(4096 << step)
}

/// Step 0 would wait for ever.
fn step_for(timeout: Duration) -> u8 {
    (1..31).find(|&step| timeout_of(step) >= timeout).unwrap_or(31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_setting_makes_a_device_wait_for_ever() {
        assert_eq!(
            [0, 67, 68, 500, u64::MAX].map(|millis| step_for(Duration::from_millis(millis))),
            [1, 14, 15, 17, 31]
        );
        assert_eq!((RETRIES.parse)("7"), Err("expected a number from 0 to 6".into()));
    }
}
