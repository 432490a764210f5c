//! The output that waits for a connection's lanes beside its send queue, and whose turn it is. No I/O.
//!
//! The classes of output take turns. A class keeps its turn until it has sent a quantum or has nothing to send, and
//! also while it waits for room, so that short frames cannot keep a long one out.

use std::collections::VecDeque;

use crate::requests::{MAX_UNFINISHED_SENDS, RequestId};
use crate::wire::{Fault, Frame, Span};

/// The bytes that a class may send in one turn, which its last frame may pass.
const QUANTUM: usize = 256 << 10;
/// One-sided operations in frames that may be unanswered at once. More wait in the initiator's send queue, so that the
/// target holds few answers for an initiator that does not read.
const RMA_WINDOW: usize = 16 << 10;
/// A peer that keeps to the protocol causes at most three control frames for each of its unfinished sends.
const MAX_CONTROLS: usize = 4 * MAX_UNFINISHED_SENDS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Class {
    /// CTS, FIN, credit, answers and the like.
    #[default]
    Controls,
    /// The bytes that the peer's gets have asked for.
    GetReplies,
    /// The send queue.
    Sends,
    /// Room is left free for a `try_send` that found none.
    TrySend,
    /// The bytes of sends that have had their CTS.
    Chunks,
}

impl Class {
    pub const COUNT: usize = 5;

    fn next(self) -> Self {
        match self {
            Self::Controls => Self::GetReplies,
            Self::GetReplies => Self::Sends,
            Self::Sends => Self::TrySend,
            Self::TrySend => Self::Chunks,
            Self::Chunks => Self::Controls,
        }
    }
}

/// A peer's get whose bytes have not all been sent.
#[derive(Clone, Copy)]
pub struct Get {
    /// The peer's name for its request.
    pub request: u64,
    pub span: Span,
    pub sent: usize,
}

/// Whether a caller is retrying a `try_send` that other output has kept out.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum TrySend {
    #[default]
    NotWaiting,
    /// It has tried since the last maintenance.
    Waiting,
    /// It has not, and loses its claim at the next.
    Lapsing,
}

#[derive(Default)]
pub struct Outbox {
    turn: Class,
    /// The bytes that the class whose turn it is has sent in this turn.
    used: usize,
    controls: VecDeque<Frame>,
    /// How many of the controls answer a one-sided operation.
    answers: usize,
    gets: VecDeque<Get>,
    /// Sends that have chunks for the lanes, and how many bytes those hold. A send that has ended leaves its id behind.
    streams: VecDeque<RequestId>,
    stream_bytes: usize,
    try_send: TrySend,
    /// Our one-sided operations that have left in frames and have not been answered, aborted ones too.
    unanswered_rma: usize,
}

/// Turns.
impl Outbox {
    #[inline]
    pub fn turn(&self) -> Class {
        self.turn
    }

    #[inline]
    pub fn pass_turn(&mut self) {
        self.turn = self.turn.next();
        self.used = 0;
    }

    /// Notes that the class whose turn it is has sent this many bytes.
    #[inline]
    pub fn charge(&mut self, bytes: usize) {
        self.used += bytes;
        if self.used >= QUANTUM {
            self.pass_turn();
        }
    }

    /// Whether any class here has something to send.
    #[inline]
    pub fn has_output(&self) -> bool {
        !self.controls.is_empty() || !self.gets.is_empty() || !self.streams.is_empty()
    }

    pub fn try_send_waits(&mut self) {
        self.try_send = TrySend::Waiting;
    }

    /// Notes that the caller has sent its message, or has queued one in its place.
    #[inline]
    pub fn try_send_is_over(&mut self) {
        self.try_send = TrySend::NotWaiting;
        if self.turn == Class::TrySend {
            self.pass_turn();
        }
    }

    #[inline]
    pub fn is_try_send_waiting(&self) -> bool {
        self.try_send != TrySend::NotWaiting
    }

    /// For maintenance: lets the claim of a `try_send` that is not retried lapse. Returns whether it still stands.
    pub fn tick(&mut self) -> bool {
        self.try_send = if self.try_send == TrySend::Waiting { TrySend::Lapsing } else { TrySend::NotWaiting };
        self.is_try_send_waiting()
    }

    /// Drops the output that serves operations, which end when a connection starts to close.
    pub(super) fn drop_transfers(&mut self) {
        self.gets = VecDeque::new();
        self.streams = VecDeque::new();
        self.try_send_is_over();
    }
}

/// Control frames and one-sided operations.
impl Outbox {
    pub fn push_control(&mut self, frame: Frame) {
        self.answers += usize::from(matches!(frame, Frame::RmaAnswer { .. }));
        self.controls.push_back(frame);
    }

    #[inline]
    pub fn next_control(&self) -> Option<&Frame> {
        self.controls.front()
    }

    pub fn control_count(&self) -> usize {
        self.controls.len()
    }

    /// Frees the memory of the queues that are empty.
    pub(super) fn trim(&mut self) {
        if self.controls.is_empty() && self.gets.is_empty() && self.streams.is_empty() {
            (self.controls, self.gets, self.streams) = Default::default();
        }
    }

    pub fn pop_control(&mut self) {
        self.answers -= usize::from(matches!(self.controls.pop_front(), Some(Frame::RmaAnswer { .. })));
    }

    /// Fails a peer that causes more output than one that keeps to its limits could.
    #[inline]
    pub fn check_backlog(&self) -> Result<(), Fault> {
        if self.answers + self.gets.len() > RMA_WINDOW {
            return Err(format!("more than {RMA_WINDOW} unanswered one-sided operations").into());
        }
        if self.controls.len() > MAX_CONTROLS {
            return Err("requests far beyond the limit of unfinished ones, and read no answer".into());
        }
        Ok(())
    }

    pub fn push_get(&mut self, request: u64, span: Span) {
        self.gets.push_back(Get { request, span, sent: 0 });
    }

    #[inline]
    pub fn next_get(&self) -> Option<Get> {
        self.gets.front().copied()
    }

    pub fn get_count(&self) -> usize {
        self.gets.len()
    }

    pub fn advance_get(&mut self, len: usize) {
        self.gets[0].sent += len;
    }

    pub fn pop_get(&mut self) {
        self.gets.pop_front();
    }

    pub fn has_room_for_rma(&self) -> bool {
        self.unanswered_rma < RMA_WINDOW
    }

    pub fn rma_sent(&mut self) {
        self.unanswered_rma += 1;
    }

    /// Returns whether the window was full until now.
    pub fn rma_answered(&mut self) -> bool {
        let was_full = !self.has_room_for_rma();
        self.unanswered_rma = self.unanswered_rma.saturating_sub(1);
        was_full
    }
}

/// Chunks.
impl Outbox {
    /// Adds `len` bytes of a send, which is new here unless it has others waiting.
    pub fn push_stream(&mut self, send: Option<RequestId>, len: usize) {
        self.streams.extend(send);
        self.stream_bytes += len;
    }

    #[inline]
    pub fn next_stream(&self) -> Option<RequestId> {
        self.streams.front().copied()
    }

    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    pub fn pop_stream(&mut self) {
        self.streams.pop_front();
    }

    pub fn stream_bytes(&self) -> usize {
        self.stream_bytes
    }

    /// Notes that `len` bytes were given to a lane, or were given up.
    pub fn remove_stream_bytes(&mut self, len: usize) {
        self.stream_bytes -= len;
    }
}
