//! A context's table of its registered memory, through which the peers of this host read and write that memory with
//! `process_vm_readv` and `process_vm_writev`, while its owner computes.
//!
//! The table is a memfd that peers open through /proc. The owner alone writes its *entries*, one for each region. A
//! peer holds a *slot* for the length of each copy.
//!
//! No copy lands after its region has been revoked. The peer fills its slot and then looks at the entry, and the owner
//! ends the entry and then looks at the slots, so one of them sees the other. The slot holds the very `iovec` that the
//! kernel is given, and the owner empties that. So the owner has to wait only for a thread that is inside the system
//! call already, and not for one that is stopped or dead.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Instant;

use rustix::io::Errno;
use rustix::process::Pid;
use weftline_core::memory::{Access, Directory, Region, Registration};
use weftline_core::transport::Native;
use weftline_core::{Result, random};

use crate::copy::{TRUST, Witness, check};
use crate::map_limit::{ATTACHED, Permit};
use crate::segment::{Mapped, create_sealed, open_in};

const ENTRIES: usize = 8192;
/// A region lies in one of this many entries from the one that its id hashes to. If all are taken, its owner serves it.
const PROBES: usize = 16;
const SLOTS: usize = 256;
/// The longest single copy, and so the longest that a revocation waits for.
const MAX_COPY: usize = 4 << 20;

#[repr(C)]
struct Table {
    /// A word of the owner's process and its value, which prove that the process id is still the owner's.
    witness: [AtomicU64; 2],
    /// See [`namespaces`].
    namespaces: [AtomicU64; 2],
    slots: [Slot; SLOTS],
    entries: [Entry; ENTRIES],
}

#[repr(C)]
struct Entry {
    /// It grows at each change: [`VACANT`], [`RESERVED`] or [`LIVE`] modulo 4.
    serial: AtomicU64,
    id: AtomicU64,
    start: AtomicU64,
    len: AtomicU64,
    access: AtomicU64,
}

const VACANT: u64 = 0;
/// The owner is filling the entry in.
const RESERVED: u64 = 1;
const LIVE: u64 = 2;

#[repr(C, align(64))]
struct Slot {
    /// A [`Thread`], or 0 while the slot is free.
    holder: AtomicU64,
    /// One more than the index of the entry that the holder is using, or 0.
    entry: AtomicU64,
    /// The `iovec` for the owner's side of the copy.
    vector: [AtomicU64; 2],
}

fn table(memory: &Mapped) -> &Table {
    // SAFETY: the mapping starts on a page, has the table's size and outlives the reference. Any bytes are valid
    // atomics.
    unsafe { memory.start().cast().as_ref() }
}

fn places(id: u64) -> impl Iterator<Item = usize> {
    let first = (id.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
    (first..first + PROBES).map(|place| place % ENTRIES)
}

fn name(number: u64) -> String {
    format!("weftline-regions-{number:016x}")
}

/// This process's PID and time namespaces. Only processes that share both agree on a [`Thread`].
fn namespaces() -> [u64; 2] {
    ["pid", "time"].map(|kind| std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |file| file.ino()))
}

/// A thread's id, and above it the time at which the thread started, which tells it from a later one with that id.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Thread(u64);

enum Condition {
    MayBeCopying,
    Stopped,
    Gone,
}

impl Thread {
    /// The thread that has `id` now, and the letter of its state.
    fn with_id(id: u32) -> std::io::Result<(Self, u8)> {
        let line = std::fs::read(format!("/proc/{id}/stat"))?;
        let parse = || {
            let after_name = str::from_utf8(line.rsplit(|&byte| byte == b')').next()?).ok()?;
            let mut fields = after_name.split_ascii_whitespace();
            let state = fields.next()?.as_bytes()[0];
            let started: u64 = fields.nth(18)?.parse().ok()?;
            Some((Self(started << 32 | u64::from(id)), state))
        };
        parse().ok_or(std::io::ErrorKind::InvalidData.into())
    }

