//! What a test and the software ConnectX tell each other: the first bytes of the fabric's file.
//!
//! The test writes the settings once, before any process starts. The device writes the counters.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The environment variable that names the fabric's folder.
pub const FOLDER_VARIABLE: &str = "CONNECTX_FABRIC";

/// The file in that folder which starts with a [`Ledger`].
pub const FILE: &str = "fabric";

/// The most devices on one fabric.
pub const MAX_DEVICES: usize = 16;

/// The most QPs, CQs or SRQs on one fabric.
pub const MAX_QUEUES: usize = 16384;

/// The GUID of the device with this index, which is also the low half of its GID.
pub fn guid(device: u8) -> u64 {
    0x0200_0000_0000_0001 + u64::from(device)
}

/// Something that an adapter or its firmware lacks or refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A context cannot be opened with DEVX, and every DEVX command fails.
    NoDevx,
    /// KSM keys are neither advertised nor made.
    NoKsm,
    /// KSM keys are advertised, but `CREATE_MKEY` fails.
    KeyCreationFails,
    /// Access from other functions is neither advertised nor allowed.
    XgvmiNotAdvertised,
    /// Access from other functions is advertised, but `ALLOW_OTHER_VHCA_ACCESS` fails.
    XgvmiRefused,
    /// There is no write-combining: `bf.size` is 0 and thread domains fail with `EOPNOTSUPP`.
    NoBlueFlame,
    /// A registration fails with `EOPNOTSUPP` unless its iova is its virtual address.
    NoIova,
}

/// Something that happens to a device while programs use it. Every open context gets its asynchronous event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Incident {
    /// The port carries nothing until it is up again.
    PortDown,
    /// The port becomes active.
    PortUp,
    /// The subnet manager gives the port another LID. Packets for the old one are lost.
    NewLid,
    /// The device stops for good. It completes no request, and makes no object.
    Fatal,
}

/// One device of a fabric. By default it has 100 Gb/s, no NUMA node, the one partition key 0xffff, and no limits.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Device {
    /// The bytes of MRs and queues that one process may pin on it. `getrlimit` reports the least among the devices.
    pub locked_memory: u64,
    /// The QPs that all processes may have on it together.
    pub max_qp: u32,
    /// What the port really moves, in kB/s. With 0, bytes take no time.
    pub delivers: u32,
    /// The partition table. The top bit of a key says that the port is a full member, and 0 is no key.
    pub partition_keys: [u16; 4],
    /// The speed that the port reports, in Gb/s: 25, 50, 100, 200 or 400.
    pub gigabits: u16,
    /// Not 0 if the port says that its packets need a global header, as a virtual function's does.
    pub needs_grh: u16,
    /// Its NUMA node, or -1. CPUs are dealt to the nodes in turn, so of two nodes the first has the even CPUs.
    pub numa_node: i16,
    /// Not 0 if the port is down until [`Incident::PortUp`].
    pub starts_down: u16,
}

impl Default for Device {
    fn default() -> Self {
        Self {
            locked_memory: u64::MAX,
            max_qp: MAX_QUEUES as u32,
            delivers: 0,
            partition_keys: [0xffff, 0, 0, 0],
            gigabits: 100,
            needs_grh: 0,
            numa_node: -1,
            starts_down: 0,
        }
    }
}

/// How the devices of one fabric behave.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Settings {
    /// Bit `fault as u32` is set for each injected [`Fault`].
    pub faults: u32,
    /// The BlueFlame pages that one context may hold.
    pub blueflame_pages: u32,
    /// The longest message, in bytes.
    pub max_message: u32,
    /// How long after its doorbell a request runs, at the least, in microseconds.
    pub latency: u32,
    /// Not 0 if register pages are ordinary memory.
    pub plain_registers: u16,
    /// Not 0 if a thread yields after each register store.
    pub yielding: u16,
    /// Not 0 if each MR pins some of its pages, so that an access to remapped memory is noticed.
    pub pinning: u32,
    /// Those beyond the fabric's count are unused.
    pub devices: [Device; MAX_DEVICES],
}

