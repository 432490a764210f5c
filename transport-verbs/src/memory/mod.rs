//! Registration: for as long as the user's memory is exposed, or for one transfer, from the cache where one is safe.

mod cache;
mod key;
mod stale;
mod steady;
mod watch;

use std::ops::Range;
use std::sync::Arc;

pub use key::Key;
use parking_lot::Mutex;
use rdma_sys::{ibv_access_flags as Rights, ibv_atomic_cap};
use weftline_core::memory::{Access, MemoryDomain, Region, Registration};
use weftline_core::settings::Settings;
use weftline_core::{Error, ErrorKind, Result};

use self::cache::Cache;
use self::stale::Stale;
use self::steady::Steady;
use self::watch::Watcher;
use crate::device::Device;
use crate::ibv::{self, Pinned};
use crate::settings::CACHE;

/// Shorter transfers are cheaper to copy through buffers that are registered already, even with a cache.
pub const CACHE_FROM: usize = 16 << 10;
/// The same for a registration that serves one transfer.
const PIN_FROM: usize = (128 << 10) + 1;

/// What keeps a cached registration from going stale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// Nothing, so only those within registered memory are cached.
    None,
    Paging,
    Invalidate,
    Userfaultfd,
}

/// What a transfer's registration is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    /// A peer reads it, through any rail. It may be revoked while it is shared, as a refused fetch is made good.
    Fetched,
    /// This rail's device reads it.
    Source(usize),
    Target(usize),
}

struct Pins {
    local_key: u32,
    remote_keys: Vec<u32>,
    /// Empty once revoked.
    held: Mutex<Vec<Pinned>>,
}

/// Keeps some bytes registered for our own requests.
#[derive(Clone)]
pub struct Lease {
    pins: Arc<Pins>,
    rail: usize,
    span: Range<usize>,
}

impl Lease {
    pub fn key(&self) -> u32 {
        self.pins.local_key
    }

    pub fn covers(&self, rail: usize, part: Region) -> bool {
        self.rail == rail && self.span.start <= addresses(part).start && addresses(part).end <= self.span.end
    }
}

/// A context's ports and their registrations.
pub struct Registrar {
    cache: Mutex<Cache<Purpose, Arc<Pins>>>,
    /// It is locked before the cache.
    steady: Mutex<Steady>,
    stale: Stale,
    watcher: Option<Watcher>,
    policy: Policy,
    pub devices: Vec<Device>,
}

impl Registrar {
    pub fn new(devices: Vec<Device>, settings: &Settings) -> Result<Self> {
        let pageless = devices.iter().find(|device| !device.has_paging);
        let policy = match (settings.get(&CACHE)?, pageless) {
            (Some(Policy::Paging), Some(device)) => {
                return Err(settings.refuse(&CACHE, format!("{} has no on-demand paging", device.name)));
            }
            (Some(policy), _) => policy,
            (None, None) => Policy::Paging,
            (None, Some(_)) => Policy::None,
        };
        let watcher = (policy == Policy::Userfaultfd).then(Watcher::new).transpose();
        let watcher = watcher.map_err(|why| settings.refuse(&CACHE, why))?;
        let lockable =
            ibv::lock_limit().filter(|_| policy != Policy::Paging).map_or(usize::MAX, |limit| limit as usize / 2);
        let cache = Mutex::new(Cache::new(devices[0].tuning.cache_size.min(lockable)));
        Ok(Self { cache, steady: Mutex::default(), stale: Stale::default(), watcher, policy, devices })
    }

