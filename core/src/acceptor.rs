//! Accepting stream sockets in such a way that diallers which lack the secret cannot keep a real peer out.
//!
//! Unfinished handshakes are limited in number, and the oldest are closed first. A real peer then dials again.
//! A process that has run out of descriptors uses a spare one to tell its diallers so.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{SendFlags, SocketFlags};

use crate::attempts::{self, Attempt, Attempts, Class};
use crate::fork::Private;
use crate::handshake::{FULL, Handshake, MAX_UNFINISHED, MAX_UNPROVEN};
use crate::poller::Poller;
use crate::{Address, Result};

/// The poller keys from here on are an [`Acceptor`]'s. A port uses lower ones for its lanes.
pub const ACCEPTOR_KEYS: u64 = 1 << 32;
/// The most connections that are accepted at a time.
const BATCH: usize = MAX_UNPROVEN / 4;
/// How long a dialler may stay silent while descriptors are scarce.
const GRACE: Duration = Duration::from_millis(100);
/// How often paused listeners are tried.
const PAUSE: Duration = Duration::from_millis(10);

/// Listening sockets that share one poller key.
pub struct Listeners<S: AsFd> {
    sockets: Vec<Private<S>>,
    key: u64,
    /// Whether the sockets are out of the poller.
    paused: bool,
}

impl<S: AsFd + From<OwnedFd>> Listeners<S> {
    /// An empty set, whose sockets a poller will report as `key`.
    pub fn new(key: u64) -> Self {
        Self { sockets: Vec::new(), key, paused: false }
    }

    /// Adds a listening socket that does not block, and watches it.
    pub fn add(&mut self, socket: Private<S>, poller: &Poller) -> Result<()> {
        poller.add(&socket, self.key, false)?;
        self.sockets.push(socket);
        Ok(())
    }

    /// Hands a batch of waiting connections to `take`. Returns whether descriptors or memory ran out.
    pub fn accept(&self, mut take: impl FnMut(Private<S>)) -> bool {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let mut room = BATCH;
        for listener in &self.sockets {
            while room > 0 {
                match Private::open(|| rustix::net::accept_with(listener, flags).map(S::from)) {
                    Ok(socket) => take(socket),
                    Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => return true,
                    Err(_) => break,
                }
                room -= 1;
            }
        }
        false
    }

    /// Stops or resumes watching the sockets. A listener that cannot accept stays readable, and would keep the worker
    /// from sleeping.
    pub fn set_paused(&mut self, paused: bool, poller: &Poller) {
        if std::mem::replace(&mut self.paused, paused) != paused {
            for socket in &self.sockets {
                poller.remove(socket);
                self.paused |= !paused && poller.add(socket, self.key, false).is_err();
            }
        }
    }

    /// Whether the poller may miss diallers, so that `accept` must be tried unasked.
    pub fn is_paused(&self) -> bool {
        self.paused
    }
}

/// A port's listeners, and all its sockets that are in the handshake.
pub struct Acceptor<S: AsFd, T> {
    /// The accepted sockets, to which the transport adds those that it dials.
    pub attempts: Attempts<S, T>,
    listeners: Listeners<S>,
    /// A descriptor that is set aside for refusing diallers when the process has no other.
    spare: Option<OwnedFd>,
    poller: Arc<Poller>,
}

impl<S: AsFd + From<OwnedFd>, T> Acceptor<S, T> {
    /// Watches these listening sockets, which must not block, in `poller`.
    pub fn new(sockets: impl IntoIterator<Item = Private<S>>, poller: Arc<Poller>) -> Result<Self> {
        let mut listeners = Listeners::new(ACCEPTOR_KEYS);
        for socket in sockets {
            listeners.add(socket, &poller)?;
        }
        Ok(Self { attempts: Attempts::new(poller.clone()), listeners, spare: spare_descriptor(), poller })
    }

    /// Takes the poller's `ready` keys, and accepts diallers of the worker at `own`. `prepare` sets a new socket up and
    /// gives the transport's state for it. Afterwards, step each attempt that [`Attempts::next_due`] names.
    pub fn poll(&mut self, ready: &[u64], own: &Address, now: Instant, prepare: impl Fn(&S) -> Result<T>) {
        let attempt_key = |key: &u64| key.checked_sub(attempts::FIRST_KEY).map(|key| key as usize);
        let mut due: Vec<usize> = ready.iter().filter_map(attempt_key).collect();
        if self.listeners.is_paused() || ready.contains(&ACCEPTOR_KEYS) {
            let scarce = self.listeners.accept(|socket| {
                // A dialler whose socket cannot be set up sees it close, and dials again.
                if let Ok(state) = prepare(&socket) {
                    let attempt = Attempt { socket, handshake: Handshake::answer(own), started: now, state };
                    due.extend(self.attempts.insert(attempt));
                }
            });
            // A silent dialler is about to prove itself or to free its descriptor, so the others can wait for that.
            let refused = scarce && self.attempts.of_class(Class::Silent).is_empty() && self.refuse_callers();
            self.listeners.set_paused(scarce && !refused, &self.poller);
            self.evict(Class::Silent, MAX_UNPROVEN, if scarce { GRACE } else { Duration::MAX }, now);
            self.evict(Class::Unfinished, MAX_UNFINISHED, Duration::MAX, now);
        }
        self.attempts.make_due(due);
    }

