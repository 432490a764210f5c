//! A mapped memfd whose size is sealed, so that no peer can make an access to it fault.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use weftline_core::{Error, ErrorKind, Result};

pub struct Segment {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping is owned, and shared references reach it only through atomics and raw pointers.
unsafe impl Send for Segment {}
// SAFETY: as above.
unsafe impl Sync for Segment {}

impl Segment {
    /// A new segment of zeros, which takes memory only as it is touched, and the descriptor to pass on.
    pub fn create(len: usize) -> Result<(Self, OwnedFd)> {
        let make = || {
            let fd = rustix::fs::memfd_create("weftline", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            rustix::fs::ftruncate(&fd, len as u64)?;
            rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            rustix::io::Result::Ok(fd)
        };
        let fd = make().map_err(|cause| Error::system("create shared memory", cause))?;
        Ok((Self::map(fd.as_fd(), len)?, fd))
    }

    /// Maps a segment that `create` made, here or in a peer.
    pub fn map(fd: BorrowedFd<'_>, len: usize) -> Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !rustix::fs::fstat(fd).is_ok_and(|stat| usize::try_from(stat.st_size) == Ok(len)) {
            return Err(Error::new(
                ErrorKind::Protocol,
                format!("the peer's shared memory is not sealed at {len} bytes"),
            ));
        }
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { rustix::mm::mmap(std::ptr::null_mut(), len, rights, MapFlags::SHARED, fd, 0) }
            .map_err(|cause| Error::system("map shared memory", cause))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never chooses address 0"), len })
    }

    /// The start of the `len` bytes at `offset`.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: just checked to lie within the mapping.
        unsafe { self.start.add(offset) }
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8));
        // SAFETY: aligned, within the mapping, which outlives the reference, and valid with any contents.
        unsafe { self.at(offset, 8).cast().as_ref() }
    }

    /// Gives the pages of a part that nobody is using back to the kernel. They read as zeros afterwards.
    pub fn release(&self, offset: usize, len: usize) {
        // SAFETY: within the mapping, to which no reference but atomics exists. Failing only keeps the pages.
        let _ = unsafe { rustix::mm::madvise(self.at(offset, len).as_ptr().cast(), len, Advice::LinuxRemove) };
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows it any more.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
