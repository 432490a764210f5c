//! What the host denies the transport, and what the transport leaves in its process.

use std::collections::HashSet;
use std::process::Command;

use rustix::process::{Resource, Rlimit, setrlimit};
use weftline::{Access, Address, ErrorKind};
use weftline_core::{Hint, Secret};

use crate::common::{self, carry, check_carry, ends};
use crate::{across, assert_has, change, in_the_vm};

/// Runs the calling test again as a user without privileges, under a locked-memory limit. Returns whether this is that
/// run.
fn as_nobody() -> bool {
    if common::role().is_none() {
        assert!(common::again("nobody").status().unwrap().success());
        return false;
    }
    setrlimit(Resource::Memlock, Rlimit { current: Some(8 << 20), maximum: Some(8 << 20) }).unwrap();
    // SAFETY: it takes only a number.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
    true
}

#[test]
fn under_a_locked_memory_limit_a_large_message_arrives_and_a_large_registration_names_it() {
    if in_the_vm() && as_nobody() {
        let mut ends = across();
        [64 << 20, 3 << 20].into_iter().for_each(|len| check_carry(&mut ends, len));
        let error = ends[0].worker.context().register(vec![0; 64 << 20], Access::ALL).unwrap_err();
        assert_has(&error, ErrorKind::Limit, &["rxe0", "8388608", "`ulimit -l`"]);
        assert!(carry(&mut ends, &[1]).unwrap() == [1]);
    }
}

#[test]
fn without_permission_the_transport_says_so_and_the_others_work() {
    let _closed = (in_the_vm() && common::role().is_none())
        .then(|| change("chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*"));
    if in_the_vm() && as_nobody() {
        let mut ends = ends([(); 2].map(|()| weftline::builder().set("WEFTLINE_TRANSPORTS", "verbs,shm")));
        let verbs = ends[0].worker.transports().into_iter().find(|transport| transport.name == "verbs").unwrap();
        assert!(verbs.unavailable.as_ref().is_some_and(|why| why.contains("Permission denied")), "{verbs:?}");
        check_carry(&mut ends, 100_000);
    }
}

/// libibverbs asks the kernel over netlink.
#[test]
fn without_sys_the_devices_are_still_used() {
    if common::role().is_some() {
        check_carry(&mut across(), 100_000);
    } else if in_the_vm() {
        let (again, mut hidden) = (common::again("blind"), Command::new("unshare"));
        hidden.args(["-m", "sh", "-c", r#"mount -t tmpfs none /sys && exec "$@""#, "sh"]).arg(again.get_program());
        assert!(hidden.args(again.get_args()).env("TEST_ROLE", "blind").status().unwrap().success());
    }
}

#[test]
fn every_descriptor_closes_on_exec() {
    let inherited = || {
        let listing = Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
        String::from_utf8(listing).unwrap().lines().map(String::from).collect::<HashSet<_>>()
    };
    let Some(before) = in_the_vm().then(inherited) else { return };
    let mut ends = ends(["rxe0", "rxe1"].map(|port| common::on(port).set("WEFTLINE_VERBS_CACHE", "userfaultfd")));
    check_carry(&mut ends, 1 << 20);
    assert_eq!(inherited(), before);
}

#[test]
fn a_forgotten_peer_leaves_nothing_behind() {
    let Some([mut caller, absent]) = in_the_vm().then(across) else { return };
    let hints: Vec<_> =
        absent.worker.address().hints(3).map(|bytes| Hint { transport: 3, bytes: bytes.into() }).collect();
    let mut heap_after = |peers| {
        for _ in 0..peers {
            let peer = caller.worker.add_peer(&Address::new(Secret::generate().unwrap(), &hints));
            caller.worker.endpoint(peer).unwrap().start_connect();
            caller.worker.progress();
            caller.worker.endpoint(peer).unwrap().forget();
        }
        // SAFETY: it takes nothing.
        unsafe { libc::mallinfo2() }.uordblks
    };
    let (before, after) = (heap_after(20), heap_after(60));
    assert!(after < before + 60 * 200, "from {before} to {after} bytes");
}
