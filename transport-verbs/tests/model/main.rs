//! Tests on the software ConnectX. Each runs itself again on a fabric of its own.

mod adapter;
#[path = "../common/mod.rs"]
mod common;
mod datagrams;
mod events;
mod flow;
mod medium;
mod memory;
mod rails;
mod setup;

use std::time::{Duration, Instant};

use common::{End, ends, on};
use weftline::{Builder, LaneReport, Worker};
use weftline_connectx::Counters;

/// Runs the calling test on `fabric` as `role`. Nothing may break a rule of the adapter's, or leak.
fn run(fabric: weftline_connectx::Builder, role: &str) -> Counters {
    let fabric = fabric.build().unwrap();
    let output = common::again(role).envs(fabric.env()).output().unwrap();
    assert!(output.status.success(), "{role}: {}", String::from_utf8_lossy(&output.stderr));
    let counters = fabric.counters().unwrap();
    assert!(counters.violations() == 0 && counters.live == Default::default(), "{role}: {counters:?}");
    counters
}

fn direct(port: &str) -> Builder {
    on(port).set("WEFTLINE_TRANSPORTS", "mlx5")
}

fn across() -> [End; 2] {
    ends(["mlx5_0", "mlx5_1"].map(direct))
}

/// Whether this is the run on `fabric`. If not, that run has now passed.
fn is_on(fabric: weftline_connectx::Builder) -> bool {
    if common::role().is_none() {
        run(fabric, "");
    }
    common::role().is_some()
}

fn counters() -> Counters {
    weftline_connectx::counters().unwrap()
}

fn queue_pairs() -> u64 {
    counters().live.queue_pairs
}

fn lanes(end: &mut End) -> Vec<LaneReport> {
    end.worker.endpoint(end.peer).unwrap().report().lanes
}

fn primary(end: &mut End) -> String {
    lanes(end).into_iter().find(|lane| lane.primary).map(|lane| lane.path).unwrap_or_default()
}

/// Makes progress on every end until the condition holds.
#[track_caller]
fn until(ends: &mut [End], mut condition: impl FnMut(&mut [End]) -> bool) {
    let start = Instant::now();
    while !condition(ends) {
        let report = |end: &mut End| end.worker.endpoint(end.peer).unwrap().report();
        assert!(
            start.elapsed().as_secs() < 60,
            "it hangs with {:#?}",
            ends.iter_mut().take(2).map(report).collect::<Vec<_>>()
        );
        if !ends.iter_mut().fold(false, |moved, end| end.worker.progress() | moved) {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Connects two ends by so many lanes.
#[track_caller]
fn connect(ends: &mut [End; 2], count: usize) {
    ends[0].worker.endpoint(ends[0].peer).unwrap().start_connect();
    until(ends, |ends| ends.iter_mut().all(|end| end.paths().len() == count));
}

fn progress_for(ends: &mut [End], time: Duration) {
    let start = Instant::now();
    until(ends, |_| start.elapsed() > time);
}

/// Workers of one context that have begun to dial `called`.
fn callers(count: usize, builder: Builder, called: &Worker) -> Vec<End> {
    let context = builder.build().unwrap();
    let caller = |_| {
        let mut worker = context.worker().unwrap();
        let peer = worker.add_peer(called.address());
        worker.endpoint(peer).unwrap().start_connect();
        End { worker, peer }
    };
    (0..count).map(caller).collect()
}

fn with_tcp(builder: Builder) -> Builder {
    builder.set("WEFTLINE_TRANSPORTS", "mlx5,tcp").set("WEFTLINE_TCP_IF_INCLUDE", "lo")
}

/// What this process logs from now on.
fn log() -> impl Fn() -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::INFO).with_writer(file.reopen().unwrap());
    tracing::subscriber::set_global_default(subscriber.finish()).unwrap();
    move || std::fs::read_to_string(file.path()).unwrap()
}
