//! The structures that UCP's calls pass, and its callbacks.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::net::SocketAddr;
use std::ptr::NonNull;

use socket2::SockAddr;

use super::{Field, Masked, Out, Text, UCP_ENTITY_NAME_MAX};
use crate::endpoint::Endpoint;
use crate::listener::ConnectionRequest;
use crate::status::{Result, Status};

/// A caller's own pointer, which is only ever handed back.
pub type Cookie = *mut c_void;
/// The pointer to a request that the caller sees, or null or an error in its place.
pub type StatusPointer = *mut c_void;
/// A function whose true type its place tells.
pub type AnyCallback = unsafe extern "C" fn();
pub type RequestHook = unsafe extern "C" fn(*mut c_void);
pub type Name = [c_char; UCP_ENTITY_NAME_MAX];

/// As much of `text` as fits, with a terminator.
pub fn name(text: &str) -> Name {
    let kept = &text.as_bytes()[..text.len().min(UCP_ENTITY_NAME_MAX - 1)];
    std::array::from_fn(|at| kept.get(at).map_or(0, |&byte| byte as c_char))
}

/// Declares structures, each with its name in C. In one that has a mask, each field has the name and the number of its
/// bit there.
macro_rules! structures {
    (
        plain { $($plain:ident = $plain_in_c:literal { $($member:ident: $member_type:ty),* $(,)? })* }
        masked { $($masked:ident = $masked_in_c:literal by $mask:ident: $mask_type:ty {
            $($field:ident: $type:ty = $bit_name:ident $bit:literal),* $(,)?
        })* }
    ) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $plain { $(pub $member: $member_type),* }
        )*
        $(
            #[repr(C)]
            pub struct $masked { pub $mask: $mask_type, $(pub $field: $type),* }

            #[allow(dead_code, reason = "each field is declared, whether or not it matters here")]
            impl Masked<$masked> {
                #[inline(always)]
                pub fn mask(self) -> $mask_type {
                    // SAFETY: the mask is always there.
                    unsafe { (*self.0.as_ptr()).$mask }
                }

                $(
                    #[inline(always)]
                    pub fn $field(self) -> Field<$type> {
                        // SAFETY: the structure has each field that its mask names.
                        let place = || unsafe { NonNull::new_unchecked(&raw mut (*self.0.as_ptr()).$field) };
                        Field((self.mask() & 1 << $bit != 0).then(place))
                    }
                )*
            }
        )*

        #[cfg(test)]
        pub fn check_structures(checks: &mut weftline_testkit::abi::Checks) {
            use std::mem::offset_of;
            $(
                checks.size($plain_in_c, size_of::<$plain>());
                $(checks.field($plain_in_c, stringify!($member), offset_of!($plain, $member), size_of::<$member_type>());)*
            )*
            $(
                checks.size($masked_in_c, size_of::<$masked>());
                checks.field($masked_in_c, stringify!($mask), 0, size_of::<$mask_type>());
                $(
                    checks.field($masked_in_c, stringify!($field), offset_of!($masked, $field), size_of::<$type>());
                    checks.constant(stringify!($bit_name), 1 << $bit);
                )*
            )*
        }
    };
}

