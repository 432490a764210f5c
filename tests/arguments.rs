//! Handles of the wrong worker, and the choice among transports.

use weftline::{ErrorKind, Pattern, Tag};

#[test]
fn handles_of_another_worker_are_refused() {
    let context = weftline::context().unwrap();
    let [(mut a, own_a), (mut b, own_b)] = [(); 2].map(|()| {
        let mut worker = context.worker().unwrap();
        let own = worker.add_peer(&worker.address().clone());
        worker.send(own, Tag(1), &[1]).unwrap();
        (worker, own)
    });
    let request = a.recv_owned(Tag(2), vec![0], 0);
    b.recv_owned(Tag(2), vec![0], 0);
    let claim = a.claim(Tag(1)).unwrap().unwrap();
    let errors = [
        b.send(own_a, Tag(1), &[]).unwrap_err(),
        b.recv(Pattern::any_tag().source(own_a), &mut [0]).unwrap_err(),
        b.recv(claim, &mut [0]).unwrap_err(),
        b.wait(request).unwrap_err(),
        a.endpoint(own_b).err().unwrap(),
    ];
    assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Argument; 5]);
    assert!(!b.cancel(request) && b.probe(Tag(1)).unwrap().is_some());
}

#[test]
fn the_best_common_transport_is_chosen_and_none_in_common_is_explained() {
    let worker = |transports| {
        let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", transports).set("WEFTLINE_TCP_IF_INCLUDE", "lo");
        builder.build().unwrap().worker().unwrap()
    };
    for (ours, theirs, expected) in
        [("tcp, SHM,", "all", Ok("shm")), ("all", "tcp", Ok("tcp")), ("shm", "tcp", Err(()))]
    {
        let (mut a, mut b) = (worker(ours), worker(theirs));
        let peer = a.add_peer(b.address());
        a.send_owned(peer, Tag(1), vec![1], 0);
        let sent = std::iter::repeat_with(|| (b.progress(), a.progress(), a.next_completion()))
            .find_map(|round| round.2)
            .unwrap();
        let reasons = "shm: the peer's address does not offer it\n  tcp: WEFTLINE_TRANSPORTS leaves it out";
        let outcome = sent.result().map_err(|error| assert!(error.to_string().ends_with(reasons), "{error}"));
        assert_eq!(outcome.map(|_| a.endpoint(peer).unwrap().report().lanes[0].transport), expected);
    }
}
