//! The context: settings and open devices, shared by the workers of a process.

use std::sync::Arc;
use std::time::Duration;

use weftline_core::memory::{AdapterMemory, Directory, MemoryDomain, SharedMemory};
use weftline_core::report::DeviceInfo;
use weftline_core::settings::{
    self, CONNECT_TIMEOUT, Declaration, IgnoredVariable, LINGER, Setting, SettingInfo, Settings,
};
use weftline_core::transport::{Domain, Transport};
use weftline_core::{Address, Error, ErrorKind, Hint, Result, limits};

use crate::registry::Registry;
use crate::{log, unused_rdma};

static TRANSPORTS: Setting<Vec<String>> = Setting {
    name: "WEFTLINE_TRANSPORTS",
    default: "all",
    help: "The transports that may be used, such as shm,tcp, or ^shm for all but that. Each peer gets the best of \
           them, whatever their order here.",
    parse: |text| Ok(settings::list(text).map(str::to_lowercase).collect()),
};

static SPIN: Setting<Duration> = Setting {
    name: "WEFTLINE_SPIN",
    default: "500us",
    help: "How long a blocking call polls without news before it sleeps. It offers its core to others meanwhile.",
    parse: settings::duration,
};

static FAILOVER: Setting<bool> = Setting {
    name: "WEFTLINE_FAILOVER",
    default: "yes",
    help: "Whether a connection over a lone RDMA port keeps a copy of what it sends, so as to go on over another \
           transport if the port dies. Both sides must say yes.",
    parse: settings::switch,
};

static MAX_PEERS: Setting<usize> = Setting {
    name: "WEFTLINE_MAX_PEERS",
    default: "1048576",
    help: "A worker that knows this many peers refuses further ones. A peer counts until it is forgotten.",
    parse: |text| {
        text.parse().ok().filter(|count| (1..1 << 31).contains(count)).ok_or("expected 1 to 2147483647".into())
    },
};

static RECEIVE_BUDGET: Setting<usize> = Setting {
    name: "WEFTLINE_RECEIVE_BUDGET",
    default: "32MiB",
    help: "The memory that a worker gives to unreceived messages of all its peers together, beyond 128 KiB for each. \
           Past it, senders keep their bytes until a receive matches.",
    parse: |text| settings::size(text).map(|bytes| bytes.min(isize::MAX as usize / 2)),
};

pub(crate) static REPORT_AFTER: Setting<Option<Duration>> = Setting {
    name: "WEFTLINE_REPORT_AFTER",
    default: "off",
    help: "Once an operation has waited this long, such as 60s, its worker logs what it waits for as a warning.",
    parse: |text| match settings::switch(text) {
        Ok(false) => Ok(None),
        _ => match settings::duration(text).map_err(|why| format!("{why}, or off"))? {
            Duration::ZERO => Ok(None),
            time => Ok(Some(time)),
        },
    },
};

/// In the address's hints about the context, this stands where the directory's hint has a transport, before a rank.
const RANK_MARK: u8 = 0;

/// The rank of the process that has the worker at `address`. A 64-byte name may have no room for it.
pub(crate) fn rank_in(address: &Address) -> Option<usize> {
    let rank = address.hints(Address::CONTEXT_HINT).skip(1).find_map(|hint| hint.strip_prefix(&[RANK_MARK]))?;
    Some(u32::from_le_bytes(rank.try_into().ok()?) as usize)
}

/// Chooses a context's transports and settings. `weftline::builder` gives one with the built-in transports.
#[must_use]
pub struct Builder {
    transports: Vec<Box<dyn Transport>>,
    declared: Vec<&'static dyn Declaration>,
    /// The names of the product's own transports, whether or not they are built in.
    product: &'static [&'static str],
    settings: Settings,
}

impl Builder {
    /// No transport yet, and the settings of the environment.
    pub fn empty() -> Self {
        let declared: Vec<&dyn Declaration> =
            vec![&TRANSPORTS, &CONNECT_TIMEOUT, &LINGER, &SPIN, &FAILOVER, &MAX_PEERS, &RECEIVE_BUDGET, &REPORT_AFTER];
        Self { transports: Vec::new(), declared, product: &[], settings: Settings::from_environment() }
    }

