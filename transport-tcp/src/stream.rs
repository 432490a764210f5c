//! Frames over one connected socket, each behind a prefix: its length (3 bytes, little-endian) and the
//! number of padding bytes that come before it (1, whose top bit is [`IN_BURST`]).
//!
//! A frame counts as sent only when the kernel has it *and* it lies within the peer's receive window. From
//! then on its delivery needs nothing of either process, however long the receiver computes. The window's
//! edge is asked for only when a frame passes the last known one.
//!
//! Each urgent frame is written within its own call. A packet costs several times what a write does, so in a
//! [burst](crate::burst) the kernel gathers the writes.

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::SendFlags;
use socket2::Socket;
use weftline_core::exit::Lingering;
use weftline_core::fork::Private;
use weftline_core::memory::{Region, copy_shared};
use weftline_core::transport::{LaneId, MAX_FRAME, Outcome, Sink, Urgency, WHOLE_FRAME};
use weftline_core::{Activity, Error, ErrorKind};

use crate::burst::{self, Burst};
use crate::health::{self, Undelivered, Watch};

const PREFIX: usize = 4;
/// A lent body starts this far into its write. The kernel copies it to the same offset of a page, and on some
/// processors that is twenty times slower when it lands 1 to 31 bytes after the source's place in its own page.
const BODY_OFFSET: usize = 64;
pub const MAX_RESERVE: usize = (32 << 10) + 64;
pub const LEND_FROM: usize = 16 << 10;
pub const EAGER_LIMIT: usize = 1 << 20;
/// Staged frames are written before they pass this, since the kernel would make a second packet of the rest.
const LONGEST_PACKET: usize = 65_000;
/// No more frames are taken while this much cannot be written.
const STAGE_LIMIT: usize = 64 << 10;
/// The size of a port's buffer for reading.
pub const SCRATCH: usize = 128 << 10;
/// From this many bytes on, the rest of a frame is read straight to where it belongs.
const DIRECT_FROM: usize = 8 << 10;
/// After a frame of this length, the next one's start is read by itself. For a shorter one, a copy costs less than the
/// second system call.
const LARGE: usize = 72 << 10;
/// More than the kernel charges a socket's buffer for one packet's bookkeeping.
const WRITE_OVERHEAD: usize = 2 << 10;
const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL.union(SendFlags::DONTWAIT);
const READS_A_POLL: usize = 16;
/// Marks a frame whose followers may be waiting for its acknowledgement.
const IN_BURST: u8 = 0x80;
/// What an established socket reports when keepalive or retransmission gives up: `ETIMEDOUT`, or in its place the last
/// ICMP or routing error that the kernel saw meanwhile.
const TIMEOUT_ERRORS: [Errno; 6] =
    [Errno::TIMEDOUT, Errno::HOSTUNREACH, Errno::NETUNREACH, Errno::HOSTDOWN, Errno::CONNREFUSED, Errno::ACCESS];

fn vector(start: *mut u8, len: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast(), iov_len: len }
}

/// What a read of a socket found.
pub enum Read {
    Nothing,
    Something,
    Ended(Error),
}

pub struct Stream {
    pub id: LaneId,
    _at_exit: Lingering<Undelivered>,
    pub socket: Private<Socket>,
    /// `stage[unwritten..filled]` goes first, and then `lent`.
    stage: Vec<u8>,
    unwritten: usize,
    filled: usize,
    lent: Option<Region>,
    /// Positions in the stream, counted as the kernel counts acknowledged bytes.
    accepted: u64,
    written: u64,
    edge: u64,
    acknowledged: u64,
    /// The newest mark that was handed out as staged, and the newest that was reported.
    staged: u64,
    reported: u64,
    burst: Burst,
    /// How many frames of this read were `IN_BURST`, and of the last read that had any.
    frames_of_burst: usize,
    frames_of_last_read: usize,
    /// When to acknowledge, if frames may be waiting in the peer's kernel for that.
    acknowledgement_due: Option<Instant>,
    /// The last write found the socket full.
    pub blocked: bool,
    /// How much the socket's buffer is known to take, less what each write since may have used of it.
    room: usize,
    /// The last question whether a frame would go at once was answered with no.
    refused: bool,
    /// Why writing failed. Reading goes on, as what arrived before is still due.
    broken: Option<io::Error>,
    /// The start of a frame that is too short to hand up.
    carry: Vec<u8>,
    /// What is still to come of the frame that was handed up.
    left: usize,
    last_was_large: bool,
    pub watch: Watch,
    pub stalled: bool,
    pub lost: bool,
    /// Whether the port's lists and its poller have it.
    pub flushing: bool,
    pub acknowledging: bool,
    pub watched_for_room: bool,
    pub activity: Activity,
}