    /// How long until `poll` must be called although no descriptor is ready, or `Duration::MAX`.
    pub fn next_timeout(&self) -> Duration {
        match (self.attempts.has_due(), self.listeners.is_paused()) {
            (true, _) => Duration::ZERO,
            (false, true) => PAUSE,
            (false, false) => Duration::MAX,
        }
    }

    /// Tells a batch of waiting diallers that this process has no descriptor for them. Returns whether it could.
    fn refuse_callers(&mut self) -> bool {
        self.spare = None;
        // A dialler that has gone needs no answer.
        let refuse = |socket| _ = rustix::net::send(&socket, &FULL, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        let scarce = self.listeners.accept(refuse);
        self.spare = spare_descriptor();
        !scarce
    }

    /// Closes the oldest attempts of a class, until at most `limit` are left and none is older than `max_age`.
    fn evict(&mut self, class: Class, limit: usize, max_age: Duration, now: Instant) {
        while let Some(&(started, key)) = self.attempts.of_class(class).first()
            && (self.attempts.of_class(class).len() > limit || now - started > max_age)
        {
            self.attempts.remove(key);
        }
    }
}

fn spare_descriptor() -> Option<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC).ok()
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::Secret;
    use crate::handshake::Stage;

    fn address(byte: u8) -> Address {
        Address::new(Secret([byte; 16]), &[])
    }

    /// Adds an accepted socket whose dialler has got as far as `stage`. Returns its key and the dialler's socket.
    fn accepted(acceptor: &mut Acceptor<UnixStream, ()>, stage: Stage, started: Instant) -> (usize, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let socket = Private::open(|| std::io::Result::Ok(ours)).unwrap();
        let attempt = Attempt { socket, handshake: Handshake::answer(&address(1)), started, state: () };
        let key = acceptor.attempts.insert(attempt).unwrap();
        let mut caller = Handshake::call(&address(1)).unwrap();
        while acceptor.attempts.advance(key).unwrap() != stage {
            if caller.advance(theirs.as_fd()).unwrap() == Stage::Proven {
                caller.proceed(&address(2), 0);
            }
        }
        theirs.set_nonblocking(true).unwrap();
        (key, theirs)
    }

    #[test]
    fn only_the_oldest_of_a_class_are_evicted() {
        use Stage::{AwaitingHello, AwaitingIntroduction, Proven};
        let stages = [Proven, AwaitingHello, AwaitingIntroduction, AwaitingHello, AwaitingIntroduction, AwaitingHello];
        // The class, its limit and its greatest age in seconds, and the diallers that are closed. One came each second.
        let table: [(Class, usize, u64, &[usize]); 5] = [
            (Class::Silent, 3, 9, &[]),
            (Class::Silent, 1, 9, &[1, 3]),
            (Class::Silent, 3, 4, &[1]),
            (Class::Unfinished, 1, 9, &[2]),
            (Class::Unfinished, 0, 9, &[2, 4]),
        ];
        for (class, limit, max_age, expected) in table {
            let mut acceptor = Acceptor::new([], Arc::new(Poller::new().unwrap())).unwrap();
            let start = Instant::now();
            let second = |count: usize| start + Duration::from_secs(count as u64);
            let callers: Vec<_> = (0..6).map(|at| accepted(&mut acceptor, stages[at], second(at)).1).collect();
            acceptor.evict(class, limit, Duration::from_secs(max_age), second(6));
            let closed: Vec<_> = (0..6).filter(|&at| (&callers[at]).read_to_end(&mut Vec::new()).is_ok()).collect();
            assert_eq!(closed, expected);
        }
    }

    /// On one core, the accepting side may answer between a dialler's send of the hello and its next read.
    #[test]
    fn a_call_that_was_answered_before_it_was_added_is_due_at_once() {
        let mut acceptor = Acceptor::<UnixStream, ()>::new([], Arc::new(Poller::new().unwrap())).unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut handshake = Handshake::call(&address(1)).unwrap();
        handshake.advance(ours.as_fd()).unwrap();
        Handshake::answer(&address(1)).advance(theirs.as_fd()).unwrap();
        assert_eq!(handshake.advance(ours.as_fd()).unwrap(), Stage::Proven);
        let socket = Private::open(|| std::io::Result::Ok(ours)).unwrap();
        let key = acceptor.attempts.insert(Attempt { socket, handshake, started: Instant::now(), state: () }).unwrap();
        assert_eq!(acceptor.next_timeout(), Duration::ZERO);
        assert_eq!(acceptor.attempts.next_due(), Some(key));
        assert_eq!(acceptor.next_timeout(), Duration::MAX);
    }

    #[test]
    fn a_proven_attempt_is_due_only_when_another_with_its_peer_ends() {
        let mut acceptor = Acceptor::new([], Arc::new(Poller::new().unwrap())).unwrap();
        let stages = [Stage::Proven, Stage::Proven, Stage::AwaitingHello];
        let [held, rival, stranger] = stages.map(|stage| accepted(&mut acceptor, stage, Instant::now()));
        acceptor.attempts.remove(stranger.0);
        acceptor.poll(&[], &address(1), Instant::now(), |_| Ok(()));
        assert_eq!(acceptor.attempts.next_due(), None);
        acceptor.attempts.remove(rival.0);
        assert_eq!(acceptor.next_timeout(), Duration::ZERO);
        assert_eq!([(); 2].map(|()| acceptor.attempts.next_due()), [Some(held.0), None]);
        acceptor.attempts.remove_all(address(2).id());
        assert!(!acceptor.attempts.is_busy());
    }
}
