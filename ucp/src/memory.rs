//! `ucp_mem_t` and `ucp_rkey_t`. UCP names a remote place by its virtual address, so a key also holds the memory's.

use std::ffi::c_int;

use weftline::{Access, ErrorKind, Memory, Remote, RemoteKey};

use crate::abi::*;
use crate::context::{Context, check_memory_type};
use crate::endpoint::Endpoint;
use crate::framing;
use crate::status::{Result, Status, status, void};
use crate::worker::Worker;

/// The alignment of an allocation.
const PAGE: usize = 4096;

pub struct Mapped {
    /// Absent if it is empty, or is the caller's own and peers have no right to it.
    memory: Option<Memory>,
    is_exposed: bool,
    start: *mut u8,
    len: usize,
}

pub struct Key {
    key: Option<RemoteKey>,
    /// The memory's address at its owner.
    base: u64,
    packed: Box<[u8]>,
}

impl Key {
    /// The place of the `len` bytes at the owner's `address`.
    #[inline(always)]
    pub fn at(&self, address: u64, len: usize) -> Result<Remote<'_>> {
        match (&self.key, address.wrapping_sub(self.base) as usize) {
            (Some(key), offset) if offset <= key.size() && len <= key.size() - offset => Ok(key.at(offset)),
            _ => Err(self.outside(address, len)),
        }
    }

    #[cold]
    fn outside(&self, address: u64, len: usize) -> Status {
        let (base, size) = (self.base, self.key.as_ref().map_or(0, RemoteKey::size));
        Status::INVALID_ADDR
            .because(format_args!("{len} bytes at {address:#x} are not within the key's {size} at {base:#x}"))
    }

    /// Whether accesses are loads and stores.
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.key.as_ref().is_some_and(|key| key.local_pointer().is_some())
    }
}

fn rights(params: Masked<MapParams>) -> Option<Access> {
    let Some(rights) = params.prot().get() else { return Some(Access::ALL) };
    match (rights & UCP_MEM_MAP_PROT_REMOTE_READ != 0, rights & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0) {
        (true, true) => Some(Access::ALL),
        (true, false) => Some(Access::READ),
        (false, true) => Some(Access::WRITE),
        (false, false) => None,
    }
}

fn no_exports() -> Status {
    Status::UNSUPPORTED.because("weftline's UCP has no exported memory handles")
}

