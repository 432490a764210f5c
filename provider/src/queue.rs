//! Completion queues. They grow as needed, so none overruns, and errors keep their place among the entries.

use std::collections::VecDeque;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use weftline::Error;

use crate::abi::{self, Cookie, CqAttr, CqError, Entry, Fid, Table, table};
use crate::domain::{self, Domain, Place, State};
use crate::fault::{AGAIN, Fault, Result, check_flags, count, guard, refuse, status};
use crate::host;
use crate::object::{Class, Object, class};

/// Marks the entries that have a [`Failure`]. libfabric leaves this bit to providers.
const FAILED: u64 = 1 << 63;
/// How many texts `fi_cq_strerror` can still find by their number.
const KEPT_TEXTS: usize = 64;
const NO_MESSAGE: &CStr = c"no message matches";
/// Reads in a row that may be served from the queue without progress.
const SHORT_CUTS: u32 = 16;

pub struct Failure {
    pub code: Fault,
    /// What did not fit a receive.
    pub excess: usize,
    /// Absent for a peek that found nothing, which is too common to spell out.
    pub cause: Option<Error>,
}

#[derive(Default)]
pub struct Entries {
    /// Those from `first` on are unread.
    ready: Vec<Entry>,
    first: usize,
    failures: VecDeque<Failure>,
    /// The newest errors that were read, each with its `prov_errno`.
    texts: VecDeque<(c_int, CString)>,
    short_cuts: u32,
}

impl Entries {
    #[inline(always)]
    pub fn push(&mut self, entry: Entry) {
        if self.ready.len() == self.ready.capacity() {
            self.make_room();
        }
        // SAFETY: there is room for one more. `Vec::push` is not inlined, and would move the entry twice.
        unsafe {
            self.ready.as_mut_ptr().add(self.ready.len()).write(entry);
            self.ready.set_len(self.ready.len() + 1);
        }
    }

    #[cold]
    fn make_room(&mut self) {
        self.ready.drain(..std::mem::take(&mut self.first));
        self.ready.reserve(self.ready.len().max(64));
    }

    #[inline(always)]
    fn front(&self) -> Option<&Entry> {
        self.ready.get(self.first)
    }

    #[inline(always)]
    fn drop_front(&mut self) {
        self.first += 1;
        if self.first == self.ready.len() {
            self.first = 0;
            self.ready.clear();
        }
    }

    pub fn push_failure(&mut self, entry: Entry, failure: Failure) {
        self.push(Entry { flags: entry.flags | FAILED, ..entry });
        self.failures.push_back(failure);
    }

    /// Moves up to `room` entries out, each cut to `size` bytes.
    ///
    /// # Safety
    /// `out` holds that many.
    #[inline(always)]
    unsafe fn take(&mut self, out: *mut u8, room: usize, size: usize) -> Result<usize> {
        let mut taken = 0;
        while let Some(entry) = self.front().filter(|entry| taken < room && entry.flags & FAILED == 0) {
            // SAFETY: the caller's promise, and no format is longer than `Entry`.
            unsafe {
                let (from, to) = (std::ptr::from_ref(entry).cast::<usize>(), out.add(taken * size).cast::<usize>());
                // Word by word, as it was stored. A wider load would wait for every earlier store.
                let copy = |word| to.add(word).write(from.add(word).read_volatile());
                if size == size_of::<Entry>() {
                    (0..size_of::<Entry>() / size_of::<usize>()).for_each(copy);
                } else {
                    (0..size / size_of::<usize>()).for_each(copy);
                }
            }
            self.drop_front();
            taken += 1;
        }
        match self.front() {
            _ if taken > 0 => Ok(taken),
            None => Err(AGAIN),
            Some(entry) if entry.flags & FAILED != 0 => Err(Fault(abi::EAVAIL)),
            Some(_) => Ok(0),
        }
    }

    fn remember(&mut self, cause: Option<Error>) -> (c_int, &CStr) {
        let Some(cause) = cause else { return (0, NO_MESSAGE) };
        let number = self.texts.back().map_or(1, |(last, _)| last % c_int::MAX + 1);
        if self.texts.len() == KEPT_TEXTS {
            self.texts.pop_front();
        }
        self.texts.push_back((number, host::c_string(cause)));
        (number, &self.texts[self.texts.len() - 1].1)
    }
}

#[repr(C)]
pub struct Queue {
    calls: &'static Table<7>,
    pub place: Place,
    entry_size: usize,
    /// How many calls of `fi_cq_signal` there have been, and how many of them have ended a wait.
    signals: AtomicU64,
    signals_seen: AtomicU64,
}

table!(static CALLS: Table<7> = "fi_ops_cq" [read, readfrom, readerr, sread, sreadfrom, signal, strerror]);

impl Class for Queue {
    class!(Queue, abi::CLASS_CQ);

