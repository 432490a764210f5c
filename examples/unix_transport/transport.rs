//! A whole transport over Unix stream sockets, written with the documented items of `weftline-core` alone.
//!
//! On a socket, each frame follows its length. It is written to be read, and makes a system call for each lane in each
//! poll.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use slab::Slab;
use weftline_core::dialer::{Backoff, Dialer, Policy, Retry};
use weftline_core::fork::Private;
use weftline_core::handshake::{self, Handshake, Stage};
use weftline_core::poller::Poller;
use weftline_core::report::PathReport;
use weftline_core::settings::Settings;
use weftline_core::transport::stream::StreamEndpoint;
use weftline_core::transport::{Domain, Endpoint, LaneId, LaneInfo, Outcome, Port, Sink, Slot, Transport, Urgency};
use weftline_core::{Acceptor, Address, Attempt, Error, ErrorKind, Result, WorkerId};

const NAME: &str = "unix";
const WIRE_ID: u8 = 128;
const LONGEST_FRAME: usize = 40 << 10;
const POLICY: Policy = Policy {
    backoff: Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(100) },
    max_attempts: 3,
};
/// A dial has one path: to the socket that the peer's hint names.
const PATH: usize = 0;

/// The transport. It has no device, so it is its own domain.
pub struct Unix;

impl Transport for Unix {
    fn name(&self) -> &'static str {
        NAME
    }

    fn wire_id(&self) -> u8 {
        WIRE_ID
    }

    fn open(&self, _settings: &Settings) -> Result<Box<dyn Domain>> {
        Ok(Box::new(Self))
    }
}

impl Domain for Unix {
    fn capabilities(&self) -> Vec<(&'static str, String)> {
        vec![("reach", "this network namespace".into())]
    }

    fn port(&self, _worker: WorkerId) -> Result<Box<dyn Port>> {
        let (name, poller) = (weftline_core::random::<16>()?, Arc::new(Poller::new()?));
        let listen = || {
            let socket = new_socket()?;
            net::bind(&socket, &SocketAddrUnix::new_abstract_name(&name)?)?;
            net::listen(&socket, i32::MAX).map(|()| socket)
        };
        let listener = listen().map_err(|cause| Error::system("listen on a Unix socket", cause))?;
        let (acceptor, dialer) = (Acceptor::new([listener], poller.clone())?, Dialer::new(POLICY));
        Ok(Box::new(UnixPort {
            name,
            own: None,
            poller,
            acceptor,
            dialer,
            lanes: Slab::new(),
            room: [0; LONGEST_FRAME],
        }))
    }
}

fn new_socket() -> rustix::io::Result<Private<OwnedFd>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None))
}

struct Lane {
    socket: Private<OwnedFd>,
    peer: WorkerId,
    /// `None` once the lane has been reported lost.
    id: Option<LaneId>,
    /// What the kernel has not taken of the last frame, and that frame's mark.
    unsent: Vec<u8>,
    mark: u64,
    /// The start of the next frame to arrive.
    unread: Vec<u8>,
}

impl Lane {
    /// Returns whether the kernel has every frame. A socket that has failed shows that to the next read.
    fn flush(&mut self) -> bool {
        if !self.unsent.is_empty() {
            let sent = net::send(&self.socket, &self.unsent, SendFlags::NOSIGNAL).unwrap_or(0);
            self.unsent.drain(..sent);
        }
        self.unsent.is_empty()
    }

    /// Delivers the frames that one read completes. Returns whether it read anything.
    fn read(&mut self, id: LaneId, room: &mut [u8], sink: &mut dyn Sink) -> Result<bool> {
        match net::recv(&self.socket, &mut *room, RecvFlags::empty()) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            Ok((0, _)) | Err(_) => return Err(Error::new(ErrorKind::PeerFailed, "the other end has hung up")),
            Ok((len, _)) => self.unread.extend_from_slice(&room[..len]),
        }
        let mut rest = &self.unread[..];
        while let Some((len, after)) = rest.split_first_chunk()
            && let Some((frame, after)) = after.split_at_checked(u16::from_le_bytes(*len).into())
        {
            sink.frame(id, frame, 0);
            rest = after;
        }
        self.unread.drain(..self.unread.len() - rest.len());
        Ok(true)
    }
}

