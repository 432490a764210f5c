//! The frames that two workers exchange, wire version 2.
//!
//! A frame is a head of little-endian 64-bit words, then a payload. The first word holds the kind (byte 0),
//! flags (byte 1) and the sequence number (bytes 4 to 7). `docs/formats.md` lists the rest.

use std::borrow::Cow;

use weftline_core::transport::ring::Invitation;

use crate::memory::{ATOMIC_CODES, RawAtomic};
use crate::message::{HandlerId, Label, Space};
use crate::registry::Refusal;

/// What a peer sent that it must not. It completes the sentence "it sent ...".
pub type Fault = Cow<'static, str>;

/// No head is longer than this.
pub const MAX_HEAD: usize = 8 * 8;
/// The longest key to a message, with its transport's wire id in front.
pub const MAX_KEY: usize = 256;

const EAGER: u8 = 1;
const RTS: u8 = 2;
const CTS: u8 = 3;
const ASSIST: u8 = 4;
const FIN: u8 = 5;
const WITHDRAWN: u8 = 6;
const CREDIT_REQUEST: u8 = 7;
const CREDIT: u8 = 8;
const LANE_LOST: u8 = 9;
const GOODBYE: u8 = 10;
const CHUNK: u8 = 11;
const ACK: u8 = 12;
const PUT: u8 = 13;
const GET: u8 = 14;
const ATOMIC: u8 = 15;
const GET_REPLY: u8 = 16;
const RMA_ANSWER: u8 = 17;
const UNHANDLED: u8 = 18;
const HELLO: u8 = 19;
const REFUSED: u8 = 20;
const PIECE: u8 = 21;
const CREDIT_RECALL: u8 = 22;
const CREDIT_RETURN: u8 = 23;
const KEY_REQUEST: u8 = 24;
const KEY: u8 = 25;
const RETRACT: u8 = 26;
const PIECE_KEY: u8 = 27;

/// The sender keeps this frame until it is acknowledged, and may send it again.
const RETAINED: u8 = 1;
const USER_DATA: u8 = 2;
const PLAIN: u8 = 4;
/// On an RTS: the payload is the message. On credit: this answers a request. On a put: it notifies. On an atomic: it
/// is on 64 bits. On a get's reply: it is the last. On a hello: a connection is wanted. On a goodbye: the worker
/// leaves.
const VARIANT: u8 = 8;
const ACTIVE: u8 = 16;
/// On an RTS: the FIN is due when all the bytes have arrived, whether or not a receive has them. On a retained
/// eager frame: its send waits for the acknowledgement, which is due at once.
const DELIVERY: u8 = 32;
/// On a hello: the sender retains its frames.
const FAILS_OVER: u8 = 64;
/// The same bit on an RTS: the keys to the message follow, piece by piece.
const KEYS_FOLLOW: u8 = FAILS_OVER;
const KNOWN_FLAGS: u8 = RETAINED | USER_DATA | PLAIN | VARIANT | ACTIVE | DELIVERY | FAILS_OVER;

/// Some bytes of a registered region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub region: u64,
    pub start: u64,
    pub len: u64,
}

/// How one side stands with the other. An epoch numbers a side's connection, from 1 on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello {
    /// That of the sender's connection, or of its next if it has none.
    pub epoch: u64,
    /// The receiver's for the same connection, if the sender has heard it.
    pub yours: u64,
    /// The receiver's for the last connection that the sender has ended.
    pub ended: u64,
    /// Whether the sender has a connection or is dialling for one.
    pub wanted: bool,
    /// Whether the sender retains its frames on that connection, so that it can do without any one lane.
    pub retains: bool,
}

/// A limit that keeps a caller out. The numbers are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bound {
    Peers = 0,
    LeftBehind = 1,
}

/// Request to send: a message's envelope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rts {
    pub label: Label,
    pub send: u64,
    pub len: u64,
    /// Whether the payload is the message. Otherwise it is nothing, or a transport's wire id and its key to the
    /// message.
    pub is_inline: bool,
    /// Whether the sender wants a FIN as soon as all the bytes have arrived.
    pub wants_delivery: bool,
    /// Whether the key is missing because a [`Frame::PieceKey`] follows for each piece of the message.
    pub keys_follow: bool,
}

