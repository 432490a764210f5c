//! Solves Poisson's equation on a square grid by conjugate gradients. Each rank holds a strip of the grid's rows. It
//! exchanges its edge rows with its neighbours, and sums dot products with an allreduce. Rank 0 checks the answer.
//!
//!     cargo build --release --example conjugate_gradient
//!     weftline run -n 4 -- target/release/examples/conjugate_gradient

use weftline::{Job, Pattern, Result, Source, Tag, Target, Worker};
use weftline_collectives::Group;

/// The grid has this many rows and columns. Beyond its border every value is 0.
const N: usize = 100;
const HALO: Tag = Tag(0);

/// The solution that the solver is to find.
fn exact(row: usize, column: usize) -> f64 {
    ((row * 31 + column * 17) % 100) as f64
}

/// Applies the five-point Laplacian to this rank's strip of a vector.
fn apply(worker: &mut Worker, world: &Group, strip: &[f64]) -> Result<Vec<f64>> {
    let (mut above, mut below) = ([0.0; N], [0.0; N]);
    let sides = [
        (world.rank().checked_sub(1), &strip[..N], &mut above),
        (Some(world.rank() + 1).filter(|&next| next < world.size()), &strip[strip.len() - N..], &mut below),
    ];
    // The scope ends when all its sends and receives have finished.
    worker.scope(|scope| {
        for (neighbour, edge, halo) in sides {
            if let Some(peer) = neighbour.map(|rank| world.peers()[rank]) {
                scope.send(peer, HALO, Source::typed(edge))?;
                scope.recv(Pattern::tagged(HALO).source(peer), Target::typed(halo))?;
            }
        }
        Result::Ok(())
    })?;
    let at_point = |at: usize| {
        let column = at % N;
        let up = if at < N { above[column] } else { strip[at - N] };
        let down = if at + N < strip.len() { strip[at + N] } else { below[column] };
        let left = if column > 0 { strip[at - 1] } else { 0.0 };
        let right = if column < N - 1 { strip[at + 1] } else { 0.0 };
        4.0 * strip[at] - up - down - left - right
    };
    Ok((0..strip.len()).map(at_point).collect())
}

/// Every rank gets the same bits, so all leave the solver's loop in the same iteration.
fn dot(worker: &mut Worker, world: &mut Group, a: &[f64], b: &[f64]) -> Result<f64> {
    let own: f64 = a.iter().zip(b).map(|(a, b)| a * b).sum();
    world.allreduce_value(worker, own, |x, y| x + y)
}

/// Returns this rank's strip of the solution for the right-hand side `b`, and the number of iterations.
fn solve(worker: &mut Worker, world: &mut Group, b: &[f64]) -> Result<(Vec<f64>, usize)> {
    let (mut x, mut residual, mut direction) = (vec![0.0; b.len()], b.to_vec(), b.to_vec());
    let mut norm_squared = dot(worker, world, &residual, &residual)?;
    let (small_enough, mut iterations) = (1e-24 * norm_squared, 0);
    while norm_squared > small_enough && iterations < N * N {
        let image = apply(worker, world, &direction)?;
        let step = norm_squared / dot(worker, world, &direction, &image)?;
        for at in 0..x.len() {
            x[at] += step * direction[at];
            residual[at] -= step * image[at];
        }
        let previous = norm_squared;
        norm_squared = dot(worker, world, &residual, &residual)?;
        for at in 0..x.len() {
            direction[at] = residual[at] + norm_squared / previous * direction[at];
        }
        iterations += 1;
    }
    Ok((x, iterations))
}

fn main() -> Result<()> {
    let mut worker = weftline::context()?.worker()?;
    let job = Job::join(&mut worker)?;
    let mut world = Group::world(&mut worker, &job)?;
    let size = world.size();
    assert!(size <= N, "each rank needs a row, and the grid has {N}");
    let rows_of = |rank: usize| rank * N / size..(rank + 1) * N / size;
    let exact_rows = |rows: std::ops::Range<usize>| rows.flat_map(|row| (0..N).map(move |column| exact(row, column)));

    let b = apply(&mut worker, &world, &exact_rows(rows_of(world.rank())).collect::<Vec<_>>())?;
    let (x, iterations) = solve(&mut worker, &mut world, &b)?;

    let counts: Vec<_> = (0..size).map(|rank| rows_of(rank).len() * N).collect();
    let mut solution = vec![0.0; if world.rank() == 0 { N * N } else { 0 }];
    world.gatherv(&mut worker, 0, &x, &mut solution, &counts)?;
    if world.rank() == 0 {
        let is_right = solution.iter().zip(exact_rows(0..N)).all(|(found, exact)| (found - exact).abs() < 1e-6);
        assert!(is_right, "the solution is wrong after {iterations} iterations");
        println!("{size} ranks found the right {N} x {N} solution in {iterations} iterations");
    }
    Ok(())
}
