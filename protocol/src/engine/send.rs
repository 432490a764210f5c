//! Posting a send, and choosing its protocol when it reaches the head of its peer's queue.

use weftline_core::memory::{Access, Region, copy};
use weftline_core::transport::{Outcome, Urgency, WHOLE_FRAME};
use weftline_core::{Error, ErrorKind, Result};

use super::credit::{self, Asking};
use super::outbound::Body;
use super::peer::Waiter;
use super::{Engine, MAX_UNFINISHED_SENDS, OpId, Owner, Phase, Ports, State};
use crate::data::Data;
use crate::message::Label;
use crate::wire::{self, Frame, MAX_HEAD};
use crate::{PeerId, SendOptions, Status};

/// The longest message that `try_send` takes, on every transport.
pub const TRY_SEND_LIMIT: usize = WHOLE_FRAME - MAX_HEAD;
/// Where lanes may be several, longer messages are striped.
const KEPT_EAGER_LIMIT: usize = 32 << 10;

/// How an operation began.
pub enum Begun<T> {
    Done(T),
    Pending(OpId),
}

impl Engine {
    /// Posts a send. `data` stays valid until it is done or its operation has finished.
    #[inline(always)]
    pub fn send(
        &mut self,
        ports: &mut Ports,
        to: PeerId,
        options: &SendOptions,
        data: Data,
        (owner, context): (Owner, u64),
        urgency: Urgency,
    ) -> Result<Begun<()>> {
        let outcome = match data.contiguous() {
            Some(region) if !options.synchronous => self.send_express(ports, to, &options.label, region, urgency),
            _ => Outcome::Full,
        };
        if outcome == Outcome::Sent {
            return Ok(Begun::Done(()));
        }
        self.send_later(ports, to, *options, data, (owner, context), outcome).map(Begun::Pending)
    }

    /// The common case: a small message, with credit, nothing ahead of it and room in its lane.
    #[inline(always)]
    fn send_express(
        &mut self,
        ports: &mut Ports,
        to: PeerId,
        label: &Label,
        data: Region,
        urgency: Urgency,
    ) -> Outcome {
        let Some(peer) = self.peers.get_mut(to.index as usize).filter(|peer| peer.id == to) else {
            return Outcome::Full;
        };
        let connection = &mut peer.connection;
        let express = connection.express;
        let clear = peer.queue.is_empty() && peer.sending < MAX_UNFINISHED_SENDS;
        if data.len >= express.below || !clear || connection.wallet.balance < credit::cost(data.len) {
            return Outcome::Full;
        }
        let (port, len) = (&mut *ports[express.port], wire::eager_head_len(label) + data.len);
        let Some(room) = port.reserve(express.slot, len) else { return Outcome::Full };
        let payload = wire::write_eager(&mut room[..len], label, connection.next_out);
        // SAFETY: the caller lends `data`, and the reserved room is the port's own memory.
        unsafe { copy(data.start, payload.as_mut_ptr(), data.len) };
        let outcome = port.commit(express.slot, len, urgency);
        connection.next_out = connection.next_out.wrapping_add(1);
        connection.wallet.balance -= credit::cost(data.len);
        connection.express_traffic.sent(len);
        outcome
    }

    /// Makes an operation of a send that the express path staged or, with `Full`, did not take.
    #[inline(never)]
    fn send_later(
        &mut self,
        ports: &mut Ports,
        to: PeerId,
        options: SendOptions,
        data: Data,
        (owner, context): (Owner, u64),
        outcome: Outcome,
    ) -> Result<OpId> {
        let index = self.admit(to)?;
        let peer = &mut self.peers[index as usize];
        let (id, op) = self.ops.create(owner, context);
        op.status = Status::new(to, &options.label, data.len());
        (op.peer, op.space, op.synchronous) = (index, options.label.space, options.synchronous);
        op.data = data;
        peer.sending += 1;
        if let Outcome::Staged(mark) = outcome {
            op.state = State::Staged;
            self.lanes[peer.connection.express.lane].waiters.push_back(Waiter { mark, op: id, bytes: 0 });
        } else {
            op.state = State::Queued;
            self.enqueue(ports, index, id);
        }
        Ok(id)
    }

    /// Checks that one more operation may be sent to `to`.
    pub(super) fn admit(&self, to: PeerId) -> Result<u32> {
        let peer = &self.peers[self.resolve(to)? as usize];
        if let Some(error) = &peer.error {
            return Err(error.clone());
        }
        if peer.sending >= MAX_UNFINISHED_SENDS {
            let message = format!(
                "cannot send to {peer}: {MAX_UNFINISHED_SENDS} sends to it are unfinished, which is the limit; \
                 let it receive some first"
            );
            return Err(Error::new(ErrorKind::Limit, message));
        }
        Ok(to.index)
    }

    pub(super) fn enqueue(&mut self, ports: &mut Ports, index: u32, id: OpId) {
        let queue = &mut self.peers[index as usize].queue;
        queue.push_back(id);
        // Behind others it waits for what they wait for, which only a poll can bring.
        let first = queue.len() == 1;
        self.use_peer(index);
        self.mark_dirty(index);
        if first {
            self.pump_peer(ports, index);
        }
        if self.peers[index as usize].phase != Phase::Open {
            self.act(ports);
        }
    }

