//! Setting up lanes: the handshake on an abstract Unix socket, and then one message each way with the
//! descriptors of a segment and a bell. Of two calls that cross, one becomes the lane.
//!
//! The called side passes its memory first. The caller passes its own once it has mapped that, and the called side
//! confirms with a byte. So neither opens a lane that the other lacks the descriptors or the memory for.

use std::collections::HashMap;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use weftline_core::fork::Private;
use weftline_core::handshake::{self, Handshake, MAX_UNPROVEN, Spare, Stage};
use weftline_core::poller::Poller;
use weftline_core::{Address, Attempts, Error, ErrorKind, Result, WorkerId};

use crate::Host;
use crate::bell::{BITS, Bell};
use crate::copy::{Neighbour, Witness};
use crate::lane::{Doorbell, Lane, Segment};

/// Poller keys from here on are the linker's; the first is the listener's.
pub const KEYS: u64 = 1 << 32;
/// How often a call is made when the other end keeps hanging up, as it does on the oldest of too many.
const CALLS: u32 = 3;

/// In place of the memory or the confirmation.
const EXHAUSTED: u8 = 1;

struct Attempt {
    socket: Private<OwnedFd>,
    handshake: Handshake,
    started: Instant,
    /// The segment and the bit that we sent, once the handshake is accepted.
    offered: Option<(Segment, usize)>,
    /// The segment, the bell, the bit and the witness that the peer sent.
    taken: Option<(Segment, Bell, usize, Witness)>,
}

impl Attempt {
    fn new(socket: Private<OwnedFd>, handshake: Handshake, started: Instant) -> Self {
        Self { socket, handshake, started, offered: None, taken: None }
    }
}

/// A connection that was asked for.
struct Wish {
    address: Address,
    calls: u32,
    failure: Option<Error>,
}

/// A finished set-up.
pub struct Linked {
    pub lane: Lane,
    pub peer: Address,
    pub token: u64,
    /// The bit of our bell that the peer rings.
    pub bit: usize,
}

pub struct Linker {
    listener: Private<OwnedFd>,
    spare: Spare,
    bell: OwnedFd,
    pub own: Option<Address>,
    attempts: Attempts<Attempt>,
    wishes: HashMap<WorkerId, Wish>,
    /// Why the last call to each peer came to nothing.
    pub failures: HashMap<WorkerId, Error>,
    next_bit: usize,
    /// Set while the listener is not watched, because accepting failed.
    deaf: bool,
}

fn socket_name(worker: WorkerId) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("weftline-{:032x}", worker.bits()).as_bytes())
}

fn new_socket() -> Result<Private<OwnedFd>, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None))
}

impl Linker {
    pub fn new(worker: WorkerId, bell: OwnedFd, poller: &Poller) -> Result<Self> {
        let listen = || {
            let socket = new_socket()?;
            net::bind(&socket, &socket_name(worker)?)?;
            net::listen(&socket, i32::MAX).map(|()| socket)
        };
        let listener = listen().map_err(|cause| Error::system("listen on a Unix socket", cause))?;
        poller.add(&listener, KEYS, false)?;
        let (attempts, wishes, failures) = (Attempts::default(), HashMap::new(), HashMap::new());
        Ok(Self {
            listener,
            spare: Spare::take(),
            bell,
            own: None,
            attempts,
            wishes,
            failures,
            next_bit: 0,
            deaf: false,
        })
    }

    pub fn connect(&mut self, peer: &Address, poller: &Poller, now: Instant) {
        if self.is_calling(peer.id()) {
            return;
        }
        self.failures.remove(&peer.id());
        self.wishes.insert(peer.id(), Wish { address: peer.clone(), calls: 0, failure: None });
        self.call(peer.id(), poller, now);
    }

    pub fn stop_connecting(&mut self, peer: WorkerId, poller: &Poller) {
        self.wishes.remove(&peer);
        self.attempts.keys_with(peer).into_iter().for_each(|key| poller.remove(&self.attempts.remove(key).socket));
    }

    pub fn is_calling(&self, peer: WorkerId) -> bool {
        self.wishes.contains_key(&peer)
    }

