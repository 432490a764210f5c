//! A revoked key reaches nothing, even where the device gives its number to the next registration at the same address.

use std::thread::yield_now;

use weftline::{Access, CallbackError, ErrorKind, Memory, RemoteKey, Tag};

use super::scenarios;
use crate::rank::{Rank, bytes};

scenarios! {
    2: an_aborted_send_never_delivers_what_its_buffer_sends_next,
    2: a_revoked_key_never_reaches_later_memory_at_its_address,
}

/// Long enough that every RDMA transport has the receiver's device read it.
const LONG: usize = 300_000;

const ABORTED: Tag = Tag(1);
const RESENT: Tag = Tag(2);
const SEEN: Tag = Tag(3);
const KEY: Tag = Tag(4);

/// Where a send's buffer lies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Home {
    Heap,
    /// The send's registration is cached.
    Registered,
    /// A receiver on this host maps it.
    Allocated,
}

/// The receiver holds the first message's key, and uses it only once the buffer is registered for the second.
fn an_aborted_send_never_delivers_what_its_buffer_sends_next(rank: &mut Rank) {
    rank.settle(rank.peer);
    for home in [Home::Heap, Home::Registered, Home::Allocated] {
        if rank.me == 0 {
            abort_and_send_again(rank, home);
        } else {
            receive_the_aborted_message_late(rank);
        }
        rank.settle(rank.peer);
    }
}

fn abort_and_send_again(rank: &mut Rank, home: Home) {
    let (peer, worker) = (rank.peer, &mut rank.worker);
    let (mut heap, mut allocated) = (vec![0; LONG], worker.context().allocate(LONG, Access::NONE).unwrap());
    let buffer = if home == Home::Allocated { allocated.bytes_mut().unwrap() } else { &mut heap };
    buffer.copy_from_slice(&bytes(1, LONG));
    let _memory = (home == Home::Registered).then(|| {
        // SAFETY: the buffer outlives the registration, and nothing accesses it through that: no peer gets the key.
        unsafe { worker.context().register_raw(buffer.as_mut_ptr(), LONG, Access::READ) }.unwrap()
    });
    let aborted: Result<(), CallbackError> = worker.scope(|scope| {
        scope.send(peer, ABORTED, &*buffer)?;
        while scope.probe(SEEN)?.is_none() {
            yield_now();
        }
        Err("on purpose".into())
    });
    assert_eq!(aborted.unwrap_err().to_string(), "on purpose");
    worker.recv(SEEN, &mut []).unwrap();
    buffer.copy_from_slice(&bytes(2, LONG));
    worker.send(peer, RESENT, &*buffer).unwrap();
}

fn receive_the_aborted_message_late(rank: &mut Rank) {
    let wait_for = |rank: &mut Rank, tag: Tag| {
        while rank.worker.probe(tag).unwrap().is_none() {
            yield_now();
        }
    };
    wait_for(rank, ABORTED);
    rank.worker.send(rank.peer, SEEN, &[]).unwrap();
    wait_for(rank, RESENT);
    let first = rank.worker.recv_owned(ABORTED, vec![0; LONG], 0);
    rank.expect(RESENT, 2, LONG);
    // A message that its sender has withdrawn may be gone altogether.
    rank.worker.cancel(first);
    let completion = rank.worker.wait(first).unwrap();
    match completion.result() {
        Ok(_) => assert!(completion.into_vec().unwrap() == bytes(1, LONG), "the aborted message has the new bytes"),
        Err(error) => assert_eq!(error.kind(), ErrorKind::Cancelled, "{error}"),
    }
}

fn a_revoked_key_never_reaches_later_memory_at_its_address(rank: &mut Rank) {
    rank.settle(rank.peer);
    for len in [64, LONG] {
        if rank.me == 0 {
            use_the_old_key_and_the_new(rank, len);
        } else {
            register_twice(rank, len);
        }
    }
}

fn register_twice(rank: &mut Rank, len: usize) {
    let share = |rank: &mut Rank, buffer: Vec<u8>| -> Memory {
        let memory = rank.worker.context().register(buffer, Access::ALL).unwrap();
        rank.worker.send(rank.peer, KEY, &memory.pack_key()).unwrap();
        rank.settle(rank.peer);
        memory
    };
    let first = share(rank, vec![0; len]);
    let address = first.as_ptr();
    let mut buffer = first.into_vec();
    assert!(buffer == bytes(1, len));
    buffer.fill(0);
    let second = share(rank, buffer);
    assert_eq!(second.as_ptr(), address);
    assert!(second.into_vec() == [vec![0; len - 1], vec![7]].concat(), "the old key has written the new memory");
}

fn use_the_old_key_and_the_new(rank: &mut Rank, len: usize) {
    let receive_key = |rank: &mut Rank| -> RemoteKey {
        let mut packed = [0; 1024];
        let status = rank.worker.recv(KEY, &mut packed).unwrap();
        rank.worker.context().unpack_key(&packed[..status.len]).unwrap()
    };
    let (peer, old) = (rank.peer, receive_key(rank));
    rank.worker.put(peer, old.at(0), &bytes(1, len)).unwrap();
    rank.settle(peer);
    let new = receive_key(rank);
    let put = rank.worker.put(peer, old.at(0), &bytes(2, len));
    assert_eq!(put.map_err(|error| error.kind()), Err(ErrorKind::Revoked), "a put with the old key");
    let get = rank.worker.get(peer, old.at(0), &mut vec![0; len]);
    assert_eq!(get.map_err(|error| error.kind()), Err(ErrorKind::Revoked), "a get with the old key");
    rank.worker.put(peer, new.at(len - 1), &[7]).unwrap();
    rank.settle(peer);
}
