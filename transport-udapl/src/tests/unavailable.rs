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

#[test]
fn a_missing_or_wrong_library_is_named() {
    if role().is_none() {
        return assert_passed(again("alone").env("DAT_OVERRIDE", "/dev/null").output());
    }
    let why = reason("WEFTLINE_UDAPL_LIBRARY", "libdat2-absent.so");
    assert!(why.starts_with("cannot load libdat2-absent.so: ") && why.contains("No such file"), "{why}");
    let why = reason("WEFTLINE_UDAPL_LIBRARY", "libc.so.6");
    assert!(why.starts_with("libc.so.6 is not a DAT 2.0 library: "), "{why}");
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
    let cases = [
        (None, ":lists no adapter*dat.conf cannot be read: No such file"),
        (Some("# nothing\n\n".into()), ":lists no adapter*dat.conf has no entry"),
        (Some("# short\ncma0 u2.0 nonthreadsafe\n\u{1}\"\n".into()), ":no well-formed default entry, from line 2 on"),
        (Some(absent("one")), ":one: it does not open: DAT_INVALID_ADDRESS"),
        (Some(absent("first")), "frist:frist: the DAT registry has no such entry; the nearest is first"),
        (Some(entry("two", "u2.0", "libdaploscm.so.2", "absent0 1")), "two:two: it does not open: DAT_INTERNAL_ERROR"),
        (Some(entry("old", "u1.2", "libdaplcma.so.1", "absent0 0")), ":old: it is an adapter of DAT 1.2"),
        (Some(many), ":and 66 more: it does not open: DAT_PROVIDER_NOT_FOUND*its provider does not load"),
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
    for (name, value) in [("WEFTLINE_UDAPL_PORTS", "9-3"), ("WEFTLINE_UDAPL_PEER_TIMEOUT", "0")] {
        let error = Builder::empty().transport(Udapl).set(name, value).build().unwrap_err();
        assert!(error.kind() == ErrorKind::Setting && error.to_string().starts_with(name), "{error}");
    }
}
