//! The types whose values can travel as their bytes.

use std::fmt::Display;

use weftline_core::{Error, ErrorKind};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A type whose values can be sent as their bytes, and received from any bytes. It takes the place of an MPI datatype.
///
/// The integers, `f32`, `f64` and arrays of elements are elements. So is a struct of elements that has no padding, once
/// it derives `Clone`, `Copy` and three traits of the `zerocopy` crate. The compiler rejects a struct that has padding.
///
/// ```
/// # use weftline::{Source, Tag};
/// # let context = weftline::builder().set("WEFTLINE_TCP_IF_INCLUDE", "lo").build()?;
/// # let mut worker = context.worker()?;
/// # let peer = worker.add_peer(&worker.address().clone());
/// use weftline::zerocopy::{FromBytes, Immutable, IntoBytes};
///
/// #[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
/// #[zerocopy(crate = "weftline::zerocopy")] // Not needed if your own Cargo.toml names zerocopy.
/// #[repr(C)]
/// struct Particle {
///     position: [f64; 3],
///     id: u64,
/// }
///
/// let sent = [Particle { position: [0.5, 1.0, 2.0], id: 7 }];
/// worker.send(peer, Tag(7), Source::typed(&sent))?;
/// let (received, _) = worker.recv_vec::<Particle>(Tag(7))?;
/// assert_eq!(received, sent);
/// # Ok::<_, weftline::Error>(())
/// ```
///
/// Only the bytes travel, in the sender's byte order. The receiver checks that they make a whole number of its
/// elements, and cannot check that the sender meant the same type.
#[doc(alias("datatype", "MPI_Datatype", "Equivalence", "Pod"))]
pub trait Element: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + Send + Sync + 'static> Element for T {}

/// The size of a `T`. A type without bytes fails to compile here, since no length would say how many were sent.
#[inline(always)]
pub(crate) const fn element_size<T: Element>() -> usize {
    const { assert!(size_of::<T>() > 0, "an element must have at least one byte") };
    size_of::<T>()
}

/// The error for a message of `length` bytes that ends in the middle of an element.
#[cold]
pub(crate) fn partial_element(sender: impl Display, tag: u64, length: usize, element_size: usize) -> Error {
    let message = format!(
        "the message from {sender} with tag {tag:#x} has {length} bytes, which is not a whole number of the receive's \
         {element_size}-byte elements"
    );
    Error::new(ErrorKind::PartialElement { length }, message)
}
