//! What a device says of itself: a ConnectX-5 with one InfiniBand port.

use rustix::io::Errno;
use weftline_connectx_ledger::{Fault, MAX_QUEUES, Settings, guid};
use zerocopy::{Immutable, IntoBytes};

use crate::Outcome;
use crate::commands::CORE_OUT;
use crate::fabric::{Fabric, MAX_KEYS, Owner};
use crate::ioctl::{DRIVER_OUT, Request};
use crate::registers::REGISTER;

pub const MAX_CQE: u32 = (1 << 22) - 1;
pub const MAX_RD_ATOMIC: u8 = 16;
pub const MAX_RECEIVE_WQE: usize = 512;
pub const MAX_SEND_WQE: usize = 1024;
pub const MTU: u64 = 4096;
/// The same, as `enum ibv_mtu`.
pub const MTU_CODE: u8 = 5;
pub const PARTITION_KEYS: u16 = 4;
const MAX_WR: u32 = 32768;

/// `ib_uverbs_ex_query_device_resp`, up to the capabilities that the model lacks.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Device {
    fw_ver: u64,
    node_guid: u64,
    sys_image_guid: u64,
    max_mr_size: u64,
    page_size_cap: u64,
    vendor_id: u32,
    vendor_part_id: u32,
    hw_ver: u32,
    max_qp: u32,
    max_qp_wr: u32,
    device_cap_flags: u32,
    max_sge: u32,
    max_sge_rd: u32,
    max_cq: u32,
    max_cqe: u32,
    max_mr: u32,
    max_pd: u32,
    max_qp_rd_atom: u32,
    max_ee_rd_atom: u32,
    max_res_rd_atom: u32,
    max_qp_init_rd_atom: u32,
    max_ee_init_rd_atom: u32,
    atomic_cap: u32,
    unused_limits: [u32; 8],
    max_ah: u32,
    fmr_limits: [u32; 2],
    max_srq: u32,
    max_srq_wr: u32,
    max_srq_sge: u32,
    max_pkeys: u16,
    local_ca_ack_delay: u8,
    phys_port_cnt: u8,
    reserved: u32,
    comp_mask: u32,
    response_length: u32,
    odp_general_caps: u64,
    rc_odp_caps: u32,
    uc_odp_caps: u32,
}

pub fn device(fabric: &Fabric, caller: Owner, request: &mut Request) {
    const ATOMIC_HCA: u32 = 1;
    const RC_RNR_NAK_GEN: u32 = 1 << 12;
    const ODP_SUPPORT: u64 = 1;
    const ODP_SEND_RECV_WRITE_READ: u32 = 0xf;
    let queues = MAX_QUEUES as u32;
    let device = Device {
        fw_ver: 16 << 32,
        node_guid: guid(caller.device).to_be(),
        sys_image_guid: guid(0).to_be(),
        max_mr_size: u64::MAX,
        page_size_cap: !0xfff,
        vendor_id: 0x2c9,
        vendor_part_id: 0x1017,
        max_qp: fabric.device(caller).max_qp,
        max_qp_wr: MAX_WR,
        device_cap_flags: RC_RNR_NAK_GEN,
        max_sge: 30,
        max_sge_rd: 30,
        max_cq: queues,
        max_cqe: MAX_CQE,
        max_mr: MAX_KEYS as u32,
        max_pd: queues,
        max_qp_rd_atom: MAX_RD_ATOMIC.into(),
        max_res_rd_atom: u32::from(MAX_RD_ATOMIC) * queues,
        max_qp_init_rd_atom: MAX_RD_ATOMIC.into(),
        atomic_cap: ATOMIC_HCA,
        max_ah: i32::MAX as u32,
        max_srq: queues,
        max_srq_wr: MAX_WR - 1,
        max_srq_sge: 31,
        max_pkeys: PARTITION_KEYS,
        phys_port_cnt: 1,
        response_length: request.length(CORE_OUT) as u32,
        odp_general_caps: ODP_SUPPORT,
        rc_odp_caps: ODP_SEND_RECV_WRITE_READ,
        ..Device::default()
    };
    request.reply(CORE_OUT, &device);
    request.reply(DRIVER_OUT, &());
}

