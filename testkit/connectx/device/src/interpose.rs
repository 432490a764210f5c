//! The libc calls through which libibverbs reaches the kernel. Whatever is not about a device goes straight on.
//!
//! On x86-64 a variadic argument arrives like a fixed one, so `open` and `ioctl` are declared with three.

use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::io::Errno;

use crate::ioctl::Request;
use crate::{engine, fatal, shared};

const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
const NETLINK_RDMA: c_int = 20;
const NULL_DEVICE: &CStr = c"/dev/null";

/// What a file descriptor stands for.
#[derive(Clone, Copy)]
pub enum Role {
    Context(u32),
    Channel(u32),
}

/// For each descriptor: the process that opened it (bits 32 and up), whether it is a channel (31), and its number.
static ROLES: [AtomicU64; 65536] = [const { AtomicU64::new(0) }; 65536];

pub fn assign(fd: c_int, role: Role) {
    let low = match role {
        Role::Context(id) => id,
        Role::Channel(id) => id | 1 << 31,
    };
    let entry = ROLES.get(fd as usize).unwrap_or_else(|| fatal("too many open files"));
    entry.store(u64::from(std::process::id()) << 32 | u64::from(low), Ordering::Relaxed);
}

/// The role of a descriptor, and whether this process opened it rather than inherited it.
pub fn role(fd: c_int) -> Option<(Role, bool)> {
    let entry = Some(ROLES.get(fd as usize)?.load(Ordering::Relaxed)).filter(|&entry| entry != 0)?;
    let id = entry as u32 & 0xff_ffff;
    let role = if entry & 1 << 31 == 0 { Role::Context(id) } else { Role::Channel(id) };
    Some((role, (entry >> 32) as u32 == std::process::id()))
}

fn fail(errno: Errno) -> c_int {
    // SAFETY: libc gives each thread a valid `errno`.
    unsafe { *libc::__errno_location() = errno.raw_os_error() };
    -1
}

/// The device whose node `path` names, and the path to use in its place.
///
/// # Safety
/// `path` is null or a C string.
unsafe fn redirect(path: *const c_char) -> (Option<u8>, *const c_char) {
    // SAFETY: the caller's promise.
    let text = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_str().ok()).flatten();
    let device = text.and_then(|text| text.strip_prefix("/dev/infiniband/uverbs")?.parse().ok());
    (device, if device.is_some() { NULL_DEVICE.as_ptr() } else { path })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: the caller keeps the contract of `open`.
    let (device, path) = unsafe { redirect(path) };
    // SAFETY: as above.
    let fd = unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path, flags, mode) } as c_int;
    if let (Some(device), 0..) = (device, fd) {
        let mut fabric = shared::lock();
        let process = engine::start(&mut fabric);
        assign(fd, Role::Context(fabric.open_context(device, process).unwrap_or_else(|_| fatal("too many contexts"))));
    }
    fd
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the caller keeps the contract of `stat`, whose structure is the kernel's on x86-64.
    unsafe { libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, redirect(path).1, status, 0) as c_int }
}

/// What `stat` is in a library that was built for glibc 2.32 or older, as conda's are.
#[unsafe(no_mangle)]
unsafe extern "C" fn __xstat(_version: c_int, path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { stat(path, status) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // SAFETY: the caller keeps the contract of `access`.
    unsafe { libc::syscall(libc::SYS_faccessat, libc::AT_FDCWD, redirect(path).1, mode) as c_int }
}

/// The locked-memory limit is the fabric's, and not the host's.
#[unsafe(no_mangle)]
unsafe extern "C" fn getrlimit(resource: c_uint, limit: *mut libc::rlimit) -> c_int {
    if resource != libc::RLIMIT_MEMLOCK {
        // SAFETY: the caller keeps the contract of `getrlimit`.
        return unsafe { libc::syscall(libc::SYS_getrlimit, resource, limit) as c_int };
    }
    let least =
        shared::lock().ledger.settings.devices.iter().map(|device| device.locked_memory).fold(u64::MAX, u64::min);
    // SAFETY: the caller gives a place for the limits.
    unsafe { limit.write(libc::rlimit { rlim_cur: least, rlim_max: least }) };
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: c_int) -> c_int {
    if let Some((role, true)) = role(fd) {
        ROLES[fd as usize].store(0, Ordering::Relaxed);
        let mut fabric = shared::lock();
        match role {
            Role::Context(id) => {
                fabric.reclaim(id);
                fabric.counters().live.contexts -= 1;
            }
            Role::Channel(id) => fabric.close_channel(id),
        }
    }
    // SAFETY: the caller gives the descriptor up.
    unsafe { libc::syscall(libc::SYS_close, fd) as c_int }
}

/// libibverbs reads `SYSFS_PATH` only if RDMA netlink fails.
#[unsafe(no_mangle)]
extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    if (domain, protocol) == (libc::AF_NETLINK, NETLINK_RDMA) {
        return fail(Errno::PROTONOSUPPORT);
    }
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_socket, domain, kind, protocol) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, code: c_ulong, argument: *mut c_void) -> c_int {
    let (RDMA_VERBS_IOCTL, Some((Role::Context(context), _))) = (code as u32, role(fd)) else {
        // SAFETY: the caller keeps the contract of `ioctl`.
        return unsafe { libc::syscall(libc::SYS_ioctl, fd, code, argument) as c_int };
    };
    // SAFETY: this code takes a verbs request, which the caller lends for the call.
    let mut request = unsafe { Request::new(argument) };
    let outcome = shared::lock().command(context, &mut request);
    outcome.map_or_else(fail, |()| 0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    address: *mut c_void,
    length: usize,
    access: c_int,
    flags: c_int,
    fd: c_int,
    offset: libc::off_t,
) -> *mut c_void {
    // The C library's own function, under its other name, since UCX hears of new mappings by patching it.
    // SAFETY: the caller keeps the contract of `mmap`, and the place and length are its own.
    let map = |access, flags, fd, offset| unsafe { libc::mmap64(address, length, access, flags, fd, offset) } as c_long;
    let Some((Role::Context(context), true)) = role(fd) else { return map(access, flags, fd, offset) as *mut c_void };
    let anonymous = |access| map(access, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0);
    let outcome = shared::lock().map_page(context, offset as u64, length, anonymous);
    outcome.unwrap_or_else(|errno| fail(errno).into()) as *mut c_void
}
