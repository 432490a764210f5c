//! Memory keys: who may touch which bytes. A key is its object's number above an 8-bit tag.
//!
//! Linux's mlx5 driver keeps deregistered keys on a stack, and gives the top one, tag included, to the device's next
//! registration in any process. It has a stack for each size class. The model has one, so its keys return sooner still.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering, compiler_fence};

use rustix::io::Errno;
use weftline_connectx_ledger::Fault;
use zerocopy::{FromBytes, IntoBytes};

use crate::Outcome;
use crate::commands::{CORE_IN, CORE_OUT};
use crate::fabric::{Fabric, MAX_KEYS, Owner};
use crate::ioctl::Request;
use crate::memory::Span;
use crate::pins::Sample;
use crate::table::slot_of;

/// Rights, as in `enum ibv_access_flags`.
pub const LOCAL_WRITE: u32 = 1;
pub const REMOTE_WRITE: u32 = 2;
pub const REMOTE_READ: u32 = 4;
pub const REMOTE_ATOMIC: u32 = 8;
/// Every registration has this right, but a DEVX key must ask for it.
pub const LOCAL_READ: u32 = 1 << 31;
const WRITES: u32 = LOCAL_WRITE | REMOTE_WRITE | REMOTE_ATOMIC;
pub const ON_DEMAND: u32 = 1 << 6;
const RELAXED_ORDERING: u32 = 1 << 20;

pub const MAX_KSM_ENTRIES: usize = 16;

#[derive(Clone, Copy)]
pub struct Key {
    pub pd: u32,
    pub tag: u8,
    pub rights: u32,
    pub start: u64,
    pub length: u64,
    pub backing: Backing,
    /// The access key under which other functions may make an alias.
    pub exported: Option<[u8; 32]>,
}

#[derive(Clone, Copy)]
pub enum Backing {
    Memory {
        address: u64,
        sample: Option<Sample>,
        /// Under on-demand paging: the first page that the device has touched, and the page after the last.
        touched: (u64, u64),
    },
    /// Pieces of equal size, each a key and an address under it.
    Ksm {
        log_size: u32,
        entries: [(u32, u64); MAX_KSM_ENTRIES],
    },
    Alias {
        original: u32,
    },
}

/// Each device's stack of destroyed keys, as a linked list of their numbers that ends with 0.
#[repr(C)]
pub struct FreedKeys {
    top: [u32; 256],
    /// By the slot of the key above.
    below: [u32; MAX_KEYS],
}

/// `ib_uverbs_reg_mr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Registration {
    _response: u64,
    address: u64,
    length: u64,
    iova: u64,
    pd: u32,
    rights: u32,
}

/// Fails as pinning would, but touches only the first and the last page.
fn check_mapped(address: u64, length: u64, writable: bool) -> Outcome {
    let last = address.checked_add(length.checked_sub(1).ok_or(Errno::INVAL)?).ok_or(Errno::INVAL)?;
    let [first, last] = [address, last].map(|address| (address & !0xfff) as usize);
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: neither call changes what memory holds, and the kernel checks the addresses.
    let mapped = unsafe {
        libc::msync(first as *mut c_void, last - first + 1, libc::MS_ASYNC) == 0
            && [first, last].iter().all(|&page| libc::madvise(page as *mut c_void, 1, advice) == 0)
    };
    if mapped { Ok(()) } else { Err(Errno::FAULT) }
}

/// Asks libibverbs, which is in the middle of calling the model.
fn fork_is_initialised() -> bool {
    static SEEN: AtomicBool = AtomicBool::new(false);
    if !SEEN.load(Ordering::Relaxed) {
        // SAFETY: the library is loaded and stays so during its own call; the function takes nothing and gives an enum.
        let status = unsafe {
            let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            let function = libc::dlsym(library, c"ibv_is_fork_initialized".as_ptr());
            std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> c_int>>(function).map_or(0, |ask| ask())
        };
        SEEN.store(status != 0, Ordering::Relaxed);
    }
    SEEN.load(Ordering::Relaxed)
}

impl Fabric {
    /// Counts a registration or a queue, whose pages a real kernel would pin.
    pub fn count_pin(&mut self) {
        if fork_is_initialised() {
            self.counters().pins_after_fork_init += 1;
        } else {
            self.counters().pins_before_fork_init += 1;
        }
    }

