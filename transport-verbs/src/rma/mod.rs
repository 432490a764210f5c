//! Reads, writes and atomics: cutting them into pieces, finding each piece registered memory, and sharing the
//! pieces among a peer's channels, each of which takes the next when it has room.
//!
//! A write's acknowledgement says that the peer's device has the bytes, and not that memory does. So writes are never
//! signalled: a small read follows them, which the device answers only once they are in memory.

mod channel;
mod shares;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

pub use channel::Channel;
use channel::{Memory, Piece};
pub use shares::{Gauge, SLOWEST_SHARING, Shares};
use slab::Slab;
use weftline_core::memory::{Region, copy_shared};
use weftline_core::transport::{Accessed, AtomicCode, Native};

use crate::device::Device;
use crate::memory::{Key, Lease, Registrar};
use crate::port_address::MAX_RAILS;
use crate::rail::Rail;
use crate::setup::Name;
use crate::wr::{Local, Remote, Verb, Wr, WrId};

/// A long transfer is registered this much at a time, while earlier pieces move.
const SPAN: usize = 1 << 20;
/// Shorter jobs keep to a lane's first channel.
const BULK_JOB: usize = 64 << 10;

pub struct Job {
    token: u64,
    peer: Name,
    operation: Native,
    /// Its address is that of the job's first byte.
    key: Key,
    /// What has not been posted, last first.
    unposted: Vec<Range<usize>>,
    in_flight: usize,
    /// Of an atomic: the word's old value, or the guess at it for an operation that the device lacks.
    value: u64,
    failure: Option<Accessed>,
    /// That of the last piece, which may cover the next.
    lease: Option<Lease>,
    /// Whether a connection has been dialled for it.
    has_dialled: bool,
}

/// A job that is over: its token, and how it went.
pub type Ended = (u64, Accessed);

/// A port's jobs.
#[derive(Default)]
pub struct Jobs {
    jobs: Slab<Job>,
    /// The jobs with pieces to post, for each peer that has any.
    pub waiting: HashMap<Name, VecDeque<usize>, foldhash::fast::FixedState>,
    pub ended: VecDeque<Ended>,
}

fn bytes_of(operation: Native) -> Region {
    match operation {
        Native::Put(bytes) | Native::Get(bytes) => bytes,
        _ => Region::host(std::ptr::null_mut(), 8),
    }
}

impl Job {
    /// `None` if the key does not allow it, or there is nothing to move.
    pub fn new(peer: Name, key: &[u8], offset: u64, operation: Native, token: u64) -> Option<Self> {
        let (mut key, len) = (Key::decode(key)?, bytes_of(operation).len);
        (len > 0 && offset.checked_add(len as u64)? <= key.len).then_some(())?;
        key.address = key.address.checked_add(offset)?;
        match operation {
            Native::Put(_) | Native::Get(_) => {}
            Native::Atomic(..) if key.address % 8 == 0 => {}
            _ => return None,
        }
        let unposted = std::iter::once(0..len).collect();
        Some(Self {
            token,
            peer,
            operation,
            key,
            unposted,
            in_flight: 0,
            value: 0,
            failure: None,
            lease: None,
            has_dialled: false,
        })
    }

    /// Whether a lane to this rail of the peer can carry it.
    pub fn suits(&self, remote_rail: usize) -> bool {
        self.key.on(remote_rail, matches!(self.operation, Native::Atomic(..))).is_some()
    }

    /// Whether it is long enough to be worth a lane's further channels.
    pub fn is_bulk(&self) -> bool {
        self.len() >= BULK_JOB
    }

    pub fn len(&self) -> usize {
        bytes_of(self.operation).len
    }

    /// Whether it is an atomic that some port of the peer's carries out.
    pub fn is_device_atomic(&self) -> bool {
        matches!(self.operation, Native::Atomic(..)) && (0..MAX_RAILS).any(|rail| self.suits(rail))
    }
}

/// A lane, as its channels need to know it.
pub struct Site<'a> {
    pub rail: &'a mut Rail,
    pub device: &'a Device,
    pub remote_rail: usize,
    /// How many of its channels are ready.
    pub channels: usize,
    /// All lanes to the peer.
    pub shares: &'a Shares,
    pub registrar: &'a Registrar,
}

impl Jobs {
    pub fn add(&mut self, job: Job) {
        self.waiting.entry(job.peer).or_default().push_back(self.jobs.insert(job));
    }

    /// The job whose pieces go to the peer next.
    pub fn next_for(&self, peer: Name) -> Option<&Job> {
        Some(&self.jobs[*self.waiting.get(&peer)?.front()?])
    }

