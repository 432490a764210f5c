//! The programs of ibverbs-utils and perftest run unchanged.

use weftline_connectx::{Builder, Counters, Fabric, Fault};

use crate::support::{have, run};

/// Starts its arguments as a server on one device, and then as a client on the other. Each gives up a little before
/// `run` does.
const PAIR: &str = r#"
    ip link set lo up
    timeout 280 "$@" -d mlx5_0 &
    until ss -Hltn | grep -q .; do kill -0 $! || exit 1; sleep 0.01; done
    timeout 280 "$@" -d mlx5_1 127.0.0.1 || { kill $!; exit 1; }
    wait $!
"#;

fn pair(builder: Builder, tool: &str) -> Option<Counters> {
    let tool: Vec<_> = tool.split(' ').collect();
    if !have(tool[0], &format!("command -v {}", tool[0])) || !have("a network namespace", "unshare -n ss -l") {
        return None;
    }
    let (output, counters) = run(builder, &[&["unshare", "-n", "sh", "-c", PAIR, "sh"], &tool[..]].concat());
    assert!(!output.contains("invalid data"), "{output}");
    assert_eq!((counters.violations(), counters.unmapped_accesses), (0, 0), "{tool:?}");
    Some(counters)
}

fn rings_at_least(doorbells: u64, tool: &str) {
    let Some(counters) = pair(Fabric::builder(), tool) else { return };
    assert!(counters.doorbells >= doorbells, "{tool}: {counters:?}");
}

#[test]
fn devinfo_shows_the_devices_and_their_limits() {
    if have("ibverbs-utils", "command -v ibv_devinfo") {
        let (output, _) = run(Fabric::builder().devices(3).max_message(0x12000), &["ibv_devinfo", "-v"]);
        for line in ["PORT_ACTIVE", "ATOMIC_HCA", "0x12000", "fe80:0000:0000:0000:0200"] {
            assert_eq!(output.matches(line).count(), 3, "{line} in {output}");
        }
    }
}

#[test]
fn rc_pingpong_passes_polling_and_sleeping() {
    rings_at_least(400, "ibv_rc_pingpong -c -n 200 -s 20000");
    rings_at_least(400, "ibv_rc_pingpong -c -n 200 -s 16 -N -g 0");
    rings_at_least(2000, "ibv_rc_pingpong -c -n 1000 -e");
}

#[test]
fn rc_pingpong_outlasts_the_16_bit_indices() {
    rings_at_least(132_000, "ibv_rc_pingpong -n 66000 -s 8 -e");
}

#[test]
fn ud_pingpong_passes_with_and_without_a_routing_header() {
    rings_at_least(400, "ibv_ud_pingpong -c -n 200");
    rings_at_least(400, "ibv_ud_pingpong -c -n 200 -g 0 -e");
}

#[test]
fn srq_pingpong_passes() {
    rings_at_least(4000, "ibv_srq_pingpong -c -n 2000 -e");
}

#[test]
fn perftest_sends_writes_reads_and_updates() {
    for tool in ["ib_send_bw", "ib_write_bw", "ib_read_bw", "ib_atomic_bw", "ib_atomic_lat -A CMP_AND_SWAP"] {
        rings_at_least(500, &format!("{tool} -F -n 500"));
    }
    rings_at_least(200, "ib_write_lat -F -n 100");
}

#[test]
fn without_blueflame_only_plain_doorbells_ring() {
    let Some(counters) = pair(Fabric::builder().fault(Fault::NoBlueFlame), "ibv_rc_pingpong -c -e -n 100") else {
        return;
    };
    assert_eq!((counters.doorbells, counters.blueflame_copies), (200, 0));
}

#[test]
fn plain_registers_do_not_trap_and_still_deliver() {
    let Some(counters) = pair(Fabric::builder().plain_registers(true), "ibv_rc_pingpong -c -e -n 50") else { return };
    assert_eq!(counters.doorbells, 0);
}
