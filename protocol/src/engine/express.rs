//! Short cuts for a whole eager message that needs nothing else. Each does all that the general path would, or nothing.

use weftline_core::memory::copy;

use super::pool::Incoming;
use super::receive::{Arrival, Envelope, Kind};
use super::{Engine, Ports, credit};
use crate::data::Data;
use crate::message::{Label, Space, sender_of};
use crate::{Pattern, Status, Tag, wire};

impl Engine {
    #[inline(always)]
    pub fn receive_if_next(
        &mut self,
        ports: &mut Ports,
        pattern: &Pattern,
        data: &Data,
        linger: bool,
    ) -> Option<Status> {
        (self.unexpected.is_empty() && self.is_open(pattern.source?))
            .then(|| self.pull(ports, pattern, data, linger))?
    }

    /// With both queues empty, the next frame of the named source is the only candidate. If it is a whole eager
    /// message that fits, this takes it straight from its lane, with no operation and no poll.
    #[inline(always)]
    pub(super) fn pull(&mut self, ports: &mut Ports, pattern: &Pattern, data: &Data, blocking: bool) -> Option<Status> {
        let (source, target) = pattern.source.zip(data.contiguous()).filter(|_| self.posted.is_empty())?;
        let linger = blocking && !self.has_chores();
        let connection = &mut self.peers[source.index as usize].connection;
        let express = Some(connection.express).filter(|express| express.below != 0)?;
        let port = &mut *ports[express.port];
        let frame = port.peek(express.slot, linger)?;
        let (label, payload) = wire::read_eager(frame, connection.next_in)?;
        let (len, whole) = (payload.len(), frame.len());
        if !pattern.takes(&label) || len > target.len || !connection.ledger.pass_through(credit::cost(len)) {
            return None;
        }
        // SAFETY: the caller lends the target, which holds the payload.
        unsafe { copy(payload.as_ptr(), target.start, len) };
        port.skip(express.slot, whole);
        connection.next_in = connection.next_in.wrapping_add(1);
        connection.express_traffic.received(whole);
        Some(Status::new(source, &label, len))
    }

    /// Watches the lane of the peer that spoke last for a moment, which notices its next message sooner than
    /// polling every port would. Returns whether one was taken.
    #[inline(never)]
    pub fn linger(&mut self, ports: &mut Ports) -> bool {
        let index = self.last_heard;
        let express = self.peers.get(index as usize).map(|peer| peer.connection.express);
        let Some(express) = express.filter(|express| express.below != 0 && !self.has_chores()) else { return false };
        let port = &mut *ports[express.port];
        let taken =
            port.peek(express.slot, true).and_then(|frame| self.receive_express(index, frame).map(|_| frame.len()));
        let Some(len) = taken else { return false };
        port.skip(express.slot, len);
        self.peers[index as usize].connection.express_traffic.received(len);
        if self.has_chores() {
            self.pump(ports);
        }
        true
    }

    /// The common case: the next frame is a whole eager message for the oldest receive, which is contiguous
    /// and long enough. Returns whether to read on, or `None` having changed nothing.
    #[inline(always)]
    pub(super) fn receive_express(&mut self, index: u32, bytes: &[u8]) -> Option<bool> {
        let peer = self.peers.get_mut(index as usize)?;
        let connection = &mut peer.connection;
        let (label, payload) = wire::read_eager(bytes, connection.next_in)?;
        if label.space == Space::Active {
            return self.receive_active_express(index, label.tag, label.user_data, payload);
        }
        let Some(receive) = self.posted.first_if_it_takes(label.key(index)) else {
            return self.receive_out_of_turn(index, bytes);
        };
        let op = &mut self.ops[receive];
        let target = op.data.contiguous().filter(|target| target.len >= payload.len())?;
        if !connection.ledger.pass_through(credit::cost(payload.len())) {
            return None;
        }
        connection.next_in = connection.next_in.wrapping_add(1);
        op.status = Status::new(peer.id, &label, payload.len());
        // SAFETY: a posted receive's target is borrowed exclusively and holds the payload, which then is what
        // its buffer has received.
        unsafe {
            op.buffer.iter_mut().for_each(|buffer| buffer.set_received(payload.len()));
            self.posted.drop_first();
            self.ops.finish(receive);
            copy(payload.as_ptr(), target.start, payload.len());
        }
        Some(!self.posted.is_empty())
    }

    /// The same for a message that is for a later receive, or for none yet.
    #[inline(never)]
    fn receive_out_of_turn(&mut self, index: u32, bytes: &[u8]) -> Option<bool> {
        let connection = &mut self.peers[index as usize].connection;
        let (label, payload) = wire::read_eager(bytes, connection.next_in)?;
        connection.ledger.covers(credit::cost(payload.len())).then_some(())?;
        connection.next_in = connection.next_in.wrapping_add(1);
        Some(self.on_eager(index, &label, Incoming::Lent(payload)).unwrap_or(false))
    }

    /// Takes a message that is here already, if it is eager and fits a contiguous target.
    #[inline(always)]
    pub(super) fn receive_kept(&mut self, pattern: &Pattern, data: &Data) -> Option<Status> {
        let target = data.contiguous().filter(|_| pattern.source.is_none_or(|id| self.is_open(id)))?;
        let place = self.unexpected.find(&pattern.filter())?;
        let (key, Arrival { envelope, payload }) = self.unexpected.at(&place);
        let (peer, bytes) = (&self.peers[sender_of(key) as usize], payload.bytes());
        let simple = envelope.kind == Kind::Eager && envelope.connection == peer.connections;
        (simple && bytes.len() <= target.len).then_some(())?;
        let status = Status { peer: peer.id, tag: Tag(key.tag), len: bytes.len(), user_data: envelope.user_data() };
        // SAFETY: the caller lends the target, which holds the payload.
        unsafe { copy(bytes.as_ptr(), target.start, bytes.len()) };
        self.pool.release(self.unexpected.remove(place).payload);
        self.free_credit(status.peer.index, status.len);
        Some(status)
    }

    #[inline(always)]
    fn receive_active_express(&mut self, index: u32, tag: u64, user_data: Option<u64>, payload: &[u8]) -> Option<bool> {
        let (peer, label) = (&mut self.peers[index as usize], Label { tag, user_data, space: Space::Active });
        (label.header_len() <= payload.len() && peer.connection.ledger.charge(credit::cost(payload.len())))
            .then_some(())?;
        peer.connection.next_in = peer.connection.next_in.wrapping_add(1);
        let envelope = Envelope::new(peer, Kind::Eager, 0, user_data, 0);
        Some(self.on_active(index, &label, envelope, payload).is_ok())
    }
}
