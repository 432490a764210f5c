//! Receives that name a socket address, and so follow it to the next worker that listens there.

use weftline::{Pattern, PeerId, Request};

use super::Endpoint;
use super::ops::{Extra, Note};
use super::pieces::KeptPieces;
use crate::domain::Bound;

/// What it takes to post a receive again.
pub struct Directed {
    pub addr: u64,
    pub pattern: Pattern,
    pub pieces: KeptPieces,
    /// Its place in the order of posting.
    pub serial: u64,
    /// Set once the worker has it.
    pub request: Option<Request>,
}

impl Endpoint {
    /// Gives the unmatched receives that name the entry `addr` to its new worker, oldest first.
    pub(super) fn redirect_receives(&mut self, addr: u64, peer: PeerId, bound: &mut Bound) {
        self.multi_recv.redirect(addr, peer);
        let mut moved: Vec<(Note, Box<Directed>)> = Vec::new();
        for (note, extra) in self.ops.iter_mut() {
            if let Extra::Directed(directed) = extra
                && directed.addr == addr
                && directed.request.is_some_and(|request| self.worker.cancel(request))
                && let Extra::Directed(directed) = std::mem::replace(extra, Extra::Unreported)
            {
                moved.push((note, directed));
            }
        }
        moved.sort_by_key(|(_, directed)| directed.serial);
        for (note, directed) in moved {
            let (pattern, pieces) = (directed.pattern.source(peer), directed.pieces.clone());
            self.receive_or_fail(bound, pattern, pieces.get(), note, Extra::Directed(directed));
        }
    }
}
