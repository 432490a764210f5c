//! Setting up lanes: the handshake on an abstract Unix socket, and then one message each way with the
//! descriptors of a segment and a doorbell. Of two dials that cross, one becomes the lane.
//!
//! The called side passes its memory first. The caller passes its own once it has mapped that, and the called side
//! confirms with a byte. So neither opens a lane that the other lacks the descriptors or the memory for.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use weftline_core::dialer::{Backoff, Dial, Dialer, Policy, Retry};
use weftline_core::fork::Private;
use weftline_core::handshake::{self, Handshake, Stage};
use weftline_core::poller::Poller;
use weftline_core::report::{PathReport, PathState};
use weftline_core::{Acceptor, Address, Attempt, Error, ErrorKind, Result, WorkerId};

use crate::advisor::Advisor;
use crate::copy::{Neighbour, Witness};
use crate::doorbell::{BITS, Doorbell};
use crate::lane::{Lane, PeerDoorbell, Segment};
use crate::terms::{self, Terms};
use crate::{Host, NAME};

/// A peer that hangs up is dialled again, since it does so on the oldest of too many callers.
const POLICY: Policy = Policy {
    backoff: Backoff { first: Duration::from_millis(1), longest: Duration::from_millis(100) },
    max_attempts: 3,
};
/// The index of a dial's only path.
const PATH: usize = 0;
const ELSEWHERE: &str = "no such worker in this network namespace: it is elsewhere, or gone";

/// The memory that has passed over a socket since its handshake was accepted.
#[derive(Default)]
struct Exchange {
    sent: Option<OwnMemory>,
    received: Option<PeerMemory>,
}

/// What we have sent.
struct OwnMemory {
    inbox: Segment,
    /// The bit of our doorbell that the peer rings.
    bit: usize,
    /// The segment's descriptor, if the peer has to open it through /proc.
    _descriptor: Option<OwnedFd>,
}

/// What the peer has sent.
struct PeerMemory {
    outbox: Segment,
    doorbell: Doorbell,
    /// The bit of the peer's doorbell that we ring.
    bit: usize,
    witness: Witness,
}

/// A finished set-up.
pub struct Linked {
    pub lane: Lane,
    pub peer: Address,
    pub token: u64,
    /// The bit of our doorbell that the peer rings.
    pub bit: usize,
}

/// A port's dials and handshakes.
pub struct Linker {
    pub own: Option<Address>,
    host: Arc<Host>,
    acceptor: Acceptor<OwnedFd, Exchange>,
    /// A connect attempt is named by its key in the acceptor's table.
    dialer: Dialer<Address, (), usize>,
    /// How many lanes each peer has that are neither lost nor closed.
    lanes: HashMap<WorkerId, usize>,
    /// The memory of our doorbell, which each peer maps.
    doorbell: OwnedFd,
    next_bit: usize,
}

fn socket_name(worker: WorkerId) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("weftline-{:032x}", worker.bits()).as_bytes())
}

fn new_socket() -> Result<Private<OwnedFd>, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None))
}

impl Linker {
    pub fn new(host: Arc<Host>, worker: WorkerId, doorbell: OwnedFd, poller: Arc<Poller>) -> Result<Self> {
        let listen = || {
            let socket = new_socket()?;
            net::bind(&socket, &socket_name(worker)?)?;
            net::listen(&socket, i32::MAX).map(|()| socket)
        };
        let listener = listen().map_err(|cause| Error::system("listen on a Unix socket", cause))?;
        let acceptor = Acceptor::new([listener], poller)?;
        Ok(Self {
            own: None,
            host,
            acceptor,
            dialer: Dialer::new(POLICY),
            lanes: HashMap::new(),
            doorbell,
            next_bit: 0,
        })
    }

    pub fn connect(&mut self, peer: &Address, now: Instant) {
        if self.dialer.active(peer.id()).is_none() {
            let mut dial = self.dialer.start(peer.id(), peer.clone(), now);
            dial.add((), now);
            self.start_attempt(&mut dial, now);
            self.dialer.put(peer.id(), dial);
        }
    }

    pub fn stop_connecting(&mut self, peer: WorkerId) {
        self.dialer.stop(peer);
        self.acceptor.attempts.remove_all(peer);
    }

    pub fn forget(&mut self, peer: WorkerId) {
        self.dialer.forget(peer);
    }

    /// Notes that a lane to `peer` was lost or closed. Call it once for each lane.
    pub fn lane_ended(&mut self, peer: WorkerId) {
        if let Some(count @ 2..) = self.lanes.remove(&peer) {
            self.lanes.insert(peer, count - 1);
        }
    }

