//! An operation's bytes as UCP describes them: contiguous, a list, or the callbacks of a generic datatype.

use std::io::{IoSlice, IoSliceMut};

use weftline::{CallbackError, InOrder, Pack, PackRuns, Source, Target, Unpack};

use crate::abi::*;
use crate::context::check_memory_type;
use crate::status::{Result, Status, null_argument, status};

/// The datatype of plain bytes.
pub const BYTES: u64 = contiguous(1);

pub const fn contiguous(element: usize) -> u64 {
    (element as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

/// What a generic datatype's handle points to. Each operation takes a copy, since it may outlast the datatype.
#[derive(Clone, Copy)]
struct Generic {
    ops: GenericOps,
    context: Cookie,
}

/// One pass of a generic datatype over a buffer. Dropping it calls `finish`.
pub struct Pass {
    ops: GenericOps,
    state: Cookie,
    len: usize,
    /// Unpacking: the first range that the callback refused, and all after it, with their offset. MPICH refuses a range
    /// that ends within an element, and takes the rest of a message in one piece.
    refused: Option<(usize, Vec<u8>)>,
}

// SAFETY: UCP lets any thread that calls the worker run these callbacks.
unsafe impl Send for Pass {}

impl Pass {
    /// # Safety
    /// `datatype` is from `ucp_dt_create_generic`, and the buffer suits it until the pass is dropped.
    unsafe fn start(datatype: u64, buffer: *mut u8, count: usize, direction: Direction) -> Result<Self> {
        let handle = std::ptr::with_exposed_provenance::<Generic>((datatype & !UCP_DATATYPE_CLASS_MASK) as usize);
        // SAFETY: the caller's promise.
        unsafe {
            let Generic { ops, context } = *handle.as_ref().require("generic datatype")?;
            let size = ops.packed_size.require("datatype's packed_size")?;
            let state = match direction {
                Direction::Out => ops.pack.and(ops.start_pack).require("datatype's pack")?(context, buffer, count),
                Direction::In => ops.unpack.and(ops.start_unpack).require("datatype's unpack")?(context, buffer, count),
            };
            Ok(Self { ops, state, len: size(state), refused: None })
        }
    }

    fn unpack_now(&mut self, offset: usize, bytes: &[u8]) -> Status {
        // SAFETY: the state is that of an unfinished pass, and the bytes are valid during the call.
        let unpack = |unpack: unsafe extern "C" fn(_, _, _, _) -> _| unsafe {
            unpack(self.state, offset, bytes.as_ptr(), bytes.len())
        };
        self.ops.unpack.map_or(Status::INVALID_PARAM, unpack)
    }
}

impl PackRuns for Pass {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack_run(&mut self, offset: usize, out: &mut [u8]) -> std::result::Result<usize, CallbackError> {
        let pack = self.ops.pack.ok_or("the datatype has none")?;
        // SAFETY: the state is that of an unfinished pass, and the room is valid during the call.
        Ok(unsafe { pack(self.state, offset, out.as_mut_ptr(), out.len()) })
    }
}

impl Unpack for Pass {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> std::result::Result<(), CallbackError> {
        if self.refused.is_some() || self.unpack_now(offset, bytes) != Status::OK {
            self.refused.get_or_insert((offset, Vec::new())).1.extend(bytes);
        }
        Ok(())
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if let Some(finish) = self.ops.finish {
            // SAFETY: each pass is finished once.
            unsafe { finish(self.state) };
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Out,
    In,
}

/// A caller's buffer, which it lends until its operation has completed.
pub enum Data {
    Contiguous {
        start: *mut u8,
        len: usize,
        element: usize,
    },
    /// The pieces that are not empty, and their total length.
    List(Vec<Piece>, usize),
    Generic(Box<InOrder<Pass>>),
}

/// The length of a contiguous buffer in host memory that is as it should be. `None` leaves the rest to [`Data::new`].
#[inline(always)]
pub fn plain_len(param: Param, buffer: *mut u8, count: usize) -> Option<usize> {
    let len = if param.mask() & (UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_MEMORY_TYPE) == 0 {
        count
    } else {
        let datatype = param.datatype().get().unwrap_or(BYTES);
        let is_plain = datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG
            && param.memory_type().get().is_none_or(|memory| memory == UCS_MEMORY_TYPE_HOST);
        count.checked_mul((datatype >> UCP_DATATYPE_SHIFT) as usize).filter(|_| is_plain)?
    };
    (!buffer.is_null() || len == 0).then_some(len)
}

fn too_long() -> Status {
    Status::INVALID_PARAM.because("the buffer's length is more than memory can hold")
}

impl Data {
    /// # Safety
    /// The arguments are those of a call from C, and the result is dropped once that operation has completed.
    #[inline]
    pub unsafe fn new(param: Param, buffer: *mut u8, count: usize, direction: Direction) -> Result<Self> {
        check_memory_type(param.memory_type().get())?;
        // SAFETY: the caller's promise.
        unsafe { Self::of_type(param.datatype().get().unwrap_or(BYTES), buffer, count, direction) }
    }

    /// As `new`, for the room of a message of `len` bytes. A list is read only as far as it holds that many, as UCX
    /// reads it: `ucx_perftest` passes the number of bytes in place of that of the pieces.
    ///
    /// # Safety
    /// As for `new`.
    pub unsafe fn for_message(param: Param, buffer: *mut u8, mut count: usize, len: usize) -> Result<Self> {
        if param.datatype().get().is_some_and(|it| it & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_IOV)
            && !buffer.is_null()
        {
            let (mut needed, mut left) = (0, len);
            while left > 0 && needed < count {
                // SAFETY: the caller's list has that piece.
                left = left.saturating_sub(unsafe { buffer.cast::<Piece>().add(needed).read() }.length);
                needed += 1;
            }
            count = needed;
        }
        // SAFETY: the caller's promise.
        unsafe { Self::new(param, buffer, count, Direction::In) }
    }

    #[inline]
    unsafe fn of_type(datatype: u64, buffer: *mut u8, count: usize, direction: Direction) -> Result<Self> {
        match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_CONTIG => {
                let element = (datatype >> UCP_DATATYPE_SHIFT) as usize;
                match count.checked_mul(element).filter(|&len| len <= isize::MAX as usize).ok_or_else(too_long)? {
                    1.. if buffer.is_null() => Err(null_argument("buffer")),
                    len => Ok(Self::Contiguous { start: buffer, len, element }),
                }
            }
            // SAFETY: the caller's promise.
            UCP_DATATYPE_IOV => unsafe { Self::list(buffer.cast(), count) },
            UCP_DATATYPE_GENERIC => {
                // SAFETY: the caller's promise.
                Ok(Self::Generic(Box::new(InOrder::new(unsafe { Pass::start(datatype, buffer, count, direction) }?))))
            }
            class => Err(Status::INVALID_PARAM.because(format_args!("datatypes of class {class} are not supported"))),
        }
    }

    unsafe fn list(first: *const Piece, count: usize) -> Result<Self> {
        if first.is_null() && count > 0 {
            return Err(null_argument("list of pieces"));
        }
        // SAFETY: the caller's list has that many pieces.
        let pieces = (0..count).map(|at| unsafe { first.add(at).read() }).filter(|piece| piece.length > 0);
        let pieces: Vec<Piece> = pieces.collect();
        if pieces.iter().any(|piece| piece.buffer.is_null()) {
            return Err(null_argument("buffer of a piece"));
        }
        let len = pieces.iter().try_fold(0isize, |len, piece| len.checked_add_unsigned(piece.length));
        Ok(Self::List(pieces, len.ok_or_else(too_long)?.unsigned_abs()))
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Contiguous { len, .. } | Self::List(_, len) => *len,
            Self::Generic(pass) => pass.packed_len(),
        }
    }

    /// The bytes to send.
    #[inline]
    pub fn source(&mut self) -> Source<'_> {
        // SAFETY: the caller lends the bytes for as long as `self` lives.
        unsafe {
            match self {
                Self::Contiguous { start, len, .. } => Source::from_raw_parts(*start, *len),
                Self::List(pieces, _) => {
                    let slice = |piece: &Piece| IoSlice::new(std::slice::from_raw_parts(piece.buffer, piece.length));
                    Source::gather(&pieces.iter().map(slice).collect::<Vec<_>>())
                }
                Self::Generic(pass) => Source::packed(&mut **pass),
            }
        }
    }

    /// Calls `post` with the room to receive into.
    #[inline]
    pub fn with_target<T>(&mut self, post: impl FnOnce(Target<'_>) -> T) -> T {
        // SAFETY: the caller lends the room for as long as `self` lives.
        unsafe {
            match self {
                Self::Contiguous { start, len, .. } => post(Target::from_raw_parts(*start, *len)),
                Self::List(pieces, _) => {
                    let slice =
                        |piece: &Piece| IoSliceMut::new(std::slice::from_raw_parts_mut(piece.buffer, piece.length));
                    post(Target::scatter(&mut pieces.iter().map(slice).collect::<Vec<_>>()))
                }
                Self::Generic(pass) => post(Target::unpacked(&mut **pass)),
            }
        }
    }

    /// Stores the next `bytes`, which fit behind the `offset` that have been stored so far.
    pub fn append(&mut self, offset: usize, mut bytes: &[u8]) {
        assert!(bytes.len() <= self.len() - offset);
        match self {
            _ if bytes.is_empty() => {}
            // SAFETY: the caller lends the room, and the bytes fit.
            Self::Contiguous { start, .. } => unsafe { start.add(offset).copy_from(bytes.as_ptr(), bytes.len()) },
            Self::List(pieces, _) => {
                // What has been stored is cut off the list, so that each piece is visited once.
                for piece in pieces.iter_mut() {
                    let Some(part) = bytes.split_off(..piece.length.min(bytes.len())).filter(|it| !it.is_empty())
                    else {
                        break;
                    };
                    // SAFETY: as above.
                    unsafe { piece.buffer.copy_from(part.as_ptr(), part.len()) };
                    *piece = Piece { buffer: piece.buffer.wrapping_add(part.len()), length: piece.length - part.len() };
                }
                pieces.drain(..pieces.iter().take_while(|piece| piece.length == 0).count());
            }
            Self::Generic(pass) => _ = pass.unpack(offset, bytes),
        }
    }

    /// Ends the operation's use of the buffer, and says whether all that was received could be unpacked.
    pub fn finish(self) -> Status {
        let Self::Generic(mut pass) = self else { return Status::OK };
        let pass = pass.get_mut();
        pass.refused.take().map_or(Status::OK, |(offset, rest)| pass.unpack_now(offset, &rest))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(ops: Option<&GenericOps>, context: Cookie, out: Out<u64>) -> Status {
    status(|| {
        let (ops, out) = (*ops.require("table of callbacks")?, out.require("room for the datatype")?);
        out.write(Box::into_raw(Box::new(Generic { ops, context })).expose_provenance() as u64 | UCP_DATATYPE_GENERIC);
        Ok(())
    })
}

/// MPI layers pass it their contiguous datatypes too.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    let handle = (datatype & !UCP_DATATYPE_CLASS_MASK) as usize;
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC && handle != 0 {
        // SAFETY: it is from `ucp_dt_create_generic`, and is not used again.
        drop(unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut::<Generic>(handle)) });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_dt_query(datatype: u64, attr: Option<Masked<DatatypeAttr>>) -> Status {
    status(|| {
        let attr = attr.require("structure of attributes")?;
        let count = attr.count().get().unwrap_or(1);
        if !attr.packed_size().is_named() {
            return Ok(());
        }
        let len = if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG {
            count.checked_mul((datatype >> UCP_DATATYPE_SHIFT) as usize).ok_or_else(too_long)?
        } else {
            let buffer = attr.buffer().require("UCP_DATATYPE_ATTR_FIELD_BUFFER")?;
            // SAFETY: the caller describes such a buffer, which is only measured.
            unsafe { Data::of_type(datatype, buffer, count, Direction::Out) }?.len()
        };
        attr.packed_size().set(len);
        Ok(())
    })
}
