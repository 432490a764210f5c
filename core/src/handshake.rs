//! The handshake on a new stream socket: both ends prove that they know the called worker's secret
//! without sending it, and each hands over its whole address.
//!
//! | message | from | holds |
//! |---|---|---|
//! | hello | caller | a magic word, a nonce, a proof |
//! | welcome | called | a length, a nonce, its address enciphered, a proof over both nonces |
//! | introduction | caller | a length, then enciphered: a note and the caller's address; a proof |
//! | verdict | called | accepted or not, a note, a proof |
//!
//! Until its hello is proven, a caller is told nothing, except `FULL` by a side that has no descriptor for it. The
//! caller's id derives from the secret in the address that it hands over, so it can claim no worker whose address it
//! lacks. No read goes past the handshake's last byte. The transport decides when to introduce and what to answer,
//! which lets it settle dials that cross: see [`leads`].
//!
//! The hello and the welcome keep their layout in every release, and each nonce ends with its sender's
//! [`WIRE_VERSION`]. So even a peer of another release answers, and its version is proven.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use crate::dialer::Retry;
use crate::{Address, Error, ErrorKind, Result, Seal, Secret, WorkerId, random};

/// The version of all that follows a handshake, on any transport. Workers talk only if theirs are equal.
pub const WIRE_VERSION: u8 = 2;

const MAGIC: [u8; 8] = *b"weftlin\x01";
const NONCE: usize = 16;
/// Comes before the wire version at the end of a nonce. The nonces of wire version 1 are random throughout.
const VERSION_MARK: [u8; 3] = *b"wfv";
const PROOF: usize = 32;
/// The length of the address in a welcome, and its complement.
const WELCOME_LEN: usize = 4;
/// Sent in place of a welcome: the called process is out of descriptors.
pub(crate) const FULL: [u8; WELCOME_LEN] = *b"FULL";
const NOTE: usize = size_of::<Note>();

/// A few bytes that each side's transport tells the other.
pub type Note = u64;

/// Whether `own` decides which connections with `peer` become lanes. The leader holds back its introduction
/// or its verdict while a rival connection is undecided; the other side always goes on at once.
pub fn leads(own: WorkerId, peer: WorkerId) -> bool {
    own < peer
}

/// How many accepted connections may be waiting for their hello.
pub const MAX_UNPROVEN: usize = 256;

/// How many accepted connections may have sent a valid hello and no more. Anyone can who has recorded a hello.
pub const MAX_UNFINISHED: usize = 4096;

/// The error of a connect attempt whose peer has another wire version. Its kind is `Unavailable`.
pub fn other_release(peer_version: u8) -> Error {
    let age = if peer_version < WIRE_VERSION { "an older" } else { "a newer" };
    let message = format!(
        "the peer runs {age} release of weftline, and the two releases cannot talk (its wire version is \
         {peer_version}, and ours is {WIRE_VERSION}); use the same release on both sides"
    );
    Error::new(ErrorKind::Unavailable, message)
}

/// Whether to dial again after a handshake's `error`. A live peer hangs up on the oldest of too many callers.
pub fn retry_after(error: &Error) -> Retry {
    if error.kind() == ErrorKind::Closed { Retry::Limited } else { Retry::Never }
}

fn new_nonce() -> Result<[u8; NONCE]> {
    let mut nonce: [u8; NONCE] = random()?;
    nonce[NONCE - 1 - VERSION_MARK.len()..NONCE - 1].copy_from_slice(&VERSION_MARK);
    nonce[NONCE - 1] = WIRE_VERSION;
    Ok(nonce)
}

/// The wire version of the side that drew `nonce`.
fn version_of(nonce: &[u8; NONCE]) -> u8 {
    let [rest @ .., version] = nonce;
    if rest.ends_with(&VERSION_MARK) { *version } else { 1 }
}

