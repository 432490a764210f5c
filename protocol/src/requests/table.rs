//! The table of requests, from posting until the owner takes the completion.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use weftline_core::memory::{Region, copy};
use weftline_core::{Error, Result};

use super::by_peer::{ByPeer, PeerRequests};
use super::handle::Begun;
use super::record::{Owner, Poster, Record, RequestId, Role, State};
use super::transfer::{ReceiveTransfer, RmaTransfer, SendTransfer, Transfer};
use crate::buffer::Buffer;
use crate::completion::Completion;
use crate::data::Data;
use crate::index::{PeerIx, RequestIx};
use crate::message::{PeerId, SendOptions, Status};
use crate::unwind::contain;

/// A receive that was over at once.
pub struct Received {
    pub status: Status,
    pub error: Option<Error>,
    /// The bytes that were written to its buffer.
    pub stored: usize,
}

pub struct Requests {
    records: Vec<Record>,
    /// The first of a chain of free records, which ends with an index past the table.
    free: u32,
    /// Each record's generation starts here, so that another worker's ids do not fit.
    first_generation: u32,
    by_peer: ByPeer,
    /// The completion queue, oldest first. Some of its requests may have been taken out of turn.
    completed: VecDeque<RequestId>,
    /// The requests of the open scope, in the order posted. Some may have been taken or withdrawn.
    scoped: Vec<RequestId>,
    /// Finished requests of futures, whose tasks have yet to be woken.
    for_futures: VecDeque<RequestId>,
    /// The requests that the matcher owns.
    parked: Vec<RequestIx>,
    /// Buffers of finished requests that nobody owns, to which a lane may point until the agenda has been carried out.
    retired: Vec<Buffer>,
    /// The peers whose connections have ended since the last `take_ended_peers`. None is noted before its first call.
    ended_peers: Option<Vec<PeerId>>,
}

/// Posting.
impl Requests {
    pub fn new(first_generation: u32) -> Self {
        Self {
            records: Vec::new(),
            free: u32::MAX,
            first_generation,
            by_peer: ByPeer::default(),
            completed: VecDeque::new(),
            scoped: Vec::new(),
            for_futures: VecDeque::new(),
            parked: Vec::new(),
            retired: Vec::new(),
            ended_peers: None,
        }
    }

    #[inline(always)]
    fn add(&mut self, poster: Poster, state: State) -> (RequestId, &mut Record, &mut ByPeer) {
        if poster.owner == Owner::Scope && self.scoped.len() == self.scoped.capacity() {
            self.sweep_scoped();
        }
        // As a loop, it spares the bounds check that follows.
        while self.free as usize >= self.records.len() {
            self.grow();
        }
        let index = RequestIx::new(self.free as usize);
        let record = &mut self.records[index.get()];
        self.free = record.link;
        record.state = state;
        record.owner = poster.owner;
        record.context = poster.context;
        let id = RequestId::new(index, record.generation);
        if poster.owner == Owner::Scope {
            self.scoped.push(id);
        }
        (id, record, &mut self.by_peer)
    }

    #[cold]
    fn grow(&mut self) {
        self.free = self.records.len() as u32;
        self.records.push(Record::free(self.first_generation, u32::MAX));
    }

    #[cold]
    fn sweep_scoped(&mut self) {
        self.scoped.retain(|id| self.records[id.index().get()].generation == id.generation());
        self.scoped.reserve(self.scoped.len().max(64));
    }

    /// Adds a receive that has not matched.
    #[inline(always)]
    pub fn add_receive(&mut self, poster: Poster, data: Data, patient: bool) -> RequestId {
        let (id, record, _) = self.add(poster, State::Posted);
        record.data = data;
        record.patient = patient;
        id
    }

    /// Adds a send for its peer's send queue. One that nobody owns is a handler's reply.
    #[inline(always)]
    pub fn add_send(&mut self, poster: Poster, to: PeerId, options: &SendOptions<'_>, data: Data) -> RequestId {
        let (id, record, by_peer) = self.add(poster, State::Queued);
        record.status = Status::new(to, &options.label, data.len());
        record.space = options.label.space;
        record.mode = options.mode;
        record.data = data;
        if !options.header.is_empty() {
            record.transfer = Some(Box::new(Transfer::Send(SendTransfer::with_header(options.header))));
        }
        by_peer.bind(id.index(), record, if poster.owner == Owner::Nobody { Role::Reply } else { Role::Send });
        id
    }

