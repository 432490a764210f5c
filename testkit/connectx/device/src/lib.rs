//! The preloaded half of the software ConnectX: it plays the kernel driver, the firmware and the adapter.
//!
//! All processes of a fabric share one table of objects under one lock (`shared`). Kernel commands arrive through
//! interposed libc calls (`interpose`), and register stores as page faults (`trap`). The thread that rings a doorbell
//! carries the requests out (`send`); those that must wait are retried by one thread in each process (`engine`).
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod commands;
mod completion;
mod datagram;
mod describe;
mod engine;
mod events;
mod fabric;
mod firmware;
mod interpose;
mod ioctl;
mod keys;
mod memory;
mod pace;
mod pins;
mod ports;
mod queues;
mod receive;
mod registers;
mod reliable;
mod send;
mod shared;
mod table;
mod transitions;
mod trap;
mod wqe;

/// What a kernel command returns.
type Outcome<T = ()> = Result<T, rustix::io::Errno>;

/// Ends the process over something that the model cannot do, which must not pass for a device error.
fn fatal(why: impl std::fmt::Display) -> ! {
    eprintln!("connectx: {why}");
    std::process::abort()
}
