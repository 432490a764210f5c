//! Reads, writes and atomics: finding each piece of a job registered memory, and sharing the pieces among a peer's
//! channels, each of which takes the next when it has room.
//!
//! A write's acknowledgement says that the peer's device has the bytes, and not that memory does. So writes are never
//! signalled: a small read follows them, which the device answers only once they are in memory.

mod channel;
mod shares;

use std::time::Instant;

pub use channel::Channel;
use channel::{Memory, Piece};
pub use shares::{Gauge, SLOWEST_SHARING, Shares};
use weftline_core::memory::copy_shared;
use weftline_core::rma_queue::{JobId, RmaQueue, bytes_of};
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

/// This transport's part of a job.
pub struct Access {
    /// Its address is that of the job's first byte, and its length the job's.
    key: Key,
    is_atomic: bool,
    /// That of the last piece, which may cover the next.
    lease: Option<Lease>,
    /// Whether a connection has been dialled for it.
    has_dialled: bool,
}

/// A port's jobs, by peer. The value of an atomic that the device lacks is the guess at its word, until it is done.
pub type Jobs = RmaQueue<Name, Access>;

impl Access {
    /// `None` if the key does not allow it, or there is nothing to move.
    #[inline]
    pub fn new(key: &[u8], offset: u64, operation: Native) -> Option<Self> {
        let (mut key, len) = (Key::decode(key)?, bytes_of(operation).len as u64);
        let is_within = len > 0 && offset.checked_add(len)? <= key.len;
        key.address = key.address.checked_add(offset)?;
        key.len = len;
        let is_atomic = matches!(operation, Native::Atomic(..));
        let is_known = matches!(operation, Native::Put(_) | Native::Get(_)) || (is_atomic && key.address % 8 == 0);
        (is_within && is_known).then_some(Self { key, is_atomic, lease: None, has_dialled: false })
    }

    /// Whether a lane to this rail of the peer can carry it.
    #[inline]
    pub fn suits(&self, remote_rail: usize) -> bool {
        self.key.on(remote_rail, self.is_atomic).is_some()
    }

    /// Whether it is long enough to be worth a lane's further channels.
    pub fn is_bulk(&self) -> bool {
        self.len() >= BULK_JOB
    }

    pub fn len(&self) -> usize {
        self.key.len as usize
    }

    /// Whether it is an atomic that some port of the peer's carries out.
    pub fn is_device_atomic(&self) -> bool {
        self.is_atomic && (0..MAX_RAILS).any(|rail| self.suits(rail))
    }
}

/// A lane, as its channels need to know it.
pub struct Site<'a> {
    pub rail: &'a mut Rail,
    pub device: &'a Device,
    pub remote_rail: usize,
    /// How many of its channels are ready.
    pub channels: usize,
    /// All lanes to the peer, if it has several or this one has several channels.
    pub shares: Option<&'a Shares>,
    pub registrar: &'a Registrar,
}

impl Site<'_> {
    fn is_lone(&self) -> bool {
        self.shares.is_none_or(Shares::is_lone)
    }
}

