//! Rails that are cut under traffic in both directions, from many seeds.

use weftline::{Pattern, SendOptions, Tag};
use weftline_testkit::bytes;
use weftline_testkit::sim::Network;

#[test]
fn each_message_arrives_once_whole_and_in_order_whichever_rails_are_cut() {
    let mut cuts = 0;
    for seed in 0..300 {
        let (network, mut random) = (Network::new(2 + seed as usize % 3, seed), fastrand::Rng::with_seed(seed));
        network.cut_spare_rails_at_random();
        let mut workers =
            [(); 2].map(|()| network.host().builder().set("WEFTLINE_LINGER", "0").build().unwrap().worker().unwrap());
        let sizes: Vec<usize> = (0..60).map(|_| [0, 50, 2500, 30_000, 300_000][random.usize(..5)]).collect();
        for side in 0..2 {
            let address = workers[1 - side].address().clone();
            let peer = workers[side].add_peer(&address);
            for (number, &len) in (0..).zip(&sizes) {
                let options = SendOptions::tagged(Tag(number));
                workers[side].send_owned(
                    peer,
                    if random.bool() { options } else { options.synchronous() },
                    bytes(number, len),
                    number,
                );
                workers[side].recv_owned(Pattern::any_tag(), Vec::with_capacity(len), number);
            }
        }
        let (mut left, mut polls) = (4 * sizes.len(), 0..1_000_000);
        while left > 0 {
            assert!(polls.next().is_some(), "seed {seed} hangs");
            let worker = &mut workers[random.usize(..2)];
            worker.progress();
            while let Some(completion) = worker.next_completion() {
                let number = completion.context();
                assert_eq!(completion.result().unwrap().tag, Tag(number), "seed {seed}");
                assert!(completion.into_vec().unwrap() == bytes(number, sizes[number as usize]), "seed {seed}");
                left -= 1;
            }
        }
        assert!(workers.iter_mut().all(|worker| worker.probe(Pattern::any_tag()).unwrap().is_none()));
        cuts += network.cuts();
    }
    assert!(cuts > 200, "only {cuts} rails were cut");
}
