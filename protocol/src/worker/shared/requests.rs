//! All that a shared worker needs of the engine, and of the worker's private state.

use std::time::Duration;

use crate::buffer::Buffer;
use crate::completion::Completion;
use crate::memory::Remote;
use crate::message::{PeerId, Selector, SendOptions, Status};
use crate::requests::{Begun, Poster, RequestId, Verb};
use crate::worker::{IDLE_POLLS, Worker};

/// A small number that no other request has until this one is taken.
pub(super) fn slot_of(id: RequestId) -> usize {
    id.index().get()
}

impl Worker {
    pub(super) fn start_shared_send(&mut self, to: PeerId, options: SendOptions<'_>, buffer: Buffer) -> RequestId {
        self.send_owned_for(to, options, buffer, Poster::future(0))
    }

    /// `number` counts the receives, and orders the messages that are put back.
    pub(super) fn start_shared_recv(&mut self, selector: Selector, buffer: Buffer, number: u64) -> RequestId {
        let id = self.engine.receive_owned(&selector.0, buffer, Poster::future(number));
        self.engine.requests_mut()[id.index()].note_space(selector.0.space());
        id
    }

    pub(super) fn start_shared_access(
        &mut self,
        place: (PeerId, Remote<'_>),
        verb: Verb,
        buffer: Option<Buffer>,
    ) -> RequestId {
        self.access_owned(place, verb, buffer, Poster::future(0))
    }

    /// Starts a flush of one peer, or of all.
    pub(super) fn start_shared_flush(&mut self, peer: Option<PeerId>) -> RequestId {
        let poster = Poster::future(0);
        let known = peer.map_or(Ok(()), |peer| self.engine.peers().resolve(peer).map(drop));
        match known.and_then(|()| self.engine.flush(peer, poster)) {
            Ok(Begun::Pending(id)) => id,
            outcome => self.engine.requests_mut().add_finished(poster, Status::UNMATCHED, outcome.err(), None),
        }
    }

    pub(super) fn take_ended_peers(&mut self) -> Vec<PeerId> {
        self.engine.requests_mut().take_ended_peers()
    }

    /// A value that changes with each maintenance that the clock brings about.
    pub(super) fn maintenance_mark(&self) -> u64 {
        self.tick
    }

    /// The next request that has finished and has not been taken. Each is given once.
    pub(super) fn next_finished_shared(&mut self) -> Option<RequestId> {
        self.engine.requests_mut().next_for_future()
    }

    pub(super) fn is_finished_shared(&self, id: RequestId) -> bool {
        self.engine.requests().is_finished(id.index())
    }

    /// Frees a finished request.
    pub(super) fn take_shared(&mut self, id: RequestId) -> Completion {
        self.engine.requests_mut().take(id.index())
    }

    /// Cancels a receive, unless it has matched.
    pub(super) fn cancel_shared(&mut self, id: RequestId) {
        self.engine.cancel(id.index());
    }

    /// Frees a finished receive, and gives its message to the next receive that fits.
    pub(super) fn put_back_shared(&mut self, id: RequestId) {
        let space = self.engine.requests()[id.index()].space();
        let completion = self.engine.requests_mut().take(id.index());
        self.engine.put_back(completion, space);
    }

    pub(super) fn spin_time(&self) -> Duration {
        self.context().0.spin
    }

    /// Runs `body`, and also says whether it made progress that may have moved anything.
    pub(super) fn noting_progress<T>(&mut self, body: impl FnOnce(&mut Self) -> T) -> (T, bool) {
        // A poll that moves anything resets the count of idle polls, as maintenance does. Any other poll raises it.
        const MARK: u32 = IDLE_POLLS / 2;
        let idle_polls = std::mem::replace(&mut self.idle_polls, MARK);
        let value = body(self);
        let moved = self.idle_polls < MARK;
        if !moved {
            self.idle_polls = idle_polls;
        }
        (value, moved)
    }
}
