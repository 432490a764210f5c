//! A worker's DAT objects: it makes endpoints, tells their owners what happens to them, and frees them.
//!
//! A provider's completion points into its endpoint, and a new endpoint may get a freed one's handle. So an owner
//! never frees an endpoint, but *retires* it (see `retire`), and owners know endpoints by ids that are not reused.

mod probe;
mod retire;
mod teardown;

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use weftline_core::{Error, ErrorKind, Result, random};

use self::probe::Watchdog;
#[cfg(test)]
pub use self::retire::LAST_CALL;
use crate::dat::abi::Handle;
use crate::dat::{Buffer, Cno, Completion, Dispatcher, Dto, Endpoint, Listener, News, Request, Status};
use crate::memory::Registrar;
use crate::settings::Ports;

/// How many dials and other news of connections may be waiting for the worker.
const MAX_NEWS: usize = 1 << 14;
/// The room in the first dispatcher of transfers. Each later one has four times that of the last.
const FIRST_QUEUE: usize = 1 << 10;

/// Names an endpoint. With a [`Tag`] it makes a transfer's cookie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Id {
    index: u32,
    serial: u32,
}

/// What a transfer is for. Those of one endpoint that are not receives finish in order, and so do the receives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    Receive,
    Send,
    Other,
}

/// Who hears of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// It retires by itself when it ends, or when anything that was posted to it completes.
    Nobody,
    Link(usize),
    RmaChannel(usize),
    /// It finds out whether the host of this other endpoint's dial is there.
    Probe(Id),
}

/// Why a dial or a connection ended.
#[derive(Debug)]
pub enum Ending {
    /// The called program said no, with this private data.
    Rejected(Vec<u8>),
    Refused,
    /// The host did not answer, for at most this long.
    Silent(Duration),
    /// The provider gave up on a dial, although the host answers: the called program is busy.
    Expired,
    /// The provider gave up on a dial before this worker came back to probe, so nothing is known of the host.
    Unwatched,
    Disconnected,
    Broken,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(_) => f.write_str("the call was rejected (DAT_CONNECTION_EVENT_PEER_REJECTED)"),
            Self::Refused => f.write_str(
                "the call was refused (DAT_CONNECTION_EVENT_NON_PEER_REJECTED); the peer has exited, \
                 is on another network, or uses another provider",
            ),
            Self::Silent(time) => write!(f, "its host gave no answer in {time:.1?}"),
            Self::Expired | Self::Unwatched => f.write_str("the provider gave up waiting for the peer"),
            Self::Disconnected => Status::FLUSHED.fmt(f),
            Self::Broken => f.write_str("the connection broke (DAT_CONNECTION_EVENT_BROKEN)"),
        }
    }
}

/// The error for the end of a connection. The peer may live: one that has found the path dead disconnects just as
/// one that has exited, and only a new dial tells them apart.
#[cold]
pub fn severed(why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, why.to_string())
}

/// What happened to an endpoint.
#[derive(Debug)]
pub enum Change {
    /// With the private data of the reply, at the side that called.
    Established(Vec<u8>),
    Ended(Ending),
    /// It was retired, and the device has let go of everything that was posted to it.
    Freed,
}

enum State {
    /// It has not been used.
    New,
    Dialling(Watchdog),
    Accepting,
    Connected,
    /// It is to be disconnected, once that is safe.
    Stranded,
    Disconnecting,
    Ended,
}

struct Entry {
    endpoint: Endpoint,
    /// Kept for a retired endpoint, and dropped after it.
    buffer: Option<Buffer>,
    serial: u32,
    owner: Owner,
    state: State,
    /// When it came into that state.
    since: Instant,
    retired: bool,
    queue: usize,
    /// The room that it has in its queue.
    depth: usize,
    /// Transfers whose completion has not been dequeued, and the sends and the receives among them.
    unfinished: usize,
    unfinished_sends: usize,
    unfinished_receives: usize,
    /// Whether a transfer has failed, and so every later one will.
    broken: bool,
}

struct Queue {
    dispatcher: Dispatcher,
    len: usize,
    spare: usize,
}