    pub fn register(&mut self, caller: Owner, request: &mut Request) -> Outcome {
        let Registration { address, length, iova, pd, rights, .. } = request.input(CORE_IN);
        let pd = self.domains.claim(caller, pd.into())?;
        if iova != address && self.ledger.settings.has(Fault::NoIova) {
            return Err(Errno::OPNOTSUPP);
        }
        if (rights & WRITES != 0 && rights & LOCAL_WRITE == 0) || (address ^ iova) & 0xfff != 0 {
            return Err(Errno::INVAL);
        }
        check_mapped(address, length, rights & WRITES != 0)?;
        let is_pinned = rights & ON_DEMAND == 0;
        self.check_locked_memory(caller, if is_pinned { length } else { 0 })?;
        let sample = (is_pinned && self.ledger.settings.pinning != 0).then(|| Sample::take(address, length));
        let (rights, backing) = (rights | LOCAL_READ, Backing::Memory { address, sample, touched: (0, 0) });
        let id = self.insert_key(caller, Key { pd, tag: 0, rights, start: iova, length, backing, exported: None })?;
        let tag = (id % 251 + 1) as u8;
        self.keys[id].tag = tag;
        let (counters, is_relaxed) = (self.counters(), rights & RELAXED_ORDERING != 0);
        counters.registrations += 1;
        counters.paged_registrations += u64::from(!is_pinned);
        counters.relaxed_registrations += u64::from(is_relaxed);
        counters.relaxed_writable_registrations +=
            u64::from(is_relaxed && rights & (REMOTE_WRITE | REMOTE_ATOMIC) != 0);
        counters.live.regions += 1;
        self.count_pin();
        let key = id << 8 | u32::from(tag);
        request.reply(CORE_OUT, &[id, key, key]);
        Ok(())
    }

    pub fn destroy_key(&mut self, caller: Owner, handle: u64) -> Outcome {
        let id = self.keys.claim(caller, handle)?;
        match self.keys[id].backing {
            Backing::Memory { sample, .. } => {
                self.counters().live.regions -= 1;
                if let Some(sample) = sample {
                    sample.release();
                }
            }
            _ => self.counters().live.devx_keys -= 1,
        }
        self.remove_key(id);
        Ok(())
    }

    /// Gives the key the number that was freed last on its device, or else a new one.
    pub fn insert_key(&mut self, caller: Owner, key: Key) -> Outcome<u32> {
        let top = &mut self.freed_keys.top[usize::from(caller.device)];
        let freed = Some(*top).filter(|&id| id != 0);
        if let Some(id) = freed {
            *top = self.freed_keys.below[slot_of(id)];
        }
        compiler_fence(Ordering::SeqCst);
        self.keys.insert_as(freed, caller, key)
    }

    /// A process that is killed half-way loses the number, and leaves the stack whole.
    pub fn remove_key(&mut self, id: u32) {
        let device = usize::from(self.keys.owner(id).device);
        self.keys.remove(id);
        self.freed_keys.below[slot_of(id)] = self.freed_keys.top[device];
        compiler_fence(Ordering::SeqCst);
        self.freed_keys.top[device] = id;
    }

    /// Adds the memory at `address` under `key` to `spans`, or gives `None` if a queue of `pd` lacks `right` to it.
    pub fn translate(&self, pd: u32, key: u32, right: u32, range: (u64, u64), spans: &mut Vec<Span>) -> Option<()> {
        let (address, length) = range;
        let (owner, found) = self.keys.get(key >> 8)?;
        let mut offset = address.checked_sub(found.start)?;
        let end = offset.checked_add(length).filter(|&end| end <= found.length)?;
        if found.tag != key as u8 || found.pd != pd || found.rights & right == 0 {
            return None;
        }
        match found.backing {
            Backing::Memory { address, .. } => {
                spans.push(Span { pid: owner.process.pid, address: address + offset, length, key: key >> 8 })
            }
            Backing::Alias { original } => {
                let pd = self.keys.get(original).filter(|(exporter, _)| exporter.process.is_alive())?.1.pd;
                self.translate(pd, original << 8 | key & 0xff, right, range, spans)?;
            }
            Backing::Ksm { log_size, entries } => {
                let right = if right & WRITES == 0 { LOCAL_READ } else { LOCAL_WRITE };
                while offset < end {
                    let (key, base) = entries[(offset >> log_size) as usize];
                    let inside = offset % (1 << log_size);
                    let part = (end - offset).min((1 << log_size) - inside);
                    self.translate(pd, key, right, (base.checked_add(inside)?, part), spans)?;
                    offset += part;
                }
            }
        }
        Some(())
    }
}
