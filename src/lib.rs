//! Tagged messages, active messages and one-sided operations for HPC, over shared memory, TCP and RDMA.
//!
//! A process opens a [`Context`], and makes a [`Worker`] for each thread that communicates. Workers find each other
//! through [`Job::join`], through a [listener](Worker::listen), or by exchanging their [`Address`]es by other means.
//! The library runs no thread, so nothing moves unless a worker makes progress, which every blocking call does.
//!
//! ```
//! use weftline::{Job, Tag};
//!
//! let mut worker = weftline::context()?.worker()?;
//! let job = Job::join(&mut worker)?;
//! worker.send(job.peers()[(job.rank() + 1) % job.size()], Tag(7), b"hello")?;
//! let mut buffer = [0; 64];
//! let status = worker.recv(Tag(7), &mut buffer)?;
//! assert_eq!(&buffer[..status.len], b"hello");
//! # Ok::<_, weftline::Error>(())
//! ```
//!
//! | to | see the example of |
//! |---|---|
//! | send and receive | [`Worker::send`], [`Worker::scope`], [`Worker::recv_owned`], [`Worker::post_recv`] |
//! | send numbers and structs | [`Source::typed`], [`Buffer::typed`], [`Element`] |
//! | receive a message of unknown length | [`Worker::recv_vec`], [`Worker::claim`] |
//! | give up on a call or a send | [`Worker::with_timeout`], [`Worker::withdraw`] |
//! | send from several pieces | [`Source::gather`] |
//! | read and write a byte stream | [`Stream`] |
//! | accept or reject clients | [`Listener`] |
//! | run a handler at the peer | [`Worker::set_handler`] |
//! | read and write a peer's memory | [`Worker::put`], [`Worker::fetch_atomic`] |
//! | share a worker among threads | [`Worker::into_shared`] |
//! | use it from tokio | `Worker::into_tokio`, `AsyncListener`, `AsyncStream` |
//! | see warnings | [`log_to_stderr`] |
//!
//! The features `shm` and `tcp` are on by default. `verbs`, `mlx5` and `udapl` add the RDMA transports, `tokio` adds
//! the support for that runtime, and `bytes` lets a `Bytes` be a buffer. Barriers, broadcasts and reductions are in the
//! crate `weftline-collectives`. The manual is in this package's `docs/` folder.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

mod courier;
mod job;
mod log;
mod offers;

use weftline_core::settings::Settings;
use weftline_core::user_key::{ADMIT, KEY_FILE};

pub use job::Job;
pub use log::{log_to_stderr, log_to_stderr_or};
pub use offers::Offers;
pub use weftline_core::memory::Access;
pub use weftline_core::report::{DeviceInfo, PathReport, PathState};
pub use weftline_core::settings::{IgnoredVariable, SettingInfo};
pub use weftline_core::transport::Transport;
pub use weftline_core::{Address, Error, ErrorKind, Result};
pub use weftline_protocol::snapshot;
pub use weftline_protocol::{
    ActiveMessage, Atomic, AtomicWord, Buffer, Builder, Call, CallbackError, Caller, Claim, Completion, Context,
    Counters, Element, Endpoint, EndpointReport, EndpointState, HandlerId, ImportedMemory, InOrder, LaneReport,
    Listener, MAX_UNFINISHED_SENDS, Memory, MemorySlice, Operation, OtherBuffer, Pack, PackRuns, Pattern, PeerEvent,
    PeerId, Pending, PendingAtomic, Posted, Remote, RemoteKey, Request, Scope, Selector, SendOptions, SharedWorker,
    Source, Status, Stream, StreamId, Tag, Target, TransportInfo, TypedOperation, Unpack, Waker, Word, Worker,
};
#[cfg(feature = "tokio")]
pub use weftline_protocol::{AsyncListener, AsyncStream};
/// The crate whose derives make a struct an [`Element`].
pub use zerocopy;

/// Opens every built-in transport that works here, with the settings of the environment.
pub fn context() -> Result<Context> {
    builder().build()
}

/// As [`context`], with the chance to set settings from code or to add a transport.
pub fn builder() -> Builder {
    let builder = Builder::empty().declare(&[&log::LEVEL, &KEY_FILE, &ADMIT]).declare(&weftline_bootstrap::SETTINGS);
    let builder = builder.declare_transports(&["shm", "mlx5", "verbs", "udapl", "tcp"]);
    #[cfg(feature = "shm")]
    let builder = builder.transport(weftline_transport_shm::Shm);
    #[cfg(feature = "mlx5")]
    let builder = builder.transport(weftline_transport_verbs::Mlx5);
    #[cfg(feature = "verbs")]
    let builder = builder.transport(weftline_transport_verbs::Verbs);
    #[cfg(feature = "udapl")]
    let builder = builder.transport(weftline_transport_udapl::Udapl);
    #[cfg(feature = "tcp")]
    let builder = builder.transport(weftline_transport_tcp::Tcp);
    builder
}

/// The listener key that this user's processes share, for [`Worker::listen`] and [`Worker::call`].
///
/// It is read from the private file `~/.weftline/key`, which is made on first use. `WEFTLINE_KEY_FILE` names another
/// file, and `WEFTLINE_ADMIT=everyone` gives a key that is no secret. Both are read from the environment, and never
/// from a [`Builder`].
pub fn user_key() -> Result<Vec<u8>> {
    weftline_core::user_key::load(&Settings::from_environment())
}

/// Advice for a user whose client failed with [`WrongKey`](ErrorKind::WrongKey) while it used [`user_key`]: which file
/// to copy, or what to set.
pub fn user_key_advice() -> String {
    weftline_core::user_key::advice(&Settings::from_environment())
}
