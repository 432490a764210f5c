//! Registration: for as long as the user's memory is exposed, or for one transfer, from the cache where one is safe.

mod cache;
mod iova;
mod key;
mod stale;
mod user_ranges;
mod watch;

use std::ops::Range;
use std::sync::Arc;

use crate::sys::{ibv_access_flags as Rights, ibv_atomic_cap};
pub use key::Key;
use parking_lot::Mutex;
use weftline_core::memory::{Access, AdapterMemory, MemoryDomain, Region, Registration};
use weftline_core::settings::Settings;
use weftline_core::{Error, ErrorKind, Result, random};

use self::cache::Cache;
use self::iova::{Iova, Iovas};
use self::stale::Stale;
use self::user_ranges::UserRanges;
use self::watch::Watcher;
use crate::device::Device;
use crate::ibv::{self, Mr};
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
    /// The device follows the address space. So would a peer's key, which therefore is made as under `None`.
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

struct TransferMrs {
    local_key: u32,
    remote_keys: Vec<u32>,
    /// Empty once revoked.
    held: Mutex<Vec<Mr>>,
    /// Where peers address it, with the supply that this came from. `None` if it serves our own requests.
    iova: Option<(Iova, Arc<Iovas>)>,
}

impl Drop for TransferMrs {
    /// Unless it was revoked, each peer that got its key has finished with it.
    fn drop(&mut self) {
        if let Some((iova, supply)) = self.iova.take()
            && !self.held.get_mut().is_empty()
        {
            supply.recycle(iova);
        }
    }
}

/// The memory that the program has registered.
#[derive(Default)]
struct Registered {
    all: UserRanges,
    /// The part that peers may read. Only there may a send's key outlive the send.
    readable: UserRanges,
}

/// Keeps some bytes registered for our own requests.
#[derive(Clone)]
pub struct Lease {
    mrs: Arc<TransferMrs>,
    rail: usize,
    span: Range<usize>,
}

impl Lease {
    pub fn key(&self) -> u32 {
        self.mrs.local_key
    }

    pub fn covers(&self, rail: usize, part: Region) -> bool {
        self.rail == rail && self.span.start <= addresses(part).start && addresses(part).end <= self.span.end
    }
}

/// A context's ports and their registrations.
pub struct Registrar {
    cache: Mutex<Cache<Purpose, Arc<TransferMrs>>>,
    /// It is locked before the cache.
    registered: Mutex<Registered>,
    /// Or why no peer can be given a key that is sure to stay revoked.
    iovas: Result<Arc<Iovas>, String>,
    stale: Stale,
    watcher: Option<Watcher>,
    policy: Policy,
    pub devices: Vec<Device>,
}

impl Registrar {
    pub fn new(devices: Vec<Device>, settings: &Settings) -> Result<Self> {
        let pageless = devices.iter().find(|device| !device.has_paging);
        let policy = devices[0].tuning.cache;
        if let (Policy::Paging, Some(device)) = (policy, pageless) {
            return Err(settings.refuse(&CACHE, format!("{} has no on-demand paging", device.name)));
        }
        let watcher = (policy == Policy::Userfaultfd).then(Watcher::new).transpose();
        let watcher = watcher.map_err(|why| settings.refuse(&CACHE, why))?;
        let lockable =
            ibv::lock_limit().filter(|_| policy != Policy::Paging).map_or(usize::MAX, |limit| limit as usize / 2);
        let cache = Mutex::new(Cache::new(devices[0].tuning.cache_size.min(lockable)));
        let iovas = Arc::new(Iovas::new(u64::from_le_bytes(random()?)));
        let iovas = match devices.iter().find(|device| refuses_iovas(device, &iovas)) {
            Some(device) => {
                Err(format!("the driver of {} takes no iova, without which no key can be revoked", device.name))
            }
            None => Ok(iovas),
        };
        Ok(Self { cache, registered: Mutex::default(), iovas, stale: Stale::default(), watcher, policy, devices })
    }

