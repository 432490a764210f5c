//! The calls for kernels on a GPU, which are refused.

use crate::abi::Cookie;
use crate::status::Status;

fn refuse() -> Status {
    Status::UNSUPPORTED.because("weftline has no calls for GPUs")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_local_mem_list_create(_params: Cookie, _out: Cookie) -> Status {
    refuse()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_remote_mem_list_create(_params: Cookie, _out: Cookie) -> Status {
    refuse()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_init(_worker: Cookie, _params: Cookie, _counter: Cookie) -> Status {
    refuse()
}

// The rest have no status to return, and take a list or a counter, of which there is none.

#[unsafe(no_mangle)]
extern "C" fn ucp_device_get_mem_list_length(_list: Cookie) -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release(_list: Cookie) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_read(_worker: Cookie, _params: Cookie, _counter: Cookie) -> u64 {
    0
}
