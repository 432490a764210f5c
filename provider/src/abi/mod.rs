//! libfabric's binary interface as of 1.17, which later versions only extend at the ends of structures.
//!
//! Constants have the names of its headers, less the `FI_`. No structure that has grown is ever allocated here.

mod structures;
mod tables;
#[cfg(test)]
pub mod tests;

use std::ffi::c_int;

pub use structures::*;
pub use tables::*;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// What a provider that layers itself over others passes to `getinfo`. Only libfabric's private headers have it.
pub const CORE_PROV_ONLY: u64 = 1 << 59;

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        fn check_constants(checks: &mut weftline_testkit::abi::Checks) {
            $($(checks.constant(concat!("FI_", stringify!($name)), $name as i64);)*)*
        }
    };
}

constants! {
    // Capabilities, and the flags of operations and completions.
    u64 {
        MSG = 1 << 1, RMA = 1 << 2, TAGGED = 1 << 3, ATOMIC = 1 << 4, READ = 1 << 8, WRITE = 1 << 9, RECV = 1 << 10,
        SEND = 1 << 11,
    }
    u64 {
        REMOTE_READ = 1 << 12, REMOTE_WRITE = 1 << 13, MULTI_RECV = 1 << 16, REMOTE_CQ_DATA = 1 << 17, MORE = 1 << 18,
        PEEK = 1 << 19,
    }
    u64 {
        COMPLETION = 1 << 24, INJECT = 1 << 25, INJECT_COMPLETE = 1 << 26, TRANSMIT_COMPLETE = 1 << 27,
        DELIVERY_COMPLETE = 1 << 28,
    }
    u64 {
        MATCH_COMPLETE = 1 << 31, LOCAL_COMM = 1 << 51, REMOTE_COMM = 1 << 52, DIRECTED_RECV = 1 << 59,
        DISCARD = 1 << 58, CLAIM = 1 << 59,
    }
    // The flags of single calls.
    u64 {
        EVENT = 1 << 24, AFFINITY = 1 << 29, NUMERICHOST = 1 << 55, SOURCE = 1 << 57, SYNC_ERR = 1 << 58,
        SYMMETRIC = 1 << 59,
    }
    u64 { SELECTIVE_COMPLETION = 1 << 59, FETCH_ATOMIC = 1 << 58, COMPARE_ATOMIC = 1 << 59 }
    u64 {
        ORDER_SAS = 1 << 8, ORDER_ATOMIC_RAR = 1 << 36, ORDER_ATOMIC_RAW = 1 << 37, ORDER_ATOMIC_WAR = 1 << 38,
        ORDER_ATOMIC_WAW = 1 << 39,
    }

    u64 { ADDR_UNSPEC = u64::MAX, ADDR_NOTAVAIL = u64::MAX }
    u32 { FORMAT_UNSPEC = 0, SOCKADDR = 1, SOCKADDR_IN = 2, SOCKADDR_IN6 = 3, AV_COMPLETE = 5 }
    usize { CLASS_FABRIC = 1, CLASS_DOMAIN = 2, CLASS_EP = 3, CLASS_AV = 11, CLASS_MR = 12 }
    usize { CLASS_EQ = 13, CLASS_CQ = 14, CLASS_CNTR = 15 }
    c_int { EP_RDM = 3, AV_TABLE = 2, MR_BASIC = 1, MR_SCALABLE = 2, MR_ALLOCATED = 32, RM_ENABLED = 2 }
    c_int { PROGRESS_AUTO = 1, PROGRESS_MANUAL = 2, THREAD_SAFE = 1, THREAD_DOMAIN = 3 }
    c_int { GETOPSFLAG = 2, SETOPSFLAG = 3, ENABLE = 6, OPT_ENDPOINT = 0, OPT_MIN_MULTI_RECV = 0 }
    c_int { WAIT_NONE = 0, WAIT_UNSPEC = 1, WAIT_YIELD = 5, CQ_FORMAT_CONTEXT = 1 }
    c_int { INT32 = 4, UINT32 = 5, INT64 = 6, UINT64 = 7 }
    c_int { MIN = 0, MAX = 1, SUM = 2, LOR = 4, LAND = 5, BOR = 6, BAND = 7, LXOR = 8, BXOR = 9 }
    c_int { ATOMIC_READ = 10, ATOMIC_WRITE = 11, CSWAP = 12 }
    c_int { LOG_WARN = 0, LOG_INFO = 2, LOG_DOMAIN = 2, PARAM_STRING = 0 }
    // Errors beyond the system's.
    c_int { EOTHER = 256, ETOOSMALL = 257, EOPBADSTATE = 258, EAVAIL = 259, EBADFLAGS = 260, ENOEQ = 261 }
    c_int { EDOMAIN = 262, ETRUNC = 265, ENOKEY = 266, ENOAV = 267 }
}
