//! Whom a shared worker wakes, who makes its progress, and what code under its lock may do.
#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use weftline::{
    Buffer, CallbackError, HandlerId, Operation, Pack, PeerEvent, PeerId, SendOptions, SharedWorker, Tag, Worker,
};

/// Only a hang takes this long.
const HANG: Duration = Duration::from_secs(60);

/// A worker that sleeps as soon as it has nothing to do.
fn worker() -> Worker {
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", "shm").set("WEFTLINE_SPIN", "0");
    builder.build().unwrap().worker().unwrap()
}

/// A shared worker, and its id for itself.
fn shared() -> (SharedWorker, PeerId) {
    let mut worker = worker();
    let me = worker.add_peer(&worker.address().clone());
    (worker.into_shared().unwrap(), me)
}

/// Another worker, and its id for `shared`.
fn peer_of(shared: &SharedWorker) -> (Worker, PeerId) {
    let mut peer = worker();
    let id = peer.add_peer(&shared.with(|worker| worker.address().clone()));
    (peer, id)
}

/// Runs `body` on a thread of its own, and gives that thread a moment to fall asleep.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> Receiver<T> {
    let (sender, receiver) = channel();
    thread::spawn(move || sender.send(body()));
    thread::sleep(Duration::from_millis(2));
    receiver
}

fn join<T>(thread: Receiver<T>) -> T {
    thread.recv_timeout(HANG).expect("the thread hung or panicked")
}

/// How often this thread has slept.
fn sleeps() -> u64 {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")).unwrap().trim().parse().unwrap()
}

#[test]
fn other_operations_wake_only_the_thread_that_sleeps_on_the_ports() {
    const MESSAGES: u64 = 200;
    let (shared, me) = shared();
    let sleepers = [(); 16].map(|()| {
        let receive = shared.recv(Tag(0), Vec::new());
        spawn(move || {
            let before = sleeps();
            receive.wait().result().unwrap();
            sleeps() - before
        })
    });
    for _ in 0..MESSAGES {
        shared.send(me, Tag(1), vec![1]).wait().result().unwrap();
        shared.recv(Tag(1), vec![0]).wait().result().unwrap();
        thread::sleep(Duration::from_micros(500));
    }
    sleepers.iter().for_each(|_| drop(shared.send(me, Tag(0), Vec::new())));
    let sleeps = sleepers.map(join);
    assert!(sleeps.iter().any(|&count| count > 0), "the kernel counts no sleeps");
    assert!(sleeps.iter().filter(|&&count| count > MESSAGES / 4).count() <= 1, "{sleeps:?}");
}

#[test]
fn another_thread_makes_progress_when_the_leader_returns_or_panics() {
    let (shared, _) = shared();
    let (mut peer, to) = peer_of(&shared);
    let wait = |tag: u64| {
        let shared = shared.clone();
        spawn(move || match tag % 3 {
            0 => shared.recv(Tag(tag), Vec::new()).wait().result().is_ok(),
            1 => shared.wait_until(|worker| worker.probe(Tag(tag)).unwrap()).tag == Tag(tag),
            _ => catch_unwind(AssertUnwindSafe(|| {
                shared.wait_until(|worker| worker.probe(Tag(tag)).unwrap().map(|_| panic!("on purpose")))
            }))
            .is_err(),
        })
    };
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..8 {
        let mut threads: Vec<_> = (9 * round..9 * round + 9).map(|tag| (tag, wait(tag))).collect();
        if round > 0 {
            random.shuffle(&mut threads);
        }
        // From here on, only the waiting threads use the shared worker.
        for (tag, thread) in threads {
            let send = peer.send_owned(to, Tag(tag), Vec::new(), 0);
            assert!(peer.wait_any(Some(HANG)).is_some(), "{send:?} was not served");
            assert!(join(thread));
        }
    }
}

#[test]
fn wait_until_sees_what_another_thread_changes() {
    let (shared, _) = shared();
    let flag = Arc::new(AtomicBool::new(false));
    let threads = [(); 3].map(|()| {
        let (shared, flag) = (shared.clone(), flag.clone());
        spawn(move || shared.wait_until(|_| flag.load(Ordering::Relaxed).then_some(7)))
    });
    shared.with(|_| flag.store(true, Ordering::Relaxed));
    assert_eq!(threads.map(join), [7; 3]);
}

