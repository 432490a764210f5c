//! A lane's receiving side: reading records, delivering their frames, and handing their room back.

use std::mem::MaybeUninit;
use std::sync::atomic::{Ordering, fence};

use weftline_core::memory::{gains_from_prefetch, prefetch_for_copy};
use weftline_core::transport::{Accessed, LaneId, Sink};

use super::{CROWDED, LONG_RECORD, Lane, POLLED, Segment, WANTS_ROOM, WIDE};
use crate::fetch::{Ended, Step};
use crate::pace::Pace;
use crate::ring::{Damaged, HEADER, Kind, LINE, Memory, Record};

/// How much of a ring a wait prepares for writing.
const MOST_PREPARED: u64 = 32 << 10;
/// Records that one poll takes from one lane.
const BATCH: usize = 64;
/// Looks, with a pause each, that take about a microsecond.
const LINGER_LOOKS: u32 = 40;

/// What a read of a lane found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Read {
    Nothing,
    All,
    /// It stopped while there may be more.
    Some,
    /// As `Some`, because the caller has something to act on first.
    Enough,
}

impl Lane {
    /// Tells the peer whether it may skip the doorbell.
    pub fn set_polled(&mut self, polled: bool) {
        self.polled = polled;
        self.inbox.store(POLLED, polled.into(), Ordering::SeqCst);
    }

    pub fn reads_wide_ring(&self) -> bool {
        self.consumers[0].ring_size() == WIDE.size
    }

    /// Tells the peer whether its wide ring should stop growing.
    pub fn set_crowded(&self, is_crowded: bool) {
        // The peer reads this line for each send.
        if self.inbox.load(CROWDED, Ordering::Relaxed) != is_crowded.into() {
            self.inbox.store(CROWDED, is_crowded.into(), Ordering::Relaxed);
        }
    }

    /// The next record, if it is a whole frame. A quiet lane is left to the doorbell, which counts its visits.
    #[inline(always)]
    pub fn peek(&mut self, linger: bool) -> Option<&[u8]> {
        if !self.polled {
            return None;
        }
        let record = match self.consumers[0].peek_whole(&self.inbox) {
            None if linger => self.await_record()?,
            record => record?,
        };
        if linger {
            self.expect_reply(&record);
        }
        Some(self.payload(&record))
    }

