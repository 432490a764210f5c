//! The table of operations, from posting until the caller takes the completion.
//!
//! An id carries its slot's generation, so a stale one, whether from a queue, the caller or the wire,
//! finds nothing.

use std::collections::VecDeque;
use std::ops::Range;

use weftline_core::memory::Registration;
use weftline_core::{Error, Result};

use super::Begun;
use super::access::Errand;
use super::ranges::Ranges;
use super::receive::Received;
use crate::data::Data;
use crate::memory::DeviceKeys;
use crate::message::{Label, Space};
use crate::unwind::contain;
use crate::{Buffer, Completion, Status};

/// An operation's `peer` while it has none.
pub const NO_PEER: u32 = u32::MAX;
const NO_SLOT: u32 = u32::MAX;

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
    /// A one-sided operation that awaits its target's answer.
    Awaiting,
    /// A receive that has not matched.
    Posted,
    /// A receive whose eager message is arriving in pieces.
    Landing,
    /// A receive that awaits chunks.
    Collecting,
    /// A receive or a one-sided operation whose buffer a transport holds.
    Fetching,
    Finished,
}

impl State {
    pub fn is_sending(self) -> bool {
        matches!(self, Self::Queued | Self::Staged | Self::Offered | Self::Withdrawn | Self::Streaming | Self::Awaiting)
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
    /// A shared worker's future.
    Future,
    /// It is dropped.
    Nobody,
}

/// The extra state of a rendezvous, a one-sided operation or a queued active message.
#[derive(Default)]
pub struct Transfer {
    /// The other side's name for its operation.
    pub remote: u64,
    /// The bytes to move, which a short receive cuts.
    pub len: usize,
    /// Sender: lets the peer fetch, through the transport with this wire id.
    pub registration: Option<(u8, Box<dyn Registration>)>,
    /// Sender: what has not been given to a lane, last first.
    pub unsent: Vec<Range<usize>>,
    /// How much of a send has been flushed, of a put sent, or of a get received.
    pub moved: usize,
    pub errand: Option<Errand>,
    /// Present until a device has been asked to carry out the errand.
    pub device_keys: Option<DeviceKeys>,
    pub header: Vec<u8>,
    /// Receiver: what has arrived.
    pub arrived: Ranges,
    /// Receiver: which of the peer's connections made the offer.
    pub connection: u32,
}

pub struct Op {
    generation: u32,
    next_free: u32,
    pub state: State,
    pub owner: Owner,
    pub space: Space,
    pub synchronous: bool,
    /// Of a posted receive: see `Pattern::patient`.
    pub patient: bool,
    /// The peer's index. For a posted receive, the source that it names.
    pub peer: u32,
    pub context: u64,
    /// `Status::UNMATCHED` for a receive that has failed without a message.
    pub status: Status,
    pub data: Data,
    /// May be set before it finishes, when it must first wait for its buffer or for the rest of a message.
    pub error: Option<Error>,
    pub buffer: Option<Buffer>,
    pub transfer: Option<Box<Transfer>>,
}

impl Op {
    /// The label of a send.
    pub fn label(&self) -> Label {
        let header = self.transfer.as_ref().map_or(0, |transfer| transfer.header.len() as u64);
        Label { tag: self.status.tag.0 | header << 32, user_data: self.status.user_data, space: self.space }
    }

    pub fn transfer(&mut self) -> &mut Transfer {
        self.transfer.get_or_insert_default()
    }

