//! The collectives on the simulated network, in virtual time, and between real processes. `ROUNDS=20` repeats the tests
//! that have random schedules with that many other seeds.

mod agreement;
mod counts;
mod failures;
mod job;
mod mailboxes;
mod model;
mod processes;
mod turns;

/// The rounds to run, each of which has seeds of its own.
fn rounds() -> std::ops::Range<u64> {
    std::env::var("ROUNDS").map_or(0..1, |rounds| 1..1 + rounds.parse::<u64>().expect("ROUNDS is a number"))
}