/// How far a handshake is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Called: the other end has proven nothing yet.
    AwaitingHello,
    /// Caller: the other end has proven nothing yet.
    AwaitingWelcome,
    /// Called: the hello was right.
    AwaitingIntroduction,
    /// The peer is proven. The transport calls [`Handshake::proceed`], or turns the connection down.
    Proven,
    /// Caller: introduced.
    AwaitingVerdict,
    /// Both ends agree to use the connection.
    Accepted,
    /// Caller: the peer uses another connection instead.
    Declined,
}

/// One side of a handshake.
pub struct Handshake {
    stage: Stage,
    calling: bool,
    key: Seal<PROOF>,
    nonces: [[u8; NONCE]; 2],
    /// The called side's, until it has been sent.
    own: Option<Address>,
    peer: Option<Address>,
    note: Note,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
}

impl Handshake {
    /// The side that calls `peer`.
    pub fn call(peer: &Address) -> Result<Self> {
        let mut this = Self::new(peer.secret(), Stage::AwaitingWelcome, Some(peer.clone()));
        this.nonces[0] = new_nonce()?;
        this.queue(b"hello", &[&MAGIC[..], &this.nonces[0]].concat());
        Ok(this)
    }

    /// The side that was called.
    pub fn answer(own: &Address) -> Self {
        Self { own: Some(own.clone()), ..Self::new(own.secret(), Stage::AwaitingHello, None) }
    }

    fn new(secret: Secret, stage: Stage, peer: Option<Address>) -> Self {
        let key = Seal::new(secret, "weftline 1 handshake");
        let calling = peer.is_some();
        let (inbox, outbox) = (Vec::new(), Vec::new());
        Self { stage, calling, key, nonces: [[0; NONCE]; 2], own: None, peer, note: 0, inbox, outbox }
    }

    /// How far it is.
    pub fn stage(&self) -> Stage {
        self.stage
    }

    /// Whether this side made the call.
    pub fn is_calling(&self) -> bool {
        self.calling
    }

    /// The other end: known to a caller from the start, and to the called side from `Proven` on.
    /// From then on it has every hint, even if the call was made to a short name.
    pub fn peer(&self) -> Option<&Address> {
        self.peer.as_ref()
    }

    /// The other end's note, from its introduction or its verdict.
    pub fn note(&self) -> Note {
        self.note
    }

