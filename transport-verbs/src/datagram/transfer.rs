//! A datagram lane's frames in and out, and its end.
//!
//! A datagram is a byte that says what it is, the lane's tag (8 bytes), and then a datagram of the lane's `Sequencer`.
//! One with an unknown tag is a stranger's, or that of a lane that has ended, and is dropped.
//!
//! What arrives is kept in its lane until a poll delivers it. So a process that is exiting, and has no protocol to
//! deliver to, can still take acknowledgements and give them.

use std::time::{Duration, Instant};

use weftline_core::transport::{Outcome, Sink, Urgency};
use weftline_core::{Error, ErrorKind, WorkerId};

use super::table::Stage;
use crate::outbox::{MAX_RECORD, kind};
use crate::setup::Name;
use crate::state::State;

/// The first byte of a lane's datagram. No datagram of the set-up starts with either.
const DATA: u8 = 0xd0;
/// Its sender has closed the lane. It still acknowledges what had arrived.
const CLOSE: u8 = 0xd1;
const PREFIX: usize = 1 + size_of::<u64>();
/// Nothing answers a last acknowledgement, so it is sent this many times. The peer's send would fail without it.
const LAST_WORDS: usize = 3;
/// How long a last acknowledgement waits for room in the UD QP.
const ROOM_TIMEOUT: Duration = Duration::from_millis(5);

pub fn is_of_a_lane(datagram: &[u8]) -> bool {
    matches!(datagram.first(), Some(&(DATA | CLOSE)))
}

/// Writes the start of a lane's datagram, and gives the room after it.
fn start(datagram: &mut [u8], first: u8, tag: u64) -> &mut [u8] {
    datagram[0] = first;
    datagram[1..PREFIX].copy_from_slice(&tag.to_le_bytes());
    &mut datagram[PREFIX..]
}

/// Sending.
impl State {
    #[cold]
    pub fn reserve_datagrams(&mut self, slot: usize, len: usize) -> Option<&mut [u8]> {
        self.datagrams.get(slot).filter(|lane| lane.address().is_some() && lane.sequencer.has_room())?;
        self.frame_room.resize(MAX_RECORD, 0);
        self.frame_room.get_mut(..len)
    }

    #[cold]
    pub fn commit_datagrams(&mut self, slot: usize, len: usize, urgency: Urgency) -> Outcome {
        let lane = self.datagrams.get_mut(slot).expect("it has just given room");
        let mark = lane.sequencer.push(kind::FRAME, &self.frame_room[..len], usize::from(lane.mtu) - PREFIX);
        match urgency {
            Urgency::Now => _ = self.transmit(slot, Instant::now()),
            Urgency::Later => self.datagrams.list(slot),
        }
        self.note_frame(slot, len);
        Outcome::Staged(mark)
    }

    /// Sends a record of the transport's own.
    pub(super) fn send_record(&mut self, slot: usize, kind: u8, bytes: &[u8]) {
        if let Some(lane) = self.datagrams.get_mut(slot) {
            lane.sequencer.push(kind, bytes, usize::from(lane.mtu) - PREFIX);
            self.transmit(slot, Instant::now());
        }
    }

    /// Posts the lane's datagrams. If the UD QP has no room for all, the next poll goes on. Returns whether any left.
    pub(super) fn transmit(&mut self, slot: usize, now: Instant) -> bool {
        let Some(lane) = self.datagrams.get_mut(slot).filter(|lane| !lane.has_ended()) else { return false };
        let (ud_qp, rail) = (&mut self.ports[lane.rail].ud_qp, &mut self.rails[lane.rail]);
        let (to, mut has_sent) = ((&self.routes[lane.route].ah, lane.remote.queue_pair), false);
        while lane.sequencer.has_output()
            && ud_qp.send(rail, to, |room| PREFIX + lane.sequencer.write_next(start(room, DATA, lane.tag), now))
        {
            has_sent = true;
        }
        if lane.sequencer.has_output() {
            self.datagrams.list(slot);
        }
        self.datagrams.set_timer(slot);
        has_sent
    }

    /// Sends the lane's newest datagram again.
    pub(super) fn repeat_datagram(&mut self, slot: usize, now: Instant) {
        if let Some(lane) = self.datagrams.get_mut(slot) {
            lane.sequencer.repeat();
            self.transmit(slot, now);
        }
    }

    /// Handles the timeouts that are due. A lane that stays unanswered goes to `liveness`, which bounds its datagrams.
    pub fn repeat_datagrams(&mut self, now: Instant) {
        while let Some(slot) = self.datagrams.next_expired(now) {
            if self.datagrams.get(slot).is_some_and(|lane| lane.sequencer.is_unanswered()) {
                self.watch(slot);
            } else {
                self.repeat_datagram(slot, now);
            }
        }
    }

