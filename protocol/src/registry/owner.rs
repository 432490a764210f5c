//! Which workers own a piece of mapped memory.
//!
//! A key is good only with a worker of the context that made it. An access to mapped memory never reaches that
//! worker, so the initiator has to check this itself. For that, the context keeps a list of its live workers beside
//! each allocation, in the mapping's [owner words](Mapping::owner_words):
//!
//! | word | content |
//! |---|---|
//! | 0 | the context's [`OwnerId`] |
//! | 1 | how many slots follow |
//! | 2 and on | one slot for each worker: 64 bits of its id, or 0 if the slot is vacant |
//!
//! Only the owner writes them. A worker for which there is no room serves its accesses itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};
use weftline_core::WorkerId;
use weftline_core::memory::Mapping;

const VACANT: u64 = 0;

/// Names a context that has allocated mapped memory. It is made of the context's id and its process, which
/// tells a forked child's copy from the parent's. It is odd, so it equals neither constant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct OwnerId(u64);

impl OwnerId {
    /// That of a peer which has not been found in any list.
    pub const UNKNOWN: Self = Self(0);
    /// That of a key whose memory is not mapped here.
    pub const UNMAPPED: Self = Self(2);

    pub fn of(mapping: &dyn Mapping) -> Self {
        match mapping.owner_words().first().map(|word| word.load(Ordering::Acquire)) {
            Some(id) if id % 2 == 1 => Self(id),
            _ => Self::UNMAPPED,
        }
    }
}

fn slot_value(worker: WorkerId) -> u64 {
    worker.bits() as u64 | 1
}

/// Whether `worker` is a live worker of the context that allocated `mapping`.
pub fn is_listed(mapping: &dyn Mapping, worker: WorkerId) -> bool {
    let [_, count, slots @ ..] = mapping.owner_words() else { return false };
    // Pairs with the store in `write_slot`.
    let count = count.load(Ordering::Acquire) as usize;
    slots.iter().take(count).any(|slot| slot.load(Ordering::Relaxed) == slot_value(worker))
}

/// Sets one slot of a list that has `count` of them.
fn write_slot(words: &[AtomicU64], slot: usize, value: u64, count: usize) {
    if let [_, count_word, slots @ ..] = words
        && let Some(word) = slots.get(slot)
    {
        word.store(value, Ordering::Relaxed);
        count_word.store(count as u64, Ordering::Release);
    }
}

/// A context's list of workers, and the allocations that hold a copy of it.
#[derive(Default)]
pub struct WorkerList(Mutex<State>);

#[derive(Default)]
struct State {
    process: u32,
    slots: Vec<u64>,
    /// By the id of their memory.
    copies: HashMap<u64, Arc<dyn Mapping>>,
}

impl WorkerList {
    /// A forked child starts afresh, since the workers and the allocations that it inherits are its parent's.
    fn lock(&self) -> MutexGuard<'_, State> {
        let (mut state, process) = (self.0.lock(), std::process::id());
        if state.process != process {
            *state = State { process, ..State::default() };
        }
        state
    }

    /// Writes the list to a new allocation, and keeps it up to date there until `withdraw`.
    pub fn publish(&self, context_id: [u8; 8], memory: u64, mapping: &Arc<dyn Mapping>) {
        let (mut state, words) = (self.lock(), mapping.owner_words());
        for (slot, &value) in state.slots.iter().enumerate() {
            write_slot(words, slot, value, state.slots.len());
        }
        if let Some(word) = words.first() {
            // Pairs with the load in `OwnerId::of`.
            word.store((u64::from_le_bytes(context_id) ^ u64::from(state.process)) << 1 | 1, Ordering::Release);
        }
        state.copies.insert(memory, mapping.clone());
    }

    pub fn withdraw(&self, memory: u64) {
        self.lock().copies.remove(&memory);
    }
}

impl State {
    fn set(&mut self, slot: usize, value: u64) {
        self.slots[slot] = value;
        for mapping in self.copies.values() {
            write_slot(mapping.owner_words(), slot, value, self.slots.len());
        }
    }
}

/// Keeps a worker in its context's list until it is dropped.
pub struct Listing {
    list: Arc<WorkerList>,
    worker: WorkerId,
}

impl Listing {
    pub fn new(list: &Arc<WorkerList>, worker: WorkerId) -> Self {
        let mut state = list.lock();
        let slot = state.slots.iter().position(|&value| value == VACANT).unwrap_or(state.slots.len());
        if slot == state.slots.len() {
            state.slots.push(VACANT);
        }
        state.set(slot, slot_value(worker));
        Self { list: list.clone(), worker }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut state = self.list.lock();
        if let Some(slot) = state.slots.iter().position(|&value| value == slot_value(self.worker)) {
            state.set(slot, VACANT);
        }
    }
}
