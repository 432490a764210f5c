//! The datagrams that set a lane up, and the proofs that go with them.
//!
//! | message | from | over | holds |
//! |---|---|---|---|
//! | call | caller | datagram | its card, with a fresh token |
//! | answer or refusal | called | datagram | its card, with the token and a fresh salt |
//! | introduction | caller | the lane | its address, enciphered |
//! | welcome | called | the lane | its whole address, enciphered |
//! | close | either | datagram | the token |
//!
//! Each is sealed with a key from the called worker's secret. A call can be replayed, and so opens nothing: the
//! introduction, which covers the salt, is the caller's proof.

use weftline_core::{Address, Secret};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Name;
use crate::place::Place;
use crate::work::Remote;

/// Its last byte is the version of all that this transport puts on the wire.
const MAGIC: [u8; 5] = *b"wfrc\x01";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Call,
    Answer,
    /// The called worker could not make its queue pairs.
    Refusal,
    Close,
}

/// One end of a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub name: Name,
    pub place: Place,
    /// The other end, as this one knows it.
    pub to: Place,
    pub token: u64,
    pub salt: u64,
    /// For messages, for its accesses, and for the other end's.
    pub pairs: [u32; 3],
    pub mtu: u8,
    pub reads: u8,
    pub max_transfer: u32,
    pub flush: Remote,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Packet {
    magic: [u8; 5],
    subject: u8,
    mtu: u8,
    reads: u8,
    name: U128,
    token: U64,
    salt: U64,
    places: [[u8; Place::MAX_LEN]; 2],
    pairs: [U32; 3],
    max_transfer: U32,
    flush_address: U64,
    flush_key: U32,
}

/// The key that both ends of a lane have.
#[derive(Clone, Copy)]
pub struct Seal(weftline_core::Seal<32>);

/// A datagram whose proof has not been checked.
pub struct Unchecked<'a> {
    pub subject: Subject,
    pub card: Card,
    bytes: &'a [u8],
}

impl<'a> Unchecked<'a> {
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let (packet, _) = Packet::ref_from_prefix(bytes).ok().filter(|(packet, _)| packet.magic == MAGIC)?;
        let subject =
            *[Subject::Call, Subject::Answer, Subject::Refusal, Subject::Close].get(usize::from(packet.subject))?;
        let card = Card {
            name: packet.name.get(),
            place: Place::decode(&packet.places[0])?,
            to: Place::decode(&packet.places[1])?,
            token: packet.token.get(),
            salt: packet.salt.get(),
            pairs: packet.pairs.map(U32::get),
            mtu: packet.mtu,
            reads: packet.reads,
            max_transfer: packet.max_transfer.get(),
            flush: Remote { address: packet.flush_address.get(), key: packet.flush_key.get() },
        };
        Some(Self { subject, card, bytes })
    }

    pub fn is_sealed_with(&self, seal: Seal) -> bool {
        seal.0.verify(b"datagram", self.bytes).is_some()
    }
}

impl Seal {
    pub fn of(called: Secret) -> Self {
        Self(weftline_core::Seal::new(called, "weftline 1 verbs set-up"))
    }

    pub fn datagram(&self, subject: Subject, card: &Card) -> Vec<u8> {
        let padded = |place: Place| {
            let bytes = place.encode();
            std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
        };
        let packet = Packet {
            magic: MAGIC,
            subject: subject as u8,
            mtu: card.mtu,
            reads: card.reads,
            name: card.name.into(),
            token: card.token.into(),
            salt: card.salt.into(),
            places: [card.place, card.to].map(padded),
            pairs: card.pairs.map(U32::new),
            max_transfer: card.max_transfer.into(),
            flush_address: card.flush.address.into(),
            flush_key: card.flush.key.into(),
        };
        self.0.sign(b"datagram", packet.as_bytes())
    }

    /// The label of a lane's record of this kind, which no other record has.
    fn label(kind: u8, card: &Card) -> Vec<u8> {
        [&[kind][..], &card.token.to_le_bytes(), &card.salt.to_le_bytes()].concat()
    }

    pub fn wrap(&self, kind: u8, card: &Card, address: &Address) -> Vec<u8> {
        self.0.wrap(&Self::label(kind, card), address)
    }

    /// The address in a record, if it is proven and is that of the worker on the card.
    pub fn unwrap(&self, kind: u8, card: &Card, record: &[u8]) -> Option<Address> {
        self.0.unwrap(&Self::label(kind, card), record, card.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (Address, Card) {
        let (address, place) = (Address::new(Secret::from_key(b"caller"), &[]), Place::decode(&[2; 10]).unwrap());
        let (name, flush) = (address.id().bits(), Remote { address: 8, key: 9 });
        (
            address,
            Card {
                name,
                place,
                to: place,
                token: 1,
                salt: 2,
                pairs: [3, 4, 5],
                mtu: 5,
                reads: 6,
                max_transfer: 7,
                flush,
            },
        )
    }

    #[test]
    fn a_datagram_that_is_cut_changed_or_of_another_secret_is_not_believed() {
        let (seal, card) = (Seal::of(Secret::from_key(b"called")), sample().1);
        let bytes = seal.datagram(Subject::Answer, &card);
        let believed = |bytes: &[u8], seal| {
            Unchecked::read(bytes).filter(|read| read.is_sealed_with(seal)).map(|read| (read.subject, read.card))
        };
        assert_eq!(believed(&bytes, seal), Some((Subject::Answer, card)));
        assert_eq!(believed(&bytes, Seal::of(Secret::from_key(b"other"))), None);
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert_eq!([believed(&changed, seal), believed(&bytes[..at], seal)], [None; 2]);
        }
    }

    #[test]
    fn an_introduction_hides_its_secret_and_fits_one_answer_and_one_name() {
        let (seal, (address, card)) = (Seal::of(Secret::from_key(b"called")), sample());
        let record = seal.wrap(1, &card, &address);
        assert!(record.windows(16).all(|run| run != &address.as_bytes()[1..17]));
        assert_eq!(seal.unwrap(1, &card, &record), Some(address));
        for (kind, other) in [(2, card), (1, Card { salt: 3, ..card }), (1, Card { name: 0, ..card })] {
            assert_eq!(seal.unwrap(kind, &other, &record), None);
        }
    }
}
