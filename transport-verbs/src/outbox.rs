//! The sending half of a lane's message QP.
//!
//! A send holds one or more records. Each is a little-endian word and then its bytes. The word has the length in its
//! low 14 bits, the credits that go back to the peer in the next 10, and the kind in the top 8; only a packet's first
//! record has credits. Records gather in the open buffer until it is posted: inline if it is short, which frees the
//! buffer at once.

use std::collections::VecDeque;
use std::io;

use crate::buffers::{BUFFER, Buffer};
use crate::credits::Credits;
use crate::memory::Lease;
use crate::rail::{Qp, Rail};
use crate::wr::{Local, Remote, Verb, Wr, WrId};

pub const RECORD_HEAD: usize = 4;
pub const MAX_RECORD: usize = BUFFER - RECORD_HEAD;
const LEN_BITS: u32 = 14;
const MOST_CREDITS: usize = (1 << 10) - 1;
/// One inline send in this many is signalled.
const SIGNAL_EVERY: usize = 16;
/// Buffers that one lane may have in flight.
const MAX_HELD: usize = 32;

/// The kinds of record.
pub mod kind {
    use weftline_core::{Error, ErrorKind};

    pub const FRAME: u8 = 0;
    pub const INTRODUCTION: u8 = 1;
    pub const WELCOME: u8 = 2;
    /// The sender has a new QP for a channel, and asks for its responder: the channel's place (1 byte), and the QP (4).
    pub const CHANNEL_REQUEST: u8 = 3;
    /// The same with the responder, or with 0 if that could not be made.
    pub const CHANNEL_REPLY: u8 = 4;
    /// It is empty, alone in its packet, and needs no credit.
    pub const CREDITS: u8 = 5;
    /// Asks for the credits beyond the least window.
    pub const RECALL: u8 = 6;
    /// Gives up this many credits (4 bytes).
    pub const SURRENDER: u8 = 7;
    /// The sender's ports have changed, and these are their hints, each padded to the longest.
    pub const PORTS: u8 = 8;
    /// The sender would like to take the connection back. Like the next three, it is empty.
    pub const RETIRE_REQUEST: u8 = 9;
    /// Refuses that.
    pub const KEEP: u8 = 10;
    /// The sender has stopped using the connection.
    pub const RETIRE: u8 = 11;
    /// On a datagram lane, it only asks for an acknowledgement.
    pub const PROBE: u8 = 12;
    /// Begins a frame that is longer than a packet: how many of its bytes follow in further records (4), and its first.
    pub const FRAME_START: u8 = 13;
    /// The next bytes of that frame.
    pub const FRAME_MORE: u8 = 14;

    pub fn out_of_turn(kind: u8) -> Error {
        Error::new(ErrorKind::Protocol, format!("it sent a record of kind {kind} out of turn"))
    }
}

pub struct Record<'a> {
    pub kind: u8,
    pub credits: usize,
    pub bytes: &'a [u8],
}

/// The first record of what is left of a packet, unless it is cut short.
#[inline(always)]
pub fn first_record(bytes: &[u8]) -> Option<Record<'_>> {
    let (head, rest) = bytes.split_first_chunk::<RECORD_HEAD>()?;
    let word = u32::from_le_bytes(*head) as usize;
    let bytes = rest.get(..word & ((1 << LEN_BITS) - 1))?;
    Some(Record { kind: head[3], credits: word >> LEN_BITS & MOST_CREDITS, bytes })
}

#[inline(always)]
fn record_head(kind: u8, credits: usize, len: usize) -> [u8; RECORD_HEAD] {
    (u32::from(kind) << 24 | ((credits & MOST_CREDITS) << LEN_BITS | len) as u32).to_le_bytes()
}

/// A frame whose body the device reads from the caller's buffer.
struct Loan {
    mark: u64,
    /// The request of its last packet.
    wr_id: WrId,
    _lease: Lease,
}

pub struct Outbox {
    pub qp: Qp,
    pub credits: Credits,
    /// While there is one, the QP has room to post it.
    open: Option<Buffer>,
    filled: usize,
    in_flight: VecDeque<(WrId, Option<Buffer>)>,
    held: usize,
    /// Oldest first.
    loans: VecDeque<Loan>,
    /// Requests since the last signalled one.
    unsignalled: usize,
    /// Whether the peer's QP allows writes, as it does once the lane is open.
    pub may_write: bool,
    /// Why a post was refused.
    pub refusal: Option<io::Error>,
}

impl Outbox {
    pub fn new(qp: Qp) -> Self {
        Self {
            qp,
            credits: Credits::default(),
            open: None,
            filled: 0,
            in_flight: VecDeque::new(),
            held: 0,
            loans: VecDeque::new(),
            unsignalled: 0,
            may_write: false,
            refusal: None,
        }
    }