pub struct EndpointTable {
    entries: Slab<Entry>,
    queues: Vec<Queue>,
    /// The queue to look at first, which goes round.
    turn: usize,
    /// Completions that were dequeued early.
    held: VecDeque<Completion>,
    by_handle: HashMap<Handle, Id>,
    serials: u32,
    /// The endpoints that have a timer: all but the connected ones, and those that ended and are not retired.
    watched: Vec<Id>,
    /// With the owner that an endpoint had, if it is gone.
    changes: VecDeque<(Id, Owner, Change)>,
    requests: VecDeque<Request>,
    listener: Option<Listener>,
    connections: Arc<Dispatcher>,
    cno: Arc<Cno>,
    /// Whether completions ring the CNO.
    armed: bool,
    connect_timeout: Duration,
    /// An endpoint may have a receive in its flush sink.
    pub registrar: Arc<Registrar>,
    /// Where it listens.
    pub service: SocketAddrV4,
}

impl EndpointTable {
    pub fn new(registrar: &Arc<Registrar>, ports: &Ports, connect_timeout: Duration) -> Result<Self> {
        let (adapter, cno) = (registrar.zone.adapter, Cno::new(registrar.zone.adapter)?);
        let connections = Arc::new(Dispatcher::for_connections(&cno, MAX_NEWS.min(adapter.max_events))?);
        let listen = |port| Listener::new(adapter, port, &connections).map(|free| Some((free?, port))).transpose();
        let Some(found) = ports.candidates(u16::from_le_bytes(random()?)).find_map(listen) else {
            let why = format!("every service port that {ports} allows is in use (DAT_CONN_QUAL_IN_USE)");
            return Err(Error::new(ErrorKind::Unavailable, why));
        };
        let (listener, port) = found?;
        let mut endpoints = Self::without_listener(registrar, &cno, &connections, connect_timeout);
        endpoints.listener = Some(listener);
        endpoints.service.set_port(port);
        Ok(endpoints)
    }

    /// One with no service point.
    fn without_listener(
        registrar: &Arc<Registrar>,
        cno: &Arc<Cno>,
        connections: &Arc<Dispatcher>,
        connect_timeout: Duration,
    ) -> Self {
        Self {
            entries: Slab::new(),
            queues: Vec::new(),
            turn: 0,
            held: VecDeque::new(),
            by_handle: HashMap::new(),
            serials: 0,
            watched: Vec::new(),
            changes: VecDeque::new(),
            requests: VecDeque::new(),
            listener: None,
            connections: connections.clone(),
            cno: cno.clone(),
            armed: false,
            connect_timeout,
            registrar: registrar.clone(),
            service: SocketAddrV4::new(registrar.zone.adapter.address, 0),
        }
    }

    #[inline]
    fn entry(&mut self, id: Id) -> Option<&mut Entry> {
        self.entries.get_mut(id.index as usize).filter(|entry| entry.serial == id.serial)
    }

    /// A queue with room for `depth` more completions. One that overflowed would be lost with all its endpoints.
    fn queue_for(&mut self, depth: usize) -> Result<usize> {
        if let Some(at) = self.queues.iter().position(|queue| queue.spare >= depth) {
            return Ok(at);
        }
        let len = self
            .queues
            .last()
            .map_or(FIRST_QUEUE, |last| 4 * last.len)
            .min(self.registrar.zone.adapter.max_events)
            .max(depth);
        let dispatcher = Dispatcher::for_transfers(&self.cno, len)?;
        dispatcher.set_ringing(self.armed);
        self.queues.push(Queue { dispatcher, len, spare: len });
        Ok(self.queues.len() - 1)
    }

    /// Makes an endpoint for this many unfinished receives, and this many other transfers.
    pub fn create(&mut self, owner: Owner, receives: usize, requests: usize) -> Result<Id> {
        let depth = receives + requests;
        let queue = self.queue_for(depth)?;
        let endpoint =
            Endpoint::new(&self.registrar.zone, receives, requests, &self.queues[queue].dispatcher, &self.connections)?;
        self.queues[queue].spare -= depth;
        self.serials = self.serials.wrapping_add(1);
        let id = Id { index: self.entries.vacant_key() as u32, serial: self.serials };
        self.by_handle.insert(endpoint.handle(), id);
        self.entries.insert(Entry {
            endpoint,
            buffer: None,
            serial: id.serial,
            owner,
            state: State::New,
            since: Instant::now(),
            retired: false,
            queue,
            depth,
            unfinished: 0,
            unfinished_sends: 0,
            unfinished_receives: 0,
            broken: false,
        });
        Ok(id)
    }

