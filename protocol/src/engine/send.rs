//! Posting a send, and choosing its protocol when it reaches the head of its peer's queue.

use weftline_core::memory::{Access, LONG, Region, copy, overwrite};
use weftline_core::transport::{LaneInfo, Outcome, Urgency, WHOLE_FRAME};
use weftline_core::{Error, ErrorKind, Result};

use super::credit::{self, Asking};
use super::outbound::Body;
use super::peer::{Peer, Waiter};
use super::{Engine, MAX_UNFINISHED_SENDS, OpId, Owner, Phase, Ports, State};
use crate::data::Data;
use crate::unwind::without_unwinding;
use crate::wire::{self, Frame, MAX_HEAD};
use crate::{PeerId, SendOptions, Status};

/// The longest message that `try_send` takes, on every transport.
pub const TRY_SEND_LIMIT: usize = WHOLE_FRAME - MAX_HEAD;

/// Where lanes may be several, longer messages are striped.
fn kept_eager_limit(lane: &LaneInfo) -> usize {
    (32 << 10).min(lane.max_reserve - MAX_HEAD)
}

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
            Some(region) if !options.synchronous => self.send_express(ports, to, options, region, urgency),
            _ => Outcome::Full,
        };
        if outcome == Outcome::Sent {
            return Ok(Begun::Done(()));
        }
        without_unwinding(|| self.send_later(ports, to, *options, data, (owner, context), (outcome, urgency)))
    }

    /// The common case: a small message, with credit, nothing ahead of it and room in its lane.
    #[inline(always)]
    fn send_express(
        &mut self,
        ports: &mut Ports,
        to: PeerId,
        &SendOptions { ref label, header, .. }: &SendOptions<'_>,
        data: Region,
        urgency: Urgency,
    ) -> Outcome {
        let Some(peer) = self.peers.get_mut(to.index as usize).filter(|peer| peer.id == to) else {
            return Outcome::Full;
        };
        let connection = &mut peer.connection;
        let express = connection.express;
        let clear =
            peer.queue.is_empty() && peer.sending < MAX_UNFINISHED_SENDS && header.len() <= SendOptions::MAX_HEADER;
        let carried = header.len() + data.len;
        if carried >= express.below || !clear || connection.wallet.balance < credit::cost(carried) {
            return Outcome::Full;
        }
        let (port, len) = (&mut *ports[express.port], wire::eager_head_len(label) + carried);
        let Some(room) = port.reserve(express.slot, len) else { return Outcome::Full };
        let payload = wire::write_eager(&mut room[..len], label, connection.next_out);
        // SAFETY: the caller lends `data`, and the reserved room is the port's own memory.
        unsafe {
            copy(header.as_ptr(), payload.as_mut_ptr(), header.len());
            let target = payload.as_mut_ptr().add(header.len());
            // In a conversation the port has used the wait to take the lines from the peer's core. In a stream it has not.
            if data.len >= LONG && std::mem::replace(&mut connection.answered, connection.next_in) == connection.next_in
            {
                overwrite(data.start, target, data.len);
            } else {
                copy(data.start, target, data.len);
            }
        }
        let outcome = port.commit(express.slot, len, urgency);
        connection.next_out = connection.next_out.wrapping_add(1);
        connection.wallet.balance -= credit::cost(carried);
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
        (mut outcome, urgency): (Outcome, Urgency),
    ) -> Result<Begun<()>> {
        if outcome == Outcome::Full {
            outcome = self.send_lent(ports, to, &options, &data);
        }
        if outcome == Outcome::Full {
            outcome = self.send_kept(ports, to, &options, &data, urgency);
        }
        let options = match outcome {
            Outcome::Sent => return Ok(Begun::Done(())),
            Outcome::Staged(_) => SendOptions { header: &[], ..options },
            Outcome::Full => options,
        };
        let id = self.create_send(to, options, data, (owner, context))?;
        match self.peers[to.index as usize].connection.primary {
            Some(lane) if outcome != Outcome::Full => self.finish_when_flushed(lane, id, outcome),
            _ => self.enqueue(ports, to.index, id, urgency),
        }
        Ok(Begun::Pending(id))
    }

    /// The common case for an eager message that is too long to be written in place.
    #[inline(always)]
    fn send_lent(&mut self, ports: &mut Ports, to: PeerId, options: &SendOptions, data: &Data) -> Outcome {
        let is_clear = |peer: &&mut Peer| peer.id == to && peer.queue.is_empty() && peer.sending < MAX_UNFINISHED_SENDS;
        let (Some(peer), Some(body)) = (self.peers.get_mut(to.index as usize).filter(is_clear), data.contiguous())
        else {
            return Outcome::Full;
        };
        let connection = &mut peer.connection;
        let Some(lane) = connection.primary.filter(|_| connection.express.below != 0) else { return Outcome::Full };
        let (lane, simple) = (&mut self.lanes[lane], !options.synchronous && options.header.is_empty());
        let fits = (lane.info.lend_from..=lane.info.eager_limit).contains(&body.len);
        if !simple || !fits || connection.wallet.balance < credit::cost(body.len) {
            return Outcome::Full;
        }
        let mut head = [0; MAX_HEAD];
        let head = &mut head[..wire::eager_head_len(&options.label)];
        wire::write_eager(head, &options.label, connection.next_out);
        // SAFETY: the caller lends `data` until the send has finished, which a staged one does when it is flushed.
        let outcome = lane.note(head.len() + body.len, unsafe { ports[lane.port].lend(lane.slot, head, body) });
        if outcome != Outcome::Full {
            connection.next_out = connection.next_out.wrapping_add(1);
            connection.wallet.balance -= credit::cost(body.len);
        }
        outcome
    }

    /// The common case on a connection that keeps its frames.
    fn send_kept(
        &mut self,
        ports: &mut Ports,
        to: PeerId,
        options: &SendOptions,
        data: &Data,
        urgency: Urgency,
    ) -> Outcome {
        let len = options.header.len() + data.len();
        let is_clear = |peer: &&Peer| {
            let connection = &peer.connection;
            connection.replay.is_some()
                && (peer.id, peer.phase) == (to, Phase::Open)
                && peer.queue.is_empty()
                && peer.sending < MAX_UNFINISHED_SENDS
                && connection.wallet.balance >= credit::cost(len)
                && connection.primary.is_some_and(|lane| len <= kept_eager_limit(&self.lanes[lane].info))
        };
        let simple = !options.synchronous && options.header.len() <= SendOptions::MAX_HEADER;
        let peer = self.peers.get(to.index as usize).filter(is_clear);
        let Some(region) = peer.and(data.contiguous()).filter(|_| simple) else { return Outcome::Full };
        // SAFETY: the caller lends `data`.
        let (frame, body) = ((Frame::Eager(options.label), options.header), Body::Bytes(unsafe { region.bytes() }));
        let outcome = self.emit(ports, to.index, frame, body, urgency).unwrap_or(Outcome::Full);
        if outcome != Outcome::Full {
            self.peers[to.index as usize].connection.wallet.balance -= credit::cost(len);
        }
        outcome
    }

    /// Makes the operation of a send, which the caller then queues.
    pub(super) fn create_send(
        &mut self,
        to: PeerId,
        options: SendOptions<'_>,
        data: Data,
        poster: (Owner, u64),
    ) -> Result<OpId> {
        check_header(&options)?;
        let index = self.admit(to)?;
        let (id, op) = self.ops.create(poster.0, poster.1);
        op.status = Status::new(to, &options.label, data.len());
        (op.state, op.peer, op.space, op.synchronous, op.data) =
            (State::Queued, index, options.label.space, options.synchronous, data);
        if !options.header.is_empty() {
            op.transfer().header = options.header.into();
        }
        self.peers[index as usize].sending += 1;
        Ok(id)
    }

    /// Checks that one more operation may be sent to `to`.
    #[inline(always)]
    pub(super) fn admit(&self, to: PeerId) -> Result<u32> {
        let peer = &self.peers[self.resolve(to)? as usize];
        if peer.error.is_none() && peer.sending < MAX_UNFINISHED_SENDS { Ok(to.index) } else { Err(refusal(peer)) }
    }

    pub(super) fn enqueue(&mut self, ports: &mut Ports, index: u32, id: OpId, urgency: Urgency) {
        without_unwinding(|| self.push_and_pump(ports, index, id, urgency));
    }

    fn push_and_pump(&mut self, ports: &mut Ports, index: u32, id: OpId, urgency: Urgency) {
        let queue = &mut self.peers[index as usize].queue;
        queue.push_back(id);
        // Behind others it waits for what they wait for, which only a poll can bring.
        let first = queue.len() == 1;
        self.use_peer(index);
        self.mark_dirty(index);
        if first {
            self.pump_peer(ports, index, urgency);
        }
        if self.peers[index as usize].phase != Phase::Open {
            self.act(ports);
        }
    }

    /// Sends a small message now, or returns false having sent nothing.
    #[inline(always)]
    pub fn try_send(&mut self, ports: &mut Ports, to: PeerId, options: &SendOptions, data: Data) -> Result<bool> {
        let len = options.header.len() + data.len();
        if let Some(region) = data.contiguous().filter(|_| len <= TRY_SEND_LIMIT && !options.synchronous)
            && let Some(express) = self.peers.get(to.index as usize).map(|peer| peer.connection.express)
            && express.below != 0
            && ports[express.port].sends_at_once(express.slot, MAX_HEAD + len)
            && self.send_express(ports, to, options, region, Urgency::Now) != Outcome::Full
        {
            return Ok(true);
        }
        self.try_send_slowly(ports, to, *options, data)
    }

    /// Whether the peer has refused more credit, so that nothing but its receiving lets `try_send` succeed.
    #[inline]
    pub fn is_refused_credit(&self, to: PeerId) -> bool {
        let peer = self.peers.get(to.index as usize).filter(|peer| peer.id == to);
        peer.is_some_and(|peer| peer.connection.wallet.asking == Asking::Refused)
    }

    #[inline(never)]
    fn try_send_slowly(&mut self, ports: &mut Ports, to: PeerId, options: SendOptions, mut data: Data) -> Result<bool> {
        let len = options.header.len() + data.len();
        check_header(&options)?;
        if len > TRY_SEND_LIMIT || options.synchronous {
            let message = format!("try_send takes at most {TRY_SEND_LIMIT} bytes and is never synchronous; use send");
            return Err(Error::new(ErrorKind::Argument, message));
        }
        let index = self.admit(to)?;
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
                let (frame, whole) = ((Frame::Eager(options.label), options.header), 0..data.len());
                sent = self.emit(ports, index, frame, Body::Data(&mut data, whole), Urgency::Now)? != Outcome::Full;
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
        self.peers[index as usize].counts.credit_asks += 1;
        self.tell(index, Frame::Ask { wanted: wanted as u64 });
    }

    /// Gives the send `id` to the primary lane. Returns false if it must wait.
    pub(super) fn transmit(&mut self, ports: &mut Ports, index: u32, id: OpId, urgency: Urgency) -> bool {
        let connection = &self.peers[index as usize].connection;
        let Some(lane) = connection.primary else { return false };
        let (op, info) = (&self.ops[id.index], &self.lanes[lane].info);
        if let Some(errand) = op.transfer.as_ref().and_then(|transfer| transfer.errand) {
            return self.transmit_errand(ports, id, errand, info.max_reserve, urgency);
        }
        let (label, payload, synchronous) = (op.label(), op.data.len(), op.synchronous);
        let len = label.header_len() + payload;
        let lendable = connection.replay.is_none() && !synchronous && op.data.contiguous().is_some();
        let eager_limit = match (lendable && info.lend_from <= info.max_reserve, &connection.replay) {
            (true, _) => info.eager_limit,
            (false, None) => info.eager_limit.min(info.max_reserve - MAX_HEAD),
            (false, Some(_)) => kept_eager_limit(info),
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
        let offer = Frame::Offer { label, send: id.to_wire(), len: payload as u64, inline: eager };
        if !eager && len > eager_limit {
            self.register(lane, id);
        }
        let mut data = std::mem::take(&mut self.ops[id.index].data);
        let transfer = self.ops[id.index].transfer.take();
        let (frame, body) = match data.contiguous() {
            Some(region) if lend => (Frame::Eager(label), Body::Lent(region)),
            _ if eager => (if synchronous { offer } else { Frame::Eager(label) }, Body::Data(&mut data, 0..payload)),
            _ => (
                offer,
                match transfer.as_ref().and_then(|transfer| transfer.registration.as_ref()) {
                    Some((transport, registration)) => Body::Key(*transport, registration.key()),
                    None => Body::Bytes(&[]),
                },
            ),
        };
        let header = transfer.as_ref().map_or(&[][..], |transfer| &transfer.header);
        let outcome = self.emit(ports, index, (frame, header), body, urgency);
        (self.ops[id.index].data, self.ops[id.index].transfer) = (data, transfer);
        match outcome {
            Ok(Outcome::Full) => return false,
            Err(error) => self.fail(id.index, error),
            Ok(outcome) => {
                self.peers[index as usize].connection.wallet.balance -= if eager { credit::cost(len) } else { 0 };
                if frame == offer {
                    self.ops[id.index].state = State::Offered;
                    self.peers[index as usize].counts.rendezvous_sends += u64::from(!eager);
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
        if let Some(transport) = self.transports.get(lane.port).map(|&at| &self.context.0.transports[at])
            && let Some(memory) = transport.domain.as_ref().ok().and_then(|domain| domain.memory())
            && let Some(region) = op.data.contiguous()
            && lane.info.fetchable
            && region.len >= lane.info.fetch_from
            && op.transfer().registration.is_none()
        {
            // SAFETY: the source is valid until the operation finishes or is withdrawn, and both drop its transfer.
            let registration = unsafe { memory.register(region, Access::READ) };
            op.transfer().registration = registration.ok().map(|registration| (transport.wire_id, registration));
        }
    }
}

#[cold]
fn refusal(peer: &Peer) -> Error {
    peer.error.clone().unwrap_or_else(|| {
        let why = format!(
            "{MAX_UNFINISHED_SENDS} operations on it are unfinished, which is the limit; let it take some first"
        );
        Error::new(ErrorKind::Limit, format!("cannot send to {peer}: {why}"))
    })
}

fn check_header(options: &SendOptions<'_>) -> Result<()> {
    let (len, limit) = (options.header.len(), SendOptions::MAX_HEADER);
    if len > limit {
        return Err(Error::new(
            ErrorKind::Argument,
            format!("an active message's header has {len} bytes, and the limit is {limit}"),
        ));
    }
    Ok(())
}
