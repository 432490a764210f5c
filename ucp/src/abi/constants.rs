//! Flags and numbers. The bits of field masks stand beside their fields, in `structures`.

use std::ffi::c_uint;

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr),* $(,)? })*) => {
        $($(pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub fn check_constants(checks: &mut weftline_testkit::abi::Checks) {
            $($(checks.constant(stringify!($name), $name as i64);)*)*
        }
    };
}

constants! {
    c_uint { UCP_API_MAJOR = 1, UCP_API_MINOR = 22 }
    usize { UCP_ENTITY_NAME_MAX = 32 }
    c_uint { UCS_THREAD_MODE_SINGLE = 0, UCS_THREAD_MODE_MULTI = 2 }
    c_uint { UCS_MEMORY_TYPE_HOST = 0, UCS_MEMORY_TYPE_UNKNOWN = 10 }
    c_uint { UCS_CONFIG_PRINT_CONFIG = 1 << 0, UCS_CONFIG_PRINT_HEADER = 1 << 1, UCS_CONFIG_PRINT_DOC = 1 << 2 }
    u64 {
        UCP_FEATURE_TAG = 1 << 0,
        UCP_FEATURE_RMA = 1 << 1,
        UCP_FEATURE_AMO32 = 1 << 2,
        UCP_FEATURE_AMO64 = 1 << 3,
        UCP_FEATURE_WAKEUP = 1 << 4,
        UCP_FEATURE_STREAM = 1 << 5,
        UCP_FEATURE_AM = 1 << 6,
    }
    c_uint { UCP_WAKEUP_EDGE = 1 << 16 }
    c_uint { UCP_ERR_HANDLING_MODE_NONE = 0, UCP_ERR_HANDLING_MODE_FAILOVER = 2 }
    c_uint { UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0, UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2 }
    c_uint { UCP_EP_CLOSE_FLAG_FORCE = 1 << 0, UCP_EP_CLOSE_MODE_FORCE = 0 }
    u64 {
        UCP_DATATYPE_CONTIG = 0,
        UCP_DATATYPE_IOV = 2,
        UCP_DATATYPE_GENERIC = 7,
        UCP_DATATYPE_SHIFT = 3,
        UCP_DATATYPE_CLASS_MASK = 7,
    }
    c_uint {
        UCP_MEM_MAP_NONBLOCK = 1 << 0,
        UCP_MEM_MAP_ALLOCATE = 1 << 1,
        UCP_MEM_MAP_FIXED = 1 << 2,
        UCP_MEM_MAP_LOCK = 1 << 4,
        UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
        UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9,
    }
    u64 { UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0 }
    u32 {
        UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
        UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
        UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
        UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
        UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
        UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
        UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
    }
    u32 { UCP_AM_SEND_FLAG_REPLY = 1 << 0, UCP_AM_SEND_FLAG_EAGER = 1 << 1, UCP_AM_SEND_FLAG_RNDV = 1 << 2 }
    u64 {
        UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
        UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
        UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17,
    }
    c_uint { UCP_CB_PARAM_FLAG_DATA = 1 << 0 }
    u32 { UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0 }
    c_uint {
        UCP_ATOMIC_OP_ADD = 0,
        UCP_ATOMIC_OP_SWAP = 1,
        UCP_ATOMIC_OP_CSWAP = 2,
        UCP_ATOMIC_OP_AND = 3,
        UCP_ATOMIC_OP_OR = 4,
        UCP_ATOMIC_OP_XOR = 5,
        UCP_ATOMIC_POST_OP_ADD = 0,
        UCP_ATOMIC_POST_OP_AND = 1,
        UCP_ATOMIC_POST_OP_OR = 2,
        UCP_ATOMIC_POST_OP_XOR = 3,
    }
}
