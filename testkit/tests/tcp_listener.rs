//! What callers of a worker's own loopback listener get: strangers, silent ones, and one that breaks the framing.

use std::io::{ErrorKind as Io, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use weftline::{Address, ErrorKind, PeerEvent, Tag, Worker};
use weftline_core::handshake::{Handshake, MAX_UNPROVEN, Stage};
use weftline_core::{Seal, Secret};

fn worker(ports: &str) -> weftline::Result<Worker> {
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", "tcp").set("WEFTLINE_TCP_IF_INCLUDE", "127.0.0.1");
    builder.set("WEFTLINE_TCP_PORT_RANGE", ports).build()?.worker()
}

fn port_of(worker: &Worker) -> u16 {
    u16::from_le_bytes(*worker.address().hints(2).next().unwrap().first_chunk().unwrap())
}

fn call(worker: &Worker) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port_of(worker))).unwrap();
    stream.set_nonblocking(true).unwrap();
    stream
}

fn check_that_a_real_peer_is_served(server: &mut Worker) {
    let mut client = worker("any").unwrap();
    let peer = client.add_peer(server.address());
    client.send_owned(peer, Tag(1), vec![1], 0);
    let start = Instant::now();
    while server.probe(Tag(1)).unwrap().is_none() {
        client.progress();
        assert!(start.elapsed() < Duration::from_secs(60));
    }
}

#[test]
fn strangers_and_silent_callers_get_nothing_and_keep_nobody_out() {
    let mut server = worker("any").unwrap();
    let mut callers: Vec<_> = (0..MAX_UNPROVEN + 50).map(|_| (server.progress(), call(&server)).1).collect();
    let other = Address::new(Secret::generate().unwrap(), &[]);
    let last = callers.len() - 1;
    Handshake::call(&other).unwrap().advance(callers[last].as_fd()).unwrap();
    callers[last - 1].write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    callers[last - 2].write_all(b"weft").unwrap();
    check_that_a_real_peer_is_served(&mut server);
    let heard: Vec<_> = callers.iter_mut().map(|caller| caller.read(&mut [0]).map_err(|error| error.kind())).collect();
    assert!(heard.iter().all(|heard| *heard != Ok(1)));
    let is_open = |at: usize| heard[at] == Err(Io::WouldBlock);
    assert!(!is_open(last) && !is_open(last - 1) && is_open(last - 2));
    assert!((0..=last).filter(|&at| is_open(at)).count() <= MAX_UNPROVEN);
    assert!(matches!(
        [(); 2].map(|()| server.next_event()),
        [Some(PeerEvent::Arrived(_)), None | Some(PeerEvent::Closed(_))]
    ));
}

#[test]
fn a_frame_longer_than_the_limit_fails_its_peer_alone() {
    let mut server = worker("any").unwrap();
    let (mut stream, mut handshake) = (call(&server), Handshake::call(server.address()).unwrap());
    while handshake.advance(stream.as_fd()).unwrap() != Stage::Accepted {
        if handshake.stage() == Stage::Proven {
            handshake.proceed(&Address::new(Secret::generate().unwrap(), &[]), 255);
        }
        server.progress();
    }
    stream.write_all(&[0xFF, 0xFF, 0xFF, 0]).unwrap();
    let failed = |event| if let Some(PeerEvent::Failed(_, error)) = event { Some(error) } else { None };
    let error = std::iter::repeat_with(|| (server.progress(), server.next_event()).1).find_map(failed).unwrap();
    assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains("16777215 bytes"), "{error}");
    check_that_a_real_peer_is_served(&mut server);
}

/// Answers one hello as release 0.1 does for the worker at `own`.
fn answer_as_the_first_release(listener: &TcpListener, own: &Address) {
    let (mut stream, mut hello, nonce) = (listener.accept().unwrap().0, [0; 56], [7; 16]);
    stream.read_exact(&mut hello).unwrap();
    assert!(hello.starts_with(b"weftlin\x01"));
    let seal = Seal::<32>::new(own.secret(), "weftline 1 handshake").within(&[&hello[8..24], &nonce].concat());
    let sealed = seal.encipher(b"welcome", own.as_bytes());
    let len = sealed.len() as u16;
    let welcome = [&len.to_le_bytes()[..], &(!len).to_le_bytes(), &nonce, &sealed].concat();
    stream.write_all(&seal.sign(b"welcome", &welcome)).unwrap();
    assert_eq!(stream.read(&mut hello).unwrap(), 0, "the caller went on with the handshake");
}

#[test]
fn a_send_to_a_worker_of_another_release_says_that_the_two_cannot_talk() {
    let (listener, template) = (TcpListener::bind("127.0.0.1:0").unwrap(), worker("any").unwrap());
    let hint = |bytes: &[u8]| weftline_core::Hint { transport: 2, bytes: bytes.into() };
    let mut hints: Vec<_> = template.address().hints(2).map(hint).collect();
    hints[0].bytes[..2].copy_from_slice(&listener.local_addr().unwrap().port().to_le_bytes());
    let (old, mut client) = (Address::new(Secret::generate().unwrap(), &hints), worker("any").unwrap());
    let peer = client.add_peer(&old);
    let server = std::thread::spawn(move || answer_as_the_first_release(&listener, &old));
    let error = client.send(peer, Tag(1), &[1]).unwrap_err();
    server.join().unwrap();
    assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains("releases cannot talk"), "{error}");
}

#[test]
fn a_port_range_that_is_used_up_is_named() {
    let first = worker("any").unwrap();
    let error = worker(&port_of(&first).to_string()).unwrap_err().to_string();
    assert!(error.contains(&format!("WEFTLINE_TCP_PORT_RANGE={0}-{0} is in use", port_of(&first))), "{error}");
}
