//! Checks `abi` against the installed headers: each declaration becomes an assertion for the C compiler.

use std::ffi::{c_char, c_void};
use std::process::Command;

use super::abi::{self, Handle};

pub struct Record {
    pub name: &'static str,
    pub size: usize,
    pub alignment: usize,
    /// The name, offset and size of each.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// How C writes a type. To it, each of DAT's enumerations is an unsigned int.
pub trait Spelling {
    fn in_c() -> String;
}

macro_rules! spellings {
    ($($type:ty = $c:literal),*) => {$(
        impl Spelling for $type {
            fn in_c() -> String {
                $c.into()
            }
        }
    )*};
}

spellings!(i32 = "int", u32 = "uint32_t", u64 = "uint64_t", c_char = "char", c_void = "void");
spellings!(Handle = "void *", libc::sockaddr = "struct sockaddr");

impl<T: Spelling> Spelling for *mut T {
    fn in_c() -> String {
        T::in_c() + " *"
    }
}

impl<T: Spelling> Spelling for *const T {
    fn in_c() -> String {
        T::in_c() + " const *"
    }
}

fn claims() -> Vec<String> {
    let mut claims: Vec<_> = abi::CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}ull")).collect();
    for Record { name, size, alignment, fields } in abi::RECORDS {
        claims.push(format!("sizeof({name}) == {size} && _Alignof({name}) == {alignment}"));
        claims.extend(fields.iter().map(|(field, offset, size)| {
            format!("offsetof({name}, {field}) == {offset} && sizeof((({name} *)0)->{field}) == {size}")
        }));
    }
    claims.extend(abi::signatures().into_iter().map(|(name, arguments)| signature(name, &arguments.join(", "))));
    claims
}

fn signature(name: &str, arguments: &str) -> String {
    format!("__builtin_types_compatible_p(__typeof__({name}), uint32_t({arguments}))")
}

/// What the compiler has against these claims.
fn objections(claims: &[String]) -> Result<(), String> {
    let mut source =
        String::from("#include <netinet/in.h>\n#include <stddef.h>\n#include <stdint.h>\n#include <dat2/udat.h>\n");
    source += "#include <dat2/dat_ib_extensions.h>\n";
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().map_err(|why| why.to_string())?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

#[test]
fn every_declaration_agrees_with_the_installed_headers() {
    if let Err(why) = objections(&[]) {
        return weftline_testkit::skip(&format!("a C compiler and dat2/udat.h are needed: {why}"));
    }
    objections(&claims()).unwrap_or_else(|why| panic!("{why}"));
    for wrong in ["offsetof(DAT_EVENT, event_data) == 8".into(), signature("dat_ia_close", "void *, uint64_t")] {
        assert!(objections(&[wrong]).unwrap_err().contains("static assertion failed"));
    }
}
