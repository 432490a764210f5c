//! Denying system calls, as a container's profile does.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// From now on `call` fails with `EPERM` on this thread and those that it starts: always, or with this first argument.
pub fn deny(call: libc::c_long, first: Option<libc::c_int>) {
    let is = |value| SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64).unwrap();
    let rules = [(call, first.map(|value| SeccompRule::new(vec![is(value)]).unwrap()).into_iter().collect())].into();
    let refusal = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into().unwrap());
    let mut steps = BpfProgram::try_from(filter.unwrap()).unwrap();
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr().cast() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // Valgrind knows this older call, and not `seccomp`.
    // SAFETY: the steps have the kernel's layout, and it copies them.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) }, 0);
}