    /// Whether a set-up is under way with someone who has proven to know an address.
    pub fn is_busy(&self) -> bool {
        !self.wishes.is_empty()
            || self.attempts.iter().any(|(_, attempt)| attempt.handshake.stage() != Stage::AwaitingHello)
    }

    /// How long until something is due that no descriptor reports.
    pub fn patience(&self) -> Duration {
        let idle = |peer: &WorkerId| self.attempts.with(*peer).next().is_none();
        if self.deaf || self.wishes.keys().any(idle) { Duration::from_millis(5) } else { Duration::MAX }
    }

    fn call(&mut self, peer: WorkerId, poller: &Poller, now: Instant) {
        let Some(wish) = self.wishes.get_mut(&peer) else { return };
        let connected = new_socket().and_then(|socket| net::connect(&socket, &socket_name(peer)?).map(|()| socket));
        let attempt = match connected {
            // Its queue of callers is full, so it is there and busy.
            Err(Errno::AGAIN | Errno::INTR) => return,
            Err(Errno::CONNREFUSED) => Err(Error::new(
                ErrorKind::Unreachable,
                "no such worker in this network namespace: it is elsewhere, or gone",
            )),
            Err(cause) => Err(Error::system("call the peer's Unix socket", cause)),
            Ok(socket) => Handshake::call(&wish.address).and_then(|mut handshake| {
                handshake.advance(socket.as_fd())?;
                Ok(Attempt::new(socket, handshake, now))
            }),
        };
        wish.calls += 1;
        if let Err(error) = attempt.and_then(|attempt| self.watch(attempt, poller)) {
            self.note_failure(peer, &error);
        }
    }

    fn watch(&mut self, attempt: Attempt, poller: &Poller) -> Result<usize> {
        poller.add(&attempt.socket, KEYS + 1 + self.attempts.vacant_key() as u64, false)?;
        Ok(self.attempts.insert(attempt.handshake.peer().map(Address::id), attempt))
    }

    fn note_failure(&mut self, peer: WorkerId, error: &Error) {
        if let Some(wish) = self.wishes.get_mut(&peer)
            && (error.kind() != ErrorKind::Closed || wish.calls >= CALLS)
        {
            wish.failure = Some(error.clone());
        }
    }

    /// Takes each set-up as far as it goes, given the poller's `ready` keys. `has_lane` says which peers have one.
    /// Returns the new lanes, and the peers that cannot be reached.
    pub fn advance(
        &mut self,
        ready: &[u64],
        (host, poller, now): (&Host, &Poller, Instant),
        has_lane: impl Fn(WorkerId) -> bool,
    ) -> (Vec<Linked>, Vec<WorkerId>) {
        let mut due: Vec<usize> =
            ready.iter().filter_map(|key| key.checked_sub(KEYS + 1)).map(|key| key as usize).collect();
        if self.deaf || ready.contains(&KEYS) {
            self.accept(poller, now, &mut due);
        }
        // These wait for a rival rather than for their socket, so they go last.
        let waits = |attempt: &Attempt| attempt.handshake.stage() == Stage::Proven || attempt.handshake.has_output();
        due.extend(self.attempts.iter().filter(|(_, attempt)| waits(attempt)).map(|(key, _)| key));
        let mut linked: Vec<Linked> = Vec::new();
        for key in due {
            let taken = |peer| has_lane(peer) || linked.iter().any(|link| link.peer.id() == peer);
            match self.attempts.get(key).is_some().then(|| self.step(key, host, poller, taken)) {
                Some(Ok(link)) => linked.extend(link),
                Some(Err(error)) => {
                    let attempt = self.attempts.remove(key);
                    poller.remove(&attempt.socket);
                    if error.kind() == ErrorKind::Limit && attempt.handshake.stage() == Stage::Accepted {
                        // If this fails, the peer still sees the socket close.
                        _ = net::send(&attempt.socket, &[EXHAUSTED], net::SendFlags::NOSIGNAL);
                    }
                    if let Some(peer) = attempt.handshake.peer() {
                        self.note_failure(peer.id(), &error);
                    }
                }
                None => {}
            }
        }
        linked.iter().for_each(|link| drop(self.wishes.remove(&link.peer.id())));
        (linked, self.settle_wishes(poller, now))
    }

