//! What the device does while a peer makes no progress, and what happens where memory cannot be pinned.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use weftline::{Access, ErrorKind, Memory, PeerId, RemoteKey, Request, Tag, Worker};
use weftline_testkit::bytes;

use super::{
    FLUSH_KEY_SHIFT, PATIENCE, again, assert_passed, builder, deliver, finish, on_each_provider, role, until, worker,
};

fn share(owner: &Worker, user: &Worker, len: usize, access: Access) -> (Memory, RemoteKey) {
    let memory = owner.context().register(vec![0; len], access).unwrap();
    let key = user.context().unpack_key(&memory.pack_key()).unwrap();
    (memory, key)
}

fn emulated(worker: &mut Worker, peer: PeerId) -> u64 {
    worker.endpoint(peer).unwrap().counters().emulated_accesses
}

/// Waits for a request while no other worker makes progress.
fn alone(worker: &mut Worker, request: Request) -> Vec<u8> {
    let completion = worker.wait_timeout(request, PATIENCE).unwrap().expect("it needs the peer's progress");
    completion.result().unwrap();
    completion.into_vec().unwrap()
}

#[test]
fn puts_gets_and_large_receives_need_no_progress_from_the_other_side() {
    on_each_provider(|provider| {
        let mut workers = [0, 1].map(|device| worker(provider, device, &[]));
        let [caller, called] = &mut workers;
        deliver(caller, called, 1);
        // On two CPUs soft-RoCE may repeat a finished read. Were its memory gone, the next read would be refused.
        let mut registered = Vec::new();
        for _ in 0..2 {
            let [active, passive] = &mut workers;
            let peer = active.add_peer(passive.address());
            for (len, access) in [(1, Access::WRITE), (20_000, Access::ALL), (1_200_000, Access::ALL)] {
                let (memory, key) = share(passive, active, len, access);
                let put = active.put_owned(peer, key.at(0), bytes(2, len), 0);
                alone(active, put);
                let mut landed = vec![0; len];
                memory.read(0, &mut landed).unwrap();
                assert!(landed == bytes(2, len));
                if access.allows(Access::READ) {
                    let get = active.get_owned(peer, key.at(0), vec![0; len], 0);
                    assert!(alone(active, get) == bytes(2, len));
                }
                registered.push(memory);
            }
            let back = passive.add_peer(active.address());
            let sent = passive.send_owned(back, Tag(2), bytes(3, crate::FETCH_FROM), 0);
            passive.progress();
            let received = active.recv_owned(Tag(2), vec![0; crate::FETCH_FROM], 0);
            assert!(alone(active, received) == bytes(3, crate::FETCH_FROM));
            alone(passive, sent);
            workers.reverse();
        }
    });
}

#[test]
fn the_device_serves_again_after_each_refusal() {
    on_each_provider(|provider| {
        let [mut active, mut passive] = [0, 1].map(|device| worker(provider, device, &[]));
        let peer = deliver(&mut active, &mut passive, 1);
        let [(_good, good_key), (bad, bad_key)] = [(); 2].map(|()| share(&passive, &active, 8, Access::ALL));
        bad.revoke();
        for round in 0..4 {
            let start = [Worker::put_owned, Worker::get_owned][round % 2];
            let refused = start(&mut active, peer, bad_key.at(0), vec![1; 8], 0);
            assert_eq!(finish(&mut active, refused, &mut passive).result().unwrap_err().kind(), ErrorKind::Revoked);
            until(|| {
                let (before, put) =
                    (emulated(&mut active, peer), active.put_owned(peer, good_key.at(0), vec![1; 8], 0));
                finish(&mut active, put, &mut passive).result().unwrap();
                (emulated(&mut active, peer) == before).then_some(())
            });
        }
        assert_eq!(bad.into_vec(), [0; 8]);
    });
}