    /// A name for the connection, the same at both ends.
    pub fn token(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|i| self.nonces[0][i] ^ self.nonces[1][i]))
    }

    /// Whether bytes wait for room in the socket.
    pub fn has_output(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Goes on from `Proven`: a caller introduces itself, and the called side accepts. Call `advance` next.
    pub fn proceed(&mut self, own: &Address, note: Note) {
        if self.calling {
            let sealed = self.seal().encipher(b"introduction", &[&note.to_le_bytes(), own.as_bytes()].concat());
            self.queue(b"introduction", &[&(sealed.len() as u16).to_le_bytes()[..], &sealed].concat());
            self.stage = Stage::AwaitingVerdict;
        } else {
            self.queue(b"verdict", &[&[1][..], &note.to_le_bytes()].concat());
            self.stage = Stage::Accepted;
        }
    }

    /// Tells a `Proven` caller, as far as the socket allows, that another connection is used instead.
    pub fn decline(mut self, socket: BorrowedFd<'_>) {
        if !self.calling && self.stage == Stage::Proven {
            self.queue(b"verdict", &[0; 1 + NOTE]);
            // The caller also copes with a connection that just closes.
            let _ = self.write(socket);
        }
    }

    /// Reads and writes what the socket allows. An error of kind `Closed` means that the other end hung up, and one
    /// of kind `Unavailable` that it runs [another release](other_release).
    pub fn advance(&mut self, socket: BorrowedFd<'_>) -> Result<Stage> {
        loop {
            self.write(socket)?;
            let have = self.inbox.len();
            let Some(wanted) = self.wanted()? else { return Ok(self.stage) };
            if have == wanted {
                let message = std::mem::take(&mut self.inbox);
                if let Err(error) = self.handle(&message) {
                    // A caller of another release still gets its welcome, as far as the socket allows.
                    let _ = self.write(socket);
                    return Err(error);
                }
                continue;
            }
            self.inbox.resize(wanted, 0);
            let read = rustix::net::recv(socket, &mut self.inbox[have..], RecvFlags::DONTWAIT).map(|read| read.0);
            self.inbox.truncate(have + read.unwrap_or(0));
            match read {
                Ok(0) => return Err(hung_up(Errno::CONNRESET)),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(self.stage),
                Err(cause) => return Err(hung_up(cause)),
            }
        }
    }

    fn write(&mut self, socket: BorrowedFd<'_>) -> Result<()> {
        while self.has_output() {
            match rustix::net::send(socket, &self.outbox, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(written) => drop(self.outbox.drain(..written)),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                // The read that follows finds either a refusal or the same end.
                Err(Errno::PIPE | Errno::CONNRESET) if self.stage == Stage::AwaitingWelcome => self.outbox.clear(),
                Err(cause) => return Err(hung_up(cause)),
            }
        }
        Ok(())
    }

    /// The length of the awaited message, as far as its first bytes tell.
    fn wanted(&self) -> Result<Option<usize>> {
        Ok(Some(match (self.stage, self.inbox.as_slice()) {
            (Stage::AwaitingHello, start) if !MAGIC.starts_with(&start[..start.len().min(MAGIC.len())]) => {
                return Err(stranger());
            }
            (Stage::AwaitingHello, _) => MAGIC.len() + NONCE + PROOF,
            (Stage::AwaitingWelcome, start) if start == FULL => {
                let message = "the peer has no descriptor left for another connection; raise its `ulimit -n`";
                return Err(Error::new(ErrorKind::Limit, message));
            }
            // Its length is checked first, so that a stranger's greeting is not taken for a long one.
            (Stage::AwaitingWelcome, &[low, high, not_low, not_high, ..]) => match u16::from_le_bytes([low, high]) {
                len if [!low, !high] == [not_low, not_high] => WELCOME_LEN + NONCE + usize::from(len) + PROOF,
                _ => return Err(stranger()),
            },
            (Stage::AwaitingWelcome, _) => WELCOME_LEN,
            (Stage::AwaitingIntroduction, &[low, high, ..]) => match usize::from(u16::from_le_bytes([low, high])) {
                len if (NOTE..=NOTE + Address::MAX_LEN).contains(&len) => 2 + len + PROOF,
                _ => return Err(stranger()),
            },
            (Stage::AwaitingIntroduction, _) => 2,
            (Stage::AwaitingVerdict, _) => 1 + NOTE + PROOF,
            // A caller sends nothing before its verdict, so this read only notices it hanging up.
            (Stage::Proven, _) => 1,
            (Stage::Accepted | Stage::Declined, _) => return Ok(None),
        }))
    }

    fn handle(&mut self, message: &[u8]) -> Result<()> {
        let (body, _) = message.split_last_chunk::<PROOF>().ok_or_else(stranger)?;
        let verify = |this: &Self, label| this.seal().verify(label, message).ok_or_else(stranger);
        let note_at = |bytes: &[u8]| Note::from_le_bytes(std::array::from_fn(|i| bytes[i]));
        self.stage = match self.stage {
            Stage::AwaitingHello => {
                self.nonces[0].copy_from_slice(&body[MAGIC.len()..]);
                verify(self, b"hello")?;
                let nonce = new_nonce()?;
                self.nonces[1] = nonce;
                let own = self.own.take().ok_or_else(stranger)?;
                let version = version_of(&self.nonces[0]);
                // A caller of wire version 1 ignores the nonce's version, but reports that of an address.
                let address = if version == WIRE_VERSION { own.as_bytes() } else { &[WIRE_VERSION] };
                let sealed = self.seal().encipher(b"welcome", address);
                let len = sealed.len() as u16;
                self.queue(b"welcome", &[&len.to_le_bytes()[..], &(!len).to_le_bytes(), &nonce, &sealed].concat());
                if version != WIRE_VERSION {
                    return Err(other_release(version));
                }
                Stage::AwaitingIntroduction
            }
            Stage::AwaitingWelcome => {
                let (nonce, sealed) = body[WELCOME_LEN..].split_at(NONCE);
                self.nonces[1].copy_from_slice(nonce);
                verify(self, b"welcome")?;
                let version = version_of(&self.nonces[1]);
                if version != WIRE_VERSION {
                    return Err(other_release(version));
                }
                let whole = Address::from_bytes(&self.seal().encipher(b"welcome", sealed))?;
                *self.peer.as_mut().filter(|called| called.id() == whole.id()).ok_or_else(stranger)? = whole.clone();
                Stage::Proven
            }
            Stage::AwaitingIntroduction => {
                verify(self, b"introduction")?;
                let plain = self.seal().encipher(b"introduction", &body[2..]);
                self.note = note_at(&plain);
                self.peer = Some(Address::from_bytes(&plain[NOTE..])?);
                Stage::Proven
            }
            Stage::AwaitingVerdict => {
                verify(self, b"verdict")?;
                self.note = note_at(&body[1..]);
                if body[0] == 1 { Stage::Accepted } else { Stage::Declined }
            }
            Stage::Proven | Stage::Accepted | Stage::Declined => return Err(stranger()),
        };
        Ok(())
    }

    /// It depends on the nonces that are known so far.
    fn seal(&self) -> Seal<PROOF> {
        self.key.within(self.nonces.as_flattened())
    }

    fn queue(&mut self, label: &[u8], body: &[u8]) {
        self.outbox.extend(self.seal().sign(label, body));
    }
}