#[test]
fn a_thread_or_task_that_never_has_to_wait_still_serves_other_peers() {
    let block = |operation: Operation| drop(operation.wait());
    let poll = |operation: Operation| assert!(pin!(operation).poll(&mut Context::from_waker(Waker::noop())).is_ready());
    let finishers: [fn(Operation); 2] = [block, poll];
    for finish in finishers {
        let (shared, me) = shared();
        let (mut peer, to) = peer_of(&shared);
        let connect = shared.recv(Tag(0), Vec::new());
        let connected = spawn(move || connect.wait().result().is_ok());
        peer.send(to, Tag(0), &[]).unwrap();
        assert!(join(connected));

        let receives: Vec<Operation> = (0..128).map(|_| shared.recv(Tag(1), Vec::new())).collect();
        (0..128).for_each(|_| _ = shared.send(me, Tag(1), Vec::new()).wait());
        shared.with(|worker| while worker.progress() {});
        peer.send(to, Tag(2), &[]).unwrap();
        while peer.progress() {}
        receives.into_iter().for_each(finish);
        assert!(shared.with(|worker| worker.probe_arrived(Tag(2)).unwrap().is_some()));
    }
}

#[test]
fn a_call_from_under_the_lock_panics_and_leaves_the_worker_usable() {
    join(spawn(|| {
        let (shared, me) = shared();
        let panic = catch_unwind(AssertUnwindSafe(|| shared.with(|_| shared.with(|_| ())))).unwrap_err();
        assert!(panic.downcast_ref::<&str>().unwrap().contains("would deadlock"));

        let inner = shared.clone();
        shared.with(|worker| worker.set_handler(HandlerId(1), move |_| drop(inner.send(me, Tag(1), Vec::new()))));
        drop(shared.send(me, SendOptions::active(HandlerId(1), &[]), Vec::new()));
        let text = shared.wait_until(|worker| {
            std::iter::from_fn(|| worker.next_event()).find_map(|event| match event {
                PeerEvent::HandlerPanicked(_, _, text) => Some(text),
                _ => None,
            })
        });
        assert!(text.contains("its own handler"), "{text}");
        shared.with(|worker| worker.remove_handler(HandlerId(1)));
        assert_no_receive_is_posted(&shared, me);
    }));
}

/// A receive that is still posted would take the first of the two messages.
fn assert_no_receive_is_posted(shared: &SharedWorker, me: PeerId) {
    let receive = shared.recv(Tag(1), vec![0]);
    [1, 2].into_iter().for_each(|byte| drop(shared.send(me, Tag(1), vec![byte])));
    assert_eq!(receive.wait().into_vec().unwrap(), [1]);
    assert_eq!(shared.recv(Tag(1), vec![0]).wait().into_vec().unwrap(), [2]);
}

/// An empty message that owns an operation.
struct Holder {
    _operation: Operation,
}

impl Pack for Holder {
    fn packed_len(&self) -> usize {
        0
    }

    fn pack(&mut self, _: usize, _: &mut [u8]) -> Result<(), CallbackError> {
        Ok(())
    }
}

#[test]
fn an_operation_may_be_dropped_under_the_lock() {
    join(spawn(|| {
        let (shared, me) = shared();
        let receive = shared.recv(Tag(1), vec![0]);
        shared.with(|_| drop(receive));
        assert_no_receive_is_posted(&shared, me);

        let mut receive = Some(shared.recv(Tag(1), vec![0]));
        shared.with(|worker| worker.set_handler(HandlerId(1), move |_| drop(receive.take())));
        shared.send(me, SendOptions::active(HandlerId(1), &[]).synchronous(), Vec::new()).wait().result().unwrap();
        assert_no_receive_is_posted(&shared, me);

        let holder = Holder { _operation: shared.recv(Tag(1), vec![0]) };
        drop(shared.send(me, Tag(2), Buffer::Pack(Box::new(holder))));
        shared.recv(Tag(2), Vec::new()).wait().result().unwrap();
        assert_no_receive_is_posted(&shared, me);
    }));
}
