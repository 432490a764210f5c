//! Doorbells, exported keys and firmware faults.

use weftline::{Access, Context, ErrorKind, Pattern, Tag};
use weftline_connectx::{Fabric, Fault};
use weftline_testkit::bytes;

use crate::common::{self, End, check_carry, ends, ends_of, fact};
use crate::{across, direct, run};

const THREADS: usize = 28;

fn each_thread<T: Send>(seats: Vec<T>, trade: impl Fn(&mut T, Tag, Vec<u8>) -> Vec<u8> + Sync) {
    let talk = |thread: u64, mut seat: T| {
        for len in 1..=300 {
            let message = bytes((thread / 2) << 16 | len as u64, len);
            assert!(trade(&mut seat, Tag(thread / 2), message.clone()) == message);
        }
    };
    std::thread::scope(|scope| (0..).zip(seats).for_each(|(thread, seat)| _ = scope.spawn(move || talk(thread, seat))));
}

fn talk_in_pairs(mode: &str) {
    let context = direct("mlx5_0").build().unwrap();
    if mode == "shared-worker" {
        let shared = ends_of([&context; 2]).map(|End { worker, peer }| (worker.into_shared().unwrap(), peer));
        return each_thread(shared.iter().cycle().take(THREADS).cloned().collect(), |(worker, peer), tag, message| {
            let receive = worker.recv(Pattern::tagged(tag).source(*peer), vec![0; 301]);
            worker.send(*peer, tag, message).wait().result().unwrap();
            receive.wait().into_vec().unwrap()
        });
    }
    let pair = |_| if mode == "worker-each" { ends_of([&context; 2]) } else { ends(["mlx5_0"; 2].map(direct)) };
    each_thread((0..THREADS / 2).flat_map(pair).collect(), |End { worker, peer }, tag, message| {
        let receive = worker.recv_owned(Pattern::tagged(tag).source(*peer), vec![0; 301], 0);
        worker.send(*peer, tag, &message).unwrap();
        worker.wait(receive).unwrap().into_vec().unwrap()
    });
}

/// A context rings one register in its test of itself, which its first worker then gets.
#[test]
fn threads_have_a_register_each_while_there_are_enough_and_tear_no_store_when_there_are_four() {
    if let Some(mode) = common::role() {
        return talk_in_pairs(&mode);
    }
    for (mode, plenty, scarce) in [("shared-worker", 2, 2), ("worker-each", 28, 4), ("context-each", 29, 29)] {
        let rung = [Fabric::builder(), Fabric::builder().registers(4)]
            .map(|fabric| run(fabric.yielding(true), mode).registers_rung);
        assert_eq!(rung, [plenty, scarce], "{mode}");
    }
}

#[test]
fn a_dropped_workers_register_is_used_again() {
    if common::role().is_none() {
        return assert_eq!(run(Fabric::builder().registers(4), "").registers_rung, 4);
    }
    let context = direct("mlx5_0").build().unwrap();
    for _ in 0..3 {
        let mut pairs = [(); 2].map(|()| ends_of([&context; 2]));
        pairs.iter_mut().for_each(|ends| check_carry(ends, 100));
        let own = pairs.as_flattened_mut().iter_mut().map(|end| end.paths()[0].contains("its own BlueFlame"));
        assert_eq!(own.collect::<Vec<_>>(), [true, true, true, false]);
    }
}

#[test]
fn every_queue_and_its_counter_wraps_round() {
    if common::role().is_none() {
        return assert!(run(Fabric::builder(), "").blueflame_copies > 1 << 16);
    }
    let [mut sender, mut receiver] = across();
    let len = |number: u64| [8, 8, 8, 8, 8, 50, 8, 190][number as usize % 8];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..66_000).for_each(|number| sender.worker.send(sender.peer, Tag(1), &bytes(number, len(number))).unwrap())
        });
        for number in 0..66_000 {
            let mut room = vec![0; len(number)];
            assert!(receiver.worker.recv(Tag(1), &mut room).is_ok() && room == bytes(number, len(number)));
        }
    });
}

