//! A port's sockets that are in the handshake, incoming and outgoing.
//!
//! The table watches each socket in the port's poller, and indexes it by peer and by how far its handshake is. So no
//! step of one handshake walks the others.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::Index;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use crate::fork::Private;
use crate::handshake::{Handshake, Stage};
use crate::poller::Poller;
use crate::{Address, Result, WorkerId};

/// The poller key of the attempt with key 0.
pub(crate) const FIRST_KEY: u64 = 2 << 32;

/// A socket of type `S` on its way to being a lane, with the transport's own state `T`.
pub struct Attempt<S: AsFd, T> {
    /// The socket, which does not block.
    pub socket: Private<S>,
    /// This side of the handshake.
    pub handshake: Handshake,
    /// When the socket was dialled or accepted.
    pub started: Instant,
    /// What the transport keeps for this attempt.
    pub state: T,
}

impl<S: AsFd, T> Attempt<S, T> {
    /// The other end, as far as [`Handshake::peer`] knows it.
    pub fn peer(&self) -> Option<WorkerId> {
        self.handshake.peer().map(Address::id)
    }

    /// Whether the socket is known to be connected. A dialled one is once it has taken the hello.
    pub fn is_connected(&self) -> bool {
        self.handshake.stage() != Stage::AwaitingWelcome || !self.handshake.has_output()
    }

    /// Asks the kernel whether a non-blocking `connect` has finished. An error is that of the `connect`.
    pub fn poll_connect(&self) -> std::io::Result<bool> {
        if self.is_connected() {
            return Ok(true);
        }
        rustix::net::sockopt::socket_error(&self.socket)??;
        Ok(rustix::net::getpeername(&self.socket).is_ok())
    }
}

/// The groups into which the table sorts attempts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    /// Dialled, and not yet connected.
    Connecting,
    /// Accepted, and the dialler has not sent a valid hello.
    Silent,
    /// Accepted, and the dialler owes the answer that follows its hello. Anyone who has recorded a hello gets this far.
    Unfinished,
    /// Any other.
    Established,
}

struct Entry<S: AsFd, T> {
    attempt: Attempt<S, T>,
    incoming: bool,
    /// Under what the indexes have the attempt.
    class: Class,
    peer: Option<WorkerId>,
    /// Whether the poller watches the socket for room to write.
    writable: bool,
}

/// Handshakes that are under way, each under a small key.
pub struct Attempts<S: AsFd, T> {
    poller: Arc<Poller>,
    all: Slab<Entry<S, T>>,
    by_peer: HashMap<WorkerId, Vec<usize>>,
    /// For each `Class`, the start times and keys of its attempts.
    by_class: [BTreeSet<(Instant, usize)>; 4],
    /// The keys of the attempts that may be able to advance.
    due: VecDeque<usize>,
}

impl<S: AsFd, T> Attempts<S, T> {
    pub(crate) fn new(poller: Arc<Poller>) -> Self {
        Self { poller, all: Slab::new(), by_peer: HashMap::new(), by_class: Default::default(), due: VecDeque::new() }
    }

    /// Adds an attempt and watches its socket. Returns its key.
    pub fn insert(&mut self, attempt: Attempt<S, T>) -> Result<usize> {
        let writable = attempt.handshake.has_output();
        self.poller.add(&attempt.socket, FIRST_KEY + self.all.vacant_key() as u64, writable)?;
        let incoming = !attempt.handshake.is_calling();
        let key = self.all.insert(Entry { attempt, incoming, class: Class::Established, peer: None, writable });
        // A proven attempt waits for its transport, so its socket will not report it.
        if self.update(key, |attempt| attempt.handshake.stage() == Stage::Proven) {
            self.due.push_back(key);
        }
        Ok(key)
    }

