//! Tagged sends, receives and probes.

use std::ffi::c_int;
use std::ptr::NonNull;

use weftline::{Claim, Pattern, Selector, SendOptions, Source, Tag, Target};

use crate::abi::*;
use crate::datatype::{Data, Direction, plain_len};
use crate::endpoint::{Endpoint, Lent};
use crate::request::{Kind, Request};
use crate::status::{Result, Status, guard, pointer};
use crate::worker::{Held, Locked, Worker};

/// What a probe gives for a message that it has not removed. Nothing can be done with it.
const NOT_REMOVED: *mut Claim = NonNull::dangling().as_ptr();

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    param: Option<Param>,
) -> StatusPointer {
    const RARE: u32 = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    let at_once = || {
        let (endpoint, param) = endpoint.zip(param)?;
        let peer = endpoint
            .tag_peer
            .get()
            .filter(|_| param.mask() & RARE == 0 && !buffer.is_null() && count <= weftline::Worker::TRY_SEND_LIMIT)?;
        endpoint.worker().unshared()?.try_with(|state| {
            state.pace.has_sent = true;
            // SAFETY: the caller lends the bytes during the call.
            state.inner.send_if_short(peer, Tag(tag), unsafe { std::slice::from_raw_parts(buffer, count) })
        })
    };
    if guard(|| Ok(at_once() == Some(true)), |_| false) {
        return Status::OK.as_pointer();
    }
    // SAFETY: the caller's promise.
    unsafe { lock_and_send(endpoint, buffer, count, tag, param) }
}

/// It has the arguments of `ucp_tag_send_nbx` in their registers, so that the call is a jump.
///
/// # Safety
/// The arguments are those of a send from C.
#[inline(never)]
unsafe extern "C" fn lock_and_send(
    endpoint: Option<&Endpoint>,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        let worker = endpoint.worker().lock();
        if let (Some(peer), Some(len)) = (endpoint.tag_peer.get(), plain_len(param, buffer, count))
            && len <= weftline::Worker::TRY_SEND_LIMIT
            && param.mask() & UCP_OP_ATTR_FLAG_NO_IMM_CMPL == 0
        {
            let is_sent = worker.with(|state| {
                state.pace.has_sent = true;
                // SAFETY: the caller lends the bytes during the call. The general path meets any error again.
                Ok(matches!(
                    state.inner.try_send(peer, Tag(tag), unsafe { Source::from_raw_parts(buffer, len) }),
                    Ok(true)
                ))
            });
            if is_sent? {
                return Ok(Status::OK.as_pointer());
            }
        }
        // SAFETY: the caller's promise.
        unsafe { send(&worker, endpoint, (buffer, count), (tag, false), param) }
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        // SAFETY: the caller's promise.
        unsafe { send(&endpoint.worker().lock(), endpoint, (buffer, count), (tag, true), param) }
    })
}

/// # Safety
/// The arguments are those of a send from C.
#[inline(never)]
unsafe fn send(
    worker: &Locked<'_>,
    endpoint: &Endpoint,
    (buffer, count): (*mut u8, usize),
    (tag, is_synchronous): (u64, bool),
    param: Param,
) -> Result<StatusPointer> {
    worker.worker.context.check_feature(UCP_FEATURE_TAG)?;
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(param, buffer, count, Direction::Out) }?;
    let request = worker.begin_send(param, Kind::Send)?;
    let mut data = Lent::new(request, data);
    Ok(worker.submit(endpoint, (request, param), move |state, route, context| {
        let options = SendOptions::tagged(Tag(tag));
        let options = if is_synchronous { options.synchronous() } else { options };
        // SAFETY: the caller lends the buffer until the request has completed.
        unsafe { state.inner.post_send(route.peer, options, data.get().source(), context) }
    }))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: Option<&Worker>,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Option<Param>,
) -> StatusPointer {
    // SAFETY: the caller lends the buffer until the request has completed.
    unsafe {
        if let (Some(worker), Some(param)) = (worker.and_then(Worker::unshared), param)
            && let Some(request) = hold(&worker, (buffer, count), (tag, mask), param)
        {
            return request.as_pointer();
        }
        lock_and_receive(worker, buffer, count, tag, mask, param)
    }
}

