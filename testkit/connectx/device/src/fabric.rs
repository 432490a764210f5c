//! The state of all devices on a fabric. All zeroes is the empty state.

use weftline_connectx_ledger::{Counters, Ledger, MAX_DEVICES, MAX_QUEUES};

use crate::completion::{CompletionQueue, Journal};
use crate::keys::{FreedKeys, Key};
use crate::ports::Port;
use crate::queues::QueuePair;
use crate::receive::Ring;
use crate::registers::Page;
use crate::shared::Process;
use crate::table::Table;
use crate::{Outcome, events};

pub const MAX_KEYS: usize = 65536;

/// Where an object belongs.
#[derive(Clone, Copy)]
pub struct Owner {
    pub context: u32,
    pub device: u8,
    pub process: Process,
}

impl Owner {
    pub fn vhca_id(self) -> u64 {
        u64::from(self.device) + 0x11
    }

    pub fn gid(self) -> [u8; 16] {
        (0xfe80 << 112 | u128::from(weftline_connectx_ledger::guid(self.device))).to_be_bytes()
    }
}

#[derive(Clone, Copy, Default)]
pub struct Context {
    pub devx: bool,
    /// The channel for asynchronous events, or 0.
    pub events: u32,
}

#[repr(C)]
pub struct Fabric {
    pub ledger: Ledger,
    pub journal: Journal,
    /// Whether requests run only within `connectx_step`.
    pub is_stepped: bool,
    pub ports: [Port; MAX_DEVICES],
    pub freed_keys: FreedKeys,
    pub contexts: Table<Context, 4096>,
    pub channels: Table<(), MAX_QUEUES>,
    pub pages: Table<Page, 4096>,
    pub domains: Table<(), MAX_QUEUES>,
    pub keys: Table<Key, MAX_KEYS>,
    pub cqs: Table<CompletionQueue, MAX_QUEUES>,
    pub srqs: Table<Ring, MAX_QUEUES>,
    pub qps: Table<QueuePair, MAX_QUEUES>,
}

impl Fabric {
    pub fn counters(&mut self) -> &mut Counters {
        &mut self.ledger.counters
    }

    /// Counts a misuse of the device, and describes the first of each kind.
    pub fn violation(&mut self, counter: fn(&mut Counters) -> &mut u64, what: impl std::fmt::Display) {
        let count = counter(self.counters());
        *count += 1;
        if *count == 1 {
            eprintln!("connectx: {what}");
        }
    }

    pub fn open_context(&mut self, device: u8, process: Process) -> Outcome<u32> {
        let id = self.contexts.insert(Owner { context: 0, device, process }, Context::default())?;
        self.counters().live.contexts += 1;
        Ok(id)
    }

    /// The owner of what is made through a context, if that is still open.
    pub fn caller(&self, context: u32) -> Option<Owner> {
        self.contexts.get(context).map(|(owner, _)| Owner { context, ..owner })
    }

    /// Frees a context with all that was left in it, users first. The leftovers stay in the counters.
    pub fn reclaim(&mut self, context: u32) {
        self.qps.remove_context(context);
        self.srqs.remove_context(context);
        self.cqs.remove_context(context);
        for id in self.keys.select(|owner, _| owner.context == context) {
            self.remove_key(id);
        }
        self.domains.remove_context(context);
        self.pages.remove_context(context);
        self.contexts.remove(context);
    }

    /// Reclaims what dead processes held, now that `newcomer` may have taken the place of one.
    pub fn reap(&mut self, newcomer: Process) {
        let dead = |owner: Owner| owner.process.shares_place_with(newcomer) || !owner.process.is_alive();
        for context in self.contexts.select(|owner, _| dead(owner)) {
            self.reclaim(context);
        }
        for channel in self.channels.select(|owner, ()| dead(owner)) {
            events::unlink(channel);
            self.channels.remove(channel);
        }
    }

    /// Repairs the state after a process died holding the lock.
    pub fn recover(&mut self) {
        self.finish_completion();
        self.contexts.iter().for_each(|(_, owner, _)| owner.process.wake());
    }
}
