//! From a dial, or from a peer's connect request, to an open lane.
//!
//! Of two requests that cross, the leader's wins. Once a request is accepted the caller introduces itself, each side
//! dials the other once more for its reads and writes, and says that it is ready when that dial has had its
//! answer. A lane opens when both have said so, and from then on neither needs the other's progress to reach it.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use weftline_core::dialer::{Backoff, Policy, Retry, State};
use weftline_core::handshake::{WIRE_VERSION, leads, other_release};
use weftline_core::report::{PathReport, PathState};
use weftline_core::transport::{LaneInfo, Sink, Slot};
use weftline_core::{Address, Error, ErrorKind, Result, WorkerId, random};

use super::access::RmaState;
use super::{Link, Links};
use crate::channel::{self, Channel, violation};
use crate::dat::Request;
use crate::endpoints::{Ending, Id, Owner, severed};
use crate::handshake::{Form, Hello, Name, Proofs, Reason, version_of};
use crate::wire::{self, Key, Kind};
use crate::{FETCH_FROM, NAME, WIRE_ID};

pub const POLICY: Policy = Policy {
    backoff: Backoff { first: Duration::from_millis(10), longest: Duration::from_millis(500) },
    max_attempts: 5,
};
/// The one path of each dial.
const PATH: usize = 0;

fn unreachable(why: impl ToString) -> Error {
    Error::new(ErrorKind::Unreachable, why.to_string())
}

/// Where the worker at `address` listens.
pub(super) fn service_of(address: &Address) -> Result<SocketAddrV4, String> {
    wire::read_hint(address.hints(WIRE_ID).next().unwrap_or_default())
}

impl Links {
    fn path(&self, peer: &Address) -> String {
        let theirs = service_of(peer).map_or("?".into(), |service| service.to_string());
        format!("{} {} -> {theirs}", self.endpoints.registrar.zone.adapter.name, self.endpoints.service)
    }

    pub(super) fn own_name(&self) -> Name {
        self.own.as_ref().map_or(0, |own| own.id().bits())
    }

    pub fn connect(&mut self, peer: &Address, now: Instant) {
        let has_lane = self.by_peer.get(&peer.id().bits()).is_some_and(|&at| self.links[at].lane.is_some());
        if has_lane || self.dialer.active(peer.id()).is_some() {
            return;
        }
        let mut dial = self.dialer.start(peer.id(), peer.clone(), now);
        dial.add((), now);
        self.dialer.put(peer.id(), dial);
        self.attempt_if_due(peer.id(), now);
    }

    pub fn stop_connecting(&mut self, peer: WorkerId) {
        self.dialer.stop(peer);
        if let Some(&at) = self.by_peer.get(&peer.bits()).filter(|&&at| self.links[at].lane.is_none()) {
            self.remove(at);
        }
    }

    pub fn forget(&mut self, peer: WorkerId) {
        self.stop_connecting(peer);
        self.dialer.forget(peer);
    }

    pub fn paths(&self, peer: &Address) -> Vec<PathReport> {
        let (state, reason) = match self.dialer.get(peer.id()).map(|dial| &dial.paths()[PATH].state) {
            None | Some(State::Finished) => return Vec::new(),
            Some(State::Failed(error)) => (PathState::Failed, error.to_string()),
            Some(_) => (PathState::Trying, "waiting for the peer to make progress".into()),
        };
        vec![PathReport::new(NAME, self.path(peer), state, reason)]
    }

    /// Makes the connect attempts that are due, and reports the peers that have been given up.
    pub(super) fn advance_dials(&mut self, now: Instant, sink: &mut dyn Sink) {
        for peer in self.dialer.due(now) {
            self.attempt_if_due(peer, now);
            if self.dialer.active(peer).is_some_and(|dial| dial.is_exhausted()) {
                self.dialer.stop(peer);
                sink.unreachable(peer);
            }
        }
    }

