//! The calls of `fi_msg` and `fi_tagged`, each of which only puts its arguments into a common shape.

use super::Endpoint;
use super::pieces::Pieces;
use super::receive::Incoming;
use super::send::Outgoing;
use crate::abi::{self, Cookie, Msg, MsgTagged, Piece, Table, table};
use crate::domain::Bound;
use crate::fault::{Result, check_flags};
use crate::info::{RX_FLAGS, RX_LEVELS, TX_FLAGS};

table!(pub static PLAIN: Table<9> = "fi_ops_msg" [
    recv, recvv, recvmsg, send, sendv, sendmsg, inject, senddata, injectdata,
]);
table!(pub static TAGGED: Table<9> = "fi_ops_tagged" [
    recv = trecv, recvv = trecvv, recvmsg = trecvmsg, send = tsend, sendv = tsendv, sendmsg = tsendmsg,
    inject = tinject, senddata = tsenddata, injectdata = tinjectdata,
]);

type List = (*const Piece, usize);

/// What the body of a call works on.
pub type Scope<'a> = (&'a mut Endpoint, &'a mut Bound);

/// Without `flags`, the endpoint's own apply.
///
/// # Safety
/// As for `Pieces::new`.
#[inline(always)]
unsafe fn receive(
    (endpoint, bound): Scope<'_>,
    (list, count): List,
    from: Incoming,
    context: Cookie,
    flags: Option<u64>,
) -> Result {
    let tagged = abi::COMPLETION | abi::PEEK | abi::CLAIM | abi::DISCARD;
    let known = abi::MORE | abi::REMOTE_CQ_DATA | RX_LEVELS | if from.tag.is_some() { tagged } else { RX_FLAGS };
    check_flags("a receive", flags.unwrap_or(0), known)?;
    let flags = flags.unwrap_or(endpoint.rx.flags & RX_FLAGS);
    // SAFETY: the caller's promise. A peek or a discard touches no buffer, and may pass any list.
    let data = unsafe { Pieces::new(list, if flags & (abi::PEEK | abi::DISCARD) == 0 { count } else { 0 }) }?;
    endpoint.receive(bound, from, data, context, flags)
}

/// # Safety
/// As for `Pieces::new`.
#[inline(always)]
unsafe fn transmit(
    (endpoint, bound): Scope<'_>,
    (list, count): List,
    to: Outgoing,
    context: Cookie,
    flags: Option<u64>,
) -> Result {
    check_flags("a send", flags.unwrap_or(0), TX_FLAGS | abi::MORE | abi::REMOTE_CQ_DATA)?;
    // SAFETY: the caller's promise.
    endpoint.send(
        bound,
        to,
        unsafe { Pieces::new(list, count) }?,
        context,
        flags.unwrap_or(endpoint.tx.flags & endpoint.send_flags),
    )
}

/// # Safety
/// The bytes are valid during the call.
#[inline(always)]
unsafe fn transmit_at_once((endpoint, bound): Scope<'_>, piece: Piece, to: Outgoing) -> Result {
    // SAFETY: the caller's promise, and an inject is over when the call is.
    endpoint.inject(bound, to, unsafe { Pieces::new(&piece, 1) }?)
}

pub fn data_if(flags: u64, data: u64) -> Option<u64> {
    (flags & abi::REMOTE_CQ_DATA != 0).then_some(data)
}

/// Declares calls that only pass their arguments on. In each body `$ep` is a [`Scope`]. Each call has a closure of
/// its own, which lets the compiler fit the common code to its arguments. No buffer needs its `desc`.
macro_rules! calls {
    ($($name:ident($ep:ident, $($argument:ident: $type:ty),*) => $body:expr;)*) => {$(
        unsafe extern "C" fn $name($ep: &$crate::endpoint::control::Ep, $($argument: $type),*) -> isize {
            // SAFETY: libfabric's contract for this call covers what the body needs.
            $ep.transfer(|$ep| unsafe { $body })
        }
    )*};
}
pub(super) use calls;

