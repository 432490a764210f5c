//! The table of operations, from posting until the caller takes the completion.
//!
//! An id carries its slot's generation, so a stale one, whether from a queue, the caller or the wire,
//! finds nothing.

use std::ops::Range;

use weftline_core::Error;
use weftline_core::memory::Registration;

use super::ranges::Ranges;
use crate::data::Data;
use crate::matching::links::{Links, NONE};
use crate::message::{Label, Space};
use crate::{Buffer, Completion, Status};

/// An operation's `peer` while it has none.
pub const NO_PEER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OpId {
    pub index: u32,
    generation: u32,
}

impl OpId {
    pub fn to_wire(self) -> u64 {
        u64::from(self.generation) << 32 | u64::from(self.index)
    }

    pub fn from_wire(word: u64) -> Self {
        Self { index: word as u32, generation: (word >> 32) as u32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Free,
    /// Just made, and in no queue.
    New,
    /// A send in its peer's queue.
    Queued,
    /// A send that a lane has accepted and not flushed.
    Staged,
    /// A send whose envelope is with the peer.
    Offered,
    /// An offered send that was aborted. It has no data, and waits only to tell the receiver.
    Withdrawn,
    /// An accepted send whose chunks are going out.
    Streaming,
    /// A receive that has not matched.
    Posted,
    /// A receive whose eager message is arriving in pieces.
    Landing,
    /// A receive that awaits chunks.
    Collecting,
    /// A receive whose buffer a transport holds, to fetch into it.
    Fetching,
    Finished,
}

impl State {
    pub fn is_sending(self) -> bool {
        matches!(self, Self::Queued | Self::Staged | Self::Offered | Self::Withdrawn | Self::Streaming)
    }

    pub fn is_receiving(self) -> bool {
        matches!(self, Self::Landing | Self::Collecting | Self::Fetching)
    }
}

/// Who takes the completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// It joins the worker's queue.
    Queue,
    /// A blocking call that is on the stack.
    Caller,
    /// The open scope.
    Scope,
    /// It is dropped.
    Nobody,
}

/// The extra state of a rendezvous.
#[derive(Default)]
pub struct Transfer {
    /// The other side's name for its operation.
    pub remote: u64,
    /// The bytes to move, which a short receive cuts.
    pub len: usize,
    /// Sender: lets the peer fetch.
    pub registration: Option<Box<dyn Registration>>,
    /// Sender: what has not been given to a lane, last first.
    pub unsent: Vec<Range<usize>>,
    /// Sender: how much has been flushed.
    pub flushed: usize,
    /// Receiver: what has arrived.
    pub arrived: Ranges,
    /// Receiver: which of the peer's connections made the offer.
    pub connection: u32,
}

pub struct Op {
    generation: u32,
    pub state: State,
    pub owner: Owner,
    pub space: Space,
    pub synchronous: bool,
    /// The peer's index. For a posted receive, the source that it names.
    pub peer: u32,
    pub context: u64,
    pub status: Option<Status>,
    pub data: Data,
    /// May be set before it finishes, when it must first wait for its buffer or for the rest of a message.
    pub error: Option<Error>,
    pub buffer: Option<Buffer>,
    pub transfer: Option<Box<Transfer>>,
}

impl Op {
    /// The label of a send.
    pub fn label(&self) -> Label {
        let (tag, user_data) = self.status.map_or((0, None), |status| (status.tag.0, status.user_data));
        Label { tag, user_data, space: self.space }
    }

    pub fn transfer(&mut self) -> &mut Transfer {
        self.transfer.get_or_insert_default()
    }

