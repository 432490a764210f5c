//! What a device does beyond the conformance suite, on whichever ports there are.

mod common;

use std::sync::atomic::Ordering;

use common::{End, carry, check_carry, ends, on, ports};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use weftline::{Access, Atomic, Builder, ErrorKind, Tag};
use weftline_testkit::bytes;

/// Ends on the first port and on the last, which have met.
fn connected(with: impl Fn(Builder) -> Builder) -> Option<[End; 2]> {
    let (Some(first), Some(last)) = (ports().first(), ports().last()) else {
        common::skip();
        return None;
    };
    let mut ends = ends([first, last].map(|port| with(on(port))));
    check_carry(&mut ends, 8);
    Some(ends)
}

#[test]
fn puts_gets_and_device_atomics_need_no_progress_at_the_target() {
    for limit in ["1MiB", "4k"] {
        let Some([End { mut worker, peer }, target]) =
            connected(|builder| builder.set("WEFTLINE_VERBS_MAX_TRANSFER", limit))
        else {
            return;
        };
        let access = Access::READ | Access::WRITE | Access::DEVICE_ATOMIC;
        let memory = target.worker.context().allocate(1 << 20, access).unwrap();
        let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
        for len in [1, 220, 221, 9000, 700_001] {
            let (data, mut back) = (bytes(1, len), vec![0; len]);
            worker.put(peer, key.at(9), &data).and_then(|()| worker.get(peer, key.at(9), &mut back)).unwrap();
            let mut there = vec![0; len];
            memory.read(9, &mut there).unwrap();
            assert!(back == data && there == data, "{len} bytes");
        }
        let steps = [
            Atomic::add(12u64),
            Atomic::or(1 << 40 | 1),
            Atomic::and(1 << 40 | 6),
            Atomic::xor(7),
            Atomic::swap(5),
            Atomic::compare_swap(4, 0),
            Atomic::compare_swap(5, 77),
        ];
        let olds = steps.map(|atomic| worker.fetch_atomic(peer, key.at(0), atomic).unwrap());
        assert_eq!(olds, [0, 12, 1 << 40 | 13, 1 << 40 | 4, 1 << 40 | 3, 5, 5]);
        assert_eq!(memory.atomic_u64(0).unwrap().load(Ordering::SeqCst), 77);
        let counters = worker.endpoint(peer).unwrap().counters();
        assert_eq!((counters.native_accesses, counters.emulated_accesses), (17, 0));
    }
}

#[test]
fn a_key_that_is_revoked_in_the_middle_of_a_get_fails_that_get_alone() {
    let Some(mut ends) = connected(|builder| builder) else { return };
    for delay in [0, 3, 30, 100] {
        let [End { worker, peer }, target] = &mut ends;
        let memory = target.worker.context().register(vec![7; 32 << 20], Access::READ).unwrap();
        let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
        let get = worker.get_owned(*peer, key.at(0), vec![0; 32 << 20], 0);
        let completion = std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(delay));
                memory.revoke();
            });
            target.serve_during(|| worker.wait(get)).unwrap()
        });
        match completion.result() {
            Ok(_) => assert!(completion.into_vec().unwrap() == vec![7; 32 << 20]),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Revoked, "{error}"),
        }
        check_carry(&mut ends, 1 << 20);
    }
}

/// With `DEVICE_ATOMIC` the other two are refused, and with `ATOMIC` all three share the CPU's atomics.
#[test]
fn one_counter_stays_exact_under_shm_verbs_and_tcp_peers_at_once() {
    const EACH: u64 = 300;
    let Some(port) = ports().first() else { return common::skip() };
    let context = |transports| {
        on(port).set("WEFTLINE_TRANSPORTS", transports).set("WEFTLINE_TCP_IF_INCLUDE", "lo").build().unwrap()
    };
    for (access, counted) in [(Access::ATOMIC, 4), (Access::DEVICE_ATOMIC, 2)] {
        let mut worker = context("shm,verbs,tcp").worker().unwrap();
        let (memory, address) = (worker.context().allocate(8, access).unwrap(), worker.address().clone());
        let count = |transport| {
            let mut worker = context(transport).worker().unwrap();
            let (peer, key) = (worker.add_peer(&address), worker.context().unpack_key(&memory.pack_key()).unwrap());
            let values: Result<Vec<u64>, _> =
                (0..EACH).map(|_| worker.fetch_atomic(peer, key.at(0), Atomic::add(1u64))).collect();
            values
                .inspect_err(|error| {
                    assert!(error.kind() == ErrorKind::NotPermitted && transport != "verbs", "{error}")
                })
                .unwrap_or_default()
        };
        let peer = worker.add_peer(&address);
        let mut values: Vec<u64> = End { worker, peer }.serve_during(|| {
            std::thread::scope(|scope| {
                let threads = ["shm", "verbs", "verbs", "tcp"].map(|transport| scope.spawn(move || count(transport)));
                threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
            })
        });
        values.sort_unstable();
        assert!(values.into_iter().eq(0..counted * EACH));
    }
}

