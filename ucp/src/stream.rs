//! The byte stream between the two endpoints of a pair.

use std::collections::VecDeque;
use std::ffi::c_uint;
use std::io::BufRead;

use weftline::SendOptions;

use crate::abi::*;
use crate::datatype::{Data, Direction};
use crate::endpoint::{Endpoint, Lent, Link, counterpart};
use crate::request::{Kind, Request, Requests};
use crate::status::{Status, guard, pointer};
use crate::worker::{State, Worker};

struct Receive {
    request: Request,
    room: Lent,
    filled: usize,
    waits_for_all: bool,
}

impl Receive {
    /// Takes what has come. Returns whether the receive is over, or the error that has ended the stream.
    fn fill(&mut self, stream: &mut weftline::Stream<'_>) -> weftline::Result<bool> {
        let room = self.room.get();
        let element = if let Data::Contiguous { element, .. } = room { *element } else { 1 };
        while self.filled < room.len() {
            let may_end = !self.waits_for_all && self.filled > 0 && self.filled.is_multiple_of(element);
            let bytes = match stream.arrived() {
                Ok([]) | Err(_) if may_end => break,
                Ok([]) => return Ok(false),
                bytes => bytes?,
            };
            // The rest of an element may be long in coming, so its start is left for the next receive.
            let most = bytes.len().min(room.len() - self.filled);
            let whole = ((self.filled + most) / element * element).saturating_sub(self.filled);
            let len = if self.waits_for_all || (whole == 0 && !may_end) { most } else { whole };
            if len == 0 {
                break;
            }
            room.append(self.filled, &bytes[..len]);
            stream.consume(len);
            self.filled += len;
        }
        Ok(true)
    }

    fn note_length(&self) {
        self.request.info.set(TagInfo { sender_tag: 0, length: self.filled });
    }
}

/// An endpoint's receives, oldest first.
#[derive(Default)]
pub struct Reader {
    receives: VecDeque<Receive>,
    /// Whether `ucp_stream_worker_poll` has yet to name the endpoint.
    is_listed: bool,
}

impl Reader {
    pub fn cancel(&mut self, requests: &Requests) {
        self.end_all(Status::CANCELED, requests);
    }

    fn end_all(&mut self, status: Status, requests: &Requests) {
        for receive in self.receives.drain(..) {
            receive.note_length();
            requests.finish(receive.request, status);
        }
    }
}

impl State {
    #[inline]
    pub fn serve_streams(&mut self, requests: &Requests) {
        while let Some((peer, stream)) = self.inner.next_readable_stream() {
            if let Some(key) = self.endpoints.reading(peer, stream) {
                self.serve_stream(key, requests);
            }
        }
    }

