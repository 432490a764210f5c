//! No panic ends a call while its buffer is still posted. The caller's own panics are contained, and a transport's
//! aborts.
#![forbid(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind, panic_any};
use std::time::Instant;

use weftline::{
    Address, Buffer, CallbackError, ErrorKind, HandlerId, Pack, Pattern, PeerEvent, PeerId, Result, SendOptions, Tag,
    Unpack, Worker,
};
use weftline_core::settings::Settings;
use weftline_core::transport::{Domain, Endpoint, Outcome, Port, Sink, Slot, Transport, Urgency};
use weftline_core::{Hint, Secret, WorkerId};
use weftline_testkit::sim::Network;

/// Its `Drop` panics with a bomb that has one fuse less.
#[derive(Debug)]
struct Bomb(u8);

impl Drop for Bomb {
    fn drop(&mut self) {
        if self.0 > 0 {
            panic_any(Bomb(self.0 - 1));
        }
    }
}

impl std::fmt::Display for Bomb {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a bomb")
    }
}

impl std::error::Error for Bomb {}

impl Pack for Bomb {
    fn packed_len(&self) -> usize {
        1
    }

    fn pack(&mut self, _: usize, _: &mut [u8]) -> Result<(), CallbackError> {
        Ok(())
    }
}

#[derive(Debug)]
struct Unprintable;

impl std::fmt::Display for Unprintable {
    fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        panic!("unprintable")
    }
}

impl std::error::Error for Unprintable {}

/// Fails in the way that its function does.
struct Failing(fn() -> CallbackError);

impl Unpack for Failing {
    fn capacity(&self) -> usize {
        1
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<(), CallbackError> {
        Err(self.0())
    }
}

fn alone() -> (Worker, PeerId) {
    let mut worker = Network::new(1, 1).host().builder().build().unwrap().worker().unwrap();
    let me = worker.add_peer(&worker.address().clone());
    (worker, me)
}

/// A blocking receive makes the progress in which `trigger` arrives, and must still get the message behind it.
fn receive_behind(worker: &mut Worker, me: PeerId, trigger: SendOptions<'_>) {
    worker.send_owned(me, trigger, vec![1], 1);
    worker.send_owned(me, SendOptions::tagged(Tag(7)).synchronous(), vec![7; 100_000], 1);
    let mut room = vec![0; 100_000];
    let outcome = catch_unwind(AssertUnwindSafe(|| worker.recv(Tag(7), &mut room))).map_err(std::mem::forget);
    assert_eq!(outcome.expect("the receive unwound").unwrap().len, room.len());
}

#[test]
fn a_panic_in_the_drop_of_a_reply_is_contained() {
    let (mut worker, me) = alone();
    worker.set_handler(HandlerId(1), |mut message| message.reply(Tag(9), Buffer::Pack(Box::new(Bomb(3)))).unwrap());
    receive_behind(&mut worker, me, SendOptions::active(HandlerId(1), b""));
    assert_eq!(worker.recv(Tag(9), &mut [0]).unwrap().len, 1);
}

#[test]
fn a_panic_in_the_drop_of_a_handlers_panic_is_contained() {
    let (mut worker, me) = alone();
    worker.set_handler(HandlerId(1), |_| panic_any(Bomb(3)));
    receive_behind(&mut worker, me, SendOptions::active(HandlerId(1), b""));
    assert!(std::iter::from_fn(|| worker.next_event()).any(|event| matches!(event, PeerEvent::HandlerPanicked(..))));
}

#[test]
fn a_callback_fails_its_own_receive_whatever_its_error_or_its_panic_does() {
    let failures: [fn() -> CallbackError; 3] = [|| Box::new(Unprintable), || Box::new(Bomb(3)), || panic_any(Bomb(3))];
    for failure in failures {
        let (mut worker, me) = alone();
        let request = worker.recv_owned(Tag(1), Buffer::Unpack(Box::new(Failing(failure))), 0);
        receive_behind(&mut worker, me, Tag(1).into());
        assert_eq!(worker.wait(request).unwrap().result().unwrap_err().kind(), ErrorKind::Callback);
    }
}

/// A transport that panics when it is asked to connect, or else when it is polled.
#[derive(Clone)]
struct Broken {
    panics_in_connect: bool,
}

impl Transport for Broken {
    fn name(&self) -> &'static str {
        "broken"
    }
    fn wire_id(&self) -> u8 {
        200
    }
    fn open(&self, _: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(self.clone()))
    }
}

impl Domain for Broken {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }
    fn port(&self, _: WorkerId) -> Result<Box<dyn Port>> {
        Ok(Box::new(self.clone()))
    }
}

impl Endpoint for Broken {
    fn reserve(&mut self, _: Slot, _: usize) -> Option<&mut [u8]> {
        None
    }

    fn commit(&mut self, _: Slot, _: usize, _: Urgency) -> Outcome {
        Outcome::Sent
    }

    fn is_settled(&mut self, _: Slot) -> bool {
        true
    }

    fn close(&mut self, _: Slot) {}
}

impl Port for Broken {
    fn hints(&self) -> Vec<Vec<u8>> {
        vec![Vec::new()]
    }
    fn start(&mut self, _: &Address) {}
    fn connect(&mut self, _: &Address, _: Instant) {
        assert!(!self.panics_in_connect, "a bug in the transport");
    }
    fn stop_connecting(&mut self, _: WorkerId) {}
    fn poll(&mut self, _: &mut dyn Sink) -> bool {
        panic!("a bug in the transport")
    }
    fn maintain(&mut self, _: Instant, _: &mut dyn Sink) -> bool {
        false
    }
}

#[test]
fn a_transports_panic_aborts_rather_than_leave_a_buffer_posted() {
    const CASE: &str = "UNWINDING_CASE";
    let Ok(case) = std::env::var(CASE) else {
        for case in ["blocking receive", "owned send", "owned receive"] {
            let mut child = std::process::Command::new(std::env::current_exe().unwrap());
            let output = child.args(["a_transports_panic", "--nocapture"]).env(CASE, case).output().unwrap();
            assert!(String::from_utf8_lossy(&output.stderr).contains("a bug in the transport"), "{case}: {output:?}");
            assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{case}");
        }
        return;
    };
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable).unwrap();
    let transport = Broken { panics_in_connect: case != "blocking receive" };
    let mut worker = weftline::Builder::empty().transport(transport).build().unwrap().worker().unwrap();
    let peer = worker.add_peer(&Address::new(Secret::generate().unwrap(), &[Hint { transport: 200, bytes: vec![] }]));
    let _ = catch_unwind(AssertUnwindSafe(|| match case.as_str() {
        "blocking receive" => _ = worker.recv(Tag(1), &mut [0]),
        "owned send" => _ = worker.send_owned(peer, Tag(1), vec![0], 0),
        _ => _ = worker.recv_owned(Pattern::tagged(Tag(1)).source(peer), vec![0], 0),
    }));
    std::process::exit(0);
}