    /// Calls again, or gives up, for each wish that has no set-up under way.
    fn settle_wishes(&mut self, poller: &Poller, now: Instant) -> Vec<WorkerId> {
        let idle: Vec<_> =
            self.wishes.keys().copied().filter(|&peer| self.attempts.with(peer).next().is_none()).collect();
        let mut unreachable = Vec::new();
        for peer in idle {
            match self.wishes.get_mut(&peer).and_then(|wish| wish.failure.take()) {
                Some(failure) => {
                    self.wishes.remove(&peer);
                    self.failures.insert(peer, failure);
                    unreachable.push(peer);
                }
                None => self.call(peer, poller, now),
            }
        }
        unreachable
    }

    fn accept(&mut self, poller: &Poller, now: Instant, due: &mut Vec<usize>) {
        let Some(own) = self.own.clone() else { return };
        let mut failed = false;
        for _ in 0..MAX_UNPROVEN / 4 {
            match handshake::accept(self.listener.as_fd()) {
                Ok(socket) => due.extend(self.watch(Attempt::new(socket, Handshake::answer(&own), now), poller)),
                Err(cause) => {
                    failed = handshake::is_scarcity(&cause);
                    break;
                }
            }
        }
        // A silent caller is about to prove itself or to free its descriptor, so the others can wait for that.
        let hopeless = failed && self.attempts.iter().all(|(_, other)| other.handshake.stage() != Stage::AwaitingHello);
        let stuck = failed && !(hopeless && self.spare.turn_away(self.listener.as_fd()));
        self.deaf = poller.pause([(KEYS, self.listener.as_fd())], self.deaf, stuck);
        let calls = self.attempts.iter().map(|(key, attempt)| (&attempt.handshake, attempt.started, key));
        let overflow = handshake::overflow(calls, failed, now);
        overflow.into_iter().for_each(|key| poller.remove(&self.attempts.remove(key).socket));
    }

    fn step(
        &mut self,
        key: usize,
        host: &Host,
        poller: &Poller,
        taken: impl Fn(WorkerId) -> bool,
    ) -> Result<Option<Linked>> {
        let attempt = &mut self.attempts[key];
        let mut stage = attempt.handshake.advance(attempt.socket.as_fd())?;
        let (Some(own), Some(peer)) = (&self.own, attempt.handshake.peer().cloned()) else { return Ok(None) };
        self.attempts.identify(key, peer.id());
        if stage == Stage::Proven {
            let rival = |other: &Attempt| matches!(other.handshake.stage(), Stage::AwaitingVerdict | Stage::Accepted);
            if handshake::leads(own.id(), peer.id()) {
                if taken(peer.id()) {
                    let attempt = self.attempts.remove(key);
                    poller.remove(&attempt.socket);
                    attempt.handshake.decline(attempt.socket.as_fd());
                    return Ok(None);
                }
                if self.attempts.with(peer.id()).any(|(_, other)| rival(other)) {
                    return Ok(None);
                }
            }
            let attempt = &mut self.attempts[key];
            attempt.handshake.proceed(own, host.barriers.into());
            stage = attempt.handshake.advance(attempt.socket.as_fd())?;
        }
        match stage {
            Stage::Accepted => self.exchange(key, peer, host, poller),
            Stage::Declined => Err(Error::new(ErrorKind::Closed, "the peer says that it is connected already")),
            _ => Ok(None),
        }
    }

