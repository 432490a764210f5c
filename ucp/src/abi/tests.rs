//! Our declarations against the headers of UCX 1.22, whose installation `REFERENCE_UCX` names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use weftline_testkit::abi::Checks;

use crate::status::Status;

const HEADERS: [&str; 2] = ["ucp/api/ucp.h", "ucp/api/device/ucp_host.h"];

fn headers() -> Option<PathBuf> {
    let folder = std::env::var_os("REFERENCE_UCX").map(|prefix| Path::new(&prefix).join("include"));
    if folder.is_none() {
        weftline_testkit::skip("the check of the binary interface needs UCX 1.22 in REFERENCE_UCX");
    }
    folder
}

#[test]
fn constants_and_structures_are_those_of_the_headers() {
    let Some(folder) = headers() else { return };
    let mut checks = Checks::new(&HEADERS);
    super::check_constants(&mut checks);
    super::check_structures(&mut checks);
    Status::check(&mut checks);
    checks.compile(&folder).unwrap_or_else(|complaints| panic!("{complaints}"));
}

fn sources(folder: &Path) -> String {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| if path.is_dir() { sources(&path) } else { std::fs::read_to_string(path).unwrap() }).collect()
}

/// Our functions, each with the Rust types of its result and then of its arguments.
fn exported() -> BTreeMap<String, Vec<String>> {
    let source = sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    let parse = |text: &str| {
        let (name, rest) = text.split_once('(').unwrap();
        let (arguments, rest) = rest.split_once(')').unwrap();
        let result = rest.trim_start().strip_prefix("->").map_or("", |it| it.split(['{', ',', '=']).next().unwrap());
        let arguments = arguments.split(',').filter_map(|argument| Some(argument.split_once(':')?.1));
        (format!("ucp_{name}"), [result].into_iter().chain(arguments).map(|it| it.trim().to_owned()).collect())
    };
    source.split(concat!("fn ", "ucp_")).skip(1).map(parse).collect()
}

fn size_of_rust_type(name: &str) -> usize {
    match name {
        "Status" => 1,
        "u16" => 2,
        "c_int" | "c_uint" | "u32" => 4,
        _ => 8,
    }
}

#[test]
fn every_function_of_the_headers_is_exported_with_arguments_of_its_sizes() {
    let Some(folder) = headers() else { return };
    let (mut ours, mut checks) = (exported(), Checks::new(&HEADERS));
    for prototype in checks.compile(&folder).unwrap() {
        let Some((head, arguments)) = prototype.split_once(" (") else { continue };
        let (result, name) = head.split_at(head.rfind([' ', '*']).map_or(0, |at| at + 1));
        if !name.starts_with("ucp_") {
            continue;
        }
        let ours = ours.remove(name).unwrap_or_else(|| panic!("{name} is not exported"));
        let arguments = arguments.trim_end_matches(");").split(", ").filter(|&argument| argument != "void");
        let theirs: Vec<&str> = [result.trim()].into_iter().chain(arguments).collect();
        assert_eq!(ours.len(), theirs.len(), "{prototype}");
        for (ours, theirs) in ours.iter().zip(theirs) {
            assert_eq!(ours.is_empty(), theirs == "void", "{prototype}");
            if theirs != "void" {
                checks.require(&format!("sizeof({theirs}) == {} /* {name} */", size_of_rust_type(ours)));
            }
        }
    }
    assert!(ours.is_empty(), "the headers lack {:?}", ours.keys());
    checks.compile(&folder).unwrap_or_else(|complaints| panic!("{complaints}"));
}
