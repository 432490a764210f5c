//! Withdrawals and timeouts that strike at any point of a transfer.

use std::time::Duration;

use weftline::{ErrorKind, SendOptions, Tag};

use super::{KINDS, LARGE, scenarios};
use crate::rank::{Rank, bytes};

scenarios! {
    2: a_withdrawn_send_arrives_whole_or_not_at_all,
    2: receives_that_time_out_lose_and_reorder_nothing,
}

const ROUNDS: u64 = 12;

fn a_withdrawn_send_arrives_whole_or_not_at_all(rank: &mut Rank) {
    let (peer, pattern) = (rank.peer, rank.pattern(1));
    for round in 0..ROUNDS {
        rank.meet(peer);
        if rank.me == 0 {
            let send = rank.worker.send_owned(peer, Tag(1), bytes(round, LARGE), 0);
            let finished = rank.worker.wait_timeout(send, Duration::from_micros((1 << round) - 1)).unwrap();
            assert!(finished.is_some() || rank.worker.withdraw(send));
            // A receiver that still read the buffer would now get these bytes.
            let mut buffer = finished.unwrap_or_else(|| rank.worker.wait(send).unwrap()).into_vec().unwrap();
            buffer.fill(0xEE);
            rank.worker.send(peer, SendOptions::tagged(Tag(1)).synchronous(), &[]).unwrap();
            continue;
        }
        let expected = bytes(round, LARGE);
        loop {
            match rank.worker.recv_vec::<u8>(pattern) {
                Ok((message, _)) if message.is_empty() => break,
                Ok((message, _)) => assert!(message == expected, "round {round}"),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}"),
            }
        }
    }
}

fn receives_that_time_out_lose_and_reorder_nothing(rank: &mut Rank) {
    let (peer, pattern) = (rank.peer, rank.pattern(1));
    let messages = (0..ROUNDS).zip(KINDS.into_iter().cycle()).map(|(seed, len)| bytes(seed, len));
    if rank.me == 0 {
        let sends: Vec<_> = messages.map(|message| rank.worker.send_owned(peer, Tag(1), message, 0)).collect();
        sends.into_iter().for_each(|send| _ = rank.worker.wait(send).unwrap().result().unwrap());
        return;
    }
    for (number, expected) in messages.enumerate() {
        let mut buffer = vec![0; expected.len()];
        while let Err(error) = rank.worker.with_timeout(Duration::ZERO, |worker| worker.recv(pattern, &mut buffer)) {
            assert!(error.kind() == ErrorKind::TimedOut && !error.is_outcome_unknown(), "{error}");
            buffer[0] = !expected[0];
            std::thread::yield_now();
        }
        assert!(buffer == expected, "message {number}");
    }
}
