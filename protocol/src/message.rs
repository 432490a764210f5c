//! How a message is addressed, and how a receive chooses one.

use crate::element::{Element, element_size};
use crate::index::PeerIx;
use crate::matching::{Filter, Key, PLAIN};

/// Names a peer within one worker. The same address always gives the same id, before, during and after any connection,
/// until the peer is [forgotten](crate::Endpoint::forget).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId {
    pub(crate) index: PeerIx,
    /// Tells this id from another worker's with the same index.
    pub(crate) check: u32,
}

impl PeerId {
    /// The next id for the same place.
    pub(crate) fn successor(self) -> Self {
        Self { check: self.check.wrapping_add(1), ..self }
    }
}

/// The 64 bits by which a message is matched. The source is matched apart from them, so all are the program's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

/// Names one of the byte streams between two workers. See [`Worker::stream`](crate::Worker::stream).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub u32);

/// A message of the plain space whose tag has this bit is a write to the stream that the tag's low half names.
const STREAM: u64 = 1 << 63;
/// A write to a stream whose tag has this bit is empty, and is the stream's last.
pub(crate) const END_OF_STREAM: u64 = 1 << 32;
/// A message of the plain space whose tag has this bit, and not `STREAM`, belongs to the collective space.
const COLLECTIVE: u64 = 1 << 62;

/// What travels with a message besides its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Label {
    pub tag: u64,
    pub user_data: Option<u64>,
    pub space: Space,
}

/// Messages of one space never match receives of another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Space {
    #[default]
    Tagged,
    Plain,
    /// Nothing matches these. The tag holds the handler's id, and the header's length from bit 32 on.
    Active,
}

impl Space {
    #[inline]
    fn origin(self, peer: u32) -> u32 {
        if self == Space::Plain { peer | PLAIN } else { peer }
    }
}

/// Names a handler of active messages. See [`Worker::set_handler`](crate::Worker::set_handler).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandlerId(pub u16);

impl Label {
    #[inline]
    pub fn handler(&self) -> HandlerId {
        HandlerId(self.tag as u16)
    }

    #[inline]
    pub fn header_len(&self) -> usize {
        if self.space == Space::Active { (self.tag >> 32) as usize } else { 0 }
    }

    #[inline]
    pub fn key(&self, peer: PeerIx) -> Key {
        Key { tag: self.tag, origin: self.space.origin(peer.get() as u32) }
    }
}

#[inline(always)]
pub(crate) fn sender_of(key: Key) -> PeerIx {
    PeerIx::new((key.origin & !PLAIN) as usize)
}

/// What a send waits for before it finishes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendMode {
    /// For its buffer to be free.
    Standard,
    /// For the peer's worker to have all its bytes.
    Delivered,
    /// For a receive to take it.
    Synchronous,
}

/// How to send a message. A bare [`Tag`] converts into one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SendOptions<'h> {
    pub(crate) header: &'h [u8],
    pub(crate) label: Label,
    pub(crate) mode: SendMode,
}

impl<'h> SendOptions<'h> {
    /// The longest header of an active message.
    pub const MAX_HEADER: usize = 256;

    /// An active message for the peer's `handler`. The header is copied when the send starts. The handlers of one
    /// sender's messages run in the order in which it sent them. A synchronous active message finishes once its payload
    /// has been received or dropped.
    #[inline]
    pub fn active(handler: HandlerId, header: &'h [u8]) -> Self {
        let label =
            Label { tag: u64::from(handler.0) | (header.len() as u64) << 32, user_data: None, space: Space::Active };
        Self { header, label, mode: SendMode::Standard }
    }

    /// A message with a tag.
    #[inline]
    pub fn tagged(tag: Tag) -> Self {
        Self { header: &[], label: Label { tag: tag.0, ..Label::default() }, mode: SendMode::Standard }
    }

    /// A plain message, which has no tag. Only [`Pattern::plain`] receives it.
    #[inline]
    #[doc(alias = "untagged")]
    pub fn plain() -> Self {
        Self { header: &[], label: Label { space: Space::Plain, ..Label::default() }, mode: SendMode::Standard }
    }

