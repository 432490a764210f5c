//! The direct path on ConnectX adapters: our own work requests and completions, on queues that libmlx5 has made.

mod bus;
mod completions;
mod doorbell;
mod in_place;
mod keys;
mod library;
mod proof;
mod receives;
mod ring;
mod sends;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::sys::ibv_pd;
pub use in_place::deliver_in_place;
pub use keys::Exported;
pub use receives::ReceiveQueue;
pub use sends::SendQueue;
use weftline_core::settings::Settings;
use weftline_core::transport::{Domain, Transport};
use weftline_core::{Error, ErrorKind, Result};

use self::bus::Hardware;
use self::completions::CompletionQueue;
use self::doorbell::{Doorbell, Registers};
use self::keys::Keys;
use self::library::Library;
use crate::device::Device;
use crate::devices::Opener;
use crate::discover::Listed;
use crate::ibv::{Adapter, Cq, QueuePair, Srq};
use crate::rail::NOBODY;
use crate::wr::Completion;
use crate::{VerbsDomain, WIRE_ID};

/// The transport `mlx5`. It takes the place of `verbs`, whose settings it reads, and drives any other
/// maker's ports as that does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mlx5;

impl Transport for Mlx5 {
    fn name(&self) -> &'static str {
        "mlx5"
    }

    fn wire_id(&self) -> u8 {
        WIRE_ID
    }

    fn open(&self, settings: &Settings) -> Result<Box<dyn Domain>> {
        let domain = VerbsDomain::open(self.name(), settings, Library::load()?)?;
        if domain.memory.0.devices.iter().all(|device| device.mlx5.is_none()) {
            return Err(Error::new(ErrorKind::Unavailable, "no port in use belongs to a ConnectX adapter"));
        }
        Ok(Box::new(domain))
    }
}

impl Opener for Library {
    fn open(&self, listed: Listed<'_>) -> Result<Arc<Adapter>> {
        listed.open(if self.drives(listed) { self.open_with_devx(listed) } else { std::ptr::null_mut() })
    }

    fn prepare(&self, device: &mut Device) {
        // SAFETY: an open context keeps its device.
        if !self.drives(Listed(unsafe { &*(*device.adapter.context.raw()).device })) {
            return;
        }
        let (keys, ordinary_flush) = (Keys::probe(*self, device), device.flush);
        device.flush = keys.flush().unwrap_or(ordinary_flush);
        device.mlx5 = Some(Extras { library: *self, registers: Registers::new(&device.adapter), keys });
        if let (Err(why), Some(extras)) = (proof::prove(device), &mut device.mlx5) {
            (extras.registers, device.flush) = (Err(why), ordinary_flush);
        }
    }
}

/// What a ConnectX port has beyond plain verbs.
pub struct Extras {
    library: Library,
    /// Or why the port is driven through plain verbs.
    registers: Result<Arc<Registers>>,
    pub keys: Keys,
}

impl Extras {
    pub fn facts(&self) -> [(&'static str, String); 3] {
        let (path, doorbells) = match &self.registers {
            Ok(registers) => ("direct".into(), registers.describe()),
            Err(why) => (format!("plain verbs, as the direct path failed its test: {why}"), "rung by libmlx5"),
        };
        [("data path", path), ("doorbells", doorbells.into()), ("exported keys", self.keys.outcome.to_string())]
    }

    /// Takes a worker's CQ over, if the direct path works.
    pub fn direct(&self, cq: &Cq) -> Option<Result<Direct>> {
        let (library, registers) = (self.library, self.registers.as_ref().ok()?);
        let completions = library.completions(cq).map(CompletionQueue::new);
        Some(completions.map(|completions| Direct { library, completions, ud_qp: NOBODY, doorbell: registers.take() }))
    }

    /// The same for an SRQ.
    pub fn receives(&self, srq: &Srq) -> Option<Result<ReceiveQueue>> {
        self.registers.is_ok().then(|| self.library.receives(srq).map(ReceiveQueue::new))
    }
}

/// A worker's direct path on one port. It is dropped after the QPs and before the queues that it is made on.
pub struct Direct {
    library: Library,
    completions: CompletionQueue,
    /// The number of the one QP whose receives come from the SRQ for datagrams.
    pub ud_qp: u32,
    doorbell: Doorbell,
}

// SAFETY: the queues are one worker's, and each ring is flushed before it returns, so the worker may change threads.
unsafe impl Send for Direct {}

impl Direct {
    /// Where its queue pairs are made.
    pub fn domain(&self) -> *mut ibv_pd {
        self.doorbell.domain()
    }

    pub fn describe(&self) -> &'static str {
        self.doorbell.describe()
    }

    pub fn attach(&mut self, qp: &QueuePair) -> Result<SendQueue> {
        let layout = self.library.qp(qp)?;
        self.doorbell.learn(layout.register)?;
        Ok(SendQueue::new(self.library, &layout, qp.number))
    }

    #[inline(always)]
    pub fn ring(&mut self, queue: &mut SendQueue) {
        // SAFETY: the queue was attached here, so this is its register, and it has just been posted on.
        unsafe { self.doorbell.ring(&mut Hardware, &queue.take_ring()) }
    }

    #[inline(always)]
    pub fn poll(
        &mut self,
        [messages, datagrams]: [&mut Option<ReceiveQueue>; 2],
        out: &mut VecDeque<Completion>,
    ) -> bool {
        let ud_qp = self.ud_qp;
        self.completions
            .poll(out, |qp, index| if qp == ud_qp { &mut *datagrams } else { &mut *messages }.as_mut()?.finish(index))
    }

    /// `events` have been taken since the last call.
    pub fn arm(&mut self, events: u32) {
        self.completions.arm(events);
    }
}
