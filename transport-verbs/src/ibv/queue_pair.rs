//! Making queue pairs, and taking them through their states.

use std::sync::Arc;

use crate::sys::ibv_qp_attr_mask as Mask;
use crate::sys::*;
use weftline_core::Result;

use super::{Adapter, Owned, Queues, blank, checked};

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
    /// On Ethernet the kernel finds the peer's link address here, which takes a second if nobody answers.
    pub fn new(adapter: &Arc<Adapter>, mut attributes: ibv_ah_attr) -> Result<Self> {
        // SAFETY: the adapter is kept.
        let handle = unsafe { Owned::new(ibv_create_ah(adapter.domain.raw(), &mut attributes), ibv_destroy_ah) };
        let handle = handle.map_err(|cause| adapter.error("find a way to the address", cause))?;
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

pub struct QueuePair {
    pub raw: Owned<ibv_qp>,
    pub number: u32,
    pub max_inline: usize,
    port: u8,
    pkey_index: u16,
    queues: Arc<Queues>,
}

impl QueuePair {
    /// A reliable QP is left ready to `connect`, and a datagram QP ready to use.
    ///
    /// # Safety
    /// `domain` is the adapter's or a child of it, and outlives the QP.
    pub unsafe fn new(
        queues: &Arc<Queues>,
        domain: *mut ibv_pd,
        (port, pkey_index): (u8, u16),
        role: Role,
        depth: usize,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, and the queues are kept.
        let attempt = |inline: u32| unsafe {
            let mut wanted: ibv_qp_init_attr = blank();
            (wanted.send_cq, wanted.recv_cq) = (queues.completions.raw(), queues.completions.raw());
            wanted.qp_type = if role == Role::Datagrams { ibv_qp_type::IBV_QPT_UD } else { ibv_qp_type::IBV_QPT_RC };
            wanted.srq = queues.receives.raw();
            (wanted.cap.max_send_wr, wanted.cap.max_send_sge, wanted.cap.max_inline_data) = (depth as u32, 1, inline);
            let raw = Owned::new(ibv_create_qp(domain, &mut wanted), ibv_destroy_qp)?;
            Ok(((*raw.raw()).qp_num, raw, inline as usize))
        };
        // These fill requests of 256 and 128 bytes. No call says how much a device takes.
        let inline = if matches!(role, Role::Messages | Role::Initiator) { 220 } else { 0 };
        let made = attempt(inline).or_else(|_| attempt(inline.min(92))).or_else(|_| attempt(0));
        let (number, raw, max_inline) = made.map_err(|cause| queues.adapter.error("create a queue pair", cause))?;
        let qp = Self { raw, number, max_inline, port, pkey_index, queues: queues.clone() };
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
        checked(code).map_err(|cause| self.queues.adapter.error(&format!("take a queue pair to {name}"), cause))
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

    pub fn connect(&self, ah: &AddressHandle, remote: u32, attributes: &RcAttributes) -> Result<()> {
        let mut access = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        if attributes.atomics {
            access |= ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC;
        }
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

    /// Stops it taking or sending anything more.
    pub fn halt(&self) {
        // It fails only for a device that is gone, and so has stopped.
        let _ = self.modify(ibv_qp_state::IBV_QPS_ERR, Mask(0), |_| {});
    }
}
