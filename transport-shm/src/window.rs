//! Library memory that the peers of this host map, so that their accesses are loads and stores.
//!
//! Each allocation is a memfd of its own: a header, then the bytes. So a revoked one's pages are never used
//! again while a peer maps them. A peer opens it through /proc, which needs no progress of the owner, and
//! which the kernel allows to processes of the owner's user.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use weftline_core::memory::{Access, Mapping, Region};
use weftline_core::{Error, ErrorKind, Result, limits, random};

use crate::map_limit::{ALLOCATED, ATTACHED, Permit};
use crate::segment::{Mapped, create_sealed, open_in};

/// The header's words are the generation, the rights, and the owner's words. Its pages take memory only once they are
/// touched. The bytes after it start on a page.
const HEADER: usize = 64 << 10;

struct Window {
    memory: Mapped,
    /// A second mapping of the bytes, where the owner has chosen their address.
    fixed: Option<Mapped>,
    len: usize,
    /// The owner's process, its descriptor, and the memfd's random name.
    key: [[u8; 8]; 3],
    _descriptor: Option<OwnedFd>,
    _permit: Permit,
}

fn name(number: u64) -> String {
    format!("weftline-{number:016x}")
}

/// # Safety
/// With a `place`, nothing else uses the `len` bytes there until the window is dropped.
pub unsafe fn allocate(len: usize, access: Access, place: Option<*mut u8>) -> Result<Box<dyn Mapping>> {
    if let Err(cause) = limits::check_file_size(len.saturating_add(HEADER)) {
        return Err(Error::new(ErrorKind::Unavailable, Error::system("share that much memory", cause).to_string()));
    }
    let permit = ALLOCATED.take()?;
    let number = u64::from_le_bytes(random()?);
    let descriptor = create_sealed(&name(number), len.saturating_add(HEADER))?;
    let memory = Mapped::new(descriptor.as_fd(), len.saturating_add(HEADER), true)?;
    let key = [std::process::id().into(), descriptor.as_raw_fd().unsigned_abs().into(), number].map(u64::to_le_bytes);
    // SAFETY: the caller's promise.
    let fixed = place.map(|start| unsafe { Mapped::at(start, len, descriptor.as_fd(), HEADER) }).transpose()?;
    let window = Window { memory, fixed, len, key, _descriptor: Some(descriptor), _permit: permit };
    window.header()[1].store(access.bits().into(), Ordering::Relaxed);
    Ok(Box::new(window))
}

pub fn attach(key: &[u8], len: usize, access: Access) -> Result<Box<dyn Mapping>> {
    let absent = || Error::new(ErrorKind::Unavailable, "the memory's owner is not a process that this one can see");
    let (&[process, descriptor, number], []) = key.as_chunks::<8>() else { return Err(absent()) };
    let [process, descriptor, number] = [process, descriptor, number].map(u64::from_le_bytes);
    let descriptor = open_in(process, descriptor, &name(number)).ok_or_else(absent)?;
    let permit = ATTACHED.take()?;
    let writable = access.allows(Access::WRITE) || access.allows(Access::ATOMIC);
    let memory = Mapped::new(descriptor.as_fd(), len.saturating_add(HEADER), writable)?;
    let window = Window { memory, fixed: None, len, key: Default::default(), _descriptor: None, _permit: permit };
    if window.header()[1].load(Ordering::Relaxed) == u64::from(access.bits()) {
        Ok(Box::new(window))
    } else {
        Err(absent())
    }
}

impl Window {
    fn header(&self) -> &[AtomicU64; HEADER / 8] {
        // SAFETY: the mapping starts on a page, holds the header, and outlives the reference.
        unsafe { self.memory.start().cast().as_ref() }
    }
}

// SAFETY: the mapping is owned, sealed at its size, and writable wherever the rights need it to be.
unsafe impl Mapping for Window {
    fn region(&self) -> Region {
        let after_header = self.memory.start().as_ptr().wrapping_add(HEADER);
        Region::host(self.fixed.as_ref().map_or(after_header, |fixed| fixed.start().as_ptr()), self.len)
    }

    fn generation(&self) -> &AtomicU64 {
        &self.header()[0]
    }

    fn owner_words(&self) -> &[AtomicU64] {
        &self.header()[2..]
    }

    fn key(&self) -> &[u8] {
        self.key.as_flattened()
    }
}
