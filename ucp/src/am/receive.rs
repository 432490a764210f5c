//! Calling the handlers of active messages, and the descriptors that they are given.

use std::ffi::c_uint;
use std::mem::transmute;
use std::ptr::NonNull;

use weftline::{Claim, Error, ErrorKind, Posted};

use super::Class;
use super::inbox::{Message, Payload};
use crate::abi::*;
use crate::datatype::Data;
use crate::endpoint::{Endpoint, Lent};
use crate::request::{Kind, Request};
use crate::status::{Result, Status, pointer, status, void};
use crate::worker::{Locked, State, Worker};

/// Handlers that one call of progress runs. Each may bring in further messages.
const BATCH: usize = 256;

#[derive(Clone, Copy)]
pub struct Handler {
    callback: AnyCallback,
    argument: Cookie,
    /// Whether it is a `ucp_am_callback_t`, which takes no header and no rendezvous.
    pub is_old: bool,
}

/// A payload, or the right to fetch one.
pub struct Descriptor {
    /// Holds the payload from `start` on. For a rendezvous, it only gives the descriptor an address.
    memory: Vec<u8>,
    start: usize,
    claim: Option<Claim>,
    is_in_handler: bool,
    /// Whether the caller has received or released it.
    is_spent: bool,
}

impl Descriptor {
    fn new(mut memory: Vec<u8>, claim: Option<Claim>, alignment: usize) -> Self {
        let mut start = 0;
        if memory.capacity() == 0 || !memory.as_ptr().addr().is_multiple_of(alignment) {
            let mut padded: Vec<u8> = Vec::with_capacity(memory.len() + alignment);
            start = padded.as_ptr().align_offset(alignment);
            padded.resize(start, 0);
            padded.extend(memory);
            memory = padded;
        }
        Self { memory, start, claim, is_in_handler: true, is_spent: false }
    }

    /// The payload's length.
    fn len(&self) -> usize {
        self.claim.as_ref().map_or(self.memory.len() - self.start, |claim| claim.status().len)
    }
}

/// The arguments for one call of a handler.
struct Delivery {
    handler: Handler,
    header: Vec<u8>,
    data: *mut u8,
    len: usize,
    is_rendezvous: bool,
    reply: Option<NonNull<Endpoint>>,
}

impl Delivery {
    fn run(&self) -> Status {
        type Old = unsafe extern "C" fn(Cookie, *mut u8, usize, Option<NonNull<Endpoint>>, c_uint) -> Status;
        type New = unsafe extern "C" fn(Cookie, *const u8, usize, *mut u8, usize, *const AmReceiveParam) -> Status;
        let Handler { callback, argument, is_old } = self.handler;
        let kind = if self.is_rendezvous { UCP_AM_RECV_ATTR_FLAG_RNDV } else { UCP_AM_RECV_ATTR_FLAG_DATA };
        let recv_attr = kind | if self.reply.is_some() { UCP_AM_RECV_ATTR_FIELD_REPLY_EP } else { 0 };
        let (header, param) = (&self.header, AmReceiveParam { recv_attr, reply_ep: self.reply });
        // SAFETY: `is_old` tells the callback's type, and the descriptor stays while it is in its handler.
        unsafe {
            if is_old {
                transmute::<AnyCallback, Old>(callback)(
                    argument,
                    self.data,
                    self.len,
                    self.reply,
                    UCP_CB_PARAM_FLAG_DATA,
                )
            } else {
                transmute::<AnyCallback, New>(callback)(
                    argument,
                    header.as_ptr(),
                    header.len(),
                    self.data,
                    self.len,
                    &param,
                )
            }
        }
    }
}

impl State {
    fn next_delivery(&mut self, worker: &Locked<'_>) -> Option<Delivery> {
        loop {
            let Message { peer, class, envelope, header, payload } = self.inbox.next(&mut self.inner)?;
            self.pace.finished_others += 1;
            if class == Class::Closed {
                if let Some(key) = self.endpoints.reading(peer, envelope.stream) {
                    let error = Error::new(ErrorKind::Closed, "the other end of the endpoint has been closed");
                    self.fail(key, Status::CONNECTION_RESET, error, worker.requests());
                }
                continue;
            }
            let (len, bytes, claim) = match payload {
                Payload::Claimed(claim) => (claim.status().len, Vec::new(), Some(claim)),
                Payload::Here(bytes) => (bytes.len(), bytes, None),
                Payload::Coming | Payload::Lost => continue,
            };
            let Some(handler) = self.inbox.handler(envelope.id).filter(|it| !it.is_old || header.is_empty()) else {
                tracing::warn!(target: "weftline", "an active message with id {} has no handler that takes it", envelope.id);
                claim.into_iter().for_each(|claim| self.inner.discard(claim));
                continue;
            };
            let key = envelope.wants_reply.then(|| self.endpoints.paired_with(worker.worker, peer, envelope.stream));
            let reply = key.and_then(|key| self.endpoints.at(key)).map(|record| record.handle);
            let mut descriptor = Descriptor::new(bytes, claim, self.inbox.alignment);
            let (data, is_rendezvous) =
                (descriptor.memory.as_mut_ptr().wrapping_add(descriptor.start), descriptor.claim.is_some());
            self.inbox.descriptors.insert(data.addr(), descriptor);
            return Some(Delivery { handler, header, data, len, is_rendezvous, reply });
        }
    }

