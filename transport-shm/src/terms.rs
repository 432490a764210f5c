//! The messages that pass a lane's memory over its socket.
//!
//! Each side sends its *terms*: five words, with the descriptors of a segment and of its doorbell attached. The kernel
//! counts such descriptors for the whole user while they are in flight, against the sender's `ulimit -n`, so a few busy
//! ranks can use them all up. A sender that is refused sends the words alone, and the receiver opens the descriptors
//! through /proc.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use weftline_core::launch::peer_credentials;
use weftline_core::{Error, ErrorKind, Result, limits};

use crate::copy::Witness;
use crate::segment::{SEGMENT_NAME, open_in};

/// The byte with which the called side says that it has mapped the caller's memory.
const CONFIRMED: u8 = 0;
/// Sent in place of the terms or the confirmation by a side that has run out of descriptors or memory.
const EXHAUSTED: u8 = 1;

pub struct Terms {
    /// The bit of the sender's doorbell that the receiver rings.
    pub bit: usize,
    pub witness: Witness,
}

/// Returns whether the descriptors went along. If not, they must stay open until the peer has answered.
pub fn send(socket: BorrowedFd<'_>, terms: Terms, descriptors: [BorrowedFd<'_>; 2]) -> Result<bool> {
    let [segment, doorbell] = descriptors.map(|fd| fd.as_raw_fd().unsigned_abs().into());
    let bytes = [terms.bit as u64, terms.witness.address, terms.witness.value, segment, doorbell].map(u64::to_le_bytes);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    control.push(net::SendAncillaryMessage::ScmRights(&descriptors));
    let sent = match net::sendmsg(socket, &[IoSlice::new(bytes.as_flattened())], &mut control, SendFlags::NOSIGNAL) {
        Err(Errno::TOOMANYREFS) => net::send(socket, bytes.as_flattened(), SendFlags::NOSIGNAL).map(|_| false),
        sent => sent.map(|_| true),
    };
    sent.map_err(|cause| match cause {
        Errno::PIPE | Errno::CONNRESET => hung_up(),
        _ => Error::system("pass shared memory to the peer", cause),
    })
}

/// The peer's terms, with its segment and its doorbell, once they have come.
pub fn receive(socket: BorrowedFd<'_>) -> Result<Option<(Terms, [OwnedFd; 2])>> {
    limits::make_room_for_descriptors();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = net::RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [[0; 8]; 5];
    let room = &mut [IoSliceMut::new(bytes.as_flattened_mut())];
    let received = match net::recvmsg(socket, room, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Err(Errno::CONNRESET) => return Err(hung_up()),
        Ok(received) if received.flags.contains(net::ReturnFlags::CTRUNC) => Err(Errno::MFILE),
        other => other,
    };
    let len = received.map_err(|cause| Error::system("take the peer's shared memory", cause))?.bytes;
    let mut passed = Vec::new();
    for message in control.drain() {
        if let net::RecvAncillaryMessage::ScmRights(descriptors) = message {
            passed.extend(descriptors);
        }
    }
    if len != size_of_val(&bytes) {
        return Err(if len == 1 && bytes[0][0] == EXHAUSTED { exhausted() } else { hung_up() });
    }
    let [bit, address, value, segment, doorbell] = bytes.map(u64::from_le_bytes);
    let descriptors = match passed.try_into() {
        Ok(passed) => passed,
        Err(_) => {
            let open = |descriptor| open_in(peer_process(socket).unsigned_abs().into(), descriptor, SEGMENT_NAME);
            let why = "too many of this user's descriptors are in flight between processes; raise `ulimit -n`";
            open(segment).zip(open(doorbell)).ok_or_else(|| Error::new(ErrorKind::Limit, why))?.into()
        }
    };
    Ok(Some((Terms { bit: bit as usize, witness: Witness { address, value } }, descriptors)))
}

pub fn confirm(socket: BorrowedFd<'_>) -> Result<()> {
    net::send(socket, &[CONFIRMED], SendFlags::NOSIGNAL).map(drop).map_err(|_| hung_up())
}

/// Returns whether the confirmation has come.
pub fn receive_confirmation(socket: BorrowedFd<'_>) -> Result<bool> {
    let mut byte = [0];
    match net::recv(socket, &mut byte, RecvFlags::empty()).map(|read| read.0) {
        Ok(1) if byte == [EXHAUSTED] => Err(exhausted()),
        Ok(1) => Ok(true),
        Err(Errno::AGAIN | Errno::INTR) => Ok(false),
        _ => Err(hung_up()),
    }
}

pub fn send_exhausted(socket: BorrowedFd<'_>) {
    // If this fails, the peer still sees the socket close.
    _ = net::send(socket, &[EXHAUSTED], SendFlags::NOSIGNAL);
}

fn exhausted() -> Error {
    Error::new(ErrorKind::Limit, "the peer has run out of descriptors (`ulimit -n`) or of memory for another lane")
}

fn hung_up() -> Error {
    Error::new(ErrorKind::Closed, "the peer hung up before the lane was made: it is gone, or could not share memory")
}

/// The id, as we see it, of the process at the other end; 0 if it has none in our namespace.
pub fn peer_process(socket: BorrowedFd<'_>) -> libc::pid_t {
    peer_credentials(socket).map_or(0, |credentials| credentials.pid)
}
