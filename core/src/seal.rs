//! The keyed proofs and pads from which every transport's handshake is made. Both are BLAKE3 in keyed mode.

use crate::{Address, Secret};

/// What a hash is for, so that no proof can serve as a pad or a key.
enum Use {
    Key,
    Proof,
    Pad,
}

/// A key that both ends of a connection have. Proofs have `N` bytes, at most 32.
#[derive(Clone, Copy)]
pub struct Seal<const N: usize>([u8; 32]);

impl<const N: usize> Seal<N> {
    /// The key of those who know `secret`. Each handshake has a `purpose` of its own.
    pub fn new(secret: Secret, purpose: &str) -> Self {
        Self(secret.derive(purpose))
    }

    fn hasher(&self, purpose: Use, label: &[u8]) -> blake3::Hasher {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        hasher.update(&[purpose as u8]).update(&(label.len() as u64).to_le_bytes()).update(label);
        hasher
    }

    /// The key of one exchange, which its `nonces` set apart from every other.
    pub fn within(&self, nonces: &[u8]) -> Self {
        Self(self.hasher(Use::Key, nonces).finalize().into())
    }

    /// The body, followed by its proof.
    pub fn sign(&self, label: &[u8], body: &[u8]) -> Vec<u8> {
        [body, &self.hasher(Use::Proof, label).update(body).finalize().as_bytes()[..N]].concat()
    }

    /// The body of what [`sign`](Self::sign) gave for this label.
    pub fn verify<'a>(&self, label: &[u8], signed: &'a [u8]) -> Option<&'a [u8]> {
        let (body, proof) = signed.split_last_chunk::<N>()?;
        let right = self.hasher(Use::Proof, label).update(body).finalize();
        // Comparing a whole hash takes constant time.
        let mut claimed = *right.as_bytes();
        claimed[..N].copy_from_slice(proof);
        (right == claimed).then_some(body)
    }

    /// Its own inverse. A key enciphers one text under each label, so use one from [`within`](Self::within).
    pub fn encipher(&self, label: &[u8], text: &[u8]) -> Vec<u8> {
        let mut pad = vec![0; text.len()];
        self.hasher(Use::Pad, label).finalize_xof().fill(&mut pad);
        text.iter().zip(pad).map(|(byte, pad)| byte ^ pad).collect()
    }

    /// The address, enciphered and signed.
    pub fn wrap(&self, label: &[u8], address: &Address) -> Vec<u8> {
        self.sign(label, &self.encipher(label, address.as_bytes()))
    }

    /// The address that was wrapped, if it is that of the worker whose id has these bits.
    pub fn unwrap(&self, label: &[u8], wrapped: &[u8], id: u128) -> Option<Address> {
        let address = Address::from_bytes(&self.encipher(label, self.verify(label, wrapped)?)).ok()?;
        (address.id().bits() == id).then_some(address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapped_address_is_hidden_and_opens_only_whole_and_with_its_key_label_and_id() {
        let (address, secret) = (Address::new(Secret::from_key(b"caller"), &[]), Secret::from_key(b"called"));
        let (seal, id) = (Seal::<16>::new(secret, "test").within(b"1"), address.id().bits());
        let wrapped = seal.wrap(b"a", &address);
        assert!(wrapped.windows(16).all(|run| run != address.secret().0));
        assert_eq!(seal.unwrap(b"a", &wrapped, id), Some(address.clone()));
        assert_eq!([seal.unwrap(b"b", &wrapped, id), seal.unwrap(b"a", &wrapped, !id)], [None, None]);
        for (secret, purpose, nonces) in
            [(address.secret(), "test", b"1"), (secret, "other", b"1"), (secret, "test", b"2")]
        {
            assert_eq!(Seal::<16>::new(secret, purpose).within(nonces).verify(b"a", &wrapped), None);
        }
        for at in 0..wrapped.len() {
            let mut changed = wrapped.clone();
            changed[at] ^= 1;
            assert_eq!([seal.verify(b"a", &changed), seal.verify(b"a", &wrapped[..at])], [None; 2]);
        }
    }
}
