//! Remote keys and their packed form, whose layout is in `docs/formats.md`.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use weftline_core::memory::{Access, Mapping, Region};
use weftline_core::{Address, Error, ErrorKind, Result, WorkerId, checksum};

use crate::context::Context;
use crate::message::HandlerId;
use crate::registry::{DeviceKeys, OwnerId, Refusal, Window, is_listed};

const VERSION: u8 = 1;

static NO_GENERATION: AtomicU64 = AtomicU64::new(0);

/// One transport's part of a packed key.
pub(super) struct Part<'a> {
    pub transport: u8,
    pub maps: bool,
    pub key: &'a [u8],
}

/// The right to reach a peer's [`Memory`](super::Memory), from [`Context::unpack_key`]. Any worker of this context can
/// use it.
#[derive(Clone)]
#[doc(alias = "rkey")]
pub struct RemoteKey {
    pub(crate) id: u64,
    /// Where the memory is not mapped, its start has only the right alignment.
    window: Window,
    mapping: Option<Arc<dyn Mapping>>,
    /// The mapping's generation word, which the mapping keeps alive, or else `NO_GENERATION`.
    generation: &'static AtomicU64,
    /// The context that allocated the mapping.
    pub(crate) owner: OwnerId,
    pub(crate) devices: Option<DeviceKeys>,
}

/// A place in a peer's memory, from [`RemoteKey::at`].
#[derive(Clone, Copy, Debug)]
#[must_use]
#[doc(alias = "remote address")]
pub struct Remote<'a> {
    pub(crate) key: &'a RemoteKey,
    pub(crate) offset: usize,
    pub(crate) notify: Option<(HandlerId, u64)>,
}

impl Remote<'_> {
    /// Makes a put run the peer's handler once its bytes are in place. A put that fails runs no handler. The active
    /// message's header is `value`, in little-endian order. Gets and atomics ignore this.
    pub fn notify(self, handler: HandlerId, value: u64) -> Self {
        Self { notify: Some((handler, value)), ..self }
    }
}

/// The key for one transport's device, if `peer` is a worker of the context that made `keys`.
///
/// A device's key means something at any host, so with another peer it could reach unrelated memory.
pub(crate) fn device_key<'a>(keys: &'a DeviceKeys, transport: u8, peer: &Address) -> Option<&'a [u8]> {
    let part = |wanted| keys.iter().find(|(id, _)| *id == wanted).map(|(_, key)| &**key);
    let owner = part(Address::CONTEXT_HINT)?;
    if peer.hints(Address::CONTEXT_HINT).next() == Some(owner) { part(transport) } else { None }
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
    pub(super) fn pack_key(&self, id: u64, window: Window, parts: &[Part<'_>]) -> Vec<u8> {
        let owner = Part { transport: Address::CONTEXT_HINT, maps: false, key: &self.0.registry.context_id };
        let mut parts: Vec<_> = parts.iter().collect();
        if parts.iter().any(|part| !part.maps) {
            parts.push(&owner);
        }
        let start = [VERSION, window.access.bits(), window.region.start.addr() as u8 % 8, parts.len() as u8];
        let mut bytes = [&start[..], &id.to_le_bytes(), &(window.region.len as u64).to_le_bytes()].concat();
        for part in parts {
            bytes.extend([part.transport, part.maps.into(), part.key.len() as u8]);
            bytes.extend(part.key);
        }
        bytes.extend(checksum(&bytes));
        bytes
    }

    /// Reads what [`Memory::pack_key`](super::Memory::pack_key) gave, and maps the memory if this process can.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        let refuse = |why: &str| Error::new(ErrorKind::Key, format!("the remote key {why}"));
        if let Some(version) = packed.first().filter(|&&version| version != VERSION) {
            return Err(refuse(&format!("has version {version}, and this build reads version {VERSION}")));
        }
        let (id, window, parts) =
            unpack(packed).ok_or_else(|| refuse("is damaged: it was cut short or changed on the way"))?;
        let attach = || {
            parts.iter().filter(|part| part.maps).find_map(|part| {
                self.shared_memory(part.transport)?.attach(part.key, window.region.len, window.access).ok()
            })
        };
        let devices: DeviceKeys =
            parts.iter().filter(|part| !part.maps).map(|part| (part.transport, part.key.into())).collect();
        let mut key = RemoteKey::unmapped(id, window, Some(devices).filter(|keys| !keys.is_empty()));
        if let Some(mapping) = self.0.registry.attached.get_or_attach(packed, attach) {
            key.window.region = mapping.region();
            // SAFETY: the word lives as long as the mapping, which is stored beside the reference, and the
            // reference never leaves the key.
            key.generation = unsafe { &*std::ptr::from_ref(mapping.generation()) };
            key.owner = OwnerId::of(&*mapping);
            key.mapping = Some(mapping);
        }
        Ok(key)
    }
}

