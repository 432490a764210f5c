//! The conformance suite on a transport that is written outside weftline, with documented items alone.

#[path = "../examples/unix_transport/transport.rs"]
mod transport;

use weftline_testkit::{Fixture, conformance};

fn main() -> std::process::ExitCode {
    let builder = || weftline::builder().transport(transport::Unix).set("WEFTLINE_TRANSPORTS", "unix");
    // It copies every byte twice more than the built-in transports, so it gets the sizes for a slow device.
    conformance(&[Fixture::Emulated("unix", builder)])
}