    /// Gives an endpoint's receives the bytes that have come. Those that a failed endpoint has had are not lost, so its
    /// handler is due only when no receive waits for more of them.
    pub fn serve_stream(&mut self, key: usize, requests: &Requests) {
        let Some(record) = self.endpoints.at(key) else { return };
        let (reader, mut has_bytes) = (&mut record.reader, false);
        if let Some(route) = record.route {
            let mut stream = self.inner.stream(route.peer, counterpart(route.stream));
            while let Some(receive) = reader.receives.front_mut() {
                match receive.fill(&mut stream) {
                    Ok(false) => break,
                    Ok(true) => {
                        receive.note_length();
                        requests.finish(receive.request, Status::OK);
                        reader.receives.pop_front();
                    }
                    Err(error) => reader.end_all(self.failures.report(&error), requests),
                }
            }
            has_bytes = stream.has_bytes();
        }
        let is_news = has_bytes && reader.receives.is_empty() && !std::mem::replace(&mut reader.is_listed, true);
        if let Link::Failed(status, _) = record.link
            && (!has_bytes || reader.receives.is_empty())
        {
            reader.end_all(status, requests);
            self.endpoints.announce_failure(key);
        }
        if is_news {
            self.endpoints.readable.push_back(key);
        }
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut u8,
    count: usize,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        let worker = endpoint.worker().lock();
        worker.worker.context.check_feature(UCP_FEATURE_STREAM)?;
        // SAFETY: the caller lends the buffer until the request has completed.
        let mut data = unsafe { Data::new(param, buffer, count, Direction::Out) }?;
        if data.len() <= weftline::Worker::TRY_SEND_LIMIT
            && worker.try_at_once(endpoint, param, |inner, route| {
                inner.try_send(route.peer, SendOptions::stream(route.stream), data.source())
            })?
        {
            return Ok(Status::OK.as_pointer());
        }
        let request = worker.begin_send(param, Kind::Send)?;
        let mut data = Lent::new(request, data);
        // SAFETY: as above.
        Ok(worker.submit(endpoint, (request, param), move |state, route, context| unsafe {
            state.inner.post_send(route.peer, SendOptions::stream(route.stream), data.get().source(), context)
        }))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut u8,
    count: usize,
    length: Out<usize>,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        let worker = endpoint.worker().lock();
        worker.worker.context.check_feature(UCP_FEATURE_STREAM)?;
        // SAFETY: the caller lends the buffer until the request has completed.
        let room = unsafe { Data::new(param, buffer, count, Direction::In) }?;
        let request = worker.requests().begin(worker.worker, param, Kind::ByteReceive)?;
        let waits_for_all = param.flags().get().unwrap_or(0) & UCP_STREAM_RECV_FLAG_WAITALL != 0;
        let mut receive = Receive { request, room: Lent::new(request, room), filled: 0, waits_for_all };
        let is_over = worker.with(|state| {
            let record = state.endpoints.get(endpoint)?;
            if let Some(route) = record.route.filter(|_| record.reader.receives.is_empty()) {
                let mut stream = state.inner.stream(route.peer, counterpart(route.stream));
                if matches!(receive.fill(&mut stream), Ok(true)) {
                    receive.note_length();
                    length.write(receive.filled);
                    return Ok(true);
                }
            }
            if param.mask() & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL != 0 && receive.filled == 0 {
                return Err(Status::NO_RESOURCE);
            }
            record.reader.receives.push_back(receive);
            state.serve_stream(endpoint.key()?, worker.requests());
            Ok(false)
        });
        Ok(worker.answer(request, param, is_over.map_or_else(Some, |is_over| is_over.then_some(Status::OK))))
    })
}

/// Gives a copy of the next bytes, for `ucp_stream_data_release`; null if there are none yet.
#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: Option<&Endpoint>, length: Out<usize>) -> StatusPointer {
    pointer(|| {
        let (endpoint, length) = (endpoint.require("endpoint")?, length.require("room for the length")?);
        endpoint.worker().context.check_feature(UCP_FEATURE_STREAM)?;
        endpoint.worker().lock().with(|state| {
            let record = state.endpoints.get(endpoint)?;
            let route = record.route.filter(|_| record.reader.receives.is_empty());
            let Some(route) = route else { return Ok(Status::OK.as_pointer()) };
            let mut stream = state.inner.stream(route.peer, counterpart(route.stream));
            let bytes = stream.arrived().map_err(|error| state.failures.report(&error))?;
            let len = bytes.len();
            if len == 0 {
                return Ok(Status::OK.as_pointer());
            }
            // SAFETY: the new memory holds the bytes.
            let copy = unsafe {
                let copy = std::ptr::NonNull::new(libc::malloc(len)).ok_or(Status::NO_MEMORY)?;
                copy.as_ptr().copy_from_nonoverlapping(bytes.as_ptr().cast(), len);
                copy
            };
            stream.consume(len);
            length.write(len);
            Ok(copy.as_ptr())
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_data_release(_endpoint: Option<&Endpoint>, data: Cookie) {
    // SAFETY: it is from `ucp_stream_recv_data_nb`, and is not used again.
    unsafe { libc::free(data) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_stream_worker_poll(
    worker: Option<&Worker>,
    out: Out<PolledEndpoint>,
    room: usize,
    _flags: c_uint,
) -> isize {
    let count = || {
        let (worker, out) = (worker.require("worker")?, out.require("room for the endpoints")?);
        worker.context.check_feature(UCP_FEATURE_STREAM)?;
        worker.lock().with(|state| {
            let mut count = 0;
            while count < room
                && let Some(key) = state.endpoints.readable.pop_front()
            {
                let Some(record) = state.endpoints.at(key).filter(|record| record.reader.is_listed) else { continue };
                record.reader.is_listed = false;
                if record
                    .route
                    .is_some_and(|route| state.inner.stream(route.peer, counterpart(route.stream)).has_bytes())
                {
                    let polled =
                        PolledEndpoint { ep: record.handle, user_data: record.user_data, flags: 0, reserved: [0; 16] };
                    // SAFETY: the caller's array has that room.
                    unsafe { out.write_at(count, polled) };
                    count += 1;
                }
            }
            Ok(count as isize)
        })
    };
    guard(count, |status| status.0.into())
}
