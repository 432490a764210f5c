//! The conformance suite on each provider. Ranks take the two devices in turn.

mod common;

use std::process::ExitCode;

use weftline::Builder;
use weftline_testkit::{Fixture, conformance, own_rank};

fn on(provider: &str) -> Builder {
    common::builder(&format!("{provider}{}", own_rank() % 2))
}

fn main() -> ExitCode {
    // A rank is started only after the adapters were found.
    if std::env::var_os("CONFORMANCE_ROLE").is_none() && common::lacks_adapters() {
        return ExitCode::SUCCESS;
    }
    conformance(&[Fixture::Emulated("cma", || on("cma")), Fixture::Emulated("scm", || on("scm"))])
}