/// Makes a held receive, if receives are being held and this one can be.
///
/// # Safety
/// The arguments are those of a receive from C.
#[inline(always)]
unsafe fn hold(
    worker: &Locked<'_>,
    (buffer, count): (*mut u8, usize),
    filter: (u64, u64),
    param: Param,
) -> Option<Request> {
    let may_wait = worker.held().has_room() && param.mask() & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL == 0;
    let len = may_wait.then(|| plain_len(param, buffer, count))?.filter(|&len| len <= Held::LONGEST)?;
    let request = worker.requests().begin_quickly(param, Kind::TagReceive)?;
    // SAFETY: the caller's promise.
    unsafe { worker.held().add(request, filter, (buffer, len)) };
    Some(request)
}

/// It has the arguments of `ucp_tag_recv_nbx` in their registers, so that the call is a jump.
///
/// # Safety
/// The arguments are those of a receive from C.
#[inline(never)]
unsafe extern "C" fn lock_and_receive(
    worker: Option<&Worker>,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (worker, param) = (worker.require("worker")?.lock(), param.require("structure of parameters")?);
        worker.worker.context.check_feature(UCP_FEATURE_TAG)?;
        let len = plain_len(param, buffer, count).filter(|_| param.mask() & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL == 0);
        // SAFETY: the caller lends the buffer until the request has completed.
        unsafe {
            if let Some(request) = hold(&worker, (buffer, count), (tag, mask), param) {
                return Ok(request.as_pointer());
            }
            let Some(len) = len else { return receive_rarely(&worker, (buffer, count), (tag, mask), param) };
            let pattern = Pattern::tagged(Tag(tag)).mask(mask);
            let request = worker.requests().begin(worker.worker, param, Kind::TagReceive)?;
            // A receive in the caller's own memory and without a callback is about to be waited for.
            if param.mask() & (UCP_OP_ATTR_FIELD_REQUEST | UCP_OP_ATTR_FIELD_CALLBACK) == UCP_OP_ATTR_FIELD_REQUEST
                && receive_if_next(&worker, request, (tag, mask), (buffer, len))
            {
                return Ok(answer_at_once(&worker, request, param, Status::OK));
            }
            Ok(post(&worker, (request, param), pattern, Target::from_raw_parts(buffer, len)))
        }
    })
}

/// # Safety
/// The room is valid during the call.
#[inline(never)]
unsafe fn receive_if_next(
    worker: &Locked<'_>,
    request: Request,
    (tag, mask): (u64, u64),
    room: (*mut u8, usize),
) -> bool {
    let received = worker.with(|state| {
        let Some(linger) = state.pace.short_cut().filter(|_| worker.held().is_empty()) else { return Ok(false) };
        // SAFETY: the caller's promise.
        let room = unsafe { Target::from_raw_parts(room.0, room.1) };
        state.pace.has_sent = false;
        let Some(status) = state.inner.recv_if_next(Pattern::tagged(Tag(tag)).mask(mask), room, linger) else {
            return Ok(false);
        };
        request.info.set(TagInfo { sender_tag: status.tag.0, length: status.len });
        state.pace.posted_receives += 1;
        state.pace.note_short_cut(1);
        Ok(true)
    });
    received == Ok(true)
}

/// # Safety
/// The arguments are those of a receive from C.
#[inline(never)]
unsafe fn receive_rarely(
    worker: &Locked<'_>,
    room: (*mut u8, usize),
    (tag, mask): (u64, u64),
    param: Param,
) -> Result<StatusPointer> {
    let pattern = Pattern::tagged(Tag(tag)).mask(mask);
    if param.mask() & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL != 0 {
        worker.with(|state| {
            state.post_held(worker);
            state.inner.probe_arrived(pattern)?.ok_or(Status::NO_RESOURCE)
        })?;
    }
    // SAFETY: the caller's promise.
    unsafe { receive(worker, room, param, || pattern.into()) }
}

