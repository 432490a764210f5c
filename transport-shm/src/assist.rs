//! The sender's help with a large message: it puts pieces into the ring, or writes them straight into the target.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use weftline_core::memory::{Region, copy_shared, kernel_copies_slowly, overwrite};
use weftline_core::transport::ring::{Assisted, Invitation};

use crate::board::{Board, LONGEST_CLAIM, Progress, Units};
use crate::fetch::PART_HEAD;
use crate::lane::{Lane, Width};
use crate::library::Attachments;
use crate::pace::{HUGE, Way};
use crate::ring::Kind;
use crate::wide::Allowance;

/// The bytes with which a port helps its peers between two polls.
pub const BUDGET: usize = 256 << 10;
const SHORTEST_PIECE: usize = 8 << 10;
const LONGEST_PIECE: usize = 32 << 10;
/// A ring that has had no room for this long is not being read. The sender then writes directly, this much at a time.
const STALL: Duration = Duration::from_micros(50);
const OVERFLOW_CLAIM: usize = 128 << 10;

/// A message that its receiver has invited us to help with.
pub struct Help<'a> {
    lane: &'a mut Lane,
    board: Board,
    source: Region,
    units: Units,
    /// Its address at the receiver.
    target: u64,
}

impl<'a> Help<'a> {
    /// # Safety
    /// The source is valid for reads while this is in use.
    pub unsafe fn new(lane: &'a mut Lane, [name, target, len]: Invitation, source: Region) -> Option<Self> {
        let len = usize::try_from(len).ok().filter(|len| (1..=source.len).contains(len))?;
        Some(Self { lane, board: Board::named(name)?, source: source.part(0, len), units: Units::of(len), target })
    }

    /// Helps until `spent` reaches the budget, or until another message should have its turn.
    pub fn give(&mut self, spent: &mut usize, wide: &mut Allowance, mapped: &mut Attachments) -> Assisted {
        while *spent < BUDGET {
            if self.board.unclaimed(self.lane.outbox()).is_none_or(|free| free.is_empty()) {
                return Assisted::Enough;
            }
            let way = self.board.way(self.lane.outbox());
            if !way.uses_ring() {
                return self.write(LONGEST_CLAIM, spent, mapped);
            }
            match self.push(way, spent, wide) {
                Some(Assisted::Again) => {}
                Some(outcome) => return outcome,
                None if self.is_ring_stalled() && self.can_write() => return self.write(OVERFLOW_CLAIM, spent, mapped),
                None => return Assisted::Again,
            }
        }
        Assisted::Again
    }

    /// Call it when a piece has found no room.
    fn is_ring_stalled(&mut self) -> bool {
        self.lane.width != Width::Wide || self.lane.full_since.get_or_insert_with(Instant::now).elapsed() >= STALL
    }

    fn can_write(&self) -> bool {
        self.lane.neighbour.as_ref().is_ok_and(|neighbour| neighbour.may_write())
            && !kernel_copies_slowly(self.source.start as u64, self.target)
    }

    fn bytes_of(&self, claim: &std::ops::Range<usize>) -> Region {
        self.source.part(claim.start * self.units.len, claim.len() * self.units.len)
    }

    /// Puts one piece into the ring, unless there is no room. The room comes before the claim, since the receiver
    /// must never wait for a claim that needs another call of ours.
    fn push(&mut self, way: Way, spent: &mut usize, wide: &mut Allowance) -> Option<Assisted> {
        let count = self.units.within((self.source.len / 4).clamp(SHORTEST_PIECE, LONGEST_PIECE));
        let most = Some(count * self.units.len).filter(|&most| most <= LONGEST_PIECE)?;
        let room = self.lane.reserve_part(PART_HEAD + most, way, wide)?.as_mut_ptr();
        self.lane.full_since = None;
        let end_for = |start: usize| (start + count).min(self.units.count);
        let Some(claim) = self.board.claim_front(self.lane.outbox(), end_for) else { return Some(Assisted::Enough) };
        let piece = self.bytes_of(&claim);
        // SAFETY: the room is reserved, starts on a word, and holds the head and a piece of `count` units.
        unsafe {
            room.cast::<[u64; 2]>().write([self.board.name(), claim.start as u64].map(u64::to_le));
            overwrite(piece.start, room.add(PART_HEAD), piece.len);
        }
        // Once the record is out, the receiver may use the board again.
        self.board.report(self.lane.outbox(), Progress { finished: claim.end, pushed: claim.end });
        self.lane.publish(Kind::Part, PART_HEAD + piece.len);
        *spent += piece.len;
        Some(if claim.end == self.units.count { Assisted::AllSent } else { Assisted::Again })
    }

    /// Writes one claim straight into the target. It stops at the end of the sender's share.
    fn write(&mut self, most: usize, spent: &mut usize, mapped: &mut Attachments) -> Assisted {
        let (units, middle) = (self.units, if self.source.len > HUGE { 0 } else { self.units.middle() });
        let end_for =
            |start: usize| (start + units.within(most)).min(if start < middle { middle } else { units.count });
        let Some(claim) = self.board.claim_front(self.lane.outbox(), end_for) else { return Assisted::Enough };
        let (bytes, offset) = (self.bytes_of(&claim), claim.start * units.len);
        let place = self.board.target(self.lane.outbox());
        let is_written = match place.and_then(|place| mapped.map(self.lane.process, place, self.source.len)) {
            Some((_window, target)) => {
                // SAFETY: the window keeps the target mapped, which is as long as the source.
                unsafe { copy_shared(bytes.start, target.start.add(offset), bytes.len) };
                true
            }
            None => {
                let (socket, target) =
                    (self.lane.peer_doorbell.socket.as_fd(), self.target.wrapping_add(offset as u64));
                let neighbour = self.lane.neighbour.as_mut().ok().filter(|neighbour| neighbour.may_write());
                // SAFETY: the source is valid, and the receiver keeps its target while we hold a claim.
                neighbour.is_some_and(|neighbour| unsafe { neighbour.write(socket, bytes, target) })
            }
        };
        let outbox = self.lane.outbox();
        if !is_written {
            self.board.give_back(outbox, claim);
            return Assisted::Enough;
        }
        self.board.report(outbox, Progress { finished: claim.end, ..self.board.progress(outbox) });
        *spent += bytes.len;
        Assisted::Again
    }
}
