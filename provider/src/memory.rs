//! Memory regions: the caller chooses the key, and peers count offsets from the region's start.

use std::ffi::c_int;

use weftline::{Access, ErrorKind, Memory};

use crate::abi::{self, Cookie, Fid, MrAttr, Piece, Table, table};
use crate::domain::Domain;
use crate::fault::{Fault, check_flags, refuse, status};
use crate::object::{Class, Object, class};

#[repr(C)]
struct Region {
    /// No local buffer needs one.
    descriptor: Cookie,
    key: u64,
    /// Absent where peers have no right.
    _memory: Option<Memory>,
}

impl Class for Region {
    class!(Region, abi::CLASS_MR);
}

table!(pub static CALLS: Table<3> = "fi_ops_mr" [reg, regv, regattr]);
/// `struct fi_weftline_domain_ops`
pub static EXTENSION: Table<1> = Table::new([invalidate as *const ()]);

unsafe extern "C" fn reg(
    domain: &Object<Domain>,
    start: *mut u8,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut Fid,
    context: Cookie,
) -> c_int {
    status(|| {
        check_flags("fi_mr_reg", flags, 0)?;
        if offset != 0 {
            return Err(refuse(libc::EINVAL, "a region's offset must be 0"));
        }
        // Any atomic may both read and write.
        let rights = match (access & abi::REMOTE_READ != 0, access & abi::REMOTE_WRITE != 0) {
            (true, true) => Some(Access::ALL),
            (true, false) => Some(Access::READ),
            (false, true) => Some(Access::WRITE),
            (false, false) => None,
        };
        // SAFETY: the caller keeps what peers access valid until it closes the region, and C holds no references.
        let memory = rights.map(|rights| unsafe { domain.shared.context.register_numbered(start, len, rights, key) });
        let memory = memory.transpose().map_err(|error| match error.kind() {
            ErrorKind::Argument | ErrorKind::Key => refuse(abi::ENOKEY, error),
            _ => Fault::from(error),
        })?;
        if let Some(memory) = memory.as_ref().filter(|_| domain.shared.pins_regions) {
            memory.pin();
        }
        // SAFETY: the caller has room for a pointer.
        unsafe { Object::publish(Region { descriptor: 0, key, _memory: memory }, context, out) }
    })
}

unsafe extern "C" fn regv(
    domain: &Object<Domain>,
    pieces: *const Piece,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut Fid,
    context: Cookie,
) -> c_int {
    if count != 1 {
        return status(|| Err(refuse(libc::EINVAL, format_args!("a region has one piece, and this has {count}"))));
    }
    // SAFETY: there is one piece, and the rest of the contract is the same.
    unsafe { reg(domain, (*pieces).start, (*pieces).len, access, offset, key, flags, out, context) }
}

unsafe extern "C" fn regattr(domain: &Object<Domain>, attr: &MrAttr, flags: u64, out: *mut *mut Fid) -> c_int {
    if domain.shared.api >= abi::version(1, 5) && attr.auth_key_size != 0 {
        return status(|| Err(refuse(libc::EINVAL, "regions take no authorization key")));
    }
    // SAFETY: the same contract.
    unsafe {
        regv(domain, attr.iov, attr.iov_count, attr.access, attr.offset, attr.requested_key, flags, out, attr.context)
    }
}

extern "C" fn invalidate(domain: &Object<Domain>, start: *const u8, len: usize) -> c_int {
    status(|| {
        domain.shared.context.invalidate(start, len);
        Ok(())
    })
}
