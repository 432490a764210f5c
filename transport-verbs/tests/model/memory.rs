//! What is registered, how often, and how.

use std::time::Duration;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use weftline::{Access, Tag};
use weftline_connectx::Fabric;
use weftline_testkit::bytes;

use crate::common::{self, End, check_carry, ends, fact};
use crate::{across, connect, counters, direct, is_on, run};

#[test]
fn on_demand_paging_is_used_only_where_it_is_asked_for() {
    let Some(policy) = common::role() else {
        let paged = ["auto", "paging"].map(|policy| run(Fabric::builder(), policy));
        // With `paging`, that is the receive buffer. No key that a peer gets is ever a paged one.
        return assert_eq!(
            paged.map(|seen| (seen.paged_registrations, seen.first_touches.min(256))),
            [(0, 0), (1, 256)]
        );
    };
    let mut ends = ends(["mlx5_0", "mlx5_1"].map(|port| direct(port).set("WEFTLINE_VERBS_CACHE", &policy)));
    assert_eq!(fact(ends[0].worker.context(), "on-demand paging"), "yes");
    check_carry(&mut ends, 1 << 20);
}

/// The count of registrations shows whether a send's key outlives the send.
#[test]
fn a_sends_key_is_kept_only_within_memory_that_peers_may_read() {
    const LEN: usize = 200_000;
    if common::role().is_none() {
        return assert!(run(Fabric::builder(), "").doorbells > 0);
    }
    let regions = || counters().live.regions;
    let mut ends = across();
    check_carry(&mut ends, LEN);
    for (access, kept) in [(Access::WRITE, 0), (Access::READ, 1)] {
        let mut message = bytes(1, LEN);
        // SAFETY: the message outlives the registration, and no peer gets the key.
        let _memory = unsafe { ends[0].worker.context().register_raw(message.as_mut_ptr(), LEN, access) }.unwrap();
        let before = regions();
        assert!(common::carry(&mut ends, &message).unwrap() == message);
        assert_eq!(regions() - before, kept, "{access:?}");
    }
}

/// One thread does it all, since a lookup may miss while another thread unmaps.
fn send([from, to]: &mut [End; 2], message: &[u8], room: &mut [u8]) {
    let transfer = from.worker.scope(|sender| {
        to.worker.scope(|receiver| {
            let (send, receive) = (sender.send(from.peer, Tag(1), message)?, receiver.recv(Tag(1), &mut *room)?);
            while !(sender.is_finished(&send, Duration::ZERO) & receiver.is_finished(&receive, Duration::ZERO)) {
                sender.progress();
                receiver.progress();
            }
            Ok::<_, weftline::Error>(())
        })
    });
    assert!(transfer.is_ok() && room == message);
}

#[test]
fn library_memory_that_no_peer_can_reach_is_registered_once_as_a_buffer() {
    if !is_on(Fabric::builder().pinning(true)) {
        return;
    }
    let mut ends = across();
    check_carry(&mut ends, 8);
    let idle = counters().live.regions;
    let [mut source, mut target] =
        [0, 1].map(|end| ends[end].worker.context().allocate(1 << 20, Access::NONE).unwrap());
    // The first is sent from the source's registration. The second is registered anew, and read into the target's.
    for (len, each_time) in [(20_000, 0), (1 << 20, 1)] {
        let seen = [0, 1].map(|turn| {
            let (message, room) = (&mut source.bytes_mut().unwrap()[..len], &mut target.bytes_mut().unwrap()[..len]);
            message.copy_from_slice(&bytes(turn, len));
            send(&mut ends, message, room);
            counters().registrations
        });
        assert_eq!(seen[1] - seen[0], each_time);
    }
    assert_eq!(counters().live.regions - idle, 2);
    drop((source, target));
    assert_eq!(counters().live.regions, idle);
}

