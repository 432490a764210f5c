//! Errors as C sees them: a number for the caller, and the text in libfabric's log.

use std::ffi::c_int;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use weftline::{Error, ErrorKind};

use crate::{abi, host};

/// A positive error number, whose cause has been logged if it is worth a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault(pub c_int);

pub type Result<T = ()> = std::result::Result<T, Fault>;

pub const AGAIN: Fault = Fault(libc::EAGAIN);

#[cold]
pub fn refuse(code: c_int, why: impl Display) -> Fault {
    host::log(abi::LOG_WARN, why);
    Fault(code)
}

/// Refuses any of `flags` that is not `known`.
#[inline]
pub fn check_flags(call: &str, flags: u64, known: u64) -> Result {
    match flags & !known {
        0 => Ok(()),
        other => Err(refuse(abi::EBADFLAGS, format_args!("{call} does not take the flags {other:#x}"))),
    }
}

impl From<&Error> for Fault {
    #[cold]
    fn from(error: &Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Truncated { .. } => return Self(abi::ETRUNC),
            ErrorKind::Cancelled => return Self(libc::ECANCELED),
            ErrorKind::Setting | ErrorKind::Address | ErrorKind::Argument | ErrorKind::Misaligned => libc::EINVAL,
            ErrorKind::Key | ErrorKind::Revoked => libc::EKEYREJECTED,
            ErrorKind::OutOfBounds | ErrorKind::NotPermitted => libc::EACCES,
            ErrorKind::Limit => libc::ENOSPC,
            ErrorKind::Refused => libc::ECONNREFUSED,
            ErrorKind::Unreachable | ErrorKind::WrongKey => libc::EHOSTUNREACH,
            ErrorKind::Closed => libc::ENOTCONN,
            ErrorKind::PeerFailed => libc::ECONNRESET,
            ErrorKind::TimedOut => libc::ETIMEDOUT,
            ErrorKind::Unavailable => libc::ENODEV,
            _ => libc::EIO,
        };
        refuse(code, error)
    }
}

impl From<Error> for Fault {
    #[cold]
    fn from(error: Error) -> Self {
        Self::from(&error)
    }
}

/// Runs the body of a call from C, so that a panic becomes an error.
#[inline(always)]
pub fn guard<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(panicked(&*panic)))
}

#[cold]
fn panicked(panic: &(dyn std::any::Any + Send)) -> Fault {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    refuse(abi::EOTHER, format_args!("weftline panicked, which is a bug: {}", text.unwrap_or("(no message)")))
}

/// As [`guard`], for a call that returns 0 or a negative error.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result) -> c_int {
    guard(body).map_or_else(|fault| -fault.0, |()| 0)
}

/// As [`guard`], for a call that returns a count or a negative error.
#[inline(always)]
pub fn count(body: impl FnOnce() -> Result<usize>) -> isize {
    guard(body).map_or_else(|fault| -fault.0 as isize, |count| count as isize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(status(|| panic!("on purpose")), -abi::EOTHER);
        assert_eq!([count(|| Ok(3)), count(|| Err(AGAIN))], [3, -libc::EAGAIN as isize]);
    }
}
