//! Active messages.

use std::sync::mpsc;
use std::time::Duration;

use weftline::{ErrorKind, HandlerId, PeerEvent, SendOptions, Tag};

use super::{LARGE, SIZES, scenarios};
use crate::rank::{Rank, bytes};

scenarios! {
    2: handlers_run_in_order_and_say_where_payloads_land,
    2: a_handler_replies,
    2: a_kept_payload_is_fetched_or_rejected_later,
    2: what_handlers_keep_uses_credit,
    2: unknown_and_panicking_handlers_are_reported_and_harm_nothing,
}

const ID: HandlerId = HandlerId(300);

fn header(seed: u64) -> Vec<u8> {
    bytes(!seed, [0, 9, SendOptions::MAX_HEADER][seed as usize % 3])
}

fn handlers_run_in_order_and_say_where_payloads_land(rank: &mut Rank) {
    let sizes = || (0..).zip(SIZES.into_iter().flat_map(|len| [len; 3]));
    if rank.me == 0 {
        for (seed, len) in sizes() {
            let header = header(seed);
            let options = SendOptions::active(ID, &header).user_data(seed);
            rank.worker.send_owned(
                rank.peer,
                if seed % 5 == 0 { options.synchronous() } else { options },
                bytes(seed, len),
                0,
            );
        }
        sizes().for_each(|_| _ = rank.worker.wait_any(None).unwrap().result().unwrap());
        assert_eq!(rank.worker.recv(rank.pattern(1), &mut []).unwrap_err().kind(), ErrorKind::Closed);
        // A wrong argument is named whatever has become of the peer.
        return assert_eq!(
            rank.worker.send(rank.peer, SendOptions::active(ID, &[0; 257]), &[]).unwrap_err().kind(),
            ErrorKind::Argument
        );
    }
    let (seen, calls) = mpsc::channel();
    rank.worker.set_handler(ID, move |message| {
        let (seed, len) = (message.user_data().unwrap(), message.payload_len());
        let right =
            message.header() == header(seed) && message.payload().is_none_or(|payload| payload == bytes(seed, len));
        seen.send((seed, len, right)).unwrap();
        message.receive_into(Vec::with_capacity(len), seed);
    });
    for _ in sizes() {
        let completion = rank.worker.wait_any(None).unwrap();
        let (status, seed) = (completion.result().unwrap(), completion.context());
        assert!(status.tag == Tag(300) && completion.into_vec().unwrap() == bytes(seed, status.len));
    }
    assert!(calls.try_iter().eq(sizes().map(|(seed, len)| (seed, len, true))));
}

/// Far more passes than the credit, so it must come back.
fn a_handler_replies(rank: &mut Rank) {
    rank.worker.set_handler(ID, |mut message| {
        let echo = message.payload().unwrap().to_vec();
        message.reply(SendOptions::active(HandlerId(1), message.header()), echo).unwrap();
    });
    rank.worker.set_handler(HandlerId(1), |mut message| {
        message.reply(Tag(5), [message.header(), message.payload().unwrap()].concat().repeat(4)).unwrap();
    });
    rank.meet(rank.peer);
    for seed in 0..rank.rounds(5000) as u64 {
        rank.worker.send(rank.peer, SendOptions::active(ID, &bytes(seed, 250)), &bytes(!seed, 2000)).unwrap();
        let mut room = [0; 9000];
        rank.worker.recv(Tag(5), &mut room).unwrap();
        assert!(room[..] == [bytes(seed, 250), bytes(!seed, 2000)].concat().repeat(4));
    }
    rank.meet(rank.peer);
}

fn a_kept_payload_is_fetched_or_rejected_later(rank: &mut Rank) {
    let (kept, claims) = mpsc::channel();
    rank.worker.set_handler(ID, move |message| kept.send(message.keep()).unwrap());
    rank.worker.set_handler(HandlerId(1), |_| {});
    let sent = [(ID, 50), (ID, LARGE), (ID, LARGE), (HandlerId(1), LARGE)];
    let requests =
        sent.map(|(id, len)| rank.worker.send_owned(rank.peer, SendOptions::active(id, b"header"), bytes(1, len), 0));
    rank.meet(rank.peer);
    assert!(rank.worker.wait_timeout(requests[1], Duration::from_millis(20)).unwrap().is_none());
    rank.meet(rank.peer);
    let [short, long, unwanted] = [(); 3].map(|()| claims.try_recv().unwrap());
    rank.worker.discard(unwanted);
    rank.expect(long, 1, LARGE);
    rank.expect(short, 1, 50);
    requests.into_iter().for_each(|request| _ = rank.worker.wait(request).unwrap().result().unwrap());
}

fn what_handlers_keep_uses_credit(rank: &mut Rank) {
    const COUNT: u64 = 4000;
    let mut worker = rank.builder().set("WEFTLINE_RECEIVE_BUDGET", "1MiB").build().unwrap().worker().unwrap();
    rank.peer = worker.add_peer(&rank.trade(&worker.address().to_string()).parse().unwrap());
    rank.worker = worker;
    if rank.me == 0 {
        (0..COUNT)
            .for_each(|seed| _ = rank.worker.send_owned(rank.peer, SendOptions::active(ID, &[]), bytes(seed, 1000), 0));
        rank.meet(rank.peer);
        let counters = rank.worker.endpoint(rank.peer).unwrap().counters();
        assert!(counters.credit_asks > 0 && counters.rendezvous_sends > 2900, "{counters:?}");
        return (0..COUNT).for_each(|_| _ = rank.worker.wait_any(None).unwrap().result().unwrap());
    }
    let (kept, claims) = mpsc::channel();
    rank.worker
        .set_handler(ID, move |message| kept.send((message.payload().map_or(0, <[u8]>::len), message.keep())).unwrap());
    rank.meet(rank.peer);
    let (held, claims): (Vec<usize>, Vec<_>) = claims.try_iter().unzip();
    assert!(claims.len() as u64 == COUNT && held.iter().sum::<usize>() <= (1 << 20) + (128 << 10));
    (0..).zip(claims).for_each(|(seed, claim)| _ = rank.expect(claim, seed, 1000));
}

fn unknown_and_panicking_handlers_are_reported_and_harm_nothing(rank: &mut Rank) {
    let unknown = HandlerId(9);
    rank.worker.set_handler(ID, |_| std::panic::resume_unwind(Box::new("on purpose")));
    rank.worker.set_handler(unknown, |_| {});
    rank.worker.remove_handler(unknown);
    for (id, len) in [(ID, 10), (unknown, 10), (ID, LARGE), (unknown, LARGE)] {
        rank.worker.send(rank.peer, SendOptions::active(id, &[1]), &bytes(1, len)).unwrap();
    }
    (0..2).for_each(|_| rank.meet(rank.peer));
    let mut counts = [0; 3];
    while let Some(event) = rank.worker.next_event() {
        match event {
            PeerEvent::HandlerPanicked(_, ID, text) if text == "on purpose" => counts[0] += 1,
            PeerEvent::NoHandlerHere(_, id) if id == unknown => counts[1] += 1,
            PeerEvent::NoHandlerThere(_, id) if id == unknown => counts[2] += 1,
            _ => {}
        }
    }
    assert_eq!(counts, [2; 3]);
}
