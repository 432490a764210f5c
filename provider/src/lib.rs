//! The libfabric provider `weftline`: a thin layer over the raw form of the `weftline` crate.
//!
//! | libfabric's | is |
//! |---|---|
//! | domain | a context, and the state of all that is opened on it |
//! | endpoint | a worker |
//! | name | an address cut to 64 bytes, or a socket address where the caller asks for those |
//! | memory region | numbered memory |
//!
//! Each `unsafe extern "C"` function relies on its caller to keep the contract of libfabric's manual pages:
//! pointers are valid for what they describe, and buffers stay so until their operation has completed.

mod abi;
mod counter;
mod domain;
mod endpoint;
mod events;
mod fabric;
mod fault;
mod host;
mod info;
mod memory;
mod name;
mod object;
mod queue;
mod vector;

/// What libfabric calls once it has loaded this file. It gives null if libfabric's own calls cannot be found.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut std::ffi::c_void {
    std::panic::catch_unwind(host::introduce).ok().flatten().unwrap_or_default().cast()
}
