//! The libfabric that loaded this file: its calls, its log and its parameters.
//!
//! The calls are looked up at run time, so building needs no libfabric and one file serves every version.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt::Display;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::abi::{self, Info, Provider};
use crate::{fabric, info};

/// The provider's name, and that of its one fabric and domain.
pub const NAME: &CStr = c"weftline";

/// A variable `FI_WEFTLINE_*`: its name and its help.
pub struct Parameter(&'static CStr, &'static CStr);

pub const INJECT_SIZE: Parameter =
    Parameter(c"inject_size", c"The inject size to advertise, up to 448, unless the caller asks for more.");
pub const KEY: Parameter = Parameter(
    c"key",
    c"A secret that endpoints named by socket addresses must share, in place of the user's key file.",
);

struct Host {
    provider: *mut Provider,
    dupinfo: unsafe extern "C" fn(*const Info) -> *mut Info,
    log_enabled: unsafe extern "C" fn(*const Provider, c_int, c_int) -> c_int,
    log: unsafe extern "C" fn(*const Provider, c_int, c_int, *const c_char, c_int, *const c_char, ...),
    param_define: unsafe extern "C" fn(*const Provider, *const c_char, c_int, *const c_char, ...) -> c_int,
    param_get: unsafe extern "C" fn(*mut Provider, *const c_char, *mut *const c_char) -> c_int,
}

// SAFETY: the provider's structure is only passed back to libfabric, whose calls here are thread-safe.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

static HOST: OnceLock<Option<Host>> = OnceLock::new();

impl Host {
    fn find() -> Option<Self> {
        extern "C" fn cleanup() {}
        // SAFETY: nothing is loaded, so no initialiser runs. Each symbol has the type of its declaration in
        // libfabric's headers, and libfabric outlives its providers.
        unsafe {
            let loaded = Library::open(Some("libfabric.so.1"), RTLD_LAZY | libc::RTLD_NOLOAD);
            let library = loaded.unwrap_or_else(|_| Library::this());
            let number = |text: &str| text.parse().unwrap_or(0);
            let provider = Provider {
                version: abi::version(number(env!("CARGO_PKG_VERSION_MAJOR")), number(env!("CARGO_PKG_VERSION_MINOR"))),
                // With an older version than the library's, callers that ask for the library's pass us over.
                fi_version: library.get::<extern "C" fn() -> u32>(b"fi_version").ok()?(),
                context: [0; 4],
                name: NAME.as_ptr(),
                getinfo: info::getinfo,
                fabric: fabric::open,
                cleanup,
            };
            Some(Self {
                dupinfo: *library.get(b"fi_dupinfo").ok()?,
                log_enabled: *library.get(b"fi_log_enabled").ok()?,
                log: *library.get(b"fi_log").ok()?,
                param_define: *library.get(b"fi_param_define").ok()?,
                param_get: *library.get(b"fi_param_get").ok()?,
                provider: Box::into_raw(Box::new(provider)),
            })
        }
    }
}

fn host() -> Option<&'static Host> {
    HOST.get()?.as_ref()
}

pub fn introduce() -> Option<*mut Provider> {
    let host = HOST.get_or_init(Host::find).as_ref()?;
    for Parameter(name, help) in [INJECT_SIZE, KEY] {
        // SAFETY: the strings are C strings, and the help has no `%`.
        unsafe { (host.param_define)(host.provider, name.as_ptr(), abi::PARAM_STRING, help.as_ptr()) };
    }
    Some(host.provider)
}

/// An empty `fi_info` whose parts have the running library's sizes. It is the caller's, for `fi_freeinfo`.
pub fn new_info() -> Option<&'static mut Info> {
    // SAFETY: given null, it returns null or a new structure.
    unsafe { (host()?.dupinfo)(std::ptr::null()).as_mut() }
}

pub fn parameter(Parameter(name, _): Parameter) -> Option<Vec<u8>> {
    let (host, mut value) = (host()?, std::ptr::null());
    // SAFETY: the parameter was defined as a string, so this stores a C string or nothing.
    unsafe {
        (host.param_get)(host.provider, name.as_ptr(), &mut value);
        (!value.is_null()).then(|| CStr::from_ptr(value).to_bytes().to_vec()).filter(|value| !value.is_empty())
    }
}

/// Whether the log takes lines of this level.
pub fn logs(level: c_int) -> bool {
    // SAFETY: the provider's structure lives for ever.
    host().is_some_and(|host| unsafe { (host.log_enabled)(host.provider, level, abi::LOG_DOMAIN) } != 0)
}

/// Writes a line at a time, as libfabric cuts long entries short.
#[cold]
pub fn log(level: c_int, text: impl Display) {
    let Some(host) = host().filter(|_| logs(level)) else { return };
    for line in text.to_string().lines().map(c_string) {
        // SAFETY: the format takes one C string.
        unsafe { (host.log)(host.provider, level, abi::LOG_DOMAIN, NAME.as_ptr(), 0, c"%s\n".as_ptr(), line.as_ptr()) };
    }
}

pub fn c_string(text: impl Display) -> CString {
    CString::new(text.to_string().replace('\0', " ")).unwrap_or_default()
}

/// Copies as much of `text` as fits, with a terminator. Returns how many bytes that was.
///
/// # Safety
/// `out` is null or holds `room` bytes.
pub unsafe fn copy_text(text: &CStr, out: *mut c_char, room: usize) -> usize {
    let len = if out.is_null() { 0 } else { room.min(text.count_bytes() + 1) };
    if len > 0 {
        // SAFETY: both hold `len` bytes. They may be the same memory.
        unsafe {
            out.copy_from(text.as_ptr(), len);
            out.add(len - 1).write(0);
        }
    }
    len
}
