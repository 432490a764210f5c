//! What a large job does to one rank: many callers, many candidates, and few descriptors.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use weftline::{ErrorKind, PeerId, Tag, Worker};

use crate::containers::become_user;
use crate::partner::{LARGE, Partner, descriptors, echo, isolate, set_variable, shell, use_up_descriptors, worker};

crate::tests! {
    ["shm,tcp"]: a_local_peer_costs_one_descriptor,
    ["shm,tcp"]: a_passing_shortage_of_descriptors_keeps_a_pair_on_shared_memory,
    ["shm,tcp"]: descriptors_that_others_hold_in_flight_keep_no_pair_from_shared_memory,
    ["shm", "tcp"]: the_soft_limit_rises_only_when_it_has_run_out,
    ["tcp"]: a_busy_peer_with_a_full_accept_queue_is_waited_for,
    ["tcp"]: a_firewall_that_drops_one_port_is_not_taken_for_a_busy_peer,
    ["tcp"]: a_dial_to_a_busy_peer_keeps_one_socket_for_each_rail,
    ["tcp"]: offers_end_once_the_peers_host_has_called_back_and_leave_nothing,
    ["tcp"]: an_offer_connects_a_peer_that_cannot_dial_us,
}

fn transport(worker: &mut Worker, peer: PeerId) -> &'static str {
    worker.endpoint(peer).unwrap().report().lanes[0].transport
}

fn a_local_peer_costs_one_descriptor() {
    let (partners, mut worker) = ([(); 5].map(|()| Partner::new()), worker());
    let before = descriptors().len();
    for partner in &partners {
        let peer = worker.add_peer(&partner.address);
        echo(&mut worker, peer, LARGE).unwrap();
    }
    assert_eq!(descriptors().len(), before + partners.len());
}

/// With one or two left, TCP would connect.
fn a_passing_shortage_of_descriptors_keeps_a_pair_on_shared_memory() {
    set_variable("WEFTLINE_CONNECT_TIMEOUT", "1h");
    let (partners, mut worker) = ([(); 3].map(|()| Partner::new()), worker());
    for (left, partner) in partners.iter().enumerate() {
        let (peer, taken) = (worker.add_peer(&partner.address), use_up_descriptors(left));
        let send = worker.send_owned(peer, Tag(0), vec![1], 0);
        assert!(worker.wait_timeout(send, Duration::from_millis(300)).unwrap().is_none());
        drop(taken);
        worker.wait(send).unwrap().result().unwrap();
        assert_eq!(transport(&mut worker, peer), "shm");
    }
}

/// The kernel's count is for the whole user, so this test is a user of its own.
fn descriptors_that_others_hold_in_flight_keep_no_pair_from_shared_memory() {
    isolate();
    become_user(65532);
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable).unwrap();
    let (mut caller, mut called) = (worker(), worker());
    let ((ours, _theirs), null) = (UnixStream::pair().unwrap(), std::fs::File::open("/dev/null").unwrap());
    let pass = || {
        let (mut space, many) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(200))], [null.as_fd(); 200]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&many));
        sendmsg(&ours, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).err()
    };
    assert_eq!((0..10).find_map(|_| pass()), Some(Errno::TOOMANYREFS));
    let peer = caller.add_peer(called.address());
    let send = caller.send_owned(peer, Tag(0), vec![1], 0);
    while caller.wait_timeout(send, Duration::ZERO).unwrap().is_none() {
        called.progress();
    }
    assert_eq!((called.recv(Tag(0), &mut [0]).unwrap().len, transport(&mut caller, peer)), (1, "shm"));
}

fn the_soft_limit_rises_only_when_it_has_run_out() {
    let (partners, mut worker) = ([(); 2].map(|()| Partner::new()), worker());
    setrlimit(Resource::Nofile, Rlimit { current: Some(200), ..getrlimit(Resource::Nofile) }).unwrap();
    let [first, second] = partners.each_ref().map(|partner| worker.add_peer(&partner.address));
    echo(&mut worker, first, 10).unwrap();
    assert_eq!(getrlimit(Resource::Nofile).current, Some(200));
    let _taken = use_up_descriptors(0);
    echo(&mut worker, second, 10).unwrap();
    assert_eq!(getrlimit(Resource::Nofile).current, Some(400));
}

