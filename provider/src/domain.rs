//! The domain: a context, and one state for its endpoints, queues, counters and vectors.
//!
//! Under `FI_THREAD_DOMAIN` the caller serialises its calls. In every other mode one lock does.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_int, c_void};
use std::io::ErrorKind;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use slab::Slab;
use weftline::Context;

use crate::abi::{self, Cookie, Fid, Info, Table, absent, table};
use crate::counter::{self, Tally};
use crate::endpoint::{self, Endpoint};
use crate::fabric::Fabric;
use crate::fault::{Fault, Result, check_flags, refuse, status};
use crate::name::Format;
use crate::object::{Class, Foreign, Object, cannot_bind, class};
use crate::queue::{self, Entries};
use crate::vector::{self, Names};
use crate::{events, memory};

/// How long a blocking call polls before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
/// The longest sleep, after which a blocking call sees what other threads have done.
const NAP: Duration = Duration::from_millis(1);

pub const INTERRUPTED: Fault = Fault(libc::EINTR);

/// What endpoints are bound to.
#[derive(Default)]
pub struct Bound {
    pub queues: Slab<Entries>,
    pub counters: Slab<Tally>,
    pub vectors: Slab<Names>,
}

#[derive(Default)]
pub struct State {
    pub endpoints: Slab<Endpoint>,
    pub bound: Bound,
    /// Set during a call, so it stays set after a panic, which may have left anything half done.
    entered: bool,
}

impl State {
    #[inline]
    pub fn progress(&mut self) {
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.progress(&mut self.bound));
    }

    /// Fails if an endpoint `uses` an object that is being closed.
    pub fn check_unused(&self, what: &str, uses: impl Fn(&Endpoint) -> bool) -> Result {
        match self.endpoints.iter().any(|(_, endpoint)| uses(endpoint)) {
            true => Err(refuse(libc::EBUSY, format_args!("cannot close {what} that an open endpoint is bound to"))),
            false => Ok(()),
        }
    }
}

pub struct Shared {
    lock: Option<Mutex<()>>,
    state: UnsafeCell<State>,
    pub context: Context,
    pub format: Format,
    pub api: u32,
    /// Whether the caller keeps the pages of its regions in place, so that a device may have them.
    pub pins_regions: bool,
}

// SAFETY: `enter` is the only way to the state, and one thread at a time is inside it.
unsafe impl Sync for Shared {}

impl Shared {
    #[inline(always)]
    pub fn enter<T>(&self, body: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let _held = self.lock.as_ref().map(Mutex::lock);
        // SAFETY: the lock or the caller keeps other threads out, and no body enters again.
        let state = unsafe { &mut *self.state.get() };
        if std::mem::replace(&mut state.entered, true) {
            return Err(refuse(
                abi::EOTHER,
                "the domain is out of use after a panic, or two threads share it unlocked",
            ));
        }
        let result = body(state);
        state.entered = false;
        result
    }

    /// Makes progress until `look` finds something, or gives `None` after `timeout`. Other threads get in between.
    /// A signal that interrupts its sleep ends it with [`INTERRUPTED`].
    pub fn wait<T>(
        &self,
        timeout: Option<Duration>,
        mut look: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let (start, mut set) = (Instant::now(), Vec::new());
        loop {
            let (waited, mut nap) = (start.elapsed(), Duration::ZERO);
            let found = self.enter(|state| {
                state.progress();
                let found = look(state)?;
                if found.is_none() && waited > SPIN {
                    set.clear();
                    nap =
                        state.endpoints.iter_mut().map(|(_, endpoint)| endpoint.arm(&mut set)).fold(NAP, Duration::min);
                }
                Ok(found)
            })?;
            if found.is_some() || timeout.is_some_and(|timeout| waited >= timeout) {
                return Ok(found);
            }
            if nap.is_zero() {
                std::thread::yield_now();
            } else {
                // SAFETY: the set has that many entries. One that was closed meanwhile only ends the sleep early.
                let ready =
                    unsafe { libc::poll(set.as_mut_ptr(), set.len() as libc::nfds_t, NAP.as_millis() as c_int) };
                if ready < 0 && std::io::Error::last_os_error().kind() == ErrorKind::Interrupted {
                    return Err(INTERRUPTED);
                }
            }
        }
    }
}

