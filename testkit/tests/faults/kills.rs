//! A server whose clients are killed at random moments, while others go on.

use std::alloc::{GlobalAlloc, Layout, System};
use std::process::Child;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};
use weftline::{ErrorKind, Pattern, PeerEvent, Tag, Worker};
use weftline_testkit::bytes;

use crate::partner::{descriptors, spawn, status, worker};

crate::tests! {
    ["shm", "tcp"]: killed_clients_harm_no_other_and_leave_nothing_behind,
    ["shm", "tcp"]: a_forgotten_peer_leaves_not_one_byte,
}

struct Counting;

/// The bytes on the heap.
static HEAP: AtomicIsize = AtomicIsize::new(0);

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// One of each way that a message can take.
const SIZES: [usize; 6] = [0, 40, 3000, 30_000, 300_000, 1_200_000];
/// Asks the server whether to go on. It answers with a byte if so.
const GO_ON: Tag = Tag(u64::MAX);

fn message(Tag(seed): Tag) -> Vec<u8> {
    bytes(seed, SIZES[seed as usize % SIZES.len()])
}

/// A client's `main`. A victim is killed within 16 ms of its start or of its first answer.
pub fn play(role: &str, worker: &mut Worker) {
    let Some((kind, address)) = role.split_once(':') else { return };
    let kill_soon = || {
        std::thread::spawn(|| {
            std::thread::sleep(Duration::from_micros(fastrand::u64(..16_384) >> fastrand::u32(..6)));
            kill_process(getpid(), Signal::KILL).unwrap();
        })
    };
    let (server, mut killer) = (worker.add_peer(&address.parse().unwrap()), None);
    if kind == "victim" && fastrand::u8(..4) == 0 {
        killer = Some(kill_soon());
    }
    loop {
        worker.send(server, GO_ON, &[]).unwrap();
        if worker.recv(Pattern::tagged(GO_ON).source(server), &mut [0]).unwrap().len == 0 {
            worker.endpoint(server).unwrap().close().unwrap();
            std::process::exit(0);
        }
        killer = killer.or_else(|| (kind == "victim").then(kill_soon));
        let tags = [(); 3].map(|()| Tag(fastrand::u64(..1 << 60)));
        for tag in tags {
            worker.send_owned(server, tag, message(tag), 0);
            worker.recv_owned(Pattern::tagged(tag).source(server), Vec::with_capacity(SIZES[5]), 0);
        }
        for _ in 0..2 * tags.len() {
            let completion = worker.wait_any(None).unwrap();
            assert!(message(completion.result().unwrap().tag) == completion.into_vec().unwrap());
        }
        if kind == "steady" {
            std::thread::sleep(Duration::from_millis(fastrand::u64(..20)));
        }
    }
}

/// The contexts of the server's operations.
const RECEIVE: u64 = 0;
const SEND: u64 = 1;

struct Server {
    worker: Worker,
    open: bool,
    peers: usize,
    unfinished: usize,
    /// Messages that were checked, operations that failed, and clients that did.
    counts: [usize; 3],
}

impl Server {
    fn step(&mut self) {
        self.worker.wait_for_activity(Some(Duration::from_millis(1)));
        while let Some(claim) = self.worker.claim_arrived(Pattern::any_tag()).unwrap() {
            let room = Vec::with_capacity(claim.status().len);
            self.worker.recv_owned(claim, room, RECEIVE);
            self.unfinished += 1;
        }
        while let Some(completion) = self.worker.next_completion() {
            self.unfinished -= 1;
            match completion.result() {
                Ok(status) if completion.context() == RECEIVE => {
                    let got = completion.into_vec().unwrap();
                    assert!(status.tag == GO_ON || got == message(status.tag), "a wrong byte");
                    let answer = if status.tag == GO_ON { vec![1; self.open.into()] } else { got };
                    self.worker.send_owned(status.peer, status.tag, answer, SEND);
                    self.unfinished += 1;
                    self.counts[0] += 1;
                }
                Ok(_) => {}
                Err(_) => self.counts[1] += 1,
            }
        }
        while let Some(event) = self.worker.next_event() {
            match event {
                PeerEvent::Arrived(_) => self.peers += 1,
                PeerEvent::Closed(peer) | PeerEvent::Failed(peer, _) => {
                    if let PeerEvent::Failed(_, error) = &event {
                        assert_eq!(error.kind(), ErrorKind::PeerFailed, "{error}");
                        self.counts[2] += 1;
                    }
                    self.peers = self.peers.saturating_sub(1);
                    self.worker.endpoint(peer).unwrap().forget();
                }
                _ => panic!("{event:?}"),
            }
        }
    }

