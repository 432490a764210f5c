//! Protection zones, and the memory that is registered in them.

use std::ptr::null_mut;
use std::sync::Arc;

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::process::{Resource, getrlimit};
use weftline_core::memory::Region;
use weftline_core::{Error, Result};

use super::abi::{self, Handle, Local, RegionDescription};
use super::{Adapter, quarantine};

/// A protection zone: its endpoints reach its memory, and no other.
pub struct Zone {
    pub adapter: &'static Adapter,
    pub(super) handle: Handle,
}

impl Zone {
    pub fn new(adapter: &'static Adapter) -> Result<Arc<Self>> {
        let mut handle = Handle::NULL;
        // SAFETY: an adapter stays open.
        let code = unsafe { (adapter.library.exclusive().0.pz_create)(adapter.handle, &mut handle) };
        adapter.library.check(code, "create a protection zone")?;
        Ok(Arc::new(Self { adapter, handle }))
    }
}

impl Drop for Zone {
    fn drop(&mut self) {
        // SAFETY: everything that was made in it held it.
        self.adapter.library.free(|dat| unsafe { (dat.pz_free)(self.handle) });
    }
}

/// A local memory region. Dropping it takes the memory away from the device.
pub struct Lmr {
    zone: Arc<Zone>,
    handle: Handle,
    start: u64,
    local_context: u32,
    /// What a peer quotes to reach it.
    pub remote_context: u32,
}

impl Lmr {
    /// # Safety
    /// The region stays valid for these `MEM_PRIV` flags until the result is dropped.
    pub unsafe fn new(zone: &Arc<Zone>, region: Region, privileges: u32) -> Result<Self> {
        let (adapter, mut description) = (zone.adapter, RegionDescription::default());
        adapter.library.check_process()?;
        description.for_va = region.start.cast();
        let (mut handle, mut local_context, mut remote_context, mut len, mut start) = (Handle::NULL, 0, 0, 0, 0);
        // SAFETY: the caller's promise, and the last five are places for the results.
        let code = unsafe {
            (adapter.library.exclusive().0.lmr_create)(
                adapter.handle,
                abi::MEM_TYPE_VIRTUAL,
                description,
                region.len as u64,
                zone.handle,
                privileges | abi::MEM_PRIV_LOCAL_READ_FLAG,
                abi::VA_TYPE_VA,
                &mut handle,
                &mut local_context,
                &mut remote_context,
                &mut len,
                &mut start,
            )
        };
        adapter.library.check(code, format_args!("pin {} bytes on {}", region.len, adapter.name)).map_err(|error| {
            let Some(limit) = getrlimit(Resource::Memlock).current else { return error };
            Error::new(error.kind(), format!("{error}; the locked-memory limit is {limit}: raise `ulimit -l`"))
        })?;
        Ok(Self { zone: zone.clone(), handle, start: region.start.addr() as u64, local_context, remote_context })
    }

    /// Whether this is a forked child, and the region its parent's.
    pub fn is_inherited(&self) -> bool {
        self.zone.adapter.library.is_inherited()
    }

    /// Describes a part of it for a transfer. The device checks the bounds.
    #[inline]
    pub fn part(&self, offset: usize, len: usize) -> Local {
        Local {
            virtual_address: self.start + offset as u64,
            segment_length: len as u32,
            lmr_context: self.local_context,
        }
    }
}

impl Drop for Lmr {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        quarantine::bypass(|| self.zone.adapter.library.free(|dat| unsafe { (dat.lmr_free)(self.handle) }));
    }
}

/// Pages that a forked child does not get, so that a fork never copies them from under the device.
struct Pages(Region, &'static Adapter);

// SAFETY: it only describes the pages; whoever follows the pointer answers for that.
unsafe impl Sync for Pages {}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.1.library.is_inherited() {
            // SAFETY: they were mapped for this value alone. Unmapping a whole mapping does not fail.
            let _ = unsafe { munmap(self.0.start.cast(), self.0.len) };
        }
    }
}

/// Registered memory of the transport's own, which starts as zeros.
pub struct Buffer {
    /// Dropped before the pages.
    pub lmr: Lmr,
    pages: Pages,
}

impl Buffer {
    /// The device may read and write it, and peers may do what the `MEM_PRIV` flags say.
    pub fn new(zone: &Arc<Zone>, len: usize, privileges: u32) -> Result<Self> {
        let refusal = |cause| Error::system(format_args!("map {len} bytes of buffers"), cause);
        // SAFETY: a new mapping overlaps nothing.
        let start = unsafe { mmap_anonymous(null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
        let pages = Pages(Region::host(start.map_err(refusal)?.cast(), len), zone.adapter);
        // SAFETY: no child touches a buffer, and `Pages` knows not to unmap there.
        unsafe { madvise(pages.0.start.cast(), len, Advice::LinuxDontFork) }.map_err(refusal)?;
        // SAFETY: the pages outlive their registration, by the order of the fields.
        let lmr = unsafe { Lmr::new(zone, pages.0, privileges | abi::MEM_PRIV_LOCAL_WRITE_FLAG) }?;
        Ok(Self { lmr, pages })
    }

    /// At most `len` bytes from `offset` on, all within the buffer.
    #[inline]
    pub fn region(&self, offset: usize, len: usize) -> Region {
        self.pages.0.part(offset, len)
    }
}
