//! The shared receive queue. Its entries finish in any order, so the free ones are a linked list, which the adapter
//! follows too. The list is never emptied: its tail has to be there to be linked on to.

use super::bus::{Bus, Hardware};
use super::library::ReceiveLayout;
use crate::wr::Local;

/// Ends a list of data segments that is shorter than its entry.
const NO_KEY: u64 = 0x100;

pub struct ReceiveQueue {
    layout: ReceiveLayout,
    counter: u16,
    /// The buffer in each entry, and its bytes.
    buffers: Vec<(u16, *mut u8)>,
}

impl ReceiveQueue {
    pub fn new(layout: ReceiveLayout) -> Self {
        Self { layout, counter: 0, buffers: Vec::new() }
    }

    #[inline(always)]
    fn entry(&self, index: u32) -> *mut u8 {
        self.layout.start.wrapping_add(index as usize * self.layout.stride as usize)
    }

    /// The queue was made with room for every buffer.
    #[inline(always)]
    pub fn add(&mut self, index: u16, buffer: Local) {
        let (head, entry) = (self.layout.head as usize, self.entry(self.layout.head));
        if self.buffers.len() <= head {
            self.buffers.resize(head + 1, (0, std::ptr::null_mut()));
        }
        self.buffers[head] = (index, buffer.start.cast_mut());
        let segment = [(buffer.len as u64) << 32 | u64::from(buffer.key), buffer.start.expose_provenance() as u64];
        // SAFETY: the entry is free. It has a link in bytes 2 and 3, and data segments from byte 16 on.
        unsafe {
            entry.add(16).cast::<[u64; 2]>().write(segment.map(u64::to_be));
            if self.layout.stride > 32 {
                entry.add(32).cast::<[u64; 2]>().write([NO_KEY.to_be(), 0]);
            }
            self.layout.head = u16::from_be(entry.add(2).cast::<u16>().read()).into();
        }
        self.counter = self.counter.wrapping_add(1);
    }

    pub fn ring(&mut self) {
        Hardware::after_ownership();
        Hardware.before_record();
        // SAFETY: the record is this queue's.
        unsafe { Hardware.record(self.layout.record, self.counter.into()) }
    }

    /// The id and the bytes of an entry's buffer.
    #[inline(always)]
    pub fn buffer(&self, index: u16) -> Option<(u16, *mut u8)> {
        self.buffers.get(usize::from(index)).copied().filter(|buffer| !buffer.1.is_null())
    }

    /// Frees an entry that has completed, and gives its buffer.
    #[inline(always)]
    pub fn finish(&mut self, index: u16) -> Option<(u16, *mut u8)> {
        let buffer = self.buffer(index)?;
        // SAFETY: the tail is free, so the adapter does not follow its link yet.
        unsafe { self.entry(self.layout.tail).add(2).cast::<u16>().write(index.to_be()) };
        self.layout.tail = index.into();
        Some(buffer)
    }
}
