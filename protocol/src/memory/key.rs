//! Remote keys and their packed form.
//!
//! Version 1 is: the version (1 byte), the rights (1), the memory's address modulo 8 (1), the number of transport
//! keys (1), the region's id (8), its length (8), those keys, a checksum (4). A transport key is the transport's wire
//! id (1), whether it maps the memory or reaches it through a device (1), its length (1) and its bytes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weftline_core::memory::{Access, Mapping, Region};
use weftline_core::{Error, ErrorKind, Result, checksum};

use super::{Refusal, Window};
use crate::{Context, HandlerId};

const VERSION: u8 = 1;

/// The keys with which devices reach some memory, each with its transport's wire id.
pub(crate) type DeviceKeys = Arc<[(u8, Box<[u8]>)]>;

/// One transport's part of a packed key.
pub(super) struct Part<'a> {
    pub transport: u8,
    pub maps: bool,
    pub key: &'a [u8],
}

/// The right to reach a peer's [`Memory`](super::Memory), from any worker.
#[derive(Clone)]
pub struct RemoteKey {
    pub(crate) id: u64,
    /// Where the memory is not mapped, its start has only the right alignment.
    window: Window,
    /// The mapping's generation word, which the mapping keeps alive.
    mapped: Option<(&'static AtomicU64, Arc<dyn Mapping>)>,
    pub(crate) devices: Option<DeviceKeys>,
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

pub(super) fn pack(id: u64, window: Window, parts: &[Part<'_>]) -> Vec<u8> {
    let start = [VERSION, window.access.bits(), window.region.start.addr() as u8 % 8, parts.len() as u8];
    let mut bytes = [&start[..], &id.to_le_bytes(), &(window.region.len as u64).to_le_bytes()].concat();
    for part in parts {
        bytes.extend([part.transport, part.maps.into(), part.key.len() as u8]);
        bytes.extend(part.key);
    }
    bytes.extend(checksum(&bytes));
    bytes
}

/// What comes before a key's checksum, if that is right.
pub(super) fn intact(key: &[u8]) -> Option<&[u8]> {
    let (body, sum) = key.split_last_chunk()?;
    (checksum(body) == *sum).then_some(body)
}

fn unpack(packed: &[u8]) -> Option<(u64, Window, Vec<Part<'_>>)> {
    let (&[_, access, alignment, count], rest) = intact(packed)?.split_first_chunk()?;
    let ((id, rest), access) = (rest.split_first_chunk()?, Access::from_bits(access)?);
    let (len, mut rest) = rest.split_first_chunk()?;
    let start = std::ptr::without_provenance_mut(alignment.into());
    let region = Region::host(start, u64::from_le_bytes(*len).try_into().ok()?);
    let part = |_| {
        let (&[transport, maps, len], tail) = rest.split_first_chunk()?;
        let key;
        (key, rest) = tail.split_at_checked(len.into())?;
        Some(Part { transport, maps: maps != 0, key })
    };
    let parts = (0..count).map(part).collect::<Option<_>>()?;
    rest.is_empty().then_some((u64::from_le_bytes(*id), Window { region, access }, parts))
}

impl Context {
    /// Reads what [`Memory::pack_key`](super::Memory::pack_key) gave, and maps the memory if this process can.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        let refuse = |why: &str| Error::new(ErrorKind::Key, format!("the remote key {why}"));
        if let Some(version) = packed.first().filter(|&&version| version != VERSION) {
            return Err(refuse(&format!("has version {version}, and this build reads version {VERSION}")));
        }
        let (id, mut window, parts) =
            unpack(packed).ok_or_else(|| refuse("is damaged: it was cut short or changed on the way"))?;
        let mapping = parts.iter().filter(|part| part.maps).find_map(|part| {
            let (_, domain) = self.memory_domains().find(|(id, _)| *id == part.transport)?;
            domain.attach(part.key, window.region.len, window.access).ok()
        });
        let devices: DeviceKeys =
            parts.iter().filter(|part| !part.maps).map(|part| (part.transport, part.key.into())).collect();
        let mapped = mapping.map(Arc::<dyn Mapping>::from).map(|mapping| {
            window.region = mapping.region();
            // SAFETY: the word lives as long as the mapping, which is stored beside the reference, and the
            // reference never leaves the key.
            (unsafe { &*std::ptr::from_ref(mapping.generation()) }, mapping)
        });
        Ok(RemoteKey { id, window, mapped, devices: Some(devices).filter(|keys| !keys.is_empty()) })
    }
}

impl RemoteKey {
    /// The key of whatever a peer has registered with [`Context::register_numbered`] under `number`. It knows neither
    /// size nor rights, so the target's worker checks and serves each access.
    pub fn numbered(number: u64) -> Self {
        let window = Window { region: Region::host(std::ptr::null_mut(), usize::MAX), access: Access::ALL };
        Self { id: number, window, mapped: None, devices: None }
    }

    /// The memory's length in bytes, or `usize::MAX` for a [numbered](Self::numbered) key.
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
        checked.or_else(|refusal| self.reconsider(refusal, need, offset, len).map(|()| None))
    }

    /// Lets through the atomic operations that only the target, or its device, can judge.
    #[cold]
    fn reconsider(&self, refusal: Refusal, need: Access, offset: usize, len: usize) -> Result<()> {
        let passes = match refusal {
            Refusal::NotPermitted => need == Access::ATOMIC && self.has_device_atomics(),
            Refusal::Misaligned => self.size() == usize::MAX,
            Refusal::OutOfBounds | Refusal::Revoked => false,
        };
        if passes { Ok(()) } else { Err(refusal.error(need, offset, len, self.size())) }
    }

    pub(crate) fn has_device_atomics(&self) -> bool {
        self.window.access.allows(Access::DEVICE_ATOMIC)
    }
}

impl std::fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "RemoteKey for {} bytes", self.size())
    }
}
