//! Event queues. They carry the outcomes of asynchronous insertions into an address vector, and the caller's own
//! events.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::abi::{self, Cookie, EqAttr, EqError, Event, Fid, Table, table};
use crate::fabric::Fabric;
use crate::fault::{AGAIN, Fault, Result, check_flags, count, refuse, status};
use crate::object::{Class, Object, class};
use crate::{domain, host};

const BAD_NAME: &CStr = c"the name is damaged, of another kind, or could not be looked up";

enum Pending {
    Event { kind: u32, bytes: Vec<u8> },
    Failure { event: Event, error: c_int },
}

/// What a queue shares with the objects that are bound to it.
pub struct Events {
    pending: Mutex<VecDeque<Pending>>,
    /// The two ends of a socket that holds one byte while anything is pending. A signal interrupts a sleep on it, as
    /// fi_eq(3) requires, and would not interrupt one on a condition variable.
    reader: UnixStream,
    writer: UnixStream,
}

impl Events {
    /// Reports that one name was refused with `error` or, if that is 0, that the insertion is over.
    pub fn report_insertion(&self, event: Event, error: c_int) {
        let fields = [&event.fid.to_ne_bytes()[..], &event.context.to_ne_bytes(), &event.data.to_ne_bytes()];
        self.push(match error {
            0 => Pending::Event { kind: abi::AV_COMPLETE, bytes: fields.concat() },
            _ => Pending::Failure { event, error },
        });
    }

    fn push(&self, new: Pending) {
        let mut pending = self.pending.lock();
        if pending.is_empty() {
            // An empty socket whose other end is open takes a byte.
            _ = (&self.writer).write(&[0]);
        }
        pending.push_back(new);
    }

    /// Gives the oldest of what is pending to `copy`, and drops it unless that fails or `flags` has `FI_PEEK`.
    fn take(&self, flags: u64, copy: impl FnOnce(&Pending) -> Result<usize>) -> Result<usize> {
        let mut pending = self.pending.lock();
        let len = copy(pending.front().ok_or(AGAIN)?)?;
        if flags & abi::PEEK == 0 {
            pending.pop_front();
            if pending.is_empty() {
                _ = (&self.reader).read(&mut [0]);
            }
        }
        Ok(len)
    }

    /// Returns false if the time ran out or a signal came first.
    fn wait(&self, milliseconds: c_int) -> bool {
        let mut entry = libc::pollfd { fd: self.reader.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the set has one entry.
        unsafe { libc::poll(&mut entry, 1, milliseconds) > 0 }
    }
}

#[repr(C)]
pub struct EventQueue {
    calls: &'static Table<5>,
    pub events: Arc<Events>,
    writable: bool,
    api: u32,
}

table!(static CALLS: Table<5> = "fi_ops_eq" [read, readerr, write, sread, strerror]);

impl Class for EventQueue {
    class!(EventQueue, abi::CLASS_EQ);

    fn close(&self) -> Result {
        match Arc::strong_count(&self.events) {
            1 => Ok(()),
            _ => Err(refuse(libc::EBUSY, "cannot close an event queue that an open object is bound to")),
        }
    }
}

fn socket_pair() -> io::Result<(UnixStream, UnixStream)> {
    let (reader, writer) = UnixStream::pair()?;
    reader.set_nonblocking(true)?;
    Ok((reader, writer))
}

pub unsafe extern "C" fn open(fabric: &Object<Fabric>, attr: &EqAttr, out: *mut *mut Fid, context: Cookie) -> c_int {
    status(|| {
        check_flags("fi_eq_open", attr.flags, abi::AFFINITY | abi::WRITE)?;
        domain::check_wait(attr.wait_obj)?;
        let (reader, writer) = socket_pair().map_err(|cause| {
            refuse(cause.raw_os_error().unwrap_or(libc::EIO), format_args!("cannot open an event queue: {cause}"))
        })?;
        let events = Arc::new(Events { pending: Mutex::default(), reader, writer });
        let queue = EventQueue { calls: &CALLS, events, writable: attr.flags & abi::WRITE != 0, api: fabric.api };
        // SAFETY: the caller has room for a pointer.
        unsafe { Object::publish(queue, context, out) }
    })
}

unsafe extern "C" fn write(queue: &Object<EventQueue>, kind: u32, start: *const u8, len: usize, flags: u64) -> isize {
    count(|| {
        check_flags("fi_eq_write", flags, 0)?;
        if !queue.writable {
            return Err(refuse(libc::EINVAL, "fi_eq_write needs an event queue that was opened with FI_WRITE"));
        }
        // SAFETY: the event has that many bytes.
        let bytes = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } };
        queue.events.push(Pending::Event { kind, bytes: bytes.to_vec() });
        Ok(len)
    })
}

unsafe extern "C" fn read(queue: &Object<EventQueue>, kind: *mut u32, out: *mut u8, room: usize, flags: u64) -> isize {
    // SAFETY: the same contract.
    unsafe { sread(queue, kind, out, room, 0, flags) }
}

unsafe extern "C" fn sread(
    queue: &Object<EventQueue>,
    out_kind: *mut u32,
    out: *mut u8,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    let copy = |pending: &Pending| match pending {
        Pending::Failure { .. } => Err(Fault(abi::EAVAIL)),
        Pending::Event { bytes, .. } if bytes.len() > room => Err(Fault(abi::ETOOSMALL)),
        // SAFETY: the caller has room for both.
        Pending::Event { kind, bytes } => unsafe {
            if !out_kind.is_null() {
                out_kind.write(*kind);
            }
            out.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            Ok(bytes.len())
        },
    };
    count(|| {
        let start = Instant::now();
        loop {
            let taken = queue.events.take(flags, copy);
            let left = domain::timeout(timeout).map(|timeout| timeout.saturating_sub(start.elapsed()));
            let milliseconds = left.map_or(-1, |left| left.as_nanos().div_ceil(1_000_000) as c_int);
            if taken != Err(AGAIN) || milliseconds == 0 || !queue.events.wait(milliseconds) {
                return taken;
            }
        }
    })
}

unsafe extern "C" fn readerr(queue: &Object<EventQueue>, out: *mut EqError, flags: u64) -> isize {
    count(|| {
        queue.events.take(flags, |pending| {
            let &Pending::Failure { event, error } = pending else { return Err(AGAIN) };
            // SAFETY: the caller has room for the fields of its version.
            unsafe {
                (*out).event = event;
                (*out).detail.err = error;
                (*out).detail.prov_errno = 0;
                // No bytes go to a buffer of the caller's, and a caller without one gets ours.
                if queue.api < abi::version(1, 5) || (&raw mut (*out).detail.data_size).replace(0) == 0 {
                    (*out).detail.data = BAD_NAME.as_ptr().cast_mut();
                }
            }
            Ok(size_of::<EqError>())
        })
    })
}

unsafe extern "C" fn strerror(_: *mut Fid, _: c_int, _: *const c_void, out: *mut c_char, room: usize) -> *const c_char {
    // SAFETY: the caller's buffer is null or has that room.
    if unsafe { host::copy_text(BAD_NAME, out, room) } > 0 { out } else { BAD_NAME.as_ptr() }
}
