//! A worker's endpoints, and their lives: calling, failing, and being closed.
//!
//! An endpoint is a handle for sending. Its peer's connection outlives it, since that peer may go on sending, and is
//! forgotten when the peer has gone. Two endpoints are a *pair* if each reads the stream that the other writes: the two
//! ends of a call, or the nth that each of two workers has made for the other's address.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::CString;
use std::net::SocketAddr;
use std::ptr::NonNull;
use std::time::Instant;

use slab::Slab;
use weftline::{Address, Call, EndpointState, Error, ErrorKind, PeerEvent, PeerId, StreamId};

use super::Endpoint;
use super::submit::Waiting;
use crate::abi::*;
use crate::am::{FETCHED, UNWATCHED};
use crate::request::{Kind, Request, Requests};
use crate::status::{Result, Status};
use crate::stream::Reader;
use crate::worker::{State, Worker};

/// The streams of a call have this bit. The client writes the even one.
const OF_CALL: u32 = 1 << 31;
/// The handles of this many closed endpoints stay, and refuse every call. A reply endpoint closes unannounced.
const QUARANTINE: usize = 4096;
/// How many departed peers one look tries to forget.
const FORGET_AT_ONCE: usize = 64;

/// Where an endpoint's operations go.
#[derive(Clone, Copy)]
pub struct Route {
    pub peer: PeerId,
    /// The stream that it writes, whose id also names it in active messages.
    pub stream: StreamId,
}

/// The stream that the other endpoint of a pair writes.
pub fn counterpart(StreamId(stream): StreamId) -> StreamId {
    StreamId(if stream & OF_CALL != 0 { stream ^ 1 } else { stream })
}

pub enum Link {
    /// The two workers are trading addresses, and operations wait.
    Calling {
        call: Box<Call>,
        since: Instant,
        waiting: Vec<Waiting>,
    },
    Open,
    Failed(Status, Error),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Address,
    Client,
    Server,
    /// Made for an active message's handler to reply on. The caller may yet make it its own.
    Reply,
}

pub struct Record {
    pub handle: NonNull<Endpoint>,
    pub link: Link,
    /// A client has none until its call is over.
    pub route: Option<Route>,
    pub origin: Origin,
    /// It is taken when it is told of the failure.
    pub handler: Option<ErrorHandler>,
    pub user_data: Cookie,
    pub name: String,
    /// The two ends of its call.
    pub sockets: Option<(Option<SocketAddr>, SocketAddr)>,
    pub reader: Reader,
    /// What `ucp_ep_query` has pointed the caller to.
    pub texts: Vec<CString>,
    /// Whether the caller has closed it while it was calling.
    pub is_closing: bool,
}

#[derive(Default)]
pub struct Endpoints {
    records: Slab<Record>,
    /// By the stream that each reads.
    by_stream: BTreeMap<(PeerId, StreamId), usize>,
    /// How many endpoints the caller has made for each peer's address.
    made: HashMap<PeerId, u32>,
    /// Those peers.
    addresses: Vec<(PeerId, Address)>,
    calling: Vec<usize>,
    /// Flushes of the whole worker that start when the calls that were open at the time are over.
    flushes: VecDeque<(Request, Instant)>,
    /// Endpoints whose handler is due.
    failed: VecDeque<usize>,
    /// Endpoints that have bytes for `ucp_stream_worker_poll`.
    pub readable: VecDeque<usize>,
    /// Peers whose connection has ended.
    departed: VecDeque<PeerId>,
    closed: VecDeque<NonNull<Endpoint>>,
}

impl Endpoints {
    #[inline(always)]
    pub fn get(&mut self, endpoint: &Endpoint) -> Result<&mut Record> {
        let key = endpoint.key.get().ok_or_else(|| Status::NOT_CONNECTED.because("the endpoint has been closed"))?;
        Ok(&mut self.records[key])
    }

    pub fn at(&mut self, key: usize) -> Option<&mut Record> {
        self.records.get_mut(key)
    }

    pub fn reading(&self, peer: PeerId, stream: StreamId) -> Option<usize> {
        self.by_stream.get(&(peer, stream)).copied()
    }

    fn of_peer(&self, peer: PeerId) -> impl Iterator<Item = usize> {
        self.by_stream.range((peer, StreamId(0))..=(peer, StreamId(u32::MAX))).map(|(_, &key)| key)
    }

    #[inline(always)]
    pub fn is_calling(&self) -> bool {
        !self.calling.is_empty() || !self.flushes.is_empty()
    }

    #[inline(always)]
    pub fn has_notices(&self) -> bool {
        !self.failed.is_empty()
    }

    pub fn addresses(&self) -> &[(PeerId, Address)] {
        &self.addresses
    }

