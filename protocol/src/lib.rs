//! The protocols of weftline, written once above every transport. Programs use the `weftline` crate.
//!
//! [`Worker`] is the public face. It owns an `engine`, which drives the ports and the protocol state.
//! `docs/architecture.md` says which module owns what.

#![warn(missing_debug_implementations)]

mod agenda;
mod buffer;
mod completion;
mod connection;
mod context;
mod credit;
mod data;
mod element;
mod engine;
mod erased;
mod events;
mod in_order;
mod index;
mod log;
mod loopback;
mod matcher;
#[doc(hidden)]
#[expect(missing_debug_implementations, reason = "it is public for the benchmarks alone")]
pub mod matching;
mod memory;
mod message;
mod peers;
mod pool;
mod ports;
mod registry;
mod requests;
mod service;
pub mod simulation;
pub mod snapshot;
mod storage;
mod streams;
mod timers;
mod unused_rdma;
mod unwind;
mod wire;
mod worker;

pub use buffer::{Buffer, OtherBuffer};
pub use completion::Completion;
pub use context::{Builder, Context, TransportInfo};
pub use data::{CallbackError, Pack, Source, Target, Unpack};
pub use element::Element;
pub use engine::{ActiveMessage, EndpointReport, LaneReport};
pub use events::PeerEvent;
pub use in_order::{InOrder, PackRuns};
pub use memory::{Atomic, AtomicWord, ImportedMemory, Memory, MemorySlice, Remote, RemoteKey, Word};
pub use message::{Claim, HandlerId, Pattern, PeerId, Selector, SendOptions, Status, StreamId, Tag};
pub use peers::Counters;
pub use requests::{MAX_UNFINISHED_SENDS, Posted, Request};
pub use service::{Call, Caller, Listener};
pub use worker::*;