    /// Adds a send whose frame a lane has staged.
    #[inline(always)]
    pub fn add_staged_send(&mut self, poster: Poster, status: Status) -> RequestId {
        let (id, record, by_peer) = self.add(poster, State::Staged);
        record.status = status;
        by_peer.bind(id.index(), record, Role::Send);
        id
    }

    /// Adds a one-sided operation for its peer's send queue.
    pub fn add_rma(&mut self, poster: Poster, status: Status, data: Data, rma: RmaTransfer) -> RequestId {
        let (id, record, by_peer) = self.add(poster, State::Queued);
        record.status = status;
        record.data = data;
        record.transfer = Some(Box::new(Transfer::Rma(rma)));
        by_peer.bind(id.index(), record, Role::Rma);
        id
    }

    /// Adds a barrier for its peer's send queue. One that nobody owns is a fence.
    pub fn add_barrier(&mut self, poster: Poster, to: PeerId) -> RequestId {
        let (id, record, by_peer) = self.add(poster, State::Queued);
        record.status = Status { peer: to, ..Status::UNMATCHED };
        by_peer.bind(id.index(), record, if poster.owner == Owner::Nobody { Role::Fence } else { Role::Flush });
        id
    }

    /// Adds a request that finishes when this many others, which are posted as its parts, have.
    pub fn add_whole(&mut self, poster: Poster, parts: usize) -> RequestId {
        let (id, record, _) = self.add(poster, State::AwaitingParts);
        record.status = Status { len: parts, ..Status::UNMATCHED };
        id
    }

    /// Adds a request that is over already.
    #[inline(always)]
    pub fn add_finished(
        &mut self,
        poster: Poster,
        status: Status,
        error: Option<Error>,
        buffer: Option<Buffer>,
    ) -> RequestId {
        let (id, record, _) = self.add(poster, State::Finished);
        record.status = status;
        record.error = error;
        record.buffer = buffer;
        self.hand_to_owner(id.index());
        id
    }

    /// Has an unfinished request keep the buffer that its data points into.
    #[inline(always)]
    pub fn hold(&mut self, id: RequestId, buffer: Option<Buffer>) -> RequestId {
        self[id.index()].buffer = buffer;
        id
    }

    /// Makes a request of an owned receive, however it began.
    #[inline(always)]
    pub fn own_receive(&mut self, begun: Result<Begun<Received>>, poster: Poster, mut buffer: Buffer) -> RequestId {
        match begun {
            Ok(Begun::Done(Received { status, error, stored })) => {
                // SAFETY: a vector cannot fail to take bytes, so it has all that fit.
                unsafe { buffer.set_received(stored) };
                self.add_finished(poster, status, error, Some(buffer))
            }
            // Posting polls no port, so a request that has finished already did so without a byte.
            Ok(Begun::Pending(id)) => self.hold(id, Some(buffer)),
            Err(error) => self.add_finished(poster, Status::UNMATCHED, Some(error), Some(buffer)),
        }
    }
}

/// Looking up.
impl Requests {
    #[inline]
    pub fn get(&mut self, id: RequestId) -> Option<&mut Record> {
        let record = self.records.get_mut(id.index().get());
        record.filter(|record| record.generation == id.generation() && record.state != State::Free)
    }

    /// The request `id`, if it is bound to `peer` and is in `state`.
    #[inline]
    pub fn get_if(&mut self, id: RequestId, peer: PeerIx, state: State) -> Option<&mut Record> {
        debug_assert!(!matches!(state, State::Free | State::Posted));
        let record = self.records.get_mut(id.index().get());
        record.filter(|record| record.generation == id.generation() && record.state == state && record.peer() == peer)
    }

    /// Whether `id` names a request that this table has had, and that has finished.
    pub fn has_ended(&self, id: RequestId) -> bool {
        let age = |generation: u32| generation.wrapping_sub(self.first_generation);
        self.records.get(id.index().get()).is_some_and(|record| {
            age(id.generation()) < age(record.generation)
                || (id.generation() == record.generation && record.state == State::Finished)
        })
    }

    #[inline]
    pub fn id(&self, index: RequestIx) -> RequestId {
        RequestId::new(index, self[index].generation)
    }

