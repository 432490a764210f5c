//! `ucp_worker_t`: its state, the lock round it, and its making and end.

mod failure;
mod held;
mod progress;
mod wakeup;

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_uint;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
pub use progress::ucp_worker_progress;
use slab::Slab;
use weftline::{Address, Waker};

use self::failure::Failures;
pub use self::held::Held;
use self::progress::Pace;
use self::wakeup::Wakeup;
use crate::abi::*;
use crate::am::{self, Inbox};
use crate::context::Context;
use crate::endpoint::Endpoints;
use crate::request::Requests;
use crate::status::{Result, Status, status, void};
use crate::{framing, listener};

/// All of a worker that a callback of the caller's must never find half changed.
pub struct State {
    pub inner: weftline::Worker,
    pub pace: Pace,
    pub endpoints: Endpoints,
    pub inbox: Inbox,
    pub listeners: Slab<listener::Record>,
    pub failures: Failures,
    pub wakeup: Option<Wakeup>,
}

pub struct Worker {
    /// Dropped before the requests, whose buffers it may have been lent.
    state: UnsafeCell<State>,
    /// Set while the state is in use, so it stays set after a panic, which may have left anything half done.
    is_entered: Cell<bool>,
    requests: Requests,
    held: Held,
    /// Present under `UCS_THREAD_MODE_MULTI`. In the other modes the caller keeps its threads apart.
    lock: Option<ReentrantMutex<()>>,
    pub context: Arc<Context>,
    /// What this worker tells the servers that it calls.
    pub client_id: u64,
    address: Address,
    waker: Waker,
    thread_mode: c_uint,
    name: String,
}

/// The right to use a worker. Callbacks run while it is held, but outside [`with`](Self::with), so that they can call
/// the worker again.
pub struct Locked<'a> {
    pub worker: &'a Worker,
    _guard: Option<ReentrantMutexGuard<'a, ()>>,
}

impl Worker {
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        Locked { worker: self, _guard: self.lock.as_ref().map(Self::wait_for_lock) }
    }

    /// As `lock`, where there is no lock to take.
    #[inline(always)]
    pub fn unshared(&self) -> Option<ManuallyDrop<Locked<'_>>> {
        self.lock.is_none().then(|| ManuallyDrop::new(Locked { worker: self, _guard: None }))
    }

    #[inline(never)]
    fn wait_for_lock(lock: &ReentrantMutex<()>) -> ReentrantMutexGuard<'_, ()> {
        lock.lock()
    }
}

impl Locked<'_> {
    #[inline(always)]
    pub fn requests(&self) -> &Requests {
        &self.worker.requests
    }

    #[inline(always)]
    pub fn held(&self) -> &Held {
        &self.worker.held
    }

    #[inline(always)]
    pub fn with<T>(&self, body: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.try_with(body).unwrap_or_else(|| Err(entered_twice()))
    }

    /// As `with`, but gives `None` if the state is in use.
    #[inline(always)]
    pub fn try_with<T>(&self, body: impl FnOnce(&mut State) -> T) -> Option<T> {
        if self.worker.is_entered.replace(true) {
            return None;
        }
        // SAFETY: the lock or the caller keeps other threads out, and the flag keeps this one from entering again.
        let result = body(unsafe { &mut *self.worker.state.get() });
        self.worker.is_entered.set(false);
        Some(result)
    }
}

#[cold]
#[inline(never)]
fn entered_twice() -> Status {
    let causes =
        "two threads share it without UCS_THREAD_MODE_MULTI, a datatype's callback calls it, or it has panicked";
    Status::IO_ERROR.because(format_args!("the worker is in use: {causes}"))
}