structures! {
    plain {
        TagInfo = "ucp_tag_recv_info_t" { sender_tag: u64, length: usize }
        Piece = "ucp_dt_iov_t" { buffer: *mut u8, length: usize }
        GenericOps = "ucp_generic_dt_ops_t" {
            start_pack: Option<unsafe extern "C" fn(Cookie, *const u8, usize) -> Cookie>,
            start_unpack: Option<unsafe extern "C" fn(Cookie, *mut u8, usize) -> Cookie>,
            packed_size: Option<unsafe extern "C" fn(Cookie) -> usize>,
            pack: Option<unsafe extern "C" fn(Cookie, usize, *mut u8, usize) -> usize>,
            unpack: Option<unsafe extern "C" fn(Cookie, usize, *const u8, usize) -> Status>,
            finish: Option<unsafe extern "C" fn(Cookie)>,
        }
        SocketAddress = "ucs_sock_addr_t" { addr: *const libc::sockaddr, addrlen: libc::socklen_t }
        ErrorHandler = "ucp_err_handler_t" {
            cb: Option<unsafe extern "C" fn(Cookie, NonNull<Endpoint>, Status)>,
            arg: Cookie,
        }
        AcceptHandler = "ucp_listener_accept_handler_t" {
            cb: Option<unsafe extern "C" fn(NonNull<Endpoint>, Cookie)>,
            arg: Cookie,
        }
        ConnectionHandler = "ucp_listener_conn_handler_t" {
            cb: Option<unsafe extern "C" fn(*mut ConnectionRequest, Cookie)>,
            arg: Cookie,
        }
        AmReceiveParam = "ucp_am_recv_param_t" { recv_attr: u64, reply_ep: Option<NonNull<Endpoint>> }
        PolledEndpoint = "ucp_stream_poll_ep_t" {
            ep: NonNull<Endpoint>,
            user_data: Cookie,
            flags: c_uint,
            reserved: [u8; 16],
        }
        TransportEntry = "ucp_transport_entry_t" { transport_name: *const c_char, device_name: *const c_char }
        Transports = "ucp_transports_t" { entries: *mut u8, num_entries: c_uint, entry_size: usize }
    }
    masked {
        LibraryAttr = "ucp_lib_attr_t" by field_mask: u64 {
            max_thread_level: c_uint = UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL 0,
        }
        ContextParams = "ucp_params_t" by field_mask: u64 {
            features: u64 = UCP_PARAM_FIELD_FEATURES 0,
            request_size: usize = UCP_PARAM_FIELD_REQUEST_SIZE 1,
            request_init: Option<RequestHook> = UCP_PARAM_FIELD_REQUEST_INIT 2,
            request_cleanup: Option<RequestHook> = UCP_PARAM_FIELD_REQUEST_CLEANUP 3,
            tag_sender_mask: u64 = UCP_PARAM_FIELD_TAG_SENDER_MASK 4,
            mt_workers_shared: c_int = UCP_PARAM_FIELD_MT_WORKERS_SHARED 5,
            estimated_num_eps: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_EPS 6,
            estimated_num_ppn: usize = UCP_PARAM_FIELD_ESTIMATED_NUM_PPN 7,
            name: Text = UCP_PARAM_FIELD_NAME 8,
            node_local_id: usize = UCP_PARAM_FIELD_NODE_LOCAL_ID 9,
        }
        ContextAttr = "ucp_context_attr_t" by field_mask: u64 {
            request_size: usize = UCP_ATTR_FIELD_REQUEST_SIZE 0,
            thread_mode: c_uint = UCP_ATTR_FIELD_THREAD_MODE 1,
            memory_types: u64 = UCP_ATTR_FIELD_MEMORY_TYPES 2,
            name: Name = UCP_ATTR_FIELD_NAME 3,
            device_counter_size: usize = UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE 4,
        }
        WorkerParams = "ucp_worker_params_t" by field_mask: u64 {
            thread_mode: c_uint = UCP_WORKER_PARAM_FIELD_THREAD_MODE 0,
            cpu_mask: [u64; 16] = UCP_WORKER_PARAM_FIELD_CPU_MASK 1,
            events: c_uint = UCP_WORKER_PARAM_FIELD_EVENTS 2,
            user_data: Cookie = UCP_WORKER_PARAM_FIELD_USER_DATA 3,
            event_fd: c_int = UCP_WORKER_PARAM_FIELD_EVENT_FD 4,
            flags: u64 = UCP_WORKER_PARAM_FIELD_FLAGS 5,
            name: Text = UCP_WORKER_PARAM_FIELD_NAME 6,
            am_alignment: usize = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT 7,
            client_id: u64 = UCP_WORKER_PARAM_FIELD_CLIENT_ID 8,
        }
        WorkerAttr = "ucp_worker_attr_t" by field_mask: u64 {
            thread_mode: c_uint = UCP_WORKER_ATTR_FIELD_THREAD_MODE 0,
            address_flags: u32 = UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS 2,
            address: *mut u8 = UCP_WORKER_ATTR_FIELD_ADDRESS 1,
            address_length: usize = UCP_WORKER_ATTR_FIELD_ADDRESS 1,
            max_am_header: usize = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER 3,
            name: Name = UCP_WORKER_ATTR_FIELD_NAME 4,
            max_debug_string: usize = UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING 5,
        }
        AddressAttr = "ucp_worker_address_attr_t" by field_mask: u64 {
            worker_uid: u64 = UCP_WORKER_ADDRESS_ATTR_FIELD_UID 0,
        }
        EndpointParams = "ucp_ep_params_t" by field_mask: u64 {
            address: *const u8 = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS 0,
            err_mode: c_uint = UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE 1,
            err_handler: ErrorHandler = UCP_EP_PARAM_FIELD_ERR_HANDLER 2,
            user_data: Cookie = UCP_EP_PARAM_FIELD_USER_DATA 3,
            flags: c_uint = UCP_EP_PARAM_FIELD_FLAGS 5,
            sockaddr: SocketAddress = UCP_EP_PARAM_FIELD_SOCK_ADDR 4,
            conn_request: *mut ConnectionRequest = UCP_EP_PARAM_FIELD_CONN_REQUEST 6,
            name: Text = UCP_EP_PARAM_FIELD_NAME 7,
            local_sockaddr: SocketAddress = UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR 8,
        }
        EndpointAttr = "ucp_ep_attr_t" by field_mask: u64 {
            name: Name = UCP_EP_ATTR_FIELD_NAME 0,
            local_sockaddr: libc::sockaddr_storage = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR 1,
            remote_sockaddr: libc::sockaddr_storage = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR 2,
            transports: Transports = UCP_EP_ATTR_FIELD_TRANSPORTS 3,
            user_data: Cookie = UCP_EP_ATTR_FIELD_USER_DATA 4,
        }
        EstimateParams = "ucp_ep_evaluate_perf_param_t" by field_mask: u64 {
            message_size: usize = UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE 0,
        }
        EstimateAttr = "ucp_ep_evaluate_perf_attr_t" by field_mask: u64 {
            estimated_time: f64 = UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME 0,
        }
        ListenerParams = "ucp_listener_params_t" by field_mask: u64 {
            sockaddr: SocketAddress = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR 0,
            accept_handler: AcceptHandler = UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER 1,
            conn_handler: ConnectionHandler = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER 2,
        }
        ListenerAttr = "ucp_listener_attr_t" by field_mask: u64 {
            sockaddr: libc::sockaddr_storage = UCP_LISTENER_ATTR_FIELD_SOCKADDR 0,
        }
        ConnectionRequestAttr = "ucp_conn_request_attr_t" by field_mask: u64 {
            client_address: libc::sockaddr_storage = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR 0,
            client_id: u64 = UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID 1,
        }
        MapParams = "ucp_mem_map_params_t" by field_mask: u64 {
            address: *mut u8 = UCP_MEM_MAP_PARAM_FIELD_ADDRESS 0,
            length: usize = UCP_MEM_MAP_PARAM_FIELD_LENGTH 1,
            flags: c_uint = UCP_MEM_MAP_PARAM_FIELD_FLAGS 2,
            prot: c_uint = UCP_MEM_MAP_PARAM_FIELD_PROT 3,
            memory_type: c_uint = UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE 4,
            exported_memh_buffer: Cookie = UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER 5,
        }
        MemoryAttr = "ucp_mem_attr_t" by field_mask: u64 {
            address: *mut u8 = UCP_MEM_ATTR_FIELD_ADDRESS 0,
            length: usize = UCP_MEM_ATTR_FIELD_LENGTH 1,
            mem_type: c_uint = UCP_MEM_ATTR_FIELD_MEM_TYPE 2,
        }
        AdviceParams = "ucp_mem_advise_params_t" by field_mask: u64 {
            address: *mut u8 = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS 0,
            length: usize = UCP_MEM_ADVISE_PARAM_FIELD_LENGTH 1,
            advice: c_uint = UCP_MEM_ADVISE_PARAM_FIELD_ADVICE 2,
        }
        PackParams = "ucp_memh_pack_params_t" by field_mask: u64 {
            flags: u64 = UCP_MEMH_PACK_PARAM_FIELD_FLAGS 0,
        }
        CompareParams = "ucp_rkey_compare_params_t" by field_mask: u64 {}
        DatatypeAttr = "ucp_datatype_attr_t" by field_mask: u64 {
            packed_size: usize = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE 0,
            buffer: *mut u8 = UCP_DATATYPE_ATTR_FIELD_BUFFER 1,
            count: usize = UCP_DATATYPE_ATTR_FIELD_COUNT 2,
        }
        AmHandlerParams = "ucp_am_handler_param_t" by field_mask: u64 {
            id: c_uint = UCP_AM_HANDLER_PARAM_FIELD_ID 0,
            flags: u32 = UCP_AM_HANDLER_PARAM_FIELD_FLAGS 1,
            cb: Option<AnyCallback> = UCP_AM_HANDLER_PARAM_FIELD_CB 2,
            arg: Cookie = UCP_AM_HANDLER_PARAM_FIELD_ARG 3,
        }
        RequestAttr = "ucp_request_attr_t" by field_mask: u64 {
            debug_string: Out<c_char> = UCP_REQUEST_ATTR_FIELD_INFO_STRING 0,
            debug_string_size: usize = UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE 1,
            status: Status = UCP_REQUEST_ATTR_FIELD_STATUS 2,
            mem_type: c_uint = UCP_REQUEST_ATTR_FIELD_MEM_TYPE 3,
        }
        RequestParam = "ucp_request_param_t" by op_attr_mask: u32 {
            flags: u32 = UCP_OP_ATTR_FIELD_FLAGS 4,
            request: Cookie = UCP_OP_ATTR_FIELD_REQUEST 0,
            cb: Option<AnyCallback> = UCP_OP_ATTR_FIELD_CALLBACK 1,
            datatype: u64 = UCP_OP_ATTR_FIELD_DATATYPE 3,
            user_data: Cookie = UCP_OP_ATTR_FIELD_USER_DATA 2,
            reply_buffer: *mut u8 = UCP_OP_ATTR_FIELD_REPLY_BUFFER 5,
            memory_type: c_uint = UCP_OP_ATTR_FIELD_MEMORY_TYPE 6,
            recv_info: Cookie = UCP_OP_ATTR_FIELD_RECV_INFO 7,
            memh: Cookie = UCP_OP_ATTR_FIELD_MEMH 8,
            remote_datatype: u64 = UCP_OP_ATTR_FIELD_REMOTE_DATATYPE 9,
            remote: Cookie = UCP_OP_ATTR_FIELD_REMOTE 10,
            remote_count: usize = UCP_OP_ATTR_FIELD_REMOTE_COUNT 11,
        }
    }
}

