//! The calls of `fi_rma`.

use weftline::{Posted, RemoteKey, Source};

use super::{RmaRequest, written};
use crate::abi::{self, Cookie, MsgRma, Piece, Table, table};
use crate::domain::Bound;
use crate::endpoint::messages::{Scope, calls, data_if};
use crate::endpoint::ops::{Extra, Note};
use crate::endpoint::pieces::Pieces;
use crate::endpoint::send::check_inject;
use crate::endpoint::{Endpoint, Kind, handlers};
use crate::fault::{Result, refuse};

table!(pub static CALLS: Table<9> = "fi_ops_rma" [
    read, readv, readmsg, write, writev, writemsg, inject, writedata, injectdata,
]);

#[derive(Clone, Copy)]
enum Verb {
    Read,
    /// With any data for the target's queue.
    Write(Option<u64>),
}

impl Endpoint {
    fn access(&mut self, bound: &mut Bound, verb: Verb, data: Pieces<'_>, rma: RmaRequest) -> Result {
        let peer = self.target(rma.addr, bound)?;
        let (key, (injects, reports), len) =
            (RemoteKey::numbered(rma.key), rma.injects_and_reports(&self.tx), data.len());
        let (place, next, mut extra) = (key.at(rma.offset as usize), self.ops.next(), Extra::None);
        let (kind, flags, posted) = match verb {
            // SAFETY: the caller lends the buffers until the operation is over.
            Verb::Read => (Kind::Read, abi::READ, unsafe { self.worker.post_get(peer, place, data.target(), next) }),
            // SAFETY: as above, or else the operation holds a vector, whose bytes do not move with it.
            Verb::Write(value) => unsafe {
                let mut source = data.source();
                if injects {
                    let copy = check_inject(len).map(|()| data.to_vec())?;
                    (source, extra) = (Source::from_raw_parts(copy.as_ptr(), len), Extra::Copy(copy));
                }
                let place = match value {
                    Some(value) => {
                        written::announce(&mut self.worker, peer, len).map(|()| place.notify(handlers::WRITTEN, value))
                    }
                    None => Ok(place),
                };
                (Kind::Write, abi::WRITE, place.and_then(|place| self.worker.post_put(peer, place, source, next)))
            },
        };
        let note = Note { context: rma.context, flags: abi::RMA | flags, buf: 0, len, kind, reports };
        match posted.map_err(|error| self.peers.refusal(rma.addr, error, &mut self.worker, bound))? {
            Posted::Done(()) => self.succeed(&note, None, bound),
            Posted::Pending(request) => self.await_end(rma.addr, note, extra, request),
        }
        Ok(())
    }
}

/// # Safety
/// As for `Pieces::new`.
unsafe fn access(
    (endpoint, bound): Scope<'_>,
    verb: Verb,
    (list, count): (*const Piece, usize),
    rma: RmaRequest,
) -> Result {
    // SAFETY: the caller's promise.
    endpoint.access(bound, verb, unsafe { Pieces::new(list, count) }?, rma)
}

/// # Safety
/// As for `fi_readmsg` or `fi_writemsg`.
unsafe fn access_message((endpoint, bound): Scope<'_>, verb: Verb, msg: &MsgRma, flags: u64) -> Result {
    let remote = (msg.remote, msg.remote_count);
    // SAFETY: the caller's promise.
    let (data, (rma, len)) = unsafe {
        (Pieces::new(msg.iov, msg.iov_count)?, RmaRequest::of_message(msg.addr, remote, msg.context, flags)?)
    };
    if len < data.len() {
        return Err(refuse(libc::EINVAL, format_args!("{} bytes do not fit a remote piece of {len}", data.len())));
    }
    endpoint.access(bound, verb, data, rma)
}

calls! {
    read(ep, start: *mut u8, len: usize, _desc: Cookie, addr: u64, at: u64, key: u64, context: Cookie)
        => access(ep, Verb::Read, (&Piece { start, len }, 1), RmaRequest::new(addr, at, key, context));
    readv(ep, list: *const Piece, _desc: Cookie, count: usize, addr: u64, at: u64, key: u64, context: Cookie)
        => access(ep, Verb::Read, (list, count), RmaRequest::new(addr, at, key, context));
    readmsg(ep, msg: &MsgRma, flags: u64) => access_message(ep, Verb::Read, msg, flags);
    write(ep, start: *mut u8, len: usize, _desc: Cookie, addr: u64, at: u64, key: u64, context: Cookie)
        => access(ep, Verb::Write(None), (&Piece { start, len }, 1), RmaRequest::new(addr, at, key, context));
    writev(ep, list: *const Piece, _desc: Cookie, count: usize, addr: u64, at: u64, key: u64, context: Cookie)
        => access(ep, Verb::Write(None), (list, count), RmaRequest::new(addr, at, key, context));
    writemsg(ep, msg: &MsgRma, flags: u64) => access_message(ep, Verb::Write(data_if(flags, msg.data)), msg, flags);
    inject(ep, start: *mut u8, len: usize, addr: u64, at: u64, key: u64)
        => access(ep, Verb::Write(None), (&Piece { start, len }, 1), RmaRequest::inject(addr, at, key));
    writedata(ep, start: *mut u8, len: usize, _desc: Cookie, data: u64, addr: u64, at: u64, key: u64, context: Cookie)
        => access(ep, Verb::Write(Some(data)), (&Piece { start, len }, 1), RmaRequest::new(addr, at, key, context));
    injectdata(ep, start: *mut u8, len: usize, data: u64, addr: u64, at: u64, key: u64)
        => access(ep, Verb::Write(Some(data)), (&Piece { start, len }, 1), RmaRequest::inject(addr, at, key));
}
