//! Puts, gets and atomics, and their flushes and fences.
//!
//! A UCP put completes when its buffer is free, and weftline's when it has taken effect. Callers count on the first, so
//! a short one is injected, and the next flush reports its failure.

use std::ffi::c_uint;
use std::time::Duration;

use weftline::{Atomic, Posted, Remote, Word};

use crate::abi::*;
use crate::datatype::{Data, Direction};
use crate::endpoint::{Endpoint, Lent, Route, Started};
use crate::memory::Key;
use crate::request::{Kind, Request};
use crate::status::{Result, Status, null_argument, pointer, status};
use crate::worker::{Locked, State, Worker};

/// The longest put that is copied if it cannot finish at once.
const MAX_INJECT: usize = 8192;
/// While this many operations on a peer are unfinished, a put is not copied.
const MAX_UNFINISHED: u64 = 4096;

/// A place in a peer's memory that has been checked. The caller keeps its key until the next flush.
#[derive(Clone, Copy)]
struct Place {
    key: *const Key,
    address: u64,
}

impl Place {
    fn new(key: Option<&Key>, address: u64, len: usize) -> Result<Self> {
        let key = key.require("key")?;
        key.at(address, len).map(|_| Self { key, address })
    }

    #[inline(always)]
    fn key(&self) -> &Key {
        // SAFETY: see the type.
        unsafe { &*self.key }
    }

    #[inline(always)]
    fn remote(&self) -> Remote<'_> {
        self.key().at(self.address, 0).expect("the place was checked")
    }

    /// Sends off an operation that has no request, unless it was loads and stores.
    #[inline(always)]
    fn push(&self, worker: &mut weftline::Worker) {
        if !self.key().is_mapped() {
            worker.progress();
        }
    }
}

/// What a put and a get have in common, after the checks.
struct Transfer<'a> {
    worker: Locked<'a>,
    endpoint: &'a Endpoint,
    param: Param,
    data: Data,
}

impl<'a> Transfer<'a> {
    /// # Safety
    /// The arguments are those of a put or a get from C.
    #[inline(always)]
    unsafe fn new(
        endpoint: Option<&'a Endpoint>,
        (buffer, count): (*mut u8, usize),
        param: Option<Param>,
        direction: Direction,
    ) -> Result<Self> {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        endpoint.worker().context.check_feature(UCP_FEATURE_RMA)?;
        // SAFETY: the caller's promise.
        let data = unsafe { Data::new(param, buffer, count, direction) }?;
        Ok(Self { worker: endpoint.worker().lock(), endpoint, param, data })
    }

    /// Answers for an operation that needs no request.
    fn at_once(&self) -> Result<StatusPointer> {
        let request = self.worker.requests().begin(self.worker.worker, self.param, Kind::Send)?;
        Ok(self.worker.answer(request, self.param, Some(Status::OK)))
    }

