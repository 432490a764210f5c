//! The binary interface of UCX 1.22, under the names of its headers. Older versions lack fields at the ends of
//! structures, and differ in nothing else.

mod constants;
mod pointers;
mod structures;
#[cfg(test)]
mod tests;

pub use constants::*;
pub use pointers::*;
pub use structures::*;
