//! Hosts on which the transport cannot be used. The library reads its registry once, so each case is a process.

use weftline::{Builder, ErrorKind};

use super::{again, assert_passed, deliver, role};
use crate::Udapl;

/// Why the transport is unavailable in a context where shared memory still works.
fn reason(name: &str, value: &str) -> String {
    let builder = weftline::builder();
    let has_it = weftline::builder().set("WEFTLINE_TRANSPORTS", "udapl,shm").build().is_ok();
    let builder = if has_it { builder } else { builder.transport(Udapl) };
    let context = builder.set("WEFTLINE_TRANSPORTS", "udapl,shm").set(name, value).build().unwrap();
    deliver(&mut context.worker().unwrap(), &mut context.worker().unwrap(), 100);
    context.transports().into_iter().find(|transport| transport.name == "udapl").unwrap().unavailable.unwrap()
}

/// A test's process has several threads, as an MPI program has, so the providers could not be told to keep quiet.
#[test]
fn a_host_without_adapters_loads_no_dat_and_prints_nothing() {
    if let Some(transports) = role() {
        print!("<");
        std::io::Write::flush(&mut std::io::stdout()).unwrap();
        let why = reason("WEFTLINE_TRANSPORTS", &transports);
        // SAFETY: it only writes out what C's streams hold.
        unsafe { libc::fflush(std::ptr::null_mut()) };
        println!(">");
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("/libdat2"), "{why}");
        return assert!(why.contains("has no active RDMA port"), "{why}");
    }
    if std::fs::exists("/dev/infiniband").unwrap() {
        return weftline_testkit::skip("this host has RDMA devices");
    }
    for transports in ["all", "udapl,shm"] {
        let mut command = again(transports);
        command.env("DAT_OVERRIDE", concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/dat.conf"));
        let output = command.env_remove("DAPL_DBG_TYPE").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stdout).into_owned();
        assert!(printed.contains("<>") && output.stderr.is_empty(), "{output:?}");
        assert_passed(Ok(output));
    }
}

#[test]
fn a_missing_or_wrong_library_is_named() {
    if let Some(expected) = role() {
        let why = reason("WEFTLINE_UDAPL_ADAPTER", "any");
        return assert!(expected.split('*').all(|part| why.contains(part)), "{why}");
    }
    for (library, expected) in [
        ("libdat2-absent.so", "cannot load libdat2-absent.so: *No such file"),
        ("libc.so.6", "libc.so.6 is not a DAT 2.0 library: "),
    ] {
        assert_passed(again(expected).env("WEFTLINE_UDAPL_LIBRARY", library).output());
    }
}

#[test]
fn a_bad_registry_or_adapter_is_named_with_dats_code() {
    if let Some(role) = role() {
        let (adapter, expected) = role.split_once(':').unwrap();
        let why = reason("WEFTLINE_UDAPL_ADAPTER", adapter);
        return assert!(expected.split('*').all(|part| why.contains(part)), "{why}");
    }
    if let Err(why) = crate::dat::Library::load("libdat2.so.2") {
        return weftline_testkit::skip(&why.to_string());
    }
    let entry = |name: &str, version, provider, device| {
        format!("{name} {version} nonthreadsafe default {provider} dapl.2.0 \"{device}\" \"\"\n")
    };
    let absent = |name| entry(name, "u2.0", "libdaplofa.so.2", "absent0 0");
    let many: String =
        (0..70).map(|number| entry(&format!("a{number}"), "u2.0", "libabsent.so", "absent0 0")).collect();
    let all = (0..70).map(|number| format!("a{number},")).collect::<String>();
    let none_loads = format!("{all}:and 66 more: it does not open: DAT_PROVIDER_NOT_FOUND*its provider does not load");
    let cases = [
        (None, "any:lists no adapter*dat.conf cannot be read: No such file"),
        (Some("# nothing\n\n".into()), "any:lists no adapter*dat.conf has no entry"),
        (
            Some("# short\ncma0 u2.0 nonthreadsafe\n\u{1}\"\n".into()),
            "any:no well-formed default entry, from line 2 on",
        ),
        (Some(absent("one")), "one:one: it does not open: DAT_INVALID_ADDRESS"),
        (Some(absent("first")), "frist:frist: the DAT registry has no such entry; the nearest is first"),
        (Some(entry("two", "u2.0", "libdaploscm.so.2", "absent0 1")), "two:two: it does not open: DAT_INTERNAL_ERROR"),
        (Some(entry("old", "u1.2", "libdaplcma.so.1", "absent0 0")), "old:old: it is an adapter of DAT 1.2"),
        (Some(many), &none_loads),
    ];
    for (registry, role) in cases {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("dat.conf");
        registry.into_iter().for_each(|text: String| std::fs::write(&path, text).unwrap());
        assert_passed(again(role).env("DAT_OVERRIDE", &path).output());
    }
}

#[test]
fn a_bad_setting_fails_the_context_and_is_named() {
    // The last is bad because safe code sets it.
    for (name, value) in
        [("WEFTLINE_UDAPL_PORTS", "9-3"), ("WEFTLINE_UDAPL_PEER_TIMEOUT", "0"), ("WEFTLINE_UDAPL_LIBRARY", "libc.so.6")]
    {
        let error = Builder::empty().transport(Udapl).set(name, value).build().unwrap_err();
        assert!(error.kind() == ErrorKind::Setting && error.to_string().starts_with(name), "{error}");
    }
}