/// `send`, `receive` and `request` name a request at the side that posted it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A whole message, paid for with credit.
    Eager(Label),
    Rts(Rts),
    /// The payload is a transport's wire id and its key to the next `len` bytes of a message. Without one, no further
    /// key follows.
    PieceKey {
        send: u64,
        len: u64,
    },
    /// Clear to send: asks for the first `len` bytes of a message, in chunks.
    Cts {
        send: u64,
        receive: u64,
        len: u64,
    },
    /// The receiver is reading a message from its sender's memory, and the sender may help.
    Assist {
        send: u64,
        invitation: Invitation,
    },
    /// The receiver needs nothing more of a send.
    Fin {
        send: u64,
    },
    /// The sender has aborted a send that has had its CTS.
    Withdrawn {
        receive: u64,
    },
    /// The sender has withdrawn a send that has had no CTS. Its envelope is dropped, unless a receive has taken it.
    Retract {
        send: u64,
        label: Label,
    },
    /// The sender lacks the credit for a message that costs `wanted`.
    CreditRequest {
        wanted: u64,
    },
    /// More credit.
    Credit {
        bytes: u64,
        is_answer: bool,
    },
    /// Asks a sender to return the credit that it has beyond its floor.
    CreditRecall,
    /// Credit that the sender gives up.
    CreditReturn {
        bytes: u64,
    },
    /// The sender closed the lane with this token.
    LaneLost {
        token: u64,
    },
    /// The first ends a side's messages. The second says that the other side's first has arrived.
    Goodbye {
        /// Its worker is being dropped, and has no use for messages that are on their way.
        is_leaving: bool,
    },
    /// Part of a message that has had its CTS. Unordered, on any lane.
    Chunk {
        receive: u64,
        offset: u64,
    },
    /// Ordered frames before the header's sequence number have arrived, and `chunks` more on this lane. Unordered.
    Ack {
        chunks: u64,
    },
    /// The bytes of a put from `at` on. The last piece is answered.
    Put {
        request: u64,
        span: Span,
        at: u64,
        notify: Option<(HandlerId, u64)>,
    },
    /// Asks for bytes, which come in replies; only a refusal is answered.
    Get {
        request: u64,
        span: Span,
    },
    Atomic {
        request: u64,
        region: u64,
        start: u64,
        atomic: RawAtomic,
    },
    /// The next bytes of a get.
    GetReply {
        request: u64,
        is_last: bool,
    },
    /// Ends a one-sided operation, with an atomic's old value.
    RmaAnswer {
        request: u64,
        outcome: Result<u64, Refusal>,
    },
    /// Asks for the key with which this lane's device reaches numbered memory.
    KeyRequest {
        region: u64,
    },
    /// The payload is the transport's wire id and that key, or nothing.
    Key {
        region: u64,
    },
    /// An active message was dropped.
    Unhandled {
        handler: HandlerId,
    },
    /// Begins each lane. Unordered.
    Hello(Hello),
    /// Says why the lane is about to be closed. Unordered.
    Refused {
        bound: Bound,
        limit: u64,
    },
    /// The bytes from `at` on of a retained frame of `len` bytes, which is sent again on a lane that takes less.
    /// Unordered.
    Piece {
        at: u64,
        len: u64,
    },
}

/// A frame's sequence number and whether its sender retains it, in their places in the first word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(u64);

impl Stamp {
    /// For frames that have no number.
    pub const UNORDERED: Self = Self::new(0, false);

    #[inline(always)]
    pub const fn new(sequence: u32, is_retained: bool) -> Self {
        Self((sequence as u64) << 32 | (flag(is_retained, RETAINED) as u64) << 8)
    }

    #[inline(always)]
    pub fn sequence(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn is_retained(self) -> bool {
        self.0 as u32 != 0
    }

    /// The stamp of a retained eager frame whose send waits for its acknowledgement.
    pub fn awaited(self) -> Self {
        Self(self.0 | u64::from(DELIVERY) << 8)
    }

    #[inline]
    pub fn is_awaited(self) -> bool {
        self == self.awaited()
    }

    /// The stamp of the following frame.
    #[inline(always)]
    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(1 << 32))
    }
}

/// An encoded head.
pub struct Head {
    bytes: [u8; MAX_HEAD],
    len: usize,
}

impl Head {
    #[inline]
    fn new(kind: u8, flags: u8, stamp: Stamp, words: &[u64]) -> Self {
        let mut head = Self { bytes: [0; MAX_HEAD], len: 0 };
        head.push(first_word(kind, flags, stamp));
        words.iter().for_each(|&word| head.push(word));
        head
    }

    #[inline]
    fn push(&mut self, word: u64) {
        self.bytes[self.len..self.len + 8].copy_from_slice(&word.to_le_bytes());
        self.len += 8;
    }

