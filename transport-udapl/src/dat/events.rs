//! Event dispatchers, and the CNO that turns their news into a readable descriptor.

use std::ffi::c_void;
use std::fmt;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::event::{EventfdFlags, eventfd};
use weftline_core::{Error, Result};

use super::abi::{self, Agent, Event, Handle};
use super::endpoint::copy_private_data;
use super::{Adapter, Request};

/// What the provider's thread touches.
struct AgentData {
    rung: AtomicBool,
    event: OwnedFd,
}

/// A consumer notification object. It calls its agent once, and is then silent until it has been waited for.
pub struct Cno {
    adapter: &'static Adapter,
    handle: Handle,
    agent_data: Arc<AgentData>,
}

/// Runs on a provider's thread, or inside one of our calls, with a dispatcher locked.
unsafe extern "C" fn ring(agent_data: *mut c_void, _dispatcher: Handle) {
    // SAFETY: `Cno` keeps the agent's data for as long as the provider has the agent.
    let agent_data = unsafe { &*agent_data.cast::<AgentData>() };
    // Pairs with the load in `has_rung`. It comes first, so that whoever the write wakes finds it.
    agent_data.rung.store(true, Ordering::Release);
    // It fails only when the counter is full, and the descriptor is then readable anyway.
    let _ = rustix::io::write(&agent_data.event, &1u64.to_ne_bytes());
}

fn agent(agent_data: &Arc<AgentData>) -> Agent {
    Agent { instance_data: Arc::as_ptr(agent_data).cast_mut().cast(), proxy_agent_func: Some(ring) }
}

impl Cno {
    pub fn new(adapter: &'static Adapter) -> Result<Arc<Self>> {
        adapter.library.check_process()?;
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(|cause| Error::system("create an event descriptor", cause))?;
        let (agent_data, mut handle) = (Arc::new(AgentData { rung: AtomicBool::new(false), event }), Handle::NULL);
        // SAFETY: an adapter stays open, and `drop` keeps the agent's data unless the object is gone.
        let code =
            unsafe { (adapter.library.exclusive().0.cno_create)(adapter.handle, agent(&agent_data), &mut handle) };
        adapter.library.check(code, "create a notification object")?;
        Ok(Arc::new(Self { adapter, handle, agent_data }))
    }

    #[inline]
    pub fn has_rung(&self) -> bool {
        self.agent_data.rung.load(Ordering::Acquire)
    }

    /// Lets a CNO that has rung ring again. What happened meanwhile does not ring it, so look afterwards.
    pub fn reset(&self) {
        let (dat, mut dispatcher) = (&self.adapter.library.functions, Handle::NULL);
        self.agent_data.rung.store(false, Ordering::Relaxed);
        // SAFETY: the object is live. The agent goes in first, or an event in between would find none.
        unsafe {
            (dat.cno_modify_agent)(self.handle, agent(&self.agent_data));
            (dat.cno_wait)(self.handle, 0, &mut dispatcher);
        }
    }

    /// Makes the descriptor quiet. `has_rung` keeps the news, so ask it afterwards.
    pub fn silence(&self) {
        // It fails only when the descriptor is quiet already.
        let _ = rustix::io::read(&self.agent_data.event, &mut [0; 8]);
    }
}

impl AsFd for Cno {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.agent_data.event.as_fd()
    }
}

impl Drop for Cno {
    fn drop(&mut self) {
        // SAFETY: each of its dispatchers held it. The provider refuses if one of them could not be freed.
        if !self.adapter.library.free(|dat| unsafe { (dat.cno_free)(self.handle) }) {
            std::mem::forget(self.agent_data.clone());
        }
    }
}

/// How a transfer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(u32);

impl Status {
    /// For a transfer whose connection ended first.
    pub const FLUSHED: Self = Self(abi::DTO_ERR_FLUSHED);

    #[inline]
    pub fn is_success(self) -> bool {
        self.0 == abi::DTO_SUCCESS
    }

    /// Whether the peer's device turned it down, and so carried out nothing behind it.
    pub fn is_refusal(self) -> bool {
        matches!(self.0, abi::DTO_ERR_REMOTE_ACCESS | abi::DTO_ERR_REMOTE_RESPONDER)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            abi::DTO_ERR_FLUSHED => "its process exited or dropped the connection",
            abi::DTO_ERR_LOCAL_LENGTH => "a message was longer than its buffer (DAT_DTO_ERR_LOCAL_LENGTH)",
            abi::DTO_ERR_LOCAL_EP => "the endpoint here failed (DAT_DTO_ERR_LOCAL_EP)",
            abi::DTO_ERR_LOCAL_PROTECTION => "the device here refused a buffer (DAT_DTO_ERR_LOCAL_PROTECTION)",
            abi::DTO_ERR_BAD_RESPONSE => "its device answered wrongly (DAT_DTO_ERR_BAD_RESPONSE)",
            abi::DTO_ERR_REMOTE_ACCESS => "its device refused an access (DAT_DTO_ERR_REMOTE_ACCESS)",
            abi::DTO_ERR_REMOTE_RESPONDER => "its device refused a request (DAT_DTO_ERR_REMOTE_RESPONDER)",
            abi::DTO_ERR_TRANSPORT => "its device stopped answering (DAT_DTO_ERR_TRANSPORT)",
            abi::DTO_ERR_RECEIVER_NOT_READY => "it had no buffer ready (DAT_DTO_ERR_RECEIVER_NOT_READY)",
            other => return write!(f, "a transfer ended with DAT's status {other}"),
        })
    }
}

