//! Flow control in packets.

use std::time::Duration;

use weftline::Tag;
use weftline_connectx::{Device, Fabric};

use crate::common::End;
use crate::{callers, counters, direct, is_on, progress_for, until};

/// Senders with reliable connections, and last their receiver.
fn fan(senders: usize) -> Vec<End> {
    let roomy = |port| direct(port).set("WEFTLINE_VERBS_CONNECTIONS", "256").set("WEFTLINE_VERBS_PROMOTION", "always");
    let mut worker = roomy("mlx5_1").build().unwrap().worker().unwrap();
    let mut ends = callers(senders, roomy("mlx5_0"), &worker);
    let peer = worker.add_peer(ends[0].worker.address());
    ends.push(End { worker, peer });
    until(&mut ends, |ends| ends.iter_mut().all(|end| !end.paths().is_empty()));
    ends
}

/// Each sender posts all its messages before the receiver's first poll, and has a turn before each further one.
fn fan_in(ends: &mut [End], each: u32, len: usize) {
    let senders = ends.len() - 1;
    for (tag, End { worker, peer }) in (0..).zip(&mut ends[..senders]) {
        for number in 0..each {
            worker.send_owned(*peer, Tag(tag), number.to_le_bytes().repeat(len / 4), 0);
        }
    }
    let mut room = vec![0; len];
    for (number, tag) in (0..each).flat_map(|number| (0..senders as u64).map(move |tag| (number, Tag(tag)))) {
        until(ends, |ends| ends[senders].worker.probe(tag).unwrap().is_some());
        ends[senders].worker.recv(tag, &mut room).unwrap();
        assert!(room == number.to_le_bytes().repeat(len / 4));
    }
}

#[test]
fn sixty_four_senders_never_find_their_receiver_without_a_buffer() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let mut ends = fan(64);
    fan_in(&mut ends, 200, 8);
    fan_in(&mut ends, 8, 8000);
    assert_eq!(counters().receiver_not_ready, 0);
}

/// The limit allows 252 buffers.
#[test]
fn the_windows_of_quiet_senders_are_recalled_when_buffers_are_short() {
    let limited = Device { locked_memory: 16 << 20, ..Device::default() };
    if !is_on(Fabric::builder().with_devices(&[limited; 2])) {
        return;
    }
    let mut ends = fan(6);
    fan_in(&mut ends, 300, 8);
    progress_for(&mut ends, Duration::from_secs(1));
    fan_in(&mut ends, 300, 8);
    assert_eq!(counters().receiver_not_ready, 0);
}
