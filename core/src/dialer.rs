//! Dialling with back-off: which path to a peer is due for a connect attempt, and when to give a path up.
//!
//! Nothing here does I/O or reads a clock. A transport reports what became of each connect attempt, with the time,
//! and asks what is due. A [`Dial`] is the effort to reach one peer over any number of paths. A [`Dialer`] holds a
//! port's dials and their timers, so that the work on one dial does not depend on how many others there are.
//!
//! | a path that is | becomes | through |
//! |---|---|---|
//! | `Waiting` | `Connecting` | [`Dial::begin`], once it is [due](Dial::is_due) |
//! | `Waiting` or `Connecting` | `Waiting` after the back-off, or `Failed` | [`Dial::fail`] |
//! | `Waiting` or `Connecting` | `Waiting` | [`Dial::postpone`] |
//! | `Waiting` or `Connecting` | `Finished` | [`Dial::finish`], [`Dial::stop`] |

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use crate::{Error, WorkerId};

/// A delay that doubles with each failure.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The delay after the first failure.
    pub first: Duration,
    /// The delay at which the doubling stops.
    pub longest: Duration,
}

impl Backoff {
    /// The delay that follows a delay of `last`, which is zero before the first failure.
    pub fn after(self, last: Duration) -> Duration {
        (2 * last).clamp(self.first, self.longest)
    }
}

/// How a transport repeats failed connect attempts.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// The delay between two attempts on one path.
    pub backoff: Backoff,
    /// How many attempts on one path may fail with [`Retry::Limited`] before the path is given up.
    pub max_attempts: u32,
}

/// Whether a failed connect attempt is worth repeating.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// As often as it takes: the peer is busy, or may not have started yet.
    Always,
    /// Up to [`Policy::max_attempts`]: the handshake broke off, which a live peer may cause too.
    Limited,
    /// Until the path's back-off delays add up to this: a shortage may pass. Time in which the worker makes no progress
    /// does not count.
    For(Duration),
    /// No: the path is given up.
    Never,
}

/// How far one path of a dial is. `A` is the transport's record of a connect attempt.
#[derive(Debug)]
pub enum State<A> {
    /// The next connect attempt is due at this time.
    Waiting(Instant),
    /// This connect attempt is under way.
    Connecting(A),
    /// The path was given up, and this was the error of its last attempt.
    Failed(Error),
    /// The path has become a lane, or is no longer needed.
    Finished,
}

/// One way to reach the peer. `R` is the transport's description of it, such as a pair of addresses.
pub struct Path<R, A> {
    /// Where connect attempts on this path go.
    pub route: R,
    /// How far the path is.
    pub state: State<A>,
    /// The last back-off delay.
    delay: Duration,
    /// All its back-off delays together.
    delays: Duration,
    /// The error of its last attempt that failed.
    last_error: Option<Error>,
    /// The attempts that have failed with [`Retry::Limited`].
    limited_failures: u32,
}

impl<R, A> Path<R, A> {
    /// Whether a connect attempt is under way or still to come.
    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Waiting(_) | State::Connecting(_))
    }

    /// The connect attempt that is under way.
    pub fn attempt(&self) -> Option<&A> {
        if let State::Connecting(attempt) = &self.state { Some(attempt) } else { None }
    }

    /// The error of its last attempt that failed, whether or not another follows.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    /// Why the path was given up, if it was.
    pub fn failure(&self) -> Option<&Error> {
        if let State::Failed(error) = &self.state { Some(error) } else { None }
    }
}

/// The effort to connect to one peer. `T` is what the transport knows of the peer, such as its address.
///
/// Methods name a path by its index in [`paths`](Self::paths).
pub struct Dial<T, R, A> {
    /// The peer that is dialled.
    pub target: T,
    policy: Policy,
    started: Instant,
    paths: Vec<Path<R, A>>,
    last_error: Option<Error>,
    /// When the transport must next look at this dial.
    timeout: Option<Instant>,
    stopped: bool,
}

impl<T, R, A> Dial<T, R, A> {
    /// A dial that has no path yet, and is due for a look at once.
    pub fn new(target: T, policy: Policy, now: Instant) -> Self {
        Self { target, policy, started: now, paths: Vec::new(), last_error: None, timeout: Some(now), stopped: false }
    }

    /// When the dial started.
    pub fn started(&self) -> Instant {
        self.started
    }

    /// The paths, in the order in which they were added.
    pub fn paths(&self) -> &[Path<R, A>] {
        &self.paths
    }

    /// The error of the last attempt that failed, on any path.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    /// Whether the dial has not been stopped. A stopped dial is kept only to report on its paths.
    pub fn is_active(&self) -> bool {
        !self.stopped
    }