fn a_busy_peer_with_a_full_accept_queue_is_waited_for() {
    isolate();
    set_variable("WEFTLINE_CONNECT_TIMEOUT", "3s");
    let partner = Partner::on_another_host_after(1, "echo 1 >/proc/sys/net/core/somaxconn");
    partner.signal(Signal::STOP);
    let mut callers = [(); 6].map(|()| {
        let mut caller = worker();
        let peer = caller.add_peer(&partner.address);
        (caller.send_owned(peer, Tag(0), vec![1], 0), caller)
    });
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(8) {
        for (send, caller) in &mut callers {
            let ended = caller.wait_timeout(*send, Duration::from_millis(5)).unwrap();
            assert!(ended.is_none(), "{:?}", ended.map(|completion| completion.result()));
        }
    }
    partner.signal(Signal::CONT);
    for (send, caller) in &mut callers {
        caller.wait(*send).unwrap().result().unwrap();
    }
}

fn a_firewall_that_drops_one_port_is_not_taken_for_a_busy_peer() {
    isolate();
    set_variable("WEFTLINE_CONNECT_TIMEOUT", "1s");
    let partner = Partner::start("partner", "WEFTLINE_TCP_PORT_RANGE=7000 exec");
    shell(
        "nft 'add table inet f; add chain inet f in { type filter hook input priority 0; }; add rule inet f in tcp dport 7000 drop'",
    );
    let mut worker = worker();
    let peer = worker.add_peer(&partner.address);
    let error = echo(&mut worker, peer, 10).unwrap_err();
    assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains("firewall"), "{error}");
}

/// Each link also has link-local addresses, of which every pair is a candidate.
fn a_dial_to_a_busy_peer_keeps_one_socket_for_each_rail() {
    isolate();
    shell("sysctl -q net.ipv6.conf.default.accept_dad=0");
    let partner = Partner::on_another_host_after(
        2,
        "until [ $(ip -6 address show scope link -tentative | grep -c fe80) = 2 ]; do sleep 0.1; done",
    );
    partner.signal(Signal::STOP);
    let mut worker = worker();
    let (peer, before) = (worker.add_peer(&partner.address), descriptors().len());
    let send = worker.send_owned(peer, Tag(0), vec![1], 0);
    for is_settled in [|open| open > 2, |open| open == 2] {
        while !is_settled(descriptors().len() - before) {
            assert!(worker.wait_timeout(send, Duration::from_millis(10)).unwrap().is_none());
        }
    }
    partner.signal(Signal::CONT);
    worker.wait(send).unwrap().result().unwrap();
}

fn offers_end_once_the_peers_host_has_called_back_and_leave_nothing() {
    isolate();
    let (local, remote, mut worker) = (Partner::new(), Partner::on_another_host(1), worker());
    let before = descriptors().len();
    assert!(!worker.offer_connection(&local.address));
    assert!(worker.offer_connection(&remote.address));
    // It says no while an offer is under way too.
    while descriptors().len() > before || worker.offer_connection(&remote.address) {
        worker.wait_any(Some(Duration::from_millis(300)));
    }
    assert!(worker.next_event().is_none());
}

fn an_offer_connects_a_peer_that_cannot_dial_us() {
    isolate();
    set_variable("WEFTLINE_CONNECT_TIMEOUT", "1h");
    let partner = Partner::on_another_host(1);
    shell(
        "nft 'add table inet f; add chain inet f in { type filter hook input priority 0; }; add rule inet f in tcp flags == syn reject with tcp reset'",
    );
    let mut worker = worker();
    partner.have_it_call(worker.address());
    let greeting = worker.recv_owned(Tag(0), vec![], 0);
    while worker.wait_timeout(greeting, Duration::from_secs(1)).unwrap().is_none() {
        worker.offer_connection(&partner.address);
    }
}
