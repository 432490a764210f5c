//! The behaviour of queues and keys. Most of the checks are in the driver.

use std::process::Command;

use weftline_connectx::{Counters, Fabric, Objects, counters};

use crate::support::{Driver, run};

static DRIVER: Driver = Driver::new("verbs");

/// Runs a scenario that uses the device correctly.
fn clean(scenario: &str) -> Option<Counters> {
    let (_, seen) = DRIVER.run(Fabric::builder(), scenario)?;
    assert_eq!((seen.violations(), seen.unmapped_accesses), (0, 0), "{seen:?}");
    Some(seen)
}

#[test]
fn keys_hold_to_their_bounds_rights_domain_and_lifetime() {
    clean("keys");
}

#[test]
fn atomics_work_on_aligned_words_in_host_order() {
    clean("atomics");
}

#[test]
fn a_send_waits_for_its_receive_as_long_as_it_was_told_to() {
    let Some(seen) = clean("not_ready") else { return };
    assert_eq!(seen.receiver_not_ready, 2);
}

#[test]
fn a_shared_queue_follows_its_free_list() {
    clean("shared_queue");
}

#[test]
fn a_short_message_arrives_in_its_completion_only_if_asked_for() {
    let Some(program) = DRIVER.program() else { return };
    for setting in ["0", "1"] {
        let variable = format!("MLX5_SCATTER_TO_CQE={setting}");
        assert_eq!(run(Fabric::builder(), &["env", &variable, program, "scatter"]).0, setting);
    }
}

#[test]
fn errors_break_the_connection_and_flush_it() {
    clean("errors");
}

#[test]
fn datagrams_name_their_source_or_are_dropped() {
    let Some(seen) = clean("datagrams") else { return };
    assert_eq!(seen.dropped_datagrams, 2);
}

#[test]
fn an_arming_fires_once_and_a_tidy_program_leaves_nothing() {
    let Some(seen) = clean("events") else { return };
    assert_eq!(seen.live, Objects::default());
}

#[test]
fn a_full_completion_queue_overruns() {
    let Some((_, seen)) = DRIVER.run(Fabric::builder(), "overrun") else { return };
    assert_eq!((seen.overruns, seen.violations()), (1, 1));
}

#[test]
fn the_order_of_fork_set_up_is_recorded() {
    let Some((first, late)) = clean("fork_init_first").zip(clean("fork_init_late")) else { return };
    assert_eq!((first.pins_before_fork_init, first.pins_after_fork_init), (0, 2));
    assert_eq!((late.pins_before_fork_init, late.pins_after_fork_init), (2, 0));
}

#[test]
fn a_forked_child_takes_nothing_with_it_and_leaks_are_counted() {
    let Some(seen) = clean("forked_child") else { return };
    let made = Objects { contexts: 1, channels: 1, pages: 2, domains: 1, regions: 1, ..Objects::default() };
    assert_eq!(seen.live, Objects { completion_queues: 1, queue_pairs: 1, ..made });
}

#[test]
fn killed_senders_leave_their_receiver_whole() {
    clean("killed_senders");
}

/// Runs itself again, on a fabric.
#[test]
fn a_process_reads_the_counters_of_its_own_fabric() {
    const DRIVER_PATH: &str = "CONNECTX_TEST_DRIVER";
    if let Ok(program) = std::env::var(DRIVER_PATH) {
        assert_eq!(counters().unwrap().live.regions, 0);
        assert!(Command::new(program).arg("fork_init_first").status().unwrap().success());
        assert_eq!(counters().unwrap().live.regions, 1);
    } else if let Some(program) = DRIVER.program() {
        let (variable, this) = (format!("{DRIVER_PATH}={program}"), std::env::current_exe().unwrap());
        let (_, seen) = run(Fabric::builder(), &["env", &variable, this.to_str().unwrap(), "reads_the_counters"]);
        assert_eq!(seen.live.regions, 1);
    }
}
