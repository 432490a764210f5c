//! When a request runs. By default that is during its doorbell; a latency, a port's rate or stepping make it later.

use rustix::time::{ClockId, clock_gettime};

use crate::fabric::Fabric;
use crate::send::Halt;
use crate::shared;

/// How far a send queue may run. Times are those of `now`.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    /// The blocks whose latency is over.
    pub released: u16,
    /// The blocks that are released next, and when.
    next: Option<(u16, u64)>,
    /// When the port will have moved the bytes of the oldest request.
    moved_at: Option<u64>,
}

impl Pace {
    /// Whether only time keeps a request from running.
    pub fn is_waiting(&self) -> bool {
        self.next.is_some() || self.moved_at.is_some()
    }

    pub fn request_ended(&mut self) {
        self.moved_at = None;
    }
}

/// Nanoseconds, on a clock that all processes share.
fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl Fabric {
    /// Releases the requests whose latency is over.
    pub fn release(&mut self, id: u32) {
        let (settings, process) = (&self.ledger.settings, self.qps.owner(id).process);
        let (latency, qp) = (u64::from(settings.latency) * 1000, &mut self.qps[id]);
        if self.is_stepped {
            return;
        }
        if latency == 0 {
            qp.pace.released = qp.rung;
        }
        if let Some((blocks, _)) = qp.pace.next.take_if(|(_, due)| *due <= now()) {
            qp.pace.released = blocks;
        }
        if qp.pace.next.is_none() && qp.pace.released != qp.rung {
            qp.pace.next = Some((qp.rung, now() + latency));
            process.wake();
        }
    }

    /// Holds the oldest request until its port has had the time to move `length` bytes, after those of its other QPs.
    pub fn await_port(&mut self, id: u32, length: u64) -> Result<(), Halt> {
        let owner = self.qps.owner(id);
        let Some(time) = (length * 1_000_000).checked_div(self.device(owner).delivers.into()) else { return Ok(()) };
        let port = &mut self.ports[usize::from(owner.device)];
        let moved_at = *self.qps[id].pace.moved_at.get_or_insert_with(|| {
            owner.process.wake();
            port.busy_until = port.busy_until.max(now()) + time;
            port.busy_until
        });
        if moved_at <= now() { Ok(()) } else { Err(Halt::Late) }
    }
}

/// Carries out every request that has been posted, and from now on no other. Returns how many QPs had any.
#[unsafe(no_mangle)]
extern "C" fn connectx_step() -> u32 {
    let mut fabric = shared::lock();
    fabric.is_stepped = true;
    let mut busy = 0;
    for id in fabric.qps.select(|_, _| true) {
        let rung = fabric.send_record(id);
        let qp = &mut fabric.qps[id];
        busy += u32::from(qp.done != rung);
        qp.rung = rung;
        qp.pace.released = rung;
        fabric.run(id);
    }
    busy
}

/// Gives a C program the doorbells, the RDMA reads and the registrations so far.
#[unsafe(no_mangle)]
extern "C" fn connectx_counts(counts: &mut [u64; 3]) {
    let counters = shared::lock().ledger.counters;
    *counts = [counters.doorbells, counters.reads, counters.registrations];
}
