//! What a peer needs to reach registered bytes: their iova (8 bytes) and length (8), a bit for each rail that takes
//! atomics (1), and each rail's remote key (4), which is 0 where the bytes are not registered. Numbers are little-endian.

use crate::port_address::MAX_RAILS;

pub const NO_KEY: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub address: u64,
    pub len: u64,
    atomic_rails: u8,
    /// How many of `keys` the owner has rails for.
    rails: u8,
    keys: [u32; MAX_RAILS],
}

const HEAD: usize = 17;

/// A key's bytes.
pub struct Encoded {
    bytes: [u8; HEAD + 4 * MAX_RAILS],
    len: u8,
}

impl std::ops::Deref for Encoded {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl Key {
    #[inline]
    pub fn new(address: u64, len: u64, atomic_rails: u8, keys: impl IntoIterator<Item = u32>) -> Self {
        let mut key = Self { address, len, atomic_rails, rails: 0, keys: [NO_KEY; MAX_RAILS] };
        for (place, remote_key) in key.keys.iter_mut().zip(keys) {
            *place = remote_key;
            key.rails += 1;
        }
        key
    }

    #[inline]
    pub fn encode(&self) -> Encoded {
        let mut bytes = [0; HEAD + 4 * MAX_RAILS];
        bytes[..8].copy_from_slice(&self.address.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.len.to_le_bytes());
        bytes[16] = self.atomic_rails;
        bytes[HEAD..].copy_from_slice(self.keys.map(u32::to_le_bytes).as_flattened());
        Encoded { bytes, len: HEAD as u8 + 4 * self.rails }
    }

    #[inline]
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (address, rest) = bytes.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let (&atomic_rails, rest) = rest.split_first()?;
        let (keys, []) = rest.as_chunks() else { return None };
        let keys = keys.iter().copied().map(u32::from_le_bytes);
        Some(Self::new(u64::from_le_bytes(*address), u64::from_le_bytes(*len), atomic_rails, keys))
    }

    /// The remote key on one of the owner's rails.
    pub fn on(&self, rail: usize, atomic: bool) -> Option<u32> {
        self.keys.get(rail).copied().filter(|&key| key != NO_KEY && (!atomic || self.atomic_rails >> rail & 1 != 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_key_is_read_back_with_its_rails() {
        let stored = hex::decode("00000000000100000900000000000000020500000006000000").unwrap();
        assert_eq!(*Key::new(1 << 40, 9, 0b10, [5, 6]).encode(), stored);
        let key = Key::decode(&stored).unwrap();
        assert_eq!((key.address, key.len), (1 << 40, 9));
        assert_eq!([0, 1, 2, 99].map(|rail| key.on(rail, false)), [Some(5), Some(6), None, None]);
        assert_eq!([0, 1].map(|rail| key.on(rail, true)), [None, Some(6)]);
        assert_eq!(Key::decode(&key.encode()[..22]), None);
    }
}
