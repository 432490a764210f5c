//! Registration: for as long as the user's memory is exposed, or for one transfer, from the cache where one is safe.

mod cache;
mod domain;
mod iova;
mod key;
mod stale;
mod user_ranges;
mod watch;

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use crate::sys::ibv_access_flags as Rights;
pub use domain::Memory;
pub use key::Key;
use parking_lot::Mutex;
use weftline_core::memory::Region;
use weftline_core::settings::Settings;
use weftline_core::{Error, ErrorKind, Result, random};

use self::cache::Cache;
use self::iova::{Iova, Iovas};
use self::stale::Stale;
use self::user_ranges::UserRanges;
use self::watch::Watcher;
use crate::device::Device;
use crate::devices::Devices;
use crate::ibv::{self, Mr};
use crate::rma::SLOWEST_SHARING;
use crate::settings::CACHE;

/// Shorter transfers are cheaper to copy through buffers that are registered already, even with a cache.
pub const CACHE_FROM: usize = 8 << 10;
/// The same for a registration that serves one transfer.
const PIN_FROM: usize = (128 << 10) + 1;
/// A message that is registered for one transfer gets a rail for this many bytes, since each costs a registration.
const BYTES_PER_RAIL: usize = 512 << 10;

/// A message that is registered for one transfer is cut into pieces of at least this length.
const LEAST_PIECE: usize = 1 << 20;

static PAGE: LazyLock<usize> = LazyLock::new(rustix::param::page_size);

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

/// The MRs of one range, by rail.
#[derive(Default)]
struct Mrs(Vec<Option<Mr>>);

impl Mrs {
    fn remote_keys(&self) -> Vec<u32> {
        self.0.iter().map(|mr| mr.as_ref().map_or(key::NO_KEY, |mr| mr.remote_key)).collect()
    }
}

struct TransferMrs {
    local_key: u32,
    remote_keys: Vec<u32>,
    /// Empty once revoked.
    held: Mutex<Mrs>,
    /// Where peers address it, with the supply that this came from. `None` if it serves our own requests.
    iova: Option<(Iova, Arc<Iovas>)>,
}

