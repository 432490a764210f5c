//! `fi_getinfo`: what the provider offers, cut down to what the caller asked for.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::SocketAddr;

use weftline::{MAX_UNFINISHED_SENDS, Worker};

use crate::abi::*;
use crate::fault::{Fault, Result, refuse, status};
use crate::host;
use crate::name::{self, Format, Name};

pub const MAX_PIECES: usize = 16;
pub const MAX_INJECT: usize = Worker::TRY_SEND_LIMIT;
pub const TX_FLAGS: u64 =
    COMPLETION | INJECT | INJECT_COMPLETE | TRANSMIT_COMPLETE | DELIVERY_COMPLETE | MATCH_COMPLETE;
/// The levels of completion that a receive may ask for. Each has the highest.
pub const RX_LEVELS: u64 = TRANSMIT_COMPLETE | DELIVERY_COMPLETE;
pub const RX_FLAGS: u64 = COMPLETION | MULTI_RECV | RX_LEVELS;

const MAX_MESSAGE: usize = isize::MAX as usize;
const PROTOCOL_VERSION: u32 = 1;
const MESSAGES: u64 = MSG | TAGGED;
const ONE_SIDED: u64 = RMA | ATOMIC;
const ACCESSES: u64 = READ | WRITE | REMOTE_READ | REMOTE_WRITE;
const REACH: u64 = LOCAL_COMM | REMOTE_COMM;
const TX_CAPS: u64 = MESSAGES | ONE_SIDED | SEND | READ | WRITE;
const RX_CAPS: u64 = MESSAGES | ONE_SIDED | RECV | REMOTE_READ | REMOTE_WRITE | DIRECTED_RECV | MULTI_RECV;
const CAPS: u64 = TX_CAPS | RX_CAPS | REACH | REMOTE_CQ_DATA;
const ORDER: u64 = ORDER_SAS | ORDER_ATOMIC_RAR | ORDER_ATOMIC_RAW | ORDER_ATOMIC_WAR | ORDER_ATOMIC_WAW;
/// Sixty-four fields of one bit each.
const TAG_FORMAT: u64 = 0xAAAA_AAAA_AAAA_AAAA;
/// Objects are limited by memory and descriptors alone. This is reported, unless the hints ask for more.
const MANY: usize = 1 << 16;

pub unsafe extern "C" fn getinfo(
    api: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: Option<&Info>,
    out: *mut *mut Info,
) -> c_int {
    status(|| {
        if flags & CORE_PROV_ONLY != 0 {
            return Err(Fault(libc::ENODATA));
        }
        if let Some(wish) = hints.and_then(unmet) {
            host::log(LOG_INFO, format_args!("the hints ask for {wish} that weftline does not offer"));
            return Err(Fault(libc::ENODATA));
        }
        // SAFETY: the caller passes C strings or null, and hints whose addresses have their stated lengths.
        let (format, [source, destination]) = unsafe { addresses(node, service, flags, hints) }?;
        let (inject_size, info) = (inject_size(hints)?, host::new_info().ok_or(Fault(libc::ENOMEM))?);
        info.addr_format = format.to_abi();
        (info.src_addr, info.src_addrlen) = allocated(source);
        (info.dest_addr, info.dest_addrlen) = allocated(destination);
        describe(info, hints, api, inject_size);
        // SAFETY: the caller has room for a pointer.
        unsafe { out.write(info) };
        Ok(())
    })
}

/// MPI layers inject whatever fits, and an inject cannot wait to share a packet, so by default nothing fits. But where
/// each send is to wait for the peer's acknowledgement, an inject saves that round trip.
fn inject_size(hints: Option<&Info>) -> Result<usize> {
    let Some(text) = host::parameter(host::INJECT_SIZE) else {
        let flags = hints.and_then(|hints| hints.tx.as_ref()).map_or(0, |tx| tx.op_flags);
        return Ok(if flags & send_flags()? & (TRANSMIT_COMPLETE | DELIVERY_COMPLETE) != 0 { MAX_INJECT } else { 0 });
    };
    let text = String::from_utf8_lossy(&text);
    let wrong = || refuse(libc::EINVAL, format_args!("FI_WEFTLINE_INJECT_SIZE={text:?}: expected 0 to {MAX_INJECT}"));
    text.trim().parse().ok().filter(|&size| size <= MAX_INJECT).ok_or_else(wrong)
}

/// Those of an endpoint's default flags that its sends take.
pub fn send_flags() -> Result<u64> {
    let Some(text) = host::parameter(host::DELIVERED_SENDS) else { return Ok(u64::MAX) };
    let text = String::from_utf8_lossy(&text);
    match weftline_core::settings::switch(text.trim()) {
        Ok(true) => Ok(u64::MAX),
        Ok(false) => Ok(!(TRANSMIT_COMPLETE | DELIVERY_COMPLETE)),
        Err(why) => Err(refuse(libc::EINVAL, format_args!("FI_WEFTLINE_DELIVERED_SENDS={text:?}: {why}"))),
    }
}

