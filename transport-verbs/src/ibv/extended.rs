//! The extended verbs, which the C header reaches through a table in front of the context.
//!
//! `rdma-sys` 0.3 compares the table's marker with the largest 32-bit number, where it is the largest pointer, so on
//! 64-bit machines its own versions of these calls always answer that the device lacks them.

use std::ffi::c_int;
use std::io;
use std::mem::offset_of;

use crate::sys::*;

use super::{Owned, blank, checked};

/// The provider's entry `$name`, if it has one. The table grows at its front, so an old one lacks the first entries.
macro_rules! entry {
    ($context:expr, $name:ident) => {{
        let context: *mut ibv_context = $context.raw();
        let table = context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
        // SAFETY: the context is open. The marker says that the table is there, and its size how much of it.
        unsafe {
            let present = (*context).abi_compat.addr() == usize::MAX
                && (*table).sz >= size_of::<verbs_context>() - offset_of!(verbs_context, $name);
            if present { (*table).$name } else { None }.ok_or(io::Error::from_raw_os_error(libc::EOPNOTSUPP))
        }
    }};
}

pub fn query_port(context: &Owned<ibv_context>, port: u8, attributes: &mut ibv_port_attr) -> Option<c_int> {
    let query = entry!(context, query_port).ok()?;
    // SAFETY: the structure's size goes with it.
    Some(unsafe { query(context.raw(), port, attributes, size_of::<ibv_port_attr>()) })
}

/// The extended part is zero where the provider has none.
pub fn query_device(context: &Owned<ibv_context>) -> io::Result<ibv_device_attr_ex> {
    let query = entry!(context, query_device_ex);
    // SAFETY: the structure holds numbers, and its size goes with it.
    unsafe {
        let mut attributes: ibv_device_attr_ex = blank();
        query
            .and_then(|query| {
                checked(query(context.raw(), std::ptr::null(), &mut attributes, size_of_val(&attributes)))
            })
            .or_else(|_| checked(ibv_query_device(context.raw(), &mut attributes.orig_attr)))?;
        Ok(attributes)
    }
}

/// A completion queue that takes no lock, where the provider can leave it out.
///
/// # Safety
/// The context, and the channel unless it is null, outlive the queue.
pub unsafe fn create_cq(
    context: &Owned<ibv_context>,
    entries: usize,
    channel: *mut ibv_comp_channel,
) -> io::Result<Owned<ibv_cq>> {
    let create = entry!(context, create_cq_ex)?;
    // SAFETY: the caller's promise. An extended queue starts with an ordinary one.
    let attempt = |unlocked: bool| unsafe {
        let mut wanted: ibv_cq_init_attr_ex = blank();
        (wanted.cqe, wanted.channel) = (entries as u32, channel);
        if unlocked {
            wanted.comp_mask = ibv_cq_init_attr_mask::IBV_CQ_INIT_ATTR_MASK_FLAGS.0;
            wanted.flags = ibv_create_cq_attr_flags::IBV_CREATE_CQ_ATTR_SINGLE_THREADED.0;
        }
        Owned::new(create(context.raw(), &mut wanted).cast(), ibv_destroy_cq)
    };
    attempt(true).or_else(|_| attempt(false))
}

/// A protection domain whose queue pairs have a doorbell register to themselves.
#[cfg(feature = "mlx5")]
pub struct ThreadDomain {
    pub parent: Owned<ibv_pd>,
    _thread: Owned<ibv_td>,
    _adapter: std::sync::Arc<super::Adapter>,
}

#[cfg(feature = "mlx5")]
impl ThreadDomain {
    pub fn new(adapter: &std::sync::Arc<super::Adapter>) -> io::Result<Self> {
        let context = &adapter.context;
        let (alloc, dealloc) = (entry!(context, alloc_td)?, entry!(context, dealloc_td)?);
        let adopt = entry!(context, alloc_parent_domain)?;
        // SAFETY: each object is made from live ones that the fields' order drops after it.
        unsafe {
            let thread = Owned::new(alloc(context.raw(), &mut blank()), dealloc)?;
            let mut wanted: ibv_parent_domain_init_attr = blank();
            (wanted.pd, wanted.td) = (adapter.domain.raw(), thread.raw());
            let parent = Owned::new(adopt(context.raw(), &mut wanted), ibv_dealloc_pd)?;
            Ok(Self { parent, _thread: thread, _adapter: adapter.clone() })
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::discover::DeviceList;

    #[test]
    fn an_extended_queue_opens_on_a_device() {
        let list = DeviceList::new(crate::ibv::fork::settle().unwrap());
        let Some(listed) = list.iter().flat_map(DeviceList::iter).next() else {
            return weftline_testkit::skip("there is no RDMA device; ci/rdma runs this on soft-RoCE");
        };
        let adapter = listed.open(std::ptr::null_mut()).unwrap();
        // SAFETY: the queue is dropped first.
        let queue = unsafe { super::create_cq(&adapter.context, 100, std::ptr::null_mut()) }.unwrap();
        // SAFETY: it is alive.
        assert!(unsafe { (*queue.raw()).cqe } >= 100);
    }
}