    fn with_label(mut self, label: &Label) -> Self {
        self.bytes[1] |= label_flags(label);
        self.push(label.tag);
        label.user_data.into_iter().for_each(|word| self.push(word));
        self
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

#[inline]
fn first_word(kind: u8, flags: u8, stamp: Stamp) -> u64 {
    stamp.0 | u64::from(kind) | u64::from(flags) << 8
}

#[inline]
const fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}

#[inline]
fn label_flags(label: &Label) -> u8 {
    flag(label.user_data.is_some(), USER_DATA)
        | flag(label.space == Space::Plain, PLAIN)
        | flag(label.space == Space::Active, ACTIVE)
}

/// The length of an eager frame's head.
#[inline(always)]
pub fn eager_head_len(label: &Label) -> usize {
    if label.user_data.is_some() { 24 } else { 16 }
}

/// The first word of an eager frame.
#[inline(always)]
pub fn eager_word(label: &Label, stamp: Stamp) -> u64 {
    first_word(EAGER, label_flags(label), stamp)
}

/// Writes the head of an eager frame, as `encode` would but in place. `head` has the length `eager_head_len`.
#[inline(always)]
pub fn write_eager(head: &mut [u8], label: &Label, stamp: Stamp) {
    head[..8].copy_from_slice(&eager_word(label, stamp).to_le_bytes());
    head[8..16].copy_from_slice(&label.tag.to_le_bytes());
    if let Some(word) = label.user_data {
        head[16..].copy_from_slice(&word.to_le_bytes());
    }
}

/// Reads `bytes` if it is the common case: an eager frame with this stamp.
#[inline(always)]
pub fn read_eager(mut bytes: &[u8], stamp: Stamp) -> Option<(Label, &[u8])> {
    let first = word(&mut bytes)?;
    if first & !(u64::from(USER_DATA | PLAIN | ACTIVE) << 8) != first_word(EAGER, 0, stamp) {
        return None;
    }
    Some((label(&mut bytes, (first >> 8) as u8)?, bytes))
}

/// As `read_eager`, for a tagged message without user data. Gives its tag and its payload.
#[inline(always)]
pub fn read_tagged(bytes: &[u8], stamp: Stamp) -> Option<(u64, &[u8])> {
    let (head, payload) = bytes.split_first_chunk::<16>()?;
    let head = u128::from_le_bytes(*head);
    (head as u64 == first_word(EAGER, 0, stamp)).then_some(((head >> 64) as u64, payload))
}

#[inline]
fn word(bytes: &mut &[u8]) -> Option<u64> {
    let (word, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u64::from_le_bytes(*word))
}

#[inline(always)]
fn label(bytes: &mut &[u8], flags: u8) -> Option<Label> {
    let tag = word(bytes)?;
    let user_data = if flags & USER_DATA != 0 { Some(word(bytes)?) } else { None };
    let matched = if flags & PLAIN != 0 { Space::Plain } else { Space::Tagged };
    Some(Label { tag, user_data, space: if flags & ACTIVE != 0 { Space::Active } else { matched } })
}

impl Frame {
    pub fn encode(&self, stamp: Stamp) -> Head {
        let head = |kind, words: &[u64]| Head::new(kind, 0, stamp, words);
        match *self {
            Self::Eager(label) => head(EAGER, &[]).with_label(&label),
            Self::Rts(Rts { label, send, len, is_inline, wants_delivery, keys_follow }) => {
                let flags = flag(is_inline, VARIANT) | flag(wants_delivery, DELIVERY) | flag(keys_follow, KEYS_FOLLOW);
                Head::new(RTS, flags, stamp, &[send, len]).with_label(&label)
            }
            Self::PieceKey { send, len } => head(PIECE_KEY, &[send, len]),
            Self::Cts { send, receive, len } => head(CTS, &[send, receive, len]),
            Self::Assist { send, invitation: [a, b, c] } => head(ASSIST, &[send, a, b, c]),
            Self::Fin { send } => head(FIN, &[send]),
            Self::Withdrawn { receive } => head(WITHDRAWN, &[receive]),
            Self::Retract { send, label } => head(RETRACT, &[send]).with_label(&label),
            Self::CreditRequest { wanted } => head(CREDIT_REQUEST, &[wanted]),
            Self::Credit { bytes, is_answer } => Head::new(CREDIT, flag(is_answer, VARIANT), stamp, &[bytes]),
            Self::CreditRecall => head(CREDIT_RECALL, &[]),
            Self::CreditReturn { bytes } => head(CREDIT_RETURN, &[bytes]),
            Self::LaneLost { token } => head(LANE_LOST, &[token]),
            Self::Goodbye { is_leaving } => Head::new(GOODBYE, flag(is_leaving, VARIANT), stamp, &[]),
            Self::Chunk { receive, offset } => head(CHUNK, &[receive, offset]),
            Self::Ack { chunks } => head(ACK, &[chunks]),
            Self::Put { request, span, at, notify: None } => {
                head(PUT, &[request, span.region, span.start, span.len, at])
            }
            Self::Put { request, span, at, notify: Some((handler, value)) } => Head::new(
                PUT,
                VARIANT,
                stamp,
                &[request, span.region, span.start, span.len, at, handler.0.into(), value],
            ),
            Self::Get { request, span } => head(GET, &[request, span.region, span.start, span.len]),
            Self::Atomic { request, region, start, atomic: RawAtomic { code, wide, operand, expected } } => {
                Head::new(ATOMIC, flag(wide, VARIANT), stamp, &[request, region, start, code as u64, operand, expected])
            }
            Self::GetReply { request, is_last } => Head::new(GET_REPLY, flag(is_last, VARIANT), stamp, &[request]),
            Self::RmaAnswer { request, outcome: Ok(value) } => head(RMA_ANSWER, &[request, 0, value]),
            Self::RmaAnswer { request, outcome: Err(refusal) } => head(RMA_ANSWER, &[request, refusal as u64]),
            Self::KeyRequest { region } => head(KEY_REQUEST, &[region]),
            Self::Key { region } => head(KEY, &[region]),
            Self::Unhandled { handler } => head(UNHANDLED, &[handler.0.into()]),
            Self::Hello(Hello { epoch, yours, ended, wanted, retains }) => {
                Head::new(HELLO, flag(wanted, VARIANT) | flag(retains, FAILS_OVER), stamp, &[epoch, yours, ended])
            }
            Self::Refused { bound, limit } => head(REFUSED, &[bound as u64, limit]),
            Self::Piece { at, len } => head(PIECE, &[at, len]),
        }
    }