    /// Posts the next piece of the peer's first job, if the channel can take it. The caller rings.
    pub fn post_next(&mut self, peer: Name, channel: &mut Channel, site: &mut Site<'_>) -> bool {
        let Some(&index) = self.waiting.get(&peer).and_then(VecDeque::front) else { return false };
        let (job, rail) = (&mut self.jobs[index], &mut *site.rail);
        let (whole, is_put) = (bytes_of(job.operation), matches!(job.operation, Native::Put(_)));
        let key = job.key.on(site.remote_rail, matches!(job.operation, Native::Atomic(..)));
        let lane = (site.remote_rail, site.channels);
        let longest = site.shares.longest_piece(lane, whole.len, channel.max_transfer(), |rail| job.suits(rail));
        let (Some(key), Some(longest), Some(left)) = (key, longest, job.unposted.last_mut()) else { return false };
        let Some(max_inline) = channel.room(rail, site.device.window) else { return false };
        let mut part = whole.part(left.start, left.len().min(longest));
        let inline = is_put && part.len <= max_inline;
        job.lease.take_if(|lease| !lease.covers(site.device.index, part));
        if job.lease.is_none() && !inline {
            let span = if site.shares.is_lone() { whole.part(left.start, SPAN.max(part.len)) } else { part };
            job.lease = site.registrar.lease(site.device.index, whole, span, !is_put);
        }
        let (local, memory) = match job.lease.clone() {
            _ if inline => (Local { start: part.start, len: part.len, key: 0 }, Memory::None),
            Some(lease) => (Local { start: part.start, len: part.len, key: lease.key() }, Memory::Leased(lease)),
            None => {
                let Some((buffer, size)) = channel.bounce(rail, part.len) else { return false };
                part = part.part(0, size);
                if is_put {
                    // SAFETY: a job's bytes are lent until it ends, and they fit the free buffer.
                    unsafe { copy_shared(part.start, buffer.start, part.len) };
                }
                (buffer.first(part.len), Memory::Bounce(buffer, size))
            }
        };
        let (range, leased) = (left.start..left.start + part.len, matches!(memory, Memory::Leased(_)));
        let remote = Remote { address: job.key.address.wrapping_add(range.start as u64), key };
        let verb = match job.operation {
            Native::Atomic(AtomicCode::Add, operand, _) => Verb::FetchAdd(remote, operand),
            Native::Atomic(AtomicCode::CompareSwap, new, expected) => Verb::CompareSwap(remote, expected, new),
            Native::Atomic(code, operand, _) => {
                Verb::CompareSwap(remote, job.value, code.combine(job.value, operand, 64))
            }
            _ if is_put => Verb::Write(remote),
            _ => Verb::Read(remote),
        };
        left.start = range.end;
        job.unposted.pop_if(|left| left.start == left.end);
        job.in_flight += 1;
        if job.unposted.is_empty() {
            self.unlist(peer, index);
        }
        let posted = (leased && !site.shares.is_lone() && part.len < whole.len).then(Instant::now);
        let piece = Piece { wr_id: 0, job: Some(index), range, memory, posted };
        // SAFETY: there is room, the piece keeps its memory, and the job does not end while it is in flight.
        unsafe { channel.post(rail, Wr { verb, local, inline, signalled: !is_put }, piece) };
        if leased {
            channel.flush(rail);
        }
        true
    }

    fn unlist(&mut self, peer: Name, index: usize) {
        let Some(queue) = self.waiting.get_mut(&peer) else { return };
        if let Some(at) = queue.iter().position(|&other| other == index) {
            queue.remove(at);
        }
        if queue.is_empty() {
            self.waiting.remove(&peer);
        }
    }

    /// Takes the pieces up to `wr_id`, which have succeeded. Returns the bytes that they have written and read.
    pub fn completed(&mut self, channel: &mut Channel, rail: &mut Rail, gauge: &mut Gauge, wr_id: WrId) -> [usize; 2] {
        let mut carried = [0; 2];
        while let Some(piece) = channel.pop() {
            let last = piece.wr_id == wr_id;
            if let Some(index) = piece.job {
                carried[usize::from(!matches!(self.jobs[index].operation, Native::Put(_)))] += piece.range.len();
                self.take_result(index, &piece);
            }
            if let Some(posted) = piece.posted {
                gauge.note(piece.range.len(), posted, Instant::now());
            }
            rail.completed(1);
            channel.release(rail, piece.memory);
            if last {
                break;
            }
        }
        carried
    }

    fn take_result(&mut self, index: usize, piece: &Piece) {
        let job = &mut self.jobs[index];
        match (job.operation, &piece.memory) {
            // SAFETY: the device has filled the buffer, and the job's bytes are still lent.
            (Native::Get(bytes), Memory::Bounce(buffer, _)) => unsafe {
                copy_shared(buffer.start, bytes.start.add(piece.range.start), piece.range.len());
            },
            (Native::Atomic(code, ..), Memory::Bounce(buffer, _)) => {
                // SAFETY: the device has put the old value there, and a buffer starts on a cache line.
                let old = unsafe { buffer.start.cast::<u64>().read() };
                let guess = std::mem::replace(&mut job.value, old);
                if guess != old && !matches!(code, AtomicCode::Add | AtomicCode::CompareSwap) {
                    return self.redo(index, piece.range.clone());
                }
            }
            _ => {}
        }
        self.land(index);
    }

