//! `ucp_ep_t`: making an endpoint, closing it, and asking about it.

mod submit;
mod table;

use std::cell::Cell;
use std::ffi::CString;
use std::fmt::Write;
use std::ptr::NonNull;

pub use submit::{Lent, Started};
pub use table::{Endpoints, Link, Record, Route, counterpart};
use weftline::{EndpointReport, ErrorKind, PeerId};

use crate::abi::*;
use crate::context::ucx_name;
use crate::listener::ConnectionRequest;
use crate::request::Kind;
use crate::rma;
use crate::status::{Result, Status, pointer, status, void};
use crate::worker::{Locked, State, Worker, read_address};

/// The caller's handle. The rest is the worker's [`Record`].
pub struct Endpoint {
    worker: NonNull<Worker>,
    /// `None` once it is closed.
    key: Cell<Option<usize>>,
    /// Its peer, while a tagged send may go straight there.
    pub tag_peer: Cell<Option<PeerId>>,
}

impl Endpoint {
    #[inline(always)]
    pub fn worker(&self) -> &Worker {
        // SAFETY: a handle ends with its worker.
        unsafe { self.worker.as_ref() }
    }

    pub fn key(&self) -> Result<usize> {
        self.key.get().ok_or_else(|| Status::NOT_CONNECTED.because("the endpoint has been closed"))
    }
}

/// Calls the handlers of the endpoints that have failed. Returns how many there were.
pub fn report_failures(worker: &Locked<'_>) -> Result<usize> {
    let mut count = 0;
    while let Some((handler, endpoint, status)) = worker.with(|state| Ok(state.endpoints.next_failure()))? {
        // SAFETY: the caller has given this handler for this endpoint.
        handler.cb.inspect(|handle| unsafe { handle(handler.arg, endpoint, status) });
        count += 1;
    }
    Ok(count)
}

