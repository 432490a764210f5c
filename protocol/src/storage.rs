//! The owners of a buffer's bytes that have no variant of `Buffer` to themselves: typed vectors, and slices.
//!
//! Each lies in a box, so its bytes stay where they are while the buffer is moved.

use std::any::{Any, TypeId};
use std::ops::{Bound, Range};

use weftline_core::memory::Region;
use weftline_core::{Error, ErrorKind, Result};

use crate::data::{Data, Grow, Source, Target};
use crate::element::{Element, element_size};

pub trait Storage: Send {
    /// The bytes that a send or a put takes.
    fn as_source(&mut self) -> Result<Data>;

    /// The bytes that a get fills.
    fn as_get_target(&mut self) -> Result<Data>;

    /// The bytes that a receive may fill.
    fn as_target(&mut self) -> Result<Data>;

    /// Notes that a receive has brought `len` bytes, of which the storage took what fits.
    ///
    /// # Safety
    /// That many were written through `as_target`.
    unsafe fn set_received(&mut self, _len: usize) {}

    /// The type of what `into_owner` gives.
    fn owner_type(&self) -> TypeId;

    /// The value that the caller made the buffer from.
    fn into_owner(self: Box<Self>) -> Box<dyn Any>;
}

impl<T: Element> Storage for Vec<T> {
    fn as_source(&mut self) -> Result<Data> {
        Ok(Source::typed(self).0)
    }

    fn as_get_target(&mut self) -> Result<Data> {
        Target::typed(self).for_get()
    }

    fn as_target(&mut self) -> Result<Data> {
        Ok(capacity_of(self, usize::MAX))
    }

    unsafe fn set_received(&mut self, len: usize) {
        // SAFETY: these elements lie within the capacity, their bytes were written, and any bytes are a valid `T`.
        unsafe { self.set_len((len / element_size::<T>()).min(self.capacity())) };
    }

    fn owner_type(&self) -> TypeId {
        TypeId::of::<Self>()
    }

    fn into_owner(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

/// Empties a vector, and describes its capacity, up to `most` elements, for a receive.
fn capacity_of<T: Element>(vector: &mut Vec<T>, most: usize) -> Data {
    vector.clear();
    let len = vector.capacity().min(most) * element_size::<T>();
    Data::flat(Region::host(vector.as_mut_ptr().cast(), len)).with_element_size(element_size::<T>())
}

/// A vector that a receive enlarges for its message, up to `most` elements.
pub struct Growing<T> {
    pub vector: Vec<T>,
    pub most: usize,
}

impl<T: Element> Grow for Growing<T> {
    fn grow(&mut self, len: usize) -> Data {
        // Without the memory, the receive fails as truncated.
        let _ = self.vector.try_reserve_exact(len.div_ceil(element_size::<T>()).min(self.most));
        capacity_of(&mut self.vector, self.most)
    }
}

impl<T: Element> Storage for Growing<T> {
    fn as_source(&mut self) -> Result<Data> {
        self.vector.as_source()
    }

    fn as_get_target(&mut self) -> Result<Data> {
        Err(Error::new(ErrorKind::Argument, "a get needs a buffer of a given length, and a growing one has none"))
    }

    fn as_target(&mut self) -> Result<Data> {
        self.vector.clear();
        Ok(Data::growing(self))
    }

    unsafe fn set_received(&mut self, len: usize) {
        // SAFETY: the caller's promise, and `grow` offered no more than `most` elements.
        unsafe { self.vector.set_received(len.min(self.most.saturating_mul(element_size::<T>()))) };
    }

    fn owner_type(&self) -> TypeId {
        self.vector.owner_type()
    }

    fn into_owner(self: Box<Self>) -> Box<dyn Any> {
        Box::new(self.vector)
    }
}

/// A range of the elements of `owner`.
pub struct Slice<B, T> {
    owner: B,
    bounds: (Bound<usize>, Bound<usize>),
    elements: fn(&mut B) -> &[T],
    /// `None` if the owner lends its elements only for reading.
    elements_mut: Option<fn(&mut B) -> &mut [T]>,
}

impl<B, T> Slice<B, T> {
    pub fn read_only(owner: B, bounds: (Bound<usize>, Bound<usize>)) -> Self
    where
        B: AsRef<[T]>,
    {
        Self { owner, bounds, elements: |owner| B::as_ref(owner), elements_mut: None }
    }

    pub fn writable(owner: B, bounds: (Bound<usize>, Bound<usize>)) -> Self
    where
        B: AsMut<[T]>,
    {
        Self { owner, bounds, elements: |owner| owner.as_mut(), elements_mut: Some(B::as_mut) }
    }
}

impl<B: Send + 'static, T: Element> Storage for Slice<B, T> {
    fn as_source(&mut self) -> Result<Data> {
        let all = (self.elements)(&mut self.owner);
        Ok(Source::typed(&all[resolve(self.bounds, all.len(), "a buffer", "elements")?]).0)
    }

    fn as_get_target(&mut self) -> Result<Data> {
        self.as_target()
    }

    fn as_target(&mut self) -> Result<Data> {
        let Some(elements_mut) = self.elements_mut else {
            let message = "cannot write to a read-only buffer; make it from a Vec, or with Buffer::slice_mut";
            return Err(Error::new(ErrorKind::Argument, message));
        };
        let all = elements_mut(&mut self.owner);
        let range = resolve(self.bounds, all.len(), "a buffer", "elements")?;
        Ok(Target::typed(&mut all[range]).data.with_element_size(element_size::<T>()))
    }

    fn owner_type(&self) -> TypeId {
        TypeId::of::<B>()
    }

    fn into_owner(self: Box<Self>) -> Box<dyn Any> {
        Box::new(self.owner)
    }
}

/// The range that `bounds` give within `len` units. `whole` and `units` name them in the error.
pub fn resolve(bounds: (Bound<usize>, Bound<usize>), len: usize, whole: &str, units: &str) -> Result<Range<usize>> {
    let start = match bounds.0 {
        Bound::Included(start) => start,
        Bound::Excluded(before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match bounds.1 {
        Bound::Included(last) => last.saturating_add(1),
        Bound::Excluded(end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        let message = format!("the range {start}..{end} does not lie within {whole} of {len} {units}");
        return Err(Error::new(ErrorKind::OutOfBounds, message));
    }
    Ok(start..end)
}

/// The bounds of any kind of range.
pub fn bounds_of(range: impl std::ops::RangeBounds<usize>) -> (Bound<usize>, Bound<usize>) {
    (range.start_bound().cloned(), range.end_bound().cloned())
}