    /// A message in the collective space, which only [`Pattern::collective`] receives. The space is for the crate
    /// `weftline-collectives`, whose messages a program's own receives must never take. Only the low 62 bits of the tag
    /// are sent.
    #[inline]
    pub fn collective(tag: Tag) -> Self {
        let label = Label { tag: COLLECTIVE | tag.0 & !STREAM, user_data: None, space: Space::Plain };
        Self { header: &[], label, mode: SendMode::Standard }
    }

    /// A write to a [byte stream](crate::Stream).
    #[inline]
    pub fn stream(id: StreamId) -> Self {
        let label = Label { tag: STREAM | u64::from(id.0), user_data: None, space: Space::Plain };
        Self { header: &[], label, mode: SendMode::Standard }
    }

    /// The empty write that ends a stream.
    pub(crate) fn end_of_stream(id: StreamId) -> Self {
        let mut options = Self::stream(id);
        options.label.tag |= END_OF_STREAM;
        options
    }

    /// Adds 64 bits that the receiver finds in [`Status::user_data`].
    #[inline]
    pub fn user_data(mut self, user_data: u64) -> Self {
        self.label.user_data = Some(user_data);
        self
    }

    /// Finishes the send only once a receive has taken the message.
    #[inline]
    #[doc(alias = "MPI_Ssend")]
    pub fn synchronous(mut self) -> Self {
        self.mode = SendMode::Synchronous;
        self
    }

    /// Finishes the send only once the peer's worker has all its bytes. A short message needs no receive for that while
    /// the sender has credit, and a long one may wait for its receive. It replaces [`synchronous`](Self::synchronous).
    #[inline]
    #[doc(alias = "FI_DELIVERY_COMPLETE")]
    pub fn delivered(mut self) -> Self {
        self.mode = SendMode::Delivered;
        self
    }

    /// Whether the options allow an eager frame.
    #[inline(always)]
    pub(crate) fn is_plain_eager(&self) -> bool {
        self.mode == SendMode::Standard && self.header.len() <= Self::MAX_HEADER
    }
}

impl From<Tag> for SendOptions<'_> {
    #[inline]
    fn from(tag: Tag) -> Self {
        Self::tagged(tag)
    }
}

/// The messages that a receive or a probe takes. A bare [`Tag`] converts into one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Pattern {
    tag: u64,
    mask: u64,
    pub(crate) space: Space,
    pub(crate) source: Option<PeerId>,
    pub(crate) patient: bool,
}

impl Pattern {
    /// Messages with exactly this tag, from any peer.
    #[inline]
    pub fn tagged(tag: Tag) -> Self {
        Self { tag: tag.0, mask: u64::MAX, space: Space::Tagged, source: None, patient: false }
    }

    /// Messages with any tag, from any peer.
    #[inline]
    pub fn any_tag() -> Self {
        Self::tagged(Tag(0)).mask(0)
    }

    /// Plain messages, which have no tag, from any peer.
    #[inline]
    #[doc(alias = "untagged")]
    pub fn plain() -> Self {
        Self { space: Space::Plain, ..Self::tagged(Tag(0)) }
    }

    /// Messages of the collective space with this tag, from any peer. See [`SendOptions::collective`].
    #[inline]
    pub fn collective(tag: Tag) -> Self {
        Self { tag: COLLECTIVE | tag.0 & !STREAM, ..Self::plain() }
    }

    /// Compares only the bits of the tag that are set in `mask`.
    #[inline]
    pub fn mask(mut self, mask: u64) -> Self {
        self.mask = if self.space == Space::Plain { mask | STREAM | COLLECTIVE } else { mask };
        self
    }

    /// The writes to any stream.
    pub(crate) fn any_stream() -> Self {
        Self { tag: STREAM, mask: STREAM, ..Self::plain() }
    }

