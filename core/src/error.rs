//! The one error type: a kind for programs and a sentence for people.

use std::fmt;
use std::io;
use std::panic::{AssertUnwindSafe, RefUnwindSafe, UnwindSafe, catch_unwind};
use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// The result of a weftline call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call or an operation failed. It is one pointer wide and cheap to clone.
///
/// Its text is complete by itself. If a system call or a callback caused it, [`source`](std::error::Error::source)
/// gives that [`io::Error`] or the callback's own error.
#[derive(Clone)]
pub struct Error(Arc<Failure>);

#[derive(Clone)]
struct Failure {
    kind: ErrorKind,
    message: String,
    outcome_unknown: bool,
    source: Option<Arc<Source>>,
}

/// The error that caused a failure. It is `None` only while it is being dropped.
struct Source(Option<Box<dyn std::error::Error + Send + Sync>>);

impl Drop for Source {
    fn drop(&mut self) {
        // A callback's error is the program's own type, and may be dropped deep inside the library, where no panic may
        // unwind. The panic hook has reported the panic, whose payload could panic again if it were dropped.
        let error = self.0.take();
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| drop(error))) {
            std::mem::forget(payload);
        }
    }
}

// An error never changes, and only lends its source.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// The classes of failure that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is unknown, cannot be parsed, or leaves nothing to work with.
    Setting,
    /// An address is damaged or of another version.
    Address,
    /// An argument is wrong, such as a handle of another worker.
    Argument,
    /// The message was longer than the receive's buffer, which holds its start.
    Truncated {
        /// The message's true length.
        length: usize,
    },
    /// The operation was cancelled, withdrawn or aborted, here or by its sender.
    Cancelled,
    /// A pack or unpack callback returned an error or panicked.
    Callback,
    /// A packed remote key is damaged or of another version.
    Key,
    /// The remote key was revoked, or is not that peer's.
    Revoked,
    /// The access does not lie within the memory.
    OutOfBounds,
    /// The memory was not registered with the right that the access needs.
    NotPermitted,
    /// The word of an atomic operation is not aligned to its size.
    Misaligned,
    /// This one call reached a stated limit, or ran out of descriptors, ports or memory. It changed nothing, and no
    /// peer has failed: the same call can succeed once something has been freed.
    Limit,
    /// A server's program rejected this client, or a connection was refused or has ended because one side has reached
    /// a limit, which the message names. As after any failure, operations on the peer fail until either side connects again.
    Refused,
    /// No transport could connect to the peer, or nothing listens at a server's socket address.
    Unreachable,
    /// The endpoint was closed, here or by the peer.
    Closed,
    /// The peer died, or the last path to it did.
    PeerFailed,
    /// The peer sent something that the protocol does not allow.
    Protocol,
    /// The time allowed ran out.
    TimedOut,
    /// A transport or a feature cannot be used on this host.
    Unavailable,
    /// A listener's socket address is taken.
    AddressInUse,
    /// A system call failed.
    System,
    /// The message was not a whole number of the receive's elements. The buffer holds the whole ones.
    PartialElement {
        /// The message's length in bytes.
        length: usize,
    },
    /// The server hung up without proving that it has the client's listener key. It has another key, or it is not a
    /// weftline server.
    WrongKey,
}

impl Error {
    /// Makes an error. The message names the operation, the object and, where there is one, the next step.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Failure { kind, message: message.into(), outcome_unknown: false, source: None }))
    }

    /// Reports that a system call failed while trying to do `what`. Running out of something is a `Limit`.
    #[cold]
    pub fn system(what: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let error = match Errno::from_io_error(&cause).and_then(limit_behind) {
            Some(limit) => Self::new(ErrorKind::Limit, format!("cannot {what}: {cause}; {limit}")),
            None => Self::new(ErrorKind::System, format!("cannot {what}: {cause}")),
        };
        error.with_source(cause)
    }

    /// The same failure, with the error that caused it as its [`source`](std::error::Error::source).
    #[cold]
    #[must_use]
    pub fn with_source(&self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self(Arc::new(Failure { source: Some(Arc::new(Source(Some(source.into())))), ..Failure::clone(&self.0) }))
    }

    /// The same failure under another kind and in other words. It keeps its source.
    #[cold]
    #[must_use]
    pub fn restate(&self, kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Failure { kind, message: message.into(), outcome_unknown: false, source: self.0.source.clone() }))
    }

    /// The errno of the system call that caused this failure, if one did.
    #[doc(alias = "errno")]
    pub fn raw_os_error(&self) -> Option<i32> {
        std::error::Error::source(self)?.downcast_ref::<io::Error>()?.raw_os_error()
    }

    /// The class of this failure.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the operation was under way when it failed, so that it may or may not have taken effect. That can be so
    /// for a put, an atomic operation, and a message that was withdrawn or timed out.
    pub fn is_outcome_unknown(&self) -> bool {
        self.0.outcome_unknown
    }

    /// The same failure, of an operation that may or may not have taken effect.
    #[doc(hidden)]
    #[cold]
    pub fn with_unknown_outcome(&self) -> Self {
        let message = format!("the operation may or may not have taken effect: {self}");
        Self(Arc::new(Failure { kind: self.kind(), message, outcome_unknown: true, source: self.0.source.clone() }))
    }
}

/// The limit that a system call has run into, if that is what `cause` means.
fn limit_behind(cause: Errno) -> Option<String> {
    let limit = |resource| getrlimit(resource).current;
    Some(match cause {
        Errno::MFILE | Errno::TOOMANYREFS => format!("raise `ulimit -n`, which is {}", limit(Resource::Nofile)?),
        Errno::FBIG => format!("raise `ulimit -f`, which allows {} bytes", limit(Resource::Fsize)?),
        Errno::NFILE => "the host's limit is fs.file-max".into(),
        Errno::NOMEM | Errno::NOBUFS => match limit(Resource::As) {
            Some(bytes) => format!("raise `ulimit -v`, which is {}", bytes >> 10),
            None => "the limit is the free memory of the host or the cgroup, or vm.max_map_count".into(),
        },
        _ => return None,
    })
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.0.source.as_ref()?.0.as_deref()?)
    }
}

/// The `io::Error` has the nearest kind, and [`get_ref`](io::Error::get_ref) gives the weftline error.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::Setting | ErrorKind::Argument => io::ErrorKind::InvalidInput,
            ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::WrongKey | ErrorKind::NotPermitted => io::ErrorKind::PermissionDenied,
            ErrorKind::Refused | ErrorKind::Unreachable => io::ErrorKind::ConnectionRefused,
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            ErrorKind::PeerFailed => io::ErrorKind::ConnectionReset,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::AddressInUse => io::ErrorKind::AddrInUse,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
