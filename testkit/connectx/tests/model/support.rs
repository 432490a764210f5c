//! Builds and runs the programs under test.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use weftline_connectx::{Builder, Counters};

/// Whether a shell command succeeds. If not, the test is skipped for want of `what`, which in CI is a failure.
pub fn have(what: &str, probe: &str) -> bool {
    let present = Command::new("sh").args(["-c", probe]).output().is_ok_and(|output| output.status.success());
    if !present {
        assert!(std::env::var_os("CI").is_none(), "a test may not be skipped in CI: it needs {what}");
        eprintln!("SKIPPED: it needs {what}");
    }
    present
}

/// Seconds after which a command counts as hung. Where every core is busy, each yield of a yielding fabric costs a
/// time slice, and a scenario of one second takes about a minute.
const HUNG_AFTER: &str = "300";

/// Runs a command on a fresh fabric. It must succeed.
pub fn run(builder: Builder, command: &[&str]) -> (String, Counters) {
    let fabric = builder.build().unwrap();
    let output = Command::new("timeout").arg(HUNG_AFTER).args(command).envs(fabric.env()).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    (stdout, fabric.counters().unwrap())
}

/// The program built from the C file of this name.
pub struct Driver(&'static str, OnceLock<PathBuf>);

impl Driver {
    pub const fn new(name: &'static str) -> Self {
        Self(name, OnceLock::new())
    }

    pub fn program(&self) -> Option<&str> {
        let probe = "echo '#include <infiniband/mlx5dv.h>' | cc -E -";
        have("a C compiler and libibverbs-dev", probe).then(|| self.1.get_or_init(|| self.build()).to_str().unwrap())
    }

    fn build(&self) -> PathBuf {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/model/{}.c", self.0));
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("connectx-{}", self.0));
        // Another run of these tests may be using the program, so it is replaced whole.
        let (mut cc, draft) = (Command::new("cc"), program.with_extension(std::process::id().to_string()));
        cc.args(["-O2", "-Wall", "-pthread", "-o"]).args([&draft, &source]).args(["-libverbs", "-lmlx5"]);
        assert!(cc.status().unwrap().success(), "{} does not compile", source.display());
        std::fs::rename(draft, &program).unwrap();
        program
    }

    /// Runs one scenario, which checks its own results. Gives `None` if the test is skipped.
    pub fn run(&self, builder: Builder, scenario: &str) -> Option<(String, Counters)> {
        Some(run(builder, &[self.program()?, scenario]))
    }
}