    /// Splits `bytes` into a frame and the start of its payload, or says what is wrong.
    pub fn decode(bytes: &[u8]) -> Result<(Stamp, Self, &[u8]), String> {
        let mut rest = bytes;
        let short = || format!("a frame of {} bytes, which is shorter than its head", bytes.len());
        let first = word(&mut rest).ok_or_else(short)?;
        let (kind, flags) = (first as u8, (first >> 8) as u8);
        if first as u32 >> 8 & !u32::from(KNOWN_FLAGS) != 0 {
            return Err(format!("a frame with unknown flags {:#x}", first as u32 >> 8));
        }
        let variant = flags & VARIANT != 0;
        let handler = |word: u64| u16::try_from(word).map(HandlerId).map_err(|_| "a handler id of more than 16 bits");
        let mut next = || word(&mut rest).ok_or_else(short);
        let frame = match kind {
            EAGER => Self::Eager(label(&mut rest, flags).ok_or_else(short)?),
            RTS => {
                let (send, len) = (next()?, next()?);
                let label = label(&mut rest, flags).ok_or_else(short)?;
                let (wants_delivery, keys_follow) = (flags & DELIVERY != 0, flags & KEYS_FOLLOW != 0);
                Self::Rts(Rts { label, send, len, is_inline: variant, wants_delivery, keys_follow })
            }
            PIECE_KEY => Self::PieceKey { send: next()?, len: next()? },
            CTS => Self::Cts { send: next()?, receive: next()?, len: next()? },
            ASSIST => Self::Assist { send: next()?, invitation: [next()?, next()?, next()?] },
            FIN => Self::Fin { send: next()? },
            WITHDRAWN => Self::Withdrawn { receive: next()? },
            RETRACT => Self::Retract { send: next()?, label: label(&mut rest, flags).ok_or_else(short)? },
            CREDIT_REQUEST => Self::CreditRequest { wanted: next()? },
            CREDIT => Self::Credit { bytes: next()?, is_answer: variant },
            CREDIT_RECALL => Self::CreditRecall,
            CREDIT_RETURN => Self::CreditReturn { bytes: next()? },
            LANE_LOST => Self::LaneLost { token: next()? },
            GOODBYE => Self::Goodbye { is_leaving: variant },
            CHUNK => Self::Chunk { receive: next()?, offset: next()? },
            ACK => Self::Ack { chunks: next()? },
            PUT | GET => {
                let (request, span) = (next()?, Span { region: next()?, start: next()?, len: next()? });
                match (kind, variant) {
                    (GET, _) => Self::Get { request, span },
                    (_, false) => Self::Put { request, span, at: next()?, notify: None },
                    (_, true) => Self::Put { request, span, at: next()?, notify: Some((handler(next()?)?, next()?)) },
                }
            }
            ATOMIC => {
                let (request, region, start, code) = (next()?, next()?, next()?, next()?);
                let code = ATOMIC_CODES
                    .into_iter()
                    .find(|&known| known as u64 == code)
                    .ok_or("an unknown atomic operation")?;
                Self::Atomic {
                    request,
                    region,
                    start,
                    atomic: RawAtomic { code, wide: variant, operand: next()?, expected: next()? },
                }
            }
            GET_REPLY => Self::GetReply { request: next()?, is_last: variant },
            RMA_ANSWER => match (next()?, next()?) {
                (request, 0) => Self::RmaAnswer { request, outcome: Ok(next()?) },
                (request, code) => {
                    Self::RmaAnswer { request, outcome: Err(Refusal::from_wire(code).ok_or("an unknown refusal")?) }
                }
            },
            KEY_REQUEST => Self::KeyRequest { region: next()? },
            KEY => Self::Key { region: next()? },
            UNHANDLED => Self::Unhandled { handler: handler(next()?)? },
            HELLO => {
                let retains = flags & FAILS_OVER != 0;
                Self::Hello(Hello { epoch: next()?, yours: next()?, ended: next()?, wanted: variant, retains })
            }
            REFUSED => {
                let code = next()?;
                let bound = [Bound::Peers, Bound::LeftBehind].into_iter().find(|&known| known as u64 == code);
                Self::Refused { bound: bound.ok_or("an unknown limit")?, limit: next()? }
            }
            PIECE => Self::Piece { at: next()?, len: next()? },
            _ => return Err(format!("a frame of unknown kind {kind}")),
        };
        let stamp = Stamp::new((first >> 32) as u32, flags & RETAINED != 0);
        let is_awaited = kind == EAGER && stamp.is_retained() && flags & DELIVERY != 0;
        Ok((if is_awaited { stamp.awaited() } else { stamp }, frame, rest))
    }

