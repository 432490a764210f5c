//! From an `fi_addr_t` to the worker's peer, and what an operation hears once that peer's connection has ended.
//!
//! An entry costs an endpoint nothing until it is used. A 64-byte name always means one worker. A socket address
//! means whichever worker listens there now, so it is looked up again after its connection has ended.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use weftline::{EndpointState, Error, ErrorKind, Offers, Pattern, PeerId, Worker};

use super::departures::Departures;
use super::lookup::Lookups;
use crate::abi;
use crate::domain::Bound;
use crate::fault::{AGAIN, Fault, Result};
use crate::name::Name;
use crate::vector::Names;

/// The least time between two rounds of looking up the sources that have gone.
const SOURCE_CHECK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct Entry {
    peer: Option<PeerId>,
    /// Whether the next operation that finds the connection ended fails. Otherwise it dials again.
    owes_error: bool,
}

/// The entries with socket addresses that receives have named. No send may come to notice that one has restarted.
#[derive(Default)]
struct Sources {
    /// With the workers that listened there before, for as long as they have unreceived messages.
    former: HashMap<u64, Vec<PeerId>>,
    named: BTreeSet<u64>,
    /// Whether any may have restarted since the last check.
    in_doubt: bool,
    checked: Option<Instant>,
}

#[derive(Default)]
pub struct Peers {
    pub vector: Option<usize>,
    /// Present where names are socket addresses.
    pub lookups: Option<Lookups>,
    pub departures: Departures,
    /// Whether a receive for any source has been posted.
    pub awaits_anyone: bool,
    entries: Vec<Entry>,
    sources: Sources,
    offers: Offers,
}

fn ending(peer: PeerId, worker: &mut Worker) -> Option<ErrorKind> {
    match worker.endpoint(peer).ok()?.state() {
        EndpointState::Ended(error) => Some(error.kind()),
        _ => None,
    }
}

impl Peers {
    #[inline(always)]
    pub fn get(&mut self, addr: u64, worker: &mut Worker, bound: &Bound) -> Result<PeerId> {
        match self.entries.get(addr as usize) {
            Some(&Entry { peer: Some(peer), .. }) => Ok(peer),
            _ => self.find(addr, worker, bound),
        }
    }

