//! A worker's queues and buffers on one port, and the one place where the two data paths part.
//!
//! Every request may end as a completion, since an error flushes the unsignalled ones too. So all of a rail's
//! requests in flight count against its completion queue, which must never overflow.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use weftline_core::Result;

use crate::buffers::{BUFFER, BULK, Buffer, Pool, Slab};
use crate::device::Device;
use crate::ibv::{self, QueuePair, Queues, Role};
#[cfg(feature = "mlx5")]
use crate::mlx5;
use crate::plain::Plain;
use crate::wr::{Completion, Wr, WrId};

/// Requests in flight on one queue pair.
pub const DEPTH: usize = 64;
const COMPLETIONS: usize = 8191;
const RECEIVES: usize = 255;
/// Buffers go back to the device this many at a time, or when the rail is idle.
const REFILL: usize = 16;
/// No queue pair has this number.
pub const NOBODY: u32 = u32::MAX;

pub struct Qp {
    pub handle: QueuePair,
    next: WrId,
    #[cfg(feature = "mlx5")]
    direct: Option<mlx5::SendQueue>,
}

/// Its QPs are dropped before it is.
pub struct Rail {
    pub pending: VecDeque<Completion>,
    /// The lane and the role of each queue pair.
    pub owners: HashMap<u32, (usize, Role), foldhash::fast::FixedState>,
    in_flight: usize,
    budget: usize,
    unoffered: usize,
    plain: Plain,
    #[cfg(feature = "mlx5")]
    pub direct: Option<mlx5::Direct>,
    pub queues: Arc<Queues>,
    pub pool: Pool,
    /// Empty until a long read or write is copied.
    pub bulk: Pool,
    /// Where the reads that only flush put their bytes.
    pub scratch: Buffer,
    inbox: Slab,
}

impl Rail {
    pub fn new(device: &Device) -> Result<Self> {
        // Under a locked-memory limit most of it is left for the other rails, the other workers and the user.
        let affordable = ibv::lock_limit().map_or(RECEIVES, |limit| limit as usize / 16 / BUFFER);
        Self::with_receives(device, affordable.clamp(2 * REFILL, RECEIVES))
    }

    pub fn with_receives(device: &Device, receives: usize) -> Result<Self> {
        let (adapter, completions) =
            (&device.adapter, COMPLETIONS.min(32 * receives.max(2 * REFILL) - 1).min(device.max_completions));
        let queues = Arc::new(Queues::new(adapter, completions, receives)?);
        let inbox = Slab::of_buffers(adapter, receives + 1, BUFFER)?;
        let mut rail = Self {
            pending: VecDeque::new(),
            owners: HashMap::default(),
            in_flight: 0,
            budget: completions.saturating_sub(receives),
            unoffered: 0,
            plain: Plain::default(),
            #[cfg(feature = "mlx5")]
            direct: device.mlx5.as_ref().and_then(|extras| extras.direct(&queues)).transpose()?,
            queues,
            pool: Pool::new(adapter, BUFFER),
            bulk: Pool::new(adapter, BULK),
            scratch: inbox.buffer(receives, BUFFER),
            inbox,
        };
        rail.pool.grow()?;
        (0..receives as u16).for_each(|index| rail.recycle(index));
        rail.refill();
        Ok(rail)
    }