struct UnixPort {
    /// The abstract name of the listening socket.
    name: [u8; 16],
    own: Option<Address>,
    poller: Arc<Poller>,
    acceptor: Acceptor<OwnedFd, ()>,
    dialer: Dialer<Address, (), ()>,
    lanes: Slab<Lane>,
    /// Where a frame is written or read.
    room: [u8; LONGEST_FRAME],
}

impl UnixPort {
    /// Makes a connect attempt if one is due, and reports a peer that has been given up.
    fn advance_dial(&mut self, peer: WorkerId, now: Instant, sink: &mut dyn Sink) {
        let Some(mut dial) = self.dialer.take(peer) else { return };
        if dial.is_due(PATH, now) {
            match self.start_attempt(&dial.target, now) {
                Ok(()) => dial.begin(PATH, ()),
                Err((error, retry)) => dial.fail(PATH, error, retry, now),
            }
        }
        if dial.is_exhausted() {
            dial.stop();
            sink.unreachable(peer);
        }
        self.dialer.put(peer, dial);
    }

    fn start_attempt(&mut self, peer: &Address, now: Instant) -> Result<(), (Error, Retry)> {
        let connect = || {
            let (socket, name) = (new_socket()?, peer.hints(WIRE_ID).next().unwrap_or_default());
            net::connect(&socket, &SocketAddrUnix::new_abstract_name(name)?).map(|()| socket)
        };
        // A full queue of callers belongs to a peer that is merely busy.
        let retry = |cause| if cause == Errno::AGAIN { Retry::Always } else { Retry::Never };
        let socket = connect().map_err(|cause| (Error::system("connect to the peer's socket", cause), retry(cause)))?;
        let attempt = Handshake::call(peer).map(|handshake| Attempt { socket, handshake, started: now, state: () });
        attempt
            .and_then(|attempt| self.acceptor.attempts.insert(attempt))
            .map(drop)
            .map_err(|error| (error, Retry::Never))
    }

    /// Takes a handshake as far as it goes, and opens its lane at the end.
    fn advance_handshake(&mut self, key: usize, own: &Address, sink: &mut dyn Sink) -> Result<()> {
        let attempts = &mut self.acceptor.attempts;
        let mut stage = attempts.advance(key)?;
        // No socket reports a proven attempt again, so each `advance` that can give one is followed by this check.
        if let (Stage::Proven, Some(peer)) = (stage, attempts[key].peer()) {
            // Of two dials that cross, the side that leads lets one become the lane.
            if handshake::leads(own.id(), peer) {
                if self.lanes.iter().any(|(_, lane)| lane.peer == peer && lane.id.is_some()) {
                    return Err(Error::new(ErrorKind::Closed, "the peer has a lane already"));
                }
                let mut rivals = attempts.with(peer).map(|rival| rival.handshake.stage());
                if rivals.any(|stage| matches!(stage, Stage::AwaitingVerdict | Stage::Accepted)) {
                    return Ok(());
                }
            }
            attempts.update(key, |attempt| attempt.handshake.proceed(own, 0));
            stage = attempts.advance(key)?;
        }
        if stage != Stage::Accepted || attempts[key].handshake.has_output() {
            return Ok(());
        }
        let Attempt { socket, handshake, .. } = attempts.remove(key);
        let address = handshake.peer().expect("an accepted peer is proven").clone();
        let peer = address.id();
        self.dialer.stop(peer);
        let slot = self.lanes.vacant_key();
        let watched = self.poller.add(&socket, slot as u64, false);
        let id =
            sink.opened(Slot(slot), LaneInfo::new(address, handshake.token(), "a Unix socket".into(), LONGEST_FRAME));
        let id_while_live = watched.map(|()| id).map_err(|error| sink.lost(id, error)).ok();
        self.lanes.insert(Lane { socket, peer, id: id_while_live, unsent: Vec::new(), mark: 0, unread: Vec::new() });
        Ok(())
    }
}

