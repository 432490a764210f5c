//! A mapped memfd whose size is sealed, so that no peer can make an access to it fault.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use weftline_core::{Error, ErrorKind, Result};

/// `LEN` is a power of two.
pub struct Segment<const LEN: usize> {
    start: NonNull<u8>,
}

// SAFETY: the mapping is owned, and shared references reach it only through atomics and raw pointers.
unsafe impl<const LEN: usize> Send for Segment<LEN> {}
// SAFETY: as above.
unsafe impl<const LEN: usize> Sync for Segment<LEN> {}

impl<const LEN: usize> Segment<LEN> {
    /// A new segment of zeros, which takes memory only as it is touched, and the descriptor to pass on.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let make = || {
            let fd = rustix::fs::memfd_create("weftline", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
            rustix::fs::ftruncate(&fd, LEN as u64)?;
            rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            rustix::io::Result::Ok(fd)
        };
        let fd = make().map_err(|cause| Error::system("create shared memory", cause))?;
        Ok((Self::map(fd.as_fd())?, fd))
    }

    /// Maps a segment that `create` made, here or in a peer.
    pub fn map(fd: BorrowedFd<'_>) -> Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !rustix::fs::fstat(fd).is_ok_and(|stat| usize::try_from(stat.st_size) == Ok(LEN)) {
            return Err(Error::new(
                ErrorKind::Protocol,
                format!("the peer's shared memory is not sealed at {LEN} bytes"),
            ));
        }
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { rustix::mm::mmap(std::ptr::null_mut(), LEN, rights, MapFlags::SHARED, fd, 0) }
            .map_err(|cause| Error::system("map shared memory", cause))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never chooses address 0") })
    }

    /// The start of the `len` bytes at `offset`.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        assert!(offset <= LEN && len <= LEN - offset);
        // SAFETY: just checked to lie within the mapping.
        unsafe { self.start.add(offset) }
    }

    /// The word at `offset`, which is masked rather than checked.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        const { assert!(LEN.is_power_of_two() && LEN >= 8) };
        // SAFETY: aligned, within the mapping, which outlives the reference, and valid with any contents.
        unsafe { self.start.add(offset & (LEN - 8)).cast().as_ref() }
    }

    /// Gives the pages of a part that nobody is using back to the kernel. They read as zeros afterwards.
    pub fn release(&self, offset: usize, len: usize) {
        // SAFETY: within the mapping, to which no reference but atomics exists. Failing only keeps the pages.
        let _ = unsafe { rustix::mm::madvise(self.at(offset, len).as_ptr().cast(), len, Advice::LinuxRemove) };
    }
}

impl<const LEN: usize> Drop for Segment<LEN> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and nothing borrows it any more.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), LEN) };
    }
}
