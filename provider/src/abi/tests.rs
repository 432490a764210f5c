//! Our declarations against libfabric's installed headers.

use std::mem::offset_of;
use std::path::Path;

use weftline_testkit::abi::Checks;

use super::*;

/// Runs the checks that `add` makes.
pub fn check(add: impl FnOnce(&mut Checks)) {
    if !Path::new("/usr/include/rdma/fi_tagged.h").exists() {
        return weftline_testkit::skip("the check of the binary interface needs libfabric's headers");
    }
    let mut checks = Checks::new(&[
        "rdma/fi_atomic.h",
        "rdma/fi_cm.h",
        "rdma/fi_errno.h",
        "rdma/fi_tagged.h",
        "rdma/providers/fi_log.h",
        "rdma/providers/fi_prov.h",
    ]);
    add(&mut checks);
    checks.compile(Path::new("/usr/include")).unwrap_or_else(|complaints| panic!("{complaints}"));
}

fn size_of_field<T, F>(_field: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Checks structures. A field has its name in C unless one is given. The fields behind `;` are not C's own, and a field
/// that is not listed does not compile.
macro_rules! structures {
    ($checks:ident: $($name:ident = $in_c:literal {
        $($field:ident $(= $field_in_c:literal)?),* $(; $($other:ident),*)?
    })*) => {$(
        _ = |$name { $($field: _,)* $($($other: _,)*)? }| ();
        $($checks.field(
            concat!("struct ", $in_c),
            [$($field_in_c,)? stringify!($field)][0],
            offset_of!($name, $field),
            size_of_field(|whole: &$name| &whole.$field),
        );)*
    )*};
}

/// Checks the fields of a structure that lies within a larger one of ours.
macro_rules! within {
    ($checks:ident: $name:ident = $in_c:literal { $($($path:ident).+ = $field_in_c:literal),* }) => {$(
        let size = size_of_field(|whole: &$name| &whole.$($path).+);
        $checks.field(concat!("struct ", $in_c), $field_in_c, offset_of!($name, $($path).+), size);
    )*};
}

#[test]
fn structures_are_those_of_the_headers() {
    check(|checks| {
        structures! { checks:
            Fid = "fid" { class = "fclass", context, ops }
            FidOps = "fi_ops" { size, close, bind, control, ops_open }
            Provider = "fi_provider" { version, fi_version, context, name, getinfo, fabric, cleanup }
            Info = "fi_info" {
                next, caps, mode, addr_format, src_addrlen, dest_addrlen, src_addr, dest_addr, handle,
                tx = "tx_attr", rx = "rx_attr", ep = "ep_attr", domain = "domain_attr", fabric = "fabric_attr"
            }
            TxAttr = "fi_tx_attr" {
                caps, mode, op_flags, msg_order, comp_order, inject_size, size, iov_limit, rma_iov_limit
            }
            RxAttr = "fi_rx_attr" { caps, mode, op_flags, msg_order, comp_order, total_buffered_recv, size, iov_limit }
            EpAttr = "fi_ep_attr" {
                kind = "type", protocol, protocol_version, max_msg_size, msg_prefix_size, mem_tag_format, tx_ctx_cnt,
                rx_ctx_cnt, auth_key_size; max_order_sizes
            }
            DomainAttr = "fi_domain_attr" {
                domain, name, threading, control_progress, data_progress, resource_mgmt, av_type, mr_mode, mr_key_size,
                cq_data_size, cq_cnt, ep_cnt, tx_ctx_cnt, rx_ctx_cnt, max_ep_tx_ctx, max_ep_rx_ctx, max_ep_stx_ctx,
                max_ep_srx_ctx, cntr_cnt, mr_iov_limit, caps, mode, auth_key, auth_key_size, max_err_data, mr_cnt
            }
            FabricAttr = "fi_fabric_attr" { fabric, name, prov_name, prov_version, api_version }
            AvAttr = "fi_av_attr" { kind = "type", rx_ctx_bits, count, ep_per_node, name, map_addr, flags }
            CqAttr = "fi_cq_attr" { size, flags, format, wait_obj }
            EqAttr = "fi_eq_attr" { size, flags, wait_obj }
            CntrAttr = "fi_cntr_attr" { events, wait_obj, wait_set, flags }
            MrAttr = "fi_mr_attr" { iov = "mr_iov", iov_count, access, offset, requested_key, context, auth_key_size }
            AtomicAttr = "fi_atomic_attr" { count, size }
            Piece = "iovec" { start = "iov_base", len = "iov_len" }
            Piece = "fi_ioc" { start = "addr", len = "count" }
            RemotePiece = "fi_rma_iov" { addr, len, key }
            RemotePiece = "fi_rma_ioc" { addr, len = "count", key }
            Msg = "fi_msg" { iov = "msg_iov", desc, iov_count, addr, context, data }
            MsgTagged = "fi_msg_tagged" { iov = "msg_iov", desc, iov_count, addr, tag, ignore, context, data }
            MsgRma = "fi_msg_rma" {
                iov = "msg_iov", desc, iov_count, addr, remote = "rma_iov", remote_count = "rma_iov_count", context, data
            }
            MsgAtomic = "fi_msg_atomic" {
                iov = "msg_iov", desc, iov_count, addr, remote = "rma_iov", remote_count = "rma_iov_count", datatype, op,
                context
            }
            Entry = "fi_cq_tagged_entry" { context = "op_context", flags, len, buf, data, tag }
            Event = "fi_eq_entry" { fid, context, data }
        }
        checks.field("struct fi_ep_attr", "max_order_raw_size", offset_of!(EpAttr, max_order_sizes), 8);
        within!(checks: CqError = "fi_cq_err_entry" {
            entry.tag = "tag", olen = "olen", detail.err = "err", detail.prov_errno = "prov_errno",
            detail.data = "err_data", detail.data_size = "err_data_size"
        });
        within!(checks: EqError = "fi_eq_err_entry" {
            event.data = "data", detail.err = "err", detail.prov_errno = "prov_errno", detail.data = "err_data",
            detail.data_size = "err_data_size"
        });
    });
}

#[test]
fn constants_are_those_of_the_headers() {
    check(check_constants);
}
