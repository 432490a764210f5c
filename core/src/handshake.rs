//! The handshake on a new stream socket: both ends prove that they know the called worker's secret
//! without sending it, and each hands over its whole address.
//!
//! | message | from | holds |
//! |---|---|---|
//! | hello | caller | magic with the wire version, a nonce, a proof |
//! | welcome | called | a length, a nonce, its address enciphered, a proof over both nonces |
//! | introduction | caller | a length, then enciphered: a note and the caller's address; a proof |
//! | verdict | called | accepted or not, a note, a proof |
//!
//! Until its hello is proven, a caller is told nothing, except `FULL` by a side that has no descriptor for it. The caller's id derives from the secret in the
//! address that it hands over, so it can claim no worker whose address it lacks. No read goes past the
//! handshake's last byte. The transport decides when to introduce and what to answer, which lets it settle
//! calls that cross: see [`leads`].

use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, SocketFlags};

use crate::fork::Private;
use crate::{Address, Error, ErrorKind, Result, Seal, Secret, WorkerId, random};

/// Its last byte is the version of everything that follows on the wire.
const MAGIC: [u8; 8] = *b"weftlin\x01";
const NONCE: usize = 16;
const PROOF: usize = 32;
/// The length of the address in a welcome, and its complement.
const WELCOME_LEN: usize = 4;
/// In place of those: the called process is out of descriptors.
const FULL: [u8; WELCOME_LEN] = *b"FULL";
const NOTE: usize = size_of::<Note>();

/// A few bytes that each side's transport tells the other.
pub type Note = u64;

/// Whether `own` decides which connections with `peer` become lanes. The leader holds back its introduction
/// or its verdict while a rival connection is undecided; the other side always goes on at once.
pub fn leads(own: WorkerId, peer: WorkerId) -> bool {
    own < peer
}

/// How many accepted connections may be waiting to prove themselves.
pub const MAX_UNPROVEN: usize = 256;

/// How many may have said a right hello and no more. Anyone can, who has recorded one.
pub const MAX_UNFINISHED: usize = 4096;

/// Takes a call, without blocking.
pub fn accept<T: From<OwnedFd> + std::os::fd::AsFd>(listener: BorrowedFd<'_>) -> std::io::Result<Private<T>> {
    Private::open(|| Ok(rustix::net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?.into()))
}

/// A descriptor that is set aside, so that a process that has no other can still tell its callers so.
pub struct Spare(Option<OwnedFd>);

impl Spare {
    /// Sets one aside, if there is one.
    pub fn take() -> Self {
        Self(eventfd(0, EventfdFlags::CLOEXEC).ok())
    }

    /// Refuses a batch of the calls that wait at `listener`. Returns whether it could.
    pub fn turn_away(&mut self, listener: BorrowedFd<'_>) -> bool {
        self.0 = None;
        let refused = (0..MAX_UNPROVEN / 4).try_for_each(|_| {
            let socket = accept::<OwnedFd>(listener)?;
            // A caller that has gone needs no answer.
            _ = rustix::net::send(&socket, &FULL, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            Ok(())
        });
        *self = Self::take();
        !refused.is_err_and(|cause| is_scarcity(&cause))
    }
}

/// Whether `accept` failed for want of descriptors or memory, and so would fail again at once.
pub fn is_scarcity(cause: &std::io::Error) -> bool {
    matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM))
}

/// Which of the `silent` connections, given with the time of their accepting, to hang up on: the oldest
/// beyond the limit and, when descriptors are `scarce`, all that have had a moment to speak. A real caller
/// that was only slow calls again.
pub fn excess<K>(silent: impl Iterator<Item = (Instant, K)>, scarce: bool, now: Instant) -> Vec<K> {
    let mut silent: Vec<_> = silent.collect();
    silent.sort_by_key(|(accepted, _)| std::cmp::Reverse(*accepted));
    let expendable = |place, accepted| place >= MAX_UNPROVEN || (scarce && now - accepted > Duration::from_millis(100));
    let chosen = silent.into_iter().enumerate().filter(|(place, (accepted, _))| expendable(*place, *accepted));
    chosen.map(|(_, (_, key))| key).collect()
}

/// Which of these answered calls to hang up on: the [`excess`] of the silent, and the oldest of too many unfinished.
pub fn overflow<'a, K>(
    calls: impl Iterator<Item = (&'a Handshake, Instant, K)> + Clone,
    scarce: bool,
    now: Instant,
) -> Vec<K> {
    let at = |stage| calls.clone().filter(move |call| call.0.stage == stage).map(|call| (call.1, call.2));
    let mut unfinished: Vec<_> = at(Stage::AwaitingIntroduction).collect();
    unfinished.sort_by_key(|(accepted, _)| std::cmp::Reverse(*accepted));
    let oldest = unfinished.into_iter().skip(MAX_UNFINISHED).map(|call| call.1);
    excess(at(Stage::AwaitingHello), scarce, now).into_iter().chain(oldest).collect()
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
        this.nonces[0] = random()?;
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

    /// Reads and writes what the socket allows. An error of kind `Closed` means that the other end hung up.
    pub fn advance(&mut self, socket: BorrowedFd<'_>) -> Result<Stage> {
        loop {
            self.write(socket)?;
            let have = self.inbox.len();
            let Some(wanted) = self.wanted()? else { return Ok(self.stage) };
            if have == wanted {
                let message = std::mem::take(&mut self.inbox);
                self.handle(&message)?;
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
                let nonce = random()?;
                self.nonces[1] = nonce;
                let own = self.own.take().ok_or_else(stranger)?;
                let sealed = self.seal().encipher(b"welcome", own.as_bytes());
                let len = sealed.len() as u16;
                self.queue(b"welcome", &[&len.to_le_bytes()[..], &(!len).to_le_bytes(), &nonce, &sealed].concat());
                Stage::AwaitingIntroduction
            }
            Stage::AwaitingWelcome => {
                let (nonce, sealed) = body[WELCOME_LEN..].split_at(NONCE);
                self.nonces[1].copy_from_slice(nonce);
                verify(self, b"welcome")?;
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

    #[test]
    fn only_the_oldest_of_too_many_unfinished_calls_are_hung_up_on() {
        let (start, silent) = (Instant::now(), Handshake::answer(&address(2)));
        let unfinished = Handshake { stage: Stage::AwaitingIntroduction, ..Handshake::answer(&address(2)) };
        let call = |at| (if at == 0 { &silent } else { &unfinished }, start + Duration::from_nanos(at as u64), at);
        assert_eq!(overflow((0..MAX_UNFINISHED + 3).map(call), false, start), [2, 1]);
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
