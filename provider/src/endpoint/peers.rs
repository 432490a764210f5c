//! From an `fi_addr_t` to the worker's peer. An entry costs an endpoint nothing until it is used.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use weftline::{Call, EndpointState, Error, ErrorKind, PeerId, Worker};
use weftline_core::settings::CONNECT_TIMEOUT;

use crate::abi;
use crate::domain::Bound;
use crate::fault::{AGAIN, Fault, Result};
use crate::name::Name;

/// How long a socket address that refused a call is left alone.
const REDIAL: Duration = Duration::from_millis(50);
/// How long an endpoint is idle before it knocks, and the most entries that it then knocks at.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_KNOCKS: usize = 256;

/// The search for the worker behind a socket address.
struct Search {
    address: SocketAddr,
    started: Instant,
    /// The call, or why the last one failed and when.
    call: std::result::Result<Call, (Error, Instant)>,
}

#[derive(Default)]
pub struct Peers {
    pub vector: Option<usize>,
    /// What socket addresses are called with.
    pub key: Vec<u8>,
    /// Whether a receive for any source has been posted.
    pub awaits_anyone: bool,
    known: Vec<Option<PeerId>>,
    /// The peers for whose connection a send or a one-sided operation has waited.
    awaited: Vec<bool>,
    searches: HashMap<u64, Search>,
    calling: bool,
    /// Since when the count of operations has been what it is.
    idle: Option<(u64, Instant)>,
}

impl Peers {
    #[inline(always)]
    pub fn get(&mut self, addr: u64, worker: &mut Worker, bound: &Bound) -> Result<PeerId> {
        match self.known.get(addr as usize) {
            Some(&Some(peer)) => Ok(peer),
            _ => self.find(addr, worker, bound),
        }
    }

    #[cold]
    fn find(&mut self, addr: u64, worker: &mut Worker, bound: &Bound) -> Result<PeerId> {
        match bound.vectors[self.vector.ok_or(Fault(abi::ENOAV))?].get(addr)? {
            Name::Own(address) => {
                let peer = worker.add_peer(address);
                self.learn(addr, peer, worker);
                Ok(peer)
            }
            &Name::Socket(address) => self.search(addr, address, worker),
        }
    }

    fn learn(&mut self, addr: u64, peer: PeerId, worker: &mut Worker) {
        let len = self.known.len().max(addr as usize + 1);
        self.known.resize(len, None);
        self.awaited.resize(len, false);
        (self.known[addr as usize], self.awaited[addr as usize]) = (Some(peer), false);
        worker.endpoint(peer).iter_mut().for_each(|endpoint| endpoint.set_context(addr));
    }

    /// Says to try again until the peer has answered, or has not been there for the time allowed.
    fn search(&mut self, addr: u64, address: SocketAddr, worker: &mut Worker) -> Result<PeerId> {
        let (now, limit) = (Instant::now(), worker.context().given_settings().get(&CONNECT_TIMEOUT)?);
        let mut dial = || worker.start_call(address, &self.key).map_err(|error| (error, now));
        let search = self.searches.entry(addr).or_insert_with(|| Search { address, started: now, call: dial() });
        self.calling = true;
        let error = match &search.call {
            Ok(call) if call.is_connected() => return Err(AGAIN),
            Err((_, at)) if now - search.started < limit && now - *at >= REDIAL => {
                search.call = dial();
                return Err(AGAIN);
            }
            _ if now - search.started < limit => return Err(AGAIN),
            Ok(_) => Error::new(ErrorKind::Unreachable, format!("{} did not answer within {limit:?}", search.address)),
            Err((error, _)) => error.clone(),
        };
        self.searches.remove(&addr);
        Err(error.into())
    }

    #[inline]
    pub fn is_calling(&self) -> bool {
        self.calling
    }

    pub fn advance_calls(&mut self, worker: &mut Worker) {
        let mut found = Vec::new();
        for (&addr, search) in &mut self.searches {
            match search.call.as_mut().map(|call| worker.advance_call(call)) {
                Ok(Ok(Some(peer))) => found.push((addr, peer)),
                Ok(Err(error)) => search.call = Err((error, Instant::now())),
                Ok(Ok(None)) | Err(_) => {}
            }
        }
        for (addr, peer) in found {
            self.searches.remove(&addr);
            self.learn(addr, peer, worker);
        }
        self.calling = self.searches.values().any(|search| search.call.is_ok());
    }

    pub fn forget(&mut self, addr: u64) {
        self.known.get_mut(addr as usize).map(Option::take);
        self.searches.remove(&addr);
    }

    /// Notes that an operation waits for this peer, so that a failure to connect is that operation's.
    #[inline]
    pub fn await_peer(&mut self, addr: u64) {
        self.awaited[addr as usize] = true;
    }

    /// What the caller hears of an operation that the worker refused.
    #[cold]
    pub fn refusal(&mut self, addr: u64, error: Error, worker: &mut Worker) -> Fault {
        match (error.kind(), self.known[addr as usize].and_then(|peer| worker.endpoint(peer).ok())) {
            // A receive or a knock used up the time, perhaps long ago. This operation gets its own.
            (ErrorKind::Unreachable, Some(mut endpoint))
                if !std::mem::replace(&mut self.awaited[addr as usize], true) =>
            {
                endpoint.start_connect();
                AGAIN
            }
            (ErrorKind::Limit, _) => AGAIN,
            _ => error.into(),
        }
    }

    /// A peer that cannot call us waits for our call, which a receive for any source does not make.
    /// So an endpoint that has such receives, and nothing else to do, calls everyone it knows.
    pub fn knock_if_idle(&mut self, worker: &mut Worker, bound: &Bound, operations: u64) {
        let Some(names) = self.vector.map(|vector| &bound.vectors[vector]) else { return };
        if !self.awaits_anyone || names.len() > MAX_KNOCKS {
            return;
        }
        let now = Instant::now();
        let (_, since) = *self.idle.insert(self.idle.filter(|idle| idle.0 == operations).unwrap_or((operations, now)));
        if now - since >= PATIENCE {
            self.idle = None;
            for (addr, _) in names.iter().filter(|(_, name)| matches!(name, Name::Own(_))) {
                if let Some(mut endpoint) =
                    self.get(addr, worker, bound).ok().and_then(|peer| worker.endpoint(peer).ok())
                    && matches!(endpoint.state(), EndpointState::Idle)
                {
                    endpoint.start_connect();
                }
            }
        }
    }
}
