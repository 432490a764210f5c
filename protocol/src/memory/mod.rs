//! Memory that peers may reach: registering it, allocating it, and revoking it.

mod atomic;
mod export;
mod instructions;
mod key;
pub(crate) mod mapped;
mod word;

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

pub use atomic::Atomic;
pub(crate) use atomic::{ATOMIC_CODES, RawAtomic};
pub use export::ImportedMemory;
pub(crate) use key::{DeviceKeys, device_key};
pub use key::{Remote, RemoteKey};
use weftline_core::memory::{Access, Mapping, Region, copy_shared};
use weftline_core::{Error, ErrorKind, Result, random};
pub use word::{AtomicWord, Word};

use self::key::Part;
use crate::context::Context;
use crate::registry::{Devices, Serial, Window};

enum Backing {
    Borrowed,
    /// The bytes lie somewhere in the vector.
    Heap(Vec<u8>),
    /// Peers can map it, through the transport with this wire id.
    Shared(u8, Arc<dyn Mapping>),
}

/// Memory that peers with its [key](Self::pack_key) can reach through any worker of its context.
/// Dropping it revokes the key.
///
/// As peers may write it at any time, it never lends a slice. Read it after something says that their writes
/// are over: a notification, or a message that they sent after a flush.
#[doc(alias("MR", "memory region", "window"))]
pub struct Memory {
    context: Context,
    id: u64,
    serial: Serial,
    window: Window,
    backing: Backing,
    packed: Vec<u8>,
}

impl Context {
    /// Allocates `len` bytes of zeros, aligned to a cache line. Peers on this host map them, so their accesses
    /// are loads and stores that need no progress here. Each allocation holds a descriptor and a mapping, and
    /// fails with `Limit` when the process is short of either.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Memory> {
        static FELL_TO_HEAP: std::sync::Once = std::sync::Once::new();
        for (transport, domain) in self.memory_domains() {
            if let Some(shared) = domain.as_shared() {
                let mapping = match shared.allocate(len, access) {
                    Err(error) if error.kind() == ErrorKind::Unavailable => {
                        crate::log::warn_once_in_process(&FELL_TO_HEAP, || {
                            format!("peers cannot map some memory: {error}")
                        });
                        continue;
                    }
                    mapping => mapping?,
                };
                return self.expose(mapping.region(), access, Backing::Shared(transport, mapping.into()));
            }
        }
        let mut bytes = Vec::new();
        let reserved = bytes.try_reserve_exact(len.saturating_add(64));
        reserved.map_err(|cause| Error::new(ErrorKind::Limit, format!("cannot allocate {len} bytes: {cause}")))?;
        bytes.resize(len + 64, 0);
        let whole = Region::host(bytes.as_mut_ptr(), bytes.len());
        self.expose(whole.part(whole.start.align_offset(64), len), access, Backing::Heap(bytes))
    }

    /// Registers a vector's contents, until [`Memory::into_vec`]. An RDMA device serves the puts and gets that
    /// come through it; other accesses are served by the worker that they are sent to, when it makes progress.
    pub fn register(&self, mut bytes: Vec<u8>, access: Access) -> Result<Memory> {
        self.expose(Region::host(bytes.as_mut_ptr(), bytes.len()), access, Backing::Heap(bytes))
    }

    /// As [`register`](Self::register), for the `len` bytes at `start`.
    ///
    /// # Safety
    /// They are initialised and valid for reads and writes until the `Memory` is dropped, and no reference
    /// to them is in use while it or a peer accesses them.
    pub unsafe fn register_raw(&self, start: *mut u8, len: usize, access: Access) -> Result<Memory> {
        self.expose(Region::host(start, len), access, Backing::Borrowed)
    }

    /// As [`register_raw`](Self::register_raw), under a number that peers know already and pass to
    /// [`RemoteKey::numbered`]. Any connected peer can try a number. It fails while the number is taken.
    ///
    /// # Safety
    /// As for `register_raw`.
    #[doc(alias = "requested key")]
    pub unsafe fn register_numbered(&self, start: *mut u8, len: usize, access: Access, number: u64) -> Result<Memory> {
        self.enter(number, Window { region: Region::host(start, len), access }, Backing::Borrowed, Vec::new())
    }

    fn expose(&self, region: Region, access: Access, backing: Backing) -> Result<Memory> {
        if access.allows(Access::ATOMIC | Access::DEVICE_ATOMIC) {
            return Err(Error::new(ErrorKind::Argument, "memory takes ATOMIC or DEVICE_ATOMIC, and not both"));
        }
        let mut devices = Vec::new();
        for (transport, domain) in self.memory_domains().filter(|_| region.len > 0) {
            // SAFETY: the memory lives as long as its `Memory`, whose drop revokes the registration.
            devices.extend(unsafe { domain.expose(region, access) }?.map(|registration| (transport, registration)));
        }
        self.enter(u64::from_le_bytes(random()?) | 1, Window { region, access }, backing, devices)
    }

    fn enter(&self, id: u64, window: Window, backing: Backing, devices: Devices) -> Result<Memory> {
        if window.access.allows(Access::DEVICE_ATOMIC) && devices.is_empty() {
            return Err(Error::new(ErrorKind::Unavailable, "no device can apply atomic operations to this memory"));
        }
        let mut parts: Vec<_> = devices
            .iter()
            .map(|(transport, device)| Part { transport: *transport, maps: false, key: device.key() })
            .collect();
        if let Backing::Shared(transport, mapping) = &backing {
            mapping.generation().store(id, Ordering::Release);
            parts.push(Part { transport: *transport, maps: true, key: mapping.key() });
        }
        let packed = self.pack_key(id, window, &parts);
        let Some(serial) = self.0.registry.regions.insert(id, window, devices) else {
            return Err(Error::new(ErrorKind::Argument, format!("other memory is registered as number {id}")));
        };
        let memory = Memory { context: self.clone(), id, serial, window, backing, packed };
        if let Backing::Shared(_, mapping) = &memory.backing {
            self.0.registry.workers.publish(self.0.registry.context_id, id, mapping);
        }
        Ok(memory)
    }
}