    /// Takes messages from this peer alone. Such a receive connects, and fails if the peer does.
    #[inline]
    pub fn source(mut self, peer: PeerId) -> Self {
        self.source = Some(peer);
        self
    }

    /// Keeps the receive posted if its source has closed or cannot be reached, as MPI expects of a receive that may yet
    /// be cancelled. The receive still fails if an open connection with the source breaks.
    #[inline]
    #[doc(alias = "keep posted")]
    pub fn patient(mut self) -> Self {
        self.patient = true;
        self
    }

    /// Whether it takes a message with this label from the right source.
    #[inline]
    pub(crate) fn takes(&self, label: &Label) -> bool {
        (label.tag ^ self.tag) & self.mask == 0 && label.space == self.space
    }

    #[inline]
    pub(crate) fn filter(&self) -> Filter {
        let (peer, origin_mask) = self.source.map_or((0, PLAIN), |peer| (peer.index.get() as u32, u32::MAX));
        Filter::new(Key { tag: self.tag, origin: self.space.origin(peer) }, Key { tag: self.mask, origin: origin_mask })
    }
}

impl From<Tag> for Pattern {
    #[inline]
    fn from(tag: Tag) -> Self {
        Self::tagged(tag)
    }
}

/// A message's peer, tag and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The source of a received message, or the destination of a sent one.
    pub peer: PeerId,
    /// The message's whole tag, whatever the receive's mask. For an active message, it is the handler's id.
    pub tag: Tag,
    /// The message's length in bytes, even if the receive's buffer was shorter. See also [`count`](Self::count).
    pub len: usize,
    /// What the sender gave to [`SendOptions::user_data`]. For an atomic operation, it is the word's old value.
    pub user_data: Option<u64>,
}

impl Status {
    /// How many whole elements of type `T` the message has.
    #[inline]
    #[doc(alias = "MPI_Get_count")]
    pub fn count<T: Element>(&self) -> usize {
        self.len / element_size::<T>()
    }

    pub(crate) const UNMATCHED: Self =
        Self { peer: PeerId { index: PeerIx::new(u32::MAX as usize), check: 0 }, tag: Tag(0), len: 0, user_data: None };

    /// For a message that is not an active one.
    #[inline(always)]
    pub(crate) fn of_matched(peer: PeerId, label: &Label, len: usize) -> Self {
        Self { peer, tag: Tag(label.tag), len, user_data: label.user_data }
    }

    #[inline]
    pub(crate) fn new(peer: PeerId, label: &Label, len: usize) -> Self {
        let tag = if label.space == Space::Active { label.handler().0.into() } else { label.tag };
        Self { peer, tag: Tag(tag), len, user_data: label.user_data }
    }
}

/// Names a claimed message. Tickets sort by their sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket {
    pub sender: PeerIx,
    pub number: u64,
}

/// A message that [`Worker::claim`](crate::Worker::claim) took out of matching. Pass it to any receive.
#[derive(Debug)]
#[must_use = "the worker keeps a claimed message until it is received or discarded"]
#[doc(alias("matched probe", "MPI_Message"))]
pub struct Claim {
    pub(crate) ticket: Ticket,
    pub(crate) space: Space,
    pub(crate) status: Status,
}

impl Claim {
    /// The message's peer, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }
}

/// What a receive takes: made from a [`Tag`], a [`Pattern`] or a [`Claim`].
#[derive(Debug)]
pub struct Selector(pub(crate) Selection);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Selection {
    Matching(Pattern),
    Claimed(Ticket, Space),
}

impl Selection {
    #[inline(always)]
    pub fn space(&self) -> Space {
        match *self {
            Self::Matching(Pattern { space, .. }) | Self::Claimed(_, space) => space,
        }
    }
}

impl<P: Into<Pattern>> From<P> for Selector {
    #[inline]
    fn from(pattern: P) -> Self {
        Self(Selection::Matching(pattern.into()))
    }
}

impl From<Claim> for Selector {
    fn from(claim: Claim) -> Self {
        Self(Selection::Claimed(claim.ticket, claim.space))
    }
}
