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
    /// Not 0 if register pages are ordinary memory.
    pub plain_registers: u16,
    /// Not 0 if a thread yields after each register store.
    pub yielding: u16,
    /// The partition table of every port. The top bit of a key says that the port is a full member, and 0 is no key.
    pub partition_keys: [u16; 4],
    /// The speed of each device's port, in Gb/s.
    pub gigabits: [u16; MAX_DEVICES],
}

impl Settings {
    /// Whether packets pass between QPs with these indices into the partition table. Two limited members cannot talk.
    pub fn share_partition(&self, indices: [u16; 2]) -> bool {
        const FULL_MEMBER: u16 = 1 << 15;
        let [a, b] = indices.map(|index| self.partition_keys[usize::from(index)]);
        a & !FULL_MEMBER != 0 && (a ^ b) & !FULL_MEMBER == 0 && (a | b) & FULL_MEMBER != 0
    }

    /// Whether `fault` is injected.
    pub fn has(&self, fault: Fault) -> bool {
        self.faults & 1 << fault as u32 != 0
    }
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
    /// Objects made and never destroyed. Those left to a closed context or a dead process stay in the count.
    pub live: Objects,
}

impl Counters {
    /// The sum of the first six counters, none of which correct code raises.
    pub fn violations(&self) -> u64 {
        let registers = self.torn_stores + self.wrong_halves + self.stale_records + self.stray_stores;
        registers + self.malformed_requests + self.overruns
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