/// The last policy is the control: a cache that is not told does send the old pages, so the others do have to be told.
#[test]
fn memory_that_is_mapped_again_is_never_sent_stale() {
    const LEN: usize = 1 << 20;
    let pins_pages = weftline_connectx::counters().is_err();
    for (policy, tells) in [("none", false), ("invalidate", true), ("userfaultfd", false), ("invalidate", false)] {
        let (Some(first), Some(last)) = (ports().first(), ports().last()) else { return common::skip() };
        // The receiver's buffers come from the allocator, which tells nobody, so that end caches nothing.
        // SAFETY: only the control breaks the promise, and there the device merely reads the old pages.
        let sender = unsafe { on(first).allow_invalidate_cache() }.set("WEFTLINE_VERBS_CACHE", policy);
        let mut ends = ends([sender, on(last).set("WEFTLINE_VERBS_CACHE", "none")]);
        // SAFETY: each mapping is a fresh one, or replaces the first, and no slice outlives its round.
        let fresh = (0..4).scan(std::ptr::null_mut(), |start, round| unsafe {
            if tells {
                ends[0].worker.context().invalidate((*start as *const u8).wrapping_add(LEN - 1), 1);
            }
            let flags = if round == 0 { MapFlags::PRIVATE } else { MapFlags::PRIVATE | MapFlags::FIXED };
            match round {
                1 => rustix::mm::madvise(*start, LEN, Advice::LinuxDontNeed).unwrap(),
                _ => {
                    *start = rustix::mm::mmap_anonymous(*start, LEN, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap()
                }
            }
            let message = std::slice::from_raw_parts_mut(start.cast::<u8>(), LEN);
            message.copy_from_slice(&bytes(round, LEN));
            Some(carry(&mut ends, message).unwrap() == message)
        });
        let stale = pins_pages && (policy, tells) == ("invalidate", false);
        assert_eq!(fresh.collect::<Vec<_>>(), [true, !stale, !stale, !stale], "{policy}");
    }
}

/// The second round is the control: it shows that the first round's registrations were kept.
#[test]
fn registrations_within_registered_memory_last_until_it_is_revoked() {
    const LEN: usize = 40_000;
    let Some(mut ends) = connected(|builder| builder.set("WEFTLINE_VERBS_CACHE", "none")) else { return };
    let pins_pages = weftline_connectx::counters().is_err();
    let map = |at, flags| {
        // SAFETY: it makes a fresh mapping, or replaces one of which no slice is in use.
        unsafe { rustix::mm::mmap_anonymous(at, LEN, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | flags) }
    };
    for registered in [0, 1] {
        let starts = [(); 2].map(|()| map(std::ptr::null_mut(), MapFlags::empty()).unwrap());
        let context = ends[registered].worker.context();
        // SAFETY: the addresses stay mapped, and no peer gets the key.
        let mut memory = Some(unsafe { context.register_raw(starts[registered].cast(), LEN, Access::READ) }.unwrap());
        let fresh = [0, 1, 2].map(|round| {
            memory.take_if(|_| round == 2);
            if round > 0 {
                map(starts[registered], MapFlags::FIXED).unwrap();
            }
            // SAFETY: both are mapped, and the slices end with the round.
            let [message, room] =
                starts.map(|start| unsafe { std::slice::from_raw_parts_mut(start.cast::<u8>(), LEN) });
            message.copy_from_slice(&bytes(round, LEN));
            let [from, to] = &mut ends;
            std::thread::scope(|scope| {
                scope.spawn(|| from.worker.send(from.peer, Tag(1), &*message).unwrap());
                to.worker.recv(Tag(1), &mut *room).unwrap();
            });
            room == message
        });
        assert_eq!(fresh, [true, !pins_pages, true], "end {registered}");
    }
}

#[test]
fn a_forked_child_that_writes_and_exits_changes_nothing_for_its_parent() {
    let Some([End { mut worker, peer }, target]) = connected(|builder| builder) else { return };
    let memory = target.worker.context().register(vec![1; 100_000], Access::ALL).unwrap();
    let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
    assert!(common::fact(worker.context(), "fork").starts_with("safe"));
    let (mut gate, opener) = std::io::pipe().unwrap();
    // SAFETY: the child makes only system calls.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(opener);
        // SAFETY: as above.
        unsafe { libc::_exit(std::io::Read::read(&mut gate, &mut [0]).map_or(1, |_| 0)) };
    }
    // While the child lives, a write would move the parent to a copy of the page, away from the device.
    memory.write(0, &[2; 100_000]).unwrap();
    worker.put(peer, key.at(50_000), &[3; 50_000]).unwrap();
    let mut seen = vec![0; 100_000];
    worker.get(peer, key.at(0), &mut seen).unwrap();
    drop(opener);
    // SAFETY: the status is not asked for.
    assert_eq!(unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) }, child);
    assert!(seen == [[2; 50_000], [3; 50_000]].concat() && memory.into_vec() == seen);
}

/// It needs no device: the refusal is the same on every host.
#[test]
fn safe_code_cannot_choose_the_cache_that_it_must_invalidate() {
    let refused = |context: weftline::Result<weftline::Context>| {
        let error = context.unwrap_err();
        assert!(error.kind() == ErrorKind::Setting && error.to_string().contains("allow_invalidate_cache"), "{error}");
    };
    if common::role().is_some() {
        return refused(weftline::context());
    }
    let builder = |transport| weftline::builder().set("WEFTLINE_TRANSPORTS", transport);
    refused(builder("verbs").set("WEFTLINE_VERBS_CACHE", "Invalidate").build());
    // SAFETY: no operation is made on the context.
    unsafe { builder("verbs").allow_invalidate_cache() }.set("WEFTLINE_VERBS_CACHE", "invalidate").build().unwrap();
    let output = common::again("from the environment").env("WEFTLINE_VERBS_CACHE", "invalidate").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_setting_that_fits_nothing_is_named() {
    let Some(port) = ports().first() else { return common::skip() };
    let error = on("nonesuch0").build().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Setting && error.to_string().contains(port.split(':').next().unwrap()),
        "{error}"
    );
    let error = on(port).set("WEFTLINE_VERBS_GID_INDEX", "200").build().unwrap().worker().unwrap_err();
    assert!(error.to_string().contains("entry 200 of its GID table is empty"), "{error}");
}
