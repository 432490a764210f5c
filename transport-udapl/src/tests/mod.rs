//! What the conformance suite does not ask. All but `unavailable` need the adapters that `ci/rdma` provides.

mod address;
#[path = "../../tests/common/mod.rs"]
mod common;
mod device;
mod leaving;
mod liveness;
mod strangers;
mod unavailable;

use std::cell::Cell;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use weftline::{Completion, PeerId, Request, Tag, Worker};
use weftline_testkit::bytes;

use self::common::{builder, lacks_adapters};

/// Tells a process which part of a test it plays.
const ROLE: &str = "UDAPL_TEST_ROLE";
const PATIENCE: Duration = Duration::from_secs(60);

thread_local! {
    /// Added to the address of each flush word that this thread tells a peer, so that a test can make fences fail.
    pub static FLUSH_KEY_SHIFT: Cell<u64> = const { Cell::new(0) };
}

/// In a process that `again` started, its role.
fn role() -> Option<String> {
    std::env::var(ROLE).ok()
}

/// The command that runs the current test in another process.
fn again(role: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
    command.env(ROLE, role).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Checks that such a process ran the test and passed.
#[track_caller]
fn assert_passed(output: std::io::Result<Output>) {
    let output = output.unwrap();
    let said = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
    assert!(output.status.success() && said.contains(" 1 passed"), "{}\n{said}", output.status);
}

/// `ci/rdma` names one provider for each of its VMs.
fn on_each_provider(test: impl Fn(&str)) {
    if !lacks_adapters() {
        let only = std::env::var("UDAPL_TEST_PROVIDER");
        only.as_deref().map_or(vec!["cma", "scm"], |provider| vec![provider]).into_iter().for_each(test);
    }
}

/// A worker of a new context on the provider's first or second device.
fn worker(provider: &str, device: usize, settings: &[(&str, &str)]) -> Worker {
    let builder = builder(&format!("{provider}{device}"));
    settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value)).build().unwrap().worker().unwrap()
}

/// Asks until there is an answer.
#[track_caller]
fn until<T>(mut ask: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(start.elapsed() < PATIENCE, "it hangs");
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn make_progress(workers: &mut [Worker], time: Duration) {
    let start = Instant::now();
    until(|| {
        workers.iter_mut().for_each(|worker| _ = worker.progress());
        (start.elapsed() > time).then_some(())
    });
}

/// Waits for a request while another worker makes progress too.
#[track_caller]
fn finish(worker: &mut Worker, request: Request, other: &mut Worker) -> Completion {
    until(|| {
        other.progress();
        worker.wait_timeout(request, Duration::ZERO).unwrap()
    })
}

/// Sends and checks a message of `len` bytes, and gives the receiver as the sender knows it.
#[track_caller]
fn deliver(sender: &mut Worker, receiver: &mut Worker, len: usize) -> PeerId {
    let peer = sender.add_peer(receiver.address());
    let (sent, received) =
        (sender.send_owned(peer, Tag(1), bytes(1, len), 0), receiver.recv_owned(Tag(1), vec![0; len], 0));
    finish(sender, sent, receiver).result().unwrap();
    let completion = finish(receiver, received, sender);
    assert_eq!(completion.result().unwrap().peer, receiver.add_peer(sender.address()));
    assert!(completion.into_vec().unwrap() == bytes(1, len));
    peer
}
