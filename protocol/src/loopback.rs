//! The port over which a worker sends to itself, so that such messages follow the same rules as all others.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use weftline_core::memory::{Region, copy_shared};
use weftline_core::transport::{Endpoint, LaneId, LaneInfo, Outcome, Port, Sink, Slot, Urgency};
use weftline_core::{Address, WorkerId};

const MAX_RESERVE: usize = 8192;
const ROOM: usize = 256 << 10;
/// A lent body may be shared memory, so it is delivered through a buffer that stays in the first-level cache.
const PIECE: usize = 16 << 10;

/// Frames wait here until the next poll.
#[derive(Default)]
pub struct Loopback {
    /// The worker's own address, from a dial until the next poll opens the lane.
    dialed: Option<Address>,
    lane: Option<LaneId>,
    bytes: Vec<u8>,
    used: usize,
    /// How many of `bytes` each frame has, and its lent body.
    frames: VecDeque<(usize, Option<Body>)>,
    lent: u64,
    piece: Vec<u8>,
}

enum Body {
    Lent(Region),
    Copied(Vec<u8>),
}

impl Endpoint for Loopback {
    fn reserve(&mut self, _slot: Slot, len: usize) -> Option<&mut [u8]> {
        let end = self.used + len;
        if end > self.bytes.len() && end <= ROOM {
            self.bytes.resize(end, 0);
        }
        self.bytes.get_mut(self.used..end)
    }

    fn commit(&mut self, _slot: Slot, len: usize, _urgency: Urgency) -> Outcome {
        self.used += len;
        self.frames.push_back((len, None));
        Outcome::Sent
    }

    unsafe fn lend(&mut self, slot: Slot, head: &[u8], body: Region) -> Outcome {
        // A body is delivered as the rest of its frame, which therefore starts with enough of it.
        let start = body.part(0, weftline_core::transport::WHOLE_FRAME);
        let len = head.len() + start.len;
        let Some(room) = self.reserve(slot, len) else { return Outcome::Full };
        room[..head.len()].copy_from_slice(head);
        // SAFETY: the caller lends the body, and the room holds its start.
        unsafe { copy_shared(start.start, room[head.len()..].as_mut_ptr(), start.len) };
        self.used += len;
        self.frames.push_back((len, Some(Body::Lent(body.part(start.len, usize::MAX)))));
        self.lent += 1;
        Outcome::Staged(self.lent)
    }

    fn reclaim(&mut self, _slot: Slot) {
        for (_, body) in &mut self.frames {
            if let Some(Body::Lent(region)) = body {
                // SAFETY: it is lent until this call returns.
                *body = Some(Body::Copied(unsafe { region.to_vec() }));
            }
        }
    }

    fn is_settled(&mut self, _slot: Slot) -> bool {
        self.frames.is_empty()
    }

    fn close(&mut self, _slot: Slot) {
        *self = Self::default();
    }
}

impl Port for Loopback {
    fn hints(&self) -> Vec<Vec<u8>> {
        Vec::new()
    }

    fn start(&mut self, _own: &Address) {}

    fn connect(&mut self, peer: &Address, _now: Instant) {
        self.dialed = Some(peer.clone());
    }

    fn stop_connecting(&mut self, peer: WorkerId) {
        self.dialed.take_if(|own| own.id() == peer);
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> bool {
        if let Some(own) = self.dialed.take() {
            let mut info = LaneInfo::new(own, 0, "within this worker".into(), MAX_RESERVE);
            info.lend_from = MAX_RESERVE / 2;
            info.eager_limit = 64 << 10;
            self.lane = Some(sink.opened(Slot(0), info));
            return true;
        }
        let Some(lane) = self.lane.filter(|_| !self.frames.is_empty()) else { return false };
        let mut at = 0;
        for (len, mut body) in self.frames.drain(..) {
            let rest = match &mut body {
                None => Region::host(std::ptr::null_mut(), 0),
                Some(Body::Lent(region)) => *region,
                Some(Body::Copied(bytes)) => Region::host(bytes.as_mut_ptr(), bytes.len()),
            };
            sink.frame(lane, &self.bytes[at..at + len], rest.len);
            for piece in (0..rest.len).step_by(PIECE).map(|offset| rest.part(offset, PIECE)) {
                self.piece.resize(PIECE, 0);
                // SAFETY: the body is our own, or is lent until `flushed` below, and the buffer holds a piece.
                unsafe { copy_shared(piece.start, self.piece.as_mut_ptr(), piece.len) };
                sink.more(lane, &self.piece[..piece.len]);
            }
            at += len;
        }
        self.used = 0;
        sink.flushed(lane, self.lent);
        true
    }

    fn maintain(&mut self, _now: Instant, _sink: &mut dyn Sink) -> bool {
        false
    }

    fn arm(&mut self, _now: Instant) -> Duration {
        if self.dialed.is_none() && self.frames.is_empty() { Duration::MAX } else { Duration::ZERO }
    }
}