/// A negative number of milliseconds means no limit.
pub fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

pub fn check_wait(wait_object: c_int) -> Result {
    match wait_object {
        abi::WAIT_NONE | abi::WAIT_UNSPEC | abi::WAIT_YIELD => Ok(()),
        _ => Err(refuse(libc::ENOSYS, "the wait objects are FI_WAIT_NONE, FI_WAIT_UNSPEC and FI_WAIT_YIELD")),
    }
}

/// An object's domain, and its place in one of the domain's tables.
pub struct Place {
    pub domain: Arc<Shared>,
    pub index: usize,
}

impl Place {
    /// The index, for an object of the same domain as `other`.
    pub fn beside(&self, other: &Self) -> Result<usize> {
        match Arc::ptr_eq(&self.domain, &other.domain) {
            true => Ok(self.index),
            false => Err(refuse(abi::EDOMAIN, "the two objects belong to different domains")),
        }
    }
}

#[repr(C)]
pub struct Domain {
    calls: &'static Table<10>,
    memory_calls: &'static Table<3>,
    pub shared: Arc<Shared>,
    events: OnceLock<Arc<events::Events>>,
}

table!(static CALLS: Table<10> = "fi_ops_domain" [
    av_open = vector::open, cq_open = queue::open, endpoint = endpoint::open, scalable_ep = absent,
    cntr_open = counter::open, poll_open = absent, stx_ctx = absent, srx_ctx = absent,
    query_atomic = endpoint::query_atomic, query_collective = absent,
]);

impl Domain {
    pub fn place(&self, insert: impl FnOnce(&mut State) -> usize) -> Result<Place> {
        Ok(Place { index: self.shared.enter(|state| Ok(insert(state)))?, domain: self.shared.clone() })
    }
}

impl Class for Domain {
    class!(Domain, abi::CLASS_DOMAIN);

    fn close(&self) -> Result {
        match Arc::strong_count(&self.shared) {
            1 => Ok(()),
            _ => Err(refuse(libc::EBUSY, "cannot close a domain that has open endpoints, queues, counters or vectors")),
        }
    }

    /// Nothing of a domain's is asynchronous, so its event queue stays empty.
    fn bind(&self, other: Foreign<'_>, flags: u64) -> Result {
        check_flags("fi_domain_bind", flags, 0)?;
        let queue = other.get::<events::EventQueue>().ok_or_else(|| cannot_bind("a domain"))?;
        self.events.set(queue.events.clone()).map_err(|_| refuse(libc::EINVAL, "the domain has an event queue"))
    }

    fn extension(&self, name: &CStr) -> Option<*const c_void> {
        (name == c"weftline_domain_ops_1").then_some((&raw const memory::EXTENSION).cast())
    }
}

pub unsafe extern "C" fn open(fabric: &Object<Fabric>, info: &Info, out: *mut *mut Fid, context: Cookie) -> c_int {
    status(|| {
        let format = Format::from_abi(info.addr_format)
            .ok_or_else(|| refuse(libc::EINVAL, "the address format is not weftline's"))?;
        let serialised = info.domain.as_ref().is_some_and(|domain| domain.threading == abi::THREAD_DOMAIN);
        let shared = Arc::new(Shared {
            lock: (!serialised).then(Mutex::default),
            state: UnsafeCell::default(),
            // SAFETY: a host that chooses that cache reports unmapped memory, as fi_weftline.h requires of it.
            context: unsafe { weftline::builder().allow_invalidate_cache() }.allow_cache_thread().build()?,
            format,
            api: fabric.api,
            pins_regions: info.domain.as_ref().is_some_and(|domain| domain.mr_mode & abi::MR_ALLOCATED != 0),
        });
        let domain = Domain { calls: &CALLS, memory_calls: &memory::CALLS, shared, events: OnceLock::new() };
        // SAFETY: the caller has room for a pointer.
        unsafe { Object::publish(domain, context, out) }
    })
}
