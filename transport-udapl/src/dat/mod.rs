//! A thin shim over libdat2: each of its objects as a type that frees it.
//!
//! The providers call themselves not thread safe. So every call that makes, frees or connects something holds one
//! lock of the process, and the calls of the data path touch only objects that one worker owns.

pub mod abi;
mod adapter;
mod endpoint;
mod events;
#[cfg(test)]
mod headers;
mod library;
mod memory;
mod module;
mod quarantine;

pub use adapter::Adapter;
pub use endpoint::{Dto, Endpoint, Listener, PRIVATE_DATA, Request};
pub use events::{Cno, Completion, Dispatcher, News, Status};
pub use library::{Entry, Library};
pub use memory::{Buffer, Lmr, Zone};
pub use module::keep_own_code_loaded;
#[cfg(test)]
pub use quarantine::{lift as lift_quarantine, waiting as blocks_in_quarantine};
