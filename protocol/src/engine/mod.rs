//! The protocol engine: a worker's ports, and the state that is driven by their events and by the caller's calls.
//!
//! The state lies in `parts`. The other modules here are functions over those parts, and each calls only modules of
//! the rows below its own:
//!
//! | layer | modules |
//! |---|---|
//! | the caller's calls | `barrier`, `post_rma`, `post_send`, `post_receive` |
//! | explaining itself | `inspection`, `snapshot` |
//! | the ports' events, and the agenda | `sink`, `inbound`, `dispatch`, `drive` |
//! | connections | `hello`, `failover`, `connect`, `report` |
//! | output | `transmit`, `send_queue` |
//! | protocols | `arrival`, `rma_target`, `rma`, `am`, `stored`, `rndv_receive`, `rndv_send` |
//! | shared steps | `finish`, `flow`, `admit`, `step` |
//!
//! The fast paths are `#[inline(always)]`, and pass scalars to their slow halves: copying a structure that was just
//! stored field by field waits for every earlier store, the ring's included.

mod admit;
mod am;
mod arrival;
mod barrier;
mod connect;
mod dispatch;
mod drive;
mod failover;
mod finish;
mod flow;
mod hello;
mod inbound;
mod inspection;
mod parts;
mod post_receive;
mod post_rma;
mod post_send;
mod report;
mod rma;
mod rma_target;
mod rndv_receive;
mod rndv_send;
mod send_queue;
mod sink;
mod snapshot;
mod step;
mod stored;
mod transmit;
mod upgrade;
mod withdraw;

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

pub use am::ActiveMessage;
pub use post_send::TRY_SEND_LIMIT;
pub use report::{EndpointReport, LaneReport};
use weftline_core::transport::Urgency;
use weftline_core::{Address, Result};

use self::am::Handler;
use self::inspection::Inspection;
use self::parts::Parts;
use self::sink::Protocols;
use crate::buffer::Buffer;
use crate::completion::Completion;
use crate::connection::Event;
use crate::data::Data;
use crate::events::PeerEvent;
use crate::index::{PeerIx, RequestIx};
use crate::memory::Remote;
use crate::message::{Claim, HandlerId, Pattern, PeerId, Selection, SendOptions, Space, Status, Tag};
use crate::peers::PeerTable;
use crate::ports::{Local, Ports};
use crate::requests::{Begun, Poster, Received, RequestId, Requests, State, Verb};
use crate::snapshot::{Snapshot, TagLayout};
use crate::unwind::without_unwinding;

pub struct Engine {
    /// Dropped before the requests, whose buffers they may be lent.
    ports: Ports,
    protocols: Protocols,
    inspection: Box<Inspection>,
}

impl Engine {
    pub fn new(local: Local, ports: Ports) -> Self {
        Self { inspection: Box::new(Inspection::new(&local)), ports, protocols: Protocols::new(Parts::new(local)) }
    }

    #[inline(always)]
    pub fn local(&self) -> &Local {
        &self.protocols.parts.local
    }

    #[inline(always)]
    pub fn peers(&self) -> &PeerTable {
        &self.protocols.parts.peers
    }

    #[inline(always)]
    pub fn requests(&self) -> &Requests {
        &self.protocols.parts.requests
    }

    /// For taking completions, and for giving an owned request its buffer.
    #[inline(always)]
    pub fn requests_mut(&mut self) -> &mut Requests {
        &mut self.protocols.parts.requests
    }

    /// Makes a change, and carries out what that has put on the agenda.
    fn run<T>(&mut self, change: impl FnOnce(&mut Parts) -> T) -> T {
        let value = change(&mut self.protocols.parts);
        drive::catch_up(&mut self.protocols.parts, &mut self.ports);
        value
    }

    // Operations.

    /// Sets the urgency of operations whose calls do not block, and returns what it was.
    #[inline(always)]
    pub fn replace_posting_urgency(&mut self, urgency: Urgency) -> Urgency {
        std::mem::replace(&mut self.protocols.parts.posting_urgency, urgency)
    }

    #[inline(always)]
    pub fn send(&mut self, to: PeerId, options: &SendOptions, data: Data, poster: Poster) -> Result<Begun<()>> {
        let urgency = self.protocols.parts.urgency_for(poster);
        post_send::send(&mut self.protocols.parts, &mut self.ports, to, options, data, poster, urgency)
    }

