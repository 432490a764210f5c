//! Put, get and atomics, on memory that the library allocated and on memory that was registered.

use std::io::IoSlice;
use std::sync::atomic::Ordering;
use std::sync::mpsc;

use weftline::{Access, Atomic, ErrorKind, HandlerId, Memory, Pattern, Posted, RemoteKey, Source, Tag};

use super::{LARGE, SIZES, scenarios};
use crate::rank::{Rank, bytes};

scenarios! {
    2: puts_and_gets_of_every_size_touch_just_their_bytes,
    2: a_notification_follows_its_bytes,
    2: each_atomic_operation_gives_the_old_value,
    2: a_fence_orders_and_a_flush_finishes,
    2: a_refused_access_is_named_and_changes_nothing,
    2: a_revoked_key_fails_and_changes_nothing,
    2: a_key_fails_with_any_peer_but_its_owner,
    2: a_refusal_harms_no_other_operation,
    2: a_number_leads_to_the_memory_that_has_it_now,
    2: a_killed_target_ends_one_sided_operations,
    4: concurrent_fetch_adds_return_each_value_once,
}

/// Every rank exposes `contents`, and gets the key of the rank `owner`.
pub fn share(
    rank: &mut Rank,
    owner: usize,
    contents: &[u8],
    access: Access,
    allocated: bool,
) -> (Memory, RemoteKey, Vec<u8>) {
    let context = rank.worker.context().clone();
    let memory =
        if allocated { context.allocate(contents.len(), access) } else { context.register(contents.into(), access) }
            .unwrap();
    memory.write(0, contents).unwrap();
    if rank.me == owner {
        rank.peers.iter().for_each(|&peer| rank.worker.send(peer, Tag(99), &memory.pack_key()).unwrap());
    }
    let mut packed = vec![0; 1024];
    let len = rank.worker.recv(Pattern::tagged(Tag(99)).source(rank.peers[owner]), &mut packed).unwrap().len;
    packed.truncate(len);
    (memory, context.unpack_key(&packed).unwrap(), packed)
}

fn puts_and_gets_of_every_size_touch_just_their_bytes(rank: &mut Rank) {
    for allocated in [true, false] {
        let mut expected = bytes(0, SIZES[23] + 200);
        let (memory, key, _) = share(rank, 1, &expected, Access::READ | Access::WRITE, allocated);
        let (peer, worker) = (rank.peer, &mut rank.worker);
        for (seed, len) in (1..).zip(SIZES).collect::<Vec<_>>().into_iter().rev() {
            let (offset, data, mut back) = (seed as usize * 7, bytes(seed, len), vec![0; len + 2]);
            expected[offset..][..len].copy_from_slice(&data);
            let (to, from) = (key.at(offset), key.at(offset - 1));
            match (rank.me, seed % 4) {
                (1, _) => continue,
                (_, 0) => worker.put(peer, to, &data).and_then(|()| worker.get(peer, from, &mut back)).unwrap(),
                (_, 1) => {
                    let pieces = [&data[..len / 3], &data[len / 3..]].map(IoSlice::new);
                    worker.scope(|scope| scope.put(peer, to, Source::gather(&pieces)).map(drop)).unwrap();
                    worker.scope(|scope| scope.get(peer, from, &mut back).map(drop)).unwrap();
                }
                (_, 2) => {
                    worker.put_owned(peer, to, data, 0);
                    assert_eq!(worker.wait_any(None).unwrap().result().unwrap().len, len);
                    worker.get_owned(peer, from, back, 0);
                    back = worker.wait_any(None).unwrap().into_vec().unwrap();
                }
                // SAFETY: each flush finishes the operation before its buffer is touched.
                _ => unsafe {
                    let put = worker.post_put(peer, to, &data, 0).unwrap();
                    worker.flush().unwrap();
                    let get = worker.post_get(peer, from, &mut back, 0).unwrap();
                    worker.flush().unwrap();
                    let pending = [put, get].iter().filter(|posted| matches!(posted, Posted::Pending(_))).count();
                    assert_eq!(
                        std::iter::from_fn(|| worker.next_completion()).filter(|done| done.result().is_ok()).count(),
                        pending
                    );
                },
            }
            assert!(back == expected[offset - 1..][..len + 2], "{len} bytes are wrong");
        }
        rank.meet(rank.peer);
        assert!(rank.me == 0 || memory.into_vec() == expected);
        let endpoint = rank.worker.endpoint(peer).unwrap();
        let shares_memory = endpoint.report().lanes.first().is_some_and(|lane| lane.transport == "shm");
        assert!(rank.me == 1 || !allocated || (endpoint.counters().mapped_accesses > 0) == shares_memory);
    }
}

