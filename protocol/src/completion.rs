//! What a worker hands back: handles, finished operations and news of peers.

use weftline_core::{Error, Result};

use crate::engine::{Begun, OpId};
use crate::{Buffer, HandlerId, PeerId, Status};

/// Names an unfinished operation of the raw or the owned form. Dropping it changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Request(pub(crate) OpId);

/// How a raw operation began.
#[derive(Debug)]
#[must_use]
pub enum Posted<T> {
    /// It is already over, and no completion follows.
    Done(T),
    /// One [`Completion`] follows.
    Pending(Request),
}

impl Posted<()> {
    #[inline(always)]
    pub(crate) fn without_value<T>(begun: Begun<T>) -> Self {
        match begun {
            Begun::Done(_) => Self::Done(()),
            Begun::Pending(id) => Self::Pending(Request(id)),
        }
    }
}

/// A finished operation. Its buffer is free.
#[derive(Debug)]
pub struct Completion {
    pub(crate) context: u64,
    pub(crate) status: Status,
    pub(crate) error: Option<Error>,
    pub(crate) buffer: Option<Buffer>,
}

impl Completion {
    /// The value that was given when the operation was posted.
    #[inline]
    pub fn context(&self) -> u64 {
        self.context
    }

    /// The facts of the message, or why the operation failed.
    #[inline(always)]
    pub fn result(&self) -> Result<Status> {
        self.error.clone().map_or(Ok(self.status), Err)
    }

    /// The facts of the message, even if the operation failed; `None` for a receive that never matched.
    #[inline]
    pub fn status(&self) -> Option<Status> {
        Some(self.status).filter(|status| *status != Status::UNMATCHED)
    }

    /// The buffer of an owned operation, whether or not it failed.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }

    /// The buffer of an owned operation, if it was a `Vec<u8>`.
    #[inline(always)]
    pub fn into_vec(self) -> Option<Vec<u8>> {
        match self.buffer {
            Some(Buffer::Vec(bytes)) => Some(bytes),
            _ => None,
        }
    }
}

/// News of a peer, from [`Worker::next_event`](crate::Worker::next_event).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum PeerEvent {
    /// A connection opened, on either side's call.
    Arrived(PeerId),
    /// One side closed the endpoint or dropped its worker.
    Closed(PeerId),
    /// The peer died or could not be reached. It follows `Closed` if the path died before the closing was through.
    Failed(PeerId, Error),
    /// The peer sent an active message for a handler that this worker lacks. It was dropped.
    NoHandlerHere(PeerId, HandlerId),
    /// The peer dropped an active message of ours, as it lacks this handler.
    NoHandlerThere(PeerId, HandlerId),
    /// A handler panicked, with this text, on a message of the peer's. It stays in place.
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
