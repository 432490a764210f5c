//! A connection's receive side: the one judge of whether an ordered frame is next and is paid for.

use super::lane::{Route, Traffic};
use super::piece_keys::PieceKeys;
use crate::credit::{self, Budget, ReceiveCredit};
use crate::index::PeerIx;
use crate::message::Label;
use crate::requests::{MAX_UNFINISHED_SENDS, RequestId};
use crate::wire::{self, Fault, Stamp};

/// Retained frames are acknowledged at once from this weight on, and otherwise at the next maintenance.
const ACKNOWLEDGE_AT: usize = 256 << 10;
/// A frame's weight towards an acknowledgement, beyond its bytes.
const FRAME_WEIGHT: usize = 256;

pub const OVERDRAWN: &str = "a message beyond its credit";
pub const SHORT_OF_HEADER: &str = "an active message shorter than its header";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Next,
    /// The frame came before, on a lane that the peer has since left.
    Repeated,
}

pub struct Rx {
    /// The stamp that the fast path takes. It is marked as retained only while maintenance watches this peer, so the
    /// first retained frame after a pause takes the general path, which starts the watch.
    expected: Stamp,
    credit: ReceiveCredit,
    /// The primary lane, if its next frame can be had without a poll, and what was taken from it that way.
    ring: Option<Route>,
    ring_traffic: Traffic,
    /// Whether the peer keeps what it sends until we acknowledge it.
    peer_retains: bool,
    /// The sequence number of our last acknowledgement.
    acknowledged: u32,
    /// The weight of the frames that took the general path since then.
    weight: usize,
    acknowledgement_is_due: bool,
    /// The RTS frames of this connection that no receive has taken.
    unmatched_rts: u32,
    /// `expected` when a long message was last sent to the peer.
    at_last_long_send: Stamp,
    /// The receive that the next frame has matched, while that has not arrived whole.
    placed: Option<RequestId>,
    piece_keys: PieceKeys,
}

impl Rx {
    pub(super) fn new(peer: PeerIx) -> Self {
        Self::with_credit(ReceiveCredit::new(peer))
    }

    fn with_credit(credit: ReceiveCredit) -> Self {
        Self {
            expected: Stamp::new(0, false),
            credit,
            ring: None,
            ring_traffic: Traffic::default(),
            peer_retains: false,
            acknowledged: 0,
            weight: 0,
            acknowledgement_is_due: false,
            unmatched_rts: 0,
            at_last_long_send: Stamp::new(0, false),
            placed: None,
            piece_keys: PieceKeys::default(),
        }
    }

    /// Ends the connection. The account of its unreceived messages stays.
    pub(super) fn reset(&mut self, peer: PeerIx, budget: &mut Budget) {
        self.credit.close(budget);
        *self = Self::with_credit(std::mem::replace(&mut self.credit, ReceiveCredit::new(peer)));
    }

    #[inline(always)]
    pub fn credit(&mut self) -> &mut ReceiveCredit {
        &mut self.credit
    }

    /// The cost of the peer's messages that have not been received.
    pub fn held(&self) -> usize {
        self.credit.held()
    }

    pub fn holds_messages(&self) -> bool {
        self.held() > 0
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.expected = self.expected.next();
    }

