//! The cost of a match with wildcards, by the depth of its queue.

#![expect(missing_docs, reason = "criterion's macro makes a public function")]

use std::time::Instant;

use criterion::{Criterion, criterion_group, criterion_main};
use weftline_benches::{posted_matches, unexpected_matches};

fn by_depth<F: FnMut()>(criterion: &mut Criterion, name: &str, workload: fn(u32) -> F) {
    for depth in [4, 100, 100_000] {
        let mut step = workload(depth);
        criterion.bench_function(&format!("{name}/{depth}"), |bencher| bencher.iter(&mut step));
    }
    // Criterion times one after the other, and a machine's speed drifts, so the ratio is taken in turns.
    let (mut shallow, mut deep) = (workload(100), workload(100_000));
    let time = |step: &mut F| {
        let start = Instant::now();
        (0..300_000).for_each(|_| step());
        start.elapsed()
    };
    let mut ratios: Vec<f64> = (0..21).map(|_| time(&mut deep).div_duration_f64(time(&mut shallow))).collect();
    ratios.sort_by(f64::total_cmp);
    println!("{name}: a match among 100,000 costs {:.2}x one among 100 (median of 21 turns)\n", ratios[10]);
}

fn matching(criterion: &mut Criterion) {
    by_depth(criterion, "posted", posted_matches);
    by_depth(criterion, "unexpected", unexpected_matches);
}

criterion_group!(benches, matching);
criterion_main!(benches);