impl State {
    /// # Safety
    /// The parameters are those of `ucp_ep_create`.
    unsafe fn create(&mut self, worker: &Locked<'_>, params: Masked<EndpointParams>) -> Result<usize> {
        let (flags, requests) = (params.flags().get().unwrap_or(0), worker.requests());
        if let Some(request) = params.conn_request().get() {
            // SAFETY: the caller gives up a request that its handler has had.
            return self.accept(worker, unsafe { ConnectionRequest::take(request) }?);
        }
        if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
            let server = params.sockaddr().require("UCP_EP_PARAM_FIELD_SOCK_ADDR")?.read()?;
            let note = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 { worker.worker.client_id } else { 0 };
            return match self.inner.start_call(server, &weftline::user_key()?) {
                Ok(call) => self.open_call(worker.worker, call.with_note(note), None, requests),
                Err(error) if error.kind() == ErrorKind::Unreachable => Ok(self.open_failed(worker.worker, error)),
                Err(error) => Err(error.into()),
            };
        }
        // SAFETY: the caller passes a worker's address.
        let address = unsafe { read_address(params.address().require("UCP_EP_PARAM_FIELD_REMOTE_ADDRESS")?) }?;
        if worker.worker.context.is_self_only && address.id() != self.inner.address().id() {
            return Err(Status::UNREACHABLE.because("UCX_TLS names no transport that reaches another worker"));
        }
        self.open_endpoint(worker.worker, &address, requests)
    }

    pub fn accept(&mut self, worker: &Locked<'_>, request: ConnectionRequest) -> Result<usize> {
        let client = request.caller.address().clone();
        self.open_call(worker.worker, request.caller.accept(), Some(&client), worker.requests())
    }

    /// Takes the parameters that can also be changed later.
    fn adjust(&mut self, key: usize, params: Masked<EndpointParams>) -> Result<NonNull<Endpoint>> {
        let record = self.endpoints.at(key).ok_or(Status::NOT_CONNECTED)?;
        record.handler = params.err_handler().get().filter(|handler| handler.cb.is_some()).or(record.handler);
        record.user_data = params.user_data().get().unwrap_or(record.user_data);
        if let Some(name) = params.name().get().and_then(Text::get) {
            record.name = name;
        }
        let mode = params.err_mode().get().unwrap_or(UCP_ERR_HANDLING_MODE_NONE);
        self.failures.are_handled |= mode != UCP_ERR_HANDLING_MODE_NONE || record.handler.is_some();
        let handle = record.handle;
        if matches!(record.link, Link::Failed(..)) {
            self.endpoints.announce_failure(key);
        }
        Ok(handle)
    }

    fn report(&mut self, endpoint: &Endpoint) -> Result<Option<EndpointReport>> {
        let route = self.endpoints.get(endpoint)?.route;
        Ok(route.and_then(|route| self.inner.endpoint(route.peer).ok()).map(|connection| connection.report()))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(
    worker: Option<&Worker>,
    params: Option<Masked<EndpointParams>>,
    out: Out<NonNull<Endpoint>>,
) -> Status {
    status(|| {
        let (worker, params) = (worker.require("worker")?.lock(), params.require("structure of parameters")?);
        let out = out.require("room for the endpoint")?;
        if let Some(mode) = params.err_mode().get().filter(|&mode| mode > UCP_ERR_HANDLING_MODE_FAILOVER) {
            return Err(Status::INVALID_PARAM.because(format_args!("there is no error handling mode {mode}")));
        }
        worker.with(|state| {
            // SAFETY: the caller's promise.
            let key = unsafe { state.create(&worker, params) }?;
            out.write(state.adjust(key, params)?);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_modify_nb(endpoint: Option<&Endpoint>, params: Option<Masked<EndpointParams>>) -> StatusPointer {
    pointer(|| {
        let (endpoint, params) = (endpoint.require("endpoint")?, params.require("structure of parameters")?);
        if params.address().is_named() || params.sockaddr().is_named() || params.err_mode().is_named() {
            return Err(Status::INVALID_PARAM.because("an endpoint's peer and error handling mode cannot change"));
        }
        endpoint.worker().lock().with(|state| state.adjust(endpoint.key()?, params))?;
        Ok(Status::OK.as_pointer())
    })
}

/// Without the flag to force it, the close completes when a flush would.
#[unsafe(no_mangle)]
pub extern "C" fn ucp_ep_close_nbx(endpoint: Option<&Endpoint>, param: Option<Param>) -> StatusPointer {
    pointer(|| {
        let (endpoint, param) = (endpoint.require("endpoint")?, param.require("structure of parameters")?);
        let (worker, is_forced) =
            (endpoint.worker().lock(), param.flags().get().unwrap_or(0) & UCP_EP_CLOSE_FLAG_FORCE != 0);
        let flushes =
            worker.with(|state| Ok(!is_forced && !matches!(state.endpoints.get(endpoint)?.link, Link::Failed(..))))?;
        let request = worker.requests().begin(worker.worker, param, Kind::Send)?;
        let answer = if flushes {
            rma::answer_flush(&worker, request, param, worker.start_on(endpoint, request, rma::start_flush))
        } else {
            worker.answer(request, param, Some(Status::OK))
        };
        worker.with(|state| {
            let record = state.endpoints.get(endpoint)?;
            if flushes && matches!(record.link, Link::Calling { .. }) {
                record.is_closing = true;
                record.handler = None;
                return Ok(answer);
            }
            if let (Link::Open, Some(route)) = (&record.link, record.route)
                && is_forced
                && state.is_busy_alone(route)
            {
                state.abort(route, worker.requests())?;
            }
            if let Some(key) = endpoint.key.get() {
                state.close_endpoint(key, worker.requests());
            }
            Ok(answer)
        })
    })
}

/// A string that lasts as long as the endpoint.
fn keep(record: &mut Record, text: &str) -> *const std::ffi::c_char {
    let text = CString::new(text).unwrap_or_default();
    if !record.texts.contains(&text) {
        record.texts.push(text.clone());
    }
    record.texts.iter().find(|&kept| *kept == text).map_or(std::ptr::null(), |kept| kept.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_query(endpoint: Option<&Endpoint>, attr: Option<Masked<EndpointAttr>>) -> Status {
    status(|| {
        let (endpoint, attr) = (endpoint.require("endpoint")?, attr.require("structure of attributes")?);
        endpoint.worker().lock().with(|state| {
            let lanes = state.report(endpoint)?.map(|report| report.lanes).unwrap_or_default();
            let record = state.endpoints.get(endpoint)?;
            attr.name().set(name(&if record.name.is_empty() { format!("{endpoint:p}") } else { record.name.clone() }));
            attr.user_data().set(record.user_data);
            if attr.local_sockaddr().is_named() || attr.remote_sockaddr().is_named() {
                let (local, remote) = record.sockets.ok_or(Status::NOT_CONNECTED)?;
                attr.local_sockaddr().set(socket_storage(local.ok_or(Status::NOT_CONNECTED)?));
                attr.remote_sockaddr().set(socket_storage(remote));
            }
            let Some(mut list) = attr.transports().get() else { return Ok(()) };
            // Before it has connected, these are the transports that it may get.
            let mut names: Vec<_> = lanes.into_iter().map(|lane| (ucx_name(lane.transport), lane.path)).collect();
            if names.is_empty() {
                names = endpoint.worker().context.resources().split_off(1);
            }
            list.num_entries = if list.entries.is_null() { 0 } else { list.num_entries.min(names.len() as _) };
            for (at, (transport, device)) in names.iter().take(list.num_entries as usize).enumerate() {
                let entry =
                    TransportEntry { transport_name: keep(record, transport), device_name: keep(record, device) };
                let len = list.entry_size.min(size_of::<TransportEntry>());
                // SAFETY: the caller's array has that many entries of that size.
                unsafe { list.entries.add(at * list.entry_size).copy_from((&raw const entry).cast(), len) };
            }
            attr.transports().set(list);
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: Option<&Endpoint>, stream: File) {
    void(|| {
        let (endpoint, mut text) = (endpoint.require("endpoint")?, "#\n# UCP endpoint of weftline\n#\n".to_owned());
        if let Some(report) = endpoint.worker().lock().with(|state| state.report(endpoint))? {
            report.lanes.iter().for_each(|lane| _ = writeln!(text, "#     in use: {} {}", lane.transport, lane.path));
            report.unused.iter().for_each(|path| _ = writeln!(text, "#     not in use: {path}"));
        }
        stream.print(&(text + "#\n"));
        Ok(())
    });
}

/// The estimate is from the nominal speeds of the lanes in use.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: Option<&Endpoint>,
    params: Option<Masked<EstimateParams>>,
    attr: Option<Masked<EstimateAttr>>,
) -> Status {
    /// For a lane that has no nominal speed: that of one core's copying.
    const BYTES_A_SECOND: f64 = 1e10;
    status(|| {
        let (endpoint, attr) = (endpoint.require("endpoint")?, attr.require("structure of attributes")?);
        let len = params
            .require("structure of parameters")?
            .message_size()
            .require("UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE")?;
        let lanes = endpoint
            .worker()
            .lock()
            .with(|state| state.report(endpoint))?
            .map(|report| report.lanes)
            .unwrap_or_default();
        let latency = match lanes.first().map(|lane| lane.transport) {
            Some("shm" | "self") => 2e-7,
            Some("tcp") => 1e-5,
            _ => 1e-6,
        };
        let speeds = lanes.iter().filter_map(|lane| lane.link_bandwidth).map(|speed| speed as f64);
        attr.estimated_time()
            .set(latency + len as f64 / speeds.reduce(|sum, speed| sum + speed).unwrap_or(BYTES_A_SECOND));
        Ok(())
    })
}
