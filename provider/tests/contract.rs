//! Builds `contract.c` against libfabric's own headers, and runs each of its cases over each transport.
//!
//! `LD_LIBRARY_PATH` chooses another libfabric to run it with.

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

#[test]
fn the_provider_keeps_the_contract_of_the_manual_pages() {
    if !Path::new("/usr/include/rdma/fi_tagged.h").exists() {
        return weftline_testkit::skip("the provider's contract needs libfabric's headers");
    }
    let (scratch, root) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let program = scratch.path().join("contract");
    let mut cc = Command::new("cc");
    cc.args(["-O1", "-Wall", "-Werror", "-pthread", "-I"]).arg(root.join("include")).arg(root.join("tests/contract.c"));
    assert!(cc.arg("-o").arg(&program).arg("-lfabric").status().unwrap().success());
    let provider = build_provider();
    for transport in ["shm", "tcp"] {
        let mut run = Command::new(&program);
        run.env("FI_PROVIDER_PATH", &provider).env("FI_PROVIDER", "weftline").env("FI_LOG_LEVEL", "warn");
        run.env("WEFTLINE_TRANSPORTS", transport).env("WEFTLINE_TCP_IF_INCLUDE", "127.0.0.1");
        let output = run.env("WEFTLINE_LINGER", "1s").env("WEFTLINE_CONNECT_TIMEOUT", "1s").output().unwrap();
        let [cases, log] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success(), "{log}\nover {transport}, {}:\n{cases}", output.status);
        assert!(log.contains("cannot reach peer 1"), "the log lacks our error text:\n{log}");
    }
}
