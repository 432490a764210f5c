//! `libucp.so.0`: UCX's UCP interface, as a thin layer over the raw form of the `weftline` crate.
//!
//! | UCP's | is |
//! |---|---|
//! | context, worker | weftline's |
//! | endpoint | a peer, and the id of a byte stream each way. Endpoints to one worker share its connection |
//! | request | our header, just before the caller's own bytes. Its address is the context of weftline's operation |
//! | address, packed key | weftline's, behind its length |
//!
//! Every exported function relies on its caller to keep the contract of `ucp.h`: a handle is live or null, any other
//! pointer is null or valid for what it describes, and a buffer stays so until its operation has completed. The types
//! of `abi::pointers` stand for that contract, and only C makes values of them.
//!
//! The caller's callbacks may call their worker, so they never run within a call to weftline. See `worker::Locked`.

mod abi;
mod am;
mod compat;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod framing;
mod listener;
mod memory;
mod request;
mod rma;
mod settings;
mod status;
mod stream;
mod tag;
mod worker;