    /// Acknowledges what has arrived once more, with `DATA` or with `CLOSE`.
    fn say_last_words(&mut self, slot: usize, first: u8) {
        let Some(lane) = self.datagrams.get_mut(slot).filter(|lane| !lane.has_ended()) else { return };
        let (ud_qp, rail) = (&mut self.ports[lane.rail].ud_qp, &mut self.rails[lane.rail]);
        let to = (&self.routes[lane.route].ah, lane.remote.queue_pair);
        let mut write = |room: &mut [u8]| PREFIX + lane.sequencer.write_acknowledgement(start(room, first, lane.tag));
        for _ in 0..LAST_WORDS {
            ud_qp.wait_for_room(rail, ROOM_TIMEOUT);
            ud_qp.send(rail, to, &mut write);
        }
    }
}

/// Receiving.
impl State {
    pub fn on_lane_datagram(&mut self, datagram: &[u8]) {
        let Some((&[first, ref tag @ ..], rest)) = datagram.split_first_chunk::<PREFIX>() else { return };
        let Some(slot) = self.datagrams.with_tag(u64::from_le_bytes(*tag)) else { return };
        let Some(lane) = self.datagrams.get_mut(slot) else { return };
        lane.heard = true;
        let was_idle = lane.sequencer.is_idle();
        let outcome = lane.sequencer.receive(rest, Instant::now());
        lane.holds_finished_send &= was_idle || !lane.sequencer.is_idle();
        self.datagrams.list(slot);
        match outcome {
            Err(cause) => self.end_datagram_lane(slot, cause),
            Ok(()) if first == CLOSE => {
                self.end_datagram_lane(slot, Error::new(ErrorKind::PeerFailed, "the peer closed the lane"));
            }
            Ok(()) => {}
        }
    }

    /// Delivers what the listed lanes have received, and sends what they owe. Returns whether anything moved.
    #[inline(never)]
    pub fn attend_datagram_lanes(&mut self, sink: &mut dyn Sink) -> bool {
        let (now, mut moved) = (Instant::now(), false);
        for slot in self.datagrams.take_listed() {
            moved |= self.deliver_records(slot, sink) | self.transmit(slot, now);
        }
        moved
    }

    fn deliver_records(&mut self, slot: usize, sink: &mut dyn Sink) -> bool {
        let mut moved = false;
        while let Some(record) = self.datagrams.get_mut(slot).and_then(|lane| lane.sequencer.next_record()) {
            moved = true;
            match self.datagrams.get(slot).and_then(|lane| lane.id) {
                Some(id) if record.kind == kind::FRAME => _ = sink.frame(id, &record.bytes, 0),
                _ => {
                    if let Err(cause) = self.on_datagram_record(slot, &record, sink) {
                        self.end_datagram_lane(slot, cause);
                    }
                }
            }
        }
        let Some((id, lane)) = self.datagrams.get_mut(slot).and_then(|lane| Some((lane.id?, lane))) else {
            return moved;
        };
        sink.flushed(id, lane.sequencer.acknowledged());
        if let Stage::Ended(cause) = &mut lane.stage
            && let Some(cause) = cause.take()
        {
            lane.id = None;
            if cause.kind() == ErrorKind::Unreachable {
                self.silent_peers.insert(lane.peer);
            }
            sink.lost(id, cause);
            return true;
        }
        moved
    }
}

/// The end of a lane.
impl State {
    /// Ends a lane, unless it has ended for an earlier cause. One that the protocol knows is reported at the next poll.
    #[cold]
    pub fn end_datagram_lane(&mut self, slot: usize, cause: Error) {
        if !self.datagrams.end(slot, cause.clone()) {
            return;
        }
        let Some((peer, id)) = self.datagrams.get(slot).map(|lane| (lane.peer, lane.id)) else { return };
        if id.is_some() {
            self.datagrams.list(slot);
        } else {
            self.introduction_ended(peer, slot, Err(cause));
            self.free_datagram_lane(slot);
        }
    }

    pub fn close_datagram_lane(&mut self, slot: usize) {
        self.say_last_words(slot, CLOSE);
        self.datagrams.end(slot, Error::new(ErrorKind::Closed, "the lane was closed"));
        self.free_datagram_lane(slot);
    }

    fn free_datagram_lane(&mut self, slot: usize) {
        if let Some(lane) = self.datagrams.remove(slot) {
            self.routes.leave(lane.route);
            self.dialer.forget(WorkerId::from_bits(lane.peer));
        }
    }

    /// Notes that the peer's next datagrams may hold sends that count as finished.
    pub fn expect_finished_sends(&mut self, peer: Name) {
        if let Some(lane) = self.datagrams.known_to(peer) {
            lane.holds_finished_send = true;
        }
    }

    /// Takes a step of an exit. Returns whether each peer has acknowledged all, or never will.
    pub fn settle_datagram_lanes(&mut self) -> bool {
        if self.datagrams.is_empty() {
            return true;
        }
        let now = Instant::now();
        self.read_datagrams();
        for slot in self.datagrams.listed() {
            self.transmit(slot, now);
        }
        self.repeat_datagrams(now);
        self.look_at_watched(now);
        let is_settled = self.datagrams.select(|lane| !lane.is_settled()).is_empty();
        if is_settled {
            for slot in self.datagrams.select(|lane| lane.heard) {
                self.say_last_words(slot, DATA);
            }
            self.wait_for_ud_qps();
        }
        is_settled
    }
}
