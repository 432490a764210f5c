//! The peer table: adding a peer, finding it by its id, and forgetting it.
//!
//! A forgotten peer's place is used again, under another id, once no transport holds a buffer of its requests.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};
use weftline_core::memory::Directory;
use weftline_core::{Address, Error, ErrorKind, Result, WorkerId};

use crate::connection::{Connection, Epochs};
use crate::index::PeerIx;
use crate::message::PeerId;
use crate::registry::OwnerId;

/// How many forgotten peers leave their last epoch behind, so that their old connection cannot start over.
const MAX_FORGOTTEN: usize = 1024;

/// What an endpoint has done since its peer was added. [`LaneReport`](crate::LaneReport) has the frames and bytes of
/// each lane.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Counters {
    /// Sends whose envelope went ahead of their bytes, for their size or for want of credit.
    pub rendezvous_sends: u64,
    /// Messages that arrived before their receive.
    pub unexpected_messages: u64,
    /// How often this side ran out of credit and asked for more.
    pub credit_asks: u64,
    /// One-sided operations that were loads and stores.
    pub mapped_accesses: u64,
    /// Puts and gets that were copied straight to or from the target's process.
    pub copied_accesses: u64,
    /// One-sided operations that a device carried out.
    pub native_accesses: u64,
    /// One-sided operations that the target served.
    pub emulated_accesses: u64,
    /// Sends and one-sided operations that are unfinished now.
    pub unfinished: u64,
}

/// Something that [`Counters`] counts.
#[derive(Clone, Copy)]
pub enum Counted {
    RendezvousSend,
    UnexpectedMessage,
    CreditRequest,
    MappedAccess,
    CopiedAccess,
    NativeAccess,
    EmulatedAccess,
}

pub struct Peer {
    id: PeerId,
    pub connection: Connection,
    address: Address,
    /// The caller's number for it, such as a rank.
    context: Option<u64>,
    /// The peer's context, once it has been found to own some memory that is mapped here.
    memory_owner: OwnerId,
    /// The registered memory of the peer's context, if that is within reach; `None` until that has been tried.
    directory: Option<Option<Box<dyn Directory>>>,
    counters: Counters,
    /// Whether the caller can have its id.
    is_known: bool,
}

impl Peer {
    fn new(id: PeerId, address: Address, epochs: Epochs) -> Self {
        Self {
            id,
            connection: Connection::new(id.index, epochs),
            address,
            context: None,
            memory_owner: OwnerId::UNKNOWN,
            directory: None,
            counters: Counters::default(),
            is_known: false,
        }
    }

    #[inline(always)]
    pub fn id(&self) -> PeerId {
        self.id
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Takes the address that a handshake has proven, which has the hints that a 64-byte name lacks.
    pub fn learn_address(&mut self, whole: Address) {
        debug_assert_eq!(whole.id(), self.address.id());
        self.address = whole;
    }

    pub fn context(&self) -> Option<u64> {
        self.context
    }

    pub fn set_context(&mut self, context: u64) {
        self.context = Some(context);
    }

    #[inline(always)]
    pub fn memory_owner(&self) -> OwnerId {
        self.memory_owner
    }

    pub fn set_memory_owner(&mut self, owner: OwnerId) {
        self.memory_owner = owner;
    }

    /// The peer's directory, which `open` is asked for until it gives an answer.
    pub fn directory(
        &mut self,
        open: impl FnOnce(&Address) -> Option<Option<Box<dyn Directory>>>,
    ) -> Option<&mut (dyn Directory + 'static)> {
        if self.directory.is_none() {
            self.directory = open(&self.address);
        }
        self.directory.as_mut()?.as_deref_mut()
    }

    pub fn is_known(&self) -> bool {
        self.is_known
    }

    /// Notes that the caller has been given this peer's id.
    pub fn make_known(&mut self) -> PeerId {
        self.is_known = true;
        self.id
    }

    pub fn counters(&self) -> Counters {
        self.counters
    }

    #[inline(always)]
    pub fn count(&mut self, what: Counted) {
        *match what {
            Counted::RendezvousSend => &mut self.counters.rendezvous_sends,
            Counted::UnexpectedMessage => &mut self.counters.unexpected_messages,
            Counted::CreditRequest => &mut self.counters.credit_asks,
            Counted::MappedAccess => &mut self.counters.mapped_accesses,
            Counted::CopiedAccess => &mut self.counters.copied_accesses,
            Counted::NativeAccess => &mut self.counters.native_accesses,
            Counted::EmulatedAccess => &mut self.counters.emulated_accesses,
        } += 1;
    }
}

/// How errors name a peer.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.context {
            Some(context) => write!(f, "peer {context} (worker {})", self.address.id()),
            None => write!(f, "worker {}", self.address.id()),
        }
    }
}

