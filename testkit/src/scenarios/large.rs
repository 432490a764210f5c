//! Large messages, which a transport may move in several ways and from several kinds of memory.

use std::sync::Arc;

use weftline::{Access, Buffer, ErrorKind, Tag};

use super::scenarios;
use crate::rank::{Rank, bytes};

scenarios! {
    2: long_exchanges_stay_right_while_their_way_changes,
    2: library_memory_is_a_buffer_on_either_side_or_both,
}

/// Shared memory tries each of its ways within this many bytes of a size.
const ALL_WAYS: usize = 48 << 20;
const LONG: usize = 300_001;

fn long_exchanges_stay_right_while_their_way_changes(rank: &mut Rank) {
    let (peer, pattern) = (rank.peer, rank.pattern(1));
    for len in [40_001, 200_000, (1 << 20) + 1, 5_000_003] {
        // Each message starts at another byte of these, so no piece of one is right for the next.
        let [own, theirs] = [rank.me, 1 - rank.me].map(|sender| bytes(sender as u64, len + 4096));
        let mut rooms = [vec![0; len], vec![0; len]];
        for round in 0..rank.volume(ALL_WAYS) / (2 * len) {
            let starts = [2 * round, 2 * round + 1];
            let exchange = rank.worker.scope(|scope| {
                rooms.iter_mut().try_for_each(|room| scope.recv(pattern, room).map(drop))?;
                starts.iter().try_for_each(|&start| scope.send(peer, Tag(1), &own[start..][..len]).map(drop))
            });
            exchange.unwrap();
            assert!(
                starts.iter().zip(&rooms).all(|(&start, room)| room[..] == theirs[start..][..len]),
                "{len}, {round}"
            );
        }
    }
}

fn library_memory_is_a_buffer_on_either_side_or_both(rank: &mut Rank) {
    let (peer, pattern) = (rank.peer, rank.pattern(1));
    let shared = Arc::new(rank.worker.context().allocate(LONG + 8, Access::ALL).unwrap());
    let mut private = rank.worker.context().allocate(LONG + 8, Access::NONE).unwrap();
    for (seed, len) in (0..).zip([0, 9, 20_001, LONG]) {
        let (message, range) = (bytes(seed, len), 3..3 + len);
        if rank.me == 0 {
            shared.write(3, &message).unwrap();
            private.bytes_mut().unwrap()[range.clone()].copy_from_slice(&message);
            rank.worker.send(peer, Tag(1), shared.slice(range.clone()).unwrap()).unwrap();
            rank.worker.send(peer, Tag(1), &message).unwrap();
            let request = rank.worker.send_owned(peer, Tag(1), Buffer::Memory(shared.clone(), range.clone()), 0);
            assert_eq!(rank.worker.wait(request).unwrap().result().unwrap().len, len);
            rank.worker.send(peer, Tag(1), &private.bytes_mut().unwrap()[range]).unwrap();
            continue;
        }
        let expected = [&[0; 3], &message[..], &vec![0; LONG + 5 - len]].concat();
        let take_shared = || {
            let mut all = vec![0; LONG + 8];
            shared.read(0, &mut all).unwrap();
            shared.write(0, &vec![0; LONG + 8]).unwrap();
            all
        };
        rank.expect(pattern, seed, len);
        rank.worker.recv(pattern, shared.slice(3..).unwrap()).unwrap();
        assert!(take_shared() == expected, "{len} bytes from a vector");
        let request = rank.worker.recv_owned(pattern, Buffer::Memory(shared.clone(), range.clone()), 0);
        assert_eq!(rank.worker.wait(request).unwrap().result().unwrap().len, len);
        assert!(take_shared() == expected, "{len} bytes between owned slices");
        rank.worker.recv(pattern, &mut private.bytes_mut().unwrap()[range]).unwrap();
        assert!(private.bytes_mut().unwrap() == expected, "{len} bytes between private memories");
    }
    assert_eq!(shared.slice(5..LONG + 9).unwrap_err().kind(), ErrorKind::OutOfBounds);
    assert_eq!(Arc::into_inner(shared).unwrap().bytes_mut().unwrap_err().kind(), ErrorKind::NotPermitted);
}
