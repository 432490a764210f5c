//! Linux 4.18, as far as a newer kernel can stand in: it has no later system call or socket option, and a shorter
//! `tcp_info`.

use std::ffi::{c_int, c_void};
use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use weftline::{Address, Pattern, Tag};

use crate::partner::{LARGE, Partner, REPORT, ask, echo, isolate, shell, spawn, worker};
use crate::silence;

crate::tests! {
    ["shm"]: direct_copies_need_no_newer_system_call,
    ["tcp"]: no_finished_send_is_lost_where_the_window_is_not_reported,
    ["tcp"]: an_old_kernel_tells_a_stopped_peer_from_a_dead_one,
    ["tcp"]: an_old_kernel_survives_an_outage,
    ["tcp"]: an_old_kernel_notices_a_vanished_host,
}

/// The variable makes partners old too.
const VARIABLE: &str = "FAULTS_OLD_KERNEL";
const TCP_INFO_LEN: libc::socklen_t = 200;
const LAST_TCP_OPTION: c_int = 36;
static IS_OLD: AtomicBool = AtomicBool::new(false);

/// Takes the place of the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn getsockopt(socket: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut u32) -> c_int {
    // SAFETY: the caller's promises are those of the system call.
    unsafe {
        if IS_OLD.load(Ordering::Relaxed) && (level, name) == (libc::IPPROTO_TCP, libc::TCP_INFO) {
            *len = (*len).min(TCP_INFO_LEN);
        }
        libc::syscall(libc::SYS_getsockopt, socket, level, name, value, len) as c_int
    }
}

/// Takes the place of the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(socket: c_int, level: c_int, name: c_int, value: *const c_void, len: u32) -> c_int {
    let is_unknown = IS_OLD.load(Ordering::Relaxed) && level == libc::IPPROTO_TCP && name > LAST_TCP_OPTION;
    // SAFETY: the caller's promises are those of the system call.
    unsafe {
        libc::syscall(libc::SYS_setsockopt, socket, level, if is_unknown { -1 } else { name }, value, len) as c_int
    }
}

fn age() {
    // SAFETY: this process has one thread.
    unsafe { std::env::set_var(VARIABLE, "") };
    IS_OLD.store(true, Ordering::Relaxed);
    weftline_testkit::deny_calls_after_linux_4_18();
}

/// What a partner does first. One in the role of the flooder does not return.
pub fn play(role: &str) {
    if std::env::var_os(VARIABLE).is_some() {
        age();
    }
    let Some(receiver) = role.strip_prefix("flooder ") else { return };
    let mut worker = worker();
    let peer = worker.add_peer(&receiver.parse::<Address>().unwrap());
    worker.send(peer, Tag(1), &[]).unwrap();
    for _ in 0..100 {
        worker.send_owned(peer, Tag(0), vec![7; 1000], 0);
    }
    let finished = std::iter::from_fn(|| worker.wait_any(Some(Duration::from_millis(500))));
    println!("{}", finished.filter(|completion| completion.result().is_ok()).count());
    // Input that is unread at exit has the kernel reset the socket, and drop what it has not sent.
    std::io::stdin().lines().next();
    std::process::exit(0);
}

fn direct_copies_need_no_newer_system_call() {
    age();
    let partner = Partner::new();
    let (mut worker, peer) = partner.meet();
    echo(&mut worker, peer, LARGE).unwrap();
    let report = String::from_utf8(ask(&mut worker, peer, REPORT, &[]).unwrap()).unwrap();
    assert!(report.contains("direct copies"), "{report}");
}

fn no_finished_send_is_lost_where_the_window_is_not_reported() {
    isolate();
    shell("echo 4096 16384 16384 >/proc/sys/net/ipv4/tcp_rmem");
    age();
    let mut worker = worker();
    let mut flooder = spawn(&format!("flooder {}", worker.address()), "WEFTLINE_LINGER=0.2 exec");
    let peer = worker.recv(Tag(1), &mut []).unwrap().peer;
    let said = BufReader::new(flooder.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    worker.send(peer, Tag(2), &[]).unwrap();
    assert!(flooder.wait().unwrap().success());
    let arrived = std::iter::from_fn(|| worker.recv(Pattern::tagged(Tag(0)).source(peer), &mut [0; 1000]).ok()).count();
    let finished: usize = said.parse().unwrap();
    assert!(finished > 0 && finished <= arrived && arrived < 100, "{finished} finished, and {arrived} arrived");
}

fn an_old_kernel_tells_a_stopped_peer_from_a_dead_one() {
    age();
    silence::a_stopped_peer_is_never_declared_dead();
}

fn an_old_kernel_survives_an_outage() {
    age();
    silence::an_outage_shorter_than_the_silence_is_survived_idle_or_busy();
}

fn an_old_kernel_notices_a_vanished_host() {
    age();
    silence::a_host_that_vanishes_behind_a_closed_window_is_noticed();
}