    #[inline(always)]
    pub fn is_finished(&self, index: RequestIx) -> bool {
        self[index].state == State::Finished
    }

    #[inline]
    pub fn of(&self, peer: PeerIx) -> &PeerRequests {
        self.by_peer.get(peer)
    }

    /// How many one-sided operations are unfinished, to all peers.
    pub fn unfinished_rma(&self) -> usize {
        self.by_peer.rma()
    }

    /// The peers that have unfinished sends, one-sided operations or barriers.
    pub fn peers_with_outgoing(&mut self) -> Vec<PeerIx> {
        self.by_peer.peers_with_outgoing()
    }

    /// The buffer of a posted receive of the raw form, if it is contiguous.
    #[inline(always)]
    pub fn raw_target(&self, receive: RequestIx) -> Option<Region> {
        let record = &self[receive];
        record.data.contiguous().filter(|_| record.owner == Owner::Queue && record.buffer.is_none())
    }

    /// Every place of the table. It is for the calls that concern all requests, such as dropping the worker.
    pub fn indices(&self) -> impl ExactSizeIterator<Item = RequestIx> + use<> {
        (0..self.records.len()).map(RequestIx::new)
    }

    /// The requests of the completion queue that have not been taken, each with its context.
    pub fn of_queue(&self) -> impl Iterator<Item = (RequestId, u64)> {
        let is_open = |&index: &RequestIx| self[index].owner == Owner::Queue && self[index].state != State::Free;
        self.indices().filter(is_open).map(|index| (self.id(index), self[index].context))
    }
}

/// Matching and finishing.
impl Requests {
    /// Notes the message that a posted receive has matched.
    pub fn matched(&mut self, receive: RequestIx, status: Status) {
        self[receive].status = status;
        self[receive].data.make_room(status.len);
    }

    /// Binds a matched receive to its sender until the bytes have come: in pieces of one frame, or by `rendezvous`.
    pub fn await_bytes(&mut self, receive: RequestIx, rendezvous: Option<ReceiveTransfer>) {
        let record = &mut self.records[receive.get()];
        record.state = if rendezvous.is_some() { State::AwaitingChunks } else { State::Placing };
        record.transfer = rendezvous.map(|transfer| Box::new(Transfer::Receive(transfer)));
        self.by_peer.bind(receive, record, Role::Receive);
    }

    /// Finishes a posted receive with a whole message, if its buffer is contiguous and long enough.
    /// Returns false, having changed nothing, if it is not.
    #[inline(always)]
    pub fn finish_with(&mut self, receive: RequestIx, status: impl FnOnce() -> Status, payload: &[u8]) -> bool {
        let record = &mut self[receive];
        let Some(target) = record.data.contiguous().filter(|target| target.len >= payload.len()) else { return false };
        record.status = status();
        // SAFETY: a posted receive's target is borrowed exclusively and holds the payload, which is copied before
        // any owner can look at the completion. No posted receive belongs to nobody, so its buffer is not dropped here.
        // No other buffer that has a length to set is contiguous.
        unsafe {
            if let Some(Buffer::Vec(bytes)) = &mut record.buffer {
                bytes.set_len(payload.len());
            }
            match record.owner {
                Owner::Caller | Owner::Scope => record.state = State::Finished,
                _ => self.hand_to_owner(receive),
            }
            copy(payload.as_ptr(), target.start, payload.len());
        }
        true
    }

    /// Frees a receive whose [`raw_target`](Self::raw_target) has been filled, and gives its context.
    #[inline(always)]
    pub fn take_filled(&mut self, receive: RequestIx) -> u64 {
        self.release(receive).context
    }

    /// Moves a one-sided operation out of its peer's send queue, or back into it.
    pub fn move_rma(&mut self, request: RequestIx, state: State) {
        self.by_peer.move_rma(&mut self.records[request.get()], state);
    }

    /// Finishes a barrier. A flush reports the failure of an operation that has no completion.
    pub fn finish_barrier(&mut self, barrier: RequestIx) {
        if !self[barrier].is_fence() {
            self[barrier].error = self.take_unreported(self[barrier].peer());
        }
        self.finish(barrier);
    }

