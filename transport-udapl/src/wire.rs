//! The hint, the memory key and the layout of a message. `docs/formats.md` describes them; numbers are little-endian.

use std::net::SocketAddrV4;

use weftline_core::memory::Access;

use crate::dat::abi::Remote;

/// The version of the hint and of the key, which users store.
const VERSION: u8 = 1;

/// The longest message, which holds a payload of 8 KiB, or the longest address, with its heads.
pub const MESSAGE: usize = 8448;
/// A message starts with its kind and the credits that it returns.
pub const MESSAGE_HEAD: usize = 2;
/// A frame in a message starts with its length.
pub const FRAME_HEAD: usize = 2;
pub const MAX_FRAME: usize = MESSAGE - MESSAGE_HEAD - FRAME_HEAD;

/// What a message holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Frames = 1,
    /// Nothing but its head. It alone costs no credit.
    Credit = 2,
    /// The caller's sealed address.
    Introduction = 3,
    /// The key of the sender's flush word. Frames may follow.
    Ready = 4,
}

impl Kind {
    #[inline]
    pub fn from_wire(byte: u8) -> Option<Self> {
        [Self::Frames, Self::Credit, Self::Introduction, Self::Ready].into_iter().find(|&kind| kind as u8 == byte)
    }
}

/// Takes the first frame off the body of a message, or gives `None` if it is cut short.
#[inline]
pub fn next_frame<'a>(body: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = body.split_first_chunk::<FRAME_HEAD>()?;
    let frame;
    (frame, *body) = rest.split_at_checked(u16::from_le_bytes(*len).into())?;
    Some(frame)
}

pub fn write_hint(service: SocketAddrV4) -> Vec<u8> {
    [&[VERSION][..], &service.port().to_le_bytes(), &service.ip().octets()].concat()
}

pub fn read_hint(hint: &[u8]) -> Result<SocketAddrV4, String> {
    match *hint {
        [VERSION, low, high, a, b, c, d] => Ok(SocketAddrV4::new([a, b, c, d].into(), u16::from_le_bytes([low, high]))),
        [version, ..] if version != VERSION => {
            Err(format!("the peer's hint has version {version}, and this build reads version {VERSION}"))
        }
        _ => Err(format!("the peer's hint is damaged: it has {} bytes", hint.len())),
    }
}

/// The way to some registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    /// A random name of the context that registered it. Through any other, the rest could mean other memory.
    pub zone: u64,
    pub start: u64,
    pub len: u64,
    pub context: u32,
    pub access: Access,
}

impl Key {
    pub const LEN: usize = 30;

    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..2].copy_from_slice(&[VERSION, self.access.bits()]);
        bytes[2..6].copy_from_slice(&self.context.to_le_bytes());
        for (place, word) in bytes[6..].as_chunks_mut().0.iter_mut().zip([self.zone, self.start, self.len]) {
            *place = word.to_le_bytes();
        }
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[VERSION, access, ref context @ ..], rest) = bytes.split_first_chunk::<6>()? else { return None };
        let (&[zone, start, len], []) = rest.as_chunks() else { return None };
        let [zone, start, len] = [zone, start, len].map(u64::from_le_bytes);
        start.checked_add(len)?;
        Some(Self { zone, start, len, context: u32::from_le_bytes(*context), access: Access::from_bits(access)? })
    }

    /// The key of `len` bytes from `offset` on, if it has them and gives the right.
    pub fn narrow(self, need: Access, offset: u64, len: usize) -> Option<Self> {
        let inside = offset <= self.len && len as u64 <= self.len - offset;
        (inside && self.access.allows(need)).then(|| Self { start: self.start + offset, len: len as u64, ..self })
    }

    /// Describes a part of the memory for a transfer.
    pub fn part(&self, offset: usize, len: usize) -> Remote {
        Remote { virtual_address: self.start + offset as u64, segment_length: len as u32, rmr_context: self.context }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEY: Key = Key { zone: 7, start: 0x1000, len: 100, context: 9, access: Access::READ };

    #[test]
    fn a_hint_has_the_documented_bytes_and_others_are_refused() {
        let service = "10.1.2.3:20002".parse().unwrap();
        assert_eq!(write_hint(service), [1, 0x22, 0x4e, 10, 1, 2, 3]);
        assert_eq!(read_hint(&write_hint(service)), Ok(service));
        assert!(read_hint(&[2, 0, 0, 0, 0, 0, 0]).unwrap_err().contains("version 2"));
        assert!((0..7).all(|len| read_hint(&write_hint(service)[..len]).unwrap_err().contains("damaged")));
    }

    #[test]
    fn a_stored_key_reaches_its_own_bytes_with_its_own_rights() {
        let stored = [1, 1, 9, 0, 0, 0, 7, 0, 0, 0, 0, 0, 0, 0, 0, 16, 0, 0, 0, 0, 0, 0, 100, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!((Key::from_bytes(&stored), KEY.to_bytes()), (Some(KEY), stored));
        assert!((0..Key::LEN).all(|len| Key::from_bytes(&KEY.to_bytes()[..len]).is_none()));
        assert_eq!(Key::from_bytes(&Key { len: u64::MAX, ..KEY }.to_bytes()), None);
        assert_eq!(KEY.narrow(Access::READ, 60, 40), Some(Key { start: 0x1000 + 60, len: 40, ..KEY }));
        for (need, offset, len) in [(Access::READ, 60, 41), (Access::READ, u64::MAX, 2), (Access::WRITE, 0, 1)] {
            assert_eq!(KEY.narrow(need, offset, len), None);
        }
    }

    proptest! {
        #[test]
        fn frames_never_reach_past_their_message(body in prop::collection::vec(0..3u8, 0..40)) {
            let mut rest = &body[..];
            let covered: usize = std::iter::from_fn(|| next_frame(&mut rest)).map(|frame| FRAME_HEAD + frame.len()).sum();
            prop_assert_eq!(covered + rest.len(), body.len());
        }
    }
}