    fn current() -> Option<Self> {
        thread_local!(static KNOWN: Cell<Thread> = const { Cell::new(Thread(0)) });
        // The id is asked for each time, since it changes in the child of a fork.
        let id = rustix::thread::gettid().as_raw_pid().unsigned_abs();
        if KNOWN.get().0 as u32 != id {
            KNOWN.set(Self::with_id(id).ok()?.0);
        }
        Some(KNOWN.get())
    }

    fn condition(self) -> Condition {
        let is_gone = |id| rustix::process::test_kill_process(id) == Err(Errno::SRCH);
        match Self::with_id(self.0 as u32) {
            Ok((thread, state)) if thread != self || matches!(state, b'Z' | b'X') => Condition::Gone,
            Ok((_, b'T' | b't')) => Condition::Stopped,
            Err(_) if Pid::from_raw((self.0 as i32).max(0)).is_none_or(is_gone) => Condition::Gone,
            _ => Condition::MayBeCopying,
        }
    }
}

/// The owner's side of the table.
pub struct Owner {
    memory: Mapped,
    process: u32,
    /// The process, the descriptor, and the memfd's random name.
    key: Vec<u8>,
    _descriptor: OwnedFd,
}

impl Owner {
    pub fn new(witness: Witness) -> Result<Self> {
        let (number, process) = (u64::from_le_bytes(random()?), std::process::id());
        let descriptor = create_sealed(&name(number), size_of::<Table>())?;
        let memory = Mapped::new(descriptor.as_fd(), size_of::<Table>(), true)?;
        let words = table(&memory).witness.iter().chain(&table(&memory).namespaces);
        for (word, value) in words.zip([witness.address, witness.value].into_iter().chain(namespaces())) {
            word.store(value, Relaxed);
        }
        let key = [&process.to_le_bytes()[..], &descriptor.as_raw_fd().to_le_bytes(), &number.to_le_bytes()].concat();
        Ok(Self { memory, process, key, _descriptor: descriptor })
    }

    /// A forked child shares the table with its parent, whose memory the table describes.
    fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.is_ours().then_some(&self.key)
    }

    pub fn publish(self: &Arc<Self>, id: u64, region: Region, access: Access) -> Option<Box<dyn Registration>> {
        if !self.is_ours() {
            return None;
        }
        let entries = &table(&self.memory).entries;
        let reserve = |serial: u64| (serial % 4 == VACANT).then_some(serial + RESERVED);
        let index = places(id).find(|&index| entries[index].serial.fetch_update(SeqCst, SeqCst, reserve).is_ok())?;
        let entry = &entries[index];
        entry.id.store(id, Release);
        entry.start.store(region.start.expose_provenance() as u64, Release);
        entry.len.store(region.len as u64, Release);
        entry.access.store(access.bits().into(), Release);
        entry.serial.fetch_add(LIVE - RESERVED, SeqCst);
        Some(Box::new(Published { owner: self.clone(), index }))
    }
}

struct Published {
    owner: Arc<Owner>,
    index: usize,
}

impl Registration for Published {
    fn key(&self) -> &[u8] {
        &[]
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        if !self.owner.is_ours() {
            return;
        }
        let table = table(&self.owner.memory);
        let serial = &table.entries[self.index].serial;
        // Pairs with the load in `Peer::copy_piece`. The entry is neither live nor vacant until the slots are clear.
        serial.fetch_add(1, SeqCst);
        for slot in &table.slots {
            slot.wait_until_harmless(self.index);
        }
        serial.fetch_add(1, SeqCst);
    }
}

impl Slot {
    fn wait_until_harmless(&self, entry: usize) {
        while self.entry.load(SeqCst) == entry as u64 + 1 {
            // If the slot has just passed to another copy, that one moves nothing and is served by its owner.
            self.vector[1].store(0, SeqCst);
            let holder = self.holder.load(SeqCst);
            match Thread(holder).condition() {
                Condition::MayBeCopying => std::thread::yield_now(),
                Condition::Stopped => return,
                // The holder may have freed the slot before it went.
                Condition::Gone => {
                    if holder != 0 && self.holder.compare_exchange(holder, u64::MAX, SeqCst, SeqCst).is_ok() {
                        self.free();
                    }
                    return;
                }
            }
        }
    }

    fn free(&self) {
        self.entry.store(0, Release);
        self.holder.store(0, Release);
    }
}

