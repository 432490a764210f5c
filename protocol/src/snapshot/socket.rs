//! The abstract Unix socket on which a worker gives `weftline inspect` its snapshot.
//!
//! To connect is to ask: the worker reads nothing, writes the answer as far as there is room, and hangs up. No call
//! blocks, and the worker rests after each answer, so no inspector can hold its messages up.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use weftline_core::fork::Private;
use weftline_core::launch::peer_credentials;
use weftline_core::poller::Poller;
use weftline_core::{Error, Result, WorkerId};

/// The socket's name is this and the worker's id. Its number is the version of the answer, which is a snapshot as JSON.
pub const SOCKET_PREFIX: &str = "weftline-inspect-1-";

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Callers that are taken at a time. Those of an inspector that has given up may have piled up.
const MOST_CALLERS: usize = 64;
/// Unfinished answers. A further caller takes the place of the oldest.
const MOST_ANSWERS: usize = 4;
const TIME_TO_READ: Duration = Duration::from_secs(10);
/// After callers, no further ones are taken for this many times as long as they took, within these bounds.
const REST_FACTOR: u32 = 20;
const SHORTEST_REST: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_millis(800);

pub struct Socket {
    listener: Private<OwnedFd>,
    /// It has the listener, except during a rest.
    poller: Poller,
    rests_until: Option<Instant>,
    answers: Vec<Answer>,
}

struct Answer {
    caller: Private<OwnedFd>,
    bytes: Arc<[u8]>,
    sent: usize,
    deadline: Instant,
}

impl Socket {
    pub fn open(worker: WorkerId) -> Result<Self> {
        let listen = || {
            let name = SocketAddrUnix::new_abstract_name(format!("{SOCKET_PREFIX}{:032x}", worker.bits()).as_bytes())?;
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
            net::bind(&socket, &name)?;
            net::listen(&socket, i32::MAX)?;
            Ok(socket)
        };
        let listener = Private::open(listen).map_err(|cause: Errno| Error::system("listen on a Unix socket", cause))?;
        let poller = Poller::new()?;
        poller.add(&listener, 0, false)?;
        Ok(Self { listener, poller, rests_until: None, answers: Vec::new() })
    }

    /// Takes new callers, who share one result of `answer`, and goes on with earlier answers.
    pub fn serve(&mut self, now: Instant, answer: impl FnOnce() -> Vec<u8>) {
        if self.rests_until.is_some_and(|until| now >= until) {
            self.rests_until = self.poller.add(&self.listener, 0, false).err().map(|_| now + LONGEST_REST);
        }
        if self.rests_until.is_none() && self.poller.ready().len() > 0 {
            let start = Instant::now();
            self.take_callers(now, answer);
            self.poller.remove(&self.listener);
            let time = start.elapsed();
            self.rests_until = Some(now + time + (REST_FACTOR * time).clamp(SHORTEST_REST, LONGEST_REST));
        }
        self.answers.retain_mut(|answer| answer.send_more() && now < answer.deadline);
    }

    fn take_callers(&mut self, now: Instant, answer: impl FnOnce() -> Vec<u8>) {
        let bytes = std::cell::LazyCell::new(|| Arc::<[u8]>::from(answer()));
        for _ in 0..MOST_CALLERS {
            let Ok(caller) = Private::open(|| net::accept_with(&self.listener, FLAGS)) else { return };
            let has_left = net::send(&caller, &[], SendFlags::NOSIGNAL).is_err();
            if has_left || !may_ask(caller.as_fd()) {
                continue;
            }
            let mut answer = Answer { caller, bytes: Arc::clone(&bytes), sent: 0, deadline: now + TIME_TO_READ };
            if answer.send_more() {
                if self.answers.len() == MOST_ANSWERS {
                    self.answers.remove(0);
                }
                self.answers.push(answer);
            }
        }
    }

    /// How long the worker may sleep on the descriptor.
    pub fn next_timeout(&self, now: Instant) -> Duration {
        match self.rests_until {
            _ if !self.answers.is_empty() => SHORTEST_REST,
            Some(until) => until.saturating_duration_since(now),
            None => Duration::MAX,
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}

impl Answer {
    /// Returns whether some is left for later.
    fn send_more(&mut self) -> bool {
        match net::send(&self.caller, &self.bytes[self.sent..], SendFlags::NOSIGNAL) {
            Ok(len) => {
                self.sent += len;
                self.sent < self.bytes.len()
            }
            Err(cause) => matches!(cause, Errno::AGAIN | Errno::INTR),
        }
    }
}

/// Whether the caller is this process's user, or root.
fn may_ask(caller: BorrowedFd<'_>) -> bool {
    /// In a user namespace, every user that has no id there appears under this one.
    const OVERFLOW_USER: u32 = 65534;
    let maps_every_user = || std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    peer_credentials(caller).is_some_and(|libc::ucred { uid, .. }| {
        uid == 0 || (uid == rustix::process::geteuid().as_raw() && (uid != OVERFLOW_USER || maps_every_user()))
    })
}
