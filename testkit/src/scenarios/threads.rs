//! Threads, futures and sleeping.

use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use weftline::{Access, Atomic, ErrorKind, Pattern, PeerEvent, PeerId, SharedWorker, Tag, Worker};

use super::{LARGE, scenarios};
use crate::rank::{Rank, bytes};

scenarios! {
    2: threads_share_one_worker,
    2: threads_have_a_worker_each,
    2: threads_have_a_context_each,
    2: no_wake_up_is_lost_in_a_blocking_call_or_an_event_loop,
    1: a_waker_and_a_timeout_end_a_wait,
    2: futures_finish_under_a_driver_and_a_dropped_receive_loses_nothing,
    3: clients_with_the_key_come_and_go,
}

const THREADS: u64 = 28;

/// Trades `worker`'s address with the same thread of the other rank.
fn pair_up(rank: &mut Rank, mut worker: Worker) -> (Worker, PeerId) {
    let peer = worker.add_peer(&rank.trade(&worker.address().to_string()).parse().unwrap());
    (worker, peer)
}

fn shared(rank: &mut Rank, spin: &str) -> (SharedWorker, PeerId) {
    let (worker, peer) = pair_up(rank, rank.builder().set("WEFTLINE_SPIN", spin).build().unwrap().worker().unwrap());
    (worker.into_shared().unwrap(), peer)
}

/// Each thread of each rank sends every size from 1 to `longest`, and checks its partner's.
fn on_threads<T: Send>(
    longest: usize,
    seats: impl Iterator<Item = T>,
    trade: impl Fn(&mut T, Tag, Vec<u8>) -> Vec<u8> + Sync,
) {
    let run = |thread: u64, mut seat: T| {
        for len in 1..=longest {
            let message = bytes(thread << 16 | len as u64, len);
            assert!(trade(&mut seat, Tag(thread), message.clone()) == message);
        }
    };
    let seats: Vec<T> = seats.collect();
    std::thread::scope(|scope| (0..).zip(seats).for_each(|(thread, seat)| _ = scope.spawn(move || run(thread, seat))));
}

fn threads_share_one_worker(rank: &mut Rank) {
    for spin in ["500us", "0"] {
        let (worker, peer) = shared(rank, spin);
        on_threads(rank.briefly(300), (0..THREADS).map(|_| worker.clone()), |worker, tag, message| {
            let receive = worker.recv(Pattern::tagged(tag).source(peer), vec![0; 301]);
            worker.send(peer, tag, message).wait().result().unwrap();
            receive.wait().into_vec().unwrap()
        });
    }
}

fn with_own_workers(rank: &mut Rank, context: impl Fn(&Rank) -> weftline::Context) {
    on_threads(
        rank.briefly(300),
        (0..THREADS).map(|_| pair_up(rank, context(rank).worker().unwrap())),
        |(worker, peer), tag, message| {
            let receive = worker.recv_owned(Pattern::tagged(tag).source(*peer), vec![0; 301], 0);
            worker.send(*peer, tag, &message).unwrap();
            let completion = worker.wait(receive).unwrap();
            completion.result().unwrap();
            completion.into_vec().unwrap()
        },
    );
}

/// On an emulated processor, the threads that are connected can hold up the others' calls for many seconds.
fn patient_context(rank: &Rank) -> weftline::Context {
    rank.builder().set("WEFTLINE_CONNECT_TIMEOUT", "120s").build().unwrap()
}

fn threads_have_a_worker_each(rank: &mut Rank) {
    let context = patient_context(rank);
    with_own_workers(rank, |_| context.clone());
}

fn threads_have_a_context_each(rank: &mut Rank) {
    with_own_workers(rank, patient_context);
}

/// Neither side spins, and each pauses at random, so that messages meet every moment of falling asleep.
fn no_wake_up_is_lost_in_a_blocking_call_or_an_event_loop(rank: &mut Rank) {
    let (mut worker, peer) = pair_up(rank, rank.builder().set("WEFTLINE_SPIN", "0").build().unwrap().worker().unwrap());
    let (descriptor, mut random) = (worker.descriptor().unwrap().try_clone_to_owned().unwrap(), fastrand::Rng::new());
    for round in 0..rank.briefly(3000) {
        let (len, burst) = [(8, 1), (8, 40), (30_000, 20), (LARGE, 1)][if round % 100 < 4 { round % 100 } else { 0 }];
        (0..random.u32(..3000)).for_each(|_| std::hint::spin_loop());
        for _ in 0..burst {
            if round % 2 == rank.me {
                worker.send_owned(peer, Tag(1), vec![1; len], 0)
            } else {
                worker.recv_owned(Tag(1), vec![0; len], 0)
            };
        }
        for _ in 0..burst {
            let completion = loop {
                if let Some(completion) = if rank.me == 0 { worker.wait_any(None) } else { worker.next_completion() } {
                    break completion;
                }
                let limit = Timespec::try_from(worker.arm().unwrap()).unwrap();
                rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit)).unwrap();
                worker.progress();
            };
            assert_eq!(completion.result().unwrap().len, len);
        }
    }
}

