//! The direct path's test of itself, on a QP that is connected to itself.

use std::time::{Duration, Instant};

use weftline_core::{Error, ErrorKind, Result};

use crate::device::Device;
use crate::ibv::{Role, status_text};
use crate::outbox::{Outbox, RECORD_HEAD, first_record, kind};
use crate::rail::Rail;
use crate::wr::{Completion, Verb, Wr};

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);
/// The most that counts between two looks. A process that was stopped or starved has learnt nothing about the port.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// The outbox is dropped before its rail.
pub struct Mirror {
    pub outbox: Outbox,
    pub rail: Rail,
}

impl Mirror {
    pub fn new(device: &Device, mut rail: Rail) -> Result<Self> {
        let (qp, origin) = (rail.create_qp(device, Role::Messages)?, device.origins[0]);
        let attributes = device.attributes(device.mtu, device.reads, 0);
        let ah = device.create_ah(&origin, &origin.location)?;
        qp.handle.connect(&ah, qp.handle.number, &attributes, attributes.every_access())?;
        Ok(Self { outbox: Outbox::new(qp), rail })
    }

    /// The next receive, or with `received` false the next completion of any kind.
    pub fn next(&mut self, received: bool) -> Result<Completion> {
        self.next_with(received, std::thread::yield_now)
    }

    /// Calls `pause` after each look that finds nothing.
    pub(super) fn next_with(&mut self, received: bool, mut pause: impl FnMut()) -> Result<Completion> {
        let (mut waited, mut looked) = (Duration::ZERO, Instant::now());
        while waited < TIMEOUT {
            match self.rail.pending.pop_front() {
                Some(done) if done.status != 0 => {
                    return Err(failure(format!("a request completed with {}", status_text(done.status))));
                }
                Some(done) if done.received || !received => return Ok(done),
                Some(done) => _ = self.outbox.completed(&mut self.rail, done.id),
                None if self.rail.pull() => {}
                None => pause(),
            }
            let before = std::mem::replace(&mut looked, Instant::now());
            waited += (looked - before).min(LONGEST_GAP);
        }
        Err(failure(format!("nothing came back in {TIMEOUT:?}")))
    }

    /// Sends `len` bytes in all, and checks what arrives.
    pub fn echo(&mut self, len: usize) -> Result<()> {
        let message: Vec<u8> = (RECORD_HEAD..len).map(|at| (at * 7 + len) as u8).collect();
        let room =
            self.outbox.reserve(&mut self.rail, message.len()).ok_or_else(|| failure("there was no room".into()))?;
        room.copy_from_slice(&message);
        self.outbox.commit(kind::FRAME, message.len());
        self.outbox.post(&mut self.rail);
        let done = self.next(true)?;
        // SAFETY: the buffer is recycled afterwards.
        let record = first_record(unsafe { self.rail.unhandled(&done) });
        let right = record.is_some_and(|record| record.kind == kind::FRAME && record.bytes == message);
        self.outbox.credits.deposit(1);
        self.rail.recycle(done.id);
        self.rail.refill();
        right.then_some(()).ok_or_else(|| failure(format!("a message of {len} bytes came back changed")))
    }
}

fn failure(why: String) -> Error {
    Error::new(ErrorKind::Unavailable, why)
}

/// Sends a message that comes back in its completion, one of several blocks and one from a buffer, and reads through
/// the flush key.
pub fn prove(device: &Device) -> Result<()> {
    device.mlx5.iter().try_for_each(|extras| extras.registers.clone().map(drop))?;
    let mut mirror = Mirror::new(device, Rail::with_receives(device, 4)?)?;
    [16, 200, 1000].into_iter().try_for_each(|len| mirror.echo(len))?;
    let wr = Wr { verb: Verb::Read(device.flush), local: mirror.rail.scratch(), inline: false, signalled: true };
    // SAFETY: the QP has room, and is destroyed before the scratch buffer.
    let wr_id = unsafe { mirror.rail.post(&mut mirror.outbox.qp, wr) };
    mirror.rail.ring(&mut mirror.outbox.qp).map_err(|cause| Error::system("post a read", cause))?;
    while mirror.next(false)?.id != wr_id {}
    Ok(())
}
