//! Peers that are busy, that die at awkward moments, or whose host falls silent.

use std::process::Command;
use std::time::Duration;

use weftline::{Access, Address, ErrorKind, Pattern, Tag, Worker};
use weftline_core::{Hint, Secret};
use weftline_testkit::bytes;

use super::{PATIENCE, again, builder, deliver, finish, make_progress, on_each_provider, role, until, worker};

const SHORT: [(&str, &str); 2] = [("WEFTLINE_UDAPL_PEER_TIMEOUT", "1s"), ("WEFTLINE_CONNECT_TIMEOUT", "1s")];

#[test]
fn a_busy_peer_outlasts_every_timeout() {
    on_each_provider(|provider| {
        let [mut eager, mut connected, mut uncalled] = [0, 1, 1].map(|device| worker(provider, device, &SHORT));
        let peers = [deliver(&mut eager, &mut connected, 1), eager.add_peer(uncalled.address())];
        // More than the connected one has receives for.
        (0..100).for_each(|_| _ = eager.send_owned(peers[0], Tag(2), vec![0; 8000], 0));
        let last = peers.map(|peer| eager.send_owned(peer, Tag(2), vec![0], 0));
        assert!(eager.wait_timeout(last[1], Duration::from_secs(8)).unwrap().is_none());
        finish(&mut eager, last[0], &mut connected).result().unwrap();
        finish(&mut eager, last[1], &mut uncalled).result().unwrap();
    });
}

/// Starts a process that dials `called` from this many workers, and is killed before any has an answer.
fn let_callers_die(provider: &str, count: usize, called: &Worker) {
    let output = again(&format!("{provider} {count} {}", called.address())).output().unwrap();
    assert_eq!(output.status.code(), None, "{output:?}");
}

/// Plays that process, if this is it.
fn call_and_die_if_asked() {
    let role = role().unwrap_or_default();
    let [provider, count, address] = role.split(' ').collect::<Vec<_>>()[..] else { return };
    let mut callers: Vec<_> = (0..count.parse().unwrap()).map(|_: usize| worker(provider, 1, &[])).collect();
    for caller in &mut callers {
        let peer = caller.add_peer(&address.parse().unwrap());
        caller.send_owned(peer, Tag(1), vec![0], 0);
    }
    make_progress(&mut callers, Duration::from_millis(300));
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
}

#[test]
fn callers_that_leave_or_die_unanswered_harm_nobody() {
    call_and_die_if_asked();
    on_each_provider(|provider| {
        let mut busy = worker(provider, 0, &[]);
        let_callers_die(provider, 1, &busy);
        for _ in 0..3 {
            let mut caller = worker(provider, 1, &[]);
            let peer = caller.add_peer(busy.address());
            caller.endpoint(peer).unwrap().start_connect();
        }
        (0..8).for_each(|_| _ = deliver(&mut worker(provider, 1, &[]), &mut busy, 100));
    });
}

/// Without glibc's caches, a freed block is soon used again, and a write to it is soon noticed.
#[test]
fn answering_dead_callers_spoils_neither_the_heap_nor_later_calls() {
    call_and_die_if_asked();
    let Some(provider) = role() else {
        let uncached = |provider: &str| again(provider).env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0").output();
        return on_each_provider(|provider| super::assert_passed(uncached(provider)));
    };
    let mut called = worker(&provider, 0, &[]);
    for _ in 0..3 {
        let_callers_die(&provider, 8, &called);
        make_progress(std::slice::from_mut(&mut called), Duration::from_millis(500));
        crate::dat::lift_quarantine();
        (0..3).for_each(|_| _ = deliver(&mut worker(&provider, 1, &[]), &mut called, 100));
    }
}

#[test]
fn a_forked_child_cannot_open_it_and_leaves_its_parents_memory_registered() {
    let Some(provider) = role() else {
        return on_each_provider(|provider| super::assert_passed(again(provider).output()));
    };
    let [mut active, mut passive] = [0, 1].map(|device| worker(&provider, device, &[]));
    let peer = deliver(&mut active, &mut passive, 1);
    let memory = passive.context().register(vec![7; 8], Access::READ).unwrap();
    let key = active.context().unpack_key(&memory.pack_key()).unwrap();
    // SAFETY: no other thread of this process holds a lock of ours, and the child ends without returning.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let reasons = [
            passive.context().worker().err().map(|error| error.to_string()),
            builder("cma0").build().unwrap().transports().remove(0).unavailable,
        ];
        drop((memory, active, passive));
        std::process::exit(i32::from(
            !reasons.iter().all(|why| why.as_ref().is_some_and(|why| why.contains("forked"))),
        ));
    }
    let mut status = -1;
    // SAFETY: the status goes to a live place.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    let get = active.get_owned(peer, key.at(0), vec![0; 8], 0);
    assert_eq!(active.wait_timeout(get, PATIENCE).unwrap().unwrap().into_vec().unwrap(), [7; 8]);
    deliver(&mut passive, &mut active, 100);
}

