//! Keys and allocations leave some of `vm.max_map_count` to the rest of the process.
//!
//! The one test here uses up most of its process's mappings, so it has a process to itself.

use weftline::{Access, Context, ErrorKind};

/// Above this, filling the process would take too long.
const HIGHEST_LIMIT_TO_FILL: usize = 1 << 21;

fn open() -> Context {
    weftline::builder().set("WEFTLINE_TRANSPORTS", "shm").build().unwrap()
}

fn count_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// Takes `count` mappings for good. Pages with different rights cannot merge into one mapping.
fn take_mappings(count: usize) {
    // SAFETY: it only asks.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel chooses the address, and nothing else uses the pages.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), count * page, libc::PROT_NONE, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        for at in (0..count).step_by(2) {
            assert_eq!(libc::mprotect(start.byte_add(at * page), page, libc::PROT_READ), 0);
        }
    }
}

#[test]
fn keys_and_allocations_stop_short_of_the_limit() {
    let limit: usize = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap().trim().parse().unwrap();
    let (owner, initiator) = (open(), open());
    if limit <= HIGHEST_LIMIT_TO_FILL {
        take_mappings(limit - limit / 4 - 100 - count_mappings());
    }

    let first = owner.allocate(8, Access::ALL).unwrap();
    let copies: Vec<_> = (0..1000).map(|_| initiator.unpack_key(&first.pack_key()).unwrap()).collect();
    assert!(copies.iter().all(|key| key.local_pointer().is_some() && key.local_pointer() == copies[0].local_pointer()));
    if limit > HIGHEST_LIMIT_TO_FILL {
        return eprintln!("the rest was skipped: vm.max_map_count is {limit}");
    }

    // A key keeps its mapping after its memory is gone, so this takes no descriptors.
    let unpack_new = |_| initiator.unpack_key(&owner.allocate(8, Access::ALL).unwrap().pack_key()).unwrap();
    let mut keys: Vec<_> = (0..200).map(unpack_new).collect();
    assert!(keys[0].local_pointer().is_some() && keys[199].local_pointer().is_none());
    assert!(count_mappings() <= limit - limit / 4 + 20);

    // Memory that could not be mapped is served by its owner.
    let (mut worker, memory) = (owner.worker().unwrap(), owner.allocate(1, Access::ALL).unwrap());
    let (me, key) = (worker.add_peer(&worker.address().clone()), initiator.unpack_key(&memory.pack_key()).unwrap());
    worker.put(me, key.at(0), &[7]).unwrap();
    assert_eq!((key.local_pointer(), memory.into_vec()), (None, vec![7]));

    keys.clear();
    assert!(unpack_new(0).local_pointer().is_some());

    // The allocations that were granted earlier are used up first.
    take_mappings(limit / 8);
    let mut descriptors = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each call uses just the one structure.
    unsafe {
        assert_eq!(libc::getrlimit(libc::RLIMIT_NOFILE, &mut descriptors), 0);
        descriptors.rlim_cur = descriptors.rlim_max;
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &descriptors), 0);
    }
    let mut held = Vec::new();
    let error = loop {
        match owner.allocate(8, Access::ALL) {
            Ok(memory) => held.push(memory),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::Limit);
    assert!(error.to_string().contains("vm.max_map_count") || descriptors.rlim_max < limit as u64 / 16, "{error}");
    // Counting takes a descriptor.
    held.pop();
    assert!(count_mappings() < limit - limit / 16);
}