    #[inline(always)]
    pub fn try_send(&mut self, to: PeerId, options: &SendOptions, data: Data) -> Result<bool> {
        post_send::try_send(&mut self.protocols.parts, &mut self.ports, to, options, data)
    }

    #[inline(always)]
    pub fn send_if_short(&mut self, to: PeerId, tag: Tag, bytes: &[u8]) -> bool {
        post_send::send_if_short(&mut self.protocols.parts, &mut self.ports, to, tag, bytes)
    }

    #[inline]
    pub fn is_refused_credit(&self, to: PeerId) -> bool {
        post_send::is_refused_credit(&self.protocols.parts, to)
    }

    #[inline(always)]
    pub fn receive(&mut self, selection: &Selection, data: Data, poster: Poster) -> Result<Begun<Received>> {
        post_receive::receive(&mut self.protocols.parts, &mut self.ports, selection, data, poster)
    }

    #[inline(always)]
    pub fn receive_if_next(&mut self, pattern: &Pattern, data: &Data, spins: bool) -> Option<Status> {
        let last_heard = self.protocols.last_heard();
        post_receive::receive_if_next(&mut self.protocols.parts, &mut self.ports, last_heard, pattern, data, spins)
    }

    #[inline(always)]
    pub fn offer_arrivals(&mut self, spins: bool, most: usize, take: impl FnMut(Tag, &[u8]) -> bool) -> Option<usize> {
        let source = (self.protocols.last_heard(), spins, most);
        without_unwinding(
            #[inline(always)]
            || post_receive::offer_arrivals(&mut self.protocols.parts, &mut self.ports, source, take),
        )
    }

    /// A receive whose request holds its buffer.
    #[inline(always)]
    pub fn receive_owned(&mut self, selection: &Selection, mut buffer: Buffer, poster: Poster) -> RequestId {
        let begun = buffer.as_target().and_then(|data| self.receive(selection, data, poster));
        self.requests_mut().own_receive(begun, poster, buffer)
    }

