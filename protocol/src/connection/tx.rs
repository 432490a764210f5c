//! A connection's transmit side: the one writer of its ordered frames.
//!
//! It numbers each frame, pays for each eager message, and keeps a copy where the connection can fail over. It also
//! holds the send queue, since a send may bypass that queue only while it is empty.

use std::collections::VecDeque;

use weftline_core::Result;
use weftline_core::memory::{Region, copy};
use weftline_core::transport::{LaneInfo, MAX_FRAME, Outcome, SHORT_BODY, Slot, Urgency};

use super::body::{AnyBody, Body};
use super::lane::{Route, Traffic};
use super::replay::Replay;
use crate::credit::{self, SendCredit, Shortage};
use crate::index::PortIx;
use crate::message::{Label, SendOptions, Space};
use crate::ports::Ports;
use crate::requests::RequestId;
use crate::wire::{self, Frame, MAX_HEAD, Stamp};

/// Where lanes may be several, longer messages are striped.
const STRIPED_EAGER_LIMIT: usize = 32 << 10;
/// Stands for the mark of a staged send that waits for its frame to be sent again on another lane.
const AWAITS_REPLAY: u64 = u64::MAX;
/// Stands for the mark of a frame that is both lent and retained, whose send waits in the replay.
const AWAITS_ACKNOWLEDGEMENT: u64 = u64::MAX - 1;

/// How a message travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// Eagerly, copied into the lane.
    Copy,
    /// Eagerly, from the caller's buffer.
    Lend,
    Rendezvous,
}

/// How the primary lane takes a short frame in one call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ShortCut {
    None,
    /// At any urgency, and no frame is retained.
    Ring,
    /// See [`LaneInfo::posts_short`].
    Packet,
}

/// The longest messages that the primary lane takes eagerly. None is longer than a frame.
#[derive(Clone, Copy)]
struct Limits {
    /// The longest payload of any frame that is copied.
    frame_payload: u32,
    copy: u32,
    /// From `lend_from` to `lend`, a contiguous message is lent. Without lending the range is empty.
    lend_from: u32,
    lend: u32,
    /// See [`LaneInfo::lends_at_once`].
    lends_at_once: bool,
}

/// A send whose last frame the primary lane has taken, and has not yet flushed.
struct StagedSend {
    mark: u64,
    send: RequestId,
    /// The sequence number of the frame after its own.
    end: u32,
}

pub struct Tx {
    /// A message that is shorter than this may bypass the send queue, so 0 means none. See `update_bypass`.
    bypass_below: usize,
    /// The same for [`send_short`](Self::send_short).
    short_below: u8,
    short_cut: ShortCut,
    /// The primary lane, while `limits` is there.
    route: Route,
    /// The stamp of the next ordered frame.
    stamp: Stamp,
    credit: SendCredit,
    /// What has been sent on the primary lane since it became that.
    traffic: Traffic,
    /// Present where a second lane is possible.
    replay: Option<Box<Replay>>,
    limits: Option<Limits>,
    /// Whether the connection takes new messages.
    is_open: bool,
    /// Whether other output waits for room in the lane, so that new sends must take their turn.
    is_contended: bool,
    /// Sends and one-sided operations that no lane has taken, in order. A cancelled one leaves its id behind.
    queue: VecDeque<RequestId>,
    /// Sends that finish when the primary lane has flushed their mark, in order.
    staged: VecDeque<StagedSend>,
}

impl Default for Tx {
    fn default() -> Self {
        Self {
            bypass_below: 0,
            short_below: 0,
            short_cut: ShortCut::None,
            route: Route { port: PortIx::new(0), slot: Slot(0) },
            stamp: Stamp::new(0, false),
            credit: SendCredit::default(),
            traffic: Traffic::default(),
            replay: None,
            limits: None,
            is_open: false,
            is_contended: false,
            queue: VecDeque::new(),
            staged: VecDeque::new(),
        }
    }
}