impl Stream {
    pub fn new(socket: Private<Socket>, linger: Duration, now: Instant) -> Self {
        let start = health::written(&socket);
        Self {
            id: LaneId(0),
            _at_exit: Lingering::new(Undelivered(socket.as_raw_fd()), linger),
            socket,
            stage: Vec::new(),
            unwritten: 0,
            filled: 0,
            lent: None,
            accepted: start,
            written: start,
            edge: 0,
            acknowledged: start,
            staged: 0,
            reported: 0,
            burst: Burst::default(),
            frames_of_burst: 0,
            frames_of_last_read: 0,
            acknowledgement_due: None,
            blocked: false,
            room: 0,
            refused: false,
            broken: None,
            carry: Vec::new(),
            left: 0,
            last_was_large: false,
            watch: Watch::default(),
            stalled: false,
            lost: false,
            flushing: false,
            acknowledging: false,
            watched_for_room: false,
            activity: Activity::new(now),
        }
    }

    #[inline]
    pub fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        if self.filled + len > LONGEST_PACKET && self.filled > 0 && !self.blocked {
            self.write();
        }
        if self.lent.is_some() || self.filled >= STAGE_LIMIT || self.broken.is_some() {
            return None;
        }
        let end = self.filled + PREFIX + len;
        if end > self.stage.len() {
            self.stage.resize(end.next_power_of_two(), 0);
        }
        Some(&mut self.stage[self.filled + PREFIX..end])
    }

    #[inline]
    pub fn commit(&mut self, len: usize, urgency: Urgency) -> Outcome {
        self.accept(0, len, 0);
        if !self.blocked && urgency == Urgency::Now {
            self.write();
        }
        self.outcome()
    }

    /// Takes reserved bytes as padding and the first `len` of a frame that has `body` more.
    #[inline]
    fn accept(&mut self, padding: usize, len: usize, body: usize) {
        let last = padding | usize::from(if self.burst.may_gather_after_next_write() { IN_BURST } else { 0 });
        self.stage[self.filled..][..PREFIX].copy_from_slice(&(((len + body) | last << 24) as u32).to_le_bytes());
        self.filled += PREFIX + padding + len;
        self.accepted += (PREFIX + padding + len + body) as u64;
    }

    /// # Safety
    /// As for `Endpoint::lend`.
    pub unsafe fn lend(&mut self, head: &[u8], body: Region) -> Outcome {
        let padding = BODY_OFFSET.saturating_sub(PREFIX + head.len());
        let Some(room) = (if self.blocked { None } else { self.reserve(padding + head.len()) }) else {
            return Outcome::Full;
        };
        room[..padding].fill(0);
        room[padding..].copy_from_slice(head);
        self.accept(padding, head.len(), body.len);
        self.lent = Some(body);
        self.write();
        self.outcome()
    }

    fn end_burst(&mut self) {
        if self.burst.end() {
            self.set(libc::TCP_NODELAY, 1);
        }
    }

    #[inline]
    pub fn owes_acknowledgement(&self) -> bool {
        self.acknowledgement_due.is_some()
    }

    /// Lets the peer's kernel send what it has gathered, if that is due by `time`.
    pub fn acknowledge(&mut self, time: Instant) {
        if self.acknowledgement_due.take_if(|due| *due <= time).is_some() {
            // An even value acknowledges now, and leaves later acknowledgements to ride with replies.
            self.set(libc::TCP_QUICKACK, 2);
        }
    }

    /// These options fail only on a socket that has ended, which reading reports.
    fn set(&self, option: libc::c_int, value: libc::c_int) {
        let len = size_of_val(&value) as libc::socklen_t;
        // SAFETY: the kernel reads one int.
        unsafe { libc::setsockopt(self.socket.as_raw_fd(), libc::IPPROTO_TCP, option, (&raw const value).cast(), len) };
    }

    pub fn reclaim(&mut self) {
        if let Some(body) = self.lent.take() {
            self.stage.resize(self.filled + body.len, 0);
            // SAFETY: the body is lent until this call returns, and the stage has just been given room for it.
            unsafe { copy_shared(body.start, self.stage[self.filled..].as_mut_ptr(), body.len) };
            self.filled += body.len;
        }
    }

    #[inline]
    fn outcome(&mut self) -> Outcome {
        if self.written == self.accepted && self.safe() == self.accepted {
            return Outcome::Sent;
        }
        self.staged = self.accepted;
        Outcome::Staged(self.staged)
    }

    /// The position up to which delivery is sure.
    fn safe(&mut self) -> u64 {
        if self.written > self.edge {
            self.look();
        }
        self.written.min(self.edge)
    }

    fn look(&mut self) -> health::Info {
        let info = health::info(self.socket.as_raw_fd(), self.written);
        self.edge = self.edge.max(info.bytes_acked + u64::from(info.snd_wnd));
        self.acknowledged = info.bytes_acked;
        info
    }

    /// Judges a stream that has unacknowledged bytes.
    pub fn judge(&mut self, silence: Duration, now: Instant) -> health::Verdict {
        let info = self.look();
        let has_input = info.snd_wnd == 0 && rustix::io::ioctl_fionread(&self.socket) != Ok(0);
        self.watch.judge(&info, self.written, has_input, silence, now)
    }

    pub fn has_unacknowledged(&self) -> bool {
        self.acknowledged < self.written
    }

    pub fn sends_at_once(&mut self, len: usize) -> bool {
        if self.written < self.accepted {
            self.write();
        }
        let end = self.accepted + (PREFIX + len) as u64;
        // Where the kernel does not report the window, it has to do that all earlier bytes have been transmitted.
        let fits =
            end <= self.edge || if self.look().knows_window { end <= self.edge } else { self.accepted <= self.edge };
        if self.room < len + WRITE_OVERHEAD {
            self.room = health::room(self.socket.as_raw_fd());
        }
        self.refused = !(self.written == self.accepted && fits && self.room >= len + WRITE_OVERHEAD);
        !self.refused
    }

    /// Makes one write of all that waits.
    fn write(&mut self) {
        if self.broken.is_some() {
            return;
        }
        let staged = &self.stage[self.unwritten..self.filled];
        let result = match self.lent {
            None => rustix::net::send(&self.socket, staged, SEND_FLAGS).map_err(io::Error::from),
            Some(body) => self.send_with_body(staged, body),
        };
        let len = match result {
            Ok(len) => len,
            Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => 0,
            Err(cause) => return self.broken = Some(cause),
        };
        let from_stage = len.min(staged.len());
        self.lent = self.lent.map(|body| body.part(len - from_stage, usize::MAX)).filter(|body| body.len > 0);
        self.unwritten += from_stage;
        if self.unwritten == self.filled {
            (self.unwritten, self.filled) = (0, 0);
        }
        self.written += len as u64;
        self.room = self.room.saturating_sub(2 * len + WRITE_OVERHEAD);
        self.blocked = self.written < self.accepted;
        if len > 0 {
            self.activity.touch();
            // A reply carries the acknowledgement, unless our own kernel is gathering.
            self.acknowledgement_due.take_if(|_| !self.burst.is_gathering());
        }
        if self.burst.count_write() {
            self.set(libc::TCP_NODELAY, 0);
        }
    }

    fn send_with_body(&self, staged: &[u8], body: Region) -> io::Result<usize> {
        let mut parts = [vector(staged.as_ptr().cast_mut(), staged.len()), vector(body.start, body.len)];
        // SAFETY: zeros are a valid message header. The kernel only reads the two parts, and the body is lent until it
        // has been written.
        let sent = unsafe {
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (parts.as_mut_ptr(), 2);
            libc::sendmsg(self.socket.as_raw_fd(), &message, SEND_FLAGS.bits() as libc::c_int)
        };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Writes what waits, and reports what has become safe. Returns whether anything moved.
    pub fn flush(&mut self, sink: &mut dyn Sink) -> bool {
        let before = self.written;
        if self.written < self.accepted {
            self.write();
        }
        let safe = self.safe();
        let news = safe > self.reported && self.reported < self.staged;
        if news {
            self.reported = safe;
            sink.flushed(self.id, safe);
        }
        news || self.written > before
    }

    pub fn is_flushed(&self) -> bool {
        self.reported >= self.staged
    }

    /// Whether it waits for the peer's window to open, which no descriptor reports.
    pub fn waits_for_window(&self) -> bool {
        self.refused || (!self.is_flushed() && self.written > self.edge)
    }

    pub fn is_settled(&mut self) -> bool {
        self.lost || (self.written == self.accepted && health::unacknowledged(self.socket.as_raw_fd()) == 0)
    }

    /// Frees the staging buffer of a stream that has gone quiet.
    pub fn rest(&mut self) {
        if self.filled == 0 {
            self.stage = Vec::new();
        }
    }

    /// Reads until the socket is empty, the sink has had enough, or others deserve a turn.
    pub fn read(&mut self, scratch: &mut [u8], sink: &mut dyn Sink) -> Read {
        let mut found = Read::Nothing;
        for _ in 0..READS_A_POLL {
            let direct = if self.left >= DIRECT_FROM { sink.as_stream().landing(self.id) } else { None };
            let kept = self.carry.len();
            // Around large frames, only the next one's start goes through the buffer.
            let room = match direct {
                Some(region) if region.len < self.left => 0,
                Some(_) => BODY_OFFSET + WHOLE_FRAME,
                None if self.last_was_large && self.left < DIRECT_FROM => self.left + BODY_OFFSET + WHOLE_FRAME,
                None => scratch.len() - kept,
            };
            let len = match self.receive(direct, &mut scratch[kept..kept + room]) {
                Ok(0) => return Read::Ended(self.ending(None)),
                Ok(len) => len,
                Err(cause) if matches!(cause.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    if self.burst.has_paused() {
                        self.end_burst();
                    }
                    return if self.broken.is_some() { Read::Ended(self.ending(None)) } else { found };
                }
                Err(cause) => return Read::Ended(self.ending(Some(cause))),
            };
            found = Read::Something;
            self.activity.touch();
            self.end_burst();
            let offered = direct.map_or(0, |region| region.len);
            let landed = len.min(offered);
            self.left -= landed;
            // SAFETY: the kernel has just written that much of the landing.
            let mut go_on = landed == 0 || unsafe { sink.as_stream().landed(self.id, landed) };
            scratch[..kept].copy_from_slice(&self.carry);
            match self.deliver(&scratch[..kept + len - landed], sink) {
                Ok(more) => go_on &= more,
                Err(error) => return Read::Ended(error),
            }
            if let frames @ 1.. = std::mem::take(&mut self.frames_of_burst) {
                let most = frames.max(std::mem::replace(&mut self.frames_of_last_read, frames));
                self.acknowledgement_due.get_or_insert_with(|| Instant::now() + burst::acknowledgement_delay(most));
            }
            if len < offered + room || !go_on {
                break;
            }
        }
        found
    }

    fn receive(&self, direct: Option<Region>, scratch: &mut [u8]) -> io::Result<usize> {
        let Some(direct) = direct else {
            return Ok(rustix::net::recv(&self.socket, scratch, rustix::net::RecvFlags::DONTWAIT)?.0);
        };
        let parts = [vector(direct.start, direct.len), vector(scratch.as_mut_ptr(), scratch.len())];
        // SAFETY: the sink vouches for its landing, and the scratch is borrowed.
        usize::try_from(unsafe { libc::readv(self.socket.as_raw_fd(), parts.as_ptr(), 2) })
            .map_err(|_| io::Error::last_os_error())
    }

    /// Hands up every frame and piece in `bytes`, and carries over the rest. Returns whether to read on.
    fn deliver(&mut self, mut bytes: &[u8], sink: &mut dyn Sink) -> Result<bool, Error> {
        let mut go_on = true;
        if self.left > 0 && !bytes.is_empty() {
            let (piece, rest) = bytes.split_at(self.left.min(bytes.len()));
            (self.left, bytes) = (self.left - piece.len(), rest);
            go_on = sink.more(self.id, piece);
        }
        while let Some((&[low, middle, high, last], rest)) = bytes.split_first_chunk() {
            let padding = last & !IN_BURST;
            self.frames_of_burst += usize::from(last != padding);
            let len = u32::from_le_bytes([low, middle, high, 0]) as usize;
            if len > MAX_FRAME {
                return Err(Error::new(
                    ErrorKind::Protocol,
                    format!("it announced a frame of {len} bytes, and the limit is {MAX_FRAME}"),
                ));
            }
            let Some(rest) = rest.get(padding.into()..).filter(|rest| rest.len() >= len.min(WHOLE_FRAME)) else {
                break;
            };
            let (frame, rest) = rest.split_at(len.min(rest.len()));
            (self.left, self.last_was_large, bytes) = (len - frame.len(), len >= LARGE, rest);
            go_on &= sink.frame(self.id, frame, self.left);
        }
        self.carry.clear();
        self.carry.extend_from_slice(bytes);
        Ok(go_on)
    }

    /// Why the connection has ended: `TimedOut` if the network fell silent, `Closed` for a reset, and otherwise
    /// `PeerFailed`.
    #[cold]
    fn ending(&mut self, cause: Option<io::Error>) -> Error {
        const GONE: &str = "its process exited or dropped the connection";
        let cause = cause.or(self.broken.take()).unwrap_or(Errno::PIPE.into());
        let (kind, message) = match Errno::from_io_error(&cause) {
            Some(Errno::CONNRESET) => (ErrorKind::Closed, GONE.into()),
            Some(Errno::PIPE) => (ErrorKind::PeerFailed, GONE.into()),
            Some(errno) if TIMEOUT_ERRORS.contains(&errno) => (ErrorKind::TimedOut, cause.to_string()),
            _ => (ErrorKind::PeerFailed, cause.to_string()),
        };
        // The peer or the kernel may give a stuck connection up before we do, and neither knows what we have seen.
        let bytes_acked = self.look().bytes_acked;
        match self.watch.evidence(bytes_acked) {
            Some(evidence) => Error::new(kind, format!("{message}, after {evidence}")),
            None => Error::new(kind, message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_told_apart_from_a_reset_or_a_hang_up() {
        let socket = crate::listener::new_socket(([127, 0, 0, 1], 0).into()).unwrap();
        let mut stream = Stream::new(socket, Duration::ZERO, Instant::now());
        for (errno, kind) in [
            (Errno::TIMEDOUT, ErrorKind::TimedOut),
            (Errno::HOSTUNREACH, ErrorKind::TimedOut),
            (Errno::CONNRESET, ErrorKind::Closed),
            (Errno::PIPE, ErrorKind::PeerFailed),
        ] {
            assert_eq!(stream.ending(Some(errno.into())).kind(), kind, "{errno} from a read");
            stream.broken = Some(errno.into());
            assert_eq!(stream.ending(None).kind(), kind, "{errno} from a write");
        }
        assert_eq!(stream.ending(None).kind(), ErrorKind::PeerFailed);
    }
}
