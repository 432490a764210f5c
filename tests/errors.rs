//! An error gives its source, and the errno of a system call that failed.

use std::error::Error as _;
use std::io;

use rustix::io::Errno;
use weftline::{CallbackError, ErrorKind, Listener, Tag, Target, Unpack};
use weftline_core::settings::Settings;

#[test]
fn a_failed_system_call_gives_its_errno() {
    let listener = Listener::bind("127.0.0.1:0".parse().unwrap(), b"key").unwrap();
    let error = Listener::bind(listener.socket_address(), b"key").unwrap_err();
    assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::AddressInUse, Some(Errno::ADDRINUSE.raw_os_error())));
    assert_eq!(error.source().unwrap().downcast_ref::<io::Error>().unwrap().kind(), io::ErrorKind::AddrInUse);
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::AddrInUse);

    let mut settings = Settings::default();
    settings.set("WEFTLINE_KEY_FILE", concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml/key"));
    let error = weftline_core::user_key::load(&settings).unwrap_err();
    assert!(matches!(error.raw_os_error().map(Errno::from_raw_os_error), Some(Errno::NOTDIR | Errno::ACCESS)));

    let error = Listener::bind(listener.socket_address(), b"").unwrap_err();
    assert!(error.source().is_none() && error.raw_os_error().is_none());
}

struct Refusing;

impl Unpack for Refusing {
    fn capacity(&self) -> usize {
        8
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<(), CallbackError> {
        Err(std::fmt::Error.into())
    }
}

#[test]
fn a_failed_callback_gives_its_own_error() {
    let mut worker = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build().unwrap().worker().unwrap();
    let me = worker.add_peer(&worker.address().clone());
    worker.send(me, Tag(0), b"hello").unwrap();
    let error = worker.recv(Tag(0), Target::unpacked(&mut Refusing)).unwrap_err();
    assert!(error.kind() == ErrorKind::Callback && error.source().unwrap().is::<std::fmt::Error>());
}