/// The connection and its primary lane.
impl Tx {
    /// Starts a connection. With `retains`, it keeps each frame until the peer has acknowledged it.
    pub(super) fn open(&mut self, retains: bool) {
        self.stamp = Stamp::new(0, retains);
        self.replay = retains.then(Box::default);
        self.is_open = true;
    }

    /// Takes no more messages. Control frames still leave.
    pub(super) fn stop_messages(&mut self) {
        self.is_open = false;
        self.update_bypass();
    }

    /// Ends the connection. With `keeps_queue`, the queued sends are for the next one.
    pub(super) fn reset(&mut self, keeps_queue: bool) {
        let queue = if keeps_queue { std::mem::take(&mut self.queue) } else { VecDeque::new() };
        *self = Self { queue, ..Self::default() };
    }

    /// Starts to send on a lane whose hello has left.
    pub(super) fn attach(&mut self, route: Route, lane: &LaneInfo, is_ring: bool) {
        let frame_payload = lane.max_reserve - MAX_HEAD;
        let copy = frame_payload.min(if self.retains() { STRIPED_EAGER_LIMIT } else { lane.eager_limit });
        let (lend_from, lend) = if lane.lend_from > lane.max_reserve {
            (usize::MAX, 0)
        } else if self.retains() {
            // A send that is lent has to wait for its acknowledgement, so what can be copied is.
            (copy + 1, lane.eager_limit.min(STRIPED_EAGER_LIMIT))
        } else {
            (lane.lend_from.min(frame_payload + 1), lane.eager_limit)
        };
        if let Some(replay) = &mut self.replay {
            replay.set_frugal(lane.is_spare);
        }
        self.route = route;
        self.short_cut = if lane.posts_short {
            ShortCut::Packet
        } else if is_ring && !self.retains() {
            ShortCut::Ring
        } else {
            ShortCut::None
        };
        let [frame_payload, copy, lend_from, lend] =
            [frame_payload, copy, lend_from, lend].map(|len| len.min(MAX_FRAME) as u32);
        self.limits = Some(Limits { frame_payload, copy, lend_from, lend, lends_at_once: lane.lends_at_once });
        self.update_bypass();
    }

    /// Stops sending on the primary lane, and returns what was sent on it. Retained frames go again on the next.
    pub(super) fn detach(&mut self) -> Traffic {
        self.limits = None;
        if let Some(replay) = &mut self.replay {
            replay.rewind();
            replay.set_marks(AWAITS_REPLAY);
        }
        for staged in &mut self.staged {
            staged.mark = AWAITS_REPLAY;
        }
        self.update_bypass();
        std::mem::take(&mut self.traffic)
    }

    /// The lane that frames leave on, if there is one.
    #[inline]
    pub fn route(&self) -> Option<Route> {
        self.limits.map(|_| self.route)
    }

    /// The longest payload of a frame that is copied into the primary lane.
    pub fn frame_payload(&self) -> usize {
        self.limits.map_or(0, |limits| limits.frame_payload as usize)
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// Chooses the protocol for a message of `len` bytes that credit covers.
    #[inline]
    pub fn protocol(&self, len: usize, can_be_lent: bool) -> Protocol {
        match self.limits {
            Some(limits) if can_be_lent && (limits.lend_from as usize..=limits.lend as usize).contains(&len) => {
                Protocol::Lend
            }
            Some(limits) if len <= limits.copy as usize => Protocol::Copy,
            _ => Protocol::Rendezvous,
        }
    }

    /// Whether a message that cannot be lent now should go by rendezvous, rather than wait for credit or for room.
    pub fn lends_only_at_once(&self) -> bool {
        self.limits.is_some_and(|limits| limits.lends_at_once)
    }

    /// Whether to lend a contiguous message of `len` bytes eagerly. At times a ring takes one past its eager limit.
    #[inline]
    pub fn lends_now(&self, ports: &mut Ports, len: usize) -> bool {
        match self.protocol(len, true) {
            Protocol::Lend => true,
            Protocol::Rendezvous if self.short_cut == ShortCut::Ring && self.has_credit_for(len) => {
                ports[self.route.port].as_ring().is_some_and(|ring| ring.takes_eagerly(self.route.slot, len))
            }
            _ => false,
        }
    }
}

/// The send queue, and bypassing it.
impl Tx {
    /// A contiguous message that is shorter than this may go straight to [`send_eager`](Self::send_eager) as a copy.
    #[inline(always)]
    pub fn bypass_below(&self) -> usize {
        self.bypass_below
    }

