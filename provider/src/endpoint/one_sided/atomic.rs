//! The calls of `fi_atomic`: one integer of 32 or 64 bits at a time.

use std::ffi::c_int;

use weftline::{Atomic, EndpointState, RemoteKey, Word};

use super::RmaRequest;
use crate::abi::{self, AtomicAttr, Cookie, Fid, MsgAtomic, Piece, Table, table};
use crate::domain::Bound;
use crate::endpoint::messages::{Scope, calls};
use crate::endpoint::ops::{Extra, Note};
use crate::endpoint::{Endpoint, Kind};
use crate::fault::{Fault, Result, check_flags, refuse, status};

table!(pub static CALLS: Table<13> = "fi_ops_atomic" [
    write, writev, writemsg, inject, readwrite = fetch, readwritev = fetchv, readwritemsg = fetchmsg,
    compwrite = compare, compwritev = comparev, compwritemsg = comparemsg, writevalid, readwritevalid = fetchvalid,
    compwritevalid = comparevalid,
]);

/// A list of pieces whose lengths count elements.
type List = (*const Piece, usize);

/// The three families of calls, with their results and their values to compare.
#[derive(Clone, Copy)]
enum Family<T> {
    Write,
    Fetch(T),
    Compare(T, T),
}

/// The width of the operation's word, if it is offered.
fn width<T>(family: &Family<T>, datatype: c_int, op: c_int) -> Result<usize> {
    let offered = match (family, op) {
        (Family::Compare(..), op) => op == abi::CSWAP,
        (Family::Fetch(_), abi::ATOMIC_READ) => true,
        (_, op) => matches!(op, abi::MIN..=abi::SUM | abi::LOR..=abi::BXOR | abi::ATOMIC_WRITE),
    };
    match datatype {
        abi::INT32 | abi::UINT32 if offered => Ok(4),
        abi::INT64 | abi::UINT64 if offered => Ok(8),
        _ => Err(Fault(libc::EOPNOTSUPP)),
    }
}

/// # Safety
/// There are `count` pieces.
unsafe fn element((list, count): List) -> Result<*mut u8> {
    // SAFETY: the caller's promise.
    let only = (count == 1).then(|| unsafe { list.read() }).filter(|only| only.len == 1);
    only.map(|only| only.start).ok_or_else(|| refuse(libc::EMSGSIZE, "an atomic operation takes one element"))
}

/// # Safety
/// The lists that the operation uses hold words of this type.
unsafe fn operation<W: Word + Default>(
    (datatype, op): (c_int, c_int),
    operand: List,
    family: Family<List>,
) -> Result<Atomic<W>> {
    // SAFETY: the caller's promise.
    let value = |list| unsafe { element(list).map(|word| word.cast::<W>().read_unaligned()) };
    let signed = [abi::INT32, abi::INT64].contains(&datatype);
    Ok(match (family, op) {
        (Family::Compare(_, expected), _) => Atomic::compare_swap(value(expected)?, value(operand)?),
        (_, abi::ATOMIC_READ) => Atomic::or(W::default()),
        (_, abi::SUM) => Atomic::add(value(operand)?),
        (_, abi::MIN) if signed => Atomic::signed_min(value(operand)?),
        (_, abi::MAX) if signed => Atomic::signed_max(value(operand)?),
        (_, abi::MIN) => Atomic::min(value(operand)?),
        (_, abi::MAX) => Atomic::max(value(operand)?),
        (_, abi::LOR) => Atomic::logical_or(value(operand)?),
        (_, abi::LAND) => Atomic::logical_and(value(operand)?),
        (_, abi::LXOR) => Atomic::logical_xor(value(operand)?),
        (_, abi::BOR) => Atomic::or(value(operand)?),
        (_, abi::BAND) => Atomic::and(value(operand)?),
        (_, abi::BXOR) => Atomic::xor(value(operand)?),
        _ => Atomic::swap(value(operand)?),
    })
}

