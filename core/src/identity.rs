//! A worker's secret, and the public name that derives from it.

use std::fmt;

use rustix::rand::{GetRandomFlags, getrandom};

use crate::{Error, Result};

/// Bytes from the kernel's random generator.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let mut filled = 0;
    while filled < N {
        filled += rustix::io::retry_on_intr(|| getrandom(&mut bytes[filled..], GetRandomFlags::empty()))
            .map_err(|cause| Error::system("draw random bytes", cause))?;
    }
    Ok(bytes)
}

/// The secret in a worker's address. Only those who know it can connect to the worker.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Secret(pub(crate) [u8; 16]);

impl Secret {
    /// Draws a new secret.
    pub fn generate() -> Result<Self> {
        random().map(Self)
    }

    /// The secret that a client and a server derive from their listener key.
    pub fn from_key(key: &[u8]) -> Self {
        let hash = blake3::derive_key("weftline 1 shared key", key);
        Self(std::array::from_fn(|i| hash[i]))
    }

    /// A key that only those who know this secret can have. Each `purpose` gives another.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.0)
    }

    /// The id of the worker that has this secret.
    pub fn id(&self) -> WorkerId {
        let hash = blake3::derive_key("weftline 1 worker id", &self.0);
        WorkerId(u128::from_le_bytes(std::array::from_fn(|i| hash[i])))
    }
}

/// A worker's public id. It reveals nothing about the secret, and changes when the process is restarted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(u128);

impl WorkerId {
    /// The id that a peer claims in a connect request, before it has proven anything.
    pub fn from_bits(bits: u128) -> Self {
        Self(bits)
    }

    /// All of the id's bits.
    pub fn bits(self) -> u128 {
        self.0
    }
}

impl fmt::Display for WorkerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0 >> 96)
    }
}