/// The first thing in `hints` that cannot be had.
pub fn unmet(hints: &Info) -> Option<&'static str> {
    // SAFETY: a name is null or a C string.
    let other = |name: *mut c_char| !name.is_null() && unsafe { CStr::from_ptr(name) } != host::NAME;
    // Each side's capabilities are a part of the endpoint's.
    let caps = capabilities(hints.caps) | REMOTE_CQ_DATA | MULTI_RECV | SEND | RECV | ACCESSES;
    let mut wishes = vec![
        (hints.caps & !CAPS != 0, "capabilities"),
        (Format::from_abi(hints.addr_format).is_none(), "an address format"),
    ];
    if let Some(tx) = &hints.tx {
        wishes.extend([
            (tx.caps & !caps != 0 || tx.op_flags & !TX_FLAGS != 0, "transmit capabilities or flags"),
            (tx.msg_order & !ORDER != 0 || tx.comp_order != 0, "a transmit order"),
            (tx.inject_size > MAX_INJECT || tx.size > MAX_UNFINISHED_SENDS, "an inject or queue size"),
            (tx.iov_limit > MAX_PIECES || tx.rma_iov_limit > 1, "a length of lists"),
        ]);
    }
    if let Some(rx) = &hints.rx {
        wishes.extend([
            (rx.caps & !caps != 0 || rx.op_flags & !RX_FLAGS != 0, "receive capabilities or flags"),
            (rx.msg_order & !ORDER != 0 || rx.comp_order != 0, "a receive order"),
            (rx.iov_limit > MAX_PIECES, "a length of lists"),
        ]);
    }
    if let Some(ep) = &hints.ep {
        wishes.extend([
            (![0, EP_RDM].contains(&ep.kind) || ep.protocol != 0, "a type of endpoint or a protocol"),
            (ep.protocol_version > PROTOCOL_VERSION, "a version of the protocol"),
            (ep.max_msg_size > MAX_MESSAGE, "a size of messages"),
            (ep.max_order_sizes.iter().any(|&size| size > 8), "an order of data"),
            (ep.tx_ctx_cnt > 1 || ep.rx_ctx_cnt > 1, "scalable endpoints or shared contexts"),
            (ep.auth_key_size != 0, "authorization keys"),
        ]);
    }
    if let Some(domain) = &hints.domain {
        wishes.extend([
            (other(domain.name), "a domain"),
            (domain.data_progress == PROGRESS_AUTO, "automatic progress"),
            (domain.mr_mode == MR_BASIC && capabilities(hints.caps) & ONE_SIDED != 0, "basic registration"),
            (domain.cq_data_size > 8 || domain.mr_key_size > 8 || domain.mr_iov_limit > 1, "a size of data or keys"),
            (domain.max_ep_tx_ctx > 1 || domain.max_ep_rx_ctx > 1, "scalable endpoints"),
            (domain.max_ep_stx_ctx > 0 || domain.max_ep_srx_ctx > 0, "shared contexts"),
            (domain.caps & !REACH != 0 || domain.auth_key_size != 0, "domain capabilities or authorization keys"),
        ]);
    }
    wishes.extend(hints.fabric.iter().map(|fabric| (other(fabric.name), "a fabric")));
    wishes.into_iter().find(|wish| wish.0).map(|wish| wish.1)
}

/// Primary capabilities are given only to a caller that asks for them, or for none.
fn capabilities(asked: u64) -> u64 {
    let mut caps = asked | REACH;
    if caps & (MESSAGES | ONE_SIDED) == 0 {
        caps |= MESSAGES | ONE_SIDED | DIRECTED_RECV;
    }
    for (kinds, directions) in [(MESSAGES, SEND | RECV), (ONE_SIDED, ACCESSES)] {
        caps |= if caps & kinds != 0 && caps & directions == 0 { directions } else { 0 };
    }
    caps | if caps & MSG != 0 && caps & RECV != 0 { MULTI_RECV } else { 0 }
}

/// The kind of names, and the source and the destination.
///
/// # Safety
/// As for `fi_getinfo`.
unsafe fn addresses(
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: Option<&Info>,
) -> Result<(Format, [Option<Name>; 2])> {
    let asked = hints.map_or(FORMAT_UNSPEC, |hints| hints.addr_format);
    let mut given = hints.map_or([(std::ptr::null_mut(), 0); 2], |hints| {
        [(hints.src_addr, hints.src_addrlen), (hints.dest_addr, hints.dest_addrlen)]
    });
    // SAFETY: the caller's promise.
    let (node, service) = unsafe { (name::text(node), name::text(service)) };
    // The end that a node or a service names, for which the hints do not count.
    let named = (node.is_some() || service.is_some()).then_some(usize::from(flags & SOURCE == 0));
    if let Some(at) = named {
        given[at].0 = std::ptr::null_mut();
    }
    let (mut ends, mut own_destination) = ([None::<SocketAddr>; 2], None);
    for (at, (bytes, len)) in given.into_iter().enumerate().filter(|(_, given)| !given.0.is_null()) {
        // SAFETY: the address has `len` bytes.
        unsafe {
            if at == 1 && asked == FORMAT_UNSPEC && len == Format::Own.size() {
                own_destination = Some(Format::Own.read(bytes).map_err(|_| Fault(libc::ENODATA))?);
            } else {
                ends[at] = Some(name::socket_address(bytes, len).ok_or(Fault(libc::ENODATA))?);
            }
        }
    }
    let fixed = Format::from_abi(asked).filter(|_| asked > SOCKADDR);
    if let Some(at) = named {
        ends[at] = Some(name::resolve(node, service, fixed.or(ends[1 - at].map(Format::of)), flags)?);
    }
    let format = fixed.or(ends[0].or(ends[1]).map(Format::of)).or(Format::from_abi(asked)).unwrap_or(Format::Own);
    if ends.iter().flatten().any(|&end| Format::of(end) != format) || own_destination.is_some() && format != Format::Own
    {
        return Err(Fault(libc::ENODATA));
    }
    Ok((format, [ends[0].map(Name::Socket), own_destination.or(ends[1].map(Name::Socket))]))
}

