//! The cost of a match with wildcards, by the depth of its queue.

#![expect(missing_docs, reason = "criterion's macro makes a public function")]

use std::time::Instant;

use criterion::{Criterion, criterion_group, criterion_main};
use weftline_benches::{posted_matches, unexpected_matches};

const STEPS: u32 = 300_000;

fn nanoseconds_each(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e9 / f64::from(STEPS)
}

/// 100,000 cache lines, each of which names the next. A match in a queue that deep needs at least one such load.
fn random_cycle() -> Vec<[usize; 8]> {
    let (mut order, mut lines) = (Vec::from_iter(0..100_000), vec![[0; 8]; 100_000]);
    fastrand::shuffle(&mut order);
    order.iter().zip(order.iter().cycle().skip(1)).for_each(|(&line, &next)| lines[line][0] = next);
    lines
}

fn time_of_loads(cycle: &[[usize; 8]]) -> f64 {
    let start = Instant::now();
    std::hint::black_box((0..STEPS).fold(0, |line, _| cycle[line][0]));
    nanoseconds_each(start)
}

fn by_depth<F: FnMut()>(criterion: &mut Criterion, name: &str, workload: fn(u32) -> F) {
    for depth in [4, 100, 100_000] {
        let mut step = workload(depth);
        criterion.bench_function(&format!("{name}/{depth}"), |bencher| bencher.iter(&mut step));
    }
    // Criterion times one after the other, and a machine's speed drifts, so the ratio is taken in turns.
    let (mut shallow, mut deep) = (workload(100), workload(100_000));
    let time = |step: &mut F| {
        let start = Instant::now();
        (0..STEPS).for_each(|_| step());
        nanoseconds_each(start)
    };
    let cycle = random_cycle();
    let mut turns: Vec<_> = (0..21).map(|_| (time(&mut deep), time(&mut shallow), time_of_loads(&cycle))).collect();
    turns.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    let (deep, shallow, load) = turns[10];
    println!("{name}: a match among 100,000 costs {:.2}x one among 100 (median of 21 turns)", deep / shallow);
    println!("  {deep:.0} ns and {shallow:.0} ns, where one load from a random place in 6.4 MB takes {load:.0} ns\n");
}

fn matching(criterion: &mut Criterion) {
    by_depth(criterion, "posted", posted_matches);
    by_depth(criterion, "unexpected", unexpected_matches);
}

criterion_group!(benches, matching);
criterion_main!(benches);