    /// Notes that one part of a flush of all peers is over.
    pub fn finish_part(&mut self, whole: RequestId, error: Option<Error>) {
        let record = &mut self[whole.index()];
        record.error = record.error.take().or(error);
        record.status.len -= 1;
        if record.status.len == 0 {
            let unreported = self.take_all_unreported();
            self[whole.index()].error = self[whole.index()].error.take().or(unreported);
            self.finish(whole.index());
        }
    }

    /// Ends a request that no queue holds but by its id. Its buffer must be free once the agenda has been carried out.
    #[inline]
    pub fn finish(&mut self, index: RequestIx) {
        self.by_peer.unbind(index, &mut self.records);
        self[index].transfer = None;
        self.hand_to_owner(index);
    }

    /// Keeps the buffer of a request that is about to end until `drop_retired`, if its end would drop the buffer.
    pub fn retire_buffer(&mut self, index: RequestIx) {
        let record = &mut self.records[index.get()];
        if record.owner == Owner::Nobody {
            self.retired.extend(record.buffer.take());
        }
    }

    /// Call it when the agenda has been carried out.
    #[inline]
    pub fn drop_retired(&mut self) {
        while let Some(buffer) = self.retired.pop() {
            // Nobody is left to tell of a panic in the buffer's `Drop`, which the panic hook has reported.
            let _ = contain(|| drop(buffer));
        }
    }

    /// As `finish`, with `error` unless the request has one.
    #[cold]
    pub fn fail(&mut self, index: RequestIx, error: Error) {
        let record = &mut self[index];
        let error = if record.may_have_written() { error.with_unknown_outcome() } else { error };
        record.error.get_or_insert(error);
        self.finish(index);
    }

    #[inline(always)]
    fn hand_to_owner(&mut self, index: RequestIx) {
        let record = &mut self.records[index.get()];
        record.state = State::Finished;
        match record.owner {
            Owner::Queue => self.completed.push_back(RequestId::new(index, record.generation)),
            Owner::Caller | Owner::Scope | Owner::Matcher => {}
            Owner::Future | Owner::Whole | Owner::Nobody => self.hand_to_rare_owner(index),
        }
    }

    #[inline(never)]
    fn hand_to_rare_owner(&mut self, index: RequestIx) {
        if self[index].owner == Owner::Future {
            return self.for_futures.push_back(self.id(index));
        }
        let (owner, completion) = (self[index].owner, self.take(index));
        if owner == Owner::Whole {
            return self.finish_part(RequestId::from_wire(completion.context), completion.error);
        }
        // Nobody is left to tell of a panic in the buffer's `Drop`, which the panic hook has reported.
        let _ = contain(|| drop(completion));
    }

    /// The first error since the last call of a one-sided operation to `peer` that has no completion.
    pub fn take_unreported(&mut self, peer: PeerIx) -> Option<Error> {
        self.by_peer.take_unreported(peer)
    }

    /// As `take_unreported` for all peers. It gives one error, and drops the others.
    pub fn take_all_unreported(&mut self) -> Option<Error> {
        self.by_peer.take_all_unreported()
    }

    /// Notes that all requests of this peer are being ended, for those who wait for it without a request.
    pub fn note_ended_peer(&mut self, peer: PeerId) {
        if let Some(ended) = &mut self.ended_peers {
            ended.push(peer);
        }
    }

    pub fn take_ended_peers(&mut self) -> Vec<PeerId> {
        self.ended_peers.replace(Vec::new()).unwrap_or_default()
    }

    pub fn forget(&mut self, peer: PeerIx) {
        self.by_peer.forget(peer);
        for gatherer in std::mem::take(&mut self.parked) {
            if self[gatherer].peer() == peer { drop(self.take(gatherer)) } else { self.parked.push(gatherer) }
        }
    }

    /// Leaks the buffers that transports still hold, since a stopped peer may yet write to them.
    pub fn leak_lent_buffers(&mut self) {
        for record in self.records.iter_mut().filter(|record| record.state == State::WithTransport) {
            std::mem::forget(record.buffer.take());
        }
    }
}

/// Gatherers, which collect the messages of interrupted receives. See `engine::stored`.
impl Requests {
    /// Leaves a gatherer to the matcher, until `unpark` or until its peer is forgotten.
    pub fn park(&mut self, gatherer: RequestIx) -> RequestId {
        self[gatherer].owner = Owner::Matcher;
        self.parked.push(gatherer);
        self.id(gatherer)
    }