/// A peer's side of the table.
pub struct Peer {
    memory: Mapped,
    process: libc::pid_t,
    witness: Witness,
    seen_alive: Instant,
    _permit: Permit,
}

impl Peer {
    /// Opens the table, if its owner is a process whose memory this one may copy.
    pub fn open(key: &[u8]) -> Option<Self> {
        let (process, rest) = key.split_first_chunk()?;
        let (descriptor, number) = rest.split_first_chunk()?;
        let (process, number) = (i32::from_le_bytes(*process), u64::from_le_bytes(number.try_into().ok()?));
        let descriptor = open_in(process.try_into().ok()?, u32::from_le_bytes(*descriptor).into(), &name(number))?;
        let permit = ATTACHED.take().ok()?;
        let memory = Mapped::new(descriptor.as_fd(), size_of::<Table>(), true).ok()?;
        let read = |words: &[AtomicU64; 2]| words.each_ref().map(|word| word.load(Relaxed));
        let [address, value] = read(&table(&memory).witness);
        let witness = Witness { address, value };
        let is_reachable = read(&table(&memory).namespaces) == namespaces() && check(process, witness).is_ok();
        is_reachable.then(|| Self { memory, process, witness, seen_alive: Instant::now(), _permit: permit })
    }

    /// The table outlives its owner, whose process id may then pass to a stranger.
    fn is_alive(&mut self) -> bool {
        let now = Instant::now();
        if now - self.seen_alive > TRUST {
            if check(self.process, self.witness).is_err() {
                return false;
            }
            self.seen_alive = now;
        }
        true
    }

    /// Copies between `local` and the owner's `address`, if the entry at `index` still has this serial.
    ///
    /// # Safety
    /// `local` is valid for the copy's direction.
    unsafe fn copy_piece(&self, (index, serial): (usize, u64), address: u64, local: Region, writes: bool) -> bool {
        let (table, Some(Thread(thread))) = (table(&self.memory), Thread::current()) else { return false };
        let mut slots = table.slots.iter().cycle().skip(thread as usize % SLOTS).take(SLOTS);
        let Some(slot) = slots.find(|slot| slot.holder.compare_exchange(0, thread, Acquire, Relaxed).is_ok()) else {
            return false;
        };
        slot.vector[0].store(address, Relaxed);
        slot.vector[1].store(local.len as u64, Relaxed);
        slot.entry.store(index as u64 + 1, SeqCst);
        let call = if writes { libc::process_vm_writev } else { libc::process_vm_readv };
        let ours = libc::iovec { iov_base: local.start.cast(), iov_len: local.len };
        // SAFETY: the kernel touches no more than `local` here, and no more than the slot's vector in the owner. That
        // lies in a region whose entry was live after the slot had been filled, so its revocation finds the slot.
        let copy = || unsafe { call(self.process, &ours, 1, slot.vector.as_ptr().cast(), 1, 0) };
        let is_whole = table.entries[index].serial.load(SeqCst) == serial && usize::try_from(copy()) == Ok(local.len);
        slot.free();
        is_whole
    }
}