/// `ib_uverbs_query_port_resp`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Port {
    port_cap_flags: u32,
    max_msg_sz: u32,
    violation_counters: [u32; 2],
    gid_tbl_len: u32,
    pkey_tbl_len: u16,
    lid: u16,
    sm_lid: u16,
    state: u8,
    max_mtu: u8,
    active_mtu: u8,
    lmc: u8,
    max_vl_num: u8,
    subnet_manager: [u8; 3],
    active_width: u8,
    active_speed: u8,
    phys_state: u8,
    link_layer: u8,
    flags: u16,
}

pub fn port(fabric: &Fabric, caller: Owner, request: &mut Request) -> Outcome {
    if request.value(0) != 1 {
        return Err(Errno::INVAL);
    }
    // One lane or four, of EDR, HDR or NDR.
    let (active_width, active_speed) = match fabric.device(caller).gigabits {
        25 => (1, 32),
        50 => (1, 64),
        100 => (2, 32),
        200 => (2, 64),
        400 => (2, 128),
        _ => return Err(Errno::INVAL),
    };
    let port = Port {
        max_msg_sz: fabric.ledger.settings.max_message,
        gid_tbl_len: 1,
        pkey_tbl_len: PARTITION_KEYS,
        lid: fabric.lid(caller),
        sm_lid: 1,
        state: if fabric.is_active(caller) { 4 } else { 1 }, // active or down
        max_mtu: MTU_CODE,
        active_mtu: MTU_CODE,
        max_vl_num: 1,
        active_width,
        active_speed,
        phys_state: 5, // link up
        link_layer: 1, // InfiniBand
        flags: fabric.device(caller).needs_grh.min(1),
        ..Port::default()
    };
    request.reply(1, &port);
    Ok(())
}

/// `ib_uverbs_gid_entry` for index 0 of port 1, whose type (InfiniBand) and network device are 0.
fn gid_entry(caller: Owner) -> Vec<u8> {
    [&caller.gid()[..], [0u32, 1, 0, 0].as_bytes()].concat()
}

pub fn gid(caller: Owner, request: &mut Request) -> Outcome {
    if (request.value(0), request.value(1)) != (1, 0) {
        return Err(Errno::INVAL);
    }
    request.reply(3, &gid_entry(caller)[..]);
    Ok(())
}

pub fn gid_table(caller: Owner, request: &mut Request) -> Outcome {
    if request.length(2) == 0 {
        return Err(Errno::INVAL);
    }
    request.reply(2, &gid_entry(caller)[..]);
    request.reply(3, &1u64);
    Ok(())
}

/// `mlx5_ib_alloc_ucontext_resp`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct Context {
    qp_tab_size: u32,
    bf_reg_size: u32,
    /// Left 0, so that libmlx5 asks for pages and decides who shares a register.
    tot_bfregs: u32,
    cache_line_size: u32,
    max_sq_desc_sz: u16,
    max_rq_desc_sz: u16,
    max_send_wqebb: u32,
    max_recv_wr: u32,
    max_srq_recv_wr: u32,
    num_ports: u16,
    flow_action_flags: u16,
    comp_mask: u32,
    response_length: u32,
    cqe_version: u8,
    cmds_supp_uhw: u8,
    eth_min_inline: u8,
    clock_info_versions: u8,
    hca_core_clock_offset: u64,
    log_uar_size: u32,
    num_uars_per_page: u32,
}

pub fn context(settings: &Settings, request: &mut Request) {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    let context = Context {
        qp_tab_size: 1 << 24,
        bf_reg_size: if settings.has(Fault::NoBlueFlame) { 0 } else { REGISTER as u32 },
        cache_line_size: 64,
        max_sq_desc_sz: MAX_SEND_WQE as u16,
        max_rq_desc_sz: MAX_RECEIVE_WQE as u16,
        max_send_wqebb: MAX_WR,
        max_recv_wr: MAX_WR,
        max_srq_recv_wr: MAX_WR - 1,
        num_ports: 1,
        response_length: size_of::<Context>() as u32,
        cqe_version: 1,
        cmds_supp_uhw: 1, // the extended device query
        log_uar_size: 12,
        num_uars_per_page: 1,
        ..Context::default()
    };
    request.reply(0, &1u32); // completion vectors
    request.reply(1, &OPTIONAL_MR_ACCESS);
    request.reply(DRIVER_OUT, &context);
}
