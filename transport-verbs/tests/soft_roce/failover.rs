//! Going on over another port, and then over TCP.

use std::time::{Duration, Instant};

use weftline::{Access, Atomic, Tag};
use weftline_testkit::bytes;

use crate::common::{End, check_carry, ends, has_direct_peers, on};
use crate::{Undo, change, cut_the_first_link, in_the_vm, lose_all_on_the_first_link, with_tcp};

/// Joins rxe2 and rxe3, in the subnet 10.78.0.
fn add_a_second_link() -> Undo {
    let script = "ip link add veth2 address 02:00:00:00:01:01 mtu 4200 type veth peer name veth3 address 02:00:00:00:01:02 mtu 4200
        for end in 1 2; do
            link=veth$((end + 1)); ip address add 10.78.0.$end/24 dev $link; ip link set $link up
            ip neighbour add 10.78.0.$((3 - end)) dev $link lladdr 02:00:00:00:01:0$((3 - end))
        done
        rdma link add rxe2 type rxe netdev veth2; rdma link add rxe3 type rxe netdev veth3
        until grep -qs ffff:0a4e /sys/class/infiniband/rxe2/ports/1/gids/? && grep -qs ffff:0a4e /sys/class/infiniband/rxe3/ports/1/gids/?
        do sleep 0.05; done";
    change(script, "rdma link delete rxe2; rdma link delete rxe3; ip link delete veth2")
}

/// Makes progress until each end's verbs lanes are on just the links of these subnets.
/// A peer that is not direct needs only one.
fn await_rails(ends: &mut [End; 2], subnets: &[&str]) {
    let has_them = |end: &mut End| {
        let rails: Vec<_> = end.paths().into_iter().filter(|path| path.starts_with("rxe")).collect();
        // On a link that comes back in the middle of a dial, the link-local path may be the first to answer.
        let is_in = |path: &String, net: &str| {
            let is_on_first_link = path.starts_with("rxe0") || path.starts_with("rxe1");
            path.matches(net).count() == 2 || (path.contains("fe80") && is_on_first_link == (net == "10.77.0."))
        };
        if !has_direct_peers() {
            let is_wanted = |path| subnets.iter().any(|net| is_in(path, net));
            return rails.is_empty() == subnets.is_empty() && rails.iter().all(is_wanted);
        }
        rails.len() == subnets.len() && subnets.iter().all(|net| rails.iter().any(|path| is_in(path, net)))
    };
    let start = Instant::now();
    while !ends.iter_mut().all(has_them) {
        let report = |end: &mut End| end.worker.endpoint(end.peer).unwrap().report();
        assert!(start.elapsed().as_secs() < 90, "it hangs with {:#?}", ends.each_mut().map(report));
        ends.iter_mut().for_each(|end| _ = end.worker.progress());
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn check_that_both_links_carry(ends: &mut [End; 2]) {
    await_rails(ends, &["10.77.0.", "10.78.0."]);
    let sent = |link| {
        let count = std::fs::read_to_string(format!("/sys/class/net/{link}/statistics/tx_bytes")).unwrap();
        count.trim().parse::<usize>().unwrap()
    };
    let before = ["veth0", "veth2"].map(sent);
    check_carry(ends, 4 << 20);
    let shares = [sent("veth0") - before[0], sent("veth2") - before[1]];
    let sharing = shares.iter().filter(|&&share| share > 1 << 19).count();
    assert!(sharing >= if has_direct_peers() { 2 } else { 1 }, "{shares:?}");
}

/// Messages of each kind go both ways, and each must arrive once and in order although `fault` strikes among them.
fn stream_through(ends: &mut [End; 2], fault: impl Fn() -> Undo) -> Undo {
    let lens = || [100, 20_000, 300_000].into_iter().cycle().take(18).zip(0..);
    let post = |End { worker, peer }: &mut End, (len, seed)| _ = worker.send_owned(*peer, Tag(2), bytes(seed, len), 0);
    let take = |end: &mut End, other: &mut End, (len, seed)| {
        let mut room = vec![0; len];
        let status = other.serve_during(|| end.worker.recv(Tag(2), &mut room)).unwrap();
        assert!(status.len == len && room == bytes(seed, len), "message {seed}");
    };
    let ([first, second], mut undo) = (ends, None);
    lens().for_each(|message| post(first, message));
    for message in lens() {
        post(second, message);
        undo = undo.or_else(|| (message.1 == 4).then(&fault));
        take(second, first, message);
    }
    lens().for_each(|message| take(first, second, message));
    assert!([first, second].iter_mut().all(|end| end.worker.probe(Tag(2)).unwrap().is_none()));
    undo.unwrap()
}

#[test]
fn messages_go_on_over_the_other_port_and_then_over_tcp_and_rails_that_come_back_are_used() {
    let Some(_link) = in_the_vm().then(add_a_second_link) else { return };
    let mut ends = ends(["rxe0,rxe2", "rxe3,rxe1"].map(|ports| with_tcp(on(ports))));
    ends[0].worker.endpoint(ends[0].peer).unwrap().start_connect();
    check_that_both_links_carry(&mut ends);
    let down = stream_through(&mut ends, cut_the_first_link);
    await_rails(&mut ends, &["10.78.0."]);
    let loss = stream_through(&mut ends, || {
        change("tc qdisc add dev veth2 root netem loss 100%", "tc qdisc del dev veth2 root")
    });
    await_rails(&mut ends, &[]);
    drop((down, loss));
    check_that_both_links_carry(&mut ends);
}

#[test]
fn a_put_and_an_atomic_in_flight_say_that_their_outcome_is_unknown_and_a_get_goes_on() {
    let Some(mut ends) = in_the_vm().then(|| ends(["rxe0", "rxe1"].map(|port| with_tcp(on(port))))) else { return };
    check_carry(&mut ends, 8);
    let [End { worker, peer }, target] = &mut ends;
    let memories = [Access::ALL, Access::DEVICE_ATOMIC]
        .map(|access| target.worker.context().register(vec![7; 16], access).unwrap());
    let [key, word] = memories.each_ref().map(|memory| worker.context().unpack_key(&memory.pack_key()).unwrap());
    let _loss = lose_all_on_the_first_link();
    let (put, get) =
        (worker.put_owned(*peer, key.at(0), vec![1; 8], 0), worker.get_owned(*peer, key.at(8), vec![0; 8], 0));
    target.serve_during(|| {
        let atomic = worker.fetch_atomic(*peer, word.at(0), Atomic::add(1u64)).unwrap_err();
        let put = worker.wait(put).unwrap().result().unwrap_err();
        assert!(atomic.is_outcome_unknown() && put.is_outcome_unknown(), "{atomic}; {put}");
        assert_eq!(worker.wait(get).unwrap().into_vec().unwrap(), [7; 8]);
    });
    check_carry(&mut ends, 100_000);
}
