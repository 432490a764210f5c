//! Which receive gets which message, and with what facts.

use std::thread::yield_now;
use std::time::Duration;

use weftline::{ErrorKind, Pattern, SendOptions, Tag};

use super::{KINDS, LARGE, SIZES, scenarios};
use crate::rank::{Rank, bytes};

scenarios! {
    2: every_size_arrives_whether_its_receive_is_early_or_late,
    2: one_senders_messages_match_in_order_across_sizes,
    2: the_oldest_fitting_receive_wins,
    2: a_long_conversation_keeps_its_tags_and_spaces_apart,
    4: a_source_selects_and_a_wildcard_names_its_sender,
    2: a_short_receive_is_truncated_and_the_endpoint_goes_on,
    2: a_synchronous_send_waits_for_its_receive,
    2: a_delivered_send_waits_for_the_peers_worker_and_for_a_receive_only_if_it_is_long,
    2: a_probe_takes_nothing_and_a_claim_hides_its_message,
    2: a_cancelled_receive_takes_nothing,
    1: a_worker_sends_to_itself,
    2: a_deep_queue_is_received_in_reverse,
}

fn every_size_arrives_whether_its_receive_is_early_or_late(rank: &mut Rank) {
    for early in [true, false] {
        for (seed, len) in (0..).zip(SIZES) {
            let tag = Tag(seed << 57 | seed);
            if rank.me == 0 {
                if early {
                    rank.meet(rank.peer);
                }
                rank.worker.send(rank.peer, SendOptions::tagged(tag).user_data(!seed), &bytes(seed, len)).unwrap();
                continue;
            }
            while !early && rank.worker.probe(tag).unwrap().is_none() {
                yield_now();
            }
            let request = rank.worker.recv_owned(tag, Vec::with_capacity(len + 5), seed);
            if early {
                rank.meet(rank.peer);
            }
            let completion = rank.worker.wait(request).unwrap();
            let status = completion.result().unwrap();
            assert_eq!((status.peer, status.tag, status.len, status.user_data), (rank.peer, tag, len, Some(!seed)));
            assert_eq!(completion.context(), seed);
            assert!(completion.into_vec().unwrap() == bytes(seed, len), "{len} bytes are wrong");
        }
    }
}

/// Both ranks send and receive at once.
fn one_senders_messages_match_in_order_across_sizes(rank: &mut Rank) {
    let mut random = fastrand::Rng::with_seed(1);
    let sizes: Vec<usize> = (0..400).map(|_| SIZES[random.usize(..23)]).collect();
    for (seed, &len) in (0..).zip(&sizes) {
        let options = SendOptions::tagged(Tag(seed % 3)).user_data(seed);
        rank.worker.send_owned(
            rank.peer,
            if seed % 7 == 0 { options.synchronous() } else { options },
            bytes(seed, len),
            0,
        );
    }
    for (seed, &len) in (0..).zip(&sizes) {
        let pattern = [Pattern::any_tag(), rank.pattern(seed % 3), Pattern::tagged(Tag(seed % 3))][random.usize(..3)];
        assert_eq!(rank.expect(pattern, seed, len).user_data, Some(seed));
    }
    sizes.iter().for_each(|_| _ = rank.worker.wait_any(None).unwrap().result().unwrap());
}

fn the_oldest_fitting_receive_wins(rank: &mut Rank) {
    if rank.me == 0 {
        rank.meet(rank.peer);
        return [0x17, 0x17, 0x27, 0x18]
            .into_iter()
            .zip(0..)
            .for_each(|(tag, n)| rank.worker.send(rank.peer, Tag(tag), &[n]).unwrap());
    }
    let patterns =
        [rank.pattern(0x18), rank.pattern(0xF7).mask(0x0F), rank.pattern(0x17), Pattern::tagged(Tag(7)).mask(0x8F)];
    let requests = patterns.map(|pattern| rank.worker.recv_owned(pattern, vec![9], 0));
    rank.meet(rank.peer);
    assert_eq!(requests.map(|request| rank.worker.wait(request).unwrap().into_vec().unwrap()[0]), [3, 0, 1, 2]);
}

