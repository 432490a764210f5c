//! The registrar as the protocol sees it, and the registrations that it hands out.

use std::ops::Range;
use std::sync::Arc;

#[cfg(feature = "mlx5")]
use parking_lot::Mutex;
use weftline_core::memory::{Access, AdapterMemory, MemoryDomain, Region, Registration};
use weftline_core::{Error, ErrorKind, Result};

use super::key::Encoded;
use super::{Key, Mrs, Registrar, TransferMrs, addresses};
use crate::device::Device;
use crate::sys::{ibv_access_flags as Rights, ibv_atomic_cap};

/// A message that waits to be fetched.
struct RendezvousSource {
    key: Encoded,
    /// `None` once retired.
    mrs: Option<Arc<TransferMrs>>,
    registrar: Arc<Registrar>,
}

impl Registration for RendezvousSource {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn retire(mut self: Box<Self>) {
        self.mrs = None;
    }
}

impl Drop for RendezvousSource {
    /// The buffer is about to be used for something else, so a cached key must stop working too.
    fn drop(&mut self) {
        if let Some(mrs) = self.mrs.take() {
            self.registrar.cache.lock().retain(|cached| !Arc::ptr_eq(cached, &mrs));
            *mrs.held.lock() = Mrs::default();
        }
    }
}

/// Memory that the program has registered. Until this is dropped, registrations within it are cached.
struct UserRange {
    range: Range<usize>,
    is_readable: bool,
    registrar: Arc<Registrar>,
}

impl UserRange {
    fn new(registrar: &Arc<Registrar>, range: Range<usize>, is_readable: bool) -> Self {
        let mut registered = registrar.registered.lock();
        // What is cached within registered memory is used without a look at the watcher, so it must be new.
        if registrar.watcher.is_some() {
            registrar.cache.lock().evict(range.clone());
        }
        registered.all.add(&range);
        if is_readable {
            registered.readable.add(&range);
        }
        Self { range, is_readable, registrar: registrar.clone() }
    }
}

impl Drop for UserRange {
    fn drop(&mut self) {
        let mut registered = self.registrar.registered.lock();
        registered.all.remove(&self.range);
        if self.is_readable {
            registered.readable.remove(&self.range);
        }
        self.registrar.cache.lock().evict(self.range.clone());
    }
}

/// By itself it stands for memory that no peer can reach, and that only holds buffers.
impl Registration for UserRange {
    fn key(&self) -> &[u8] {
        &[]
    }
}

/// The user's memory, as peers reach it.
#[cfg_attr(not(feature = "mlx5"), expect(dead_code, reason = "the key and the registrations are only kept alive"))]
struct Exposed {
    _range: UserRange,
    key: Key,
    packed: Encoded,
    #[cfg(feature = "mlx5")]
    exported: Mutex<Option<crate::mlx5::Exported>>,
    mrs: Mrs,
}

impl Registration for Exposed {
    fn key(&self) -> &[u8] {
        &self.packed
    }
}

fn not_exportable(device: &Device) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("exported keys are unsupported on {}: it is not driven by mlx5", device.name),
    )
}

pub struct Memory(pub Arc<Registrar>);

impl MemoryDomain for Memory {
    unsafe fn register(&self, region: Region, access: Access) -> Result<Box<dyn Registration>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.register_on(0, region, access) }
    }

    unsafe fn register_on(&self, device: usize, region: Region, access: Access) -> Result<Box<dyn Registration>> {
        if access != Access::READ {
            return Err(Error::new(ErrorKind::Argument, "a message is registered only to be read"));
        }
        let mrs = self.0.for_fetch(region, device)?;
        let (iova, _) = mrs.iova.as_ref().expect("what a peer fetches has an iova");
        let key =
            Key::new(iova.of(region.start.addr()), region.len as u64, 0, mrs.remote_keys.iter().copied()).encode();
        Ok(Box::new(RendezvousSource { key, mrs: Some(mrs), registrar: self.0.clone() }))
    }

    fn piece_len(&self, region: Region) -> usize {
        self.0.piece_len(region)
    }

    unsafe fn expose(&self, region: Region, access: Access) -> Result<Option<Box<dyn Registration>>> {
        if access == Access::NONE {
            return Ok(Some(Box::new(UserRange::new(&self.0, addresses(region), false))));
        }
        // A device's atomics exclude each other, and not those of another device or of the CPU, unless it says so.
        let has_atomics = |device: &Device| match device.atomics {
            ibv_atomic_cap::IBV_ATOMIC_GLOB if access.allows(Access::ATOMIC) => true,
            ibv_atomic_cap::IBV_ATOMIC_NONE => false,
            _ => device.index == 0 && access.allows(Access::DEVICE_ATOMIC),
        };
        let atomic_rails =
            self.0.devices.iter().fold(0, |mask, device| mask | u8::from(has_atomics(device)) << device.index);
        let moves = access.allows(Access::READ) || access.allows(Access::WRITE);
        if atomic_rails == 0 && (!moves || access.allows(Access::DEVICE_ATOMIC)) {
            return Ok(None);
        }
        let rights = |device: &Device| {
            let flag = |wanted, right: Rights| if wanted { right } else { Rights(0) };
            flag(access.allows(Access::READ), Rights::IBV_ACCESS_REMOTE_READ)
                | flag(access.allows(Access::WRITE), Rights::IBV_ACCESS_REMOTE_WRITE | Rights::IBV_ACCESS_LOCAL_WRITE)
                | flag(has_atomics(device), Rights::IBV_ACCESS_REMOTE_ATOMIC | Rights::IBV_ACCESS_LOCAL_WRITE)
        };
        let (range, readable) = (addresses(region), access.allows(Access::READ));
        // A peer may keep this key for ever, so its iova is never recycled.
        let (mrs, iova) = match self.0.pin_for_peers(u8::MAX, &range, rights) {
            Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(None),
            mr => mr?,
        };
        let key = Key::new(iova.of(range.start), region.len as u64, atomic_rails, mrs.remote_keys());
        Ok(Some(Box::new(Exposed {
            _range: UserRange::new(&self.0, range, readable),
            packed: key.encode(),
            key,
            #[cfg(feature = "mlx5")]
            exported: Mutex::default(),
            mrs,
        })))
    }

    fn as_adapter(&self) -> Option<&dyn AdapterMemory> {
        Some(self)
    }
}

impl AdapterMemory for Memory {
    fn export(&self, _registration: &dyn Registration) -> Result<Vec<u8>> {
        let device = &self.0.devices[0];
        #[cfg(feature = "mlx5")]
        if let Some(extras) = &device.mlx5
            && let Some(exposed) = (_registration as &dyn std::any::Any).downcast_ref::<Exposed>()
            && let Some(mr) = &exposed.mrs.0[0]
        {
            return extras.keys.export(&mut exposed.exported.lock(), mr, &exposed.key);
        }
        Err(not_exportable(device))
    }

    fn import(&self, _exported: &[u8]) -> Result<Box<dyn Registration>> {
        let device = &self.0.devices[0];
        #[cfg(feature = "mlx5")]
        if let Some(extras) = &device.mlx5 {
            return extras.keys.import(_exported);
        }
        Err(not_exportable(device))
    }

    fn invalidate(&self, start: usize, len: usize) {
        self.0.stale.add(start..start.saturating_add(len));
    }
}
