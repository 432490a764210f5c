//! The protocols of weftline, written once above every transport. Programs use the `weftline` crate.
//!
//! [`Worker`] is the public face. It owns its ports and an `engine`, which holds all protocol state and
//! owns no socket.

#![warn(missing_debug_implementations)]

mod buffer;
mod completion;
mod context;
mod data;
mod engine;
mod erased;
mod loopback;
#[doc(hidden)]
#[expect(missing_debug_implementations, reason = "it is public for the benchmarks alone")]
pub mod matching;
mod memory;
mod message;
mod reception;
mod unwind;
mod wire;
mod worker;

pub use buffer::Buffer;
pub use completion::{Completion, PeerEvent, Posted, Request};
pub use context::{Builder, Context, TransportInfo};
pub use data::{CallbackError, Pack, Source, Target, Unpack};
pub use engine::{ActiveMessage, MAX_UNFINISHED_SENDS};
pub use memory::{Atomic, AtomicWord, ImportedMemory, Memory, Remote, RemoteKey, Word};
pub use message::{Claim, HandlerId, Pattern, PeerId, Selector, SendOptions, Status, Tag};
pub use worker::*;
