//! Completion queues and shared receive queues.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use weftline_core::{Error, Result};

use super::{Adapter, Owned, blank, extended};
use crate::sys::*;

/// A CQ with its completion channel.
pub struct Cq {
    pub raw: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    pub adapter: Arc<Adapter>,
}

impl Cq {
    pub fn new(adapter: &Arc<Adapter>, entries: usize) -> Result<Self> {
        let context = adapter.context.raw();
        // SAFETY: each object is made from live ones that the fields' order drops after it.
        unsafe {
            let channel = Owned::new(ibv_create_comp_channel(context), ibv_destroy_comp_channel)
                .map_err(|cause| adapter.error("create a completion channel", cause))?;
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*channel.raw()).fd), true)
                .map_err(|cause| Error::system("make a completion channel non-blocking", cause))?;
            let plain = || ibv_create_cq(context, entries as c_int, std::ptr::null_mut(), channel.raw(), 0);
            let raw = extended::create_cq(&adapter.context, entries, channel.raw())
                .or_else(|_| Owned::new(plain(), ibv_destroy_cq))
                .map_err(|cause| adapter.error("create a completion queue", cause))?;
            Ok(Self { raw, channel, adapter: adapter.clone() })
        }
    }

    /// Becomes readable at the first completion after the CQ is armed.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns it.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }

    /// Makes the descriptor quiet, and returns how many events there were.
    pub fn take_events(&self) -> u32 {
        let (mut queue, mut context, mut count) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
        // SAFETY: the channel is open and does not block, and it gives the queue that is to be told.
        unsafe {
            while ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context) == 0 {
                ibv_ack_cq_events(queue, 1);
                count += 1;
            }
        }
        count
    }
}

pub struct Srq {
    pub raw: Owned<ibv_srq>,
    _adapter: Arc<Adapter>,
}

impl Srq {
    pub fn new(adapter: &Arc<Adapter>, entries: usize) -> Result<Self> {
        // SAFETY: the structure holds numbers and a pointer, and the adapter is kept.
        let raw = unsafe {
            let mut wanted: ibv_srq_init_attr = blank();
            (wanted.attr.max_wr, wanted.attr.max_sge) = (entries as u32, 1);
            Owned::new(ibv_create_srq(adapter.domain.raw(), &mut wanted), ibv_destroy_srq)
        };
        let raw = raw.map_err(|cause| adapter.error("create a shared receive queue", cause))?;
        Ok(Self { raw, _adapter: adapter.clone() })
    }
}
