//! Memory that peers may reach: registering it, allocating it, and revoking it.

mod atomic;
mod export;
mod fixed;
mod instructions;
mod key;
pub(crate) mod mapped;
mod slice;
mod word;

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

pub use atomic::Atomic;
pub(crate) use atomic::{ATOMIC_CODES, RawAtomic};
pub use export::ImportedMemory;
pub(crate) use key::device_key;
pub use key::{Remote, RemoteKey};
use parking_lot::Mutex;
pub use slice::MemorySlice;
use weftline_core::memory::{Access, Mapping, MemoryDomain, Region, Registration, SharedMemory, copy_shared};
use weftline_core::{Error, ErrorKind, Result, random};
pub use word::{AtomicWord, Word};
use zerocopy::IntoBytes;

use self::fixed::FixedPages;
use self::key::Part;
use crate::context::Context;
use crate::element::{Element, element_size};
use crate::registry::{Devices, Serial, Window};

enum Backing {
    Borrowed,
    /// The bytes lie somewhere in the vector.
    Heap(Vec<u8>),
    /// The bytes are the elements of the `Vec<T>` in the box.
    Typed(Box<dyn Any + Send + Sync>),
    Fixed(#[expect(dead_code, reason = "it is unmapped when it is dropped")] FixedPages),
    /// Peers can map it, through the transport with this wire id.
    Shared(u8, Arc<dyn Mapping>),
}

/// Memory that peers can reach with its [remote key](Self::pack_key), through any worker of its context. It is like an
/// MPI window, or a memory region of verbs. Dropping it revokes the key.
///
/// Peers may write to it at any time, so it lends no `&[u8]`. [`read`](Self::read) it after something has said that
/// their writes are over, such as a notification, or a message that they sent after a flush. A [`slice`](Self::slice)
/// of it can be a message's buffer.
#[doc(alias("MR", "memory region", "window"))]
pub struct Memory {
    context: Context,
    id: u64,
    serial: Serial,
    window: Window,
    /// Lets the peers of this host copy to and from memory that they cannot map.
    published: Mutex<Option<Box<dyn Registration>>>,
    backing: Backing,
    packed: Vec<u8>,
}

impl Context {
    /// Allocates `len` bytes of zeros, aligned to a cache line. Peers on this host map them, so their accesses are
    /// loads and stores, and need no progress from the owner. Each allocation holds a descriptor and a mapping, and
    /// fails with `Limit` when the process is short of either.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Memory> {
        if let Some(memory) = self.allocate_shared(access, |shared| shared.allocate(len, access))? {
            return Ok(memory);
        }
        let mut bytes = Vec::new();
        let reserved = bytes.try_reserve_exact(len.saturating_add(64));
        reserved.map_err(|cause| Error::new(ErrorKind::Limit, format!("cannot allocate {len} bytes: {cause}")))?;
        bytes.resize(len + 64, 0);
        let whole = Region::host(bytes.as_mut_ptr(), bytes.len());
        self.expose(whole.part(whole.start.align_offset(64), len), access, Backing::Heap(bytes))
    }

    /// As [`allocate`](Self::allocate), at `start`, which is the start of a page, as for OpenSHMEM's symmetric heap.
    /// It replaces whatever is mapped there, and dropping the `Memory` unmaps the pages.
    ///
    /// # Safety
    /// Nothing else uses those pages until the `Memory` is dropped. Reserve them first with a mapping of your own.
    #[doc(alias("MAP_FIXED", "UCP_MEM_MAP_FIXED"))]
    pub unsafe fn allocate_at(&self, start: *mut u8, len: usize, access: Access) -> Result<Memory> {
        let (place, page) = (Region::host(start, len), rustix::param::page_size());
        if start.is_null() || len == 0 || !start.addr().is_multiple_of(page) {
            let why = format!("that needs some bytes, and an address that is a multiple of {page}");
            return Err(Error::new(ErrorKind::Argument, format!("cannot allocate {len} bytes at {start:p}: {why}")));
        }
        // SAFETY: the caller's promise, in both calls.
        unsafe {
            match self.allocate_shared(access, |shared| shared.allocate_at(place, access))? {
                Some(memory) => Ok(memory),
                None => self.expose(place, access, Backing::Fixed(FixedPages::map(place)?)),
            }
        }
    }