    /// The fast path: takes `bytes` if they are the next frame, a whole eager message that its sender had credit for,
    /// and one that is `wanted`. Otherwise nothing changes. The caller frees the message's credit once it is received.
    #[inline(always)]
    pub fn take_eager<'a>(
        &mut self,
        bytes: &'a [u8],
        wanted: impl FnOnce(&Label, usize) -> bool,
    ) -> Option<(Label, &'a [u8])> {
        let (label, payload) = wire::read_eager(bytes, self.expected)?;
        if !wanted(&label, payload.len()) || !self.credit.charge(credit::cost(payload.len())) {
            return None;
        }
        self.advance();
        Some((label, payload))
    }

    /// As `take_eager` for a run of frames from the ring, each a message that `read` understands and that `receive`
    /// receives at once. Returns how many those were, and whether the credit that they have freed is due to go back.
    #[inline(always)]
    pub fn take_run<'a, L>(
        &mut self,
        frames: &[&'a [u8]],
        read: impl Fn(&'a [u8], Stamp) -> Option<(L, &'a [u8])>,
        mut receive: impl FnMut(L, &[u8]) -> bool,
    ) -> (usize, bool) {
        let (mut expected, mut count, mut cost) = (self.expected, 0, 0);
        let unspent = self.credit.unspent();
        for frame in frames {
            let Some((label, payload)) = read(frame, expected) else { break };
            if cost + credit::cost(payload.len()) > unspent || !receive(label, payload) {
                break;
            }
            (expected, count, cost) = (expected.next(), count + 1, cost + credit::cost(payload.len()));
        }
        self.expected = expected;
        frames[..count].iter().for_each(|frame| self.ring_traffic.count(frame.len()));
        (count, self.credit.charge(cost) && self.credit.free(cost))
    }

    /// The general path: takes the stamp of any ordered frame, whose payload has `len` bytes. After a retained
    /// frame, the caller has maintenance watch the peer.
    pub fn take_stamp(&mut self, stamp: Stamp, len: usize) -> Result<Order, Fault> {
        if stamp.is_retained() {
            self.peer_retains = true;
            self.weight += FRAME_WEIGHT + len;
            self.acknowledgement_is_due |= self.weight >= ACKNOWLEDGE_AT || stamp.is_awaited();
        }
        match stamp.sequence().wrapping_sub(self.expected.sequence()).cast_signed() {
            0 => {
                self.expected = Stamp::new(stamp.sequence(), stamp.is_retained() || self.expected.is_retained()).next()
            }
            ..0 if stamp.is_retained() => return Ok(Order::Repeated),
            _ => return Err(format!("frame {} where {} was due", stamp.sequence(), self.expected.sequence()).into()),
        }
        Ok(Order::Next)
    }

    /// Charges a message that took the general path, and whose frame carries `len` bytes.
    pub fn charge(&mut self, label: &Label, len: usize) -> Result<(), Fault> {
        if len < label.header_len() {
            return Err(SHORT_OF_HEADER.into());
        }
        if self.credit.charge(credit::cost(len)) { Ok(()) } else { Err(OVERDRAWN.into()) }
    }

    /// Whether an eager message that is still arriving is next, is paid for, and has matched no receive on another lane.
    pub fn may_place(&self, stamp: Stamp, len: usize) -> bool {
        stamp.sequence() == self.expected.sequence() && self.placed.is_none() && self.credit.covers(credit::cost(len))
    }

    /// Notes that the next frame has matched `receive`. Its stamp is taken when it is whole, which may be on another
    /// lane. The fast path, which would match it again, refuses it meanwhile.
    pub fn place(&mut self, receive: RequestId) {
        self.placed = Some(receive);
        self.expected = Stamp::new(self.expected.sequence(), false);
    }

    /// The receive that the start of the eager frame has matched whose stamp was just taken, if it did.
    #[inline]
    pub fn take_placed(&mut self) -> Option<RequestId> {
        self.placed.take()
    }

    #[inline]
    pub fn piece_keys(&mut self) -> &mut PieceKeys {
        &mut self.piece_keys
    }

    pub fn rts_arrived(&mut self) -> Result<(), Fault> {
        if self.unmatched_rts as usize == MAX_UNFINISHED_SENDS {
            return Err(format!("more than {MAX_UNFINISHED_SENDS} unmatched envelopes").into());
        }
        self.unmatched_rts += 1;
        Ok(())
    }

    pub fn rts_taken(&mut self) {
        self.unmatched_rts -= 1;
    }

    /// Whether nothing has arrived since the last call, which is made for each long message that is sent to the peer.
    #[inline(always)]
    pub fn is_one_way(&mut self) -> bool {
        std::mem::replace(&mut self.at_last_long_send, self.expected) == self.expected
    }
}

/// The primary lane's ring.
impl Rx {
    /// Changes the lane, and returns what was taken from the old one.
    pub(super) fn set_ring(&mut self, ring: Option<Route>) -> Traffic {
        self.ring = ring;
        std::mem::take(&mut self.ring_traffic)
    }

    #[inline(always)]
    pub fn ring(&self) -> Option<Route> {
        self.ring
    }

    #[inline(always)]
    pub fn count_from_ring(&mut self, frame_len: usize) {
        self.ring_traffic.count(frame_len);
    }

    pub fn ring_traffic(&self) -> Traffic {
        self.ring_traffic
    }
}

/// Acknowledgements.
impl Rx {
    pub fn note_retained_chunk(&mut self) {
        self.peer_retains = true;
    }

    pub fn peer_retains(&self) -> bool {
        self.peer_retains
    }

    #[inline]
    pub fn acknowledgement_is_due(&self) -> bool {
        self.acknowledgement_is_due
    }

    /// Makes an acknowledgement due if any retained frame has come since the last. Returns whether one is due.
    pub fn acknowledge_soon(&mut self) -> bool {
        let is_owed = self.weight > 0 || self.acknowledged != self.expected.sequence();
        self.acknowledgement_is_due |= self.peer_retains && is_owed;
        self.acknowledgement_is_due
    }

    /// Makes an acknowledgement due, since the last may have been lost with its lane.
    pub(super) fn acknowledge_again(&mut self) {
        self.acknowledgement_is_due = self.peer_retains;
    }

    /// For maintenance: as `acknowledge_soon`. Unless it returns true, the peer need not be watched any more.
    pub fn tick(&mut self) -> bool {
        let is_due = self.acknowledge_soon();
        if !is_due {
            self.expected = Stamp::new(self.expected.sequence(), false);
        }
        is_due
    }

    /// The stamp of an acknowledgement of all that has come.
    pub fn acknowledgement(&self) -> Stamp {
        Stamp::new(self.expected.sequence(), false)
    }

    pub fn note_acknowledged(&mut self) {
        self.acknowledged = self.expected.sequence();
        self.weight = 0;
        self.acknowledgement_is_due = false;
    }
}
