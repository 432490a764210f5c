//! Setting up lanes: dialling a plan's candidates, accepting callers, and settling which connections become lanes.
//!
//! Only the side that [leads](weftline_core::handshake::leads) judges rivals, so the two sides cannot disagree.

mod attempt;
mod dial;
mod explain;
mod offer;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use socket2::Socket;
use weftline_core::dialer::Dialer;
use weftline_core::fork::Private;
use weftline_core::poller::Poller;
use weftline_core::{Acceptor, Address, Result, WorkerId};

use self::attempt::State;
use self::dial::{Route, Target};
use crate::advert::Advert;
use crate::plan::{Plan, Rail};
use crate::{Host, WIRE_ID, discover, listener};

/// A socket on its way to being a lane.
type Attempt = weftline_core::Attempt<Socket, State>;

/// A finished set-up.
pub struct Linked {
    pub socket: Private<Socket>,
    pub peer: Address,
    pub token: u64,
    pub path: String,
    pub rail: Rail,
    pub speed: u32,
    pub several_rails: bool,
    /// The silence that the peer allows.
    pub silence: Duration,
}

/// What is known of one peer's paths.
#[derive(Default)]
struct Record {
    /// The peer's address as a handshake gave it, with the hints that a short name lacks.
    whole: Option<Address>,
    /// The rail and the description of each lane.
    lanes: Vec<(Rail, String)>,
}

/// A port's dials and handshakes.
pub struct Linker {
    host: Arc<Host>,
    pub advert: Advert,
    pub own: Option<Address>,
    acceptor: Acceptor<Socket, State>,
    /// A connect attempt is named by its key in the acceptor's table.
    dialer: Dialer<Target, Route, usize>,
    /// The peers that are being dialled and have no lane.
    awaited: HashSet<WorkerId>,
    records: HashMap<WorkerId, Record>,
    /// The network namespaces from which a call-back has come.
    hosts_that_call: HashSet<u32>,
    /// When the spare attempts so far will have been paid off.
    next_spare: Instant,
}

impl Linker {
    pub fn new(host: Arc<Host>, poller: Arc<Poller>) -> Result<Self> {
        let (listeners, port) = listener::listen(&host)?;
        Ok(Self {
            advert: Advert::of(&host.network, port),
            host,
            own: None,
            acceptor: Acceptor::new(listeners, poller)?,
            dialer: Dialer::new(dial::POLICY),
            awaited: HashSet::new(),
            records: HashMap::new(),
            hosts_that_call: HashSet::new(),
            next_spare: Instant::now(),
        })
    }

    fn plan(&self, peer: &Address) -> Plan {
        let whole = self.records.get(&peer.id()).and_then(|record| record.whole.as_ref());
        match Advert::parse(whole.unwrap_or(peer).hints(WIRE_ID)) {
            Some(advert) => Plan::new(&self.host.network, &advert, discover::kernels_source),
            None => Plan {
                rejected: vec![(String::new(), "the peer's address has a malformed TCP hint".into())],
                ..Plan::default()
            },
        }
    }

    pub fn forget(&mut self, peer: WorkerId) {
        // The peer may have connected again since.
        if self.lanes(peer).is_empty() {
            self.records.remove(&peer);
            self.dialer.forget(peer);
        }
    }

    pub fn lane_closed(&mut self, peer: WorkerId, rail: Rail, now: Instant) {
        // A rail's next lane may open before its last is closed.
        if let Some(record) = self.records.get_mut(&peer)
            && let Some(at) = record.lanes.iter().position(|lane| lane.0 == rail)
        {
            record.lanes.remove(at);
        }
        self.dialer.wake(peer, now);
    }

    fn lanes(&self, peer: WorkerId) -> &[(Rail, String)] {
        self.records.get(&peer).map_or(&[], |record| &record.lanes)
    }

    /// Whether someone waits for a set-up that is under way.
    pub fn is_busy(&self) -> bool {
        !self.awaited.is_empty() || self.acceptor.attempts.is_busy()
    }

    /// How long until something is due that no descriptor reports.
    pub fn next_timeout(&self, now: Instant) -> Duration {
        self.dialer.next_timeout(now).min(self.acceptor.next_timeout())
    }

    /// Takes each set-up as far as it goes, given the poller's `ready` keys.
    /// Returns the new lanes, and the peers that cannot be reached.
    pub fn advance(&mut self, ready: &[u64], now: Instant) -> (Vec<Linked>, Vec<WorkerId>) {
        let mut linked = Vec::new();
        if let Some(own) = &self.own {
            self.acceptor
                .poll(ready, own, now, |socket| attempt::set_options(socket, &self.host).map(|()| State::default()));
        }
        while let Some(key) = self.acceptor.attempts.next_due() {
            match self.step(key, now) {
                Ok(link) => linked.extend(link),
                Err(error) => _ = self.end_attempt(key, Some(error), now),
            }
        }
        let mut unreachable = self.dialer.due(now);
        unreachable.retain(|&peer| self.advance_dial(peer, now));
        (linked, unreachable)
    }
}