    pub fn unpark(&mut self, gatherer: RequestIx) {
        self.parked.retain(|&parked| parked != gatherer);
    }

    /// Has `successor`, a receive that the matcher no longer holds, wait for the message of an unfinished gatherer.
    pub fn follow(&mut self, gatherer: RequestIx, successor: RequestIx) {
        self.matched(successor, self[gatherer].status);
        self.await_bytes(successor, None);
        self[gatherer].context = self.id(successor).to_wire();
        self[gatherer].owner = Owner::Nobody;
    }

    /// The gatherer that a matched receive waits for, if any.
    pub fn gatherer_for(&self, successor: RequestIx) -> Option<RequestIx> {
        let of_sender = self.of(self[successor].peer()).all();
        of_sender.iter().copied().find(|&request| self[request].successor() == Some(self.id(successor)))
    }
}

/// Taking completions.
impl Requests {
    #[inline(always)]
    fn release(&mut self, index: RequestIx) -> &mut Record {
        let record = &mut self.records[index.get()];
        record.state = State::Free;
        record.generation = record.generation.wrapping_add(1);
        record.link = std::mem::replace(&mut self.free, index.get() as u32);
        record
    }

    /// Frees a finished request that holds no buffer and is not the completion queue's, and gives its result.
    #[inline(always)]
    pub fn take_result(&mut self, index: RequestIx) -> Result<Status> {
        let record = self.release(index);
        record.error.take().map_or(Ok(record.status), Err)
    }

    /// Frees a finished request.
    #[inline(always)]
    pub fn take(&mut self, index: RequestIx) -> Completion {
        let record = self.release(index);
        let (error, buffer) = (record.error.take(), record.buffer.take());
        Completion { context: record.context, status: record.status, error, buffer }
    }

    #[inline(always)]
    fn is_current(&self, id: RequestId) -> bool {
        self[id.index()].generation == id.generation()
    }

    /// Takes the oldest request of the completion queue.
    #[inline(always)]
    pub fn take_oldest(&mut self) -> Option<Completion> {
        loop {
            let id = self.completed.pop_front()?;
            if self.is_current(id) {
                return Some(self.take(id.index()));
            }
        }
    }

    /// Has the completion of an unfinished send or one-sided operation dropped. Returns false for any other request.
    pub fn disown(&mut self, index: RequestIx) -> bool {
        let is_outgoing = matches!(self[index].role, Role::Send | Role::Rma);
        if is_outgoing {
            self[index].owner = Owner::Nobody;
        }
        is_outgoing
    }

    /// Takes a request of the completion queue out of its turn.
    pub fn take_early(&mut self, index: RequestIx) -> Completion {
        let completion = self.take(index);
        if self.completed.len() > 2 * self.records.len() {
            self.completed.retain(|id| self.records[id.index().get()].generation == id.generation());
        }
        completion
    }

    #[inline(always)]
    pub fn has_completion(&mut self) -> bool {
        while let Some(&id) = self.completed.front() {
            if self.is_current(id) {
                return true;
            }
            self.completed.pop_front();
        }
        false
    }

    /// The next finished request of a future that has not been taken.
    pub fn next_for_future(&mut self) -> Option<RequestId> {
        loop {
            let id = self.for_futures.pop_front()?;
            if self.is_current(id) {
                return Some(id);
            }
        }
    }

    /// How many places the open scope has.
    #[inline]
    pub fn scope_len(&self) -> usize {
        self.scoped.len()
    }

    /// The request in this place of the open scope, if the scope still owns it.
    #[inline(always)]
    pub fn scoped(&self, place: usize) -> Option<RequestIx> {
        let id = self.scoped[place];
        (self.is_current(id) && self[id.index()].owner == Owner::Scope).then_some(id.index())
    }

    pub fn close_scope(&mut self) {
        self.scoped.clear();
    }
}

impl Index<RequestIx> for Requests {
    type Output = Record;

    #[inline(always)]
    fn index(&self, index: RequestIx) -> &Record {
        &self.records[index.get()]
    }
}

impl IndexMut<RequestIx> for Requests {
    #[inline(always)]
    fn index_mut(&mut self, index: RequestIx) -> &mut Record {
        &mut self.records[index.get()]
    }
}