    /// Whether a new message would overtake none, and the lane could take it.
    pub fn is_clear(&self) -> bool {
        self.is_open && self.limits.is_some() && self.queue.is_empty() && self.accepts_frames()
    }

    fn accepts_frames(&self) -> bool {
        self.replay.as_ref().is_none_or(|replay| replay.is_open())
    }

    /// Every change to what this reads is followed by a call to it.
    fn update_bypass(&mut self) {
        self.bypass_below = match self.limits {
            Some(limits) if self.is_clear() && !self.is_contended => (limits.copy + 1).min(limits.lend_from) as usize,
            _ => 0,
        };
        self.short_below =
            if self.short_cut == ShortCut::None { 0 } else { self.bypass_below.min(SHORT_BODY + 1) as u8 };
    }

    pub fn set_contended(&mut self, is_contended: bool) {
        if std::mem::replace(&mut self.is_contended, is_contended) != is_contended {
            self.update_bypass();
        }
    }

    pub fn enqueue(&mut self, request: RequestId) {
        self.queue.push_back(request);
        self.bypass_below = 0;
        self.short_below = 0;
    }

    /// Puts a request that has left the queue back, ahead of any barrier that waits for it.
    pub fn put_back(&mut self, request: RequestId) {
        self.queue.push_front(request);
        self.bypass_below = 0;
        self.short_below = 0;
    }

    pub fn back(&self) -> Option<RequestId> {
        self.queue.back().copied()
    }

    pub fn queue_len(&self) -> usize {
        self.queue.len()
    }

    /// The request whose turn it is, unless the connection takes no messages.
    #[inline]
    pub fn front(&self) -> Option<RequestId> {
        self.queue.front().copied().filter(|_| self.is_open)
    }

    pub fn pop_front(&mut self) {
        self.queue.pop_front();
        if self.queue.is_empty() {
            self.update_bypass();
        }
    }

    /// Frees the memory of the queues, if they are empty.
    pub(super) fn trim(&mut self) {
        if self.queue.is_empty() && self.staged.is_empty() {
            (self.queue, self.staged) = Default::default();
        }
    }

    /// Drops the ids of cancelled requests.
    pub fn sweep_queue(&mut self, mut is_queued: impl FnMut(RequestId) -> bool) {
        self.queue.retain(|&request| is_queued(request));
        self.update_bypass();
    }
}

/// Credit.
impl Tx {
    #[inline]
    pub fn has_credit_for(&self, len: usize) -> bool {
        self.credit.covers(credit::cost(len))
    }

    #[inline]
    pub fn shortage(&self) -> Shortage {
        self.credit.shortage()
    }

    /// Gives the frame that requests credit for a message of `len` bytes, which the caller sends.
    pub fn request_credit(&mut self, len: usize) -> Frame {
        self.credit.note_request();
        Frame::CreditRequest { wanted: credit::cost(len) as u64 }
    }

    pub fn deposit_credit(&mut self, bytes: usize, is_answer: bool) {
        self.credit.deposit(bytes, is_answer);
    }

    pub fn surrender_credit(&mut self) -> usize {
        self.credit.surrender()
    }
}

/// Writing frames. There must be a [`route`](Self::route). A frame that fails or finds no room changes nothing.
impl Tx {
    /// Sends a whole message in one frame, if credit covers it. Every eager message leaves through here.
    ///
    /// The caller has seen that the message may bypass the queue, or is at its front and
    /// [`is_blocked`](Self::is_blocked) is false.
    #[inline(always)]
    pub fn send_eager(
        &mut self,
        ports: &mut Ports,
        label: &Label,
        header: &[u8],
        body: impl Body,
        urgency: Urgency,
    ) -> Result<Outcome> {
        self.pay_and_write(ports, label, header, body, urgency)
    }