    /// A link that the peer has begun holds our attempt back, until `link_ended`.
    fn attempt_if_due(&mut self, peer: WorkerId, now: Instant) {
        let Some(mut dial) = self.dialer.take(peer) else { return };
        if dial.is_due(PATH, now) && !self.by_peer.contains_key(&peer.bits()) {
            match self.send_request(&dial.target) {
                Ok(at) => dial.begin(PATH, at),
                Err(error) => dial.fail(PATH, error, Retry::Never, now),
            }
        }
        self.dialer.put(peer, dial);
    }

    /// Returns the new link's place.
    fn send_request(&mut self, address: &Address) -> Result<usize> {
        let service = service_of(address).map_err(unreachable)?;
        let hello = Proofs::of(address).hello(Form::Hello, self.own_name(), u128::from_le_bytes(random()?));
        let endpoint =
            self.endpoints.dial(Owner::Link(self.links.vacant_key()), channel::DEPTHS, service, &hello.bytes)?;
        Ok(self.add(endpoint, hello, Some(address.clone())))
    }

    /// Lets the dial to a link's peer go on, now that the link is gone.
    pub(super) fn link_ended(&mut self, at: usize) {
        let now = Instant::now();
        self.dialer.update(WorkerId::from_bits(self.links[at].peer), |dial| match dial.find(|&link| link == at) {
            Some(path) => dial.postpone(path, now),
            None => dial.wake_at(now),
        });
    }

    /// Makes the link of a dial to `called`, or else from a peer, in the place that its endpoint's owner names.
    fn add(&mut self, endpoint: Id, hello: Hello, called: Option<Address>) -> usize {
        let peer = called.as_ref().map_or(hello.caller, |address| address.id().bits());
        self.by_peer.insert(peer, self.links.vacant_key());
        self.links.insert(Link {
            channel: None,
            lane: None,
            listed: false,
            failure: None,
            endpoint,
            hello,
            outgoing: called.is_some(),
            peer,
            address: called,
            session: None,
            established: false,
            said_ready: false,
            rma: RmaState::default(),
        })
    }

    fn listen(&mut self, at: usize) -> Result<()> {
        let link = &mut self.links[at];
        link.channel.insert(Channel::new(&self.endpoints, link.endpoint)?).listen(&mut self.endpoints)
    }

    pub(super) fn answer(&mut self, request: Request) {
        let welcome = match Hello::read(&request) {
            Some(hello) if hello.form == Form::RmaHello => self.admit_for_rma(&hello),
            Some(hello) => self.admit(hello),
            None => Err(Reason::Unknown),
        };
        match welcome {
            Ok((endpoint, welcome)) => self.endpoints.accept(endpoint, request, &welcome),
            Err(reason) => request.reject(&reason.to_bytes()),
        }
    }

    /// The endpoint that is to take a dial for messages, and the answer.
    fn admit(&mut self, hello: Hello) -> Result<(Id, Vec<u8>), Reason> {
        let (own, proofs) = self.own.as_ref().map(|own| (own.id(), Proofs::of(own))).ok_or(Reason::Unknown)?;
        if !proofs.proves(&hello) {
            return Err(Reason::Unknown);
        }
        if let Some(&at) = self.by_peer.get(&hello.caller) {
            let rival = &self.links[at];
            if rival.session.is_some() || rival.address.as_ref().is_none_or(|peer| leads(own, peer.id())) {
                return Err(Reason::Crossed);
            }
            self.remove(at);
        }
        let (welcome, session) = proofs.welcome(&hello).map_err(|_| Reason::Exhausted)?;
        let (owner, (receives, requests)) = (Owner::Link(self.links.vacant_key()), channel::DEPTHS);
        let endpoint = self.endpoints.create(owner, receives, requests).map_err(|_| Reason::Exhausted)?;
        let at = self.add(endpoint, hello, None);
        self.links[at].session = Some(session);
        self.listen(at).inspect_err(|_| self.remove(at)).map_err(|_| Reason::Exhausted)?;
        Ok((endpoint, welcome))
    }