    /// Adds a transport. For each peer, those added earlier are tried first. The trait is in the `weftline-core` crate.
    pub fn transport(mut self, transport: impl Transport + 'static) -> Self {
        self.declared.extend(transport.settings());
        self.transports.push(Box::new(transport));
        self
    }

    /// As [`transport`](Self::transport), but ranks it above all that have been added so far, the built-in ones too.
    pub fn preferred_transport(self, transport: impl Transport + 'static) -> Self {
        let mut builder = self.transport(transport);
        builder.transports.rotate_right(1);
        builder
    }

    /// The names of the transports that have been added, best first.
    pub fn transport_names(&self) -> Vec<&'static str> {
        self.transports.iter().map(|transport| transport.name()).collect()
    }

    /// Sets a setting by its full name, over the environment's value.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.settings.set(name, value);
        self
    }

    /// Lets `WEFTLINE_VERBS_CACHE` be `invalidate`, which [`build`](Self::build) otherwise refuses. That cache keeps
    /// the registrations of large buffers until the program reports their memory as gone.
    ///
    /// # Safety
    /// If the setting is `invalidate`, the program must call [`Context::invalidate`] before any memory that an
    /// operation has used is unmapped or given other pages: before `munmap`, `mremap`, `madvise` and heap trimming, the
    /// allocator's own included. After a missed call, the device reads and writes the old pages.
    pub unsafe fn allow_invalidate_cache(mut self) -> Self {
        // SAFETY: the caller's promise is the same, as `Context::invalidate` tells every domain.
        unsafe { self.settings.allow_invalidate_cache() };
        self
    }

    /// Lets the default of `WEFTLINE_VERBS_CACHE` be `userfaultfd` where the kernel has it, so that an ordinary buffer
    /// that is used again is not registered again. A process that opens an RDMA port then gains one thread.
    pub fn allow_cache_thread(mut self) -> Self {
        self.settings.allow_cache_thread();
        self
    }

    /// Makes known the settings that another part of the product reads.
    #[doc(hidden)]
    pub fn declare(mut self, settings: &[&'static dyn Declaration]) -> Self {
        self.declared.extend(settings);
        self
    }

    /// Makes known the names of the product's transports, so that settings for those that are not built in do no harm.
    #[doc(hidden)]
    pub fn declare_transports(mut self, names: &'static [&'static str]) -> Self {
        self.product = names;
        self
    }

    /// Checks the settings and opens the transports. One that cannot be used here is left out, and
    /// [`Context::transports`] says why.
    pub fn build(self) -> Result<Context> {
        let described = self.settings.check(&self.declared)?;
        let is_built = |name: &str| self.transports.iter().any(|transport| transport.name() == name);
        let unbuilt: Vec<&str> = self.product.iter().copied().filter(|name| !is_built(name)).collect();
        let ignored = self.settings.ignored(&described, &unbuilt)?;
        let allowed = self.allowed()?;
        limits::make_room_for_descriptors();
        let mut transports: Vec<Opened> = Vec::new();
        for transport in &self.transports {
            let (name, wire_id) = (transport.name(), transport.wire_id());
            if transports.iter().any(|other| other.name == name) {
                return Err(Error::new(ErrorKind::Argument, format!("two transports are named {name}")));
            }
            let twin = transports.iter().find(|other| other.wire_id == wire_id && other.domain.is_ok());
            let domain = match (allowed.contains(&name), twin) {
                (false, _) => Err(format!("{} leaves it out", TRANSPORTS.name)),
                (true, Some(twin)) => Err(format!("{} is used in its place", twin.name)),
                (true, None) => match self.open(transport.as_ref(), &transports) {
                    Err(error) if error.kind() == ErrorKind::Setting => return Err(error),
                    opened => opened.inspect_err(|error| warn_of_limit(name, error)).map_err(|error| error.to_string()),
                },
            };
            transports.push(Opened { name, wire_id, domain });
        }
        let has_rdma = transports.iter().any(|opened| opened.domain.as_ref().is_ok_and(|domain| domain.fails_alone()));
        let is_declined = self.settings.get(&TRANSPORTS)?.iter().any(|entry| entry == "^verbs");
        if !has_rdma && (allowed.contains(&"verbs") || (unbuilt.contains(&"verbs") && !is_declined)) {
            let verbs = transports.iter().find(|opened| opened.name == "verbs");
            unused_rdma::warn(verbs.and_then(|verbs| verbs.domain.as_ref().err()));
        }
        let (linger, spin) = (self.settings.get(&LINGER)?, self.settings.get(&SPIN)?);
        Ok(Context(Arc::new(Shared {
            transports,
            described,
            ignored,
            failover: self.settings.get(&FAILOVER)?,
            max_peers: self.settings.get(&MAX_PEERS)?,
            receive_budget: self.settings.get(&RECEIVE_BUDGET)?,
            report_after: self.settings.get(&REPORT_AFTER)?,
            given: self.settings,
            registry: Registry::new()?,
            process: std::process::id(),
            linger,
            spin,
        })))
    }

    fn open(&self, transport: &dyn Transport, better: &[Opened]) -> Result<Box<dyn Domain>> {
        if self.settings.get(&TRANSPORTS)?.iter().any(|name| name == transport.name()) {
            return transport.open(&self.settings);
        }
        let domains = better.iter().filter_map(|opened| opened.domain.as_ref().ok());
        let devices: Vec<DeviceInfo> = domains.flat_map(|domain| domain.devices()).collect();
        transport.open_unnamed(&self.settings, &devices)
    }

    fn allowed(&self) -> Result<Vec<&'static str>> {
        let known = self.transport_names();
        let wanted = self.settings.get(&TRANSPORTS)?;
        let refuse = |why: String| self.settings.refuse(&TRANSPORTS, format!("{why}; there are {}", known.join(", ")));
        let (excluded, named): (Vec<&str>, Vec<&str>) =
            wanted.iter().map(String::as_str).partition(|entry| entry.starts_with('^'));
        let excluded: Vec<&str> = excluded.into_iter().map(|entry| &entry[1..]).collect();
        let mut unknown = named
            .iter()
            .filter(|name| **name != "all")
            .chain(excluded.iter().filter(|name| !self.product.contains(name)));
        if let Some(unknown) = unknown.find(|name| !known.contains(name)) {
            return Err(refuse(format!("this build has no transport named {unknown}")));
        }
        // To Open MPI and UCX, a leading ^ negates the whole list.
        if wanted.first().is_some_and(|first| first.starts_with('^')) && named.iter().any(|name| *name != "all") {
            return Err(refuse("put ^ before each name to leave out, and those to use ahead of them".into()));
        }
        let is_named =
            |name: &&str| named.contains(name) || named.contains(&"all") || (named.is_empty() && !wanted.is_empty());
        let allowed: Vec<_> = known.iter().copied().filter(|name| is_named(name) && !excluded.contains(name)).collect();
        if allowed.is_empty() && !known.is_empty() {
            return Err(refuse("it leaves no transport".into()));
        }
        Ok(allowed)
    }
}