    /// As `send_eager`, in one call of the port, where the lane has such a call and the frame is a cache line at most.
    /// Returns false if it is not so, or there is no credit or room.
    #[inline(always)]
    pub fn send_short(&mut self, ports: &mut Ports, label: &Label, body: &[u8], urgency: Urgency) -> bool {
        if body.len() >= self.short_below.into() || label.user_data.is_some() {
            return false;
        }
        if self.short_cut == ShortCut::Ring {
            return self.write_short(ports, label, body);
        }
        urgency == Urgency::Now && self.post_short(ports, label.tag, label.space, body)
    }

    #[inline(always)]
    fn write_short(&mut self, ports: &mut Ports, label: &Label, body: &[u8]) -> bool {
        let cost = credit::cost(body.len());
        let is_sent = self.credit.covers(cost)
            && ports[self.route.port].send_short(self.route.slot, wire::eager_word(label, self.stamp), label.tag, body);
        if is_sent {
            self.note_written(wire::eager_head_len(label) + body.len(), Some(cost));
        }
        is_sent
    }

    /// The frame is copied for replay only after it has left. The label's fields travel in registers, and `cold` leaves
    /// the caller's other registers to a ring's path.
    #[cold]
    #[inline(never)]
    fn post_short(&mut self, ports: &mut Ports, tag: u64, space: Space, body: &[u8]) -> bool {
        let label = Label { tag, user_data: None, space };
        let head = [wire::eager_word(&label, self.stamp), tag];
        let is_sent = self.write_short(ports, &label, body);
        if is_sent && self.replay.as_mut().is_some_and(|replay| !replay.record_short(head, body)) {
            self.replay_has_grown();
        }
        is_sent
    }

    /// Sends an RTS that holds its whole message, if credit covers it. It is called as `send_eager` is.
    pub fn send_inline_rts(
        &mut self,
        ports: &mut Ports,
        rts: &Frame,
        header: &[u8],
        body: AnyBody<'_>,
        urgency: Urgency,
    ) -> Result<Outcome> {
        self.pay_and_write(ports, &rts.encode(self.stamp), header, body, urgency)
    }

    /// Sends a frame that needs no credit, with an active message's header before its body.
    pub fn send(
        &mut self,
        ports: &mut Ports,
        frame: &Frame,
        header: &[u8],
        body: AnyBody<'_>,
        urgency: Urgency,
    ) -> Result<Outcome> {
        if self.is_blocked() {
            return Ok(Outcome::Full);
        }
        self.write(ports, &frame.encode(self.stamp), header, body, None, urgency)
    }

    /// Whether no new frame may leave: there is no lane, or the peer has too much to acknowledge.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.limits.is_none() || !self.accepts_frames()
    }

    #[inline(always)]
    fn pay_and_write(
        &mut self,
        ports: &mut Ports,
        head: &impl FrameHead,
        header: &[u8],
        body: impl Body,
        urgency: Urgency,
    ) -> Result<Outcome> {
        let cost = credit::cost(header.len() + body.len());
        if !self.credit.covers(cost) {
            return Ok(Outcome::Full);
        }
        self.write(ports, head, header, body, Some(cost), urgency)
    }

    /// Only a message has a `cost`.
    #[inline(always)]
    fn write(
        &mut self,
        ports: &mut Ports,
        head: &impl FrameHead,
        header: &[u8],
        body: impl Body,
        cost: Option<usize>,
        urgency: Urgency,
    ) -> Result<Outcome> {
        if let Some(region) = body.to_lend() {
            return Ok(self.lend(ports, head, header, region, cost));
        }
        let (port, slot) = (&mut ports[self.route.port], self.route.slot);
        let (body_start, len) = (head.len() + header.len(), head.len() + header.len() + body.len());
        let Some(room) = port.reserve(slot, len) else { return Ok(Outcome::Full) };
        let room = &mut room[..len];
        let (start, payload) = room.split_at_mut(body_start);
        write_start(start, head, self.stamp, header);
        body.write(payload)?;
        if self.replay.as_mut().is_some_and(|replay| !replay.record(room, cost.is_some())) {
            self.replay_has_grown();
        }
        let outcome = port.commit(slot, len, urgency);
        self.note_written(len, cost);
        Ok(outcome)
    }

