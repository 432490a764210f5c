//! Making and destroying queues. libmlx5 allocates their memory, and the commands say where it is.
//!
//! Attribute numbers are positions in the `uverbs_attrs_*` enums of `rdma/ib_user_ioctl_cmds.h`.

use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::Outcome;
use crate::completion::CompletionQueue;
use crate::describe::{MAX_CQE, MAX_RECEIVE_WQE};
use crate::events::{ASYNC_RECORD, COMPLETION_RECORD, Source};
use crate::fabric::{Fabric, Owner};
use crate::interpose::{self, Role};
use crate::ioctl::{DRIVER_IN, DRIVER_OUT, Request};
use crate::pace::Pace;
use crate::receive::{Cursor, Ring};
use crate::send::Stall;
use crate::transitions::{Attributes, State};
use crate::wqe::BLOCK;

#[derive(Clone, Copy)]
pub struct QueuePair {
    pub reliable: bool,
    pub pd: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    /// 0 if `own_ring` takes the receives.
    pub srq: u32,
    pub own_ring: Ring,
    /// The slot of the only page on which its doorbell counts.
    pub page: usize,
    pub user_index: u32,
    /// Whether short receives, and short reads, arrive inside their completions.
    pub scatters_receives: bool,
    pub scatters_reads: bool,
    pub events: Source,
    pub state: State,
    pub attributes: Attributes,
    pub send_buffer: u64,
    pub send_record: u64,
    pub send_blocks: u32,
    /// Counts of 64-byte blocks: announced by a doorbell, and carried out.
    pub rung: u16,
    pub done: u16,
    pub pace: Pace,
    pub stall: Option<Stall>,
    pub has_received: bool,
    pub has_moved_bulk: bool,
}

/// `mlx5_ib_create_cq`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct NewCq {
    buffer: u64,
    record: u64,
    entry_size: u32,
    compressed: u8,
    _format: u8,
    _flags: u16,
    page: u16,
    _reserved: [u16; 3],
}

/// The start of `mlx5_ib_create_qp`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct NewQp {
    buffer: u64,
    record: u64,
    send_blocks: u32,
    receives: u32,
    receive_shift: u32,
    flags: u32,
    user_index: u32,
    page: u32,
}

impl Fabric {
    fn async_source(&self, caller: Owner, cookie: u64) -> Source {
        Source::new(self.contexts[caller.context].events, cookie)
    }

    pub fn create_cq(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        const IGNORE_OVERRUN: u64 = 2;
        let [entries, cookie, vector, flags] = [1, 2, 4, 5].map(|id| request.value(id));
        let new: NewCq = request.input(DRIVER_IN);
        if flags & !IGNORE_OVERRUN != 0 || new.compressed != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        if entries > MAX_CQE.into() || vector != 0 {
            return Err(Errno::INVAL);
        }
        let channel = match request.optional(3).map(|fd| interpose::role(fd as i32)) {
            None => 0,
            Some(Some((Role::Channel(channel), _))) => channel,
            Some(_) => return Err(Errno::BADF),
        };
        let entries = (entries as u32 + 1).next_power_of_two();
        let cq = CompletionQueue {
            buffer: new.buffer,
            record: new.record,
            entries,
            entry_size: new.entry_size,
            page: new.page.into(),
            ignores_overrun: flags != 0,
            completions: Source::new(channel, cookie),
            errors: self.async_source(caller, cookie),
            progress: Default::default(),
        };
        self.check_locked_memory(caller, (entries * new.entry_size).into())?;
        let id = self.cqs.insert(caller, cq)?;
        self.counters().live.completion_queues += 1;
        self.count_pin();
        request.reply_handle(0, id);
        request.reply(6, &(entries - 1));
        request.reply(DRIVER_OUT, &id);
        Ok(())
    }

    pub fn destroy_cq(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let id = self.cqs.claim(caller, request.value(0))?;
        if self.qps.any(|qp| qp.send_cq == id || qp.receive_cq == id) {
            return Err(Errno::BUSY);
        }
        let cq = self.cqs[id];
        self.cqs.remove(id);
        self.counters().live.completion_queues -= 1;
        request.reply(1, &[cq.completions.retire(COMPLETION_RECORD), cq.errors.retire(ASYNC_RECORD)]);
        Ok(())
    }

