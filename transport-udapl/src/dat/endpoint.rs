//! Endpoints, the service point that hears connect requests, and those requests.

use std::net::SocketAddrV4;
use std::ops::Deref;
use std::sync::Arc;

use weftline_core::Result;

use super::abi::{self, Cookie, EndpointAttributes, Handle, Local, Remote, RequestParameters};
use super::{Adapter, Dispatcher, Zone, quarantine};

/// The most private data that is sent or read. It is all that the cma provider carries in a request.
pub const PRIVATE_DATA: usize = 56;
const MAX_READS: i32 = 16;

/// Providers pad private data, so the result says nothing about the length that was sent.
///
/// # Safety
/// `data` is null or points to `size` bytes.
pub(super) unsafe fn copy_private_data(data: *const u8, size: i32) -> Vec<u8> {
    let len = usize::try_from(size).unwrap_or(0).min(PRIVATE_DATA);
    // SAFETY: the caller's promise.
    if data.is_null() { Vec::new() } else { unsafe { std::slice::from_raw_parts(data, len) }.to_vec() }
}

/// A public service point.
pub struct Listener {
    adapter: &'static Adapter,
    handle: Handle,
}

impl Listener {
    /// Gives `None` if the port is in use.
    pub fn new(adapter: &'static Adapter, port: u16, requests: &Dispatcher) -> Result<Option<Self>> {
        let (library, mut handle) = (adapter.library, Handle::NULL);
        // SAFETY: the adapter stays open, and the provider keeps the dispatcher while the service point uses it.
        let code = unsafe {
            (library.exclusive().0.psp_create)(
                adapter.handle,
                port.into(),
                requests.handle,
                abi::PSP_CONSUMER_FLAG,
                &mut handle,
            )
        };
        if code & abi::TYPE_MASK == abi::CONN_QUAL_IN_USE {
            return Ok(None);
        }
        library.check(code, format_args!("listen on service port {port} of {}", adapter.name))?;
        Ok(Some(Self { adapter, handle }))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        self.adapter.library.free(|dat| unsafe { (dat.psp_free)(self.handle) });
    }
}

/// A connect request that waits for its answer. Dropping it rejects it without a reason.
pub struct Request {
    adapter: &'static Adapter,
    /// Taken by the answer.
    handle: Option<Handle>,
    data: Vec<u8>,
}

impl Request {
    /// Asks for the private data alone: the address that a request shows says nothing about who is dialling.
    ///
    /// # Safety
    /// The handle is that of an unanswered request, and nothing else uses it.
    pub(super) unsafe fn new(adapter: &'static Adapter, handle: Handle) -> Self {
        let (mut parameters, fields) =
            (RequestParameters::default(), abi::CR_FIELD_PRIVATE_DATA_SIZE | abi::CR_FIELD_PRIVATE_DATA);
        // SAFETY: the caller's promise. After a failure the parameters still show no data.
        let data = unsafe {
            (adapter.library.exclusive().0.cr_query)(handle, fields, &mut parameters);
            copy_private_data(parameters.private_data, parameters.private_data_size)
        };
        Self { adapter, handle: Some(handle), data }
    }

    /// A failure uses the request up too.
    pub fn accept(mut self, endpoint: &Endpoint, reply: &[u8]) -> Result<()> {
        let (library, handle) = (self.adapter.library, self.handle.take().unwrap_or(Handle::NULL));
        let (dat, _lock) = library.exclusive();
        // SAFETY: the request is unanswered, the endpoint is live, and the reply is only read.
        let code =
            unsafe { (dat.cr_accept)(handle, endpoint.handle, reply.len() as i32, reply.as_ptr().cast_mut().cast()) };
        if code != abi::SUCCESS && self.adapter.is_libdapl {
            // SAFETY: such a provider's handle is the address of its record, which was live until that call.
            unsafe { quarantine::spare_referents(handle.as_ptr()) };
        }
        library.check(code, "accept a call")
    }

    pub fn reject(mut self, reason: &[u8]) {
        self.answer_no(reason);
    }

    fn answer_no(&mut self, reason: &[u8]) {
        if let Some(handle) = self.handle.take() {
            let (len, reason) = (reason.len() as i32, reason.as_ptr().cast_mut().cast());
            // SAFETY: the request is unanswered, and the reason is only read. It fails if the caller has left.
            self.adapter.library.free(|dat| unsafe { (dat.cr_reject)(handle, len, reason) });
        }
    }
}

/// The private data, and any padding.
impl Deref for Request {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.data
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.answer_no(&[]);
    }
}

/// A transfer to post.
#[derive(Clone, Copy)]
pub enum Dto {
    Receive(Local),
    Send(Local),
    Read(Local, Remote),
    Write(Local, Remote),
}

