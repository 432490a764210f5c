//! PMIx, which Open MPI's launcher and Slurm's `pmix` plugin offer. Its client library is loaded at run time,
//! and runs a thread of its own. The layouts here are those of the PMIx standard's binary interface.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::time::Duration;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
use weftline_core::{Error, ErrorKind, Result};

use crate::launcher::{self, Store};

const LIBRARY: &str = "libpmix.so.2";
const BOOL: u16 = 1;
const STRING: u16 = 3;
const INT: u16 = 6;
const UINT32: u16 = 14;
const GLOBAL: u8 = 3;
const EVERY_RANK: u32 = u32::MAX - 1;
const TIMED_OUT: c_int = -24;

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    int: c_int,
    uint32: u32,
    string: *mut c_char,
    whole: [usize; 3],
}

/// `pmix_info_t`
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn new(name: &str, kind: u16, data: Data) -> Self {
        let mut key = [0; 512];
        key[..name.len()].copy_from_slice(name.as_bytes());
        Self { key, flags: 0, value: Value { kind, data } }
    }
}

struct Calls {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Process, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Calls {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library is meant to be loaded by any client, each symbol has the type that the standard gives
        // it, and it is never unloaded. Its plugins look for its symbols in the global scope.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::open(Some(LIBRARY), RTLD_NOW | RTLD_GLOBAL)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init")?,
                put: *library.get(b"PMIx_Put")?,
                commit: *library.get(b"PMIx_Commit")?,
                fence: *library.get(b"PMIx_Fence")?,
                get: *library.get(b"PMIx_Get")?,
                finalize: *library.get(b"PMIx_Finalize")?,
                abort: *library.get(b"PMIx_Abort")?,
                error_string: *library.get(b"PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: every status has a static text.
        let why = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::new(ErrorKind::System, format!("cannot use the launcher's PMIx: {call} failed with {why}")))
    }
}

pub struct Pmix {
    calls: Calls,
    own: Process,
    ranks: usize,
}

fn c_string(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

impl Pmix {
    pub fn open() -> Result<Self> {
        let calls = Calls::load().map_err(|why| {
            let advice = "install it, or add its folder to LD_LIBRARY_PATH";
            Error::new(
                ErrorKind::Unavailable,
                format!("the launcher speaks PMIx, which needs {LIBRARY} ({why}); {advice}"),
            )
        })?;
        let mut this = Self { calls, own: Process { namespace: [0; 256], rank: 0 }, ranks: 0 };
        // SAFETY: it fills in the process.
        this.calls.check("PMIx_Init", unsafe { (this.calls.init)(&mut this.own, null(), 0) })?;
        // SAFETY: `get` has checked the type.
        this.ranks = unsafe { this.get(EVERY_RANK, "pmix.job.size", UINT32)?.uint32 } as usize;
        Ok(this)
    }

    /// A value of this `kind`. Memory that it points to is the caller's to free.
    fn get(&self, rank: u32, key: &str, kind: u16) -> Result<Data> {
        let (process, mut found) = (Process { rank, ..self.own }, null_mut());
        // SAFETY: the key is a C string, and on success the value is ours, from `malloc`.
        let value = unsafe {
            self.calls.check("PMIx_Get", (self.calls.get)(&process, c_string(key).as_ptr(), null(), 0, &mut found))?;
            let value = (!found.is_null()).then(|| found.read());
            libc::free(found.cast());
            value
        };
        let wrong = || Error::new(ErrorKind::Protocol, format!("the launcher's PMIx has {key} with another type"));
        value.filter(|value| value.kind == kind).map(|value| value.data).ok_or_else(wrong)
    }
}

impl Store for Pmix {
    fn place(&self) -> (usize, usize) {
        (self.own.rank as usize, self.ranks)
    }

    fn publish(&mut self, key: &str, value: &str, timeout: Duration) -> Result<()> {
        let (calls, key, text) = (&self.calls, c_string(key), c_string(value));
        let mut value = Value { kind: STRING, data: Data { string: text.as_ptr().cast_mut() } };
        let seconds = timeout.as_secs_f64().ceil().max(1.0) as c_int;
        let options = [
            Info::new("pmix.collect", BOOL, Data { flag: true }),
            Info::new("pmix.timeout", INT, Data { int: seconds }),
        ];
        // SAFETY: each call only reads what it is given, and copies what it keeps.
        unsafe {
            calls.check("PMIx_Put", (calls.put)(GLOBAL, key.as_ptr(), &mut value))?;
            calls.check("PMIx_Commit", (calls.commit)())?;
            match (calls.fence)(&Process { rank: EVERY_RANK, ..self.own }, 1, options.as_ptr(), options.len()) {
                TIMED_OUT => Err(launcher::timed_out(timeout)),
                status => calls.check("PMIx_Fence", status),
            }
        }
    }

    fn fetch(&mut self, rank: usize, key: &str) -> Result<String> {
        // SAFETY: `get` has checked the type, so this is null or a C string that is ours to free.
        unsafe {
            let string = self.get(rank as u32, key, STRING)?.string;
            let text = (!string.is_null()).then(|| CStr::from_ptr(string).to_string_lossy().into_owned());
            libc::free(string.cast());
            Ok(text.unwrap_or_default())
        }
    }

    fn finalize(&mut self) {
        // SAFETY: it follows a successful `PMIx_Init`.
        unsafe { (self.calls.finalize)(null(), 0) };
    }

    fn abort(&mut self, status: i32) {
        let message = c_string(&format!("rank {} exited with status {status}", self.own.rank));
        // SAFETY: it follows a successful `PMIx_Init`, and no list of processes means all of the job.
        unsafe { (self.calls.abort)(status, message.as_ptr(), null(), 0) };
    }
}
