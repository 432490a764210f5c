//! Peers that are killed.

use std::time::{Duration, Instant};

use weftline::{ErrorKind, Pattern, PeerEvent, SendOptions, Tag};

use super::{LARGE, scenarios};
use crate::rank::{Rank, bytes};

/// A death must be noticed by itself, and not as a silence of 30 seconds.
const BEFORE_ANY_TIMEOUT: Duration = Duration::from_secs(25);

scenarios! {
    3: a_killed_peer_ends_all_that_waits_on_it_and_nothing_else,
    2: a_peer_killed_in_the_middle_of_transfers_gives_errors_and_no_wrong_byte,
    2: a_peer_killed_before_it_answers_is_unreachable,
    2: a_forked_child_that_drops_its_worker_harms_nobody in processes,
}

fn a_killed_peer_ends_all_that_waits_on_it_and_nothing_else(rank: &mut Rank) {
    let [survivor, victim, bystander] = rank.peers[..] else { unreachable!() };
    if rank.me == 1 {
        rank.worker.send(survivor, Tag(1), &bytes(1, 500)).unwrap();
        rank.worker.send_owned(survivor, Tag(2), bytes(2, LARGE), 0);
        rank.settle(survivor);
        rank.progress_until("posted");
        rank.die();
    }
    if rank.me == 2 {
        rank.meet(survivor);
        rank.progress_until("noticed");
        rank.worker.send(survivor, Tag(7), &bytes(7, LARGE)).unwrap();
        return rank.meet(survivor);
    }
    rank.settle(victim);
    rank.meet(bystander);
    let wildcard = rank.worker.recv_owned(Tag(7), vec![0; LARGE], 0);
    let waiting = [
        rank.worker.recv_owned(Pattern::tagged(Tag(3)).source(victim), vec![0; 10], 0),
        rank.worker.send_owned(victim, Tag(4), bytes(4, LARGE), 0),
        rank.worker.send_owned(victim, SendOptions::tagged(Tag(5)).synchronous(), vec![5], 0),
    ];
    rank.signal("posted");
    rank.compute_until("died-1");
    let died = Instant::now();
    for request in waiting {
        let completion = rank.worker.wait(request).unwrap();
        let error = completion.result().unwrap_err();
        assert!(error.kind() == ErrorKind::PeerFailed && error.to_string().starts_with("peer 1 "), "{error}");
        assert!(completion.into_buffer().is_some());
    }
    assert!(died.elapsed() < BEFORE_ANY_TIMEOUT);
    rank.expect(Pattern::tagged(Tag(1)).source(victim), 1, 500);
    assert_eq!(rank.worker.recv(Tag(2), &mut vec![0; LARGE]).unwrap_err().kind(), ErrorKind::PeerFailed);
    assert_eq!(rank.worker.send(victim, Tag(1), &[]).unwrap_err().kind(), ErrorKind::PeerFailed);
    assert_eq!(rank.worker.probe(Pattern::any_tag().source(victim)).unwrap_err().kind(), ErrorKind::PeerFailed);
    let events: Vec<_> = std::iter::from_fn(|| rank.worker.next_event()).collect();
    assert!(matches!(events[..], [_, _, PeerEvent::Failed(peer, _)] if peer == victim), "{events:?}");
    rank.signal("noticed");
    assert!(rank.worker.wait(wildcard).unwrap().into_vec().unwrap() == bytes(7, LARGE));
    rank.meet(bystander);
}

fn a_peer_killed_in_the_middle_of_transfers_gives_errors_and_no_wrong_byte(rank: &mut Rank) {
    let messages = [30_000, 900_000, 9_000_000].map(|len| std::sync::Arc::<[u8]>::from(bytes(1, len)));
    rank.settle(rank.peer);
    for (context, message) in (0..3).zip(&messages).cycle().take(60) {
        rank.worker.send_owned(rank.peer, Tag(1), message.clone(), 3);
        rank.worker.recv_owned(rank.pattern(1), Vec::with_capacity(message.len()), context);
    }
    let mut failed = 0;
    for taken in 0..120 {
        if rank.me == 1 && taken == 25 {
            rank.die();
        }
        let completion = rank.worker.wait_any(None).unwrap();
        match (completion.result(), messages.get(completion.context() as usize)) {
            (Err(error), _) => failed += usize::from(error.kind() == ErrorKind::PeerFailed),
            (Ok(_), Some(message)) => assert!(completion.into_vec().unwrap() == **message),
            (Ok(_), None) => {}
        }
    }
    assert!(failed > 0);
}

fn a_peer_killed_before_it_answers_is_unreachable(rank: &mut Rank) {
    if rank.me == 1 {
        rank.compute_until("calling");
        rank.die();
    }
    let request = rank.worker.recv_owned(rank.pattern(1), vec![0], 0);
    rank.progress_for(Duration::from_millis(20));
    rank.signal("calling");
    rank.compute_until("died-1");
    assert_eq!(rank.worker.wait(request).unwrap().result().unwrap_err().kind(), ErrorKind::Unreachable);
}

fn a_forked_child_that_drops_its_worker_harms_nobody(rank: &mut Rank) {
    rank.meet(rank.peer);
    if rank.me == 0 {
        rank.meet(rank.peer);
        rank.signal("met");
        return assert_eq!(rank.worker.recv(rank.pattern(1), &mut []).unwrap_err().kind(), ErrorKind::PeerFailed);
    }
    // SAFETY: this process has one thread.
    match unsafe { libc::fork() } {
        0 => return,
        // SAFETY: the status is not asked for.
        child => assert_eq!(unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) }, child),
    }
    rank.meet(rank.peer);
    rank.progress_until("met");
    rank.die();
}