/// One end of a reliable connection.
pub struct Endpoint {
    zone: Arc<Zone>,
    handle: Handle,
}

impl Endpoint {
    /// It takes this many unfinished receives, and this many other transfers.
    pub fn new(
        zone: &Arc<Zone>,
        receives: usize,
        requests: usize,
        transfers: &Dispatcher,
        connections: &Dispatcher,
    ) -> Result<Self> {
        let adapter = zone.adapter;
        let attributes = EndpointAttributes {
            service_type: abi::SERVICE_TYPE_RC,
            max_message_size: adapter.max_transfer as u32,
            max_rdma_size: adapter.max_transfer as u32,
            qos: abi::QOS_BEST_EFFORT,
            max_recv_dtos: receives.max(1) as i32,
            max_request_dtos: requests.max(1) as i32,
            max_recv_iov: 1,
            max_request_iov: 1,
            max_rdma_read_in: adapter.max_reads.min(MAX_READS),
            max_rdma_read_out: adapter.max_reads.min(MAX_READS),
            max_rdma_read_iov: 1,
            max_rdma_write_iov: 1,
            ..EndpointAttributes::default()
        };
        let (transfers, connections, mut handle) = (transfers.handle, connections.handle, Handle::NULL);
        // SAFETY: the zone is held, and the provider keeps the dispatchers while the endpoint uses them.
        let code = unsafe {
            (adapter.library.exclusive().0.ep_create)(
                adapter.handle,
                zone.handle,
                transfers,
                transfers,
                connections,
                &attributes,
                &mut handle,
            )
        };
        adapter.library.check(code, format_args!("create an endpoint on {}", adapter.name))?;
        Ok(Self { zone: zone.clone(), handle })
    }

    /// How [`News`](super::News) names it.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Dials a service point. It sets no timer, which would cost the provider another thread.
    pub fn connect(&self, service: SocketAddrV4, request: &[u8]) -> Result<()> {
        let library = self.zone.adapter.library;
        // A provider may read as much as an IPv6 address has. The port goes beside it, as the qualifier.
        let mut address =
            [libc::sockaddr_in { sin_family: 0, sin_port: 0, sin_addr: libc::in_addr { s_addr: 0 }, sin_zero: [0; 8] };
                2];
        address[0].sin_family = libc::AF_INET as libc::sa_family_t;
        address[0].sin_addr.s_addr = u32::from_ne_bytes(service.ip().octets());
        // SAFETY: the endpoint is live, and the provider copies the address and the request before it returns.
        let code = unsafe {
            (library.exclusive().0.ep_connect)(
                self.handle,
                address.as_mut_ptr().cast(),
                service.port().into(),
                abi::TIMEOUT_INFINITE,
                request.len() as i32,
                request.as_ptr().cast_mut().cast(),
                abi::QOS_BEST_EFFORT,
                abi::CONNECT_DEFAULT_FLAG,
            )
        };
        library.check(code, "call")
    }

    /// Starts to disconnect, which flushes the unfinished transfers. Returns whether the provider took that on.
    pub fn disconnect(&self) -> bool {
        // SAFETY: the endpoint is live. The abrupt form would sleep until the peer has answered.
        self.zone.adapter.library.free(|dat| unsafe { (dat.ep_disconnect)(self.handle, abi::CLOSE_GRACEFUL_FLAG) })
    }

    /// # Safety
    /// The local bytes are left to the device until the transfer's completion, or until the endpoint is dropped.
    #[inline]
    pub unsafe fn post(&self, dto: Dto, cookie: u64) -> Result<()> {
        let (library, cookie) = (self.zone.adapter.library, Cookie { as_64: cookie });
        let (dat, handle, flags) = (&library.functions, self.handle, abi::COMPLETION_DEFAULT_FLAG);
        // SAFETY: the caller's promise, and the endpoint is live.
        let code = unsafe {
            match dto {
                Dto::Receive(mut local) => (dat.ep_post_recv)(handle, 1, &mut local, cookie, flags),
                Dto::Send(mut local) => (dat.ep_post_send)(handle, 1, &mut local, cookie, flags),
                Dto::Read(mut local, remote) => (dat.ep_post_rdma_read)(handle, 1, &mut local, cookie, &remote, flags),
                Dto::Write(mut local, remote) => {
                    (dat.ep_post_rdma_write)(handle, 1, &mut local, cookie, &remote, flags)
                }
            }
        };
        library.check(code, "post a transfer")
    }
}

/// A completion points into its endpoint, so every one must have been dequeued before this.
impl Drop for Endpoint {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        self.zone.adapter.library.free(|dat| unsafe { (dat.ep_free)(self.handle) });
    }
}
