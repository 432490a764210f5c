//! System calls that a container may deny.

use weftline::Tag;

use super::{LARGE, scenarios};
use crate::rank::{Rank, bytes};
use crate::{deny, forbid};

scenarios! {
    2: large_messages_arrive_when_cross_process_copies_are_denied in processes,
    2: large_messages_arrive_when_cross_process_copies_stop_working in processes,
    2: a_sleeper_is_woken_after_each_burst_without_membarrier in processes,
}

fn trade_large_messages(rank: &mut Rank) {
    for (seed, sender) in (0..6).zip([0, 1].into_iter().cycle()) {
        if rank.me == sender {
            rank.worker.send(rank.peer, Tag(1), &bytes(seed, LARGE)).unwrap();
        } else {
            rank.expect(Tag(1), seed, LARGE);
        }
    }
}

fn large_messages_arrive_when_cross_process_copies_are_denied(rank: &mut Rank) {
    deny(libc::SYS_process_vm_readv, None);
    deny(libc::SYS_process_vm_writev, None);
    trade_large_messages(rank);
}

fn large_messages_arrive_when_cross_process_copies_stop_working(rank: &mut Rank) {
    trade_large_messages(rank);
    deny([libc::SYS_process_vm_writev, libc::SYS_process_vm_readv][rank.me], None);
    trade_large_messages(rank);
}

fn a_sleeper_is_woken_after_each_burst_without_membarrier(rank: &mut Rank) {
    // It would interrupt every rank of the node.
    forbid(libc::SYS_membarrier, Some(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED));
    for _ in 0..5 {
        (0..100).for_each(|_| rank.meet(rank.peer));
        std::thread::sleep(std::time::Duration::from_millis(10) * rank.me as u32);
    }
    rank.meet(rank.peer);
}