impl Endpoint {
    /// # Safety
    /// As for the call of `family`.
    unsafe fn atomic(
        &mut self,
        bound: &mut Bound,
        family: Family<List>,
        operand: List,
        (datatype, op): (c_int, c_int),
        rma: RmaRequest,
    ) -> Result {
        let unknown =
            |fault: Fault| refuse(fault.0, format_args!("the atomic operation {op} on type {datatype} is not offered"));
        let len = width(&family, datatype, op).map_err(unknown)?;
        let peer = self.target(rma.addr, bound)?;
        // The worker takes any atomic, and would fail this one without a new attempt to connect.
        if let EndpointState::Ended(error) = self.worker.endpoint(peer)?.state() {
            return Err(self.peers.refusal(rma.addr, error, &mut self.worker, bound));
        }
        let (kind, flags, extra) = match family {
            Family::Write => (Kind::Write, abi::WRITE, Extra::None),
            Family::Fetch(result) | Family::Compare(result, _) => {
                // SAFETY: the caller's promise.
                (Kind::Read, abi::READ, Extra::Fetch(unsafe { element(result) }?.expose_provenance()))
            }
        };
        let (key, next) = (RemoteKey::numbered(rma.key), self.ops.next());
        let word = key.at(rma.offset as usize);
        // SAFETY: the caller's promise, and the type has that width.
        let request = unsafe {
            match len {
                4 => self.worker.post_atomic(peer, word, operation::<u32>((datatype, op), operand, family)?, next),
                _ => self.worker.post_atomic(peer, word, operation::<u64>((datatype, op), operand, family)?, next),
            }
        };
        let (injects, reports) = rma.injects_and_reports(&self.tx);
        let extra = if injects && kind == Kind::Write { Extra::Copy(Vec::new()) } else { extra };
        let note = Note { context: rma.context, flags: abi::ATOMIC | flags, buf: 0, len, kind, reports };
        self.await_end(rma.addr, note, extra, request);
        Ok(())
    }
}

/// # Safety
/// As for the call of `family`.
unsafe fn post(
    (endpoint, bound): Scope<'_>,
    family: Family<List>,
    operand: List,
    what: (c_int, c_int),
    rma: RmaRequest,
) -> Result {
    // SAFETY: the caller's promise.
    unsafe { endpoint.atomic(bound, family, operand, what, rma) }
}

/// # Safety
/// As for the call of `family`.
unsafe fn post_message(scope: Scope<'_>, family: Family<List>, msg: &MsgAtomic, flags: u64) -> Result {
    check_flags("an atomic operation", flags, !abi::REMOTE_CQ_DATA)?;
    // SAFETY: the caller's promise.
    unsafe {
        let (rma, _) = RmaRequest::of_message(msg.addr, (msg.remote, msg.remote_count), msg.context, flags)?;
        post(scope, family, (msg.iov, msg.iov_count), (msg.datatype, msg.op), rma)
    }
}