fn a_notification_follows_its_bytes(rank: &mut Rank) {
    for (allocated, len) in [(true, 8), (true, LARGE), (false, 0), (false, LARGE)] {
        let (notified, notifications) = mpsc::channel();
        let (memory, key, _) = share(rank, 1, &vec![0; len], Access::WRITE, allocated);
        rank.worker.set_handler(HandlerId(3), move |message| {
            let mut seen = vec![0; len];
            memory.read(0, &mut seen).unwrap();
            notified.send((message.header().to_vec(), seen == bytes(1, len))).unwrap();
        });
        rank.meet(rank.peer);
        if rank.me == 0 {
            rank.worker.put(rank.peer, key.at(0).notify(HandlerId(3), 77), &bytes(1, len)).unwrap();
        }
        rank.meet(rank.peer);
        let expected = (rank.me == 1).then(|| (77u64.to_le_bytes().to_vec(), true));
        assert_eq!(notifications.try_iter().collect::<Vec<_>>(), Vec::from_iter(expected));
    }
}

fn each_atomic_operation_gives_the_old_value(rank: &mut Rank) {
    macro_rules! sequence {
        ($word:ty, $place:expr) => {{
            let high: $word = 1 << (<$word>::BITS - 1);
            let steps: [(Atomic<$word>, $word); 19] = [
                (Atomic::max(high | 2), 0),
                (Atomic::signed_min(5), high | 2),
                (Atomic::signed_max(5), high | 2),
                (Atomic::min(high), 5),
                (Atomic::min(4), 5),
                (Atomic::signed_min(high), 4),
                (Atomic::logical_and(2), high),
                (Atomic::logical_xor(2), 1),
                (Atomic::logical_or(high), 0),
                (Atomic::logical_and(0), 1),
                (Atomic::logical_or(0), 0),
                (Atomic::swap(<$word>::MAX), 0),
                (Atomic::add(13), <$word>::MAX),
                (Atomic::or(high | 5), 12),
                (Atomic::and(high | 6), high | 13),
                (Atomic::xor(7), high | 4),
                (Atomic::compare_swap(3, 9), high | 3),
                (Atomic::compare_swap(high | 3, 9), high | 3),
                (Atomic::add(0), 9),
            ];
            steps.into_iter().for_each(|(atomic, old)| {
                assert_eq!(rank.worker.fetch_atomic(rank.peer, $place, atomic).unwrap(), old)
            });
        }};
    }
    for allocated in [true, false] {
        let (memory, key, _) = share(rank, 1, &[0; 24], Access::ATOMIC, allocated);
        if rank.me == 0 {
            sequence!(u32, key.at(4));
            sequence!(u64, key.at(8));
            let request = rank.worker.post_atomic(rank.peer, key.at(8), Atomic::add(1u64), 0);
            assert_eq!(rank.worker.wait(request).unwrap().result().unwrap().user_data, Some(9));
        }
        rank.meet(rank.peer);
        let words = [0, 4, 16].map(|offset| memory.atomic_u32(offset).unwrap().load(Ordering::SeqCst));
        assert!(rank.me == 0 || (words, memory.atomic_u64(8).unwrap().load(Ordering::SeqCst)) == ([0, 9, 0], 10));
    }
}

/// The long get must see none of the put behind the fence, and the flag, which may be mapped, not pass the data.
fn a_fence_orders_and_a_flush_finishes(rank: &mut Rank) {
    let (data, data_key, _) = share(rank, 1, &bytes(1, LARGE), Access::ALL, false);
    let (flag, flag_key, _) = share(rank, 1, &[0; 16], Access::ALL, true);
    if rank.me == 1 {
        while flag.atomic_u64(0).unwrap().load(Ordering::SeqCst) == 0 {
            rank.worker.progress();
        }
        assert!(data.into_vec() == bytes(2, LARGE));
        rank.progress_until("flushed");
        return assert_eq!(flag.atomic_u64(8).unwrap().load(Ordering::SeqCst), 1000);
    }
    let get = rank.worker.get_owned(rank.peer, data_key.at(0), vec![0; LARGE], 0);
    rank.worker.endpoint(rank.peer).unwrap().fence();
    rank.worker.put_owned(rank.peer, data_key.at(0), bytes(2, LARGE), 0);
    rank.worker.fence();
    rank.worker.atomic(rank.peer, flag_key.at(0), Atomic::swap(1u64)).unwrap();
    (0..1000).for_each(|_| rank.worker.atomic(rank.peer, flag_key.at(8), Atomic::add(1u64)).unwrap());
    rank.worker.endpoint(rank.peer).unwrap().flush().unwrap();
    rank.signal("flushed");
    assert!(rank.worker.wait(get).unwrap().into_vec().unwrap() == bytes(1, LARGE));
}