/// Receives into a buffer of any datatype. `select` is called only if the arguments are right.
///
/// # Safety
/// The arguments are those of a receive from C.
unsafe fn receive(
    worker: &Locked<'_>,
    (buffer, count): (*mut u8, usize),
    param: Param,
    select: impl FnOnce() -> Selector,
) -> Result<StatusPointer> {
    // SAFETY: the caller's promise.
    let data = unsafe { Data::new(param, buffer, count, Direction::In) }?;
    let request = worker.requests().begin(worker.worker, param, Kind::TagReceive)?;
    // SAFETY: as above. The request completes only when `post` no longer uses the target.
    let outcome = Lent::new(request, data).get().with_target(|room| unsafe { start(worker, request, select(), room) });
    Ok(outcome.map_or(request.as_pointer(), |outcome| answer_at_once(worker, request, param, outcome)))
}

/// # Safety
/// The room is lent until the request has completed.
#[inline(always)]
unsafe fn post(
    worker: &Locked<'_>,
    (request, param): (Request, Param),
    pattern: Pattern,
    room: Target<'_>,
) -> StatusPointer {
    // SAFETY: the caller's promise.
    match unsafe { start(worker, request, pattern, room) } {
        None => request.as_pointer(),
        Some(outcome) => answer_at_once(worker, request, param, outcome),
    }
}

/// Posts a receive, and gives its outcome if it is over already.
///
/// # Safety
/// The room is lent until the request has completed.
#[inline(always)]
unsafe fn start(
    worker: &Locked<'_>,
    request: Request,
    selector: impl Into<Selector>,
    room: Target<'_>,
) -> Option<Status> {
    let outcome = worker.with(|state| {
        state.post_held(worker);
        // SAFETY: the caller's promise.
        Ok(unsafe { state.post_receive(request, selector, room) })
    });
    outcome.unwrap_or_else(Some)
}

/// What the call returns for a receive that is over within it.
///
/// UCX would run the callback now. Here it waits for the next progress, since MPICH 5 never completes a receive from
/// any source whose callback has run within the call.
#[inline(never)]
fn answer_at_once(worker: &Locked<'_>, request: Request, param: Param, outcome: Status) -> StatusPointer {
    if param.mask() & UCP_OP_ATTR_FLAG_NO_IMM_CMPL != 0 {
        worker.requests().finish(request, outcome);
        return request.as_pointer();
    }
    if let Some(info) = param.recv_info().get().and_then(|info| NonNull::new(info.cast::<TagInfo>())) {
        // SAFETY: for a tagged receive, that is what the caller has room for.
        unsafe { info.write(request.info.get()) };
    }
    worker.requests().withdraw(request, outcome)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: Option<&Worker>,
    tag: u64,
    mask: u64,
    remove: c_int,
    info: Out<TagInfo>,
) -> *mut Claim {
    let pattern = Pattern::tagged(Tag(tag)).mask(mask);
    let probe = || {
        let worker = worker.require("worker")?.lock();
        let found = worker.with(|state| {
            state.post_held(&worker);
            Ok(if remove == 0 {
                state.inner.probe_arrived(pattern)?.map(|status| (status, NOT_REMOVED))
            } else {
                state.inner.claim_arrived(pattern)?.map(|claim| (claim.status(), Box::into_raw(Box::new(claim))))
            })
        })?;
        let Some((status, message)) = found else { return Ok(std::ptr::null_mut()) };
        info.write(TagInfo { sender_tag: status.tag.0, length: status.len });
        Ok(message)
    };
    guard(probe, |_| std::ptr::null_mut())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: Option<&Worker>,
    buffer: *mut u8,
    count: usize,
    message: *mut Claim,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (worker, param) = (worker.require("worker")?.lock(), param.require("structure of parameters")?);
        if message.is_null() || message == NOT_REMOVED {
            return Err(Status::INVALID_PARAM.because("the message is not one that a probe has removed"));
        }
        // SAFETY: the caller's promise. The message is from `ucp_tag_probe_nb`, and is not used again.
        unsafe { receive(&worker, (buffer, count), param, || (*Box::from_raw(message)).into()) }
    })
}
