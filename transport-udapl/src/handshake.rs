//! The private data of a connect request (its *hello*) and of the answer, and the proofs of who is at each end.
//!
//! A caller names itself in its hello, and proves that it knows the called worker's secret. The welcome proves the
//! same of the called side, and both derive a session key from the two nonces. The caller then sends its whole
//! address sealed with that key: its name derives from the secret in there, so it can claim no worker whose
//! address it lacks, and a recorded hello is of no use. No secret travels in the clear.

use weftline_core::handshake::WIRE_VERSION;
use weftline_core::{Address, Result, Seal, random};

use crate::dat::PRIVATE_DATA;

const MAGIC: [u8; 3] = *b"wfl";
/// The magic, the version, the length of the whole, and the form.
const HEAD: usize = 6;
const NAME: usize = 16;
const NONCE: usize = 16;
const PROOF: usize = 16;
const _: () = assert!(HEAD + NAME + NONCE + PROOF <= PRIVATE_DATA);

/// The bits of a worker's id.
pub type Name = u128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Asks for a connection for messages.
    Hello = 1,
    /// Asks for one for the caller's reads and writes, within a session.
    RmaHello = 2,
    Welcome = 3,
    Rejection = 4,
}

/// Why a hello is rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The private data is not a hello of this version, or proves nothing.
    Unknown = 1,
    /// Another connection between the two stands in the way. Dial again if that comes to nothing.
    Crossed = 2,
    Exhausted = 3,
}

impl Reason {
    pub fn to_bytes(self) -> Vec<u8> {
        compose(Form::Rejection, &[&[self as u8]], 0)
    }

    /// Whatever else a stranger says counts as `Unknown`.
    pub fn from_bytes(data: &[u8]) -> Self {
        let said = |reason: &Self| data.starts_with(&reason.to_bytes());
        [Self::Crossed, Self::Exhausted].into_iter().find(said).unwrap_or(Self::Unknown)
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::Unknown => "what listens there is not this peer, and rejected the call",
            Self::Crossed => "the peer has another connection with this worker",
            Self::Exhausted => "the peer cannot make another endpoint or pin its buffers; raise `ulimit -l` there",
        }
    }
}

/// The wire version of a peer's private data, if that is weftline's. It has this place in every release.
pub fn version_of(data: &[u8]) -> Option<u8> {
    data.strip_prefix(&MAGIC)?.first().copied()
}

/// Starts private data, to which `more` bytes will be added.
fn compose(form: Form, parts: &[&[u8]], more: usize) -> Vec<u8> {
    let body = parts.concat();
    [&MAGIC[..], &[WIRE_VERSION, (HEAD + body.len() + more) as u8, form as u8], &body].concat()
}

/// Cuts the padding off private data that has this form and a body of this length.
fn recognise(data: &[u8], form: Form, body: usize) -> Option<&[u8]> {
    data.get(..HEAD + body).filter(|data| data.starts_with(&compose(form, &[], body)))
}

/// A key for proofs: a worker's own, or a session's.
#[derive(Clone, Copy)]
pub struct Proofs(Seal<PROOF>);

/// A hello, whose proof may not have been checked.
#[derive(Clone)]
pub struct Hello {
    pub form: Form,
    /// Who the caller says that it is.
    pub caller: Name,
    /// Random in a hello for messages. It counts a session's hellos for memory, so that none is taken twice.
    pub nonce: u128,
    pub bytes: Vec<u8>,
}

impl Hello {
    pub fn read(data: &[u8]) -> Option<Self> {
        let known = |form| Some((form, recognise(data, form, NAME + NONCE + PROOF)?));
        let (form, bytes) = known(Form::Hello).or_else(|| known(Form::RmaHello))?;
        let &[caller, nonce, _] = bytes[HEAD..].as_chunks().0 else { return None };
        Some(Self { form, caller: u128::from_le_bytes(caller), nonce: u128::from_le_bytes(nonce), bytes: bytes.into() })
    }
}

impl Proofs {
    /// The key for hellos to the worker at `address`.
    pub fn of(address: &Address) -> Self {
        Self(Seal::new(address.secret(), "weftline 1 udapl call"))
    }