/// As under UCP and libfabric. An access through stale pages would count as a violation.
#[test]
fn with_a_thread_allowed_a_buffer_is_registered_once_until_it_is_mapped_again() {
    if !is_on(Fabric::builder().pinning(true)) {
        return;
    }
    let mut ends = ends(["mlx5_0", "mlx5_1"].map(|port| direct(port).allow_cache_thread()));
    connect(&mut ends, 1);
    for (len, reads) in [(12 << 10, 0), (40 << 10, 2), (1 << 20, 2)] {
        let mut starts = [std::ptr::null_mut(); 2];
        for round in 0..3 {
            let flags = if round == 0 { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
            // SAFETY: each mapping is a fresh one, or replaces one whose slice ended with its round.
            let [message, room] = starts.each_mut().map(|start| unsafe {
                *start = mmap_anonymous(*start, len, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
                std::slice::from_raw_parts_mut(start.cast::<u8>(), len)
            });
            let seen = [0, 1, 2, 3, 4].map(|turn| {
                message.copy_from_slice(&bytes(5 * round + turn, len));
                send(&mut ends, message, room);
                counters()
            });
            assert_eq!((seen[4].registrations - seen[2].registrations, seen[4].reads - seen[2].reads), (0, reads));
        }
    }
}

/// Whoever has a shared file can discard its pages, and no unmapping is reported for that.
#[test]
fn a_buffer_in_a_shared_file_is_cached_only_while_it_is_registered() {
    const LEN: usize = 1 << 20;
    if !is_on(Fabric::builder().pinning(true)) {
        return;
    }
    let mut ends = ends(["mlx5_0", "mlx5_1"].map(|port| direct(port).allow_cache_thread()));
    let (file, mut room) = (memfd_create("buffer", MemfdFlags::CLOEXEC).unwrap(), vec![1; LEN]);
    ftruncate(&file, LEN as u64).unwrap();
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: it is a fresh mapping, which is never unmapped.
    let start = unsafe { mmap(std::ptr::null_mut(), LEN, rights, MapFlags::SHARED, &file, 0) }.unwrap().cast::<u8>();
    let mut send_anew = |ends: &mut [End; 2], seed| {
        // SAFETY: nothing changes the file while this slice lives.
        let message = unsafe { std::slice::from_raw_parts_mut(start, LEN) };
        message.copy_from_slice(&bytes(seed, LEN));
        send(ends, message, &mut room);
        counters().registrations
    };
    for seed in 0..3 {
        send_anew(&mut ends, seed);
        fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, LEN as u64).unwrap();
    }
    // SAFETY: the mapping outlives the registration, and no peer gets the key.
    let _memory = unsafe { ends[0].worker.context().register_raw(start, LEN, Access::READ) }.unwrap();
    assert_eq!(send_anew(&mut ends, 3), send_anew(&mut ends, 4));
}

/// The control for the two tests above.
#[test]
fn the_model_notices_a_cached_registration_of_memory_that_was_mapped_again() {
    const LEN: usize = 1 << 20;
    if common::role().is_none() {
        let fabric = Fabric::builder().pinning(true).build().unwrap();
        assert!(common::again("").envs(fabric.env()).output().unwrap().status.success());
        return assert_eq!(fabric.counters().unwrap().stale_accesses, 1);
    }
    // SAFETY: the promise is broken on purpose, and the model merely counts that.
    let sender = unsafe { direct("mlx5_0").allow_invalidate_cache() }.set("WEFTLINE_VERBS_CACHE", "invalidate");
    let (mut ends, mut start) = (ends([sender, direct("mlx5_1")]), std::ptr::null_mut());
    for (seed, flags) in [(1, MapFlags::PRIVATE), (2, MapFlags::PRIVATE | MapFlags::FIXED)] {
        // SAFETY: the mapping is a fresh one, or replaces one whose slice ended with its round.
        let message = unsafe {
            start = mmap_anonymous(start, LEN, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
            std::slice::from_raw_parts_mut(start.cast::<u8>(), LEN)
        };
        message.copy_from_slice(&bytes(seed, LEN));
        send(&mut ends, message, &mut vec![0; LEN]);
    }
}

#[test]
fn a_message_that_is_registered_for_one_transfer_gets_as_many_rails_as_pay() {
    if !is_on(Fabric::builder().devices(8)) {
        return;
    }
    let mut ends = ends(["all"; 2].map(direct));
    connect(&mut ends, 8);
    for (len, rails) in [(200_000, 1), (1 << 20, 2), (4 << 20, 8)] {
        let before = counters();
        check_carry(&mut ends, len);
        let readers = (0..8).filter(|&device| counters().bytes[device] - before.bytes[device] > 10_000).count();
        assert!(readers == rails && (rails > 2 || counters().registrations - before.registrations == 2 * rails as u64));
    }
}

/// One rail's pieces have 1 MiB. The sender makes no call after its send.
#[test]
fn a_long_message_is_registered_piece_by_piece_behind_its_rts() {
    const LEN: usize = (5 << 20) + 1;
    if !is_on(Fabric::builder().pinning(true)) {
        return;
    }
    let mut ends = across();
    check_carry(&mut ends, 1 << 20);
    for (room, is_receive_first) in [(LEN, true), (LEN, false), (3 << 19, true)] {
        let ([from, to], idle) = (&mut ends, counters().live.regions);
        let early = is_receive_first.then(|| to.worker.recv_owned(Tag(1), vec![0; room], 0));
        let send = from.worker.send_owned(from.peer, Tag(1), bytes(7, LEN), 0);
        assert_eq!(counters().live.regions - idle, 5);
        let receive = early.unwrap_or_else(|| {
            to.worker.progress();
            to.worker.recv_owned(Tag(1), vec![0; room], 0)
        });
        let received = to.worker.wait_timeout(receive, Duration::from_secs(60)).unwrap().unwrap();
        assert_eq!(received.result().is_ok(), room == LEN);
        assert!(received.into_vec().unwrap() == bytes(7, LEN)[..room]);
        from.worker.wait(send).unwrap().result().unwrap();
        assert_eq!(counters().live.regions, idle);
    }
}

/// The limit lets the first pieces be pinned, and not all.
#[test]
fn a_long_message_whose_later_pieces_cannot_be_pinned_arrives_in_chunks() {
    let limited = weftline_connectx::Device { locked_memory: 8 << 20, ..Default::default() };
    if is_on(Fabric::builder().with_devices(&[limited; 2])) {
        let mut ends = across();
        check_carry(&mut ends, 1 << 20);
        let before = counters().reads;
        check_carry(&mut ends, 12 << 20);
        assert!((1..12).contains(&(counters().reads - before)));
    }
}

#[test]
fn ordering_is_relaxed_only_on_request_and_never_where_peers_write() {
    let Some(setting) = common::role() else {
        let [strict, relaxed] = ["no", "yes"].map(|setting| run(Fabric::builder(), setting));
        assert!(strict.relaxed_registrations == 0 && relaxed.relaxed_registrations > 0);
        return assert_eq!(relaxed.relaxed_writable_registrations, 0);
    };
    let mut ends = ends(["mlx5_0", "mlx5_1"].map(|port| direct(port).set("WEFTLINE_VERBS_RELAXED_ORDERING", &setting)));
    let _memory = ends[1].worker.context().allocate(1 << 20, Access::ALL).unwrap();
    check_carry(&mut ends, 1 << 20);
    assert_eq!(fact(ends[0].worker.context(), "relaxed ordering"), setting);
}
