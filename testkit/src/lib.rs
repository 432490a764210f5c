//! Tools for testing weftline and its transports.
//!
//! [`conformance`] runs one suite of promises over any transport. [`sim`] is a transport within one process
//! that is as awkward as the traits allow. [`simulation`] runs the protocol through random faults in virtual time.

pub mod abi;
pub mod fuzz;
mod harness;
mod privileges;
mod rank;
mod scenarios;
mod seccomp;
pub mod sim;
pub mod simulation;

pub use harness::{Fixture, conformance, own_rank, skip};
pub use privileges::become_ordinary;
pub use rank::bytes;
pub use seccomp::{deny, deny_calls_after_linux_4_18, forbid};
