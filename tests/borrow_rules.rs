//! What the safe forms must not let a program do.

#[test]
fn misuse_of_buffers_and_workers_does_not_compile() {
    let version = std::process::Command::new("rustc").arg("--version").output().unwrap().stdout;
    if !version.starts_with(b"rustc 1.95.") {
        return weftline_testkit::skip("the expected messages are those of Rust 1.95");
    }
    trybuild::TestCases::new().compile_fail("tests/compile-fail/*.rs");
}
