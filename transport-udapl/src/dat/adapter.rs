//! An open interface adapter, and the one place that looks at the provider's copy of its address.

use std::net::Ipv4Addr;

use parking_lot::Mutex;
use weftline_core::Result;

use super::abi::{self, AdapterAttributes, Handle, ProviderAttributes};
use super::library::{text, unavailable};
use super::module::Module;
use super::{Entry, Library, PRIVATE_DATA, quarantine};

/// Adapters stay open for all later contexts: closing the last one unloads a provider whose threads may still run.
static OPEN: Mutex<Vec<&'static Adapter>> = Mutex::new(Vec::new());

/// Nothing reads the asynchronous errors, since each also fails a transfer or ends a connection.
const ASYNCHRONOUS_ERRORS: i32 = 64;

pub struct Adapter {
    pub(super) library: &'static Library,
    pub(super) handle: Handle,
    /// Its name in the registry.
    pub name: String,
    /// The device that it stands for.
    pub device: String,
    /// A copy. A service port never goes into it, and travels beside it.
    pub address: Ipv4Addr,
    /// The most entries of a dispatcher.
    pub max_events: usize,
    /// The most bytes of one read or write.
    pub max_transfer: usize,
    /// The most reads that an endpoint may have under way, in either direction.
    pub(super) max_reads: i32,
    /// Whether its provider is one of libdapl's, and so is under quarantine.
    pub(super) is_libdapl: bool,
}

fn check_free(device: &str, is_free: &dyn Fn(&str) -> bool) -> Result<()> {
    if is_free(device) {
        Ok(())
    } else {
        Err(unavailable(format!("{device} has no active port that a better transport leaves free")))
    }
}

impl Adapter {
    /// Fails, and patches nothing, unless the entry stands for a device that `is_free`.
    pub fn open(library: &'static Library, entry: &Entry, is_free: &dyn Fn(&str) -> bool) -> Result<&'static Self> {
        let mut open = OPEN.lock();
        if let Some(adapter) = open.iter().find(|open| std::ptr::eq(open.library, library) && open.name == entry.name) {
            return check_free(&adapter.device, is_free).map(|()| *adapter);
        }
        let mut info = entry.info;
        let (major, minor) = (info.dapl_version_major, info.dapl_version_minor);
        if (major, minor) != (abi::VERSION_MAJOR, abi::VERSION_MINOR) {
            return Err(unavailable(format!("it is an adapter of DAT {major}.{minor}, and not of 2.0")));
        }
        let (dat, _lock) = library.exclusive();
        let (name, mut errors, mut handle) = (info.ia_name.as_mut_ptr().cast(), Handle::NULL, Handle::NULL);
        // SAFETY: the registry gave the name with its terminator, and the rest are places for the results.
        let code = unsafe {
            (dat.ia_openv)(name, ASYNCHRONOUS_ERRORS, &mut errors, &mut handle, major, minor, info.is_thread_safe)
        };
        if code != abi::SUCCESS {
            let unloadable = code & abi::TYPE_MASK == abi::PROVIDER_NOT_FOUND && code & abi::SUBTYPE_MASK != 0;
            let advice = if unloadable { " (its provider does not load, or refuses its parameters)" } else { "" };
            return Err(unavailable(format!("it does not open: {}{advice}", library.words(code))));
        }
        // SAFETY: the adapter has just been opened, and nothing has been made on it.
        let close = |_: &_| _ = unsafe { (dat.ia_close)(handle, abi::CLOSE_GRACEFUL_FLAG) };
        let adapter = Box::leak(Box::new(Self::describe(library, handle, entry, is_free).inspect_err(close)?));
        open.push(adapter);
        Ok(adapter)
    }

    fn describe(
        library: &'static Library,
        handle: Handle,
        entry: &Entry,
        is_free: &dyn Fn(&str) -> bool,
    ) -> Result<Self> {
        let (mut adapter, mut provider) = (AdapterAttributes::default(), ProviderAttributes::default());
        let (query, mut errors) = (library.functions.ia_query, Handle::NULL);
        // SAFETY: the adapter is open, and the rest are places for the results.
        let code = unsafe {
            query(handle, &mut errors, abi::IA_FIELD_ALL, &mut adapter, abi::PROVIDER_FIELD_ALL, &mut provider)
        };
        library.check(code, "query it")?;
        let device = text(&adapter.adapter_name);
        check_free(&device, is_free)?;
        let theirs = adapter.ia_address_ptr.cast::<libc::sockaddr_in>();
        // SAFETY: the provider keeps a socket address there while the adapter is open, and none is shorter than this.
        let copy = (!theirs.is_null()).then(|| unsafe { theirs.read_unaligned() });
        let Some(copy) = copy.filter(|copy| i32::from(copy.sin_family) == libc::AF_INET) else {
            return Err(unavailable("its address is not an IPv4 one; the cma and scm providers have those"));
        };
        let max_reads = adapter.max_rdma_read_per_ep_in.min(adapter.max_rdma_read_per_ep_out);
        if provider.max_private_data_size < PRIVATE_DATA as i32 || max_reads < 1 || provider.lmr_sync_req != 0 {
            let needs = format!("{PRIVATE_DATA} bytes of private data, RDMA reads, or coherent memory");
            return Err(unavailable(format!("it lacks {needs}")));
        }
        // DAT does not name an adapter's provider, but that provider's list of attributes lies in its library.
        let libdapl =
            Module::holding(provider.provider_specific_attr).filter(|module| module.name_starts_with("libdaplo"));
        libdapl.iter().try_for_each(quarantine::impose)?;
        Ok(Self {
            library,
            handle,
            name: entry.name.clone(),
            device,
            address: copy.sin_addr.s_addr.to_ne_bytes().into(),
            max_events: adapter.max_evd_qlen.max(1) as usize,
            max_transfer: adapter.max_rdma_size.min(adapter.max_message_size) as usize,
            max_reads,
            is_libdapl: libdapl.is_some(),
        })
    }
}