    fn enter(&mut self, id: Id, state: State) {
        if let Some(entry) = self.entry(id) {
            (entry.state, entry.since) = (state, Instant::now());
            if !self.watched.contains(&id) {
                self.watched.push(id);
            }
        }
    }

    /// Makes an endpoint as `create` does, and dials `service` from it.
    pub fn dial(
        &mut self,
        owner: Owner,
        (receives, requests): (usize, usize),
        service: SocketAddrV4,
        request: &[u8],
    ) -> Result<Id> {
        let id = self.create(owner, receives, requests)?;
        let called = self.entries[id.index as usize].endpoint.connect(service, request);
        called.inspect_err(|_| self.abandon(id, None))?;
        self.enter(id, State::Dialling(Watchdog::new(service)));
        Ok(id)
    }

    /// Connects a new endpoint to a caller. A failure is reported as the endpoint's end.
    pub fn accept(&mut self, id: Id, request: Request, reply: &[u8]) {
        match self.entry(id).map(|entry| request.accept(&entry.endpoint, reply)) {
            Some(Ok(())) => self.enter(id, State::Accepting),
            _ => self.end(id, Ending::Broken),
        }
    }

    /// # Safety
    /// The local bytes are left to the device until the transfer's completion, or until the owner hears `Freed`.
    #[inline]
    pub unsafe fn post(&mut self, id: Id, tag: Tag, dto: Dto) -> Result<()> {
        let is_over = |entry: &Entry| matches!(entry.state, State::Stranded | State::Disconnecting | State::Ended);
        let Some(entry) = self.entry(id).filter(|entry| !is_over(entry)) else {
            return Err(severed(Ending::Disconnected));
        };
        // SAFETY: the caller's promise.
        unsafe { entry.endpoint.post(dto, u64::from(id.serial) << 32 | u64::from(id.index) << 2 | tag as u64) }?;
        entry.unfinished += 1;
        entry.unfinished_sends += usize::from(tag == Tag::Send);
        entry.unfinished_receives += usize::from(tag == Tag::Receive);
        Ok(())
    }

    #[inline]
    fn read_cookie(cookie: u64) -> (Id, Tag) {
        let tag = [Tag::Receive, Tag::Send, Tag::Other, Tag::Other][cookie as usize & 3];
        (Id { index: cookie as u32 >> 2, serial: (cookie >> 32) as u32 }, tag)
    }

    #[inline]
    fn dequeue(&mut self) -> Option<Completion> {
        let completion = (0..self.queues.len()).find_map(|_| {
            self.turn = if self.turn + 1 < self.queues.len() { self.turn + 1 } else { 0 };
            self.queues[self.turn].dispatcher.next_completion()
        })?;
        let (id, tag) = Self::read_cookie(completion.cookie);
        if let Some(entry) = self.entry(id) {
            // A post that failed may complete all the same.
            entry.unfinished = entry.unfinished.saturating_sub(1);
            entry.unfinished_sends = entry.unfinished_sends.saturating_sub(usize::from(tag == Tag::Send));
            entry.unfinished_receives = entry.unfinished_receives.saturating_sub(usize::from(tag == Tag::Receive));
            entry.broken |= !completion.status.is_success();
            if entry.owner == Owner::Nobody {
                self.retire(id);
            }
        }
        Some(completion)
    }

    /// The next completion, with its endpoint's owner.
    #[inline]
    pub fn next_completion(&mut self) -> Option<(Owner, Tag, Completion)> {
        let completion = self.held.pop_front().or_else(|| self.dequeue())?;
        let (id, tag) = Self::read_cookie(completion.cookie);
        Some((self.entry(id).map_or(Owner::Nobody, |entry| entry.owner), tag, completion))
    }

    /// Dequeues all that has completed so far, and says how many calls of `next_completion` will give it.
    pub fn hold_completions(&mut self) -> usize {
        // Nothing is posted meanwhile, so this ends.
        while let Some(completion) = self.dequeue() {
            self.held.push_back(completion);
        }
        self.held.len()
    }

