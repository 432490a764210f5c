//! A small send and receive allocates nothing, in any form, whether the receive is early or late.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use weftline::{Pattern, PeerId, Posted, Tag, Worker};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

fn pair(transport: &str) -> (Worker, PeerId, Worker, PeerId) {
    let context = weftline::builder()
        .set("WEFTLINE_TRANSPORTS", transport)
        .set("WEFTLINE_TCP_IF_INCLUDE", "lo")
        .set("WEFTLINE_SPIN", "1h")
        .build()
        .unwrap();
    let (mut a, mut b) = (context.worker().unwrap(), context.worker().unwrap());
    let (to_b, to_a) = (a.add_peer(b.address()), b.add_peer(a.address()));
    a.endpoint(to_b).unwrap().start_connect();
    while [(&mut a, to_b), (&mut b, to_a)]
        .into_iter()
        .any(|(worker, peer)| worker.endpoint(peer).unwrap().report().lanes.is_empty())
    {
        b.progress();
        a.progress();
    }
    (a, to_b, b, to_a)
}

#[test]
fn small_messages_allocate_nothing() {
    for transport in ["shm", "tcp"] {
        let (mut a, to_b, mut b, to_a) = pair(transport);
        let (message, mut room, mut owned) = ([7; 100], [0; 100], [vec![7; 100], vec![0; 100]]);
        let mut round = || {
            a.progress();
            a.send(to_b, Tag(1), &message).unwrap();
            b.recv(Pattern::tagged(Tag(1)).source(to_a), &mut room).unwrap();
            assert!(a.try_send(to_b, Tag(2), &message).unwrap());
            while b.probe(Tag(2)).unwrap().is_none() {}
            b.recv(Tag(2), &mut room).unwrap();
            let [outgoing, incoming] = std::mem::take(&mut owned);
            b.recv_owned(Tag(3), incoming, 0);
            a.send_owned(to_b, Tag(3), outgoing, 0);
            owned = [&mut a, &mut b].map(|worker| worker.wait_any(None).unwrap().into_vec().unwrap());
            a.scope(|scope| (0..3).try_for_each(|_| scope.send(to_b, Tag(4), &message).map(drop))).unwrap();
            b.scope(|scope| room.chunks_mut(100).try_for_each(|room| scope.recv(Tag(4), room).map(drop))).unwrap();
            for _ in 0..2 {
                // SAFETY: the room is left alone until the receive has finished.
                if let Posted::Pending(request) = unsafe { b.post_recv(Tag(4), &mut room, 0) }.unwrap() {
                    b.wait(request).unwrap();
                }
            }
        };
        assert!(allocations_in(|| (0..2000).for_each(|_| round())) > 0);
        // If this thread is held up, a lane counts as quiet, and putting it to rest does allocate.
        let fewest = (0..3).map(|_| allocations_in(|| (0..5000).for_each(|_| round()))).min();
        assert_eq!(fewest, Some(0), "over {transport}");
    }
}
