//! Direct copies between two processes, through `process_vm_readv` and `process_vm_writev`.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use weftline_core::memory::{Region, Registration};
use weftline_core::{Result, launch, random};

/// For this long after a process was seen alive, its id cannot have passed to another.
pub const TRUST: Duration = Duration::from_millis(1);

/// A word of some process, and the value that proves it to be the right word of the right process.
#[derive(Clone, Copy)]
pub struct Witness {
    pub address: u64,
    pub value: u64,
}

/// Registers memory for peers to read. That costs no system call: the key names the bytes and a witness
/// that the reader reads after them, and which the registration clears when it is dropped.
pub struct Exposer {
    identity: Box<AtomicU64>,
    next_value: AtomicU64,
}

impl Exposer {
    pub fn new() -> Result<Self> {
        let odd = || random().map(|bytes| AtomicU64::new(u64::from_le_bytes(bytes) | 1));
        Ok(Self { identity: Box::new(odd()?), next_value: odd()? })
    }

    /// Lets a peer check that it can read this process.
    pub fn witness(&self) -> Witness {
        Witness { address: self.identity.as_ptr() as u64, value: self.identity.load(Ordering::Relaxed) }
    }

    pub fn probe_self(&self) -> Result<(), String> {
        Neighbour::probe(rustix::process::getpid().as_raw_pid(), self.witness()).map(drop)
    }
}

struct Exposed {
    witness: AtomicU64,
    key: [[u8; 8]; 4],
}

impl Exposer {
    pub fn expose(&self, region: Region) -> Box<dyn Registration> {
        let value = self.next_value.fetch_add(2, Ordering::Relaxed);
        let mut exposed = Box::new(Exposed { witness: AtomicU64::new(value), key: Default::default() });
        exposed.key =
            [region.start as u64, region.len as u64, exposed.witness.as_ptr() as u64, value].map(u64::to_le_bytes);
        exposed
    }
}

impl Registration for Exposed {
    fn key(&self) -> &[u8] {
        self.key.as_flattened()
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        // SAFETY: our own word. The write is volatile because its only reader is another process.
        unsafe { self.witness.as_ptr().write_volatile(0) };
        // The owner's next writes to the region must not be seen before it.
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

/// A peer's process, whose memory we have been able to read.
pub struct Neighbour {
    pid: libc::pid_t,
    /// Proves that the id is still the peer's.
    identity: Witness,
    may_write: bool,
    seen_alive: Instant,
}

fn vector(start: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start as *mut libc::c_void, iov_len: len }
}

/// Reads `target.len` bytes at `source` in `pid`, and then the witness.
///
/// # Safety
/// The target is valid for writes.
pub unsafe fn read(pid: libc::pid_t, source: u64, target: Region, witness: Witness) -> std::io::Result<()> {
    let mut value = 0u64;
    let local = [vector(target.start as u64, target.len), vector(&raw mut value as u64, 8)];
    let remote = [vector(source, target.len), vector(witness.address, 8)];
    // SAFETY: the kernel writes only to `local`, which is the caller's target and our own word.
    match usize::try_from(unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) }) {
        Err(_) => Err(std::io::Error::last_os_error()),
        Ok(read) if read == target.len + 8 && value == witness.value => Ok(()),
        Ok(_) => Err(std::io::ErrorKind::InvalidData.into()),
    }
}

/// Reads nothing but a process's witness.
pub fn check(pid: libc::pid_t, witness: Witness) -> std::io::Result<()> {
    // SAFETY: the target is empty.
    unsafe { read(pid, 0, Region::host(std::ptr::null_mut(), 0), witness) }
}

/// Whether the other end of a lane's socket has been closed, by its worker or by the end of its process.
pub fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    let mut set = [PollFd::from_borrowed_fd(socket, PollFlags::RDHUP)];
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut set, Some(&Timespec::default()))).is_ok_and(|ready| ready > 0)
}

impl Neighbour {
    pub fn probe(pid: libc::pid_t, identity: Witness) -> Result<Self, String> {
        if pid == 0 {
            return Err("the peer's process is in another PID namespace".into());
        }
        check(pid, identity).map_err(|why| match launch::ptrace_scope() {
            scope @ 1.. if why.raw_os_error() == Some(libc::EPERM) => {
                format!("process_vm_readv: {why}, and Yama's ptrace_scope is {scope}")
            }
            _ => format!("process_vm_readv: {why}"),
        })?;
        Ok(Self { pid, identity, may_write: true, seen_alive: Instant::now() })
    }

    /// Whether no write has failed so far.
    pub fn may_write(&self) -> bool {
        self.may_write
    }

    /// Writes `source` at `target` in the peer, whose lane has this socket. Returns whether all of it was written.
    ///
    /// # Safety
    /// The source is valid for reads. The peer has asked for these bytes there, and keeps that memory meanwhile.
    pub unsafe fn write(&mut self, socket: BorrowedFd<'_>, source: Region, target: u64) -> bool {
        let (local, remote) = (vector(source.start as u64, source.len), vector(target, source.len));
        // SAFETY: the caller's promise. The kernel only reads the source.
        let write = |pid| usize::try_from(unsafe { libc::process_vm_writev(pid, &local, 1, &remote, 1, 0) });
        self.may_write = self.is_alive(socket) && write(self.pid) == Ok(source.len);
        self.may_write
    }

    /// An invitation may be read long after its writer died, when the id could be a stranger's.
    fn is_alive(&mut self, socket: BorrowedFd<'_>) -> bool {
        let now = Instant::now();
        if now - self.seen_alive > TRUST {
            if has_hung_up(socket) || check(self.pid, self.identity).is_err() {
                return false;
            }
            self.seen_alive = now;
        }
        true
    }
}
