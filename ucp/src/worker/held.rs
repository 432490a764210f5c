//! Short receives that are kept from weftline's matching while one peer streams, and are filled straight from its ring.
//!
//! Posting and matching would cost such a receive twice as much. The held receives are newer than any that is posted,
//! so they are posted, in order, before anything else looks at the queues and before each poll.

use std::cell::Cell;

use weftline::{Pattern, Tag, Target};

use super::{Locked, State};
use crate::abi::TagInfo;
use crate::request::{Queue, Request};
use crate::status::Status;

const MOST_HELD: usize = 256;

#[derive(Default)]
pub struct Held {
    receives: Queue,
    /// How many more may be held.
    room: Cell<usize>,
}

impl Held {
    /// The longest buffer of a held receive. A longer one's message is worth starting at once.
    pub const LONGEST: usize = weftline::Worker::TRY_SEND_LIMIT;

    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.room.get() > 0
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.receives.first().is_none()
    }

    /// Lets receives be held from now on. None may be posted.
    #[inline(always)]
    pub fn open(&self) {
        if self.is_empty() {
            self.room.set(MOST_HELD);
        }
    }

    /// # Safety
    /// The buffer is lent until the request has completed.
    #[inline(always)]
    pub unsafe fn add(&self, request: Request, (tag, mask): (u64, u64), (buffer, len): (*mut u8, usize)) {
        request.info.set(TagInfo { sender_tag: tag, length: len });
        request.held.set((mask, buffer));
        self.room.set(self.room.get() - 1);
        self.receives.push(request);
    }
}

impl State {
    /// Finishes the held receives whose messages are next. Returns how many there were, or `None` if they must be
    /// posted.
    #[inline(always)]
    pub fn fill_held(&mut self, worker: &Locked<'_>, linger: bool) -> Option<usize> {
        let held = worker.held();
        let (mut next, mut last) = (held.receives.first(), None);
        let filled = self.inner.offer_arrivals(linger, MOST_HELD - held.room.get(), |Tag(tag), bytes| {
            let Some(request) = next else { return false };
            let (TagInfo { sender_tag: wanted, length }, (mask, buffer)) = (request.info.get(), request.held.get());
            let fits = (tag ^ wanted) & mask == 0 && bytes.len() <= length;
            if fits {
                // SAFETY: see `Held::add`. The message fits.
                unsafe { weftline_core::memory::copy(bytes.as_ptr(), buffer, bytes.len()) };
                request.info.set(TagInfo { sender_tag: tag, length: bytes.len() });
                request.outcome.set(Status::OK);
                (next, last) = (request.next(), next);
            }
            fits
        })?;
        if let Some(last) = last {
            held.receives.move_up_to(last, worker.requests().finished());
            held.room.set(held.room.get() + filled);
        }
        Some(filled)
    }

    /// Posts the held receives, and holds no more until [`Held::open`].
    #[inline(always)]
    pub fn post_held(&mut self, worker: &Locked<'_>) {
        worker.held().room.set(0);
        if !worker.held().is_empty() {
            self.post_each_held(worker);
        }
    }

    #[inline(never)]
    fn post_each_held(&mut self, worker: &Locked<'_>) {
        while let Some(request) = worker.held().receives.pop() {
            let (TagInfo { sender_tag, length }, (mask, buffer)) = (request.info.get(), request.held.get());
            let pattern = Pattern::tagged(Tag(sender_tag)).mask(mask);
            // SAFETY: see `Held::add`.
            let outcome = unsafe { self.post_receive(request, pattern, Target::from_raw_parts(buffer, length)) };
            outcome.into_iter().for_each(|outcome| worker.requests().finish(request, outcome));
        }
    }
}
