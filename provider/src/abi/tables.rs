//! Tables of calls. Each starts with its size, by which libfabric's inline functions know which entries it has.

use std::ffi::{c_char, c_int, c_void};

use super::{Cookie, FabricAttr, Fid, Info};

/// `struct fi_provider`
#[repr(C)]
pub struct Provider {
    pub version: u32,
    pub fi_version: u32,
    /// libfabric's own.
    pub context: [usize; 4],
    pub name: *const c_char,
    pub getinfo: unsafe extern "C" fn(u32, *const c_char, *const c_char, u64, Option<&Info>, *mut *mut Info) -> c_int,
    pub fabric: unsafe extern "C" fn(&FabricAttr, *mut *mut Fid, Cookie) -> c_int,
    pub cleanup: extern "C" fn(),
}

/// `struct fi_ops`, which every object has.
#[repr(C)]
pub struct FidOps {
    pub size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
    pub ops_open: unsafe extern "C" fn(*mut Fid, *const c_char, u64, *mut *const c_void, Cookie) -> c_int,
}

/// Any other `struct fi_ops_*`, with its `N` calls in the order of its header.
#[repr(C)]
pub struct Table<const N: usize> {
    size: usize,
    calls: [*const (); N],
}

// SAFETY: it holds only the addresses of functions.
unsafe impl<const N: usize> Sync for Table<N> {}

impl<const N: usize> Table<N> {
    pub const fn new(calls: [*const (); N]) -> Self {
        Self { size: size_of::<Self>(), calls }
    }
}

/// Declares a [`Table`] for a structure of the headers. Each entry is named as there, and so is its function unless
/// that is given.
macro_rules! table {
    ($visibility:vis static $name:ident: $type:ty = $in_c:literal [$($entry:ident $(= $call:expr)?),* $(,)?]) => {
        $visibility static $name: $type = $crate::abi::Table::new([$(table!(@call $entry $($call)?) as *const ()),*]);

        #[cfg(test)]
        #[allow(non_snake_case)]
        mod $name {
            #[test]
            fn has_the_order_of_its_header() {
                $crate::abi::tests::check(|checks| {
                    for (at, entry) in ["size", $(stringify!($entry)),*].into_iter().enumerate() {
                        checks.field(concat!("struct ", $in_c), entry, at * size_of::<usize>(), size_of::<usize>());
                    }
                });
            }
        }
    };
    (@call $entry:ident) => { $entry };
    (@call $entry:ident $call:expr) => { $call };
}
pub(crate) use table;

/// Stands for any call that is not offered. In C's calling conventions the caller clears its arguments away.
pub extern "C" fn absent() -> isize {
    -libc::ENOSYS as isize
}