/// The end of a transfer.
#[derive(Clone, Copy)]
pub struct Completion {
    pub cookie: u64,
    pub status: Status,
    pub len: usize,
}

/// News of a connection. A handle is that of an [`Endpoint`](super::Endpoint).
pub enum News {
    Request(Request),
    /// With the private data of the reply, at the side that called.
    Established(Handle, Vec<u8>),
    /// The called program said no, with this private data.
    Rejected(Handle, Vec<u8>),
    /// The called host said no.
    Refused(Handle),
    /// The provider gave up waiting for an answer.
    Unanswered(Handle),
    Disconnected(Handle),
    Broken(Handle),
}

/// An event dispatcher, for transfers or else for connections.
pub struct Dispatcher {
    adapter: &'static Adapter,
    pub(super) handle: Handle,
    _bell: Arc<Cno>,
}

impl Dispatcher {
    pub fn for_connections(cno: &Arc<Cno>, len: usize) -> Result<Self> {
        Self::new(cno, len, abi::EVD_CR_FLAG | abi::EVD_CONNECTION_FLAG)
    }

    /// It does not ring the CNO until it is asked to.
    pub fn for_transfers(cno: &Arc<Cno>, len: usize) -> Result<Self> {
        Self::new(cno, len, abi::EVD_DTO_FLAG).inspect(|dispatcher| dispatcher.set_ringing(false))
    }

    fn new(cno: &Arc<Cno>, len: usize, flags: u32) -> Result<Self> {
        let (adapter, mut handle) = (cno.adapter, Handle::NULL);
        // SAFETY: the adapter stays open, and the CNO is held.
        let code = unsafe {
            (adapter.library.exclusive().0.evd_create)(adapter.handle, len as i32, cno.handle, flags, &mut handle)
        };
        adapter.library.check(code, format_args!("create a dispatcher for {len} events"))?;
        Ok(Self { adapter, handle, _bell: cno.clone() })
    }

    /// Whether later events ring the CNO. For transfers that costs an interrupt each, and a thread's waking.
    pub fn set_ringing(&self, ringing: bool) {
        let dat = &self.adapter.library.functions;
        // SAFETY: the dispatcher is live, which is all that either call checks.
        unsafe { (if ringing { dat.evd_enable } else { dat.evd_disable })(self.handle) };
    }

    /// The next event's number, and the place of its data. A provider fills in only what that number calls for.
    #[inline]
    fn dequeue(&self, event: &mut MaybeUninit<Event>) -> Option<(u32, *const abi::EventData)> {
        let event = event.as_mut_ptr();
        // SAFETY: the dispatcher is live, and a successful call has stored the number.
        unsafe {
            let found = (self.adapter.library.functions.evd_dequeue)(self.handle, event) == abi::SUCCESS;
            found.then(|| ((*event).event_number, &raw const (*event).event_data))
        }
    }

    #[inline]
    pub fn next_completion(&self) -> Option<Completion> {
        let mut event = MaybeUninit::zeroed();
        loop {
            // A device names no operation in a failed receive, which the providers then take for an extension's.
            if let (abi::DTO_COMPLETION_EVENT | abi::IB_DTO_EVENT, data) = self.dequeue(&mut event)? {
                // SAFETY: the number says which member this is, and every cookie was posted as a number.
                let (data, cookie) = unsafe {
                    let data = (*data).dto_completion_event_data;
                    (data, data.user_cookie.as_64)
                };
                return Some(Completion { cookie, status: Status(data.status), len: data.transfered_length as usize });
            }
        }
    }

    /// `is_live` says whether an endpoint still exists. News of any other is dropped, as its data has been freed.
    pub fn next_news(&self, is_live: impl Fn(Handle) -> bool) -> Option<News> {
        let mut event = MaybeUninit::zeroed();
        loop {
            let (number, data) = self.dequeue(&mut event)?;
            if number == abi::CONNECTION_REQUEST_EVENT {
                // SAFETY: the number says which member this is, and the request is new.
                return Some(News::Request(unsafe {
                    Request::new(self.adapter, (*data).cr_arrival_event_data.cr_handle)
                }));
            }
            // SAFETY: any bytes will do for it, and it is used only for the numbers that come with this member.
            let abi::ConnectionData { ep_handle: endpoint, private_data_size, private_data } =
                unsafe { (*data).connect_event_data };
            // SAFETY: the provider keeps that many bytes in the endpoint, which is live.
            let data = || unsafe { copy_private_data(private_data, private_data_size) };
            return Some(match number {
                _ if !is_live(endpoint) => continue,
                abi::CONNECTION_EVENT_ESTABLISHED => News::Established(endpoint, data()),
                abi::CONNECTION_EVENT_PEER_REJECTED => News::Rejected(endpoint, data()),
                abi::CONNECTION_EVENT_NON_PEER_REJECTED => News::Refused(endpoint),
                abi::CONNECTION_EVENT_TIMED_OUT | abi::CONNECTION_EVENT_UNREACHABLE => News::Unanswered(endpoint),
                abi::CONNECTION_EVENT_DISCONNECTED => News::Disconnected(endpoint),
                abi::CONNECTION_EVENT_BROKEN | abi::CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR => News::Broken(endpoint),
                _ => continue,
            });
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        // SAFETY: the handle is not used again, and the provider refuses while anything still reports to it.
        self.adapter.library.free(|dat| unsafe { (dat.evd_free)(self.handle) });
    }
}
