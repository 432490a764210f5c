//! libibverbs: the types and inline calls of `rdma-sys`, and its functions from a library that is loaded on first use.
//!
//! Linking with it would load the system's copy before the program's own, wherever weftline is preloaded. An MPI that
//! brings its own rdma-core, as conda's do, then cannot start. This way the copy that is loaded already is the one
//! used.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};
pub use rdma_sys::*;
use weftline_core::{Error, ErrorKind, Result};

static LOADED: OnceLock<Result<Calls>> = OnceLock::new();

/// Loads the library, for good. Its functions may be called only if this succeeds.
pub fn load() -> Result<&'static Calls> {
    let missing = |why: libloading::Error| Error::new(ErrorKind::Unavailable, format!("cannot load libibverbs: {why}"));
    LOADED.get_or_init(|| Calls::find().map_err(missing)).as_ref().map_err(Error::clone)
}

/// Declares functions of the library, each of which hides its namesake in `rdma-sys`.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Calls {
            $($name: unsafe extern "C" fn($($type),*) $(-> $result)?,)*
        }

        impl Calls {
            fn find() -> std::result::Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers only register drivers, and the types are those of verbs.h.
                unsafe {
                    std::mem::forget(Library::open(Some("libibverbs.so.1"), RTLD_NOW | RTLD_GLOBAL)?);
                    // As for a linked library, a tool that is preloaded may stand in for any function.
                    let process = Library::this();
                    Ok(Self { $($name: *process.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }

        $(
            pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
                let calls = load().expect("a domain opens only where libibverbs loads");
                // SAFETY: the caller keeps the function's own contract.
                unsafe { (calls.$name)($($argument),*) }
            }
        )*

        /// It compiles only if each type is the one that `rdma-sys` has made from the header.
        #[cfg(test)]
        #[allow(dead_code)]
        fn types_are_those_of_the_header() {
            use rdma_sys::*;
            use self::_ibv_query_gid_ex;
            $(let _: unsafe extern "C" fn($($type),*) $(-> $result)? = $name;)*
        }
    };
}

functions! {
    fn ibv_fork_init() -> c_int;
    fn ibv_is_fork_initialized() -> ibv_fork_status;
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(list: *mut *mut ibv_device);
    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(context: *mut ibv_context) -> c_int;
    fn ibv_query_device(context: *mut ibv_context, attributes: *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(context: *mut ibv_context, port: u8, attributes: *mut _compat_ibv_port_attr) -> c_int;
    // What the header's `ibv_query_gid_ex` calls. `rdma-sys` lacks it.
    fn _ibv_query_gid_ex(context: *mut ibv_context, port: u32, index: u32, entry: *mut ibv_gid_entry, flags: u32, size: usize)
        -> c_int;
    fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, key: *mut u16) -> c_int;
    fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int;
    fn ibv_ack_async_event(event: *mut ibv_async_event);
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
    fn ibv_reg_mr_iova2(domain: *mut ibv_pd, start: *mut c_void, len: usize, iova: u64, access: c_uint) -> *mut ibv_mr;
    fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int;
    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
    fn ibv_create_cq(context: *mut ibv_context, len: c_int, own: *mut c_void, channel: *mut ibv_comp_channel, vector: c_int)
        -> *mut ibv_cq;
    fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
    fn ibv_get_cq_event(channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, own: *mut *mut c_void) -> c_int;
    fn ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint);
    fn ibv_create_srq(domain: *mut ibv_pd, attributes: *mut ibv_srq_init_attr) -> *mut ibv_srq;
    fn ibv_destroy_srq(queue: *mut ibv_srq) -> c_int;
    fn ibv_create_qp(domain: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(pair: *mut ibv_qp, attributes: *mut ibv_qp_attr, mask: c_int) -> c_int;
    fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int;
    fn ibv_create_ah(domain: *mut ibv_pd, attributes: *mut ibv_ah_attr) -> *mut ibv_ah;
    fn ibv_destroy_ah(handle: *mut ibv_ah) -> c_int;
    fn ibv_port_state_str(state: ibv_port_state::Type) -> *const c_char;
    fn ibv_wc_status_str(status: ibv_wc_status::Type) -> *const c_char;
}