    /// Allocates memory that peers can map, unless no transport has any.
    fn allocate_shared(
        &self,
        access: Access,
        allocate: impl Fn(&dyn SharedMemory) -> Result<Box<dyn Mapping>>,
    ) -> Result<Option<Memory>> {
        static FELL_TO_HEAP: std::sync::Once = std::sync::Once::new();
        for (transport, shared) in self.shared_memories() {
            match allocate(shared) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    crate::log::warn_once_in_process(&FELL_TO_HEAP, || {
                        format!("peers cannot map some memory: {error}")
                    });
                }
                mapping => {
                    let mapping = mapping?;
                    return self.expose(mapping.region(), access, Backing::Shared(transport, mapping.into())).map(Some);
                }
            }
        }
        Ok(None)
    }

    /// Registers a vector's contents, and holds the vector until [`Memory::into_vec`]. Puts and gets need no progress
    /// from the owner if they come from this host or through an RDMA device. Any other access is carried out by the
    /// worker to which it is sent.
    pub fn register(&self, mut bytes: Vec<u8>, access: Access) -> Result<Memory> {
        self.expose(Region::host(bytes.as_mut_ptr(), bytes.len()), access, Backing::Heap(bytes))
    }

    /// As [`register`](Self::register), for a vector of [elements](Element), which [`Memory::into_typed`] gives back.
    /// Offsets into the memory still count bytes.
    pub fn register_typed<T: Element>(&self, mut elements: Vec<T>, access: Access) -> Result<Memory> {
        let region = Region::host(elements.as_mut_ptr().cast(), elements.len() * element_size::<T>());
        self.expose(region, access, Backing::Typed(Box::new(elements)))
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
            .filter(|(_, device)| !device.key().is_empty())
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
        let unmapped = self.shared_memories().next().filter(|_| !matches!(backing, Backing::Shared(..)));
        // SAFETY: the memory lives as long as its `Memory`, whose drop withdraws it.
        let published = unmapped.and_then(|(_, shared)| unsafe { shared.publish(id, window.region, window.access) });
        let memory = Memory { context: self.clone(), id, serial, window, published: published.into(), backing, packed };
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

    /// The remote key as bytes, at most 1 KiB. Send them to a peer, which passes them to [`Context::unpack_key`].
    pub fn pack_key(&self) -> Vec<u8> {
        self.packed.clone()
    }

    /// Registers [numbered](Context::register_numbered) memory with each RDMA device that accepts it, which pins its
    /// pages. A peer's first access fetches the device's rkey. Its later puts and gets need no progress from the owner.
    pub fn pin(&self) {
        let Window { region, access } = self.window;
        let moves = Access::from_bits(access.bits() & (Access::READ | Access::WRITE).bits());
        let Some(moves) = moves.filter(|_| !region.start.is_null() && (1..=isize::MAX as usize).contains(&region.len))
        else {
            return;
        };
        let expose = |(transport, domain): (u8, &dyn MemoryDomain)| {
            // SAFETY: the memory lives as long as `self`, whose drop revokes the registration.
            Some((transport, unsafe { domain.expose(region, moves) }.ok()??))
        };
        let regions = &self.context.0.registry.regions;
        regions.add_devices(self.id, self.serial, || self.context.memory_domains().filter_map(expose).collect());
    }

    /// Makes every access that starts from now on fail, and waits for any that a worker of this context or a peer is
    /// copying. A peer that has the memory mapped may still finish an access that it had started.
    pub fn revoke(&self) {
        if let Backing::Shared(_, mapping) = &self.backing {
            mapping.generation().store(0, Ordering::SeqCst);
        }
        // The lock is held meanwhile, so that a second revoker does not return before the first has finished.
        *self.published.lock() = None;
        self.context.0.registry.regions.revoke(self.id, self.serial);
    }

    /// Revokes the remote key, and gives back the vector that was registered, or else a copy of the bytes.
    pub fn into_vec(mut self) -> Vec<u8> {
        self.revoke();
        match &mut self.backing {
            Backing::Heap(bytes) if bytes.len() == self.window.region.len => std::mem::take(bytes),
            _ => self.into_typed().expect("any length is a whole number of bytes"),
        }
    }

    /// Revokes the remote key, and gives back the `Vec<T>` that was [registered](Context::register_typed), or else a copy
    /// of the contents. If the memory is not a whole number of elements, it comes back unchanged as the error.
    #[expect(clippy::result_large_err, reason = "the error is the argument, which was as large")]
    pub fn into_typed<T: Element>(mut self) -> Result<Vec<T>, Self> {
        if !self.size().is_multiple_of(element_size::<T>()) {
            return Err(self);
        }
        self.revoke();
        if let Backing::Typed(vector) = &mut self.backing
            && let Some(elements) = vector.downcast_mut::<Vec<T>>()
        {
            return Ok(std::mem::take(elements));
        }
        let mut elements = vec![T::new_zeroed(); self.size() / element_size::<T>()];
        // SAFETY: the memory lives as long as `self`, and any bytes are a valid `T`. A peer that maps the memory may
        // still be finishing a write.
        unsafe { copy_shared(self.as_ptr(), elements.as_mut_ptr().cast(), self.size()) };
        Ok(elements)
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
        // SAFETY: the part lies in live memory, of which no slice is lent while `self` is shared.
        unsafe { copy_shared(part.start, out.as_mut_ptr(), part.len) };
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let part = self.part(Access::WRITE, offset, bytes.len())?;
        fence(Ordering::Release);
        // SAFETY: the part lies in live memory, of which no slice is lent while `self` is shared.
        unsafe { copy_shared(bytes.as_ptr(), part.start, part.len) };
        Ok(())
    }

    /// As [`read`](Self::read), into [elements](Element). `offset` counts bytes.
    #[inline]
    pub fn read_typed<T: Element>(&self, offset: usize, out: &mut [T]) -> Result<()> {
        self.read(offset, out.as_mut_bytes())
    }

    /// As [`write`](Self::write), from [elements](Element). `offset` counts bytes.
    #[inline]
    pub fn write_typed<T: Element>(&self, offset: usize, elements: &[T]) -> Result<()> {
        self.write(offset, elements.as_bytes())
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
