//! Buffers that a worker holds for the length of an operation.

use std::any::{Any, TypeId};
use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use weftline_core::memory::Region;
use weftline_core::{Error, ErrorKind, Result};

use crate::data::{Data, Pack, Source, Target, Unpack};
use crate::element::Element;
use crate::erased;
use crate::memory::Memory;
use crate::storage::{Growing, Slice, Storage, bounds_of};

/// A buffer that the worker owns during an operation. The operation's [`Completion`](crate::Completion) hands it back.
///
/// | made from | a send or a put takes | a receive fills | a get fills |
/// |---|---|---|---|
/// | `Vec<u8>`, or [`Buffer::typed`] | its length | its capacity, and sets its length | its length |
/// | [`Buffer::growing`] | its length | as much as the message needs | nothing: it has no length |
/// | `Box<[u8]>`, or [`Buffer::slice_mut`] | all of it | all of it at most | all of it |
/// | `Arc<[u8]>`, `Bytes`, or [`Buffer::slice`] | all of it | nothing: it is read-only | nothing: it is read-only |
///
/// `bytes::Bytes` needs the feature `bytes`, which `tokio` turns on.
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
    /// A typed vector, a boxed slice, `Bytes` or a range. [`into_inner`](Self::into_inner) gives it back.
    Other(OtherBuffer),
}

/// The contents of a [`Buffer::Other`].
pub struct OtherBuffer(Box<dyn Storage>);

impl Buffer {
    fn other(storage: impl Storage + 'static) -> Self {
        Self::Other(OtherBuffer(Box::new(storage)))
    }

    /// A vector of [elements](Element), which is used as a `Vec<u8>` is. Nothing is copied.
    ///
    /// ```
    /// # use weftline::{Buffer, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let request = worker.recv_owned(Tag(7), Buffer::typed(Vec::<f64>::with_capacity(8)), 0);
    /// worker.send_owned(peer, Tag(7), Buffer::typed(vec![0.5f64, 1.5]), 0);
    /// assert_eq!(worker.wait(request)?.into_inner(), Some(vec![0.5f64, 1.5]));
    /// # Ok::<_, weftline::Error>(())
    /// ```
    pub fn typed<T: Element>(elements: Vec<T>) -> Self {
        Self::other(elements)
    }

    /// A vector for a receive of a message whose length is not known. Once the receive has matched, the vector is
    /// enlarged to hold the message, up to `most` elements. A longer message fails as
    /// [`Truncated`](ErrorKind::Truncated), as does one for which there is no memory.
    pub fn growing<T: Element>(vector: Vec<T>, most: usize) -> Self {
        Self::other(Growing { vector, most })
    }

    /// A range of the elements of `owner`, to send or to put. The owner may be a `Vec<T>`, an `Arc<[T]>`, a `String`,
    /// or anything else that lends a slice. If the range does not lie within it, the operation fails with
    /// [`OutOfBounds`](ErrorKind::OutOfBounds).
    pub fn slice<T: Element>(owner: impl AsRef<[T]> + Send + 'static, range: impl RangeBounds<usize>) -> Self {
        Self::other(Slice::read_only(owner, bounds_of(range)))
    }

    /// As [`slice`](Self::slice), for a receive or a get too. The owner keeps its length, and its elements outside the
    /// range stay as they are.
    pub fn slice_mut<T: Element>(owner: impl AsMut<[T]> + Send + 'static, range: impl RangeBounds<usize>) -> Self {
        Self::other(Slice::writable(owner, bounds_of(range)))
    }

    /// The vector, boxed slice, `Arc<[u8]>`, `Bytes` or owner of a range that this buffer was made from, if it is a `B`.
    /// Otherwise the buffer comes back as the error.
    pub fn into_inner<B: 'static>(self) -> Result<B, Self> {
        let wanted = TypeId::of::<B>();
        let inner: Box<dyn Any> = match self {
            Self::Vec(bytes) if wanted == bytes.type_id() => Box::new(bytes),
            Self::Shared(bytes) if wanted == TypeId::of::<Arc<[u8]>>() => Box::new(bytes),
            Self::Other(OtherBuffer(storage)) if wanted == storage.owner_type() => storage.into_owner(),
            other => return Err(other),
        };
        Ok(*inner.downcast().expect("its type was just compared"))
    }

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
            Self::Other(other) => other.0.as_source(),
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

    pub(crate) fn as_get_target(&mut self) -> Result<Data> {
        match self {
            Self::Vec(bytes) => Target::from(bytes).for_get(),
            Self::Other(other) => other.0.as_get_target(),
            _ => self.as_rare_target(),
        }
    }

    #[inline(never)]
    fn as_rare_target(&mut self) -> Result<Data> {
        match self {
            Self::List(pieces) => Ok(list(pieces)),
            Self::Memory(memory, range) => Ok(Target::from(memory.slice(range.clone())?).data),
            Self::Unpack(unpacker) => Ok(Target::unpacked(&mut **unpacker).data),
            Self::Other(other) => other.0.as_target(),
            _ => Err(Error::new(ErrorKind::Argument, format!("cannot receive into a {self:?}"))),
        }
    }

    /// Records that a receive brought `len` bytes, of which the buffer took what fits.
    ///
    /// # Safety
    /// That many were written through `as_target`.
    #[inline]
    pub(crate) unsafe fn set_received(&mut self, len: usize) {
        match self {
            // SAFETY: within the capacity, and initialised by the caller's promise.
            Self::Vec(bytes) => unsafe { bytes.set_len(len.min(bytes.capacity())) },
            // SAFETY: the caller's promise.
            Self::Other(other) => unsafe { other.0.set_received(len) },
            _ => {}
        }
    }

    /// What this buffer holds of a message of `len` bytes. A callback has kept nothing.
    ///
    /// # Safety
    /// A receive has stored in it every byte of that message that fits.
    pub(crate) unsafe fn into_message(mut self, len: usize) -> Option<Vec<u8>> {
        match self {
            Self::Vec(bytes) => Some(bytes),
            Self::Unpack(_) => None,
            _ => {
                let mut stored = self.as_rare_target().ok()?;
                stored.make_room(len);
                let mut bytes = vec![0; len.min(stored.len())];
                stored.read(0, &mut bytes).ok().map(|()| bytes)
            }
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

impl From<Box<[u8]>> for Buffer {
    fn from(bytes: Box<[u8]>) -> Self {
        Self::slice_mut(bytes, ..)
    }
}

#[cfg(feature = "bytes")]
impl From<bytes::Bytes> for Buffer {
    fn from(bytes: bytes::Bytes) -> Self {
        Self::slice(bytes, ..)
    }
}

impl fmt::Debug for OtherBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OtherBuffer").finish_non_exhaustive()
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
            Self::Other(_) => f.write_str("Buffer::Other"),
        }
    }
}