/// A put finishes by a read through the target's flush key.
fn put_and_get(End { worker, peer }: &mut End, packed: &[u8], seed: u64) {
    let (key, mut back) = (worker.context().unpack_key(packed).unwrap(), vec![0; 300_000]);
    worker
        .put(*peer, key.at(5), &bytes(seed, back.len()))
        .and_then(|()| worker.get(*peer, key.at(5), &mut back))
        .unwrap();
    assert!(back == bytes(seed, back.len()) && worker.endpoint(*peer).unwrap().counters().emulated_accesses == 0);
}

#[test]
fn each_outcome_of_the_probe_is_reported_as_the_context_finds_it() {
    let Some(expected) = common::role() else {
        for (fault, expected) in [
            (Some(Fault::NoDevx), "unsupported: there are no indirect keys (no DEVX"),
            (Some(Fault::NoKsm), "unsupported: there are no indirect keys (no KSM)"),
            (Some(Fault::KeyCreationFails), "unsupported: the flush key could not be made"),
            (Some(Fault::XgvmiNotAdvertised), "unsupported: the firmware does not advertise XGVMI"),
            (Some(Fault::XgvmiRefused), "unsupported: the firmware advertises XGVMI and refuses it"),
            (None, "work"),
        ] {
            let counters =
                run(fault.into_iter().fold(Fabric::builder(), |fabric, fault| fabric.fault(fault)), expected);
            assert!(counters.pins_before_fork_init == 0 && counters.pins_after_fork_init > 0);
        }
        return;
    };
    let (reported, mut ends) = (fact(&direct("mlx5_1").build().unwrap(), "exported keys"), across());
    let context = ends[1].worker.context().clone();
    assert!(reported.starts_with(&expected) && fact(&context, "data path") == "direct", "{reported}");
    let has_flush_key = !expected.contains("indirect") && !expected.contains("could not");
    assert_eq!(weftline_connectx::counters().unwrap().live.devx_keys, 2 * u64::from(has_flush_key));
    check_carry(&mut ends, 8);
    let memory = context.allocate(400_000, Access::ALL).unwrap();
    put_and_get(&mut ends[0], &memory.pack_key(), 1);
    match memory.export_key() {
        Ok(_) => assert_eq!(reported, "work"),
        Err(error) => {
            assert!(error.kind() == ErrorKind::Unavailable && error.to_string().ends_with(&reported), "{error}")
        }
    }
}

#[test]
fn another_function_reaches_exported_memory_until_it_is_revoked() {
    if common::role().is_none() {
        return assert!(run(Fabric::builder().devices(3), "").doorbells > 0);
    }
    let (mut ends, host) = (across(), direct("mlx5_2").build().unwrap());
    check_carry(&mut ends, 8);
    let [memory, other] = [(); 2].map(|()| host.register(vec![0; 400_000], Access::ALL).unwrap());
    let ([client, importer], exported) = (&mut ends, memory.export_key().unwrap());
    let context: Context = importer.worker.context().clone();
    let imported = context.import(&exported).unwrap();
    put_and_get(client, &imported.pack_key(), 2);
    let secret = exported.len() - 36..exported.len() - 4;
    let guessed = [&exported[..secret.start], &other.export_key().unwrap()[secret]].concat();
    for wrong in [[&guessed[..], &weftline_core::checksum(&guessed)].concat(), exported[1..].into()] {
        assert_eq!(context.import(&wrong).unwrap_err().kind(), ErrorKind::Key);
    }
    assert!(imported.size() == 400_000 && memory.into_vec()[5..300_005] == bytes(2, 300_000));
    let key = client.worker.context().unpack_key(&imported.pack_key()).unwrap();
    let refusal = importer.serve_during(|| client.worker.put(client.peer, key.at(0), &[1])).unwrap_err();
    assert_eq!((refusal.kind(), context.import(&exported).unwrap_err().kind()), (ErrorKind::Revoked, ErrorKind::Key));
}

