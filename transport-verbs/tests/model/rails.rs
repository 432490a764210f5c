//! Which ports a worker uses, and how they share its bytes.

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use weftline::Access;
use weftline_connectx::{Device, Fabric};

use crate::common::{self, End, check_carry, ends, ends_of};
use crate::{connect, counters, direct, is_on, lanes, log, primary, run};

fn of_speed(gigabits: u16) -> Device {
    Device { gigabits, ..Device::default() }
}

/// The bytes that each of the first two devices reads for a message of 4 MiB.
fn shares(ends: &mut [End; 2]) -> [u64; 2] {
    let before = counters().bytes;
    check_carry(ends, 4 << 20);
    [0, 1].map(|device| counters().bytes[device] - before[device])
}

#[test]
fn rails_share_a_large_message_by_their_speeds_and_a_far_slower_one_gets_none() {
    // It is one piece, so no rail has been measured when it is shared out.
    const LEN: usize = 3 << 19;
    if !is_on(Fabric::builder().with_devices(&[25, 100, 200].map(of_speed))) {
        return;
    }
    let mut ends = ends(["all"; 2].map(direct));
    connect(&mut ends, 3);
    check_carry(&mut ends, LEN);
    let mut lanes = lanes(&mut ends[1]);
    lanes.sort_by_key(|lane| lane.link_bandwidth);
    let quarter_mebibytes: Vec<_> = lanes.iter().map(|lane| (lane.bytes_received + (1 << 17)) >> 18).collect();
    assert_eq!(quarter_mebibytes, [0, 2, 4], "{lanes:#?}");
}

#[test]
fn of_equal_ports_those_with_the_lowest_numbers_are_used() {
    if common::role().is_none() {
        return assert!(run(Fabric::builder().devices(12), "").pins_after_fork_init > 0);
    }
    assert_eq!(common::ports(), (0..8).map(|number| format!("mlx5_{number}:1")).collect::<Vec<_>>());
}

#[test]
fn a_management_port_at_either_end_carries_neither_messages_nor_shares() {
    if !is_on(Fabric::builder().with_devices(&[200, 200, 200, 25].map(of_speed))) {
        return;
    }
    let mut ends = ends(["mlx5_3,mlx5_2", "mlx5_0,mlx5_1"].map(direct));
    connect(&mut ends, 2);
    let [slow, fast] = shares(&mut ends);
    assert!(slow < 1 << 10 && fast >= 4 << 20, "{slow} and {fast}");
    assert!(primary(&mut ends[0]).starts_with("mlx5_2") && primary(&mut ends[1]).starts_with("mlx5_1"));
}

/// A slow host only makes the measurements less telling, and so takes more messages.
#[test]
fn a_rail_that_delivers_less_than_its_port_says_gets_less() {
    let devices = [5_000, 0].map(|delivers| Device { delivers, ..Device::default() });
    if !is_on(Fabric::builder().with_devices(&devices)) {
        return;
    }
    let mut ends = ends(["all"; 2].map(direct));
    connect(&mut ends, 2);
    assert!((0..20).map(|_| shares(&mut ends)).any(|[slow, fast]| 4 * slow < fast));
}

#[test]
fn the_workers_of_a_cpu_spread_over_the_adapters_that_are_nearest_to_it() {
    if !is_on(Fabric::builder().gpu_node()) {
        return;
    }
    let (cpu, mut alone) = (sched_getcpu(), CpuSet::new());
    alone.set(cpu);
    sched_setaffinity(None, &alone).unwrap();
    let context = direct("all").build().unwrap();
    let mut pairs = [(); 4].map(|()| ends_of([&context; 2]));
    let mut workers_on = [0; 8];
    for ends in &mut pairs {
        connect(ends, 8);
        for end in ends {
            workers_on[primary(end)["mlx5_".len()..][..1].parse::<usize>().unwrap()] += 1;
        }
    }
    assert_eq!(workers_on, if cpu % 2 == 0 { [2, 2, 2, 2, 0, 0, 0, 0] } else { [0, 0, 0, 0, 2, 2, 2, 2] });
}

#[test]
fn two_qps_read_on_an_ndr_port_and_a_refusal_on_one_harms_nothing() {
    let Some(qps) = common::role() else {
        let readers =
            |gigabits, qps| run(Fabric::builder().with_devices(&[of_speed(gigabits); 2]), qps).bulk_queue_pairs;
        return assert_eq!([readers(200, "auto"), readers(400, "auto"), readers(400, "3")], [1, 2, 3]);
    };
    let mut ends = ends(["mlx5_0", "mlx5_1"].map(|port| direct(port).set("WEFTLINE_VERBS_RMA_QPS", &qps)));
    for _ in 0..3 {
        check_carry(&mut ends, 1 << 20);
    }
    let [target, End { worker, peer }] = &mut ends;
    let memory = target.worker.context().register(vec![0; 1 << 20], Access::ALL).unwrap();
    let (key, mut room) = (worker.context().unpack_key(&memory.pack_key()).unwrap(), vec![0; 1 << 20]);
    memory.revoke();
    let refusal = target.serve_during(|| worker.get(*peer, key.at(0), &mut room)).unwrap_err();
    assert_eq!(refusal.kind(), weftline::ErrorKind::Revoked);
    check_carry(&mut ends, 50_000);
}

#[test]
fn a_rail_that_cannot_be_made_is_named_and_keeps_no_other_out() {
    let limited = Device { locked_memory: 200 << 10, ..Device::default() };
    if !is_on(Fabric::builder().with_devices(&[Device::default(), limited, Device::default()])) {
        return;
    }
    let (log, mut ends) = (log(), ends(["all"; 2].map(direct)));
    connect(&mut ends, 2);
    assert!(log().contains("a rail is not used: mlx5 mlx5_1:1") && log().contains("ulimit -l"), "{}", log());
}
