//! Event queues. They carry only the outcomes of asynchronous insertions into an address vector.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::abi::{self, Cookie, EqAttr, EqError, Event, Fid, Table, absent, table};
use crate::fault::{AGAIN, Fault, check_flags, count, status};
use crate::object::{Class, Object, class};
use crate::{domain, host};

const BAD_NAME: &CStr = c"the name is damaged or of another kind";

#[derive(Default)]
pub struct Events {
    /// Each with its error, or 0.
    pending: Mutex<VecDeque<(Event, c_int)>>,
    arrival: Condvar,
}

impl Events {
    pub fn push(&self, event: Event, error: c_int) {
        self.pending.lock().push_back((event, error));
        self.arrival.notify_all();
    }
}

#[repr(C)]
pub struct EventQueue {
    calls: &'static Table<5>,
    pub events: Arc<Events>,
}

static CALLS: Table<5> = table![read, readerr, absent, sread, strerror];

impl Class for EventQueue {
    class!(EventQueue, abi::CLASS_EQ);
}

pub unsafe extern "C" fn open(_: *mut Fid, attr: &EqAttr, out: *mut *mut Fid, context: Cookie) -> c_int {
    status(|| {
        check_flags("fi_eq_open", attr.flags, abi::AFFINITY)?;
        domain::check_wait(attr.wait_obj)?;
        // SAFETY: the caller has room for a pointer.
        unsafe { Object::publish(EventQueue { calls: &CALLS, events: Arc::default() }, context, out) }
    })
}

unsafe extern "C" fn read(
    queue: &Object<EventQueue>,
    kind: *mut u32,
    out: *mut Event,
    room: usize,
    flags: u64,
) -> isize {
    // SAFETY: the same contract.
    unsafe { sread(queue, kind, out, room, 0, flags) }
}

unsafe extern "C" fn sread(
    queue: &Object<EventQueue>,
    kind: *mut u32,
    out: *mut Event,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    count(|| {
        let (mut pending, limit) = (queue.events.pending.lock(), domain::timeout(timeout).unwrap_or(Duration::MAX));
        queue.events.arrival.wait_while_for(&mut pending, |pending| pending.is_empty(), limit);
        match *pending.front().ok_or(AGAIN)? {
            (_, 1..) => return Err(Fault(abi::EAVAIL)),
            _ if room < size_of::<Event>() => return Err(Fault(abi::ETOOSMALL)),
            // SAFETY: the caller has room for both.
            (event, _) => unsafe { (kind.write(abi::AV_COMPLETE), out.write_unaligned(event)) },
        };
        if flags & abi::PEEK == 0 {
            pending.pop_front();
        }
        Ok(size_of::<Event>())
    })
}

unsafe extern "C" fn readerr(queue: &Object<EventQueue>, out: *mut EqError, flags: u64) -> isize {
    count(|| {
        let mut pending = queue.events.pending.lock();
        let (event, error) = *pending.front().filter(|(_, error)| *error != 0).ok_or(AGAIN)?;
        // SAFETY: the caller has room for an entry.
        unsafe {
            ((*out).event, (*out).detail.err, (*out).detail.prov_errno, (*out).detail.data_size) = (event, error, 0, 0)
        };
        if flags & abi::PEEK == 0 {
            pending.pop_front();
        }
        Ok(size_of::<EqError>())
    })
}

unsafe extern "C" fn strerror(_: *mut Fid, _: c_int, _: *const c_void, out: *mut c_char, room: usize) -> *const c_char {
    // SAFETY: the caller's buffer is null or has that room.
    if unsafe { host::copy_text(BAD_NAME, out, room) } > 0 { out } else { BAD_NAME.as_ptr() }
}