    #[inline(always)]
    pub fn take_arrivals(&mut self, spins: bool, complete: impl FnMut(Completion)) -> usize {
        let peer = self.protocols.last_heard();
        without_unwinding(
            #[inline(always)]
            || post_receive::take_arrivals(&mut self.protocols.parts, &mut self.ports, peer, spins, complete),
        )
    }

    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        self.protocols.parts.matcher.has_unexpected()
    }

    pub fn probe(&mut self, pattern: &Pattern) -> Result<Option<Status>> {
        let found = post_receive::probe(&mut self.protocols.parts, &mut self.ports, pattern);
        self.inspection.note_probe(pattern, matches!(found, Ok(None)));
        found
    }

    pub fn claim(&mut self, pattern: &Pattern) -> Result<Option<Claim>> {
        let found = post_receive::claim(&mut self.protocols.parts, &mut self.ports, pattern);
        self.inspection.note_probe(pattern, matches!(found, Ok(None)));
        found
    }

    #[inline(always)]
    pub fn rma(&mut self, at: (PeerId, Remote<'_>), verb: Verb, data: Data, poster: Poster) -> Result<Begun<Status>> {
        post_rma::start(&mut self.protocols.parts, &mut self.ports, at, verb, data, poster)
    }

    /// Flushes one peer, or all.
    pub fn flush(&mut self, to: Option<PeerId>, poster: Poster) -> Result<Begun<()>> {
        match to {
            Some(to) => barrier::flush_peer(&mut self.protocols.parts, &mut self.ports, to, poster),
            None => barrier::flush_all(&mut self.protocols.parts, &mut self.ports, poster),
        }
    }

    pub fn fence(&mut self) {
        barrier::fence_all(&mut self.protocols.parts, &mut self.ports);
    }

    pub fn cancel(&mut self, request: RequestIx) -> bool {
        self.run(|parts| finish::cancel(parts, request))
    }

    pub fn abort_scope(&mut self) {
        self.run(finish::abort_scope);
    }

    pub fn put_back(&mut self, completion: Completion, space: Space) {
        self.run(|parts| stored::put_back(parts, completion, space));
    }

    pub fn set_handler(&mut self, id: HandlerId, handler: Option<Handler>) {
        self.protocols.handlers.set(id, handler);
    }

    // Peers.

    pub fn add_peer(&mut self, address: &Address) -> PeerId {
        connect::add_peer(&mut self.protocols.parts, address)
    }

    pub fn set_context(&mut self, peer: PeerIx, context: u64) {
        self.protocols.parts.peers[peer].set_context(context);
    }

    pub fn connect(&mut self, peer: PeerIx) {
        self.run(|parts| connect::handle(parts, peer, Event::Connect));
    }

    pub fn offer(&mut self, address: &Address) -> bool {
        connect::offer(&mut self.protocols.parts, &mut self.ports, address)
    }

    pub fn close(&mut self, peer: PeerIx) {
        self.run(|parts| connect::close(parts, peer));
    }

    /// Whether all that was sent to the peer would survive this process.
    pub fn is_settled(&mut self, peer: PeerIx) -> bool {
        self.protocols.parts.peers[peer].connection.is_settled(&mut self.ports)
    }

    /// Notes that a closing peer has been seen to be settled.
    pub fn note_delivered(&mut self, peer: PeerIx) {
        self.run(|parts| connect::handle(parts, peer, Event::Delivered));
    }

    pub fn abort(&mut self, peer: PeerIx) {
        self.run(|parts| connect::abort(parts, peer));
    }

    pub fn forget(&mut self, peer: PeerIx) {
        self.run(|parts| connect::forget(parts, peer));
    }

    pub fn report(&self, peer: PeerIx) -> EndpointReport {
        report::of(&self.protocols.parts, &self.ports, peer)
    }

    /// What each transport has carried, in words.
    pub fn carried(&self) -> String {
        report::carried(&self.protocols.parts)
    }

    pub fn snapshot(&self) -> Snapshot {
        self.inspection.snapshot(&self.protocols.parts, &self.ports)
    }

    pub fn set_tag_layout(&mut self, layout: TagLayout) {
        self.inspection.set_tag_layout(layout);
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<PeerEvent> {
        let Parts { events, peers, .. } = &mut self.protocols.parts;
        events.pop(|id| peers.get(id).is_some())
    }

    // Progress.

    /// Moves a batch of data on every port. Returns whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let moved = without_unwinding(|| self.protocols.poll_each(&mut self.ports, |port, sink| port.poll(sink)));
        moved | (self.protocols.parts.agenda.has_work() && drive::retry(&mut self.protocols.parts, &mut self.ports))
    }

    /// Has the ports send what they have held back for a batch.
    #[inline(always)]
    pub fn release_held_frames(&mut self) {
        if std::mem::take(&mut self.protocols.parts.has_held_frames) {
            self.poll();
        }
    }

    /// Does what is too slow for each poll. Returns whether anything moved.
    pub fn maintain(&mut self, now: Instant) -> bool {
        without_unwinding(|| {
            let moved = self.protocols.poll_each(&mut self.ports, |port, sink| port.maintain(now, sink));
            drive::maintain(&mut self.protocols.parts, &mut self.ports, now);
            let moved = moved | drive::catch_up(&mut self.protocols.parts, &mut self.ports);
            self.inspection.maintain(&self.protocols.parts, &self.ports, now);
            moved
        })
    }

    /// See [`Protocols::watch_last_sender`].
    #[inline(always)]
    pub fn watch_last_sender(&mut self) -> bool {
        self.protocols.watch_last_sender(&mut self.ports)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports.iter().filter_map(|port| port.descriptor()).chain(self.inspection.descriptor())
    }

    /// Prepares the ports for a sleep, and says for how long it may last. `nap` is the sleep while something is
    /// awaited that no descriptor reports.
    pub fn arm(&mut self, now: Instant, nap: Duration) -> Duration {
        let parts = &self.protocols.parts;
        let naps = parts.agenda.has_actions() || parts.lanes.is_refusing();
        let own = if naps { nap } else { parts.timers.next_timeout(now, nap) };
        let own = own.min(self.inspection.arm(parts, &self.ports, now));
        self.ports.iter_mut().map(|(_, port)| port.arm(now)).fold(own, Duration::min)
    }

    pub fn simulate_time(&mut self, now: Instant) {
        self.protocols.parts.timers.simulate(now);
    }

    // The end.

    pub fn leave(&mut self) {
        self.run(connect::leave);
    }

    /// Whether all that was sent would survive this process, and no transport holds a buffer.
    pub fn has_left(&mut self) -> bool {
        self.peers().indices().all(|peer| self.is_settled(peer))
            && !self.protocols.parts.lanes.is_refusing()
            && self.requests().indices().all(|request| self.requests()[request].state() != State::WithTransport)
    }

    /// Lets go of the ports without closing them.
    pub fn leak_ports(&mut self) {
        std::mem::forget(std::mem::take(&mut self.ports));
    }
}
