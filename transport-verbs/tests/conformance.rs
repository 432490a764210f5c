//! The conformance suite between two ports, or on the one that there is: over plain verbs, and where the ports are
//! ConnectX adapters also over mlx5, and with one rank on each.

mod common;

use std::process::ExitCode;

use weftline::Builder;
use weftline_testkit::{Fixture, conformance, own_rank};

/// Even ranks get the first port and odd ranks the second.
fn builder(transport: &str) -> Builder {
    let ports = common::ports();
    common::on(&ports[own_rank() % ports.len()]).set("WEFTLINE_TRANSPORTS", transport)
}

fn main() -> ExitCode {
    let Some(port) = common::ports().first() else {
        common::skip();
        return ExitCode::SUCCESS;
    };
    let fixture = if common::is_emulated() { Fixture::Emulated } else { Fixture::Processes };
    let fixtures = [
        fixture("verbs", || builder("verbs")),
        fixture("mlx5", || builder("mlx5")),
        fixture("mixed", || builder(["verbs", "mlx5"][own_rank() % 2])),
    ];
    conformance(if port.starts_with("mlx5") { &fixtures } else { &fixtures[..1] })
}