/// The second key claims more than was granted, under a right checksum, so only the target can refuse.
fn a_refused_access_is_named_and_changes_nothing(rank: &mut Rank) {
    for (allocated, access) in
        [true, false].into_iter().flat_map(|allocated| [(allocated, Access::ALL), (allocated, Access::READ)])
    {
        let (memory, key, packed) = share(rank, 1, &bytes(1, 100_000), access, allocated);
        let (context, mut forged) = (rank.worker.context().clone(), packed[..packed.len() - 4].to_vec());
        (forged[1], forged[2], forged[15]) = (7, 4, 1);
        forged.extend(weftline_core::checksum(&forged));
        let (peer, worker, forged) = (rank.peer, &mut rank.worker, context.unpack_key(&forged).unwrap());
        for (key, odd) in [(&key, 4), (&forged, 12)].into_iter().filter(|_| rank.me == 0) {
            let beyond =
                [worker.put(peer, key.at(1), &vec![0; 100_000]), worker.get(peer, key.at(usize::MAX), &mut [0; 2])];
            assert_eq!(beyond.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::OutOfBounds; 2]);
            let refused = worker.fetch_atomic(peer, key.at(odd), Atomic::add(1u64)).unwrap_err().kind();
            assert_eq!(refused, if access == Access::ALL { ErrorKind::Misaligned } else { ErrorKind::NotPermitted });
            assert!(
                access == Access::ALL
                    || worker.put(peer, key.at(0), &[0]).unwrap_err().kind() == ErrorKind::NotPermitted
            );
        }
        for at in 0..packed.len() {
            let flipped: Vec<u8> =
                packed.iter().enumerate().map(|(place, byte)| byte ^ u8::from(place == at)).collect();
            assert_eq!(
                [&flipped, &packed[..at]].map(|key| context.unpack_key(key).unwrap_err().kind()),
                [ErrorKind::Key; 2]
            );
        }
        rank.meet(rank.peer);
        assert!(memory.into_vec() == bytes(1, 100_000));
    }
}

fn a_revoked_key_fails_and_changes_nothing(rank: &mut Rank) {
    rank.worker.set_handler(HandlerId(1), |_| panic!("a put that failed has notified"));
    for allocated in [true, false] {
        let (memory, key, packed) = share(rank, 1, &[1; 64], Access::ALL, allocated);
        if rank.me == 0 {
            rank.worker.put(rank.peer, key.at(0), &[2; 64]).unwrap();
        }
        rank.meet(rank.peer);
        memory.revoke();
        rank.meet(rank.peer);
        for key in [key, rank.worker.context().unpack_key(&packed).unwrap()].iter().filter(|_| rank.me == 0) {
            let (peer, worker) = (rank.peer, &mut rank.worker);
            let outcomes = [
                worker.put(peer, key.at(0).notify(HandlerId(1), 0), &[3; 64]),
                worker.get(peer, key.at(0), &mut [0; 64]),
                worker.atomic(peer, key.at(0), Atomic::add(1u32)).and_then(|()| worker.flush()),
            ];
            assert_eq!(outcomes.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Revoked; 3]);
            worker.flush().unwrap();
        }
        rank.meet(rank.peer);
        assert_eq!(memory.into_vec(), [1 + rank.me as u8; 64]);
    }
    assert!(
        std::iter::from_fn(|| rank.worker.next_event())
            .all(|event| !matches!(event, weftline::PeerEvent::HandlerPanicked(..)))
    );
}

/// The ranks register alike, so a device may well give both the same key.
fn a_key_fails_with_any_peer_but_its_owner(rank: &mut Rank) {
    for allocated in [true, false] {
        let (memory, _, _) = share(rank, 1, &[1; 64], Access::ALL, allocated);
        let (peer, worker) = (rank.peer, &mut rank.worker);
        let own_key = worker.context().unpack_key(&memory.pack_key()).unwrap();
        let outcomes = [
            worker.put(peer, own_key.at(0), &[2; 64]),
            worker.get(peer, own_key.at(0), &mut [0; 64]),
            worker.fetch_atomic(peer, own_key.at(0), Atomic::add(1u64)).map(drop),
        ];
        assert_eq!(outcomes.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Revoked; 3]);
        rank.meet(rank.peer);
        assert_eq!(memory.into_vec(), [1; 64]);
    }
}

