//! An active port as a context holds it, and the choice of those that are used.

use std::sync::Arc;

use crate::sys::*;
use weftline_core::report::DeviceInfo;
use weftline_core::settings::Settings;
use weftline_core::{Error, ErrorKind, Result};

use crate::buffers::Slab;
use crate::discover::{self, DeviceList, Listed};
use crate::ibv::{Adapter, AddressHandle, RcAttributes, extended, fork};
use crate::partition::Partition;
use crate::port_address::{Kind, Location, MAX_RAILS, Origin};
use crate::settings::{DEVICES, GID_INDEX, Tuning};
use crate::wr::Remote;

/// Reads and atomics in flight on one connection.
const MAX_READS: i32 = 16;
const WINDOW: usize = 4 << 20;
/// Soft-RoCE sends a read's whole answer in one burst, and the kernel drops what its backlog of 1,000 packets cannot
/// hold.
const SOFTWARE_PACKETS: usize = 256;
const SOFTWARE_VENDOR: u32 = 0xff_ffff;

pub struct Device {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub port: u8,
    pub partition: Partition,
    pub origins: Vec<Origin>,
    pub mtu: ibv_mtu::Type,
    pub max_transfer: usize,
    /// The bytes of reads and writes that one lane may have in flight.
    pub window: usize,
    /// Whether the kernel does the work of an adapter, on the CPU.
    pub software: bool,
    pub bandwidth: u64,
    pub reads: u8,
    pub atomics: ibv_atomic_cap::Type,
    pub has_paging: bool,
    pub max_completions: usize,
    pub tuning: Tuning,
    /// Eight bytes that a peer reads behind its writes, which forces those into memory.
    pub flush: Remote,
    #[cfg(feature = "mlx5")]
    pub mlx5: Option<crate::mlx5::Extras>,
    pub flush_memory: Slab,
    pub adapter: Arc<Adapter>,
}

/// How to open a listed device, and what to do with each of its ports before it is used.
pub trait Opener {
    fn open(&self, listed: Listed<'_>) -> Result<Arc<Adapter>> {
        listed.open(std::ptr::null_mut())
    }

    fn prepare(&self, _listed: Listed<'_>, _device: &mut Device) {}
}

impl Device {
    fn new(adapter: Arc<Adapter>, port: u8, tuning: Tuning, gid: Option<u8>) -> Result<Self> {
        let unusable = |why| Error::new(ErrorKind::Unavailable, why);
        let attributes = adapter.port(port).map_err(|cause| adapter.error("query a port", cause))?;
        if attributes.state != ibv_port_state::IBV_PORT_ACTIVE {
            return Err(unusable(format!("the port is not active, but {}", discover::state_text(&attributes))));
        }
        let origins = discover::origins(&adapter, port, &attributes, gid).map_err(unusable)?;
        let partition = Partition::choose(&adapter, port, &attributes, tuning.partition_key).map_err(unusable)?;
        let all = extended::query_device(&adapter.context).map_err(|cause| adapter.error("query the device", cause))?;
        let limits = &all.orig_attr;
        if limits.max_srq == 0 {
            return Err(unusable("it has no shared receive queues".into()));
        }
        let paged =
            ibv_odp_transport_cap_bits::IBV_ODP_SUPPORT_WRITE | ibv_odp_transport_cap_bits::IBV_ODP_SUPPORT_READ;
        let flush_memory = Slab::new(&adapter, 8, ibv_access_flags::IBV_ACCESS_REMOTE_READ)?;
        let software = limits.vendor_id == SOFTWARE_VENDOR;
        let window = if software { SOFTWARE_PACKETS * mtu_bytes(attributes.active_mtu) } else { WINDOW };
        Ok(Self {
            window,
            software,
            name: format!("{}:{port}", adapter.name),
            port,
            partition,
            origins,
            mtu: attributes.active_mtu,
            max_transfer: tuning.max_transfer.min(attributes.max_msg_sz as usize).min(window / 4),
            bandwidth: discover::bandwidth(&attributes),
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, MAX_READS) as u8,
            atomics: limits.atomic_cap,
            has_paging: all.odp_caps.general_caps & 1 != 0
                && all.odp_caps.per_transport_caps.rc_odp_caps & paged.0 == paged.0,
            max_completions: limits.max_cqe as usize,
            tuning,
            flush: Remote { address: flush_memory.start().addr() as u64, key: flush_memory.mr.remote_key },
            #[cfg(feature = "mlx5")]
            mlx5: None,
            flush_memory,
            adapter,
        })
    }

