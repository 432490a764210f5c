//! Memory registration: making a region reachable by a peer's transport.

use std::any::Any;
use std::sync::atomic::AtomicU64;

use crate::Result;
pub use crate::copy::{
    LONG, copy, gains_from_prefetch, kernel_copies_slowly, overwrite, overwrites_by_string, prefetch_for_copy,
    prefetch_for_write,
};
pub use crate::shared::copy_shared;
use crate::transport::Native;

/// Where a region's bytes live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory of this process.
    #[default]
    Host,
}

/// What peers may do with a region. Combine rights with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(u8);

impl Access {
    /// Peers may do nothing with it. Such memory is for the buffers of messages.
    pub const NONE: Self = Self(0);
    /// Peers may read it.
    pub const READ: Self = Self(1);
    /// Peers may write it.
    pub const WRITE: Self = Self(2);
    /// Peers may apply atomic operations to it.
    pub const ATOMIC: Self = Self(4);

    /// `READ`, `WRITE` and `ATOMIC`.
    pub const ALL: Self = Self(7);

    /// Use this in place of `ATOMIC` to have the RDMA device carry out 64-bit atomic operations, so that the owner need
    /// not make progress. They are not atomic with the CPU's, so atomics that arrive by any other path are refused.
    pub const DEVICE_ATOMIC: Self = Self(8);

    #[doc(hidden)]
    pub fn bits(self) -> u8 {
        self.0
    }

    #[doc(hidden)]
    pub fn from_bits(bits: u8) -> Option<Self> {
        (Self::ALL | Self::DEVICE_ATOMIC).allows(Self(bits)).then_some(Self(bits))
    }

    /// Whether these rights include all of `other`.
    #[inline]
    pub fn allows(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl std::ops::BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// A run of bytes. It owns and borrows nothing: each call that takes one says how long it must be valid.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Region {
    /// The first byte.
    pub start: *mut u8,
    /// How many there are.
    pub len: usize,
    /// Where they live.
    pub kind: MemoryKind,
}

// SAFETY: a region is only a description; whoever follows the pointer answers for that in an unsafe block.
unsafe impl Send for Region {}

impl Region {
    /// Describes host memory.
    #[inline]
    pub fn host(start: *mut u8, len: usize) -> Self {
        Self { start, len, kind: MemoryKind::Host }
    }

    /// The bytes from `offset` on, at most `limit` of them.
    #[inline]
    pub fn part(self, offset: usize, limit: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: limit.min(self.len - offset), kind: self.kind }
    }

    /// The region as a slice to write.
    ///
    /// # Safety
    /// It is initialised host memory, valid for writes, and no other reference to it is used during `'a`.
    #[inline]
    pub unsafe fn bytes_mut<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise. An empty region may have any pointer, so it is not followed.
        if self.len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.start, self.len) } }
    }

    /// A copy of the bytes, which others may write meanwhile.
    ///
    /// # Safety
    /// It is initialised host memory, valid for reads.
    pub unsafe fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.len);
        // SAFETY: the caller's promise, and the copy fills the capacity that was asked for.
        unsafe {
            copy_shared(self.start, bytes.as_mut_ptr(), self.len);
            bytes.set_len(self.len);
        }
        bytes
    }

    /// Reads the region as a slice.
    ///
    /// # Safety
    /// It is initialised host memory, and nothing writes or frees it during `'a`.
    #[inline]
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise. An empty region may have any pointer, so it is not followed.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.start, self.len) } }
    }
}

/// A transport's way to register memory. One serves all the workers of a context.
#[doc(alias("uct_md", "protection_domain"))]
pub trait MemoryDomain: Send + Sync {
    /// Registers a message for one rendezvous, in which its receiver [gets](crate::transport::Endpoint::access) it.
    /// After an error, the message travels in frames.
    ///
    /// # Safety
    /// The region stays valid for `access` until the registration is dropped.
    unsafe fn register(&self, region: Region, access: Access) -> Result<Box<dyn Registration>>;