    /// Whether no path has a connect attempt under way or to come.
    pub fn is_exhausted(&self) -> bool {
        !self.paths.iter().any(Path::is_live)
    }

    /// The path whose connect attempt is the `wanted` one.
    pub fn find(&self, wanted: impl Fn(&A) -> bool) -> Option<usize> {
        self.paths.iter().position(|path| path.attempt().is_some_and(&wanted))
    }

    /// The connect attempt that is under way on a path.
    pub fn attempt_mut(&mut self, path: usize) -> Option<&mut A> {
        if let State::Connecting(attempt) = &mut self.paths[path].state { Some(attempt) } else { None }
    }

    /// What the transport has noted of a path.
    pub fn route_mut(&mut self, path: usize) -> &mut R {
        &mut self.paths[path].route
    }

    /// Adds a path whose first connect attempt is due at `start`.
    pub fn add(&mut self, route: R, start: Instant) {
        let (state, zero) = (State::Waiting(start), Duration::ZERO);
        self.paths.push(Path { route, state, delay: zero, delays: zero, last_error: None, limited_failures: 0 });
        self.wake_at(start);
    }

    /// Whether the transport should now make a connect attempt on a path, and then call `begin` or `fail`.
    pub fn is_due(&self, path: usize, now: Instant) -> bool {
        matches!(self.paths[path].state, State::Waiting(start) if start <= now)
    }

    /// Records that `attempt` is under way on a path. Like the next three methods, it drops any earlier attempt.
    pub fn begin(&mut self, path: usize, attempt: A) {
        self.paths[path].state = State::Connecting(attempt);
    }

    /// Records that a connect attempt has failed, and schedules the next or gives the path up.
    pub fn fail(&mut self, path: usize, error: Error, retry: Retry, now: Instant) {
        self.last_error = Some(error.clone());
        let failed = &mut self.paths[path];
        failed.limited_failures += u32::from(retry == Retry::Limited);
        failed.last_error = Some(error.clone());
        let is_overdue = matches!(retry, Retry::For(limit) if failed.delays >= limit);
        if retry == Retry::Never || is_overdue || failed.limited_failures >= self.policy.max_attempts {
            failed.state = State::Failed(error);
        } else {
            failed.delay = self.policy.backoff.after(failed.delay);
            failed.delays += failed.delay;
            let next = now + failed.delay;
            self.postpone(path, next);
        }
        // The transport's verdict on the whole dial may depend on this attempt.
        self.wake_at(now);
    }

    /// Puts a path's next connect attempt off until `start`, without counting a failure.
    pub fn postpone(&mut self, path: usize, start: Instant) {
        self.paths[path].state = State::Waiting(start);
        self.wake_at(start);
    }

    /// Records that a path has become a lane or is no longer needed. Returns the attempt that was under way on it.
    pub fn finish(&mut self, path: usize) -> Option<A> {
        match std::mem::replace(&mut self.paths[path].state, State::Finished) {
            State::Connecting(attempt) => Some(attempt),
            _ => None,
        }
    }

    /// Ends the dial. Returns the connect attempts that were under way.
    pub fn stop(&mut self) -> Vec<A> {
        self.stopped = true;
        self.timeout = None;
        let live: Vec<usize> = (0..self.paths.len()).filter(|&path| self.paths[path].is_live()).collect();
        live.into_iter().filter_map(|path| self.finish(path)).collect()
    }

    /// Asks for [`Dialer::due`] to name this dial at `time` or before. Each naming clears all such requests.
    pub fn wake_at(&mut self, time: Instant) {
        if !self.stopped {
            self.timeout = Some(self.timeout.map_or(time, |earlier| earlier.min(time)));
        }
    }
}

/// A port's dials, by peer.
pub struct Dialer<T, R, A> {
    policy: Policy,
    dials: HashMap<WorkerId, Dial<T, R, A>>,
    /// The `timeout` of each dial that has one.
    timers: BTreeSet<(Instant, WorkerId)>,
    /// How many of `dials` are active.
    active: usize,
}

impl<T, R, A> Dialer<T, R, A> {
    /// A dialer with no dials.
    pub fn new(policy: Policy) -> Self {
        Self { policy, dials: HashMap::new(), timers: BTreeSet::new(), active: 0 }
    }

    /// The dial to `peer`, active or stopped.
    pub fn get(&self, peer: WorkerId) -> Option<&Dial<T, R, A>> {
        self.dials.get(&peer)
    }

    /// The dial to `peer`, if it is active.
    pub fn active(&self, peer: WorkerId) -> Option<&Dial<T, R, A>> {
        self.get(peer).filter(|dial| dial.is_active())
    }

    /// Whether no dial is active.
    pub fn is_idle(&self) -> bool {
        self.active == 0
    }