/// Long enough for any short cut of a busy lane to come into play.
fn a_long_conversation_keeps_its_tags_and_spaces_apart(rank: &mut Rank) {
    for round in 0..rank.rounds(3000) as u64 {
        let len = round as usize % 70;
        rank.worker.send(rank.peer, SendOptions::plain(), &bytes(round, len)).unwrap();
        rank.worker.send(rank.peer, Tag(1), &bytes(round + 1, len)).unwrap();
        rank.worker.send(rank.peer, Tag(0), &bytes(round + 2, len)).unwrap();
        let mut wanted = [(Pattern::plain().source(rank.peer), 0), (rank.pattern(1), 1), (rank.pattern(0), 2)];
        wanted.rotate_left(round as usize % 3);
        for (pattern, offset) in wanted {
            if round % 11 == 0 && len > 0 {
                let error = rank.worker.recv(pattern, &mut vec![0; len - 1]).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Truncated { length: len });
            } else {
                assert_eq!(rank.expect(pattern, round + offset, len).user_data, None);
            }
        }
    }
}

fn a_source_selects_and_a_wildcard_names_its_sender(rank: &mut Rank) {
    if rank.me > 0 {
        return [1, 2].into_iter().for_each(|tag| rank.worker.send(rank.peers[0], Tag(tag), &[rank.me as u8]).unwrap());
    }
    let mut got = [0];
    let mut senders = [0; 3].map(|_| {
        let peer = rank.worker.recv(Tag(2), &mut got).unwrap().peer;
        assert_eq!(rank.worker.endpoint(peer).unwrap().context(), Some(got[0].into()));
        got[0]
    });
    senders.sort();
    assert_eq!(senders, [1, 2, 3]);
    for sender in [2, 3, 1] {
        rank.worker.recv(Pattern::any_tag().source(rank.peers[sender]), &mut got).unwrap();
        assert_eq!(usize::from(got[0]), sender);
    }
}

fn a_short_receive_is_truncated_and_the_endpoint_goes_on(rank: &mut Rank) {
    for (len, early) in KINDS.into_iter().flat_map(|len| [(len, true), (len, false)]) {
        for room in [0, len / 2, len - 1] {
            if rank.me == 0 {
                rank.meet(rank.peer);
                rank.worker.send(rank.peer, Tag(5), &bytes(3, len)).unwrap();
                continue;
            }
            let (mut buffer, peer) = (vec![0xEE; len], rank.peer);
            let outcome = rank.worker.scope(|scope| {
                scope.send(peer, Tag(u64::MAX), &[])?;
                scope.recv(Tag(u64::MAX), &mut [])?;
                while !early && scope.probe(Tag(5))?.is_none() {
                    yield_now();
                }
                scope.recv(Tag(5), &mut buffer[..room]).map(drop)
            });
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Truncated { length: len });
            assert!(buffer[..room] == bytes(3, len)[..room] && buffer[room..].iter().all(|&byte| byte == 0xEE));
        }
    }
    rank.meet(rank.peer);
}

fn a_synchronous_send_waits_for_its_receive(rank: &mut Rank) {
    for len in [0, KINDS[0], KINDS[1], LARGE] {
        if rank.me == 0 {
            let request =
                rank.worker.send_owned(rank.peer, SendOptions::tagged(Tag(1)).synchronous(), bytes(1, len), 0);
            rank.progress_until(&format!("arrived-{len}"));
            assert!(rank.worker.wait_timeout(request, Duration::from_millis(20)).unwrap().is_none());
            rank.signal(&format!("waited-{len}"));
            rank.worker.wait(request).unwrap().result().unwrap();
        } else {
            while rank.worker.probe(Tag(1)).unwrap().is_none() {
                yield_now();
            }
            rank.signal(&format!("arrived-{len}"));
            rank.progress_until(&format!("waited-{len}"));
            rank.expect(Tag(1), 1, len);
        }
    }
}

fn a_delivered_send_waits_for_the_peers_worker_and_for_a_receive_only_if_it_is_long(rank: &mut Rank) {
    rank.settle(rank.peer);
    if rank.me == 1 {
        rank.signal("computing");
        rank.compute_until("posted");
        rank.progress_until("delivered");
        rank.expect(Tag(1), 1, 100);
        rank.expect(Tag(2), 2, LARGE);
        return rank.meet(rank.peer);
    }
    rank.progress_until("computing");
    let [short, long] = [(1, 100), (2, LARGE)].map(|(tag, len)| {
        rank.worker.send_owned(rank.peer, SendOptions::tagged(Tag(tag)).delivered(), bytes(tag, len), tag)
    });
    assert!(rank.worker.wait_any(Some(Duration::from_millis(100))).is_none());
    rank.signal("posted");
    rank.worker.wait(short).unwrap().result().unwrap();
    assert!(rank.worker.wait_any(Some(Duration::from_millis(100))).is_none());
    rank.signal("delivered");
    rank.worker.wait(long).unwrap().result().unwrap();
    rank.meet(rank.peer);
}

