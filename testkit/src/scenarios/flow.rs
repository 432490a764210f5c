//! Senders that run far ahead of their receiver.

use std::thread::yield_now;

use weftline::{Pattern, SendOptions, Tag};

use super::scenarios;
use crate::rank::{Rank, bytes};

scenarios! {
    2: ten_gibibytes_of_unmatched_sends_cost_the_receiver_little,
    2: small_sends_beyond_the_credit_cost_the_receiver_little_and_all_arrive,
    2: blocking_sends_run_ahead_of_a_receiver_that_only_makes_progress,
    20: many_senders_reach_one_receiver,
}

/// A field of a file like /proc/meminfo.
pub fn kibibytes(file: &str, field: &str) -> usize {
    let text = std::fs::read_to_string(file).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

/// Takes in all that the sender has posted, whose last message has the tag `count - 1`, and then receives it.
fn absorb_then_receive(rank: &mut Rank, message: &[u8], count: u64) {
    let before = kibibytes("/proc/self/status", "VmRSS:");
    while rank.worker.probe(Tag(count - 1)).unwrap().is_none() {
        yield_now();
    }
    // The kernel updates the peak lazily, so it may lie below what was resident before.
    let grown = kibibytes("/proc/self/status", "VmHWM:").saturating_sub(before);
    // Valgrind shadows the heap, and is slow to reuse it.
    let under_valgrind = std::env::var("LD_PRELOAD").is_ok_and(|libraries| libraries.contains("vgpreload"));
    let most = if under_valgrind { 192 << 10 } else { 64 << 10 };
    // Threads share their memory with the sender and with other tests.
    assert!(!rank.is_process() || grown < most, "the receiver grew by {grown} KiB");
    // Each window of receives costs a round trip.
    let window = ((2 << 20) / message.len() as u64).min(4096);
    (0..window).for_each(|tag| _ = rank.worker.recv_owned(Pattern::any_tag(), Vec::with_capacity(message.len()), tag));
    for next in window..window + count {
        let completion = rank.worker.wait_any(None).unwrap();
        assert_eq!(completion.result().unwrap().tag, Tag(completion.context()));
        let buffer = completion.into_vec().unwrap();
        assert!(buffer == message);
        rank.worker.recv_owned(Pattern::any_tag(), buffer, next);
    }
}

fn ten_gibibytes_of_unmatched_sends_cost_the_receiver_little(rank: &mut Rank) {
    let count = rank.volume(10 << 30) as u64 / (64 << 10);
    let message = bytes(1, 64 << 10);
    if rank.me == 1 {
        return absorb_then_receive(rank, &message, count);
    }
    let peer = rank.peer;
    rank.worker.scope(|scope| (0..count).try_for_each(|tag| scope.send(peer, Tag(tag), &message).map(drop))).unwrap();
}

/// Far more than any credit covers, so that most travel as envelopes.
fn small_sends_beyond_the_credit_cost_the_receiver_little_and_all_arrive(rank: &mut Rank) {
    let (count, message) = (rank.rounds(270_000) as u64, bytes(1, 40));
    if rank.me == 1 {
        return absorb_then_receive(rank, &message, count);
    }
    let peer = rank.peer;
    rank.worker.scope(|scope| (0..count).try_for_each(|tag| scope.send(peer, Tag(tag), &message).map(drop))).unwrap();
}

/// Many MPI programs count on this much buffering.
fn blocking_sends_run_ahead_of_a_receiver_that_only_makes_progress(rank: &mut Rank) {
    (0..2000).for_each(|seed| rank.worker.send(rank.peer, Tag(1), &bytes(seed, 1000)).unwrap());
    rank.meet(rank.peer);
    (0..2000).for_each(|seed| _ = rank.expect(Tag(1), seed, 1000));
}

/// More senders than a transport gives its fastest treatment.
fn many_senders_reach_one_receiver(rank: &mut Rank) {
    let each = rank.rounds(600) as u64;
    let len = |seed: u64| [8, 300, 9000, 24][seed as usize % 4] * if seed % 100 == 2 { 20 } else { 1 };
    if rank.me > 0 {
        for seed in 0..each {
            rank.worker
                .send(rank.peers[0], SendOptions::tagged(Tag(1)).user_data(seed), &bytes(seed, len(seed)))
                .unwrap();
        }
        return (0..50).for_each(|seed| _ = rank.expect(Tag(2), seed, 3000));
    }
    let (mut next, mut buffer) = (vec![0; rank.peers.len()], vec![0; 180_000]);
    for _ in 0..each * (rank.peers.len() as u64 - 1) {
        let status = rank.worker.recv(Tag(1), &mut buffer).unwrap();
        let seed = &mut next[rank.peers.iter().position(|&peer| peer == status.peer).unwrap()];
        assert!(status.user_data == Some(*seed) && buffer[..status.len] == bytes(*seed, len(*seed)));
        *seed += 1;
    }
    for seed in 0..50 {
        rank.peers[1..].iter().for_each(|&peer| rank.worker.send(peer, Tag(2), &bytes(seed, 3000)).unwrap());
    }
}