fn a_waker_and_a_timeout_end_a_wait(rank: &mut Rank) {
    assert!(!rank.worker.wait_for_activity(Some(Duration::from_millis(20))));
    let (waker, (ready, readiness)) = (rank.worker.waker(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        for pause in readiness {
            std::thread::sleep(Duration::from_micros(pause));
            waker.wake();
        }
    });
    for pause in (0..1500).step_by(5) {
        ready.send(pause).unwrap();
        assert!(rank.worker.wait_for_activity(None));
    }
    assert!(!rank.worker.wait_for_activity(Some(Duration::ZERO)));
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The least executor. It polls only when it is woken, so a lost wake-up hangs.
fn block_on<T>(future: impl Future<Output = T> + Send + 'static) -> T {
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(std::thread::current()))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => std::thread::park(),
        }
    }
}

/// Drives `worker` on a thread of its own until the returned sender is dropped.
fn spawn_driver(worker: &SharedWorker, sleeps: bool) -> std::sync::mpsc::Sender<()> {
    let ((stop, stopped), descriptor) = (std::sync::mpsc::channel(), worker.descriptor().try_clone_to_owned().unwrap());
    let sleep = move |limit: Duration| {
        rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit.try_into().unwrap())).unwrap();
        // Gives the loop below its turn.
        let mut yielded = false;
        std::future::poll_fn(
            move |_| if std::mem::replace(&mut yielded, true) { Poll::Ready(()) } else { Poll::Pending },
        )
    };
    let mut driver: std::pin::Pin<Box<dyn Future<Output = ()> + Send>> =
        if sleeps { Box::pin(worker.driver_with(sleep)) } else { Box::pin(worker.driver()) };
    std::thread::spawn(move || {
        while stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
            assert!(driver.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
            std::thread::yield_now();
        }
    });
    stop
}

fn futures_finish_under_a_driver_and_a_dropped_receive_loses_nothing(rank: &mut Rank) {
    let (worker, peer) = shared(rank, "0");
    let _driver = spawn_driver(&worker, rank.me == 0);
    let memory = worker.with(|worker| worker.context().register(vec![0; 8], Access::ALL).unwrap());
    let context = rank.worker.context().clone();
    let key = memory.pack_key();
    block_on(async move {
        let send = |tag, payload: Vec<u8>| worker.send(peer, Tag(tag), payload);
        let recv = |tag, len| worker.recv(Tag(tag), Vec::with_capacity(len));
        let meet = async || (send(0, vec![]).await, recv(0, 0).await.result().unwrap());
        drop(recv(1, 10));
        let matched = [recv(1, 10), recv(1, 10), recv(2, LARGE)];
        meet().await;
        (0..3).for_each(|seed| drop(send(1, bytes(seed, 10))));
        drop(send(2, bytes(7, LARGE)));
        meet().await;
        drop(matched);
        for seed in 0..3 {
            assert_eq!(recv(1, 10).await.into_vec().unwrap(), bytes(seed, 10));
        }
        assert!(recv(2, LARGE).await.into_vec().unwrap() == bytes(7, LARGE));
        drop(worker.send(peer, weftline::SendOptions::plain(), vec![4]));
        drop(worker.recv(worker.wait_until(|worker| worker.claim(Pattern::plain()).unwrap()), vec![0]));
        assert_eq!(worker.recv(Pattern::plain(), vec![0]).await.into_vec().unwrap(), [4]);
        drop(send(3, key));
        let key = context.unpack_key(&recv(3, 1024).await.into_vec().unwrap()).unwrap();
        worker.put(peer, key.at(0), 5u64.to_ne_bytes().to_vec()).await.result().unwrap();
        assert_eq!(worker.atomic(peer, key.at(0), Atomic::add(1u64)).await.result().unwrap().user_data, Some(5));
        assert_eq!(worker.get(peer, key.at(0), vec![0; 8]).await.into_vec().unwrap(), 6u64.to_ne_bytes());
        meet().await;
    });
    rank.meet(rank.peer);
}

fn clients_with_the_key_come_and_go(rank: &mut Rank) {
    const VISITS: u64 = 3;
    if rank.me == 0 {
        let address = rank.worker.listen(([127, 0, 0, 1], 0).into(), b"the key").unwrap();
        rank.leave_note("server", &address.to_string());
        let _silent = std::net::TcpStream::connect(address).unwrap();
        rank.signal("listening");
        for _ in 0..2 * VISITS {
            let client = rank.expect(Tag(1), 1, 10).peer;
            rank.worker.send(client, Tag(2), &bytes(2, LARGE)).unwrap();
        }
        let events = std::iter::from_fn(|| rank.worker.next_event());
        return assert_eq!(events.filter(|event| matches!(event, PeerEvent::Arrived(_))).count() as u64, 2 * VISITS);
    }
    rank.compute_until("listening");
    let (address, timeout) = (rank.note("server").parse().unwrap(), Duration::from_secs(100));
    for _ in 0..VISITS {
        rank.worker = rank.builder().build().unwrap().worker().unwrap();
        let error = rank.worker.call(address, b"another key", timeout).unwrap_err();
        assert!(error.kind() == ErrorKind::WrongKey && error.to_string().contains("another key"), "{error}");
        let server = rank.worker.call(address, b"the key", timeout).unwrap();
        rank.worker.send(server, Tag(1), &bytes(1, 10)).unwrap();
        rank.expect(Tag(2), 2, LARGE);
    }
}
