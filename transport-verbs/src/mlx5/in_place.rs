//! The short cut of a poll: a packet that holds one frame goes to the protocol straight from its CQE.

use std::ops::ControlFlow;

use weftline_core::transport::Sink;

use super::completions::{Head, Received};
use crate::lanes::Lanes;
use crate::outbox::{RECORD_HEAD, first_record, kind};
use crate::progress::BATCH;
use crate::rail::{Owner, Rail};

/// Delivers such packets for as long as they are next, and sets `moved` if there is one. It continues if the rail
/// needs the full poll.
#[inline(always)]
pub fn deliver_in_place(rail: &mut Rail, lanes: &mut Lanes, sink: &mut dyn Sink, moved: &mut bool) -> ControlFlow<()> {
    if !rail.pending.is_empty() {
        return ControlFlow::Continue(());
    }
    for _ in 0..BATCH {
        let wants_more = match rail.direct.as_ref().map_or(Head::Other, |direct| direct.completions.peek()) {
            Head::Empty => break,
            Head::Received(packet) => deliver(rail, lanes, sink, packet),
            Head::Other => None,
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
    let (lane, direct, srq) = (lanes.get_mut(slot)?, rail.direct.as_mut()?, rail.inbox.direct.as_mut()?);
    let (id, (buffer_id, buffer)) = (lane.id?, srq.buffer(packet.index)?);
    // SAFETY: `len` is within the CQE or the buffer, and the adapter gets neither back before the frame is delivered.
    let bytes = unsafe { std::slice::from_raw_parts(packet.within.unwrap_or(buffer), packet.len) };
    let record = first_record(bytes).filter(|record| RECORD_HEAD + record.bytes.len() == bytes.len())?;
    if record.kind != kind::FRAME {
        return None;
    }
    if lane.note_packet(&record) {
        lanes.list(slot);
    }
    let wants_more = sink.frame(id, record.bytes, 0);
    srq.finish(packet.index);
    direct.completions.skip();
    rail.inbox.recycle(buffer_id);
    Some(wants_more)
}