/// A device that refuses one access drops those behind it too, and they must be made again.
fn a_refusal_harms_no_other_operation(rank: &mut Rank) {
    let [(good, good_key, _), (bad, bad_key, _)] = [(); 2].map(|()| share(rank, 1, &[0; 6400], Access::ALL, false));
    bad.revoke();
    rank.meet(rank.peer);
    for number in (0..64).filter(|_| rank.me == 0) {
        let key = if number % 20 == 7 { &bad_key } else { &good_key };
        rank.worker.put_owned(rank.peer, key.at(100 * number as usize), bytes(number, 100), number);
    }
    for _ in (0..64).filter(|_| rank.me == 0) {
        let completion = rank.worker.wait_any(None).unwrap();
        let refusal = completion.result().err().map(|error| error.kind());
        assert_eq!(refusal, (completion.context() % 20 == 7).then_some(ErrorKind::Revoked));
    }
    rank.meet(rank.peer);
    let expected = (0..64).flat_map(|number| if number % 20 == 7 { vec![0; 100] } else { bytes(number, 100) });
    assert!(rank.me == 0 || (good.into_vec().into_iter().eq(expected) && bad.into_vec() == [0; 6400]));
}

fn a_number_leads_to_the_memory_that_has_it_now(rank: &mut Rank) {
    let (context, key, mut earlier) = (rank.worker.context().clone(), RemoteKey::numbered(0), None);
    let mut rooms = [[0u64; 2]; 2];
    for (round, room) in (1..).zip(&mut rooms) {
        // SAFETY: each room outlives its registration, and is not used meanwhile.
        let mut register =
            || unsafe { context.register_numbered(room.as_mut_ptr().cast::<u8>().add(4), 12, Access::ALL, 0) };
        let memory = register().unwrap();
        assert_eq!(register().unwrap_err().kind(), ErrorKind::Argument);
        drop(earlier.take());
        rank.meet(rank.peer);
        assert_eq!(rank.worker.fetch_atomic(rank.peer, key.at(4), Atomic::<u64>::add(round)).unwrap(), 0);
        assert_eq!(rank.worker.put(rank.peer, key.at(5), &[0; 8]).unwrap_err().kind(), ErrorKind::OutOfBounds);
        rank.meet(rank.peer);
        memory.revoke();
        earlier = Some(memory);
    }
    assert_eq!(rooms, [[0, 1], [0, 2]]);
}

fn a_killed_target_ends_one_sided_operations(rank: &mut Rank) {
    let (_memory, key, _) = share(rank, 1, &[0; 64], Access::ALL, false);
    rank.settle(rank.peer);
    if rank.me == 1 {
        rank.signal("computing");
        rank.compute_until("posted");
        rank.die();
    }
    rank.progress_until("computing");
    let request = rank.worker.get_owned(rank.peer, key.at(0), vec![0; 64], 0);
    rank.worker.atomic(rank.peer, key.at(0), Atomic::add(1u64)).unwrap();
    rank.signal("posted");
    assert_eq!(rank.worker.flush().unwrap_err().kind(), ErrorKind::PeerFailed);
    // A device answers a get while its target computes.
    let served = rank.worker.endpoint(rank.peer).unwrap().counters().emulated_accesses == 2;
    let completion = rank.worker.wait(request).unwrap();
    match completion.result() {
        Ok(_) => assert!(!served && completion.into_vec().unwrap() == [0; 64]),
        Err(error) => assert_eq!(error.kind(), ErrorKind::PeerFailed),
    }
}

/// The owner takes part, through its own key.
fn concurrent_fetch_adds_return_each_value_once(rank: &mut Rank) {
    let each = rank.rounds(3000);
    let (_memory, key, _) = share(rank, 0, &[0; 8], Access::ATOMIC, true);
    let mut add = |number: usize| {
        // Loads and stores would be over before a round trip, so those who have them make progress in between.
        (0..if key.local_pointer().is_some() { 200 } else { number % 2 }).for_each(|_| _ = rank.worker.progress());
        rank.worker.fetch_atomic(rank.peers[0], key.at(0), Atomic::add(1u64)).unwrap()
    };
    let mut values: Vec<u8> = (0..each).flat_map(|number| add(number).to_le_bytes()).collect();
    if rank.me > 0 {
        return rank.worker.send(rank.peers[0], Tag(1), &values).unwrap();
    }
    values.resize(8 * each * rank.peers.len(), 0);
    values.chunks_mut(8 * each).skip(1).for_each(|room| _ = rank.worker.recv(Tag(1), room).unwrap());
    let mut values: Vec<u64> = values.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    values.sort_unstable();
    assert!(values.into_iter().eq(0..(each * rank.peers.len()) as u64));
}
