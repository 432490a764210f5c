//! Finding the ports to test on, and running two workers against each other.

#![allow(dead_code, reason = "each test program uses a part")]

use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use weftline::{Builder, Context, PeerId, Result, Tag, Worker};
use weftline_testkit::bytes;

pub fn ports() -> &'static [String] {
    static PORTS: LazyLock<Vec<String>> = LazyLock::new(|| {
        let transports = weftline::builder().set("WEFTLINE_TRANSPORTS", "verbs").build().unwrap().transports();
        let devices = transports.into_iter().flat_map(|transport| transport.devices);
        devices.filter(|device| device.unusable.is_none()).map(|device| device.name).collect()
    });
    &PORTS
}

/// Whether the ports are soft-RoCE's or the model's.
pub fn is_emulated() -> bool {
    ports().iter().any(|port| port.starts_with("rxe")) || weftline_connectx::counters().is_ok()
}

/// Whether the environment leaves a worker's first peers their connections, as the defaults do.
pub fn has_direct_peers() -> bool {
    ["WEFTLINE_VERBS_CONNECTIONS", "WEFTLINE_VERBS_PROMOTION"].iter().all(|name| std::env::var_os(name).is_none())
}

pub fn skip() {
    weftline_testkit::skip("there is no RDMA device; ci/rdma runs this on soft-RoCE");
}

/// Verbs alone on these ports, with a timeout that notices a death within the time that the tests allow.
pub fn on(ports: &str) -> Builder {
    let timeout = if is_emulated() { "250ms" } else { "30ms" };
    let builder = weftline::builder().set("WEFTLINE_TRANSPORTS", "verbs").set("WEFTLINE_VERBS_TIMEOUT", timeout);
    builder.set("WEFTLINE_VERBS_DEVICES", ports)
}

/// A worker and its one peer.
pub struct End {
    pub worker: Worker,
    pub peer: PeerId,
}

pub fn ends_of(contexts: [&Context; 2]) -> [End; 2] {
    let [mut first, mut second] = contexts.map(|context| context.worker().unwrap());
    let peers = (first.add_peer(second.address()), second.add_peer(first.address()));
    [End { worker: first, peer: peers.0 }, End { worker: second, peer: peers.1 }]
}

pub fn ends(builders: [Builder; 2]) -> [End; 2] {
    ends_of(builders.map(|builder| builder.build().unwrap()).each_ref())
}

impl End {
    /// Makes progress on a thread for as long as `work` runs.
    pub fn serve_during<T>(&mut self, work: impl FnOnce() -> T) -> T {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let stopped = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !stopped.load(Ordering::Relaxed) {
                    // A wait returns at once while a completion is ready.
                    self.worker.progress();
                    self.worker.wait_for_activity(Some(Duration::from_millis(10)));
                }
            });
            let _stop = Stop(&stopped);
            work()
        })
    }

    pub fn paths(&mut self) -> Vec<String> {
        self.worker.endpoint(self.peer).unwrap().report().lanes.into_iter().map(|lane| lane.path).collect()
    }
}

/// What arrives at the second end when the first sends `message`.
pub fn carry([from, to]: &mut [End; 2], message: &[u8]) -> Result<Vec<u8>> {
    let receive = to.worker.recv_owned(weftline::Pattern::tagged(Tag(1)).source(to.peer), vec![0; message.len()], 0);
    to.serve_during(|| from.worker.send(from.peer, Tag(1), message))?;
    let completion = from.serve_during(|| to.worker.wait(receive))?;
    completion.result()?;
    Ok(completion.into_vec().unwrap())
}

pub fn check_carry(ends: &mut [End; 2], len: usize) {
    let message = bytes(len as u64, len);
    assert!(carry(ends, &message).unwrap() == message, "{len} bytes are wrong");
}

/// The command that runs the calling test again in a process of its own, where `role` gives `as_role`.
pub fn again(as_role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([std::thread::current().name().unwrap(), "--exact", "--nocapture", "--quiet"])
        .env("TEST_ROLE", as_role);
    command
}

pub fn role() -> Option<String> {
    std::env::var("TEST_ROLE").ok()
}

/// A fact about the first port in use.
pub fn fact(context: &Context, name: &str) -> String {
    let transport = context.transports().into_iter().find(|transport| transport.unavailable.is_none()).unwrap();
    transport.capabilities.iter().chain(&transport.devices[0].facts).find(|fact| fact.0 == name).unwrap().1.clone()
}
