//! The engine as one port sees it during one poll.

use weftline_core::memory::Region;
use weftline_core::transport::stream::StreamSink;
use weftline_core::transport::{Accessed, LaneId, LaneInfo, Sink, Slot};
use weftline_core::{Error, WorkerId};

use super::am::Handlers;
use super::parts::Parts;
use super::{connect, drive, failover, finish, hello, inbound, rma, rndv_receive, upgrade};
use crate::connection::{Event, Loss, Route, Stage};
use crate::index::{LaneIx, PeerIx, PortIx};
use crate::ports::Ports;
use crate::requests::{RequestId, State};

/// All that a port's events can reach.
pub struct Protocols {
    pub parts: Parts,
    pub handlers: Handlers,
    /// The peer whose frame a poll delivered last.
    last_heard: PeerIx,
}

impl Protocols {
    pub fn new(parts: Parts) -> Self {
        Self { parts, handlers: Handlers::default(), last_heard: PeerIx::new(0) }
    }

    #[inline(always)]
    pub fn last_heard(&self) -> PeerIx {
        self.last_heard
    }

    /// Calls `poll` with each port and its sink. Returns whether any says that something moved.
    #[inline(always)]
    pub fn poll_each(
        &mut self,
        ports: &mut Ports,
        mut poll: impl FnMut(&mut dyn weftline_core::transport::Port, &mut dyn Sink) -> bool,
    ) -> bool {
        let (mut sink, mut moved) = (PortSink { protocols: self, port: PortIx::new(0) }, false);
        for (index, port) in ports.iter_mut() {
            sink.port = index;
            moved |= poll(port, &mut sink);
        }
        moved
    }

    /// Watches the ring of the peer that spoke last for a moment, which notices its next message sooner than polling
    /// every port would. Returns whether one was taken.
    #[inline(always)]
    pub fn watch_last_sender(&mut self, ports: &mut Ports) -> bool {
        match self.parts.peers.at(self.last_heard).and_then(|peer| peer.connection.rx.ring()) {
            Some(ring) if !self.parts.agenda.has_work() => self.watch(ports, ring),
            _ => false,
        }
    }

    #[inline(never)]
    fn watch(&mut self, ports: &mut Ports, Route { port, slot }: Route) -> bool {
        let (parts, peer) = (&mut self.parts, self.last_heard);
        let Some(port) = ports[port].as_ring() else { return false };
        let Some(frame) = port.peek(slot, true) else { return false };
        let len = frame.len();
        if inbound::eager(parts, &mut self.handlers, peer, frame).is_none() {
            port.skip_many(slot, 0);
            return false;
        }
        port.skip(slot, len);
        parts.peers[peer].connection.rx.count_from_ring(len);
        drive::catch_up(parts, ports);
        true
    }
}

struct PortSink<'a> {
    protocols: &'a mut Protocols,
    port: PortIx,
}

impl PortSink<'_> {
    fn parts(&mut self) -> &mut Parts {
        &mut self.protocols.parts
    }
}

#[inline(always)]
fn index(LaneId(lane): LaneId) -> LaneIx {
    LaneIx::new(lane)
}

impl Sink for PortSink<'_> {
    fn opened(&mut self, slot: Slot, info: LaneInfo) -> LaneId {
        let route = Route { port: self.port, slot };
        LaneId(hello::lane_opened(self.parts(), route, info).get())
    }

    fn unreachable(&mut self, worker: WorkerId) {
        let (port, parts) = (self.port, self.parts());
        if let Some(peer) = parts.peers.find(worker) {
            let has_pending_lanes = !parts.peers[peer].connection.lanes.pending().is_empty();
            connect::handle(parts, peer, Event::PortGaveUp { port, has_pending_lanes });
            upgrade::on_unreachable(parts, peer, port);
        }
    }

    fn frame(&mut self, lane: LaneId, bytes: &[u8], rest: usize) -> bool {
        let Protocols { parts, handlers, last_heard } = &mut *self.protocols;
        let record = &mut parts.lanes[index(lane)];
        record.count_received(bytes.len());
        if let Stage::Active(peer) = record.stage() {
            *last_heard = peer;
            if rest | record.reassembly().left() == 0
                && let Some(read_on) = inbound::eager(parts, handlers, peer, bytes)
            {
                return read_on;
            }
        }
        inbound::frame(parts, handlers, index(lane), bytes, rest)
    }

    fn more(&mut self, lane: LaneId, bytes: &[u8]) -> bool {
        let Protocols { parts, handlers, .. } = &mut *self.protocols;
        // SAFETY: the bytes are given.
        unsafe { inbound::more(parts, handlers, index(lane), bytes.len(), Some(bytes)) }
    }

    fn flushed(&mut self, lane: LaneId, mark: u64) {
        let (port, parts, lane) = (self.port, self.parts(), index(lane));
        // Lent buffers go back to their owners here, so no port may speak for another's lane.
        assert_eq!(parts.lanes[lane].route().port, port, "a transport has flushed a lane of another");
        parts.lanes[lane].note_flushed(mark);
        if let Stage::Active(peer) = parts.lanes[lane].stage()
            && parts.peers[peer].connection.lanes.primary() == Some(lane)
        {
            finish::flushed(parts, peer, mark);
        }
    }

    unsafe fn accessed(&mut self, token: u64, outcome: Accessed) {
        let (parts, request) = (self.parts(), RequestId::from_wire(token));
        match parts.requests.get(request).filter(|record| record.state() == State::WithTransport) {
            Some(record) if record.rma().is_some() => rma::device_ended(parts, request, outcome),
            // SAFETY: the state was just seen, and the caller vouches for a get that is done.
            Some(_) => unsafe { rndv_receive::get_ended(parts, request, matches!(outcome, Accessed::Done(_))) },
            None => {}
        }
    }

    fn carried(&mut self, lane: LaneId, written: usize, read: usize) {
        self.parts().lanes[index(lane)].count_bytes(written, read);
    }

    fn lost(&mut self, lane: LaneId, cause: Error) {
        failover::lane_lost(self.parts(), index(lane), Loss::of(cause.kind()), &cause.to_string());
    }

    fn retiring(&mut self, lane: LaneId) -> bool {
        failover::start_retiring(self.parts(), index(lane))
    }

    fn retired(&mut self, lane: LaneId) {
        failover::lane_retired(self.parts(), index(lane));
    }

    fn is_awaited(&mut self, lane: LaneId) -> bool {
        let parts = self.parts();
        let Stage::Active(peer) = parts.lanes[index(lane)].stage() else { return true };
        !parts.peers[peer].connection.lifecycle.is_open()
            || !parts.requests.of(peer).all().is_empty()
            || parts.matcher.posted_for(peer).next().is_some()
    }

    fn as_stream(&mut self) -> &mut dyn StreamSink {
        self
    }
}

impl StreamSink for PortSink<'_> {
    fn landing(&mut self, lane: LaneId) -> Option<Region> {
        inbound::room_for_more(self.parts(), index(lane))
    }

    unsafe fn landed(&mut self, lane: LaneId, len: usize) -> bool {
        let Protocols { parts, handlers, .. } = &mut *self.protocols;
        // SAFETY: the caller's promise is the same.
        unsafe { inbound::more(parts, handlers, index(lane), len, None) }
    }

    fn stalled(&mut self, lane: LaneId, evidence: Option<String>) {
        let (parts, lane) = (self.parts(), index(lane));
        parts.lanes[lane].set_stall(evidence);
        if let Stage::Active(peer) = parts.lanes[lane].stage() {
            failover::drop_stalled_lanes(parts, peer);
        }
    }
}
