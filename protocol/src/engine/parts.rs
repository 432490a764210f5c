//! The owners of a worker's protocol state. Each keeps its own invariant behind private fields, and the protocols
//! combine them.

use weftline_core::transport::Urgency;

use crate::agenda::{Action, Agenda};
use crate::connection::{Effect, Event, LaneTable};
use crate::credit::Budget;
use crate::events::Events;
use crate::index::PeerIx;
use crate::log::Warnings;
use crate::matcher::Matcher;
use crate::peers::PeerTable;
use crate::pool::Pool;
use crate::ports::Local;
use crate::registry::{LearnedKeys, Views};
use crate::requests::{Poster, Requests};
use crate::timers::Timers;
use crate::wire::Frame;

pub struct Parts {
    pub local: Local,
    pub peers: PeerTable,
    pub lanes: LaneTable,
    pub requests: Requests,
    pub matcher: Matcher,
    pub pool: Pool,
    pub budget: Budget,
    pub views: Views,
    pub learned_keys: LearnedKeys,
    pub timers: Timers,
    pub agenda: Agenda,
    pub events: Events,
    pub warnings: Warnings,
    /// The urgency of an operation whose call does not block. It is `Later` only inside the caller's batch.
    pub posting_urgency: Urgency,
    /// Whether an operation has been left unfinished since the last batch ended, so that a port may hold its frame.
    pub has_held_frames: bool,
}

impl Parts {
    pub fn new(local: Local) -> Self {
        let worker = local.address().id();
        Self {
            peers: PeerTable::new(worker),
            lanes: LaneTable::default(),
            requests: Requests::new(worker.bits() as u32),
            matcher: Matcher::default(),
            pool: Pool::default(),
            budget: Budget::new(local.context().0.receive_budget),
            views: Views::default(),
            learned_keys: LearnedKeys::default(),
            timers: Timers::default(),
            agenda: Agenda::default(),
            events: Events::default(),
            warnings: Warnings::default(),
            posting_urgency: Urgency::Now,
            has_held_frames: false,
            local,
        }
    }

    /// How soon the frames of a new operation must leave.
    #[inline(always)]
    pub fn urgency_for(&self, poster: Poster) -> Urgency {
        if poster.is_blocking() { Urgency::Now } else { self.posting_urgency }
    }

    /// Queues a control frame, unless the connection is not open, so that our goodbye may be ahead of it.
    pub fn send_control(&mut self, peer: PeerIx, frame: Frame) {
        let connection = &mut self.peers[peer].connection;
        // Every rendezvous ends its reading with one of these two.
        if let Frame::Fin { send } | Frame::Cts { send, .. } = frame {
            connection.rx.piece_keys().forget(send);
        }
        if connection.lifecycle.is_open() {
            connection.outbox.push_control(frame);
            self.agenda.mark_ready(peer);
        }
    }

    /// Starts to dial a peer at its first use.
    #[inline]
    pub fn use_peer(&mut self, peer: PeerIx) {
        let lifecycle = &mut self.peers[peer].connection.lifecycle;
        if lifecycle.is_idle()
            && let Effect::Dial { failed } = lifecycle.handle(Event::Use, self.timers.now())
        {
            self.agenda.push(Action::Dial { peer, failed });
        }
    }
}
