//! The bytes that have come on each stream and have not been read.
//!
//! Each write is a message. It is claimed as soon as it is seen, which keeps a stream's writes in order, and it counts
//! against its sender's credit until it is received. That happens ahead of the reader while the bytes so held are
//! within the receive budget, and otherwise when the reader has nothing else.

use std::collections::{BTreeMap, VecDeque};

use weftline_core::{Error, ErrorKind};

use crate::engine::Engine;
use crate::message::{Claim, END_OF_STREAM, Pattern, PeerId, Selector, StreamId};
use crate::requests::{Poster, RequestId};

pub type Key = (PeerId, StreamId);

/// What a write that has been received costs beyond its bytes.
const OVERHEAD: usize = 64;

/// One stream's writes, oldest first: those that are ready, then those that are coming, then those that are claimed.
#[derive(Default)]
struct Incoming {
    ready: VecDeque<Vec<u8>>,
    /// How much of the first ready write has been read.
    consumed: usize,
    /// Each with its length.
    coming: VecDeque<(RequestId, usize)>,
    claimed: VecDeque<Claim>,
    /// Why the write after the ready ones was lost. Nothing behind it is ever read.
    error: Option<Error>,
    /// Whether the writer has shut the stream down, after the ready writes.
    has_ended: bool,
    is_in_news: bool,
}

#[derive(Default)]
pub struct Streams {
    /// Only streams that hold something.
    all: BTreeMap<Key, Incoming>,
    /// The streams that have writes coming.
    fetching: Vec<Key>,
    /// Receives of streams that were discarded, until they finish.
    orphans: Vec<RequestId>,
    /// The streams that have become readable.
    news: VecDeque<Key>,
    /// The cost of all ready and coming writes.
    held: usize,
}

impl Streams {
    /// Takes in what has arrived since the last call.
    #[inline]
    pub fn collect(&mut self, engine: &mut Engine) {
        if engine.has_unexpected() || !self.fetching.is_empty() || !self.orphans.is_empty() {
            self.collect_slowly(engine);
        }
    }

    fn collect_slowly(&mut self, engine: &mut Engine) {
        let budget = engine.local().context().0.receive_budget;
        while let Ok(Some(claim)) = engine.claim(&Pattern::any_stream()) {
            let (status, len) = (claim.status(), claim.status().len);
            let key = (status.peer, StreamId(status.tag.0 as u32));
            let claimed = &mut self.all.entry(key).or_default().claimed;
            claimed.push_back(claim);
            if claimed.len() == 1 && len.saturating_add(self.held) < budget {
                self.fetch(engine, key);
            } else {
                self.announce(key);
            }
        }
        for key in std::mem::take(&mut self.fetching) {
            self.take_finished(engine, key);
        }
        let requests = engine.requests_mut();
        self.orphans.retain(|id| {
            let is_finished = requests.is_finished(id.index());
            if is_finished {
                requests.take(id.index());
            }
            !is_finished
        });
    }

    /// Starts to receive the stream's oldest claimed write.
    fn fetch(&mut self, engine: &mut Engine, key: Key) {
        let Some(stream) = self.all.get_mut(&key).filter(|stream| stream.error.is_none()) else { return };
        let Some(claim) = stream.claimed.pop_front() else { return };
        let (len, mut room) = (claim.status().len, Vec::new());
        // A receive with no room fails as truncated, and that ends the stream.
        _ = room.try_reserve_exact(len);
        let (request, len) = (receive(engine, claim, room), len.min(isize::MAX as usize / 4));
        stream.coming.push_back((request, len));
        self.held += len + OVERHEAD;
        if stream.coming.len() == 1 {
            self.take_finished(engine, key);
        }
    }

