//! A caller's list of buffers.

use std::io::{IoSlice, IoSliceMut};

use weftline::{Source, Target};

use crate::abi::Piece;
use crate::fault::{Result, refuse};
use crate::info::MAX_PIECES;

/// Each buffer is valid until its operation is over: to read for a source, and to write for a target.
#[derive(Clone, Copy)]
pub struct Pieces<'a>(&'a [Piece]);

impl<'a> Pieces<'a> {
    /// # Safety
    /// There are `count` pieces, for which the type's promise holds.
    #[inline(always)]
    pub unsafe fn new(list: *const Piece, count: usize) -> Result<Self> {
        match count {
            0 => Ok(Self(&[])),
            // SAFETY: the caller's promise.
            1..=MAX_PIECES => Ok(Self(unsafe { std::slice::from_raw_parts(list, count) })),
            _ => Err(refuse(libc::EINVAL, format_args!("a list has {count} pieces, and the limit is {MAX_PIECES}"))),
        }
    }

    /// # Safety
    /// The type's promise holds for the piece.
    pub unsafe fn one(piece: &'a Piece) -> Self {
        Self(std::slice::from_ref(piece))
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.iter().map(|piece| piece.len).sum()
    }

    /// The buffer, unless there are several.
    #[inline(always)]
    pub fn single(self) -> Option<Piece> {
        match *self.0 {
            [] => Some(Piece { start: std::ptr::null_mut(), len: 0 }),
            [only] => Some(only),
            _ => None,
        }
    }

    fn filled(self) -> impl Iterator<Item = &'a Piece> {
        self.0.iter().filter(|piece| piece.len > 0)
    }

    fn slices(self) -> impl Iterator<Item = &'a [u8]> {
        // SAFETY: the type's promise.
        self.filled().map(|piece| unsafe { std::slice::from_raw_parts(piece.start.cast_const(), piece.len) })
    }

    pub fn to_vec(self) -> Vec<u8> {
        self.slices().collect::<Vec<_>>().concat()
    }

    #[inline(always)]
    pub fn source(self) -> Source<'a> {
        match self.single() {
            // SAFETY: the type's promise.
            Some(only) => unsafe { Source::from_raw_parts(only.start, only.len) },
            None => self.gather(),
        }
    }

    #[inline(never)]
    fn gather(self) -> Source<'a> {
        Source::gather(&self.slices().map(IoSlice::new).collect::<Vec<_>>())
    }

    #[inline(always)]
    pub fn target(self) -> Target<'a> {
        match self.single() {
            // SAFETY: the type's promise.
            Some(only) => unsafe { Target::from_raw_parts(only.start, only.len) },
            None => self.scatter(),
        }
    }

    #[inline(never)]
    fn scatter(self) -> Target<'a> {
        // SAFETY: the type's promise.
        let slice = |piece: &Piece| IoSliceMut::new(unsafe { std::slice::from_raw_parts_mut(piece.start, piece.len) });
        let mut slices: Vec<_> = self.filled().map(slice).collect();
        // SAFETY: only the lifetime changes. A target copies the list, and so borrows only the buffers.
        unsafe { std::mem::transmute::<Target<'_>, Target<'a>>(Target::scatter(&mut slices)) }
    }

    pub fn keep(self) -> KeptPieces {
        KeptPieces(self.0.into())
    }
}

/// The list of an operation that is not over.
#[derive(Clone)]
pub struct KeptPieces(Box<[Piece]>);

// SAFETY: the pieces are the caller's buffers, which any thread may fill.
unsafe impl Send for KeptPieces {}

impl KeptPieces {
    pub fn get(&self) -> Pieces<'_> {
        Pieces(&self.0)
    }
}
