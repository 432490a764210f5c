//! Telling a TCP listener whose accept queue is full from a path that drops packets.
//!
//! The kernel ignores a SYN while the queue is full, which looks just as a firewall does. So a listener gets a twin on
//! the same address and port, whose queue stays empty, and a filter steers each *probe* there. A probe is a connect
//! attempt whose SYN asks for an odd segment size. It sends no byte, and the twin queues only connections that do. So a
//! probe that connects proves that the path works and that the process lives, however long that computes.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::fork::Private;

/// No link has segments this short, and routers only ever lower a size to what some link has.
const PROBE_SEGMENT: libc::c_int = 333;
/// How long the twin waits for a probe's first byte, which never comes, before it queues the connection anyway.
const DEFERRAL_SECONDS: libc::c_int = 24 * 3600;

/// `sock_fprog`, with its padding spelled out so that no undefined byte goes to the kernel.
#[repr(C)]
struct FilterProgram {
    len: u16,
    padding: [u16; 3],
    steps: *const libc::sock_filter,
}

const _: () = assert!(size_of::<FilterProgram>() == size_of::<libc::sock_fprog>());

fn set_option<T>(socket: BorrowedFd<'_>, level: libc::c_int, name: libc::c_int, value: &T) -> io::Result<()> {
    let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of the value, and each caller passes the type that its option takes.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, len) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Makes a socket a probe. Call it before `connect`.
pub fn mark(socket: impl AsFd) -> io::Result<()> {
    // A reset makes the twin forget the probe at once.
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    set_option(socket.as_fd(), libc::IPPROTO_TCP, libc::TCP_MAXSEG, &PROBE_SEGMENT)
}

/// A classic BPF program that gives 1, the twin's place among the port's listeners, for a probe's SYN, and otherwise 0.
fn steering() -> [libc::sock_filter; 13] {
    use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LSH, BPF_RET, BPF_RSH, BPF_W};
    const IP_HEADER: u32 = libc::SKF_NET_OFF as u32;
    const TAX: u32 = libc::BPF_MISC;
    let jump = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let step = |code, k| jump(code, k, 0, 0);
    [
        // X becomes the length of the IP header: 40 for IPv6, and what the header says for IPv4.
        step(libc::BPF_LDX | libc::BPF_IMM, 40),
        step(BPF_LD | BPF_B | BPF_ABS, IP_HEADER),
        step(BPF_ALU | BPF_RSH, 4),
        jump(BPF_JMP | BPF_JEQ, 6, 4, 0),
        step(BPF_LD | BPF_B | BPF_ABS, IP_HEADER),
        step(BPF_ALU | BPF_AND, 0xf),
        step(BPF_ALU | BPF_LSH, 2),
        step(TAX, 0),
        // Linux puts the segment size first among the options: kind 2, length 4, and the value.
        step(BPF_LD | BPF_W | BPF_IND, IP_HEADER + 20),
        step(BPF_ALU | libc::BPF_XOR, 0x0204_0000),
        jump(BPF_JMP | BPF_JEQ, PROBE_SEGMENT as u32, 0, 1),
        step(BPF_RET, 1),
        step(BPF_RET, 0),
    ]
}

/// Gives a socket that is listening its twin. Accept from the twin too: a sandbox may ignore the filter.
///
/// The listener shares its port only from now on, so it was bound against other workers as strictly as ever.
pub fn add_twin<S: AsFd + From<OwnedFd>>(listener: impl AsFd) -> io::Result<Private<S>> {
    let address = net::getsockname(&listener)?;
    let (family, flags) = (address.address_family(), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
    let twin = Private::open(|| net::socket_with(family, SocketType::STREAM, flags, None).map(S::from))?;
    if family == AddressFamily::INET6 {
        sockopt::set_ipv6_v6only(&twin, sockopt::ipv6_v6only(&listener)?)?;
    }
    sockopt::set_socket_reuseaddr(&twin, true)?;
    sockopt::set_socket_reuseport(&twin, true)?;
    sockopt::set_socket_reuseport(&listener, true)?;
    set_option(twin.as_fd(), libc::IPPROTO_TCP, libc::TCP_DEFER_ACCEPT, &DEFERRAL_SECONDS)?;
    net::bind(&twin, &address)?;
    net::listen(&twin, i32::MAX)?;
    let steps = steering();
    let program = FilterProgram { len: steps.len() as u16, padding: [0; 3], steps: steps.as_ptr() };
    set_option(twin.as_fd(), libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, &program)?;
    Ok(twin)
}

#[cfg(test)]
mod tests {
    use std::net::{SocketAddr, TcpListener, TcpStream};

    use rustix::event::{PollFd, PollFlags, Timespec};

    use super::*;

    fn connects(to: SocketAddr, as_probe: bool, limit: Duration) -> bool {
        let family = if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK, None).unwrap();
        if as_probe {
            mark(&socket).unwrap();
        }
        _ = net::connect(&socket, &to);
        let mut set = [PollFd::new(&socket, PollFlags::OUT)];
        rustix::event::poll(&mut set, Some(&Timespec::try_from(limit).unwrap())).unwrap();
        net::getpeername(&socket).is_ok()
    }

    #[test]
    fn probes_connect_while_the_queue_is_full_and_never_fill_their_own() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, twin) = (listener.local_addr().unwrap(), add_twin::<TcpListener>(&listener).unwrap());
        net::listen(&listener, 1).unwrap();
        net::listen(&twin, 1).unwrap();
        let _queued = [(); 2].map(|()| TcpStream::connect(address).unwrap());
        assert!(!connects(address, false, Duration::from_millis(200)));
        assert!((0..20).all(|_| connects(address, true, Duration::from_secs(60))));
        assert!(twin.accept().is_err() && TcpListener::bind(address).is_err());
    }
}