    pub fn report(&self, peer: WorkerId) -> Option<PathReport> {
        let dial = self.dialer.get(peer)?;
        let path = &dial.paths()[PATH];
        if dial.is_active() {
            let shortage = path.last_error().filter(|error| error.kind() == ErrorKind::Limit);
            let reason =
                shortage.map_or("waiting for the peer to make progress".into(), |why| format!("waiting: {why}"));
            return Some(PathReport::new(NAME, "", PathState::Trying, reason));
        }
        path.failure().map(|error| match error.to_string() {
            reason if reason == ELSEWHERE => PathReport::new(NAME, "", PathState::Rejected, reason),
            _ => PathReport::failed(NAME, "", error),
        })
    }

    /// Whether a set-up is under way, other than with a caller that has proven nothing.
    pub fn is_busy(&self) -> bool {
        !self.dialer.is_idle() || self.acceptor.attempts.is_busy()
    }

    /// How long until something is due that no descriptor reports.
    pub fn next_timeout(&self, now: Instant) -> Duration {
        self.dialer.next_timeout(now).min(self.acceptor.next_timeout())
    }

    /// Connects to the peer's socket and sends the hello.
    fn start_attempt(&mut self, dial: &mut Dial<Address, (), usize>, now: Instant) {
        let connect = |socket| net::connect(&socket, &socket_name(dial.target.id())?).map(|()| socket);
        let started = match new_socket().and_then(connect) {
            Ok(socket) => Handshake::call(&dial.target).and_then(|mut handshake| {
                handshake.advance(socket.as_fd())?;
                self.acceptor.attempts.insert(Attempt { socket, handshake, started: now, state: Exchange::default() })
            }),
            Err(Errno::AGAIN | Errno::INTR) => {
                let busy = Error::new(ErrorKind::TimedOut, "the peer is busy, and its queue of callers is full");
                return dial.fail(PATH, busy, Retry::Always, now);
            }
            Err(Errno::CONNREFUSED) => Err(Error::new(ErrorKind::Unreachable, ELSEWHERE)),
            Err(cause) => Err(Error::system("connect to the peer's Unix socket", cause)),
        };
        match started {
            Ok(key) => dial.begin(PATH, key),
            Err(error) => dial.fail(PATH, error.clone(), self.retry_after(&error), now),
        }
    }

    /// A shortage at either end is waited out, since the next transport would keep the pair for good.
    fn retry_after(&self, error: &Error) -> Retry {
        match error.kind() {
            ErrorKind::Limit => Retry::For(self.host.connect_timeout),
            _ => handshake::retry_after(error),
        }
    }

    /// Takes each set-up as far as it goes, given the poller's `ready` keys.
    /// Returns the new lanes, and the peers that cannot be reached.
    pub fn advance(&mut self, ready: &[u64], now: Instant) -> (Vec<Linked>, Vec<WorkerId>) {
        let (mut linked, mut unreachable) = (Vec::new(), Vec::new());
        let Some(own) = &self.own else { return (linked, unreachable) };
        self.acceptor.poll(ready, own, now, |_| Ok(Exchange::default()));
        while let Some(key) = self.acceptor.attempts.next_due() {
            match self.step(key, now) {
                Ok(link) => linked.extend(link),
                Err(error) => self.attempt_failed(key, error, now),
            }
        }
        for peer in self.dialer.due(now) {
            // While the peer's own dial may still give a lane, ours is neither repeated nor given up.
            if self.acceptor.attempts.with(peer).next().is_none()
                && let Some(mut dial) = self.dialer.take(peer)
            {
                if dial.is_due(PATH, now) {
                    self.start_attempt(&mut dial, now);
                }
                if dial.is_exhausted() {
                    dial.stop();
                    unreachable.push(peer);
                }
                self.dialer.put(peer, dial);
            }
        }
        (linked, unreachable)
    }

    fn attempt_failed(&mut self, key: usize, error: Error, now: Instant) {
        let attempt = self.acceptor.attempts.remove(key);
        if error.kind() == ErrorKind::Limit && attempt.handshake.stage() == Stage::Accepted {
            terms::send_exhausted(attempt.socket.as_fd());
        }
        if let Some(peer) = attempt.peer() {
            if attempt.handshake.is_calling() {
                let retry = self.retry_after(&error);
                self.dialer.update(peer, |dial| dial.fail(PATH, error, retry, now));
            }
            self.dialer.wake(peer, now);
        }
    }