/// Warns, once in a process, of a transport that only a resource limit keeps from being used.
pub(crate) fn warn_of_limit(transport: &str, error: &Error) {
    static WARNED: std::sync::Once = std::sync::Once::new();
    if error.kind() == ErrorKind::Limit {
        log::warn_once_in_process(&WARNED, || format!("{transport} is not used: {error}"));
    }
}

pub(crate) struct Opened {
    pub name: &'static str,
    pub wire_id: u8,
    pub domain: Result<Box<dyn Domain>, String>,
}

pub(crate) struct Shared {
    pub transports: Vec<Opened>,
    described: Vec<SettingInfo>,
    ignored: Vec<IgnoredVariable>,
    given: Settings,
    pub registry: Registry,
    /// The process that made it.
    pub process: u32,
    pub linger: Duration,
    pub spin: Duration,
    pub failover: bool,
    pub max_peers: usize,
    pub receive_budget: usize,
    pub report_after: Option<Duration>,
}

/// A process's open transports and devices. Clones share them, across threads too.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

/// A transport as a context or a worker found it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransportInfo {
    /// Its name in `WEFTLINE_TRANSPORTS`.
    pub name: &'static str,
    /// Why it cannot be used, if it cannot.
    pub unavailable: Option<String>,
    /// What it can do, as (name, value) pairs.
    pub capabilities: Vec<(&'static str, String)>,
    /// The devices that it found.
    pub devices: Vec<DeviceInfo>,
}