    pub fn describe(&self) -> &'static str {
        match self.policy {
            Policy::None => "cached within registered memory, and elsewhere made for each transfer",
            Policy::Paging => "cached, with on-demand paging",
            Policy::Invalidate => "cached until the program invalidates them",
            Policy::Userfaultfd => "cached until the kernel reports an unmapping",
        }
    }

    /// Shorter messages are cheaper to send in chunks than to register once for their receiver to read. In software
    /// that ends sooner, since the CPU also pays for each chunk's packets and its acknowledgement.
    pub fn offer_from(&self) -> usize {
        match self.policy {
            Policy::None if self.devices[0].software => 32 << 10,
            Policy::None => PIN_FROM,
            _ => CACHE_FROM,
        }
    }

    /// Registers `span` of a transfer for our own requests on a rail, unless copying is better or the only way.
    pub fn lease(&self, rail: usize, whole: Region, span: Region, written: bool) -> Option<Lease> {
        let purpose = if written { Purpose::Target(rail) } else { Purpose::Source(rail) };
        let once = || (whole.len >= PIN_FROM).then(|| self.pin_for(purpose, addresses(span)).ok())?;
        (whole.len >= CACHE_FROM).then_some(())?;
        Some(Lease { pins: self.cached(purpose, whole).or_else(once)?, rail, span: addresses(span) })
    }

    fn rails_for(&self, purpose: Purpose) -> Range<usize> {
        match purpose {
            Purpose::Fetched => 0..self.devices.len(),
            Purpose::Source(rail) | Purpose::Target(rail) => rail..rail + 1,
        }
    }

    fn pin_for(&self, purpose: Purpose, range: Range<usize>) -> Result<Arc<Pins>> {
        let rights = match purpose {
            Purpose::Fetched => Rights::IBV_ACCESS_REMOTE_READ,
            Purpose::Source(_) => Rights(0),
            Purpose::Target(_) => Rights::IBV_ACCESS_LOCAL_WRITE,
        };
        let paged = if self.policy == Policy::Paging { Rights::IBV_ACCESS_ON_DEMAND } else { Rights(0) };
        let held = self.pin(self.rails_for(purpose), range, |_| rights | paged)?;
        let (local_key, remote_keys) = (held[0].local_key, held.iter().map(|pinned| pinned.remote_key).collect());
        Ok(Arc::new(Pins { local_key, remote_keys, held: Mutex::new(held) }))
    }

    /// At the limit, the cache makes way.
    fn pin(&self, rails: Range<usize>, range: Range<usize>, rights: impl Fn(usize) -> Rights) -> Result<Vec<Pinned>> {
        // SAFETY: a key is used, or handed to a peer, only for the bytes that an operation has been lent.
        let on =
            |rail: usize| unsafe { Pinned::new(&self.devices[rail].adapter, range.start, range.len(), rights(rail)) };
        let attempt = || rails.clone().map(on).collect::<Result<Vec<_>>>();
        attempt().or_else(|error| {
            let made_way = error.kind() == ErrorKind::Limit && self.cache.lock().evict(0..usize::MAX);
            if made_way { attempt() } else { Err(error) }
        })
    }

    fn cached(&self, purpose: Purpose, region: Region) -> Option<Arc<Pins>> {
        if self.policy == Policy::None {
            return self.cached_if_steady(purpose, addresses(region));
        }
        let (page, range) = (rustix::param::page_size(), addresses(region));
        let pages = range.start / page * page..range.end.next_multiple_of(page);
        let weight = pages.len() * self.rails_for(purpose).len();
        // While an unmapping is on its way to the log, nothing that is cached can be trusted.
        let trusted = self.watcher.as_ref().is_none_or(|watcher| watcher.vouches_for(pages.start));
        let mut cache = self.cache.lock();
        self.stale.drain(|range| _ = cache.evict(range));
        self.watcher.iter().for_each(|watcher| watcher.drain(|range| _ = cache.evict(range)));
        if let Some(pins) = cache.find(purpose, &pages).filter(|_| trusted) {
            return Some(pins);
        }
        let fits = cache.could_hold(weight);
        drop(cache);
        (fits && self.watcher.as_ref().is_none_or(|watcher| watcher.watch(&pages))).then_some(())?;
        let pins = self.pin_for(purpose, pages.clone()).ok()?;
        self.cache.lock().insert(purpose, pages, weight, pins.clone());
        Some(pins)
    }

    fn cached_if_steady(&self, purpose: Purpose, range: Range<usize>) -> Option<Arc<Pins>> {
        let weight = range.len() * self.rails_for(purpose).len();
        if let Some(pins) = self.cache.lock().find(purpose, &range) {
            return Some(pins);
        }
        // It stays locked, so that no revocation comes between the question and the entry.
        let steady = self.steady.lock();
        (steady.covers(&range) && self.cache.lock().could_hold(weight)).then_some(())?;
        let pins = self.pin_for(purpose, range.clone()).ok()?;
        self.cache.lock().insert(purpose, range, weight, pins.clone());
        Some(pins)
    }
}

fn addresses(region: Region) -> Range<usize> {
    let start = region.start.expose_provenance();
    start..start + region.len
}

/// A message that waits to be fetched.
struct Offered {
    key: Vec<u8>,
    /// `None` once retired.
    pins: Option<Arc<Pins>>,
    registrar: Arc<Registrar>,
}

impl Registration for Offered {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn retire(mut self: Box<Self>) {
        self.pins = None;
    }
}

impl Drop for Offered {
    /// The buffer is about to be used for something else, so a cached key must stop working too.
    fn drop(&mut self) {
        if let Some(pins) = self.pins.take() {
            self.registrar.cache.lock().retain(|cached| !Arc::ptr_eq(cached, &pins));
            pins.held.lock().clear();
        }
    }
}

