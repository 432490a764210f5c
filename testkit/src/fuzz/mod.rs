//! A fuzz target for each parser. `fuzz/run` drives them with libFuzzer, and `cargo test` with random bytes.
//!
//! A target panics if a promise is broken. It plays a peer who can compute checksums and proofs, so that its inputs
//! get past them.

mod formats;
mod frames;
mod handshake;
mod lanes;

use arbitrary::{Arbitrary, Unstructured};

/// Returns whether the input got beyond the parser's first checks, by which a test can tell that the target is alive.
pub type Target = fn(&[u8]) -> bool;

/// Each target, by name. `records` must be the only user of shared memory in its process.
pub const TARGETS: [(&str, Target); 8] = [
    ("address", formats::address),
    ("key", formats::key),
    ("handshake", handshake::handshake),
    ("prefixes", lanes::prefixes),
    ("frames", frames::frames),
    ("records", lanes::records),
    ("filters", formats::filters),
    ("pmi", formats::pmi),
];

/// The fuzzer's bytes, which give zeros once they run out.
struct Input<'a>(Unstructured<'a>);

impl<'a> Input<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    fn is_left(&self) -> bool {
        !self.0.is_empty()
    }

    fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    fn below(&mut self, end: usize) -> usize {
        self.0.int_in_range(0..=end - 1).unwrap_or(0)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Fewer than `end` bytes.
    fn bytes(&mut self, end: usize) -> &'a [u8] {
        let len = self.below(end).min(self.0.len());
        self.0.bytes(len).unwrap_or_default()
    }
}
