//! From a wish for a lane, or from a peer's call, to an open lane.
//!
//! Of two calls that cross, the leader's wins. Once a call is accepted the caller introduces itself, each side
//! calls the other once more for its reads and writes, and says that it is ready when that call has had its
//! answer. A lane opens when both have said so, and from then on neither needs the other's progress to reach it.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use weftline_core::handshake::leads;
use weftline_core::report::{PathReport, PathState};
use weftline_core::transport::{LaneInfo, Sink, Slot};
use weftline_core::{Address, Error, Result, WorkerId, random};

use super::access::Reach;
use super::{Link, Links};
use crate::channel::{self, Channel, violation};
use crate::dat::Request;
use crate::exchange::{Ending, Id, Owner, severed};
use crate::handshake::{Call, Form, Name, Proofs, Reason};
use crate::wire::{self, Key, Kind};
use crate::{FETCH_FROM, NAME, WIRE_ID};

/// How many handshakes may break off before the peer counts as unreachable.
const TRIES: u32 = 5;
/// The pause before a second call. It doubles up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// A peer that the protocol wants a lane to.
pub struct Wish {
    address: Address,
    service: SocketAddrV4,
    /// When to call, unless there is a link by then.
    due: Instant,
    pause: Duration,
    broken_off: u32,
}

/// Where the worker at `address` listens.
pub(super) fn service_of(address: &Address) -> Result<SocketAddrV4, String> {
    wire::read_hint(address.hints(WIRE_ID).next().unwrap_or_default())
}

impl Links {
    fn path(&self, peer: &Address) -> String {
        let theirs = service_of(peer).map_or("?".into(), |service| service.to_string());
        format!("{} {} -> {theirs}", self.exchange.realm.zone.adapter.name, self.exchange.service)
    }

    pub(super) fn own_name(&self) -> Name {
        self.own.as_ref().map_or(0, |own| own.id().bits())
    }

    pub fn connect(&mut self, peer: &Address, now: Instant) {
        let name = peer.id().bits();
        if self.wishes.contains_key(&name) || self.by_peer.get(&name).is_some_and(|&at| self.links[at].lane.is_some()) {
            return;
        }
        self.failures.remove(&peer.id());
        match service_of(peer) {
            Ok(service) => {
                let wish = Wish { address: peer.clone(), service, due: now, pause: FIRST_PAUSE, broken_off: 0 };
                self.wishes.insert(name, wish);
                self.grant(name, now);
            }
            Err(why) => self.give_up(peer, why),
        }
    }

    pub fn stop_connecting(&mut self, peer: WorkerId) {
        self.wishes.remove(&peer.bits());
        self.unreachable.retain(|&other| other != peer);
        if let Some(&at) = self.by_peer.get(&peer.bits()).filter(|&&at| self.links[at].lane.is_none()) {
            self.remove(at);
        }
    }

    pub fn forget(&mut self, peer: WorkerId) {
        self.stop_connecting(peer);
        self.failures.remove(&peer);
    }

    pub fn paths(&self, peer: &Address) -> Vec<PathReport> {
        let waiting =
            || PathReport::new(NAME, self.path(peer), PathState::Trying, "waiting for the peer to make progress");
        let failed = |(path, why): &(String, String)| PathReport::new(NAME, path, PathState::Failed, why);
        let trying = self.wishes.contains_key(&peer.id().bits()).then(waiting);
        trying.or(self.failures.get(&peer.id()).map(failed)).into_iter().collect()
    }

    fn give_up(&mut self, peer: &Address, why: String) {
        self.wishes.remove(&peer.id().bits());
        self.failures.insert(peer.id(), (self.path(peer), why));
        self.unreachable.push(peer.id());
    }

    pub(super) fn grant_wishes(&mut self, now: Instant) {
        self.wishes.keys().copied().collect::<Vec<_>>().into_iter().for_each(|peer| self.grant(peer, now));
    }

