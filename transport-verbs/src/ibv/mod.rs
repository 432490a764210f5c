//! Owned handles on the objects of libibverbs.

mod events;
pub mod extended;
pub mod fork;
mod queue_pair;
mod queues;

use std::ffi::{CStr, c_int};
use std::io;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::sys::*;
pub use queue_pair::{AddressHandle, QKEY, QueuePair, RcAttributes, Role};
pub use queues::{Cq, Srq};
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
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the call fills in the structure.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    Some(limit.rlim_cur).filter(|&bytes| bytes != libc::RLIM_INFINITY)
}

/// An open device with its protection domain.
pub struct Adapter {
    pub name: String,
    /// Its folder in sysfs, which a container may lack.
    pub folder: PathBuf,
    /// Set by its fatal event.
    is_dead: AtomicBool,
    pub domain: Owned<ibv_pd>,
    pub context: Owned<ibv_context>,
}

impl Adapter {
    pub fn new(name: String, folder: PathBuf, context: Owned<ibv_context>) -> Result<Arc<Self>> {
        // SAFETY: the context is open, and the adapter drops the domain first.
        let domain = unsafe { Owned::new(ibv_alloc_pd(context.raw()), ibv_dealloc_pd) }
            .map_err(|cause| Error::system(format_args!("make a protection domain on {name}"), cause))?;
        let adapter = Self { name, folder, is_dead: false.into(), domain, context };
        rustix::io::ioctl_fionbio(adapter.event_descriptor(), true)
            .map_err(|cause| Error::system("make an adapter's events non-blocking", cause))?;
        Ok(Arc::new(adapter))
    }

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