/// # Safety
/// As for `framing::read`.
pub unsafe fn read_address(framed: *const u8) -> Result<Address> {
    // SAFETY: the caller's promise.
    Ok(Address::from_bytes(unsafe { framing::read(framing::Kind::Address, framed) }?)?)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: Option<&Context>,
    params: Option<Masked<WorkerParams>>,
    out: Out<*mut Worker>,
) -> Status {
    status(|| {
        let (context, params) = (context.require("context")?, params.require("structure of parameters")?);
        let out = out.require("room for the worker")?;
        let thread_mode = params.thread_mode().get().unwrap_or(UCS_THREAD_MODE_SINGLE);
        let alignment = params.am_alignment().get().unwrap_or(1);
        if thread_mode > UCS_THREAD_MODE_MULTI {
            return Err(Status::INVALID_PARAM.because(format_args!("there is no thread mode {thread_mode}")));
        }
        if !alignment.is_power_of_two() {
            return Err(Status::INVALID_PARAM.because(format_args!("the alignment {alignment} is no power of two")));
        }
        let mut inner = context.inner.worker()?;
        if let Some(layout) = context.tag_layout {
            inner.set_tag_layout(layout);
        }
        let (address, waker) = (inner.address().clone(), inner.waker());
        let mut state = State {
            inbox: Inbox::listen(&mut inner, alignment),
            failures: Failures::new(&context.inner)?,
            pace: Pace::new(),
            endpoints: Endpoints::default(),
            listeners: Slab::new(),
            wakeup: None,
            inner,
        };
        if let Some(set) = params.event_fd().get() {
            let is_edge_triggered = params.events().get().unwrap_or(0) & UCP_WAKEUP_EDGE != 0;
            state.join_callers_set(set, params.user_data().get().unwrap_or_default(), is_edge_triggered)?;
        }
        let worker = Worker {
            state: UnsafeCell::new(state),
            is_entered: Cell::new(false),
            requests: Requests::new(context.request_layout),
            held: Held::default(),
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(ReentrantMutex::default),
            context: context.share(),
            client_id: params.client_id().get().unwrap_or(0),
            name: params.name().get().and_then(Text::get).unwrap_or_else(|| address.id().to_string()),
            address,
            waker,
            thread_mode,
        };
        out.write(Box::into_raw(Box::new(worker)));
        Ok(())
    })
}

/// It waits up to `WEFTLINE_LINGER` for the sends that have completed to arrive, and runs no callback of a request.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_destroy(worker: *mut Worker) {
    // SAFETY: it is from `ucp_worker_create`, and is not used again.
    void(|| (!worker.is_null()).then(|| drop(unsafe { Box::from_raw(worker) })).require("worker"));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: Option<&Worker>, attr: Option<Masked<WorkerAttr>>) -> Status {
    status(|| {
        let (worker, attr) = (worker.require("worker")?, attr.require("structure of attributes")?);
        if attr.address().is_named() {
            let (address, len) = framing::hand_out(framing::Kind::Address, worker.address.as_bytes())?;
            attr.address().set(address);
            attr.address_length().set(len);
        }
        attr.thread_mode().set(worker.thread_mode);
        attr.max_am_header().set(am::MAX_HEADER);
        attr.name().set(name(&worker.name));
        attr.max_debug_string().set(UCP_ENTITY_NAME_MAX);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(worker: Option<&Worker>, out: Out<*mut u8>, length: Out<usize>) -> Status {
    status(|| {
        let (worker, out) = (worker.require("worker")?, out.require("room for the address")?);
        let (address, len) = framing::hand_out(framing::Kind::Address, worker.address.as_bytes())?;
        out.write(address);
        length.write(len);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_release_address(_worker: Option<&Worker>, address: *mut u8) {
    // SAFETY: it is one that we have handed out.
    unsafe { framing::release(address) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_worker_address_query(address: *const u8, attr: Option<Masked<AddressAttr>>) -> Status {
    status(|| {
        // SAFETY: the caller passes a worker's address.
        let address = unsafe { read_address(address) }?;
        attr.require("structure of attributes")?.worker_uid().set(address.id().bits() as u64);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: Option<&Worker>, stream: File) {
    void(|| {
        let worker = worker.require("worker")?;
        let transports = worker.lock().with(|state| Ok(state.inner.transports()))?;
        let describe = |it: &weftline::TransportInfo| {
            format!("#     {}: {}\n", it.name, it.unavailable.as_deref().unwrap_or("usable"))
        };
        let lines: String = transports.iter().map(describe).collect();
        stream.print(&format!("#\n# UCP worker '{}' of weftline\n#\n{lines}#\n", worker.name));
        Ok(())
    });
}
