//! Active messages between weftline's handler, which cannot call its worker, and UCP's, which may.
//!
//! They wait in the order of their arrival. While a payload that its handler needs is being fetched, the later messages
//! of its sender wait behind it, and those of other senders go on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crossbeam_queue::SegQueue;
use foldhash::HashMap;
use weftline::{Claim, Completion, HandlerId, PeerId};

use super::receive::{Descriptor, Handler};
use super::{Class, Envelope, FETCHED};

/// Payloads are copied out of weftline until the inbox holds this much. The rest stay within their senders' credit.
const MOST_COPIED: usize = 1 << 20;
/// What a message costs beyond its payload, at most.
const OVERHEAD: usize = 512;
/// A payload of up to this is fetched for its handler even where its sender was out of credit, as UCX sends it eagerly.
const ALWAYS_EAGER: usize = 8192;

pub(super) enum Payload {
    Here(Vec<u8>),
    Claimed(Claim),
    Coming,
    /// Its sender failed before it had come.
    Lost,
}

pub(super) struct Message {
    pub peer: PeerId,
    pub class: Class,
    pub envelope: Envelope,
    pub header: Vec<u8>,
    pub payload: Payload,
}

#[derive(Default)]
struct Arrivals {
    messages: SegQueue<(Message, usize)>,
    /// The sum of their costs. Only the thread that has the worker changes it.
    cost: AtomicUsize,
}

#[derive(Default)]
pub struct Inbox {
    arrivals: Arc<Arrivals>,
    /// For each sender whose payload is being fetched, that message and the later ones.
    stalled: HashMap<PeerId, VecDeque<Message>>,
    /// Senders whose fetch is over.
    resumed: VecDeque<PeerId>,
    /// The header of each sender's next message, where that was long.
    long_headers: HashMap<PeerId, Vec<u8>>,
    pub(super) handlers: Vec<Option<Handler>>,
    /// What handlers have been given and have not finished with, by the pointer that they were given.
    pub(super) descriptors: HashMap<usize, Descriptor>,
    pub(super) alignment: usize,
}

impl Inbox {
    pub fn listen(worker: &mut weftline::Worker, alignment: usize) -> Self {
        let inbox = Self { alignment, ..Self::default() };
        for class in Class::ALL {
            let arrivals = inbox.arrivals.clone();
            worker.set_handler(HandlerId(class as u16), move |message| {
                let (peer, header) = (message.peer(), message.header().to_vec());
                let (envelope, held) =
                    (Envelope::unpack(message.user_data().unwrap_or(0)), arrivals.cost.load(Ordering::Relaxed));
                let (payload, cost) =
                    match message.payload().filter(|_| held < MOST_COPIED && class != Class::Rendezvous) {
                        Some(bytes) => (Payload::Here(bytes.to_vec()), bytes.len() + OVERHEAD),
                        None => (Payload::Claimed(message.keep()), 0),
                    };
                arrivals.cost.store(held + cost, Ordering::Relaxed);
                arrivals.messages.push((Message { peer, class, envelope, header, payload }, cost));
            });
        }
        inbox
    }

    #[inline(always)]
    pub fn has_messages(&self) -> bool {
        !self.arrivals.messages.is_empty() || !self.resumed.is_empty()
    }

    pub(super) fn handler(&self, id: u16) -> Option<Handler> {
        self.handlers.get(usize::from(id)).copied().flatten()
    }

    /// The next message that is ready for its handler. It starts the fetches that are due on the way.
    pub(super) fn next(&mut self, worker: &mut weftline::Worker) -> Option<Message> {
        loop {
            let mut message = match self.next_resumed() {
                Some(message) => message,
                None => {
                    let (message, cost) = self.arrivals.messages.pop()?;
                    self.arrivals.cost.fetch_sub(cost, Ordering::Relaxed);
                    if let Some(queue) = self.stalled.get_mut(&message.peer) {
                        queue.push_back(message);
                        continue;
                    }
                    message
                }
            };
            match std::mem::replace(&mut message.payload, Payload::Coming) {
                Payload::Claimed(claim) if self.needs_payload(&message, claim.status().len) => {
                    let mut room = Vec::new();
                    // A receive with no room fails as truncated.
                    _ = room.try_reserve_exact(claim.status().len);
                    worker.recv_owned(claim, room, FETCHED);
                    self.resumed.retain(|&peer| peer != message.peer);
                    self.stalled.entry(message.peer).or_default().push_front(message);
                }
                Payload::Here(header) if message.class == Class::LongHeader => {
                    _ = self.long_headers.insert(message.peer, header)
                }
                Payload::Lost | Payload::Coming => _ = self.long_headers.remove(&message.peer),
                payload if message.envelope.follows_header => {
                    match (self.long_headers.remove(&message.peer), payload) {
                        (Some(header), payload) => return Some(Message { header, payload, ..message }),
                        (None, Payload::Claimed(claim)) => worker.discard(claim),
                        (None, _) => {}
                    }
                }
                payload => return Some(Message { payload, ..message }),
            }
        }
    }

    fn next_resumed(&mut self) -> Option<Message> {
        loop {
            let peer = *self.resumed.front()?;
            match self.stalled.get_mut(&peer).and_then(VecDeque::pop_front) {
                Some(message) => return Some(message),
                None => {
                    self.stalled.remove(&peer);
                    self.resumed.pop_front();
                }
            }
        }
    }

    fn needs_payload(&self, message: &Message, len: usize) -> bool {
        let takes_whole = || self.handler(message.envelope.id).is_some_and(|handler| handler.is_old);
        match message.class {
            Class::Ordinary => len <= ALWAYS_EAGER || takes_whole(),
            Class::Rendezvous => takes_whole(),
            Class::Eager | Class::LongHeader | Class::Closed => true,
        }
    }

    #[cold]
    pub fn on_fetched(&mut self, completion: Completion) {
        let Some(peer) = completion.status().map(|status| status.peer) else { return };
        let Some(message) = self.stalled.get_mut(&peer).and_then(VecDeque::front_mut) else { return };
        message.payload = match completion.result() {
            Ok(_) => completion.into_vec().map_or(Payload::Lost, Payload::Here),
            Err(error) => {
                tracing::warn!(target: "weftline", "an active message is lost: {error}");
                Payload::Lost
            }
        };
        self.resumed.push_back(peer);
    }

    pub fn forget(&mut self, peer: PeerId) {
        self.long_headers.remove(&peer);
    }
}
