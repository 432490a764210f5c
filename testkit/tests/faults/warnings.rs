//! The log: one warning for each thing that costs speed or time, and otherwise nothing.

use std::fs::File;
use std::io::{Read, Seek};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, setrlimit};
use weftline::{Access, Tag};

use crate::partner::{LARGE, Partner, echo, isolate, set_variable, shell, worker};

crate::tests! {
    ["shm,tcp"]: a_healthy_worker_says_only_what_it_carried_and_only_at_info,
    ["shm,tcp"]: a_fall_to_tcp_is_warned_of_once,
    ["shm,tcp"]: a_limit_on_file_size_kills_nobody_and_is_named,
    ["shm,tcp"]: an_active_rdma_port_that_the_build_cannot_use_is_named,
    ["shm"]: a_send_that_has_long_waited_for_credit_is_warned_of,
}

/// Collects what this process writes to standard error while `work` runs, which may look at it.
fn logged(work: impl FnOnce(&dyn Fn() -> String)) -> String {
    set_variable("WEFTLINE_RANK", "5");
    weftline::log_to_stderr().unwrap();
    let (file, real) = (tempfile::tempfile().unwrap(), rustix::io::dup(std::io::stderr()).unwrap());
    let read = || {
        let (mut file, mut text): (&File, _) = (&file, String::new());
        file.rewind().and_then(|()| file.read_to_string(&mut text)).map(|_| text).unwrap()
    };
    rustix::stdio::dup2_stderr(&file).unwrap();
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(&read)));
    rustix::stdio::dup2_stderr(real).unwrap();
    assert!(outcome.is_ok(), "{}", read());
    read()
}

fn assert_one_line(log: &str, words: &[&str]) {
    let is_whole = log.starts_with("weftline: rank 5 on ") && words.iter().all(|word| log.contains(word));
    assert!(is_whole && log.lines().count() == 1, "{log}");
}

fn a_healthy_worker_says_only_what_it_carried_and_only_at_info() {
    set_variable("WEFTLINE_LOG", "info");
    let partner = Partner::new();
    let log = logged(|_| {
        let (mut worker, peer) = partner.meet();
        echo(&mut worker, peer, LARGE).unwrap();
    });
    assert_one_line(&log, &[": info: worker", "closed: shm carried", "and 3000", "on 1 lane"]);
}

fn a_fall_to_tcp_is_warned_of_once() {
    let partners = [(); 2].map(|()| Partner::new());
    let log = logged(|_| {
        let mut worker = worker();
        weftline_testkit::deny(libc::SYS_memfd_create, None);
        for partner in &partners {
            let peer = worker.add_peer(&partner.address);
            echo(&mut worker, peer, 10).unwrap();
        }
    });
    assert_one_line(&log, &["warning", "over tcp, although both have shm", "Operation not permitted"]);
}

fn a_limit_on_file_size_kills_nobody_and_is_named() {
    let partner = Partner::new();
    let limit = |bytes| setrlimit(Resource::Fsize, Rlimit { current: Some(bytes), maximum: Some(bytes) }).unwrap();
    let log = logged(|_| {
        limit(2 << 20);
        let (mut worker, peer) = partner.meet();
        worker.context().allocate(LARGE, Access::ALL).unwrap();
        echo(&mut worker, peer, LARGE).unwrap();
        limit(100_000);
        let (mut worker, peer) = partner.meet();
        echo(&mut worker, peer, LARGE).unwrap();
    });
    let [first, second] = log.lines().collect::<Vec<_>>()[..] else { panic!("{log}") };
    assert_one_line(first, &["peers cannot map", "`ulimit -f`"]);
    assert_one_line(second, &["shm is not used", "`ulimit -f`"]);
}

fn an_active_rdma_port_that_the_build_cannot_use_is_named() {
    isolate();
    // SAFETY: it changes no memory and no descriptor.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
    shell("mount --make-rprivate / && mount -t tmpfs none /sys/class && mkdir -p /sys/class/infiniband/mlx5_0/ports/1");
    set_variable("WEFTLINE_TRANSPORTS", "all");
    let log = logged(|read| {
        shell("echo 1: DOWN >/sys/class/infiniband/mlx5_0/ports/1/state");
        worker();
        shell("echo 4: ACTIVE >/sys/class/infiniband/mlx5_0/ports/1/state");
        weftline::builder().set("WEFTLINE_TRANSPORTS", "^verbs").build().unwrap();
        assert_eq!(read(), "");
        drop([worker(), worker()]);
    });
    assert_one_line(&log, &["RDMA is active on mlx5_0:1", "verbs"]);
}

fn a_send_that_has_long_waited_for_credit_is_warned_of() {
    set_variable("WEFTLINE_LINGER", "0");
    let partner = Partner::new();
    let log = logged(|read| {
        let (mut worker, peer) = partner.meet();
        partner.signal(Signal::STOP);
        for _ in 0..10 {
            worker.send_owned(peer, Tag(0), vec![0; 30_000], 0);
        }
        while read().is_empty() {
            worker.wait_any(Some(Duration::from_millis(200)));
        }
    });
    assert_one_line(&log, &["have long waited for credit: it has made no progress"]);
}
