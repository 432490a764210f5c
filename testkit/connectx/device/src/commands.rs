//! Routes each kernel command. The numbers are those of `rdma/ib_user_ioctl_cmds.h` and `mlx5_user_ioctl_cmds.h`.

use rustix::io::Errno;
use weftline_connectx_ledger::Fault;

use crate::fabric::{Fabric, Owner};
use crate::ioctl::{DRIVER_IN, DRIVER_OUT, Request};
use crate::{Outcome, describe};

/// The input and output of an older `write` command, which libibverbs sends inside an `ioctl`.
pub const CORE_IN: u16 = 0;
pub const CORE_OUT: u16 = 1;

const DEVICE: u16 = 0;
const PD: u16 = 1;
const CQ: u16 = 3;
const QP: u16 = 4;
const SRQ: u16 = 5;
const MR: u16 = 7;
const ASYNC_EVENT: u16 = 16;
const DEVX: u16 = 0x1000;
const DEVX_OBJECT: u16 = 0x1001;
const UAR: u16 = 0x1008;

impl Fabric {
    pub fn command(&mut self, context: u32, request: &mut Request) -> Outcome {
        let caller = self.caller(context).ok_or(Errno::IO)?;
        match (request.object, request.method) {
            (CQ | QP | SRQ, 0) if self.port(caller).is_dead => Err(Errno::IO),
            (DEVICE, 0) => self.write_command(caller, request),
            (DEVICE, 2) => describe::port(self, caller, request),
            (DEVICE, 3) => self.get_context(caller, request),
            (DEVICE, 5) => describe::gid_table(caller, request),
            (DEVICE, 6) => describe::gid(caller, request),
            (PD, 0) => self.destroy_domain(caller, request.value(0)),
            (CQ, 0) => self.create_cq(caller, request),
            (CQ, 1) => self.destroy_cq(caller, request),
            (QP, 0) => self.create_qp(caller, request),
            (QP, 1) => self.destroy_qp(caller, request),
            (SRQ, 0) => self.create_srq(caller, request),
            (SRQ, 1) => self.destroy_srq(caller, request),
            (MR, 1) => self.destroy_key(caller, request.value(0)),
            (ASYNC_EVENT, 0) => {
                let (channel, fd) = self.open_channel(caller)?;
                self.contexts[context].events = channel;
                request.reply_handle(0, fd);
                Ok(())
            }
            (DEVX | DEVX_OBJECT, _) if !self.contexts[context].devx => Err(Errno::INVAL),
            (DEVX, 0x1000) => self.general_command(caller, request),
            (DEVX_OBJECT, 0x1000) => self.create_object(caller, request),
            (DEVX_OBJECT, 0x1001) => self.destroy_key(caller, request.value(0x1000)),
            (UAR, 0x1000) => self.create_page(caller, request),
            (UAR, 0x1001) => self.destroy_page(caller, request.value(0x1000)),
            _ => Err(Errno::PROTONOSUPPORT),
        }
    }

    fn write_command(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        const COMMAND: u16 = 2;
        const EXTENDED: u64 = 1 << 31;
        if request.length(CORE_IN) == 0 {
            // This answer to an empty command tells libibverbs that it never needs `write`.
            return Err(Errno::NOSPC);
        }
        match request.value(COMMAND) & !EXTENDED {
            1 => describe::device(self, caller, request),
            3 => {
                let id = self.domains.insert(caller, ())?;
                self.counters().live.domains += 1;
                request.reply(CORE_OUT, &id);
                request.reply(DRIVER_OUT, &id);
            }
            9 | 26 if self.port(caller).is_dead => return Err(Errno::IO),
            9 => self.register(caller, request)?,
            17 => request.reply(CORE_OUT, &self.open_channel(caller)?.1),
            25 => self.query_qp(caller, request)?,
            26 => self.modify_qp(caller, request)?,
            _ => return Err(Errno::OPNOTSUPP),
        }
        Ok(())
    }

    fn get_context(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let [_registers, _low_latency, flags]: [u32; 3] = request.input(DRIVER_IN);
        let devx = flags & 1 != 0;
        if devx && self.ledger.settings.has(Fault::NoDevx) {
            return Err(Errno::INVAL);
        }
        self.contexts[caller.context].devx = devx;
        describe::context(&self.ledger.settings, request);
        Ok(())
    }

    fn destroy_domain(&mut self, caller: Owner, handle: u64) -> Outcome {
        let id = self.domains.claim(caller, handle)?;
        if self.keys.any(|key| key.pd == id) || self.srqs.any(|srq| srq.pd == id) || self.qps.any(|qp| qp.pd == id) {
            return Err(Errno::BUSY);
        }
        self.domains.remove(id);
        self.counters().live.domains -= 1;
        Ok(())
    }
}
