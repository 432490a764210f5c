//! `ucp_worker_progress`: polling weftline, and then running the caller's callbacks.

use std::ffi::c_uint;
use std::time::{Duration, Instant};

use weftline::{Completion, Offers, PeerId, Posted, Selector, Target};

use super::{Locked, State, Worker};
use crate::abi::*;
use crate::am::{self, FETCHED, UNWATCHED};
use crate::request::{Kind, Request, Requests};
use crate::status::{Result, Status, guard};
use crate::{endpoint, listener};

/// Short cuts in a row, after which every peer and port gets a poll.
const SHORT_CUTS: u32 = 64;
/// A look that finds nothing for a held receive counts as this many short cuts.
const MISS: u32 = 4;
/// Messages in a row from one peer, after which receives are held for it.
const STREAM: u64 = 32;
/// Polls between looks at what needs a clock or a system call.
const POLLS_A_LOOK: u32 = 256;
/// Flushes between polls.
const FLUSHES_A_POLL: u32 = 16;
/// The longest time between two looks while a listener or a call is open.
const SOCKET_INTERVAL: Duration = Duration::from_micros(200);

/// What decides how each call polls.
pub struct Pace {
    short_cuts: u32,
    /// Whether the worker has sent since it last watched for an answer.
    pub has_sent: bool,
    /// Whether the last two messages came from one peer. Otherwise watching that peer would delay another's message.
    is_steady: bool,
    last_sender: Option<PeerId>,
    /// The count of finished receives when the sender last changed, or a held receive was last passed over.
    stream_began: u64,
    /// Counts of the tagged receives that have been posted and are over, and of all else that has finished.
    pub posted_receives: u64,
    finished_receives: u64,
    pub finished_others: u64,
    polls: u32,
    flushes: u32,
    /// Whether anything has moved since the last look.
    moved: bool,
    looked: Instant,
    offers: Offers,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            short_cuts: 0,
            has_sent: false,
            is_steady: false,
            last_sender: None,
            stream_began: 0,
            posted_receives: 0,
            finished_receives: 0,
            finished_others: 0,
            polls: 0,
            flushes: 0,
            moved: false,
            looked: Instant::now(),
            offers: Offers::default(),
        }
    }

    /// Whether a receive may skip the poll, and if so whether it is worth watching for its message.
    #[inline(always)]
    pub fn short_cut(&self) -> Option<bool> {
        (self.short_cuts < SHORT_CUTS).then_some(self.is_steady)
    }

    #[inline(always)]
    pub fn note_short_cut(&mut self, receives: usize) {
        self.short_cuts += 1;
        self.is_steady = true;
        self.moved = true;
        self.finished_receives += receives as u64;
    }

    fn operations(&self) -> u64 {
        self.finished_receives + self.finished_others
    }

    /// Whether a flush that is over at once must wait for a call of progress all the same, as one in a few does.
    ///
    /// A program that spins on a window and on `MPI_Win_flush` would otherwise make no progress: it would neither serve
    /// its peers' atomics nor run the callbacks in which Open MPI goes on with an accumulate.
    pub fn delays_flush(&mut self) -> bool {
        self.flushes = (self.flushes + 1) % FLUSHES_A_POLL;
        if self.flushes == 0 {
            self.short_cuts = SHORT_CUTS;
        }
        self.flushes == 0
    }

    /// Makes the next poll a thorough one.
    pub fn look_next(&mut self) {
        self.short_cuts = SHORT_CUTS;
        self.polls = POLLS_A_LOOK;
    }
}

impl State {
    /// Returns whether the receive had not matched. No completion follows then.
    pub fn cancel_receive(&mut self, receive: weftline::Request) -> bool {
        let is_cancelled = self.inner.cancel(receive) && self.inner.wait(receive).is_ok();
        self.pace.finished_receives += u64::from(is_cancelled);
        is_cancelled
    }

