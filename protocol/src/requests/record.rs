//! One request: its buffer, its state, and what it will report.

use std::ops::Range;

use weftline_core::Error;
use weftline_core::memory::Region;

use super::transfer::{ReceiveTransfer, RmaTransfer, SendTransfer, Transfer, Verb};
use crate::buffer::Buffer;
use crate::data::Data;
use crate::index::{PeerIx, RequestIx};
use crate::message::{Label, SendMode, Space, Status};

/// Names a request. It holds its place's generation, so a stale id from a queue, the caller or the wire finds nothing.
///
/// It is one word, since two that are stored apart and loaded together stall the load until every earlier store is
/// done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(u64);

impl RequestId {
    #[inline(always)]
    pub(super) fn new(index: RequestIx, generation: u32) -> Self {
        Self(u64::from(generation) << 32 | index.get() as u64)
    }

    #[inline(always)]
    pub fn index(self) -> RequestIx {
        RequestIx::new(self.0 as u32 as usize)
    }

    #[inline(always)]
    pub(super) fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    pub fn to_wire(self) -> u64 {
        self.0
    }

    pub fn from_wire(word: u64) -> Self {
        Self(word)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Free,
    /// A send or a one-sided operation in its peer's send queue.
    Queued,
    /// A send whose bytes a lane has accepted and not flushed.
    Staged,
    /// A send whose RTS is with the peer.
    AwaitingCts,
    /// A send that was aborted after its RTS had left. It has no data, and waits only to answer the receiver.
    Withdrawn,
    /// A send that has had its CTS, and whose chunks are going out.
    Streaming,
    /// A one-sided operation that waits for its target's answer.
    AwaitingAnswer,
    /// A receive that has not matched.
    Posted,
    /// A receive whose eager message is arriving in pieces.
    Placing,
    /// A receive that has matched an RTS.
    AwaitingChunks,
    /// A receive or a one-sided operation whose buffer a transport holds until it reports the end.
    WithTransport,
    /// A flush of all peers, which waits for the flush of each. Its status's length counts those.
    AwaitingParts,
    Finished,
}

/// Who takes a request's completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The worker's completion queue.
    Queue,
    /// A blocking call that is on the stack.
    Caller,
    /// The open scope.
    Scope,
    /// A shared worker's future.
    Future,
    /// The request that its context names, of which it is a part.
    Whole,
    /// Whichever receive takes the envelope that names this request. See `engine::stored`.
    Matcher,
    /// The completion is dropped. Only a gatherer is such a receive, and its context names its successor.
    Nobody,
}

/// Who posts a request, and the value that its completion will carry.
#[derive(Clone, Copy)]
pub struct Poster {
    pub owner: Owner,
    pub context: u64,
}

impl Poster {
    pub const CALLER: Self = Self { owner: Owner::Caller, context: 0 };
    pub const SCOPE: Self = Self { owner: Owner::Scope, context: 0 };
    pub const NOBODY: Self = Self { owner: Owner::Nobody, context: 0 };

    #[inline(always)]
    pub fn queue(context: u64) -> Self {
        Self { owner: Owner::Queue, context }
    }

    #[inline(always)]
    pub fn is_blocking(self) -> bool {
        self.owner == Owner::Caller
    }

    pub fn part_of(whole: RequestId) -> Self {
        Self { owner: Owner::Whole, context: whole.to_wire() }
    }

    pub fn future(context: u64) -> Self {
        Self { owner: Owner::Future, context }
    }
}

/// What a request counts as at its peer, from when it is bound to that peer until it finishes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Unbound,
    Send,
    /// A handler's reply.
    Reply,
    Rma,
    /// The barrier of a flush or a fence.
    Flush,
    Fence,
    Receive,
}