impl Directory for Peer {
    unsafe fn access(&mut self, id: u64, offset: usize, end: usize, operation: Native) -> bool {
        let (local, need) = match operation {
            Native::Put(local) => (local, Access::WRITE),
            Native::Get(local) => (local, Access::READ),
            _ => return false,
        };
        let entries = &table(&self.memory).entries;
        // Whatever these loads find, the copy goes ahead only if the serial has not changed since before them.
        let mut candidates = places(id).map(|index| (index, entries[index].serial.load(Acquire)));
        let is_wanted = |&(index, serial): &(usize, u64)| serial % 4 == LIVE && entries[index].id.load(Acquire) == id;
        let Some(found) = candidates.find(is_wanted) else { return false };
        let entry = &entries[found.0];
        let (start, len) = (entry.start.load(Acquire), entry.len.load(Acquire));
        let is_allowed = Access::from_bits(entry.access.load(Acquire) as u8).is_some_and(|access| access.allows(need));
        if !is_allowed || end as u64 > len || offset.checked_add(local.len).is_none_or(|last| last > end) {
            return false;
        }
        // An access without bytes takes one turn too.
        (0..local.len.max(1)).step_by(MAX_COPY).all(|done| {
            let (address, piece) = (start.wrapping_add((offset + done) as u64), local.part(done, MAX_COPY));
            // SAFETY: the caller's promise covers each piece.
            self.is_alive() && unsafe { self.copy_piece(found, address, piece, need == Access::WRITE) }
        })
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    use rustix::process::{Signal, WaitOptions, kill_process, waitpid};

    use super::*;
    use crate::copy::Exposer;

    fn owner() -> (Exposer, Arc<Owner>) {
        let exposer = Exposer::new().unwrap();
        let owner = Arc::new(Owner::new(exposer.witness()).unwrap());
        (exposer, owner)
    }

    fn region(bytes: &mut [u8]) -> Region {
        Region::host(bytes.as_mut_ptr(), bytes.len())
    }

    fn put(peer: &mut Peer, id: u64, offset: usize, mut bytes: Vec<u8>) -> bool {
        // SAFETY: the vector lives through the call.
        unsafe { peer.access(id, offset, offset + bytes.len(), Native::Put(region(&mut bytes))) }
    }

    #[test]
    fn a_copy_needs_a_live_entry_with_the_right_and_the_room() {
        let ((_exposer, owner), mut bytes) = (owner(), vec![0; 8]);
        let mut peer = Peer::open(owner.key().unwrap()).unwrap();
        let writable = owner.publish(1, region(&mut bytes), Access::WRITE);
        let _readable = owner.publish(2, region(&mut bytes), Access::READ);
        assert!(put(&mut peer, 1, 4, vec![1; 4]));
        assert!(!put(&mut peer, 1, 5, vec![2; 4]) && !put(&mut peer, 2, 0, vec![2]) && !put(&mut peer, 3, 0, vec![2]));
        drop(writable);
        assert!(!put(&mut peer, 1, 0, vec![2]));
        assert_eq!(bytes, [0, 0, 0, 0, 1, 1, 1, 1]);
    }

    #[test]
    fn no_copy_lands_after_its_revocation() {
        let ((_exposer, owner), mut bytes) = (owner(), vec![0; 1 << 20]);
        for id in 0..50 {
            let published = owner.publish(id, region(&mut bytes), Access::WRITE);
            let (mut peer, (started, has_started)) = (Peer::open(&owner.key).unwrap(), std::sync::mpsc::channel());
            let writer = std::thread::spawn(move || {
                while put(&mut peer, id, 0, vec![1; 1 << 20]) {
                    _ = started.send(());
                }
            });
            has_started.recv().unwrap();
            std::thread::sleep(Duration::from_micros(7 * id));
            drop(published);
            bytes.rchunks_mut(4096).for_each(|page| page.fill(0));
            writer.join().unwrap();
            assert!(std::hint::black_box(&bytes).iter().all(|&byte| byte == 0));
        }
    }

    #[test]
    fn a_revocation_disarms_a_stopped_holder_and_frees_the_slot_of_a_dead_one() {
        let ((_exposer, owner), mut bytes) = (owner(), vec![0; 8]);
        let mut holder = Command::new("sleep").arg("600").spawn().unwrap();
        let (slot, process) = (&table(&owner.memory).slots[0], Pid::from_child(&holder));
        slot.holder.store(Thread::with_id(holder.id()).unwrap().0.0, SeqCst);
        let mut revoke_while_held = || {
            let published = owner.publish(1, region(&mut bytes), Access::WRITE);
            slot.entry.store(places(1).next().unwrap() as u64 + 1, SeqCst);
            slot.vector[1].store(8, SeqCst);
            drop(published);
            (slot.vector[1].load(SeqCst), slot.holder.load(SeqCst) != 0)
        };
        kill_process(process, Signal::STOP).unwrap();
        waitpid(Some(process), WaitOptions::UNTRACED).unwrap();
        assert_eq!(revoke_while_held(), (0, true));
        holder.kill().unwrap();
        holder.wait().unwrap();
        assert_eq!(revoke_while_held(), (0, false));
    }
}
