//! Remote keys and their packed form.
//!
//! Version 1 is: the version (1 byte), the rights (1), the memory's address modulo 8 (1), the wire id of the
//! transport that can map it or 0 (1), the region's id (8), its length (8), that transport's key, a checksum (4).

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weftline_core::memory::{Access, Mapping, Region};
use weftline_core::{Error, ErrorKind, Result, checksum};

use super::{Refusal, Window};
use crate::{Context, HandlerId};

const VERSION: u8 = 1;

/// The right to reach a peer's [`Memory`](super::Memory), from any worker.
#[derive(Clone)]
pub struct RemoteKey {
    pub(crate) id: u64,
    /// Where the memory is not mapped, its start has only the right alignment.
    window: Window,
    /// The mapping's generation word, which the mapping keeps alive.
    mapped: Option<(&'static AtomicU64, Arc<dyn Mapping>)>,
}

/// A place in a peer's memory, from [`RemoteKey::at`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Remote<'a> {
    pub(crate) key: &'a RemoteKey,
    pub(crate) offset: usize,
    pub(crate) notify: Option<(HandlerId, u64)>,
}

impl Remote<'_> {
    /// Makes a put call the peer's handler once its bytes are in place, and not if it fails. The active
    /// message's header is `value`, little-endian. Gets and atomics ignore this.
    pub fn notify(self, handler: HandlerId, value: u64) -> Self {
        Self { notify: Some((handler, value)), ..self }
    }
}

pub(super) fn pack(id: u64, window: Window, mapping: Option<(u8, &[u8])>) -> Vec<u8> {
    let (transport, mapping) = mapping.unwrap_or_default();
    let start = [VERSION, window.access.bits(), window.region.start.addr() as u8 % 8, transport];
    let mut bytes = [&start[..], &id.to_le_bytes(), &(window.region.len as u64).to_le_bytes(), mapping].concat();
    bytes.extend(checksum(&bytes));
    bytes
}

impl Context {
    /// Reads what [`Memory::pack_key`](super::Memory::pack_key) gave, and maps the memory if this process can.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        let refuse = |why: &str| Error::new(ErrorKind::Key, format!("the remote key {why}"));
        if let Some(version) = packed.first().filter(|&&version| version != VERSION) {
            return Err(refuse(&format!("has version {version}, and this build reads version {VERSION}")));
        }
        let fields = || {
            let (body, _) = packed.split_last_chunk().filter(|(body, sum)| checksum(body) == **sum)?;
            let (&[_, access, alignment, transport], rest) = body.split_first_chunk()?;
            let ((id, rest), access) = (rest.split_first_chunk()?, Access::from_bits(access)?);
            let (len, mapping) = rest.split_first_chunk()?;
            let region = Region::host(
                std::ptr::without_provenance_mut(alignment.into()),
                u64::from_le_bytes(*len).try_into().ok()?,
            );
            Some((u64::from_le_bytes(*id), Window { region, access }, transport, mapping))
        };
        let (id, mut window, transport, mapping) =
            fields().ok_or_else(|| refuse("is damaged: it was cut short or changed on the way"))?;
        let domain = self.memory_domains().find(|(id, _)| *id == transport);
        let mapping = domain.and_then(|(_, domain)| domain.attach(mapping, window.region.len, window.access).ok());
        let mapped = mapping.map(Arc::<dyn Mapping>::from).map(|mapping| {
            window.region = mapping.region();
            // SAFETY: the word lives as long as the mapping, which is stored beside the reference, and the
            // reference never leaves the key.
            (unsafe { &*std::ptr::from_ref(mapping.generation()) }, mapping)
        });
        Ok(RemoteKey { id, window, mapped })
    }
}

impl RemoteKey {
    /// The memory's length in bytes.
    pub fn size(&self) -> usize {
        self.window.region.len
    }

    /// The place `offset` bytes into the memory.
    #[inline]
    pub fn at(&self, offset: usize) -> Remote<'_> {
        Remote { key: self, offset, notify: None }
    }

    /// Where the memory is mapped in this process, if it is. The pointer is good for the key's rights while the key lives.
    pub fn local_pointer(&self) -> Option<*mut u8> {
        self.mapped.as_ref().map(|_| self.window.region.start)
    }

    /// Checks an access as far as this side can, and gives its bytes if they are mapped.
    #[inline(always)]
    pub(crate) fn check(&self, need: Access, offset: usize, len: usize) -> Result<Option<Region>> {
        let checked = self.window.check(need, offset, len).and_then(|part| match &self.mapped {
            Some((generation, _)) if generation.load(Ordering::Relaxed) != self.id => Err(Refusal::Revoked),
            mapped => Ok(mapped.as_ref().map(|_| part)),
        });
        checked.map_err(|refusal| refusal.error(need, offset, len, self.size()))
    }
}

impl std::fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RemoteKey for {} bytes", self.size())
    }
}