    /// Stores part of a received message. A failed callback is remembered and not called again.
    #[inline]
    pub fn store(&mut self, offset: usize, bytes: &[u8]) {
        if self.error.is_none()
            && let Err(error) = self.data.write(offset, bytes)
        {
            self.error = Some(error);
        }
    }
}

pub struct Ops {
    slots: Vec<Op>,
    free: Vec<u32>,
    /// Each slot starts here, so that another worker's ids do not fit.
    first_generation: u32,
    links: Links,
    /// Finished operations that belong to the queue.
    finished: u32,
    /// Operations of the open scope, finished or not.
    scoped: u32,
}

impl Ops {
    pub fn new(first_generation: u32) -> Self {
        let links = Links::default();
        Self { slots: Vec::new(), free: Vec::new(), first_generation, links, finished: NONE, scoped: NONE }
    }

    #[inline]
    pub fn create(&mut self, owner: Owner, context: u64) -> (OpId, &mut Op) {
        let index = self.free.pop().unwrap_or_else(|| self.grow());
        if owner == Owner::Scope {
            self.links.push(&mut self.scoped, index);
        }
        let op = &mut self.slots[index as usize];
        (op.state, op.owner, op.context, op.peer) = (State::New, owner, context, NO_PEER);
        (OpId { index, generation: op.generation }, op)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.slots.push(Op {
            generation: self.first_generation,
            state: State::Free,
            owner: Owner::Nobody,
            space: Space::Tagged,
            synchronous: false,
            peer: NO_PEER,
            context: 0,
            status: None,
            data: Data::default(),
            error: None,
            buffer: None,
            transfer: None,
        });
        self.free.reserve(self.slots.len());
        self.slots.len() as u32 - 1
    }

    #[inline]
    pub fn get(&mut self, id: OpId) -> Option<&mut Op> {
        self.slots.get_mut(id.index as usize).filter(|op| op.generation == id.generation && op.state != State::Free)
    }

    /// The operation `id`, if it is `peer`'s and in `state`.
    #[inline]
    pub fn get_if(&mut self, id: OpId, peer: u32, state: State) -> Option<&mut Op> {
        self.get(id).filter(|op| op.peer == peer && op.state == state)
    }

    #[inline]
    pub fn id(&self, index: u32) -> OpId {
        OpId { index, generation: self.slots[index as usize].generation }
    }

    pub fn indices(&self) -> Range<u32> {
        0..self.slots.len() as u32
    }

    /// Hands an operation whose buffer is free to its owner.
    #[inline]
    pub fn finish(&mut self, index: u32) {
        let op = &mut self.slots[index as usize];
        op.state = State::Finished;
        op.transfer = None;
        match op.owner {
            Owner::Queue => self.links.push(&mut self.finished, index),
            Owner::Caller | Owner::Scope => {}
            Owner::Nobody => drop(self.take(index)),
        }
    }

    /// Frees a finished operation.
    #[inline]
    pub fn take(&mut self, index: u32) -> Completion {
        let op = &mut self.slots[index as usize];
        match op.owner {
            Owner::Queue => self.links.remove(&mut self.finished, index),
            Owner::Scope => self.links.remove(&mut self.scoped, index),
            Owner::Caller | Owner::Nobody => {}
        }
        op.state = State::Free;
        op.generation = op.generation.wrapping_add(1);
        self.free.push(index);
        Completion { context: op.context, status: op.status.take(), error: op.error.take(), buffer: op.buffer.take() }
    }

    /// Lets an unfinished operation that no longer touches its buffer outlive its scope.
    pub fn disown(&mut self, index: u32) {
        if std::mem::replace(&mut self.slots[index as usize].owner, Owner::Nobody) == Owner::Scope {
            self.links.remove(&mut self.scoped, index);
        }
    }

    #[inline]
    pub fn oldest_finished(&self) -> Option<u32> {
        (self.finished != NONE).then_some(self.finished)
    }

    pub fn scoped(&self) -> impl Iterator<Item = u32> {
        self.links.iter(self.scoped)
    }
}

impl std::ops::Index<u32> for Ops {
    type Output = Op;

    #[inline]
    fn index(&self, index: u32) -> &Op {
        &self.slots[index as usize]
    }
}

impl std::ops::IndexMut<u32> for Ops {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut Op {
        &mut self.slots[index as usize]
    }
}
