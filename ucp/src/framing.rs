//! Addresses and packed keys as UCP hands them out. They come back without a length, and MPICH pads them.
//!
//! Version 1 is: `w`, a letter for the kind, the version (1 byte), the length of the rest (2), and the rest.

use crate::status::{Result, Status, null_argument};

const VERSION: u8 = 1;
const HEAD: usize = 5;

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum Kind {
    Address = b'a',
    /// The rest is the memory's address (8), and weftline's key unless peers have no right to the memory.
    Key = b'k',
}

fn frame(kind: Kind, body: &[u8]) -> Vec<u8> {
    [&[b'w', kind as u8, VERSION][..], &(body.len() as u16).to_le_bytes(), body].concat()
}

/// A framed copy of `body` for the caller, who gives it to [`release`], and its length.
pub fn hand_out(kind: Kind, body: &[u8]) -> Result<(*mut u8, usize)> {
    let whole = frame(kind, body);
    // SAFETY: the new memory holds the bytes.
    unsafe {
        let copy = std::ptr::NonNull::new(libc::malloc(whole.len()).cast::<u8>()).ok_or(Status::NO_MEMORY)?;
        copy.as_ptr().copy_from_nonoverlapping(whole.as_ptr(), whole.len());
        Ok((copy.as_ptr(), whole.len()))
    }
}

/// # Safety
/// `framed` is null, or is from [`hand_out`] and is not used again.
pub unsafe fn release(framed: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { libc::free(framed.cast()) };
}

/// # Safety
/// `framed` is null, or points to the whole of what some UCP library has handed out, and stays valid during `'a`.
pub unsafe fn read<'a>(kind: Kind, framed: *const u8) -> Result<&'a [u8]> {
    let (noun, status) = match kind {
        Kind::Address => ("worker address", Status::INVALID_ADDR),
        Kind::Key => ("packed key", Status::INVALID_PARAM),
    };
    if framed.is_null() {
        return Err(null_argument(noun));
    }
    // SAFETY: UCX's own are longer than a head too, and one that begins as ours says how long it is.
    unsafe {
        match framed.cast::<[u8; HEAD]>().read() {
            [b'w', letter, VERSION, low, high] if letter == kind as u8 => {
                Ok(std::slice::from_raw_parts(framed.add(HEAD), u16::from_le_bytes([low, high]).into()))
            }
            [b'w', letter, version, ..] if letter == kind as u8 => {
                Err(status.because(format_args!("the {noun} has version {version}, and this build reads {VERSION}")))
            }
            _ => Err(status.because(format_args!(
                "the {noun} is damaged or is not weftline's; every process must run on weftline, and none on UCX"
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_with_padding_and_as_no_other_kind() {
        let stored = b"wa\x01\x03\x00abc\0\0\0\0";
        assert_eq!(frame(Kind::Address, b"abc"), stored[..8]);
        // SAFETY: each is whole.
        unsafe {
            assert_eq!(read(Kind::Address, stored.as_ptr()), Ok(&b"abc"[..]));
            assert_eq!(read(Kind::Key, stored.as_ptr()), Err(Status::INVALID_PARAM));
            assert_eq!(read(Kind::Address, b"wa\x02\x01\x00a".as_ptr()), Err(Status::INVALID_ADDR));
        }
    }
}
