//! Faults of the network and of the host. They change both, so they run only in `ci/rxe-vm`, and one at a time.

mod common;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use common::{End, carry, check_carry, ends, on};
use rustix::process::{Resource, Rlimit, setrlimit};
use weftline::{Access, ErrorKind, Pattern, Tag};
use weftline_testkit::bytes;

fn in_the_vm() -> bool {
    let inside = std::env::var_os("RXE_VM").is_some();
    if !inside {
        weftline_testkit::skip("it changes the network, so it runs only under ci/verbs");
    }
    inside
}

fn shell(script: &str) {
    assert!(
        Command::new("sh")
            .args(["-ec", script])
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .status()
            .unwrap()
            .success(),
        "{script}"
    );
}

/// Runs a script when it is dropped.
struct Undo(&'static str);

fn change(script: &str, undo: &'static str) -> Undo {
    shell(script);
    Undo(undo)
}

impl Drop for Undo {
    fn drop(&mut self) {
        shell(self.0);
    }
}

fn across() -> [End; 2] {
    ends(["rxe0", "rxe1"].map(on))
}

fn assert_has(error: &weftline::Error, kind: ErrorKind, words: &[&str]) {
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

const LINK_UP: &str =
    "ip link set veth1 up; ip neighbour replace 10.77.0.1 dev veth1 lladdr 02:00:00:00:00:01; sleep 1";

#[test]
fn a_killed_peer_is_named_with_the_device_and_the_status_where_only_receives_are_posted() {
    if let Some(address) = common::role() {
        let mut worker = on("rxe1").build().unwrap().worker().unwrap();
        let peer = worker.add_peer(&address.parse().unwrap());
        worker.send(peer, Tag(1), &[]).unwrap();
        println!("sent");
        return drop(worker.recv(Tag(2), &mut []));
    }
    let Some(mut ends) = in_the_vm().then(across) else { return };
    check_carry(&mut ends, 8);
    let mut child = common::again(&ends[0].worker.address().to_string()).stdout(Stdio::piped()).spawn().unwrap();
    let victim = ends[0].worker.recv(Tag(1), &mut []).unwrap().peer;
    assert!(BufReader::new(child.stdout.as_mut().unwrap()).lines().any(|line| line.unwrap() == "sent"));
    ends[0].worker.endpoint(victim).unwrap().set_context(7);
    child.kill().and_then(|()| child.wait()).unwrap();
    let error = ends[0].worker.recv(Pattern::any_tag().source(victim), &mut []).unwrap_err();
    assert_has(&error, ErrorKind::PeerFailed, &["peer 7", "rxe0:1", "retry counter exceeded (status 12)"]);
    check_carry(&mut ends, 1 << 20);
}

#[test]
fn a_link_that_goes_down_ends_both_sides_operations_and_serves_again_once_it_is_up() {
    let Some(mut ends) = in_the_vm().then(across) else { return };
    check_carry(&mut ends, 8);
    let down = change("ip link set veth1 down", LINK_UP);
    for (End { worker, peer }, port) in ends.iter_mut().zip(["rxe0:1", "rxe1:1"]) {
        let error = worker.recv(Pattern::any_tag().source(*peer), &mut []).unwrap_err();
        assert_has(&error, ErrorKind::PeerFailed, &[port, "(status ", "is down"]);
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
    let _loss = change("tc qdisc add dev veth0 root netem loss 100%", "tc qdisc del dev veth0 root");
    let [caller, called] = &mut ends;
    let error = called.serve_during(|| caller.worker.send(caller.peer, Tag(1), &[])).unwrap_err();
    assert_has(&error, ErrorKind::Unreachable, &["rxe0:1 10.77.0.1 -> 10.77.0.2", "the peer runs"]);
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

#[test]
fn two_ports_are_two_rails_and_one_goes_on_without_the_other() {
    let script = "ip link add veth2 address 02:00:00:00:01:01 mtu 4200 type veth peer name veth3 address 02:00:00:00:01:02 mtu 4200
        for end in 1 2; do
            link=veth$((end + 1)); ip address add 10.78.0.$end/24 dev $link; ip link set $link up
            ip neighbour add 10.78.0.$((3 - end)) dev $link lladdr 02:00:00:00:01:0$((3 - end))
        done
        rdma link add rxe2 type rxe netdev veth2; rdma link add rxe3 type rxe netdev veth3; sleep 1";
    let Some(_rail) =
        in_the_vm().then(|| change(script, "rdma link delete rxe2; rdma link delete rxe3; ip link delete veth2"))
    else {
        return;
    };
    let mut ends = ends(["rxe0,rxe2", "rxe3,rxe1"].map(on));
    while ends.iter_mut().any(|end| end.paths().len() < 2) {
        check_carry(&mut ends, 8);
    }
    let sent = |link| {
        std::fs::read_to_string(format!("/sys/class/net/{link}/statistics/tx_bytes"))
            .unwrap()
            .trim()
            .parse::<usize>()
            .unwrap()
    };
    let before = ["veth0", "veth2"].map(sent);
    check_carry(&mut ends, 8 << 20);
    let shares = [sent("veth0") - before[0], sent("veth2") - before[1]];
    assert!(shares.iter().all(|&share| share > 1 << 20), "{shares:?}");
    let [sender, receiver] = &mut ends;
    let lens = || [100, 20_000, 600_000].into_iter().cycle().take(24).zip(0..);
    lens().for_each(|(len, seed)| _ = sender.worker.send_owned(sender.peer, Tag(2), bytes(seed, len), 0));
    let mut loss = None;
    sender.serve_during(|| {
        for (len, seed) in lens() {
            let mut room = vec![0; len];
            assert!(receiver.worker.recv(Tag(2), &mut room).is_ok() && room == bytes(seed, len), "message {seed}");
            if seed == 4 {
                loss = Some(change("tc qdisc add dev veth0 root netem loss 100%", "tc qdisc del dev veth0 root"));
            }
        }
    });
    check_carry(&mut ends, 1 << 20);
    assert!(ends.iter_mut().all(|end| matches!(&end.paths()[..], [path] if path.contains("10.78.0."))));
}

/// Runs the calling test again as a user without privileges, under a locked-memory limit. Returns whether this is that run.
fn as_nobody() -> bool {
    if common::role().is_none() {
        assert!(common::again("nobody").status().unwrap().success());
        return false;
    }
    setrlimit(Resource::Memlock, Rlimit { current: Some(8 << 20), maximum: Some(8 << 20) }).unwrap();
    // SAFETY: it takes only a number.
    assert_eq!(unsafe { libc::setuid(65534) }, 0);
    true
}

#[test]
fn under_a_locked_memory_limit_a_large_message_arrives_and_a_large_registration_names_it() {
    if in_the_vm() && as_nobody() {
        let mut ends = across();
        [64 << 20, 3 << 20].into_iter().for_each(|len| check_carry(&mut ends, len));
        let error = ends[0].worker.context().register(vec![0; 64 << 20], Access::ALL).unwrap_err();
        assert_has(&error, ErrorKind::Limit, &["rxe0", "8388608", "`ulimit -l`"]);
        assert!(carry(&mut ends, &[1]).unwrap() == [1]);
    }
}

#[test]
fn without_permission_the_transport_says_so_and_the_others_work() {
    let _closed = (in_the_vm() && common::role().is_none())
        .then(|| change("chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*"));
    if in_the_vm() && as_nobody() {
        let mut ends = ends([(); 2].map(|()| weftline::builder().set("WEFTLINE_TRANSPORTS", "verbs,shm")));
        let verbs = ends[0].worker.transports().into_iter().find(|transport| transport.name == "verbs").unwrap();
        assert!(verbs.unavailable.as_ref().is_some_and(|why| why.contains("Permission denied")), "{verbs:?}");
        check_carry(&mut ends, 100_000);
    }
}
