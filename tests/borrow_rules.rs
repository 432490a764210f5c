//! What the safe forms must not let a program do.
//!
//! Each program in `compile-fail/` marks the lines that the compiler must refuse, with a comment such as
//! `// error[E0597]`. Lines and codes are the same under every compiler, while the wording is not.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Has Cargo check the library, and returns the file that describes it to the compiler.
fn library_metadata() -> PathBuf {
    let arguments = ["check", "--offline", "--package=weftline", "--no-default-features", "--message-format=json"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = String::from_utf8(output.stdout).unwrap();
    messages.split('"').find(|text| text.contains("/libweftline-") && text.ends_with(".rmeta")).unwrap().into()
}

fn compile(program: &Path, library: &Path) -> String {
    let output = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .args(["--edition=2024", "--emit=metadata", "--error-format=short", "--out-dir", env!("CARGO_TARGET_TMPDIR")])
        .arg(format!("--extern=weftline={}", library.display()))
        .arg(format!("-Ldependency={}", library.parent().unwrap().display()))
        .arg(program)
        .output()
        .unwrap();
    String::from_utf8(output.stderr).unwrap()
}

/// The line and the code of each `FILE:LINE:COLUMN: error[CODE]: TEXT`.
fn reported_errors(messages: &str) -> BTreeSet<(usize, &str)> {
    let mut errors = BTreeSet::new();
    for message in messages.lines() {
        if let [_, line, _, code, ..] = message.split(':').map(str::trim).collect::<Vec<_>>()[..]
            && let Ok(line) = line.parse()
            && code.starts_with("error")
        {
            errors.insert((line, code));
        }
    }
    errors
}

fn marked_errors(source: &str) -> BTreeSet<(usize, &str)> {
    let mut errors = BTreeSet::new();
    for (number, line) in (1..).zip(source.lines()) {
        if let Some((_, comment)) = line.split_once("// ")
            && comment.starts_with("error")
        {
            errors.extend(comment.split(", ").map(|code| (number, code)));
        }
    }
    errors
}

#[test]
fn misuse_of_buffers_and_workers_does_not_compile() {
    let library = library_metadata();
    let programs: Vec<_> =
        std::fs::read_dir("tests/compile-fail").unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!programs.is_empty());
    for program in programs {
        let source = std::fs::read_to_string(&program).unwrap();
        let marked = marked_errors(&source);
        assert!(!marked.is_empty(), "{} marks no line with `// error[CODE]`", program.display());
        let messages = compile(&program, &library);
        assert_eq!(reported_errors(&messages), marked, "{}:\n{messages}", program.display());
    }
}
