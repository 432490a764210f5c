//! Fork safety, which libibverbs can set up only before its first queue or registration.

use std::sync::OnceLock;

use crate::sys::{IBV_FORK_ENABLED, IBV_FORK_UNNEEDED, ibv_fork_init, ibv_fork_status, ibv_is_fork_initialized};

/// What a `fork` does to registered memory. Opening a device takes one, so nothing can come before it is settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settled(Safety);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Safety {
    Unneeded,
    Enabled,
    TooLate,
}

pub fn settle() -> weftline_core::Result<Settled> {
    crate::sys::load()?;
    static SETTLED: OnceLock<Settled> = OnceLock::new();
    // SAFETY: neither call takes anything, and the cell runs them once.
    Ok(*SETTLED.get_or_init(|| decide(unsafe { ibv_is_fork_initialized() }, || unsafe { ibv_fork_init() } == 0)))
}

fn decide(status: ibv_fork_status, enable: impl FnOnce() -> bool) -> Settled {
    Settled(match status {
        IBV_FORK_UNNEEDED => Safety::Unneeded,
        IBV_FORK_ENABLED => Safety::Enabled,
        _ if enable() => Safety::Enabled,
        _ => Safety::TooLate,
    })
}

impl Settled {
    pub fn describe(self) -> &'static str {
        match self.0 {
            Safety::Unneeded => "safe: the kernel copies pinned pages",
            Safety::Enabled => "safe for the parent: a child does not get registered pages",
            Safety::TooLate => {
                "unsafe: the program used verbs before fork safety could be set up; set RDMAV_FORK_SAFE=1"
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::sys::IBV_FORK_DISABLED;

    use super::*;

    #[test]
    fn it_is_set_up_only_where_it_is_needed_and_a_refusal_is_too_late() {
        assert_eq!(decide(IBV_FORK_UNNEEDED, || unreachable!()).0, Safety::Unneeded);
        assert_eq!(decide(IBV_FORK_ENABLED, || unreachable!()).0, Safety::Enabled);
        assert_eq!(decide(IBV_FORK_DISABLED, || true).0, Safety::Enabled);
        assert_eq!(decide(IBV_FORK_DISABLED, || false).0, Safety::TooLate);
    }
}
