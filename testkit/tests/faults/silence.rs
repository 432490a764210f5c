//! Peers that say nothing: because their host has vanished, or because they are stopped.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use weftline::{ErrorKind, Pattern, PeerId, Request, Tag, Worker};
use weftline_testkit::bytes;

use crate::is_full;
use crate::partner::{LARGE, Partner, echo, isolate, set_variable, worker};

crate::tests! {
    ["tcp"]: a_host_that_vanishes_behind_a_closed_window_is_noticed,
    ["shm", "tcp"]: a_stopped_peer_is_never_declared_dead,
    ["tcp"]: an_outage_shorter_than_the_silence_is_survived_idle_or_busy,
    ["tcp"]: a_dial_outlasts_an_outage_during_which_its_program_computes,
    ["tcp"]: a_lost_rail_is_used_again_once_it_is_back,
    ["tcp"]: a_vanished_host_ends_a_receive,
    ["tcp"]: a_vanished_host_ends_a_send,
    ["tcp"]: a_restarted_process_on_the_same_port_is_not_the_old_one,
}

/// Sets the silence for this process and its partners.
fn set_silence() -> Duration {
    if is_full() {
        return Duration::from_secs(30);
    }
    set_variable("WEFTLINE_TCP_SILENCE", "3s");
    Duration::from_secs(3)
}

/// Without its address, the host drops each packet and says nothing.
fn vanish(partner: &Partner) {
    partner.on_its_host("ip addr flush dev lan0");
}

/// Posts many times what any lane holds, within the credit that an earlier round has won.
fn flood(worker: &mut Worker, peer: PeerId) -> Vec<Request> {
    (0..200).map(|seed| worker.send_owned(peer, Tag(0), bytes(seed, 30_000), 0)).collect()
}

fn drain(worker: &mut Worker, peer: PeerId, sends: Vec<Request>) {
    for (seed, send) in (0..).zip(sends) {
        let mut back = vec![0; 30_000];
        worker.recv(Pattern::any_tag().source(peer), &mut back).unwrap();
        assert!(back == bytes(seed, 30_000) && worker.wait(send).unwrap().result().is_ok());
    }
}

/// Stops the partner, and sends until its lane is full. Nothing may fail for `time`.
fn stop_and_flood(partner: &Partner, worker: &mut Worker, peer: PeerId, time: Duration) -> Vec<Request> {
    let sends = flood(worker, peer);
    drain(worker, peer, sends);
    partner.signal(Signal::STOP);
    let sends = flood(worker, peer);
    assert!(worker.wait_timeout(sends[sends.len() - 1], time).unwrap().is_none());
    sends
}

/// Keeps the partner's window small, however fast it has read before.
fn with_small_windows() {
    crate::partner::shell("echo 4096 16384 16384 >/proc/sys/net/ipv4/tcp_rmem");
}

fn check_that_it_is_noticed(worker: &mut Worker, request: Request) {
    let start = Instant::now();
    let error = worker.wait(request).unwrap().result().unwrap_err();
    eprintln!("noticed after {:.1?}: {error}", start.elapsed());
    assert!(error.kind() == ErrorKind::PeerFailed && error.to_string().contains("tcp lan0"), "{error}");
}

fn across_one_link() -> (Partner, Duration) {
    isolate();
    let silence = set_silence();
    (Partner::on_another_host(1), silence)
}

fn a_vanished_host_ends_a_receive() {
    let (partner, _) = across_one_link();
    let (mut worker, peer) = partner.meet();
    let request = worker.recv_owned(Pattern::any_tag().source(peer), vec![], 0);
    assert!(worker.wait_timeout(request, Duration::from_millis(300)).unwrap().is_none());
    vanish(&partner);
    check_that_it_is_noticed(&mut worker, request);
}

fn a_vanished_host_ends_a_send() {
    let (partner, _) = across_one_link();
    let (mut worker, peer) = partner.meet();
    vanish(&partner);
    let request = worker.send_owned(peer, Tag(0), vec![0; LARGE], 0);
    check_that_it_is_noticed(&mut worker, request);
}

/// By then the kernel's own probes are far apart.
pub fn a_host_that_vanishes_behind_a_closed_window_is_noticed() {
    let (partner, silence) = across_one_link();
    partner.on_its_host("sysctl -q net.ipv4.tcp_rmem='4096 16384 16384'");
    let (mut worker, peer) = partner.meet();
    let sends = stop_and_flood(&partner, &mut worker, peer, 2 * silence);
    vanish(&partner);
    check_that_it_is_noticed(&mut worker, sends[sends.len() - 1]);
}

