//! A context's registered memory.
//!
//! Freeing an LMR does not revoke its key for good: a driver may give the same RMR context to the next registration.
//! DAT lets us choose neither the context nor the address under which peers reach the memory, and libdapl has no memory
//! windows. Nor would it do to look at a new LMR's context, as an old key works from the moment that the LMR exists.
//! So addresses that a revoked key covers never get remote rights again in this zone, and travel in frames instead.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::Mutex;
use rangemap::RangeSet;
use rustix::process::{Resource, getrlimit};
use weftline_core::memory::{Access, MemoryDomain, Region, Registration};
use weftline_core::{Error, ErrorKind, Result, random};

use crate::dat::abi::{self, Local};
use crate::dat::{Adapter, Buffer, Lmr, Zone};
use crate::wire::Key;

/// The most that sends which wait for their receives keep pinned. The rest travel in messages.
const MAX_RENDEZVOUS_BYTES: u64 = 16 << 30;
const LINE: usize = 64;

pub struct Registrar {
    pub zone: Arc<Zone>,
    name: u64,
    /// Its first line is the *flush word*, which every peer may read. Reads of other flush words land in its second.
    scratch: Buffer,
    /// How many more bytes sends may pin.
    allowance: Arc<AtomicUsize>,
    /// The addresses of every revoked key, which some peer may still hold.
    revoked: Arc<Mutex<RangeSet<usize>>>,
}

struct Registered {
    lmr: Lmr,
    key: [u8; Key::LEN],
    /// What to give back to which allowance.
    debt: Option<(usize, Arc<AtomicUsize>)>,
    addresses: Range<usize>,
    /// Where its drop records the addresses. `None` once its peer has finished with the key.
    revoked: Option<Arc<Mutex<RangeSet<usize>>>>,
}

impl Registration for Registered {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn retire(mut self: Box<Self>) {
        self.revoked = None;
    }
}

impl Drop for Registered {
    /// The LMR is freed after this, so its context is not given again before its addresses are on record.
    fn drop(&mut self) {
        // A forked child may lack the thread that holds the lock, and registers nothing.
        if let Some(revoked) = self.revoked.as_ref().filter(|_| !self.lmr.is_inherited()) {
            revoked.lock().insert(self.addresses.clone());
        }
        if let Some((bytes, allowance)) = &self.debt {
            allowance.fetch_add(*bytes, Ordering::Relaxed);
        }
    }
}

impl Registrar {
    pub fn new(adapter: &'static Adapter) -> Result<Self> {
        let zone = Zone::new(adapter)?;
        let scratch = Buffer::new(&zone, 2 * LINE, abi::MEM_PRIV_REMOTE_READ_FLAG)?;
        // Half of the limit is left for the buffers of new connections.
        let allowance = getrlimit(Resource::Memlock)
            .current
            .map_or(MAX_RENDEZVOUS_BYTES, |limit| MAX_RENDEZVOUS_BYTES.min(limit / 2));
        let allowance = Arc::new(AtomicUsize::new(allowance.try_into().unwrap_or(usize::MAX)));
        Ok(Self { zone, name: u64::from_le_bytes(random()?), scratch, allowance, revoked: Arc::default() })
    }

    fn key(&self, lmr: &Lmr, region: Region, access: Access) -> Key {
        let (start, len) = (region.start.addr() as u64, region.len as u64);
        Key { zone: self.name, start, len, context: lmr.remote_context, access }
    }

    /// A byte that peers read to learn that their writes have landed.
    pub fn flush_key(&self) -> Key {
        let key = self.key(&self.scratch.lmr, self.scratch.region(0, 1), Access::READ);
        #[cfg(test)]
        let key = Key { start: key.start + crate::tests::FLUSH_KEY_SHIFT.get(), ..key };
        key
    }

    /// Where a peer's flush word is read to. Nothing looks at it, so any number of reads may share it.
    pub fn flush_sink(&self) -> Local {
        self.scratch.lmr.part(LINE, 1)
    }

    /// # Safety
    /// The region stays valid for `access` until the result is dropped.
    unsafe fn pin(&self, region: Region, access: Access) -> Result<Box<Registered>> {
        let write = abi::MEM_PRIV_REMOTE_WRITE_FLAG | abi::MEM_PRIV_LOCAL_WRITE_FLAG;
        let rights = [(Access::READ, abi::MEM_PRIV_REMOTE_READ_FLAG), (Access::WRITE, write)];
        let privileges = rights.into_iter().filter(|right| access.allows(right.0)).map(|right| right.1).sum();
        let addresses = region.start.addr()..region.start.addr() + region.len;
        if addresses.is_empty() || self.scratch.lmr.is_inherited() {
            return Err(Error::new(ErrorKind::Unavailable, "neither empty memory nor a forked child's can be pinned"));
        }
        // It stays locked, so that no other thread revokes these addresses and frees its context in between.
        let revoked = self.revoked.lock();
        if revoked.overlaps(&addresses) {
            return Err(Error::new(ErrorKind::Unavailable, "a revoked key could reach these addresses"));
        }
        // SAFETY: the caller's promise.
        let lmr = unsafe { Lmr::new(&self.zone, region, privileges) }?;
        drop(revoked);
        let key = self.key(&lmr, region, access).to_bytes();
        Ok(Box::new(Registered { lmr, key, debt: None, addresses, revoked: Some(self.revoked.clone()) }))
    }
}

impl MemoryDomain for Registrar {
    unsafe fn register(&self, region: Region, access: Access) -> Result<Box<dyn Registration>> {
        let take = |left: usize| left.checked_sub(region.len);
        if self.allowance.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_err() {
            return Err(Error::new(ErrorKind::Limit, "unfinished sends have pinned all that they may"));
        }
        // SAFETY: the caller's promise is the same.
        let lmr = unsafe { self.pin(region, access) };
        let mut registered = lmr.inspect_err(|_| _ = self.allowance.fetch_add(region.len, Ordering::Relaxed))?;
        registered.debt = Some((region.len, self.allowance.clone()));
        Ok(registered)
    }

    /// The owner's worker serves memory that cannot be pinned or that a revoked key covers, and every atomic operation.
    unsafe fn expose(&self, region: Region, access: Access) -> Result<Option<Box<dyn Registration>>> {
        if access.allows(Access::DEVICE_ATOMIC) || !(access.allows(Access::READ) || access.allows(Access::WRITE)) {
            return Ok(None);
        }
        // SAFETY: the caller promises more.
        Ok(unsafe { self.pin(region, access) }.ok().map(|registered| registered as _))
    }
}
