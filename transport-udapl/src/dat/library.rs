//! Loading libdat2, reading its registry, and putting its codes into words.

use std::ffi::{CStr, c_char};
use std::ptr::null;

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};
use parking_lot::{Mutex, MutexGuard};
use weftline_core::{Error, ErrorKind, Result};

use super::abi::{self, Code, Functions, ProviderInfo};

static LOADED: Mutex<Vec<&'static Library>> = Mutex::new(Vec::new());
static SET_UP: Mutex<()> = Mutex::new(());

/// A libdat2. It stays loaded, as its providers' threads run its code.
pub struct Library {
    pub(super) functions: Functions,
    name: String,
    /// The process that loaded it, and so has the providers' threads.
    process: u32,
}

/// A line of the registry.
#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub(super) info: ProviderInfo,
}

pub(super) fn unavailable(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, why)
}

/// The text in one of DAT's fixed fields.
pub(super) fn text(field: &[u8]) -> String {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// The providers report on standard output unless a variable says otherwise, and they have no other switch.
fn hush_providers() {
    const SWITCH: &str = "DAPL_DBG_TYPE";
    let alone = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    if alone && std::env::var_os(SWITCH).is_none() {
        // SAFETY: there is no other thread to read the environment.
        unsafe { std::env::set_var(SWITCH, "0") };
    }
}

impl Library {
    pub fn load(name: &str) -> Result<&'static Self> {
        let mut loaded = LOADED.lock();
        loaded.iter().try_for_each(|library| library.check_process())?;
        if let Some(library) = loaded.iter().find(|library| library.name == name) {
            return Ok(library);
        }
        // SAFETY: the environment names it as libdat2, whose initialiser only reads the registry. The providers use its
        // symbols without linking to it, so they must be global.
        let library = unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) }
            .map_err(|why| unavailable(format!("cannot load {name}: {why}")))?;
        // SAFETY: what has all these symbols is DAT 2.0, and it is never unloaded.
        let functions = unsafe { Functions::find(&library) }
            .map_err(|why| unavailable(format!("{name} is not a DAT 2.0 library: {why}")))?;
        std::mem::forget(library);
        hush_providers();
        let library = Box::leak(Box::new(Self { functions, name: name.into(), process: std::process::id() }));
        loaded.push(library);
        Ok(library)
    }

    /// Whether this is a forked child, whose objects are its parent's and must be left alone.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Fails in a forked child, where nothing may be made.
    pub(super) fn check_process(&self) -> Result<()> {
        let why = "this process was forked after uDAPL was opened, and lacks its providers' threads";
        if self.is_inherited() { Err(unavailable(why)) } else { Ok(()) }
    }

    /// The functions, with the lock for those that make, free or connect something.
    pub(super) fn exclusive(&self) -> (&Functions, MutexGuard<'static, ()>) {
        (&self.functions, SET_UP.lock())
    }

    /// Frees an object, unless it is a parent's. Returns whether it is gone.
    pub(super) fn free(&self, free: impl FnOnce(&Functions) -> Code) -> bool {
        !self.is_inherited() && free(self.exclusive().0) == abi::SUCCESS
    }

    /// The adapters that the registry names, in its order. There is at least one.
    pub fn registry(&self) -> Result<Vec<Entry>> {
        let mut infos = vec![ProviderInfo::default(); 64];
        let code = loop {
            let (mut places, mut count) = (infos.iter_mut().map(std::ptr::from_mut).collect::<Vec<_>>(), 0);
            let room = places.len() as i32;
            // SAFETY: there are `room` places, and each points to an entry.
            let code = unsafe { (self.exclusive().0.registry_list_providers)(room, &mut count, places.as_mut_ptr()) };
            if count < room {
                infos.truncate(if code == abi::SUCCESS { count.max(0) as usize } else { 0 });
                break code;
            }
            infos.resize(2 * count as usize, ProviderInfo::default());
        };
        if infos.is_empty() {
            return Err(unavailable(self.explain_empty_registry(code)));
        }
        Ok(infos.into_iter().map(|info| Entry { name: text(&info.ia_name), info }).collect())
    }

    /// The library skips what it cannot read without a word, so the file itself has to tell.
    fn explain_empty_registry(&self, code: Code) -> String {
        let path = std::env::var_os("DAT_OVERRIDE").unwrap_or_else(|| "/etc/dat.conf".into());
        let is_entry = |line: &str| !line.trim().is_empty() && !line.trim().starts_with('#');
        let why = match std::fs::read(&path) {
            Err(cause) => format!("cannot be read: {cause}"),
            Ok(bytes) => match String::from_utf8_lossy(&bytes).lines().position(is_entry) {
                None => "has no entry".into(),
                Some(at) => format!("has no well-formed default entry, from line {} on", at + 1),
            },
        };
        let code = if code == abi::SUCCESS { String::new() } else { format!(" ({})", self.words(code)) };
        format!("the DAT registry lists no adapter{code}: {} {why}; DAT_OVERRIDE names the file", path.display())
    }

    /// Turns a code into the error of trying to do `what`.
    pub(super) fn check(&self, code: Code, what: impl std::fmt::Display) -> Result<()> {
        if code == abi::SUCCESS { Ok(()) } else { Err(self.failure(code, &what)) }
    }

    #[cold]
    fn failure(&self, code: Code, what: &dyn std::fmt::Display) -> Error {
        Error::new(ErrorKind::System, format!("cannot {what}: {}", self.words(code)))
    }

    pub(super) fn words(&self, code: Code) -> String {
        let mut names: [*const c_char; 2] = [null(); 2];
        let [major, minor] = &mut names;
        // SAFETY: it stores a static string in each place, or leaves it alone for a code that it does not know.
        unsafe { (self.functions.strerror)(code, major, minor) };
        let known = names.into_iter().take(if code & abi::SUBTYPE_MASK == 0 { 1 } else { 2 });
        // SAFETY: as above.
        let known = known.filter(|name| !name.is_null()).map(|name| unsafe { CStr::from_ptr(name) }.to_string_lossy());
        let words = known.filter(|name| !name.is_empty()).collect::<Vec<_>>().join(", ");
        if words.is_empty() { format!("DAT's code {code:#x}") } else { words }
    }
}