pub struct PeerTable {
    peers: Vec<Peer>,
    by_worker: HashMap<WorkerId, PeerIx>,
    /// The places of forgotten peers, oldest first.
    vacant: VecDeque<PeerIx>,
    /// The last peers to be forgotten, each with its last epoch, oldest first.
    forgotten: VecDeque<(WorkerId, u64)>,
    /// The last epoch that any connection of this worker has taken.
    epoch: u64,
    /// Goes into each id, so that another worker's ids do not fit.
    own_bits: u32,
    /// Set while the worker is dropped: it takes no new connections.
    is_leaving: bool,
}

impl PeerTable {
    pub fn new(own: WorkerId) -> Self {
        Self {
            peers: Vec::new(),
            by_worker: HashMap::new(),
            vacant: VecDeque::new(),
            forgotten: VecDeque::new(),
            epoch: 0,
            own_bits: (own.bits() >> 32) as u32,
            is_leaving: false,
        }
    }

    /// How many peers have not been forgotten.
    pub fn len(&self) -> usize {
        self.by_worker.len()
    }

    pub fn indices(&self) -> impl Iterator<Item = PeerIx> + use<> {
        (0..self.peers.len()).map(PeerIx::new)
    }

    pub fn find(&self, worker: WorkerId) -> Option<PeerIx> {
        self.by_worker.get(&worker).copied()
    }

    /// The peer `id`, unless it was forgotten or is another worker's.
    #[inline(always)]
    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.peers.get(id.index.get()).filter(|peer| peer.id.check == id.check)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        self.peers.get_mut(id.index.get()).filter(|peer| peer.id.check == id.check)
    }

    /// The peer in this place, if the table has that place.
    #[inline(always)]
    pub fn at(&mut self, index: PeerIx) -> Option<&mut Peer> {
        self.peers.get_mut(index.get())
    }

    #[inline(always)]
    pub fn resolve(&self, id: PeerId) -> Result<PeerIx> {
        self.get(id).map(|_| id.index).ok_or_else(unknown_peer)
    }

    #[inline(always)]
    pub fn is_open(&self, id: PeerId) -> bool {
        let Some(peer) = self.peers.get(id.index.get()) else { return false };
        peer.id.check == id.check && peer.connection.lifecycle.is_open()
    }

    /// The peer at `address`, which is added if it is new. `is_unused` says whether no request names a vacant place.
    pub fn find_or_add(&mut self, address: &Address, is_unused: impl Fn(PeerIx) -> bool) -> PeerIx {
        if let Some(index) = self.find(address.id()) {
            return index;
        }
        let earlier = self.forgotten.iter().rev().find(|(worker, _)| *worker == address.id());
        let ended = earlier.map_or(0, |(_, epoch)| *epoch);
        let epochs = Epochs::new(self.next_epoch(), ended);
        let vacancy = self.vacant.iter().position(|&index| is_unused(index));
        let index = match vacancy.and_then(|place| self.vacant.remove(place)) {
            Some(index) => {
                self[index] = Peer::new(self[index].id.successor(), address.clone(), epochs);
                index
            }
            None => {
                let index = PeerIx::new(self.peers.len());
                let id = PeerId { index, check: self.own_bits ^ address.id().bits() as u32 };
                self.peers.push(Peer::new(id, address.clone(), epochs));
                index
            }
        };
        self.by_worker.insert(address.id(), index);
        index
    }

    /// Makes the id of a peer that has no connection invalid.
    pub fn forget(&mut self, index: PeerIx) {
        let peer = &mut self.peers[index.get()];
        let (worker, ended) = (peer.address.id(), peer.connection.epochs.ended());
        peer.id = peer.id.successor();
        peer.directory = None;
        if ended != 0 {
            if self.forgotten.len() == MAX_FORGOTTEN {
                self.forgotten.pop_front();
            }
            self.forgotten.push_back((worker, ended));
        }
        self.by_worker.remove(&worker);
        self.vacant.push_back(index);
    }

    fn next_epoch(&mut self) -> u64 {
        self.epoch += 1;
        self.epoch
    }

    /// Gives the peer's next connection a new epoch.
    pub fn advance_epoch(&mut self, index: PeerIx) {
        let next = self.next_epoch();
        self[index].connection.epochs.advance(next);
    }

    pub fn start_leaving(&mut self) {
        self.is_leaving = true;
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving
    }
}

#[cold]
pub fn unknown_peer() -> Error {
    Error::new(ErrorKind::Argument, "the peer was forgotten, or its id belongs to another worker")
}

impl Index<PeerIx> for PeerTable {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, index: PeerIx) -> &Peer {
        &self.peers[index.get()]
    }
}

impl IndexMut<PeerIx> for PeerTable {
    #[inline(always)]
    fn index_mut(&mut self, index: PeerIx) -> &mut Peer {
        &mut self.peers[index.get()]
    }
}

const _: () = assert!(size_of::<Peer>() <= 896, "an idle peer must cost under 1 KiB, with its place in the maps");
