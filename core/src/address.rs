//! A worker's address and its stored form.
//!
//! Version 1 is: the version (1 byte), the secret (16), any number of hints, and a checksum (4).
//! A hint is its transport's wire id (1), its length (1) and its bytes. Each transport's hints come
//! best first and stand alone, so an address with its later hints left out is still an address.
//!
//! A *name* is such an address in exactly 64 bytes: its version, the secret, hints, zeros, and half a checksum.
//! There a hint's id (3 bits) and length (5) share a byte, or follow the byte 1 if either is too large for that.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Error, ErrorKind, Result, Secret, WorkerId};

const VERSION: u8 = 1;
const CORE: usize = 17;
const CHECKSUM: usize = 4;
/// Version 1, with a bit that tells a name from an address.
const NAME_VERSION: u8 = 0x81;
const NAME_BODY: usize = Address::NAME_LEN - 2;
const LONG_HEAD: u8 = 1;

/// One way to make first contact with a worker, in a form that only its transport reads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hint {
    /// The transport's [`wire_id`](crate::transport::Transport::wire_id).
    pub transport: u8,
    /// At most 255 bytes.
    pub bytes: Vec<u8>,
}

/// Everything needed to connect to a worker. Pass it to peers by any means, as bytes or as text.
///
/// It holds the worker's secret: whoever has the address can send to the worker.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    id: WorkerId,
    bytes: Arc<[u8]>,
}

impl Address {
    /// No address is longer than this.
    pub const MAX_LEN: usize = 8192;

    /// The length of every [name](Self::to_name).
    pub const NAME_LEN: usize = 64;

    /// Stands in a transport's place in the hints about the worker's context: its id, and then its directory.
    #[doc(hidden)]
    pub const CONTEXT_HINT: u8 = 0;

    /// Builds an address, leaving out the hints that do not fit.
    #[doc(hidden)]
    pub fn new(secret: Secret, hints: &[Hint]) -> Self {
        let mut bytes = vec![VERSION];
        bytes.extend(secret.0);
        for hint in hints {
            if let Ok(len) = u8::try_from(hint.bytes.len())
                && bytes.len() + 2 + hint.bytes.len() + CHECKSUM <= Self::MAX_LEN
            {
                bytes.extend([hint.transport, len]);
                bytes.extend(&hint.bytes);
            }
        }
        bytes.extend(checksum(&bytes));
        Self { id: secret.id(), bytes: bytes.into() }
    }