    /// Where the origin is in the GID table now. An address that is taken away may come back in another entry.
    pub fn gid_index(&self, origin: &Origin) -> Result<u8> {
        let holds = |&index: &u8| discover::holds(&self.adapter, self.port, index, &origin.location);
        let gone = || Error::new(ErrorKind::Unreachable, format!("{} has lost {}", self.name, origin.location));
        std::iter::once(origin.index).chain(0..=255).find(holds).ok_or_else(gone)
    }

    pub fn create_ah(&self, origin: &Origin, to: &Location) -> Result<AddressHandle> {
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: to.gid.octets() },
            flow_label: 0,
            sgid_index: self.gid_index(origin)?,
            hop_limit: 64,
            traffic_class: self.tuning.traffic_class,
        };
        let (sl, is_global) = (self.tuning.service_level, u8::from(to.kind != Kind::Lid));
        let attributes =
            ibv_ah_attr { grh, dlid: to.lid, sl, src_path_bits: 0, static_rate: 0, is_global, port_num: self.port };
        AddressHandle::new(&self.adapter, attributes)
    }

    /// The attributes of a connection with a peer that has this MTU and takes this many reads.
    pub fn attributes(&self, mtu: ibv_mtu::Type, reads: u8, sequence: u32) -> RcAttributes {
        let (Tuning { timeout, retries, .. }, atomics) = (self.tuning, self.atomics != ibv_atomic_cap::IBV_ATOMIC_NONE);
        RcAttributes {
            mtu: mtu.clamp(1, self.mtu),
            sequence,
            reads: reads.clamp(1, self.reads),
            timeout,
            retries,
            atomics,
        }
    }

    /// What to add to the report of a failure.
    pub fn port_error(&self) -> String {
        match self.adapter.port(self.port) {
            Ok(port) if port.state == ibv_port_state::IBV_PORT_ACTIVE => String::new(),
            Ok(port) => format!("; {} is {}", self.name, discover::state_text(&port)),
            Err(cause) => format!("; {} does not answer: {cause}", self.name),
        }
    }

    pub fn describe(&self) -> DeviceInfo {
        let address = |origin: &Origin| match origin.location.kind {
            Kind::Lid => origin.location.to_string(),
            _ => format!("{} (GID {})", origin.location, origin.index),
        };
        let atomics = match self.atomics {
            ibv_atomic_cap::IBV_ATOMIC_GLOB => "atomic with the CPU's",
            ibv_atomic_cap::IBV_ATOMIC_HCA => "for memory registered with DEVICE_ATOMIC",
            _ => "none",
        };
        let facts = vec![
            ("link", if self.origins[0].location.kind.is_infiniband() { "InfiniBand" } else { "RoCE" }.into()),
            ("addresses", self.origins.iter().map(address).collect::<Vec<_>>().join(", ")),
            ("partition key", self.partition.to_string()),
            ("MTU", mtu_bytes(self.mtu).to_string()),
            ("speed", format!("{} Gb/s", self.bandwidth as f64 / 125e6)),
            ("longest transfer", format!("{} bytes", self.max_transfer)),
            ("atomics", atomics.into()),
            ("on-demand paging", if self.has_paging { "yes" } else { "no" }.into()),
        ];
        #[cfg(feature = "mlx5")]
        let facts = facts.into_iter().chain(self.mlx5.iter().flat_map(|extras| extras.facts())).collect();
        DeviceInfo::new(&self.name, facts, None)
    }
}

