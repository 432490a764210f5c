//! What the protocol and every transport of weftline agree on.
//!
//! Programs use the `weftline` crate. This one is for those who write a transport: start at [`transport`].

mod acceptor;
mod activity;
mod address;
mod attempts;
mod copy;
pub mod datagram;
pub mod dialer;
mod error;
pub mod exit;
pub mod fork;
pub mod handshake;
mod identity;
pub mod launch;
pub mod limits;
pub mod memory;
pub mod poller;
pub mod report;
pub mod rma_queue;
mod seal;
pub mod settings;
mod shared;
pub mod syn_probe;
pub mod transport;
pub mod user_key;

pub use acceptor::{ACCEPTOR_KEYS, Acceptor, Listeners};
pub use activity::Activity;
pub use address::{Address, Hint, checksum};
pub use attempts::{Attempt, Attempts};
pub use error::{Error, ErrorKind, Result};
pub use identity::{Secret, WorkerId, random};
pub use seal::Seal;