    /// Parses the bytes from [`as_bytes`](Self::as_bytes). It fails if they are damaged or of another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if let Some(&version) = bytes.first()
            && version != VERSION
        {
            let message = format!("the address has version {version}, and this build reads version {VERSION}");
            return Err(Error::new(ErrorKind::Address, message));
        }
        let (least, most) = (CORE + CHECKSUM, Self::MAX_LEN);
        if !(least..=most).contains(&bytes.len()) {
            return Err(damaged(format_args!("it has {} bytes, and an address has {least} to {most}", bytes.len())));
        }
        let (body, sum) = bytes.split_at(bytes.len() - CHECKSUM);
        if sum != checksum(body) {
            return Err(damaged("its checksum is wrong, so it was cut short or changed on the way"));
        }
        let mut rest = &body[CORE..];
        while next_hint(&mut rest).is_some() {}
        if !rest.is_empty() {
            return Err(damaged("its last hint is incomplete"));
        }
        Ok(Self { id: secret_of(bytes).id(), bytes: bytes.into() })
    }

    /// The form to store or send.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The address cut to [`NAME_LEN`](Self::NAME_LEN) bytes. It keeps every transport's best hint before any
    /// transport's second. Those are enough to connect, and the handshake then delivers the whole address.
    pub fn to_name(&self) -> [u8; Self::NAME_LEN] {
        let mut counts = [0; 256];
        let mut place = |hint: (u8, _)| {
            counts[usize::from(hint.0)] += 1;
            (counts[usize::from(hint.0)], hint)
        };
        let mut hints: Vec<_> = self.all_hints().map(&mut place).collect();
        // The context's id does not help with first contact, so it gets only what room is left.
        hints.sort_by_key(|&(place, (transport, _))| (transport == Self::CONTEXT_HINT, place));
        let (mut bytes, mut absent) = ([&[NAME_VERSION], &self.bytes[1..CORE]].concat(), Vec::new());
        for (place, (transport, hint)) in hints {
            let head = match (transport, hint.len() as u8) {
                (1..8, len @ ..32) => vec![transport << 5 | len],
                (_, len) => vec![LONG_HEAD, transport, len],
            };
            if bytes.len() + head.len() + hint.len() <= NAME_BODY && !absent.contains(&transport) {
                bytes.extend(head.iter().chain(hint));
            } else if place == 1 {
                // Later hints may lean on the first.
                absent.push(transport);
            }
        }
        bytes.resize(NAME_BODY, 0);
        bytes.extend(checksum(&bytes));
        std::array::from_fn(|i| bytes[i])
    }

    /// Reads what [`to_name`](Self::to_name) gave. It leads to the same worker as the whole address.
    pub fn from_name(name: &[u8; Self::NAME_LEN]) -> Result<Self> {
        let (body, sum) = name.split_at(NAME_BODY);
        if name[0] != NAME_VERSION {
            let message = format!("the name starts with {:#04x}, and this build reads {NAME_VERSION:#04x}", name[0]);
            return Err(Error::new(ErrorKind::Address, message + "; it is of another version, or not weftline's"));
        }
        if !checksum(body).starts_with(sum) {
            return Err(damaged("its checksum is wrong, so it was changed on the way"));
        }
        let (mut rest, mut hints) = (&body[CORE..], Vec::new());
        while let [head @ 1..=u8::MAX, tail @ ..] = rest {
            rest = tail;
            let hint = match *head {
                LONG_HEAD => next_hint(&mut rest),
                head => rest.split_off(..usize::from(head & 31)).map(|bytes| (head >> 5, bytes)),
            };
            let (transport, bytes) = hint.ok_or_else(|| damaged("its last hint is incomplete"))?;
            hints.push(Hint { transport, bytes: bytes.into() });
        }
        Ok(Self::new(secret_of(name), &hints))
    }

    /// The id of the worker that has this address.
    pub fn id(&self) -> WorkerId {
        self.id
    }

    /// The secret that is needed to connect to this worker. A transport's handshake proves it, with a
    /// [`Seal`](crate::Seal), and never sends it in the clear.
    pub fn secret(&self) -> Secret {
        secret_of(&self.bytes)
    }

    /// For transports: the hints of the one with this [`wire_id`](crate::transport::Transport::wire_id), best first.
    pub fn hints(&self, transport: u8) -> impl Iterator<Item = &[u8]> {
        self.all_hints().filter(move |hint| hint.0 == transport).map(|hint| hint.1)
    }

    fn all_hints(&self) -> impl Iterator<Item = (u8, &[u8])> {
        let mut rest = &self.bytes[CORE..self.bytes.len() - CHECKSUM];
        std::iter::from_fn(move || next_hint(&mut rest))
    }
}

fn secret_of(bytes: &[u8]) -> Secret {
    Secret(std::array::from_fn(|i| bytes[1 + i]))
}

fn next_hint<'a>(rest: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (&[transport, len], tail) = rest.split_first_chunk()?;
    let (bytes, tail) = tail.split_at_checked(len.into())?;
    *rest = tail;
    Some((transport, bytes))
}

/// The four bytes that end each stored format.
pub fn checksum(body: &[u8]) -> [u8; CHECKSUM] {
    let hash = blake3::hash(body);
    std::array::from_fn(|i| hash.as_bytes()[i])
}

fn damaged(why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Address, format!("the address is damaged: {why}"))
}

/// Hexadecimal text, secret included, which [`str::parse`] reads back.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(&self.bytes))
    }
}

