//! News of peers, until the caller reads it.

use std::collections::VecDeque;

use weftline_core::Error;

use crate::message::{HandlerId, PeerId};

/// Events that nobody reads are dropped, oldest first, beyond this many.
const MAX_EVENTS: usize = 1 << 16;

/// An event that concerns one peer, from [`Worker::next_event`](crate::Worker::next_event).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A connection opened, whichever side dialled.
    #[doc(alias = "connected")]
    Arrived(PeerId),
    /// One side closed the endpoint or dropped its worker.
    Closed(PeerId),
    /// The peer died or could not be reached. It follows `Closed` if the path died before the closing had finished.
    Failed(PeerId, Error),
    /// The peer sent an active message for a handler that this worker lacks. It was dropped.
    #[doc(alias = "no local handler")]
    NoHandlerHere(PeerId, HandlerId),
    /// The peer dropped an active message from this worker, because it has no such handler.
    #[doc(alias = "no remote handler")]
    NoHandlerThere(PeerId, HandlerId),
    /// A handler panicked, with this text, on a message from the peer. The handler stays installed.
    HandlerPanicked(PeerId, HandlerId, String),
}

impl PeerEvent {
    /// The peer that it is about.
    pub fn peer(&self) -> PeerId {
        match *self {
            Self::Arrived(peer)
            | Self::Closed(peer)
            | Self::Failed(peer, _)
            | Self::NoHandlerHere(peer, _)
            | Self::NoHandlerThere(peer, _)
            | Self::HandlerPanicked(peer, ..) => peer,
        }
    }
}

#[derive(Default)]
pub struct Events {
    queue: VecDeque<PeerEvent>,
    /// Peers that were forgotten since the queue was last cleared of such peers' events.
    forgotten: usize,
}

impl Events {
    pub fn push(&mut self, event: PeerEvent) {
        if self.queue.len() == MAX_EVENTS {
            self.queue.pop_front();
        }
        self.queue.push_back(event);
    }

    /// The oldest event whose peer has not been forgotten.
    pub fn pop(&mut self, is_known: impl Fn(PeerId) -> bool) -> Option<PeerEvent> {
        std::iter::from_fn(|| self.queue.pop_front()).find(|event| is_known(event.peer()))
    }

    /// Notes that a peer was forgotten. Its events are dropped in batches, so that each peer costs a few steps.
    pub fn peer_forgotten(&mut self, is_known: impl Fn(PeerId) -> bool) {
        self.forgotten += 1;
        if 8 * self.forgotten >= self.queue.len() {
            self.queue.retain(|event| is_known(event.peer()));
            self.forgotten = 0;
        }
    }
}
