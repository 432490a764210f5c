//! The states of a queue pair, and the attributes that each step between them needs and allows.

use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Outcome;
use crate::commands::{CORE_IN, CORE_OUT};
use crate::describe::{MAX_RD_ATOMIC, MTU_CODE, PARTITION_KEYS};
use crate::events::Event;
use crate::fabric::{Fabric, Owner};
use crate::ioctl::Request;
use crate::keys::{REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use crate::pace::Pace;
use crate::receive::Cursor;

const REMOTE_ACCESS: u32 = REMOTE_READ | REMOTE_WRITE | REMOTE_ATOMIC;

/// From `enum ibv_qp_state`.
#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Reset = 0,
    Init = 1,
    ReadyToReceive = 2,
    ReadyToSend = 3,
    Error = 6,
}

// From `enum ibv_qp_attr_mask`.
const STATE: u32 = 1;
const CURRENT_STATE: u32 = 1 << 1;
const ACCESS: u32 = 1 << 3;
const PKEY: u32 = 1 << 4;
const PORT: u32 = 1 << 5;
const QKEY: u32 = 1 << 6;
const PATH: u32 = 1 << 7;
const PATH_MTU: u32 = 1 << 8;
const TIMEOUT: u32 = 1 << 9;
const RETRY: u32 = 1 << 10;
const RNR_RETRY: u32 = 1 << 11;
const RQ_PSN: u32 = 1 << 12;
const RD_ATOMIC: u32 = 1 << 13;
const RNR_TIMER: u32 = 1 << 15;
const SQ_PSN: u32 = 1 << 16;
const DEST_RD_ATOMIC: u32 = 1 << 17;
const DEST_QP: u32 = 1 << 20;

/// `ib_uverbs_qp_dest`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Path {
    pub gid: [u8; 16],
    _flow_label: u32,
    pub lid: u16,
    _reserved: u16,
    source_gid: u8,
    _hops_and_class: [u8; 2],
    pub service_level: u8,
    _path_bits_and_rate: [u8; 2],
    pub is_global: u8,
    port: u8,
}

/// `ib_uverbs_modify_qp`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Attributes {
    pub path: Path,
    _alternate: Path,
    handle: u32,
    mask: u32,
    pub qkey: u32,
    /// Both sequence numbers advance by one a message, which is enough to tell whether two ends agree.
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp: u32,
    pub access: u32,
    pub pkey_index: u16,
    _alternate_pkey: u16,
    state: u8,
    _current_state: u8,
    pub mtu: u8,
    _migration_and_drain: [u8; 2],
    rd_atomic: u8,
    pub dest_rd_atomic: u8,
    pub rnr_timer: u8,
    port: u8,
    pub timeout: u8,
    pub retry: u8,
    pub rnr_retry: u8,
    _rest: [u8; 4],
}

/// The attributes that a step requires, and those that it also allows.
fn rule(reliable: bool, from: State, to: State) -> Option<(u32, u32)> {
    use State::*;
    Some(match (reliable, from, to) {
        (_, _, Reset) | (_, Init | ReadyToReceive | ReadyToSend | Error, Error) => (0, 0),
        (true, Reset, Init) => (PKEY | PORT | ACCESS, 0),
        (true, Init, Init) => (0, PKEY | PORT | ACCESS),
        (true, Init, ReadyToReceive) => {
            (PATH | PATH_MTU | DEST_QP | RQ_PSN | DEST_RD_ATOMIC | RNR_TIMER, ACCESS | PKEY)
        }
        (true, ReadyToReceive, ReadyToSend) => {
            (TIMEOUT | RETRY | RNR_RETRY | SQ_PSN | RD_ATOMIC, CURRENT_STATE | ACCESS | RNR_TIMER)
        }
        (true, ReadyToSend, ReadyToSend) => (0, CURRENT_STATE | ACCESS | RNR_TIMER),
        (false, Reset, Init) => (PKEY | PORT | QKEY, 0),
        (false, Init, Init) => (0, PKEY | PORT | QKEY),
        (false, Init, ReadyToReceive) => (0, PKEY | QKEY),
        (false, ReadyToReceive, ReadyToSend) => (SQ_PSN, CURRENT_STATE | QKEY),
        (false, ReadyToSend, ReadyToSend) => (0, CURRENT_STATE | QKEY),
        _ => return None,
    })
}

