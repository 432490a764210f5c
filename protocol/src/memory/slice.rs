//! A `Memory` as the buffer of an operation.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use weftline_core::memory::{Access, Region};
use weftline_core::{Error, ErrorKind, Result};
use zerocopy::FromBytes;

use super::{Backing, Memory};
use crate::data::{Source, Target};
use crate::element::Element;
use crate::storage::{bounds_of, resolve};

/// Some bytes of a [`Memory`], to send from or to receive into. See [`Memory::slice`].
#[derive(Clone, Copy, Debug)]
pub struct MemorySlice<'a>(Region, PhantomData<&'a Memory>);

// SAFETY: it stands for a shared reference to a `Memory`, which is `Sync`.
unsafe impl Sync for MemorySlice<'_> {}

impl<'a> From<MemorySlice<'a>> for Source<'a> {
    fn from(slice: MemorySlice<'a>) -> Self {
        // SAFETY: the slice borrows its memory for as long.
        unsafe { Self::shared(slice.0) }
    }
}

impl<'a> From<MemorySlice<'a>> for Target<'a> {
    fn from(slice: MemorySlice<'a>) -> Self {
        // SAFETY: the slice borrows its memory for as long.
        unsafe { Self::shared(slice.0) }
    }
}

impl Memory {
    /// The bytes in `range`, as the buffer of a send, a receive, a put or a get. Bytes that a peer or a thread writes
    /// during the operation may be old or new.
    ///
    /// Between workers of one host, a large message in [allocated](crate::Context::allocate) memory is copied once, by
    /// both sides, with no system call. Over verbs, memory with the right `READ` is sent with no further registration.
    ///
    /// ```
    /// # use weftline::{Access, Tag};
    /// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
    /// # let mut worker = context.worker()?;
    /// # let peer = worker.add_peer(&worker.address().clone());
    /// let memory = context.allocate(10, Access::READ)?;
    /// memory.write(0, b"hello")?;
    /// worker.send(peer, Tag(7), memory.slice(..5)?)?;
    /// worker.recv(Tag(7), memory.slice(5..)?)?;
    /// assert_eq!(memory.into_vec(), b"hellohello");
    /// # Ok::<_, weftline::Error>(())
    /// ```
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<MemorySlice<'_>> {
        let range = resolve(bounds_of(range), self.size(), "a memory", "bytes")?;
        Ok(MemorySlice(self.window.region.part(range.start, range.len()), PhantomData))
    }

    /// Lends the bytes of memory that was allocated or registered with [`Access::NONE`], which no peer can reach. A
    /// program can compute in them. Any part of them is as fast a buffer as a [`slice`](Self::slice) is.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        if self.window.access != Access::NONE || matches!(self.backing, Backing::Borrowed) {
            let why = "only memory that the library owns, and whose rights are Access::NONE, lends its bytes";
            return Err(Error::new(ErrorKind::NotPermitted, why));
        }
        // SAFETY: the bytes are initialised and live as long as `self`, which is borrowed exclusively. No key has any
        // right to them.
        Ok(unsafe { self.window.region.bytes_mut() })
    }

    /// As [`bytes_mut`](Self::bytes_mut), as [elements](Element). It fails with [`Misaligned`](ErrorKind::Misaligned) if
    /// the memory is not aligned for them or is not a whole number of them.
    pub fn typed_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        let (size, name) = (self.size(), std::any::type_name::<T>());
        <[T]>::mut_from_bytes(self.bytes_mut()?).map_err(|_| {
            Error::new(ErrorKind::Misaligned, format!("a memory of {size} bytes is no aligned array of {name}"))
        })
    }
}