fn stranger() -> Error {
    Error::new(ErrorKind::Protocol, "something answered, but it does not know the address's secret")
}

fn hung_up(cause: Errno) -> Error {
    match cause {
        Errno::CONNRESET | Errno::PIPE => Error::new(
            ErrorKind::Closed,
            "the other end hung up during the handshake: the peer is gone or is not there",
        ),
        _ => Error::system("finish the handshake", cause),
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::fd::AsFd;
    use std::os::unix::net::UnixStream;

    use super::*;

    fn address(byte: u8) -> Address {
        Address::new(Secret([byte; 16]), &[])
    }

    fn pending(mut socket: &UnixStream) -> Vec<u8> {
        let mut bytes = Vec::new();
        socket.set_nonblocking(true).unwrap();
        assert_eq!(socket.read_to_end(&mut bytes).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
        bytes
    }

    /// Runs a handshake through a relay that passes one byte at a time, and returns each side's bytes.
    fn run(caller: &mut Handshake, called: &mut Handshake) -> Result<[Vec<u8>; 2]> {
        let (a, b) = (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        let mut said = [Vec::new(), Vec::new()];
        for _ in 0..2 {
            for (turn, said) in said.iter_mut().enumerate() {
                let (from, to) = if turn == 0 { (&a, &b) } else { (&b, &a) };
                let (speaker, hearer) =
                    if turn == 0 { (&mut *caller, &mut *called) } else { (&mut *called, &mut *caller) };
                if speaker.stage() == Stage::Proven {
                    speaker.proceed(&address(1 + turn as u8), 10 + turn as u64);
                }
                speaker.advance(from.0.as_fd())?;
                for byte in pending(&from.1) {
                    said.push(byte);
                    (&to.1).write_all(&[byte]).unwrap();
                    hearer.advance(to.0.as_fd())?;
                }
            }
        }
        Ok(said)
    }

    #[test]
    fn both_ends_learn_each_other_and_no_secret_travels() {
        let (mut caller, mut called) = (Handshake::call(&address(2)).unwrap(), Handshake::answer(&address(2)));
        let said = run(&mut caller, &mut called).unwrap().concat();
        assert_eq!((caller.stage(), called.stage()), (Stage::Accepted, Stage::Accepted));
        assert_eq!((called.peer(), called.note(), caller.note()), (Some(&address(1)), 10, 11));
        assert_eq!(caller.token(), called.token());
        assert!(said.windows(16).all(|run| run != [1; 16] && run != [2; 16]));
    }

    #[test]
    fn a_call_to_a_short_name_brings_the_whole_address() {
        let whole = Address::new(Secret([2; 16]), &vec![crate::Hint { transport: 2, bytes: vec![5; 20] }; 9]);
        let mut caller = Handshake::call(&Address::from_name(&whole.to_name()).unwrap()).unwrap();
        assert_eq!(caller.peer().unwrap().hints(2).count(), 2);
        run(&mut caller, &mut Handshake::answer(&whole)).unwrap();
        assert_eq!(caller.peer(), Some(&whole));
    }

    #[test]
    fn a_caller_with_another_secret_is_told_nothing() {
        let (mut caller, mut called) = (Handshake::call(&address(3)).unwrap(), Handshake::answer(&address(2)));
        assert_eq!(run(&mut caller, &mut called).unwrap_err().kind(), ErrorKind::Protocol);
        assert!(!called.has_output());
    }

    /// A nonce as wire version 1 draws it, and one of wire version 3, each with words of the error that it causes.
    const OTHER_RELEASES: [(&[u8; NONCE], &str); 2] = [
        (b"0123456789abcdef", "an older release of weftline, and the two releases cannot talk (its wire version is 1,"),
        (
            b"0123456789abwfv\x03",
            "a newer release of weftline, and the two releases cannot talk (its wire version is 3,",
        ),
    ];

    #[test]
    fn a_welcome_of_another_release_says_that_the_two_cannot_talk() {
        for (nonce, words) in OTHER_RELEASES {
            let (mut caller, (socket, mut peer)) = (Handshake::call(&address(2)).unwrap(), UnixStream::pair().unwrap());
            caller.advance(socket.as_fd()).unwrap();
            // The peer checks the hello as every release does.
            let (key, hello) = (Seal::<32>::new(address(2).secret(), "weftline 1 handshake"), pending(&peer));
            let body = key.within(&[&hello[8..24], &[0; 16]].concat()).verify(b"hello", &hello).unwrap();
            let seal = key.within(&[body.strip_prefix(b"weftlin\x01").unwrap(), nonce].concat());
            let sealed = seal.encipher(b"welcome", address(2).as_bytes());
            let len = sealed.len() as u16;
            let welcome = [&len.to_le_bytes()[..], &(!len).to_le_bytes(), nonce, &sealed].concat();
            peer.write_all(&seal.sign(b"welcome", &welcome)).unwrap();
            let error = caller.advance(socket.as_fd()).unwrap_err();
            assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(words), "{error}");
        }
    }

    #[test]
    fn a_caller_of_another_release_is_told_our_version_and_gets_no_lane() {
        for (nonce, words) in OTHER_RELEASES {
            let (key, (socket, mut peer)) =
                (Seal::<32>::new(address(2).secret(), "weftline 1 handshake"), UnixStream::pair().unwrap());
            let hello = [&b"weftlin\x01"[..], nonce].concat();
            peer.write_all(&key.within(&[*nonce, [0; 16]].concat()).sign(b"hello", &hello)).unwrap();
            let error = Handshake::answer(&address(2)).advance(socket.as_fd()).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
            let welcome = pending(&peer);
            let seal = key.within(&[nonce, &welcome[4..20]].concat());
            let body = seal.verify(b"welcome", &welcome).unwrap();
            assert_eq!(body[16..20], [b'w', b'f', b'v', WIRE_VERSION]);
            let reported = Address::from_bytes(&seal.encipher(b"welcome", &body[20..])).unwrap_err();
            assert!(reported.to_string().contains(&format!("has version {WIRE_VERSION}")), "{reported}");
        }
    }

    #[test]
    fn a_recording_of_either_side_cannot_be_played_again() {
        let sides = || [Handshake::answer(&address(2)), Handshake::call(&address(2)).unwrap()];
        let [mut called, mut caller] = sides();
        for (recording, mut victim) in run(&mut caller, &mut called).unwrap().into_iter().zip(sides()) {
            let (socket, mut player) = UnixStream::pair().unwrap();
            player.write_all(&recording).unwrap();
            assert_eq!(victim.advance(socket.as_fd()).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
