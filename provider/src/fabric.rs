//! The fabric, which only opens domains and event queues.

use std::ffi::{CStr, c_int};

use crate::abi::{self, Cookie, FabricAttr, Fid, Table, absent, table};
use crate::fault::{Fault, status};
use crate::object::{Class, Object, class};
use crate::{domain, events, host};

#[repr(C)]
pub struct Fabric {
    calls: &'static Table<5>,
    /// The version of libfabric that the caller was written for.
    pub api: u32,
}

table!(static CALLS: Table<5> = "fi_ops_fabric" [
    domain = domain::open, passive_ep = absent, eq_open = events::open, wait_open = absent, trywait = absent,
]);

impl Class for Fabric {
    class!(Fabric, abi::CLASS_FABRIC);
}

pub unsafe extern "C" fn open(attr: &FabricAttr, out: *mut *mut Fid, context: Cookie) -> c_int {
    // SAFETY: the name is null or a C string, and the caller has room for a pointer.
    status(|| unsafe {
        if !attr.name.is_null() && CStr::from_ptr(attr.name) != host::NAME {
            return Err(Fault(libc::ENODATA));
        }
        Object::publish(Fabric { calls: &CALLS, api: attr.api_version }, context, out)
    })
}