    /// Stores part of a received message. A failed callback is remembered and not called again.
    #[inline(always)]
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
    /// The first of a chain of free slots.
    free: u32,
    /// Each slot starts here, so that another worker's ids do not fit.
    first_generation: u32,
    /// Finished operations that belong to the queue, oldest first. Some may have been taken.
    finished: VecDeque<OpId>,
    /// Operations of the open scope, in the order posted. Some may have been taken or disowned.
    scoped: Vec<OpId>,
    for_futures: VecDeque<OpId>,
}

impl Ops {
    pub fn new(first_generation: u32) -> Self {
        Self {
            slots: Vec::new(),
            free: NO_SLOT,
            first_generation,
            finished: VecDeque::new(),
            scoped: Vec::new(),
            for_futures: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub fn create(&mut self, owner: Owner, context: u64) -> (OpId, &mut Op) {
        if self.free as usize >= self.slots.len() {
            self.grow();
        }
        if owner == Owner::Scope && self.scoped.len() == self.scoped.capacity() {
            self.sweep_scoped();
        }
        let op = &mut self.slots[self.free as usize];
        let id = OpId { index: std::mem::replace(&mut self.free, op.next_free), generation: op.generation };
        (op.state, op.owner, op.context, op.peer) = (State::New, owner, context, NO_PEER);
        if owner == Owner::Scope {
            self.scoped.push(id);
        }
        (id, op)
    }

    #[cold]
    fn sweep_scoped(&mut self) {
        self.scoped.retain(|id| self.slots[id.index as usize].generation == id.generation);
        self.scoped.reserve(self.scoped.len().max(64));
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.slots.len() as u32;
        self.slots.push(Op {
            generation: self.first_generation,
            next_free: NO_SLOT,
            state: State::Free,
            owner: Owner::Nobody,
            space: Space::Tagged,
            synchronous: false,
            patient: false,
            peer: NO_PEER,
            context: 0,
            status: Status::UNMATCHED,
            data: Data::default(),
            error: None,
            buffer: None,
            transfer: None,
        });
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

    /// Hands an operation whose buffer is free, and which has no transfer, to its owner.
    #[inline(always)]
    pub fn finish(&mut self, index: u32) {
        let op = &mut self.slots[index as usize];
        op.state = State::Finished;
        match op.owner {
            Owner::Queue => self.finished.push_back(OpId { index, generation: op.generation }),
            Owner::Caller | Owner::Scope => {}
            Owner::Future | Owner::Nobody => self.finish_rarely(index),
        }
    }

    #[inline(never)]
    fn finish_rarely(&mut self, index: u32) {
        if self[index].owner == Owner::Future {
            self.for_futures.push_back(self.id(index))
        } else {
            // Nobody is left to tell of a panic in the buffer's `Drop`, which the panic hook has reported.
            let completion = self.take(index);
            let _ = contain(|| drop(completion));
        }
    }

    /// The next operation of a future that has finished and has not been taken.
    pub fn next_for_future(&mut self) -> Option<OpId> {
        std::iter::from_fn(|| self.for_futures.pop_front())
            .find(|id| self.slots[id.index as usize].generation == id.generation)
    }

    #[inline(always)]
    fn release(&mut self, index: u32) -> &mut Op {
        let op = &mut self.slots[index as usize];
        (op.state, op.generation) = (State::Free, op.generation.wrapping_add(1));
        op.next_free = std::mem::replace(&mut self.free, index);
        op
    }

    /// Frees a finished operation that holds no buffer and is not the queue's, and gives its result.
    #[inline(always)]
    pub fn take_result(&mut self, index: u32) -> Result<Status, Error> {
        let op = self.release(index);
        op.error.take().map_or(Ok(op.status), Err)
    }

    /// Frees a finished operation.
    #[inline(always)]
    pub fn take(&mut self, index: u32) -> Completion {
        let op = self.release(index);
        Completion { context: op.context, status: op.status, error: op.error.take(), buffer: op.buffer.take() }
    }

    /// Takes the oldest finished operation of the queue.
    #[inline(always)]
    pub fn take_oldest(&mut self) -> Option<Completion> {
        loop {
            let id = self.finished.pop_front()?;
            if self.slots[id.index as usize].generation == id.generation {
                return Some(self.take(id.index));
            }
        }
    }

    /// Takes a finished operation of the queue out of its turn.
    pub fn take_early(&mut self, index: u32) -> Completion {
        let completion = self.take(index);
        let waits = |id: &OpId| self.slots[id.index as usize].generation == id.generation;
        if self.finished.len() > 2 * self.slots.len() {
            self.finished.retain(waits);
        }
        completion
    }

    #[inline(always)]
    pub fn has_finished(&mut self) -> bool {
        while let Some(id) = self.finished.front() {
            if self.slots[id.index as usize].generation == id.generation {
                return true;
            }
            self.finished.pop_front();
        }
        false
    }

    /// How many places the open scope has.
    #[inline]
    pub fn scope_len(&self) -> usize {
        self.scoped.len()
    }

    /// The operation in this place of the open scope, if the scope still has it.
    #[inline(always)]
    pub fn scoped(&self, place: usize) -> Option<u32> {
        let id = self.scoped[place];
        let op = &self.slots[id.index as usize];
        (op.generation == id.generation && op.owner == Owner::Scope).then_some(id.index)
    }

    pub fn close_scope(&mut self) {
        self.scoped.clear();
    }
}

/// For the owned form.
impl Ops {
    #[inline(always)]
    pub fn own_receive(&mut self, begun: Result<Begun<Received>>, poster: (Owner, u64), mut buffer: Buffer) -> OpId {
        match begun {
            Ok(Begun::Done((status, error, stored))) => {
                // SAFETY: a vector cannot fail to take bytes, so it has all that fit.
                unsafe { buffer.set_received(stored) };
                self.finished(poster, status, error, Some(buffer))
            }
            // Posting polls nothing, so if this has finished already, it did so without a byte.
            Ok(Begun::Pending(id)) => self.hold(id, buffer),
            Err(error) => self.finished(poster, Status::UNMATCHED, Some(error), Some(buffer)),
        }
    }

    #[inline(always)]
    pub fn hold(&mut self, id: OpId, buffer: Buffer) -> OpId {
        self[id.index].buffer = Some(buffer);
        id
    }

    /// Makes an operation that is over already.
    #[inline(always)]
    pub fn finished(
        &mut self,
        (owner, context): (Owner, u64),
        status: Status,
        error: Option<Error>,
        buffer: Option<Buffer>,
    ) -> OpId {
        let (id, op) = self.create(owner, context);
        debug_assert_eq!(op.state, State::New);
        (op.status, op.error, op.buffer) = (status, error, buffer);
        self.finish(id.index);
        id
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
