//! What a rank has posted travels while that rank computes.

use weftline::{Tag, Worker};

use super::scenarios;
use crate::rank::{Rank, bytes};

scenarios! {
    2: posted_sends_arrive_while_their_sender_computes in processes,
}

/// The longer bursts are those that TCP gathers, and the short one after them must not wait for more. All fit
/// into the smallest window of any transport, which is uDAPL's.
fn posted_sends_arrive_while_their_sender_computes(rank: &mut Rank) {
    let peer = rank.peer;
    for (round, (count, is_batch)) in
        [(4, false), (12, false), (12, false), (3, false), (12, true)].into_iter().enumerate()
    {
        rank.settle(peer);
        let received = format!("received-{round}");
        if rank.me == 1 {
            (0..count).for_each(|seed| _ = rank.expect(Tag(1), seed, 8));
            rank.signal(&received);
            continue;
        }
        let post = |worker: &mut Worker| -> Vec<_> {
            (0..count).map(|seed| worker.send_owned(peer, Tag(1), bytes(seed, 8), seed)).collect()
        };
        let requests = if is_batch { rank.worker.batch(post) } else { post(&mut rank.worker) };
        rank.compute_until(&received);
        requests.into_iter().for_each(|request| assert!(rank.worker.wait(request).unwrap().result().is_ok()));
    }
}