/// libfabric frees the parts of an `fi_info` with `free`.
fn allocated(name: Option<Name>) -> (*mut c_void, usize) {
    let Some(bytes) = name.as_ref().map(Name::to_bytes) else { return (std::ptr::null_mut(), 0) };
    // SAFETY: the new memory holds the bytes.
    unsafe {
        let copy = libc::malloc(bytes.len());
        let len = if copy.is_null() { 0 } else { bytes.len() };
        copy.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), len);
        (copy, len)
    }
}

fn describe(info: &mut Info, hints: Option<&Info>, api: u32, inject_size: usize) {
    // SAFETY: the name is a C string.
    let name = || unsafe { libc::strdup(host::NAME.as_ptr()) };
    let caps = capabilities(hints.map_or(0, |hints| hints.caps));
    info.caps = caps;
    if let Some(tx) = &mut info.tx {
        let asked = hints.and_then(|hints| hints.tx.as_deref());
        tx.op_flags = asked.map_or(0, |asked| asked.op_flags);
        (tx.caps, tx.msg_order, tx.size) = (caps & TX_CAPS, ORDER, MAX_UNFINISHED_SENDS);
        tx.inject_size = inject_size.max(asked.map_or(0, |asked| asked.inject_size));
        (tx.iov_limit, tx.rma_iov_limit) = (MAX_PIECES, 1);
    }
    if let Some(rx) = &mut info.rx {
        let asked = hints.and_then(|hints| hints.rx.as_deref());
        (rx.caps, rx.msg_order, rx.iov_limit) = (caps & RX_CAPS, ORDER, MAX_PIECES);
        rx.op_flags = asked.map_or(0, |asked| asked.op_flags);
        rx.total_buffered_recv = asked.map_or(0, |asked| asked.total_buffered_recv);
        rx.size = MAX_UNFINISHED_SENDS.max(asked.map_or(0, |asked| asked.size));
    }
    if let Some(ep) = &mut info.ep {
        (ep.kind, ep.protocol_version, ep.max_msg_size) = (EP_RDM, PROTOCOL_VERSION, MAX_MESSAGE);
        (ep.max_order_sizes, ep.mem_tag_format, ep.tx_ctx_cnt, ep.rx_ctx_cnt) = ([8; 3], TAG_FORMAT, 1, 1);
    }
    if let Some(domain) = &mut info.domain {
        let asked = hints.and_then(|hints| hints.domain.as_deref());
        let choice =
            |field: fn(&DomainAttr) -> c_int, default| asked.map(field).filter(|&value| value != 0).unwrap_or(default);
        domain.name = name();
        domain.threading = choice(|asked| asked.threading, THREAD_SAFE);
        domain.control_progress = choice(|asked| asked.control_progress, PROGRESS_AUTO);
        domain.av_type = choice(|asked| asked.av_type, AV_TABLE);
        (domain.data_progress, domain.resource_mgmt, domain.caps) = (PROGRESS_MANUAL, RM_ENABLED, REACH);
        // A device can have a region only if its pages are there, and stay.
        let pinnable = if cfg!(any(feature = "verbs", feature = "mlx5", feature = "udapl")) { MR_ALLOCATED } else { 0 };
        let modes = choice(|asked| asked.mr_mode, 0);
        domain.mr_mode = if api < version(1, 5) || modes == MR_SCALABLE { MR_SCALABLE } else { modes & pinnable };
        (domain.mr_key_size, domain.cq_data_size, domain.mr_iov_limit) = (8, 8, 1);
        let many = |field: fn(&DomainAttr) -> usize| MANY.max(asked.map_or(0, field));
        domain.cq_cnt = many(|asked| asked.cq_cnt);
        domain.ep_cnt = many(|asked| asked.ep_cnt);
        domain.cntr_cnt = many(|asked| asked.cntr_cnt);
        domain.mr_cnt = many(|asked| asked.mr_cnt);
        domain.tx_ctx_cnt = many(|asked| asked.tx_ctx_cnt);
        domain.rx_ctx_cnt = many(|asked| asked.rx_ctx_cnt);
        domain.max_err_data = asked.map_or(0, |asked| asked.max_err_data);
        (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (1, 1);
    }
    if let Some(fabric) = &mut info.fabric {
        fabric.name = name();
    }
}
