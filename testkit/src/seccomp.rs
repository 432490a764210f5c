//! Denying system calls, as a container's profile does.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// From now on `call` fails with `EPERM` on this thread and those that it starts: always, or with this first argument.
pub fn deny(call: libc::c_long, first: Option<libc::c_int>) {
    filter([call], first, SeccompAction::Errno(libc::EPERM.unsigned_abs()));
}

/// As [`deny`], and the call kills the process.
pub fn forbid(call: libc::c_long, first: Option<libc::c_int>) {
    filter([call], first, SeccompAction::KillProcess);
}

/// From now on, as with [`deny`], the calls that RHEL 8's kernel lacks fail with `ENOSYS`.
pub fn deny_calls_after_linux_4_18() {
    // On every architecture, the next call to be added was this one.
    filter(libc::SYS_pidfd_send_signal..512, None, SeccompAction::Errno(libc::ENOSYS.unsigned_abs()));
}

fn filter(calls: impl IntoIterator<Item = libc::c_long>, first: Option<libc::c_int>, refusal: SeccompAction) {
    let is = |value| SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64).unwrap();
    let conditions = || first.map(|value| SeccompRule::new(vec![is(value)]).unwrap()).into_iter().collect();
    let rules = calls.into_iter().map(|call| (call, conditions())).collect();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into().unwrap());
    let mut steps = BpfProgram::try_from(filter.unwrap()).unwrap();
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr().cast() };
    // Valgrind knows this older call, and not `seccomp`.
    // SAFETY: the steps have the kernel's layout, and it copies them.
    let install = || unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } == 0;
    // Root needs no `no_new_privs`, which would keep the programs that a test starts from being root again.
    assert!(install() || (rustix::thread::set_no_new_privs(true).is_ok() && install()));
}
