//! A worker's queues and buffers on one port, and the one place where the two data paths part.
//!
//! Every request may end as a completion, since an error flushes the unsignalled ones too. So all of a rail's
//! requests in flight count against its completion queue, which must never overflow.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;

use weftline_core::Result;

use crate::buffers::{BUFFER, BULK, Pool, Slab};
use crate::credits::Windows;
use crate::device::Device;
use crate::ibv::{self, Cq, QueuePair, Role};
use crate::inbox::{DATAGRAM_ID, Inbox, REFILL};
#[cfg(feature = "mlx5")]
use crate::mlx5;
use crate::permits::Permits;
use crate::plain;
use crate::sys::ibv_access_flags;
use crate::wr::{Completion, Local, Wr, WrId};

/// Requests in flight on one queue pair.
pub const DEPTH: usize = 64;
const MOST_RECEIVES: usize = 4095;
const MOST_DATAGRAMS: usize = 1023;
/// The completions that are kept for send WRs, at least.
const LEAST_SENDS: usize = 512;
const LEAST_COMPLETIONS: usize = 2047;
/// No queue pair has this number.
pub const NOBODY: u32 = u32::MAX;

pub struct Qp {
    pub handle: QueuePair,
    next: WrId,
    #[cfg(feature = "mlx5")]
    direct: Option<mlx5::SendQueue>,
}

/// What a QP belongs to. A lane is named by its slot, and a channel by its place in the lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Datagrams,
    Messages { slot: usize },
    Channel { slot: usize, channel: u8 },
    Responder { slot: usize },
}

/// Its QPs are dropped before it is.
pub struct Rail {
    pub pending: VecDeque<Completion>,
    /// By QP number.
    pub owners: HashMap<u32, Owner, foldhash::fast::FixedState>,
    in_flight: usize,
    budget: usize,
    plain: plain::Sends,
    #[cfg(feature = "mlx5")]
    pub direct: Option<mlx5::Direct>,
    pub cq: Arc<Cq>,
    pub inbox: Inbox,
    pub windows: Windows,
    /// One for each reliable connection that has its QPs, or is being dialled.
    pub connections: Permits,
    /// The UD QP has its own, since no credit limits what is sent to it.
    pub datagram_inbox: Inbox,
    pub pool: Pool,
    /// Empty until a long read or write is copied.
    pub bulk: Pool,
    scratch: Slab,
}

impl Rail {
    pub fn new(device: &Device) -> Result<Self> {
        // Under a locked-memory limit most of it is left for the other rails, the other workers and the user.
        let affordable = ibv::lock_limit().map_or(MOST_RECEIVES, |limit| limit as usize / 8 / BUFFER);
        let allowed = MOST_RECEIVES.min(device.max_receives).min(device.max_completions / 4);
        Self::with_receives(device, affordable.max(2 * REFILL).min(allowed))
    }

    pub fn with_receives(device: &Device, receives: usize) -> Result<Self> {
        let datagrams = receives.min(MOST_DATAGRAMS);
        let completions =
            (receives + (receives + 1).max(datagrams + LEAST_SENDS)).max(LEAST_COMPLETIONS).min(device.max_completions);
        let cq = Arc::new(Cq::new(&device.adapter, completions)?);
        let mut rail = Self {
            pending: VecDeque::new(),
            owners: HashMap::default(),
            in_flight: 0,
            budget: completions.saturating_sub(receives + datagrams),
            plain: plain::Sends::default(),
            #[cfg(feature = "mlx5")]
            direct: device.mlx5.as_ref().and_then(|extras| extras.direct(&cq)).transpose()?,
            cq,
            inbox: Inbox::for_messages(device, receives)?,
            windows: Windows::default(),
            connections: Permits::default(),
            datagram_inbox: Inbox::for_datagrams(device, datagrams)?,
            pool: Pool::new(device, BUFFER),
            bulk: Pool::new(device, BULK),
            scratch: Slab::new(&device.adapter, 8, ibv_access_flags(0))?,
        };
        rail.pool.grow()?;
        Ok(rail)
    }

