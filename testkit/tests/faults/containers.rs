//! A peer in each kind of confinement: everything still works, over the best path left, and the report says why.

use weftline::Atomic;
use weftline_testkit::{bytes, deny};

use crate::partner::{KEY, LARGE, Partner, REPORT, ask, echo, isolate};

crate::tests! {
    ["shm,tcp"]: ipc_mount_and_uts_namespaces_cost_nothing,
    ["shm,tcp"]: dev_shm_may_be_read_only_or_tiny,
    ["shm,tcp"]: sys_and_proc_may_be_missing,
    ["shm,tcp"]: a_user_namespace_leaves_the_rings,
    ["shm,tcp"]: a_pid_namespace_leaves_the_rings,
    ["shm,tcp"]: different_users_keep_the_rings,
    ["shm,tcp"]: seccomp_that_denies_cross_process_copies_leaves_the_rings,
    ["shm,tcp"]: seccomp_that_denies_shared_memory_leaves_tcp,
    ["shm,tcp"]: seccomp_that_denies_netlink_and_ip_leaves_shared_memory,
    ["shm,tcp"]: a_network_namespace_leaves_tcp,
}

const DIRECT: &str = "in use shm rings, and direct copies";

pub fn become_user(user: u32) {
    // SAFETY: these change no memory.
    assert_eq!(unsafe { (libc::setgid(user), libc::setuid(user)) }, (0, 0));
}

/// What a partner does to itself first.
pub fn confine(role: &str) {
    match role {
        "another user" => become_user(65533),
        "no copies" => {
            [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev].into_iter().for_each(|call| deny(call, None))
        }
        "no memfd" => deny(libc::SYS_memfd_create, None),
        "no network" => {
            [libc::AF_NETLINK, libc::AF_INET].into_iter().for_each(|family| deny(libc::SYS_socket, Some(family)))
        }
        _ => {}
    }
}

/// Checks the partner's account of its paths, and whether its memory can be mapped here.
fn check(partner: Partner, says: &[&str], mapped: bool) {
    let (mut worker, peer) = partner.meet();
    [0, 20_000, LARGE].into_iter().for_each(|len| echo(&mut worker, peer, len).unwrap());
    let key = ask(&mut worker, peer, KEY, &[]).unwrap();
    let (key, mut back) = (worker.context().unpack_key(&key).unwrap(), vec![0; LARGE - 8]);
    worker.put(peer, key.at(8), &bytes(1, back.len())).unwrap();
    worker.get(peer, key.at(8), &mut back).unwrap();
    assert!(back == bytes(1, back.len()));
    assert_eq!([5u64, 0].map(|add| worker.fetch_atomic(peer, key.at(0), Atomic::add(add)).unwrap()), [0, 5]);
    let report = String::from_utf8(ask(&mut worker, peer, REPORT, &[]).unwrap()).unwrap();
    assert!(says.iter().all(|words| report.contains(words)), "{report}");
    assert_eq!(key.local_pointer().is_some(), mapped);
}

fn confined(role: &str, wrapper: &str) -> Partner {
    isolate();
    Partner::start(role, wrapper)
}

fn after_mounting(commands: &str) -> String {
    format!("exec unshare --mount sh -c '{commands} && exec \"$0\"'")
}

fn ipc_mount_and_uts_namespaces_cost_nothing() {
    check(confined("partner", "exec unshare --ipc --mount --uts"), &[DIRECT], true);
}

fn dev_shm_may_be_read_only_or_tiny() {
    isolate();
    for option in ["ro", "size=4k"] {
        check(
            Partner::start("partner", &after_mounting(&format!("mount -t tmpfs -o {option} none /dev/shm"))),
            &[DIRECT],
            true,
        );
    }
}

fn sys_and_proc_may_be_missing() {
    let partner = confined("partner", &after_mounting("mount -t tmpfs none /sys && mount -t tmpfs none /proc"));
    check(partner, &[DIRECT, "tcp: not tried, as shm connected first"], true);
}

fn a_user_namespace_leaves_the_rings() {
    check(confined("partner", "exec unshare --map-root-user"), &["shm rings alone (process_vm_readv"], true);
}

fn a_pid_namespace_leaves_the_rings() {
    let partner = confined("partner", "exec unshare --pid --kill-child --mount-proc");
    check(partner, &["shm rings alone (the peer's process is in another PID namespace"], false);
}

fn different_users_keep_the_rings() {
    let partner = confined("another user", "exec");
    become_user(65534);
    check(partner, &["shm rings alone (process_vm_readv"], false);
}

fn seccomp_that_denies_cross_process_copies_leaves_the_rings() {
    check(confined("no copies", "exec"), &["shm rings alone (process_vm_readv"], true);
}

fn seccomp_that_denies_shared_memory_leaves_tcp() {
    check(confined("no memfd", "exec"), &["in use tcp lo", "of shared memory: Operation not permitted"], false);
}

fn seccomp_that_denies_netlink_and_ip_leaves_shared_memory() {
    check(confined("no network", "exec"), &[DIRECT, "tcp: cannot list the network interfaces"], true);
}

/// Memory is mapped through /proc, which a network namespace does not hide.
fn a_network_namespace_leaves_tcp() {
    isolate();
    let partner = Partner::on_another_host(1);
    let (mut worker, peer) = partner.meet();
    let report = crate::partner::report(&mut worker, peer);
    assert!(report.contains("shm: no such worker in this network namespace"), "{report}");
    check(partner, &["in use tcp lan0"], true);
}