impl RemoteKey {
    /// The remote key of the memory that a peer has registered with [`Context::register_numbered`] under `number`. The
    /// key holds neither a size nor rights, so the target checks each access.
    #[doc(alias = "requested key")]
    pub fn numbered(number: u64) -> Self {
        let window = Window { region: Region::host(std::ptr::null_mut(), usize::MAX), access: Access::ALL };
        Self::unmapped(number, window, None)
    }

    fn unmapped(id: u64, window: Window, devices: Option<DeviceKeys>) -> Self {
        Self { id, window, mapping: None, generation: &NO_GENERATION, owner: OwnerId::UNMAPPED, devices }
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

    /// Where the memory is mapped in this process, if it is. The pointer may be used within the key's rights, for as
    /// long as the key lives.
    pub fn local_pointer(&self) -> Option<*mut u8> {
        self.mapping.as_ref().map(|_| self.window.region.start)
    }

    /// Whether the memory is mapped here, and `worker` is a live worker of the context that allocated it.
    pub(crate) fn is_mapped_from(&self, worker: WorkerId) -> bool {
        self.owner != OwnerId::UNMAPPED && self.mapping.as_deref().is_some_and(|mapping| is_listed(mapping, worker))
    }

    /// Checks an access as far as this side can. Gives its bytes if they are mapped and belong to `peer`, which is
    /// the target's context. Otherwise the target has to be asked.
    #[inline(always)]
    pub(crate) fn check(&self, peer: OwnerId, need: Access, offset: usize, len: usize) -> Result<Option<Region>> {
        let checked = self.window.check(need, offset, len).and_then(|part| {
            if peer != self.owner {
                Ok(None)
            } else if self.generation.load(Ordering::Relaxed) == self.id {
                Ok(Some(part))
            } else {
                Err(Refusal::Revoked)
            }
        });
        checked.or_else(|refusal| self.reconsider(refusal, need, offset, len).map(|()| None))
    }

    /// Lets through the atomic operations that only the target, or its device, can judge.
    #[cold]
    fn reconsider(&self, refusal: Refusal, need: Access, offset: usize, len: usize) -> Result<()> {
        let passes = match refusal {
            Refusal::NotPermitted => need == Access::ATOMIC && self.has_device_atomics(),
            Refusal::Misaligned => self.is_numbered(),
            Refusal::OutOfBounds | Refusal::Revoked => false,
        };
        if passes { Ok(()) } else { Err(refusal.error(need, offset, len, self.size())) }
    }

    pub(crate) fn is_numbered(&self) -> bool {
        self.size() == usize::MAX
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

#[cfg(test)]
mod tests {
    use weftline_core::{Hint, Secret};

    use super::*;

    #[test]
    fn a_devices_key_is_used_only_with_a_worker_of_its_context() {
        let [owner, stranger] = [[1; 8], [2; 8]];
        let worker_of = |context: &[u8]| {
            Address::new(Secret::from_key(b"any"), &[Hint { transport: Address::CONTEXT_HINT, bytes: context.into() }])
        };
        let keys: DeviceKeys = [(3, [7].into()), (Address::CONTEXT_HINT, owner.into())].into();
        assert_eq!(device_key(&keys, 3, &worker_of(&owner)), Some(&[7][..]));
        assert_eq!(device_key(&keys, 3, &worker_of(&stranger)), None);

        let (ownerless, bare): (DeviceKeys, _) = (keys[..1].into(), Address::new(Secret::from_key(b"any"), &[]));
        assert_eq!([&keys, &ownerless].map(|keys| device_key(keys, 3, &bare)), [None; 2]);
    }
}
