//! Setting lanes up: with peers that are late, on fabrics that are not uniform, and after TCP.

use std::process::Command;
use std::time::Duration;

use weftline::{Access, EndpointState, RemoteKey};
use weftline_connectx::{Device, Fabric, Incident, inject};

use crate::common::{End, check_carry, ends, fact};
use crate::{
    across, callers, connect, counters, direct, is_on, lanes, log, primary, progress_for, queue_pairs, until, with_tcp,
};

#[test]
fn callers_of_a_late_peer_hold_three_qps_each_and_end_up_with_every_rail() {
    const CALLERS: u64 = 16;
    if !is_on(Fabric::builder().devices(8)) {
        return;
    }
    let mut worker = direct("all").build().unwrap().worker().unwrap();
    let mut ends = callers(CALLERS as usize, direct("all"), &worker);
    let ud_qps = 8 * (CALLERS + 1);
    progress_for(&mut ends, Duration::from_secs(1));
    assert_eq!(queue_pairs() - ud_qps, 3 * CALLERS);
    let peer = worker.add_peer(ends[0].worker.address());
    ends.push(End { worker, peer });
    until(&mut ends, |ends| ends.iter_mut().all(|end| end.paths().len() == 8));
    assert_eq!(counters().most_queue_pairs - ud_qps, 2 * 3 * 8 * CALLERS);
}

#[test]
fn a_reply_that_nobody_waits_for_is_closed() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let mut ends = across();
    let (idle, caller) = (queue_pairs(), &mut ends[0]);
    caller.worker.endpoint(caller.peer).unwrap().start_connect();
    caller.worker.endpoint(caller.peer).unwrap().abort();
    until(&mut ends[1..], |_| queue_pairs() == idle + 3);
    // Left alone, a reply lasts for 20 s.
    for _ in 0..100 {
        progress_for(&mut ends, Duration::from_millis(5));
    }
    assert_eq!(queue_pairs(), idle);
}

#[test]
fn a_request_alone_lets_its_sender_reach_no_memory() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let mut ends = across();
    let (before, caller) = (counters(), &mut ends[0]);
    caller.worker.endpoint(caller.peer).unwrap().start_connect();
    until(&mut ends[1..], |_| queue_pairs() == before.live.queue_pairs + 6);
    assert_eq!(counters().access_grants, before.access_grants);
    // The caller's probes need no right either, while it waits for its welcome.
    progress_for(&mut ends[..1], Duration::from_millis(800));
    connect(&mut ends, 1);
    assert_eq!(counters().most_queue_pairs, before.most_queue_pairs.max(before.live.queue_pairs + 6));
}

#[test]
fn rails_that_are_cabled_crosswise_are_found() {
    let in_partition = |key| Device { partition_keys: [key, 0, 0, 0], ..Device::default() };
    if !is_on(Fabric::builder().with_devices(&[0x8001, 0x8002, 0x8002, 0x8001].map(in_partition))) {
        return;
    }
    let mut ends = ends(["mlx5_0,mlx5_1", "mlx5_2,mlx5_3"].map(direct));
    connect(&mut ends, 2);
    check_carry(&mut ends, 2 << 20);
}

#[test]
fn a_port_that_needs_a_global_header_meets_one_that_does_not() {
    if !is_on(Fabric::builder().with_devices(&[0, 1].map(|needs_grh| Device { needs_grh, ..Device::default() }))) {
        return;
    }
    for ports in [["mlx5_0", "mlx5_1"], ["mlx5_1", "mlx5_0"]] {
        let mut ends = ends(ports.map(direct));
        check_carry(&mut ends, 300_000);
        assert_eq!(primary(&mut ends[0]).matches("GID fe80::").count(), 2);
    }
}

#[test]
fn a_worker_whose_adapter_is_out_of_qps_uses_datagrams_or_says_so_if_it_cannot_have_even_those() {
    if !is_on(Fabric::builder().with_devices(&[3, 100].map(|max_qp| Device { max_qp, ..Device::default() }))) {
        return;
    }
    let hopeful = |port| direct(port).set("WEFTLINE_VERBS_CONNECTIONS", "64").set("WEFTLINE_LINGER", "0");
    for ports in [["mlx5_0", "mlx5_1"], ["mlx5_1", "mlx5_0"]] {
        let mut ends = ends(ports.map(hopeful));
        check_carry(&mut ends, 8);
        assert!(primary(&mut ends[0]).ends_with("datagrams"));
    }
    let context = direct("mlx5_0").build().unwrap();
    let error = (0..4).map(|_| context.worker()).collect::<Result<Vec<_>, _>>().unwrap_err();
    assert!(error.to_string().contains("max_qp"), "{error}");
}

