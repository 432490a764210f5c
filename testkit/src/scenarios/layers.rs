//! What a layer such as UCP's needs: calls that do not block, short cuts, byte streams, and targets that compute.

use std::io::{Read, Write};

use weftline::{Access, ErrorKind, Pattern, Posted, RemoteKey, SendOptions, StreamId, Tag};

use super::one_sided::share;
use super::{KINDS, LARGE, SIZES, scenarios};
use crate::rank::{Rank, bytes};

scenarios! {
    2: a_posted_fence_orders_and_a_posted_flush_finishes,
    2: a_posted_flush_reports_an_injected_put_that_failed,
    2: memory_at_a_fixed_address_is_there,
    2: a_target_that_computes_is_reached_wherever_its_worker_is_not_needed,
    2: short_cuts_keep_the_order_of_messages,
    2: streams_keep_their_bytes_apart_and_end_with_their_writer,
}

fn flush(rank: &mut Rank) -> weftline::Result<()> {
    match rank.worker.post_flush(7)? {
        Posted::Done(()) => Ok(()),
        Posted::Pending(flush) => rank.worker.wait(flush)?.result().map(drop),
    }
}

fn a_posted_fence_orders_and_a_posted_flush_finishes(rank: &mut Rank) {
    let (memory, key, _) = share(rank, 1, &vec![0; LARGE], Access::ALL, false);
    if rank.me == 0 {
        // Each put is shorter than the last, and so would finish before it.
        for (seed, len) in KINDS.into_iter().enumerate().rev() {
            rank.worker.inject_put(rank.peer, key.at(0), &bytes(seed as u64, len)).unwrap();
            rank.worker.post_fence();
        }
        flush(rank).unwrap();
        rank.signal("flushed");
    } else {
        rank.progress_until("flushed");
        let mut expected = bytes(2, LARGE);
        expected[..KINDS[1]].copy_from_slice(&bytes(1, KINDS[1]));
        expected[..KINDS[0]].copy_from_slice(&bytes(0, KINDS[0]));
        assert!(memory.into_vec() == expected);
    }
    rank.meet(rank.peer);
}

fn a_posted_flush_reports_an_injected_put_that_failed(rank: &mut Rank) {
    let (memory, key, _) = share(rank, 1, &[0; 8], Access::ALL, false);
    memory.revoke();
    rank.meet(rank.peer);
    if rank.me == 0 {
        let injected = rank.worker.inject_put(rank.peer, key.at(0), &[1]);
        assert_eq!(injected.and_then(|()| flush(rank)).unwrap_err().kind(), ErrorKind::Revoked);
        flush(rank).unwrap();
    }
    rank.meet(rank.peer);
}

fn memory_at_a_fixed_address_is_there(rank: &mut Rank) {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    const LEN: usize = 1 << 17;
    // SAFETY: the pages are a new reservation, which nothing but the memory uses.
    let (start, memory) = unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), LEN, ProtFlags::empty(), MapFlags::PRIVATE).unwrap().cast();
        (start, rank.worker.context().allocate_at(start, LEN, Access::ALL).unwrap())
    };
    rank.worker.send(rank.peer, Tag(0), &memory.pack_key()).unwrap();
    let mut packed = [0; 1024];
    let len = rank.worker.recv(rank.pattern(0), &mut packed).unwrap().len;
    let key = rank.worker.context().unpack_key(&packed[..len]).unwrap();
    rank.worker.put(rank.peer, key.at(LEN - 1), &[9]).unwrap();
    rank.meet(rank.peer);
    // SAFETY: the memory is still mapped, and the peer's put is over.
    assert_eq!((memory.as_ptr(), unsafe { start.add(LEN - 1).read_volatile() }), (start, 9));
}