impl Settings {
    /// Whether `fault` is injected.
    pub fn has(&self, fault: Fault) -> bool {
        self.faults & 1 << fault as u32 != 0
    }
}

/// What one process holds on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Holdings {
    /// Its QPs of any kind.
    pub queue_pairs: u64,
    /// The whole pages of its MRs and its queues.
    pub pinned_bytes: u64,
}

/// Numbers of objects, by kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Objects {
    /// Open devices.
    pub contexts: u64,
    /// Completion channels and asynchronous event descriptors.
    pub channels: u64,
    /// UAR pages: one for each context, and one for every two BlueFlame registers.
    pub pages: u64,
    /// Protection domains.
    pub domains: u64,
    /// Registrations from `ibv_reg_mr`.
    pub regions: u64,
    /// KSM keys and aliases.
    pub devx_keys: u64,
    /// Completion queues.
    pub completion_queues: u64,
    /// Shared receive queues.
    pub shared_queues: u64,
    /// Queue pairs.
    pub queue_pairs: u64,
}

/// What all processes on a fabric have done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Counters {
    /// Register stores that were not the next bytes of the request that their thread had begun, and copies cut short.
    pub torn_stores: u64,
    /// Rings on the same half of a BlueFlame register as the ring before.
    pub wrong_halves: u64,
    /// Send or arming doorbells rung before their doorbell record was written.
    pub stale_records: u64,
    /// Stores outside any register, or doorbells for a queue that does not belong to the page.
    pub stray_stores: u64,
    /// Work requests with a wrong index, queue number, opcode or size.
    pub malformed_requests: u64,
    /// Completion queues that overflowed.
    pub overruns: u64,
    /// Transfers through an MR whose pinned pages the process no longer has at those addresses.
    pub stale_accesses: u64,
    /// Send doorbells, plain or BlueFlame.
    pub doorbells: u64,
    /// Whole BlueFlame copies.
    pub blueflame_copies: u64,
    /// Distinct registers on which a send doorbell was rung.
    pub registers_rung: u64,
    /// Times that a request began to wait for its receiver to post a buffer.
    pub receiver_not_ready: u64,
    /// Datagrams that found no queue pair, the wrong Q_Key or partition, or no buffer.
    pub dropped_datagrams: u64,
    /// Transfers that failed because registered memory had been unmapped or protected.
    pub unmapped_accesses: u64,
    /// Registrations and queues made in a process that had not called `ibv_fork_init`.
    pub pins_before_fork_init: u64,
    /// Registrations and queues made after it.
    pub pins_after_fork_init: u64,
    /// Registrations that asked for on-demand paging.
    pub paged_registrations: u64,
    /// The pages by which transfers have widened the part of a paged MR that the device has touched.
    pub first_touches: u64,
    /// Calls of `ibv_reg_mr` that succeeded.
    pub registrations: u64,
    /// Those that asked for relaxed ordering.
    pub relaxed_registrations: u64,
    /// Those that also let peers write.
    pub relaxed_writable_registrations: u64,
    /// RDMA reads that were carried out.
    pub reads: u64,
    /// The most QPs that were alive at once.
    pub most_queue_pairs: u64,
    /// Times that a connected QP began to let its peer read or write.
    pub access_grants: u64,
    /// QPs that have posted an RDMA read or write of 64 KiB or more.
    pub bulk_queue_pairs: u64,
    /// QPs that had taken receives from an SRQ, and were destroyed after an error without their last-WQE event read.
    pub undrained_queue_pairs: u64,
    /// The bytes that each device's reliable requests have moved.
    pub bytes: [u64; MAX_DEVICES],
    /// Objects made and never destroyed. Those left to a closed context or a dead process stay in the count.
    pub live: Objects,
}

impl Counters {
    /// The sum of the first seven counters, none of which correct code raises.
    pub fn violations(&self) -> u64 {
        let registers = self.torn_stores + self.wrong_halves + self.stale_records + self.stray_stores;
        registers + self.malformed_requests + self.overruns + self.stale_accesses
    }
}

/// The head of the fabric's file.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Ledger {
    /// Written by the test.
    pub settings: Settings,
    /// Written by the device.
    pub counters: Counters,
}
