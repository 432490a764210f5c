//! The check of an access against some memory's bounds and rights.

use weftline_core::memory::{Access, Region};
use weftline_core::{Error, ErrorKind};

/// Why an access is not allowed. The numbers are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Revoked = 1,
    OutOfBounds = 2,
    NotPermitted = 3,
    Misaligned = 4,
}

impl Refusal {
    pub fn from_wire(code: u64) -> Option<Self> {
        [Self::Revoked, Self::OutOfBounds, Self::NotPermitted, Self::Misaligned]
            .into_iter()
            .find(|&known| known as u64 == code)
    }

    #[cold]
    pub fn error(self, need: Access, offset: usize, len: usize, size: usize) -> Error {
        let (kind, why) = match self {
            Self::Revoked => (ErrorKind::Revoked, "its key was revoked, or is not this peer's".into()),
            Self::OutOfBounds if size == usize::MAX => (ErrorKind::OutOfBounds, "the memory ends before that".into()),
            Self::OutOfBounds => (ErrorKind::OutOfBounds, format!("the memory has {size} bytes")),
            Self::NotPermitted => (ErrorKind::NotPermitted, "it was not registered with that right".into()),
            Self::Misaligned => (ErrorKind::Misaligned, format!("the address is not a multiple of {len}")),
        };
        let verb = [(Access::READ, "read"), (Access::WRITE, "write")].into_iter().find(|verb| verb.0 == need);
        let verb = verb.map_or("apply an atomic to", |verb| verb.1);
        Error::new(kind, format!("cannot {verb} {len} bytes at offset {offset}: {why}"))
    }
}

/// Some memory, and what may be done with it.
#[derive(Clone, Copy)]
pub struct Window {
    pub region: Region,
    pub access: Access,
}

// SAFETY: it only describes memory, as a `Region` does.
unsafe impl Sync for Window {}

impl Window {
    /// The part that an access touches, if it is allowed.
    #[inline(always)]
    pub fn check(&self, need: Access, offset: usize, len: usize) -> Result<Region, Refusal> {
        let part = Region::host(self.region.start.wrapping_add(offset), len);
        if offset > self.region.len || len > self.region.len - offset {
            Err(Refusal::OutOfBounds)
        } else if !self.access.allows(need) {
            Err(Refusal::NotPermitted)
        } else if need == Access::ATOMIC && !part.start.addr().is_multiple_of(len) {
            Err(Refusal::Misaligned)
        } else {
            Ok(part)
        }
    }
}