    /// Stores a receive's tag and length in its request, and gives its outcome.
    #[inline(always)]
    pub fn note_received(&mut self, request: Request, completion: &Completion) -> Status {
        let info = |status: weftline::Status| TagInfo { sender_tag: status.tag.0, length: status.len };
        match completion.result() {
            Ok(status) => {
                self.pace.is_steady = self.pace.last_sender.replace(status.peer) == Some(status.peer);
                if !self.pace.is_steady {
                    self.pace.stream_began = self.pace.finished_receives;
                }
                request.info.set(info(status));
                Status::OK
            }
            Err(error) => {
                request.info.set(completion.status().map_or(TagInfo { sender_tag: 0, length: 0 }, info));
                self.failures.report(&error)
            }
        }
    }

    /// Posts a tagged receive, and gives its outcome if it is over already. No receive may be held.
    ///
    /// # Safety
    /// The room is lent until the request has completed.
    #[inline(always)]
    pub unsafe fn post_receive(
        &mut self,
        request: Request,
        selector: impl Into<Selector>,
        room: Target<'_>,
    ) -> Option<Status> {
        // SAFETY: the caller's promise.
        match unsafe { self.inner.post_recv(selector, room, request.as_context()) } {
            Ok(Posted::Pending(handle)) => {
                request.handle.set(Some(handle));
                self.pace.posted_receives += 1;
                None
            }
            Ok(Posted::Done(completion)) => {
                self.pace.finished_others += 1;
                Some(self.note_received(request, &completion))
            }
            Err(error) => Some(error.into()),
        }
    }

    /// Finishes the receives whose messages are next from the peer that spoke last. Returns whether that stands for a
    /// poll.
    #[inline(always)]
    fn take_short_cut(&mut self, worker: &Locked<'_>) -> bool {
        let Some(is_steady) = self.pace.short_cut() else { return false };
        let linger = std::mem::take(&mut self.pace.has_sent) && is_steady;
        if worker.held().is_empty() {
            let is_taken = self.take_arrivals(worker.requests(), linger);
            let Pace { posted_receives, finished_receives, stream_began, .. } = self.pace;
            if is_taken && posted_receives == finished_receives && finished_receives - stream_began >= STREAM {
                worker.held().open();
            }
            return is_taken;
        }
        match self.fill_held(worker, linger) {
            Some(0) => self.pace.short_cuts += MISS,
            Some(filled) => {
                self.pace.posted_receives += filled as u64;
                self.pace.note_short_cut(filled);
            }
            None => {
                self.pace.stream_began = self.pace.finished_receives;
                return false;
            }
        }
        true
    }

    #[inline(never)]
    fn take_arrivals(&mut self, requests: &Requests, linger: bool) -> bool {
        let taken = self.inner.take_arrivals(linger, |completion| {
            // SAFETY: each raw receive has its request as its context.
            let request = unsafe { Request::from_context(completion.context()) };
            if let Ok(status) = completion.result() {
                request.info.set(TagInfo { sender_tag: status.tag.0, length: status.len });
            }
            requests.finish(request, Status::OK);
        });
        if taken > 0 {
            self.pace.note_short_cut(taken);
        }
        taken > 0
    }

    /// Polls every port. Returns whether anything moved.
    #[inline(never)]
    fn poll(&mut self, worker: &Locked<'_>) -> bool {
        if !worker.held().is_empty() {
            self.post_held(worker);
        }
        let moved = self.inner.progress();
        self.pace.short_cuts = 0;
        self.pace.moved |= moved;
        self.pace.polls += 1;
        let has_sockets = !self.listeners.is_empty() || self.endpoints.is_calling();
        if self.pace.polls >= POLLS_A_LOOK || (has_sockets && self.pace.looked.elapsed() >= SOCKET_INTERVAL) {
            self.look_around(worker);
        }
        self.collect(worker);
        moved
    }

    /// Takes what weftline's polls have brought.
    #[inline(always)]
    pub fn collect(&mut self, worker: &Locked<'_>) {
        self.take_completions(worker.requests());
        if worker.worker.context.features & UCP_FEATURE_STREAM != 0 {
            self.serve_streams(worker.requests());
        }
        while let Some(event) = self.inner.next_event() {
            self.on_event(event, worker.requests());
        }
    }

