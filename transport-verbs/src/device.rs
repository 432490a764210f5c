//! An active port as a context holds it.

use std::path::Path;
use std::sync::Arc;

use crate::sys::*;
use weftline_core::report::DeviceInfo;
use weftline_core::{Error, ErrorKind, Result};

use crate::buffers::Slab;
use crate::ibv::{Adapter, AddressHandle, RcAttributes, extended};
use crate::partition::Partition;
use crate::port_address::{Kind, Location, Origin};
use crate::settings::{MAX_RMA_QPS, Tuning};
use crate::wr::Remote;
use crate::{discover, host, neighbor};

/// Reads and atomics in flight on one connection.
const MAX_READS: i32 = 16;
const WINDOW: usize = 4 << 20;
/// Soft-RoCE sends a read's whole answer in one burst, and the kernel drops what its backlog of 1,000 packets cannot
/// hold.
const SOFTWARE_PACKETS: usize = 256;
const SOFTWARE_VENDOR: u32 = 0xff_ffff;
/// The most that one QP reads, in bytes a second. That is less than an NDR port carries.
const ONE_QP_READS: u64 = 38_000_000_000;

pub struct Device {
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub port: u8,
    /// Its number as a rail, by which keys and peers name it.
    pub index: usize,
    /// Its place in the user's list of devices.
    pub rank: usize,
    pub partition: Partition,
    /// Its addresses when it was opened.
    pub origins: Vec<Origin>,
    pub mtu: ibv_mtu::Type,
    pub max_transfer: usize,
    /// The bytes of reads and writes that one lane may have in flight.
    pub window: usize,
    /// Whether the kernel does the work of an adapter, on the CPU.
    pub software: bool,
    pub bandwidth: u64,
    /// How many QPs a lane needs to fill the port with reads or writes.
    pub rma_qps: usize,
    /// That of RoCE v2, or the one that the user has set.
    traffic_class: u8,
    pub reads: u8,
    pub atomics: ibv_atomic_cap::Type,
    pub has_paging: bool,
    /// The QPs that all users of its adapter may have together.
    pub max_qps: usize,
    pub max_completions: usize,
    pub max_receives: usize,
    pub tuning: Tuning,
    /// Eight bytes that a peer reads behind its writes, which forces those into memory.
    pub flush: Remote,
    #[cfg(feature = "mlx5")]
    pub mlx5: Option<crate::mlx5::Extras>,
    pub flush_memory: Slab,
    pub adapter: Arc<Adapter>,
}

