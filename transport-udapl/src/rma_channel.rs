//! Reads and writes of one peer's memory, on an endpoint that carries nothing else.
//!
//! A device that refuses an access breaks the connection and drops all that is behind it. So an RMA channel serves
//! until its first failure, and is replaced. Its pieces finish in order. A write's completion says at most that the
//! peer's device has it, and on iWARP only that it has left. A put is done when a *fence*, which is a read behind it,
//! has succeeded.

use std::collections::VecDeque;

use weftline_core::memory::copy_shared;
use weftline_core::rma_queue::{JobId, RmaQueue, bytes_of};
use weftline_core::transport::{Accessed, Native};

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

/// This transport's part of a job.
pub struct Access {
    remote: Key,
    bounces: bool,
}

/// A port's jobs, by the place of their RMA channel.
pub type Jobs = RmaQueue<usize, Access>;

enum Piece {
    Part { job: JobId, offset: usize, len: usize, slot: usize, lmr: Option<Lmr> },
    Fence(Vec<JobId>),
}

/// What an RMA channel works with.
pub struct Tools<'a> {
    pub endpoints: &'a mut EndpointTable,
    pub registrar: &'a Registrar,
    pub jobs: &'a mut Jobs,
}

pub struct RmaChannel {
    endpoint: Id,
    /// Its place among the port's RMA channels.
    place: usize,
    /// The link that uses it, until it fails or is stopped.
    pub link: Option<usize>,
    flying: VecDeque<Piece>,
    flying_bytes: usize,
    /// The parts that were posted, and those of them that have finished.
    posted: usize,
    finished: usize,
    /// How many parts must have finished before a write is posted.
    writes_from: usize,
    /// The puts that are held for the next fence. One fence at a time serves a stream of them.
    unfenced: Vec<JobId>,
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
    pub fn new(endpoint: Id, place: usize, link: usize) -> Self {
        Self {
            endpoint,
            place,
            link: Some(link),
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

    /// Starts a put or a get of as many bytes at `remote`, or returns false.
    ///
    /// # Safety
    /// The operation's bytes stay valid, and otherwise untouched, until the job's report.
    pub unsafe fn start(
        &mut self,
        tools: &mut Tools<'_>,
        token: u64,
        operation: Native,
        (remote, flush_key): (Key, Key),
    ) -> bool {
        if self.bounce.is_none() {
            self.bounce = Buffer::new(&tools.registrar.zone, BUFFERS, 0).ok();
        }
        let len = bytes_of(operation).len;
        if self.stopped || self.bounce.is_none() || len == 0 {
            return false;
        }
        self.flush_key = Some(flush_key);
        tools.jobs.add(token, self.place, operation, Access { remote, bounces: len <= BOUNCE_LIMIT });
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
    fn must_follow_fence(&self, jobs: &Jobs, job: JobId) -> bool {
        let context = |job: JobId| jobs[job].state.remote.context;
        self.unfenced.last().is_some_and(|&put| context(put) != context(job))
    }

    fn post_parts(&mut self, tools: &mut Tools<'_>) {
        while let Some(job) = tools.jobs.first_for(self.place)
            && !self.must_follow_fence(tools.jobs, job)
            && self.posted - self.finished < PIECES
            && self.flying_bytes < MAX_FLYING
            && (self.finished >= self.writes_from || !tools.jobs[job].is_put())
        {
            if self.post_part(tools, job).is_none() {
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

    fn post_part(&mut self, tools: &mut Tools<'_>, id: JobId) -> Option<()> {
        let (job, bounce, zone) = (&mut tools.jobs[id], self.bounce.as_ref()?, &tools.registrar.zone);
        let (left, slot, writes) = (job.unposted(), self.posted % PIECES * SLOT, job.is_put());
        let long = bytes_of(job.operation).part(left.start, PINNED_PIECE.min(zone.adapter.max_transfer));
        let privileges = if writes { 0 } else { abi::MEM_PRIV_LOCAL_WRITE_FLAG };
        // SAFETY: the job's bytes stay valid until its report, which waits for the piece that holds this.
        let lmr = (!job.state.bounces).then(|| unsafe { Lmr::new(zone, long, privileges) }.ok()).flatten();
        // What cannot be pinned is copied.
        job.state.bounces = lmr.is_none();
        let len = if lmr.is_none() { long.len.min(SLOT) } else { long.len };
        if lmr.is_none() && writes {
            // SAFETY: the job's bytes are valid, and the part that had this slot has finished.
            unsafe { copy_shared(long.start, bounce.region(slot, len).start, len) };
        }
        let local = lmr.as_ref().map_or_else(|| bounce.lmr.part(slot, len), |lmr| lmr.part(0, len));
        let dto = (if writes { Dto::Write } else { Dto::Read })(local, job.state.remote.part(left.start, len));
        // SAFETY: the slot or the job's bytes are left alone until the piece finishes or the endpoint is freed.
        unsafe { tools.endpoints.post(self.endpoint, Tag::Other, dto) }.ok()?;
        tools.jobs.posted(id, len);
        self.posted += 1;
        self.flying_bytes += len;
        self.flying.push_back(Piece::Part { job: id, offset: left.start, len, slot, lmr });
        if writes && len == left.len() {
            tools.jobs.hold(id);
            self.unfenced.push(id);
        } else if !writes && len > ONE_PACKET {
            self.writes_from = self.posted;
        }
        Some(())
    }

    /// Takes the completion of the oldest piece. Returns the bytes that it has written and read.
    pub fn completed(&mut self, tools: &mut Tools<'_>, status: Status) -> [usize; 2] {
        let mut carried = [0; 2];
        let Some(piece) = self.flying.pop_front() else { return carried };
        if !status.is_success() {
            self.failure.get_or_insert(status);
            self.stop(tools);
        }
        match piece {
            Piece::Fence(puts) => {
                self.fencing = false;
                self.release_puts(tools.jobs, puts, self.failure.is_none());
            }
            Piece::Part { job, offset, len, slot, lmr } => {
                self.finished += 1;
                self.flying_bytes -= len;
                match (tools.jobs[job].operation, &self.bounce) {
                    // What a put has come to is settled with its fence.
                    (Native::Put(_), _) => carried[0] = if status.is_success() { len } else { 0 },
                    (Native::Get(bytes), Some(bounce)) if status.is_success() => {
                        carried[1] = len;
                        if lmr.is_none() {
                            // SAFETY: the device has finished with the slot, and the piece still holds the job.
                            unsafe { copy_shared(bounce.region(slot, len).start, bytes.part(offset, len).start, len) };
                        }
                    }
                    _ => tools.jobs.fail(job, Accessed::Undone),
                }
                drop(lmr);
                tools.jobs.release(job);
            }
        }
        if !self.stopped {
            self.advance(tools);
        } else if self.flying.is_empty() {
            self.give_up_unfenced(tools.jobs);
        }
        carried
    }

    fn release_puts(&self, jobs: &mut Jobs, puts: Vec<JobId>, are_fenced: bool) {
        for put in puts {
            if self.was_refused() {
                jobs.fail(put, Accessed::Undone);
            } else if !are_fenced {
                let why = self.failure.map_or("the put was stopped on its way".into(), |status| status.to_string());
                jobs.fail(put, Accessed::Unknown(why));
            }
            jobs.release(put);
        }
    }

    fn give_up_unfenced(&mut self, jobs: &mut Jobs) {
        let puts = std::mem::take(&mut self.unfenced);
        self.release_puts(jobs, puts, false);
    }

    /// Ends the connection. Each job is reported as soon as the device has let go of its bytes.
    pub fn stop(&mut self, tools: &mut Tools<'_>) {
        if std::mem::replace(&mut self.stopped, true) {
            return;
        }
        tools.endpoints.retire(self.endpoint);
        for job in tools.jobs.waiting_for(self.place) {
            // Whether a put that has begun is in doubt is known only once its pieces have ended.
            if tools.jobs[job].is_put() && tools.jobs[job].has_begun() {
                tools.jobs.hold(job);
                self.unfenced.push(job);
            }
            tools.jobs.fail(job, Accessed::Undone);
        }
    }

    /// Ends what is left, now that the endpoint has been freed.
    pub fn finish(mut self, tools: &mut Tools<'_>) {
        while !self.flying.is_empty() {
            self.completed(tools, Status::FLUSHED);
        }
        self.give_up_unfenced(tools.jobs);
    }
}
