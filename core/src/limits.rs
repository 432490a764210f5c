//! The process's resource limits: raising the one on descriptors, and keeping clear of the one on a file's size.

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The descriptors below the soft limit that count as the last ones. They are left to the rest of the program.
const HEADROOM: u64 = 32;

/// Doubles the soft limit on descriptors, as far as the hard limit allows. Returns whether it rose.
///
/// It does not go to the hard limit at once, since children inherit it, and some close every number up to it.
pub fn raise_descriptor_limit() -> bool {
    let Rlimit { current: Some(soft), maximum } = getrlimit(Resource::Nofile) else { return false };
    let raised = soft.saturating_mul(2).max(4 * HEADROOM).min(maximum.unwrap_or(u64::MAX));
    raised > soft && setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum }).is_ok()
}

/// Raises the soft limit on descriptors if the process has run out, or nearly. Call it before opening any.
pub fn make_room_for_descriptors() {
    let Some(soft) = getrlimit(Resource::Nofile).current else { return };
    // The kernel hands out the lowest free number, so this one is open only once all below it have been.
    let first_of_the_last = libc::c_int::try_from(soft.saturating_sub(HEADROOM)).unwrap_or(libc::c_int::MAX);
    // SAFETY: the call only asks whether the number is open.
    if unsafe { libc::fcntl(first_of_the_last, libc::F_GETFD) } >= 0 {
        raise_descriptor_limit();
    }
}

/// Fails if a file, or a memfd, may not have `len` bytes. The kernel would kill the process with `SIGXFSZ`.
pub fn check_file_size(len: usize) -> Result<(), Errno> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if len as u64 > limit => Err(Errno::FBIG),
        _ => Ok(()),
    }
}
