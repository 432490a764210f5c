//! Short tagged receives from one source, held back from the worker until the caller reads its queue.
//!
//! By then their messages have often come, in order, and go straight from the lane to the buffer with no operation
//! and no matching. The rest are posted before any poll, and before any receive that is not held back.

use std::collections::VecDeque;

use weftline::{Pattern, PeerId, Posted, Tag, Target};

use super::Endpoint;
use super::ops::Note;
use crate::domain::Bound;

/// Behind this many, a receive is unlikely to find its message waiting.
const MOST: usize = 512;

#[derive(Clone, Copy)]
pub struct Held {
    pub source: PeerId,
    pub tag: u64,
    pub ignore: u64,
    pub start: usize,
    /// Its [packed](Note::pack) note.
    pub note: u64,
}

pub type Deferred = VecDeque<Held>;

impl Held {
    /// # Safety
    /// The receive is not over.
    #[inline(always)]
    unsafe fn parts<'a>(self) -> (Pattern, Target<'a>, Note) {
        let pattern = Pattern::tagged(Tag(self.tag)).mask(!self.ignore).source(self.source).patient();
        let (start, note) = (std::ptr::with_exposed_provenance_mut(self.start), Note::unpack(self.note));
        // SAFETY: the caller lends the buffer until the receive is over.
        (pattern, unsafe { Target::from_raw_parts(start, note.len) }, note)
    }
}

impl Endpoint {
    /// Whether a receive could gain by waiting here. Behind one that the worker has, it cannot.
    #[inline(always)]
    pub(super) fn may_defer(&self) -> bool {
        self.ops.receiving == 0 && self.deferred.len() < MOST && !self.peers.has_socket_names()
    }

    /// Finishes the oldest receives, for as long as their messages are next. After a send an answer is likely,
    /// so an `idle` caller then watches for the first for a moment.
    #[inline(always)]
    pub fn take_arrived(&mut self, bound: &mut Bound, idle: bool) {
        if !self.deferred.is_empty() {
            let linger = idle && std::mem::take(&mut self.has_sent);
            self.take_each(bound, linger);
        }
    }

    #[inline(never)]
    fn take_each(&mut self, bound: &mut Bound, mut linger: bool) {
        while let Some(&held) = self.deferred.front() {
            // SAFETY: it is still held.
            let (pattern, target, note) = unsafe { held.parts() };
            let Some(status) = self.worker.recv_if_next(pattern, target, std::mem::take(&mut linger)) else { return };
            self.deferred.pop_front();
            self.moved = true;
            self.succeed(&note, Some(status), bound);
        }
    }

    #[inline(always)]
    pub(super) fn post_deferred(&mut self, bound: &mut Bound) {
        if !self.deferred.is_empty() {
            self.post_each(bound);
        }
    }

    #[inline(never)]
    fn post_each(&mut self, bound: &mut Bound) {
        while let Some(held) = self.deferred.pop_front() {
            // SAFETY: it was held until now, and stays unfinished until its completion.
            let (note, posted) = unsafe {
                let (pattern, target, note) = held.parts();
                (note, self.worker.post_recv(pattern, target, held.note))
            };
            match posted {
                Ok(Posted::Done(completion)) => self.report(&note, &completion, bound),
                Ok(Posted::Pending(request)) => self.ops.add_packed(note.context, request),
                Err(error) => self.fail(Note::unpack(held.note), None, error, bound),
            }
        }
    }
}
