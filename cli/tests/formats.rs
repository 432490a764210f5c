//! What a release has stored, later ones must read. The samples never change: a new version gets new ones.
//! `results.rs` reads the sample of `perf --json`.

use weftline::{Address, ErrorKind};

const ADDRESS: &str = include_str!("samples/address-1.hex");

fn bytes(sample: &str) -> Vec<u8> {
    hex::decode(sample.trim()).unwrap()
}

#[test]
fn an_address_of_version_1_keeps_its_worker_and_its_hints() {
    let address: Address = ADDRESS.trim().parse().unwrap();
    assert_eq!((address.as_bytes(), address.to_string().as_str()), (&bytes(ADDRESS)[..], ADDRESS.trim()));
    assert_eq!(address.id().to_string(), "bbd1e314");
    let hints = |transport| address.hints(transport).map(hex::encode).collect::<Vec<_>>();
    assert_eq!((hints(1), hints(2)), (vec![String::new()], vec!["738d2f3ffdf303".into()]));
}

#[test]
fn a_name_of_version_1_stands_for_that_address() {
    let name = bytes(include_str!("samples/name-1.hex")).try_into().unwrap();
    let address = Address::from_name(&name).unwrap();
    assert_eq!((address.as_bytes(), address.to_name()), (&bytes(ADDRESS)[..], name));
}

#[test]
fn a_remote_key_of_version_1_keeps_its_size_and_its_rights() {
    // Without shm, the key's long-gone owner is not looked for.
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", "tcp").set("WEFTLINE_TCP_IF_INCLUDE", "lo");
    let mut worker = builder.build().unwrap().worker().unwrap();
    let key = worker.context().unpack_key(&bytes(include_str!("samples/key-1.hex"))).unwrap();
    let own = worker.add_peer(&worker.address().clone());
    assert_eq!(key.size(), 4096);
    assert_eq!(worker.put(own, key.at(0), &[1]).unwrap_err().kind(), ErrorKind::NotPermitted);
    assert_eq!(worker.get(own, key.at(4095), &mut [0]).unwrap_err().kind(), ErrorKind::Revoked);
}