calls! {
    recv(ep, start: *mut u8, len: usize, _desc: Cookie, addr: u64, context: Cookie)
        => receive(ep, (&Piece { start, len }, 1), Incoming { addr, tag: None }, context, None);
    recvv(ep, list: *const Piece, _desc: Cookie, count: usize, addr: u64, context: Cookie)
        => receive(ep, (list, count), Incoming { addr, tag: None }, context, None);
    recvmsg(ep, msg: &Msg, flags: u64)
        => receive(ep, (msg.iov, msg.iov_count), Incoming { addr: msg.addr, tag: None }, msg.context, Some(flags));
    send(ep, start: *mut u8, len: usize, _desc: Cookie, addr: u64, context: Cookie)
        => transmit(ep, (&Piece { start, len }, 1), Outgoing { addr, tag: None, data: None }, context, None);
    sendv(ep, list: *const Piece, _desc: Cookie, count: usize, addr: u64, context: Cookie)
        => transmit(ep, (list, count), Outgoing { addr, tag: None, data: None }, context, None);
    sendmsg(ep, msg: &Msg, flags: u64) => {
        let to = Outgoing { addr: msg.addr, tag: None, data: data_if(flags, msg.data) };
        transmit(ep, (msg.iov, msg.iov_count), to, msg.context, Some(flags))
    };
    inject(ep, start: *mut u8, len: usize, addr: u64)
        => transmit_at_once(ep, Piece { start, len }, Outgoing { addr, tag: None, data: None });
    senddata(ep, start: *mut u8, len: usize, _desc: Cookie, data: u64, addr: u64, context: Cookie)
        => transmit(ep, (&Piece { start, len }, 1), Outgoing { addr, tag: None, data: Some(data) }, context, None);
    injectdata(ep, start: *mut u8, len: usize, data: u64, addr: u64)
        => transmit_at_once(ep, Piece { start, len }, Outgoing { addr, tag: None, data: Some(data) });

    trecv(ep, start: *mut u8, len: usize, _desc: Cookie, addr: u64, tag: u64, ignore: u64, context: Cookie)
        => receive(ep, (&Piece { start, len }, 1), Incoming { addr, tag: Some((tag, ignore)) }, context, None);
    trecvv(ep, list: *const Piece, _desc: Cookie, count: usize, addr: u64, tag: u64, ignore: u64, context: Cookie)
        => receive(ep, (list, count), Incoming { addr, tag: Some((tag, ignore)) }, context, None);
    trecvmsg(ep, msg: &MsgTagged, flags: u64) => {
        let from = Incoming { addr: msg.addr, tag: Some((msg.tag, msg.ignore)) };
        receive(ep, (msg.iov, msg.iov_count), from, msg.context, Some(flags))
    };
    tsend(ep, start: *mut u8, len: usize, _desc: Cookie, addr: u64, tag: u64, context: Cookie)
        => transmit(ep, (&Piece { start, len }, 1), Outgoing { addr, tag: Some(tag), data: None }, context, None);
    tsendv(ep, list: *const Piece, _desc: Cookie, count: usize, addr: u64, tag: u64, context: Cookie)
        => transmit(ep, (list, count), Outgoing { addr, tag: Some(tag), data: None }, context, None);
    tsendmsg(ep, msg: &MsgTagged, flags: u64) => {
        let to = Outgoing { addr: msg.addr, tag: Some(msg.tag), data: data_if(flags, msg.data) };
        transmit(ep, (msg.iov, msg.iov_count), to, msg.context, Some(flags))
    };
    tinject(ep, start: *mut u8, len: usize, addr: u64, tag: u64)
        => transmit_at_once(ep, Piece { start, len }, Outgoing { addr, tag: Some(tag), data: None });
    tsenddata(ep, start: *mut u8, len: usize, _desc: Cookie, data: u64, addr: u64, tag: u64, context: Cookie)
        => transmit(ep, (&Piece { start, len }, 1), Outgoing { addr, tag: Some(tag), data: Some(data) }, context, None);
    tinjectdata(ep, start: *mut u8, len: usize, data: u64, addr: u64, tag: u64)
        => transmit_at_once(ep, Piece { start, len }, Outgoing { addr, tag: Some(tag), data: Some(data) });
}
