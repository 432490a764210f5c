//! The part of DAT 2.0's binary interface that the transport uses, under the names that its headers give.
//!
//! Everything here is declared through three macros, which also list it for the test against those headers.

use std::ffi::{c_char, c_void};

/// A `DAT_RETURN`.
pub type Code = u32;

/// Any of DAT's objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

// SAFETY: a handle only names an object; each call that passes one answers for its use.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NULL: Self = Self(std::ptr::null_mut());

    pub fn as_ptr(self) -> *mut c_void {
        self.0
    }
}

pub type AgentFunction = Option<unsafe extern "C" fn(*mut c_void, Handle)>;

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u64)] = &[$((concat!("DAT_", stringify!($name)), $name as u64)),*];
    };
}

macro_rules! records {
    ($($form:ident $name:ident = $c:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub $form $name { $(pub $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: it holds only integers, raw pointers and optional functions, for which zeros are valid.
                    unsafe { std::mem::zeroed() }
                }
            }

            #[cfg(test)]
            impl super::headers::Spelling for $name {
                fn in_c() -> String {
                    $c.into()
                }
            }
        )*

        #[cfg(test)]
        pub(super) const RECORDS: &[super::headers::Record] = &[$(super::headers::Record {
            name: $c,
            size: size_of::<$name>(),
            alignment: align_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// The entry points of libdat2.
        pub struct Functions { $(pub $name: unsafe extern "C" fn($($argument),*) -> Code,)* }

        impl Functions {
            /// # Safety
            /// The library is DAT 2.0's, and stays loaded for as long as the functions are used.
            pub unsafe fn find(library: &libloading::os::unix::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise gives each symbol the type that is declared here.
                unsafe { Ok(Self { $($name: *library.get(concat!("dat_", stringify!($name)).as_bytes())?,)* }) }
            }
        }

        #[cfg(test)]
        pub(super) fn signatures() -> Vec<(&'static str, Vec<String>)> {
            use super::headers::Spelling;
            vec![$((concat!("dat_", stringify!($name)), vec![$(<$argument>::in_c()),*])),*]
        }
    };
}

constants! {
    VERSION_MAJOR: u32 = 2;
    VERSION_MINOR: u32 = 0;
    NAME_MAX_LENGTH: usize = 256;
    TIMEOUT_INFINITE: u32 = u32::MAX;

    SUCCESS: Code = 0;
    TYPE_MASK: Code = 0x3fff_0000;
    SUBTYPE_MASK: Code = 0xffff;
    CONN_QUAL_IN_USE: Code = 0x2_0000;
    PROVIDER_NOT_FOUND: Code = 0xa_0000;

    IA_FIELD_ALL: u64 = 0x3f_ffff_ffff;
    PROVIDER_FIELD_ALL: u64 = 0x7fff_ffff;
    CR_FIELD_PRIVATE_DATA_SIZE: u32 = 0x4;
    CR_FIELD_PRIVATE_DATA: u32 = 0x8;

    CLOSE_GRACEFUL_FLAG: u32 = 1;
    COMPLETION_DEFAULT_FLAG: u32 = 0;
    CONNECT_DEFAULT_FLAG: u32 = 0;
    PSP_CONSUMER_FLAG: u32 = 0;
    QOS_BEST_EFFORT: u32 = 0;
    SERVICE_TYPE_RC: u32 = 0;
    EVD_CR_FLAG: u32 = 0x10;
    EVD_DTO_FLAG: u32 = 0x20;
    EVD_CONNECTION_FLAG: u32 = 0x40;

    MEM_TYPE_VIRTUAL: u32 = 0;
    VA_TYPE_VA: u32 = 0;
    MEM_PRIV_LOCAL_READ_FLAG: u32 = 0x1;
    MEM_PRIV_REMOTE_READ_FLAG: u32 = 0x2;
    MEM_PRIV_LOCAL_WRITE_FLAG: u32 = 0x10;
    MEM_PRIV_REMOTE_WRITE_FLAG: u32 = 0x20;

    DTO_COMPLETION_EVENT: u32 = 0x1;
    IB_DTO_EVENT: u32 = 0x4_0000;
    CONNECTION_REQUEST_EVENT: u32 = 0x2001;
    CONNECTION_EVENT_ESTABLISHED: u32 = 0x4001;
    CONNECTION_EVENT_PEER_REJECTED: u32 = 0x4002;
    CONNECTION_EVENT_NON_PEER_REJECTED: u32 = 0x4003;
    CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR: u32 = 0x4004;
    CONNECTION_EVENT_DISCONNECTED: u32 = 0x4005;
    CONNECTION_EVENT_BROKEN: u32 = 0x4006;
    CONNECTION_EVENT_TIMED_OUT: u32 = 0x4007;
    CONNECTION_EVENT_UNREACHABLE: u32 = 0x4008;

    DTO_SUCCESS: u32 = 0;
    DTO_ERR_FLUSHED: u32 = 1;
    DTO_ERR_LOCAL_LENGTH: u32 = 2;
    DTO_ERR_LOCAL_EP: u32 = 3;
    DTO_ERR_LOCAL_PROTECTION: u32 = 4;
    DTO_ERR_BAD_RESPONSE: u32 = 5;
    DTO_ERR_REMOTE_ACCESS: u32 = 6;
    DTO_ERR_REMOTE_RESPONDER: u32 = 7;
    DTO_ERR_TRANSPORT: u32 = 8;
    DTO_ERR_RECEIVER_NOT_READY: u32 = 9;
}

records! {
    struct ProviderInfo = "DAT_PROVIDER_INFO" {
        ia_name: [u8; NAME_MAX_LENGTH],
        dapl_version_major: u32,
        dapl_version_minor: u32,
        is_thread_safe: u32,
    }

    struct AdapterAttributes = "DAT_IA_ATTR" {
        adapter_name: [u8; NAME_MAX_LENGTH],
        vendor_name: [u8; NAME_MAX_LENGTH],
        hardware_version_major: u32,
        hardware_version_minor: u32,
        firmware_version_major: u32,
        firmware_version_minor: u32,
        // The header lets a program write through this, but the memory is the provider's, which binds to it.
        ia_address_ptr: *const libc::sockaddr,
        max_eps: i32,
        max_dto_per_ep: i32,
        max_rdma_read_per_ep_in: i32,
        max_rdma_read_per_ep_out: i32,
        max_evds: i32,
        max_evd_qlen: i32,
        max_iov_segments_per_dto: i32,
        max_lmrs: i32,
        max_lmr_block_size: u32,
        max_lmr_virtual_address: u64,
        max_pzs: i32,
        max_message_size: u32,
        max_rdma_size: u32,
        max_rmrs: i32,
        max_rmr_target_address: u64,
        max_srqs: i32,
        max_ep_per_srq: i32,
        max_recv_per_srq: i32,
        max_iov_segments_per_rdma_read: i32,
        max_iov_segments_per_rdma_write: i32,
        max_rdma_read_in: i32,
        max_rdma_read_out: i32,
        max_rdma_read_per_ep_in_guaranteed: u32,
        max_rdma_read_per_ep_out_guaranteed: u32,
        zb_supported: u32,
        extension_supported: u32,
        extension_version: i32,
        num_transport_attr: i32,
        transport_attr: *const c_void,
        num_vendor_attr: i32,
        vendor_attr: *const c_void,
    }

    struct ProviderAttributes = "DAT_PROVIDER_ATTR" {
        provider_name: [u8; NAME_MAX_LENGTH],
        provider_version_major: u32,
        provider_version_minor: u32,
        dapl_version_major: u32,
        dapl_version_minor: u32,
        lmr_mem_types_supported: u32,
        iov_ownership_on_return: u32,
        dat_qos_supported: u32,
        completion_flags_supported: u32,
        is_thread_safe: u32,
        max_private_data_size: i32,
        supports_multipath: u32,
        ep_creator: u32,
        pz_support: u32,
        optimal_buffer_alignment: u32,
        evd_stream_merging_supported: [[u32; 6]; 6],
        srq_supported: u32,
        srq_watermarks_supported: i32,
        srq_ep_pz_difference_supported: u32,
        srq_info_supported: i32,
        ep_recv_info_supported: i32,
        lmr_sync_req: u32,
        dto_async_return_guaranteed: u32,
        rdma_write_for_rdma_read_req: u32,
        rdma_read_lmr_rmr_context_exposure: u32,
        rmr_scope_supported: u32,
        is_signal_safe: u32,
        ha_supported: u32,
        ha_loadbalancing: u32,
        num_provider_specific_attr: i32,
        provider_specific_attr: *const c_void,
    }

    struct EndpointAttributes = "DAT_EP_ATTR" {
        service_type: u32,
        max_message_size: u32,
        max_rdma_size: u32,
        qos: u32,
        recv_completion_flags: u32,
        request_completion_flags: u32,
        max_recv_dtos: i32,
        max_request_dtos: i32,
        max_recv_iov: i32,
        max_request_iov: i32,
        max_rdma_read_in: i32,
        max_rdma_read_out: i32,
        srq_soft_hw: i32,
        max_rdma_read_iov: i32,
        max_rdma_write_iov: i32,
        ep_transport_specific_count: i32,
        ep_transport_specific: *const c_void,
        ep_provider_specific_count: i32,
        ep_provider_specific: *const c_void,
    }

    struct Local = "DAT_LMR_TRIPLET" {
        virtual_address: u64,
        segment_length: u32,
        lmr_context: u32,
    }

    struct Remote = "DAT_RMR_TRIPLET" {
        virtual_address: u64,
        segment_length: u32,
        rmr_context: u32,
    }

    union Cookie = "DAT_DTO_COOKIE" {
        as_ptr: *mut c_void,
        as_64: u64,
    }

    struct SharedMemory = "DAT_SHARED_MEMORY" {
        virtual_address: *mut c_void,
        shared_memory_id: *mut c_void,
    }

    union RegionDescription = "DAT_REGION_DESCRIPTION" {
        for_va: *mut c_void,
        for_shared_memory: SharedMemory,
    }

    struct Agent = "DAT_OS_WAIT_PROXY_AGENT" {
        instance_data: *mut c_void,
        proxy_agent_func: AgentFunction,
    }

    struct RequestParameters = "DAT_CR_PARAM" {
        remote_ia_address_ptr: *const libc::sockaddr,
        remote_port_qual: u64,
        private_data_size: i32,
        private_data: *const u8,
        local_ep_handle: Handle,
    }

    struct TransferData = "DAT_DTO_COMPLETION_EVENT_DATA" {
        ep_handle: Handle,
        user_cookie: Cookie,
        status: u32,
        transfered_length: u32,
        operation: u32,
        rmr_context: u32,
    }

    struct ArrivalData = "DAT_CR_ARRIVAL_EVENT_DATA" {
        sp_handle: Handle,
        local_ia_address_ptr: *const libc::sockaddr,
        conn_qual: u64,
        cr_handle: Handle,
        truncate_flag: u32,
    }

    struct ConnectionData = "DAT_CONNECTION_EVENT_DATA" {
        ep_handle: Handle,
        private_data_size: i32,
        private_data: *const u8,
    }

    union EventData = "DAT_EVENT_DATA" {
        dto_completion_event_data: TransferData,
        cr_arrival_event_data: ArrivalData,
        connect_event_data: ConnectionData,
    }

    struct Event = "DAT_EVENT" {
        event_number: u32,
        evd_handle: Handle,
        event_data: EventData,
        event_extension_data: [u64; 8],
    }
}

functions! {
    strerror(Code, *mut *const c_char, *mut *const c_char);
    registry_list_providers(i32, *mut i32, *mut *mut ProviderInfo);
    ia_openv(*mut c_char, i32, *mut Handle, *mut Handle, u32, u32, u32);
    ia_query(Handle, *mut Handle, u64, *mut AdapterAttributes, u64, *mut ProviderAttributes);
    ia_close(Handle, u32);
    pz_create(Handle, *mut Handle);
    pz_free(Handle);
    lmr_create(Handle, u32, RegionDescription, u64, Handle, u32, u32, *mut Handle, *mut u32, *mut u32, *mut u64, *mut u64);
    lmr_free(Handle);
    cno_create(Handle, Agent, *mut Handle);
    cno_modify_agent(Handle, Agent);
    cno_wait(Handle, u32, *mut Handle);
    cno_free(Handle);
    evd_create(Handle, i32, Handle, u32, *mut Handle);
    evd_dequeue(Handle, *mut Event);
    evd_enable(Handle);
    evd_disable(Handle);
    evd_free(Handle);
    psp_create(Handle, u64, Handle, u32, *mut Handle);
    psp_free(Handle);
    cr_query(Handle, u32, *mut RequestParameters);
    cr_accept(Handle, Handle, i32, *mut c_void);
    cr_reject(Handle, i32, *mut c_void);
    ep_create(Handle, Handle, Handle, Handle, Handle, *const EndpointAttributes, *mut Handle);
    ep_connect(Handle, *mut libc::sockaddr, u64, u32, i32, *mut c_void, u32, u32);
    ep_disconnect(Handle, u32);
    ep_post_send(Handle, i32, *mut Local, Cookie, u32);
    ep_post_recv(Handle, i32, *mut Local, Cookie, u32);
    ep_post_rdma_read(Handle, i32, *mut Local, Cookie, *const Remote, u32);
    ep_post_rdma_write(Handle, i32, *mut Local, Cookie, *const Remote, u32);
    ep_free(Handle);
}
