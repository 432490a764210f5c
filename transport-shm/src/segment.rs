//! Mapped memfds whose size is sealed, so that no peer can make an access to one fault.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use weftline_core::{Error, ErrorKind, Result, limits};

/// The name of each memfd of a lane or a doorbell.
pub const SEGMENT_NAME: &str = "weftline";

/// A memfd of zeros, which takes memory only as it is touched.
pub fn create_sealed(name: &str, len: usize) -> Result<OwnedFd> {
    let make = || {
        limits::check_file_size(len)?;
        limits::make_room_for_descriptors();
        let fd = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&fd, len as u64)?;
        rustix::fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        rustix::io::Result::Ok(fd)
    };
    make().map_err(|cause| Error::system(format_args!("create {len} bytes of shared memory"), cause))
}

/// Opens a descriptor of another process through /proc, if it is a memfd of this name. The kernel allows that to
/// processes of the same user.
pub fn open_in(process: u64, descriptor: u64, name: &str) -> Option<OwnedFd> {
    limits::make_room_for_descriptors();
    // The numbers may mean anything, so the file is only pinned until its name has been checked.
    let path = format!("/proc/{process}/fd/{descriptor}");
    let pinned = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let path = format!("/proc/thread-self/fd/{}", pinned.as_raw_fd());
    if std::fs::read_link(&path).ok()?.as_os_str() != format!("/memfd:{name} (deleted)").as_str() {
        return None;
    }
    rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()
}

pub struct Mapped {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping is owned, and shared references reach it only through atomics and raw pointers.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

impl Mapped {
    /// Maps what `create_sealed` made, here or in a peer.
    pub fn new(fd: BorrowedFd<'_>, len: usize, writable: bool) -> Result<Self> {
        let sealed = rustix::fs::fcntl_get_seals(fd).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        if !sealed || !rustix::fs::fstat(fd).is_ok_and(|stat| usize::try_from(stat.st_size) == Ok(len)) {
            return Err(Error::new(
                ErrorKind::Protocol,
                format!("the peer's shared memory is not sealed at {len} bytes"),
            ));
        }
        let rights = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { rustix::mm::mmap(std::ptr::null_mut(), len, rights, MapFlags::SHARED, fd, 0) }
            .map_err(|cause| Error::system(format_args!("map {len} bytes of shared memory"), cause))?;
        Ok(Self { start: NonNull::new(start.cast()).expect("mmap never chooses address 0"), len })
    }

    /// Maps `len` bytes of our own memfd, from `offset` on, at `start`.
    ///
    /// # Safety
    /// Nothing else uses those pages until this is dropped.
    pub unsafe fn at(start: *mut u8, len: usize, fd: BorrowedFd<'_>, offset: usize) -> Result<Self> {
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        let refuse = |cause| Error::system(format_args!("map {len} bytes of shared memory at {start:p}"), cause);
        let start = NonNull::new(start).ok_or_else(|| refuse(rustix::io::Errno::INVAL))?;
        // SAFETY: the caller's promise.
        unsafe { rustix::mm::mmap(start.as_ptr().cast(), len, rights, flags, fd, offset as u64) }.map_err(refuse)?;
        Ok(Self { start, len })
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` or `at` made, and nothing borrows it any more.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// A mapping whose length is a constant power of two, which makes its bounds cheap to keep.
pub struct Segment<const LEN: usize>(Mapped);

impl<const LEN: usize> Segment<LEN> {
    /// A new segment, and the descriptor to pass on.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let fd = create_sealed(SEGMENT_NAME, LEN)?;
        Ok((Self::map(fd.as_fd())?, fd))
    }

    pub fn map(fd: BorrowedFd<'_>) -> Result<Self> {
        Mapped::new(fd, LEN, true).map(Self)
    }

    /// The start of the `len` bytes at `offset`, which is masked rather than checked.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> NonNull<u8> {
        let offset = offset & (LEN - 1);
        assert!(len <= LEN - offset);
        // SAFETY: just checked to lie within the mapping.
        unsafe { self.0.start.add(offset) }
    }

    /// The start of the cache line that holds `offset`, which is masked rather than checked.
    #[inline]
    pub fn line(&self, offset: usize) -> *mut u8 {
        self.0.start.as_ptr().wrapping_add(offset & (LEN - crate::ring::LINE))
    }

    /// The word at `offset`, which is masked rather than checked.
    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        const { assert!(LEN.is_power_of_two() && LEN >= 8) };
        // SAFETY: aligned, within the mapping, which outlives the reference, and valid with any contents.
        unsafe { self.0.start.add(offset & (LEN - 8)).cast().as_ref() }
    }

    /// Gives the pages of a part that nobody is using back to the kernel. They read as zeros afterwards.
    pub fn release(&self, offset: usize, len: usize) {
        // SAFETY: within the mapping, to which no reference but atomics exists. Failing only keeps the pages.
        let _ = unsafe { rustix::mm::madvise(self.at(offset, len).as_ptr().cast(), len, Advice::LinuxRemove) };
    }
}