impl Memory {
    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.window.region.len
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.window.region.start
    }

    /// The bytes to send to a peer, for its [`Context::unpack_key`]; at most 1 KiB.
    pub fn pack_key(&self) -> Vec<u8> {
        self.packed.clone()
    }

    /// Fails every access that starts from now on, and waits for any that a worker here is serving.
    /// A peer that has the memory mapped may still finish one that it had started.
    pub fn revoke(&self) {
        if let Backing::Shared(_, mapping) = &self.backing {
            mapping.generation().store(0, Ordering::SeqCst);
        }
        self.context.0.registry.regions.revoke(self.id, self.serial);
    }

    /// Revokes the key, and gives back the vector that was registered, or else a copy of the bytes.
    pub fn into_vec(mut self) -> Vec<u8> {
        self.revoke();
        match &mut self.backing {
            Backing::Heap(bytes) if bytes.len() == self.window.region.len => std::mem::take(bytes),
            _ => {
                let mut bytes = vec![0; self.size()];
                // SAFETY: the memory lives as long as `self`. A peer that maps it may still be finishing a write.
                unsafe { copy_shared(self.as_ptr(), bytes.as_mut_ptr(), bytes.len()) };
                bytes
            }
        }
    }

    /// The owner has every right.
    #[inline]
    fn part(&self, need: Access, offset: usize, len: usize) -> Result<Region> {
        let window = Window { access: need, ..self.window };
        window.check(need, offset, len).map_err(|refusal| refusal.error(need, offset, len, self.size()))
    }

    /// Copies the bytes from `offset` on into `out`. Bytes that a peer or a thread writes meanwhile may be old or new.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let part = self.part(Access::READ, offset, out.len())?;
        // SAFETY: the part lies in live memory, of which no slice is ever lent.
        unsafe { copy_shared(part.start, out.as_mut_ptr(), part.len) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let part = self.part(Access::WRITE, offset, bytes.len())?;
        fence(Ordering::Release);
        // SAFETY: the part lies in live memory, of which no slice is ever lent.
        unsafe { copy_shared(bytes.as_ptr(), part.start, part.len) };
        Ok(())
    }

    /// The word at `offset`. Operations on it are atomic with those of peers, over any transport.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicWord<u64>> {
        // SAFETY: checked to be aligned and inside memory that lives as long as `self`.
        self.part(Access::ATOMIC, offset, 8).map(|part| unsafe { AtomicWord::at(part.start) })
    }

    /// As [`atomic_u64`](Self::atomic_u64).
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicWord<u32>> {
        // SAFETY: checked to be aligned and inside memory that lives as long as `self`.
        self.part(Access::ATOMIC, offset, 4).map(|part| unsafe { AtomicWord::at(part.start) })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Backing::Shared(..) = self.backing {
            self.context.0.registry.workers.withdraw(self.id);
        }
        // A forked child shares the generation word with its parent, whose key must stay good.
        if self.context.0.process == std::process::id() {
            self.revoke()
        } else {
            self.context.0.registry.regions.revoke(self.id, self.serial)
        }
    }
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Memory of {} bytes", self.size())
    }
}