/// The parameters of an operation.
pub type Param = Masked<RequestParam>;

impl RequestParam {
    /// Parameters in which `op_attr_mask` names nothing.
    pub fn empty() -> Self {
        // SAFETY: every field is a number, a raw pointer or an optional function.
        unsafe { std::mem::zeroed() }
    }
}

impl SocketAddress {
    pub fn read(self) -> Result<SocketAddr> {
        let len =
            if self.addr.is_null() { 0 } else { (self.addrlen as usize).min(size_of::<libc::sockaddr_storage>()) };
        // SAFETY: the caller's address has that length, which the storage holds.
        let copied = unsafe {
            SockAddr::try_init(|storage, _| {
                storage.cast::<u8>().copy_from_nonoverlapping(self.addr.cast(), len);
                Ok(())
            })
        };
        let address = copied.ok().and_then(|(_, address)| address.as_socket());
        let needed = |address: &SocketAddr| SockAddr::from(*address).len() as usize;
        address
            .filter(|address| len >= needed(address))
            .ok_or_else(|| Status::INVALID_PARAM.because("the socket address is neither IPv4 nor IPv6"))
    }
}

pub fn socket_storage(address: SocketAddr) -> libc::sockaddr_storage {
    // SAFETY: socket2's storage is a `sockaddr_storage`.
    unsafe { *SockAddr::from(address).as_storage().view_as() }
}
