//! A lone path that is down, lossy or narrow.

use std::time::{Duration, Instant};

use weftline::{EndpointState, ErrorKind, Pattern, Tag};

use crate::common::{End, check_carry, ends, fact, has_direct_peers, on};
use crate::{across, assert_has, change, cut_the_first_link, in_the_vm, lose_all_on_the_first_link, shell};

#[test]
fn a_link_that_goes_down_ends_both_sides_operations_and_serves_again_once_it_is_up() {
    let Some(mut ends) = in_the_vm().then(across) else { return };
    check_carry(&mut ends, 8);
    let down = cut_the_first_link();
    for (End { worker, peer }, port) in ends.iter_mut().zip(["rxe0:1", "rxe1:1"]) {
        let error = worker.recv(Pattern::any_tag().source(*peer), &mut []).unwrap_err();
        assert_has(
            &error,
            ErrorKind::PeerFailed,
            &[port, if has_direct_peers() { "(status " } else { "no other path" }, "is down"],
        );
    }
    assert_has(&on("rxe1").build().unwrap().worker().unwrap_err(), ErrorKind::Unavailable, &["rxe1:1", "not active"]);
    drop(down);
    ends.iter_mut().for_each(|end| end.worker.endpoint(end.peer).unwrap().start_connect());
    check_carry(&mut ends, 1 << 20);
}

#[test]
fn lost_packets_delay_set_up_and_transfers_and_lose_nothing() {
    let Some(mut ends) = in_the_vm().then(across) else { return };
    let script = "for link in veth0 veth1; do tc qdisc add dev $link root netem loss 100%; done";
    let _loss = change(script, "tc qdisc del dev veth0 root; tc qdisc del dev veth1 root");
    let [caller, called] = &mut ends;
    caller.worker.endpoint(caller.peer).unwrap().start_connect();
    called.serve_during(|| caller.serve_during(|| std::thread::sleep(Duration::from_millis(500))));
    assert!(caller.paths().is_empty());
    shell(&script.replace("add", "change").replace("100%", "1%"));
    [8, 5000, 100_000, 1 << 20].into_iter().cycle().take(12).for_each(|len| check_carry(&mut ends, len));
}

#[test]
fn a_fabric_that_drops_everything_is_told_from_a_peer_that_is_busy() {
    let Some(mut ends) =
        in_the_vm().then(|| ends(["rxe0", "rxe1"].map(|port| on(port).set("WEFTLINE_CONNECT_TIMEOUT", "1s"))))
    else {
        return;
    };
    let _loss = lose_all_on_the_first_link();
    let [caller, called] = &mut ends;
    let error = called.serve_during(|| caller.worker.send(caller.peer, Tag(1), &[])).unwrap_err();
    assert_has(&error, ErrorKind::Unreachable, &["rxe0:1 10.77.0.1 -> 10.77.0.2", "the peer runs"]);
}

/// The time for which this thread has run, or has waited for a CPU.
fn time_awake() -> Duration {
    let nanoseconds = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    Duration::from_nanos(nanoseconds.split(' ').take(2).map(|number| number.parse::<u64>().unwrap()).sum())
}

/// Making an AH for such a hop would sleep for a second.
#[test]
fn no_call_sleeps_while_the_next_hop_does_not_answer() {
    let Some(mut ends) =
        in_the_vm().then(|| ends(["rxe0", "rxe1"].map(|port| on(port).set("WEFTLINE_CONNECT_TIMEOUT", "1s"))))
    else {
        return;
    };
    // A solicitation from the far end would tell this one its address.
    let silence = change("tc qdisc add dev veth1 root netem loss 100%", "tc qdisc del dev veth1 root");
    let undo = "ip neighbour replace 10.77.0.2 dev veth0 lladdr 02:00:00:00:00:02";
    let _forgotten = change("ip neighbour del 10.77.0.2 dev veth0; ip -6 neighbour flush dev veth0", undo);
    let (loss, End { worker, peer }) = (lose_all_on_the_first_link(), &mut ends[0]);
    let (start, awake) = (Instant::now(), time_awake());
    worker.endpoint(*peer).unwrap().start_connect();
    let error = loop {
        worker.progress();
        if let EndpointState::Ended(error) = worker.endpoint(*peer).unwrap().state() {
            break error;
        }
    };
    let asleep = start.elapsed().saturating_sub(time_awake() - awake);
    assert!(asleep < Duration::from_millis(900), "it slept for {asleep:?}");
    assert_has(&error, ErrorKind::Unreachable, &["10.77.0.1 -> 10.77.0.2", "does not answer ARP"]);
    drop((loss, silence));
    let mut ends = across();
    check_carry(&mut ends, 8);
    assert_eq!(fact(ends[0].worker.context(), "traffic class"), "106");
}

#[test]
fn the_smaller_of_the_two_mtus_is_used() {
    let Some(_small) = in_the_vm().then(|| change("ip link set veth1 mtu 1500", "ip link set veth1 mtu 4200")) else {
        return;
    };
    let mut ends = across();
    [8000, 1 << 20].into_iter().for_each(|len| check_carry(&mut ends, len));
    assert!(ends.iter_mut().all(|end| end.paths()[0].contains("MTU 1024")));
}