impl Drop for TransferMrs {
    /// Unless it was revoked, each peer that got its key has finished with it.
    fn drop(&mut self) {
        if let Some((iova, supply)) = self.iova.take()
            && !self.held.get_mut().0.is_empty()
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

impl Registered {
    fn covers(&self, purpose: Purpose, range: &Range<usize>) -> bool {
        if purpose == Purpose::Fetched { &self.readable } else { &self.all }.covers(range)
    }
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
    pub devices: Devices,
}

impl Registrar {
    pub fn new(devices: Devices, settings: &Settings) -> Result<Self> {
        let (policy, watcher) = match devices.tuning.cache {
            Some(Policy::Userfaultfd) => {
                (Policy::Userfaultfd, Some(Watcher::new().map_err(|why| settings.refuse(&CACHE, why))?))
            }
            Some(policy) => (policy, None),
            None => match settings.allows_cache_thread().then(Watcher::new) {
                Some(Ok(watcher)) => (Policy::Userfaultfd, Some(watcher)),
                _ => (Policy::None, None),
            },
        };
        if let (Policy::Paging, Some(device)) = (policy, devices.iter().find(|device| !device.has_paging)) {
            return Err(settings.refuse(&CACHE, format!("{} has no on-demand paging", device.name)));
        }
        let lockable =
            ibv::lock_limit().filter(|_| policy != Policy::Paging).map_or(usize::MAX, |limit| limit as usize / 2);
        let cache = Mutex::new(Cache::new(devices.tuning.cache_size.min(lockable)));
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
    fn pin_from(&self) -> usize {
        if self.devices[0].software { 32 << 10 } else { PIN_FROM }
    }

    /// From this length on, the receiver's device reads a message whose buffer was used before.
    pub fn register_from(&self) -> usize {
        if matches!(self.policy, Policy::None | Policy::Paging) { self.pin_from() } else { CACHE_FROM }
    }

    /// Registers `span` of a transfer for our own requests on a rail, unless copying is better or the only way.
    pub fn lease(&self, rail: usize, whole: Region, span: Region, written: bool) -> Option<Lease> {
        if whole.len < CACHE_FROM {
            return None;
        }
        let purpose = if written { Purpose::Target(rail) } else { Purpose::Source(rail) };
        let (mrs, span) = match self.cached(purpose, whole) {
            Some(mrs) => (mrs, whole),
            None if whole.len < PIN_FROM => return None,
            None => (self.pin_for(purpose, addresses(span), Some(1 << rail)).ok()?, span),
        };
        Some(Lease { mrs, rail, span: addresses(span) })
    }

    /// The cached registration through which a rail's device reads all of `region`, if it has or is worth one.
    #[inline]
    pub fn cached_source(&self, rail: usize, region: Region) -> Option<Lease> {
        Some(Lease { mrs: self.cached(Purpose::Source(rail), region)?, rail, span: addresses(region) })
    }

    /// How much of a message to register at a time for its receiver. One that will be cached is registered whole.
    fn piece_len(&self, region: Region) -> usize {
        let rails = self.rail_count(Purpose::Fetched);
        let piece_len = LEAST_PIECE.max(rails * BYTES_PER_RAIL);
        let may_be_cached = || match self.policy {
            Policy::None | Policy::Paging => self.registered.lock().covers(Purpose::Fetched, &addresses(region)),
            Policy::Invalidate | Policy::Userfaultfd => true,
        };
        if region.len < 2 * piece_len || (may_be_cached() && self.cache.lock().could_hold(region.len * rails)) {
            return region.len;
        }
        // A short last piece would not be worth its registration.
        region.len.div_ceil(region.len / piece_len)
    }

    /// Registers a message for its receiver to read. `rail` is one on which that peer has a lane.
    fn for_fetch(&self, region: Region, rail: usize) -> Result<Arc<TransferMrs>> {
        match self.cached(Purpose::Fetched, region) {
            Some(mrs) => Ok(mrs),
            None if region.len < self.pin_from() => Err(Error::new(ErrorKind::Limit, "it is too short")),
            None => {
                let is_sharing = |other: &&Arc<Device>| {
                    other.index != rail && other.bandwidth * SLOWEST_SHARING >= self.devices[rail].bandwidth
                };
                let others = self.devices.iter().filter(is_sharing).take((region.len / BYTES_PER_RAIL).max(1) - 1);
                let rails = others.fold(1 << rail, |rails, other| rails | 1 << other.index);
                self.pin_for(Purpose::Fetched, addresses(region), Some(rails))
            }
        }
    }

    /// How many times a range that is registered for this purpose is pinned.
    fn rail_count(&self, purpose: Purpose) -> usize {
        if purpose == Purpose::Fetched { self.devices.iter().count() } else { 1 }
    }

    /// With `once_on`, a bit for each of some rails, the MRs are for one transfer, and a peer's are on those alone.
    fn pin_for(&self, purpose: Purpose, range: Range<usize>, once_on: Option<u8>) -> Result<Arc<TransferMrs>> {
        let lasting = |device: &Device| if once_on.is_some() { Rights(0) } else { device.relaxed_ordering() };
        let paged = if self.policy == Policy::Paging { Rights::IBV_ACCESS_ON_DEMAND } else { Rights(0) };
        let pin_locally = |rail: usize, rights: Rights| {
            self.pin(1 << rail, &range, range.start as u64, |device| rights | paged | lasting(device))
        };
        let (held, iova) = match purpose {
            Purpose::Source(rail) => (pin_locally(rail, Rights(0))?, None),
            Purpose::Target(rail) => (pin_locally(rail, Rights::IBV_ACCESS_LOCAL_WRITE)?, None),
            Purpose::Fetched => {
                let rights = |device: &Device| Rights::IBV_ACCESS_REMOTE_READ | lasting(device);
                let (held, iova) = self.pin_for_peers(once_on.unwrap_or(u8::MAX), &range, rights)?;
                (held, Some(iova).zip(self.iovas.clone().ok()))
            }
        };
        let local_key = held.0.iter().flatten().next().map_or(key::NO_KEY, |mr| mr.local_key);
        Ok(Arc::new(TransferMrs { local_key, remote_keys: held.remote_keys(), held: Mutex::new(held), iova }))
    }

    /// Pins `range` under iovas of its own. The error is `Unavailable` where there are none to give.
    fn pin_for_peers(
        &self,
        rails: u8,
        range: &Range<usize>,
        rights: impl Fn(&Device) -> Rights,
    ) -> Result<(Mrs, Iova)> {
        let iovas = self.iovas.as_ref().map_err(|why| Error::new(ErrorKind::Unavailable, why.clone()))?;
        let iova = iovas.take(range).ok_or_else(|| Error::new(ErrorKind::Unavailable, "every iova has been used"))?;
        match self.pin(rails, range, iova.of(range.start), rights) {
            Ok(mrs) => Ok((mrs, iova)),
            Err(error) => {
                iovas.recycle(iova);
                Err(error)
            }
        }
    }

    /// Pins `range` on each live adapter among `rails`, which has a bit for each. At the limit, the cache makes way.
    fn pin(&self, rails: u8, range: &Range<usize>, iova: u64, rights: impl Fn(&Device) -> Rights) -> Result<Mrs> {
        let on = |device: &Arc<Device>| {
            let is_wanted = rails >> device.index & 1 != 0 && !device.adapter.is_dead();
            // SAFETY: a key is used, or handed to a peer, only for the bytes that an operation has been lent.
            is_wanted
                .then(|| unsafe { Mr::new(&device.adapter, range.start, range.len(), iova, rights(device)) })
                .transpose()
        };
        let attempt = || self.devices.iter().map(on).collect::<Result<Vec<_>>>().map(Mrs);
        attempt().or_else(|error| {
            // The cause may be an adapter whose death nobody has heard of.
            let changes = self.devices.changes();
            self.devices.read_events();
            let made_way = error.kind() == ErrorKind::Limit && self.cache.lock().evict(0..usize::MAX);
            if made_way || self.devices.changes() != changes { attempt() } else { Err(error) }
        })
    }

    /// A buffer that is too short to be registered for one transfer is cached only once it has been seen again.
    fn cached(&self, purpose: Purpose, region: Region) -> Option<Arc<TransferMrs>> {
        let range = addresses(region);
        let needs_user_range = match self.policy {
            Policy::None => true,
            Policy::Paging => purpose == Purpose::Fetched,
            Policy::Invalidate => false,
            Policy::Userfaultfd => self.registered.lock().covers(purpose, &range),
        };
        if needs_user_range {
            return self.cached_in_user_range(purpose, range);
        }
        let page = *PAGE;
        let pages = range.start & !(page - 1)..(range.end + page - 1) & !(page - 1);
        // While an unmapping is on its way to the log, nothing that is cached can be trusted.
        let trusted = self.watcher.as_ref().is_none_or(|watcher| watcher.vouches_for(pages.start));
        let mut cache = self.cache.lock();
        self.stale.drain(|range| _ = cache.evict(range));
        if let Some(watcher) = &self.watcher {
            watcher.drain(|range| _ = cache.evict(range));
        }
        // A peer's key reaches no byte beside the message.
        let range = if purpose == Purpose::Fetched { range } else { pages.clone() };
        if let Some(mrs) = cache.find(purpose, &range).filter(|_| trusted) {
            return Some(mrs);
        }
        let weight = pages.len() * self.rail_count(purpose);
        let is_worth_it = cache.could_hold(weight) && (region.len >= PIN_FROM || cache.was_missed_before(pages.start));
        drop(cache);
        // The first page tells whether pinning is likely to pay. Only pinned pages are sure to be in the page map.
        let may_be_kept =
            |watcher: &Watcher| watcher.are_private(&(pages.start..pages.start + page)) && watcher.watch(&pages);
        if !is_worth_it || !self.watcher.as_ref().is_none_or(may_be_kept) {
            return None;
        }
        let mrs = self.pin_for(purpose, range.clone(), None).ok()?;
        if self.watcher.as_ref().is_none_or(|watcher| watcher.are_private(&pages)) {
            self.cache.lock().insert(purpose, range, weight, mrs.clone());
        }
        Some(mrs)
    }

    fn cached_in_user_range(&self, purpose: Purpose, range: Range<usize>) -> Option<Arc<TransferMrs>> {
        if let Some(mrs) = self.cache.lock().find(purpose, &range) {
            return Some(mrs);
        }
        let weight = range.len() * self.rail_count(purpose);
        // It stays locked, so that no revocation comes between the question and the entry.
        let registered = self.registered.lock();
        if !registered.covers(purpose, &range) || !self.cache.lock().could_hold(weight) {
            return None;
        }
        let mrs = self.pin_for(purpose, range.clone(), None).ok()?;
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