    /// Only an eager frame is lent.
    #[inline]
    fn lend(
        &mut self,
        ports: &mut Ports,
        head: &impl FrameHead,
        header: &[u8],
        body: Region,
        cost: Option<usize>,
    ) -> Outcome {
        let mut room = [0; MAX_HEAD + SendOptions::MAX_HEADER];
        let start = &mut room[..head.len() + header.len()];
        write_start(start, head, if self.retains() { self.stamp.awaited() } else { self.stamp }, header);
        // SAFETY: see `Body::to_lend`.
        let mut outcome = unsafe { ports[self.route.port].lend(self.route.slot, start, body) };
        if outcome == Outcome::Full {
            return outcome;
        }
        if let Some(replay) = &mut self.replay {
            let mark = if let Outcome::Staged(mark) = outcome { mark } else { 0 };
            if !replay.record_lent(self.stamp.sequence(), start, body, mark) {
                self.replay_has_grown();
            }
            outcome = Outcome::Staged(AWAITS_ACKNOWLEDGEMENT);
        }
        self.note_written(start.len() + body.len, cost);
        outcome
    }

    #[inline(always)]
    fn note_written(&mut self, len: usize, cost: Option<usize>) {
        self.credit.spend(cost.unwrap_or(0));
        self.stamp = self.stamp.next();
        self.traffic.count(len);
    }

    #[cold]
    #[inline(never)]
    fn replay_has_grown(&mut self) {
        self.update_bypass();
    }
}

/// The start of a frame.
trait FrameHead {
    fn len(&self) -> usize;
    fn write(&self, room: &mut [u8], stamp: Stamp);
}

/// That of an eager frame, which is written in place.
impl FrameHead for Label {
    #[inline(always)]
    fn len(&self) -> usize {
        wire::eager_head_len(self)
    }

    #[inline(always)]
    fn write(&self, room: &mut [u8], stamp: Stamp) {
        wire::write_eager(room, self, stamp);
    }
}

impl FrameHead for wire::Head {
    fn len(&self) -> usize {
        self.bytes().len()
    }

    fn write(&self, room: &mut [u8], _: Stamp) {
        room.copy_from_slice(self.bytes());
    }
}

/// Fills `room` with a frame's head, and then with an active message's header.
#[inline(always)]
fn write_start(room: &mut [u8], head: &impl FrameHead, stamp: Stamp, header: &[u8]) {
    let (start, rest) = room.split_at_mut(head.len());
    head.write(start, stamp);
    // SAFETY: the room is the port's own or the stack's, and the slice has the header's length.
    unsafe { copy(header.as_ptr(), rest[..header.len()].as_mut_ptr(), header.len()) };
}

/// Finishing sends, and replay.
impl Tx {
    /// Has `send` wait until the primary lane has flushed `mark`.
    #[inline]
    pub fn await_flush(&mut self, mark: u64, send: RequestId) {
        match &mut self.replay {
            Some(replay) if mark == AWAITS_ACKNOWLEDGEMENT => replay.name_lender(send),
            _ => self.staged.push_back(StagedSend { mark, send, end: self.stamp.sequence() }),
        }
    }

    /// Removes the oldest send that was lent and retained, if the peer has its frame and the primary lane has `flushed`
    /// it.
    #[inline]
    pub fn next_acknowledged(&mut self, flushed: u64) -> Option<RequestId> {
        self.replay.as_mut()?.release_loan(flushed)
    }

