//! Reads and writes of one peer's memory, on an endpoint that carries nothing else.
//!
//! A device that refuses an access breaks the connection and drops all that is behind it. So an RMA channel serves
//! until its first failure, accounts for each of its jobs, and is replaced. Jobs are cut into pieces, which finish in
//! order. A write's completion says at most that the peer's device has it, and on iWARP only that it has left. A put is
//! done when a *fence*, which is a read behind it, has succeeded.

use std::collections::{HashMap, VecDeque};

use weftline_core::memory::{Region, copy_shared};
use weftline_core::transport::{Accessed, Sink};

use crate::dat::{Buffer, Dto, Lmr, Status, abi};
use crate::endpoints::{EndpointTable, Id, Tag};
use crate::memory::Registrar;
use crate::wire::Key;

/// Pieces under way. Each has a slot of the bounce buffer, whether or not it uses it.
const PIECES: usize = 32;
/// The receives and the requests of an RMA channel's endpoint. The last request is the fence.
pub const DEPTHS: (usize, usize) = (0, PIECES + 1);
const SLOT: usize = 8 << 10;
/// The memory that an RMA channel pins.
pub const BUFFERS: usize = PIECES * SLOT;
/// Up to this length, copying a job's bytes is cheaper than pinning them.
const BOUNCE_LIMIT: usize = 64 << 10;
/// Longer jobs are pinned a piece at a time, while earlier pieces move.
const PINNED_PIECE: usize = 512 << 10;
const MAX_FLYING: usize = 2 << 20;
/// A longer read takes several packets. If its key is revoked between them, soft-RoCE reports no refusal and the
/// connection just ends, which would leave the writes behind it in doubt. So no write goes behind one.
const ONE_PACKET: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Get,
    Put,
}

struct Job {
    verb: Verb,
    local: Region,
    remote: Key,
    /// The bytes that were posted, and those of them that have moved.
    posted: usize,
    moved: usize,
    /// The pieces, the fence and the place in the queue that it waits for.
    holds: usize,
    bounces: bool,
    /// Of a put: whether the fence behind it has succeeded.
    fenced: bool,
}

enum Piece {
    Part { token: u64, offset: usize, len: usize, slot: usize, lmr: Option<Lmr> },
    Fence(Vec<u64>),
}

/// How a job ended.
pub struct Report(u64, Accessed);

impl Report {
    pub fn deliver(self, sink: &mut dyn Sink) {
        // SAFETY: a job is reported once, when none of its pieces is in flight, and is done only if each has moved.
        unsafe { sink.accessed(self.0, self.1) };
    }
}

/// What an RMA channel works with.
pub struct Tools<'a> {
    pub endpoints: &'a mut EndpointTable,
    pub registrar: &'a Registrar,
    pub reports: &'a mut VecDeque<Report>,
}

pub struct RmaChannel {
    endpoint: Id,
    /// The link that uses it, until it fails or is stopped.
    pub link: Option<usize>,
    jobs: HashMap<u64, Job>,
    /// The jobs that have bytes to post, in order.
    queue: VecDeque<u64>,
    flying: VecDeque<Piece>,
    flying_bytes: usize,
    /// The parts that were posted, and those of them that have finished.
    posted: usize,
    finished: usize,
    /// How many parts must have finished before a write is posted.
    writes_from: usize,
    /// The puts that need the next fence. One fence at a time serves a stream of them.
    unfenced: Vec<u64>,
    fencing: bool,
    /// The peer's flush word, which a fence reads. It is known before the first job.
    flush_key: Option<Key>,
    /// Made for the first job.
    bounce: Option<Buffer>,
    stopped: bool,
    /// The status of the first piece that failed.
    failure: Option<Status>,
}

impl RmaChannel {
    pub fn new(endpoint: Id, link: usize) -> Self {
        Self {
            endpoint,
            link: Some(link),
            jobs: HashMap::new(),
            queue: VecDeque::new(),
            flying: VecDeque::new(),
            flying_bytes: 0,
            posted: 0,
            finished: 0,
            writes_from: 0,
            unfenced: Vec::new(),
            fencing: false,
            flush_key: None,
            bounce: None,
            stopped: false,
            failure: None,
        }
    }

