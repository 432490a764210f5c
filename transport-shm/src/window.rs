//! Library memory that the peers of this host map, so that their accesses are loads and stores.
//!
//! Each allocation is a memfd of its own: a header, then the bytes. So a revoked one's pages are never used
//! again while a peer maps them. A peer opens it through /proc, which needs no progress of the owner, and
//! which the kernel allows to processes of the owner's user.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weftline_core::memory::{Access, Mapping, Region};
use weftline_core::{Error, ErrorKind, Result, limits, random};

use crate::library;
use crate::map_limit::{ALLOCATED, ATTACHED, Permit};
use crate::segment::{Mapped, create_sealed, open_in};

/// The header's words are the generation, the rights, the owner's words, and the witnesses of registered messages. Its
/// pages take memory only once they are touched. The bytes after it start on a page.
const HEADER: usize = 64 << 10;
pub const WITNESSES: usize = 1024;
const FIRST_WITNESS: usize = HEADER / 8 - WITNESSES;

pub struct Window {
    memory: Mapped,
    /// A second mapping of the bytes, where the owner has chosen their address.
    fixed: Option<Mapped>,
    len: usize,
    /// The owner's process, its descriptor, and the memfd's random name.
    key: [[u8; 8]; 3],
    /// How many messages the owner has registered in it.
    messages: AtomicU64,
    _descriptor: Option<OwnedFd>,
    _permit: Permit,
}

/// A window of this process. Messages that lie in it are recognised until this is dropped.
struct Allocation(Arc<Window>);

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
    let number = u64::from_le_bytes(random()?).max(1);
    let descriptor = create_sealed(&name(number), len.saturating_add(HEADER))?;
    let memory = Mapped::new(descriptor.as_fd(), len.saturating_add(HEADER), true)?;
    let key = [std::process::id().into(), descriptor.as_raw_fd().unsigned_abs().into(), number].map(u64::to_le_bytes);
    // SAFETY: the caller's promise.
    let fixed = place.map(|start| unsafe { Mapped::at(start, len, descriptor.as_fd(), HEADER) }).transpose()?;
    let window = Arc::new(Window { fixed, key, _descriptor: Some(descriptor), ..Window::new(memory, len, permit) });
    window.header()[1].store(access.bits().into(), Ordering::Relaxed);
    library::list(window.clone());
    Ok(Box::new(Allocation(window)))
}

pub fn attach(key: &[u8], len: usize, access: Access) -> Result<Box<dyn Mapping>> {
    let absent = || Error::new(ErrorKind::Unavailable, "the memory's owner is not a process that this one can see");
    let (&[process, descriptor, number], []) = key.as_chunks::<8>() else { return Err(absent()) };
    let [process, descriptor, number] = [process, descriptor, number].map(u64::from_le_bytes);
    let descriptor = open_in(process, descriptor, &name(number)).ok_or_else(absent)?;
    let permit = ATTACHED.take()?;
    let writable = access.allows(Access::WRITE) || access.allows(Access::ATOMIC);
    let memory = Mapped::new(descriptor.as_fd(), len.saturating_add(HEADER), writable)?;
    let window = Window::new(memory, len, permit);
    if window.header()[1].load(Ordering::Relaxed) == u64::from(access.bits()) {
        Ok(Box::new(window))
    } else {
        Err(absent())
    }
}

/// Maps a peer's allocation in order to copy the messages that the peer sends from it or receives into it. The rights
/// of its key are for one-sided operations, and do not apply.
pub fn attach_for_messages(process: u64, descriptor: u64, number: u64) -> Option<Window> {
    let descriptor = open_in(process, descriptor, &name(number))?;
    let size = usize::try_from(rustix::fs::fstat(&descriptor).ok()?.st_size).ok()?;
    let (len, permit) = (size.checked_sub(HEADER)?, ATTACHED.take().ok()?);
    Some(Window::new(Mapped::new(descriptor.as_fd(), size, true).ok()?, len, permit))
}

impl Window {
    fn new(memory: Mapped, len: usize, _permit: Permit) -> Self {
        Self { memory, fixed: None, len, key: Default::default(), messages: 0.into(), _descriptor: None, _permit }
    }

    /// At the owner: the memfd's descriptor, and its random name.
    pub fn file(&self) -> (u64, u64) {
        (u64::from_le_bytes(self.key[1]), u64::from_le_bytes(self.key[2]))
    }

    pub fn next_serial(&self) -> u64 {
        self.messages.fetch_add(1, Ordering::Relaxed)
    }

    /// Any index gives one of the witness words.
    pub fn witness(&self, index: usize) -> &AtomicU64 {
        &self.header()[FIRST_WITNESS + index % WITNESSES]
    }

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
        &self.header()[2..FIRST_WITNESS]
    }

    fn key(&self) -> &[u8] {
        self.key.as_flattened()
    }
}

// SAFETY: as for the window that it keeps.
unsafe impl Mapping for Allocation {
    fn region(&self) -> Region {
        self.0.region()
    }

    fn generation(&self) -> &AtomicU64 {
        self.0.generation()
    }

    fn owner_words(&self) -> &[AtomicU64] {
        self.0.owner_words()
    }

    fn key(&self) -> &[u8] {
        self.0.key()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        library::unlist(&self.0);
    }
}