    /// How many dials are active.
    pub fn active_count(&self) -> usize {
        self.active
    }

    /// Starts a dial to `peer`, which takes over the live paths of an earlier one. Add paths, and then `put` it.
    #[must_use]
    pub fn start(&mut self, peer: WorkerId, target: T, now: Instant) -> Dial<T, R, A> {
        let mut dial = Dial::new(target, self.policy, now);
        if let Some(earlier) = self.take(peer) {
            dial.paths.extend(earlier.paths.into_iter().filter(Path::is_live));
        }
        dial
    }

    /// Takes the active dial to `peer` out, so that it can be changed beside the rest of a port. Then `put` it back.
    #[must_use]
    pub fn take(&mut self, peer: WorkerId) -> Option<Dial<T, R, A>> {
        self.active(peer)?;
        let dial = self.dials.remove(&peer)?;
        if let Some(timeout) = dial.timeout {
            self.timers.remove(&(timeout, peer));
        }
        self.active -= 1;
        Some(dial)
    }

    /// Stores a dial that came from `start` or `take`, and sets its timer.
    pub fn put(&mut self, peer: WorkerId, dial: Dial<T, R, A>) {
        self.timers.extend(dial.timeout.map(|timeout| (timeout, peer)));
        self.active += usize::from(dial.is_active());
        let replaced = self.dials.insert(peer, dial);
        debug_assert!(replaced.is_none_or(|replaced| replaced.stopped));
    }

    /// Changes the dial to `peer`, if it is active.
    pub fn update<V>(&mut self, peer: WorkerId, change: impl FnOnce(&mut Dial<T, R, A>) -> V) -> Option<V> {
        let mut dial = self.take(peer)?;
        let value = change(&mut dial);
        self.put(peer, dial);
        Some(value)
    }

    /// Makes the dial to `peer` due, after an event that the dialer does not see, such as the opening of a lane.
    pub fn wake(&mut self, peer: WorkerId, now: Instant) {
        self.update(peer, |dial| dial.wake_at(now));
    }

    /// Ends the dial to `peer`. Returns the connect attempts that were under way.
    pub fn stop(&mut self, peer: WorkerId) -> Vec<A> {
        self.update(peer, Dial::stop).unwrap_or_default()
    }

    /// Frees what a stopped dial to `peer` has kept for reports.
    pub fn forget(&mut self, peer: WorkerId) {
        if self.active(peer).is_none() {
            self.dials.remove(&peer);
        }
    }

    /// The peers whose dials need a look. A due path that the transport leaves waiting, for example behind an incoming
    /// connection from the same peer, sets no further timer: [`wake`](Self::wake) the dial when that has ended.
    pub fn due(&mut self, now: Instant) -> Vec<WorkerId> {
        let peers: Vec<_> = self.timers.iter().take_while(|(time, _)| *time <= now).map(|&(_, peer)| peer).collect();
        let later = |path: &Path<R, A>| match path.state {
            State::Waiting(start) if start > now => Some(start),
            _ => None,
        };
        for &peer in &peers {
            self.update(peer, |dial| dial.timeout = dial.paths.iter().filter_map(later).min());
        }
        peers
    }