    #[inline(always)]
    fn submit(
        self,
        is_mapped: bool,
        start: impl FnOnce(&mut State, Route, &mut Data, u64) -> Started + 'static,
    ) -> Result<StatusPointer> {
        let Self { worker, endpoint, param, data } = self;
        let request = if is_mapped {
            worker.requests().begin(worker.worker, param, Kind::Send)
        } else {
            worker.begin_send(param, Kind::Send)
        }?;
        let mut data = Lent::new(request, data);
        Ok(worker
            .submit(endpoint, (request, param), move |state, route, context| start(state, route, data.get(), context)))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_put_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        // SAFETY: the caller's promise.
        let mut put = unsafe { Transfer::new(endpoint, (buffer, count), param, Direction::Out) }?;
        let len = put.data.len();
        if len == 0 {
            return put.at_once();
        }
        let place = Place::new(key, address, len)?;
        let is_mapped = place.key().is_mapped();
        let inject = |inner: &mut weftline::Worker, route: Route| {
            if !is_mapped && inner.endpoint(route.peer)?.counters().unfinished >= MAX_UNFINISHED {
                return Ok(false);
            }
            inner.inject_put(route.peer, place.remote(), put.data.source())?;
            place.push(inner);
            Ok(true)
        };
        if len <= MAX_INJECT && put.worker.try_at_once(put.endpoint, put.param, inject)? {
            return Ok(Status::OK.as_pointer());
        }
        // SAFETY: the caller lends the buffer until the request has completed.
        put.submit(is_mapped, move |state, route, data, context| unsafe {
            state.inner.post_put(route.peer, place.remote(), data.source(), context)
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_get_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        // SAFETY: the caller's promise.
        let get = unsafe { Transfer::new(endpoint, (buffer, count), param, Direction::In) }?;
        if get.data.len() == 0 {
            return get.at_once();
        }
        let place = Place::new(key, address, get.data.len())?;
        get.submit(place.key().is_mapped(), move |state, route, data, context| {
            // SAFETY: the caller lends the buffer until the request has completed.
            data.with_target(|room| unsafe { state.inner.post_get(route.peer, place.remote(), room, context) })
        })
    })
}

/// Stores the word that a finished atomic operation has fetched.
pub fn store_old_value(request: Request, status: weftline::Status) {
    let (TagInfo { sender_tag: address, length }, old) = (request.info.get(), status.user_data.unwrap_or_default());
    let room = std::ptr::with_exposed_provenance_mut::<u64>(address as usize);
    // SAFETY: the caller lends a word of that width until the request has completed.
    unsafe { if length == 8 { room.write_unaligned(old) } else { room.cast::<u32>().write_unaligned(old as u32) } };
}

/// # Safety
/// `operand` is a word, and `reply` is null or is a word that is lent until the request has completed.
unsafe fn atomic<W: Word + 'static>(
    endpoint: &Endpoint,
    (operation, operand, reply): (c_uint, *const W, *mut W),
    place: Place,
    param: Param,
) -> Result<StatusPointer> {
    let refuse = |why: &str| Err(Status::INVALID_PARAM.because(format_args!("cannot apply an atomic: {why}")));
    if !place.address.is_multiple_of(size_of::<W>() as u64) {
        return refuse("the address is not a multiple of the word's size");
    }
    // SAFETY: the caller's promise.
    let operand = unsafe { operand.read_unaligned() };
    let atomic = match operation {
        UCP_ATOMIC_OP_ADD => Atomic::add(operand),
        UCP_ATOMIC_OP_AND => Atomic::and(operand),
        UCP_ATOMIC_OP_OR => Atomic::or(operand),
        UCP_ATOMIC_OP_XOR => Atomic::xor(operand),
        UCP_ATOMIC_OP_SWAP | UCP_ATOMIC_OP_CSWAP if reply.is_null() => return refuse("a swap needs a reply buffer"),
        UCP_ATOMIC_OP_SWAP => Atomic::swap(operand),
        // SAFETY: the caller's promise. The reply buffer holds the new value.
        UCP_ATOMIC_OP_CSWAP => Atomic::compare_swap(operand, unsafe { reply.read_unaligned() }),
        _ => return refuse("there is no such operation"),
    };
    let worker = endpoint.worker().lock();
    if reply.is_null() {
        // OpenSHMEM neither waits for nor frees such a request, so there is none.
        let inject = move |inner: &mut weftline::Worker, route: Route| {
            inner.atomic(route.peer, place.remote(), atomic).map(|()| place.push(inner))
        };
        if worker.try_at_once(endpoint, param, |inner, route| inject(inner, route).map(|()| true))? {
            return Ok(Status::OK.as_pointer());
        }
        let request = worker.begin_send(param, Kind::Send)?;
        return Ok(worker.submit(endpoint, (request, param), move |state, route, _| {
            inject(&mut state.inner, route).map(Posted::Done)
        }));
    }
    let request = worker.begin_send(param, Kind::Fetch)?;
    request.info.set(TagInfo { sender_tag: reply.expose_provenance() as u64, length: size_of::<W>() });
    Ok(worker.submit(endpoint, (request, param), move |state, route, context| {
        let handle = state.inner.post_atomic(route.peer, place.remote(), atomic, context);
        let done = if place.key().is_mapped() { state.inner.wait_timeout(handle, Duration::ZERO)? } else { None };
        let Some(done) = done else { return Ok(Posted::Pending(handle)) };
        store_old_value(request, done.result()?);
        Ok(Posted::Done(()))
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: Option<&Endpoint>,
    operation: c_uint,
    operand: *const u8,
    count: usize,
    address: u64,
    key: Option<&Key>,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        let (datatype, reply) = (param.datatype().require("UCP_OP_ATTR_FIELD_DATATYPE")?, param.reply_buffer().get());
        if operand.is_null() || reply.is_some_and(<*mut u8>::is_null) {
            return Err(null_argument("operand or the reply buffer"));
        }
        let (context, reply) = (&endpoint.worker().context, reply.unwrap_or_default());
        // SAFETY: the caller's operand and reply buffer are words of the datatype.
        unsafe {
            if (datatype, count) == (crate::datatype::contiguous(4), 1) {
                context.check_feature(UCP_FEATURE_AMO32)?;
                atomic::<u32>(endpoint, (operation, operand.cast(), reply.cast()), Place::new(key, address, 4)?, param)
            } else if (datatype, count) == (crate::datatype::contiguous(8), 1) {
                context.check_feature(UCP_FEATURE_AMO64)?;
                atomic::<u64>(endpoint, (operation, operand.cast(), reply.cast()), Place::new(key, address, 8)?, param)
            } else {
                Err(Status::INVALID_PARAM.because("an atomic operation takes one contiguous word of 4 or 8 bytes"))
            }
        }
    })
}

pub fn start_flush(state: &mut State, route: Route, context: u64) -> Started {
    state.inner.endpoint(route.peer)?.post_flush(context)
}

/// What the call for a flush returns.
///
/// An operation may have finished in weftline within another call, and its old value is stored only when its completion
/// is taken. So a flush that is over takes those first, and completes behind them.
pub fn answer_flush(worker: &Locked<'_>, request: Request, param: Param, outcome: Option<Status>) -> StatusPointer {
    let must_wait = |state: &mut State| {
        state.take_completions(worker.requests());
        state.pace.delays_flush() || worker.requests().finished().first().is_some()
    };
    if outcome.is_some()
        && worker.try_with(must_wait) == Some(true)
        && outcome == Some(Status::OK)
        && param.mask() & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL == 0
    {
        worker.requests().finish(request, Status::OK);
        return request.as_pointer();
    }
    worker.answer(request, param, outcome)
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_flush_nbx(endpoint: Option<&Endpoint>, param: Option<Param>) -> StatusPointer {
    pointer(|| {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        let worker = endpoint.worker().lock();
        let request = worker.requests().begin(worker.worker, param, Kind::Send)?;
        Ok(answer_flush(&worker, request, param, worker.start_on(endpoint, request, start_flush)))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ucp_worker_flush_nbx(worker: Option<&Worker>, param: Option<Param>) -> StatusPointer {
    pointer(|| {
        let (worker, param) = (worker.require("worker")?.lock(), param.require("structure of parameters")?);
        let request = worker.requests().begin(worker.worker, param, Kind::Send)?;
        let outcome = worker.with(|state| Ok(state.flush_all(request)));
        Ok(answer_flush(&worker, request, param, outcome.unwrap_or_else(Some)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: Option<&Worker>) -> Status {
    status(|| {
        worker.require("worker")?.lock().with(|state| {
            state.fence();
            Ok(())
        })
    })
}
