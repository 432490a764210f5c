//! What the engine has yet to ask of its ports.
//!
//! A port reports events from inside its poll, when the engine cannot call any port back. So the engine notes here
//! what it wants done, and carries that out before control returns to the caller.

use std::collections::VecDeque;

use weftline_core::WorkerId;
use weftline_core::transport::ring::Invitation;

use crate::index::{LaneIx, PeerIx, PeerSet, PortIx};
use crate::requests::RequestId;

/// A call to make on a port. Actions run in order, and before any frame is sent.
#[derive(Clone, Copy)]
pub enum Action {
    /// Dial a peer that has no connection, on the first port after the one that has failed.
    Dial {
        peer: PeerIx,
        failed: Option<PortIx>,
    },
    /// Dial on this port for a lane that an open connection lacks.
    Redial {
        peer: PeerIx,
        port: PortIx,
    },
    /// Give up every unfinished connect attempt with this worker.
    StopDialing(WorkerId),
    /// Let the ports free what they remember of this worker.
    Forget(WorkerId),
    /// Send the lane's hello, and start to use the lane if it is its connection's primary.
    SendHello(LaneIx),
    /// Log a connection that has just opened.
    Announce(PeerIx),
    /// Log why a connection has not moved to this port.
    ExplainUpgrade {
        peer: PeerIx,
        port: PortIx,
    },
    /// Tell the callers that were refused why.
    SendRefusals,
    CloseLane(LaneIx),
    /// Take back every buffer that is lent to this peer's lanes or to its replay.
    Reclaim(PeerIx),
    /// Have the transport read a matched message from its sender's memory.
    StartGet(RequestId),
    /// Have the transport let go of this request's buffer.
    StopRma(RequestId),
    /// Copy a share of a message that its receiver is reading.
    Assist {
        send: RequestId,
        invitation: Invitation,
    },
}

#[derive(Default)]
pub struct Agenda {
    actions: VecDeque<Action>,
    /// Peers that have new output.
    ready: PeerSet,
    /// Whether `actions` or `ready` may hold anything.
    has_news: bool,
    /// Actions that could not finish, and peers whose output waits for room. Each poll tries them again.
    unfinished: Vec<Action>,
    blocked: PeerSet,
    /// Whether any of the four may hold anything.
    has_work: bool,
}

impl Agenda {
    /// Whether something was added since the last pump.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.has_news
    }

    /// Whether a poll has anything to do here.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    /// Whether an action waits for something that no descriptor reports.
    pub fn has_actions(&self) -> bool {
        !self.actions.is_empty() || !self.unfinished.is_empty()
    }

    pub fn push(&mut self, action: Action) {
        self.actions.push_back(action);
        self.note_news();
    }

    pub fn mark_ready(&mut self, peer: PeerIx) {
        self.ready.insert(peer);
        self.note_news();
    }

    fn note_news(&mut self) {
        self.has_news = true;
        self.has_work = true;
    }

    pub fn retry_at_next_poll(&mut self, action: Action) {
        self.unfinished.push(action);
        self.has_work = true;
    }

    pub fn mark_blocked(&mut self, peer: PeerIx) {
        self.blocked.insert(peer);
        self.has_work = true;
    }

    /// Makes all that waited for a poll due again.
    pub fn retry(&mut self) {
        while let Some(action) = self.unfinished.pop() {
            self.actions.push_front(action);
        }
        while let Some(peer) = self.blocked.pop() {
            self.ready.insert(peer);
        }
    }

    #[inline]
    pub fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// The next peer to send for. Call it when no action is left.
    pub fn next_ready(&mut self) -> Option<PeerIx> {
        let next = self.ready.pop();
        if next.is_none() {
            self.has_news = false;
            self.has_work = !self.unfinished.is_empty() || !self.blocked.is_empty();
        }
        next
    }
}
