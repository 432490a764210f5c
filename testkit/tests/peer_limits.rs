//! The limits on what callers can make a worker hold, and forgetting a peer.

use std::time::Duration;

use weftline::{Error, ErrorKind, Pattern, PeerEvent, PeerId, Tag, Worker};
use weftline_testkit::sim::Network;

fn worker(network: &Network) -> Worker {
    let builder = network.host().builder().set("WEFTLINE_MAX_PEERS", "2").set("WEFTLINE_LINGER", "0");
    builder.build().unwrap().worker().unwrap()
}

fn settle(workers: [&mut Worker; 2]) {
    let [first, second] = workers;
    // Enough idle polls to bring a maintenance, in which a close ends.
    (0..5000).for_each(|_| while first.progress() | second.progress() {});
}

/// Sends a message that the server has to answer for.
fn call(client: &mut Worker, server: &mut Worker) -> Result<PeerId, Error> {
    let peer = client.add_peer(server.address());
    client.endpoint(peer).unwrap().start_connect();
    let send = client.send_owned(peer, weftline::SendOptions::tagged(Tag(1)).synchronous(), vec![1], 0);
    let receive = server.recv_owned(Tag(1), vec![0], 0);
    settle([client, server]);
    server.cancel(receive);
    let received = server.wait(receive).unwrap();
    client.wait_timeout(send, Duration::ZERO).unwrap().expect("the send hangs").result()?;
    Ok(received.result().unwrap().peer)
}

#[test]
fn one_caller_too_many_is_refused_until_another_is_forgotten() {
    let network = Network::new(1, 1);
    let [mut server, mut first, mut second, mut third] = [(); 4].map(|()| worker(&network));
    let old = call(&mut first, &mut server).unwrap();
    call(&mut second, &mut server).unwrap();
    let error = call(&mut third, &mut server).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Refused && error.to_string().contains("2 peers, which is its WEFTLINE_MAX_PEERS")
    );
    call(&mut second, &mut server).unwrap();
    server.endpoint(old).unwrap().forget();
    assert_ne!(call(&mut third, &mut server).unwrap(), old);
}

#[test]
fn forgetting_a_peer_ends_all_that_names_it() {
    let network = Network::new(1, 2);
    let [mut server, mut client] = [(); 2].map(|()| worker(&network));
    let (old, to_server) = (call(&mut client, &mut server).unwrap(), client.add_peer(server.address()));
    (2..4).for_each(|tag| _ = client.send_owned(to_server, Tag(tag), vec![1], 0));
    settle([&mut client, &mut server]);
    let claim = server.claim(Tag(2)).unwrap().unwrap();
    let waiting = server.recv_owned(Pattern::tagged(Tag(9)).source(old).patient(), vec![], 0);
    server.endpoint(old).unwrap().forget();
    assert_eq!(server.wait(waiting).unwrap().result().unwrap_err().kind(), ErrorKind::Closed);
    assert!(server.probe(Tag(3)).unwrap().is_none() && server.next_event().is_none());
    let stale = [server.recv(claim, &mut [0]).unwrap_err(), server.send(old, Tag(1), &[]).unwrap_err()];
    assert_eq!(stale.map(|error| error.kind()), [ErrorKind::Argument; 2]);
    settle([&mut client, &mut server]);
    assert!(std::iter::from_fn(|| client.next_event()).any(|event| matches!(event, PeerEvent::Failed(..))));
    assert_ne!(call(&mut client, &mut server).unwrap(), old);
}

#[test]
fn connecting_again_and_again_wins_no_endless_credit() {
    const LEN: usize = 2000;
    let network = Network::new(1, 3);
    let [mut server, mut client] = [(); 2].map(|()| worker(&network));
    let (peer, mut sent) = (client.add_peer(server.address()), 0);
    let error = loop {
        if let Err(error) = call(&mut client, &mut server) {
            break error;
        }
        (0..4000).for_each(|_| _ = client.send_owned(peer, Tag(2), vec![1; LEN], 0));
        settle([&mut client, &mut server]);
        client.endpoint(peer).unwrap().start_close();
        settle([&mut client, &mut server]);
        sent += std::iter::from_fn(|| client.next_completion()).filter(|done| done.result().is_ok()).count();
        assert!(sent * LEN < 80 << 20);
    };
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("earlier connections"), "{error}");
    let mut received = 0;
    while let Some(claim) = server.claim(Tag(2)).unwrap() {
        received += usize::from(server.recv(claim, &mut [0; LEN]).is_ok());
    }
    assert_eq!(received, sent);
    call(&mut client, &mut server).unwrap();
}

/// `MPI_Isend` is a local call, so the limit has to lie beyond what MPI programs post.
#[test]
fn four_million_sends_may_be_unfinished_and_one_too_many_is_refused_alone() {
    let mut worker = worker(&Network::new(1, 4));
    let (me, mut posted) = (worker.add_peer(&worker.address().clone()), 0);
    let post = |worker: &mut Worker, tag| {
        // SAFETY: the message has no bytes.
        unsafe { worker.post_send(me, weftline::SendOptions::tagged(Tag(tag)).synchronous(), &[], 0) }
    };
    let error = loop {
        match post(&mut worker, posted) {
            Ok(_) => posted += 1,
            Err(error) => break error,
        }
    };
    assert!(posted >= 4_000_000 && posted == weftline::MAX_UNFINISHED_SENDS as u64);
    assert!(error.kind() == ErrorKind::Limit && error.to_string().contains(&posted.to_string()), "{error}");
    // The last envelope arrives although nothing was received, and the refused send fits once any has finished.
    assert_eq!(worker.recv(Tag(posted - 1), &mut []).unwrap().peer, me);
    worker.wait_any(None).unwrap().result().unwrap();
    assert!(post(&mut worker, posted).is_ok());
    assert_eq!(worker.recv(Pattern::any_tag(), &mut []).unwrap().tag, Tag(0));
}
