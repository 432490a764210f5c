//! A worker's links: at most one with each peer, which becomes a lane when its handshake is over.
//!
//! This file hands each event to its link, and ends links. `connect` makes them, and `access` keeps their RMA channels.

mod access;
mod connect;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;
use weftline_core::dialer::{Dialer, Retry};
use weftline_core::exit::Settle;
use weftline_core::memory::Region;
use weftline_core::transport::{LaneId, Outcome, Sink, Urgency};
use weftline_core::{Address, Error, ErrorKind, Result};

use self::access::RmaState;
use crate::channel::{Channel, violation};
use crate::dat::Completion;
use crate::endpoints::{Change, EndpointTable, Id, Owner, Tag, severed};
use crate::handshake::{Hello, Name, Proofs};
use crate::memory::Registrar;
use crate::rma_channel::{Jobs, RmaChannel};
use crate::wire::{self, Kind};

/// The most completions that one poll takes.
const BATCH: usize = 32;
/// How many times within the peer timeout the links are checked.
const CHECKS: u32 = 8;
/// The shortest and the longest sleep while there is a timer. In between it is as long as the wait so far, since
/// many workers that keep waking hold up the one thread of the provider's that they all wait for.
const SHORTEST_NAP: Duration = Duration::from_millis(20);
const LONGEST_NAP: Duration = Duration::from_millis(500);

struct Link {
    /// Absent before an outgoing dial is answered, and after the link has failed.
    channel: Option<Channel>,
    lane: Option<LaneId>,
    /// Whether it is in the list of those with a mark to report.
    listed: bool,
    failure: Option<Error>,
    endpoint: Id,
    /// The dial that began it, from either side.
    hello: Hello,
    outgoing: bool,
    /// Who the peer is said to be. `address` is there once that is certain.
    peer: Name,
    address: Option<Address>,
    session: Option<Proofs>,
    /// Whether the provider lets this side send.
    established: bool,
    said_ready: bool,
    rma: RmaState,
}

pub struct Links {
    /// Dropped first, so that the device has let go of the memory below.
    pub endpoints: EndpointTable,
    links: Slab<Link>,
    rma_channels: Slab<RmaChannel>,
    by_peer: HashMap<Name, usize>,
    /// The links that have staged frames since the last poll.
    staging: Vec<usize>,
    /// The links whose failure has not been dealt with.
    failing: Vec<usize>,
    jobs: Jobs,
    /// A connect attempt is named by the place of its link.
    dialer: Dialer<Address, (), usize>,
    next_check: Instant,
    peer_timeout: Duration,
    pub own: Option<Address>,
    registrar: Arc<Registrar>,
}

impl Links {
    pub fn new(endpoints: EndpointTable, peer_timeout: Duration) -> Self {
        Self {
            registrar: endpoints.registrar.clone(),
            endpoints,
            links: Slab::new(),
            rma_channels: Slab::new(),
            by_peer: HashMap::new(),
            staging: Vec::new(),
            failing: Vec::new(),
            jobs: Jobs::default(),
            dialer: Dialer::new(connect::POLICY),
            next_check: Instant::now(),
            peer_timeout,
            own: None,
        }
    }

    /// Does something with a link's channel. After a failure, the next poll ends the link.
    #[inline]
    fn with_channel<T>(
        &mut self,
        at: usize,
        act: impl FnOnce(&mut Channel, &mut EndpointTable) -> Result<T>,
    ) -> Option<T> {
        act(self.links[at].channel.as_mut()?, &mut self.endpoints).map_err(|error| self.fail(at, error)).ok()
    }

    #[cold]
    fn fail(&mut self, at: usize, error: Error) {
        let failure = &mut self.links[at].failure;
        self.failing.extend(failure.is_none().then_some(at));
        // A violation also stops the delivery of what has arrived behind it.
        if failure.is_none() || error.kind() == ErrorKind::Protocol {
            *failure = Some(error);
        }
    }

