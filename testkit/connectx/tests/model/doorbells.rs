//! Each detector fires on a mutant, and none on correct code.

use std::process::Command;

use weftline_connectx::{Counters, Fabric, Fault};

use crate::support::{Driver, have};

static DRIVER: Driver = Driver::new("doorbells");

/// As in the driver.
const POSTS: u64 = 150;

#[test]
fn correct_rings_raise_nothing_at_any_store_width() {
    for (scenario, copies) in [("plain", 0), ("by_8", POSTS), ("by_16", POSTS), ("by_32", POSTS)] {
        if scenario == "by_32" && !have("AVX", "grep -qw avx /proc/cpuinfo") {
            return;
        }
        let Some((_, seen)) = DRIVER.run(Fabric::builder(), scenario) else { return };
        assert_eq!((seen.violations(), seen.doorbells, seen.blueflame_copies), (0, POSTS, copies), "{scenario}");
    }
}

#[test]
fn each_mutant_raises_its_own_counter_alone() {
    let check = |scenario, counter: fn(&Counters) -> u64, least| {
        let Some((_, seen)) = DRIVER.run(Fabric::builder(), scenario) else { return };
        assert!(counter(&seen) >= least, "{scenario}: {seen:?}");
        assert_eq!(seen.violations(), counter(&seen), "{scenario}: {seen:?}");
    };
    check("same_half", |seen| seen.wrong_halves, POSTS - 1);
    check("late_record", |seen| seen.stale_records, POSTS);
    check("arm_without_record", |seen| seen.stale_records, 1);
    check("short_copy", |seen| seen.torn_stores, POSTS - 1);
    check("wrong_bytes", |seen| seen.torn_stores, POSTS);
    check("wrong_page", |seen| seen.stray_stores, 1);
    check("wrong_opcode", |seen| seen.malformed_requests, 1);
}

#[test]
fn without_blueflame_a_copy_is_torn_and_a_plain_doorbell_is_not() {
    let builder = Fabric::builder().fault(Fault::NoBlueFlame);
    let Some(((_, plain), (_, copied))) = DRIVER.run(builder, "plain").zip(DRIVER.run(builder, "by_8")) else { return };
    assert_eq!(plain.violations(), 0);
    assert!(copied.torn_stores >= POSTS);
}

#[test]
fn threads_with_a_register_each_need_no_lock() {
    let Some((_, seen)) = DRIVER.run(Fabric::builder().yielding(true), "unlocked_crowd") else { return };
    assert_eq!((seen.violations(), seen.registers_rung, seen.blueflame_copies), (0, 28, 28 * POSTS));
}

#[test]
fn threads_that_share_four_registers_tear_them_unless_they_lock() {
    let builder = Fabric::builder().yielding(true).registers(4);
    let Some((_, locked)) = DRIVER.run(builder, "locked_crowd") else { return };
    assert_eq!((locked.violations(), locked.registers_rung, locked.blueflame_copies), (0, 4, 28 * POSTS));
    let Some((_, unlocked)) = DRIVER.run(builder, "unlocked_crowd") else { return };
    assert!(unlocked.torn_stores > 0);
}

#[test]
fn the_runner_reports_misuse_and_otherwise_the_commands_status() {
    let Some(program) = DRIVER.program() else { return };
    let status = |options: &[&str], scenario| {
        let mut runner = Command::new(env!("CARGO_BIN_EXE_connectx-run"));
        runner.args(options).args(["--", program, scenario]).output().unwrap().status.code()
    };
    assert_eq!(status(&[], "by_8"), Some(0));
    assert_eq!(status(&[], "same_half"), Some(120));
    assert_eq!(status(&["--fault", "no-blueflame"], "by_8"), Some(120));
    assert_eq!(status(&[], "no such scenario"), Some(2));
    assert_eq!(status(&[], "crash"), Some(128 + 11));
}
