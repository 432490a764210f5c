//! A finished operation, as the caller gets it back.

use weftline_core::{Error, ErrorKind, Result};

use crate::buffer::Buffer;
use crate::memory::Word;
use crate::message::Status;

/// A finished operation. Its buffer is free.
#[derive(Debug)]
#[doc(alias = "CQE")]
pub struct Completion {
    pub(crate) context: u64,
    pub(crate) status: Status,
    pub(crate) error: Option<Error>,
    pub(crate) buffer: Option<Buffer>,
}

impl Completion {
    /// The request context: the number that was given when the operation was started.
    #[inline]
    pub fn context(&self) -> u64 {
        self.context
    }

    /// The message's peer, tag and length, or why the operation failed.
    #[inline(always)]
    pub fn result(&self) -> Result<Status> {
        self.error.clone().map_or(Ok(self.status), Err)
    }

    /// The message's peer, tag and length, even if the operation failed. It is `None` for a receive that never matched.
    #[inline]
    pub fn status(&self) -> Option<Status> {
        Some(self.status).filter(|status| *status != Status::UNMATCHED)
    }

    /// The value that the word had before an atomic operation, or why the operation failed. It fails with
    /// [`Argument`](ErrorKind::Argument) if the operation was on a word of another size than `W`.
    pub fn old_value<W: Word>(&self) -> Result<W> {
        let status = self.result()?;
        status.user_data.filter(|_| status.len == size_of::<W>()).map(W::narrow).ok_or_else(|| {
            let message = format!("the operation was not an atomic one on a {}", std::any::type_name::<W>());
            Error::new(ErrorKind::Argument, message)
        })
    }

    /// The buffer of an owned operation, whether or not it failed.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }

    /// What the buffer of an owned operation was made from, if that is a `B`. See [`Buffer::into_inner`].
    pub fn into_inner<B: 'static>(self) -> Option<B> {
        self.buffer?.into_inner().ok()
    }

    /// The buffer of an owned operation, if it was a `Vec<u8>`.
    #[inline(always)]
    pub fn into_vec(self) -> Option<Vec<u8>> {
        match self.buffer {
            Some(Buffer::Vec(bytes)) => Some(bytes),
            Some(other @ Buffer::Other(_)) => other.into_inner().ok(),
            _ => None,
        }
    }
}