    /// Room for a record of `len` bytes, at most `MAX_RECORD`. Without room, a completion is on its way, or the peer's
    /// credits will be, or the rail [was starved](Rail::was_starved).
    #[inline(always)]
    pub fn reserve(&mut self, rail: &mut Rail, len: usize) -> Option<&mut [u8]> {
        if self.filled + len > MAX_RECORD {
            self.post_out_of_line(rail);
        }
        if !self.credits.may_send() || !self.open_buffer(rail) {
            return None;
        }
        // SAFETY: an open buffer is the rail's, and has not been posted.
        unsafe { self.open.as_mut()?.bytes() }.get_mut(self.filled + RECORD_HEAD..)?.get_mut(..len)
    }

    /// Returns whether there is an open buffer now.
    #[inline(always)]
    fn open_buffer(&mut self, rail: &mut Rail) -> bool {
        if self.open.is_none() {
            let fits = self.held < MAX_HELD && self.refusal.is_none() && rail.has_room(self.in_flight.len());
            self.open = if fits { rail.pool.take(self.held == 0) } else { None };
            if self.open.is_none() {
                self.ask_for_completion(rail);
            }
        }
        self.open.is_some()
    }

    /// Adds the record that was just written to reserved room. Returns whether another is unlikely to fit.
    #[inline(always)]
    pub fn commit(&mut self, kind: u8, len: usize) -> bool {
        if let Some(buffer) = &mut self.open {
            let head = record_head(kind, 0, len);
            // SAFETY: as in `reserve`.
            let bytes = unsafe { buffer.bytes() };
            bytes[self.filled..][..RECORD_HEAD].copy_from_slice(&head);
            self.filled += RECORD_HEAD + len;
        }
        self.filled + len > MAX_RECORD
    }

    /// Sends the records that have gathered.
    #[inline(always)]
    pub fn post(&mut self, rail: &mut Rail) {
        if self.filled > 0 {
            self.credits.spend();
            self.post_packet(rail);
        }
    }

    #[inline(never)]
    pub fn post_out_of_line(&mut self, rail: &mut Rail) {
        self.post(rail);
    }

    /// Sends a frame of two words and a body as a packet of its own, on the direct path. Returns false if it cannot now.
    ///
    /// # Safety
    /// The body is no longer than `mlx5::SHORT_BODY`.
    #[cfg(feature = "mlx5")]
    #[inline(always)]
    pub unsafe fn post_short(&mut self, rail: &mut Rail, words: [u64; 2], body: &[u8]) -> bool {
        let len = size_of_val(&words) + body.len();
        let fits = RECORD_HEAD + len <= self.qp.handle.max_inline && rail.has_room(self.in_flight.len());
        if self.open.is_some() || !self.credits.may_send() || !fits {
            return false;
        }
        let (head, signalled) =
            (record_head(kind::FRAME, self.credits.owed(), len), self.unsignalled + 1 >= SIGNAL_EVERY);
        // SAFETY: the caller's promise, and there is room.
        let Some(wr_id) = (unsafe { rail.post_short(&mut self.qp, (head, words, body), signalled) }) else {
            return false;
        };
        self.credits.take_owed();
        self.credits.spend();
        self.unsignalled = if signalled { 0 } else { self.unsignalled + 1 };
        self.in_flight.push_back((wr_id, None));
        true
    }

    /// Sends the credits that are owed, with the records that have gathered or else alone, if there is room.
    #[cold]
    pub fn send_credits(&mut self, rail: &mut Rail) {
        if self.filled > 0 {
            self.post_out_of_line(rail);
        } else if self.open_buffer(rail) {
            self.commit(kind::CREDITS, 0);
            self.post_packet(rail);
        }
    }

    #[inline(always)]
    fn post_packet(&mut self, rail: &mut Rail) {
        let Some(mut buffer) = self.open.take() else { return };
        let owed = (self.credits.take_owed() & MOST_CREDITS) as u32;
        // SAFETY: as in `reserve`.
        let head = unsafe { buffer.bytes() }.first_chunk_mut().expect("a buffer is longer than a record's head");
        *head = (u32::from_le_bytes(*head) | owed << LEN_BITS).to_le_bytes();
        let local = buffer.first(std::mem::take(&mut self.filled));
        let inline = local.len <= self.qp.handle.max_inline;
        let signalled = !inline || self.unsignalled + 1 >= SIGNAL_EVERY;
        let wr_id = self.start(rail, Wr { verb: Verb::Send, local, inline, signalled });
        if inline {
            rail.pool.give(buffer);
            self.in_flight.push_back((wr_id, None));
        } else {
            self.held += 1;
            self.in_flight.push_back((wr_id, Some(buffer)));
        }
    }

    #[inline(always)]
    fn start(&mut self, rail: &mut Rail, wr: Wr<'_>) -> WrId {
        self.unsignalled = if wr.signalled { 0 } else { self.unsignalled + 1 };
        // SAFETY: room was checked for, and a buffer that is not inline stays in `in_flight`.
        let wr_id = unsafe { rail.post(&mut self.qp, wr) };
        if let Err(cause) = rail.ring(&mut self.qp) {
            self.refusal = Some(cause);
        }
        wr_id
    }

