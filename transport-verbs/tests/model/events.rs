//! Asynchronous events, on a fabric whose completions come late. `ci/rdma datagrams` runs these with datagrams alone
//! and with churn too.

use std::time::Duration;

use weftline::{Access, Tag};
use weftline_connectx::{Device, Fabric, Incident, inject};
use weftline_testkit::bytes;

use crate::common::{End, check_carry, ends, has_direct_peers};
use crate::{across, connect, counters, direct, is_on, primary, until, with_tcp};

fn late() -> weftline_connectx::Builder {
    Fabric::builder().latency(Duration::from_micros(300))
}

/// Connects two ends on so many rails, or by their datagram lane if they are not direct peers.
fn connect_rails(ends: &mut [End; 2], rails: usize) {
    if has_direct_peers() { connect(ends, rails) } else { check_carry(ends, 8) }
}

/// Messages of each kind go both ways, and each must arrive once and in order although the incident is among them.
fn stream_through(ends: &mut [End; 2], device: u8, incident: Incident) {
    let messages = || [100, 5000, 20_000, 600_000].into_iter().cycle().take(24).zip(0..);
    for (len, seed) in messages() {
        if seed == 12 {
            inject(device, incident);
        }
        for End { worker, peer } in &mut *ends {
            worker.send_owned(*peer, Tag(2), bytes(seed, len), 0);
            worker.progress();
        }
    }
    for _ in 0..2 {
        let [receiver, sender] = &mut *ends;
        sender.serve_during(|| {
            for (len, seed) in messages() {
                let mut room = vec![0; len];
                let status = receiver.worker.recv(Tag(2), &mut room).unwrap();
                assert!(status.len == len && room == bytes(seed, len), "message {seed}");
            }
        });
        ends.reverse();
    }
}

/// The retries would take hours, so only the event can end the lanes of the dead adapter.
#[test]
fn a_dead_adapter_gives_way_to_the_other_rail() {
    if !is_on(late()) {
        return;
    }
    let mut ends = ends([(); 2].map(|()| direct("mlx5_0,mlx5_1").set("WEFTLINE_VERBS_TIMEOUT", "1000s")));
    connect_rails(&mut ends, 2);
    stream_through(&mut ends, 0, Incident::Fatal);
    let [End { worker, peer }, target] = &mut ends;
    let unused = worker.endpoint(*peer).unwrap().report().unused;
    assert!(unused.iter().any(|path| path.reason.contains("mlx5_0:1 has had a fatal error")), "{unused:#?}");
    let memory = target.worker.context().register(vec![0; 8], Access::ALL).unwrap();
    let key = worker.context().unpack_key(&memory.pack_key()).unwrap();
    let mut put = || worker.put(*peer, key.at(0), &[1; 8]).unwrap();
    // Without a connection, the target's worker serves it.
    if has_direct_peers() {
        put()
    } else {
        target.serve_during(put)
    }
    assert_eq!(memory.into_vec(), [1; 8]);
}

#[test]
fn a_connection_outlives_a_new_lid_at_either_end() {
    if !is_on(late()) {
        return;
    }
    for (device, lid) in [(0, "LID 17"), (1, "LID 18")] {
        let mut ends = ends(["mlx5_0", "mlx5_1"].map(|port| with_tcp(direct(port))));
        connect_rails(&mut ends, 1);
        stream_through(&mut ends, device, Incident::NewLid);
        until(&mut ends, |ends| ends.iter_mut().all(|end| primary(end).contains(lid)));
    }
}

#[test]
fn a_port_that_comes_up_later_becomes_a_rail_at_both_ends() {
    if !is_on(late().with_devices(&[0, 1].map(|starts_down| Device { starts_down, ..Device::default() }))) {
        return;
    }
    let mut ends = ends(["all"; 2].map(direct));
    connect_rails(&mut ends, 1);
    stream_through(&mut ends, 1, Incident::PortUp);
    // Only direct peers are told of new ports.
    if !has_direct_peers() {
        return;
    }
    connect(&mut ends, 2);
    let before = counters().bytes[1];
    check_carry(&mut ends, 4 << 20);
    assert!(counters().bytes[1] - before > 100_000);
}

#[test]
fn a_halted_qp_is_destroyed_only_after_its_last_wqe_event() {
    if !is_on(late()) {
        return;
    }
    let mut ends = across();
    let idle = counters().live.queue_pairs;
    check_carry(&mut ends, 8);
    ends[0].worker.endpoint(ends[0].peer).unwrap().abort();
    until(&mut ends, |_| counters().live.queue_pairs == idle);
    assert_eq!(counters().undrained_queue_pairs, 0);
}
