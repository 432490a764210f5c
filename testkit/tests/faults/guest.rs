//! The library in someone else's process.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::Signal;
use weftline::{Access, ErrorKind, Pattern, Tag};

use crate::partner::{FORK, KEY, LARGE, Partner, ask, descriptors, echo, status, worker};

crate::tests! {
    ["shm", "tcp"]: writing_to_a_dead_peer_raises_no_signal,
    ["shm", "tcp"]: it_adds_no_handler_no_thread_and_no_descriptor_that_outlives_it_or_an_exec,
    ["shm", "tcp"]: interrupted_calls_resume,
    ["shm", "tcp"]: a_forked_child_that_lives_on_hides_no_death,
}

fn writing_to_a_dead_peer_raises_no_signal() {
    let partner = Partner::new();
    let (mut worker, peer) = partner.meet();
    // Only a sleeper's socket is written to over shared memory.
    while !std::fs::read_to_string(format!("/proc/{}/stat", partner.child.id())).unwrap().contains(") S ") {
        std::thread::yield_now();
    }
    partner.signal(Signal::KILL);
    (0..100).for_each(|_| _ = worker.try_send(peer, Tag(0), &[1]));
    assert_eq!(echo(&mut worker, peer, LARGE).unwrap_err().kind(), ErrorKind::PeerFailed);
}

fn it_adds_no_handler_no_thread_and_no_descriptor_that_outlives_it_or_an_exec() {
    let (partner, state) = (Partner::new(), || ["SigCgt:", "SigIgn:", "SigBlk:", "Threads:"].map(status));
    let before = (state(), descriptors());
    {
        let (mut worker, peer) = partner.meet();
        worker.listen(([127, 0, 0, 1], 0).into(), b"key").unwrap();
        worker.descriptor().unwrap();
        let (context, key) = (worker.context().clone(), ask(&mut worker, peer, KEY, &[]).unwrap());
        let _held = (context.allocate(100, Access::ALL).unwrap(), context.unpack_key(&key).unwrap());
        let mut caller = context.worker().unwrap();
        let called = caller.add_peer(worker.address());
        caller.send_owned(called, Tag(9), vec![], 0);
        while worker.probe(Tag(9)).unwrap().is_none() {
            caller.progress();
        }
        echo(&mut worker, peer, LARGE).unwrap();
        assert_eq!(state(), before.0);
        // SAFETY: it only asks.
        let is_inherited = |&number: &i32| unsafe { libc::fcntl(number, libc::F_GETFD) } & libc::FD_CLOEXEC == 0;
        let new: Vec<_> = descriptors().into_iter().filter(|number| !before.1.contains(number)).collect();
        assert!(new.len() > 8 && !new.iter().any(is_inherited), "{new:?}");
    }
    assert_eq!((state(), descriptors()), before);
}

fn interrupted_calls_resume() {
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        SIGNALS.fetch_add(1, Ordering::Relaxed);
    }
    let (partner, period) = (Partner::new(), libc::timeval { tv_sec: 0, tv_usec: 100 });
    // SAFETY: the handler touches one atomic. Without `SA_RESTART`, each call that it interrupts fails.
    unsafe {
        let action = libc::sigaction { sa_sigaction: count as *const () as usize, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut());
        libc::setitimer(
            libc::ITIMER_REAL,
            &libc::itimerval { it_interval: period, it_value: period },
            std::ptr::null_mut(),
        );
    }
    let mut rounds = 0..10;
    while rounds.next().is_some() || SIGNALS.load(Ordering::Relaxed) < 1000 {
        let mut worker = weftline::builder().set("WEFTLINE_SPIN", "0").build().unwrap().worker().unwrap();
        let peer = worker.add_peer(&partner.address);
        [0, 1000, 100_000, LARGE].into_iter().for_each(|len| echo(&mut worker, peer, len).unwrap());
        let (never, start) = (worker.recv_owned(Tag(9), vec![], 0), std::time::Instant::now());
        assert!(worker.wait_timeout(never, Duration::from_millis(5)).unwrap().is_none());
        assert!(start.elapsed() >= Duration::from_millis(5), "a signal cut the wait short");
        worker.endpoint(peer).unwrap().close().unwrap();
    }
}

fn a_forked_child_that_lives_on_hides_no_death() {
    let partner = Partner::new();
    let (mut first, peer) = partner.meet();
    ask(&mut first, peer, FORK, &[]).unwrap();
    echo(&mut first, peer, LARGE).unwrap();
    partner.signal(Signal::KILL);
    assert_eq!(first.recv(Pattern::any_tag().source(peer), &mut []).unwrap_err().kind(), ErrorKind::PeerFailed);
    let mut second = worker();
    let peer = second.add_peer(&partner.address);
    assert_eq!(echo(&mut second, peer, 10).unwrap_err().kind(), ErrorKind::Unreachable);
}