    fn take_finished(&mut self, engine: &mut Engine, key: Key) {
        let (Some(stream), requests) = (self.all.get_mut(&key), engine.requests_mut()) else { return };
        let mut is_news = false;
        while let Some(&(request, len)) = stream.coming.front().filter(|(id, _)| requests.is_finished(id.index())) {
            stream.coming.pop_front();
            let completion = requests.take(request.index());
            stream.error = stream.error.take().or(completion.result().err().map(explain));
            stream.has_ended |= completion.status.tag.0 & END_OF_STREAM != 0;
            match completion.into_vec().filter(|bytes| stream.error.is_none() && !bytes.is_empty()) {
                Some(bytes) => stream.ready.push_back(bytes),
                None => self.held -= len + OVERHEAD,
            }
            is_news |= len > 0 || stream.has_ended;
        }
        if !stream.coming.is_empty() {
            self.fetching.push(key);
        }
        if is_news {
            self.announce(key);
        }
    }

    fn announce(&mut self, key: Key) {
        if let Some(stream) = self.all.get_mut(&key).filter(|stream| !stream.is_in_news) {
            stream.is_in_news = true;
            self.news.push_back(key);
        }
        // A caller that reads its streams by name never takes the news.
        if self.news.len() > 2 * self.all.len() {
            self.news = self.all.iter().filter(|(_, stream)| stream.is_in_news).map(|(&key, _)| key).collect();
        }
    }

    pub fn next_news(&mut self) -> Option<Key> {
        let was_in_news = |stream: &mut Incoming| std::mem::take(&mut stream.is_in_news);
        std::iter::from_fn(|| self.news.pop_front()).find(|key| self.all.get_mut(key).is_some_and(was_in_news))
    }

    /// Makes the stream's next bytes ready, as far as that takes no waiting. Returns whether some are, or are coming.
    pub fn fill(&mut self, engine: &mut Engine, key: Key) -> Result<bool, Error> {
        self.collect(engine);
        loop {
            match self.all.get(&key) {
                Some(stream) if !stream.ready.is_empty() => return Ok(true),
                Some(Incoming { error: Some(error), .. }) => return Err(error.clone()),
                Some(stream) if !stream.coming.is_empty() => return Ok(true),
                Some(stream) if !stream.claimed.is_empty() => self.fetch(engine, key),
                Some(stream) if stream.has_ended => return Ok(false),
                _ => {
                    self.all.remove(&key);
                    return Ok(false);
                }
            }
        }
    }

    /// Whether the writer has shut the stream down.
    pub fn has_ended(&self, key: Key) -> bool {
        self.all.get(&key).is_some_and(|stream| stream.has_ended)
    }

    /// The unread bytes of the stream's oldest ready write.
    pub fn ready(&self, key: Key) -> &[u8] {
        self.all.get(&key).and_then(|stream| Some(&stream.ready.front()?[stream.consumed..])).unwrap_or_default()
    }

    pub fn consume(&mut self, key: Key, len: usize) {
        let Some(stream) = self.all.get_mut(&key) else { return };
        stream.consumed = stream.consumed.saturating_add(len);
        if stream.ready.front().is_none_or(|write| stream.consumed >= write.len()) {
            stream.consumed = 0;
            self.held -= stream.ready.pop_front().map_or(0, |write| write.len() + OVERHEAD);
        }
    }

    /// Drops all that has come on the stream.
    pub fn discard(&mut self, engine: &mut Engine, key: Key) {
        self.collect(engine);
        let Some(stream) = self.all.remove(&key) else { return };
        let lens = stream.ready.iter().map(Vec::len).chain(stream.coming.iter().map(|&(_, len)| len));
        self.held -= lens.map(|len| len + OVERHEAD).sum::<usize>();
        self.orphans.extend(stream.coming.iter().map(|&(request, _)| request));
        self.orphans.extend(stream.claimed.into_iter().map(|claim| receive(engine, claim, Vec::new())));
    }

    pub fn discard_all_of(&mut self, engine: &mut Engine, peer: PeerId) {
        while let Some((&key, _)) = self.all.range((peer, StreamId(0))..=(peer, StreamId(u32::MAX))).next() {
            self.discard(engine, key);
        }
    }
}

fn receive(engine: &mut Engine, claim: Claim, room: Vec<u8>) -> RequestId {
    engine.receive_owned(&Selector::from(claim).0, room.into(), Poster::CALLER)
}

fn explain(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Truncated { length } => {
            Error::new(ErrorKind::Limit, format!("there is no memory for a stream's write of {length} bytes"))
        }
        _ => error,
    }
}