    pub(super) fn established(&mut self, at: usize, reply: &[u8], sink: &mut dyn Sink) {
        let link = &mut self.links[at];
        link.established = true;
        if let Some((address, own)) = link.address.as_ref().zip(self.own.as_ref()).filter(|_| link.outgoing) {
            link.session = Proofs::of(address).welcomed(&link.hello, reply);
            let Some(sealed) = link.session.map(|session| session.seal(own)) else {
                let why = "what answers there cannot prove that it is this peer";
                return self.attempt_failed(at, why, Retry::Never);
            };
            if let Err(error) = self.listen(at) {
                return self.fail(at, error);
            }
            self.with_channel(at, |channel, endpoints| channel.say(endpoints, Kind::Introduction, &sealed));
        }
        self.advance(at, sink);
    }

    /// Takes a message that is not one of an open lane's.
    #[cold]
    pub(super) fn hear(&mut self, at: usize, kind: Kind, body: &[u8], sink: &mut dyn Sink) {
        let link = &mut self.links[at];
        let (understood, what) = match (kind, &link.address, link.rma.flush_key) {
            (Kind::Introduction, None, _) => {
                link.address = link.session.and_then(|session| session.unseal(body, link.peer));
                (link.address.is_some(), "an introduction that proves nothing".into())
            }
            (Kind::Ready, Some(_), None) => {
                link.rma.flush_key = Key::from_bytes(body);
                (link.rma.flush_key.is_some(), "a damaged key".into())
            }
            _ => (false, format!("a message of kind {} out of turn", kind as u8)),
        };
        if understood { self.advance(at, sink) } else { self.fail(at, violation(what)) }
    }

    /// Takes every step of the handshake that is due.
    pub(super) fn advance(&mut self, at: usize, sink: &mut dyn Sink) {
        let link = &self.links[at];
        let Some(address) = link.address.clone().filter(|_| link.established && link.lane.is_none()) else { return };
        if !link.rma.has_dialled() {
            self.dial_for_rma(at);
        }
        if !self.links[at].said_ready && !self.links[at].rma.is_dialling() {
            let flush_key = self.registrar.flush_key().to_bytes();
            self.links[at].said_ready =
                self.with_channel(at, |channel, endpoints| channel.say(endpoints, Kind::Ready, &flush_key)).is_some();
        }
        let link = &self.links[at];
        if link.said_ready && link.rma.flush_key.is_some() {
            self.dialer.stop(address.id());
            self.dialer.forget(address.id());
            let path = self.path(&address);
            let mut info = LaneInfo::new(address, link.hello.nonce as u64, path, wire::MAX_FRAME);
            info.fetchable = true;
            info.fetch_from = FETCH_FROM;
            self.links[at].lane = Some(sink.opened(Slot(at), info));
        }
    }

    pub(super) fn ended(&mut self, at: usize, ending: Ending) {
        let link = &self.links[at];
        match ending {
            _ if link.established || !link.outgoing => {}
            Ending::Rejected(ref data) => {
                if let Some(version) = version_of(data).filter(|&version| version != WIRE_VERSION) {
                    return self.attempt_failed(at, other_release(version), Retry::Never);
                }
                let reason = Reason::from_bytes(data);
                let retry = if reason == Reason::Crossed { Retry::Always } else { Retry::Never };
                return self.attempt_failed(at, reason.words(), retry);
            }
            Ending::Expired => return self.attempt_failed(at, ending, Retry::Always),
            Ending::Refused | Ending::Silent(_) => return self.attempt_failed(at, ending, Retry::Never),
            Ending::Unwatched | Ending::Disconnected | Ending::Broken => {}
        }
        self.fail(at, severed(ending));
    }

    /// Removes a link that has not become a lane. If it was our connect attempt, `retry` says what follows.
    pub(super) fn attempt_failed(&mut self, at: usize, why: impl ToString, retry: Retry) {
        self.dialer.update(WorkerId::from_bits(self.links[at].peer), |dial| {
            if let Some(path) = dial.find(|&link| link == at) {
                dial.fail(path, unreachable(why), retry, Instant::now());
            }
        });
        self.remove(at);
    }
}
