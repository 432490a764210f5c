//! InfiniBand and RoCE, through libibverbs or, with the feature `mlx5`, by writing to ConnectX adapters directly.
//!
//! The two differ only in how a `rail` posts requests and reads completions. They share everything else, and
//! talk to each other. `docs/verbs.md` describes the whole.

mod affinity;
mod buffers;
mod credits;
mod datagram;
mod device;
mod devices;
mod discover;
mod host;
mod ibv;
mod inbox;
mod lane;
mod lanes;
mod local_port;
mod long_frame;
mod memory;
#[cfg(feature = "mlx5")]
mod mlx5;
mod neighbor;
mod outbox;
mod partition;
mod permits;
mod plain;
mod port;
mod port_address;
mod port_changes;
mod progress;
mod promotion;
mod rail;
mod rma;
mod settings;
mod setup;
mod state;
mod sys;
mod wr;

use std::sync::Arc;

#[cfg(feature = "mlx5")]
pub use mlx5::Mlx5;
use weftline_core::memory::MemoryDomain;
use weftline_core::report::DeviceInfo;
use weftline_core::settings::{Declaration, Settings};
use weftline_core::transport::{Domain, Port, Transport};
use weftline_core::{Result, WorkerId};

use crate::devices::{Devices, Opener};
use crate::ibv::fork;
use crate::memory::{Memory, Registrar};

const WIRE_ID: u8 = 3;

/// The transport `verbs`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verbs;

impl Opener for Verbs {}

impl Transport for Verbs {
    fn name(&self) -> &'static str {
        "verbs"
    }

    fn wire_id(&self) -> u8 {
        WIRE_ID
    }

    fn settings(&self) -> Vec<&'static dyn Declaration> {
        settings::all()
    }

    fn open(&self, settings: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(VerbsDomain::open(self.name(), settings, &Self)?))
    }
}

struct VerbsDomain {
    transport: &'static str,
    memory: Memory,
    fork: fork::Settled,
}

impl VerbsDomain {
    fn open(transport: &'static str, settings: &Settings, opener: &'static dyn Opener) -> Result<Self> {
        let fork = fork::settle()?;
        let devices = Devices::open(settings, fork, opener)?;
        Ok(Self { transport, memory: Memory(Arc::new(Registrar::new(devices, settings)?)), fork })
    }
}

impl Domain for VerbsDomain {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        let registrar = &self.memory.0;
        let retry_time = registrar.devices.tuning.retry_time();
        let mut large_messages = format!("read by the receiver's device, from {} bytes", registrar.register_from());
        let mut one_sided = "puts and gets by the device; atomics as each port says".to_string();
        if let Some(why) = registrar.why_no_keys() {
            large_messages = format!("copied, as {why}");
            one_sided = format!("served by the target's worker, as {why}");
        }
        vec![
            ("eager limit", format!("{} bytes", outbox::MAX_RECORD)),
            ("large messages", large_messages),
            ("registrations", registrar.describe().into()),
            ("locked-memory limit", ibv::lock_limit().map_or("none".into(), |limit| format!("{limit} bytes"))),
            ("one-sided operations", one_sided),
            ("a dead peer", format!("is given up after {retry_time:.1?} of retries")),
            ("fork", self.fork.describe().into()),
        ]
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        self.memory.0.devices.describe()
    }

    fn memory(&self) -> Option<&dyn MemoryDomain> {
        Some(&self.memory)
    }

    fn fails_alone(&self) -> bool {
        true
    }

    fn port(&self, worker: WorkerId) -> Result<Box<dyn Port>> {
        Ok(Box::new(port::VerbsPort::new(self.transport, worker, &self.memory.0)?))
    }
}
