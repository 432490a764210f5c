//! DEVX keys, their aliases, and the faults that can be injected.

use weftline_connectx::{Fabric, Fault};

use crate::support::Driver;

static DRIVER: Driver = Driver::new("firmware");

#[test]
fn each_fault_takes_away_what_it_names() {
    for (fault, expected) in [
        (None, "devx=1 ksm=1 key=1 advertised=1 allowed=1 td=1"),
        (Some(Fault::NoDevx), "devx=0 ksm=0 key=0 advertised=0 allowed=0 td=1"),
        (Some(Fault::NoKsm), "devx=1 ksm=0 key=0 advertised=1 allowed=0 td=1"),
        (Some(Fault::KeyCreationFails), "devx=1 ksm=1 key=0 advertised=1 allowed=0 td=1"),
        (Some(Fault::XgvmiNotAdvertised), "devx=1 ksm=1 key=1 advertised=0 allowed=0 td=1"),
        (Some(Fault::XgvmiRefused), "devx=1 ksm=1 key=1 advertised=1 allowed=0 td=1"),
        (Some(Fault::NoBlueFlame), "devx=1 ksm=1 key=1 advertised=1 allowed=1 td=0"),
    ] {
        let builder = fault.into_iter().fold(Fabric::builder(), |builder, fault| builder.fault(fault));
        let Some((output, _)) = DRIVER.run(builder, "probe") else { return };
        assert_eq!(output, expected, "{fault:?}");
    }
}

#[test]
fn a_ksm_key_joins_its_pieces_within_its_bounds_and_rights() {
    let Some((_, seen)) = DRIVER.run(Fabric::builder(), "ksm") else { return };
    assert_eq!((seen.violations(), seen.live.devx_keys), (0, 0));
}

#[test]
fn an_alias_needs_the_access_key_and_dies_with_its_original() {
    let Some((_, seen)) = DRIVER.run(Fabric::builder(), "alias") else { return };
    assert_eq!((seen.violations(), seen.live.devx_keys), (0, 1));
}

#[test]
fn an_alias_reaches_the_memory_of_the_process_that_exported_it() {
    let Some((_, seen)) = DRIVER.run(Fabric::builder(), "alias_in_another_process") else { return };
    assert_eq!((seen.violations(), seen.live.devx_keys), (0, 2));
}
