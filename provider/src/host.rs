//! The libfabric that loaded this file: its calls, its log and its parameters.
//!
//! The calls are looked up at run time, so building needs no libfabric and one file serves every version.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::fmt::Display;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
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
pub const DELIVERED_SENDS: Parameter = Parameter(
    c"delivered_sends",
    c"Say no if an endpoint's default level of completion is meant for its one-sided operations alone, as MPICH's is.",
);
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

/// The libfabric from which this call has come, whatever its file is named and however it was loaded.
fn calling_libfabric() -> Option<Library> {
    let mut frames = [std::ptr::null_mut(); 32];
    // SAFETY: the call fills in at most that many addresses.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as c_int) };
    frames[..count as usize].iter().find_map(|&frame| {
        // SAFETY: `dladdr` fills in a structure of pointers, and the file's name is a C string while the file is
        // loaded, as one on our stack is. With `RTLD_NOLOAD` no initialiser runs. The symbol is not used.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(frame, &mut found) == 0 || found.dli_fname.is_null() {
                return None;
            }
            let file = OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes());
            let library = Library::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
            library.get::<*const ()>(b"fi_param_define").is_ok().then_some(library)
        }
    })
}

impl Host {
    fn find() -> Option<Self> {
        extern "C" fn cleanup() {}
        // SAFETY: nothing is loaded, so no initialiser runs. Each symbol has the type of its declaration in
        // libfabric's headers, and libfabric outlives its providers.
        unsafe {
            let library = calling_libfabric().unwrap_or_else(Library::this);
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
    // If WEFTLINE_LOG cannot be read, there is no log in which to say why no domain opens.
    if let Err(error) = weftline::log_to_stderr() {
        _ = writeln!(std::io::stderr(), "weftline: {error}");
    }
    for Parameter(name, help) in [INJECT_SIZE, DELIVERED_SENDS, KEY] {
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

/// Whether libfabric's log takes lines of this level.
fn libfabric_logs(level: c_int) -> bool {
    // SAFETY: the provider's structure lives for ever.
    host().is_some_and(|host| unsafe { (host.log_enabled)(host.provider, level, abi::LOG_DOMAIN) } != 0)
}

/// Whether either log takes lines of the level `LOG_INFO`.
pub fn logs_info() -> bool {
    libfabric_logs(abi::LOG_INFO) || tracing::enabled!(target: "weftline", tracing::Level::INFO)
}

/// Writes to libfabric's log if that takes the level, and otherwise to weftline's.
#[cold]
pub fn log(level: c_int, text: impl Display) {
    let Some(host) = host().filter(|_| libfabric_logs(level)) else {
        return match level {
            abi::LOG_WARN => tracing::warn!(target: "weftline", "{text}"),
            _ => tracing::info!(target: "weftline", "{text}"),
        };
    };
    // libfabric cuts long entries short.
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