/// Shows the worker's name and never the secret.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({})", self.id)
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = hex::decode(text.trim()).map_err(|why| damaged(format_args!("it is not hexadecimal ({why})")))?;
        Self::from_bytes(&bytes)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sample() -> Address {
        let hint = |transport, bytes: &[u8]| Hint { transport, bytes: bytes.to_vec() };
        Address::new(Secret([7; 16]), &[hint(1, b""), hint(2, b"first"), hint(2, b"second")])
    }

    #[test]
    fn an_address_survives_bytes_and_text() {
        let address = sample();
        assert_eq!(Address::from_bytes(address.as_bytes()).unwrap(), address);
        assert_eq!(format!(" {address}\r\n").parse::<Address>().unwrap(), address);
        assert_eq!(address.hints(2).collect::<Vec<_>>(), [b"first".as_slice(), b"second"]);
        assert!(!format!("{address:?}").contains("0707"));
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused() {
        let bytes = sample().as_bytes().to_vec();
        for len in 0..bytes.len() {
            assert_eq!(Address::from_bytes(&bytes[..len]).unwrap_err().kind(), ErrorKind::Address);
        }
        for bit in 0..bytes.len() * 8 {
            let mut changed = bytes.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            let error = Address::from_bytes(&changed).unwrap_err().to_string();
            assert!(error.contains(if bit < 8 { "version" } else { "checksum" }), "{error}");
        }
    }

    #[test]
    fn hints_that_do_not_fit_are_left_out() {
        let address = Address::new(Secret([1; 16]), &vec![Hint { transport: 2, bytes: vec![0; 98] }; 100]);
        assert_eq!(Address::from_bytes(address.as_bytes()).unwrap().hints(2).count(), 81);
    }

    #[test]
    fn a_name_keeps_each_transports_first_hint_before_any_second() {
        let hints = [(1, 0), (3, 24), (3, 24), (4, 20), (4, 1), (2, 7), (2, 19), (2, 7), (2, 7), (200, 0)];
        let hints = hints.map(|(transport, len)| Hint { transport, bytes: vec![9; len] });
        let short = Address::from_name(&Address::new(Secret([7; 16]), &hints).to_name()).unwrap();
        let kept: Vec<_> = short.all_hints().map(|(transport, bytes)| (transport, bytes.len())).collect();
        assert_eq!(kept, [(1, 0), (3, 24), (2, 7), (200, 0), (2, 7)]);
        assert_eq!(short.id(), sample().id());
    }

    #[test]
    fn every_flipped_bit_of_a_name_is_refused() {
        for bit in 0..Address::NAME_LEN * 8 {
            let mut name = sample().to_name();
            name[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(Address::from_name(&name).unwrap_err().kind(), ErrorKind::Address);
        }
    }

    proptest! {
        #[test]
        fn a_name_holds_hints_of_its_address_in_their_order(hints in prop::collection::vec((0..10u8, 0..40usize), 0..9)) {
            let hints: Vec<_> = (1..).zip(hints).map(|(at, (transport, len))| Hint { transport, bytes: vec![at; len] }).collect();
            let whole = Address::new(Secret([3; 16]), &hints);
            let short = Address::from_name(&whole.to_name()).unwrap();
            prop_assert_eq!(short.all_hints().count() == 0, hints.is_empty());
            for transport in 0..10 {
                let mut rest = whole.hints(transport);
                prop_assert!(short.hints(transport).all(|kept| rest.any(|hint| hint == kept)));
            }
        }

        #[test]
        fn arbitrary_hints_under_a_right_checksum_are_whole_or_refused(hints in prop::collection::vec(0..4u8, 0..12)) {
            let mut bytes = [vec![VERSION; CORE], hints.clone()].concat();
            bytes.extend(checksum(&bytes));
            match Address::from_bytes(&bytes) {
                Ok(address) => {
                    let covered: usize = (0..4).flat_map(|id| address.hints(id)).map(|hint| 2 + hint.len()).sum();
                    prop_assert_eq!(covered, hints.len());
                }
                Err(error) => prop_assert!(error.to_string().contains("incomplete")),
            }
        }
    }
}