    /// How long until [`due`](Self::due) names a dial, or `Duration::MAX`.
    pub fn next_timeout(&self, now: Instant) -> Duration {
        self.timers.first().map_or(Duration::MAX, |(time, _)| time.saturating_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorKind, Secret};

    const POLICY: Policy = Policy { backoff: Backoff { first: ms(10), longest: ms(50) }, max_attempts: 3 };

    const fn ms(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    fn peer(number: u32) -> WorkerId {
        Secret::from_key(&number.to_le_bytes()).id()
    }

    fn error(message: impl ToString) -> Error {
        Error::new(ErrorKind::Closed, message.to_string())
    }

    /// Adds a dial to `peer` with a path for each of `starts`, which are milliseconds from `now`.
    fn dial(dialer: &mut Dialer<(), u64, u32>, peer: WorkerId, starts: &[u64], now: Instant) {
        let mut dial = dialer.start(peer, (), now);
        for &start in starts {
            dial.add(start, now + ms(start));
        }
        dialer.put(peer, dial);
    }

    #[test]
    fn failed_attempts_are_repeated_as_the_policy_says() {
        use Retry::{Always, For, Limited, Never};
        // How each attempt fails, the millisecond at which each is made, and whether the path is given up.
        let shortage = [For(ms(60)); 4];
        let table: [(&[Retry], &[u128], bool); 7] = [
            (&shortage, &[0, 10, 30, 70], true),
            (&[Never], &[0], true),
            (&[Limited, Limited], &[0, 10, 30], false),
            (&[Limited, Limited, Limited], &[0, 10, 30], true),
            (&[Always; 5], &[0, 10, 30, 70, 120, 170], false),
            (&[Limited, Always, Limited, Always, Limited], &[0, 10, 30, 70, 120], true),
            (&[Always, Never], &[0, 10], true),
        ];
        for (failures, expected, given_up) in table {
            let (start, mut dialer, mut made) = (Instant::now(), Dialer::new(POLICY), Vec::new());
            let mut now = start;
            dial(&mut dialer, peer(1), &[0], now);
            while dialer.next_timeout(now) != Duration::MAX {
                now += dialer.next_timeout(now);
                assert_eq!(dialer.due(now), [peer(1)]);
                dialer.update(peer(1), |dial| {
                    if dial.is_due(0, now) {
                        dial.begin(0, 0);
                        if let Some(&retry) = failures.get(made.len()) {
                            dial.fail(0, error(made.len() + 1), retry, now);
                        }
                        made.push((now - start).as_millis());
                    }
                });
            }
            let dial = dialer.get(peer(1)).unwrap();
            assert_eq!((&made[..], dial.is_exhausted()), (expected, given_up), "{failures:?}");
            assert_eq!(dial.paths()[0].failure().is_some(), given_up);
            assert_eq!(dial.last_error().unwrap().to_string(), failures.len().to_string());
        }
    }

    #[test]
    fn each_event_sets_the_next_timeout() {
        type Event = fn(&mut Dial<(), u64, u32>, Instant);
        // The dial has an attempt under way on path 0, and path 1 starts after 150 ms.
        let table: [(&str, Event, Duration); 7] = [
            ("nothing", |_, _| {}, ms(150)),
            ("a failure", |dial, now| dial.fail(0, error(""), Retry::Never, now), ms(0)),
            ("a postponement", |dial, now| dial.postpone(0, now + ms(70)), ms(70)),
            ("a new path", |dial, now| dial.add(20, now + ms(20)), ms(20)),
            ("an early deadline", |dial, now| dial.wake_at(now + ms(5)), ms(5)),
            ("a late deadline", |dial, now| dial.wake_at(now + ms(500)), ms(150)),
            ("a stop", |dial, _| assert_eq!(dial.stop(), [7]), Duration::MAX),
        ];
        for (name, event, timeout) in table {
            let (now, mut dialer) = (Instant::now(), Dialer::new(POLICY));
            dial(&mut dialer, peer(1), &[0, 150], now);
            assert_eq!(dialer.due(now), [peer(1)]);
            dialer.update(peer(1), |dial| dial.begin(0, 7));
            dialer.update(peer(1), |dial| event(dial, now));
            assert_eq!(dialer.next_timeout(now), timeout, "{name}");
        }
    }

    #[test]
    fn only_dials_with_news_are_named_and_a_held_path_does_not_spin() {
        let (now, mut dialer) = (Instant::now(), Dialer::new(POLICY));
        for number in 0..1000 {
            dial(&mut dialer, peer(number), &[0], now);
        }
        assert_eq!(dialer.due(now).len(), 1000);
        assert_eq!(dialer.next_timeout(now), Duration::MAX);
        dialer.wake(peer(7), now);
        assert_eq!(dialer.due(now + ms(1)), [peer(7)]);
        assert!(dialer.get(peer(7)).unwrap().is_due(0, now));
    }

    #[test]
    fn a_new_dial_keeps_live_paths_and_a_stopped_one_keeps_its_failures_until_forgotten() {
        let (now, mut dialer) = (Instant::now(), Dialer::new(POLICY));
        dial(&mut dialer, peer(1), &[0, 1, 2], now);
        dialer.update(peer(1), |dial| dial.fail(0, error("first"), Retry::Never, now));
        dialer.update(peer(1), |dial| dial.begin(1, 7));
        dial(&mut dialer, peer(1), &[3], now);
        dialer.forget(peer(1));
        let restarted = dialer.active(peer(1)).unwrap();
        assert_eq!(restarted.paths().iter().map(|path| path.route).collect::<Vec<_>>(), [1, 2, 3]);
        assert_eq!(restarted.find(|&attempt| attempt == 7), Some(0));

        dialer.update(peer(1), |dial| dial.fail(2, error("second"), Retry::Never, now));
        assert_eq!(dialer.stop(peer(1)), [7]);
        dialer.wake(peer(1), now);
        assert!(dialer.is_idle() && dialer.due(now + ms(9)).is_empty());
        assert_eq!(dialer.get(peer(1)).unwrap().paths()[2].failure().unwrap().to_string(), "second");
        dialer.forget(peer(1));
        assert!(dialer.get(peer(1)).is_none());
    }
}
