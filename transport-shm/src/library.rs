//! Messages that lie in library memory. The other side maps the allocation, and copies them with no system call.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use weftline_core::memory::{Mapping, Region, Registration};

use crate::window::{self, WITNESSES, Window};

/// How many of an allocation's witness words a registration tries.
const WITNESS_PROBES: usize = 16;
/// How often mappings of freed memory are looked for, and how long a process that could not be mapped is left alone.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);
/// The longest that a sleeping worker keeps a peer's freed memory mapped.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// This process's allocations, by the address of their first byte.
static ALLOCATIONS: RwLock<BTreeMap<usize, Arc<Window>>> = RwLock::new(BTreeMap::new());
static HAS_ALLOCATED: AtomicBool = AtomicBool::new(false);

pub fn list(window: Arc<Window>) {
    HAS_ALLOCATED.store(true, Ordering::Relaxed);
    ALLOCATIONS.write().unwrap_or_else(PoisonError::into_inner).insert(window.region().start.addr(), window);
}

pub fn unlist(window: &Window) {
    ALLOCATIONS.write().unwrap_or_else(PoisonError::into_inner).remove(&window.region().start.addr());
}

/// The allocation of this process that holds all of `region`, and where in it that is.
pub fn find(region: Region) -> Option<(Arc<Window>, Place)> {
    let allocations = HAS_ALLOCATED.load(Ordering::Relaxed).then(|| ALLOCATIONS.read().ok()).flatten()?;
    let (start, window) = allocations.range(..=region.start.addr()).next_back()?;
    let (offset, (descriptor, number)) = (region.start.addr() - start, window.file());
    let is_inside = window.region().part(offset, region.len).len == region.len;
    is_inside.then(|| (window.clone(), Place { descriptor, number, offset: offset as u64 }))
}

/// A byte of some process's library memory.
#[derive(Clone, Copy)]
pub struct Place {
    descriptor: u64,
    /// The allocation's random name, which is not 0.
    number: u64,
    offset: u64,
}

impl Place {
    pub fn to_words(self) -> [u64; 3] {
        [self.descriptor, self.number, self.offset]
    }

    pub fn from_words([descriptor, number, offset]: [u64; 3]) -> Option<Self> {
        (number != 0).then_some(Self { descriptor, number, offset })
    }
}

/// A message that is registered in library memory. Its witness lies in the allocation's header, where a reader that
/// has only the mapping can see it. The key is that of any other message, then the place and the witness's index.
struct Exposed {
    window: Arc<Window>,
    witness: usize,
    key: [[u8; 8]; 8],
}

/// Registers a message, if it lies in library memory that has a witness word to spare.
pub fn expose(region: Region) -> Option<Box<dyn Registration>> {
    let (window, place) = find(region)?;
    let serial = window.next_serial();
    let value = (place.number | 1).wrapping_add(2 * serial);
    let mut probes = (0..WITNESS_PROBES).map(|probe| (serial as usize + probe) % WITNESSES);
    let witness = probes
        .find(|&at| window.witness(at).compare_exchange(0, value, Ordering::AcqRel, Ordering::Relaxed).is_ok())?;
    let ([descriptor, number, offset], address) = (place.to_words(), window.witness(witness).as_ptr() as u64);
    let words = [region.start as u64, region.len as u64, address, value, descriptor, number, offset, witness as u64];
    Some(Box::new(Exposed { window, witness, key: words.map(u64::to_le_bytes) }))
}

impl Registration for Exposed {
    fn key(&self) -> &[u8] {
        self.key.as_flattened()
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        self.window.witness(self.witness).store(0, Ordering::Relaxed);
        // The owner's next writes to the message must not be seen before it.
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

/// The allocations of peers that a port has mapped.
#[derive(Default)]
pub struct Attachments {
    /// By process and number.
    windows: HashMap<(libc::pid_t, u64), Arc<Window>>,
    /// Processes whose memory could not be mapped since the last sweep.
    refused: Vec<libc::pid_t>,
    next_sweep: Option<Instant>,
}

impl Attachments {
    /// The `len` bytes at `place` in a peer's process, which stay mapped while the window is kept.
    pub fn map(&mut self, process: libc::pid_t, place: Place, len: usize) -> Option<(Arc<Window>, Region)> {
        let name = (process, place.number);
        if !self.windows.contains_key(&name) && !self.refused.contains(&process) {
            match window::attach_for_messages(process.unsigned_abs().into(), place.descriptor, place.number) {
                Some(window) => drop(self.windows.insert(name, Arc::new(window))),
                None => self.refused.push(process),
            }
            self.next_sweep.get_or_insert_with(|| Instant::now() + SWEEP_INTERVAL);
        }
        let window = self.windows.get(&name)?;
        let region = window.region().part(usize::try_from(place.offset).ok()?, len);
        (region.len == len).then(|| (window.clone(), region))
    }

    /// Unmaps what its owner has freed, from time to time.
    pub fn sweep(&mut self, now: Instant) {
        if self.next_sweep.is_some_and(|due| now >= due) {
            self.windows.retain(|_, window| window.generation().load(Ordering::Relaxed) != 0);
            self.refused.clear();
            self.next_sweep = (!self.windows.is_empty()).then(|| now + SWEEP_INTERVAL);
        }
    }

    pub fn longest_sleep(&self) -> Duration {
        if self.windows.is_empty() { Duration::MAX } else { LONGEST_SLEEP }
    }

    /// Unmaps the memory of a process that may have exited.
    pub fn forget(&mut self, process: libc::pid_t) {
        self.windows.retain(|&(owner, _), _| owner != process);
    }
}
