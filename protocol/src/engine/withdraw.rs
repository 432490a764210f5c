//! Taking a buffer back from one unfinished operation, without a word from its peer and without harm to the connection.

use weftline_core::Error;

use super::parts::Parts;
use super::{Engine, finish, stored};
use crate::index::RequestIx;
use crate::message::Space;
use crate::requests::State;
use crate::wire::Frame;

impl Engine {
    /// Ends a request in any state with `error`. Only a transport that holds its buffer can delay the end.
    pub fn withdraw(&mut self, request: RequestIx, error: Error) {
        self.run(|parts| withdraw(parts, request, error));
    }

    /// Frees a blocking receive whose message is arriving, and keeps that message for the next receive that fits.
    /// Returns false, having changed nothing, if the message cannot be kept.
    pub fn interrupt(&mut self, receive: RequestIx, space: Space) -> bool {
        self.run(|parts| stored::interrupt(parts, receive, space))
    }
}

fn withdraw(parts: &mut Parts, request: RequestIx, error: Error) {
    let (send, record) = (parts.requests.id(request).to_wire(), &parts.requests[request]);
    match record.state() {
        // The receiver may have read the bytes already. If it asks for them later, `on_cts` finds no such send.
        State::AwaitingCts => {
            parts.send_control(record.peer(), Frame::Retract { send, label: record.label() });
            finish::give_up(parts, request, error.with_unknown_outcome());
        }
        State::Streaming | State::Staged => finish::abort(parts, request, error.with_unknown_outcome()),
        _ => finish::abort(parts, request, error),
    }
}