    /// Notes that a piece is no longer in flight, and ends its job if that was all.
    fn land(&mut self, index: usize) {
        self.jobs[index].in_flight -= 1;
        self.end_if_over(index);
    }

    fn end_if_over(&mut self, index: usize) {
        if self.jobs[index].in_flight == 0 && self.jobs[index].unposted.is_empty() {
            let job = self.jobs.remove(index);
            self.ended.push_back((job.token, job.failure.unwrap_or(Accessed::Done(job.value))));
        }
    }

    /// Takes back a piece that had no effect.
    fn redo(&mut self, index: usize, range: Range<usize>) {
        let job = &mut self.jobs[index];
        if job.failure.is_none() {
            if job.unposted.is_empty() {
                self.waiting.entry(job.peer).or_default().push_back(index);
            }
            job.unposted.push(range);
        } else if matches!(job.operation, Native::Atomic(..)) {
            job.failure = Some(Accessed::Undone);
        }
        self.land(index);
    }

    /// Posts no more of a job. The caller then sees whether it is over.
    fn fail(&mut self, index: usize, failure: Accessed) {
        let job = &mut self.jobs[index];
        if !matches!(job.failure, Some(Accessed::Unknown(_))) {
            job.failure = Some(failure);
        }
        if !std::mem::take(&mut job.unposted).is_empty() {
            let peer = job.peer;
            self.unlist(peer, index);
        }
    }

    /// The peer's device refused the piece `wr_id`. It had carried out those before, and none after.
    /// Returns false, having changed nothing, unless that is a piece of a job.
    pub fn refused(&mut self, channel: &mut Channel, rail: &mut Rail, wr_id: WrId) -> bool {
        let Some(refused) = channel.place_of(wr_id) else {
            return false;
        };
        for (at, (job, range)) in channel.dismantle(rail).into_iter().enumerate() {
            match job {
                Some(index) if at < refused && matches!(self.jobs[index].operation, Native::Put(_)) => {
                    channel.written.push(index)
                }
                Some(index) if at == refused => {
                    self.fail(index, Accessed::Undone);
                    self.land(index);
                }
                Some(index) => self.redo(index, range),
                None => {}
            }
        }
        true
    }

    pub fn repaired(&mut self, channel: &mut Channel) {
        channel.written.drain(..).for_each(|index| self.land(index));
    }

    /// The channel is broken, and nothing is known of its writes and atomics. Its reads are made again on another
    /// lane if this one `is_lost`. If not, they may be the cause, and so are left to the protocol.
    pub fn broken(&mut self, channel: &mut Channel, rail: &mut Rail, why: &str, is_lost: bool) {
        let reads = |job: &Job| matches!(job.operation, Native::Get(_));
        let written = std::mem::take(&mut channel.written).into_iter().map(|index| (Some(index), 0..0));
        for (job, range) in written.chain(channel.dismantle(rail)) {
            match job {
                Some(index) if is_lost && reads(&self.jobs[index]) => self.redo(index, range),
                Some(index) => {
                    self.fail(
                        index,
                        if reads(&self.jobs[index]) { Accessed::Undone } else { Accessed::Unknown(why.into()) },
                    );
                    self.land(index);
                }
                None => {}
            }
        }
    }

    /// Whether one of the peer's waiting atomics needs a connection, and none has been dialled for it. The caller dials.
    pub fn claim_dial(&mut self, peer: Name, carried: impl Fn(&Job) -> bool) -> bool {
        let mut needs_dial = false;
        for &index in self.waiting.get(&peer).into_iter().flatten() {
            let job = &mut self.jobs[index];
            needs_dial |= job.is_device_atomic() && !carried(job) && !std::mem::replace(&mut job.has_dialled, true);
        }
        needs_dial
    }

    /// Gives up the peer's waiting jobs that no lane which is left can carry.
    pub fn strand(&mut self, peer: Name, carried: impl Fn(&Job) -> bool) {
        let waiting = self.waiting.get(&peer).into_iter().flatten().copied();
        for index in waiting.filter(|&index| !carried(&self.jobs[index])).collect::<Vec<_>>() {
            self.fail(index, Accessed::Undone);
            self.end_if_over(index);
        }
    }

    /// Ends a job once its pieces in flight have, which needs nothing of the peer's process.
    pub fn stop(&mut self, token: u64) {
        let found = self.jobs.iter().find(|(_, job)| job.token == token && !job.unposted.is_empty());
        if let Some((index, _)) = found {
            self.fail(index, Accessed::Undone);
            self.end_if_over(index);
        }
    }

    /// Whether nothing is in flight whose completion would bring the waiting jobs further.
    pub fn are_starved(&self) -> bool {
        !self.waiting.is_empty() && self.jobs.iter().all(|(_, job)| job.in_flight == 0)
    }
}
