//! Peers beyond a worker's first few: on datagrams while they are quiet, and on a bounded number of connections while
//! they are busy.

use std::time::{Duration, Instant};

use weftline::{Access, Address, Atomic, Builder, EndpointState, Pattern, Tag, Worker};
use weftline_connectx::{Device, Fabric};
use weftline_core::{Hint, Secret};
use weftline_testkit::bytes;

use crate::common::{End, check_carry, ends};
use crate::setup::become_a_host;
use crate::{callers, connect, counters, direct, is_on, primary, progress_for, queue_pairs, until, with_tcp};

/// No peer is direct.
fn quiet(ports: &str) -> Builder {
    direct(ports).set("WEFTLINE_VERBS_PROMOTION", "busy").set("WEFTLINE_LINGER", "0")
}

fn quiet_pair() -> [End; 2] {
    let mut ends = ends(["mlx5_0", "mlx5_1"].map(quiet));
    connect(&mut ends, 1);
    ends
}

fn is_on_datagrams(end: &mut End) -> bool {
    primary(end).ends_with("datagrams")
}

/// Sends messages from the first end to the last until the first has moved to a reliable connection.
fn make_busy(ends: &mut [End]) {
    let (mut sent, mut received) = (0u32, 0u32);
    let mut take = |ends: &mut [End]| {
        let (receiver, mut number) = (&mut ends[ends.len() - 1].worker, [0u8; 4]);
        while receiver.probe(Tag(5)).unwrap().is_some() {
            receiver.recv(Tag(5), &mut number).unwrap();
            assert_eq!(u32::from_le_bytes(number), received);
            received += 1;
        }
        received
    };
    until(ends, |ends| {
        if take(ends) + 64 > sent {
            for _ in 0..64 {
                ends[0].worker.send_owned(ends[0].peer, Tag(5), sent.to_le_bytes().to_vec(), 0);
                sent += 1;
            }
        }
        !is_on_datagrams(&mut ends[0])
    });
    until(ends, |ends| take(ends) == sent);
}

#[test]
fn a_quiet_peer_costs_no_qp_and_its_send_finishes_when_its_worker_has_the_message() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let mut ends = ends(["mlx5_0", "mlx5_1"].map(|port| quiet(port).set("WEFTLINE_CONNECT_TIMEOUT", "500ms")));
    check_carry(&mut ends, 8000);
    let send = ends[0].worker.send_owned(ends[0].peer, Tag(2), vec![7u8], 0);
    // That is longer than the retries and the connect timeout together.
    assert!(ends[0].worker.wait_timeout(send, Duration::from_secs(4)).unwrap().is_none());
    let [sender, receiver] = &mut ends;
    receiver.serve_during(|| sender.worker.wait(send)).unwrap().result().unwrap();
    assert!(receiver.worker.probe(Tag(2)).unwrap().is_some());
    assert_eq!(counters().most_queue_pairs, 2);
    let unused = sender.worker.endpoint(sender.peer).unwrap().report().unused;
    assert!(unused.iter().any(|path| path.to_string().contains("the peer is quiet")), "{unused:?}");
}

#[test]
fn a_busy_peer_gets_one_qp_and_then_channels_and_rails_as_its_traffic_asks() {
    if !is_on(Fabric::builder().devices(2)) {
        return;
    }
    let mut ends = ends(["all"; 2].map(quiet));
    connect(&mut ends, 1);
    let ud_qps = queue_pairs();
    make_busy(&mut ends);
    assert_eq!(queue_pairs() - ud_qps, 2);

    let memory = ends[1].worker.context().allocate(2 << 20, Access::ALL).unwrap();
    let key = ends[0].worker.context().unpack_key(&memory.pack_key()).unwrap();
    let put = |[from, to]: &mut [End; 2], len: usize| {
        let (data, mut there) = (bytes(len as u64, len), vec![0; len]);
        to.serve_during(|| from.worker.put(from.peer, key.at(0), &data)).unwrap();
        memory.read(0, &mut there).unwrap();
        assert!(there == data);
        from.worker.endpoint(from.peer).unwrap().counters().native_accesses
    };
    assert!((0..100).any(|_| put(&mut ends, 8) > 0));
    assert_eq!(queue_pairs() - ud_qps, 4);
    assert!((0..100).any(|_| put(&mut ends, 2 << 20) > 0 && queue_pairs() - ud_qps == 8));
}

