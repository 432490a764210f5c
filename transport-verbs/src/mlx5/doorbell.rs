//! BlueFlame registers, and who may ring which.
//!
//! A request is copied into a register in many stores, and those of two threads would mix. So ringing takes a
//! `&mut Register`, and there is one `Register` for each of the adapter's, which lies either with one worker or inside
//! the lock that the workers without one share. It holds the half that is next, and outlives its workers.
//!
//! A lock does not drain write-combining buffers, and neither does a change of thread. So each ring drains them
//! before it gives its borrow back.

use std::sync::Arc;

use crate::sys::ibv_pd;
use parking_lot::Mutex;
use weftline_core::{Error, ErrorKind, Result};

use super::bus::{self, Bus};
use super::library::RegisterLayout;
use super::sends::BLOCK;
use crate::ibv::Adapter;
use crate::ibv::extended::ThreadDomain;

/// Requests that have been written to a send queue.
pub struct Ring {
    pub record: *mut u32,
    /// The queue's count of blocks, these included.
    pub counter: u16,
    pub queue: *const u8,
    /// The queue's length in bytes, less one.
    pub mask: usize,
    /// The last request's offset, and its bytes if it is the only one. Several get a plain doorbell.
    pub last: usize,
    pub lone_len: usize,
    /// The QP's own view of its register.
    pub plain: *mut u8,
}

#[derive(Default)]
pub struct Register {
    /// Known from the first queue pair on.
    layout: Option<RegisterLayout>,
    next_half: usize,
}

// SAFETY: the pointer is the adapter's page, and whoever has the value has the register.
unsafe impl Send for Register {}

impl Register {
    pub(super) fn learn(&mut self, layout: RegisterLayout) -> Result<()> {
        let same = *self.layout.get_or_insert(layout) == layout;
        same.then_some(())
            .ok_or_else(|| Error::new(ErrorKind::Unavailable, "libmlx5 gave one thread domain two registers"))
    }

    /// # Safety
    /// The requests are on a QP that has this register.
    #[inline(always)]
    unsafe fn ring(&mut self, bus: &mut impl Bus, ring: &Ring) {
        let Some(RegisterLayout { start, half }) = self.layout else { return };
        let to = start.wrapping_add(self.next_half);
        self.next_half ^= half as usize;
        bus.drain();
        // SAFETY: the caller's promise. The blocks lie within the queue, and fit the half.
        unsafe {
            if ring.lone_len.wrapping_sub(1) < half as usize {
                bus.block(to, ring.queue.add(ring.last));
                let mut at = BLOCK;
                while at < ring.lone_len {
                    bus.block(to.add(at), ring.queue.add((ring.last + at) & ring.mask));
                    at += BLOCK;
                }
            } else {
                bus.word(to, ring.queue.add(ring.last));
            }
        }
        bus.drain();
    }
}

/// A register, and the domain whose QPs have it.
struct Seat {
    register: Register,
    domain: ThreadDomain,
}

/// A port's registers.
pub struct Registers {
    /// Those of workers that were dropped.
    spare: Mutex<Vec<Seat>>,
    /// Taken at once, since an adapter that is out of registers makes no more queue pairs at all.
    /// `None` where there is no BlueFlame.
    reserved: Option<(Arc<Mutex<Register>>, ThreadDomain)>,
    adapter: Arc<Adapter>,
}

impl Registers {
    pub fn new(adapter: &Arc<Adapter>) -> Result<Arc<Self>> {
        let reserved = match ThreadDomain::new(adapter) {
            _ if !bus::IS_KNOWN => return Err(Error::new(ErrorKind::Unavailable, "it is for x86-64 and aarch64")),
            Ok(domain) => Some((Arc::default(), domain)),
            Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => None,
            Err(cause) => return Err(Error::system("reserve a BlueFlame register", cause)),
        };
        Ok(Arc::new(Self { spare: Mutex::default(), reserved, adapter: adapter.clone() }))
    }

    pub fn describe(&self) -> &'static str {
        match self.reserved {
            Some(_) => "a BlueFlame register for each worker, and a locked one to share when they run out",
            None => "plain, as there is no BlueFlame",
        }
    }

    pub fn take(self: &Arc<Self>) -> Doorbell {
        let Some((shared, domain)) = &self.reserved else {
            return Doorbell {
                right: Right::Plain,
                own: None,
                domain: self.adapter.domain.raw(),
                registers: self.clone(),
            };
        };
        let spare = self.spare.lock().pop();
        let fresh =
            || ThreadDomain::new(&self.adapter).ok().map(|domain| Seat { register: Register::default(), domain });
        let (right, own) = match spare.or_else(fresh) {
            Some(Seat { register, domain }) => (Right::Own(register), Some(domain)),
            None => (Right::Shared(shared.clone()), None),
        };
        Doorbell { right, domain: own.as_ref().unwrap_or(domain).parent.raw(), own, registers: self.clone() }
    }
}

/// A worker's right to ring.
pub(super) enum Right {
    Own(Register),
    Shared(Arc<Mutex<Register>>),
    /// One 8-byte store to a page without BlueFlame, which needs no exclusion.
    Plain,
}

impl Right {
    /// # Safety
    /// The requests are on a QP whose register this is.
    #[inline(always)]
    pub(super) unsafe fn ring(&mut self, bus: &mut impl Bus, ring: &Ring) {
        bus.before_record();
        // SAFETY: the caller's promise.
        unsafe {
            bus.record(ring.record, ring.counter.into());
            match self {
                Self::Own(register) => register.ring(bus, ring),
                Self::Shared(register) => register.lock().ring(bus, ring),
                Self::Plain => {
                    bus.drain();
                    bus.word(ring.plain, ring.queue.add(ring.last));
                    bus.drain();
                }
            }
        }
    }
}

pub struct Doorbell {
    pub(super) right: Right,
    own: Option<ThreadDomain>,
    domain: *mut ibv_pd,
    registers: Arc<Registers>,
}

impl Doorbell {
    pub fn domain(&self) -> *mut ibv_pd {
        self.domain
    }

    pub fn describe(&self) -> &'static str {
        match self.right {
            Right::Own(_) => "direct, with its own BlueFlame register",
            Right::Shared(_) => "direct, with the shared BlueFlame register",
            Right::Plain => "direct, with plain doorbells",
        }
    }

    /// Checks the register of a QP that was made in this doorbell's domain.
    pub fn learn(&mut self, layout: RegisterLayout) -> Result<()> {
        match &mut self.right {
            Right::Own(register) => register.learn(layout),
            Right::Shared(register) => register.lock().learn(layout),
            Right::Plain if layout.half == 0 => Ok(()),
            Right::Plain => {
                Err(Error::new(ErrorKind::Unavailable, "without thread domains, libmlx5 shares its registers"))
            }
        }
    }

    /// # Safety
    /// The requests are on a QP that `learn` has accepted.
    #[inline(always)]
    pub unsafe fn ring(&mut self, bus: &mut impl Bus, ring: &Ring) {
        // SAFETY: the caller's promise.
        unsafe { self.right.ring(bus, ring) }
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        if let (Right::Own(register), Some(domain)) = (&mut self.right, self.own.take()) {
            self.registers.spare.lock().push(Seat { register: std::mem::take(register), domain });
        }
    }
}