    /// Sends a small message now, or returns false having sent nothing.
    pub fn try_send(&mut self, ports: &mut Ports, to: PeerId, options: &SendOptions, mut data: Data) -> Result<bool> {
        let (index, len) = (self.admit(to)?, data.len());
        if len > TRY_SEND_LIMIT || options.synchronous {
            let message = format!("try_send takes at most {TRY_SEND_LIMIT} bytes and is never synchronous; use send");
            return Err(Error::new(ErrorKind::Argument, message));
        }
        self.use_peer(index);
        let peer = &mut self.peers[index as usize];
        let mut sent = false;
        if let Some(lane) = peer.connection.primary.filter(|_| peer.phase == Phase::Open && peer.queue.is_empty()) {
            let (lane, wallet) = (&self.lanes[lane], &mut peer.connection.wallet);
            if wallet.balance < credit::cost(len) {
                // With no envelope to fall back on, a refusal is a reason to ask again.
                if wallet.asking != Asking::Pending {
                    self.ask(index, credit::cost(len));
                }
            } else if ports[lane.port].sends_at_once(lane.slot, MAX_HEAD + len) {
                let frame = Frame::Eager(options.label);
                sent = self.emit(ports, index, frame, Body::Data(&mut data, 0..len), Urgency::Now)? != Outcome::Full;
                self.peers[index as usize].connection.wallet.balance -= if sent { credit::cost(len) } else { 0 };
            }
        }
        if !sent {
            self.pump(ports);
        }
        Ok(sent)
    }

    fn ask(&mut self, index: u32, wanted: usize) {
        self.peers[index as usize].connection.wallet.asking = Asking::Pending;
        self.tell(index, Frame::Ask { wanted: wanted as u64 });
    }

    /// Gives the send `id` to the primary lane. Returns false if it must wait.
    pub(super) fn transmit(&mut self, ports: &mut Ports, index: u32, id: OpId, urgency: Urgency) -> bool {
        let connection = &self.peers[index as usize].connection;
        let Some(lane) = connection.primary else { return false };
        let (op, info) = (&self.ops[id.index], &self.lanes[lane].info);
        let (label, len, synchronous) = (op.label(), op.data.len(), op.synchronous);
        let lendable = connection.replay.is_none() && !synchronous && op.data.contiguous().is_some();
        let eager_limit = match (lendable && info.lend_from <= info.max_reserve, &connection.replay) {
            (true, _) => info.eager_limit,
            (false, None) => info.eager_limit.min(info.max_reserve - MAX_HEAD),
            (false, Some(_)) => KEPT_EAGER_LIMIT.min(info.max_reserve - MAX_HEAD),
        };
        let eager = len <= eager_limit && connection.wallet.balance >= credit::cost(len);
        if len <= eager_limit && !eager {
            match connection.wallet.asking {
                Asking::No => {
                    self.ask(index, credit::cost(len));
                    return false;
                }
                Asking::Pending => return false,
                Asking::Refused => {}
            }
        }
        let lend = eager && lendable && (len >= info.lend_from || MAX_HEAD + len > info.max_reserve);
        let offer = Frame::Offer { label, send: id.to_wire(), len: len as u64, inline: eager };
        if !eager && len > eager_limit {
            self.register(lane, id);
        }
        let mut data = std::mem::take(&mut self.ops[id.index].data);
        let transfer = self.ops[id.index].transfer.take();
        let (frame, body) = match data.contiguous() {
            Some(region) if lend => (Frame::Eager(label), Body::Lent(region)),
            _ if eager => (if synchronous { offer } else { Frame::Eager(label) }, Body::Data(&mut data, 0..len)),
            _ => (offer, Body::Bytes(transfer.as_ref().and_then(|t| t.registration.as_ref()).map_or(&[], |r| r.key()))),
        };
        let outcome = self.emit(ports, index, frame, body, urgency);
        (self.ops[id.index].data, self.ops[id.index].transfer) = (data, transfer);
        match outcome {
            Ok(Outcome::Full) => return false,
            Err(error) => self.fail(id.index, error),
            Ok(outcome) => {
                self.peers[index as usize].connection.wallet.balance -= if eager { credit::cost(len) } else { 0 };
                if frame == offer {
                    self.ops[id.index].state = State::Offered;
                } else {
                    self.finish_when_flushed(lane, id, outcome);
                }
            }
        }
        true
    }

    pub(super) fn finish_when_flushed(&mut self, lane: usize, id: OpId, outcome: Outcome) {
        if let Outcome::Staged(mark) = outcome {
            self.ops[id.index].state = State::Staged;
            self.lanes[lane].waiters.push_back(Waiter { mark, op: id, bytes: 0 });
        } else {
            self.finish(id.index);
        }
    }

    /// Lets the peer fetch a send's bytes, where the lane and the layout allow. Otherwise they go in chunks.
    fn register(&mut self, lane: usize, id: OpId) {
        let (lane, op) = (&self.lanes[lane], &mut self.ops[id.index]);
        let domain = self.transports.get(lane.port).and_then(|&at| self.context.0.transports[at].domain.as_ref().ok());
        if let Some(memory) = domain.and_then(|domain| domain.memory())
            && let Some(region) = op.data.contiguous()
            && lane.info.fetchable
            && op.transfer.is_none()
        {
            // SAFETY: the source is valid until the operation finishes or is withdrawn, and both drop its transfer.
            op.transfer().registration = unsafe { memory.register(region, Access::READ) }.ok();
        }
    }
}