    /// Why peers' devices get no access to memory here, if they get none.
    pub fn why_no_keys(&self) -> Option<&str> {
        self.iovas.as_ref().err().map(String::as_str)
    }

    pub fn describe(&self) -> &'static str {
        match self.policy {
            Policy::None => "cached within registered memory, and elsewhere made for each transfer",
            Policy::Paging => "cached with on-demand paging, but for those that a peer reads",
            Policy::Invalidate => "cached until the program invalidates them",
            Policy::Userfaultfd => "cached until the kernel reports an unmapping",
        }
    }

    /// Shorter messages are cheaper to send in chunks than to register once for their receiver to read. In software
    /// that ends sooner, since the CPU also pays for each chunk's packets and its acknowledgement.
    pub fn register_from(&self) -> usize {
        match self.policy {
            Policy::None | Policy::Paging if self.devices[0].software => 32 << 10,
            Policy::None | Policy::Paging => PIN_FROM,
            Policy::Invalidate | Policy::Userfaultfd => CACHE_FROM,
        }
    }

    /// Registers `span` of a transfer for our own requests on a rail, unless copying is better or the only way.
    pub fn lease(&self, rail: usize, whole: Region, span: Region, written: bool) -> Option<Lease> {
        let purpose = if written { Purpose::Target(rail) } else { Purpose::Source(rail) };
        let once = || (whole.len >= PIN_FROM).then(|| self.pin_for(purpose, addresses(span)).ok())?;
        (whole.len >= CACHE_FROM).then_some(())?;
        Some(Lease { mrs: self.cached(purpose, whole).or_else(once)?, rail, span: addresses(span) })
    }

    fn rails_for(&self, purpose: Purpose) -> Range<usize> {
        match purpose {
            Purpose::Fetched => 0..self.devices.len(),
            Purpose::Source(rail) | Purpose::Target(rail) => rail..rail + 1,
        }
    }

    fn pin_for(&self, purpose: Purpose, range: Range<usize>) -> Result<Arc<TransferMrs>> {
        let paged = if self.policy == Policy::Paging { Rights::IBV_ACCESS_ON_DEMAND } else { Rights(0) };
        let pin_locally = |rights| self.pin(self.rails_for(purpose), &range, range.start as u64, |_| rights | paged);
        let (held, iova) = match purpose {
            Purpose::Source(_) => (pin_locally(Rights(0))?, None),
            Purpose::Target(_) => (pin_locally(Rights::IBV_ACCESS_LOCAL_WRITE)?, None),
            Purpose::Fetched => {
                let (held, iova) = self.pin_for_peers(&range, |_| Rights::IBV_ACCESS_REMOTE_READ)?;
                (held, Some(iova).zip(self.iovas.clone().ok()))
            }
        };
        let (local_key, remote_keys) = (held[0].local_key, held.iter().map(|mr| mr.remote_key).collect());
        Ok(Arc::new(TransferMrs { local_key, remote_keys, held: Mutex::new(held), iova }))
    }

    /// Pins `range` on every rail, under iovas of its own. The error is `Unavailable` where there are none to give.
    fn pin_for_peers(&self, range: &Range<usize>, rights: impl Fn(usize) -> Rights) -> Result<(Vec<Mr>, Iova)> {
        let iovas = self.iovas.as_ref().map_err(|why| Error::new(ErrorKind::Unavailable, why.clone()))?;
        let iova = iovas.take(range).ok_or_else(|| Error::new(ErrorKind::Unavailable, "every iova has been used"))?;
        match self.pin(0..self.devices.len(), range, iova.of(range.start), rights) {
            Ok(mrs) => Ok((mrs, iova)),
            Err(error) => {
                iovas.recycle(iova);
                Err(error)
            }
        }
    }

    /// At the limit, the cache makes way.
    fn pin(
        &self,
        rails: Range<usize>,
        range: &Range<usize>,
        iova: u64,
        rights: impl Fn(usize) -> Rights,
    ) -> Result<Vec<Mr>> {
        // SAFETY: a key is used, or handed to a peer, only for the bytes that an operation has been lent.
        let on =
            |rail: usize| unsafe { Mr::new(&self.devices[rail].adapter, range.start, range.len(), iova, rights(rail)) };
        let attempt = || rails.clone().map(on).collect::<Result<Vec<_>>>();
        attempt().or_else(|error| {
            let made_way = error.kind() == ErrorKind::Limit && self.cache.lock().evict(0..usize::MAX);
            if made_way { attempt() } else { Err(error) }
        })
    }

    fn cached(&self, purpose: Purpose, region: Region) -> Option<Arc<TransferMrs>> {
        if self.policy == Policy::None || (self.policy == Policy::Paging && purpose == Purpose::Fetched) {
            return self.cached_in_user_range(purpose, addresses(region));
        }
        let (page, range) = (rustix::param::page_size(), addresses(region));
        let pages = range.start / page * page..range.end.next_multiple_of(page);
        let weight = pages.len() * self.rails_for(purpose).len();
        // While an unmapping is on its way to the log, nothing that is cached can be trusted.
        let trusted = self.watcher.as_ref().is_none_or(|watcher| watcher.vouches_for(pages.start));
        let mut cache = self.cache.lock();
        self.stale.drain(|range| _ = cache.evict(range));
        self.watcher.iter().for_each(|watcher| watcher.drain(|range| _ = cache.evict(range)));
        if let Some(mrs) = cache.find(purpose, &pages).filter(|_| trusted) {
            return Some(mrs);
        }
        let fits = cache.could_hold(weight);
        drop(cache);
        (fits && self.watcher.as_ref().is_none_or(|watcher| watcher.watch(&pages))).then_some(())?;
        let mrs = self.pin_for(purpose, pages.clone()).ok()?;
        self.cache.lock().insert(purpose, pages, weight, mrs.clone());
        Some(mrs)
    }

    fn cached_in_user_range(&self, purpose: Purpose, range: Range<usize>) -> Option<Arc<TransferMrs>> {
        let weight = range.len() * self.rails_for(purpose).len();
        if let Some(mrs) = self.cache.lock().find(purpose, &range) {
            return Some(mrs);
        }
        // It stays locked, so that no revocation comes between the question and the entry.
        let registered = self.registered.lock();
        let user_ranges = if purpose == Purpose::Fetched { &registered.readable } else { &registered.all };
        (user_ranges.covers(&range) && self.cache.lock().could_hold(weight)).then_some(())?;
        let mrs = self.pin_for(purpose, range.clone()).ok()?;
        self.cache.lock().insert(purpose, range, weight, mrs.clone());
        Some(mrs)
    }
}