fn a_target_that_computes_is_reached_wherever_its_worker_is_not_needed(rank: &mut Rank) {
    let (registered, key, _) = share(rank, 1, &vec![0; KINDS[1]], Access::ALL, false);
    let mut room = vec![0u8; KINDS[1]];
    // SAFETY: the room outlives its registration, and is not used meanwhile.
    let numbered = unsafe { rank.worker.context().register_numbered(room.as_mut_ptr(), room.len(), Access::ALL, 5) };
    let (numbered, keys) = (numbered.unwrap(), [key, RemoteKey::numbered(5)]);
    numbered.pin();
    rank.meet(rank.peer);
    if rank.me == 0 {
        rank.worker.put(rank.peer, keys[1].at(0), &[1]).unwrap();
    }
    rank.settle(rank.peer);
    let lane = rank.worker.endpoint(rank.peer).unwrap().report().lanes.remove(0);
    let is_direct = ["verbs", "mlx5"].contains(&lane.transport) && !lane.path.ends_with("datagrams");
    let needs_no_worker = is_direct || lane.path.contains("direct copies for");
    if rank.me == 0 {
        rank.progress_until("computing");
        for key in &keys {
            let mut back = vec![0; KINDS[1]];
            rank.worker.put(rank.peer, key.at(0), &bytes(3, KINDS[1])).unwrap();
            rank.worker.get(rank.peer, key.at(0), &mut back).unwrap();
            assert!(back == bytes(3, KINDS[1]));
        }
        rank.signal("done");
    } else {
        rank.signal("computing");
        if needs_no_worker {
            rank.compute_until("done")
        } else {
            rank.progress_until("done")
        }
        numbered.revoke();
        assert!(registered.into_vec() == bytes(3, KINDS[1]) && room == bytes(3, KINDS[1]));
    }
    rank.meet(rank.peer);
}

/// The sender mixes every way of sending, and the receiver every way of receiving from any source.
fn short_cuts_keep_the_order_of_messages(rank: &mut Rank) {
    let (count, any) = (rank.rounds(20_000) as u64, Pattern::any_tag());
    let len_of = |number: u64| if number.is_multiple_of(97) { 5000 } else { number as usize % 50 };
    for number in (0..count).filter(|_| rank.me == 0) {
        let message = bytes(number, len_of(number));
        if !rank.worker.send_if_short(rank.peer, Tag(number), &message) {
            let options = SendOptions::tagged(Tag(number));
            rank.worker.send_owned(
                rank.peer,
                if number % 89 == 0 { options.synchronous() } else { options },
                message,
                0,
            );
        }
        if number % 7 == 0 {
            rank.worker.progress();
        }
    }
    let (mut next, mut room) = (0, vec![0; 5000]);
    let mut check = |tag: Tag, message: &[u8]| {
        assert!(tag.0 == next && message == bytes(next, len_of(next)), "message {next} is wrong");
        next += 1;
        next
    };
    let mut received = 0;
    while rank.me == 1 && received < count {
        let offered = rank.worker.offer_arrivals(false, (count - received).min(5) as usize, |tag, message| {
            tag.0 % 11 != 0 && (received = check(tag, message), true).1
        });
        if offered.is_some_and(|taken| taken > 0) {
            continue;
        }
        let mut status = rank.worker.recv_if_next(any, &mut room, false);
        if status.is_none() {
            // SAFETY: the room is not touched until the receive is over.
            if let Posted::Done(done) = unsafe { rank.worker.post_recv(any, &mut room, 0) }.unwrap() {
                status = Some(done.result().unwrap());
            }
        }
        if status.is_none() {
            rank.worker.take_arrivals(true, |done| status = done.status());
        }
        let status = status.unwrap_or_else(|| rank.worker.wait_any(None).unwrap().result().unwrap());
        received = check(status.tag, &room[..status.len]);
    }
    if rank.me == 0 {
        rank.progress_until("received");
    } else {
        rank.signal("received");
    }
}

fn streams_keep_their_bytes_apart_and_end_with_their_writer(rank: &mut Rank) {
    let (total, peer) = (SIZES.iter().sum(), rank.peer);
    if rank.me == 0 {
        let (mut written, streams) = (0, [bytes(0, total), bytes(1, total)]);
        for len in SIZES {
            for (id, all) in (0..).zip(&streams) {
                rank.worker.stream(peer, StreamId(id)).write_all(&all[written..][..len]).unwrap();
            }
            written += len;
        }
        rank.worker.send(peer, Tag(0), b"tagged").unwrap();
        rank.worker.endpoint(peer).unwrap().close().unwrap();
    } else {
        for id in [1, 0] {
            let mut read = Vec::new();
            rank.worker.stream(peer, StreamId(id)).read_to_end(&mut read).unwrap();
            assert!(read == bytes(id.into(), total), "stream {id} is wrong");
        }
        assert_eq!(rank.worker.recv(Pattern::any_tag(), &mut [0; 9]).unwrap().len, 6);
    }
}
