//! Peers that are killed, stopped, or gone with their host, and callers that are no peers.

use std::process::Child;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use weftline::{Address, Builder, ErrorKind, Pattern, PeerId, Tag, Worker};
use weftline_core::{Hint, Secret};
use weftline_testkit::bytes;

use crate::common::{self, check_carry, has_direct_peers, on};
use crate::{across, assert_has, change, in_the_vm, lose_all_on_the_first_link, with_tcp};

/// More than a worker has receive buffers for.
const BACKLOG: u64 = 300;

/// In the process that `Other::meet` starts: answers a greeting, and then takes the backlog. Returns whether this is
/// that.
fn plays_the_other(builder: impl Fn(Builder) -> Builder) -> bool {
    let Some(address) = common::role() else { return false };
    let mut worker = builder(on("rxe1")).build().unwrap().worker().unwrap();
    let (peer, mut room) = (worker.add_peer(&address.parse().unwrap()), vec![0; 5000]);
    worker.send(peer, Tag(1), &[]).and_then(|()| worker.recv(Tag(1), &mut [])).unwrap();
    worker.send(peer, Tag(1), &[]).unwrap();
    (0..BACKLOG).for_each(|seed| assert!(worker.recv(Tag(2), &mut room).is_ok() && room == bytes(seed, 5000)));
    worker.send(peer, Tag(3), &[]).unwrap();
    true
}

/// A peer in a process of its own.
struct Other(Child, PeerId);

impl Other {
    fn meet(worker: &mut Worker) -> Self {
        let child = common::again(&worker.address().to_string()).spawn().unwrap();
        let peer = worker.recv(Tag(1), &mut []).unwrap().peer;
        worker.send(peer, Tag(1), &[]).and_then(|()| worker.recv(Tag(1), &mut [])).unwrap();
        Self(child, peer)
    }

    fn kill(mut self, worker: &mut Worker) -> weftline::Error {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
        let receive = worker.recv_owned(Pattern::any_tag().source(self.1), vec![], 0);
        let ended = worker.wait_timeout(receive, Duration::from_secs(60)).unwrap();
        ended
            .unwrap_or_else(|| panic!("it hangs: {:?}", worker.endpoint(self.1).unwrap().report()))
            .result()
            .unwrap_err()
    }
}

#[test]
fn a_killed_peer_is_named_with_the_device_and_the_status_where_only_receives_are_posted() {
    let Some(mut ends) = (in_the_vm() && !plays_the_other(|builder| builder)).then(across) else { return };
    check_carry(&mut ends, 8);
    let victim = Other::meet(&mut ends[0].worker);
    ends[0].worker.endpoint(victim.1).unwrap().set_context(7);
    let error = victim.kill(&mut ends[0].worker);
    let evidence = if has_direct_peers() { "retry counter exceeded (status 12)" } else { "nothing listens" };
    assert_has(&error, ErrorKind::PeerFailed, &["peer 7", "rxe0:1", evidence]);
    check_carry(&mut ends, 1 << 20);
}

#[test]
fn the_search_for_a_killed_peer_ends_when_its_host_says_that_it_is_gone() {
    if in_the_vm() && !plays_the_other(with_tcp) {
        let mut worker = with_tcp(on("rxe0")).set("WEFTLINE_CONNECT_TIMEOUT", "1h").build().unwrap().worker().unwrap();
        let error = Other::meet(&mut worker).kill(&mut worker);
        assert_has(
            &error,
            ErrorKind::PeerFailed,
            &["rxe0:1", if has_direct_peers() { "no other path" } else { "nothing listens" }],
        );
    }
}

/// With `CONFORMANCE_FULL`, the timeouts are the default ones.
#[test]
fn a_host_that_vanishes_is_given_up() {
    if in_the_vm() && !plays_the_other(with_tcp) {
        let full = std::env::var_os("CONFORMANCE_FULL").is_some();
        let short = || on("rxe0").set("WEFTLINE_CONNECT_TIMEOUT", "1s");
        let builder = if full { weftline::builder().set("WEFTLINE_VERBS_DEVICES", "rxe0") } else { short() };
        let mut worker = with_tcp(builder).build().unwrap().worker().unwrap();
        let other = Other::meet(&mut worker);
        let _loss = (
            lose_all_on_the_first_link(),
            change("tc qdisc add dev lo root netem loss 100%", "tc qdisc del dev lo root"),
        );
        let start = Instant::now();
        assert_has(&other.kill(&mut worker), ErrorKind::PeerFailed, &["rxe0:1", "no other path"]);
        println!("it was given up after {:.1?}", start.elapsed());
        assert!(!full || start.elapsed() < Duration::from_secs(30));
    }
}

#[test]
fn a_stopped_peer_outlasts_every_timeout() {
    if in_the_vm() && !plays_the_other(with_tcp) {
        let mut worker = with_tcp(on("rxe0")).set("WEFTLINE_CONNECT_TIMEOUT", "1s").build().unwrap().worker().unwrap();
        let Other(mut child, peer) = Other::meet(&mut worker);
        kill_process(Pid::from_child(&child), Signal::STOP).unwrap();
        (0..BACKLOG).for_each(|seed| _ = worker.send_owned(peer, Tag(2), bytes(seed, 5000), 0));
        let reply = worker.recv_owned(Pattern::tagged(Tag(3)).source(peer), vec![], 0);
        assert!(worker.wait_timeout(reply, Duration::from_secs(4)).unwrap().is_none());
        let lanes = worker.endpoint(peer).unwrap().report().lanes;
        assert!(!lanes.is_empty() && lanes.iter().all(|lane| lane.transport == "verbs"), "{lanes:?}");
        kill_process(Pid::from_child(&child), Signal::CONT).unwrap();
        worker.wait(reply).unwrap().result().unwrap();
        drop(worker);
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn a_caller_that_knows_the_place_and_not_the_secret_gets_no_connection() {
    let short = |port| on(port).set("WEFTLINE_CONNECT_TIMEOUT", "1s");
    let Some(mut ends) = in_the_vm().then(|| common::ends(["rxe0", "rxe1"].map(short))) else { return };
    let [caller, called] = &mut ends;
    let hints: Vec<_> =
        called.worker.address().hints(3).map(|bytes| Hint { transport: 3, bytes: bytes.into() }).collect();
    let guess = caller.worker.add_peer(&Address::new(Secret::generate().unwrap(), &hints));
    let error = called.serve_during(|| caller.worker.send(guess, Tag(1), &[])).unwrap_err();
    assert_has(&error, ErrorKind::Unreachable, &["no answer"]);
    assert!(called.worker.next_event().is_none());
    check_carry(&mut ends, 8);
}
