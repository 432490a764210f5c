//! Connecting, leaving and closing in good order.

use std::time::Duration;

use weftline::{EndpointState, ErrorKind, PeerEvent, SendOptions, Tag};

use super::{LARGE, scenarios};
use crate::rank::{Rank, bytes};

scenarios! {
    6: calls_that_cross_make_one_connection,
    2: nothing_is_lost_when_the_sender_leaves_at_once,
    2: nothing_is_lost_when_the_sender_exits_without_dropping in processes,
    2: a_receiver_may_make_its_first_call_late,
    2: closing_flushes_and_either_side_may_connect_again,
    2: a_patient_receive_outlasts_a_close,
    2: aborting_fails_both_sides_operations,
    2: a_refused_caller_learns_why,
}

fn calls_that_cross_make_one_connection(rank: &mut Rank) {
    let others: Vec<_> = rank.peers.iter().copied().filter(|&peer| peer != rank.peers[rank.me]).collect();
    for &peer in &others {
        let mut endpoint = rank.worker.endpoint(peer).unwrap();
        assert!(matches!(endpoint.state(), EndpointState::Idle));
        endpoint.start_connect();
        let address = endpoint.address().to_string().parse().unwrap();
        assert_eq!(rank.worker.add_peer(&address), peer);
    }
    rank.signal(&rank.me.to_string());
    (0..rank.peers.len()).for_each(|other| rank.compute_until(&other.to_string()));
    others.iter().for_each(|&peer| rank.meet(peer));
    rank.progress_for(Duration::from_millis(100));
    let mut arrived: Vec<_> =
        std::iter::from_fn(|| rank.worker.next_event()).map(|event| format!("{event:?}")).collect();
    arrived.sort();
    assert_eq!(arrived, others.iter().map(|&peer| format!("{:?}", PeerEvent::Arrived(peer))).collect::<Vec<_>>());
    for &peer in &others {
        let lanes = rank.worker.endpoint(peer).unwrap().report().lanes;
        let spares = lanes.iter().filter(|lane| lane.path.ends_with("datagrams")).count();
        assert!((spares <= 1 && lanes.len() - spares <= 1) || !rank.is_process(), "{lanes:?}");
    }
    rank.signal(&format!("looked-{}", rank.me));
    (0..rank.peers.len()).for_each(|other| rank.progress_until(&format!("looked-{other}")));
}

/// The receiver computes while the last sends are made, and the sender has input that it never reads.
fn send_and_leave(rank: &mut Rank) {
    const COUNT: u64 = 3000;
    rank.settle(rank.peer);
    if rank.me == 0 {
        (0..COUNT).for_each(|seed| rank.worker.send(rank.peer, Tag(1), &bytes(seed, 900)).unwrap());
        rank.signal("nearly-done");
        rank.compute_until("unread");
        return (COUNT..COUNT + 100).for_each(|seed| rank.worker.send(rank.peer, Tag(1), &bytes(seed, 900)).unwrap());
    }
    rank.progress_until("nearly-done");
    rank.worker.send_owned(rank.peer, Tag(2), vec![0u8], 0);
    rank.signal("unread");
    std::thread::sleep(Duration::from_millis(300));
    (0..COUNT + 100).for_each(|seed| _ = rank.expect(rank.pattern(1), seed, 900));
}

fn nothing_is_lost_when_the_sender_leaves_at_once(rank: &mut Rank) {
    send_and_leave(rank);
    if rank.me == 1 {
        assert_eq!(rank.worker.recv(rank.pattern(1), &mut []).unwrap_err().kind(), ErrorKind::Closed);
        let events = [(); 3].map(|()| rank.worker.next_event());
        assert!(matches!(events, [Some(PeerEvent::Arrived(_)), Some(PeerEvent::Closed(_)), None]), "{events:?}");
    }
}

fn nothing_is_lost_when_the_sender_exits_without_dropping(rank: &mut Rank) {
    send_and_leave(rank);
    std::process::exit(0);
}

/// Later than the time allowed for finding a path.
fn a_receiver_may_make_its_first_call_late(rank: &mut Rank) {
    if rank.me == 1 {
        rank.compute_until("sending");
        std::thread::sleep(2 * crate::rank::CONNECT_TIMEOUT);
        rank.expect(Tag(1), 1, 10);
    } else {
        rank.signal("sending");
        rank.worker.send(rank.peer, Tag(1), &bytes(1, 10)).unwrap();
    }
}