    /// Makes the handler of a failed endpoint due.
    pub fn announce_failure(&mut self, key: usize) {
        if self.records[key].handler.is_some() {
            self.failed.push_back(key);
        }
    }

    /// The next failed endpoint's handler, with its arguments.
    pub fn next_failure(&mut self) -> Option<(ErrorHandler, NonNull<Endpoint>, Status)> {
        loop {
            if let Some(record) = self.failed.pop_front().map(|key| self.records.get_mut(key))?
                && let Link::Failed(status, _) = record.link
                && let Some(handler) = record.handler.take()
            {
                return Some((handler, record.handle, status));
            }
        }
    }

    fn insert(&mut self, worker: &Worker, origin: Origin, link: Link) -> usize {
        let key = self.records.vacant_key();
        let handle = Endpoint { worker: worker.into(), key: Cell::new(Some(key)), tag_peer: Cell::new(None) };
        self.records.insert(Record {
            handle: Box::leak(Box::new(handle)).into(),
            link,
            route: None,
            origin,
            handler: None,
            user_data: std::ptr::null_mut(),
            name: String::new(),
            sockets: None,
            reader: Reader::default(),
            texts: Vec::new(),
            is_closing: false,
        })
    }

    fn set_route(&mut self, key: usize, route: Route) {
        self.records[key].route = Some(route);
        self.by_stream.insert((route.peer, counterpart(route.stream)), key);
    }

    fn set_link(&mut self, key: usize, link: Link) -> Link {
        let record = &mut self.records[key];
        // SAFETY: a handle lasts longer than its record.
        let handle = unsafe { record.handle.as_ref() };
        let sends_tags = matches!(link, Link::Open) && handle.worker().context.features & UCP_FEATURE_TAG != 0;
        handle.tag_peer.set(record.route.filter(|_| sends_tags).map(|route| route.peer));
        std::mem::replace(&mut record.link, link)
    }

    /// The endpoint that pairs with the one that writes `stream` at `peer`. It is made if there is none.
    pub fn paired_with(&mut self, worker: &Worker, peer: PeerId, stream: StreamId) -> usize {
        self.reading(peer, stream).unwrap_or_else(|| {
            let key = self.insert(worker, Origin::Reply, Link::Open);
            self.set_route(key, Route { peer, stream: counterpart(stream) });
            self.set_link(key, Link::Open);
            key
        })
    }

    fn remove(&mut self, key: usize) -> Record {
        let record = self.records.remove(key);
        if let Some(route) = record.route {
            self.by_stream.remove(&(route.peer, counterpart(route.stream)));
        }
        // SAFETY: the handle is the table's own, and the caller has long stopped using the oldest closed one.
        unsafe {
            record.handle.as_ref().key.set(None);
            record.handle.as_ref().tag_peer.set(None);
            self.closed.push_back(record.handle);
            self.closed
                .drain(..self.closed.len().saturating_sub(QUARANTINE))
                .for_each(|old| drop(Box::from_raw(old.as_ptr())));
        }
        record
    }
}

impl Drop for Endpoints {
    fn drop(&mut self) {
        let handles = self.records.iter().map(|(_, record)| record.handle).chain(self.closed.iter().copied());
        // SAFETY: the handles are the table's own, and end with their worker.
        handles.for_each(|handle| drop(unsafe { Box::from_raw(handle.as_ptr()) }));
    }
}

impl State {
    /// Adds a peer for a new endpoint, which does not inherit the end of an earlier connection.
    fn add_peer(&mut self, address: &Address, requests: &Requests) -> Result<PeerId> {
        let peer = self.inner.add_peer(address);
        if let EndpointState::Ended(_) = self.inner.endpoint(peer)?.state() {
            while let Some(event) = self.inner.next_event() {
                self.on_event(event, requests);
            }
            self.inner.endpoint(peer)?.start_connect();
        }
        Ok(peer)
    }

    pub fn open_endpoint(&mut self, worker: &Worker, address: &Address, requests: &Requests) -> Result<usize> {
        let peer = self.add_peer(address, requests)?;
        let made = self.endpoints.made.entry(peer).or_insert_with(|| {
            self.endpoints.addresses.push((peer, address.clone()));
            0
        });
        let stream = StreamId(*made);
        *made = (*made + 1) % OF_CALL;
        let key = self.endpoints.paired_with(worker, peer, stream);
        self.endpoints.records[key].origin = Origin::Address;
        self.endpoints.set_link(key, Link::Open);
        self.serve_stream(key, requests);
        Ok(key)
    }