/// The user's memory.
struct Exposed {
    range: Range<usize>,
    key: Key,
    packed: Vec<u8>,
    #[cfg(feature = "mlx5")]
    exported: Mutex<Option<crate::mlx5::Exported>>,
    pins: Vec<Pinned>,
    registrar: Arc<Registrar>,
}

impl Drop for Exposed {
    fn drop(&mut self) {
        let mut steady = self.registrar.steady.lock();
        steady.remove(&self.range);
        self.registrar.cache.lock().evict(self.range.clone());
    }
}

impl Registration for Exposed {
    fn key(&self) -> &[u8] {
        &self.packed
    }

    fn export(&self) -> Result<Vec<u8>> {
        let (device, _pinned, _key) = (&self.registrar.devices[0], &self.pins[0], &self.key);
        #[cfg(feature = "mlx5")]
        if let Some(extras) = &device.mlx5 {
            return extras.keys.export(&mut self.exported.lock(), _pinned, _key);
        }
        Err(not_exportable(device))
    }
}

fn not_exportable(device: &Device) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("exported keys are unsupported on {}: it is not driven by mlx5", device.name),
    )
}

/// The registrar as the protocol sees it.
pub struct Memory(pub Arc<Registrar>);

impl MemoryDomain for Memory {
    unsafe fn register(&self, region: Region, access: Access) -> Result<Box<dyn Registration>> {
        if access != Access::READ {
            return Err(Error::new(ErrorKind::Argument, "a message is registered only to be read"));
        }
        let pins = match self.0.cached(Purpose::Fetched, region) {
            Some(pins) => pins,
            None if region.len < self.0.offer_from() => return Err(Error::new(ErrorKind::Limit, "it is too short")),
            None => self.0.pin_for(Purpose::Fetched, addresses(region))?,
        };
        let key = Key::new(region.start.addr() as u64, region.len as u64, 0, &pins.remote_keys).encode();
        Ok(Box::new(Offered { key, pins: Some(pins), registrar: self.0.clone() }))
    }

    unsafe fn expose(&self, region: Region, access: Access) -> Result<Option<Box<dyn Registration>>> {
        // A device's atomics exclude each other, and not those of another device or of the CPU, unless it says so.
        let has_atomics = |rail: usize| match self.0.devices[rail].atomics {
            ibv_atomic_cap::IBV_ATOMIC_GLOB if access.allows(Access::ATOMIC) => true,
            ibv_atomic_cap::IBV_ATOMIC_NONE => false,
            _ => rail == 0 && access.allows(Access::DEVICE_ATOMIC),
        };
        let rails = 0..self.0.devices.len();
        let atomic_rails = rails.clone().fold(0, |mask, rail| mask | u8::from(has_atomics(rail)) << rail);
        let moves = access.allows(Access::READ) || access.allows(Access::WRITE);
        if atomic_rails == 0 && (!moves || access.allows(Access::DEVICE_ATOMIC)) {
            return Ok(None);
        }
        let rights = |rail| {
            let flag = |wanted, right: Rights| if wanted { right } else { Rights(0) };
            flag(access.allows(Access::READ), Rights::IBV_ACCESS_REMOTE_READ)
                | flag(access.allows(Access::WRITE), Rights::IBV_ACCESS_REMOTE_WRITE | Rights::IBV_ACCESS_LOCAL_WRITE)
                | flag(has_atomics(rail), Rights::IBV_ACCESS_REMOTE_ATOMIC | Rights::IBV_ACCESS_LOCAL_WRITE)
        };
        let pins = self.0.pin(rails, addresses(region), rights)?;
        let remote_keys: Vec<_> = pins.iter().map(|pinned| pinned.remote_key).collect();
        let key = Key::new(region.start.addr() as u64, region.len as u64, atomic_rails, &remote_keys);
        self.0.steady.lock().add(&addresses(region));
        Ok(Some(Box::new(Exposed {
            range: addresses(region),
            packed: key.encode(),
            key,
            #[cfg(feature = "mlx5")]
            exported: Mutex::default(),
            pins,
            registrar: self.0.clone(),
        })))
    }

    fn import(&self, _exported: &[u8]) -> Result<Box<dyn Registration>> {
        let device = &self.0.devices[0];
        #[cfg(feature = "mlx5")]
        if let Some(extras) = &device.mlx5 {
            return extras.keys.import(_exported);
        }
        Err(not_exportable(device))
    }

    fn invalidate(&self, start: usize, len: usize) {
        self.0.stale.add(start..start.saturating_add(len));
    }
}