impl Context {
    /// Every transport of this context, best first.
    pub fn transports(&self) -> Vec<TransportInfo> {
        let describe = |opened: &Opened| TransportInfo {
            name: opened.name,
            unavailable: opened.domain.as_ref().err().cloned(),
            capabilities: opened.domain.as_ref().map(|domain| domain.capabilities()).unwrap_or_default(),
            devices: opened.domain.as_ref().map(|domain| domain.devices()).unwrap_or_default(),
        };
        self.0.transports.iter().map(describe).collect()
    }

    /// The open transports that can register memory, best first, each with its wire id.
    pub(crate) fn memory_domains(&self) -> impl Iterator<Item = (u8, &dyn MemoryDomain)> {
        self.0.transports.iter().filter_map(|opened| Some((opened.wire_id, opened.domain.as_ref().ok()?.memory()?)))
    }

    pub(crate) fn memory_domain(&self, wire_id: u8) -> Option<&dyn MemoryDomain> {
        self.memory_domains().find(|(id, _)| *id == wire_id).map(|(_, domain)| domain)
    }

    pub(crate) fn shared_memories(&self) -> impl Iterator<Item = (u8, &dyn SharedMemory)> {
        self.memory_domains().filter_map(|(wire_id, domain)| Some((wire_id, domain.as_shared()?)))
    }

    pub(crate) fn shared_memory(&self, wire_id: u8) -> Option<&dyn SharedMemory> {
        self.memory_domain(wire_id)?.as_shared()
    }

    /// What each worker's address says of its context: the id, the directory's transport and key, and the rank.
    pub(crate) fn hints(&self) -> Vec<Hint> {
        let directory = self.shared_memories().next();
        let directory = directory.and_then(|(wire_id, shared)| Some([&[wire_id], shared.directory_key()?].concat()));
        let rank = self.0.given.rank().and_then(|rank| u32::try_from(rank).ok());
        let rank = rank.map(|rank| [&[RANK_MARK], &rank.to_le_bytes()[..]].concat());
        let hints = std::iter::once(self.0.registry.context_id.into()).chain(directory).chain(rank);
        hints.map(|bytes| Hint { transport: Address::CONTEXT_HINT, bytes }).collect()
    }

    /// Opens the directory that a peer's address names. The outer `None` says that this address names none.
    pub(crate) fn open_directory(&self, peer: &Address) -> Option<Option<Box<dyn Directory>>> {
        let (&wire_id, key) =
            peer.hints(Address::CONTEXT_HINT).nth(1)?.split_first().filter(|hint| *hint.0 != RANK_MARK)?;
        Some(self.shared_memory(wire_id).and_then(|shared| shared.open_directory(key)))
    }

    pub(crate) fn adapter_memory(&self, wire_id: u8) -> Option<&dyn AdapterMemory> {
        self.memory_domain(wire_id)?.as_adapter()
    }

    /// Says that the `len` bytes at `start` are about to be unmapped or given back to the kernel, so that no cached
    /// registration of them is used again. It neither allocates nor locks: call it from an allocator's hook, on any
    /// thread. It is needed only with `WEFTLINE_VERBS_CACHE=invalidate`; see [`Builder::allow_invalidate_cache`].
    pub fn invalidate(&self, start: *const u8, len: usize) {
        for adapter in self.memory_domains().filter_map(|(_, domain)| domain.as_adapter()) {
            adapter.invalidate(start.addr(), len);
        }
    }

    /// Every setting, with the value in force.
    pub fn settings(&self) -> &[SettingInfo] {
        &self.0.described
    }

    /// The `WEFTLINE_` variables that have no effect: those of other software, and those of a transport that is not
    /// built in.
    pub fn ignored_variables(&self) -> &[IgnoredVariable] {
        &self.0.ignored
    }

    #[doc(hidden)]
    pub fn given_settings(&self) -> &Settings {
        &self.0.given
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let usable = self.0.transports.iter().filter(|opened| opened.domain.is_ok());
        f.debug_tuple("Context").field(&usable.map(|opened| opened.name).collect::<Vec<_>>()).finish()
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