/// # Safety
/// The parameters are those of `ucp_mem_map`.
unsafe fn map(context: &weftline::Context, params: Masked<MapParams>) -> Result<Mapped> {
    if params.exported_memh_buffer().is_named() {
        return Err(no_exports());
    }
    check_memory_type(params.memory_type().get())?;
    let (start, flags) = (params.address().get().unwrap_or_default(), params.flags().get().unwrap_or(0));
    let (len, access) = (params.length().require("UCP_MEM_MAP_PARAM_FIELD_LENGTH")?, rights(params));
    let refuse = |why: &str| Err(Status::INVALID_PARAM.because(format_args!("cannot map memory: {why}")));
    let rights = access.unwrap_or(Access::READ);
    // SAFETY: the caller keeps its own memory valid until it unmaps it, and gives up the pages at a fixed address.
    let (memory, start) = unsafe {
        match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            // MPI layers pass any address but null to `free`.
            _ if len == 0 => return Ok(Mapped { memory: None, is_exposed: false, start: std::ptr::null_mut(), len }),
            _ if flags & UCP_MEM_MAP_NONBLOCK != 0 && flags & UCP_MEM_MAP_LOCK != 0 => {
                return refuse("it cannot be locked without blocking");
            }
            (true, true) => (context.allocate_at(start, len, rights), None),
            (true, false) => (context.allocate(len.saturating_add(PAGE), rights), None),
            (false, true) => return refuse("only an allocation can have a fixed address"),
            (false, false) if start.is_null() => return refuse("it has no address, and is not to be allocated"),
            (false, false) if access.is_none() => return Ok(Mapped { memory: None, is_exposed: false, start, len }),
            (false, false) => (context.register_raw(start, len, rights), Some(start)),
        }
    };
    let memory = memory.map_err(|error| match error.kind() {
        ErrorKind::Limit => Status::NO_MEMORY.because(error),
        _ => error.into(),
    })?;
    // Callers count on an allocation to start on a page.
    let start = start.unwrap_or(memory.as_ptr().wrapping_add(memory.as_ptr().align_offset(PAGE)));
    Ok(Mapped { memory: Some(memory), is_exposed: access.is_some(), start, len })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: Option<&Context>,
    params: Option<Masked<MapParams>>,
    out: Out<*mut Mapped>,
) -> Status {
    status(|| {
        let (context, out) = (context.require("context")?, out.require("room for the memory handle")?);
        // SAFETY: the caller's promise.
        let mapped = unsafe { map(&context.inner, params.require("structure of parameters")?) }?;
        out.write(Box::into_raw(Box::new(mapped)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_context: Option<&Context>, mapped: Owned<Mapped>) -> Status {
    status(|| mapped.require("memory handle").map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(mapped: Option<&Mapped>, attr: Option<Masked<MemoryAttr>>) -> Status {
    status(|| {
        let (mapped, attr) = (mapped.require("memory handle")?, attr.require("structure of attributes")?);
        attr.address().set(mapped.start);
        attr.length().set(mapped.len);
        attr.mem_type().set(UCS_MEMORY_TYPE_HOST);
        Ok(())
    })
}

/// Advice is for a device's on-demand paging, which registered memory does not use.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _context: Option<&Context>,
    mapped: Option<&Mapped>,
    params: Option<Masked<AdviceParams>>,
) -> Status {
    status(|| {
        let (mapped, params) = (mapped.require("memory handle")?, params.require("structure of parameters")?);
        let offset =
            params.address().require("UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS")?.addr().wrapping_sub(mapped.start.addr());
        let len = params.length().require("UCP_MEM_ADVISE_PARAM_FIELD_LENGTH")?;
        params.advice().require("UCP_MEM_ADVISE_PARAM_FIELD_ADVICE")?;
        if offset > mapped.len || len > mapped.len - offset {
            return Err(Status::INVALID_PARAM.because("the advice is for bytes outside the memory"));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(size: Text, context: Option<&Context>, stream: File) {
    void(|| {
        let size = size.get().require("description of the memory")?;
        let len = weftline_core::settings::size(size.split(',').next().unwrap_or_default());
        let memory = context
            .require("context")?
            .inner
            .allocate(len.map_err(|why| Status::INVALID_PARAM.because(why))?, Access::ALL)?;
        let (len, key) = (memory.size(), memory.pack_key().len());
        stream.print(&format!("#\n# UCP memory allocation of weftline\n#\n#  {len} bytes, with a key of {key}\n#\n"));
        Ok(())
    });
}

fn pack(mapped: Option<&Mapped>, out: Out<*mut u8>, length: Out<usize>) -> Result {
    let (mapped, out) = (mapped.require("memory handle")?, out.require("room for the key")?);
    let memory = mapped.memory.as_ref().filter(|_| mapped.is_exposed);
    let base = memory.map_or(mapped.start, Memory::as_ptr).addr() as u64;
    let body = [&base.to_le_bytes()[..], &memory.map(Memory::pack_key).unwrap_or_default()].concat();
    let (packed, len) = framing::hand_out(framing::Kind::Key, &body)?;
    out.write(packed);
    length.write(len);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_pack(
    mapped: Option<&Mapped>,
    params: Option<Masked<PackParams>>,
    out: Out<*mut u8>,
    length: Out<usize>,
) -> Status {
    let exports = params.and_then(|params| params.flags().get()).unwrap_or(0) & UCP_MEMH_PACK_FLAG_EXPORT != 0;
    status(|| if exports { Err(no_exports()) } else { pack(mapped, out, length) })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _context: Option<&Context>,
    mapped: Option<&Mapped>,
    out: Out<*mut u8>,
    length: Out<usize>,
) -> Status {
    status(|| pack(mapped, out, length))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_memh_buffer_release(packed: *mut u8, _params: Cookie) {
    // SAFETY: it is one that we have handed out.
    unsafe { framing::release(packed) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_rkey_buffer_release(packed: *mut u8) {
    // SAFETY: it is one that we have handed out.
    unsafe { framing::release(packed) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_rkey_unpack(endpoint: Option<&Endpoint>, packed: *const u8, out: Out<*mut Key>) -> Status {
    status(|| {
        let (endpoint, out) = (endpoint.require("endpoint")?, out.require("room for the key")?);
        // SAFETY: the caller passes a packed key.
        let packed = unsafe { framing::read(framing::Kind::Key, packed) }?;
        let (base, key) =
            packed.split_first_chunk().ok_or_else(|| Status::INVALID_PARAM.because("the packed key is cut short"))?;
        let key = (!key.is_empty()).then(|| endpoint.worker().context.inner.unpack_key(key)).transpose()?;
        out.write(Box::into_raw(Box::new(Key { key, base: u64::from_le_bytes(*base), packed: packed.into() })));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(key: Owned<Key>) {
    void(|| key.require("key").map(drop));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(key: Option<&Key>, address: u64, out: Out<*mut u8>) -> Status {
    status(|| {
        let (key, out) = (key.require("key")?, out.require("room for the pointer")?);
        let (remote, offset) = (key.key.as_ref().ok_or(Status::INVALID_ADDR)?, address.wrapping_sub(key.base) as usize);
        let start = remote.local_pointer().filter(|_| offset < remote.size()).ok_or(Status::INVALID_ADDR)?;
        out.write(start.wrapping_add(offset));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: Option<&Worker>,
    first: Option<&Key>,
    second: Option<&Key>,
    params: Option<Masked<CompareParams>>,
    out: Out<c_int>,
) -> Status {
    status(|| {
        if params.require("structure of parameters")?.mask() != 0 {
            return Err(Status::INVALID_PARAM.because("a comparison of keys takes no parameters"));
        }
        let order = first.require("first key")?.packed.cmp(&second.require("second key")?.packed);
        out.require("room for the result")?.write(order as c_int);
        Ok(())
    })
}
