//! The feature `tokio`, and all that a shared worker lets a task await. Each runtime has one thread, so a future that
//! blocked would hang its test.

use std::error::Error as _;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use weftline::{
    Access, AsyncListener, Atomic, Buffer, ErrorKind, Pattern, PeerEvent, PeerId, SendOptions, SharedWorker, StreamId,
    Tag, Worker,
};

const TRANSPORTS: [&str; 2] = ["shm", "tcp"];
const TAG: Tag = Tag(7);
const KEY: &[u8] = b"a long random key";
const LARGE: usize = 3 << 20;
/// Drivers that do not spin are asleep after this.
const PAUSE: Duration = Duration::from_millis(20);
const LONG: Duration = Duration::from_secs(300);

/// A worker that sleeps as soon as nothing moves, so that each wake-up is needed.
fn sleepy(transport: &str) -> Worker {
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", transport).set("WEFTLINE_TCP_IF_INCLUDE", "lo");
    builder.set("WEFTLINE_SPIN", "0s").set("WEFTLINE_LINGER", "100ms").build().unwrap().worker().unwrap()
}

/// Two workers, each with the id that it has for the other.
fn pair(transport: &str) -> [(SharedWorker, PeerId); 2] {
    let (mut one, mut other) = (sleepy(transport), sleepy(transport));
    let (to, back) = (one.add_peer(other.address()), other.add_peer(one.address()));
    [(one.into_tokio().unwrap(), to), (other.into_tokio().unwrap(), back)]
}

fn any_port() -> SocketAddr {
    "127.0.0.1:0".parse().unwrap()
}