    #[inline(always)]
    pub fn take_completions(&mut self, requests: &Requests) {
        while let Some(completion) = self.inner.next_completion() {
            self.finish(completion, requests);
        }
    }

    #[inline(always)]
    pub fn finish(&mut self, completion: Completion, requests: &Requests) {
        let request = match completion.context() {
            UNWATCHED => return,
            FETCHED => return self.inbox.on_fetched(completion),
            // SAFETY: every other context is a request.
            context => unsafe { Request::from_context(context) },
        };
        let outcome = match request.kind.get() {
            Kind::TagReceive => {
                self.pace.finished_receives += 1;
                self.note_received(request, &completion)
            }
            Kind::ByteReceive => self.note_received(request, &completion),
            Kind::Fetch | Kind::Send => self.note_sent(request, &completion),
        };
        requests.finish(request, outcome);
    }

    /// Gives the outcome of anything but a receive, and stores an atomic's old value.
    #[inline]
    pub fn note_sent(&mut self, request: Request, completion: &Completion) -> Status {
        self.pace.finished_others += 1;
        match completion.result() {
            Ok(status) if request.kind.get() == Kind::Fetch => crate::rma::store_old_value(request, status),
            Ok(_) => {}
            Err(error) => return self.failures.report(&error),
        }
        Status::OK
    }

    #[cold]
    fn look_around(&mut self, worker: &Locked<'_>) {
        if self.pace.polls >= POLLS_A_LOOK {
            self.pace.polls = 0;
            if !std::mem::take(&mut self.pace.moved) {
                // MPI layers spin. With more ranks than cores, the one that this waits for needs the core.
                std::thread::yield_now();
            }
            self.tend_peers();
        }
        self.pace.looked = Instant::now();
        self.advance_calls(worker.requests());
        self.listeners.iter_mut().for_each(|(_, listener)| listener.poll());
    }

    /// Does for peers what depends on the time. Returns how long it is until there is more to do.
    pub fn tend_peers(&mut self) -> Duration {
        let (operations, awaits_message) =
            (self.pace.operations(), self.pace.posted_receives > self.pace.finished_receives);
        self.forget_departed_peers();
        let addresses = self.endpoints.addresses();
        let offer = self.pace.offers.make_if_idle(&mut self.inner, operations, addresses.len(), |at| {
            addresses.get(at).map(|(_, address)| address.clone())
        });
        offer.min(self.failures.end_job_if_stuck(operations, awaits_message))
    }

    /// Whether a callback other than a request's is due.
    #[inline(always)]
    pub fn has_notices(&self) -> bool {
        self.inbox.has_messages()
            || self.endpoints.has_notices()
            || (!self.listeners.is_empty() && self.listeners.iter().any(|(_, listener)| listener.has_callers()))
    }
}

impl Locked<'_> {
    /// Returns how many things have happened.
    #[inline(always)]
    pub fn progress(&self) -> Result<usize> {
        let (moved, has_notices) = self.with(|state| {
            Ok(if state.take_short_cut(self) { (false, false) } else { (state.poll(self), state.has_notices()) })
        })?;
        let completed = usize::from(moved) + self.requests().complete_finished();
        Ok(if has_notices { completed + self.give_notices()? } else { completed })
    }

    /// A peer's messages come before the news of its end.
    #[inline(never)]
    fn give_notices(&self) -> Result<usize> {
        let messages = am::dispatch(self)?;
        let completed = self.requests().complete_finished();
        let are_all_given = self.with(|state| Ok(!state.inbox.has_messages()))?;
        let failures = if are_all_given { endpoint::report_failures(self)? } else { 0 };
        Ok(messages + completed + failures + listener::announce_callers(self)?)
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_progress(worker: Option<&Worker>) -> c_uint {
    guard(|| worker.require("worker")?.lock().progress(), |_| 0) as c_uint
}
