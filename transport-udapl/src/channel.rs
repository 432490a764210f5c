//! Messages on one endpoint, which never send without a receive to land in.
//!
//! A message costs a credit, which comes back in the head of a later one once its buffer is posted again. When
//! half of the credits are owed, a bare head returns them. That costs none, and since at most two can be on their
//! way, two receives beyond the credits are enough. So an unfinished send means that the peer's *device* is silent.

use std::time::{Duration, Instant};

use weftline_core::memory::Region;
use weftline_core::{Error, ErrorKind, Result};

use crate::dat::abi::Remote;
use crate::dat::{Buffer, Completion, Dto};
use crate::endpoints::{EndpointTable, Id, Tag, severed};
use crate::wire::{FRAME_HEAD, Kind, MESSAGE, MESSAGE_HEAD};

const CREDITS: u8 = 30;
const RECEIVES: usize = CREDITS as usize + 2;
const SENDS: usize = 16;
/// The receives and the requests of a channel's endpoint. The last request is a probe.
pub const DEPTHS: (usize, usize) = (RECEIVES, SENDS + 1);
/// The memory that a channel pins.
pub const BUFFERS: usize = (RECEIVES + SENDS) * MESSAGE;

/// The error for something that a peer must not send.
#[cold]
pub fn violation(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Protocol, format!("it sent {what}"))
}

pub struct Channel {
    endpoint: Id,
    /// The receive buffers and then the send buffers, each kind used in turn.
    buffer: Buffer,
    received: usize,
    /// The messages that were posted, and those of them that have arrived.
    posted: u64,
    arrived: u64,
    /// The bytes of frames in the next send buffer. There are none without a credit for them.
    staged: usize,
    credits: u8,
    owed: u8,
    probing: bool,
    /// Whether the peer's device has given a sign of life since the last `check`, and since when one is due.
    heard: bool,
    silent_since: Option<Instant>,
}

impl Channel {
    pub fn new(endpoints: &EndpointTable, endpoint: Id) -> Result<Self> {
        Ok(Self {
            endpoint,
            buffer: Buffer::new(&endpoints.registrar.zone, BUFFERS, 0)?,
            received: 0,
            posted: 0,
            arrived: 0,
            staged: 0,
            credits: CREDITS,
            owed: 0,
            probing: false,
            heard: true,
            silent_since: None,
        })
    }

    /// Posts the receives. From then on the channel must end through `into_buffer`.
    pub fn listen(&mut self, endpoints: &mut EndpointTable) -> Result<()> {
        (0..RECEIVES).try_for_each(|at| self.post_receive(endpoints, at))
    }

    /// The memory, which must outlive the endpoint.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    #[inline]
    fn post_receive(&mut self, endpoints: &mut EndpointTable, at: usize) -> Result<()> {
        let dto = Dto::Receive(self.buffer.lmr.part(at * MESSAGE, MESSAGE));
        // SAFETY: this buffer is next read after its completion, and the memory outlives the endpoint.
        unsafe { endpoints.post(self.endpoint, Tag::Receive, dto) }
    }

    /// Takes the message that a receive's completion announces. It is valid until `release`.
    #[inline]
    pub fn receive(&mut self, completion: Completion) -> Result<(Kind, Region)> {
        let message = self.buffer.region(self.received % RECEIVES * MESSAGE, completion.len.min(MESSAGE));
        // SAFETY: the device has finished with this buffer.
        let &[kind, credits, ..] = (unsafe { message.bytes() }) else {
            return Err(violation("a message with no head"));
        };
        let kind = Kind::from_wire(kind).ok_or_else(|| violation(format_args!("a message of kind {kind}")))?;
        if credits > CREDITS - self.credits {
            return Err(violation("back more credits than it had taken"));
        }
        self.credits += credits;
        self.heard = true;
        Ok((kind, message.part(MESSAGE_HEAD, MESSAGE)))
    }

    /// Gives the buffer of the last message back to the device.
    #[inline]
    pub fn release(&mut self, endpoints: &mut EndpointTable, kind: Kind) -> Result<()> {
        self.received += 1;
        self.owed += u8::from(kind != Kind::Credit);
        if self.owed > CREDITS {
            self.owed = CREDITS;
            return Err(violation("more messages than it had credits for"));
        }
        self.post_receive(endpoints, (self.received - 1) % RECEIVES)?;
        self.repay(endpoints)
    }

    /// Notes that a send or a probe has arrived.
    #[inline]
    pub fn acknowledged(&mut self, endpoints: &mut EndpointTable, tag: Tag) -> Result<()> {
        self.heard = true;
        if tag == Tag::Send {
            self.arrived = self.posted.min(self.arrived + 1)
        } else {
            self.probing = false
        }
        self.repay(endpoints)
    }