    #[inline]
    pub fn reserve(&mut self, at: usize, len: usize) -> Option<Region> {
        let room = |channel: &mut Channel, endpoints: &mut EndpointTable| {
            if !channel.fits(len) {
                channel.flush(endpoints)?;
            }
            Ok(channel.room(len))
        };
        self.with_channel(at, room)?
    }

    #[inline]
    pub fn commit(&mut self, at: usize, len: usize, urgency: Urgency) -> Outcome {
        let link = &mut self.links[at];
        let mark = link.channel.as_mut().map_or(u64::MAX, |channel| channel.stage(len));
        if urgency == Urgency::Now && self.with_channel(at, Channel::flush).is_some() {
            return Outcome::Sent;
        }
        if !std::mem::replace(&mut self.links[at].listed, true) {
            self.staging.push(at);
        }
        Outcome::Staged(mark)
    }

    pub fn is_settled(&self, at: usize) -> bool {
        self.links[at].channel.as_ref().is_none_or(Channel::is_settled)
    }

    #[inline]
    fn has_pending_work(&self) -> bool {
        self.endpoints.has_news() || !self.failing.is_empty()
    }

    #[inline]
    pub fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        let mut moved = !self.staging.is_empty();
        while let Some(at) = self.staging.pop() {
            let posted =
                self.with_channel(at, |channel, endpoints| channel.flush(endpoints).map(|()| channel.posted()));
            self.links[at].listed = false;
            self.links[at].lane.zip(posted).into_iter().for_each(|(lane, mark)| sink.flushed(lane, mark));
        }
        for _ in 0..BATCH {
            let Some(worth_more) = self.take_completion(sink) else { break };
            moved = true;
            if !worth_more {
                break;
            }
        }
        if self.has_pending_work() {
            moved |= self.do_pending_work(sink);
        }
        // SAFETY: an RMA channel releases a piece when it has completed or its endpoint is freed, and fails the job of
        // each that has not succeeded.
        moved | unsafe { self.jobs.report(sink) }
    }

    /// Returns whether it is worth reading further, if there was one.
    #[inline]
    fn take_completion(&mut self, sink: &mut dyn Sink) -> Option<bool> {
        let (owner, tag, completion) = self.endpoints.next_completion()?;
        match owner {
            Owner::Link(at) if !completion.status.is_success() => {
                self.fail(at, severed(completion.status));
            }
            Owner::Link(at) if tag == Tag::Receive => return Some(self.receive(at, completion, sink)),
            Owner::Link(at) => _ = self.with_channel(at, |channel, endpoints| channel.acknowledged(endpoints, tag)),
            Owner::RmaChannel(at) => self.piece_finished(at, completion.status, sink),
            Owner::Nobody | Owner::Probe(_) => {}
        }
        Some(true)
    }

    /// Takes all that has completed so far.
    fn catch_up(&mut self, sink: &mut dyn Sink) -> bool {
        (0..self.endpoints.hold_completions()).filter_map(|_| self.take_completion(sink)).count() > 0
    }

    #[inline]
    fn receive(&mut self, at: usize, completion: Completion, sink: &mut dyn Sink) -> bool {
        if self.links[at].failure.as_ref().is_some_and(|error| error.kind() == ErrorKind::Protocol) {
            return true;
        }
        let Some((kind, body)) = self.with_channel(at, |channel, _| channel.receive(completion)) else { return true };
        // SAFETY: the buffer is ours until its release below, and no link ends before that.
        let (mut body, mut worth_more) = (unsafe { body.bytes() }, true);
        match (kind, self.links[at].lane) {
            (Kind::Frames, Some(lane)) => {
                while let Some(frame) = wire::next_frame(&mut body) {
                    worth_more = sink.frame(lane, frame, 0);
                }
                if !body.is_empty() {
                    self.fail(at, violation("a frame that is longer than its message"));
                }
            }
            (Kind::Credit, _) if body.is_empty() => {}
            _ => self.hear(at, kind, body, sink),
        }
        self.with_channel(at, |channel, endpoints| channel.release(endpoints, kind));
        worth_more
    }

    /// Deals with the news of connections. A link ends only after all that arrived on it has been delivered, and
    /// before a new dial from its peer is looked at.
    #[cold]
    fn do_pending_work(&mut self, sink: &mut dyn Sink) -> bool {
        self.endpoints.gather();
        if !self.has_pending_work() {
            return false;
        }
        self.catch_up(sink);
        while let Some((owner, change)) = self.endpoints.next_change() {
            match (owner, change) {
                (Owner::Link(at), Change::Established(reply)) => self.established(at, &reply, sink),
                (Owner::Link(at), Change::Ended(ending)) => self.ended(at, ending),
                (Owner::RmaChannel(at), change) => self.rma_channel_changed(at, change, sink),
                _ => {}
            }
        }
        while !self.failing.is_empty() {
            let failed = std::mem::take(&mut self.failing);
            self.catch_up(sink);
            failed.into_iter().for_each(|at| self.conclude(at, sink));
        }
        while let Some(request) = self.endpoints.next_request() {
            self.answer(request);
        }
        true
    }

    fn conclude(&mut self, at: usize, sink: &mut dyn Sink) {
        let Some(error) = self.links[at].failure.clone() else { return };
        match self.links[at].lane {
            Some(lane) => {
                self.hang_up(at);
                sink.lost(lane, error);
            }
            // The peer may have given up just this handshake, so it is tried again.
            None => self.attempt_failed(at, error, Retry::Limited),
        }
    }

    /// Ends a link's connections, and leaves its place taken.
    fn hang_up(&mut self, at: usize) {
        let link = &mut self.links[at];
        if self.by_peer.get(&link.peer) == Some(&at) {
            self.by_peer.remove(&link.peer);
            self.endpoints.abandon(link.endpoint, link.channel.take().map(Channel::into_buffer));
            self.end_rma(at);
            self.link_ended(at);
        }
    }

    pub fn remove(&mut self, at: usize) {
        self.hang_up(at);
        self.links.remove(at);
        [&mut self.staging, &mut self.failing].into_iter().for_each(|list| list.retain(|&other| other != at));
    }

    /// A poll follows, which deals with what this finds.
    pub fn maintain(&mut self, now: Instant, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        if self.endpoints.has_timers() {
            self.endpoints.gather();
            self.endpoints.maintain(now);
        }
        if now >= self.next_check {
            self.next_check = now + self.peer_timeout / CHECKS;
            moved = self.catch_up(sink);
            let (timeout, live) = (self.peer_timeout, self.by_peer.values().copied());
            for at in live.filter(|&at| self.links[at].established).collect::<Vec<_>>() {
                self.with_channel(at, |channel, endpoints| channel.check(endpoints, now, timeout));
                self.dial_for_rma(at);
            }
        }
        self.advance_dials(now, sink);
        moved
    }

    pub fn arm(&mut self, now: Instant) -> Duration {
        if !self.endpoints.arm() || self.has_pending_work() || !self.staging.is_empty() || self.jobs.ended_count() > 0 {
            return Duration::ZERO;
        }
        let sleep = match self.endpoints.newest_timer() {
            Some(start) => now.saturating_duration_since(start).clamp(SHORTEST_NAP, LONGEST_NAP),
            None if self.by_peer.is_empty() => Duration::MAX,
            None => self.next_check.saturating_duration_since(now),
        };
        sleep.min(self.dialer.next_timeout(now))
    }
}

/// An accepted connect request that is not confirmed may outlive the worker, and has receives in its channel's buffer.
impl Drop for Links {
    fn drop(&mut self) {
        for (_, link) in &mut self.links {
            if let Some(channel) = link.channel.take() {
                self.endpoints.abandon(link.endpoint, Some(channel.into_buffer()));
            }
        }
    }
}

impl Settle for Links {
    fn settle(&mut self) -> bool {
        self.endpoints.settle()
    }
}