    fn grant(&mut self, peer: Name, now: Instant) {
        let Some(wish) = self.wishes.get(&peer).filter(|wish| now >= wish.due && !self.by_peer.contains_key(&peer))
        else {
            return;
        };
        let (address, service) = (wish.address.clone(), wish.service);
        self.dial(&address, service).unwrap_or_else(|error| self.give_up(&address, error.to_string()));
    }

    fn dial(&mut self, address: &Address, service: SocketAddrV4) -> Result<()> {
        let call = Proofs::of(address).call(Form::Call, self.own_name(), u128::from_le_bytes(random()?));
        let endpoint =
            self.exchange.call(Owner::Link(self.links.vacant_key()), channel::DEPTHS, service, &call.bytes)?;
        self.add(endpoint, call, Some(address.clone()));
        Ok(())
    }

    /// Makes the link of a call to `called`, or else from a peer, in the place that its endpoint's owner names.
    fn add(&mut self, endpoint: Id, call: Call, called: Option<Address>) -> usize {
        let peer = called.as_ref().map_or(call.caller, |address| address.id().bits());
        self.by_peer.insert(peer, self.links.vacant_key());
        self.links.insert(Link {
            channel: None,
            lane: None,
            sent_in: 0,
            listed: false,
            failure: None,
            endpoint,
            call,
            outgoing: called.is_some(),
            peer,
            address: called,
            session: None,
            established: false,
            said_ready: false,
            reach: Reach::default(),
        })
    }

    fn listen(&mut self, at: usize) -> Result<()> {
        let link = &mut self.links[at];
        link.channel.insert(Channel::new(&self.exchange, link.endpoint)?).listen(&mut self.exchange)
    }

    pub(super) fn answer(&mut self, request: Request) {
        let welcome = match Call::read(&request) {
            Some(call) if call.form == Form::MemoryCall => self.admit_for_memory(&call),
            Some(call) => self.admit(call),
            None => Err(Reason::Unknown),
        };
        match welcome {
            Ok((endpoint, welcome)) => self.exchange.accept(endpoint, request, &welcome),
            Err(reason) => request.reject(&reason.to_bytes()),
        }
    }

    /// The endpoint that is to take a call for messages, and the answer.
    fn admit(&mut self, call: Call) -> Result<(Id, Vec<u8>), Reason> {
        let (own, proofs) = self.own.as_ref().map(|own| (own.id(), Proofs::of(own))).ok_or(Reason::Unknown)?;
        if !proofs.proves(&call) {
            return Err(Reason::Unknown);
        }
        if let Some(&at) = self.by_peer.get(&call.caller) {
            let rival = &self.links[at];
            if rival.session.is_some() || rival.address.as_ref().is_none_or(|peer| leads(own, peer.id())) {
                return Err(Reason::Crossed);
            }
            self.remove(at);
        }
        let (welcome, session) = proofs.welcome(&call).map_err(|_| Reason::Exhausted)?;
        let (owner, (receives, requests)) = (Owner::Link(self.links.vacant_key()), channel::DEPTHS);
        let endpoint = self.exchange.create(owner, receives, requests).map_err(|_| Reason::Exhausted)?;
        let at = self.add(endpoint, call, None);
        self.links[at].session = Some(session);
        self.listen(at).inspect_err(|_| self.remove(at)).map_err(|_| Reason::Exhausted)?;
        Ok((endpoint, welcome))
    }

    pub(super) fn established(&mut self, at: usize, reply: &[u8], sink: &mut dyn Sink) {
        let link = &mut self.links[at];
        link.established = true;
        if let Some((address, own)) = link.address.as_ref().zip(self.own.as_ref()).filter(|_| link.outgoing) {
            link.session = Proofs::of(address).welcomed(&link.call, reply);
            let Some(sealed) = link.session.map(|session| session.seal(own)) else {
                return self.call_failed(at, "what answers there cannot prove that it is this peer".into());
            };
            if let Err(error) = self.listen(at) {
                return self.fail(at, error);
            }
            self.with_channel(at, |channel, exchange| channel.say(exchange, Kind::Introduction, &sealed));
        }
        self.advance(at, sink);
    }

