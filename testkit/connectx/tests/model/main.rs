//! Tests of the model itself: the vendor's tools, and C programs built on rdma-core's own headers.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod doorbells;
mod firmware;
mod support;
mod tools;
mod verbs;