    fn exchange(&mut self, key: usize, peer: Address, host: &Host, poller: &Poller) -> Result<Option<Linked>> {
        let Attempt { socket, handshake, offered, taken, .. } = &mut self.attempts[key];
        let (socket, calling) = (socket.as_fd(), handshake.is_calling());
        let mut offer = || {
            let (inbox, fd) = Segment::create()?;
            let witness = host.exposer.as_ref().map_or(Witness { address: 0, value: 0 }, |exposer| exposer.witness());
            let bit = self.next_bit;
            self.next_bit = (bit + 1) % BITS;
            send_terms(socket, [bit as u64, witness.address, witness.value], [fd.as_fd(), self.bell.as_fd()])?;
            Result::Ok(Some((inbox, bit)))
        };
        if offered.is_none() && !calling {
            *offered = offer()?;
        }
        if taken.is_none() {
            let Some(([bit, address, value], [outbox, bell])) = receive_terms(socket)? else { return Ok(None) };
            let (outbox, bell) = (Segment::map(outbox.as_fd())?, Bell::map(bell.as_fd())?);
            *taken = Some((outbox, bell, bit as usize % BITS, Witness { address, value }));
        }
        if offered.is_none() {
            *offered = offer()?;
        }
        let mut byte = [0];
        let confirmation = match calling {
            true => net::recv(socket, &mut byte, net::RecvFlags::empty()).map(|read| read.0),
            false => net::send(socket, &byte, net::SendFlags::NOSIGNAL),
        };
        match confirmation {
            Ok(1) if byte == [EXHAUSTED] => return Err(exhausted()),
            Ok(1) => {}
            Err(Errno::AGAIN | Errno::INTR) if calling => return Ok(None),
            _ => return Err(Error::new(ErrorKind::Unreachable, "the peer is gone, or could not map shared memory")),
        }
        let Attempt { socket, handshake, offered, taken, .. } = self.attempts.remove(key);
        poller.remove(&socket);
        Ok(offered.zip(taken).map(|((inbox, own_bit), (outbox, bell, bit, witness))| {
            let neighbour = match (&host.exposer, witness.address) {
                (None, _) => Err(format!("{} is off", crate::DIRECT_COPY.name)),
                (_, 0) => Err(format!("the peer has {} off", crate::DIRECT_COPY.name)),
                _ => Neighbour::probe(peer_process(socket.as_fd()), witness),
            };
            let mut lane = Lane::new(inbox, outbox, Doorbell { bell, bit, socket }, neighbour);
            lane.may_skip_bell = host.barriers && handshake.note() == 1;
            Linked { lane, peer, token: handshake.token(), bit: own_bit }
        }))
    }
}

fn exhausted() -> Error {
    Error::new(ErrorKind::Limit, "the peer has run out of descriptors (`ulimit -n`) or of memory for another lane")
}

/// The id, as we see it, of the process at the other end; 0 if it has none in our namespace.
fn peer_process(socket: BorrowedFd<'_>) -> libc::pid_t {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&credentials) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `credentials`, and nothing if it fails.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut credentials).cast(),
            &mut len,
        )
    };
    credentials.pid
}

fn send_terms(socket: BorrowedFd<'_>, words: [u64; 3], fds: [BorrowedFd<'_>; 2]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    control.push(net::SendAncillaryMessage::ScmRights(&fds));
    let bytes = words.map(u64::to_le_bytes);
    match net::sendmsg(socket, &[IoSlice::new(bytes.as_flattened())], &mut control, net::SendFlags::NOSIGNAL) {
        Ok(_) => Ok(()),
        Err(cause) => Err(Error::system("pass shared memory to the peer", cause)),
    }
}

fn receive_terms(socket: BorrowedFd<'_>) -> Result<Option<([u64; 3], [OwnedFd; 2])>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [[0; 8]; 3];
    let room = &mut [IoSliceMut::new(bytes.as_flattened_mut())];
    let received = match net::recvmsg(socket, room, &mut control, net::RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Ok(received) if received.flags.contains(net::ReturnFlags::CTRUNC) => Err(Errno::MFILE),
        other => other,
    };
    let len = received.map_err(|cause| Error::system("take the peer's shared memory", cause))?.bytes;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let net::RecvAncillaryMessage::ScmRights(passed) = message {
            fds.extend(passed);
        }
    }
    match fds.try_into() {
        Ok(fds) if len == size_of_val(&bytes) => Ok(Some((bytes.map(u64::from_le_bytes), fds))),
        _ if len == 1 && bytes[0][0] == EXHAUSTED => Err(exhausted()),
        _ => Err(Error::new(
            ErrorKind::Unreachable,
            "the peer passed no shared memory: it is gone, or could not make any",
        )),
    }
}