    /// Adds the endpoint of a call. That of a server has the address of its `client`.
    pub fn open_call(
        &mut self,
        worker: &Worker,
        call: Call,
        client: Option<&Address>,
        requests: &Requests,
    ) -> Result<usize> {
        let peer = client.map(|client| self.add_peer(client, requests)).transpose()?;
        let (sockets, stream) = (call.socket_addresses(), StreamId(call.stream_id().0 | OF_CALL | 1));
        let link = Link::Calling { call: Box::new(call), since: Instant::now(), waiting: Vec::new() };
        let key = self.endpoints.insert(worker, if peer.is_some() { Origin::Server } else { Origin::Client }, link);
        self.endpoints.records[key].sockets = Some(sockets);
        self.endpoints.calling.push(key);
        if let Some(peer) = peer {
            self.endpoints.set_route(key, Route { peer, stream });
        }
        Ok(key)
    }

    /// Adds an endpoint whose call could not even start. UCP reports that to its handler.
    pub fn open_failed(&mut self, worker: &Worker, error: Error) -> usize {
        self.failures.log(&error);
        self.endpoints.insert(worker, Origin::Client, Link::Failed(Status::of(&error), error))
    }

    pub fn advance_calls(&mut self, requests: &Requests) {
        for key in std::mem::take(&mut self.endpoints.calling) {
            let Some(Record { link: Link::Calling { call, since, .. }, .. }) = self.endpoints.at(key) else { continue };
            let timeout = self.failures.connect_timeout;
            match self.inner.advance_call(call) {
                Ok(Some(peer)) => {
                    let stream = StreamId((call.stream_id().0 | OF_CALL) & !1);
                    self.on_answered(key, Route { peer, stream }, requests);
                }
                Ok(None) if call.is_connected() || since.elapsed() < timeout => self.endpoints.calling.push(key),
                Ok(None) => {
                    let why = format!("{} did not answer within {timeout:?}", call.socket_addresses().1);
                    self.fail_call(key, Status::UNREACHABLE, Error::new(ErrorKind::Unreachable, why), requests);
                }
                Err(error) if call.was_rejected() => {
                    self.fail(key, Status::REJECTED, Error::new(ErrorKind::Closed, error.to_string()), requests);
                }
                Err(error) if call.lacks_key() => {
                    let error = Error::new(error.kind(), format!("{error}; {}", weftline::user_key_advice()));
                    self.fail_call(key, Status::REJECTED, error, requests);
                }
                Err(error) => {
                    let status = if call.is_connected() { Status::CONNECTION_RESET } else { Status::NOT_CONNECTED };
                    self.fail_call(key, status, error, requests);
                }
            }
        }
        while let Some(&(flush, _)) = self.endpoints.flushes.front().filter(|(_, posted)| !self.was_calling_at(*posted))
        {
            self.endpoints.flushes.pop_front();
            let started = self.inner.post_flush(flush.as_context());
            self.outcome(started).into_iter().for_each(|outcome| requests.finish(flush, outcome));
        }
    }

    /// Whether a call is open that had begun by then.
    fn was_calling_at(&self, then: Instant) -> bool {
        let mut links = self.endpoints.calling.iter().map(|&key| &self.endpoints.records[key].link);
        links.any(|link| matches!(link, Link::Calling { since, .. } if *since <= then))
    }

    /// Flushes every endpoint. Gives the outcome if that is over already.
    pub fn flush_all(&mut self, request: Request) -> Option<Status> {
        if self.endpoints.is_calling() {
            self.endpoints.flushes.push_back((request, Instant::now()));
            return None;
        }
        let started = self.inner.post_flush(request.as_context());
        self.outcome(started)
    }

    pub fn fence(&mut self) {
        self.inner.post_fence();
        for &key in &self.endpoints.calling {
            if let Link::Calling { waiting, .. } = &mut self.endpoints.records[key].link
                && let Some(last) = waiting.last_mut()
            {
                last.precedes_fence = true;
            }
        }
    }

    fn fail_call(&mut self, key: usize, status: Status, error: Error, requests: &Requests) {
        self.failures.log(&error);
        self.fail(key, status, error, requests);
    }

    /// `as_client` is the route if this is the client's end.
    fn on_answered(&mut self, key: usize, as_client: Route, requests: &Requests) {
        if let Ok(address) = self.inner.endpoint(as_client.peer).map(|peer| peer.address().clone()) {
            _ = self.add_peer(&address, requests);
        }
        // Both ends dial, since only one may be able to, and so that each learns of the other's end.
        _ = self.inner.endpoint(as_client.peer).map(|mut peer| peer.start_connect());
        let Some(Record { link: Link::Calling { .. }, route, .. }) = self.endpoints.at(key) else { return };
        let route = route.unwrap_or(as_client);
        self.endpoints.set_route(key, route);
        if let Link::Calling { waiting, .. } = self.endpoints.set_link(key, Link::Open) {
            waiting.into_iter().for_each(|operation| operation.start(self, route, requests));
        }
        self.serve_stream(key, requests);
        if self.endpoints.records[key].is_closing {
            self.close_endpoint(key, requests);
        }
    }

