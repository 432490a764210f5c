//! Workers that are dropped while a provider's thread is in the middle of one of their connections.

use std::net::{SocketAddrV4, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};
use weftline::{ErrorKind, Tag};

use super::strangers::{Stranger, service};
use super::{PATIENCE, again, assert_passed, deliver, make_progress, on_each_provider, role, until, worker};
use crate::endpoints::{LAST_CALL, Owner};

/// The provider's thread then works on the very endpoint that the caller gives up.
#[test]
fn an_answer_may_come_just_as_its_caller_is_dropped() {
    on_each_provider(|provider| {
        let mut called = worker(provider, 0, &[]);
        for round in 0..12 {
            let callers = [(); 6].map(|()| {
                let mut caller = worker(provider, 1, &[]);
                let peer = caller.add_peer(called.address());
                (caller, peer)
            });
            std::thread::scope(|scope| {
                let leaving = callers.map(|(mut caller, peer)| {
                    scope.spawn(move || {
                        caller.endpoint(peer).unwrap().start_connect();
                        caller.progress();
                    })
                });
                std::thread::sleep(LAST_CALL - Duration::from_millis(40) + round * Duration::from_millis(8));
                until(|| {
                    called.progress();
                    leaving.iter().all(|thread| thread.is_finished()).then_some(())
                });
            });
        }
        deliver(&mut worker(provider, 1, &[]), &mut called, 100);
    });
}

/// The scm provider repeats a dial that is reset or refused, each time with a new record in the endpoint.
#[test]
fn calls_may_be_repeated_just_as_their_caller_is_dropped() {
    on_each_provider(|provider| {
        for _ in 0..8 {
            let mut caller = Stranger::new(provider);
            let host = TcpListener::bind(("10.77.0.1", 0)).unwrap();
            let service = SocketAddrV4::new([10, 77, 0, 1].into(), host.local_addr().unwrap().port() - 1000);
            (0..24).for_each(|_| _ = caller.endpoints.dial(Owner::Nobody, (0, 0), service, &[]).unwrap());
            std::thread::sleep(LAST_CALL);
            let zone = Arc::downgrade(&caller.registrar.zone);
            drop((host, caller));
            until(|| (zone.strong_count() == 0).then_some(()));
        }
        deliver(&mut worker(provider, 1, &[]), &mut worker(provider, 0, &[]), 100);
    });
}

#[test]
fn a_call_outlives_its_worker_until_it_is_answered() {
    on_each_provider(|provider| {
        let (mut busy, mut caller) = (worker(provider, 0, &[]), Stranger::new(provider));
        caller.endpoints.dial(Owner::Nobody, (0, 0), service(&busy), &[]).unwrap();
        let zone = Arc::downgrade(&caller.registrar.zone);
        drop(caller);
        assert!(zone.strong_count() > 0, "the call was cut short");
        until(|| {
            busy.progress();
            (zone.strong_count() == 0).then_some(())
        });
    });
}

/// The caller's process is stopped, so its provider confirms nothing until the called worker has gone.
#[test]
fn a_caller_that_confirms_too_late_is_told_that_the_worker_has_gone() {
    if let Some((provider, address)) = role().as_deref().and_then(|role| role.split_once(' ')) {
        let mut caller = worker(provider, 1, &[]);
        let peer = caller.add_peer(&address.parse().unwrap());
        let send = caller.send_owned(peer, Tag(1), vec![0], 0);
        assert!(caller.wait_timeout(send, Duration::from_millis(500)).unwrap().is_none());
        kill_process(getpid(), Signal::STOP).unwrap();
        let error = caller.wait_timeout(send, PATIENCE).unwrap().expect("it hangs").result().unwrap_err();
        return assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    }
    on_each_provider(|provider| {
        let mut called = worker(provider, 0, &[]);
        let caller = again(&format!("{provider} {}", called.address())).spawn().unwrap();
        assert!(waitpid(Some(Pid::from_child(&caller)), WaitOptions::UNTRACED).unwrap().unwrap().1.stopped());
        make_progress(std::slice::from_mut(&mut called), Duration::from_millis(300));
        drop(called);
        kill_process(Pid::from_child(&caller), Signal::CONT).unwrap();
        assert_passed(caller.wait_with_output());
        deliver(&mut worker(provider, 1, &[]), &mut worker(provider, 0, &[]), 100);
    });
}
