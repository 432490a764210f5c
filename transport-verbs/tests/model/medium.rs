//! Messages of several packets, which are sent from the caller's buffer before their receive is known.

use std::time::Duration;

use weftline::{ErrorKind, Posted, Tag};
use weftline_connectx::{Fabric, Incident, inject};
use weftline_testkit::bytes;

use crate::common::{End, ends};
use crate::{connect, counters, direct, is_on, until};

const LEN: usize = 20_000;

/// Two ends that cache registrations, as under MPI, on two rails.
fn cached_ends() -> [End; 2] {
    let mut ends = ends([(); 2].map(|()| direct("mlx5_0,mlx5_1").allow_cache_thread()));
    connect(&mut ends, 2);
    ends
}

/// Posts a send, whose buffer the caller leaves alone until it has finished.
fn post(end: &mut End, message: &[u8]) -> Option<weftline::Request> {
    // SAFETY: see above.
    match unsafe { end.worker.post_send(end.peer, Tag(1), message, 0) }.unwrap() {
        Posted::Pending(request) => Some(request),
        Posted::Done(()) => None,
    }
}

/// Sends a message with no receive posted, until its buffer's registration is cached, and then receives each.
fn warm_up(ends: &mut [End; 2], message: &[u8]) {
    for _ in 0..3 {
        let send = post(&mut ends[0], message).unwrap();
        until(ends, |ends| {
            ends[0].worker.wait_timeout(send, Duration::ZERO).unwrap().is_some_and(|sent| sent.result().is_ok())
        });
        assert!(receive(ends) == message);
    }
}

fn receive([sender, receiver]: &mut [End; 2]) -> Vec<u8> {
    sender.serve_during(|| receiver.worker.recv_vec(Tag(1)).unwrap().0)
}

#[test]
fn the_device_reads_a_reused_buffer_in_place_with_one_doorbell_and_no_rendezvous() {
    if !is_on(Fabric::builder().latency(Duration::from_millis(20))) {
        return;
    }
    let (mut ends, message) = (cached_ends(), bytes(1, LEN));
    let idle = counters();
    warm_up(&mut ends, &message);
    let before = counters();
    post(&mut ends[0], &message);
    assert_eq!(counters().doorbells - before.doorbells, 1);
    assert!(ends[1].worker.recv_vec::<u8>(Tag(1)).unwrap().0 == message);
    assert_eq!(
        (counters().reads, counters().registrations, before.live.regions),
        (idle.reads, before.registrations, idle.live.regions + 1)
    );
}

/// More are posted than the lane and the credit take at once.
#[test]
fn a_burst_arrives_while_its_sender_computes() {
    if !is_on(Fabric::builder()) {
        return;
    }
    let (mut ends, message) = (cached_ends(), bytes(1, LEN));
    warm_up(&mut ends, &message);
    for _ in 0..14 {
        post(&mut ends[0], &message);
    }
    for _ in 0..14 {
        let received = ends[1].worker.with_timeout(Duration::from_secs(60), |worker| worker.recv_vec::<u8>(Tag(1)));
        assert!(received.unwrap().0 == message);
    }
}

/// The device is slow to read the buffer, which is refilled as soon as its send has been withdrawn.
#[test]
fn a_withdrawn_send_never_delivers_its_buffers_later_bytes() {
    // The second latency is longer than a withdrawal waits, so that the lane is given up.
    let Some(_) = crate::common::role() else {
        for milliseconds in [5, 150] {
            crate::run(Fabric::builder().latency(Duration::from_millis(milliseconds)), "");
        }
        return;
    };
    let (mut ends, mut message) = (cached_ends(), bytes(1, LEN));
    warm_up(&mut ends, &message);
    let send = post(&mut ends[0], &message).unwrap();
    assert!(ends[0].worker.withdraw(send));
    message.fill(0);
    assert_eq!(ends[0].worker.wait(send).unwrap().result().unwrap_err().kind(), ErrorKind::Cancelled);
    assert!(receive(&mut ends) == bytes(1, LEN));
}

#[test]
fn one_whose_adapter_dies_under_it_comes_again_from_its_buffer() {
    if !is_on(Fabric::builder().latency(Duration::from_millis(5))) {
        return;
    }
    let (mut ends, message) = (cached_ends(), bytes(1, LEN));
    warm_up(&mut ends, &message);
    let device = u8::from(crate::primary(&mut ends[0]).starts_with("mlx5_1"));
    let send = post(&mut ends[0], &message).unwrap();
    inject(device, Incident::Fatal);
    assert!(receive(&mut ends) == message);
    let [sender, receiver] = &mut ends;
    assert!(receiver.serve_during(|| sender.worker.wait(send)).unwrap().result().is_ok());
}
