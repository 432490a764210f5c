//! Who is in a group, and the id that its members agree on without a message.

use std::collections::BTreeMap;
use std::sync::{Mutex, OnceLock, PoisonError};

use weftline::{Error, ErrorKind, PeerId, Result, Worker};

use crate::position::{Position, distances};
use crate::wire::{GroupId, MAX_RANKS};

/// How many groups this process has made from each list of workers, by the list's hash and its own rank in it.
static GROUPS_MADE: Mutex<BTreeMap<([u8; 32], usize), u64>> = Mutex::new(BTreeMap::new());

pub struct Members {
    pub id: GroupId,
    pub rank: usize,
    pub peers: Vec<PeerId>,
    /// The ranks that are a power of two ahead or behind. They are connected while the group is made, so that a notice
    /// of failure reaches them without a handshake.
    pub neighbours: Vec<usize>,
    /// The neighbours that are reached through shared memory. They are looked up at the first use.
    in_shared_memory: OnceLock<Vec<usize>>,
}

impl Members {
    /// The members of a new group. Its id is a hash of their names and of how many groups they have made before.
    pub fn of_peers(worker: &mut Worker, peers: &[PeerId]) -> Result<Self> {
        let refuse = |why: &str| Error::new(ErrorKind::Argument, format!("cannot make a group: {why}"));
        if peers.len() > MAX_RANKS {
            return Err(refuse(&format!("it would have {} ranks, and the limit is {MAX_RANKS}", peers.len())));
        }
        let mut sorted = peers.to_vec();
        sorted.sort_unstable();
        if sorted.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(refuse("a worker is twice in the list of members"));
        }
        let own_name = worker.address().id();
        let (mut names, mut rank) = (Vec::new(), None);
        for (at, &peer) in peers.iter().enumerate() {
            let name = worker.endpoint(peer)?.address().id();
            names.extend(name.bits().to_le_bytes());
            if name == own_name {
                rank = Some(at);
            }
        }
        let rank = rank.ok_or_else(|| refuse("this worker is not in the list of members"))?;

        let list = *blake3::hash(&names).as_bytes();
        let mut groups_made = GROUPS_MADE.lock().unwrap_or_else(PoisonError::into_inner);
        let count = groups_made.entry((list, rank)).or_default();
        *count += 1;
        Ok(Self::new(id_from(&[&list, &count.to_le_bytes()]), rank, peers.to_vec()))
    }

    /// The members of the group that the call with this number splits off for `color`. `ranks` includes this rank.
    pub fn subset(&self, number: u64, color: u64, ranks: &[usize]) -> Self {
        let id = id_from(&[&self.id.0.to_le_bytes(), &number.to_le_bytes(), &color.to_le_bytes()]);
        let rank = ranks.iter().position(|&rank| rank == self.rank).expect("a rank has its own color");
        Self::new(id, rank, ranks.iter().map(|&rank| self.peers[rank]).collect())
    }

    fn new(id: GroupId, rank: usize, peers: Vec<PeerId>) -> Self {
        let position = Position::new(peers.len(), rank, 0);
        let both_ways = |distance| [position.ahead(distance), position.behind(distance)];
        let mut neighbours: Vec<_> = distances(peers.len()).flat_map(both_ways).collect();
        neighbours.sort_unstable();
        neighbours.dedup();
        Self { id, rank, peers, neighbours, in_shared_memory: OnceLock::new() }
    }

    pub fn shares_memory_with(&self, neighbour: usize, worker: &mut Worker) -> bool {
        let uses_shm = |&rank: &usize| {
            let lanes = worker.endpoint(self.peers[rank]).map(|endpoint| endpoint.report().lanes);
            lanes.is_ok_and(|lanes| lanes.iter().any(|lane| lane.transport == "shm"))
        };
        let look_up = || self.neighbours.iter().copied().filter(uses_shm).collect();
        self.in_shared_memory.get_or_init(look_up).contains(&neighbour)
    }
}

fn id_from(parts: &[&[u8]]) -> GroupId {
    let [a, b, c, d, ..] = *blake3::hash(&parts.concat()).as_bytes();
    GroupId(u32::from_le_bytes([a, b, c, d]))
}