/// Tries one registration under an iova. Running into the locked-memory limit is no refusal.
fn refuses_iovas(device: &Device, iovas: &Iovas) -> bool {
    let start = device.flush_memory.start().addr();
    let Some(iova) = iovas.take(&(start..start + 8)) else { return false };
    // SAFETY: no key of it is ever used.
    let mr = unsafe { Mr::new(&device.adapter, start, 8, iova.of(start), Rights::IBV_ACCESS_REMOTE_READ) };
    mr.is_err_and(|error| error.kind() != ErrorKind::Limit)
}

fn addresses(region: Region) -> Range<usize> {
    let start = region.start.expose_provenance();
    start..start + region.len
}

/// A message that waits to be fetched.
struct RendezvousSource {
    key: Vec<u8>,
    /// `None` once retired.
    mrs: Option<Arc<TransferMrs>>,
    registrar: Arc<Registrar>,
}

impl Registration for RendezvousSource {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn retire(mut self: Box<Self>) {
        self.mrs = None;
    }
}

impl Drop for RendezvousSource {
    /// The buffer is about to be used for something else, so a cached key must stop working too.
    fn drop(&mut self) {
        if let Some(mrs) = self.mrs.take() {
            self.registrar.cache.lock().retain(|cached| !Arc::ptr_eq(cached, &mrs));
            mrs.held.lock().clear();
        }
    }
}

