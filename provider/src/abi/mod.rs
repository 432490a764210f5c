//! libfabric's binary interface as of 1.17, which later versions only extend at the ends of structures.
//!
//! Constants have the names of its headers, less the `FI_`. No structure that has grown is ever allocated here.

mod structures;
mod tables;

use std::ffi::c_int;

pub use structures::*;
pub use tables::*;

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

macro_rules! bits {
    ($($name:ident = $bit:literal),* $(,)?) => { $(pub const $name: u64 = 1 << $bit;)* };
}

// Capabilities, and the flags of operations and completions.
bits!(MSG = 1, RMA = 2, TAGGED = 3, ATOMIC = 4, READ = 8, WRITE = 9, RECV = 10, SEND = 11);
bits!(REMOTE_READ = 12, REMOTE_WRITE = 13, MULTI_RECV = 16, REMOTE_CQ_DATA = 17, MORE = 18, PEEK = 19);
bits!(COMPLETION = 24, INJECT = 25, INJECT_COMPLETE = 26, TRANSMIT_COMPLETE = 27, DELIVERY_COMPLETE = 28);
bits!(MATCH_COMPLETE = 31, LOCAL_COMM = 51, REMOTE_COMM = 52, DIRECTED_RECV = 59, DISCARD = 58, CLAIM = 59);
// The flags of single calls.
bits!(EVENT = 24, AFFINITY = 29, NUMERICHOST = 55, SOURCE = 57, SYNC_ERR = 58, SYMMETRIC = 59);
bits!(SELECTIVE_COMPLETION = 59, FETCH_ATOMIC = 58, COMPARE_ATOMIC = 59);
// What a provider that layers itself over others passes to `getinfo`.
bits!(CORE_PROV_ONLY = 59);
bits!(ORDER_SAS = 8, ORDER_ATOMIC_RAR = 36, ORDER_ATOMIC_RAW = 37, ORDER_ATOMIC_WAR = 38, ORDER_ATOMIC_WAW = 39);

macro_rules! numbers {
    ($type:ty: $($name:ident = $value:expr),* $(,)?) => { $(pub const $name: $type = $value;)* };
}

numbers!(u64: ADDR_UNSPEC = u64::MAX, ADDR_NOTAVAIL = u64::MAX);
numbers!(u32: FORMAT_UNSPEC = 0, SOCKADDR = 1, SOCKADDR_IN = 2, SOCKADDR_IN6 = 3, AV_COMPLETE = 5);
numbers!(usize: CLASS_FABRIC = 1, CLASS_DOMAIN = 2, CLASS_EP = 3, CLASS_AV = 11, CLASS_MR = 12);
numbers!(usize: CLASS_EQ = 13, CLASS_CQ = 14, CLASS_CNTR = 15);
numbers!(c_int: EP_RDM = 3, AV_TABLE = 2, MR_BASIC = 1, MR_SCALABLE = 2, RM_ENABLED = 2);
numbers!(c_int: PROGRESS_AUTO = 1, PROGRESS_MANUAL = 2, THREAD_SAFE = 1, THREAD_DOMAIN = 3);
numbers!(c_int: GETOPSFLAG = 2, SETOPSFLAG = 3, ENABLE = 6, OPT_ENDPOINT = 0, OPT_MIN_MULTI_RECV = 0);
numbers!(c_int: WAIT_NONE = 0, WAIT_UNSPEC = 1, WAIT_YIELD = 5, CQ_FORMAT_CONTEXT = 1);
numbers!(c_int: INT32 = 4, UINT32 = 5, INT64 = 6, UINT64 = 7);
numbers!(c_int: MIN = 0, MAX = 1, SUM = 2, LOR = 4, LAND = 5, BOR = 6, BAND = 7, LXOR = 8, BXOR = 9);
numbers!(c_int: ATOMIC_READ = 10, ATOMIC_WRITE = 11, CSWAP = 12);
numbers!(c_int: LOG_WARN = 0, LOG_INFO = 2, LOG_DOMAIN = 2, PARAM_STRING = 0);
// Errors beyond the system's.
numbers!(c_int: EOTHER = 256, ETOOSMALL = 257, EOPBADSTATE = 258, EAVAIL = 259, EBADFLAGS = 260, ENOEQ = 261);
numbers!(c_int: EDOMAIN = 262, ETRUNC = 265, ENOKEY = 266, ENOAV = 267);
