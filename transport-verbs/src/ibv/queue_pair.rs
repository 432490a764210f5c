//! Making queue pairs, and taking them through their states.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::sys::ibv_qp_attr_mask as Mask;
use crate::sys::*;
use weftline_core::{Error, ErrorKind, Result};

use super::{Adapter, Cq, Owned, Srq, blank, checked};

/// Keeps the datagrams of other programs out.
pub const QKEY: u32 = 0x1e_f7_11_e1;
/// A send that finds no receive is tried again after 0.64 ms, for as long as the peer's device says that it lives.
const RECEIVER_PAUSE: u8 = 12;
const WHILE_ALIVE: u8 = 7;

/// What a queue pair is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Sets up the others.
    Datagrams,
    Messages,
    /// Carries our reads, writes and atomics.
    Initiator,
    /// Serves the peer's.
    Responder,
}

/// An AH: the route to a peer's port.
pub struct AddressHandle {
    pub attributes: ibv_ah_attr,
    pub handle: Owned<ibv_ah>,
    _adapter: Arc<Adapter>,
}

impl AddressHandle {
    /// On Ethernet this blocks until the kernel knows the next hop's link address; see `neighbor`.
    pub fn new(adapter: &Arc<Adapter>, mut attributes: ibv_ah_attr) -> Result<Self> {
        // SAFETY: the adapter is kept.
        let handle = unsafe { Owned::new(ibv_create_ah(adapter.domain.raw(), &mut attributes), ibv_destroy_ah) };
        let handle = handle.map_err(|cause| adapter.error("create an address handle", cause))?;
        Ok(Self { attributes, handle, _adapter: adapter.clone() })
    }
}

/// The attributes of a reliable connection's QP.
#[derive(Clone, Copy)]
pub struct RcAttributes {
    pub mtu: ibv_mtu::Type,
    /// The first packet number, each way.
    pub sequence: u32,
    /// Reads and atomics in flight, each way.
    pub reads: u8,
    /// The timeout is 4.096 us times two to this power.
    pub timeout: u8,
    pub retries: u8,
    pub atomics: bool,
}

impl RcAttributes {
    /// All that a responder can serve.
    pub fn every_access(&self) -> ibv_access_flags {
        let atomics = if self.atomics { ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC } else { ibv_access_flags(0) };
        ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ | atomics
    }
}

pub struct QueuePair {
    pub raw: Owned<ibv_qp>,
    pub number: u32,
    pub max_inline: usize,
    /// Whether a send may have two parts.
    pub can_gather: bool,
    port: u8,
    pkey_index: u16,
    /// Set by its last-WQE event.
    is_drained: Arc<AtomicBool>,
    cq: Arc<Cq>,
    _srq: Arc<Srq>,
}

/// `ENOMEM` does not say whether the adapter's QPs or the locked memory have run out.
#[cold]
fn no_queue_pair(adapter: &Adapter, cause: std::io::Error) -> Error {
    let limits = super::extended::query_device(&adapter.context);
    let Some(limits) = limits.ok().filter(|_| cause.raw_os_error() == Some(libc::ENOMEM)) else {
        return adapter.error("create a queue pair", cause);
    };
    let mut message = format!(
        "cannot create a queue pair on {}: {cause}; all processes together may have {} (max_qp)",
        adapter.name, limits.orig_attr.max_qp
    );
    message.extend(super::lock_limit().map(|limit| format!(", and `ulimit -l` is {limit} bytes")));
    Error::new(ErrorKind::Limit, message)
}