#[test]
fn an_atomic_that_needs_the_device_waits_for_a_connection_even_where_there_is_no_room() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let worker = quiet("mlx5_1").set("WEFTLINE_VERBS_CONNECTIONS", "1").build().unwrap().worker().unwrap();
    let memory = worker.context().allocate(8, Access::DEVICE_ATOMIC).unwrap();
    let mut initiators = callers(3, quiet("mlx5_0"), &worker);
    let mut target = End { peer: initiators[0].peer, worker };
    for (count, End { worker, peer }) in (0..).zip(&mut initiators) {
        let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
        assert_eq!(target.serve_during(|| worker.fetch_atomic(*peer, key.at(0), Atomic::add(1u64))).unwrap(), count);
    }
}

#[test]
fn idle_connections_are_taken_back_for_peers_that_are_busy() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let mut worker = quiet("mlx5_1").set("WEFTLINE_VERBS_CONNECTIONS", "2").build().unwrap().worker().unwrap();
    let mut ends = callers(4, quiet("mlx5_0"), &worker);
    let peer = worker.add_peer(ends[0].worker.address());
    ends.push(End { worker, peer });
    until(&mut ends, |ends| ends.iter_mut().all(|end| !end.paths().is_empty()));
    let (ud_qps, hub) = (queue_pairs(), weftline_connectx::holdings(1).queue_pairs);
    // The fifth is the first again.
    for _ in 0..5 {
        make_busy(&mut ends);
        assert!(weftline_connectx::holdings(1).queue_pairs <= hub + 2);
        ends[..4].rotate_left(1);
    }
    until(&mut ends, |_| queue_pairs() == ud_qps + 2);
    assert!(ends.iter_mut().all(|end| matches!(end.worker.endpoint(end.peer).unwrap().state(), EndpointState::Open)));
}

#[test]
fn try_send_waits_for_a_connection_so_that_its_message_needs_no_further_call() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let mut ends = quiet_pair();
    until(&mut ends, |ends| ends[0].worker.try_send(ends[0].peer, Tag(3), &[1]).unwrap());
    assert!(!is_on_datagrams(&mut ends[0]));
    until(&mut ends[1..], |ends| ends[0].worker.probe(Tag(3)).unwrap().is_some());
}

#[test]
fn the_datagrams_of_an_earlier_connection_are_dropped() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let mut ends = quiet_pair();
    check_carry(&mut ends, 8);
    let stale = ends[0].worker.send_owned(ends[0].peer, Tag(4), vec![1u8], 0);
    let mut endpoint = ends[1].worker.endpoint(ends[1].peer).unwrap();
    endpoint.abort();
    endpoint.start_connect();
    let [sender, receiver] = &mut ends;
    receiver.serve_during(|| sender.worker.wait(stale)).unwrap().result().unwrap_err();
    connect(&mut ends, 1);
    check_carry(&mut ends, 8);
    assert!(ends[1].worker.probe(Tag(4)).unwrap().is_none());
}

#[test]
fn a_peer_whose_beacon_is_out_of_reach_gets_a_connection_and_is_waited_for_while_it_computes() {
    if !rustix::process::getuid().is_root() {
        return weftline_testkit::skip("it makes network namespaces, which needs root");
    }
    if !is_on(Fabric::builder()) {
        return;
    }
    let open = |port| {
        become_a_host("ip link set lo up");
        quiet(port).set("WEFTLINE_CONNECT_TIMEOUT", "2s").build().unwrap().worker().unwrap()
    };
    let (mut second, mut first) = (std::thread::spawn(move || open("mlx5_1")).join().unwrap(), open("mlx5_0"));
    let peers = (first.add_peer(second.address()), second.add_peer(first.address()));
    let mut ends = [End { worker: first, peer: peers.0 }, End { worker: second, peer: peers.1 }];
    connect(&mut ends, 2);
    let receive = ends[0].worker.recv_owned(Pattern::any_tag().source(peers.0), Vec::<u8>::new(), 0);
    assert!(ends[0].worker.wait_timeout(receive, Duration::from_secs(6)).unwrap().is_none());
    check_carry(&mut ends, 8);
}

#[test]
fn peers_that_nothing_waits_for_are_probed_at_a_rate_that_does_not_grow_with_their_number() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let mut worker = quiet("mlx5_1").build().unwrap().worker().unwrap();
    let mut ends = callers(60, quiet("mlx5_0"), &worker);
    let peer = worker.add_peer(ends[0].worker.address());
    ends.push(End { worker, peer });
    until(&mut ends, |ends| ends.iter_mut().all(|end| !end.paths().is_empty()));
    progress_for(&mut ends, Duration::from_millis(500));
    let (before, start) = (counters().doorbells, Instant::now());
    progress_for(&mut ends[60..], Duration::from_secs(2));
    // Each round has one probe, which is repeated five times before the beacon shows that its peer computes.
    let (probes, rounds) = (counters().doorbells - before, start.elapsed().as_millis() as u64 / 250 + 1);
    assert!(probes > 0 && probes <= 60 + 6 * rounds, "{probes} datagrams in {rounds} rounds");
}

