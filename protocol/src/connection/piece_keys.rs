//! The keys of the peer's messages that it registers piece by piece, from their RTS until their FIN or CTS.
//!
//! The keys follow the RTS unasked, so they may come before any receive has matched it.

use std::collections::VecDeque;
use std::ops::Range;

use crate::requests::RequestId;
use crate::wire::Fault;

/// A message is cut into no more pieces than this.
pub const MOST_PIECES: usize = 16;
/// The keys of further messages are dropped, and those messages travel in chunks.
pub const MOST_MESSAGES: usize = 64;

pub struct PieceKey {
    pub range: Range<usize>,
    /// A transport's wire id and its key. It is empty if the sender could not register the piece.
    pub bytes: Vec<u8>,
}

struct Message {
    /// The sender's name for its request.
    send: u64,
    receive: Option<RequestId>,
    /// How many keys have come, and where the last one ends.
    count: usize,
    end: usize,
    /// The keys that no transport has been given.
    unused: VecDeque<PieceKey>,
}

/// A worker has one for each peer, and most are empty, so it has no spare capacity.
#[derive(Default)]
pub struct PieceKeys(Box<[Message]>);

impl PieceKeys {
    fn of(&mut self, send: u64) -> Option<&mut Message> {
        self.0.iter_mut().find(|message| message.send == send)
    }

    /// Takes an RTS that announces such keys.
    pub fn expect(&mut self, send: u64) {
        if self.0.len() < MOST_MESSAGES {
            let new = Message { send, receive: None, count: 0, end: 0, unused: VecDeque::new() };
            self.0 = std::mem::take(&mut self.0).into_iter().chain([new]).collect();
        }
    }

    /// Notes the receive that has matched an RTS. Returns false if no keys are expected for that.
    #[inline]
    pub fn bind(&mut self, send: u64, receive: RequestId) -> bool {
        self.of(send).map(|message| message.receive = Some(receive)).is_some()
    }

    /// Takes the key of the next `len` bytes of a message. Gives the receive that waits for it, if there is one.
    pub fn add(&mut self, send: u64, len: u64, bytes: &[u8]) -> Result<Option<RequestId>, Fault> {
        let Some(message) = self.of(send) else { return Ok(None) };
        let end = usize::try_from(len).ok().and_then(|len| message.end.checked_add(len));
        let end = end.filter(|&end| end > message.end).ok_or("a key for no bytes, or for more than memory can hold")?;
        if message.count == MOST_PIECES {
            return Err(format!("more than {MOST_PIECES} keys for one message").into());
        }
        message.unused.push_back(PieceKey { range: message.end..end, bytes: bytes.into() });
        message.count += 1;
        message.end = end;
        Ok(message.receive)
    }

    #[inline]
    pub fn take_next(&mut self, send: u64) -> Option<PieceKey> {
        self.of(send)?.unused.pop_front()
    }

    /// Drops a message's keys, and any that follow.
    #[inline]
    pub fn forget(&mut self, send: u64) {
        if !self.0.is_empty() {
            self.0 = std::mem::take(&mut self.0).into_iter().filter(|message| message.send != send).collect();
        }
    }
}
