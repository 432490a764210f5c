//! `ucp_listener_t`. It admits only clients that have the user's key, and leaves the rest to the caller's handler.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::ptr::NonNull;

use weftline::Caller;

use crate::abi::*;
use crate::status::{Result, Status, null_argument, status, void};
use crate::worker::{Locked, Worker};

/// The caller's handle. The rest is the worker's [`Record`].
pub struct Listener {
    worker: NonNull<Worker>,
    key: usize,
}

#[derive(Clone, Copy)]
enum Handler {
    /// It is given a request to accept or reject.
    Request(ConnectionHandler),
    /// It is given the endpoint of each client.
    Endpoint(AcceptHandler),
}

pub struct Record {
    pub inner: weftline::Listener,
    handler: Handler,
    /// Those that the handler has yet to be told of.
    callers: VecDeque<Caller>,
}

impl Record {
    pub fn poll(&mut self) {
        self.callers.extend(self.inner.callers());
    }

    pub fn has_callers(&self) -> bool {
        !self.callers.is_empty()
    }
}

/// `ucp_conn_request_t`. Any worker may accept it.
pub struct ConnectionRequest {
    pub caller: Caller,
}

impl ConnectionRequest {
    /// # Safety
    /// It is null, or is one that a handler has been given and that is not used again.
    pub unsafe fn take(request: *mut Self) -> Result<Self> {
        if request.is_null() {
            return Err(null_argument("connection request"));
        }
        // SAFETY: the caller's promise.
        Ok(*unsafe { Box::from_raw(request) })
    }
}

/// Calls the listeners' handlers for their new clients. Returns how many there were.
pub fn announce_callers(worker: &Locked<'_>) -> Result<usize> {
    let mut count = 0;
    let next = |record: &mut Record| Some((record.handler, ConnectionRequest { caller: record.callers.pop_front()? }));
    while let Some((handler, request)) =
        worker.with(|state| Ok(state.listeners.iter_mut().find_map(|it| next(it.1))))?
    {
        count += 1;
        // SAFETY: the caller has given the handler for this.
        unsafe {
            match handler {
                Handler::Request(ConnectionHandler { cb: Some(handle), arg }) => {
                    handle(Box::into_raw(Box::new(request)), arg)
                }
                Handler::Endpoint(AcceptHandler { cb: Some(handle), arg }) => {
                    let endpoint = worker.with(|state| {
                        let key = state.accept(worker, request)?;
                        Ok(state.endpoints.at(key).ok_or(Status::NOT_CONNECTED)?.handle)
                    });
                    handle(endpoint?, arg);
                }
                _ => {}
            }
        }
    }
    Ok(count)
}

impl Listener {
    fn lock(&self) -> Locked<'_> {
        // SAFETY: the caller destroys a listener before its worker.
        unsafe { self.worker.as_ref() }.lock()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_create(
    worker: Option<&Worker>,
    params: Option<Masked<ListenerParams>>,
    out: Out<*mut Listener>,
) -> Status {
    status(|| {
        let (worker, params) = (worker.require("worker")?, params.require("structure of parameters")?);
        let out = out.require("room for the listener")?;
        let address = params.sockaddr().require("UCP_LISTENER_PARAM_FIELD_SOCK_ADDR")?.read()?;
        let handler = match (params.conn_handler().get(), params.accept_handler().get()) {
            (Some(handler), None) if handler.cb.is_some() => Handler::Request(handler),
            (None, Some(handler)) if handler.cb.is_some() => Handler::Endpoint(handler),
            _ => return Err(Status::INVALID_PARAM.because("a listener needs one handler, and takes no more")),
        };
        let inner = weftline::Listener::bind(address, &weftline::user_key()?)?;
        let key = worker.lock().with(|state| {
            state.wakeup.iter().try_for_each(|wakeup| wakeup.set.add(inner.as_fd(), 0, false))?;
            Ok(state.listeners.insert(Record { inner, handler, callers: VecDeque::new() }))
        })?;
        out.write(Box::into_raw(Box::new(Listener { worker: worker.into(), key })));
        Ok(())
    })
}

/// Requests that its handler has had stay good.
#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: Owned<Listener>) {
    void(|| {
        let listener = listener.require("listener")?;
        listener.lock().with(|state| {
            let record = state.listeners.remove(listener.key);
            state.wakeup.iter().for_each(|wakeup| wakeup.set.remove(record.inner.as_fd()));
            record.callers.into_iter().for_each(Caller::reject);
            Ok(())
        })
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(listener: Option<&Listener>, attr: Option<Masked<ListenerAttr>>) -> Status {
    status(|| {
        let (listener, attr) = (listener.require("listener")?, attr.require("structure of attributes")?);
        let address = listener.lock().with(|state| Ok(state.listeners[listener.key].inner.socket_address()))?;
        attr.sockaddr().set(socket_storage(address));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_reject(_listener: Option<&Listener>, request: *mut ConnectionRequest) -> Status {
    // SAFETY: the caller gives up a request that its handler has had.
    status(|| unsafe { ConnectionRequest::take(request) }.map(|request| request.caller.reject()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    request: Option<&ConnectionRequest>,
    attr: Option<Masked<ConnectionRequestAttr>>,
) -> Status {
    status(|| {
        let (request, attr) = (request.require("connection request")?, attr.require("structure of attributes")?);
        attr.client_address().set(socket_storage(request.caller.socket_address()));
        attr.client_id().set(request.caller.note());
        Ok(())
    })
}