    /// Whether it has ended by itself or been stopped, and so takes no more jobs.
    pub fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// Whether the peer's device has refused one of its pieces.
    pub fn was_refused(&self) -> bool {
        self.failure.is_some_and(Status::is_refusal)
    }

    /// Starts to move bytes between `local` and as many at `remote`, or returns false.
    ///
    /// # Safety
    /// The local bytes stay valid for the verb, and otherwise untouched, until the job's report.
    pub unsafe fn start(
        &mut self,
        tools: &mut Tools<'_>,
        token: u64,
        verb: Verb,
        local: Region,
        (remote, flush_key): (Key, Key),
    ) -> bool {
        if self.bounce.is_none() {
            self.bounce = Buffer::new(&tools.registrar.zone, BUFFERS, 0).ok();
        }
        if self.stopped || self.bounce.is_none() || local.len == 0 {
            return false;
        }
        self.flush_key = Some(flush_key);
        let bounces = local.len <= BOUNCE_LIMIT;
        self.jobs.insert(token, Job { verb, local, remote, posted: 0, moved: 0, holds: 1, bounces, fenced: false });
        self.queue.push_back(token);
        self.advance(tools);
        true
    }

    fn advance(&mut self, tools: &mut Tools<'_>) {
        while !self.stopped {
            self.post_parts(tools);
            if !self.post_fence(tools) {
                return;
            }
        }
    }

    /// A refusal fails the fence behind it, and the puts that wait for that fence are then made again. So that a put
    /// with a good key does not land twice, nothing with another key goes between a put and its fence.
    fn must_follow_fence(&self, token: u64) -> bool {
        let context = |token: &u64| self.jobs[token].remote.context;
        self.unfenced.last().is_some_and(|put| context(put) != context(&token))
    }

    fn post_parts(&mut self, tools: &mut Tools<'_>) {
        while let Some(&token) = self.queue.front()
            && !self.must_follow_fence(token)
            && self.posted - self.finished < PIECES
            && self.flying_bytes < MAX_FLYING
            && (self.finished >= self.writes_from || self.jobs[&token].verb != Verb::Put)
        {
            if self.post_part(tools, token).is_none() {
                return self.stop(tools);
            }
        }
    }

    /// Posts a fence if puts need one and none is in flight. Returns whether it did.
    fn post_fence(&mut self, tools: &mut Tools<'_>) -> bool {
        let is_due = !self.stopped && !self.fencing && !self.unfenced.is_empty();
        let Some(flush_key) = self.flush_key.filter(|_| is_due) else { return false };
        let read = Dto::Read(tools.registrar.flush_sink(), flush_key.part(0, 1));
        // SAFETY: nothing looks at the flush sink.
        if unsafe { tools.endpoints.post(self.endpoint, Tag::Other, read) }.is_err() {
            self.stop(tools);
            return false;
        }
        self.fencing = true;
        self.flying.push_back(Piece::Fence(std::mem::take(&mut self.unfenced)));
        true
    }

    /// Posts the next part of the first job in the queue.
    fn post_part(&mut self, tools: &mut Tools<'_>, token: u64) -> Option<()> {
        let (job, bounce, zone) = (self.jobs.get_mut(&token)?, self.bounce.as_ref()?, &tools.registrar.zone);
        let (offset, slot, writes) = (job.posted, self.posted % PIECES * SLOT, job.verb == Verb::Put);
        let long = job.local.part(offset, PINNED_PIECE.min(zone.adapter.max_transfer));
        let privileges = if writes { 0 } else { abi::MEM_PRIV_LOCAL_WRITE_FLAG };
        // SAFETY: the job's bytes stay valid until its report, which waits for the piece that holds this.
        let lmr = (!job.bounces).then(|| unsafe { Lmr::new(zone, long, privileges) }.ok()).flatten();
        // What cannot be pinned is copied.
        job.bounces = lmr.is_none();
        let len = if job.bounces { long.len.min(SLOT) } else { long.len };
        if job.bounces && writes {
            // SAFETY: the job's bytes are valid, and the part that had this slot has finished.
            unsafe { copy_shared(long.start, bounce.region(slot, len).start, len) };
        }
        let local = lmr.as_ref().map_or_else(|| bounce.lmr.part(slot, len), |lmr| lmr.part(0, len));
        let dto = (if writes { Dto::Write } else { Dto::Read })(local, job.remote.part(offset, len));
        // SAFETY: the slot or the job's bytes are left alone until the piece finishes or the endpoint is freed.
        unsafe { tools.endpoints.post(self.endpoint, Tag::Other, dto) }.ok()?;
        (job.posted, job.holds) = (offset + len, job.holds + 1);
        (self.posted, self.flying_bytes) = (self.posted + 1, self.flying_bytes + len);
        if !writes && len > ONE_PACKET {
            self.writes_from = self.posted;
        }
        self.flying.push_back(Piece::Part { token, offset, len, slot, lmr });
        if job.posted == job.local.len {
            self.queue.pop_front();
            // A put's hold passes from the queue to its fence.
            if writes { self.unfenced.push(token) } else { job.holds -= 1 }
        }
        Some(())
    }

