//! Writes that carry data for the target's completion queue.
//!
//! A put's notification has room for the data alone. So the length goes just ahead of the put, in an active message.

use std::collections::HashMap;
use std::sync::Arc;

use crossbeam_queue::SegQueue;
use weftline::{PeerId, SendOptions, Worker};

use crate::abi::{self, Entry};
use crate::endpoint::handlers;
use crate::endpoint::ops::UNWATCHED;

/// The target's side.
pub struct Written {
    /// Each with its sender, the handler that it came for, and its word.
    notices: Arc<SegQueue<(PeerId, weftline::HandlerId, u64)>>,
    /// The length of each peer's next write with data. That of a write which failed is replaced by the next.
    lengths: HashMap<PeerId, usize>,
}

impl Written {
    pub fn listen(worker: &mut Worker) -> Self {
        let notices = Arc::new(SegQueue::new());
        for handler in [handlers::WRITE_LENGTH, handlers::WRITTEN] {
            let notices = notices.clone();
            worker.set_handler(handler, move |message| {
                if let Ok(word) = message.header().try_into() {
                    notices.push((message.peer(), handler, u64::from_le_bytes(word)));
                }
            });
        }
        Self { notices, lengths: HashMap::new() }
    }

    /// The entry of the next write that has landed.
    #[inline]
    pub fn next_entry(&mut self) -> Option<Entry> {
        loop {
            let (peer, handler, word) = self.notices.pop()?;
            if handler == handlers::WRITTEN {
                let flags = abi::RMA | abi::REMOTE_WRITE | abi::REMOTE_CQ_DATA;
                let len = self.lengths.remove(&peer).unwrap_or(0);
                return Some(Entry { flags, len, data: word, ..Entry::default() });
            }
            self.lengths.insert(peer, word as usize);
        }
    }

    pub fn on_departure(&mut self, peer: PeerId) {
        self.lengths.remove(&peer);
    }
}

/// Tells the target the length of the put that is posted next.
pub fn announce(worker: &mut Worker, peer: PeerId, len: usize) -> weftline::Result<()> {
    let header = (len as u64).to_le_bytes();
    // SAFETY: the header is copied at once, and there is no payload.
    unsafe { worker.post_send(peer, SendOptions::active(handlers::WRITE_LENGTH, &header), &[], UNWATCHED) }.map(drop)
}
