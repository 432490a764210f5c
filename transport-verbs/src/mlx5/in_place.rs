//! The short cut of a poll: a packet that holds one frame, or part of one, goes to the protocol straight from its CQE.

use std::ops::ControlFlow;

use weftline_core::transport::Sink;

use super::completions::{Head, Received};
use crate::lanes::Lanes;
use crate::outbox::{RECORD_HEAD, Record, first_record};
use crate::progress::{BATCH, hand_up};
use crate::rail::{Owner, Rail};

/// Delivers such packets for as long as they are next, and sets `moved` if there is one. It continues if the rail
/// needs the full poll.
#[inline(always)]
pub fn deliver_in_place(rail: &mut Rail, lanes: &mut Lanes, sink: &mut dyn Sink, moved: &mut bool) -> ControlFlow<()> {
    if !rail.pending.is_empty() {
        return ControlFlow::Continue(());
    }
    for _ in 0..BATCH {
        let wants_more = match rail.direct.as_ref().map_or(Head::Other, |direct| direct.completions.peek(0)) {
            Head::Empty => break,
            Head::Received(packet) => deliver(rail, lanes, sink, packet),
            Head::Sent { .. } | Head::Other => None,
        };
        let Some(wants_more) = wants_more else { return ControlFlow::Continue(()) };
        *moved = true;
        rail.inbox.refill_if_due();
        if !wants_more {
            break;
        }
    }
    ControlFlow::Break(())
}

/// Gives whether the sink wants more, or else leaves a packet of any other kind as it is.
#[inline(always)]
fn deliver(rail: &mut Rail, lanes: &mut Lanes, sink: &mut dyn Sink, packet: Received) -> Option<bool> {
    let &Owner::Messages { slot } = rail.owners.get(&packet.qp)? else { return None };
    let lane = lanes.get_mut(slot)?;
    // SAFETY: the record is not used after its packet is finished.
    let record = unsafe { rail.lone_record(&packet) }?;
    let wants_more = hand_up(sink, lane.id?, record.kind, record.bytes)?;
    if lane.note_packet(&record) {
        lanes.list(slot);
    }
    rail.finish_in_place(packet.index);
    Some(wants_more)
}

impl Rail {
    /// The record of a message QP's packet, if it holds just one.
    ///
    /// # Safety
    /// It is not used after its CQE or its buffer has gone back to the adapter.
    #[inline(always)]
    pub(super) unsafe fn lone_record<'a>(&self, packet: &Received) -> Option<Record<'a>> {
        let (_, buffer) = self.inbox.direct.as_ref()?.buffer(packet.index)?;
        // SAFETY: `len` is within the CQE or the buffer, and the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts(packet.within.unwrap_or(buffer), packet.len) };
        first_record(bytes).filter(|record| RECORD_HEAD + record.bytes.len() == bytes.len())
    }

    /// Gives the next CQE back to the adapter, with the SRQ entry that its packet has used.
    #[inline(always)]
    pub(super) fn finish_in_place(&mut self, index: u16) {
        let (Some(direct), Some(srq)) = (&mut self.direct, &mut self.inbox.direct) else { return };
        direct.completions.skip();
        if let Some((buffer, _)) = srq.finish(index) {
            self.inbox.recycle(buffer);
        }
    }
}
