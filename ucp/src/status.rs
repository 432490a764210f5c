//! Errors as C sees them: a `ucs_status_t` for the caller, and the cause in the log.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use weftline::{Error, ErrorKind};

use crate::abi::StatusPointer;

/// `ucs_status_t`. The cause of an error has been logged, if it is worth a word.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub i8);

pub type Result<T = ()> = std::result::Result<T, Status>;

macro_rules! errors {
    ($($name:ident = $value:literal),* $(,)?) => {
        impl Status {
            $(pub const $name: Self = Self($value);)*

            #[cfg(test)]
            pub fn check(checks: &mut weftline_testkit::abi::Checks) {
                checks.size("ucs_status_t", size_of::<Self>());
                checks.constant("UCS_OK", Self::OK.0.into());
                checks.constant("UCS_INPROGRESS", Self::INPROGRESS.0.into());
                $(checks.constant(concat!("UCS_ERR_", stringify!($name)), $value);)*
            }
        }
    };
}

errors! {
    NO_RESOURCE = -2,
    IO_ERROR = -3,
    NO_MEMORY = -4,
    INVALID_PARAM = -5,
    UNREACHABLE = -6,
    INVALID_ADDR = -7,
    MESSAGE_TRUNCATED = -9,
    NO_DEVICE = -14,
    BUSY = -15,
    CANCELED = -16,
    EXCEEDS_LIMIT = -21,
    UNSUPPORTED = -22,
    REJECTED = -23,
    NOT_CONNECTED = -24,
    CONNECTION_RESET = -25,
    ENDPOINT_TIMEOUT = -80,
    LAST = -100,
}

impl Status {
    pub const OK: Self = Self(0);
    pub const INPROGRESS: Self = Self(1);

    /// Logs why a call is refused.
    #[cold]
    pub fn because(self, why: impl Display) -> Self {
        tracing::error!(target: "weftline", "{why}");
        self
    }

    #[inline(always)]
    pub fn as_pointer(self) -> StatusPointer {
        std::ptr::without_provenance_mut(isize::from(self.0) as usize)
    }

    /// `UCS_PTR_STATUS`
    pub fn of_pointer(pointer: StatusPointer) -> Self {
        match pointer.addr() as isize {
            status if (Self::LAST.0.into()..=0).contains(&status) => Self(status as i8),
            _ => Self::INPROGRESS,
        }
    }

    /// The status for an error, without a word in the log.
    #[cold]
    pub fn of(error: &Error) -> Self {
        match error.kind() {
            ErrorKind::Truncated { .. } => Self::MESSAGE_TRUNCATED,
            ErrorKind::Cancelled => Self::CANCELED,
            ErrorKind::Setting | ErrorKind::Argument | ErrorKind::Misaligned | ErrorKind::Key => Self::INVALID_PARAM,
            ErrorKind::Address | ErrorKind::Revoked | ErrorKind::OutOfBounds | ErrorKind::NotPermitted => {
                Self::INVALID_ADDR
            }
            ErrorKind::Limit => Self::EXCEEDS_LIMIT,
            ErrorKind::Refused | ErrorKind::Unreachable | ErrorKind::WrongKey => Self::UNREACHABLE,
            ErrorKind::Closed | ErrorKind::PeerFailed => Self::CONNECTION_RESET,
            ErrorKind::TimedOut => Self::ENDPOINT_TIMEOUT,
            ErrorKind::Unavailable => Self::NO_DEVICE,
            ErrorKind::AddressInUse => Self::BUSY,
            _ => Self::IO_ERROR,
        }
    }
}

impl From<Error> for Status {
    #[cold]
    fn from(error: Error) -> Self {
        Self::of(&error).because(error)
    }
}

#[cold]
#[inline(never)]
pub fn null_argument(name: &str) -> Status {
    Status::INVALID_PARAM.because(format_args!("the {name} is null"))
}

/// Runs the body of a call from C. An error or a panic becomes the result that `refusal` makes of its status.
///
/// The result passes through memory. Any but a single word would be stored in parts and loaded whole, which waits for
/// every earlier store, those to a peer's ring among them.
#[inline(always)]
pub fn guard<T>(body: impl FnOnce() -> Result<T>, refusal: impl Fn(Status) -> T) -> T {
    match catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(&refusal))) {
        Ok(result) => result,
        Err(panic) => refusal(panicked(panic)),
    }
}

#[cold]
fn panicked(panic: Box<dyn std::any::Any + Send>) -> Status {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    Status::IO_ERROR.because(format_args!("weftline panicked, which is a bug: {}", text.unwrap_or("(no message)")))
}

/// As [`guard`], for a call that returns a status.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result) -> Status {
    guard(|| body().map(|()| Status::OK), |status| status)
}

/// As [`guard`], for a call that returns a `ucs_status_ptr_t`.
#[inline(always)]
pub fn pointer(body: impl FnOnce() -> Result<StatusPointer>) -> StatusPointer {
    guard(body, Status::as_pointer)
}

/// As [`guard`], for a call that has only the log for its errors.
#[inline(always)]
pub fn void(body: impl FnOnce() -> Result) {
    guard(body, drop);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status(|| panic!("on purpose")), Status::IO_ERROR);
        assert_eq!(Status::of_pointer(pointer(|| panic!("on purpose"))), Status::IO_ERROR);
    }
}