    /// Changes an attempt, and brings the indexes and the poller up to date with its handshake.
    pub fn update<V>(&mut self, key: usize, change: impl FnOnce(&mut Attempt<S, T>) -> V) -> V {
        let entry = &mut self.all[key];
        self.by_class[entry.class as usize].remove(&(entry.attempt.started, key));
        let value = change(&mut entry.attempt);
        let attempt = &entry.attempt;
        entry.class = match (entry.incoming, attempt.handshake.stage()) {
            (false, _) if !attempt.is_connected() => Class::Connecting,
            (false, _) | (true, Stage::Proven | Stage::Accepted) => Class::Established,
            (true, Stage::AwaitingHello) => Class::Silent,
            (true, _) => Class::Unfinished,
        };
        self.by_class[entry.class as usize].insert((attempt.started, key));
        if let (None, Some(peer)) = (entry.peer, attempt.peer()) {
            entry.peer = Some(peer);
            self.by_peer.entry(peer).or_default().push(key);
        }
        if entry.writable != attempt.handshake.has_output() {
            entry.writable = !entry.writable;
            self.poller.change(&attempt.socket, FIRST_KEY + key as u64, entry.writable);
        }
        value
    }

    /// Takes an attempt's handshake as far as its socket allows. Act on a stage of `Proven` at once: the peer then waits
    /// for this side, so the socket will not make the attempt due again.
    pub fn advance(&mut self, key: usize) -> Result<Stage> {
        self.update(key, |attempt| attempt.handshake.advance(attempt.socket.as_fd()))
    }

    /// Takes an attempt out, and stops watching its socket. The peer's `Proven` attempts become due, since a leader
    /// may have held them back for this one.
    pub fn remove(&mut self, key: usize) -> Attempt<S, T> {
        let Entry { attempt, class, peer, .. } = self.all.remove(key);
        self.poller.remove(&attempt.socket);
        self.by_class[class as usize].remove(&(attempt.started, key));
        if let Some(peer) = peer {
            let mut others = self.by_peer.remove(&peer).unwrap_or_default();
            others.retain(|&other| other != key);
            self.due.extend(others.iter().filter(|&&other| self.all[other].attempt.handshake.stage() == Stage::Proven));
            if !others.is_empty() {
                self.by_peer.insert(peer, others);
            }
        }
        attempt
    }

    /// Closes every attempt with `peer`.
    pub fn remove_all(&mut self, peer: WorkerId) {
        for key in self.by_peer.remove(&peer).unwrap_or_default() {
            self.remove(key);
        }
    }

    /// The attempts with `peer`.
    pub fn with(&self, peer: WorkerId) -> impl Iterator<Item = &Attempt<S, T>> {
        self.by_peer.get(&peer).into_iter().flatten().map(|&key| &self[key])
    }

    /// The key of the next attempt that may be able to advance, after [`Acceptor::poll`](crate::Acceptor::poll).
    pub fn next_due(&mut self) -> Option<usize> {
        std::iter::from_fn(|| self.due.pop_front()).find(|&key| self.all.contains(key))
    }

    pub(crate) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Whether a connected socket is in a handshake with someone who has shown that it knows an address.
    pub fn is_busy(&self) -> bool {
        !self.of_class(Class::Unfinished).is_empty() || !self.of_class(Class::Established).is_empty()
    }

    /// The start times and keys of the attempts of a class, oldest first.
    pub(crate) fn of_class(&self, class: Class) -> &BTreeSet<(Instant, usize)> {
        &self.by_class[class as usize]
    }

    /// Makes these attempts due, oldest first: when a busy peer answers several paths at once, the best should win.
    pub(crate) fn make_due(&mut self, mut keys: Vec<usize>) {
        keys.sort_by_key(|&key| self.all.get(key).map(|entry| entry.attempt.started));
        self.due.extend(keys);
    }
}

impl<S: AsFd, T> Index<usize> for Attempts<S, T> {
    type Output = Attempt<S, T>;

    fn index(&self, key: usize) -> &Attempt<S, T> {
        &self.all[key].attempt
    }
}