    pub fn hello(&self, form: Form, caller: Name, nonce: u128) -> Hello {
        let bytes = self.0.sign(b"call", &compose(form, &[&caller.to_le_bytes(), &nonce.to_le_bytes()], PROOF));
        Hello { form, caller, nonce, bytes }
    }

    pub fn proves(&self, hello: &Hello) -> bool {
        self.0.verify(b"call", &hello.bytes).is_some()
    }

    /// The answer to a proven hello, and the session's key.
    pub fn welcome(&self, hello: &Hello) -> Result<(Vec<u8>, Self)> {
        let seal = self.0.within(&hello.bytes);
        let welcome = seal.sign(b"welcome", &compose(Form::Welcome, &[&random::<NONCE>()?], PROOF));
        let session = Self(seal.within(&welcome));
        Ok((welcome, session))
    }

    /// The session's key, if this is the called worker's answer to `hello`.
    pub fn welcomed(&self, hello: &Hello, data: &[u8]) -> Option<Self> {
        let (seal, welcome) = (self.0.within(&hello.bytes), recognise(data, Form::Welcome, NONCE + PROOF)?);
        seal.verify(b"welcome", welcome).map(|_| Self(seal.within(welcome)))
    }

    pub fn seal(&self, own: &Address) -> Vec<u8> {
        self.0.wrap(b"introduction", own)
    }

    /// The caller's address, if it is that of the worker that the hello named.
    pub fn unseal(&self, sealed: &[u8], caller: Name) -> Option<Address> {
        self.0.unwrap(b"introduction", sealed, caller)
    }
}

#[cfg(test)]
mod tests {
    use weftline_core::Secret;

    use super::*;

    fn address(name: &str) -> Address {
        Address::new(Secret::from_key(name.as_bytes()), &[])
    }

    fn flips(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
        let flip =
            move |bit: usize| (0..).zip(bytes).map(|(at, byte)| byte ^ u8::from(at == bit / 8) << (bit % 8)).collect();
        (0..8 * bytes.len()).map(flip).chain((0..bytes.len()).map(|len| bytes[..len].to_vec()))
    }

    #[test]
    fn a_padded_handshake_names_the_caller_and_any_change_to_it_is_refused() {
        let (caller, proofs) = (address("caller"), Proofs::of(&address("called")));
        let padded = |bytes: &[u8]| [bytes, &[0xEE; 140]].concat();
        let hello = proofs.hello(Form::Hello, caller.id().bits(), 5);
        let heard = Hello::read(&padded(&hello.bytes)).unwrap();
        assert!(proofs.proves(&heard) && !Proofs::of(&caller).proves(&heard));
        assert_eq!(
            (heard.caller, heard.nonce, usize::from(hello.bytes[4])),
            (caller.id().bits(), 5, hello.bytes.len())
        );
        assert!(flips(&hello.bytes).all(|bytes| Hello::read(&bytes).is_none_or(|hello| !proofs.proves(&hello))));

        let (welcome, theirs) = proofs.welcome(&heard).unwrap();
        assert!(flips(&welcome).all(|bytes| proofs.welcomed(&hello, &bytes).is_none()));
        assert!(proofs.welcomed(&proofs.hello(Form::Hello, caller.id().bits(), 6), &welcome).is_none());

        let sealed = proofs.welcomed(&hello, &padded(&welcome)).unwrap().seal(&caller);
        assert_eq!(theirs.unseal(&sealed, heard.caller).as_ref(), Some(&caller));
        assert!(flips(&sealed).all(|bytes| theirs.unseal(&bytes, heard.caller).is_none()));
        assert!(!sealed.windows(16).any(|window| window == &caller.as_bytes()[1..17]));
    }

    #[test]
    fn neither_a_claimed_name_nor_a_recorded_introduction_proves_anything() {
        let (victim, proofs) = (address("victim"), Proofs::of(&address("called")));
        let hello = proofs.hello(Form::Hello, victim.id().bits(), 5);
        let [first, second] = [(); 2].map(|()| proofs.welcome(&hello).unwrap().1);
        assert_eq!(first.unseal(&first.seal(&address("impostor")), hello.caller), None);
        assert_eq!(second.unseal(&first.seal(&victim), hello.caller), None);
    }
}
