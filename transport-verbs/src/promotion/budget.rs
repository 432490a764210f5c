//! How many reliable connections a worker may hold on each port: its share of the adapter's QPs.
//!
//! The host's workers share an adapter, and nothing says how many there will be. So the share is for one worker on each
//! CPU, or for those that are there now if they are more. Each of them takes the lowest *seat* that is free.

use std::hash::BuildHasher;
use std::io::ErrorKind::AddrInUse;

use crate::device::Device;
use crate::devices::Devices;
use crate::host::{self, HeldName};

/// The most connections on one port, whatever the adapter has. Each pins memory, and takes receives from the SRQ.
const MOST_CONNECTIONS: usize = 256;

pub struct Budget {
    /// The start of the names of the seats.
    stem: String,
    /// Without one, as for want of a descriptor, the other workers do not count this one.
    seat: Option<(usize, HeldName)>,
    workers: usize,
    /// The round in which the workers were counted.
    counted_in: Option<u32>,
}

impl Budget {
    pub fn new(devices: &Devices) -> Self {
        let host = devices[0].adapter.folder.parent();
        let stem = format!("weftline-seat-{:x}", foldhash::fast::FixedState::default().hash_one(host));
        let mut tries = (0..).map(|number| host::hold_name(&format!("{stem}-{number}")).map(|name| (number, name)));
        let seat = tries.find(|tried| !tried.as_ref().is_err_and(|cause| cause.kind() == AddrInUse));
        Self { seat: seat.and_then(Result::ok), stem, workers: 0, counted_in: None }
    }

    /// The host's workers, rounded up to a power of two, or its CPUs if those are more.
    fn workers(&mut self, round: u32) -> usize {
        if self.counted_in.replace(round) != Some(round) {
            let mut seats = self.seat.as_ref().map_or(1, |(own, _)| (own + 1).next_power_of_two());
            while host::hold_name(&format!("{}-{seats}", self.stem)).is_err_and(|cause| cause.kind() == AddrInUse) {
                seats *= 2;
            }
            self.workers = seats.max(host::cpus());
        }
        self.workers
    }

    /// The most connections on `device`. A quarter of its adapter's QPs is left to other programs, and to late workers.
    pub fn most_connections(&mut self, device: &Device, devices: &Devices, round: u32) -> usize {
        device.tuning.connections.unwrap_or_else(|| {
            let ports = devices.iter().filter(|other| other.adapter.name == device.adapter.name).count();
            let share = device.max_qps / 4 * 3 / (self.workers(round) * ports);
            // One is the UD QP. A connection has one for messages, and a channel and a responder for each RMA QP.
            (share.saturating_sub(1) / (1 + 2 * device.rma_qps)).min(MOST_CONNECTIONS)
        })
    }
}