    /// Takes the completion of the oldest piece. Returns which way and how many bytes the piece has moved, if any.
    pub fn completed(&mut self, tools: &mut Tools<'_>, status: Status) -> Option<(Verb, usize)> {
        let piece = self.flying.pop_front()?;
        let mut moved = None;
        if !status.is_success() {
            self.failure.get_or_insert(status);
            self.stop(tools);
        }
        match piece {
            Piece::Fence(puts) => {
                self.fencing = false;
                for token in puts {
                    if let Some(job) = self.jobs.get_mut(&token) {
                        job.fenced = status.is_success();
                    }
                    self.release(token, tools.reports);
                }
            }
            Piece::Part { token, offset, len, slot, lmr } => {
                (self.finished, self.flying_bytes) = (self.finished + 1, self.flying_bytes - len);
                if let (Some(job), Some(bounce), true) = (self.jobs.get_mut(&token), &self.bounce, status.is_success())
                {
                    job.moved += len;
                    moved = Some((job.verb, len));
                    if lmr.is_none() && job.verb != Verb::Put {
                        // SAFETY: the device has finished with the slot, and the job has not been reported.
                        unsafe { copy_shared(bounce.region(slot, len).start, job.local.part(offset, len).start, len) };
                    }
                }
                drop(lmr);
                self.release(token, tools.reports);
            }
        }
        if !self.stopped {
            self.advance(tools);
        } else if self.flying.is_empty() {
            std::mem::take(&mut self.unfenced).into_iter().for_each(|token| self.release(token, tools.reports));
        }
        moved
    }

    /// Takes one hold off a job, and reports it after the last.
    fn release(&mut self, token: u64, reports: &mut VecDeque<Report>) {
        let refused = self.was_refused();
        let Some(job) = self.jobs.get_mut(&token) else { return };
        job.holds -= 1;
        if job.holds > 0 {
            return;
        }
        let whole = job.moved == job.local.len;
        let outcome = match job.verb {
            Verb::Get if whole => Accessed::Done(0),
            Verb::Put if whole && job.fenced => Accessed::Done(0),
            Verb::Put if job.posted > 0 && !refused => Accessed::Unknown(
                self.failure.map_or("the put was stopped on its way".into(), |status| status.to_string()),
            ),
            _ => Accessed::Undone,
        };
        reports.push_back(Report(token, outcome));
        self.jobs.remove(&token);
    }

    /// Posts no more of a job, if it is one of these.
    pub fn stop_job(&mut self, token: u64, reports: &mut VecDeque<Report>) {
        if self.jobs.contains_key(&token)
            && let Some(at) = self.queue.iter().position(|&queued| queued == token)
        {
            self.queue.remove(at);
            self.release(token, reports);
        }
    }

    /// Ends the connection. Each job is reported as soon as the device has let go of its bytes.
    pub fn stop(&mut self, tools: &mut Tools<'_>) {
        if !std::mem::replace(&mut self.stopped, true) {
            tools.endpoints.retire(self.endpoint);
            std::mem::take(&mut self.queue).into_iter().for_each(|token| self.release(token, tools.reports));
        }
    }

    /// Reports what is left, now that the endpoint has been freed.
    pub fn finish(mut self, tools: &mut Tools<'_>) {
        while !self.flying.is_empty() {
            self.completed(tools, Status::FLUSHED);
        }
        std::mem::take(&mut self.unfenced).into_iter().for_each(|token| self.release(token, tools.reports));
    }
}
