//! Nothing waits without bound for other traffic, and nothing that a peer causes grows without bound.
//!
//! Each test runs over shared memory and over TCP, with all its workers on one thread. Verdicts rest on counts.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use weftline::{
    Access, Atomic, Buffer, Context, EndpointState, ErrorKind, HandlerId, Pattern, PeerId, SendOptions, Tag, Worker,
};

const MIB: usize = 1 << 20;
const DEFAULT_BUDGET: usize = 32 * MIB;
/// The credit that each connection has outside the budget.
const BASE_CREDIT: usize = 128 << 10;
/// What a message costs beyond its length.
const OVERHEAD: usize = 128;
const HANDLER: HandlerId = HandlerId(1);
/// After this long, a wait has hung.
const HANG: Duration = Duration::from_secs(240);

macro_rules! on_each_transport {
    ($($test:ident,)*) => {
        mod shm {
            $(#[test] fn $test() { super::$test(&super::open("shm")) })*
        }
        mod tcp {
            $(#[test] fn $test() { super::$test(&super::open("tcp")) })*
        }
    };
}

on_each_transport! {
    a_send_finishes_amid_the_peers_gets,
    a_large_send_finishes_amid_later_small_ones,
    a_receiver_that_always_finds_a_message_serves_its_other_peers,
    a_lone_sender_may_use_most_of_the_budget,
    idle_senders_give_their_credit_back,
    messages_of_departed_senders_count_against_the_budget,
    replies_to_a_client_that_never_reads_are_limited,
    cancelled_sends_leave_nothing_behind,
    atomics_of_an_initiator_that_never_reads_do_not_pile_up,
}

struct Counting;

thread_local!(static HEAP: Cell<isize> = const { Cell::new(0) });

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.set(HEAP.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.set(HEAP.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that `work` allocates on this thread, less those that it frees.
fn heap_growth(work: impl FnOnce()) -> isize {
    let before = HEAP.get();
    work();
    HEAP.get() - before
}

fn open(transport: &str) -> Context {
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", transport).set("WEFTLINE_TCP_IF_INCLUDE", "lo");
    // A worker that is dropped cannot wait for peers on its own thread.
    builder.set("WEFTLINE_LINGER", "0").build().unwrap()
}

fn workers<const N: usize>(context: &Context) -> [Worker; N] {
    std::array::from_fn(|_| context.worker().unwrap())
}

fn zeros(len: usize) -> Arc<[u8]> {
    vec![0; len].into()
}

/// Lets both workers make progress until `done` says so.
#[track_caller]
fn run_until(a: &mut Worker, b: &mut Worker, mut done: impl FnMut(&mut Worker, &mut Worker) -> bool) {
    let start = Instant::now();
    while !done(a, b) {
        assert!(start.elapsed() < HANG, "the workers hang");
        a.progress();
        b.progress();
    }
}

/// Returns once `b` has seen all that `a` has posted, and `a` has seen the answers.
fn round_trip(a: &mut Worker, b: &mut Worker) {
    const ECHO: HandlerId = HandlerId(2);
    let (report, echoes) = mpsc::channel();
    b.set_handler(ECHO, |mut message| message.reply(SendOptions::active(ECHO, b""), Vec::new()).unwrap());
    a.set_handler(ECHO, move |_| report.send(()).unwrap());
    let to = a.add_peer(b.address());
    a.send_owned(to, SendOptions::active(ECHO, b""), Vec::new(), u64::MAX);
    run_until(a, b, |_, _| echoes.try_recv().is_ok());
}

fn has_lane(worker: &mut Worker, peer: PeerId) -> bool {
    !worker.endpoint(peer).unwrap().report().lanes.is_empty()
}

/// Connects two workers. Returns the id that `a` has for `b`, and the one that `b` has for `a`.
fn connect(a: &mut Worker, b: &mut Worker) -> (PeerId, PeerId) {
    let (to_b, to_a) = (a.add_peer(b.address()), b.add_peer(a.address()));
    a.endpoint(to_b).unwrap().start_connect();
    run_until(a, b, |a, b| {
        if let EndpointState::Ended(error) = a.endpoint(to_b).unwrap().state() {
            panic!("cannot connect: {error}");
        }
        has_lane(a, to_b) && has_lane(b, to_a)
    });
    round_trip(a, b);
    run_until(a, b, |a, _| a.next_completion().is_some());
    (to_b, to_a)
}

/// Takes the worker's completions, and counts those of the context 0, which must have succeeded.
fn count_successes(worker: &mut Worker) -> usize {
    let completions = std::iter::from_fn(|| worker.next_completion()).filter(|completion| completion.context() == 0);
    completions.inspect(|completion| _ = completion.result().unwrap()).count()
}

struct Burst {
    posted: usize,
    /// The sends that finished with no receive.
    eager: usize,
}

/// Sends messages of `len` bytes with the tag 1, which nobody receives, until the credit has run out.
fn burst(sender: &mut Worker, receiver: &mut Worker, len: usize) -> Burst {
    const BATCH: usize = 64;
    let (to, payload) = (sender.add_peer(receiver.address()), zeros(len));
    let mut burst = Burst { posted: 0, eager: 0 };
    while burst.eager == burst.posted {
        assert!(burst.posted * len < 2 * DEFAULT_BUDGET, "the credit never runs out");
        for _ in 0..BATCH {
            sender.send_owned(to, Tag(1), payload.clone(), 0);
        }
        burst.posted += BATCH;
        round_trip(sender, receiver);
        burst.eager += count_successes(sender);
    }
    burst
}

/// Receives the messages of a burst.
fn receive_burst(sender: &mut Worker, receiver: &mut Worker, burst: &Burst, len: usize) {
    for _ in 0..burst.posted {
        receiver.recv_owned(Tag(1), Vec::with_capacity(len), 0);
    }
    let mut unfinished = 2 * burst.posted - burst.eager;
    run_until(sender, receiver, |sender, receiver| {
        unfinished -= count_successes(sender) + count_successes(receiver);
        unfinished == 0
    });
}

fn a_send_finishes_amid_the_peers_gets(context: &Context) {
    for len in [8, 32_000] {
        let [mut reader, mut owner] = workers(context);
        let (to_owner, to_reader) = connect(&mut reader, &mut owner);
        let memory = context.register(vec![0; MIB], Access::ALL).unwrap();
        let key = context.unpack_key(&memory.pack_key()).unwrap();
        reader.recv_owned(Tag(1), Vec::with_capacity(len), 1);
        for _ in 0..16 {
            reader.get_owned(to_owner, key.at(0), vec![0; MIB], 0);
        }
        let mut gets = 0;
        run_until(&mut reader, &mut owner, |reader, owner| {
            while let Some(completion) = reader.next_completion() {
                completion.result().unwrap();
                if completion.context() == 1 {
                    return true;
                }
                gets += 1;
                assert!(gets < 100, "a send of {len} bytes has waited for {gets} MiB of gets");
                if gets == 1 {
                    owner.send_owned(to_reader, Tag(1), zeros(len), 0);
                }
                reader.get_owned(to_owner, key.at(0), completion.into_vec().unwrap(), 0);
            }
            false
        });
    }
}

fn a_large_send_finishes_amid_later_small_ones(context: &Context) {
    let [mut sender, mut receiver] = workers(context);
    let (to, _) = connect(&mut sender, &mut receiver);
    receiver.set_handler(HANDLER, |_| {});
    // A list cannot be copied directly, so the bytes share the lane with the small sends.
    receiver.recv_owned(Tag(1), Buffer::List(vec![vec![0; MIB]; 2]), 0);
    sender.send_owned(to, Tag(1), zeros(2 * MIB), 1);
    let (small, mut passed) = (zeros(16 << 10), 0);
    for _ in 0..256 {
        sender.send_owned(to, SendOptions::active(HANDLER, b""), small.clone(), 0);
    }
    run_until(&mut sender, &mut receiver, |sender, _| {
        let completions: Vec<_> = std::iter::from_fn(|| sender.next_completion()).collect();
        for completion in &completions {
            passed += completion.result().unwrap().len;
            sender.send_owned(to, SendOptions::active(HANDLER, b""), small.clone(), 0);
        }
        assert!(passed < 100 * MIB, "a send of 2 MiB has waited for {} MiB of later sends", passed / MIB);
        completions.iter().any(|completion| completion.context() == 1)
    });
}

fn a_receiver_that_always_finds_a_message_serves_its_other_peers(context: &Context) {
    const MOST_RECEIVES: usize = 256;
    for form in ["a named receive", "a wildcard receive", "a wait"] {
        let [mut server, mut flooder, mut quiet] = workers(context);
        let (flooder_to, from_flooder) = connect(&mut flooder, &mut server);
        let (quiet_to, _) = connect(&mut quiet, &mut server);
        let served = Arc::new(AtomicBool::new(false));
        let flag = served.clone();
        server.set_handler(HANDLER, move |_| flag.store(true, Relaxed));
        for _ in 0..MOST_RECEIVES {
            flooder.send_owned(flooder_to, Tag(1), zeros(8), 0);
        }
        round_trip(&mut flooder, &mut server);
        while !quiet.try_send(quiet_to, SendOptions::active(HANDLER, b""), &[]).unwrap() {
            quiet.progress();
        }
        let mut receives = 0;
        while !served.load(Relaxed) {
            assert!(receives < MOST_RECEIVES, "{form} has found its message {receives} times, and served nobody");
            // The work on a message. It lets the coarse clock tick, and a slower machine only ticks more often.
            std::thread::sleep(Duration::from_millis(1));
            match form {
                "a named receive" => server.recv(Pattern::tagged(Tag(1)).source(from_flooder), &mut [0; 8]).unwrap(),
                "a wildcard receive" => server.recv(Tag(1), &mut [0; 8]).unwrap(),
                _ => {
                    server.recv_owned(Tag(1), Vec::with_capacity(8), 0);
                    server.wait_any(None).unwrap().result().unwrap()
                }
            };
            receives += 1;
        }
    }
}

fn a_lone_sender_may_use_most_of_the_budget(context: &Context) {
    let [mut sender, mut receiver] = workers(context);
    connect(&mut sender, &mut receiver);
    let eager = burst(&mut sender, &mut receiver, 1024).eager;
    assert!(eager * 1024 > 24 * MIB, "only {eager} messages of 1 KiB were eager");
    assert!(eager * (1024 + OVERHEAD) <= DEFAULT_BUDGET + BASE_CREDIT, "{eager} messages of 1 KiB were eager");
}

fn idle_senders_give_their_credit_back(context: &Context) {
    const LEN: usize = 16 << 10;
    let [mut receiver, mut late] = workers(context);
    let mut early: [Worker; 5] = workers(context);
    for sender in &mut early {
        connect(sender, &mut receiver);
        let burst = burst(sender, &mut receiver, LEN);
        receive_burst(sender, &mut receiver, &burst, LEN);
    }
    // An idle sender gives its credit back within a second.
    for _ in 0..30 {
        std::thread::sleep(Duration::from_millis(50));
        for worker in early.iter_mut().chain([&mut receiver]) {
            worker.progress();
        }
    }
    connect(&mut late, &mut receiver);
    let eager = burst(&mut late, &mut receiver, LEN).eager;
    assert!(eager * (LEN + OVERHEAD) >= DEFAULT_BUDGET / 2, "only {eager} messages of 16 KiB were eager");
}

fn messages_of_departed_senders_count_against_the_budget(context: &Context) {
    const LEN: usize = 16 << 10;
    const CLIENTS: usize = 12;
    let (mut server, mut eager) = (context.worker().unwrap(), 0);
    let growth = heap_growth(|| {
        for _ in 0..CLIENTS {
            let mut client = context.worker().unwrap();
            let (to, from) = connect(&mut client, &mut server);
            eager += burst(&mut client, &mut server, LEN).eager;
            client.endpoint(to).unwrap().start_close();
            run_until(&mut client, &mut server, |client, server| !has_lane(client, to) && !has_lane(server, from));
        }
    });
    let (held, bound) = (eager * (LEN + OVERHEAD), DEFAULT_BUDGET + CLIENTS * BASE_CREDIT);
    assert!(held <= bound, "the server holds {held} bytes of messages, and its bound is {bound}");
    // Buffers are rounded up.
    assert!(growth < 2 * bound as isize, "the server has grown by {growth} bytes");
    let waiting = std::iter::from_fn(|| server.claim_arrived(Tag(1)).unwrap()).count();
    assert!(waiting >= eager, "{waiting} of {eager} finished sends can be received");
}

/// Only over TCP does an eager message land in its receive piece by piece.
#[test]
fn a_message_that_was_cut_short_does_not_count_against_the_next_connection() {
    const LEN: usize = 1_000_000;
    let [mut server, mut client, mut other] = workers(&open("tcp"));
    // Another peer's message keeps the server's queue from ever being empty.
    let (other_to, _) = connect(&mut other, &mut server);
    other.send_owned(other_to, Tag(99), zeros(8), 0);
    round_trip(&mut other, &mut server);
    let (payload, mut cut) = (zeros(LEN), 0);
    for _ in 0..200 {
        let (to, from) = connect(&mut client, &mut server);
        let post = |client: &mut Worker, server: &mut Worker| {
            for _ in 0..24 {
                server.recv_owned(Pattern::tagged(Tag(1)).source(from), Vec::with_capacity(LEN), 0);
                client.send_owned(to, Tag(1), payload.clone(), 0);
            }
        };
        // The first messages earn the credit for the others.
        post(&mut client, &mut server);
        let mut arrived = 0;
        run_until(&mut client, &mut server, |_, server| {
            arrived += count_successes(server);
            arrived == 24
        });
        // More than the sockets hold, so that one is cut in the middle.
        post(&mut client, &mut server);
        while client.progress() {}
        client.endpoint(to).unwrap().abort();
        run_until(&mut client, &mut server, |_, server| !has_lane(server, from));
        while let Some(completion) = server.next_completion() {
            cut += usize::from(completion.result().is_err() && completion.status().is_some());
        }
        while client.next_completion().is_some() {}
        while let Ok(Some(claim)) = server.claim(Pattern::any_tag().source(from)) {
            server.discard(claim);
        }
        if cut == 80 {
            break;
        }
    }
    assert!(cut >= 2, "too few messages were cut short for the test to mean anything");
    connect(&mut client, &mut server);
}

fn replies_to_a_client_that_never_reads_are_limited(context: &Context) {
    /// Too long to be eager, so that no reply finishes before its receive.
    const LEN: usize = 2 * MIB;
    const REQUESTS: usize = 100;
    let [mut server, mut deaf, mut other] = workers(context);
    let (deaf_to, _) = connect(&mut deaf, &mut server);
    let (other_to, _) = connect(&mut other, &mut server);
    let ((report, outcomes), payload) = (mpsc::channel(), zeros(LEN));
    server.set_handler(HANDLER, move |mut request| {
        report.send(request.reply(Tag(1), payload.clone()).map_err(|error| error.kind())).unwrap();
    });
    let request = |client: &mut Worker, to: PeerId, server: &mut Worker| {
        assert!(client.try_send(to, SendOptions::active(HANDLER, b""), &[]).unwrap(), "an idle lane has no room");
        let start = Instant::now();
        loop {
            server.progress();
            if let Ok(outcome) = outcomes.try_recv() {
                return outcome;
            }
            assert!(start.elapsed() < HANG, "the request never arrives");
        }
    };
    let receive_reply = |client: &mut Worker, server: &mut Worker| {
        client.recv_owned(Tag(1), Vec::with_capacity(LEN), 0);
        run_until(client, server, |client, _| count_successes(client) == 1);
    };

    let answers: Vec<_> = (0..REQUESTS).map(|_| request(&mut deaf, deaf_to, &mut server)).collect();
    let accepted = answers.iter().take_while(|answer| answer.is_ok()).count();
    assert!((accepted * LEN).abs_diff(128 * MIB) <= LEN, "{accepted} replies of 2 MiB were accepted");
    assert!(answers[accepted..].iter().all(|&answer| answer == Err(ErrorKind::Limit)), "{answers:?}");

    assert_eq!(request(&mut other, other_to, &mut server), Ok(()));
    receive_reply(&mut other, &mut server);

    for _ in 0..accepted {
        receive_reply(&mut deaf, &mut server);
    }
    round_trip(&mut deaf, &mut server);
    assert!(deaf.probe(Tag(1)).unwrap().is_none(), "a reply that failed has arrived");
    assert_eq!(request(&mut deaf, deaf_to, &mut server), Ok(()));
    receive_reply(&mut deaf, &mut server);
}

fn cancelled_sends_leave_nothing_behind(context: &Context) {
    for is_connected in [false, true] {
        let [mut sender, mut silent] = workers(context);
        let (to, payload) = (sender.add_peer(silent.address()), zeros(1024));
        if is_connected {
            connect(&mut sender, &mut silent);
        }
        // These use up the first credit, and the rest of them stay at the head of the queue.
        for _ in 0..2 * BASE_CREDIT / payload.len() {
            sender.send_owned(to, Tag(1), payload.clone(), 0);
        }
        let mut post_and_cancel = |thousands: usize| {
            for _ in 0..thousands {
                for _ in 0..1000 {
                    let request = sender.send_owned(to, Tag(1), payload.clone(), 1);
                    assert!(sender.cancel(request), "a send has left without credit");
                }
                sender.progress();
                count_successes(&mut sender);
            }
        };
        post_and_cancel(10);
        let growth = heap_growth(|| post_and_cancel(1000));
        assert!(growth < 256 << 10, "a million cancelled sends left {growth} bytes; connected: {is_connected}");
    }
}

fn atomics_of_an_initiator_that_never_reads_do_not_pile_up(context: &Context) {
    const ATOMICS: u64 = 200_000;
    let [mut initiator, mut target] = workers(context);
    let (to, _) = connect(&mut initiator, &mut target);
    // The initiator cannot map this memory, so the target serves each atomic.
    let memory = context.register(vec![0; 8], Access::ALL).unwrap();
    let key = context.unpack_key(&memory.pack_key()).unwrap();
    let mut growth = 0;
    for _ in 0..ATOMICS / 100 {
        for _ in 0..100 {
            initiator.atomic(to, key.at(0), Atomic::add(1u64)).unwrap();
        }
        growth += heap_growth(|| while target.progress() {});
        assert!(growth < 8 * MIB as isize, "the target has grown by {growth} bytes");
    }
    run_until(&mut initiator, &mut target, |initiator, _| initiator.endpoint(to).unwrap().counters().unfinished == 0);
    round_trip(&mut initiator, &mut target);
    assert_eq!(memory.atomic_u64(0).unwrap().load(Relaxed), ATOMICS);
}
