//! Running the command.

use std::io::BufRead;
use std::process::Command;

use serde_json::Value;

/// Leading `NAME=value` words are settings.
pub fn weftline(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_weftline"));
    let (settings, arguments): (Vec<_>, Vec<_>) = line.split(' ').partition(|word| word.starts_with("WEFTLINE_"));
    command
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests"))
        .env("WEFTLINE_TCP_IF_INCLUDE", "lo")
        .env("WEFTLINE_KEY_FILE", concat!(env!("CARGO_TARGET_TMPDIR"), "/key"))
        .envs(settings.iter().map(|word| word.split_once('=').unwrap()))
        .args(arguments);
    command
}

pub fn objects(line: &str) -> Vec<Value> {
    let output = weftline(line).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}
