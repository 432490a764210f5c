//! Buffers that a worker holds for the length of an operation.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use weftline_core::memory::Region;
use weftline_core::{Error, ErrorKind, Result};

use crate::data::{Data, Pack, Source, Target, Unpack};
use crate::erased;
use crate::memory::Memory;

/// The buffer of an owned operation. Its [`Completion`](crate::Completion) hands it back.
#[non_exhaustive]
pub enum Buffer {
    /// A send takes its contents. A receive fills up to its *capacity*, and sets its length.
    Vec(Vec<u8>),
    /// Bytes that many sends can share.
    Shared(Arc<[u8]>),
    /// Pieces to gather, or to scatter into; each counts with its length, which stays as it is.
    List(Vec<Vec<u8>>),
    /// A [slice](Memory::slice) of a memory, to send from or to receive into.
    Memory(Arc<Memory>, Range<usize>),
    /// A callback that produces a send's bytes.
    Pack(Box<dyn Pack>),
    /// A callback that consumes a receive's bytes.
    Unpack(Box<dyn Unpack>),
}

impl Buffer {
    /// The [`Pack`] or [`Unpack`] callback as the `T` that it was. Any other buffer comes back as the error.
    pub fn into_callback<T: 'static>(self) -> Result<Box<T>, Self> {
        match self {
            Self::Pack(packer) => erased::downcast(packer).map_err(Self::Pack),
            Self::Unpack(unpacker) => erased::downcast(unpacker).map_err(Self::Unpack),
            other => Err(other),
        }
    }
}

/// Every variant keeps its bytes on the heap, so what these return stays valid while the buffer is only moved.
impl Buffer {
    #[inline(always)]
    pub(crate) fn as_source(&mut self) -> Result<Data> {
        match self {
            Self::Vec(bytes) => Ok(Data::flat(Region::host(bytes.as_mut_ptr(), bytes.len()))),
            _ => self.as_rare_source(),
        }
    }

    #[inline(never)]
    fn as_rare_source(&mut self) -> Result<Data> {
        match self {
            Self::Shared(bytes) => Ok(Source::from(&**bytes).0),
            Self::List(pieces) => Ok(list(pieces)),
            Self::Memory(memory, range) => Ok(Source::from(memory.slice(range.clone())?).0),
            Self::Pack(packer) => Ok(Source::packed(&mut **packer).0),
            _ => Err(Error::new(ErrorKind::Argument, format!("cannot send from a {self:?}"))),
        }
    }

    #[inline(always)]
    pub(crate) fn as_target(&mut self) -> Result<Data> {
        match self {
            Self::Vec(bytes) => {
                bytes.clear();
                Ok(Data::flat(Region::host(bytes.as_mut_ptr(), bytes.capacity())))
            }
            _ => self.as_rare_target(),
        }
    }

    pub(crate) fn as_target_of_its_length(&mut self) -> Result<Data> {
        if matches!(self, Self::Vec(_)) { self.as_source() } else { self.as_rare_target() }
    }

    #[inline(never)]
    fn as_rare_target(&mut self) -> Result<Data> {
        match self {
            Self::List(pieces) => Ok(list(pieces)),
            Self::Memory(memory, range) => Ok(Target::from(memory.slice(range.clone())?).0),
            Self::Unpack(unpacker) => Ok(Target::unpacked(&mut **unpacker).0),
            _ => Err(Error::new(ErrorKind::Argument, format!("cannot receive into a {self:?}"))),
        }
    }

    /// Records that a receive brought `len` bytes, of which the buffer took what fits.
    ///
    /// # Safety
    /// That many were written through `as_target`.
    #[inline]
    pub(crate) unsafe fn set_received(&mut self, len: usize) {
        if let Self::Vec(bytes) = self {
            // SAFETY: within the capacity, and initialised by the caller's promise.
            unsafe { bytes.set_len(len.min(bytes.capacity())) };
        }
    }
}

fn list(pieces: &mut [Vec<u8>]) -> Data {
    Data::list(pieces.iter_mut().map(|piece| Region::host(piece.as_mut_ptr(), piece.len())))
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self::Vec(bytes)
    }
}

impl From<Arc<[u8]>> for Buffer {
    fn from(bytes: Arc<[u8]>) -> Self {
        Self::Shared(bytes)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Vec(bytes) => write!(f, "Buffer::Vec of {} bytes", bytes.len()),
            Self::Shared(bytes) => write!(f, "Buffer::Shared of {} bytes", bytes.len()),
            Self::List(pieces) => write!(f, "Buffer::List of {} pieces", pieces.len()),
            Self::Memory(_, range) => write!(f, "Buffer::Memory of {} bytes", range.len()),
            Self::Pack(_) => f.write_str("Buffer::Pack"),
            Self::Unpack(_) => f.write_str("Buffer::Unpack"),
        }
    }
}
