//! The structures that libfabric's calls pass.

use std::ffi::{c_char, c_int, c_void};

use super::FidOps;

/// A caller's own pointer, which is only ever handed back.
pub type Cookie = usize;

/// `struct fid`
#[repr(C)]
pub struct Fid {
    pub class: usize,
    pub context: Cookie,
    pub ops: &'static FidOps,
}

/// `struct fi_info`
#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    pub dest_addrlen: usize,
    pub src_addr: *mut c_void,
    pub dest_addr: *mut c_void,
    pub handle: *mut c_void,
    pub tx: Option<&'static mut TxAttr>,
    pub rx: Option<&'static mut RxAttr>,
    pub ep: Option<&'static mut EpAttr>,
    pub domain: Option<&'static mut DomainAttr>,
    pub fabric: Option<&'static mut FabricAttr>,
}

/// `struct fi_tx_attr`
#[repr(C)]
pub struct TxAttr {
    pub caps: u64,
    pub mode: u64,
    pub op_flags: u64,
    pub msg_order: u64,
    pub comp_order: u64,
    pub inject_size: usize,
    pub size: usize,
    pub iov_limit: usize,
    pub rma_iov_limit: usize,
}

/// `struct fi_rx_attr`
#[repr(C)]
pub struct RxAttr {
    pub caps: u64,
    pub mode: u64,
    pub op_flags: u64,
    pub msg_order: u64,
    pub comp_order: u64,
    pub total_buffered_recv: usize,
    pub size: usize,
    pub iov_limit: usize,
}

/// `struct fi_ep_attr`
#[repr(C)]
pub struct EpAttr {
    pub kind: c_int,
    pub protocol: u32,
    pub protocol_version: u32,
    pub max_msg_size: usize,
    pub msg_prefix_size: usize,
    pub max_order_sizes: [usize; 3],
    pub mem_tag_format: u64,
    pub tx_ctx_cnt: usize,
    pub rx_ctx_cnt: usize,
    pub auth_key_size: usize,
}

/// `struct fi_domain_attr`
#[repr(C)]
pub struct DomainAttr {
    pub domain: *mut c_void,
    pub name: *mut c_char,
    pub threading: c_int,
    pub control_progress: c_int,
    pub data_progress: c_int,
    pub resource_mgmt: c_int,
    pub av_type: c_int,
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
    pub cq_cnt: usize,
    pub ep_cnt: usize,
    pub tx_ctx_cnt: usize,
    pub rx_ctx_cnt: usize,
    pub max_ep_tx_ctx: usize,
    pub max_ep_rx_ctx: usize,
    pub max_ep_stx_ctx: usize,
    pub max_ep_srx_ctx: usize,
    pub cntr_cnt: usize,
    pub mr_iov_limit: usize,
    pub caps: u64,
    pub mode: u64,
    pub auth_key: *mut u8,
    pub auth_key_size: usize,
    pub max_err_data: usize,
    pub mr_cnt: usize,
}

/// `struct fi_fabric_attr`
#[repr(C)]
pub struct FabricAttr {
    pub fabric: *mut c_void,
    pub name: *mut c_char,
    pub prov_name: *mut c_char,
    pub prov_version: u32,
    pub api_version: u32,
}

/// `struct fi_av_attr`
#[repr(C)]
pub struct AvAttr {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub ep_per_node: usize,
    pub name: *const c_char,
    pub map_addr: *mut c_void,
    pub flags: u64,
}

/// `struct fi_cq_attr`
#[repr(C)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
}

/// `struct fi_eq_attr`
#[repr(C)]
pub struct EqAttr {
    pub size: usize,
    pub flags: u64,
    pub wait_obj: c_int,
}

/// `struct fi_cntr_attr`
#[repr(C)]
pub struct CntrAttr {
    pub events: c_int,
    pub wait_obj: c_int,
    pub wait_set: *mut c_void,
    pub flags: u64,
}

/// `struct fi_mr_attr`
#[repr(C)]
pub struct MrAttr {
    pub iov: *const Piece,
    pub iov_count: usize,
    pub access: u64,
    pub offset: u64,
    pub requested_key: u64,
    pub context: Cookie,
    pub auth_key_size: usize,
}

/// `struct fi_atomic_attr`
#[repr(C)]
pub struct AtomicAttr {
    pub count: usize,
    pub size: usize,
}

/// `struct iovec`, and `struct fi_ioc`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Piece {
    pub start: *mut u8,
    pub len: usize,
}

/// `struct fi_rma_iov`, and `struct fi_rma_ioc`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RemotePiece {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}

/// `struct fi_msg`
#[repr(C)]
pub struct Msg {
    pub iov: *const Piece,
    pub desc: Cookie,
    pub iov_count: usize,
    pub addr: u64,
    pub context: Cookie,
    pub data: u64,
}

/// `struct fi_msg_tagged`
#[repr(C)]
pub struct MsgTagged {
    pub iov: *const Piece,
    pub desc: Cookie,
    pub iov_count: usize,
    pub addr: u64,
    pub tag: u64,
    pub ignore: u64,
    pub context: Cookie,
    pub data: u64,
}

/// `struct fi_msg_rma`
#[repr(C)]
pub struct MsgRma {
    pub iov: *const Piece,
    pub desc: Cookie,
    pub iov_count: usize,
    pub addr: u64,
    pub remote: *const RemotePiece,
    pub remote_count: usize,
    pub context: Cookie,
    pub data: u64,
}

/// `struct fi_msg_atomic`
#[repr(C)]
pub struct MsgAtomic {
    pub iov: *const Piece,
    pub desc: Cookie,
    pub iov_count: usize,
    pub addr: u64,
    pub remote: *const RemotePiece,
    pub remote_count: usize,
    pub datatype: c_int,
    pub op: c_int,
    pub context: Cookie,
}

/// `struct fi_cq_tagged_entry`, of which every other format is the start
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub context: Cookie,
    pub flags: u64,
    pub len: usize,
    pub buf: usize,
    pub data: u64,
    pub tag: u64,
}

/// The end of both kinds of error entry.
#[repr(C)]
pub struct ErrorDetail {
    pub err: c_int,
    pub prov_errno: c_int,
    pub data: *mut c_char,
    pub data_size: usize,
}

/// `struct fi_cq_err_entry`
#[repr(C)]
pub struct CqError {
    pub entry: Entry,
    pub olen: usize,
    pub detail: ErrorDetail,
    /// Only callers of version 1.20 or later have room for this.
    pub src_addr: u64,
}

/// `struct fi_eq_entry`
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Event {
    pub fid: usize,
    pub context: Cookie,
    pub data: u64,
}

/// `struct fi_eq_err_entry`
#[repr(C)]
pub struct EqError {
    pub event: Event,
    pub detail: ErrorDetail,
}
