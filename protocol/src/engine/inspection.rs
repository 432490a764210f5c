//! The *look* that a worker takes now and then, so that it can explain itself: it notes ages, logs a long wait, and
//! answers `weftline inspect`. A look happens in maintenance and before each sleep, so no fast path has a part in it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::parts::Parts;
use super::snapshot::{self, Notes};
use crate::context::REPORT_AFTER;
use crate::log;
use crate::matching::Filter;
use crate::message::{Pattern, Space};
use crate::ports::{Local, Ports};
use crate::snapshot::socket::Socket;
use crate::snapshot::{Snapshot, TagLayout};

/// The time between two looks while the worker polls.
const INTERVAL: Duration = Duration::from_millis(20);
/// A worker that polls through this many looks without a probe has stopped probing.
const LOOKS_FOR_A_PROBE: u32 = 8;
/// A sleep is not cut shorter than this for the sake of ages.
const SHORTEST_SLEEP: Duration = Duration::from_millis(100);

pub struct Inspection {
    notes: Notes,
    socket: Option<Socket>,
    /// The last probe of the tagged space, if it came after the last look and found nothing.
    missed_probe: Option<Filter>,
    looks_since_probe: u32,
    /// It is `None` after a sleep, so that the message which ends the sleep does not wait for a look.
    next_look: Option<Instant>,
    /// Operations that were first seen until then cause no further report.
    reported: Option<Instant>,
}

impl Inspection {
    pub fn new(local: &Local) -> Self {
        let socket = Socket::open(local.address().id());
        let socket = socket.inspect_err(|error| log::info(|| format!("this worker cannot be inspected: {error}"))).ok();
        Self {
            notes: Notes::default(),
            socket,
            missed_probe: None,
            looks_since_probe: 0,
            next_look: None,
            reported: None,
        }
    }

    pub fn set_tag_layout(&mut self, layout: TagLayout) {
        self.notes.layout = Some(layout);
    }

    /// A program that waits in `MPI_Probe` has no request that could show it.
    pub fn note_probe(&mut self, pattern: &Pattern, has_missed: bool) {
        if pattern.space == Space::Tagged {
            self.missed_probe = has_missed.then(|| pattern.filter());
            if !has_missed {
                self.notes.probe = None;
            }
        }
    }

    pub fn snapshot(&self, parts: &Parts, ports: &Ports) -> Snapshot {
        snapshot::take(parts, ports, &self.notes)
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.socket.as_ref().map(Socket::as_fd)
    }

    pub fn maintain(&mut self, parts: &Parts, ports: &Ports, now: Instant) {
        if self.next_look.is_some_and(|next| now < next) {
            return;
        }
        if self.next_look.replace(now + INTERVAL).is_some() {
            self.looks_since_probe = if self.missed_probe.is_some() { 0 } else { self.looks_since_probe + 1 };
            if self.looks_since_probe == LOOKS_FOR_A_PROBE {
                self.looks_since_probe = 0;
                self.notes.probe = None;
            }
            self.look(parts, ports, now);
        }
    }

    /// Prepares for a sleep, and says for how long it may last.
    pub fn arm(&mut self, parts: &Parts, ports: &Ports, now: Instant) -> Duration {
        self.next_look = None;
        self.look(parts, ports, now)
    }

    /// Returns how long it is until the next look is needed, unless the descriptor calls for one.
    #[cold]
    fn look(&mut self, parts: &Parts, ports: &Ports, now: Instant) -> Duration {
        if let Some(filter) = self.missed_probe.take()
            && self.notes.probe.is_none_or(|(known, _)| known != filter)
        {
            self.notes.probe = Some((filter, now));
        }
        let sweep = self.notes.ages.sweep(&parts.requests, now, self.reported);
        let mut timeout = sweep.resume_after.map_or(Duration::MAX, |time| time.max(SHORTEST_SLEEP));

        let probe = self.notes.probe.map(|(_, since)| since).filter(|&since| Some(since) > self.reported);
        if let (Some(limit), Some(oldest)) =
            (parts.local.context().0.report_after, probe.into_iter().chain(sweep.oldest).min())
        {
            let left = (oldest + limit).saturating_duration_since(now);
            if left.is_zero() {
                self.report(parts, ports, now, limit);
            }
            timeout = timeout.min(left);
        }

        if let Some(socket) = &mut self.socket {
            // Nothing in a snapshot can fail to be JSON.
            socket.serve(now, || serde_json::to_vec(&snapshot::take(parts, ports, &self.notes)).unwrap_or_default());
            timeout = timeout.min(socket.next_timeout(now));
        }
        timeout
    }

    /// Logs the snapshot, unless the request that has reached the limit is an MPI's own, which it leaves out.
    fn report(&mut self, parts: &Parts, ports: &Ports, now: Instant, limit: Duration) {
        let snapshot = self.snapshot(parts, ports);
        let oldest = snapshot.operations.groups.first().and_then(|group| group.age_ms);
        if oldest.is_some_and(|age| u128::from(age) >= limit.as_millis()) {
            log::warn(|| format!("an operation has waited for {limit:?} ({}): {snapshot}", REPORT_AFTER.name));
            self.reported = Some(now);
        } else {
            self.reported = Some(now - limit);
        }
    }
}