    /// Where the reads that only flush put their bytes.
    pub fn scratch(&self) -> Local {
        self.scratch.part(0, 8)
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
        let srq = if role == Role::Datagrams { &self.datagram_inbox.srq } else { &self.inbox.srq };
        let port = (device.port, device.partition.index);
        // SAFETY: either domain lives as long as the rail.
        let handle = unsafe { QueuePair::new((&self.cq, srq), domain, port, role, depth) }?;
        #[cfg(feature = "mlx5")]
        if let (Some(direct), Role::Datagrams) = (&mut self.direct, role) {
            direct.ud_qp = handle.number;
        }
        self.adopt(handle)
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
        self.plain.add(qp.next, wr);
        qp.next
    }

    /// Posts and rings a short inline send, if the QP is on the direct path. See `SendQueue::post_short`.
    ///
    /// # Safety
    /// As for that.
    #[cfg(feature = "mlx5")]
    #[inline(always)]
    pub unsafe fn post_short(
        &mut self,
        qp: &mut Qp,
        (head, words, body): ([u8; 4], [u64; 2], &[u8]),
        signalled: bool,
    ) -> Option<WrId> {
        let (direct, queue) = self.direct.as_mut().zip(qp.direct.as_mut())?;
        self.in_flight += 1;
        // SAFETY: the caller's promise.
        let wr_id = unsafe { queue.post_short(head, words, body, signalled) };
        direct.ring(queue);
        Some(wr_id)
    }

    /// Whether it is on the direct path.
    pub fn is_direct(&self) -> bool {
        #[cfg(feature = "mlx5")]
        return self.direct.is_some();
        #[cfg(not(feature = "mlx5"))]
        false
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
        unsafe { self.plain.post(&qp.handle) }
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
            return direct.poll([&mut self.inbox.direct, &mut self.datagram_inbox.direct], &mut self.pending);
        }
        plain::poll(&self.cq, &mut self.pending)
    }

    /// Empties the completion queue, and takes from `pending` the completions of one QP's receives, or else of its sends.
    pub fn take_completions(&mut self, queue_pair: u32, received: bool) -> Vec<Completion> {
        while self.pull() {}
        let is_wanted = |done: &Completion| done.received == received && done.queue_pair == queue_pair;
        let wanted = self.pending.iter().copied().filter(is_wanted).collect();
        self.pending.retain(|done| !is_wanted(done));
        wanted
    }

    /// What is left to handle of a packet that a message QP has received.
    ///
    /// # Safety
    /// The slice is not used after the buffer is recycled.
    #[inline(always)]
    pub unsafe fn unhandled<'a>(&self, done: &Completion) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { self.inbox.received(done.id, done.len) }.get(done.handled as usize..).unwrap_or_default()
    }

    /// Takes back the buffer of a receive of either kind.
    pub fn recycle(&mut self, id: u16) {
        if id & DATAGRAM_ID == 0 {
            self.inbox.recycle(id);
        } else {
            self.datagram_inbox.recycle(id);
            self.datagram_inbox.refill_if_due();
        }
    }

    pub fn refill(&mut self) {
        self.inbox.refill();
        self.datagram_inbox.refill();
    }

    /// Posts as many buffers as the windows promise.
    pub fn keep_promises(&mut self) {
        self.inbox.grow_to(self.windows.needed());
    }

    /// Has the next completion make the descriptor readable. Returns false if there is work already.
    pub fn arm(&mut self) -> bool {
        self.refill();
        let _events = self.cq.take_events();
        #[cfg(feature = "mlx5")]
        if let Some(direct) = &mut self.direct {
            direct.arm(_events);
            return !self.pull() && self.pending.is_empty();
        }
        plain::arm(&self.cq) && !self.pull() && self.pending.is_empty()
    }
}