    /// As `register`, for a receiver that has a lane on this [device](crate::transport::LaneInfo::device), so that
    /// the message need not be registered with every other.
    ///
    /// # Safety
    /// As for `register`.
    unsafe fn register_on(&self, _device: usize, region: Region, access: Access) -> Result<Box<dyn Registration>> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.register(region, access) }
    }

    /// How much of a message to register at a time, so that its receiver reads one piece while the next is being
    /// pinned. It is asked only for a lane that [fetches in pieces](crate::transport::LaneInfo::fetches_in_pieces).
    fn piece_len(&self, region: Region) -> usize {
        region.len
    }

    /// Registers memory for the [one-sided operations](crate::transport::Endpoint::access) of any peer that has the
    /// key, with no progress here. `None` says that this transport cannot do that. Nor can one that gives an
    /// empty key, which only takes note of the memory for transfers from and into it.
    ///
    /// # Safety
    /// The region stays valid for reads and writes until the registration is dropped.
    #[doc(alias("ibv_reg_mr", "mem_reg"))]
    unsafe fn expose(&self, _region: Region, _access: Access) -> Result<Option<Box<dyn Registration>>> {
        Ok(None)
    }

    /// The further calls of a transport whose peers can map memory.
    fn as_shared(&self) -> Option<&dyn SharedMemory> {
        None
    }

    /// The further calls of a transport that caches an adapter's registrations.
    fn as_adapter(&self) -> Option<&dyn AdapterMemory> {
        None
    }
}

/// A registered region. Dropping it revokes the key: an access that had not finished by then fails.
#[doc(alias("MR", "ibv_mr", "memh"))]
pub trait Registration: Any + Send + Sync {
    /// This transport's part of the remote key, for the peer's `Endpoint::access`. It has at most 255 bytes.
    #[doc(alias = "rkey")]
    fn key(&self) -> &[u8];

    /// Ends a message's registration after its receiver has finished, so that the key need not be revoked.
    fn retire(self: Box<Self>) {}
}

/// An adapter's registration cache, and its keys for the adapter's other functions.
pub trait AdapterMemory {
    /// Forgets any cached registration that overlaps these addresses. It neither allocates nor locks.
    fn invalidate(&self, start: usize, len: usize);

    /// The bytes with which another function of the adapter can `import` exposed memory, until `registration` is
    /// dropped.
    fn export(&self, registration: &dyn Registration) -> Result<Vec<u8>>;

    /// As [`MemoryDomain::expose`], for memory that another function of the adapter has exported.
    fn import(&self, exported: &[u8]) -> Result<Box<dyn Registration>>;
}

/// Memory that peers on this host map.
pub trait SharedMemory {
    /// Allocates zeroed memory that peers can `attach`.
    fn allocate(&self, len: usize, access: Access) -> Result<Box<dyn Mapping>>;

    /// Maps what another process allocated with this length and these rights.
    fn attach(&self, key: &[u8], len: usize, access: Access) -> Result<Box<dyn Mapping>>;

    /// As `allocate`, in place of whatever is mapped at `place`, which starts on a page.
    ///
    /// # Safety
    /// Nothing else uses those pages until the mapping is dropped.
    unsafe fn allocate_at(&self, place: Region, access: Access) -> Result<Box<dyn Mapping>>;

    /// What peers pass to `open_directory` to find the memory that this domain publishes; at most 254 bytes.
    fn directory_key(&self) -> Option<&[u8]> {
        None
    }

    /// Lets the peers of this host copy to and from `region` under `id`, with no progress here, if there is a way.
    ///
    /// # Safety
    /// The region stays valid for `access` until the registration is dropped.
    unsafe fn publish(&self, _id: u64, _region: Region, _access: Access) -> Option<Box<dyn Registration>> {
        None
    }

    /// Opens the directory of another context, if this process may copy that context's memory.
    fn open_directory(&self, _key: &[u8]) -> Option<Box<dyn Directory>> {
        None
    }
}

/// The memory that a context of this host has published.
#[doc(alias("CMA", "cross memory attach"))]
pub trait Directory: Send {
    /// Carries out a put or a get at `offset` in the memory with this id, as part of an access that goes up to `end`.
    /// Returns false if it cannot or may not, and the owner's worker then serves the access or names the reason.
    ///
    /// # Safety
    /// The operation's bytes are valid during the call.
    unsafe fn access(&mut self, id: u64, offset: usize, end: usize, operation: Native) -> bool;
}

/// Memory that several processes have mapped.
///
/// # Safety
/// The region and the words stay where they are, and valid for the rights that were asked for, until it is dropped.
pub unsafe trait Mapping: Send + Sync {
    /// The bytes, which start on a cache line.
    fn region(&self) -> Region;

    /// A shared word outside the region. The owner sets it, and clears it to revoke the memory.
    fn generation(&self) -> &AtomicU64;

    /// Further shared words, zero at first, in which the owner lists its workers. Without room for that list, the
    /// owner's workers serve every access.
    fn owner_words(&self) -> &[AtomicU64] {
        &[]
    }

    /// At the owner, what a peer passes to [`SharedMemory::attach`]; at most 256 bytes.
    fn key(&self) -> &[u8];
}