    /// Fails an endpoint, and the operations that wait for its call.
    pub fn fail(&mut self, key: usize, status: Status, error: Error, requests: &Requests) {
        if matches!(self.endpoints.records[key].link, Link::Failed(..)) {
            return;
        }
        if let Link::Calling { waiting, .. } = self.endpoints.set_link(key, Link::Failed(status, error)) {
            waiting.into_iter().for_each(|operation| requests.finish(operation.request, status));
        }
        if self.endpoints.records[key].is_closing {
            self.close_endpoint(key, requests);
        } else {
            self.serve_stream(key, requests);
        }
    }

    #[cold]
    pub fn on_event(&mut self, event: PeerEvent, requests: &Requests) {
        let (peer, error) = match event {
            PeerEvent::Closed(peer) => {
                (peer, Error::new(ErrorKind::Closed, "the endpoint's peer has closed its worker"))
            }
            PeerEvent::Failed(peer, error) => {
                self.failures.note_lost_peer(&error);
                (peer, error)
            }
            _ => return,
        };
        for key in self.endpoints.of_peer(peer).collect::<Vec<_>>() {
            self.fail(key, Status::of(&error), error.clone(), requests);
        }
        self.endpoints.departed.push_back(peer);
    }

    /// Whether the endpoint is its peer's only one, and has unfinished operations.
    pub fn is_busy_alone(&mut self, route: Route) -> bool {
        self.endpoints.of_peer(route.peer).count() == 1
            && self.inner.endpoint(route.peer).is_ok_and(|peer| peer.counters().unfinished > 0)
    }

    /// Drops the connection with the route's peer, and cancels the operations that this fails.
    pub fn abort(&mut self, route: Route, requests: &Requests) -> Result {
        while let Some(earlier) = self.inner.next_completion() {
            self.finish(earlier, requests);
        }
        self.inner.endpoint(route.peer)?.abort();
        while let Some(completion) = self.inner.next_completion() {
            match completion.context() {
                UNWATCHED | FETCHED => self.finish(completion, requests),
                // SAFETY: every other context is a request.
                context => match unsafe { Request::from_context(context) } {
                    receive if receive.kind.get() == Kind::TagReceive => self.finish(completion, requests),
                    request => requests.finish(request, Status::CANCELED),
                },
            }
        }
        Ok(())
    }

    /// Removes an endpoint. Its sends go on, and its other operations are cancelled.
    pub fn close_endpoint(&mut self, key: usize, requests: &Requests) {
        let mut record = self.endpoints.remove(key);
        record.reader.cancel(requests);
        if let Link::Calling { waiting, .. } = &mut record.link {
            waiting.drain(..).for_each(|operation| requests.finish(operation.request, Status::CANCELED));
            self.endpoints.calling.retain(|&other| other != key);
        }
        let Some(route) = record.route else { return };
        self.inner.stream(route.peer, counterpart(route.stream)).discard();
        match (record.link, record.origin) {
            (Link::Open, Origin::Client | Origin::Server) => crate::am::announce_close(&mut self.inner, route),
            (Link::Open, _) => {}
            _ => self.endpoints.departed.push_back(route.peer),
        }
    }

    /// Frees what is held for the peers that have gone, once the caller has closed their endpoints and received their
    /// messages.
    pub fn forget_departed_peers(&mut self) {
        for _ in 0..self.endpoints.departed.len().min(FORGET_AT_ONCE) {
            let Some(peer) = self.endpoints.departed.pop_front() else { break };
            let Ok(connection) = self.inner.endpoint(peer) else { continue };
            let keys: Vec<usize> = self.endpoints.of_peer(peer).collect();
            // The end of its connection, or the close of an endpoint, puts it on the list again.
            if !matches!(connection.state(), EndpointState::Ended(_) | EndpointState::Idle)
                || keys.iter().any(|&key| self.endpoints.records[key].origin != Origin::Reply)
            {
                continue;
            }
            if connection.has_unreceived_messages() || self.inbox.has_messages() {
                self.endpoints.departed.push_back(peer);
                continue;
            }
            connection.forget();
            keys.into_iter().for_each(|key| drop(self.endpoints.remove(key)));
            self.inbox.forget(peer);
            self.endpoints.made.remove(&peer);
        }
        if self.endpoints.addresses.len() > 2 * self.endpoints.made.len() {
            self.endpoints.addresses.retain(|(peer, _)| self.endpoints.made.contains_key(peer));
        }
    }
}