    fn names<'a>(&self, bound: &'a Bound) -> Result<&'a Names> {
        Ok(&bound.vectors[self.vector.ok_or(Fault(abi::ENOAV))?])
    }

    #[cold]
    fn find(&mut self, addr: u64, worker: &mut Worker, bound: &Bound) -> Result<PeerId> {
        match (self.names(bound)?.get(addr)?, &mut self.lookups) {
            (Name::Own(address), _) => {
                let peer = worker.add_peer(address);
                self.assign(addr, peer, worker);
                Ok(peer)
            }
            (&Name::Socket(address), Some(lookups)) => Err(lookups.wait_for(addr, address, worker)),
            (Name::Socket(_), None) => Err(Fault(libc::EINVAL)),
        }
    }

    /// Makes the entry name `peer`. Returns the other peer that it named until now, if there was one.
    fn assign(&mut self, addr: u64, peer: PeerId, worker: &mut Worker) -> Option<PeerId> {
        if self.entries.len() <= addr as usize {
            self.entries.resize(addr as usize + 1, Entry::default());
        }
        if let Ok(mut endpoint) = worker.endpoint(peer) {
            endpoint.set_context(addr);
        }
        let former = self.entries[addr as usize].peer.replace(peer);
        self.departures.add_entry(peer);
        former.inspect(|&former| self.departures.remove_entry(former)).filter(|&former| former != peer)
    }

    /// Forgets an entry that the address vector has removed.
    pub fn remove(&mut self, addr: u64) {
        if let Some(peer) = self.entries.get_mut(addr as usize).and_then(|entry| std::mem::take(entry).peer) {
            self.departures.remove_entry(peer);
        }
        if let Some(lookups) = &mut self.lookups {
            lookups.stop(addr);
            self.sources.named.remove(&addr);
            self.sources.former.remove(&addr);
        }
    }

    /// Notes that a connection has opened, which may be a source's after its restart.
    pub fn on_arrival(&mut self) {
        self.sources.in_doubt = true;
    }

    /// Notes that a connection has ended.
    pub fn on_departure(&mut self, peer: PeerId, worker: &mut Worker, bound: &Bound) {
        self.sources.in_doubt = true;
        // An entry that is not used yet must keep its peer too, or its first send would hide a broken connection.
        let id = worker.endpoint(peer).map(|endpoint| endpoint.address().id());
        match id.ok().and_then(|id| self.names(bound).ok()?.entry_of(id)) {
            Some(addr) => _ = self.get(addr, worker, bound),
            None => self.departures.consider(peer),
        }
    }

    /// Notes that an operation waits for this peer, so that a failure to connect is that operation's.
    #[inline]
    pub fn await_peer(&mut self, addr: u64) {
        self.entries[addr as usize].owes_error = true;
    }

    /// What the caller hears of a send or a one-sided operation that the worker refused.
    ///
    /// It says to try again only while a new attempt to connect is under way, and the attempt's failure is then
    /// reported before another is made. So a caller that repeats its call gets an answer.
    #[cold]
    pub fn refusal(&mut self, addr: u64, error: Error, worker: &mut Worker, bound: &Bound) -> Fault {
        let Entry { peer: Some(peer), owes_error } = self.entries[addr as usize] else { return error.into() };
        let Some(ending) = ending(peer, worker) else { return error.into() };
        let name = self.names(bound).and_then(|names| names.get(addr));
        if let (Ok(&Name::Socket(address)), Some(lookups)) = (name, &mut self.lookups) {
            self.entries[addr as usize].owes_error = false;
            // A close in good order lost nothing, so the caller need not hear of it.
            if owes_error && ending != ErrorKind::Closed {
                return error.into();
            }
            return lookups.wait_for(addr, address, worker);
        }
        // A worker that has closed is gone. A broken connection may have lost messages, which later ones must not pass.
        if !matches!(ending, ErrorKind::Unreachable | ErrorKind::Refused) {
            return error.into();
        }
        self.entries[addr as usize].owes_error = !owes_error;
        if owes_error {
            return error.into();
        }
        if let Ok(mut endpoint) = worker.endpoint(peer) {
            endpoint.start_connect();
        }
        AGAIN
    }

    #[inline]
    pub fn has_socket_names(&self) -> bool {
        self.lookups.is_some()
    }

    #[inline]
    pub fn is_dialling(&self) -> bool {
        self.lookups.as_ref().is_some_and(Lookups::is_dialling)
    }

    /// The source for a receive that names a socket address: its present worker, unless a former one left a match.
    #[cold]
    pub fn socket_source(&mut self, addr: u64, pattern: Pattern, worker: &mut Worker, bound: &Bound) -> Result<PeerId> {
        let peer = self.get(addr, worker, bound)?;
        self.sources.named.insert(addr);
        self.sources.in_doubt |= ending(peer, worker).is_some();
        let mut former = self.sources.former.get(&addr).into_iter().flatten().copied();
        Ok(former.find(|&former| matches!(worker.probe_arrived(pattern.source(former)), Ok(Some(_)))).unwrap_or(peer))
    }

    /// Goes on with the lookups. Returns the entries that have a new worker, each with that worker.
    pub fn advance_lookups(&mut self, worker: &mut Worker, bound: &Bound) -> Vec<(u64, PeerId)> {
        self.check_sources(worker, bound);
        let mut found = self.lookups.as_mut().map(|lookups| lookups.advance(worker)).unwrap_or_default();
        found.retain(|&(addr, peer)| {
            let former = self.assign(addr, peer, worker);
            self.entries[addr as usize].owes_error = true;
            if ending(peer, worker).is_some()
                && let Ok(mut endpoint) = worker.endpoint(peer)
            {
                endpoint.start_connect();
            }
            if former.is_some() {
                let earlier = self.sources.former.entry(addr).or_default();
                earlier.retain(|&earlier| worker.endpoint(earlier).is_ok());
                earlier.extend(former);
            }
            former.is_some()
        });
        found
    }

    /// Calls the socket address of each source whose connection has ended.
    fn check_sources(&mut self, worker: &mut Worker, bound: &Bound) {
        let (Ok(names), Some(lookups)) = (self.names(bound), &mut self.lookups) else { return };
        if !self.sources.in_doubt || self.sources.checked.is_some_and(|checked| checked.elapsed() < SOURCE_CHECK) {
            return;
        }
        self.sources.in_doubt = false;
        for &addr in &self.sources.named {
            self.sources.checked = Some(Instant::now());
            if self.entries[addr as usize].peer.is_some_and(|peer| ending(peer, worker).is_some())
                && let Ok(&Name::Socket(address)) = names.get(addr)
            {
                lookups.start(addr, address, worker);
            }
        }
    }

    /// `operations` counts those that the endpoint has finished.
    pub fn offer_if_idle(&mut self, worker: &mut Worker, bound: &Bound, operations: u64) {
        if let (true, Ok(names)) = (self.awaits_anyone, self.names(bound)) {
            self.offers.make_if_idle(worker, operations, names.places(), |addr| names.address_at(addr));
        }
    }
}
