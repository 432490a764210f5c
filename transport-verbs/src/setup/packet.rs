//! The datagrams that set a lane up, and the proofs that go with them.
//!
//! | message | from | over | holds |
//! |---|---|---|---|
//! | ping, pong | dialler, called | datagram | the two ports, and a token. They find a path that works, and make no QP |
//! | request | dialler | datagram | its parameters, with a fresh token |
//! | reply or reject | called | datagram | its parameters, with the token and a fresh salt |
//! | introduction | dialler | the lane | its address, enciphered |
//! | welcome | called | the lane | its whole address, enciphered |
//! | close | either | datagram | the token |
//!
//! Each is sealed with a key from the called worker's secret. A request can be replayed, and so opens nothing: the
//! introduction, which covers the salt, is the dialler's proof.
//!
//! A datagram keeps its layout in every release, and its sender's wire version follows that layout. So even a peer of
//! another release replies, and its version is proven. After the version come the port's speed, in 8 bytes, and the
//! lane's purpose, in 1.

use weftline_core::handshake::WIRE_VERSION;
use weftline_core::{Address, Secret};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Name;
use crate::outbox::kind;
use crate::port_address::PortAddress;
use crate::wr::Remote;

const MAGIC: [u8; 5] = *b"wfrc\x01";
const PROOF: usize = 32;
const PURPOSES: [Purpose; 4] = [Purpose::Direct, Purpose::Datagrams, Purpose::Promotion, Purpose::Necessity];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Request,
    Reply,
    /// The called worker has no room for the connection, could not make its QPs, or has another wire version.
    Reject,
    Close,
    Ping,
    Pong,
}

/// What kind of lane a request asks for, or a reply gives. A request for a direct one may get a datagram lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A reliable connection that has its channels from the start, and is never taken back.
    Direct,
    Datagrams,
    /// A reliable connection beside a datagram lane, for a peer that is busy.
    Promotion,
    /// The same for what datagrams cannot do. It is made even by a worker that holds as many as it may.
    Necessity,
}

/// One end of a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectParams {
    pub name: Name,
    pub port_address: PortAddress,
    /// The other end, as this one knows it.
    pub to: PortAddress,
    pub token: u64,
    pub salt: u64,
    pub purpose: Purpose,
    /// For messages, for its accesses, and for the other end's. A QP that the lane starts without is 0.
    pub qps: [u32; 3],
    pub mtu: u8,
    pub reads: u8,
    pub max_transfer: u32,
    pub flush: Remote,
    /// Its port's speed in bytes a second, or 0.
    pub bandwidth: u64,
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
    port_addresses: [[u8; PortAddress::MAX_LEN]; 2],
    qps: [U32; 3],
    max_transfer: U32,
    flush_address: U64,
    flush_key: U32,
}

/// The key that both ends of a lane have.
#[derive(Clone, Copy)]
pub struct Seal(weftline_core::Seal<PROOF>);

/// A datagram whose proof has not been checked.
pub struct Unchecked<'a> {
    pub subject: Subject,
    pub params: ConnectParams,
    bytes: &'a [u8],
}

impl<'a> Unchecked<'a> {
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        use Subject::*;
        let (packet, rest) = Packet::ref_from_prefix(bytes).ok().filter(|(packet, _)| packet.magic == MAGIC)?;
        let after_version = rest.get(1..rest.len().saturating_sub(PROOF)).unwrap_or_default();
        let subject = *[Request, Reply, Reject, Close, Ping, Pong].get(usize::from(packet.subject))?;
        let params = ConnectParams {
            name: packet.name.get(),
            port_address: PortAddress::decode(&packet.port_addresses[0])?,
            to: PortAddress::decode(&packet.port_addresses[1])?,
            token: packet.token.get(),
            salt: packet.salt.get(),
            purpose: *PURPOSES
                .get(after_version.get(8).map_or(0, |&purpose| usize::from(purpose)))
                .unwrap_or(&PURPOSES[0]),
            qps: packet.qps.map(U32::get),
            mtu: packet.mtu,
            reads: packet.reads,
            max_transfer: packet.max_transfer.get(),
            flush: Remote { address: packet.flush_address.get(), key: packet.flush_key.get() },
            bandwidth: after_version.first_chunk().map_or(0, |speed| u64::from_le_bytes(*speed)),
        };
        Some(Self { subject, params, bytes })
    }

    pub fn is_sealed_with(&self, seal: Seal) -> bool {
        seal.0.verify(b"datagram", self.bytes).is_some()
    }

    /// The sender's wire version. The datagrams of version 1 hold none.
    pub fn version(&self) -> u8 {
        if self.bytes.len() > size_of::<Packet>() + PROOF { self.bytes[size_of::<Packet>()] } else { 1 }
    }
}