impl Device {
    pub fn new(adapter: Arc<Adapter>, port: u8, rank: usize, tuning: Tuning) -> Result<Self> {
        let unusable = |why| Error::new(ErrorKind::Unavailable, why);
        let attributes = adapter.port(port).map_err(|cause| adapter.error("query a port", cause))?;
        if attributes.state != ibv_port_state::IBV_PORT_ACTIVE {
            return Err(unusable(format!("the port is not active, but {}", discover::state_text(&attributes))));
        }
        let origins = discover::origins(&adapter, port, &attributes, tuning.gid_index).map_err(unusable)?;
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
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let interface = interfaces.iter().find(|interface| interface.index == Some(origins[0].interface));
        let links = interface.map_or(1, |found| host::bonded_links(&Path::new("/sys/class/net").join(&found.name)));
        // A bond reports the speed of one link, and each QP keeps to one.
        let link_bandwidth = discover::bandwidth(&attributes);
        let needed_qps = links * link_bandwidth.div_ceil(ONE_QP_READS).max(1) as usize;
        Ok(Self {
            index: 0,
            rank,
            rma_qps: tuning.rma_qps.unwrap_or(needed_qps.min(MAX_RMA_QPS)),
            traffic_class: tuning.traffic_class.unwrap_or_else(|| host::roce_traffic_class(&adapter.folder, port)),
            window,
            software,
            name: format!("{}:{port}", adapter.name),
            port,
            partition,
            origins,
            mtu: attributes.active_mtu,
            max_transfer: tuning.max_transfer.min(attributes.max_msg_sz as usize).min(window / 4),
            bandwidth: link_bandwidth * links as u64,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, MAX_READS) as u8,
            atomics: limits.atomic_cap,
            has_paging: all.odp_caps.general_caps & 1 != 0
                && all.odp_caps.per_transport_caps.rc_odp_caps & paged.0 == paged.0,
            max_qps: limits.max_qp as usize,
            max_completions: limits.max_cqe as usize,
            max_receives: limits.max_srq_wr as usize,
            tuning,
            flush: Remote { address: flush_memory.start().addr() as u64, key: flush_memory.mr.remote_key },
            #[cfg(feature = "mlx5")]
            mlx5: None,
            flush_memory,
            adapter,
        })
    }

    /// The port's addresses now, unless it is down.
    pub fn current_origins(&self) -> Option<Vec<Origin>> {
        let attributes =
            self.adapter.port(self.port).ok().filter(|port| port.state == ibv_port_state::IBV_PORT_ACTIVE)?;
        discover::origins(&self.adapter, self.port, &attributes, self.tuning.gid_index).ok()
    }

    /// The flag for an MR that lasts, and whose bytes nobody looks at before a completion. With it, a driver may take
    /// far longer to register, and a peer's writes could pass the read that flushes them.
    pub fn relaxed_ordering(&self) -> ibv_access_flags {
        if self.tuning.relaxed_ordering { ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING } else { ibv_access_flags(0) }
    }

    fn traffic_class(&self, kind: Kind) -> u8 {
        let is_roce_v2 = matches!(kind, Kind::RoceV2Ipv4 | Kind::RoceV2Ipv6);
        if is_roce_v2 || self.tuning.traffic_class.is_some() { self.traffic_class } else { 0 }
    }

    /// Where the origin is in the GID table now. An address that is taken away may come back in another entry.
    fn gid_index(&self, origin: &Origin) -> Result<u8> {
        let holds = |&index: &u8| discover::holds(&self.adapter, self.port, index, &origin.location);
        let gone = || Error::new(ErrorKind::Unreachable, format!("{} has lost {}", self.name, origin.location));
        std::iter::once(origin.index).chain(0..=255).find(holds).ok_or_else(gone)
    }

    /// An AH for a peer's port, or `None` while the kernel is looking for the next hop's link address.
    pub fn try_create_ah(&self, origin: &Origin, to: &Location) -> Result<Option<AddressHandle>> {
        let [from, peer] = [origin.location, *to].map(|end| end.gid.to_canonical());
        let is_in_gid = to.kind.is_infiniband() || (to.kind == Kind::RoceV1 && to.gid.is_unicast_link_local());
        let is_known = is_in_gid || neighbor::Route { interface: origin.interface, from, to: peer }.resolve();
        is_known.then(|| self.create_ah(origin, to)).transpose()
    }

    /// It may block, unless `to` is the port itself.
    pub fn create_ah(&self, origin: &Origin, to: &Location) -> Result<AddressHandle> {
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: to.gid.octets() },
            flow_label: 0,
            sgid_index: self.gid_index(origin)?,
            hop_limit: 64,
            traffic_class: self.traffic_class(to.kind),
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

    /// The speed of a lane to a port that has this `bandwidth`, which is 0 if it reports none.
    pub fn shared_bandwidth(&self, bandwidth: u64) -> u64 {
        if bandwidth == 0 { self.bandwidth } else { self.bandwidth.min(bandwidth) }
    }

    /// What to add to the report of a failure.
    pub fn port_error(&self) -> String {
        match self.adapter.port(self.port) {
            _ if self.adapter.is_dead() => format!("; {} has had a fatal error", self.name),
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
            ("QPs for reads and writes", format!("{} for each peer", self.rma_qps)),
            ("QPs of the adapter", self.max_qps.to_string()),
            ("traffic class", self.traffic_class(self.origins[0].location.kind).to_string()),
            ("relaxed ordering", if self.tuning.relaxed_ordering { "yes" } else { "no" }.into()),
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
