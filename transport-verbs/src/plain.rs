//! The data path through libibverbs.

use std::collections::VecDeque;
use std::io;
use std::mem::MaybeUninit;

use crate::sys::*;

use crate::ibv::{Cq, QKEY, QueuePair, Srq, blank, checked};
use crate::wr::{Completion, Local, Verb, Wr, WrId};

const RECEIVE: u64 = 1 << 32;
const BATCH: usize = 32;

/// Send WRs that wait to be posted as one chain.
#[derive(Default)]
pub struct Sends(Vec<(ibv_send_wr, [ibv_sge; 2])>);

// SAFETY: the pointers are those of the rail that owns it.
unsafe impl Send for Sends {}

/// The same for receive WRs.
#[derive(Default)]
pub struct Receives(Vec<(ibv_recv_wr, ibv_sge)>);

fn piece(local: Local) -> ibv_sge {
    ibv_sge { addr: local.start.expose_provenance() as u64, length: local.len as u32, lkey: local.key }
}

impl Sends {
    #[inline(always)]
    pub fn add(&mut self, wr_id: WrId, wr: Wr<'_>) {
        // SAFETY: it holds numbers and raw pointers.
        let mut request: ibv_send_wr = unsafe { blank() };
        let atomic = |to: crate::wr::Remote, compare_add, swap| wr_t {
            atomic: atomic_t { remote_addr: to.address, compare_add, swap, rkey: to.key },
        };
        let rdma = |to: crate::wr::Remote| wr_t { rdma: rdma_t { remote_addr: to.address, rkey: to.key } };
        (request.opcode, request.wr) = match wr.verb {
            Verb::Send | Verb::Gather(_) => (ibv_wr_opcode::IBV_WR_SEND, request.wr),
            Verb::Datagram(ah, remote_qpn) => {
                (ibv_wr_opcode::IBV_WR_SEND, wr_t { ud: ud_t { ah: ah.handle.raw(), remote_qpn, remote_qkey: QKEY } })
            }
            Verb::Write(to) => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, rdma(to)),
            Verb::Read(from) => (ibv_wr_opcode::IBV_WR_RDMA_READ, rdma(from)),
            Verb::FetchAdd(word, operand) => (ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(word, operand, 0)),
            Verb::CompareSwap(word, old, new) => (ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP, atomic(word, old, new)),
        };
        let second = if let Verb::Gather(second) = wr.verb { second } else { Local::NONE };
        (request.wr_id, request.num_sge) = (wr_id.into(), i32::from(wr.local.len > 0) + i32::from(second.len > 0));
        request.send_flags = (u32::from(wr.inline) * ibv_send_flags::IBV_SEND_INLINE.0)
            | (u32::from(wr.signalled) * ibv_send_flags::IBV_SEND_SIGNALED.0);
        self.0.push((request, [piece(wr.local), piece(second)]));
    }

    /// # Safety
    /// What the requests name stays valid until they have completed, or the QP is destroyed.
    #[inline(always)]
    pub unsafe fn post(&mut self, qp: &QueuePair) -> io::Result<()> {
        let mut first = std::ptr::null_mut();
        for (request, pieces) in self.0.iter_mut().rev() {
            (request.next, request.sg_list) = (first, pieces.as_mut_ptr());
            first = request;
        }
        // SAFETY: the caller's promise, and the chain lies in the list.
        let code = unsafe { ibv_post_send(qp.raw.raw(), first, &mut std::ptr::null_mut()) };
        self.0.clear();
        checked(code)
    }
}

impl Receives {
    #[inline(always)]
    pub fn add(&mut self, id: u16, buffer: Local) {
        let (next, sg_list) = (std::ptr::null_mut(), std::ptr::null_mut());
        self.0.push((ibv_recv_wr { wr_id: RECEIVE | u64::from(id), next, sg_list, num_sge: 1 }, piece(buffer)));
    }

    /// # Safety
    /// The buffers outlive every QP on the SRQ.
    pub unsafe fn post(&mut self, srq: &Srq) {
        let mut first = std::ptr::null_mut();
        for (request, piece) in self.0.iter_mut().rev() {
            (request.next, request.sg_list) = (first, piece);
            first = request;
        }
        // SAFETY: the caller's promise, and the chain lies in the list. The SRQ has room for every buffer, so the call
        // fails only with its device, and then so do the lanes' sends.
        unsafe { ibv_post_srq_recv(srq.raw.raw(), first, &mut std::ptr::null_mut()) };
        self.0.clear();
    }
}

#[inline(never)]
pub fn poll(cq: &Cq, out: &mut VecDeque<Completion>) -> bool {
    let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
    // SAFETY: the CQ is alive and this worker's, and the batch has that much room.
    let count = unsafe { ibv_poll_cq(cq.raw.raw(), BATCH as i32, batch.as_mut_ptr().cast()) };
    for entry in batch.iter().take(count.max(0) as usize).map(MaybeUninit::as_ptr) {
        // SAFETY: these fields are filled in for every completion, and the length for a receive that succeeded.
        out.push_back(unsafe {
            let (status, received) = ((*entry).status, (*entry).wr_id & RECEIVE != 0);
            let len = if received && status == 0 { (*entry).byte_len } else { 0 };
            Completion { queue_pair: (*entry).qp_num, status, id: (*entry).wr_id as u16, received, len, handled: 0 }
        });
    }
    count > 0
}

pub fn arm(cq: &Cq) -> bool {
    // SAFETY: the CQ is alive.
    unsafe { ibv_req_notify_cq(cq.raw.raw(), 0) == 0 }
}