impl Endpoint for UnixPort {
    fn reserve(&mut self, Slot(slot): Slot, len: usize) -> Option<&mut [u8]> {
        self.lanes[slot].unsent.is_empty().then(|| &mut self.room[..len])
    }

    fn commit(&mut self, Slot(slot): Slot, len: usize, _urgency: Urgency) -> Outcome {
        let lane = &mut self.lanes[slot];
        lane.unsent.extend((len as u16).to_le_bytes());
        lane.unsent.extend_from_slice(&self.room[..len]);
        lane.mark += 1;
        if lane.flush() { Outcome::Sent } else { Outcome::Staged(lane.mark) }
    }

    fn is_settled(&mut self, Slot(slot): Slot) -> bool {
        self.lanes[slot].unsent.is_empty()
    }

    fn close(&mut self, Slot(slot): Slot) {
        self.poller.remove(&self.lanes.remove(slot).socket);
    }

    fn as_stream(&mut self) -> Option<&mut dyn StreamEndpoint> {
        Some(self)
    }
}

impl StreamEndpoint for UnixPort {
    fn sends_at_once(&mut self, Slot(slot): Slot, _len: usize) -> bool {
        let mut socket = [PollFd::new(&self.lanes[slot].socket, PollFlags::OUT)];
        rustix::event::poll(&mut socket, Some(&Timespec::default())) == Ok(1)
    }
}

impl Port for UnixPort {
    fn hints(&self) -> Vec<Vec<u8>> {
        vec![self.name.into()]
    }

    fn start(&mut self, own: &Address) {
        self.own = Some(own.clone());
    }

    fn connect(&mut self, peer: &Address, now: Instant) {
        if self.dialer.active(peer.id()).is_none() {
            let mut dial = self.dialer.start(peer.id(), peer.clone(), now);
            dial.add((), now);
            self.dialer.put(peer.id(), dial);
        }
    }

    fn stop_connecting(&mut self, peer: WorkerId) {
        self.dialer.stop(peer);
        self.acceptor.attempts.remove_all(peer);
    }

    fn forget(&mut self, peer: WorkerId) {
        self.dialer.forget(peer);
    }

    fn paths(&self, peer: &Address) -> Vec<PathReport> {
        let failure = self.dialer.get(peer.id()).and_then(|dial| dial.paths()[PATH].failure());
        failure.map(|error| PathReport::failed(NAME, "", error)).into_iter().collect()
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        for (_, lane) in &mut self.lanes {
            let Some(id) = lane.id else { continue };
            if !lane.unsent.is_empty() && lane.flush() {
                sink.flushed(id, lane.mark);
                moved = true;
            }
            moved |= lane.read(id, &mut self.room, sink).unwrap_or_else(|cause| {
                lane.id = None;
                sink.lost(id, cause);
                true
            });
        }
        moved
    }

    fn maintain(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let Some(own) = self.own.clone() else { return false };
        let due = self.dialer.due(now);
        let mut moved = !due.is_empty();
        for peer in due {
            self.advance_dial(peer, now, sink);
        }
        self.acceptor.poll(&self.poller.ready().collect::<Vec<_>>(), &own, now, |_| Ok(()));
        while let Some(key) = self.acceptor.attempts.next_due() {
            moved = true;
            if let Err(error) = self.advance_handshake(key, &own, sink) {
                let attempt = self.acceptor.attempts.remove(key);
                if let (Some(peer), true) = (attempt.peer(), attempt.handshake.is_calling()) {
                    let retry = handshake::retry_after(&error);
                    self.dialer.update(peer, |dial| dial.fail(PATH, error, retry, now));
                }
            }
        }
        moved
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn arm(&mut self, now: Instant) -> Duration {
        for (slot, lane) in &self.lanes {
            self.poller.change(&lane.socket, slot as u64, !lane.unsent.is_empty());
        }
        self.dialer.next_timeout(now).min(self.acceptor.next_timeout())
    }
}