/// One worker has filled its lane, one is idle, and one makes its first call meanwhile.
pub fn a_stopped_peer_is_never_declared_dead() {
    isolate();
    with_small_windows();
    let (silence, partner) = (set_silence(), Partner::new());
    let ((mut busy, peer), (mut idle, idle_peer)) = (partner.meet(), partner.meet());
    let sends = stop_and_flood(&partner, &mut busy, peer, Duration::ZERO);
    let mut late = weftline::builder().set("WEFTLINE_CONNECT_TIMEOUT", "1s").build().unwrap().worker().unwrap();
    let (late_peer, start) = (late.add_peer(&partner.address), Instant::now());
    let first = late.send_owned(late_peer, Tag(0), vec![1], 0);
    // Long enough for the kernel's probes of the closed window to be further apart than the silence.
    while start.elapsed() < 4 * silence {
        assert!(busy.wait_timeout(sends[sends.len() - 1], Duration::from_millis(50)).unwrap().is_none());
        assert!(late.wait_timeout(first, Duration::ZERO).unwrap().is_none());
        idle.progress();
    }
    partner.signal(Signal::CONT);
    drain(&mut busy, peer, sends);
    echo(&mut idle, idle_peer, 10).unwrap();
    late.wait(first).unwrap().result().unwrap();
}

/// The outage begins when the connections have been idle for a while. It ends after the retransmission at 6.2 s, and
/// the next comes only at 12.6 s.
pub fn an_outage_shorter_than_the_silence_is_survived_idle_or_busy() {
    isolate();
    set_variable("WEFTLINE_TCP_SILENCE", "12s");
    let partner = Partner::on_another_host(1);
    let ((mut busy, peer), (mut idle, idle_peer)) = (partner.meet(), partner.meet());
    busy.wait_any(Some(Duration::from_millis(3800)));
    vanish(&partner);
    let sends = flood(&mut busy, peer);
    assert!(busy.wait_timeout(sends[sends.len() - 1], Duration::from_secs(9)).unwrap().is_none());
    partner.on_its_host("ip addr add 10.0.0.2/24 dev lan0");
    drain(&mut busy, peer, sends);
    echo(&mut idle, idle_peer, 10).unwrap();
}

fn a_dial_outlasts_an_outage_during_which_its_program_computes() {
    isolate();
    set_variable("WEFTLINE_CONNECT_TIMEOUT", "4s");
    let (partner, mut worker) = (Partner::on_another_host(1), worker());
    vanish(&partner);
    let peer = worker.add_peer(&partner.address);
    let send = worker.send_owned(peer, Tag(0), vec![1], 0);
    std::thread::sleep(Duration::from_secs(5));
    partner.on_its_host("ip addr add 10.0.0.2/24 dev lan0");
    worker.wait(send).unwrap().result().unwrap();
}

fn a_lost_rail_is_used_again_once_it_is_back() {
    isolate();
    let partner = Partner::on_another_host(2);
    let (mut worker, peer) = partner.meet();
    // What the lane on the first link has received, if there is one, and how many lanes there are.
    let mut trade_until = |wanted: fn(Option<u64>, usize) -> bool| loop {
        echo(&mut worker, peer, LARGE).unwrap();
        let lanes = worker.endpoint(peer).unwrap().report().lanes;
        let first = lanes.iter().find(|lane| lane.path.starts_with("lan0"));
        if wanted(first.map(|lane| lane.bytes_received), lanes.len()) {
            break;
        }
        worker.wait_any(Some(Duration::from_millis(50)));
    };
    trade_until(|_, lanes| lanes == 2);
    vanish(&partner);
    trade_until(|first, lanes| first.is_none() && lanes == 1);
    partner.on_its_host("ip addr add 10.0.0.2/24 dev lan0");
    trade_until(|first, lanes| first > Some(LARGE as u64 / 8) && lanes == 2);
}

fn a_restarted_process_on_the_same_port_is_not_the_old_one() {
    isolate();
    let start = || Partner::start("partner", "WEFTLINE_TCP_PORT_RANGE=7000 exec");
    let (old, mut worker) = (start(), worker());
    let old_peer = worker.add_peer(&old.address);
    echo(&mut worker, old_peer, 10).unwrap();
    drop(old);
    let new = start();
    assert_eq!(echo(&mut worker, old_peer, 10).unwrap_err().kind(), ErrorKind::PeerFailed);
    assert_eq!(worker.endpoint(old_peer).unwrap().connect().unwrap_err().kind(), ErrorKind::Unreachable);
    let new_peer = worker.add_peer(&new.address);
    echo(&mut worker, new_peer, 10).unwrap();
    assert!(new_peer != old_peer && echo(&mut worker, old_peer, 10).is_err());
}