pub struct Record {
    pub(super) generation: u32,
    /// While the record is free, the next free one. While it is bound to a peer, its place in that peer's list.
    pub(super) link: u32,
    pub(super) state: State,
    pub(super) owner: Owner,
    pub(super) role: Role,
    pub(super) space: Space,
    pub(super) mode: SendMode,
    /// Of a posted receive: see `Pattern::patient`.
    pub(super) patient: bool,
    pub(super) context: u64,
    /// Its peer is the request's own. It is stale while a receive is posted.
    pub(super) status: Status,
    pub(super) data: Data,
    /// It may be set before the request finishes, while that waits for its buffer or for the rest of a message.
    pub(super) error: Option<Error>,
    pub(super) buffer: Option<Buffer>,
    pub(super) transfer: Option<Box<Transfer>>,
}

impl Record {
    pub(super) fn free(generation: u32, next_free: u32) -> Self {
        Self {
            generation,
            link: next_free,
            state: State::Free,
            owner: Owner::Nobody,
            role: Role::Unbound,
            space: Space::Tagged,
            mode: SendMode::Standard,
            patient: false,
            context: 0,
            status: Status::UNMATCHED,
            data: Data::default(),
            error: None,
            buffer: None,
            transfer: None,
        }
    }

    #[inline(always)]
    pub fn state(&self) -> State {
        self.state
    }

    pub fn owner(&self) -> Owner {
        self.owner
    }

    /// The peer of a request that is not a posted receive.
    #[inline(always)]
    pub fn peer(&self) -> PeerIx {
        self.status.peer.index
    }

    pub fn status(&self) -> Status {
        self.status
    }

    pub fn mode(&self) -> SendMode {
        self.mode
    }

    /// The matching space of a send, or of a receive for which it was noted.
    pub fn space(&self) -> Space {
        self.space
    }

    /// Notes the matching space of a receive whose message may have to be put back.
    pub fn note_space(&mut self, space: Space) {
        self.space = space;
    }

    pub fn is_send(&self) -> bool {
        self.role == Role::Send
    }

    /// The receive that waits for the message which this request gathers.
    #[inline]
    pub fn successor(&self) -> Option<RequestId> {
        (self.owner == Owner::Nobody && self.role == Role::Receive).then_some(RequestId(self.context))
    }

    /// Has a matched receive go on in a vector of its own, with a copy of what has arrived. Returns false, having
    /// changed nothing, if its buffer is too short for the message or is a callback, or if there is no memory.
    pub fn move_to_heap(&mut self) -> bool {
        let (len, mut bytes) = (self.status.len, Vec::new());
        if len > self.data.len() || self.data.run(0, len).is_none() || bytes.try_reserve_exact(len).is_err() {
            return false;
        }
        bytes.resize(len, 0);
        // Only a callback can fail.
        let _ = self.data.read(0, &mut bytes);
        self.data = Data::flat(Region::host(bytes.as_mut_ptr(), len));
        self.buffer = Some(Buffer::Vec(bytes));
        true
    }

    /// Takes the vector of `move_to_heap`, once no more bytes can arrive.
    pub fn take_gathered(&mut self) -> Vec<u8> {
        if let Some(Buffer::Vec(bytes)) = self.buffer.take() { bytes } else { Vec::new() }
    }

    pub fn is_barrier(&self) -> bool {
        matches!(self.role, Role::Flush | Role::Fence)
    }

    pub fn is_fence(&self) -> bool {
        self.role == Role::Fence
    }

    pub fn is_patient(&self) -> bool {
        self.patient
    }

    #[inline(always)]
    pub fn data(&self) -> &Data {
        &self.data
    }

    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// Moves a request that is bound to its peer to the next state of its protocol.
    pub fn advance_to(&mut self, state: State) {
        debug_assert!(self.role != Role::Unbound && !matches!(state, State::Free | State::Posted | State::Finished));
        self.state = state;
    }

    /// Sets what the request will finish with, in place of any earlier error.
    pub fn set_error(&mut self, error: Option<Error>) {
        self.error = error;
    }

    /// Makes a receive into contiguous bytes fail unless its message is a multiple of `size` bytes.
    pub fn set_element_size(&mut self, size: usize) {
        self.data = std::mem::take(&mut self.data).with_element_size(size);
    }

    pub fn set_old_value(&mut self, old: u64) {
        self.status.user_data = Some(old);
    }

