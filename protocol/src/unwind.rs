//! Keeps panics from unwinding through the engine.
//!
//! The engine holds pointers to buffers that a caller has only lent. If a call unwound, the loan would end while its
//! request was still posted. So the caller's own code runs under [`contain`], and any other panic meets [`NoUnwind`].

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs code of the caller's: a callback, a handler, or the `Drop` or `Display` of one of its values.
/// If that code panics, this gives the panic's message.
#[inline(always)]
pub fn contain<T>(callers_code: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(callers_code)).map_err(dispose)
}

/// Gives a panic's message, and drops its payload.
#[cold]
fn dispose(payload: Box<dyn Any + Send>) -> String {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(no message)").to_owned();
    // The payload's `Drop` is the caller's code too. The payload of its panic is leaked, since that could go on for
    // ever.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(second);
    }
    message
}

/// Aborts the process if a panic unwinds past it. Such a panic is a bug in weftline or in a transport, after which
/// nothing says who still points to a lent buffer. It costs no instruction until then.
struct NoUnwind;

impl Drop for NoUnwind {
    #[cold]
    fn drop(&mut self) {
        std::process::abort();
    }
}

/// Runs a part of the engine that may leave a lent buffer with a request or a transport. See [`NoUnwind`].
#[inline(always)]
pub fn without_unwinding<T>(body: impl FnOnce() -> T) -> T {
    let guard = NoUnwind;
    let value = body();
    std::mem::forget(guard);
    value
}
