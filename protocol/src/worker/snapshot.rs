//! Asking a worker what it waits for.
