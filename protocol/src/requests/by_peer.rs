//! Each peer's unfinished requests, so that nothing about one peer has to look at another's.

use std::collections::BTreeMap;

use weftline_core::Error;

use super::record::{Owner, Record, Role, State};
use crate::index::{PeerIx, RequestIx};

/// What a reply costs beyond its bytes: its record, and its place in the send queue.
const REPLY_OVERHEAD: usize = 256;

/// The unfinished requests that are bound to one peer. Posted receives are not: the matcher has those.
#[derive(Default)]
pub struct PeerRequests {
    all: Vec<RequestIx>,
    outgoing: usize,
    rma: usize,
    started_rma: usize,
    fences: usize,
    reply_bytes: usize,
    /// Whether `ByPeer::sending` has this peer.
    is_listed: bool,
}

impl PeerRequests {
    pub fn all(&self) -> &[RequestIx] {
        &self.all
    }

    /// How many are sends, one-sided operations or barriers.
    pub fn outgoing(&self) -> usize {
        self.outgoing
    }

    /// How many are one-sided operations.
    pub fn rma(&self) -> usize {
        self.rma
    }

    /// How many of those have left the send queue.
    pub fn started_rma(&self) -> usize {
        self.started_rma
    }

    /// Whether a fence waits, so that a new one-sided operation must queue behind it.
    pub fn is_fenced(&self) -> bool {
        self.fences > 0
    }

    /// The memory that handlers' replies hold.
    pub fn reply_bytes(&self) -> usize {
        self.reply_bytes
    }
}

#[derive(Default)]
pub(super) struct ByPeer {
    peers: Vec<PeerRequests>,
    /// Every peer that has outgoing requests, and some that have had.
    sending: Vec<PeerIx>,
    /// One-sided operations to all peers.
    rma: usize,
    /// For each peer, the first error since its last flush of a one-sided operation that has no completion.
    unreported: BTreeMap<PeerIx, Error>,
}

impl ByPeer {
    #[inline]
    pub fn get(&self, peer: PeerIx) -> &PeerRequests {
        static NONE: PeerRequests = PeerRequests {
            all: Vec::new(),
            outgoing: 0,
            rma: 0,
            started_rma: 0,
            fences: 0,
            reply_bytes: 0,
            is_listed: false,
        };
        self.peers.get(peer.get()).unwrap_or(&NONE)
    }

    pub fn rma(&self) -> usize {
        self.rma
    }

    /// Lists a request under the peer that its status names.
    #[inline(always)]
    pub fn bind(&mut self, index: RequestIx, record: &mut Record, role: Role) {
        if record.peer().get() >= self.peers.len() {
            self.peers.resize_with(record.peer().get() + 1, PeerRequests::default);
        }
        let peer = &mut self.peers[record.peer().get()];
        record.role = role;
        record.link = peer.all.len() as u32;
        peer.all.push(index);
        peer.outgoing += usize::from(role != Role::Receive);
        if role != Role::Receive && !peer.is_listed {
            peer.is_listed = true;
            self.sending.push(record.peer());
        }
        if role == Role::Rma {
            peer.rma += 1;
            self.rma += 1;
        } else if role == Role::Reply {
            peer.reply_bytes += record.status.len + REPLY_OVERHEAD;
        } else if role == Role::Fence {
            peer.fences += 1;
        }
    }

    /// Moves a one-sided operation out of the state `Queued`, or back into it.
    pub fn move_rma(&mut self, record: &mut Record, state: State) {
        let started = &mut self.peers[record.peer().get()].started_rma;
        *started = *started + usize::from(state != State::Queued) - usize::from(record.state != State::Queued);
        record.state = state;
    }

    pub fn peers_with_outgoing(&mut self) -> Vec<PeerIx> {
        self.sending.retain(|peer| {
            let requests = &mut self.peers[peer.get()];
            requests.is_listed = requests.outgoing > 0;
            requests.is_listed
        });
        self.sending.clone()
    }

    /// Takes a request off its peer's list, if it is on one.
    #[inline(always)]
    pub fn unbind(&mut self, index: RequestIx, records: &mut [Record]) {
        let record = &mut records[index.get()];
        let role = std::mem::replace(&mut record.role, Role::Unbound);
        if role == Role::Unbound {
            return;
        }
        let peer = &mut self.peers[record.peer().get()];
        peer.outgoing -= usize::from(role != Role::Receive);
        if role == Role::Rma {
            peer.rma -= 1;
            peer.started_rma -= usize::from(record.state != State::Queued);
            self.rma -= 1;
            if let (Owner::Nobody, Some(error)) = (record.owner, &record.error) {
                self.unreported.entry(record.peer()).or_insert_with(|| error.clone());
            }
        } else if role == Role::Reply {
            peer.reply_bytes -= record.status.len + REPLY_OVERHEAD;
        } else if role == Role::Fence {
            peer.fences -= 1;
        }
        let place = record.link;
        peer.all.swap_remove(place as usize);
        if let Some(moved) = peer.all.get(place as usize) {
            records[moved.get()].link = place;
        }
    }

    pub fn take_unreported(&mut self, peer: PeerIx) -> Option<Error> {
        self.unreported.remove(&peer)
    }

    pub fn take_all_unreported(&mut self) -> Option<Error> {
        std::mem::take(&mut self.unreported).into_values().next()
    }

    pub fn forget(&mut self, peer: PeerIx) {
        self.unreported.remove(&peer);
        if let Some(requests) = self.peers.get_mut(peer.get()) {
            requests.all.shrink_to_fit();
        }
    }
}
