//! Builds the C programs beside this file against libfabric's own headers, and runs their cases over each transport.
//!
//! `LD_LIBRARY_PATH` chooses another libfabric to run them with.

use std::path::{Path, PathBuf};
use std::process::Command;

/// Cargo does not build a C library for a test.
fn build_provider() -> PathBuf {
    let profile = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_path_buf();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--package", env!("CARGO_PKG_NAME")]);
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    assert!(cargo.status().unwrap().success());
    profile
}

/// Runs the cases of `NAME.c`, and requires each of `logged` in libfabric's log.
fn run_cases(name: &str, logged: &[&str]) {
    if !Path::new("/usr/include/rdma/fi_tagged.h").exists() {
        return weftline_testkit::skip("the provider's contract needs libfabric's headers");
    }
    let (scratch, root) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let (program, source) = (scratch.path().join(name), root.join(format!("tests/{name}.c")));
    let mut cc = Command::new("cc");
    cc.args(["-O1", "-Wall", "-Werror", "-pthread", "-I"]).arg(root.join("include")).arg(source);
    assert!(cc.arg("-o").arg(&program).arg("-lfabric").status().unwrap().success());
    let provider = build_provider();
    let mut logs = String::new();
    for transport in ["shm", "tcp"] {
        let mut run = Command::new(&program);
        run.env("FI_PROVIDER_PATH", &provider).env("FI_PROVIDER", "weftline").env("FI_LOG_LEVEL", "warn");
        run.env("WEFTLINE_TRANSPORTS", transport).env("WEFTLINE_TCP_IF_INCLUDE", "127.0.0.1");
        run.env("WEFTLINE_LINGER", "1s").env("WEFTLINE_CONNECT_TIMEOUT", "1s");
        let output = run.env("HOME", scratch.path()).output().unwrap();
        let [cases, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success(), "{log}\nover {transport}, {}:\n{cases}", output.status);
        logs += &log;
    }
    for text in logged {
        assert!(logs.contains(text), "the log lacks {text:?}:\n{logs}");
    }
}

#[test]
fn the_provider_keeps_the_contract_of_the_manual_pages() {
    run_cases("contract", &["cannot reach peer 1"]);
}

#[test]
fn operations_end_whatever_their_peers_do() {
    let limit = format!("{} operations", weftline::MAX_UNFINISHED_SENDS);
    run_cases("peers", &[&limit, "ulimit -n", "copy the listener's key file", "FI_WEFTLINE_KEY is set here"]);
}