#[test]
fn thousands_of_dials_to_peers_that_compute_take_a_bounded_number_of_descriptors_and_hold_up_no_other() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let (mut ends, busy) = (ends(["mlx5_0", "mlx5_1"].map(quiet)), quiet("mlx5_1").build().unwrap().worker().unwrap());
    let hints: Vec<_> = busy.address().hints(3).map(|bytes| Hint { transport: 3, bytes: bytes.into() }).collect();
    let before = descriptors();
    for _ in 0..1000 {
        let peer = ends[0].worker.add_peer(&Address::new(Secret::generate().unwrap(), &hints));
        ends[0].worker.endpoint(peer).unwrap().start_connect();
    }
    check_carry(&mut ends, 8);
    assert!(descriptors() < before + 300, "from {before} to {}", descriptors());
}

/// Each worker sends each other one a message of each length, and checks those that it gets.
fn all_to_all(workers: &mut [Worker], lens: impl Fn(usize, usize) -> [usize; 2]) {
    let addresses: Vec<_> = workers.iter().map(|worker| worker.address().clone()).collect();
    let (count, patterns) = (workers.len(), bytes(1, 2 << 20));
    let message = |from: usize, to: usize, tag: usize| &patterns[from * count + to..][..lens(from, to)[tag]];
    // A few distances at a time, so that the messages fit in memory.
    for distances in (1..count).collect::<Vec<_>>().chunks(8) {
        let mut unfinished = 0;
        for (rank, worker) in workers.iter_mut().enumerate() {
            for (distance, tag) in distances.iter().flat_map(|&distance| [(distance, 0), (distance, 1)]) {
                let (to, from) = ((rank + distance) % count, (rank + count - distance) % count);
                let (target, source) = (worker.add_peer(&addresses[to]), worker.add_peer(&addresses[from]));
                worker.send_owned(target, Tag(tag as u64), message(rank, to, tag).to_vec(), u64::MAX);
                let buffer = vec![0u8; lens(from, rank)[tag]];
                worker.recv_owned(Pattern::tagged(Tag(tag as u64)).source(source), buffer, (2 * from + tag) as u64);
                unfinished += 2;
            }
        }
        let mut last_completion = Instant::now();
        while unfinished > 0 {
            assert!(last_completion.elapsed().as_secs() < 120, "{unfinished} operations hang");
            for (rank, worker) in workers.iter_mut().enumerate() {
                worker.progress();
                while let Some(completion) = worker.next_completion() {
                    completion.result().unwrap();
                    let context = completion.context();
                    if context != u64::MAX {
                        let (from, tag) = (context as usize / 2, context as usize % 2);
                        assert!(completion.into_vec().unwrap() == message(from, rank, tag), "{from} to {rank}");
                    }
                    (unfinished, last_completion) = (unfinished - 1, Instant::now());
                }
            }
        }
    }
}

/// A full mesh would take three QPs for each pair. `RDMA_QUICK` leaves 24 of the 128 workers.
#[test]
fn an_all_to_all_that_no_full_mesh_would_fit_leaves_no_pair_on_tcp() {
    let count: usize = if std::env::var_os("RDMA_QUICK").is_some() { 24 } else { 128 };
    let max_qp = 20 * count.next_power_of_two() as u32;
    if !is_on(Fabric::builder().with_devices(&[Device { max_qp, ..Device::default() }])) {
        return;
    }
    assert!(3 * count * (count - 1) > 2 * max_qp as usize);
    let context = with_tcp(direct("mlx5_0")).set("WEFTLINE_LINGER", "0").build().unwrap();
    let mut workers: Vec<_> = (0..count).map(|_| context.worker().unwrap()).collect();
    all_to_all(&mut workers, |from, to| [8, if (from + to) % 16 == 1 { 1 << 20 } else { 40_000 }]);

    let addresses: Vec<_> = workers.iter().map(|worker| worker.address().clone()).collect();
    for (rank, worker) in workers.iter_mut().enumerate() {
        for address in addresses.iter().filter(|&address| address != &addresses[rank]) {
            let peer = worker.add_peer(address);
            let lanes = worker.endpoint(peer).unwrap().report().lanes;
            assert!(!lanes.is_empty() && lanes.iter().all(|lane| lane.transport == "mlx5"), "{lanes:?}");
        }
    }
    let most = counters().most_queue_pairs;
    println!("{count} workers had at most {most} QPs, of {max_qp}");
    assert!(most > count as u64 && most <= u64::from(max_qp) * 3 / 4, "{most}");
}
