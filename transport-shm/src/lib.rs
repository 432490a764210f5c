//! The shared-memory transport of weftline. Programs use the `weftline` crate.
//!
//! Two workers share memory when a handshake over an abstract Unix socket proves that they can. Each passes
//! the other a sealed memfd, so nothing has a name to leave behind, and the socket's closing reports a death.

mod advisor;
mod assist;
mod board;
mod copy;
mod directory;
mod doorbell;
mod fetch;
mod lane;
mod library;
mod link;
mod map_limit;
mod pace;
mod port;
mod ring;
mod segment;
mod terms;
mod wide;
mod window;

use std::sync::Arc;
use std::time::Duration;

use weftline_core::memory::{Access, Directory, Mapping, MemoryDomain, Region, Registration, SharedMemory};
use weftline_core::settings::{self, CONNECT_TIMEOUT, Declaration, Setting, Settings};
use weftline_core::transport::{Domain, Port, Transport};
use weftline_core::{Error, ErrorKind, Result, WorkerId, launch, limits};

const NAME: &str = "shm";

static DIRECT_COPY: Setting<bool> = Setting {
    name: "WEFTLINE_SHM_DIRECT_COPY",
    default: "yes",
    help: "Whether to try process_vm_readv and process_vm_writev for large messages and registered memory. Where \
           they are refused the ring is used anyway; say no where a sandbox kills the process for them.",
    parse: settings::switch,
};

/// Shared memory between the workers of one host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shm;

impl Transport for Shm {
    fn name(&self) -> &'static str {
        NAME
    }

    fn wire_id(&self) -> u8 {
        1
    }

    fn settings(&self) -> Vec<&'static dyn Declaration> {
        vec![&DIRECT_COPY]
    }

    fn open(&self, settings: &Settings) -> Result<Box<dyn Domain>> {
        let exposer = settings.get(&DIRECT_COPY)?.then(copy::Exposer::new).transpose()?;
        limits::check_file_size(lane::SEGMENT_LEN).map_err(|cause| Error::system("create a lane's memory", cause))?;
        // Where that is forbidden, memory must come from the heap.
        if let Err(error) = segment::create_sealed(segment::SEGMENT_NAME, 4096)
            && error.kind() != ErrorKind::Limit
        {
            return Err(error);
        }
        if exposer.is_some()
            && launch::ptrace_scope() == 1
            && let Some(launcher) = launch::launcher()
        {
            launch::admit_descendants_of(launcher);
        }
        let directory =
            exposer.as_ref().and_then(|exposer| directory::Owner::new(exposer.witness()).ok()).map(Arc::new);
        Ok(Box::new(ShmDomain(Arc::new(Host { exposer, directory, connect_timeout: settings.get(&CONNECT_TIMEOUT)? }))))
    }
}

/// What this process can do, shared by its ports.
struct Host {
    /// Absent when direct copies are switched off.
    exposer: Option<copy::Exposer>,
    /// Absent then too, and where there was no descriptor or memory for it.
    directory: Option<Arc<directory::Owner>>,
    connect_timeout: Duration,
}

struct ShmDomain(Arc<Host>);

impl Domain for ShmDomain {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        let large = match self.0.exposer.as_ref().map(copy::Exposer::probe_self) {
            Some(Ok(())) => match launch::ptrace_scope() {
                0 => "copied directly by both sides, where the peer allows".into(),
                1 => "copied directly between the ranks of one launcher, and otherwise through the ring: Yama's \
                      ptrace_scope is 1"
                    .into(),
                scope => format!("through the ring: Yama's ptrace_scope is {scope}"),
            },
            Some(Err(why)) => format!("through the ring: {why}"),
            None => format!("through the ring: {} is off", DIRECT_COPY.name),
        };
        vec![
            ("reaches", "workers in this network namespace".into()),
            ("eager limit", format!("{} bytes", lane::EAGER_LIMIT)),
            ("large messages", large),
            (
                "one-sided operations",
                "loads and stores on library memory; other puts and gets as large messages".into(),
            ),
        ]
    }

    fn memory(&self) -> Option<&dyn MemoryDomain> {
        Some(self)
    }

    fn port(&self, worker: WorkerId) -> Result<Box<dyn Port>> {
        Ok(Box::new(port::ShmPort::new(self.0.clone(), worker)?))
    }
}

impl MemoryDomain for ShmDomain {
    unsafe fn register(&self, region: Region, access: Access) -> Result<Box<dyn Registration>> {
        if let Some(registration) = (access == Access::READ).then(|| library::expose(region)).flatten() {
            return Ok(registration);
        }
        let exposer = self.0.exposer.as_ref().filter(|_| access == Access::READ);
        let refusal =
            || Error::new(ErrorKind::Unavailable, "shm reaches the caller's memory only to read it, by direct copy");
        Ok(exposer.ok_or_else(refusal)?.expose(region))
    }

    fn as_shared(&self) -> Option<&dyn SharedMemory> {
        Some(self)
    }
}

impl SharedMemory for ShmDomain {
    fn allocate(&self, len: usize, access: Access) -> Result<Box<dyn Mapping>> {
        // SAFETY: the kernel chooses the address.
        unsafe { window::allocate(len, access, None) }
    }

    unsafe fn allocate_at(&self, place: Region, access: Access) -> Result<Box<dyn Mapping>> {
        // SAFETY: the caller's promise is the same.
        unsafe { window::allocate(place.len, access, Some(place.start)) }
    }

    fn directory_key(&self) -> Option<&[u8]> {
        self.0.directory.as_ref()?.key()
    }

    unsafe fn publish(&self, id: u64, region: Region, access: Access) -> Option<Box<dyn Registration>> {
        self.0.directory.as_ref()?.publish(id, region, access)
    }

    fn open_directory(&self, key: &[u8]) -> Option<Box<dyn Directory>> {
        self.0.exposer.as_ref()?;
        Some(Box::new(directory::Peer::open(key)?))
    }

    fn attach(&self, key: &[u8], len: usize, access: Access) -> Result<Box<dyn Mapping>> {
        window::attach(key, len, access)
    }
}