    /// Lets go of an aborted send's buffer and registration. Its owner sees it as finished.
    pub fn withdraw(&mut self) {
        self.state = State::Withdrawn;
        self.owner = Owner::Nobody;
        self.data = Data::default();
        self.transfer = None;
    }

    /// Whether nothing of the request has left or arrived, so that it can be cancelled.
    pub fn is_untouched(&self) -> bool {
        matches!(self.state, State::Posted | State::Queued) && self.rma().is_none_or(|rma| rma.moved() == 0)
    }

    /// Whether this is a put or an atomic operation that may have reached its target.
    pub(super) fn may_have_written(&self) -> bool {
        self.rma().is_some_and(|rma| {
            !matches!(rma.operation().verb, Verb::Get) && (self.state == State::AwaitingAnswer || rma.moved() > 0)
        })
    }

    /// The label of a send.
    pub fn label(&self) -> Label {
        let header_len = self.send().map_or(0, |send| send.header().len() as u64);
        Label { tag: self.status.tag.0 | header_len << 32, user_data: self.status.user_data, space: self.space }
    }

    pub fn send(&self) -> Option<&SendTransfer> {
        match self.transfer.as_deref() {
            Some(Transfer::Send(send)) => Some(send),
            _ => None,
        }
    }

    /// The state of a send, which is made if the send has none.
    pub fn send_mut(&mut self) -> &mut SendTransfer {
        match &mut **self.transfer.get_or_insert_with(|| Box::new(Transfer::Send(SendTransfer::default()))) {
            Transfer::Send(send) => send,
            _ => unreachable!("the request is not a send"),
        }
    }

    /// The bytes of a send, beside its state.
    pub fn source(&mut self) -> (&mut Data, Option<&SendTransfer>) {
        match self.transfer.as_deref() {
            Some(Transfer::Send(send)) => (&mut self.data, Some(send)),
            _ => (&mut self.data, None),
        }
    }

    /// The state of a receive that has matched an RTS.
    pub fn receive_mut(&mut self) -> &mut ReceiveTransfer {
        match self.transfer.as_deref_mut() {
            Some(Transfer::Receive(receive)) => receive,
            _ => unreachable!("the request has not matched an RTS"),
        }
    }

    pub fn rma(&self) -> Option<&RmaTransfer> {
        match self.transfer.as_deref() {
            Some(Transfer::Rma(rma)) => Some(rma),
            _ => None,
        }
    }

    /// The state of a one-sided operation.
    pub fn rma_mut(&mut self) -> &mut RmaTransfer {
        match self.transfer.as_deref_mut() {
            Some(Transfer::Rma(rma)) => rma,
            _ => unreachable!("the request is not a one-sided operation"),
        }
    }

    /// Stores part of a received message. A failed callback is remembered, and is not called again.
    #[inline(always)]
    pub fn store(&mut self, offset: usize, bytes: &[u8]) {
        store(&mut self.data, &mut self.error, offset, bytes);
    }

    /// Takes the chunk at `range` of a rendezvous: `bytes`, or with `None` those that a port has written in place.
    /// Bytes that came before are not stored again.
    pub fn store_chunk(&mut self, range: Range<usize>, bytes: Option<&[u8]>) {
        let Some(Transfer::Receive(receive)) = self.transfer.as_deref_mut() else { return };
        let start = range.start;
        receive.add_chunk(range, |fresh| {
            if let Some(bytes) = bytes {
                store(&mut self.data, &mut self.error, fresh.start, &bytes[fresh.start - start..fresh.end - start]);
            }
        });
    }

    /// Gives an owned vector the length of the message, as far as that fits.
    ///
    /// # Safety
    /// Every byte of the message that fits has been written.
    #[inline(always)]
    pub unsafe fn set_received(&mut self) {
        if let Some(buffer) = &mut self.buffer {
            // SAFETY: the caller's promise.
            unsafe { buffer.set_received(self.status.len) };
        }
    }
}

#[inline(always)]
fn store(data: &mut Data, failure: &mut Option<Error>, offset: usize, bytes: &[u8]) {
    if failure.is_none()
        && let Err(error) = data.write(offset, bytes)
    {
        *failure = Some(error);
    }
}