    /// The data path, for people.
    pub fn path(&self) -> &'static str {
        #[cfg(feature = "mlx5")]
        if let Some(direct) = &self.direct {
            return direct.describe();
        }
        "verbs"
    }

    pub fn create_qp(&mut self, device: &Device, role: Role) -> Result<Qp> {
        let (domain, depth) = (device.adapter.domain.raw(), if role == Role::Responder { 1 } else { DEPTH });
        #[cfg(feature = "mlx5")]
        let domain = self.direct.as_ref().map_or(domain, mlx5::Direct::domain);
        // SAFETY: either domain lives as long as the rail.
        self.adopt(unsafe { QueuePair::new(&self.queues, domain, (device.port, device.partition.index), role, depth) }?)
    }

    /// Starts to post on a queue pair whose send queue is new, or has been reset.
    pub fn adopt(&mut self, handle: QueuePair) -> Result<Qp> {
        Ok(Qp {
            next: 0,
            #[cfg(feature = "mlx5")]
            direct: self.direct.as_mut().map(|direct| direct.attach(&handle)).transpose()?,
            handle,
        })
    }

    /// Destroys a QP that had `in_flight` requests, whose memory is then free.
    pub fn destroy(&mut self, qp: Qp, in_flight: usize) {
        let number = qp.handle.number;
        // A provider may take the QP's completions out of the queue, and their receive buffers with them.
        while self.pull() {}
        drop(qp);
        self.forget(number, in_flight);
        self.owners.remove(&number);
    }

    /// Makes sure that no completion so far is taken for one of a later QP with this number.
    pub fn forget(&mut self, number: u32, in_flight: usize) {
        while self.pull() {}
        self.pending.iter_mut().filter(|done| done.queue_pair == number).for_each(|done| done.queue_pair = NOBODY);
        self.completed(in_flight);
    }

    /// Whether a QP with `in_flight` requests may add one, and then two more that only signal or flush.
    /// Once half of the budget is gone, busy QPs wait so that quiet ones can go on.
    #[inline(always)]
    pub fn has_room(&self, in_flight: usize) -> bool {
        in_flight + 3 <= DEPTH
            && (self.in_flight < self.budget / 2 || (in_flight == 0 && self.in_flight < self.budget * 3 / 4))
    }

    /// Whether a buffer was refused since the last call, in which case no completion may come to end the wait.
    pub fn was_starved(&mut self) -> bool {
        std::mem::take(&mut self.pool.refused)
    }

    /// Whether one of those two more fits.
    pub fn has_spare_room(&self) -> bool {
        self.in_flight < self.budget
    }

    /// Adds a request, which starts at the next `ring`. No other QP is posted on in between.
    ///
    /// # Safety
    /// The QP is this rail's and has room. What the request names stays valid until it has completed or the QP
    /// is destroyed; inline bytes, until the ring.
    #[inline(always)]
    pub unsafe fn post(&mut self, qp: &mut Qp, wr: Wr<'_>) -> WrId {
        self.in_flight += 1;
        #[cfg(feature = "mlx5")]
        if let Some(queue) = &mut qp.direct {
            // SAFETY: the caller's promise.
            return unsafe { queue.post(wr) };
        }
        qp.next = qp.next.wrapping_add(1);
        self.plain.post(qp.next, wr);
        qp.next
    }

    /// Starts the requests that were added, of which there is at least one.
    #[inline(always)]
    pub fn ring(&mut self, qp: &mut Qp) -> io::Result<()> {
        #[cfg(feature = "mlx5")]
        if let (Some(direct), Some(queue)) = (&mut self.direct, &mut qp.direct) {
            direct.ring(queue);
            return Ok(());
        }
        // SAFETY: the promise of `post`.
        unsafe { self.plain.ring(&qp.handle) }
    }

    #[inline(always)]
    pub fn completed(&mut self, requests: usize) {
        self.in_flight -= requests;
    }

    /// Moves a batch from the completion queue to `pending`. Returns whether there was any.
    #[inline(always)]
    pub fn pull(&mut self) -> bool {
        #[cfg(feature = "mlx5")]
        if let Some(direct) = &mut self.direct {
            return direct.poll(&mut self.pending);
        }
        Plain::poll(&self.queues, &mut self.pending)
    }

    /// What is left to handle of a receive.
    ///
    /// # Safety
    /// The slice is not used after the buffer is recycled.
    #[inline(always)]
    pub unsafe fn unhandled<'a>(&self, done: &Completion) -> &'a [u8] {
        let start = self.inbox.buffer(done.id.into(), BUFFER).start;
        // SAFETY: the device has finished with the buffer, and the caller's promise.
        let whole = unsafe { std::slice::from_raw_parts(start, BUFFER.min(done.len as usize)) };
        whole.get(done.handled as usize..).unwrap_or_default()
    }

    #[inline(always)]
    pub fn recycle(&mut self, index: u16) {
        let buffer = self.inbox.buffer(index.into(), BUFFER).first(BUFFER);
        self.unoffered += 1;
        #[cfg(feature = "mlx5")]
        if let Some(direct) = &mut self.direct {
            return direct.offer(index, buffer);
        }
        self.plain.offer(index, buffer);
    }

    #[inline(always)]
    pub fn refill_if_due(&mut self) {
        if self.unoffered >= REFILL {
            self.refill();
        }
    }

    #[inline(never)]
    pub fn refill(&mut self) {
        if std::mem::take(&mut self.unoffered) == 0 {
            return;
        }
        #[cfg(feature = "mlx5")]
        if let Some(direct) = &mut self.direct {
            return direct.ring_receives();
        }
        // SAFETY: the inbox is dropped last.
        unsafe { self.plain.ring_receives(&self.queues) };
    }

    /// Has the next completion make the descriptor readable. Returns false if there is work already.
    pub fn arm(&mut self) -> bool {
        self.refill();
        let _events = self.queues.take_events();
        #[cfg(feature = "mlx5")]
        if let Some(direct) = &mut self.direct {
            direct.arm(_events);
            return !self.pull() && self.pending.is_empty();
        }
        Plain::arm(&self.queues) && !self.pull() && self.pending.is_empty()
    }
}
