//! Where receives meet messages. A message that has no receive is in exactly one of two places: the unexpected queue,
//! or the claimed messages.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::index::{PeerIx, RequestIx};
use crate::matching::{Filter, Key, PostedQueue, UnexpectedQueue};
use crate::message::{Pattern, PeerId, Status, Tag, Ticket, sender_of};
use crate::pool::{Incoming, Payload, Pool};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The payload is the message.
    Eager,
    /// The payload is the message, and its sender waits for a FIN, which says that it was received.
    Synchronous,
    /// The message is still with its sender. The payload is a memory key or nothing.
    Rendezvous,
    /// The same, and its sender waits for a FIN even after it has sent every chunk.
    RendezvousWithFin,
    /// A receive timed out while the message was arriving. The envelope's `send` names the request that gathers it.
    Interrupted,
}

/// All that is known of a message but its key and its payload.
#[derive(Clone, Copy)]
pub struct Envelope {
    pub kind: Kind,
    pub len: usize,
    /// As bytes, which need no padding, so that a waiting message fits two cache lines.
    user_data: Option<[u8; 8]>,
    /// Unless the message is eager: the sender's name for its request, and our epoch for the connection.
    pub send: u64,
    pub epoch: u32,
}

impl Envelope {
    const BLANK: Self = Self { kind: Kind::Eager, len: 0, user_data: None, send: 0, epoch: 0 };

    #[inline(always)]
    pub fn eager(len: usize, user_data: Option<u64>) -> Self {
        Self { kind: Kind::Eager, len, user_data: user_data.map(u64::to_ne_bytes), send: 0, epoch: 0 }
    }

    pub fn of_rts(kind: Kind, len: usize, user_data: Option<u64>, send: u64, epoch: u32) -> Self {
        Self { kind, send, epoch, ..Self::eager(len, user_data) }
    }

    #[inline(always)]
    pub fn user_data(&self) -> Option<u64> {
        self.user_data.map(u64::from_ne_bytes)
    }

    #[inline(always)]
    pub fn is_rendezvous(&self) -> bool {
        matches!(self.kind, Kind::Rendezvous | Kind::RendezvousWithFin)
    }

    #[inline(always)]
    pub fn status(&self, sender: PeerId, key: Key) -> Status {
        Status { peer: sender, tag: Tag(key.tag), len: self.len, user_data: self.user_data() }
    }
}

/// A message that waits for its receive.
pub struct Message {
    pub envelope: Envelope,
    pub payload: Payload,
}

#[derive(Default)]
pub struct Matcher {
    posted: PostedQueue,
    unexpected: UnexpectedQueue<Message>,
    claimed: BTreeMap<Ticket, (Key, Message)>,
}

/// Posted receives.
impl Matcher {
    #[inline(always)]
    pub fn has_posted(&self) -> bool {
        !self.posted.is_empty()
    }

    /// Adds a receive that fits no unexpected message.
    #[inline(always)]
    pub fn post(&mut self, receive: RequestIx, pattern: &Pattern) {
        self.posted.post(receive.get() as u32, pattern.filter());
    }

    /// Removes the oldest posted receive that takes a message with this key.
    #[inline(always)]
    pub fn take_posted(&mut self, key: Key) -> Option<RequestIx> {
        self.posted.take(key).map(|receive| RequestIx::new(receive as usize))
    }

    /// A short cut: as `take_posted`, if finding the receive takes no walk and `accept` gives something for it.
    #[inline(always)]
    pub fn take_posted_if<T>(&mut self, key: Key, accept: impl Fn(RequestIx) -> Option<T>) -> Option<T> {
        self.posted.take_if(
            key,
            #[inline(always)]
            |receive| accept(RequestIx::new(receive as usize)),
        )
    }

    /// How many receives are posted, or `most` if there may be more.
    #[inline(always)]
    pub fn posted_up_to(&self, most: usize) -> usize {
        self.posted.len_up_to(most)
    }

    pub fn remove_posted(&mut self, receive: RequestIx) {
        self.posted.remove(receive.get() as u32);
    }

    /// How many receives are posted, and up to `most` of them.
    pub fn sample_posted(&self, most: usize) -> (usize, impl Iterator<Item = (RequestIx, Filter)>) {
        let sample = self.posted.sample(most).map(|(filter, receive)| (RequestIx::new(receive as usize), filter));
        (self.posted.len(), sample)
    }

