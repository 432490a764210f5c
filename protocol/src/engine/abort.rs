//! The ways in which an operation ends: finishing, cancelling, aborting, and giving up with its peer.

use weftline_core::{Error, ErrorKind};

use super::{Action, Engine, Owner, State, Verb};
use crate::Status;
use crate::data::Data;
use crate::wire::Frame;

impl Engine {
    /// Ends an operation that is in no queue but by its id, and whose buffer is free once the pump has run.
    pub(super) fn finish(&mut self, index: u32) {
        let op = &mut self.ops[index];
        let errand = op.transfer.take().is_some_and(|transfer| transfer.errand.is_some());
        if errand {
            let peer = &mut self.peers[op.peer as usize];
            peer.accessing -= 1;
            peer.unreported = peer.unreported.take().or(op.error.clone().filter(|_| op.owner == Owner::Nobody));
        }
        if errand || op.state.is_sending() {
            self.peers[op.peer as usize].sending -= 1;
        } else if op.state.is_receiving() {
            self.peers[op.peer as usize].receiving -= 1;
        }
        self.ops.finish(index);
    }

    #[cold]
    pub(super) fn fail(&mut self, index: u32, error: Error) {
        let op = &mut self.ops[index];
        let in_doubt = op.transfer.as_ref().is_some_and(|transfer| {
            let writes = transfer.errand.is_some_and(|errand| !matches!(errand.verb, Verb::Get));
            writes && (op.state == State::Awaiting || transfer.moved > 0)
        });
        op.error.get_or_insert(if in_doubt { error.with_unknown_outcome() } else { error });
        self.finish(index);
    }

    /// Ends a receive that has not matched or a send that has not left. Returns whether it was one.
    pub fn cancel(&mut self, index: u32) -> bool {
        let op = &self.ops[index];
        let untouched = matches!(op.state, State::Posted | State::Queued)
            && op.transfer.as_ref().is_none_or(|transfer| transfer.moved == 0);
        if untouched {
            self.give_up(index, Error::new(ErrorKind::Cancelled, "the operation was cancelled"));
        }
        untouched
    }

    /// Ends an operation in any state while its peer goes on, and tells the peer what it needs to know.
    /// An offered send lives on without its buffer or its owner.
    pub fn abort(&mut self, index: u32, error: Error) {
        let op = &mut self.ops[index];
        let peer = op.peer;
        match op.state {
            State::Offered => {
                (op.state, op.owner, op.data, op.transfer) = (State::Withdrawn, Owner::Nobody, Data::default(), None);
                return;
            }
            State::Streaming => {
                let receive = op.transfer().remote;
                self.tell(peer, Frame::Withdrawn { receive });
            }
            State::Collecting => {
                let send = op.transfer().remote;
                self.tell(peer, Frame::Done { send });
            }
            _ => {}
        }
        self.give_up(index, error);
    }

    /// Ends an operation in any state, without a word to its peer. A fetch first has to let go of the buffer.
    pub(super) fn give_up(&mut self, index: u32, error: Error) {
        let (id, op) = (self.ops.id(index), &mut self.ops[index]);
        let peer = op.peer;
        match op.state {
            State::Free | State::New | State::Finished => return,
            State::Fetching => {
                op.error.get_or_insert(error);
                return self.actions.push_back(Action::StopFetch { op: id });
            }
            State::Posted => {
                op.status = Status::UNMATCHED;
                self.posted.remove(index);
            }
            State::Staged => self.actions.push_back(Action::Reclaim { peer }),
            State::Streaming => self.stop_streaming(peer, id),
            State::Queued
            | State::Awaiting
            | State::Offered
            | State::Withdrawn
            | State::Landing
            | State::Collecting => {}
        }
        self.fail(index, error);
    }
}
