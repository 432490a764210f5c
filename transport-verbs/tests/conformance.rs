//! The conformance suite between two ports, or on the one that there is.

mod common;

use std::process::ExitCode;

use weftline::Builder;
use weftline_testkit::{Fixture, conformance, own_rank};

/// Even ranks get the first port and odd ranks the second.
fn builder() -> Builder {
    let ports = common::ports();
    common::on(&ports[own_rank() % ports.len()])
}

fn main() -> ExitCode {
    match common::ports().first() {
        None => common::skip(),
        Some(port) if port.starts_with("rxe") => return conformance(&[Fixture::Emulated("verbs", builder)]),
        Some(_) => return conformance(&[Fixture::Processes("verbs", builder)]),
    }
    ExitCode::SUCCESS
}