/// Posts the next piece of a job, if the channel can take it. The caller rings.
#[inline]
pub fn post_piece(jobs: &mut Jobs, id: JobId, channel: &mut Channel, site: &mut Site<'_>) -> bool {
    let (job, is_lone, rail) = (&mut jobs[id], site.is_lone(), &mut *site.rail);
    let (whole, left, is_put) = (bytes_of(job.operation), job.unposted(), job.is_put());
    let access = &mut job.state;
    let longest = site.shares.map_or(Some(channel.max_transfer()), |shares| {
        let lane = (site.remote_rail, site.channels);
        shares.longest_piece(lane, whole.len, channel.max_transfer(), |rail| access.suits(rail))
    });
    let (Some(key), Some(longest)) = (access.key.on(site.remote_rail, access.is_atomic), longest) else { return false };
    let Some(max_inline) = channel.room(rail, site.device.window) else { return false };
    let mut part = whole.part(left.start, left.len().min(longest));
    let inline = is_put && part.len <= max_inline;
    access.lease.take_if(|lease| !lease.covers(site.device.index, part));
    if access.lease.is_none() && !inline {
        let span = if is_lone { whole.part(left.start, SPAN.max(part.len)) } else { part };
        access.lease = site.registrar.lease(site.device.index, whole, span, !is_put);
    }
    let lease = if part.len == left.len() { access.lease.take() } else { access.lease.clone() };
    let (local, memory) = match lease {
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
    let remote = Remote { address: access.key.address.wrapping_add(range.start as u64), key };
    let verb = match job.operation {
        Native::Atomic(AtomicCode::Add, operand, _) => Verb::FetchAdd(remote, operand),
        Native::Atomic(AtomicCode::CompareSwap, new, expected) => Verb::CompareSwap(remote, expected, new),
        Native::Atomic(code, operand, _) => Verb::CompareSwap(remote, job.value, code.combine(job.value, operand, 64)),
        _ if is_put => Verb::Write(remote),
        _ => Verb::Read(remote),
    };
    jobs.posted(id, part.len);
    let posted = (leased && !is_lone && part.len < whole.len).then(Instant::now);
    let piece = Piece { wr_id: 0, job: Some(id), range, memory, posted };
    // SAFETY: there is room, the piece keeps its memory, and the job does not end while it is in flight.
    unsafe { channel.post(rail, Wr { verb, local, inline, signalled: !is_put }, piece) };
    if leased {
        channel.flush(rail);
    }
    true
}

/// Takes the pieces up to `wr_id`, which have succeeded. Returns the bytes that they have written and read.
#[inline]
pub fn completed(
    jobs: &mut Jobs,
    channel: &mut Channel,
    rail: &mut Rail,
    gauge: &mut Gauge,
    wr_id: WrId,
) -> [usize; 2] {
    let mut carried = [0; 2];
    while let Some(piece) = channel.pop() {
        let last = piece.wr_id == wr_id;
        if let Some(id) = piece.job {
            carried[usize::from(!jobs[id].is_put())] += piece.range.len();
            take_result(jobs, id, &piece);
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

#[inline]
fn take_result(jobs: &mut Jobs, id: JobId, piece: &Piece) {
    let job = &mut jobs[id];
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
                return jobs.give_back(id, piece.range.clone());
            }
        }
        _ => {}
    }
    jobs.release(id);
}

/// The peer's device refused the piece `wr_id`. It had carried out those before, and none after.
/// Returns false, having changed nothing, unless that is a piece of a job.
pub fn refused(jobs: &mut Jobs, channel: &mut Channel, rail: &mut Rail, wr_id: WrId) -> bool {
    let Some(refused) = channel.place_of(wr_id) else {
        return false;
    };
    for (at, (job, range)) in channel.dismantle(rail).into_iter().enumerate() {
        match job {
            Some(id) if at < refused && jobs[id].is_put() => channel.written.push(id),
            Some(id) if at == refused => {
                jobs.fail(id, Accessed::Undone);
                jobs.release(id);
            }
            Some(id) => jobs.give_back(id, range),
            None => {}
        }
    }
    true
}

/// The peer has answered the request for a new responder.
pub fn repaired(jobs: &mut Jobs, channel: &mut Channel) {
    channel.written.drain(..).for_each(|id| jobs.release(id));
}

/// The channel is broken, and nothing is known of its writes and atomics. Its reads are made again on another
/// lane if this one `is_lost`. If not, they may be the cause, and so are left to the protocol.
pub fn broken(jobs: &mut Jobs, channel: &mut Channel, rail: &mut Rail, why: &str, is_lost: bool) {
    let written = std::mem::take(&mut channel.written).into_iter().map(|id| (Some(id), 0..0));
    for (job, range) in written.chain(channel.dismantle(rail)) {
        let Some(id) = job else { continue };
        let reads = matches!(jobs[id].operation, Native::Get(_));
        if reads && is_lost {
            jobs.give_back(id, range);
        } else {
            jobs.fail(id, if reads { Accessed::Undone } else { Accessed::Unknown(why.into()) });
            jobs.release(id);
        }
    }
}

/// Whether one of the peer's waiting atomics needs a connection, and none has been dialled for it. The caller dials.
pub fn claim_dial(jobs: &mut Jobs, peer: Name, carried: impl Fn(&Access) -> bool) -> bool {
    let mut needs_dial = false;
    for id in jobs.waiting_for(peer) {
        let access = &mut jobs[id].state;
        needs_dial |=
            access.is_device_atomic() && !carried(access) && !std::mem::replace(&mut access.has_dialled, true);
    }
    needs_dial
}

/// Gives up the peer's waiting jobs that no lane which is left can carry.
pub fn strand(jobs: &mut Jobs, peer: Name, carried: impl Fn(&Access) -> bool) {
    for id in jobs.waiting_for(peer) {
        if !carried(&jobs[id].state) {
            jobs.fail(id, Accessed::Undone);
        }
    }
}