calls! {
    write(ep, start: *mut u8, len: usize, _desc: Cookie, addr: u64, at: u64, key: u64, datatype: c_int, op: c_int,
          context: Cookie)
        => post(ep, Family::Write, (&Piece { start, len }, 1), (datatype, op), RmaRequest::new(addr, at, key, context));
    writev(ep, list: *const Piece, _desc: Cookie, count: usize, addr: u64, at: u64, key: u64, datatype: c_int,
           op: c_int, context: Cookie)
        => post(ep, Family::Write, (list, count), (datatype, op), RmaRequest::new(addr, at, key, context));
    writemsg(ep, msg: &MsgAtomic, flags: u64) => post_message(ep, Family::Write, msg, flags);
    inject(ep, start: *mut u8, len: usize, addr: u64, at: u64, key: u64, datatype: c_int, op: c_int)
        => post(ep, Family::Write, (&Piece { start, len }, 1), (datatype, op), RmaRequest::inject(addr, at, key));
    fetch(ep, start: *mut u8, len: usize, _desc: Cookie, result: *mut u8, _result_desc: Cookie, addr: u64, at: u64,
          key: u64, datatype: c_int, op: c_int, context: Cookie) => {
        let [operand, result] = [start, result].map(|start| Piece { start, len });
        post(ep, Family::Fetch((&result, 1)), (&operand, 1), (datatype, op), RmaRequest::new(addr, at, key, context))
    };
    fetchv(ep, list: *const Piece, _desc: Cookie, count: usize, results: *const Piece, _result_desc: Cookie,
           result_count: usize, addr: u64, at: u64, key: u64, datatype: c_int, op: c_int, context: Cookie) => {
        let family = Family::Fetch((results, result_count));
        post(ep, family, (list, count), (datatype, op), RmaRequest::new(addr, at, key, context))
    };
    fetchmsg(ep, msg: &MsgAtomic, results: *const Piece, _result_desc: Cookie, result_count: usize, flags: u64)
        => post_message(ep, Family::Fetch((results, result_count)), msg, flags);
    compare(ep, start: *mut u8, len: usize, _desc: Cookie, expected: *mut u8, _expected_desc: Cookie,
            result: *mut u8, _result_desc: Cookie, addr: u64, at: u64, key: u64, datatype: c_int, op: c_int,
            context: Cookie) => {
        let [operand, expected, result] = [start, expected, result].map(|start| Piece { start, len });
        let family: Family<List> = Family::Compare((&result, 1), (&expected, 1));
        post(ep, family, (&operand, 1), (datatype, op), RmaRequest::new(addr, at, key, context))
    };
    comparev(ep, list: *const Piece, _desc: Cookie, count: usize, expected: *const Piece, _expected_desc: Cookie,
             expected_count: usize, results: *const Piece, _result_desc: Cookie, result_count: usize, addr: u64, at: u64,
             key: u64, datatype: c_int, op: c_int, context: Cookie) => {
        let family = Family::Compare((results, result_count), (expected, expected_count));
        post(ep, family, (list, count), (datatype, op), RmaRequest::new(addr, at, key, context))
    };
    comparemsg(ep, msg: &MsgAtomic, expected: *const Piece, _expected_desc: Cookie, expected_count: usize,
               results: *const Piece, _result_desc: Cookie, result_count: usize, flags: u64)
        => post_message(ep, Family::Compare((results, result_count), (expected, expected_count)), msg, flags);
}

/// # Safety
/// `count` is valid for a write.
unsafe fn valid(family: Family<()>, datatype: c_int, op: c_int, count: *mut usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| width(&family, datatype, op).map(|_| unsafe { count.write(1) }))
}

unsafe extern "C" fn writevalid(_: *mut Fid, datatype: c_int, op: c_int, count: *mut usize) -> c_int {
    // SAFETY: the caller has room for the count.
    unsafe { valid(Family::Write, datatype, op, count) }
}

unsafe extern "C" fn fetchvalid(_: *mut Fid, datatype: c_int, op: c_int, count: *mut usize) -> c_int {
    // SAFETY: the caller has room for the count.
    unsafe { valid(Family::Fetch(()), datatype, op, count) }
}

unsafe extern "C" fn comparevalid(_: *mut Fid, datatype: c_int, op: c_int, count: *mut usize) -> c_int {
    // SAFETY: the caller has room for the count.
    unsafe { valid(Family::Compare((), ()), datatype, op, count) }
}

pub unsafe extern "C" fn query_atomic(
    _: *mut Fid,
    datatype: c_int,
    op: c_int,
    out: *mut AtomicAttr,
    flags: u64,
) -> c_int {
    status(|| {
        let family = match flags {
            0 => Family::Write,
            abi::FETCH_ATOMIC => Family::Fetch(()),
            abi::COMPARE_ATOMIC => Family::Compare((), ()),
            _ => return Err(Fault(abi::EBADFLAGS)),
        };
        // SAFETY: the caller has room for the attributes.
        width(&family, datatype, op).map(|size| unsafe { out.write(AtomicAttr { count: 1, size }) })
    })
}
