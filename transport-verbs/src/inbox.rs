//! An SRQ with its buffers. A buffer is with the device, or in a completion that has not been handled, or waits to be
//! posted again.

use std::sync::Arc;

use weftline_core::Result;

use crate::buffers::{BUFFER, Slab};
use crate::device::Device;
use crate::ibv::{Adapter, Srq};
#[cfg(feature = "mlx5")]
use crate::mlx5;
use crate::plain;
use crate::sys::ibv_access_flags;
use crate::wr::Local;

/// Buffers go back to the device this many at a time, or when the rail is idle.
pub const REFILL: usize = 16;
/// An inbox for messages gains this many buffers at a time.
const GROWTH: usize = 64;
/// This bit marks the ids of an inbox for datagrams.
pub const DATAGRAM_ID: u16 = 1 << 15;
/// Our longest datagram, with the 40 bytes that the device leaves before it.
pub const DATAGRAM_ROOM: usize = 256;
/// The longest that a port can receive.
const LONGEST_DATAGRAM: usize = 4096 + 40;

pub struct Inbox {
    /// By id, less `DATAGRAM_ID`.
    buffers: Vec<Local>,
    /// The buffers that have been recycled since the last refill.
    unposted: usize,
    plain: plain::Receives,
    #[cfg(feature = "mlx5")]
    pub direct: Option<mlx5::ReceiveQueue>,
    /// The most buffers that it may have.
    capacity: usize,
    pub srq: Arc<Srq>,
    slabs: Vec<Slab>,
    access: ibv_access_flags,
    adapter: Arc<Adapter>,
}

// SAFETY: the pointers are those of its own slabs and its own SRQ.
unsafe impl Send for Inbox {}

impl Inbox {
    fn new(device: &Device, capacity: usize) -> Result<Self> {
        let srq = Arc::new(Srq::new(&device.adapter, capacity)?);
        Ok(Self {
            buffers: Vec::new(),
            unposted: 0,
            plain: plain::Receives::default(),
            #[cfg(feature = "mlx5")]
            direct: device.mlx5.as_ref().and_then(|extras| extras.receives(&srq)).transpose()?,
            capacity,
            srq,
            slabs: Vec::new(),
            access: device.relaxed_ordering(),
            adapter: device.adapter.clone(),
        })
    }

    /// An inbox with its first buffers, which grows as far as `capacity`.
    pub fn for_messages(device: &Device, capacity: usize) -> Result<Self> {
        let mut inbox = Self::new(device, capacity)?;
        inbox.grow()?;
        Ok(inbox)
    }

    /// A datagram that overflows its buffer stops the QP, so each buffer has room for the longest. The buffers
    /// overlap, as ours are short: a stranger's long one only spoils a few others, which their senders repeat.
    pub fn for_datagrams(device: &Device, capacity: usize) -> Result<Self> {
        let mut inbox = Self::new(device, capacity)?;
        let slab = Slab::new(&inbox.adapter, capacity * DATAGRAM_ROOM + LONGEST_DATAGRAM, inbox.access)?;
        inbox.buffers.extend((0..capacity).map(|index| slab.part(index * DATAGRAM_ROOM, LONGEST_DATAGRAM)));
        inbox.slabs.push(slab);
        for index in 0..capacity as u16 {
            inbox.recycle(DATAGRAM_ID | index);
        }
        inbox.refill();
        Ok(inbox)
    }

    fn grow(&mut self) -> Result<()> {
        let (first, count) = (self.buffers.len(), GROWTH.min(self.capacity - self.buffers.len()));
        let slab = Slab::new(&self.adapter, count * BUFFER, self.access)?;
        self.buffers.extend((0..count).map(|index| slab.part(index * BUFFER, BUFFER)));
        self.slabs.push(slab);
        for id in first..first + count {
            self.recycle(id as u16);
        }
        self.refill();
        Ok(())
    }

    /// Adds buffers until there are `count`, as far as it may. Where memory cannot be pinned, it grows no more.
    pub fn grow_to(&mut self, count: usize) {
        while self.buffers.len() < count.min(self.capacity) {
            if self.grow().is_err() {
                self.capacity = self.buffers.len();
            }
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Where the receive with this id has put its bytes.
    #[inline(always)]
    pub fn start_of(&self, id: u16) -> *const u8 {
        self.buffers[usize::from(id & !DATAGRAM_ID)].start
    }

    /// Takes back the buffer of a completion.
    #[inline(always)]
    pub fn recycle(&mut self, id: u16) {
        let buffer = self.buffers[usize::from(id & !DATAGRAM_ID)];
        self.unposted += 1;
        #[cfg(feature = "mlx5")]
        if let Some(direct) = &mut self.direct {
            return direct.add(id, buffer);
        }
        self.plain.add(id, buffer);
    }

    #[inline(always)]
    pub fn refill_if_due(&mut self) {
        if self.unposted >= REFILL {
            self.refill();
        }
    }

    #[inline(never)]
    pub fn refill(&mut self) {
        if std::mem::take(&mut self.unposted) == 0 {
            return;
        }
        #[cfg(feature = "mlx5")]
        if let Some(direct) = &mut self.direct {
            return direct.ring();
        }
        // SAFETY: the slabs are dropped after the SRQ, and the inbox after its QPs.
        unsafe { self.plain.post(&self.srq) };
    }
}
