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
/// This bit marks the ids of an inbox for datagrams.
pub const DATAGRAM_ID: u16 = 1 << 15;

/// What an inbox's buffers are for.
#[derive(Clone, Copy)]
struct Shape {
    buffer_len: usize,
    /// The inbox gains this many buffers at a time.
    growth: usize,
    first_id: u16,
}

const MESSAGES: Shape = Shape { buffer_len: BUFFER, growth: 64, first_id: 0 };
/// A datagram that overflows its buffer stops the QP. So each has room for the greatest MTU, and for the 40 bytes that
/// the device leaves before a datagram.
const DATAGRAMS: Shape = Shape { buffer_len: 4096 + 64, growth: 32, first_id: DATAGRAM_ID };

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
    shape: Shape,
    pub srq: Arc<Srq>,
    slabs: Vec<Slab>,
    access: ibv_access_flags,
    adapter: Arc<Adapter>,
}

// SAFETY: the pointers are those of its own slabs and its own SRQ.
unsafe impl Send for Inbox {}

impl Inbox {
    /// An inbox with its first buffers, which grows as far as `capacity`.
    fn new(device: &Device, capacity: usize, shape: Shape) -> Result<Self> {
        let srq = Arc::new(Srq::new(&device.adapter, capacity)?);
        let mut inbox = Self {
            buffers: Vec::new(),
            unposted: 0,
            plain: plain::Receives::default(),
            #[cfg(feature = "mlx5")]
            direct: device.mlx5.as_ref().and_then(|extras| extras.receives(&srq)).transpose()?,
            capacity,
            shape,
            srq,
            slabs: Vec::new(),
            access: device.relaxed_ordering(),
            adapter: device.adapter.clone(),
        };
        inbox.grow()?;
        Ok(inbox)
    }

    pub fn for_messages(device: &Device, capacity: usize) -> Result<Self> {
        Self::new(device, capacity, MESSAGES)
    }

    /// It starts with room for the requests of many peers, which may all dial while this worker computes.
    pub fn for_datagrams(device: &Device, capacity: usize) -> Result<Self> {
        let mut inbox = Self::new(device, capacity, DATAGRAMS)?;
        inbox.grow_to(capacity / 8);
        Ok(inbox)
    }

    fn grow(&mut self) -> Result<()> {
        let (Shape { buffer_len, growth, first_id }, first) = (self.shape, self.buffers.len());
        let count = growth.min(self.capacity - first);
        let slab = Slab::new(&self.adapter, count * buffer_len, self.access)?;
        self.buffers.extend((0..count).map(|index| slab.part(index * buffer_len, buffer_len)));
        self.slabs.push(slab);
        for index in first..first + count {
            self.recycle(first_id | index as u16);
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

    /// The `len` bytes that the receive with this id has put in its buffer.
    ///
    /// # Safety
    /// The receive has completed, and the slice is not used after the buffer is recycled.
    #[inline(always)]
    pub unsafe fn received<'a>(&self, id: u16, len: u32) -> &'a [u8] {
        let buffer = self.buffers[usize::from(id & !DATAGRAM_ID)];
        // SAFETY: the device has finished with the buffer, and the caller's promise.
        unsafe { std::slice::from_raw_parts(buffer.start, buffer.len.min(len as usize)) }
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