    #[inline]
    fn repay(&mut self, endpoints: &mut EndpointTable) -> Result<()> {
        match self.staged {
            _ if self.owed < CREDITS / 2 || !self.has_buffer() => Ok(()),
            0 => self.post(endpoints, Kind::Credit),
            _ => self.post(endpoints, Kind::Frames),
        }
    }

    #[inline]
    fn has_buffer(&self) -> bool {
        self.posted - self.arrived < SENDS as u64
    }

    #[inline]
    fn send_offset(&self) -> usize {
        (RECEIVES + self.posted as usize % SENDS) * MESSAGE
    }

    /// Whether a frame of `len` bytes fits beside those that are staged.
    #[inline]
    pub fn fits(&self, len: usize) -> bool {
        MESSAGE_HEAD + self.staged + FRAME_HEAD + len <= MESSAGE
    }

    /// Room for a frame beside those that are staged. It is ours until it is posted.
    #[inline]
    pub fn room(&self, len: usize) -> Option<Region> {
        let free = self.credits > 0 && self.has_buffer() && self.fits(len);
        free.then(|| self.buffer.region(self.send_offset() + MESSAGE_HEAD + self.staged + FRAME_HEAD, len))
    }

    /// Adds the frame that was written into `room`. It has left once `posted` reaches the result.
    #[inline]
    pub fn stage(&mut self, len: usize) -> u64 {
        let head = self.buffer.region(self.send_offset() + MESSAGE_HEAD + self.staged, FRAME_HEAD);
        // SAFETY: `room` found that the device has finished with this buffer.
        unsafe { head.bytes_mut() }.copy_from_slice(&(len as u16).to_le_bytes());
        self.staged += FRAME_HEAD + len;
        self.posted + 1
    }

    #[inline]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    /// Sends the staged frames, if there are any.
    #[inline]
    pub fn flush(&mut self, endpoints: &mut EndpointTable) -> Result<()> {
        if self.staged == 0 { Ok(()) } else { self.post(endpoints, Kind::Frames) }
    }

    /// Sends a message of the handshake, during which nothing is staged.
    pub fn say(&mut self, endpoints: &mut EndpointTable, kind: Kind, body: &[u8]) -> Result<()> {
        self.room(body.len()).ok_or_else(|| violation("so much that the handshake has no room"))?;
        // SAFETY: `room` found that the device has finished with this buffer, and that the body fits.
        unsafe { self.buffer.region(self.send_offset() + MESSAGE_HEAD, body.len()).bytes_mut() }.copy_from_slice(body);
        self.staged = body.len();
        self.post(endpoints, kind)
    }

    #[inline]
    fn post(&mut self, endpoints: &mut EndpointTable, kind: Kind) -> Result<()> {
        let offset = self.send_offset();
        // SAFETY: every caller has found that the device has finished with this buffer. It is next written after
        // this send's completion, and the memory outlives the endpoint.
        unsafe {
            self.buffer.region(offset, MESSAGE_HEAD).bytes_mut().copy_from_slice(&[kind as u8, self.owed]);
            endpoints.post(
                self.endpoint,
                Tag::Send,
                Dto::Send(self.buffer.lmr.part(offset, MESSAGE_HEAD + self.staged)),
            )?;
        }
        self.credits -= u8::from(kind != Kind::Credit);
        (self.posted, self.staged, self.owed) = (self.posted + 1, 0, 0);
        Ok(())
    }

    /// Whether the peer's device has everything that was staged.
    pub fn is_settled(&self) -> bool {
        self.staged == 0 && self.arrived == self.posted
    }

    /// Fails if the peer's device has owed an answer for `timeout`, and probes one that is merely quiet.
    /// Every completion so far must have been taken.
    pub fn check(&mut self, endpoints: &mut EndpointTable, now: Instant, timeout: Duration) -> Result<()> {
        if std::mem::take(&mut self.heard) {
            self.silent_since = None;
            return Ok(());
        }
        if !self.probing && self.arrived == self.posted {
            let probe = Dto::Write(self.buffer.lmr.part(0, 0), Remote::default());
            // SAFETY: an empty write touches no memory at either end, which is also why it needs no key.
            unsafe { endpoints.post(self.endpoint, Tag::Other, probe) }?;
            self.probing = true;
        }
        if now.saturating_duration_since(*self.silent_since.get_or_insert(now)) < timeout {
            return Ok(());
        }
        let why =
            format!("its adapter has acknowledged nothing for {timeout:?} ({})", crate::settings::PEER_TIMEOUT.name);
        Err(severed(why))
    }
}
