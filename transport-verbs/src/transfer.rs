//! Reads, writes and atomics: cutting them into pieces, finding each piece registered memory, and sharing the
//! pieces among a peer's lanes, each of which takes the next when it has room.
//!
//! A write's acknowledgement says that the peer's device has the bytes, and not that memory does. So writes are never
//! signalled: a small read follows them, which the device answers only once they are in memory.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;

use slab::Slab;
use weftline_core::Result;
use weftline_core::memory::{Region, copy_shared};
use weftline_core::transport::{Accessed, AtomicCode, Native};

use crate::buffers::{BUFFER, BULK, Buffer};
use crate::ibv::{AddressHandle, RcAttributes};
use crate::memory::{Key, Lease, Registrar};
use crate::port_address::MAX_RAILS;
use crate::rail::{Qp, Rail};
use crate::setup::Name;
use crate::wr::{Local, Remote, Verb, Wr, WrId};

/// The whole pages of an ordinary buffer.
const SHORT: usize = BUFFER & !0xfff;
/// The bytes of buffers that one channel may hold.
const MAX_BOUNCED: usize = 4 * BULK;
/// A long transfer is registered this much at a time, while earlier pieces move.
const SPAN: usize = 1 << 20;
/// With several lanes, a transfer is cut so that each gets a share, but no finer than this.
const MIN_STRIPE: usize = 128 << 10;
/// A lane that is more than this many times slower than another, such as one on a management port, gets no share.
const SLOWEST_SHARING: u64 = 4;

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
}

enum Memory {
    None,
    /// With its size, `SHORT` or `BULK`.
    Bounce(Buffer, usize),
    Leased(#[expect(dead_code, reason = "it is kept for its drop")] Lease),
}

struct Piece {
    wr_id: WrId,
    /// `None` for a read that only flushes.
    job: Option<usize>,
    range: Range<usize>,
    memory: Memory,
}

/// A lane's QP for our accesses.
pub struct Channel {
    pub qp: Option<Qp>,
    ready: bool,
    max_transfer: usize,
    flush: Remote,
    pieces: VecDeque<Piece>,
    bytes: usize,
    bounced: usize,
    /// Whether the last piece is a write.
    unflushed: bool,
    /// The jobs of the writes that went ahead of a refused piece. They are in memory once the peer has done the repair.
    written: Vec<usize>,
    /// Bytes written and read that the protocol has not heard of.
    pub carried: [usize; 2],
}

impl Channel {
    pub fn new(qp: Qp, max_transfer: usize, flush: Remote) -> Self {
        let (qp, pieces, written) = (Some(qp), VecDeque::new(), Vec::new());
        Self {
            qp,
            ready: false,
            max_transfer,
            flush,
            pieces,
            bytes: 0,
            bounced: 0,
            unflushed: false,
            written,
            carried: [0; 2],
        }
    }

    pub fn connect(&mut self, ah: &AddressHandle, responder: u32, attributes: &RcAttributes) -> Result<()> {
        self.qp.iter().try_for_each(|qp| qp.handle.connect(ah, responder, attributes))?;
        self.ready = true;
        Ok(())
    }

    pub fn is_unflushed(&self) -> bool {
        self.unflushed
    }

    /// # Safety
    /// As for `Rail::post`, with `memory` or the job's promise keeping the bytes.
    unsafe fn post(&mut self, rail: &mut Rail, wr: Wr<'_>, job: Option<usize>, range: Range<usize>, memory: Memory) {
        let Some(qp) = &mut self.qp else { return };
        self.bytes += range.len();
        self.unflushed = !wr.signalled;
        // SAFETY: the caller's promise.
        self.pieces.push_back(Piece { wr_id: unsafe { rail.post(qp, wr) }, job, range, memory });
    }

    /// Adds the read that ends a run of writes. Returns whether it did.
    pub fn flush(&mut self, rail: &mut Rail) -> bool {
        let due = self.unflushed && rail.has_spare_room();
        if due {
            let wr = Wr { verb: Verb::Read(self.flush), local: rail.scratch.first(8), inline: false, signalled: true };
            // SAFETY: `has_room` left a place for this, and the scratch buffer is the rail's.
            unsafe { self.post(rail, wr, None, 0..0, Memory::None) };
        }
        due
    }

    pub fn ring(&mut self, rail: &mut Rail) -> io::Result<()> {
        self.qp.as_mut().map_or(Ok(()), |qp| rail.ring(qp))
    }

    /// A buffer for all or the start of `len` bytes, and its size.
    fn bounce(&mut self, rail: &mut Rail, len: usize) -> Option<(Buffer, usize)> {
        let wanted = if len > SHORT { BULK } else { SHORT };
        (self.bounced + wanted <= MAX_BOUNCED).then_some(())?;
        let bulk = (wanted == BULK).then(|| rail.bulk.take(false)).flatten().map(|buffer| (buffer, BULK));
        bulk.or_else(|| Some((rail.pool.take(self.bounced == 0)?, SHORT))).inspect(|(_, size)| self.bounced += size)
    }

    fn release(&mut self, rail: &mut Rail, piece: Piece) {
        self.bytes -= piece.range.len();
        if let Memory::Bounce(buffer, size) = piece.memory {
            self.bounced -= size;
            if size == BULK { rail.bulk.give(buffer) } else { rail.pool.give(buffer) }
        }
    }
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
        Some(Self { token, peer, operation, key, unposted, in_flight: 0, value: 0, failure: None, lease: None })
    }

