//! Puts and gets that finish within their call: on memory that is mapped here, or that is in a peer's directory.
//!
//! Others may write that memory at any time, so no slice of it is ever made. `Pack` and `Unpack` callbacks work on a
//! private bounce buffer.

use std::sync::atomic::{Ordering, fence};

use weftline_core::Result;
use weftline_core::memory::{Directory, Region, copy_shared};
use weftline_core::transport::Native;

use crate::data::Data;

/// A bounce buffer of this size stays in the first-level cache.
const BOUNCE_LEN: usize = 16 << 10;

/// Copies the source `data` to `target`.
///
/// # Safety
/// `target` is mapped for writing during the call, and is as long as `data`.
#[inline(always)]
pub(crate) unsafe fn put(data: Data, target: Region) -> Result<()> {
    // Whoever sees these bytes also sees those of earlier puts.
    fence(Ordering::Release);
    match data.contiguous() {
        // SAFETY: the caller's promise, and the source is still borrowed.
        Some(source) => unsafe { copy_shared(source.start, target.start, source.len) },
        // SAFETY: the caller's promise.
        None => unsafe { put_pieces(data, target.start) }?,
    }
    Ok(())
}

/// Fills the target `data` from `source`.
///
/// # Safety
/// `source` is mapped during the call, and is as long as `data`.
#[inline(always)]
pub(crate) unsafe fn get(data: Data, source: Region) -> Result<()> {
    match data.contiguous() {
        // SAFETY: the caller's promise, and the target is still borrowed.
        Some(target) => unsafe { copy_shared(source.start, target.start, target.len) },
        // SAFETY: the caller's promise.
        None => unsafe { get_pieces(data, source.start) }?,
    }
    fence(Ordering::Acquire);
    Ok(())
}

/// As [`put`], for a list or a callback.
#[inline(never)]
unsafe fn put_pieces(mut data: Data, target: *mut u8) -> Result<()> {
    let (mut done, mut bounce) = (0, Vec::new());
    while done < data.len() {
        let left = data.len() - done;
        let piece = match data.run(done, left) {
            Some(piece) => piece,
            None => {
                bounce.resize(left.min(BOUNCE_LEN), 0);
                data.read(done, &mut bounce)?;
                Region::host(bounce.as_mut_ptr(), bounce.len())
            }
        };
        // SAFETY: the piece is borrowed or is our own, and is no longer than what is left of the target.
        unsafe { copy_shared(piece.start, target.add(done), piece.len) };
        done += piece.len;
    }
    Ok(())
}

/// As [`get`], for a list or a callback.
#[inline(never)]
unsafe fn get_pieces(mut data: Data, source: *const u8) -> Result<()> {
    let (mut done, mut bounce) = (0, Vec::new());
    while done < data.len() {
        let left = data.len() - done;
        if let Some(piece) = data.run(done, left) {
            // SAFETY: the piece is borrowed, and is no longer than what is left of the source.
            unsafe { copy_shared(source.add(done), piece.start, piece.len) };
            done += piece.len;
        } else {
            bounce.resize(left.min(BOUNCE_LEN), 0);
            // SAFETY: the buffer is our own, and is no longer than what is left of the source.
            unsafe { copy_shared(source.add(done), bounce.as_mut_ptr(), bounce.len()) };
            data.write(done, &bounce)?;
            done += bounce.len();
        }
    }
    Ok(())
}

/// Copies a contiguous buffer or a list to or from the memory `id`, from `offset` on, with `operation` for each piece.
/// Returns whether all of it was copied.
pub(crate) fn copy_through(
    directory: &mut dyn Directory,
    (id, offset): (u64, usize),
    data: &Data,
    operation: fn(Region) -> Native,
) -> bool {
    let (mut done, Some(end)) = (0, offset.checked_add(data.len())) else { return false };
    while let Some(piece) = data.run(done, data.len() - done)
        // SAFETY: each piece is still borrowed, for the direction that the caller has chosen.
        && unsafe { directory.access(id, offset + done, end, operation(piece)) }
    {
        done += piece.len;
        if done == data.len() {
            return true;
        }
    }
    false
}