    /// As `peek`, for a run of whole frames.
    #[inline(always)]
    pub fn peek_many<'a, 'r>(&'a mut self, linger: bool, room: &'r mut [MaybeUninit<&'a [u8]>]) -> &'r [&'a [u8]] {
        let first = match self.consumers[0].peek_whole(&self.inbox) {
            _ if !self.polled => None,
            None if linger => self.await_record(),
            record => record,
        };
        let Some(mut record) = first else { return &[] };
        // A look at the next line would be a cache miss in the way of the reply.
        let most = if self.expect_reply(&record) { room.len().min(1) } else { room.len() };
        let (inbox, mut ahead, mut count): (&Segment, _, _) = (&self.inbox, self.consumers[0], 0);
        while count < most {
            room[count].write(Self::payload_in(inbox, &record));
            // As a branch, this lets the loads of a run of one-line records start before their lengths are known.
            if record.len <= LINE - HEADER {
                ahead.consume(&Record { len: 0, ..record });
                std::hint::black_box(());
            } else {
                ahead.consume(&record);
            }
            count += 1;
            let Some(next) = (count < most).then(|| ahead.peek_whole(inbox)).flatten() else { break };
            record = next;
        }
        self.peeked = (count, ahead.position());
        // SAFETY: that many have just been written.
        unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), count) }
    }

    #[inline(always)]
    pub fn skip_many(&mut self, count: usize) {
        let mut ahead = self.consumers[0];
        // None are skipped after a plain `peek` too, which leaves `peeked` as it was.
        if count == self.peeked.0 && count > 0 {
            ahead.move_to(self.peeked.1);
        } else {
            for _ in 0..count {
                let Some(record) = ahead.peek_whole(&self.inbox) else { break };
                ahead.consume(&record);
            }
        }
        self.received.touch();
        if self.consumers[0].move_to(ahead.position()) {
            self.hand_back(Kind::Whole);
        }
    }

    /// Watches the ring for about a microsecond.
    #[inline(always)]
    fn await_record(&mut self) -> Option<Record> {
        let position = self.producers[0].position();
        let written = position.wrapping_sub(std::mem::replace(&mut self.waited_at, position));
        if written > LONG_RECORD as u64 && gains_from_prefetch(written as usize) {
            self.prepare_for_as_much(written.min(MOST_PREPARED) as usize);
        }
        // Without the pause, many loads are in flight when the line changes, and undoing them takes longer.
        (0..LINGER_LOOKS).find(|_| {
            self.has_input() || {
                std::hint::spin_loop();
                false
            }
        })?;
        self.consumers[0].peek_whole(&self.inbox)
    }

    /// Uses a wait to take lines from the peer's cache, so that writing as much again will not wait for them. A few at
    /// a time, since the peer is reading ours meanwhile.
    #[inline(never)]
    fn prepare_for_as_much(&mut self, len: usize) {
        const STEP: usize = 8 * LINE;
        self.producers[0].has_free(&self.outbox, len);
        // The peer watches the first line.
        for at in (LINE..len).step_by(STEP).take_while(|_| !self.has_input()) {
            self.producers[0].claim_ahead(&self.outbox, at..len.min(at + STEP));
            std::hint::spin_loop();
        }
    }

    /// If we have sent since the last arrival, this is a conversation. Fetching the line for our next record
    /// now lets that transfer overlap with the handling of this one, provided that this one is a single line:
    /// while a second is fetched, the peer's polling takes ours back.
    /// A long one is asked for all at once, which a copy's own loads cannot do.
    #[inline(always)]
    fn expect_reply(&mut self, record: &Record) -> bool {
        let next = self.producers[0].next_offset();
        let conversation = std::mem::replace(&mut self.replied_at, next) != next;
        if conversation && record.len <= LINE - HEADER {
            self.outbox.prefetch(next);
        } else if conversation && record.len > LONG_RECORD && gains_from_prefetch(record.len) {
            self.payload(record)[LINE - HEADER..].iter().step_by(LINE).for_each(|byte| prefetch_for_copy(byte));
        }
        conversation
    }

    #[inline(always)]
    pub fn skip(&mut self, len: usize) {
        self.consume(&Record { kind: Kind::Whole, offset: 0, len });
    }

    /// Delivers a batch of records.
    #[inline(always)]
    pub fn read(&mut self, pace: &mut Pace, sink: &mut dyn Sink) -> Result<Read, Damaged> {
        for delivered in 0..BATCH {
            let go_on = match self.consumers[0].peek_whole(&self.inbox) {
                Some(record) => {
                    // A look at the next line would be a cache miss in the way of the reply.
                    let conversation = self.expect_reply(&record);
                    let go_on = sink.frame(self.id, self.payload(&record), 0);
                    self.consume(&record);
                    go_on && !conversation
                }
                None if self.has_input() => self.read_other(pace, sink)?,
                None => return Ok(if delivered == 0 { Read::Nothing } else { Read::All }),
            };
            if !go_on {
                return Ok(Read::Enough);
            }
        }
        Ok(Read::Some)
    }

    #[inline(never)]
    fn read_other(&mut self, pace: &mut Pace, sink: &mut dyn Sink) -> Result<bool, Damaged> {
        let Some(record) = self.consumers[0].peek(&self.inbox).transpose()? else { return Ok(false) };
        let (bytes, damaged) = (Self::payload_in(&self.inbox, &record), Damaged(record.len as u64));
        let go_on = match record.kind {
            Kind::Whole => sink.frame(self.id, bytes, 0),
            Kind::First => {
                let (rest, bytes) = bytes.split_first_chunk().ok_or(damaged)?;
                let rest = usize::try_from(u64::from_le_bytes(*rest)).unwrap_or(usize::MAX);
                self.replied_at = self.producers[0].next_offset();
                let go_on = sink.frame(self.id, bytes, rest);
                if self.neighbour.is_ok() && self.advisor.begin_frame(pace, bytes.len().saturating_add(rest), rest) {
                    self.trade_advice(pace);
                }
                go_on
            }
            Kind::More => {
                let go_on = sink.more(self.id, bytes);
                self.advisor.continue_frame(pace, record.len);
                go_on
            }
            Kind::Part => {
                let ended = self.fetches.take_piece(&self.inbox, pace, bytes).ok_or(damaged)?;
                self.trade_advice(pace);
                // As after a frame, the caller may have a receive to post for the next message.
                let go_on = ended.is_none() || !self.fetches.is_empty();
                ended.into_iter().for_each(|ended| report(ended, Some(self.id), sink));
                go_on
            }
            Kind::Switch | Kind::Pad => true,
        };
        self.consume(&record);
        Ok(go_on)
    }

    #[inline(always)]
    fn payload(&self, record: &Record) -> &[u8] {
        Self::payload_in(&self.inbox, record)
    }

    #[inline(always)]
    fn payload_in<'a>(inbox: &'a Segment, record: &Record) -> &'a [u8] {
        // SAFETY: the producer leaves it alone until it is handed back, which needs the whole lane mutably.
        unsafe { std::slice::from_raw_parts(inbox.at(record.offset, record.len).as_ptr(), record.len) }
    }

    #[inline(always)]
    fn consume(&mut self, record: &Record) {
        self.received.touch();
        if self.consumers[0].consume(record) {
            self.hand_back(record.kind);
        }
    }

    #[cold]
    #[inline(never)]
    fn hand_back(&mut self, kind: Kind) {
        self.consumers[0].publish(&self.inbox);
        if kind == Kind::Switch {
            self.consumers.swap(0, 1);
        }
        fence(Ordering::SeqCst);
        if self.inbox.load(WANTS_ROOM, Ordering::Relaxed) != 0
            && self.inbox.word(WANTS_ROOM).swap(0, Ordering::SeqCst) != 0
        {
            self.peer_doorbell.ring();
        }
    }

    pub fn trade_advice(&mut self, pace: &mut Pace) {
        // A lane with no direct copies has no choice, and its first advice, for the ring, stands.
        if self.neighbour.is_ok() {
            self.advisor.trade(pace, &self.inbox, &self.outbox);
        }
    }

    /// As `Fetches::step`.
    pub fn step_fetches(&mut self, pace: &mut Pace) -> Step {
        let step = self.fetches.step(&self.inbox, pace);
        if matches!(step, Step::Copied(_)) {
            self.trade_advice(pace);
        }
        step
    }

    #[inline(always)]
    pub fn has_input(&self) -> bool {
        self.consumers[0].is_ready(&self.inbox)
    }
}

/// Tells the protocol that a fetch has ended, on a lane that may have been closed.
pub fn report(Ended { token, whole }: Ended, lane: Option<LaneId>, sink: &mut dyn Sink) {
    if let Some((lane, len)) = lane.zip(whole) {
        sink.carried(lane, 0, len);
    }
    // SAFETY: a fetch ends once, when neither side copies any more, and is whole only if each unit was copied.
    unsafe { sink.accessed(token, if whole.is_some() { Accessed::Done(0) } else { Accessed::Undone }) };
}
