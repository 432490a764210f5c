//! Running out of descriptors, ports and memory, and calling without the secret.

use std::io::Read;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use weftline::{Access, Address, Error, ErrorKind};
use weftline_core::Secret;
use weftline_core::handshake::Handshake;

use crate::partner::{
    LARGE, Partner, descriptors, echo, isolate, set_variable, shell, status, use_up_descriptors, worker,
};

crate::tests! {
    ["shm", "tcp"]: running_out_of_descriptors_at_any_step_is_named,
    ["shm", "tcp"]: a_server_without_descriptors_turns_callers_away_and_serves_the_rest,
    ["tcp"]: running_out_of_ports_is_named,
    ["shm"]: running_out_of_address_space_is_named,
    ["shm"]: a_caller_without_the_secret_gets_no_byte_and_no_descriptor,
}

/// One call has failed, and may be made again.
fn check_limit(error: Error, name: &str) {
    assert!(error.kind() == ErrorKind::Limit && error.to_string().contains(name), "{error:?}");
}

/// A connection has failed, which must never pass for a reason to make the same call again.
fn check_refused(error: Error, name: &str) {
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains(name), "{error:?}");
}

/// A shortage is waited out for the connect timeout.
fn give_up_soon() {
    set_variable("WEFTLINE_CONNECT_TIMEOUT", "0.5");
}

fn with_limit<T>(resource: Resource, limit: u64, work: impl FnOnce() -> T) -> T {
    let before = getrlimit(resource);
    setrlimit(resource, Rlimit { current: Some(limit), ..before }).unwrap();
    (work(), setrlimit(resource, before).unwrap()).0
}

/// Each round has one more descriptor than the last.
fn running_out_of_descriptors_at_any_step_is_named() {
    give_up_soon();
    let [old, new] = [(); 2].map(|()| Partner::new());
    let (mut worker, old) = old.meet();
    let (new, context) = (worker.add_peer(&new.address), worker.context().clone());
    let with_free = |free: usize, check: fn(Error, &str), work: &mut dyn FnMut() -> weftline::Result<()>| {
        let _taken = use_up_descriptors(free);
        work().map_err(|error| check(error, "`ulimit -n`")).is_ok()
    };
    let needed = (0..20).position(|free| with_free(free, check_limit, &mut || context.worker().map(drop)));
    assert!(needed > Some(2));
    let mut connect = || {
        let outcome = worker.endpoint(new)?.connect().and_then(|()| echo(&mut worker, new, LARGE));
        echo(&mut worker, old, LARGE).unwrap();
        outcome
    };
    assert!((0..20).position(|free| with_free(free, check_refused, &mut connect)) > Some(0));
}

/// Of three limits in a row, some leave a descriptor for the call and none for its memory.
fn a_server_without_descriptors_turns_callers_away_and_serves_the_rest() {
    give_up_soon();
    let open = descriptors().len();
    for limit in open + 18..open + 21 {
        let (server, mut clients) = (Partner::start("partner", &format!("ulimit -n {limit}; exec")), Vec::new());
        let (mut late, peer) = loop {
            let mut client = worker();
            let peer = client.add_peer(&server.address);
            match echo(&mut client, peer, 10) {
                Ok(()) => clients.push((client, peer)),
                Err(error) => break (check_refused(error, "`ulimit -n`"), (client, peer)).1,
            }
        };
        assert!(clients.len() > 1);
        clients.iter_mut().for_each(|(client, peer)| echo(client, *peer, LARGE).unwrap());
        clients.clear();
        while let Err(error) = late.endpoint(peer).unwrap().connect() {
            check_refused(error, "`ulimit -n`");
        }
        echo(&mut late, peer, 10).unwrap();
    }
}

fn running_out_of_ports_is_named() {
    give_up_soon();
    isolate();
    shell("echo 40000 40003 >/proc/sys/net/ipv4/ip_local_port_range");
    let server = Partner::start("partner", "WEFTLINE_TCP_PORT_RANGE=7000 exec");
    let context = weftline::builder().set("WEFTLINE_TCP_PORT_RANGE", "7001-7005").build().unwrap();
    let mut clients = [(); 5].map(|()| context.worker().unwrap());
    check_limit(context.worker().unwrap_err(), "WEFTLINE_TCP_PORT_RANGE=7001-7005");
    let mut call = |at: usize| {
        let peer = clients[at].add_peer(&server.address);
        echo(&mut clients[at], peer, 10)
    };
    check_refused((0..5).try_for_each(&mut call).unwrap_err(), "ip_local_port_range");
    check_limit(weftline::context().unwrap().worker().unwrap_err(), "ip_local_port_range");
    call(0).unwrap();
}

fn running_out_of_address_space_is_named() {
    give_up_soon();
    let [old, new] = [(); 2].map(|()| Partner::new());
    let (mut worker, old) = old.meet();
    let new = worker.add_peer(&new.address);
    // Room for the heap to grow, and not for a lane.
    with_limit(Resource::As, (status("VmSize:").parse::<u64>().unwrap() + 400) << 10, || {
        check_refused(echo(&mut worker, new, 10).unwrap_err(), "`ulimit -v`");
        check_limit(worker.context().allocate(1 << 30, Access::ALL).unwrap_err(), "`ulimit -v`");
        echo(&mut worker, old, 10).unwrap();
    });
    worker.endpoint(new).unwrap().connect().unwrap();
    echo(&mut worker, new, LARGE).unwrap();
}

/// Anyone can read the socket's name in /proc. A descriptor travels only with a byte.
fn a_caller_without_the_secret_gets_no_byte_and_no_descriptor() {
    let partner = Partner::new();
    let name = SocketAddr::from_abstract_name(format!("weftline-{:032x}", partner.address.id().bits())).unwrap();
    let ((mut socket, other), mut heard) = (UnixStream::pair().unwrap(), [0; 56]);
    Handshake::call(&Address::new(Secret::generate().unwrap(), &[])).unwrap().advance(other.as_fd()).unwrap();
    socket.read_exact(&mut heard).unwrap();
    let mut socket = UnixStream::connect_addr(&name).unwrap();
    std::io::Write::write_all(&mut socket, &heard).unwrap();
    assert_eq!(socket.read(&mut heard).unwrap(), 0);
    partner.meet();
}