/// On iWARP a write completes once it has left, so only the read behind it says that it has arrived.
#[test]
fn a_put_is_not_done_when_the_read_behind_it_fails() {
    on_each_provider(|provider| {
        let [mut active, mut passive] = [0, 1].map(|device| worker(provider, device, &[]));
        FLUSH_KEY_SHIFT.set(4096);
        let peer = deliver(&mut active, &mut passive, 1);
        FLUSH_KEY_SHIFT.set(0);
        let (memory, key) = share(&passive, &active, 8, Access::ALL);
        let put = active.put_owned(peer, key.at(0), vec![1; 8], 0);
        // A refused read sends the put to the target's worker. If the connection just ends, the put is in doubt.
        match finish(&mut active, put, &mut passive).result() {
            Ok(_) => assert_eq!((emulated(&mut active, peer), memory.into_vec()), (1, vec![1; 8])),
            Err(error) => assert!(error.is_outcome_unknown(), "{error}"),
        }
        assert_eq!(active.endpoint(peer).unwrap().counters().native_accesses, 0);
    });
}

/// Were the first put made again because the second is refused, it would need the target's progress, and land twice.
#[test]
fn a_put_is_fenced_before_another_key_can_be_refused() {
    on_each_provider(|provider| {
        let [mut active, mut passive] = [0, 1].map(|device| worker(provider, device, &[]));
        let peer = deliver(&mut active, &mut passive, 1);
        let [(_good, good_key), (bad, bad_key)] = [(); 2].map(|()| share(&passive, &active, 8, Access::ALL));
        bad.revoke();
        let [first, second, refused] =
            [&good_key, &good_key, &bad_key].map(|key| active.put_owned(peer, key.at(0), vec![1; 8], 0));
        alone(&mut active, first);
        alone(&mut active, second);
        assert_eq!(finish(&mut active, refused, &mut passive).result().unwrap_err().kind(), ErrorKind::Revoked);
    });
}

/// Soft-RoCE seldom gives a key again, so the conformance suite cannot show this there.
#[test]
fn the_device_gets_no_later_memory_at_the_address_of_a_revoked_key() {
    on_each_provider(|provider| {
        let [mut active, mut passive] = [0, 1].map(|device| worker(provider, device, &[]));
        let peer = deliver(&mut active, &mut passive, 1);
        let mut buffer = vec![0; 8];
        for round in 0..2 {
            let memory = passive.context().register(buffer, Access::ALL).unwrap();
            let key = active.context().unpack_key(&memory.pack_key()).unwrap();
            let put = active.put_owned(peer, key.at(0), vec![1 + round; 8], 0);
            finish(&mut active, put, &mut passive).result().unwrap();
            buffer = memory.into_vec();
            assert_eq!((emulated(&mut active, peer), &buffer[..]), (round.into(), &[1 + round; 8][..]));
        }
        // A send that finishes revokes nothing, so its buffer is read by the device again.
        let mut message = bytes(1, crate::FETCH_FROM);
        for _ in 0..2 {
            let sent = active.send_owned(peer, Tag(2), message, 0);
            active.progress();
            let received = passive.recv_owned(Tag(2), vec![0; crate::FETCH_FROM], 0);
            assert!(alone(&mut passive, received) == bytes(1, crate::FETCH_FROM));
            message = finish(&mut active, sent, &mut passive).into_vec().unwrap();
        }
    });
}

/// It runs in a process of its own, where nothing else is freed meanwhile.
#[test]
fn transfers_push_no_block_out_of_the_quarantine() {
    let Some(provider) = role() else { return on_each_provider(|provider| assert_passed(again(provider).output())) };
    let [mut sender, mut receiver] = [0, 1].map(|device| worker(&provider, device, &[]));
    deliver(&mut sender, &mut receiver, crate::FETCH_FROM);
    let before = crate::dat::blocks_in_quarantine();
    deliver(&mut sender, &mut receiver, crate::FETCH_FROM);
    assert_eq!(crate::dat::blocks_in_quarantine(), before);
}