    /// The posted receives that name `source`.
    pub fn posted_for(&mut self, source: PeerIx) -> impl Iterator<Item = RequestIx> + use<> {
        self.posted.naming(source.get() as u32).into_iter().map(|receive| RequestIx::new(receive as usize))
    }
}

/// Messages without a receive.
impl Matcher {
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        !self.unexpected.is_empty()
    }

    /// Adds a message that fits no posted receive.
    #[inline(always)]
    pub fn keep(&mut self, key: Key, envelope: Envelope, payload: Incoming<'_>, pool: &mut Pool) {
        // It is filled where it lies. Moving a message that was just built would wait for the stores.
        let message =
            self.unexpected.push(key, const { Message { envelope: Envelope::BLANK, payload: Payload::EMPTY } });
        message.envelope = envelope;
        pool.keep_in(&mut message.payload, payload);
    }

    /// Adds a message that a receive has given back. See `UnexpectedQueue::put_back` for its `place`.
    pub fn put_back(&mut self, key: Key, message: Message, place: u64) {
        self.unexpected.put_back(key, message, place);
    }

    /// The oldest unexpected message that `pattern` takes.
    pub fn peek(&mut self, pattern: &Pattern) -> Option<(Key, Envelope)> {
        self.unexpected.peek(&pattern.filter()).map(|(key, message)| (key, message.envelope))
    }

    /// Removes the oldest unexpected message that `pattern` takes.
    #[inline(always)]
    pub fn take_unexpected(&mut self, pattern: &Pattern) -> Option<(Key, Message)> {
        let place = self.unexpected.find(&pattern.filter())?;
        let (key, _) = self.unexpected.at(&place);
        Some((key, self.unexpected.remove(place)))
    }

    /// A short cut: as `take_unexpected`, if `accept` gives something for the message where it lies. The message's
    /// buffer goes back to the pool.
    #[inline(always)]
    pub fn take_unexpected_if<T>(
        &mut self,
        pattern: &Pattern,
        pool: &mut Pool,
        accept: impl FnOnce(Key, &Message) -> Option<T>,
    ) -> Option<T> {
        let place = self.unexpected.find(&pattern.filter())?;
        let (key, message) = self.unexpected.at(&place);
        let taken = accept(key, message)?;
        pool.release(self.unexpected.remove(place).payload);
        Some(taken)
    }

    /// Removes the unexpected message with this key whose envelope is wanted.
    pub fn take_unexpected_where(&mut self, key: Key, is_wanted: impl Fn(&Envelope) -> bool) -> Option<Message> {
        let filter = Filter::new(key, Key { tag: u64::MAX, origin: u32::MAX });
        self.unexpected.take_where(&filter, |message| is_wanted(&message.envelope))
    }

    /// Sets a message aside for the receive that brings the ticket.
    pub fn claim(&mut self, key: Key, message: Message) -> Ticket {
        // The numbers are unique in the process, so no worker takes another's ticket for one of its own.
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let ticket = Ticket { sender: sender_of(key), number: NUMBERS.fetch_add(1, Ordering::Relaxed) };
        self.claimed.insert(ticket, (key, message));
        ticket
    }

    pub fn take_claimed(&mut self, ticket: Ticket) -> Option<(Key, Message)> {
        self.claimed.remove(&ticket)
    }

    /// How many messages are unexpected, and up to `most` of them.
    pub fn sample_unexpected(&self, most: usize) -> (usize, impl Iterator<Item = (Key, &Message)>) {
        (self.unexpected.len(), self.unexpected.sample(most))
    }

    /// How many messages are claimed, and up to `most` of them.
    pub fn sample_claimed(&self, most: usize) -> (usize, impl Iterator<Item = (Key, &Message)>) {
        (self.claimed.len(), self.claimed.values().take(most).map(|(key, message)| (*key, message)))
    }

    /// Frees the room that a burst has left in the two queues.
    pub fn trim(&mut self) {
        self.posted.trim();
        self.unexpected.trim();
    }

    /// Drops every message of this sender, unexpected or claimed.
    pub fn drop_messages_of(&mut self, sender: PeerId) {
        let any_collective = Pattern::collective(Tag(0)).mask(0);
        for pattern in [Pattern::any_tag(), Pattern::plain().mask(0), Pattern::any_stream(), any_collective] {
            while self.take_unexpected(&pattern.source(sender)).is_some() {}
        }
        let ticket = |number| Ticket { sender: sender.index, number };
        while let Some((&next, _)) = self.claimed.range(ticket(0)..=ticket(u64::MAX)).next() {
            self.claimed.remove(&next);
        }
    }
}