    pub(super) fn has_loans(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| replay.has_loans())
    }

    /// Copies what the replay needs of the callers' buffers. Call it when no lane uses those any more.
    pub(super) fn reclaim(&mut self) {
        if let Some(replay) = &mut self.replay {
            replay.copy_lent_bodies();
            replay.set_marks(0);
        }
        self.update_bypass();
    }

    /// Removes the oldest staged send, if the primary lane has finished with it by flushing `flushed`.
    #[inline]
    pub fn next_flushed(&mut self, flushed: u64) -> Option<RequestId> {
        self.staged.front().filter(|staged| staged.mark <= flushed && staged.mark != AWAITS_REPLAY)?;
        self.staged.pop_front().map(|staged| staged.send)
    }

    /// Removes a staged or lent send whose frame the peer has acknowledged, whether or not the lane has flushed it.
    pub fn next_arrived(&mut self) -> Option<RequestId> {
        let replay = self.replay.as_mut()?;
        if self.staged.front().is_some_and(|staged| replay.is_acknowledged_up_to(staged.end)) {
            return self.staged.pop_front().map(|staged| staged.send);
        }
        replay.release_loan(u64::MAX)
    }

    #[inline]
    pub fn retains(&self) -> bool {
        self.replay.is_some()
    }

    /// The bytes of the frames that it keeps.
    pub fn retained(&self) -> usize {
        self.replay.as_ref().map_or(0, |replay| replay.len())
    }

    /// Whether some ordered frame has not been acknowledged, on a connection that retains them.
    pub fn has_unacknowledged(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| !replay.is_empty())
    }

    pub fn has_unacknowledged_message(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| replay.holds_message())
    }

    /// Notes that the peer has no use for the messages so far.
    pub fn write_off_messages(&mut self) {
        if let Some(replay) = &mut self.replay {
            replay.write_off_messages();
        }
    }

    /// Takes an acknowledgement of the frames before `next`. Returns their bytes, or `None` if they were not sent.
    pub fn acknowledge(&mut self, next: Stamp) -> Option<usize> {
        let bytes = self.replay.as_mut()?.acknowledge(next.sequence(), self.stamp.sequence());
        self.update_bypass();
        bytes
    }

    /// Whether frames or staged sends wait for [`resend`](Self::resend).
    pub fn must_resend(&self) -> bool {
        self.replay.as_ref().is_some_and(|replay| {
            replay.is_resending() || self.staged.front().is_some_and(|staged| staged.mark == AWAITS_REPLAY)
        })
    }

    /// Sends the unacknowledged frames again on a new primary lane, as far as it has room. A frame that is too long
    /// for the lane goes in pieces. Returns whether anything moved.
    pub fn resend(&mut self, ports: &mut Ports) -> bool {
        let (Some(replay), Some(limits)) = (self.replay.as_deref_mut(), self.limits) else { return false };
        let (port, slot, longest) =
            (&mut ports[self.route.port], self.route.slot, limits.frame_payload as usize + MAX_HEAD);
        let mut last = None;
        while let Some((frame, sent)) = replay.next_to_resend() {
            let piece = Frame::Piece { at: sent as u64, len: frame.len() as u64 }.encode(Stamp::UNORDERED);
            let head = if frame.len() > longest { piece.bytes() } else { &[] };
            let len = (head.len() + frame.len() - sent).min(longest);
            let Some(room) = port.reserve(slot, len) else { return last.is_some() };
            room[..head.len()].copy_from_slice(head);
            room[head.len()..len].copy_from_slice(&frame[sent..][..len - head.len()]);
            replay.resent(len - head.len());
            last = Some(port.commit(slot, len, if replay.is_resending() { Urgency::Later } else { Urgency::Now }));
            self.traffic.count(len);
        }
        // The staged sends of the old lane have now been acknowledged, or lie ahead of the last frame.
        let new_mark = if let Some(Outcome::Staged(mark)) = last { mark } else { 0 };
        for staged in self.staged.iter_mut().take_while(|staged| staged.mark == AWAITS_REPLAY) {
            staged.mark = new_mark;
        }
        self.update_bypass();
        true
    }
}
