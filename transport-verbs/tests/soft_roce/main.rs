//! Faults of the network and of the host. They change both, so they run only in `ci/rxe-vm`, and one at a time.

#[path = "../common/mod.rs"]
mod common;
mod failover;
mod host;
mod network;
mod peers;

use std::process::Command;

use common::{End, ends, on};
use weftline::{Builder, ErrorKind};

fn in_the_vm() -> bool {
    let inside = std::env::var_os("RXE_VM").is_some();
    if !inside {
        weftline_testkit::skip("it changes the network, so it runs only under ci/rdma");
    }
    inside
}

fn shell(script: &str) {
    assert!(
        Command::new("sh")
            .args(["-ec", script])
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .status()
            .unwrap()
            .success(),
        "{script}"
    );
}

/// Runs a script when it is dropped.
struct Undo(&'static str);

fn change(script: &str, undo: &'static str) -> Undo {
    shell(script);
    Undo(undo)
}

impl Drop for Undo {
    fn drop(&mut self) {
        shell(self.0);
    }
}

fn across() -> [End; 2] {
    ends(["rxe0", "rxe1"].map(on))
}

fn assert_has(error: &weftline::Error, kind: ErrorKind, words: &[&str]) {
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
}

fn with_tcp(builder: Builder) -> Builder {
    builder.set("WEFTLINE_TRANSPORTS", "verbs,tcp").set("WEFTLINE_TCP_IF_INCLUDE", "lo")
}

fn lose_all_on_the_first_link() -> Undo {
    change("tc qdisc add dev veth0 root netem loss 100%", "tc qdisc del dev veth0 root")
}

/// Takes the first link down and its far end's address away, which then comes back in another entry of the GID table.
fn cut_the_first_link() -> Undo {
    let undo = "ip address add 10.77.0.2/24 dev veth1; ip link set veth1 up
        ip neighbour replace 10.77.0.1 dev veth1 lladdr 02:00:00:00:00:01
        ip neighbour replace 10.77.0.2 dev veth0 lladdr 02:00:00:00:00:02
        until ! rdma link | grep -q DOWN && grep -qs ffff:0a4d:0002 /sys/class/infiniband/rxe1/ports/1/gids/?; do sleep 0.05; done";
    change("ip link set veth1 down; ip address del 10.77.0.2/24 dev veth1", undo)
}