/// The importer's alias and the exporter's keys all come back with the numbers that they had.
#[test]
fn a_revoked_export_never_reaches_the_next_at_its_address() {
    if common::role().is_none() {
        return assert!(run(Fabric::builder().devices(3), "").doorbells > 0);
    }
    let (mut ends, host) = (across(), direct("mlx5_2").build().unwrap());
    check_carry(&mut ends, 8);
    let [client, importer] = &mut ends;
    let context = importer.worker.context().clone();
    let first = host.register(vec![0; 400_000], Access::ALL).unwrap();
    let old = context.import(&first.export_key().unwrap()).unwrap().pack_key();
    let second = host.register(first.into_vec(), Access::ALL).unwrap();
    let imported = context.import(&second.export_key().unwrap()).unwrap();
    put_and_get(client, &imported.pack_key(), 1);
    let old = client.worker.context().unpack_key(&old).unwrap();
    let put = importer.serve_during(|| client.worker.put(client.peer, old.at(0), &[1; 5]));
    assert_eq!(put.map_err(|error| error.kind()), Err(ErrorKind::Revoked));
    assert_eq!(second.into_vec()[..5], [0; 5]);
}

#[test]
fn a_driver_that_takes_no_iova_gives_peers_no_key() {
    if common::role().is_none() {
        return assert!(run(Fabric::builder().fault(Fault::NoIova), "").doorbells > 0);
    }
    let mut ends = across();
    check_carry(&mut ends, 1 << 20);
    let [End { worker, peer }, target] = &mut ends;
    let memory = target.worker.context().register(vec![0; 8], Access::ALL).unwrap();
    let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
    target.serve_during(|| worker.put(*peer, key.at(0), &[1; 8])).unwrap();
    assert_eq!((memory.into_vec(), worker.endpoint(*peer).unwrap().counters().emulated_accesses), (vec![1; 8], 1));
    assert!(fact(worker.context(), "one-sided operations").contains("iova"));
}

#[test]
fn without_blueflame_the_plain_doorbell_is_rung() {
    if common::role().is_none() {
        let counters = run(Fabric::builder().fault(Fault::NoBlueFlame), "");
        return assert!(counters.doorbells > 0 && counters.blueflame_copies == 0);
    }
    let mut ends = across();
    [8, 200, 1 << 20].into_iter().for_each(|len| check_carry(&mut ends, len));
    assert!(
        ends[0].paths()[0].ends_with("plain doorbells")
            && fact(ends[0].worker.context(), "doorbells").starts_with("plain")
    );
}

/// The test's longest message is more than these ports take.
#[test]
fn a_direct_path_that_fails_its_test_gives_way_to_plain_verbs() {
    if common::role().is_none() {
        return assert!(run(Fabric::builder().max_message(512), "").doorbells > 0);
    }
    let mut ends = across();
    check_carry(&mut ends, 100);
    let path = fact(ends[0].worker.context(), "data path");
    assert!(
        path.starts_with("plain verbs") && path.contains("length error") && ends[0].paths()[0].ends_with("verbs"),
        "{path}"
    );
}

#[test]
fn transfers_are_split_at_the_ports_longest_message() {
    if common::role().is_none() {
        return assert!(run(Fabric::builder().max_message(16 << 10), "").doorbells > 0);
    }
    let mut ends = across();
    check_carry(&mut ends, 3_000_001);
    let memory = ends[1].worker.context().allocate(400_000, Access::ALL).unwrap();
    put_and_get(&mut ends[0], &memory.pack_key(), 3);
}

#[test]
fn a_program_that_has_used_verbs_first_hears_that_fork_safety_came_too_late() {
    if common::role().is_none() {
        return assert!(run(Fabric::builder(), "").pins_before_fork_init > 0);
    }
    // SAFETY: the model has a device, and each object is destroyed after its last use.
    unsafe {
        let list = rdma_sys::ibv_get_device_list(std::ptr::null_mut());
        let context = rdma_sys::ibv_open_device(*list);
        rdma_sys::ibv_destroy_cq(rdma_sys::ibv_create_cq(context, 1, std::ptr::null_mut(), std::ptr::null_mut(), 0));
        rdma_sys::ibv_close_device(context);
        rdma_sys::ibv_free_device_list(list);
    }
    let mut ends = across();
    assert!(fact(ends[0].worker.context(), "fork").contains("RDMAV_FORK_SAFE=1"));
    check_carry(&mut ends, 8);
}
