//! Active messages: what travels, and sending.
//!
//! Each is one of weftline's. Its handler id is a [`Class`], and its user data an [`Envelope`]. A header that is too
//! long for weftline goes just ahead, as the payload of a message of its own.

mod inbox;
mod receive;

use std::ffi::c_uint;
use std::time::Duration;

pub use inbox::Inbox;
pub use receive::{dispatch, set_handler};
use weftline::{HandlerId, SendOptions, StreamId};

use crate::abi::*;
use crate::datatype::{Data, Direction};
use crate::endpoint::{Endpoint, Lent, Route};
use crate::request::Kind;
use crate::status::{Status, null_argument, pointer};

/// The longest header. MPICH needs 8,000 bytes.
pub const MAX_HEADER: usize = 8192;

/// The contexts of operations that have no request: one whose end is of no interest, and the fetch of a payload.
pub const UNWATCHED: u64 = 0;
pub const FETCHED: u64 = 1;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    /// The handler gets a short payload, and the descriptor of a long one.
    Ordinary,
    /// The handler gets the payload.
    Eager,
    /// The handler gets a descriptor.
    Rendezvous,
    /// The payload is the header of the sender's next message.
    LongHeader,
    /// The sender has closed an endpoint of a call.
    Closed,
}

impl Class {
    const ALL: [Self; 5] = [Self::Ordinary, Self::Eager, Self::Rendezvous, Self::LongHeader, Self::Closed];

    fn options(self, header: &[u8], envelope: Envelope) -> SendOptions<'_> {
        SendOptions::active(HandlerId(self as u16), header).user_data(envelope.pack())
    }
}

#[derive(Clone, Copy)]
struct Envelope {
    /// Names the sending endpoint.
    stream: StreamId,
    id: u16,
    wants_reply: bool,
    follows_header: bool,
}

impl Envelope {
    fn of(route: Route) -> Self {
        Self { stream: route.stream, id: 0, wants_reply: false, follows_header: false }
    }

    fn pack(self) -> u64 {
        let flags = u64::from(self.wants_reply) | u64::from(self.follows_header) << 1;
        u64::from(self.stream.0) | u64::from(self.id) << 32 | flags << 48
    }

    fn unpack(word: u64) -> Self {
        let (wants_reply, follows_header) = (word >> 48 & 1 != 0, word >> 49 & 1 != 0);
        Self { stream: StreamId(word as u32), id: (word >> 32) as u16, wants_reply, follows_header }
    }
}

/// Tells the other end of a call that this end has been closed.
pub fn announce_close(worker: &mut weftline::Worker, route: Route) {
    worker.send_owned(route.peer, Class::Closed.options(&[], Envelope::of(route)), Vec::new(), UNWATCHED);
    worker.progress();
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: Option<&Endpoint>,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    buffer: *mut u8,
    count: usize,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        let (worker, flags) = (endpoint.worker().lock(), param.flags().get().unwrap_or(0));
        worker.worker.context.check_feature(UCP_FEATURE_AM)?;
        let refuse = |why: String| Status::INVALID_PARAM.because(format_args!("cannot send an active message: {why}"));
        let id = u16::try_from(id).map_err(|_| refuse(format!("its id is {id}, and the limit is {}", u16::MAX)))?;
        let class = match (flags & UCP_AM_SEND_FLAG_EAGER != 0, flags & UCP_AM_SEND_FLAG_RNDV != 0) {
            (false, false) => Class::Ordinary,
            (true, false) => Class::Eager,
            (false, true) => Class::Rendezvous,
            (true, true) => return Err(refuse("it is to be both eager and a rendezvous".into())),
        };
        let header = match header_len {
            0 => &[][..],
            _ if header.is_null() => return Err(null_argument("header")),
            // SAFETY: the caller lends the header during the call.
            1..=MAX_HEADER => unsafe { std::slice::from_raw_parts(header, header_len) },
            _ => return Err(refuse(format!("its header has {header_len} bytes, and the limit is {MAX_HEADER}"))),
        };
        let (wants_reply, follows_header) =
            (flags & UCP_AM_SEND_FLAG_REPLY != 0, header.len() > SendOptions::MAX_HEADER);
        let envelope = move |route| Envelope { id, wants_reply, follows_header, ..Envelope::of(route) };
        // SAFETY: the caller lends the buffer until the request has completed.
        let mut data = unsafe { Data::new(param, buffer, count, Direction::Out) }?;
        let is_short = !follows_header && header.len() + data.len() <= weftline::Worker::TRY_SEND_LIMIT;
        let at_once = |inner: &mut weftline::Worker, route: Route| {
            inner.try_send(route.peer, class.options(header, envelope(route)), data.source())
        };
        if is_short && worker.try_at_once(endpoint, param, at_once)? {
            return Ok(Status::OK.as_pointer());
        }
        let request = worker.begin_send(param, Kind::Send)?;
        let (mut data, mut header) = (Lent::new(request, data), header.to_vec());
        Ok(worker.submit(endpoint, (request, param), move |state, route, context| {
            let mut is_header_here = false;
            if follows_header {
                let options = Class::LongHeader.options(&[], Envelope::of(route));
                let send = state.inner.send_owned(route.peer, options, std::mem::take(&mut header), UNWATCHED);
                is_header_here = state.inner.wait_timeout(send, Duration::ZERO)?.is_none();
            }
            let options = class.options(&header, envelope(route));
            // A header that is still here needs our progress, which only an open request is sure to get. The payload is
            // taken after the header.
            let options = if is_header_here { options.synchronous() } else { options };
            // SAFETY: the caller lends the buffer until the request has completed.
            unsafe { state.inner.post_send(route.peer, options, data.get().source(), context) }
        }))
    })
}
