//! The older calls of `ucp_compat.h`, each of which puts its arguments into the shape of its successor's.

use std::ffi::{c_int, c_uint};

use weftline::Claim;

use crate::abi::*;
use crate::am::{self, ucp_am_send_nbx};
use crate::datatype::{BYTES, contiguous};
use crate::endpoint::{Endpoint, ucp_ep_close_nbx};
use crate::memory::Key;
use crate::request::{RequestPointer, ucp_request_check_status, ucp_request_free, ucp_tag_recv_request_test};
use crate::rma::{ucp_atomic_op_nbx, ucp_ep_flush_nbx, ucp_get_nbx, ucp_put_nbx, ucp_worker_flush_nbx};
use crate::status::{Status, status};
use crate::stream::{ucp_stream_recv_nbx, ucp_stream_send_nbx};
use crate::tag::{ucp_tag_msg_recv_nbx, ucp_tag_recv_nbx, ucp_tag_send_nbx, ucp_tag_send_sync_nbx};
use crate::worker::{Worker, ucp_worker_progress};

type Callback = Option<AnyCallback>;

fn param(datatype: u64, cb: Callback, flags: u32) -> RequestParam {
    let op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_FLAGS;
    RequestParam { op_attr_mask, datatype, cb, flags, ..RequestParam::empty() }
}

/// For an operation in a request of the caller's.
fn param_in(request: Cookie, datatype: u64) -> RequestParam {
    let op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REQUEST;
    RequestParam { op_attr_mask, datatype, request, ..RequestParam::empty() }
}

/// For a receive that always gives a request.
fn never_at_once(param: RequestParam) -> RequestParam {
    RequestParam { op_attr_mask: param.op_attr_mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ..param }
}

/// Lets an operation go on without its request.
fn forget(returned: StatusPointer) -> Status {
    if let Some(request) = RequestPointer::of(returned) {
        ucp_request_free(request);
    }
    Status::of_pointer(returned)
}

fn wait(returned: StatusPointer) -> Status {
    let Some(pointer) = RequestPointer::of(returned) else { return Status::of_pointer(returned) };
    let Ok(request) = pointer.get() else { return Status::INVALID_PARAM };
    while request.status() == Status::INPROGRESS {
        ucp_worker_progress(Some(request.worker()));
    }
    let status = request.status();
    ucp_request_free(pointer);
    status
}

/// # Safety
/// `reply` is null, or is a word of `size` bytes that is lent until the operation has completed.
unsafe fn atomic(
    (endpoint, address, key): (Option<&Endpoint>, u64, Option<&Key>),
    (operation, value, size): (c_uint, u64, usize),
    reply_buffer: Option<*mut u8>,
    cb: Callback,
) -> StatusPointer {
    let (narrow, mut param) = (value as u32, param(contiguous(size), cb, 0));
    let operand = if size == 4 { (&raw const narrow).cast() } else { (&raw const value).cast() };
    if let Some(reply_buffer) = reply_buffer {
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
        param.reply_buffer = reply_buffer;
    }
    // SAFETY: the caller's promise, and the operand is read during the call.
    Param::lend(param, |param| unsafe { ucp_atomic_op_nbx(endpoint, operation, operand, 1, address, key, param) })
}

/// Declares calls that only pass their arguments on. With `(param = ...)`, the body has those parameters as `param`.
macro_rules! calls {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $(, $param:ident = $value:expr)? => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, reason = "some successors take no buffer")]
        unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            // SAFETY: the contract of each call covers that of its successor.
            calls!(@run $($param = $value,)? unsafe { $body })
        }
    )*};
    (@run $param:ident = $value:expr, $body:expr) => { Param::lend($value, |$param| $body) };
    (@run $body:expr) => { $body };
}

type Ep<'a> = Option<&'a Endpoint>;
type Rkey<'a> = Option<&'a Key>;
type Wk<'a> = Option<&'a Worker>;