    fn descriptor(&mut self, data: *mut u8) -> Result<&mut Descriptor> {
        let descriptor = self.inbox.descriptors.get_mut(&data.addr()).filter(|descriptor| !descriptor.is_spent);
        descriptor.ok_or_else(|| Status::INVALID_PARAM.because("the data is no active message's, or has been given up"))
    }

    /// Frees a descriptor, or leaves that to the end of its handler. Its sender sees the message as received.
    fn release(&mut self, data: *mut u8) {
        let Some(descriptor) = self.inbox.descriptors.get_mut(&data.addr()) else { return };
        let claim = descriptor.claim.take();
        descriptor.is_spent = true;
        if !descriptor.is_in_handler {
            self.inbox.descriptors.remove(&data.addr());
        }
        claim.into_iter().for_each(|claim| self.inner.discard(claim));
    }

    /// Starts to move a descriptor's payload to `room`. Gives the outcome if that is over, and whether it was a
    /// rendezvous.
    fn receive_data(&mut self, data: *mut u8, room: &mut Data, request: Request) -> Result<(Option<Status>, bool)> {
        let descriptor = self.descriptor(data)?;
        let started = match descriptor.claim.take() {
            Some(claim) => {
                // SAFETY: the caller lends the room until the request has completed.
                match room.with_target(|room| unsafe { self.inner.post_recv(claim, room, request.as_context()) }) {
                    Ok(Posted::Pending(_)) => {
                        // The request for the bytes may wait for a poll.
                        self.inner.progress();
                        (None, true)
                    }
                    Ok(Posted::Done(completion)) => (Some(self.note_received(request, &completion)), true),
                    Err(error) => (Some(self.failures.report(&error)), true),
                }
            }
            None => {
                let payload = &descriptor.memory[descriptor.start..];
                request.info.set(TagInfo { sender_tag: 0, length: payload.len() });
                room.append(0, &payload[..payload.len().min(room.len())]);
                (Some(if payload.len() > room.len() { Status::MESSAGE_TRUNCATED } else { Status::OK }), false)
            }
        };
        self.release(data);
        Ok(started)
    }
}

/// Runs the handlers of the messages that are ready. Returns how many there were.
pub fn dispatch(worker: &Locked<'_>) -> Result<usize> {
    for count in 0..BATCH {
        let Some(delivery) = worker.with(|state| Ok(state.next_delivery(worker)))? else { return Ok(count) };
        let keeps = delivery.run() == Status::INPROGRESS;
        worker.with(|state| {
            let descriptor = state.inbox.descriptors.get_mut(&delivery.data.addr()).ok_or(Status::IO_ERROR)?;
            descriptor.is_in_handler = false;
            if descriptor.is_spent || !keeps {
                state.release(delivery.data);
            }
            Ok(())
        })?;
    }
    Ok(BATCH)
}

/// Without a callback, it removes the handler.
pub fn set_handler(
    worker: Option<&Worker>,
    id: c_uint,
    callback: Option<AnyCallback>,
    argument: Cookie,
    is_old: bool,
) -> Result {
    let worker = worker.require("worker")?;
    worker.context.check_feature(UCP_FEATURE_AM)?;
    let too_high =
        |_| Status::INVALID_PARAM.because(format_args!("a handler's id is {id}, and the limit is {}", u16::MAX));
    let id = usize::from(u16::try_from(id).map_err(too_high)?);
    worker.lock().with(|state| {
        let handlers = &mut state.inbox.handlers;
        handlers.resize(handlers.len().max(id + 1), None);
        handlers[id] = callback.map(|callback| Handler { callback, argument, is_old });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: Option<&Worker>,
    params: Option<Masked<AmHandlerParams>>,
) -> Status {
    status(|| {
        let params = params.require("structure of parameters")?;
        let id = params.id().require("UCP_AM_HANDLER_PARAM_FIELD_ID")?;
        let callback = params.cb().require("UCP_AM_HANDLER_PARAM_FIELD_CB")?;
        set_handler(worker, id, callback, params.arg().get().unwrap_or_default(), false)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: Option<&Worker>,
    data: *mut u8,
    buffer: *mut u8,
    count: usize,
    param: Option<Param>,
) -> StatusPointer {
    pointer(|| {
        let (worker, param) = (worker.require("worker")?.lock(), param.require("structure of parameters")?);
        let len = worker.with(|state| Ok(state.descriptor(data)?.len()))?;
        // SAFETY: the caller lends the buffer until the request has completed.
        let room = unsafe { Data::for_message(param, buffer, count, len) }?;
        let request = worker.requests().begin(worker.worker, param, Kind::ByteReceive)?;
        let mut room = Lent::new(request, room);
        match worker.with(|state| state.receive_data(data, room.get(), request)) {
            Ok((None, _)) => {}
            // After a null answer to a rendezvous, MPICH releases a request that it has made up on its stack.
            Ok((Some(outcome), true)) => worker.requests().finish(request, outcome),
            Ok((Some(outcome), false)) => {
                if let Some(length) = param.recv_info().get().and_then(|info| NonNull::new(info.cast::<usize>())) {
                    // SAFETY: for this receive, that is what the caller has room for.
                    unsafe { length.write(request.info.get().length) };
                }
                return Ok(worker.answer(request, param, Some(outcome)));
            }
            Err(status) => return Ok(worker.requests().withdraw(request, status)),
        }
        Ok(request.as_pointer())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: Option<&Worker>, data: *mut u8) {
    void(|| {
        worker.require("worker")?.lock().with(|state| {
            state.descriptor(data)?;
            state.release(data);
            Ok(())
        })
    });
}
