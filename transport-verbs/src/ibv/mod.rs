//! Owned handles on the objects of libibverbs.

pub mod extended;
pub mod fork;
mod queue_pair;

use std::ffi::{CStr, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::sys::*;
pub use queue_pair::{AddressHandle, QKEY, QueuePair, RcAttributes, Role};
use rustix::process::{Resource, getrlimit};
use weftline_core::{Error, ErrorKind, Result};

/// An object that is destroyed on drop, unless this is a forked child: there it is still the parent's.
pub struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    process: u32,
}

// SAFETY: libibverbs lets any thread use an object. Queues that are made without locks belong to one worker.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a call has just returned: null means that `errno` says why.
    ///
    /// # Safety
    /// `destroy` is the object's destructor, and what the object was made from outlives it.
    pub unsafe fn new(raw: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        let raw = NonNull::new(raw).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { raw, destroy, process: std::process::id() })
    }

    #[inline(always)]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: the promise of `new`. It fails only for a device that is gone, with all that it held.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}

/// For the calls that return an `errno` value.
pub fn checked(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        ..0 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code)),
    }
}

/// One of libibverbs' structures, to fill in or to have filled in.
///
/// # Safety
/// It holds only numbers, raw pointers and optional function pointers.
#[inline(always)]
pub unsafe fn blank<T>() -> T {
    // SAFETY: the caller's promise.
    unsafe { std::mem::zeroed() }
}

/// The status of a completion, in words.
pub fn status_text(status: u32) -> String {
    // SAFETY: it returns a static string for any value.
    format!("{} (status {status})", unsafe { CStr::from_ptr(ibv_wc_status_str(status)) }.to_string_lossy())
}

/// The locked-memory limit in bytes, if there is one.
pub fn lock_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

/// An open device with its protection domain.
pub struct Adapter {
    pub name: String,
    pub domain: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
}

impl Adapter {
    /// The error for a call that failed to `what`. Queues are pinned too, so any of them may meet the limit.
    #[cold]
    pub fn error(&self, what: &str, cause: io::Error) -> Error {
        match lock_limit().filter(|_| matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM))) {
            Some(limit) => Error::new(
                ErrorKind::Limit,
                format!(
                    "cannot {what} on {}: {cause}; the locked-memory limit is {limit} bytes, so raise `ulimit -l`",
                    self.name
                ),
            ),
            None => Error::system(format_args!("{what} on {}", self.name), cause),
        }
    }

    pub fn port(&self, port: u8) -> io::Result<ibv_port_attr> {
        // SAFETY: the context is open, and the exported call fills in a prefix of the structure.
        unsafe {
            let mut attributes: ibv_port_attr = blank();
            let code = extended::query_port(&self.context, port, &mut attributes)
                .unwrap_or_else(|| ibv_query_port(self.context.raw(), port, (&raw mut attributes).cast()));
            checked(code).map(|()| attributes)
        }
    }
}

/// A registered memory region.
pub struct Mr {
    pub local_key: u32,
    pub remote_key: u32,
    #[cfg(feature = "mlx5")]
    pub rights: ibv_access_flags,
    _raw: Owned<ibv_mr>,
    _adapter: Arc<Adapter>,
}

impl Mr {
    /// Registers `len` bytes at `start`, which work requests then address from `iova` on.
    ///
    /// # Safety
    /// No key is used for bytes that are not valid for the access that is made with it.
    pub unsafe fn new(
        adapter: &Arc<Adapter>,
        start: usize,
        len: usize,
        iova: u64,
        access: ibv_access_flags,
    ) -> Result<Self> {
        // SAFETY: the kernel checks the range, and the adapter is kept.
        unsafe {
            let raw = ibv_reg_mr_iova2(adapter.domain.raw(), start as *mut _, len, iova, access.0);
            let raw = Owned::new(raw, ibv_dereg_mr).map_err(|why| adapter.error(&format!("pin {len} bytes"), why))?;
            Ok(Self {
                local_key: (*raw.raw()).lkey,
                remote_key: (*raw.raw()).rkey,
                #[cfg(feature = "mlx5")]
                rights: access,
                _raw: raw,
                _adapter: adapter.clone(),
            })
        }
    }
}

/// A worker's completion queue on one device, with its channel, and its shared receive queue.
pub struct Queues {
    pub receives: Owned<ibv_srq>,
    pub completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    pub adapter: Arc<Adapter>,
}

impl Queues {
    pub fn new(adapter: &Arc<Adapter>, completions: usize, receives: usize) -> Result<Self> {
        let (context, failed) = (adapter.context.raw(), |what| move |cause| adapter.error(what, cause));
        // SAFETY: each object is made from live ones that the fields' order drops after it.
        unsafe {
            let channel = Owned::new(ibv_create_comp_channel(context), ibv_destroy_comp_channel)
                .map_err(failed("create a completion channel"))?;
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*channel.raw()).fd), true)
                .map_err(|cause| Error::system("make a completion channel non-blocking", cause))?;
            let plain = || ibv_create_cq(context, completions as c_int, std::ptr::null_mut(), channel.raw(), 0);
            let completions = extended::create_cq(&adapter.context, completions, channel.raw())
                .or_else(|_| Owned::new(plain(), ibv_destroy_cq))
                .map_err(failed("create a completion queue"))?;
            let mut wanted: ibv_srq_init_attr = blank();
            (wanted.attr.max_wr, wanted.attr.max_sge) = (receives as u32, 1);
            let receives = Owned::new(ibv_create_srq(adapter.domain.raw(), &mut wanted), ibv_destroy_srq)
                .map_err(failed("create a shared receive queue"))?;
            Ok(Self { receives, completions, channel, adapter: adapter.clone() })
        }
    }

    /// Becomes readable at the first completion after the queue is armed.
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