#[test]
fn a_pair_that_began_on_tcp_says_why_and_moves_to_rdma_once_that_works() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let log = log();
    let mut ends = ends(["mlx5_0", "mlx5_1"].map(|port| with_tcp(direct(port)).set("WEFTLINE_CONNECT_TIMEOUT", "1s")));
    inject(1, Incident::PortDown);
    check_carry(&mut ends, 8);
    let mut word = [0; 8];
    // SAFETY: the word outlives the registration, and is not read before that has ended.
    let memory = unsafe { ends[1].worker.context().register_numbered(word.as_mut_ptr(), 8, Access::ALL, 7) }.unwrap();
    memory.pin();
    let put = |[from, to]: &mut [End; 2]| {
        to.serve_during(|| from.worker.put(from.peer, RemoteKey::numbered(7).at(0), &[1; 8])).unwrap();
        from.worker.endpoint(from.peer).unwrap().counters().native_accesses
    };
    assert_eq!(put(&mut ends), 0);
    until(&mut ends, |_| log().contains("stays on tcp") && log().contains("mlx5_1:1 is down"));
    inject(1, Incident::PortUp);
    while !ends.iter_mut().all(|end| primary(end).starts_with("mlx5")) {
        check_carry(&mut ends, 20_000);
    }
    let over_tcp = |end: &mut End| lanes(end).into_iter().find(|lane| lane.transport == "tcp").unwrap().bytes_sent;
    progress_for(&mut ends, Duration::from_millis(50));
    let before = over_tcp(&mut ends[0]);
    for _ in 0..10 {
        check_carry(&mut ends, 100_000);
    }
    assert!(over_tcp(&mut ends[0]) - before < 1000);
    assert!(log().contains("has moved to mlx5"), "{}", log());
    assert!((0..1000).any(|_| put(&mut ends) > 0));
    drop(memory);
    assert_eq!(word, [1; 8]);
}

/// Moves this thread to a network namespace of its own, where no other's Unix sockets are.
pub fn become_a_host(script: &str) {
    // SAFETY: the call takes only a flag, and changes only the namespace of the sockets that this thread opens next.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0, "it needs root");
    configure(script);
}

fn configure(script: &str) {
    let path = "/usr/sbin:/usr/bin:/sbin:/bin";
    assert!(Command::new("sh").args(["-ec", script]).env("PATH", path).status().unwrap().success(), "{script}");
}

#[test]
fn a_busy_peer_is_waited_for_on_a_fabric_without_ip() {
    if !rustix::process::getuid().is_root() {
        return weftline_testkit::skip("it makes network namespaces, which needs root");
    }
    if !is_on(Fabric::builder()) {
        return;
    }
    let open = |port| direct(port).set("WEFTLINE_CONNECT_TIMEOUT", "500ms").build().unwrap().worker().unwrap();
    let address = |host| {
        format!(
            "ip address add 10.9.0.{host}/24 dev eth{host}; ip link set eth{host} up; ip route add default dev eth{host}"
        )
    };
    become_a_host("ip link set lo up");
    let link = format!(
        "ip link add eth2 type veth peer name eth1 netns {}; {}",
        rustix::thread::gettid().as_raw_nonzero(),
        address(2)
    );
    let other_host = std::thread::spawn(move || {
        become_a_host(&link);
        open("mlx5_1")
    });
    let mut called = other_host.join().unwrap();
    configure(&address(1));
    let mut caller = open("mlx5_0");
    let peers = (caller.add_peer(called.address()), called.add_peer(caller.address()));
    let mut ends = [End { worker: caller, peer: peers.0 }, End { worker: called, peer: peers.1 }];
    ends[0].worker.endpoint(peers.0).unwrap().start_connect();
    progress_for(&mut ends[..1], Duration::from_secs(3));
    let state = ends[0].worker.endpoint(peers.0).unwrap().state();
    assert!(!matches!(state, EndpointState::Ended(_)), "{state:?}");
    check_carry(&mut ends, 8);
}

/// A limited member of a partition reaches only its full members, and on many fabrics those are the subnet managers.
#[test]
fn the_first_partition_with_full_membership_is_used_unless_another_is_named() {
    let device = Device { partition_keys: [0x7fff, 0x0012, 0x8034, 0x8012], ..Device::default() };
    if !is_on(Fabric::builder().with_devices(&[device; 2])) {
        return;
    }
    check_carry(&mut across(), 300_000);
    let in_partition = |key: &'static str| move |port| direct(port).set("WEFTLINE_VERBS_PKEY", key);
    for (key, chosen) in [("auto", "0x8034"), ("0x12", "0x8012"), ("0x8012", "0x8012"), ("52", "0x8034")] {
        let mut ends = ends(["mlx5_0", "mlx5_1"].map(in_partition(key)));
        check_carry(&mut ends, 8);
        assert_eq!(fact(ends[0].worker.context(), "partition key"), chosen);
    }
    let transports = in_partition("0x8056")("mlx5_0").build().unwrap().transports();
    let refusal = transports.into_iter().find(|transport| transport.name == "mlx5").unwrap().unavailable.unwrap();
    assert!(refusal.contains("WEFTLINE_VERBS_PKEY") && refusal.contains("0x7fff, 0x0012, 0x8034, 0x8012"), "{refusal}");
}
