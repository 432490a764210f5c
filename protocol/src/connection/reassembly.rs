//! The frame that a lane is in the middle of.

use weftline_core::memory::Region;
use weftline_core::transport::MAX_FRAME;

use crate::requests::RequestId;
use crate::wire::{Fault, Frame, Stamp};

/// Where the rest of a frame's payload goes.
#[derive(Default)]
pub enum Destination {
    #[default]
    Nowhere,
    /// The frame is handled once it is whole. The vector has room for all of it.
    Buffer {
        stamp: Stamp,
        frame: Frame,
        bytes: Vec<u8>,
    },
    /// An eager message goes straight to its receive.
    Message {
        stamp: Stamp,
        receive: RequestId,
        offset: usize,
    },
    Chunk {
        receive: RequestId,
        offset: usize,
        wants_ack: bool,
    },
}

#[derive(Default)]
pub struct Reassembly {
    /// The bytes of the frame that are still to come.
    left: usize,
    /// Made for the lane's first frame that needs it.
    partial: Option<Box<Partial>>,
}

#[derive(Default)]
struct Partial {
    destination: Destination,
    /// What has come of a frame that is sent again in pieces, as it is too long for this lane.
    pieces: Vec<u8>,
}

impl Reassembly {
    #[inline(always)]
    pub fn left(&self) -> usize {
        self.left
    }

    pub fn destination(&self) -> &Destination {
        self.partial.as_ref().map_or(&Destination::Nowhere, |partial| &partial.destination)
    }

    fn destination_mut(&mut self) -> &mut Destination {
        &mut self.partial.get_or_insert_default().destination
    }

    /// Frees its memory, unless a frame is arriving.
    pub fn trim(&mut self) {
        self.partial.take_if(|partial| self.left == 0 && partial.pieces.is_empty());
    }

    pub fn begin(&mut self, len: usize, destination: Destination) {
        if let Destination::Buffer { bytes, .. } = &destination {
            assert!(bytes.is_empty() && bytes.capacity() >= len);
        }
        self.left = len;
        *self.destination_mut() = destination;
    }

    /// Sends the rest of a buffered message to `receive`, and returns what has come of it so far.
    pub fn redirect(&mut self, receive: RequestId) -> Vec<u8> {
        let Destination::Buffer { stamp, bytes, .. } = std::mem::take(self.destination_mut()) else {
            return Vec::new();
        };
        *self.destination_mut() = Destination::Message { stamp, receive, offset: bytes.len() };
        bytes
    }

    /// The room for the rest of a buffered frame.
    pub fn buffer_room(&mut self) -> Option<Region> {
        let left = self.left;
        let Destination::Buffer { bytes, .. } = self.destination_mut() else { return None };
        Some(Region::host(bytes.spare_capacity_mut().as_mut_ptr().cast(), left))
    }

    /// Moves past the next `len` bytes, and buffers them if the frame is buffered.
    ///
    /// # Safety
    /// `bytes` has that length. If it is `None`, that much was written to `buffer_room`, if there is any.
    pub unsafe fn advance(&mut self, len: usize, bytes: Option<&[u8]>) -> Result<(), Fault> {
        self.left = self.left.checked_sub(len).ok_or("more bytes than its frame announced")?;
        match (self.destination_mut(), bytes) {
            (Destination::Nowhere, _) => {}
            (Destination::Buffer { bytes: buffer, .. }, Some(bytes)) => buffer.extend_from_slice(bytes),
            // SAFETY: `begin` saw room for the whole frame, and the caller vouches for these bytes.
            (Destination::Buffer { bytes: buffer, .. }, None) => unsafe { buffer.set_len(buffer.len() + len) },
            (Destination::Message { offset, .. } | Destination::Chunk { offset, .. }, _) => *offset += len,
        }
        Ok(())
    }

    /// Ends the frame if all of it has come, and gives its destination.
    pub fn finish(&mut self) -> Option<Destination> {
        (self.left == 0).then(|| std::mem::take(self.destination_mut()))
    }

    /// Takes the piece at `offset` of a frame of `len` bytes, and gives the frame once it is whole. The sender may
    /// leave a frame unfinished, if it hears that we have it.
    #[cold]
    pub fn add_piece(&mut self, offset: u64, len: u64, piece: &[u8]) -> Result<Option<Vec<u8>>, Fault> {
        let pieces = &mut self.partial.get_or_insert_default().pieces;
        if offset == 0 {
            pieces.clear();
        }
        if offset != pieces.len() as u64 || len > MAX_FRAME as u64 || offset + piece.len() as u64 > len {
            return Err("a piece that does not fit its frame".into());
        }
        pieces.extend_from_slice(piece);
        Ok((pieces.len() as u64 == len).then(|| std::mem::take(pieces)))
    }
}