    pub fn create_srq(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let pd = self.domains.claim(caller, request.value(1))?;
        let [receives, segments, kind] = [5, 6, 9].map(|id| request.value(id) as u32);
        let [buffer, record]: [u64; 2] = request.input(DRIVER_IN);
        let (entries, stride) = ((receives + 1).next_power_of_two(), (16 + 16 * segments.max(1)).next_power_of_two());
        if kind != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        if stride as usize > MAX_RECEIVE_WQE {
            return Err(Errno::INVAL);
        }
        let ring = Ring { pd, buffer, record, entries, stride, linked: true, cursor: Cursor::default() };
        self.check_locked_memory(caller, (entries * stride).into())?;
        let id = self.srqs.insert(caller, ring)?;
        self.counters().live.shared_queues += 1;
        self.count_pin();
        request.reply_handle(0, id);
        request.reply(11, &(entries - 1));
        request.reply(12, &segments);
        request.reply(DRIVER_OUT, &id);
        Ok(())
    }

    pub fn destroy_srq(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let id = self.srqs.claim(caller, request.value(0))?;
        if self.qps.any(|qp| qp.srq == id) {
            return Err(Errno::BUSY);
        }
        self.srqs.remove(id);
        self.counters().live.shared_queues -= 1;
        request.reply(1, &0u32);
        Ok(())
    }

    pub fn create_qp(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        const SIGNAL_ALL: u64 = 1 << 12;
        const SCATTER: u32 = 1 << 1;
        const ALWAYS_SCATTER: u32 = 1 << 8;
        let reliable = match request.value(9) {
            2 => true,
            4 => false,
            _ => return Err(Errno::OPNOTSUPP),
        };
        let new: NewQp = request.input(DRIVER_IN);
        let pd = self.domains.claim(caller, request.value(2))?;
        let (record, entries, stride) = (new.record, new.receives, 1 << new.receive_shift);
        let scatters = reliable && new.flags & SCATTER != 0;
        let qp = QueuePair {
            reliable,
            pd,
            send_cq: self.cqs.claim(caller, request.value(4))?,
            receive_cq: self.cqs.claim(caller, request.value(5))?,
            srq: request.optional(3).map_or(Ok(0), |srq| self.srqs.claim(caller, srq))?,
            own_ring: Ring {
                pd,
                buffer: new.buffer,
                record,
                entries,
                stride,
                linked: false,
                cursor: Cursor::default(),
            },
            page: new.page as usize,
            user_index: new.user_index,
            scatters_receives: scatters,
            scatters_reads: scatters && (request.value(10) & SIGNAL_ALL != 0 || new.flags & ALWAYS_SCATTER != 0),
            events: self.async_source(caller, request.value(7)),
            state: State::Reset,
            attributes: Attributes::new_zeroed(),
            send_buffer: new.buffer + u64::from(entries * stride),
            send_record: record + 4,
            send_blocks: new.send_blocks,
            rung: 0,
            done: 0,
            pace: Pace::default(),
            stall: None,
            has_received: false,
            has_moved_bulk: false,
        };
        self.check_locked_memory(caller, u64::from(new.send_blocks) * BLOCK as u64)?;
        let on_device = self.qps.iter().filter(|(_, owner, _)| owner.device == caller.device).count();
        if on_device >= self.device(caller).max_qp as usize {
            return Err(Errno::NOMEM);
        }
        let id = self.qps.insert(caller, qp)?;
        let counters = self.counters();
        counters.live.queue_pairs += 1;
        counters.most_queue_pairs = counters.most_queue_pairs.max(counters.live.queue_pairs);
        self.count_pin();
        let capacities: [u32; 5] = request.input(8);
        request.reply_handle(0, id);
        request.reply(13, &capacities);
        request.reply(14, &id);
        request.reply(DRIVER_OUT, &());
        Ok(())
    }

    pub fn destroy_qp(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let id = self.qps.claim(caller, request.value(0))?;
        let QueuePair { events, state, srq, has_received, .. } = self.qps[id];
        self.qps.remove(id);
        self.counters().live.queue_pairs -= 1;
        let read = events.retire(ASYNC_RECORD);
        let is_undrained = state == State::Error && srq != 0 && has_received && read < events.sent();
        self.counters().undrained_queue_pairs += u64::from(is_undrained);
        request.reply(1, &read);
        Ok(())
    }
}
