//! The direct path as a ring: the protocol's short cuts send a short frame as one WQE, and read a lane's next frames
//! from the head of the CQ, without a poll.

use std::mem::MaybeUninit;

use weftline_core::transport::Slot;
use weftline_core::transport::ring::RingEndpoint;

use super::completions::Head;
use super::sends::SHORT_BODY;
use crate::lane::Lane;
use crate::outbox::{Record, kind};
use crate::port::VerbsPort;
use crate::rail::Rail;
use crate::state::State;

/// What a short cut finds at some place in the CQ.
enum Next<'a> {
    Nothing,
    /// A packet that holds one frame of the lane's, and the SRQ entry that it has used.
    Frame(Record<'a>, u16),
    NeedsPoll,
}

/// Looks at the entry that is `place` behind the head of the CQ.
///
/// # Safety
/// The frame is not used after its entry has been skipped, or after a poll.
#[inline(always)]
unsafe fn look<'a>(rail: &Rail, lane: &Lane, place: u32) -> Next<'a> {
    match rail.direct.as_ref().map_or(Head::Other, |direct| direct.completions.peek(place)) {
        Head::Empty => Next::Nothing,
        Head::Received(packet) if packet.qp == lane.outbox.qp.handle.number => {
            // SAFETY: the caller's promise.
            let frame = unsafe { rail.lone_record(&packet) }.filter(|record| record.kind == kind::FRAME);
            frame.map_or(Next::NeedsPoll, |record| Next::Frame(record, packet.index))
        }
        Head::Received(_) | Head::Sent { .. } | Head::Other => Next::NeedsPoll,
    }
}

impl State {
    #[inline(always)]
    pub fn send_short(&mut self, slot: usize, words: [u64; 2], body: &[u8]) -> bool {
        let Some(lane) = self.lanes.get_mut(slot).filter(|lane| lane.takes_frames()) else { return false };
        // SAFETY: the length has just been checked.
        body.len() <= SHORT_BODY && unsafe { lane.outbox.post_short(&mut self.rails[lane.rail], words, body) }
    }

    /// Writes the lane's next frames to `room`, and returns how many there are. It gives `None` if there is none, and the
    /// CQ may hold something else.
    ///
    /// # Safety
    /// The frames are not used after the next call that changes the port.
    #[inline(always)]
    unsafe fn peek(&mut self, slot: usize, room: &mut [MaybeUninit<&[u8]>]) -> Option<usize> {
        let lane = self.lanes.get_mut(slot).filter(|lane| lane.is_open())?;
        let rail = Some(&mut self.rails[lane.rail]).filter(|rail| rail.pending.is_empty())?;
        let mut count = 0;
        while let Some(place) = room.get_mut(count) {
            // SAFETY: the caller's promise.
            match unsafe { look(rail, lane, count as u32) } {
                Next::Frame(record, _) => {
                    place.write(record.bytes);
                    count += 1;
                }
                Next::NeedsPoll if count == 0 && !take_own_completion(rail, lane) => return None,
                Next::NeedsPoll if count == 0 => {}
                Next::NeedsPoll | Next::Nothing => break,
            }
        }
        Some(count)
    }

    /// Gives the packets of the first `count` frames that `peek` has found back to the adapter.
    #[inline(always)]
    fn skip(&mut self, slot: usize, count: usize) {
        let Some(lane) = self.lanes.get_mut(slot) else { return };
        let (rail, mut are_credits_due) = (&mut self.rails[lane.rail], false);
        for _ in 0..count {
            // SAFETY: only the record's head is used, and at once.
            let Next::Frame(record, index) = (unsafe { look(rail, lane, 0) }) else { break };
            are_credits_due = lane.note_packet(&record);
            rail.finish_in_place(index);
        }
        rail.inbox.refill_if_due();
        if are_credits_due {
            lane.send_controls(rail);
            if lane.is_blocked {
                self.lanes.list(slot);
            }
        }
    }
}

/// Takes the head of the CQ if it completes sends of the lane's for which the protocol does not wait.
#[inline(never)]
fn take_own_completion(rail: &mut Rail, lane: &mut Lane) -> bool {
    let Some(direct) = &mut rail.direct else { return false };
    let Head::Sent { qp, wr_id } = direct.completions.peek(0) else { return false };
    let is_own = qp == lane.outbox.qp.handle.number && !lane.outbox.has_loans() && !lane.listed;
    if is_own {
        direct.completions.skip();
        lane.outbox.completed(rail, wr_id);
    }
    is_own
}

impl VerbsPort {
    /// As `State::peek`. While frames are out, the turn lasts, so that settling at exit does not empty the CQ.
    #[inline(always)]
    fn lend_frames<'a>(&'a mut self, slot: usize, room: &mut [MaybeUninit<&'a [u8]>]) -> Option<usize> {
        let mut count = None;
        self.state.lend(|state| {
            // SAFETY: the frames borrow this port.
            count = unsafe { state.peek(slot, room) };
            (count > Some(0)).then_some(state)
        });
        count
    }
}

/// An idle poll costs little more than a look at the CQ does, so no peek spins.
impl RingEndpoint for VerbsPort {
    fn peek(&mut self, Slot(slot): Slot, _spin: bool) -> Option<&[u8]> {
        let mut room = [MaybeUninit::uninit()];
        // SAFETY: that many frames have been written.
        (self.lend_frames(slot, &mut room)? == 1).then(|| unsafe { room[0].assume_init() })
    }

    fn skip(&mut self, slot: Slot, _len: usize) {
        self.skip_many(slot, 1);
    }

    fn peek_many<'a, 'r>(
        &'a mut self,
        Slot(slot): Slot,
        _spin: bool,
        room: &'r mut [MaybeUninit<&'a [u8]>],
    ) -> &'r [&'a [u8]] {
        let Some(count) = self.lend_frames(slot, room) else { return &[&[]] };
        // SAFETY: that many frames have been written.
        unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), count) }
    }

    #[inline(always)]
    fn skip_many(&mut self, Slot(slot): Slot, count: usize) {
        self.state.turn().skip(slot, count);
    }
}