    /// Whether a lane to this rail of the peer can carry it.
    pub fn suits(&self, remote_rail: usize) -> bool {
        self.key.on(remote_rail, matches!(self.operation, Native::Atomic(..))).is_some()
    }

    /// The most that one piece on this lane may carry, unless the lane is to have none. The lanes take pieces in turn,
    /// so each one's are in proportion to its bandwidth.
    fn longest_piece(&self, site: &Site<'_>, max_transfer: usize) -> Option<usize> {
        if site.lanes == 1 {
            return Some(max_transfer);
        }
        let suited = (0..MAX_RAILS).filter(|&rail| self.suits(rail)).map(|rail| site.bandwidths[rail]);
        let (own, fastest) = (site.bandwidths[site.remote_rail], suited.clone().max()?);
        let is_sharing = |bandwidth: &u64| bandwidth * SLOWEST_SHARING >= fastest;
        let total: u64 = suited.filter(is_sharing).sum();
        let share = |len: usize, of: u64| (len as u128 * u128::from(own)).div_ceil(u128::from(of.max(1))) as usize;
        let longest = share(bytes_of(self.operation).len, total).min(share(max_transfer, fastest));
        is_sharing(&own).then(|| longest.next_multiple_of(4096).max(MIN_STRIPE).min(max_transfer))
    }
}

/// Where a channel stands.
pub struct Site<'a> {
    pub rail: &'a mut Rail,
    pub index: usize,
    pub remote_rail: usize,
    /// How many lanes the peer has.
    pub lanes: usize,
    /// The bandwidth of the lane to each rail of the peer, or 0 where there is none.
    pub bandwidths: &'a [u64; MAX_RAILS],
    pub registrar: &'a Registrar,
}

impl Jobs {
    pub fn add(&mut self, job: Job) {
        self.waiting.entry(job.peer).or_default().push_back(self.jobs.insert(job));
    }

    /// Posts the next piece of the peer's first job, if the channel can take it. The caller rings.
    pub fn post_next(&mut self, peer: Name, channel: &mut Channel, site: &mut Site<'_>) -> bool {
        let Some(&index) = self.waiting.get(&peer).and_then(VecDeque::front) else { return false };
        let Some(longest) = self.jobs[index].longest_piece(site, channel.max_transfer) else { return false };
        let (job, rail) = (&mut self.jobs[index], &mut *site.rail);
        let (whole, is_put) = (bytes_of(job.operation), matches!(job.operation, Native::Put(_)));
        let key = job.key.on(site.remote_rail, matches!(job.operation, Native::Atomic(..)));
        let open = channel.ready
            && channel.bytes < site.registrar.devices[site.index].window
            && rail.has_room(channel.pieces.len());
        let (true, Some(key), Some(left), Some(qp)) = (open, key, job.unposted.last_mut(), &channel.qp) else {
            return false;
        };
        let mut part = whole.part(left.start, left.len().min(longest));
        let inline = is_put && part.len <= qp.handle.max_inline;
        job.lease.take_if(|lease| !lease.covers(site.index, part));
        if job.lease.is_none() && !inline {
            let span = if site.lanes == 1 { whole.part(left.start, SPAN.max(part.len)) } else { part };
            job.lease = site.registrar.lease(site.index, whole, span, !is_put);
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
        // SAFETY: there is room, the piece keeps its memory, and the job does not end while it is in flight.
        unsafe { channel.post(rail, Wr { verb, local, inline, signalled: !is_put }, Some(index), range, memory) };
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

    /// Takes the pieces up to `wr_id`, which have succeeded.
    pub fn completed(&mut self, channel: &mut Channel, rail: &mut Rail, wr_id: WrId) {
        while let Some(piece) = channel.pieces.pop_front() {
            let last = piece.wr_id == wr_id;
            if let Some(index) = piece.job {
                channel.carried[usize::from(!matches!(self.jobs[index].operation, Native::Put(_)))] +=
                    piece.range.len();
                self.take_result(index, &piece);
            }
            rail.completed(1);
            channel.release(rail, piece);
            if last {
                break;
            }
        }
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

    /// Destroys the channel's QP, and gives the pieces that it had.
    fn dismantle(channel: &mut Channel, rail: &mut Rail) -> Vec<(WrId, Option<usize>, Range<usize>)> {
        channel.qp.take().into_iter().for_each(|qp| rail.destroy(qp, channel.pieces.len()));
        (channel.ready, channel.unflushed) = (false, false);
        let pieces = std::mem::take(&mut channel.pieces);
        let release = |piece: Piece| {
            let described = (piece.wr_id, piece.job, piece.range.clone());
            channel.release(rail, piece);
            described
        };
        pieces.into_iter().map(release).collect()
    }

    /// The peer's device refused the piece `wr_id`. It had carried out those before, and none after.
    /// Returns false, having changed nothing, unless that is a piece of a job.
    pub fn refused(&mut self, channel: &mut Channel, rail: &mut Rail, wr_id: WrId) -> bool {
        let Some(refused) = channel.pieces.iter().position(|piece| piece.wr_id == wr_id && piece.job.is_some()) else {
            return false;
        };
        for (at, (_, job, range)) in Self::dismantle(channel, rail).into_iter().enumerate() {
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
        let written = std::mem::take(&mut channel.written).into_iter().map(|index| (0, Some(index), 0..0));
        for (_, job, range) in written.chain(Self::dismantle(channel, rail)) {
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