#[test]
fn the_key_of_another_context_never_reaches_a_device() {
    on_each_provider(|provider| {
        let [mut active, mut passive, third] = [0, 1, 1].map(|device| worker(provider, device, &[]));
        let peer = deliver(&mut active, &mut passive, 1);
        let [(_theirs, their_key), (foreign, foreign_key)] =
            [&passive, &third].map(|owner| share(owner, &active, 8, Access::ALL));
        let refused = active.put_owned(peer, foreign_key.at(0), vec![1; 8], 0);
        // Behind a refusal by the device, this would need the peer's progress.
        let put = active.put_owned(peer, their_key.at(0), vec![1; 8], 0);
        alone(&mut active, put);
        assert_eq!(finish(&mut active, refused, &mut passive).result().unwrap_err().kind(), ErrorKind::Revoked);
        assert_eq!(foreign.into_vec(), [0; 8]);
        assert_eq!(
            passive.context().register(vec![0; 8], Access::DEVICE_ATOMIC).unwrap_err().kind(),
            ErrorKind::Unavailable
        );
    });
}

#[test]
fn a_sleeper_stays_asleep_until_a_call_or_a_message_comes() {
    on_each_provider(|provider| {
        let [mut waker, mut sleeper] =
            [0, 1].map(|device| worker(provider, device, &[("WEFTLINE_UDAPL_PEER_TIMEOUT", "1h")]));
        let (descriptor, peer) =
            (sleeper.descriptor().unwrap().try_clone_to_owned().unwrap(), waker.add_peer(sleeper.address()));
        let wakes = |limit: Duration| {
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit.try_into().unwrap())).unwrap() == 1
        };
        for _ in 0..3 {
            until(|| (sleeper.arm().unwrap() > PATIENCE && !wakes(Duration::from_millis(100))).then_some(()));
            let sent = waker.send_owned(peer, Tag(1), vec![1], 0);
            waker.progress();
            assert!(wakes(PATIENCE));
            finish(&mut waker, sent, &mut sleeper).result().unwrap();
        }
    });
}

#[test]
fn the_locked_memory_limit_costs_speed_or_is_named() {
    let Some(provider) = role() else { return on_each_provider(|provider| assert_passed(again(provider).output())) };
    let limit = |bytes| setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: Some(8 << 20) }).unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    limit(8 << 20);
    let [mut active, mut passive, mut late] = [0, 1, 0].map(|device| worker(&provider, device, &[]));
    let (peer, len) = (deliver(&mut active, &mut passive, 1), 700_000);
    let (memory, key) = share(&passive, &active, len, Access::ALL);
    let put = active.put_owned(peer, key.at(0), vec![1], 0);
    alone(&mut active, put);

    limit(64 << 10);
    let put = active.put_owned(peer, key.at(0), bytes(2, len), 0);
    alone(&mut active, put);
    let get = active.get_owned(peer, key.at(0), vec![0; len], 0);
    assert!(alone(&mut active, get) == bytes(2, len) && memory.into_vec() == bytes(2, len));
    let (unpinned, key) = share(&passive, &active, len, Access::ALL);
    let put = active.put_owned(peer, key.at(0), bytes(3, len), 0);
    finish(&mut active, put, &mut passive).result().unwrap();
    assert!(emulated(&mut active, peer) == 1 && unpinned.into_vec() == bytes(3, len));
    deliver(&mut active, &mut passive, len);

    let peer = late.add_peer(passive.address());
    let request = late.send_owned(peer, Tag(1), vec![0], 0);
    let error = finish(&mut late, request, &mut passive).result().unwrap_err();
    assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains("ulimit -l"), "{error}");
    let why = builder(&format!("{provider}0")).build().unwrap().transports().remove(0).unavailable.unwrap();
    assert!(why.contains("the locked-memory limit is 65536"), "{why}");
}

/// The providers leave their pipes and sockets open. Ours and the device's are neither.
#[test]
fn no_descriptor_of_ours_or_of_a_device_outlasts_exec() {
    on_each_provider(|provider| {
        let [mut caller, mut called] = [0, 1].map(|device| worker(provider, device, &[]));
        deliver(&mut caller, &mut called, 1);
        called.descriptor().unwrap();
        let [own, inherited] = [std::process::id().to_string(), "self".into()].map(|process| {
            let listing = std::process::Command::new("ls").args(["-l", &format!("/proc/{process}/fd")]).output();
            String::from_utf8(listing.unwrap().stdout).unwrap()
        });
        for kind in ["anon_inode:", "/dev/infiniband"] {
            assert!(own.contains(kind) && !inherited.contains(kind), "{own}\n{inherited}");
        }
    });
}