impl Attributes {
    /// Takes the fields that `new.mask` names, if the device can honour them.
    fn merged(mut self, new: &Self) -> Option<Self> {
        macro_rules! take {
            ($($bit:ident $field:ident $(if $valid:expr)?;)*) => {$(
                if new.mask & $bit != 0 {
                    $($valid.then_some(())?;)?
                    self.$field = new.$field;
                }
            )*};
        }
        take! {
            ACCESS access;
            PKEY pkey_index if new.pkey_index < PARTITION_KEYS;
            PORT port if new.port == 1;
            QKEY qkey;
            PATH path if new.path.port == 1 && (new.path.is_global == 0 || new.path.source_gid == 0);
            PATH_MTU mtu if (1..=MTU_CODE).contains(&new.mtu);
            TIMEOUT timeout if new.timeout < 32;
            RETRY retry if new.retry < 8;
            RNR_RETRY rnr_retry if new.rnr_retry < 8;
            RQ_PSN rq_psn;
            RD_ATOMIC rd_atomic if new.rd_atomic <= MAX_RD_ATOMIC;
            RNR_TIMER rnr_timer if new.rnr_timer < 32;
            SQ_PSN sq_psn;
            DEST_RD_ATOMIC dest_rd_atomic if new.dest_rd_atomic <= MAX_RD_ATOMIC;
            DEST_QP dest_qp if new.dest_qp < 1 << 24;
        }
        Some(self)
    }
}

impl Fabric {
    pub fn modify_qp(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        use State::*;
        let new: Attributes = request.input(CORE_IN);
        let id = self.qps.claim(caller, new.handle.into())?;
        let qp = &mut self.qps[id];
        let named =
            [Reset, Init, ReadyToReceive, ReadyToSend, Error].into_iter().find(|&state| state as u8 == new.state);
        let to = if new.mask & STATE == 0 { qp.state } else { named.ok_or(Errno::INVAL)? };
        let (required, allowed) = rule(qp.reliable, qp.state, to).ok_or(Errno::INVAL)?;
        if new.mask & required != required || new.mask & !(required | allowed | STATE) != 0 {
            return Err(Errno::INVAL);
        }
        let grants = |state, access| matches!(state, ReadyToReceive | ReadyToSend) && access & REMOTE_ACCESS != 0;
        let had_granted = grants(qp.state, qp.attributes.access);
        qp.attributes = qp.attributes.merged(&new).ok_or(Errno::INVAL)?;
        self.ledger.counters.access_grants += u64::from(!had_granted && grants(to, qp.attributes.access));
        match to {
            Error => {
                self.break_qp(id, None);
                self.run(id);
            }
            Reset => {
                (qp.rung, qp.done, qp.stall, qp.own_ring.cursor) = (0, 0, None, Cursor::default());
                (qp.state, qp.attributes, qp.pace) = (Reset, Attributes::new_zeroed(), Pace::default());
            }
            _ => qp.state = to,
        }
        Ok(())
    }

    /// Moves a queue pair to the error state, and has its process flush it.
    pub fn break_qp(&mut self, id: u32, cause: Option<Event>) {
        let qp = &mut self.qps[id];
        if qp.state == State::Error {
            return;
        }
        qp.state = State::Error;
        for event in cause.into_iter().chain((qp.srq != 0).then_some(Event::LastWqeReached)) {
            qp.events.raise(event);
        }
        self.qps.owner(id).process.wake();
    }

    /// Answers with an `ib_uverbs_query_qp_resp`, whose capacities libmlx5 fills in.
    pub fn query_qp(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let [_, _, handle]: [u32; 3] = request.input(CORE_IN);
        let qp = &self.qps[self.qps.claim(caller, handle.into())?];
        let (state, a) = (qp.state as u8, &qp.attributes);
        let response: [&[u8]; 6] = [
            a.path.as_bytes(),
            &[0; size_of::<Path>() + 20],
            &[a.qkey, a.rq_psn, a.sq_psn, a.dest_qp, a.access].map(u32::to_ne_bytes).concat(),
            &[a.pkey_index, 0].map(u16::to_ne_bytes).concat(),
            &[state, state, a.mtu, 0, 0, a.rd_atomic, a.dest_rd_atomic],
            &[a.rnr_timer, a.port, a.timeout, a.retry, a.rnr_retry],
        ];
        request.reply(CORE_OUT, &response.concat()[..]);
        Ok(())
    }
}