calls! {
    fn ucp_request_is_completed(request: RequestPointer) -> c_int
        => (ucp_request_check_status(request) != Status::INPROGRESS).into();
    fn ucp_request_test(request: RequestPointer, info: Out<TagInfo>) -> Status => ucp_tag_recv_request_test(request, info);

    fn ucp_ep_close_nb(ep: Ep, mode: c_uint) -> StatusPointer,
        p = param(BYTES, None, if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 })
        => ucp_ep_close_nbx(ep, p);
    fn ucp_disconnect_nb(ep: Ep) -> StatusPointer, p = RequestParam::empty() => ucp_ep_close_nbx(ep, p);
    fn ucp_ep_destroy(ep: Ep) => _ = wait(ucp_disconnect_nb(ep));
    fn ucp_ep_flush_nb(ep: Ep, flags: c_uint, cb: Callback) -> StatusPointer, p = param(BYTES, cb, flags)
        => ucp_ep_flush_nbx(ep, p);
    fn ucp_ep_flush(ep: Ep) -> Status => wait(ucp_ep_flush_nb(ep, 0, None));
    fn ucp_worker_flush_nb(worker: Wk, flags: c_uint, cb: Callback) -> StatusPointer, p = param(BYTES, cb, flags)
        => ucp_worker_flush_nbx(worker, p);
    fn ucp_worker_flush(worker: Wk) -> Status => wait(ucp_worker_flush_nb(worker, 0, None));

    fn ucp_tag_send_nb(ep: Ep, buffer: *mut u8, count: usize, datatype: u64, tag: u64, cb: Callback) -> StatusPointer,
        p = param(datatype, cb, 0) => ucp_tag_send_nbx(ep, buffer, count, tag, p);
    fn ucp_tag_send_sync_nb(ep: Ep, buffer: *mut u8, count: usize, datatype: u64, tag: u64, cb: Callback) -> StatusPointer,
        p = param(datatype, cb, 0) => ucp_tag_send_sync_nbx(ep, buffer, count, tag, p);
    fn ucp_tag_send_nbr(ep: Ep, buffer: *mut u8, count: usize, datatype: u64, tag: u64, request: Cookie) -> Status,
        p = param_in(request, datatype) => Status::of_pointer(ucp_tag_send_nbx(ep, buffer, count, tag, p));
    fn ucp_tag_recv_nb(worker: Wk, buffer: *mut u8, count: usize, datatype: u64, tag: u64, mask: u64, cb: Callback)
        -> StatusPointer, p = never_at_once(param(datatype, cb, 0)) => ucp_tag_recv_nbx(worker, buffer, count, tag, mask, p);
    fn ucp_tag_recv_nbr(worker: Wk, buffer: *mut u8, count: usize, datatype: u64, tag: u64, mask: u64, request: Cookie)
        -> Status, p = never_at_once(param_in(request, datatype))
        => Status(Status::of_pointer(ucp_tag_recv_nbx(worker, buffer, count, tag, mask, p)).0.min(Status::OK.0));
    fn ucp_tag_msg_recv_nb(worker: Wk, buffer: *mut u8, count: usize, datatype: u64, message: *mut Claim, cb: Callback)
        -> StatusPointer, p = never_at_once(param(datatype, cb, 0)) => ucp_tag_msg_recv_nbx(worker, buffer, count, message, p);

    fn ucp_worker_set_am_handler(worker: Wk, id: u16, cb: Callback, argument: Cookie, _flags: u32) -> Status
        => status(|| am::set_handler(worker, id.into(), cb, argument, true));
    fn ucp_am_send_nb(ep: Ep, id: u16, buffer: *mut u8, count: usize, datatype: u64, cb: Callback, flags: c_uint)
        -> StatusPointer, p = param(datatype, cb, flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER)
        => ucp_am_send_nbx(ep, id.into(), std::ptr::null(), 0, buffer, count, p);

    fn ucp_stream_send_nb(ep: Ep, buffer: *mut u8, count: usize, datatype: u64, cb: Callback, flags: c_uint) -> StatusPointer,
        p = param(datatype, cb, flags) => ucp_stream_send_nbx(ep, buffer, count, p);
    fn ucp_stream_recv_nb(ep: Ep, buffer: *mut u8, count: usize, datatype: u64, cb: Callback, length: Out<usize>, flags: c_uint)
        -> StatusPointer, p = param(datatype, cb, flags) => ucp_stream_recv_nbx(ep, buffer, count, length, p);

    fn ucp_put_nb(ep: Ep, buffer: *mut u8, len: usize, address: u64, key: Rkey, cb: Callback) -> StatusPointer,
        p = param(BYTES, cb, 0) => ucp_put_nbx(ep, buffer, len, address, key, p);
    fn ucp_get_nb(ep: Ep, buffer: *mut u8, len: usize, address: u64, key: Rkey, cb: Callback) -> StatusPointer,
        p = param(BYTES, cb, 0) => ucp_get_nbx(ep, buffer, len, address, key, p);
    fn ucp_put_nbi(ep: Ep, buffer: *mut u8, len: usize, address: u64, key: Rkey) -> Status
        => forget(ucp_put_nb(ep, buffer, len, address, key, None));
    fn ucp_get_nbi(ep: Ep, buffer: *mut u8, len: usize, address: u64, key: Rkey) -> Status
        => forget(ucp_get_nb(ep, buffer, len, address, key, None));
    fn ucp_put(ep: Ep, buffer: *mut u8, len: usize, address: u64, key: Rkey) -> Status
        => wait(ucp_put_nb(ep, buffer, len, address, key, None));
    fn ucp_get(ep: Ep, buffer: *mut u8, len: usize, address: u64, key: Rkey) -> Status
        => wait(ucp_get_nb(ep, buffer, len, address, key, None));

    // The operations that fetch are numbered as the newer ones are.
    fn ucp_atomic_fetch_nb(ep: Ep, operation: c_uint, value: u64, result: *mut u8, size: usize, address: u64, key: Rkey, cb: Callback)
        -> StatusPointer => atomic((ep, address, key), (operation, value, size), Some(result), cb);
    fn ucp_atomic_post(ep: Ep, operation: c_uint, value: u64, size: usize, address: u64, key: Rkey) -> Status
        => Status(forget(atomic((ep, address, key), (posted(operation), value, size), None, None)).0.min(Status::OK.0));
    fn ucp_atomic_add32(ep: Ep, add: u32, address: u64, key: Rkey) -> Status
        => ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add.into(), 4, address, key);
    fn ucp_atomic_add64(ep: Ep, add: u64, address: u64, key: Rkey) -> Status
        => ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, add, 8, address, key);
    fn ucp_atomic_fadd32(ep: Ep, add: u32, address: u64, key: Rkey, result: *mut u8) -> Status
        => wait(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_OP_ADD, add.into(), result, 4, address, key, None));
    fn ucp_atomic_fadd64(ep: Ep, add: u64, address: u64, key: Rkey, result: *mut u8) -> Status
        => wait(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_OP_ADD, add, result, 8, address, key, None));
    fn ucp_atomic_swap32(ep: Ep, swap: u32, address: u64, key: Rkey, result: *mut u8) -> Status
        => wait(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_OP_SWAP, swap.into(), result, 4, address, key, None));
    fn ucp_atomic_swap64(ep: Ep, swap: u64, address: u64, key: Rkey, result: *mut u8) -> Status
        => wait(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_OP_SWAP, swap, result, 8, address, key, None));
    fn ucp_atomic_cswap32(ep: Ep, compare: u32, swap: u32, address: u64, key: Rkey, result: Out<u32>) -> Status => {
        result.write(swap);
        wait(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_OP_CSWAP, compare.into(), result.as_ptr().cast(), 4, address, key, None))
    };
    fn ucp_atomic_cswap64(ep: Ep, compare: u64, swap: u64, address: u64, key: Rkey, result: Out<u64>) -> Status => {
        result.write(swap);
        wait(ucp_atomic_fetch_nb(ep, UCP_ATOMIC_OP_CSWAP, compare, result.as_ptr().cast(), 8, address, key, None))
    };
}

/// The newer number of an operation that fetches nothing.
fn posted(operation: c_uint) -> c_uint {
    match operation {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => c_uint::MAX,
    }
}