fn a_probe_takes_nothing_and_a_claim_hides_its_message(rank: &mut Rank) {
    for len in KINDS {
        if rank.me == 0 {
            let requests =
                [0, 1, 2].map(|seed| rank.worker.send_owned(rank.peer, Tag(4), bytes(seed, len + seed as usize), 0));
            requests.into_iter().for_each(|request| _ = rank.worker.wait(request).unwrap().result().unwrap());
            continue;
        }
        let claims = [0, 1].map(|number| {
            let status =
                std::iter::repeat_with(|| rank.worker.probe(Pattern::any_tag()).unwrap()).flatten().next().unwrap();
            let claim = rank.worker.claim(Tag(4)).unwrap().unwrap();
            assert_eq!(
                (status.len, status.tag, status.peer, claim.status()),
                (len + number, Tag(4), rank.peer, status)
            );
            claim
        });
        assert!(rank.worker.probe(Tag(5)).unwrap().is_none());
        rank.expect(Tag(4), 2, len + 2);
        let [first, second] = claims;
        rank.expect(second, 1, len + 1);
        rank.worker.discard(first);
    }
}

fn a_cancelled_receive_takes_nothing(rank: &mut Rank) {
    if rank.me == 0 {
        // The peer has not answered yet, so nothing of this can have left.
        let unsent = rank.worker.send_owned(rank.peer, Tag(1), bytes(9, 9), 0);
        assert!(rank.worker.cancel(unsent));
        assert_eq!(rank.worker.wait(unsent).unwrap().result().unwrap_err().kind(), ErrorKind::Cancelled);
        rank.meet(rank.peer);
        return rank.worker.send(rank.peer, Tag(1), &bytes(1, 50)).unwrap();
    }
    let [cancelled, kept] = [7, 8].map(|context| rank.worker.recv_owned(Tag(1), vec![0; 50], context));
    assert!(rank.worker.cancel(cancelled) && !rank.worker.cancel(cancelled));
    let completion = rank.worker.next_completion().unwrap();
    assert_eq!((completion.context(), completion.status()), (7, None));
    assert_eq!(completion.result().unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(completion.into_vec().is_some_and(|buffer| buffer.is_empty() && buffer.capacity() == 50));
    rank.meet(rank.peer);
    assert_eq!(rank.worker.wait(kept).unwrap().into_vec().unwrap(), bytes(1, 50));
    assert!(!rank.worker.cancel(kept) && rank.worker.wait(kept).is_err());
}

fn a_worker_sends_to_itself(rank: &mut Rank) {
    let requests: Vec<_> =
        (0..).zip(SIZES).map(|(seed, len)| rank.worker.send_owned(rank.peer, Tag(1), bytes(seed, len), 0)).collect();
    (0..).zip(SIZES).for_each(|(seed, len)| assert_eq!(rank.expect(rank.pattern(1), seed, len).peer, rank.peer));
    requests.into_iter().for_each(|request| _ = rank.worker.wait(request).unwrap().result().unwrap());
    rank.worker.endpoint(rank.peer).unwrap().close().unwrap();
}

/// Past the sender's credit, so that later messages must match while earlier ones are envelopes alone.
fn a_deep_queue_is_received_in_reverse(rank: &mut Rank) {
    let count = rank.rounds(100_000) as u64;
    if rank.me == 0 {
        (0..count).for_each(|tag| _ = rank.worker.send_owned(rank.peer, Tag(tag), bytes(tag, 16), 0));
        return (0..count).for_each(|_| _ = rank.worker.wait_any(None).unwrap().result().unwrap());
    }
    while rank.worker.probe(Tag(count - 1)).unwrap().is_none() {
        yield_now();
    }
    (0..count).rev().for_each(|tag| _ = rank.worker.recv_owned(Tag(tag), vec![0; 16], tag));
    for _ in 0..count {
        let completion = rank.worker.wait_any(None).unwrap();
        assert_eq!(bytes(completion.context(), 16), completion.into_vec().unwrap());
    }
}
