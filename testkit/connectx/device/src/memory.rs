//! The adapter's DMA: reads and writes in any process of the fabric, by virtual address.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{io, process, ptr};

use crate::fatal;

/// Bytes in some process.
#[derive(Clone, Copy)]
pub struct Span {
    pub pid: u32,
    pub address: u64,
    pub length: u64,
    /// The number of the MR through which a request reaches them, or 0.
    pub key: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Failure {
    /// The process has ended.
    Gone,
    Unmapped,
}

impl Span {
    fn at(pid: u32, address: u64, length: u64) -> Self {
        Self { pid, address, length, key: 0 }
    }

    /// The model's own bytes as a source. They must outlive the span.
    pub fn of(bytes: &[u8]) -> Self {
        Self::at(process::id(), bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64)
    }

    /// The model's own bytes as a destination. They must outlive the span, and not be used meanwhile.
    pub fn of_mut(bytes: &mut [u8]) -> Self {
        Self::at(process::id(), bytes.as_mut_ptr().expose_provenance() as u64, bytes.len() as u64)
    }

    fn after(self, bytes: u64) -> Self {
        Self { address: self.address + bytes, length: self.length - bytes, ..self }
    }

    fn vector(self) -> libc::iovec {
        libc::iovec { iov_base: self.address as *mut c_void, iov_len: self.length as usize }
    }
}

pub fn total(spans: &[Span]) -> u64 {
    spans.iter().map(|span| span.length).sum()
}

/// Moves some bytes between spans of one length, of which `near` is in this process, and says how many.
fn step(near: Span, far: Span, outward: bool) -> Result<u64, Failure> {
    let checked = |moved: isize| u64::try_from(moved).map_err(|_| io::Error::last_os_error());
    let call = if outward { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: the kernel checks both ranges. Each is a buffer of the model or memory lent to the device.
    let mut moved = checked(unsafe { call(far.pid as i32, &near.vector(), 1, &far.vector(), 1, 0) });
    if moved.as_ref().is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS))) {
        // A seccomp filter on the program would not bind an adapter.
        moved = File::options().read(true).write(true).open(format!("/proc/{}/mem", far.pid)).and_then(|file| {
            let (fd, near, offset) = (file.as_raw_fd(), near.vector(), far.address as i64);
            let call = if outward { libc::pwritev } else { libc::preadv };
            // SAFETY: as above.
            checked(unsafe { call(fd, &near, 1, offset) })
        });
    }
    match moved.map_err(|error| (error.raw_os_error(), error)) {
        Ok(0) | Err((Some(libc::ESRCH | libc::ENOENT), _)) => Err(Failure::Gone),
        Ok(moved) => Ok(moved),
        Err((Some(libc::EFAULT | libc::EIO), _)) => Err(Failure::Unmapped),
        Err((_, error)) => fatal(format_args!("cannot reach the memory of process {}: {error}", far.pid)),
    }
}

/// Copies all of `sources` to the start of `targets`, which must be long enough.
pub fn copy(sources: &[Span], targets: &[Span]) -> Result<(), Failure> {
    let (me, mut targets) = (process::id(), targets.iter().copied());
    let mut target = Span::of(&[]);
    for mut source in sources.iter().copied() {
        while source.length > 0 {
            while target.length == 0 {
                target = targets.next().expect("the caller checked the lengths");
            }
            let length = source.length.min(target.length);
            let (from, to) = (Span { length, ..source }, Span { length, ..target });
            let moved = if from.pid == me {
                step(from, to, true)?
            } else if to.pid == me {
                step(to, from, false)?
            } else {
                let mut bounce = vec![0; length.min(1 << 20) as usize];
                let bounce = Span::of_mut(&mut bounce);
                copy(&[Span { length: bounce.length, ..from }], &[bounce])?;
                copy(&[bounce], &[to])?;
                bounce.length
            };
            (source, target) = (source.after(moved), target.after(moved));
        }
    }
    Ok(())
}

/// Reads from a queue, which fails only if its process has died.
pub fn read_queue(pid: u32, address: u64, bytes: &mut [u8]) -> Result<(), Failure> {
    if pid == process::id() {
        // SAFETY: libmlx5 keeps a queue's memory until the queue is destroyed, and callers stay inside it.
        unsafe { ptr::copy_nonoverlapping(address as *const u8, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    } else {
        copy(&[Span::at(pid, address, bytes.len() as u64)], &[Span::of_mut(bytes)])
    }
}

/// Reads a big-endian doorbell record, which its owner may be writing.
pub fn read_record(pid: u32, address: u64) -> Option<u32> {
    if pid == process::id() {
        // SAFETY: as in `read_queue`; records are aligned.
        return Some(u32::from_be(unsafe { ptr::read_volatile(address as *const u32) }));
    }
    // The kernel may copy byte by byte, so only a value seen twice is whole.
    let read = || {
        let mut bytes = [0; 4];
        copy(&[Span::at(pid, address, 4)], &[Span::of_mut(&mut bytes)]).ok().map(|()| u32::from_be_bytes(bytes))
    };
    let mut value = read()?;
    loop {
        match read()? {
            again if again == value => return Some(value),
            again => value = again,
        }
    }
}

/// Writes a completion, its last byte (which holds the owner bit) after the others.
pub fn write_entry(pid: u32, address: u64, entry: &[u8; 64]) {
    if pid == process::id() {
        // SAFETY: as in `read_queue`. The poller leaves the entry alone until it sees the release store.
        unsafe {
            ptr::copy_nonoverlapping(entry.as_ptr(), address as *mut u8, 63);
            AtomicU8::from_ptr((address + 63) as *mut u8).store(entry[63], Ordering::Release);
        }
    } else {
        _ = copy(&[Span::of(&entry[..63]), Span::of(&entry[63..])], &[Span::at(pid, address, 64)]);
    }
}
