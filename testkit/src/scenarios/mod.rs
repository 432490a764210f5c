//! The promises that every transport keeps. Each scenario is one function that every rank runs.

mod active;
mod deadlines;
mod faults;
mod flow;
mod forms;
mod large;
mod layers;
mod lifecycle;
mod matching;
mod one_sided;
mod overlap;
mod revocation;
mod sandbox;
mod threads;

use crate::rank::Rank;

/// Sizes on both sides of each switch between protocols, on any transport.
const SIZES: [usize; 24] = [
    0,
    1,
    7,
    8,
    9,
    31,
    33,
    40,
    41,
    463,
    1000,
    2100,
    2953,
    4095,
    4112,
    4113,
    16_384,
    20_001,
    32_768,
    32_769,
    65_537,
    1 << 20,
    (1 << 20) + 1,
    5_000_003,
];
/// A size for each of: a short eager message, one in pieces, and a rendezvous.
const KINDS: [usize; 3] = [100, 19_000, 3_000_000];
const LARGE: usize = KINDS[2];

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub ranks: usize,
    pub needs_processes: bool,
    pub run: fn(&mut Rank),
}

/// Declares a module's `ALL` from lines of `ranks: function`, with `in processes` where threads will not do.
macro_rules! scenarios {
    ($($ranks:literal: $run:ident $(in $processes:ident)?,)*) => {
        pub const ALL: &[super::Scenario] = &[$(super::Scenario {
            name: stringify!($run),
            ranks: $ranks,
            needs_processes: !stringify!($($processes)?).is_empty(),
            run: $run,
        }),*];
    };
}
use scenarios;

pub fn all() -> impl Iterator<Item = Scenario> {
    [
        matching::ALL,
        forms::ALL,
        flow::ALL,
        large::ALL,
        deadlines::ALL,
        overlap::ALL,
        lifecycle::ALL,
        faults::ALL,
        sandbox::ALL,
        one_sided::ALL,
        revocation::ALL,
        layers::ALL,
        active::ALL,
        threads::ALL,
    ]
    .into_iter()
    .flatten()
    .copied()
}