    /// Whether bytes may follow its head.
    pub fn has_payload(&self) -> bool {
        matches!(
            self,
            Self::Eager(_)
                | Self::Rts(_)
                | Self::Chunk { .. }
                | Self::Put { .. }
                | Self::GetReply { .. }
                | Self::Key { .. }
                | Self::PieceKey { .. }
                | Self::Piece { .. }
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_eager_head_is_as_the_manual_says() {
        let label = Label { tag: 0x0102, user_data: Some(9), space: Space::Plain };
        let head = Frame::Eager(label).encode(Stamp::new(5, true));
        assert_eq!(head.bytes(), [1, 7, 0, 0, 5, 0, 0, 0, 2, 1, 0, 0, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0]);
    }

    proptest! {
        #[test]
        fn whatever_decodes_encodes_to_the_same_frame(
            kind in 0..28u8,
            flags in 0..72u8,
            tail in prop::collection::vec(any::<u8>(), 0..70),
        ) {
            let bytes = [vec![kind, flags, 0, 0], tail].concat();
            if let Ok((stamp, frame, payload)) = Frame::decode(&bytes) {
                let again = [frame.encode(stamp).bytes(), payload].concat();
                prop_assert_eq!(Frame::decode(&again), Ok((stamp, frame, payload)));
                prop_assert_eq!(&again[2..], &bytes[2..]);
            }
        }

        #[test]
        fn the_fast_eager_path_agrees_with_the_general_one(tag: u64, user_data: Option<u64>, plain: bool, stamp: (u32, bool)) {
            let label = Label { tag, user_data, space: if plain { Space::Plain } else { Space::Tagged } };
            let (mut bytes, stamp) = (vec![0; eager_head_len(&label)], Stamp::new(stamp.0, stamp.1));
            write_eager(&mut bytes, &label, stamp);
            bytes.push(42);
            prop_assert_eq!(Frame::decode(&bytes), Ok((stamp, Frame::Eager(label), &[42][..])));
            prop_assert_eq!(read_eager(&bytes, stamp), Some((label, &[42][..])));
            prop_assert_eq!(read_eager(&bytes, stamp.next()), None);
            prop_assert_eq!(read_eager(&bytes, Stamp::new(stamp.sequence(), !stamp.is_retained())), None);
        }
    }
}