    /// Makes sure that a completion will follow the last request.
    #[cold]
    pub fn ask_for_completion(&mut self, rail: &mut Rail) {
        if self.unsignalled > 0 {
            self.probe(rail);
        }
    }

    /// Has the peer's device show that the connection stands, unless a request in flight will. An empty write
    /// needs no key, no receive and nothing of the peer's process. Until the peer allows writes, it is an empty send.
    pub fn probe(&mut self, rail: &mut Rail) {
        if (self.unsignalled > 0 || self.in_flight.is_empty()) && rail.has_spare_room() {
            let verb = if self.may_write { Verb::Write(Remote::default()) } else { Verb::Send };
            let wr = Wr { verb, local: Local::NONE, inline: false, signalled: true };
            let wr_id = self.start(rail, wr);
            self.in_flight.push_back((wr_id, None));
        }
    }

    /// Frees the requests up to `wr_id`. Returns whether that has ended a loan.
    #[inline]
    pub fn completed(&mut self, rail: &mut Rail, wr_id: WrId) -> bool {
        let loans = self.loans.len();
        while let Some((oldest, buffer)) = self.in_flight.pop_front() {
            rail.completed(1);
            if let Some(buffer) = buffer {
                self.held -= 1;
                rail.pool.give(buffer);
                if self.loans.front().is_some_and(|loan| loan.wr_id == oldest) {
                    self.loans.pop_front();
                }
            }
            if oldest == wr_id {
                break;
            }
        }
        self.loans.len() < loans
    }

    /// Whether the peer's device has all that was committed.
    pub fn is_idle(&self) -> bool {
        self.filled == 0 && self.in_flight.is_empty()
    }

    pub fn destroy(mut self, rail: &mut Rail) {
        self.credits.close(&mut rail.windows);
        rail.destroy(self.qp, self.in_flight.len());
        self.in_flight.into_iter().filter_map(|sent| sent.1).chain(self.open).for_each(|buffer| rail.pool.give(buffer));
    }
}

/// The packets of a [long frame](crate::long_frame).
impl Outbox {
    /// Sends the records that have gathered, and returns whether `count` packets can be posted now.
    #[inline]
    pub fn reserve_packets(&mut self, rail: &mut Rail, count: usize) -> bool {
        if self.filled > 0 {
            self.post_out_of_line(rail);
        }
        // An open buffer stands for room in the QP, which these packets may use up.
        if let Some(buffer) = self.open.take() {
            rail.pool.give(buffer);
        }
        self.credits.may_send_all(count)
            && self.held + count <= MAX_HELD
            && self.refusal.is_none()
            && rail.has_room(self.in_flight.len() + count - 1)
            && rail.pool.has(count)
    }

    /// Posts a packet that is one record of this kind and length, and after the last packet rings. `fill` writes the
    /// record's bytes behind its head, but for those that are `gathered`.
    ///
    /// # Safety
    /// `reserve_packets` has counted the packet, and the gathered bytes stay valid until it has completed.
    #[inline]
    pub unsafe fn post_reserved(
        &mut self,
        rail: &mut Rail,
        (kind, len): (u8, usize),
        fill: impl FnOnce(&mut [u8; BUFFER]),
        gathered: Option<Local>,
        is_last: bool,
    ) {
        let mut buffer = rail.pool.take(false).expect("the pool had a buffer for each packet");
        // SAFETY: as in `reserve`.
        let room = unsafe { buffer.bytes() };
        room[..RECORD_HEAD].copy_from_slice(&record_head(kind, self.credits.take_owed(), len));
        fill(room);
        self.credits.spend();
        let local = buffer.first(RECORD_HEAD + len - gathered.map_or(0, |gathered| gathered.len));
        let wr = Wr { verb: gathered.map_or(Verb::Send, Verb::Gather), local, inline: false, signalled: is_last };
        // SAFETY: the caller's promise, and the buffer stays in `in_flight`.
        self.in_flight.push_back((unsafe { rail.post(&mut self.qp, wr) }, Some(buffer)));
        self.held += 1;
        if is_last {
            self.unsignalled = 0;
            self.refusal = rail.ring(&mut self.qp).err();
        }
    }

    /// Keeps the registration of the frame that has just been posted, which has this mark.
    #[inline]
    pub fn keep_loan(&mut self, mark: u64, lease: Lease) {
        let &(wr_id, _) = self.in_flight.back().expect("a packet has just been posted");
        self.loans.push_back(Loan { mark, wr_id, _lease: lease });
    }

    pub fn has_loans(&self) -> bool {
        !self.loans.is_empty()
    }

    /// The newest mark up to `posted` before which the device reads no caller's buffer.
    #[inline]
    pub fn flushed(&self, posted: u64) -> u64 {
        self.loans.front().map_or(posted, |loan| loan.mark - 1)
    }
}
