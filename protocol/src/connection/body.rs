//! The payload of a frame on its way out.

use std::ops::Range;

use weftline_core::Result;
use weftline_core::memory::{Region, copy_shared};

use crate::data::Data;

/// Bytes that can be written into a lane's reserved room.
pub trait Body {
    fn len(&self) -> usize;

    /// The bytes, if the lane is to send them from where they are. They stay valid until the frame is flushed, or the
    /// lane is reclaimed or closed.
    #[inline(always)]
    fn to_lend(&self) -> Option<Region> {
        None
    }

    /// Fills `room`, which has this body's length. Only a pack callback can fail.
    fn write(self, room: &mut [u8]) -> Result<()>;
}

/// Every kind of body, for the paths on which a match costs nothing that matters.
pub enum AnyBody<'a> {
    Empty,
    /// A transport's wire id, and its key to some memory.
    Key(u8, &'a [u8]),
    /// Part of a request's data.
    Data(&'a mut Data, Range<usize>),
    /// Registered memory, which others may write meanwhile. It is valid during the call.
    Shared(Region),
    /// See [`Body::to_lend`].
    Lent(Region),
}

impl Body for AnyBody<'_> {
    #[inline]
    fn len(&self) -> usize {
        match self {
            Self::Empty => 0,
            Self::Key(_, key) => 1 + key.len(),
            Self::Data(_, range) => range.len(),
            Self::Shared(region) | Self::Lent(region) => region.len,
        }
    }

    #[inline]
    fn to_lend(&self) -> Option<Region> {
        if let Self::Lent(region) = self { Some(*region) } else { None }
    }

    #[inline]
    fn write(self, room: &mut [u8]) -> Result<()> {
        assert_eq!(room.len(), self.len());
        match self {
            Self::Empty => {}
            Self::Key(wire_id, key) => {
                room[0] = wire_id;
                room[1..].copy_from_slice(key);
            }
            Self::Data(data, range) => data.read(range.start, room)?,
            // SAFETY: both variants say that the region is valid, and the room has its length.
            Self::Shared(region) | Self::Lent(region) => unsafe {
                copy_shared(region.start, room.as_mut_ptr(), region.len);
            },
        }
        Ok(())
    }
}