    fn close(&self) -> Result {
        self.place.domain.enter(|state| {
            state.check_unused("a completion queue", |endpoint| endpoint.uses_queue(self.place.index))?;
            state.bound.queues.remove(self.place.index);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn open(
    domain: &Object<Domain>,
    attr: &mut CqAttr,
    out: *mut *mut Fid,
    context: Cookie,
) -> c_int {
    status(|| {
        check_flags("fi_cq_open", attr.flags, abi::AFFINITY)?;
        domain::check_wait(attr.wait_obj)?;
        let sizes = [offset_of!(Entry, flags), offset_of!(Entry, buf), offset_of!(Entry, tag), size_of::<Entry>()];
        attr.format = attr.format.max(abi::CQ_FORMAT_CONTEXT);
        let entry_size =
            *sizes.get(attr.format as usize - 1).ok_or_else(|| refuse(libc::ENOSYS, "no such format of entries"))?;
        let place = domain.place(|state| state.bound.queues.insert(Entries::default()))?;
        let queue = Queue { calls: &CALLS, place, entry_size, signals: 0.into(), signals_seen: 0.into() };
        // SAFETY: the caller has room for a pointer.
        unsafe { Object::publish(queue, context, out) }
    })
}

/// A read that has entries to give without a poll need not pay for one, unless a send waits for it.
#[inline(always)]
fn may_skip_progress(state: &mut State, index: usize) -> bool {
    let idle = state.bound.queues[index].ready.is_empty();
    for (_, endpoint) in &mut state.endpoints {
        if endpoint.is_transmitting() {
            return false;
        }
        endpoint.take_arrived(&mut state.bound, idle);
    }
    let entries = &mut state.bound.queues[index];
    let skips = !entries.ready.is_empty() && entries.short_cuts < SHORT_CUTS;
    entries.short_cuts = if skips { entries.short_cuts + 1 } else { 0 };
    skips
}

unsafe extern "C" fn read(queue: &Object<Queue>, out: *mut u8, room: usize) -> isize {
    count(|| {
        queue.place.domain.enter(|state| {
            if room == 0 || !may_skip_progress(state, queue.place.index) {
                state.progress();
            }
            // SAFETY: the caller has that room.
            unsafe { state.bound.queues[queue.place.index].take(out, room, queue.entry_size) }
        })
    })
}

unsafe extern "C" fn sread(
    queue: &Object<Queue>,
    out: *mut u8,
    room: usize,
    _: *const c_void,
    timeout: c_int,
) -> isize {
    count(|| {
        // A signal ends every wait that is under way, or else the next one.
        let seen = queue.signals_seen.load(Ordering::Acquire);
        let is_signalled = || {
            let signals = queue.signals.load(Ordering::Acquire);
            queue.signals_seen.fetch_max(signals, Ordering::AcqRel);
            signals != seen
        };
        let taken = queue.place.domain.wait(domain::timeout(timeout), |state| {
            // SAFETY: the caller has that room.
            match unsafe { state.bound.queues[queue.place.index].take(out, room, queue.entry_size) } {
                Err(AGAIN) if !is_signalled() => Ok(None),
                other => other.map(Some),
            }
        });
        if taken == Err(domain::INTERRUPTED) { Err(AGAIN) } else { taken?.ok_or(AGAIN) }
    })
}

/// `FI_SOURCE` is not offered, so no source is known.
///
/// # Safety
/// `sources` is null or has room for `taken`.
unsafe fn without_sources(taken: isize, sources: *mut u64) -> isize {
    if taken > 0 && !sources.is_null() {
        // SAFETY: the caller's promise.
        (0..taken).for_each(|at| unsafe { sources.offset(at).write(abi::ADDR_NOTAVAIL) });
    }
    taken
}

unsafe extern "C" fn readfrom(queue: &Object<Queue>, out: *mut u8, room: usize, sources: *mut u64) -> isize {
    // SAFETY: the caller has that room in both.
    unsafe { without_sources(read(queue, out, room), sources) }
}

unsafe extern "C" fn sreadfrom(
    queue: &Object<Queue>,
    out: *mut u8,
    room: usize,
    sources: *mut u64,
    condition: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the caller has that room in both.
    unsafe { without_sources(sread(queue, out, room, condition, timeout), sources) }
}

extern "C" fn signal(queue: &Object<Queue>) -> c_int {
    queue.signals.fetch_add(1, Ordering::AcqRel);
    0
}

unsafe extern "C" fn readerr(queue: &Object<Queue>, out: *mut CqError, _flags: u64) -> isize {
    let api = queue.place.domain.api;
    count(|| {
        queue.place.domain.enter(|state| {
            let entries = &mut state.bound.queues[queue.place.index];
            let entry = *entries.front().filter(|entry| entry.flags & FAILED != 0).ok_or(AGAIN)?;
            let failure = entries.failures.pop_front().ok_or(AGAIN)?;
            entries.drop_front();
            let (number, text) = entries.remember(failure.cause);
            // SAFETY: the caller has room for the fields of its version.
            unsafe {
                ((*out).entry, (*out).olen) = (Entry { flags: entry.flags & !FAILED, ..entry }, failure.excess);
                let detail = &raw mut (*out).detail;
                ((*detail).err, (*detail).prov_errno) = (failure.code.0, number);
                // The number leads to the text. A caller's own buffer is left alone, as many never initialise it.
                if api < abi::version(1, 5) || (&raw mut (*detail).data_size).replace(0) == 0 {
                    (*detail).data = text.as_ptr().cast_mut();
                }
                if api >= abi::version(1, 20) {
                    (*out).src_addr = abi::ADDR_NOTAVAIL;
                }
            }
            Ok(1)
        })
    })
}

unsafe extern "C" fn strerror(
    queue: &Object<Queue>,
    number: c_int,
    _: *const c_void,
    out: *mut c_char,
    room: usize,
) -> *const c_char {
    let found = guard(|| {
        queue.place.domain.enter(|state| {
            let kept = state.bound.queues[queue.place.index].texts.iter().find(|text| text.0 == number);
            let other = if number == 0 { NO_MESSAGE } else { c"the text of this error is no longer kept" };
            let text = kept.map_or(other, |text| &text.1);
            // SAFETY: the caller's buffer is null or has that room.
            Ok(if unsafe { host::copy_text(text, out, room) } > 0 { out.cast_const() } else { text.as_ptr() })
        })
    });
    found.unwrap_or(c"the domain is out of use after a panic".as_ptr())
}
