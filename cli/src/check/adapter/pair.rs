//! Two workers on one port, which one thread drives.

use anyhow::Result;
use weftline::{Completion, Context, PeerId, RemoteKey, Tag, Worker};

use crate::pattern;

pub struct Pair {
    pub initiator: Worker,
    pub target: Worker,
    /// The target, as the initiator knows it.
    pub peer: PeerId,
}

/// The next completion of `worker`, while `other` makes progress too.
fn finish(worker: &mut Worker, other: &mut Worker) -> Completion {
    loop {
        let moved = worker.progress();
        if let Some(completion) = worker.next_completion() {
            return completion;
        }
        if !(other.progress() | moved) {
            std::thread::yield_now();
        }
    }
}

impl Pair {
    pub fn connect(context: &Context) -> Result<Self> {
        let (mut initiator, target) = (context.worker()?, context.worker()?);
        let mut pair = Self { peer: initiator.add_peer(target.address()), initiator, target };
        pair.carry(8, 0)?;
        Ok(pair)
    }

    /// Sends a message, and verifies it.
    pub fn carry(&mut self, len: usize, seed: u64) -> Result<()> {
        let mut message = vec![0; len];
        pattern::fill(&mut message, seed);
        self.target.recv_owned(Tag(1), vec![0; len], 0);
        self.initiator.send_owned(self.peer, Tag(1), message, 0);
        finish(&mut self.initiator, &mut self.target).result()?;
        let received = finish(&mut self.target, &mut self.initiator);
        received.result()?;
        pattern::verify(&received.into_vec().unwrap_or_default(), len, seed)
    }

    /// Puts `len` bytes at the start of the key's memory.
    pub fn put(&mut self, key: &RemoteKey, len: usize, seed: u64) -> weftline::Result<()> {
        let mut bytes = vec![0; len];
        pattern::fill(&mut bytes, seed);
        self.initiator.put_owned(self.peer, key.at(0), bytes, 0);
        finish(&mut self.initiator, &mut self.target).result().map(drop)
    }

    /// Whether the target's worker has served an access, which then says nothing about the adapter.
    pub fn has_emulated(&mut self) -> Result<bool> {
        Ok(self.initiator.endpoint(self.peer)?.counters().emulated_accesses > 0)
    }

    /// How the initiator's lane posts, as the end of its path says.
    pub fn data_path(&mut self) -> Result<String> {
        let lanes = self.initiator.endpoint(self.peer)?.report().lanes;
        Ok(lanes.first().and_then(|lane| lane.path.splitn(3, ", ").nth(2)).unwrap_or_default().into())
    }
}
