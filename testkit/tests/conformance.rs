//! The conformance suite on each built-in transport and on the simulated one.

use weftline_testkit::{Fixture, conformance};

fn main() -> std::process::ExitCode {
    conformance(&[
        Fixture::Processes("shm", || weftline::builder().set("WEFTLINE_TRANSPORTS", "shm")),
        Fixture::Processes("tcp", || {
            weftline::builder().set("WEFTLINE_TRANSPORTS", "tcp").set("WEFTLINE_TCP_IF_INCLUDE", "lo")
        }),
        Fixture::Simulated("sim", 1),
        Fixture::Simulated("sim_failing_rails", 3),
    ])
}