impl QueuePair {
    /// A reliable QP is left ready to `connect`, and a datagram QP ready to use.
    ///
    /// # Safety
    /// `domain` is the adapter's or a child of it, and outlives the QP.
    pub unsafe fn new(
        (cq, srq): (&Arc<Cq>, &Arc<Srq>),
        domain: *mut ibv_pd,
        (port, pkey_index): (u8, u16),
        role: Role,
        depth: usize,
    ) -> Result<Self> {
        let is_drained = Arc::new(AtomicBool::new(false));
        // SAFETY: the caller's promise, and the queues and the flag are kept.
        let attempt = |parts: u32, inline: u32| unsafe {
            let mut wanted: ibv_qp_init_attr = blank();
            (wanted.send_cq, wanted.recv_cq) = (cq.raw.raw(), cq.raw.raw());
            wanted.qp_context = Arc::as_ptr(&is_drained).cast_mut().cast();
            wanted.qp_type = if role == Role::Datagrams { ibv_qp_type::IBV_QPT_UD } else { ibv_qp_type::IBV_QPT_RC };
            wanted.srq = srq.raw.raw();
            (wanted.cap.max_send_wr, wanted.cap.max_send_sge, wanted.cap.max_inline_data) =
                (depth as u32, parts, inline);
            let raw = Owned::new(ibv_create_qp(domain, &mut wanted), ibv_destroy_qp)?;
            Ok(((*raw.raw()).qp_num, raw, inline as usize, parts > 1))
        };
        // These fill requests of 256 and 128 bytes. No call says how much a device takes.
        let inline = if matches!(role, Role::Messages | Role::Initiator) { 220 } else { 0 };
        let parts = if role == Role::Messages { 2 } else { 1 };
        let made = attempt(parts, inline).or_else(|_| attempt(parts, inline.min(92))).or_else(|_| attempt(1, 0));
        let (number, raw, max_inline, can_gather) = made.map_err(|cause| no_queue_pair(&cq.adapter, cause))?;
        let qp = Self {
            raw,
            number,
            max_inline,
            can_gather,
            port,
            pkey_index,
            is_drained,
            cq: cq.clone(),
            _srq: srq.clone(),
        };
        if role == Role::Datagrams {
            qp.start_datagrams()?;
        } else {
            let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
            qp.modify(ibv_qp_state::IBV_QPS_INIT, mask, |to| (to.port_num, to.pkey_index) = (port, pkey_index))?;
        }
        Ok(qp)
    }

    fn modify(&self, state: ibv_qp_state::Type, mask: Mask, fill: impl FnOnce(&mut ibv_qp_attr)) -> Result<()> {
        // SAFETY: the structure holds numbers, and the QP is alive.
        let code = unsafe {
            let mut attributes: ibv_qp_attr = blank();
            attributes.qp_state = state;
            fill(&mut attributes);
            ibv_modify_qp(self.raw.raw(), &mut attributes, (mask | Mask::IBV_QP_STATE).0.cast_signed())
        };
        let name = ["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][state as usize];
        checked(code).map_err(|cause| self.cq.adapter.error(&format!("take a queue pair to {name}"), cause))
    }

    fn start_datagrams(&self) -> Result<()> {
        let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
        self.modify(ibv_qp_state::IBV_QPS_INIT, mask, |to| {
            (to.port_num, to.pkey_index, to.qkey) = (self.port, self.pkey_index, QKEY)
        })?;
        self.modify(ibv_qp_state::IBV_QPS_RTR, Mask(0), |_| {})?;
        self.modify(ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN, |_| {})
    }

    /// Makes a datagram QP work again after an error, with an empty queue and the number that peers know.
    pub fn restart_datagrams(&self) -> Result<()> {
        self.modify(ibv_qp_state::IBV_QPS_RESET, Mask(0), |_| {})?;
        self.start_datagrams()
    }

    /// `access` is what the peer's requests on this connection may do.
    pub fn connect(
        &self,
        ah: &AddressHandle,
        remote: u32,
        attributes: &RcAttributes,
        access: ibv_access_flags,
    ) -> Result<()> {
        let mask = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        let mask = mask | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER | Mask::IBV_QP_ACCESS_FLAGS;
        self.modify(ibv_qp_state::IBV_QPS_RTR, mask, |to| {
            (to.ah_attr, to.path_mtu, to.dest_qp_num) = (ah.attributes, attributes.mtu, remote & 0xff_ffff);
            (to.rq_psn, to.max_dest_rd_atomic) = (attributes.sequence & 0xff_ffff, attributes.reads);
            (to.min_rnr_timer, to.qp_access_flags) = (RECEIVER_PAUSE, access.0);
        })?;
        let mask = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY | Mask::IBV_QP_SQ_PSN;
        self.modify(ibv_qp_state::IBV_QPS_RTS, mask | Mask::IBV_QP_MAX_QP_RD_ATOMIC, |to| {
            (to.timeout, to.retry_cnt, to.rnr_retry) = (attributes.timeout, attributes.retries, WHILE_ALIVE);
            (to.sq_psn, to.max_rd_atomic) = (attributes.sequence & 0xff_ffff, attributes.reads);
        })
    }

    /// Changes what the peer's requests on a connection may do.
    pub fn set_access(&self, access: ibv_access_flags) -> Result<()> {
        self.modify(ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_ACCESS_FLAGS, |to| to.qp_access_flags = access.0)
    }

    /// Whether the device has said that this halted QP will complete no further receive.
    pub fn is_drained(&self) -> bool {
        // Pairs with the store in `Adapter::read_events`.
        self.is_drained.load(Ordering::Acquire)
    }

    /// Stops it taking or sending anything more.
    pub fn halt(&self) {
        // It fails only for a device that is gone, and so has stopped.
        let _ = self.modify(ibv_qp_state::IBV_QPS_ERR, Mask(0), |_| {});
    }
}