    /// Whether `gather` would find something, or has.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.cno.has_rung() || !self.changes.is_empty() || !self.requests.is_empty()
    }

    /// Takes the news of connections from the provider, for `next_change` and `next_request`.
    pub fn gather(&mut self) {
        if self.cno.has_rung() {
            self.set_armed(false);
            self.cno.reset();
        }
        while let Some(news) = self.connections.next_news(|handle| self.by_handle.contains_key(&handle)) {
            let (handle, outcome) = match news {
                News::Request(request) => {
                    self.requests.push_back(request);
                    continue;
                }
                News::Established(handle, reply) => (handle, Ok(reply)),
                News::Rejected(handle, reason) => (handle, Err(Ending::Rejected(reason))),
                News::Refused(handle) => (handle, Err(Ending::Refused)),
                News::Unanswered(handle) => (handle, Err(self.explain_silence(self.by_handle[&handle]))),
                News::Disconnected(handle) => (handle, Err(Ending::Disconnected)),
                News::Broken(handle) => (handle, Err(Ending::Broken)),
            };
            match outcome {
                Ok(reply) => self.establish(self.by_handle[&handle], reply),
                Err(ending) => self.end(self.by_handle[&handle], ending),
            }
        }
    }

    fn establish(&mut self, id: Id, reply: Vec<u8>) {
        let Some(entry) = self.entry(id).filter(|entry| matches!(entry.state, State::Dialling(_) | State::Accepting))
        else {
            return;
        };
        let (owner, retired) = (entry.owner, entry.retired);
        self.enter(id, State::Connected);
        if retired { self.leave(id) } else { self.report(id, owner, Change::Established(reply)) }
    }

    fn end(&mut self, id: Id, ending: Ending) {
        let Some(entry) = self.entry(id).filter(|entry| !matches!(entry.state, State::Ended)) else { return };
        let (owner, retired) = (entry.owner, entry.retired);
        entry.retired |= owner == Owner::Nobody;
        self.enter(id, State::Ended);
        if !retired {
            self.report(id, owner, Change::Ended(ending));
        }
    }

    fn report(&mut self, id: Id, owner: Owner, change: Change) {
        match owner {
            Owner::Nobody => {}
            Owner::Probe(hello) => self.probe_answered(id, hello, &change),
            Owner::Link(_) | Owner::RmaChannel(_) => self.changes.push_back((id, owner, change)),
        }
    }

    /// An owner hears nothing of an endpoint that it has retired, but that it is freed.
    pub fn next_change(&mut self) -> Option<(Owner, Change)> {
        loop {
            let (id, owner, change) = self.changes.pop_front()?;
            if matches!(change, Change::Freed) || self.entry(id).is_some_and(|entry| !entry.retired) {
                return Some((owner, change));
            }
        }
    }

    pub fn next_request(&mut self) -> Option<Request> {
        self.requests.pop_front()
    }

    /// Looks after the timers. `gather` must have run since `now`.
    pub fn maintain(&mut self, now: Instant) {
        for id in self.watched.clone() {
            self.run_watchdog(id, now);
            self.wind_down(id, now);
        }
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|&id| {
            self.entry(id).is_some_and(|entry| entry.retired || !matches!(entry.state, State::Connected | State::Ended))
        });
        self.watched = watched;
    }

    pub fn has_timers(&self) -> bool {
        !self.watched.is_empty()
    }

    /// When the last of the timers began.
    pub fn newest_timer(&self) -> Option<Instant> {
        self.watched.iter().filter_map(|id| self.entries.get(id.index as usize)).map(|entry| entry.since).max()
    }

    fn set_armed(&mut self, armed: bool) {
        if std::mem::replace(&mut self.armed, armed) != armed {
            self.queues.iter().for_each(|queue| queue.dispatcher.set_ringing(armed));
        }
    }

    /// Makes the next event show on the descriptor. Returns whether there is nothing to do until then.
    pub fn arm(&mut self) -> bool {
        self.cno.silence();
        self.gather();
        self.set_armed(true);
        self.hold_completions() == 0 && !self.has_news()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.cno.as_fd()
    }

    /// Whether every send has arrived or never will. It keeps what it finds for the owners.
    pub fn settle(&mut self) -> bool {
        self.gather();
        self.hold_completions();
        self.entries.iter().all(|(_, entry)| entry.unfinished_sends == 0 || !matches!(entry.state, State::Connected))
    }
}
