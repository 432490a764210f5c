//! Builds C programs against the UCX in `REFERENCE_UCX`, and runs them on weftline over each transport, and on that
//! UCX.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

#[derive(Clone, Copy, Debug)]
enum Stack {
    Weftline(&'static str),
    Ucx,
}

const OURS: [Stack; 2] = [Stack::Weftline("shm"), Stack::Weftline("tcp")];

/// Cargo does not build a C library for a test.
fn build_library() -> PathBuf {
    let profile = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().to_path_buf();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--package", env!("CARGO_PKG_NAME")]);
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    assert!(cargo.status().unwrap().success());
    profile.join("libweftline_ucp.so")
}

struct Program {
    scratch: tempfile::TempDir,
    library: PathBuf,
}

impl Program {
    fn build(source: &str) -> Option<Self> {
        let Ok(ucx) = std::env::var("REFERENCE_UCX") else {
            weftline_testkit::skip("the C programs need UCX 1.22 in REFERENCE_UCX");
            return None;
        };
        let scratch = tempfile::tempdir().unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-O1", "-D_GNU_SOURCE", "-Wall", "-Werror", "-Wno-unused-function", "-pthread", "-o"]);
        cc.arg(scratch.path().join("program")).arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(source));
        cc.args([format!("-isystem{ucx}/include"), format!("-L{ucx}/lib"), format!("-Wl,-rpath,{ucx}/lib")]);
        assert!(cc.args(["-lucp", "-lucs"]).status().unwrap().success());
        Some(Self { scratch, library: build_library() })
    }

    fn on(&self, stack: Stack) -> Command {
        let mut run = Command::new(self.scratch.path().join("program"));
        run.env("HOME", self.scratch.path()).env("UCX_NET_DEVICES", "lo");
        match stack {
            Stack::Ucx => run.env("UCX_TLS", "tcp"),
            Stack::Weftline(transport) => {
                run.env("UCX_TLS", transport).env("UCX_LOG_LEVEL", "info").env("WEFTLINE_LINGER", "1s");
                run.env("LD_PRELOAD", &self.library)
            }
        };
        run
    }
}

/// Requires success on the stack that was meant, and returns what was printed and what was logged.
fn judge(stack: Stack, output: Output) -> [String; 2] {
    let [printed, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{log}\non {stack:?}, {}:\n{printed}", output.status);
    assert_eq!(log.contains("serves as libucp"), matches!(stack, Stack::Weftline(_)), "{log}");
    [printed, log]
}

#[test]
fn the_contract_holds_on_weftline_and_on_ucx() {
    let Some(program) = Program::build("tests/contract.c") else { return };
    for stack in OURS.into_iter().chain([Stack::Ucx]) {
        judge(stack, program.on(stack).output().unwrap());
    }
}

#[test]
fn the_guarantees_hold_on_this_route_and_each_error_is_explained() {
    let Some(program) = Program::build("tests/guarantees.c") else { return };
    for stack in OURS {
        let [_, log] = judge(stack, program.on(stack).output().unwrap());
        for cause in
            ["without UCP_FEATURE_STREAM", "are not within the key's 64", "is not weftline's", "ending this rank"]
        {
            assert!(log.contains(cause), "the log lacks {cause:?}:\n{log}");
        }
    }
}

#[test]
fn the_client_and_server_run_on_weftline_and_on_ucx() {
    let Some(program) = Program::build("examples/client_server.c") else { return };
    for stack in OURS.into_iter().chain([Stack::Ucx]) {
        let mut server = program.on(stack);
        server.args(["server", "127.0.0.1", "0"]).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut server = server.spawn().unwrap();
        let (mut lines, mut said) = (BufReader::new(server.stdout.take().unwrap()), String::new());
        lines.read_line(&mut said).unwrap();
        let port = said.trim().rsplit(' ').next().unwrap();
        let client = program.on(stack).args(["client", "127.0.0.1", port]).output().unwrap();
        if !client.status.success() {
            server.kill().unwrap();
        }
        lines.read_to_string(&mut said).unwrap();
        let server = server.wait_with_output().unwrap();
        assert!(judge(stack, client)[0].contains("has 0 wrong bytes"));
        let [_, log] = judge(stack, server);
        assert!(said.contains("the counter is 5050"), "{said}");
        assert!(
            !matches!(stack, Stack::Weftline(transport) if !log.contains(&format!("{transport} carried"))),
            "{log}"
        );
    }
}

#[test]
fn a_restriction_that_cannot_be_kept_is_an_error_and_tuning_is_listed() {
    let Some(program) = Program::build("tests/contract.c") else { return };
    let run = |name, value| program.on(OURS[0]).env(name, value).arg("a_synchronous_send").output().unwrap();
    let [_, log] = judge(OURS[0], run("UCX_RNDV_THRESH", "8k"));
    assert!(log.contains("ignored, since they tune UCX: UCX_RNDV_THRESH"), "{log}");
    for (name, value) in [("UCX_TLS", "dc"), ("UCX_TLS", "tpc"), ("UCX_LOG_LEVEL", "loud")] {
        let output = run(name, value);
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(&format!("{name}={value}")), "{log}");
    }
}
