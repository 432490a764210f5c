//! Registered buffers, for messages and for bytes that are not worth a registration of their own.

use std::sync::Arc;

use crate::sys::ibv_access_flags;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use weftline_core::{Error, Result};

use crate::device::Device;
use crate::ibv::{Adapter, Mr};
use crate::wr::Local;

/// The longest send, which is part of the wire format: 8 KiB of payload and its heads.
pub const BUFFER: usize = (8 << 10) + 128;
/// The longest read or write that is copied.
pub const BULK: usize = 64 << 10;
/// A pool grows by about this many bytes.
const GROWTH: usize = 16 * BUFFER;
/// Beyond this many slabs, a pool grows only for a lane that has no buffer.
const PLENTY: usize = 16;

/// Pages of their own, so that fork safety hides nothing else from a child.
struct Pages(*mut u8, usize);

// SAFETY: it only owns the mapping.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the registration, through which alone the device reaches them, is dropped first.
        let _ = unsafe { munmap(self.0.cast(), self.1) };
    }
}

/// Registered zeros.
pub struct Slab {
    pub mr: Mr,
    pages: Pages,
}

impl Slab {
    pub fn new(adapter: &Arc<Adapter>, len: usize, access: ibv_access_flags) -> Result<Self> {
        // SAFETY: a fresh mapping, which lives as long as its registration.
        unsafe {
            let start =
                mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
                    .map_err(|cause| Error::system(format_args!("map {len} bytes of buffers"), cause))?;
            let (pages, access) = (Pages(start.cast(), len), access | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE);
            let address = start.expose_provenance();
            Ok(Self { mr: Mr::new(adapter, address, len, address as u64, access)?, pages })
        }
    }

    pub fn start(&self) -> *mut u8 {
        self.pages.0
    }

    pub fn part(&self, offset: usize, len: usize) -> Local {
        assert!(offset + len <= self.pages.1);
        Local { start: self.pages.0.wrapping_add(offset), len, key: self.mr.local_key }
    }

    fn buffer(&self, index: usize, size: usize) -> Buffer {
        let Local { start, key, .. } = self.part(index * size, size.max(BUFFER));
        Buffer { start: start.cast_mut(), key }
    }
}

/// At least `BUFFER` bytes of a slab.
pub struct Buffer {
    pub start: *mut u8,
    key: u32,
}

// SAFETY: it stays with the rail whose slab it lies in.
unsafe impl Send for Buffer {}

impl Buffer {
    #[inline(always)]
    pub fn first(&self, len: usize) -> Local {
        Local { start: self.start, len, key: self.key }
    }

    /// # Safety
    /// Its slab is alive, and the device is not using it.
    #[inline(always)]
    pub unsafe fn bytes(&mut self) -> &mut [u8; BUFFER] {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.start.cast() }
    }
}

/// Buffers of one size that a rail's lanes share. The one given back last is taken first, while it is in the cache.
pub struct Pool {
    free: Vec<Buffer>,
    slabs: Vec<Slab>,
    size: usize,
    /// Whether it could not grow for a taker that had none.
    pub refused: bool,
    access: ibv_access_flags,
    adapter: Arc<Adapter>,
}

impl Pool {
    pub fn new(device: &Device, size: usize) -> Self {
        let (access, adapter) = (device.relaxed_ordering(), device.adapter.clone());
        Self { free: Vec::new(), slabs: Vec::new(), size, refused: false, access, adapter }
    }

    pub fn grow(&mut self) -> Result<()> {
        let slab = Slab::new(&self.adapter, GROWTH / self.size * self.size, self.access)?;
        self.free.extend((0..GROWTH / self.size).map(|index| slab.buffer(index, self.size)));
        self.slabs.push(slab);
        Ok(())
    }

    /// `needy` says that the taker holds none, so that peers which take no messages cannot starve it.
    #[inline(always)]
    pub fn take(&mut self, needy: bool) -> Option<Buffer> {
        self.free.pop().or_else(|| self.take_new(needy))
    }

    #[cold]
    fn take_new(&mut self, needy: bool) -> Option<Buffer> {
        if needy || self.slabs.len() < PLENTY {
            self.refused |= self.grow().is_err() && needy;
        }
        self.free.pop()
    }

    /// Whether `take` would give `count` buffers to a taker that can do without them.
    #[inline]
    pub fn has(&mut self, count: usize) -> bool {
        self.free.len() >= count || (self.slabs.len() < PLENTY && self.grow().is_ok() && self.free.len() >= count)
    }

    #[inline(always)]
    pub fn give(&mut self, buffer: Buffer) {
        self.free.push(buffer);
    }
}
