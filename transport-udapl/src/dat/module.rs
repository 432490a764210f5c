//! A shared object of this process, found by an address in it.

use std::ffi::{CStr, CString, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use plt_rs::DynamicLibrary;

pub struct Module {
    base: usize,
    path: CString,
}

/// Keeps this code in the process until it exits, even if it is in a library that its host closes.
pub fn keep_own_code_loaded() {
    if let Some(own) = Module::holding(keep_own_code_loaded as *const c_void) {
        // SAFETY: it loads nothing new. It fails for the program itself, which stays anyway.
        unsafe { libc::dlopen(own.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
    }
}

impl Module {
    pub fn holding(address: *const c_void) -> Option<Self> {
        // SAFETY: the structure is only pointers, `dladdr` does not follow the address, and a file name that it gives
        // stays while the library is loaded.
        unsafe {
            let mut place: libc::Dl_info = std::mem::zeroed();
            let found = libc::dladdr(address, &mut place) != 0 && !place.dli_fname.is_null();
            found.then(|| Self { base: place.dli_fbase.addr(), path: CStr::from_ptr(place.dli_fname).into() })
        }
    }

    pub fn name_starts_with(&self, prefix: &str) -> bool {
        self.path.to_bytes().rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(prefix.as_bytes()))
    }

    /// Makes this module's calls of an imported function go to `target`.
    ///
    /// # Safety
    /// The target can stand in for that function for as long as the module is loaded.
    pub unsafe fn redirect(&self, import: &str, target: *const c_void) -> Result<(), String> {
        let loaded = plt_rs::collect_modules().into_iter().find(|module| module.addr() == self.base);
        let module =
            DynamicLibrary::initialize(loaded.ok_or("the loader does not list it")?).map_err(|why| why.to_string())?;
        let offset = module.try_find_function(import).ok_or(format!("it does not import {import}"))?.r_offset as usize;
        let is_read_only = module.library().program_headers().any(|header| {
            header.header_type() == libc::PT_GNU_RELRO
                && offset.wrapping_sub(header.virtual_addr()) < header.memory_size()
        });
        if is_read_only {
            // It leaves the page read-only, which would break a table that was not.
            plt_rs::patch(self.base + offset, target.expose_provenance()).map_err(|why| why.to_string())?;
        } else {
            // SAFETY: it is an aligned and writable entry of the module's table of imports.
            let entry = unsafe { AtomicPtr::from_ptr(with_exposed_provenance_mut(self.base + offset)) };
            entry.store(target.cast_mut(), Ordering::Release);
        }
        Ok(())
    }
}