    fn serve_until_it_ends(&mut self, mut client: Child) -> std::process::ExitStatus {
        loop {
            self.step();
            if let Some(status) = client.try_wait().unwrap() {
                return status;
            }
        }
    }

    /// Returns once every client has gone, and every operation has ended.
    fn outlive(&mut self, victims: usize) {
        let address = self.worker.address().clone();
        let start = |kind| spawn(&format!("{kind}:{address}"), "exec");
        self.open = true;
        let steady = [(); 2].map(|()| start("steady"));
        for _ in 0..victims {
            let status = self.serve_until_it_ends(start("victim"));
            assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(libc::SIGKILL));
        }
        self.open = false;
        steady.into_iter().for_each(|client| assert!(self.serve_until_it_ends(client).success()));
        while self.peers + self.unfinished > 0 || self.worker.progress() {
            self.step();
        }
    }
}

fn killed_clients_harm_no_other_and_leave_nothing_behind() {
    let mut server = Server { worker: worker(), open: true, peers: 0, unfinished: 0, counts: [0; 3] };
    let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().matches("memfd:").count();
    let (at_first, start, each) = ((descriptors(), mappings()), Instant::now(), if crate::is_full() { 200 } else { 8 });
    let heaps = [1, 2, 3, 4, 5].map(|part| {
        server.outlive(each);
        while (descriptors(), mappings()) != at_first {
            server.step();
        }
        let ([checked, ended, failed], heap) = (server.counts, HEAP.load(Ordering::Relaxed));
        eprintln!(
            "{} kills in {:.0?}: {failed} noticed, {ended} operations ended by them, {checked} messages checked; \
             {} descriptors, {heap} bytes of heap, {} KiB resident",
            part * each,
            start.elapsed(),
            at_first.0.len(),
            status("VmRSS:")
        );
        heap
    });
    assert!(server.counts[2] > 0);
    // The worker keeps a bounded pool of buffers, which one unlucky moment may fill. The test below counts bytes.
    assert!(heaps[4] < 8 << 20, "{heaps:?}");
}

/// Each caller gets some steps further than the last, from not at all to a whole message, and is then dropped.
fn a_forgotten_peer_leaves_not_one_byte() {
    let context = weftline::builder().set("WEFTLINE_LINGER", "0").build().unwrap();
    let (mut server, at_first) = (context.worker().unwrap(), descriptors());
    let mut heap_after = |rounds: usize| {
        for round in 0..rounds {
            let mut client = context.worker().unwrap();
            let (peer, address) = (client.add_peer(server.address()), client.address().clone());
            client.send_owned(peer, Tag(1), vec![1; 100], 0);
            for _ in 0..round % 8 {
                _ = (client.arm(), client.progress(), server.arm(), server.progress());
            }
            drop(client);
            if round % 100 == 99 {
                let gone = server.add_peer(&address);
                _ = server.endpoint(gone).unwrap().connect();
            }
            loop {
                server.wait_for_activity(Some(Duration::ZERO));
                _ = (server.arm(), server.progress());
                match server.next_event() {
                    Some(PeerEvent::Closed(peer) | PeerEvent::Failed(peer, _)) => {
                        server.endpoint(peer).unwrap().forget()
                    }
                    // One more is the server's own for sleeping.
                    None if descriptors().len() == at_first.len() + 1 => break,
                    _ => {}
                }
            }
        }
        HEAP.load(Ordering::Relaxed)
    };
    let (before, after) = (heap_after(2000), heap_after(800));
    // By then the list of the last 1,024 forgotten peers is full. Tables may grow by a step, where one byte for
    // each peer would be more.
    assert!(after - before < 800, "{before} bytes became {after}");
}
