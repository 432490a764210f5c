//! Who is who among processes: the rank that a launcher has left in the environment, which process that launcher is,
//! and who is at the other end of a Unix socket.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::process::{PTracer, Pid, getppid, set_ptracer};

/// The variables in which launchers give a rank. Of launchers that run inside one another, the inner comes first.
pub const RANK_VARIABLES: [&str; 5] =
    ["WEFTLINE_RANK", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"];

fn rank_variable() -> Option<(&'static str, OsString)> {
    RANK_VARIABLES.into_iter().find_map(|name| Some((name, std::env::var_os(name).filter(|rank| !rank.is_empty())?)))
}

/// The rank that a launcher has given this process.
pub fn rank() -> Option<usize> {
    rank_variable()?.1.to_str()?.trim().parse().ok()
}

/// This host's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The parent of a process, unless that has ended.
pub fn parent_of(process: Pid) -> Option<Pid> {
    let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
    let field = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(b"PPid:"))?;
    Pid::from_raw(str::from_utf8(field).ok()?.trim().parse().ok()?)
}

/// The process that started this host's ranks: the nearest ancestor that does not have our rank, as a wrapper does.
///
/// It is never process 1, which is the ancestor of all.
pub fn launcher() -> Option<Pid> {
    let (name, rank) = rank_variable()?;
    launcher_above(getppid(), name, &rank)
}

/// As [`launcher`], for a child of `parent` whose environment has `rank` in the variable `name`.
pub fn launcher_above(parent: Option<Pid>, name: &str, rank: &OsStr) -> Option<Pid> {
    let entry = [name.as_bytes(), b"=", rank.as_bytes()].concat();
    let has_the_rank = |process: &Pid| {
        let environment = std::fs::read(format!("/proc/{process}/environ")).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|other| other == entry)
    };
    let mut ancestors = std::iter::successors(parent, |&process| parent_of(process));
    ancestors.find(|process| !has_the_rank(process)).filter(|process| !process.is_init())
}

/// The process and the user at the other end of a Unix socket. The process is 0 if it has no id in our namespace.
pub fn peer_credentials(socket: BorrowedFd<'_>) -> Option<libc::ucred> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (room, mut len) = ((&raw mut credentials).cast(), size_of_val(&credentials) as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes to `credentials`.
    let outcome = unsafe { libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, room, &mut len) };
    (outcome == 0).then_some(credentials)
}

/// Yama's `ptrace_scope`, which is 0 where the kernel has no Yama. At 1, a process may read the memory only of its
/// descendants, and of processes that admit it. Above that, it may read none without `CAP_SYS_PTRACE`.
pub fn ptrace_scope() -> u8 {
    let text = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    text.trim().parse().unwrap_or(0)
}

/// Has Yama let `ancestor` and its descendants, and no others, read and write this process's memory.
pub fn admit_descendants_of(ancestor: Pid) {
    // Where it fails, each lane's report says that direct copies are refused.
    _ = set_ptracer(PTracer::ProcessID(ancestor));
}
