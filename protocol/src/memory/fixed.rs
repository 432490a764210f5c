//! Private memory at an address of the caller's choice.

use rustix::mm::{MapFlags, ProtFlags};
use weftline_core::memory::Region;
use weftline_core::{Error, Result};

/// Zeros that are unmapped when this is dropped.
pub struct FixedPages {
    start: usize,
    len: usize,
}

impl FixedPages {
    /// # Safety
    /// Nothing else uses the pages of `region` until this is dropped.
    pub unsafe fn map(region: Region) -> Result<Self> {
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the caller's promise.
        unsafe { rustix::mm::mmap_anonymous(region.start.cast(), region.len, rights, flags) }
            .map_err(|cause| Error::system(format_args!("map {} bytes at {:p}", region.len, region.start), cause))?;
        Ok(Self { start: region.start.expose_provenance(), len: region.len })
    }
}

impl Drop for FixedPages {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and its `Memory` has been revoked.
        _ = unsafe { rustix::mm::munmap(std::ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}