/// The user's memory.
#[cfg_attr(not(feature = "mlx5"), expect(dead_code, reason = "the key and the registrations are only kept alive"))]
struct Exposed {
    range: Range<usize>,
    readable: bool,
    key: Key,
    packed: Vec<u8>,
    #[cfg(feature = "mlx5")]
    exported: Mutex<Option<crate::mlx5::Exported>>,
    mrs: Vec<Mr>,
    registrar: Arc<Registrar>,
}

impl Drop for Exposed {
    fn drop(&mut self) {
        let mut registered = self.registrar.registered.lock();
        registered.all.remove(&self.range);
        if self.readable {
            registered.readable.remove(&self.range);
        }
        self.registrar.cache.lock().evict(self.range.clone());
    }
}

impl Registration for Exposed {
    fn key(&self) -> &[u8] {
        &self.packed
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
        let mrs = match self.0.cached(Purpose::Fetched, region) {
            Some(mrs) => mrs,
            None if region.len < self.0.register_from() => return Err(Error::new(ErrorKind::Limit, "it is too short")),
            None => self.0.pin_for(Purpose::Fetched, addresses(region))?,
        };
        let (iova, _) = mrs.iova.as_ref().expect("what a peer fetches has an iova");
        let key = Key::new(iova.of(region.start.addr()), region.len as u64, 0, &mrs.remote_keys).encode();
        Ok(Box::new(RendezvousSource { key, mrs: Some(mrs), registrar: self.0.clone() }))
    }

    unsafe fn expose(&self, region: Region, access: Access) -> Result<Option<Box<dyn Registration>>> {
        // A device's atomics exclude each other, and not those of another device or of the CPU, unless it says so.
        let has_atomics = |rail: usize| match self.0.devices[rail].atomics {
            ibv_atomic_cap::IBV_ATOMIC_GLOB if access.allows(Access::ATOMIC) => true,
            ibv_atomic_cap::IBV_ATOMIC_NONE => false,
            _ => rail == 0 && access.allows(Access::DEVICE_ATOMIC),
        };
        let atomic_rails = (0..self.0.devices.len()).fold(0, |mask, rail| mask | u8::from(has_atomics(rail)) << rail);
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
        let (range, readable) = (addresses(region), access.allows(Access::READ));
        // A peer may keep this key for ever, so its iova is never recycled.
        let (mrs, iova) = match self.0.pin_for_peers(&range, rights) {
            Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(None),
            mr => mr?,
        };
        let remote_keys: Vec<_> = mrs.iter().map(|mr| mr.remote_key).collect();
        let key = Key::new(iova.of(range.start), region.len as u64, atomic_rails, &remote_keys);
        let mut registered = self.0.registered.lock();
        registered.all.add(&range);
        if readable {
            registered.readable.add(&range);
        }
        Ok(Some(Box::new(Exposed {
            range,
            readable,
            packed: key.encode(),
            key,
            #[cfg(feature = "mlx5")]
            exported: Mutex::default(),
            mrs,
            registrar: self.0.clone(),
        })))
    }

    fn as_adapter(&self) -> Option<&dyn AdapterMemory> {
        Some(self)
    }
}

impl AdapterMemory for Memory {
    fn export(&self, _registration: &dyn Registration) -> Result<Vec<u8>> {
        let device = &self.0.devices[0];
        #[cfg(feature = "mlx5")]
        if let Some(extras) = &device.mlx5
            && let Some(exposed) = (_registration as &dyn std::any::Any).downcast_ref::<Exposed>()
        {
            return extras.keys.export(&mut exposed.exported.lock(), &exposed.mrs[0], &exposed.key);
        }
        Err(not_exportable(device))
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