impl Seal {
    pub fn of(called: Secret) -> Self {
        Self(weftline_core::Seal::new(called, "weftline 1 verbs set-up"))
    }

    pub fn datagram(&self, subject: Subject, params: &ConnectParams) -> Vec<u8> {
        let packet = Packet {
            magic: MAGIC,
            subject: subject as u8,
            mtu: params.mtu,
            reads: params.reads,
            name: params.name.into(),
            token: params.token.into(),
            salt: params.salt.into(),
            port_addresses: [params.port_address.padded(), params.to.padded()],
            qps: params.qps.map(U32::new),
            max_transfer: params.max_transfer.into(),
            flush_address: params.flush.address.into(),
            flush_key: params.flush.key.into(),
        };
        let parts = [packet.as_bytes(), &[WIRE_VERSION], &params.bandwidth.to_le_bytes(), &[params.purpose as u8]];
        self.0.sign(b"datagram", &parts.concat())
    }

    /// What starts each datagram of the datagram lane that has this token and salt.
    pub fn tag(&self, params: &ConnectParams) -> u64 {
        let proof = self.0.sign(&Self::label(kind::FRAME, params), &[]);
        u64::from_le_bytes(*proof.first_chunk().expect("a proof is longer than a tag"))
    }

    /// The label of a lane's record of this kind, which no other record has.
    fn label(kind: u8, params: &ConnectParams) -> Vec<u8> {
        [&[kind][..], &params.token.to_le_bytes(), &params.salt.to_le_bytes()].concat()
    }

    pub fn wrap(&self, kind: u8, params: &ConnectParams, address: &Address) -> Vec<u8> {
        self.0.wrap(&Self::label(kind, params), address)
    }

    /// The address in a record, if it is proven and is that of the worker in the parameters.
    pub fn unwrap(&self, kind: u8, params: &ConnectParams, record: &[u8]) -> Option<Address> {
        self.0.unwrap(&Self::label(kind, params), record, params.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> (Address, ConnectParams) {
        let (address, port_address) =
            (Address::new(Secret::from_key(b"caller"), &[]), PortAddress::decode(&[2; 10]).unwrap());
        let (name, flush) = (address.id().bits(), Remote { address: 8, key: 9 });
        (
            address,
            ConnectParams {
                name,
                port_address,
                to: port_address,
                token: 1,
                salt: 2,
                purpose: Purpose::Promotion,
                qps: [3, 4, 5],
                mtu: 5,
                reads: 6,
                max_transfer: 7,
                flush,
                bandwidth: 8,
            },
        )
    }

    #[test]
    fn a_datagram_that_is_cut_changed_or_of_another_secret_is_not_believed() {
        let (seal, params) = (Seal::of(Secret::from_key(b"called")), sample().1);
        let bytes = seal.datagram(Subject::Reply, &params);
        let believed = |bytes: &[u8], seal| {
            Unchecked::read(bytes).filter(|read| read.is_sealed_with(seal)).map(|read| (read.subject, read.params))
        };
        assert_eq!(believed(&bytes, seal), Some((Subject::Reply, params)));
        assert_eq!(believed(&bytes, Seal::of(Secret::from_key(b"other"))), None);
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert_eq!([believed(&changed, seal), believed(&bytes[..at], seal)], [None; 2]);
        }
    }

    #[test]
    fn a_datagram_of_any_release_is_read_and_names_its_version() {
        let seal = Seal::of(Secret::from_key(b"called"));
        let ours = seal.datagram(Subject::Reply, &sample().1);
        for (tail, version) in
            [(&[][..], 1), (&[WIRE_VERSION, 8, 0, 0, 0, 0, 0, 0, 0, 2], WIRE_VERSION), (&[9, 0, 0], 9)]
        {
            let bytes = seal.0.sign(b"datagram", &[&ours[..size_of::<Packet>()], tail].concat());
            let read = Unchecked::read(&bytes).unwrap();
            assert_eq!((read.is_sealed_with(seal), read.version()), (true, version));
            assert_eq!(bytes == ours, version == WIRE_VERSION);
        }
    }

    #[test]
    fn an_introduction_hides_its_secret_and_fits_one_answer_and_one_name() {
        let (seal, (address, params)) = (Seal::of(Secret::from_key(b"called")), sample());
        let record = seal.wrap(1, &params, &address);
        assert!(record.windows(16).all(|run| run != &address.as_bytes()[1..17]));
        assert_eq!(seal.unwrap(1, &params, &record), Some(address));
        for (kind, other) in
            [(2, params), (1, ConnectParams { salt: 3, ..params }), (1, ConnectParams { name: 0, ..params })]
        {
            assert_eq!(seal.unwrap(kind, &other, &record), None);
        }
    }
}
