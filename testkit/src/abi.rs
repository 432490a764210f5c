//! Checks a C interface, as Rust has declared it, against the C headers.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

/// Facts that the C compiler is to confirm.
pub struct Checks {
    source: String,
}

impl Checks {
    /// Starts the checks against these headers.
    pub fn new(headers: &[&str]) -> Self {
        let include = |header: &&str| format!("#include <{header}>\n");
        Self { source: ["stddef.h"].iter().chain(headers).map(include).collect() }
    }

    /// Adds a condition in C.
    pub fn require(&mut self, condition: &str) {
        _ = writeln!(self.source, "_Static_assert({condition}, \"\");");
    }

    /// A macro or an enumerator has this value.
    pub fn constant(&mut self, name: &str, value: i64) {
        self.require(&format!("(long long)({name}) == (long long){value:#x}ull"));
    }

    /// A type has this size.
    pub fn size(&mut self, c_type: &str, size: usize) {
        self.require(&format!("sizeof({c_type}) == {size}"));
    }

    /// A structure has this field.
    pub fn field(&mut self, c_type: &str, field: &str, offset: usize, size: usize) {
        self.require(&format!("offsetof({c_type}, {field}) == {offset} && sizeof((({c_type} *)0)->{field}) == {size}"));
    }

    /// Compiles the checks with the headers in `folder`. Returns the prototype of each function that they declare.
    ///
    /// # Errors
    /// The compiler's complaints, if a check does not hold.
    pub fn compile(&self, folder: &Path) -> Result<Vec<String>, String> {
        let scratch = tempfile::tempdir().expect("a scratch folder");
        let (source, prototypes) = (scratch.path().join("checks.c"), scratch.path().join("prototypes"));
        std::fs::write(&source, &self.source).expect("a scratch file");
        let mut gcc = Command::new("gcc");
        gcc.args(["-fsyntax-only", "-w", "-I"]).arg(folder).arg("-aux-info").arg(&prototypes).arg(source);
        let output = gcc.output().expect("gcc");
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into_owned());
        }
        let listing = std::fs::read_to_string(prototypes).expect("gcc's list of prototypes");
        Ok(listing.lines().filter_map(|line| Some(line.split_once("*/ extern ")?.1.to_owned())).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_check_can_fail() {
        let holds = |add: fn(&mut Checks)| {
            let mut checks = Checks::new(&["sys/uio.h", "errno.h"]);
            add(&mut checks);
            checks.compile(Path::new("/usr/include")).is_ok()
        };
        assert!(holds(|it| it.constant("-EPERM", -1)) && !holds(|it| it.constant("EPERM", 2)));
        assert!(holds(|it| it.size("struct iovec", 16)) && !holds(|it| it.size("struct iovec", 8)));
        assert!(holds(|it| it.field("struct iovec", "iov_len", 8, 8)));
        assert!(!holds(|it| it.field("struct iovec", "iov_len", 0, 8)));
        assert!(!holds(|it| it.field("struct iovec", "iov_len", 8, 4)));
    }
}