    /// Takes one socket as far as it goes. After an error, the attempt is still in the table.
    fn step(&mut self, key: usize, now: Instant) -> Result<Option<Linked>> {
        let attempts = &mut self.acceptor.attempts;
        let mut stage = attempts.advance(key)?;
        let (Some(own), Some(peer)) = (&self.own, attempts[key].handshake.peer().cloned()) else { return Ok(None) };
        if stage == Stage::Proven {
            if handshake::leads(own.id(), peer.id()) {
                if self.lanes.contains_key(&peer.id()) {
                    let attempt = attempts.remove(key);
                    if attempt.handshake.is_calling() {
                        // The lane in the way may be one whose end we have yet to notice.
                        self.dialer.update(peer.id(), |dial| dial.postpone(PATH, now + POLICY.backoff.first));
                    }
                    self.dialer.wake(peer.id(), now);
                    attempt.handshake.decline(attempt.socket.as_fd());
                    return Ok(None);
                }
                let mut stages = attempts.with(peer.id()).map(|rival| rival.handshake.stage());
                if stages.any(|stage| matches!(stage, Stage::AwaitingVerdict | Stage::Accepted)) {
                    return Ok(None);
                }
            }
            attempts.update(key, |attempt| attempt.handshake.proceed(own, 0));
            stage = attempts.advance(key)?;
        }
        if stage == Stage::Accepted {
            // Our own dial has lost to this one, and gives its descriptor back at once.
            self.dialer.update(peer.id(), |dial| {
                if let Some(&rival) = dial.paths()[PATH].attempt().filter(|&&rival| rival != key) {
                    attempts.remove(rival);
                    dial.postpone(PATH, now);
                }
            });
        }
        match stage {
            Stage::Accepted if self.exchange_memory(key)? => Ok(self.make_lane(key, peer)),
            Stage::Declined => Err(Error::new(ErrorKind::Closed, "the peer says that it is connected already")),
            _ => Ok(None),
        }
    }

    /// Passes memory each way over a socket whose handshake is accepted. Returns whether both sides have mapped it.
    fn exchange_memory(&mut self, key: usize) -> Result<bool> {
        self.acceptor.attempts.update(key, |Attempt { socket, handshake, state, .. }| {
            let (socket, calling) = (socket.as_fd(), handshake.is_calling());
            let mut send_memory = || {
                let (inbox, fd) = Segment::create()?;
                let exposer = self.host.exposer.as_ref();
                let witness = exposer.map_or(Witness { address: 0, value: 0 }, |exposer| exposer.witness());
                let bit = self.next_bit;
                self.next_bit = (bit + 1) % BITS;
                let descriptors = [fd.as_fd(), self.doorbell.as_fd()];
                let were_passed = terms::send(socket, Terms { bit, witness }, descriptors)?;
                Result::Ok(Some(OwnMemory { inbox, bit, _descriptor: (!were_passed).then_some(fd) }))
            };
            if state.sent.is_none() && !calling {
                state.sent = send_memory()?;
            }
            if state.received.is_none() {
                let Some((Terms { bit, witness }, [outbox, doorbell])) = terms::receive(socket)? else {
                    return Ok(false);
                };
                let (outbox, doorbell) = (Segment::map(outbox.as_fd())?, Doorbell::map(doorbell.as_fd())?);
                state.received = Some(PeerMemory { outbox, doorbell, bit: bit % BITS, witness });
            }
            if state.sent.is_none() {
                state.sent = send_memory()?;
            }
            if calling { terms::receive_confirmation(socket) } else { terms::confirm(socket).map(|()| true) }
        })
    }

    /// Turns an attempt whose memory has been exchanged into a lane, which ends the dial to its peer.
    fn make_lane(&mut self, key: usize, peer: Address) -> Option<Linked> {
        let Attempt { socket, handshake, state, .. } = self.acceptor.attempts.remove(key);
        let OwnMemory { inbox, bit: own_bit, .. } = state.sent?;
        let PeerMemory { outbox, doorbell, bit, witness } = state.received?;
        let process = terms::peer_process(socket.as_fd());
        let neighbour = match (&self.host.exposer, witness.address) {
            (None, _) => Err(format!("{} is off", crate::DIRECT_COPY.name)),
            (_, 0) => Err(format!("the peer has {} off", crate::DIRECT_COPY.name)),
            _ => Neighbour::probe(process, witness),
        };
        let advisor = Advisor::new(self.own.as_ref().is_some_and(|own| peer.id() < own.id()));
        let lane = Lane::new(inbox, outbox, PeerDoorbell { doorbell, bit, socket }, process, neighbour, advisor);
        *self.lanes.entry(peer.id()).or_default() += 1;
        self.dialer.stop(peer.id());
        self.dialer.forget(peer.id());
        Some(Linked { lane, peer, token: handshake.token(), bit: own_bit })
    }
}