pub fn mtu_bytes(mtu: ibv_mtu::Type) -> usize {
    128 << mtu
}

/// Sorts mlx5_10 after mlx5_9.
fn by_number(name: &str) -> (String, Option<u64>) {
    let stem = name.trim_end_matches(|last: char| last.is_ascii_digit());
    (stem.into(), name[stem.len()..].parse().ok())
}

/// The ports to use, best first, and the reason for each of the others.
pub fn open_all(
    settings: &Settings,
    fork: fork::Settled,
    opener: &dyn Opener,
) -> Result<(Vec<Device>, Vec<DeviceInfo>)> {
    let (wanted, gid, tuning) = (settings.get(&DEVICES)?, settings.get(&GID_INDEX)?, Tuning::read(settings)?);
    let list = DeviceList::new(fork)?;
    let rank = |device: &str, port: Option<u8>| {
        wanted.iter().position(|entry| match (entry.split_once(':'), port) {
            (Some((name, number)), Some(port)) => name == device && number.parse() == Ok(port),
            (Some((name, _)), None) => name == device,
            (None, _) => entry == device || entry == "all",
        })
    };
    let left_out = || Error::new(ErrorKind::Unavailable, format!("{} leaves it out", DEVICES.name));
    let (mut used, mut unused, mut matched) = (Vec::new(), Vec::new(), false);
    let mut reject = |name: String, why: Error, passed_over: bool| {
        let mut info = DeviceInfo::new(name, Vec::new(), Some(why.to_string()));
        info.passed_over = passed_over;
        unused.push(info);
    };
    for listed in list.iter() {
        let name = listed.name();
        let adapter = match rank(&name, None).ok_or_else(left_out).and_then(|_| opener.open(listed)) {
            Ok(adapter) => adapter,
            Err(why) => {
                let is_wanted = rank(&name, None).is_some();
                matched |= is_wanted;
                reject(name, why, !is_wanted);
                continue;
            }
        };
        for port in 1..=extended::query_device(&adapter.context).map_or(1, |all| all.orig_attr.phys_port_cnt) {
            let rank = rank(&name, Some(port)).inspect(|_| matched = true).ok_or_else(left_out);
            let is_wanted = rank.is_ok();
            match rank.and_then(|rank| Ok((rank, Device::new(adapter.clone(), port, tuning, gid)?))) {
                Ok((rank, device)) => used.push((rank, listed, device)),
                Err(why) => reject(format!("{name}:{port}"), why, !is_wanted),
            }
        }
    }
    used.sort_by_key(|(rank, _, device)| {
        (*rank, std::cmp::Reverse(device.bandwidth), by_number(&device.adapter.name), device.port)
    });
    for (_, _, device) in used.split_off(used.len().min(MAX_RAILS)) {
        reject(device.name, Error::new(ErrorKind::Limit, format!("no more than {MAX_RAILS} ports are used")), true);
    }
    if !used.is_empty() {
        used.iter_mut().for_each(|(_, listed, device)| opener.prepare(*listed, device));
        return Ok((used.into_iter().map(|(_, _, device)| device).collect(), unused));
    }
    let names = unused.iter().map(|info| info.name.as_str()).collect::<Vec<_>>().join(", ");
    let reasons = unused.iter().map(|info| format!("{}: {}", info.name, info.unusable.as_deref().unwrap_or_default()));
    Err(match (names.is_empty(), matched) {
        (true, _) => Error::new(ErrorKind::Unavailable, "there is no RDMA device, or libibverbs has no driver for it"),
        (false, false) => settings.refuse(&DEVICES, format!("it names no port of this host, which has {names}")),
        (false, true) => Error::new(ErrorKind::Unavailable, reasons.collect::<Vec<_>>().join("; ")),
    })
}