    /// Takes a message that is not one of an open lane's.
    #[cold]
    pub(super) fn hear(&mut self, at: usize, kind: Kind, body: &[u8], sink: &mut dyn Sink) {
        let link = &mut self.links[at];
        let (understood, what) = match (kind, &link.address, link.reach.landmark) {
            (Kind::Introduction, None, _) => {
                link.address = link.session.and_then(|session| session.unseal(body, link.peer));
                (link.address.is_some(), "an introduction that proves nothing".into())
            }
            (Kind::Ready, Some(_), None) => {
                link.reach.landmark = Key::from_bytes(body);
                (link.reach.landmark.is_some(), "a damaged key".into())
            }
            _ => (false, format!("a message of kind {} out of turn", kind as u8)),
        };
        if understood { self.advance(at, sink) } else { self.fail(at, violation(what)) }
    }

    /// Takes every step of the handshake that is due.
    pub(super) fn advance(&mut self, at: usize, sink: &mut dyn Sink) {
        let link = &self.links[at];
        let Some(address) = link.address.clone().filter(|_| link.established && link.lane.is_none()) else { return };
        if !link.reach.has_called() {
            self.call_for_memory(at);
        }
        if !self.links[at].said_ready && !self.links[at].reach.is_calling() {
            let landmark = self.realm.landmark().to_bytes();
            self.links[at].said_ready =
                self.with_channel(at, |channel, exchange| channel.say(exchange, Kind::Ready, &landmark)).is_some();
        }
        let link = &self.links[at];
        if link.said_ready && link.reach.landmark.is_some() {
            self.wishes.remove(&link.peer);
            self.failures.remove(&address.id());
            let path = self.path(&address);
            let mut info = LaneInfo::new(address, link.call.nonce as u64, path, wire::MAX_FRAME);
            (info.fails_alone, info.fetchable, info.fetch_from) = (true, true, FETCH_FROM);
            self.links[at].lane = Some(sink.opened(Slot(at), info));
        }
    }

    pub(super) fn ended(&mut self, at: usize, ending: Ending) {
        let link = &self.links[at];
        match ending {
            _ if link.established || !link.outgoing => {}
            Ending::Rejected(ref data) => {
                return match Reason::from_bytes(data) {
                    Reason::Crossed => self.call_again(at),
                    reason => self.call_failed(at, reason.words().into()),
                };
            }
            Ending::Expired => return self.call_again(at),
            Ending::Refused | Ending::Silent(_) => return self.call_failed(at, ending.to_string()),
            Ending::Unwatched | Ending::Disconnected | Ending::Broken => {}
        }
        self.fail(at, severed(ending));
    }

    /// The peer may have given up just this handshake, so a broken one is tried again.
    pub(super) fn handshake_failed(&mut self, at: usize, error: &Error) {
        let link = &self.links[at];
        let broken_off = self.wishes.get_mut(&link.peer).filter(|_| link.outgoing).map_or(0, |wish| {
            wish.broken_off += 1;
            wish.broken_off
        });
        if broken_off < TRIES { self.call_again(at) } else { self.call_failed(at, error.to_string()) }
    }

    fn call_again(&mut self, at: usize) {
        if let Some(wish) = self.wishes.get_mut(&self.links[at].peer) {
            (wish.due, wish.pause) = (Instant::now() + wish.pause, LONGEST_PAUSE.min(2 * wish.pause));
        }
        self.remove(at);
    }

    fn call_failed(&mut self, at: usize, why: String) {
        if let Some(address) = self.wishes.get(&self.links[at].peer).map(|wish| wish.address.clone()) {
            self.give_up(&address, why);
        }
        self.remove(at);
    }
}