/// Drops all that leaves the VM's two devices.
struct Blackout;

impl Blackout {
    fn begin() -> Self {
        Self::apply("add", &["netem", "loss", "100%"]);
        Self
    }

    fn apply(verb: &str, how: &[&str]) {
        for device in ["veth0", "veth1"] {
            assert!(
                Command::new("/sbin/tc")
                    .args(["qdisc", verb, "dev", device, "root"])
                    .args(how)
                    .status()
                    .unwrap()
                    .success()
            );
        }
    }
}

impl Drop for Blackout {
    fn drop(&mut self) {
        Self::apply("del", &[]);
    }
}

/// No disconnection comes through, and soft-RoCE retries for ever.
#[test]
#[ignore = "it cuts the VM's network, so ci/rdma runs it alone"]
fn a_host_that_falls_silent_ends_calls_and_operations() {
    on_each_provider(|provider| {
        let [mut survivor, mut idle, mut target] = [0, 1, 1].map(|device| worker(provider, device, &SHORT));
        let peers = [&mut idle, &mut target].map(|peer| deliver(&mut survivor, peer, 1));
        let memory = target.context().register(vec![0; 1 << 20], Access::ALL).unwrap();
        let key = survivor.context().unpack_key(&memory.pack_key()).unwrap();
        // It is on the VM's own link, where no host has it.
        let hint =
            Hint { transport: crate::WIRE_ID, bytes: crate::wire::write_hint("10.77.0.99:20000".parse().unwrap()) };
        let late = survivor.add_peer(&Address::new(Secret::generate().unwrap(), &[hint]));
        let _blackout = Blackout::begin();
        // The kernel gives up on an scm dial first, for want of a neighbour.
        let unanswered = if provider == "cma" { "its host gave no answer in 6.0s" } else { "the call was refused" };
        let waiting = [
            (survivor.recv_owned(Pattern::any_tag().source(peers[0]), vec![0], 0), "acknowledged nothing for 1s"),
            (survivor.put_owned(peers[1], key.at(0), vec![0; 8], 0), "may or may not"),
            (survivor.get_owned(peers[1], key.at(0), vec![0; 1 << 20], 0), "acknowledged nothing for 1s"),
            (survivor.send_owned(late, Tag(1), vec![0], 0), unanswered),
        ];
        for (number, (request, expected)) in waiting.into_iter().enumerate() {
            let error = survivor.wait_timeout(request, PATIENCE).unwrap().expect("it hangs").result().unwrap_err();
            let kind = if number == 3 { ErrorKind::Unreachable } else { ErrorKind::PeerFailed };
            assert!(error.kind() == kind && error.to_string().contains(expected), "{error}");
        }
    });
}

#[test]
#[ignore = "it cuts the VM's network, so ci/rdma runs it alone"]
fn messages_go_on_over_tcp_and_return_with_the_fabric() {
    on_each_provider(|provider| {
        let [mut sender, mut receiver] = [0, 1].map(|device| {
            let builder = builder(&format!("{provider}{device}")).transport(weftline_transport_tcp::Tcp);
            builder.set("WEFTLINE_TCP_IF_INCLUDE", "lo").set(SHORT[0].0, SHORT[0].1).build().unwrap().worker().unwrap()
        });
        let peer = deliver(&mut sender, &mut receiver, 1);
        let uses = |worker: &mut Worker, transport| {
            worker.endpoint(peer).unwrap().report().lanes.iter().any(|lane| lane.transport == transport)
        };
        let (lens, mut blackout) = ([100, 20_000, 300_000].into_iter().cycle().take(12).zip(0..), None);
        lens.clone().for_each(|(len, seed)| _ = sender.send_owned(peer, Tag(2), bytes(seed, len), 0));
        for (len, seed) in lens {
            let request = receiver.recv_owned(Tag(2), vec![0; len], 0);
            assert!(finish(&mut receiver, request, &mut sender).into_vec().unwrap() == bytes(seed, len), "{seed}");
            blackout = blackout.or_else(|| (seed == 3).then(Blackout::begin));
        }
        assert!(uses(&mut sender, "tcp") && !uses(&mut sender, "udapl") && receiver.probe(Tag(2)).unwrap().is_none());
        drop(blackout);
        until(|| {
            _ = (sender.progress(), receiver.progress());
            uses(&mut sender, "udapl").then_some(())
        });
        deliver(&mut sender, &mut receiver, 300_000);
    });
}