/// A port of loopback that refuses connections, and that no other test can take while the socket lives.
fn silent_port() -> (tokio::net::TcpSocket, SocketAddr) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(any_port()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

async fn later<T>(action: impl IntoFuture<Output = T>) -> T {
    sleep(PAUSE).await;
    action.await
}

fn numbered(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[tokio::test]
async fn connecting_closing_and_their_events_can_be_awaited() {
    for transport in TRANSPORTS {
        let [(one, to), (other, back)] = pair(transport);
        let (event, connected) = tokio::join!(other.next_event(), later(one.connect(to)));
        connected.unwrap();
        assert!(matches!(event, PeerEvent::Arrived(peer) if peer == back), "{event:?}");

        let (send, receive) = (one.send(to, TAG, numbered(LARGE)), other.recv_vec::<u8>(TAG));
        assert!(receive.await.unwrap().0 == numbered(LARGE));
        let (event, closed) = tokio::join!(other.next_event(), later(one.close(to)));
        closed.unwrap();
        send.await.result().unwrap();
        assert!(matches!(event, PeerEvent::Closed(peer) if peer == back), "{event:?}");
    }
}

#[tokio::test]
async fn a_close_gives_up_on_a_send_that_nobody_receives() {
    let [(one, to), _other] = pair("tcp");
    let send = one.send(to, TAG, numbered(LARGE));
    assert_eq!(one.close(to).await.unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(send.await.result().unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_peer_that_is_gone_fails_whoever_awaits_it() {
    for transport in TRANSPORTS {
        let worker = sleepy(transport).into_tokio().unwrap();
        let gone = worker.add_peer(sleepy(transport).address());
        let (mut stream, mut byte) = (worker.stream(gone, StreamId(0)), [0]);
        let from_gone = Pattern::any_tag().source(gone);
        let (read, probed, connected, event) =
            tokio::join!(stream.read(&mut byte), worker.probe(from_gone), worker.connect(gone), worker.next_event());
        assert_eq!(read.unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
        assert_eq!([probed.unwrap_err().kind(), connected.unwrap_err().kind()], [ErrorKind::Unreachable; 2]);
        assert!(matches!(event, PeerEvent::Failed(..)), "{event:?}");
    }
}

#[tokio::test]
async fn probes_and_claims_wait_for_their_message_and_lose_none_when_dropped() {
    for transport in TRANSPORTS {
        let [(one, to), (other, _)] = pair(transport);
        assert!(timeout(PAUSE, other.claim(TAG)).await.is_err());
        assert!(timeout(PAUSE, other.recv_vec::<u8>(TAG)).await.is_err());
        let message = bytes::Bytes::from_static(b"hello");
        let (probed, sent) =
            tokio::join!(other.probe(TAG), later(async { one.send(to, TAG, message.slice(1..)).await }));
        assert_eq!((probed.unwrap().len, sent.into_inner()), (4, Some(message.slice(1..))));
        let claim = other.claim(TAG).await.unwrap();
        assert_eq!(other.recv_vec::<u8>(claim).await.unwrap().0, b"ello");
    }
}

#[tokio::test]
async fn an_idle_worker_lets_its_waiting_tasks_sleep() {
    let [(one, to), _other] = pair("tcp");
    one.connect(to).await.unwrap();
    one.next_event().await;
    let polls = AtomicUsize::new(0);
    let mut waits = std::pin::pin!(async { tokio::join!(one.next_event(), one.probe(TAG)) });
    let counted = std::future::poll_fn(|context| {
        polls.fetch_add(1, Ordering::Relaxed);
        waits.as_mut().poll(context)
    });
    assert!(timeout(Duration::from_millis(300), counted).await.is_err());
    assert!(polls.into_inner() < 100);
}

#[tokio::test]
async fn a_growing_buffer_stops_at_its_bound() {
    let [(one, to), (other, _)] = pair("tcp");
    for (len, is_posted_first) in [(16, true), (16, false), (LARGE, true), (LARGE, false)] {
        let receive = || other.recv(TAG, Buffer::growing(Vec::<u32>::with_capacity(8), 3));
        let (early, send) = (is_posted_first.then(receive), one.send(to, TAG, vec![1; len]));
        if !is_posted_first {
            other.probe(TAG).await.unwrap();
        }
        let completion = early.unwrap_or_else(receive).await;
        assert_eq!(completion.result().unwrap_err().kind(), ErrorKind::Truncated { length: len });
        assert_eq!(completion.into_inner(), Some(vec![0x0101_0101u32; 3]));
        send.await.result().unwrap();
    }

    let (dropped, next) = (other.recv_vec::<u32>(TAG), other.recv_vec::<u8>(TAG));
    one.send(to, SendOptions::tagged(TAG).synchronous(), b"hello".to_vec()).await.result().unwrap();
    drop(dropped);
    assert_eq!(next.await.unwrap().0, b"hello");
}

#[tokio::test]
async fn a_send_that_has_timed_out_can_be_withdrawn() {
    let [(one, to), (other, _)] = pair("shm");
    let mut send = one.send(to, TAG, numbered(LARGE));
    other.probe(TAG).await.unwrap();
    assert!(timeout(PAUSE, &mut send).await.is_err() && send.withdraw());
    assert_eq!(send.await.result().unwrap_err().kind(), ErrorKind::Cancelled);
    one.send(to, SendOptions::tagged(TAG).delivered(), b"next".to_vec()).await.result().unwrap();
    assert_eq!(other.recv_vec::<u8>(TAG).await.unwrap().0, b"next");
}

#[tokio::test]
async fn a_flush_and_an_atomic_can_be_awaited() {
    let [(one, to), (other, _)] = pair("tcp");
    let memory = other.with(|other| other.context().register(vec![0; 64], Access::ALL)).unwrap();
    let key = one.with(|one| one.context().unpack_key(&memory.pack_key())).unwrap();
    one.flush().await.result().unwrap();
    drop(one.put(to, key.at(0), Buffer::typed(vec![5u32])));
    one.flush().await.result().unwrap();
    assert_eq!(memory.atomic_u32(0).unwrap().load(Ordering::SeqCst), 5);
    assert_eq!(one.fetch_atomic(to, key.at(0), Atomic::add(1u32)).await.unwrap(), 5);

    memory.revoke();
    one.with(|one| one.atomic(to, key.at(0), Atomic::add(1u32))).unwrap();
    assert_eq!(one.flush_peer(to).await.result().unwrap_err().kind(), ErrorKind::Revoked);
    one.forget(to);
    assert_eq!(one.flush_peer(to).await.result().unwrap_err().kind(), ErrorKind::Argument);
}

#[tokio::test]
async fn a_client_waits_for_its_server_and_tells_its_failures_apart() {
    let (server, client) = (sleepy("tcp").into_tokio().unwrap(), sleepy("tcp").into_tokio().unwrap());
    let (_reserved, address) = silent_port();
    for error in [client.call(address, KEY, LONG).await, client.call_when_up(address, KEY, PAUSE).await] {
        let error = error.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert_eq!(error.raw_os_error(), Some(rustix::io::Errno::CONNREFUSED.raw_os_error()));
        assert!(error.source().unwrap().is::<std::io::Error>());
    }

    let serving = later(async {
        let mut listener = AsyncListener::bind(address, KEY).unwrap();
        let accepted = server.accept(listener.next_caller().await).await.unwrap();
        listener.next_caller().await.reject();
        accepted
    });
    let asking = async {
        assert_eq!(client.call_when_up(address, b"another", LONG).await.unwrap_err().kind(), ErrorKind::WrongKey);
        let server = client.call_when_up(address, KEY, LONG).await.unwrap();
        assert_eq!(client.call_when_up(address, KEY, LONG).await.unwrap_err().kind(), ErrorKind::Refused);
        client.send(server, TAG, Vec::new()).await.result().unwrap();
    };
    let (accepted, ()) = tokio::join!(serving, asking);
    assert_eq!(server.probe(TAG).await.unwrap().peer, accepted);
}

#[test]
fn a_blocking_client_waits_for_its_server() {
    let (_reserved, address) = silent_port();
    let client = std::thread::spawn(move || sleepy("tcp").call_when_up(address, KEY, LONG).map(drop));
    std::thread::sleep(5 * PAUSE);
    let mut server = sleepy("tcp");
    server.listen(address, KEY).unwrap();
    while !client.is_finished() {
        server.wait_for_activity(Some(PAUSE));
    }
    client.join().unwrap().unwrap();
}

#[tokio::test]
async fn a_stream_is_echoed_though_nobody_reads_until_all_is_written() {
    for transport in TRANSPORTS {
        let [(one, to), (other, back)] = pair(transport);
        let echo = tokio::spawn(async move {
            let (mut reader, mut writer) = tokio::io::split(other.stream(back, StreamId(3)));
            tokio::io::copy(&mut reader, &mut writer).await?;
            writer.shutdown().await.map(|()| other)
        });
        let (mut stream, sent, mut echoed) = (one.stream(to, StreamId(3)), numbered(2 * LARGE), Vec::new());
        later(stream.write_all(&sent)).await.unwrap();
        stream.shutdown().await.unwrap();
        assert_eq!(stream.write(b"more").await.unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
        stream.read_to_end(&mut echoed).await.unwrap();
        assert!(echoed == sent);
        assert_eq!(stream.read(&mut [0]).await.unwrap(), 0);
        echo.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_stream_ends_with_its_connection() {
    for transport in TRANSPORTS {
        let [(one, to), (other, back)] = pair(transport);
        let (mut reader, mut writer, mut text) = (other.stream(back, StreamId(0)), one.stream(to, StreamId(0)), vec![]);
        writer.write_all(b"last words").await.unwrap();
        writer.flush().await.unwrap();
        let (read, _) = tokio::join!(reader.read_to_end(&mut text), later(one.close(to)));
        assert_eq!((read.unwrap(), &text[..]), (10, &b"last words"[..]));
        assert!(writer.write_all(b"late").await.and(writer.flush().await).is_err());

        let [(one, to), (other, back)] = pair(transport);
        one.connect(to).await.unwrap();
        let mut reader = other.stream(back, StreamId(0));
        let (read, ()) = tokio::join!(reader.read_to_end(&mut text), later(async { one.forget(to) }));
        assert_eq!(read.unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn a_blocking_reader_sees_the_end_of_a_stream_that_was_shut_down() {
    let (mut worker, mut text) = (sleepy("tcp"), String::new());
    let me = worker.add_peer(&worker.address().clone());
    let mut stream = worker.stream(me, StreamId(1));
    std::io::Write::write_all(&mut stream, b"all").unwrap();
    stream.shutdown().unwrap();
    std::io::Read::read_to_string(&mut stream, &mut text).unwrap();
    assert_eq!((&*text, stream.arrived().unwrap_err().kind()), ("all", ErrorKind::Closed));
}

#[tokio::test]
async fn the_worker_and_its_task_end_with_the_last_handle() {
    let (mut worker, token) = (sleepy("tcp"), Arc::new(()));
    let held = token.clone();
    worker.set_handler(weftline::HandlerId(0), move |_| drop(held.clone()));
    let worker = worker.into_tokio().unwrap();
    later(async { drop(worker) }).await;
    assert_eq!(Arc::strong_count(&token), 1);
    while tokio::runtime::Handle::current().metrics().num_alive_tasks() > 0 {
        sleep(PAUSE).await;
    }
}

#[test]
fn outside_a_runtime_the_error_says_so() {
    let errors = [sleepy("tcp").into_tokio().unwrap_err(), AsyncListener::bind(any_port(), KEY).unwrap_err()];
    assert!(errors.iter().all(|error| error.to_string().contains("within a tokio runtime")), "{errors:?}");
}

#[test]
fn threads_that_time_out_leave_the_others_waiting() {
    let mut worker = sleepy("tcp");
    let me = worker.add_peer(&worker.address().clone());
    let worker = &worker.into_shared().unwrap();
    let mut sender = sleepy("tcp");
    let to = sender.add_peer(&worker.with(|worker| worker.address().clone()));
    std::thread::scope(|threads| {
        // The first to sleep is the leader. Others time out before it does, and after it has.
        let impatient = [3, 1, 2, 4].map(|pauses| {
            threads.spawn(move || match pauses % 2 {
                0 => worker.wait_until_timeout(pauses * PAUSE, |_| None::<()>).is_none(),
                _ => worker.recv(Tag(0), Vec::new()).wait_timeout(pauses * PAUSE).is_err(),
            })
        });
        let patient = threads.spawn(|| worker.recv(TAG, Vec::new()).wait_timeout(PAUSE).unwrap_err().wait());
        assert!(impatient.into_iter().all(|thread| thread.join().unwrap()));
        std::thread::sleep(5 * PAUSE);
        sender.send(to, TAG, &[]).unwrap();
        assert_ne!(patient.join().unwrap().result().unwrap().peer, me);
    });
}