fn closing_flushes_and_either_side_may_connect_again(rank: &mut Rank) {
    for round in 0..6 {
        rank.worker.endpoint(rank.peer).unwrap().connect().unwrap();
        let unmatched = rank.worker.recv_owned(rank.pattern(9), vec![0], 0);
        rank.meet(rank.peer);
        if round as usize % 2 == rank.me {
            let requests = [10, LARGE].map(|len| rank.worker.send_owned(rank.peer, Tag(1), bytes(round, len), 0));
            rank.worker.endpoint(rank.peer).unwrap().close().unwrap();
            requests.into_iter().for_each(|request| _ = rank.worker.wait(request).unwrap().result().unwrap());
        } else {
            [10, LARGE].into_iter().for_each(|len| _ = rank.expect(Tag(1), round, len));
        }
        assert_eq!(rank.worker.wait(unmatched).unwrap().result().unwrap_err().kind(), ErrorKind::Closed);
        assert_eq!(rank.worker.send(rank.peer, Tag(1), &[]).unwrap_err().kind(), ErrorKind::Closed);
        rank.signal(&format!("closed-{round}-{}", rank.me));
        // Only a lost rail needs this rank again. Without it, the next round connects during the parting.
        let closed = format!("closed-{round}-{}", 1 - rank.me);
        if rank.is_process() { rank.compute_until(&closed) } else { rank.progress_until(&closed) }
    }
}

fn a_patient_receive_outlasts_a_close(rank: &mut Rank) {
    let before = rank.worker.recv_owned(rank.pattern(1).patient(), vec![0], 0);
    rank.meet(rank.peer);
    if rank.me == 0 {
        rank.worker.endpoint(rank.peer).unwrap().close().unwrap();
        rank.progress_until("posted");
        rank.worker.endpoint(rank.peer).unwrap().connect().unwrap();
        return [7, 8].into_iter().for_each(|byte| rank.worker.send(rank.peer, Tag(1), &[byte]).unwrap());
    }
    assert_eq!(rank.worker.recv(rank.pattern(2), &mut []).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(rank.worker.probe(rank.pattern(1).patient()).unwrap(), None);
    let after = rank.worker.recv_owned(rank.pattern(1).patient(), vec![0], 0);
    rank.signal("posted");
    assert_eq!([before, after].map(|request| rank.worker.wait(request).unwrap().into_vec().unwrap()), [[7], [8]]);
}

fn aborting_fails_both_sides_operations(rank: &mut Rank) {
    let request = rank.worker.send_owned(rank.peer, Tag(1), bytes(1, LARGE), 0);
    rank.meet(rank.peer);
    rank.signal(&format!("met-{}", rank.me));
    if rank.me == 0 {
        rank.progress_until("met-1");
        rank.worker.endpoint(rank.peer).unwrap().abort();
    }
    let error = rank.worker.wait(request).unwrap().result().unwrap_err();
    assert_eq!(error.kind(), [ErrorKind::Closed, ErrorKind::PeerFailed][rank.me]);
}

/// A worker's first call uses its lane at once, and its later ones wait for a hello. In the pause before the last,
/// the other end closes the lane that it has refused, and the caller does not look.
fn a_refused_caller_learns_why(rank: &mut Rank) {
    if rank.me == 0 {
        rank.worker = rank.builder().set("WEFTLINE_MAX_PEERS", "1").build().unwrap().worker().unwrap();
        let own = rank.worker.address().clone();
        rank.worker.add_peer(&own);
        rank.trade(&own.to_string());
        return rank.progress_until("refused");
    }
    let (server, context) = (rank.trade("").parse().unwrap(), rank.builder().build().unwrap());
    for _ in 0..rank.rounds(16) {
        let mut caller = context.worker().unwrap();
        let peer = caller.add_peer(&server);
        for pause in [0, 0, 0, 10] {
            if rank.is_process() {
                rank.progress_for(Duration::from_millis(pause));
            }
            caller.endpoint(peer).unwrap().start_connect();
            let error = caller.send(peer, SendOptions::tagged(Tag(1)).synchronous(), &[1]).unwrap_err();
            assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("WEFTLINE_MAX_PEERS"), "{error}");
        }
    }
    rank.signal("refused");
}
